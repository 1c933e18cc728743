//! The fields of a security rule, most of which have one form for one value and one for several.

use std::collections::BTreeSet;

use kubemoor_model::{Difference, services::Service};
use serde_json::{Value, json};

use crate::balancer::{
    names::SECURITY_RULE_PREFIX, observe::canonical, resource::Json, spec::transport,
};

const DESTINATIONS: [&str; 2] = ["destinationAddressPrefix", "destinationAddressPrefixes"];
const SOURCES: [&str; 2] = ["sourceAddressPrefix", "sourceAddressPrefixes"];
const PORTS: [&str; 2] = ["destinationPortRange", "destinationPortRanges"];

/// Whether a controller, of this cluster or another, made the rule.
pub(crate) fn is_managed(rule: &Value) -> bool {
    let priority = rule.property("priority").as_u64().unwrap_or_default();
    rule["name"].text().starts_with(SECURITY_RULE_PREFIX) && (500..=4096).contains(&priority)
}

fn values(properties: &Value, [one, several]: [&str; 2]) -> BTreeSet<String> {
    let all = properties[several]
        .items()
        .iter()
        .chain([&properties[one]])
        .map(Json::text);
    all.filter(|text| !text.is_empty()).map(canonical).collect()
}

pub(crate) fn destinations(rule: &Value) -> BTreeSet<String> {
    values(&rule["properties"], DESTINATIONS)
}

pub(crate) fn set_destinations(rule: &mut Value, addresses: &BTreeSet<String>) {
    let ([one, several], properties) = (DESTINATIONS, rule.field("properties").fields());
    properties.retain(|field, _| field != one && field != several);
    match addresses.first().filter(|_| addresses.len() == 1) {
        Some(only) => properties.insert(one.to_owned(), json!(only)),
        None => properties.insert(several.to_owned(), json!(addresses)),
    };
}

/// Gives a rule the sources, ports and verdict in `wanted`, and says what that changed.
pub(crate) fn conform(rule: &mut Value, wanted: &Value) -> Vec<Difference> {
    let (properties, mut differences) = (rule.field("properties"), Vec::new());
    let singles = ["access", "direction", "protocol"].map(|field| [field; 2]);
    for forms in singles.into_iter().chain([SOURCES, PORTS]) {
        let show = |properties: &Value| Vec::from_iter(values(properties, forms)).join(",");
        let (old, new) = (show(properties), show(wanted));
        if !old.eq_ignore_ascii_case(&new) {
            differences.extend(Difference::of(forms[0], Some(old), Some(new)));
            for field in forms {
                properties.fields().remove(field);
                properties.fields().extend(
                    wanted
                        .get(field)
                        .map(|value| (field.to_owned(), value.clone())),
                );
            }
        }
    }
    differences
}

/// Ports, each with its protocol as security rules spell it. Port 0 stands for all.
#[derive(Clone, Default)]
pub(crate) struct Ports(BTreeSet<(String, u64)>);

impl Ports {
    pub(crate) fn of_service(service: &Service) -> Self {
        let mut ports = Self::default();
        for port in &service.ports {
            ports.add(transport(port.protocol), Some(port.port.into()));
        }
        ports
    }

    pub(crate) fn add(&mut self, protocol: &str, port: Option<u64>) {
        let protocol = protocol.to_lowercase().replace("all", "*");
        self.0.extend(port.map(|port| (protocol, port)));
    }

    /// Adds both ends of a load-balancing rule.
    pub(crate) fn add_rule(&mut self, rule: &Value) {
        for end in ["frontendPort", "backendPort"] {
            self.add(
                rule.property("protocol").text(),
                rule.property(end).as_u64(),
            );
        }
    }

    pub(crate) fn merge(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a security rule is about any of them.
    pub(crate) fn meet(&self, rule: &Value) -> bool {
        let listed = values(&rule["properties"], PORTS);
        let is_listed = |(protocol, port): &(String, u64)| {
            rule.property("protocol").is(protocol) && listed.contains(&port.to_string())
        };
        self.0
            .iter()
            .any(|each| each.1 == 0 || listed.contains("*") || is_listed(each))
    }
}
