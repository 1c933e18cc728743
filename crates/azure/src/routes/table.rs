//! A route table as Azure's own JSON, so that a write keeps whatever we do not know.

use std::collections::{HashMap, HashSet};

use ipnet::IpNet;
use kubemoor_model::routes::{NewRoute, NextHop, Route, RouteEdit};
use serde_json::{Map, Value, json};

/// Between the Node's name and the CIDR, in upstream's route names.
const SEPARATOR: &str = "____";
const NAME_LIMIT: usize = 80;
const TO_MACHINE: &str = "VirtualAppliance";

#[derive(Clone, Debug)]
pub(super) struct Table(pub(super) Map<String, Value>);

impl Table {
    pub(super) fn empty(location: &str) -> Self {
        Self(Map::from_iter([("location".to_owned(), location.into())]))
    }

    fn property(&self, name: &str) -> Option<&Value> {
        self.0.get("properties")?.get(name)
    }

    fn entries(&self) -> &[Value] {
        self.property("routes")
            .and_then(Value::as_array)
            .map_or(&[], Vec::as_slice)
    }

    /// Whether its routes can be told apart. If not, writing it back could drop some.
    pub(super) fn is_intelligible(&self) -> bool {
        self.0.get("properties").is_some_and(Value::is_object)
            && self
                .property("routes")
                .is_none_or(|routes| routes.is_array() || routes.is_null())
            && self
                .entries()
                .iter()
                .all(|entry| !name_of(entry).is_empty())
    }

    pub(super) fn state(&self) -> &str {
        self.property("provisioningState")
            .and_then(Value::as_str)
            .unwrap_or("Succeeded")
    }

    /// The names of all its routes, in lower case.
    pub(super) fn names(&self) -> HashSet<String> {
        self.entries()
            .iter()
            .map(|entry| name_of(entry).to_lowercase())
            .collect()
    }

    /// Its routes, but for those to a service tag.
    pub(super) fn routes(&self) -> Vec<Route> {
        self.entries()
            .iter()
            .filter_map(|entry| self.route(entry))
            .collect()
    }

    fn route(&self, entry: &Value) -> Option<Route> {
        let text = |name: &str| entry["properties"][name].as_str();
        let kind = text("nextHopType").unwrap_or("an unknown next hop");
        let address = text("nextHopIpAddress").and_then(|ip| ip.parse().ok());
        let name = name_of(entry);
        let destination = text("addressPrefix")?.parse().ok()?;
        Some(Route {
            name: name.to_owned(),
            destination,
            signed: is_signed(name, destination),
            next_hop: match address {
                Some(ip) if kind.eq_ignore_ascii_case(TO_MACHINE) => NextHop::Address(ip),
                _ => NextHop::Other(format!("next hop type {kind}")),
            },
            // A write that failed leaves its routes listed, but not in force.
            blackhole: text("provisioningState")
                .unwrap_or(self.state())
                .eq_ignore_ascii_case("Failed"),
            named_for: name.split_once(SEPARATOR).map(|(node, _)| node.to_owned()),
        })
    }

    pub(super) fn edited(&self, edits: &[RouteEdit]) -> Self {
        let removed: HashSet<&str> = edits
            .iter()
            .filter_map(|edit| Some(edit.remove.as_ref()?.name.as_str()))
            .collect();
        let kept = self
            .entries()
            .iter()
            .filter(|entry| !removed.contains(name_of(entry)))
            .cloned();
        let added = edits
            .iter()
            .filter_map(|edit| edit.add.as_ref())
            .map(|route| {
                json!({
                    "name": route_name(route),
                    "properties": {
                        "addressPrefix": route.destination.to_string(),
                        "nextHopType": TO_MACHINE,
                        "nextHopIpAddress": route.next_hop.to_string(),
                    },
                })
            });
        let mut table = self.clone();
        if let Value::Object(properties) = table.0.entry("properties").or_insert(json!({})) {
            properties.insert("routes".to_owned(), kept.chain(added).collect());
        }
        table
    }

    /// Its routes that `successor` lacks or changes.
    pub(super) fn lost_in(&self, successor: &Self) -> Vec<Route> {
        let next: HashMap<&str, &Value> = successor
            .entries()
            .iter()
            .map(|entry| (name_of(entry), entry))
            .collect();
        let lost = self
            .entries()
            .iter()
            .filter(|entry| next.get(name_of(entry)) != Some(entry));
        let never_ours = |entry| Route {
            name: name_of(entry).to_owned(),
            destination: IpNet::default(),
            next_hop: NextHop::Other("a service tag's next hop".to_owned()),
            blackhole: false,
            named_for: None,
            signed: false,
        };
        lost.map(|entry| self.route(entry).unwrap_or_else(|| never_ours(entry)))
            .collect()
    }
}

fn name_of(entry: &Value) -> &str {
    entry["name"].as_str().unwrap_or_default()
}

/// Upstream's name, `node-1____102441024` for 10.244.1.0/24, wherever Azure allows its length.
pub(super) fn route_name(route: &NewRoute) -> String {
    let [upstreams, ours] = endings(route.destination);
    if route.node_name.len() + upstreams.len() <= NAME_LIMIT {
        return format!("{}{upstreams}", route.node_name);
    }
    let node = route
        .node_name
        .chars()
        .take(NAME_LIMIT.saturating_sub(ours.len()));
    node.chain(ours.chars()).collect()
}

/// Whether [`route_name`] could have given this name. An operator's may end in a CIDR too, but
/// hardly at the length from which we use that form.
fn is_signed(name: &str, destination: IpNet) -> bool {
    let ([upstreams, ours], name) = (endings(destination), name.to_lowercase());
    let is_long =
        |node: &str| name.len() == NAME_LIMIT || node.len() + upstreams.len() > NAME_LIMIT;
    name.ends_with(&upstreams) || name.strip_suffix(&ours).is_some_and(is_long)
}

/// What follows the Node's name: as upstream has it, and where the name must be cut.
fn endings(destination: IpNet) -> [String; 2] {
    let cidr = destination.to_string();
    [
        format!("{SEPARATOR}{}", cidr.replace(['.', ':', '/'], "")),
        // Without the separator the name claims no Node, and the whole CIDR keeps it unique.
        format!("_{}", cidr.replace([':', '/'], "-")),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(node: &str, cidr: &str) -> String {
        route_name(&NewRoute {
            node_name: node.to_owned(),
            node_uid: String::new(),
            destination: cidr.parse().unwrap(),
            next_hop: NextHop::LostMachine,
        })
    }

    #[test]
    fn names_are_upstreams_unless_too_long_for_azure() {
        assert_eq!(name("node-1", "10.244.1.0/24"), "node-1____102441024");
        assert_eq!(
            name("node-1", "fd00:10:244:1::/64"),
            "node-1____fd0010244164"
        );
        let long = name(&"n".repeat(70), "10.244.1.0/24");
        assert_eq!(long, format!("{}_10.244.1.0-24", "n".repeat(66)));
        let signed = |name: &str| is_signed(name, "10.244.1.0/24".parse().unwrap());
        assert!(signed(&long) && signed("node-1____102441024"));
        assert!(!signed("firewall_10.244.1.0-24") && !signed("node-1____102442024"));
    }
}
