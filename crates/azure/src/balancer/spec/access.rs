//! Who may connect, as rules of the security group.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use kubemoor_model::{
    IpFamily, quoted,
    services::{Annotations, Refusal, Scheme, Service, ServicePort, Source, Sources},
};
use serde_json::{Value, json};

use super::{AzureAnnotations, keys};
use crate::balancer::{
    names,
    resource::{INTERNET, Ports, VIRTUAL_NETWORK, source, transport},
};

#[derive(Clone, Default)]
pub(crate) struct Access {
    tags: Vec<String>,
    /// The ranges, merged where they nest or adjoin.
    ranges: Vec<IpNet>,
    is_internal: bool,
    pub(crate) denies_others: bool,
    /// The ports that the security group sees.
    pub(crate) ports: Ports,
}

impl Access {
    pub(super) fn parse(annotations: Annotations) -> Result<Self, Refusal> {
        annotations.service.check_lists()?;
        let ranges = ranges(annotations)?;
        if annotations.is_on(keys::NO_SECURITY_RULE) {
            return Ok(Self::default());
        }
        let list = annotations.get(keys::SERVICE_TAGS).into_iter();
        let tags = list.flat_map(|list| list.split(',')).map(str::trim);
        let mut tags = Vec::from_iter(tags.map(str::to_owned));
        if tags.iter().any(String::is_empty) {
            return Err(annotations.invalid(keys::SERVICE_TAGS, "has an empty tag"));
        }
        let scheme = super::scheme(annotations);
        if tags.is_empty() && ranges.is_empty() && scheme == Ok(Scheme::Public) {
            tags.push(INTERNET.to_owned());
        }
        let ports = match annotations.is_on(keys::NO_FLOATING_IP) {
            true => ports(annotations.service, |port| port.node_port),
            false => ports(annotations.service, |port| Some(port.port)),
        };
        Ok(Self {
            tags,
            is_internal: scheme == Ok(Scheme::Internal),
            denies_others: annotations.is_on(keys::DENY_OTHERS) && !ranges.is_empty(),
            ranges: IpNet::aggregate(&ranges),
            ports,
        })
    }

    /// Whom the Service allows. Without a deny rule, an internal one allows the virtual network.
    pub(crate) fn sources(&self) -> Sources {
        let default = (self.is_internal && !self.denies_others).then_some(VIRTUAL_NETWORK);
        let tags = self.tags.iter().map(String::as_str).chain(default);
        let ranges = self.ranges.iter().copied().map(Source::Range);
        match self.is_limited() {
            true => tags.map(source).chain(ranges).collect(),
            false => Sources::anyone(),
        }
    }

    pub(crate) fn is_limited(&self) -> bool {
        !self.ranges.is_empty() || self.tags.iter().any(|tag| tag != INTERNET)
    }

    /// The name and properties, but for priority and destinations, of each rule in one family.
    pub(crate) fn rules(&self, family: IpFamily, ports: &Ports) -> Vec<(String, Value)> {
        let ranges = (self.ranges.iter()).filter(|range| IpFamily::of(range.addr()) == family);
        let mut ranges: Vec<_> = ranges.map(IpNet::to_string).collect();
        ranges.sort();
        let mut source_lists: Vec<_> = self.tags.iter().map(|tag| vec![tag.clone()]).collect();
        source_lists.extend((!ranges.is_empty()).then_some(ranges));
        let mut by_protocol = BTreeMap::<_, BTreeSet<_>>::new();
        for (protocol, port) in ports {
            (by_protocol.entry(*protocol).or_default()).insert(port.to_string());
        }
        let mut rules = Vec::new();
        for (protocol, ports) in by_protocol {
            let ports = Vec::from_iter(ports);
            for sources in &source_lists {
                let mut rule = json!({"access": "Allow", "direction": "Inbound", "protocol": protocol, "sourcePortRange": "*", "destinationPortRanges": ports});
                match &sources[..] {
                    [only] => rule["sourceAddressPrefix"] = json!(only),
                    several => rule["sourceAddressPrefixes"] = json!(several),
                }
                rules.push((names::allow_rule(family, protocol, sources, &ports), rule));
            }
        }
        if self.denies_others {
            let rule = json!({"access": "Deny", "direction": "Inbound", "protocol": "*", "sourceAddressPrefix": "*", "sourcePortRange": "*", "destinationPortRange": "*"});
            rules.push((names::deny_rule(family), rule));
        }
        rules
    }
}

pub(super) fn ports(service: &Service, number: impl Fn(&ServicePort) -> Option<u16>) -> Ports {
    let pair = |it: &ServicePort| Some((transport(&it.protocol.to_string()), number(it)?.into()));
    service.ports.iter().filter_map(pair).collect()
}

/// One bad range is an error, since leaving it out could open the Service to everybody.
fn ranges(annotations: Annotations) -> Result<Vec<IpNet>, Refusal> {
    const FIELD: &str = "spec.loadBalancerSourceRanges";
    let parse = |place: &str, text: &str| match text.trim().parse::<IpNet>() {
        Ok(range) if range == range.trunc() => Ok(range),
        _ => Err(format!(
            "{place}: {} is not a CIDR without host bits",
            quoted(text)
        )),
    };
    let in_spec = &annotations.service.source_ranges;
    let mut ranges = Vec::from_iter(in_spec.iter().map(|text| parse(FIELD, text)));
    for key in [keys::ALLOWED_RANGES, "load-balancer-source-ranges"] {
        if let Some(list) = annotations.get(key) {
            let key = format!("{}{key}", keys::PREFIX);
            if !in_spec.is_empty() {
                return Err(format!("{key} and {FIELD} are both set; use one").into());
            }
            ranges.extend(list.split(',').map(|text| parse(&key, text)));
        }
    }
    Ok(ranges.into_iter().collect::<Result<_, _>>()?)
}
