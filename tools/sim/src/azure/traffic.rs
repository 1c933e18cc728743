//! Where a connection to a frontend goes, and whether the security group lets it in.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use serde_json::Value;

use super::balancer::{FRONTENDS, POOLS, RULES};
use super::network::{items, target, text};
use super::vm::Vm;
use super::{AzureCloud, GROUP, SECURITY_GROUP, State};
use crate::{Filtering, Serving};

/// One load-balancing rule of a frontend.
struct Forwarding<'a> {
    rule: Value,
    backends: Vec<&'a Vm>,
}

impl Filtering for AzureCloud {
    /// The cluster's security group guards the subnet of the machines.
    fn admits(&self, source: Ipv4Addr, address: &str, port: u16) -> bool {
        let mut state = self.state();
        state.finish_operations();
        let id = state.network_id(&format!("{GROUP}/networkSecurityGroups/{SECURITY_GROUP}"));
        let group = state.read_json(&id).unwrap_or_default();
        let forwardings = state.forwardings(address).unwrap_or_default();
        forwardings.iter().any(|Forwarding { rule, backends }| {
            // The group sees a packet after the balancer has translated it, if it does.
            let is_let_in = |vm: &&Vm| {
                let (destination, port) = match rule["enableFloatingIP"] == true {
                    true => (address.parse().ok(), Some(port.into())),
                    false => (Some(vm.ipv4().into()), rule["backendPort"].as_u64()),
                };
                (destination.zip(port)).is_some_and(|(to, port)| allows(&group, source, to, port))
            };
            rule["protocol"] == "Tcp"
                && rule["frontendPort"] == port
                && backends.iter().any(is_let_in)
        })
    }
}

impl State {
    pub(super) fn serving(&mut self, address: &str) -> Option<Serving> {
        self.finish_operations();
        let mut serving = Serving::default();
        for Forwarding { rule, backends } in self.forwardings(address)? {
            let port = u16::try_from(rule["frontendPort"].as_u64()?).ok()?;
            serving.ports.insert(port);
            (serving.backends).extend(backends.into_iter().map(Vm::node_name));
        }
        Some(serving)
    }

    /// `None` if no frontend has the address.
    fn forwardings(&self, address: &str) -> Option<Vec<Forwarding<'_>>> {
        let has_address = |frontend: &&Value| {
            let ip = self.read_json(&target(&frontend["properties"]["publicIPAddress"]));
            frontend["properties"]["privateIPAddress"] == address
                || ip.is_some_and(|ip| ip["properties"]["ipAddress"] == address)
        };
        self.all("loadBalancers").iter().find_map(|balancer| {
            let parts = |kind: &str| items(&balancer["properties"][kind]).iter();
            let frontend = target(parts(FRONTENDS).find(has_address)?);
            let forwarding = |rule: &Value| {
                let id = target(&rule["backendAddressPool"]);
                let pool = parts(POOLS).find(|pool| target(pool) == id);
                Forwarding {
                    rule: rule.clone(),
                    backends: pool.map(|pool| self.backends(pool)).unwrap_or_default(),
                }
            };
            let rules = parts(RULES).map(|rule| &rule["properties"]);
            let own = rules.filter(|rule| target(&rule["frontendIPConfiguration"]) == frontend);
            Some(own.map(forwarding).collect())
        })
    }

    fn backends(&self, pool: &Value) -> Vec<&Vm> {
        let id = target(pool);
        let listed = items(&pool["properties"]["loadBalancerBackendAddresses"]);
        let is_listed = |ip: String| listed.iter().any(|at| at["properties"]["ipAddress"] == ip);
        let is_member = |vm: &&Vm| {
            vm.membership.has(&id).contains(&true)
                || is_listed(vm.ipv4().to_string())
                || vm.ipv6().is_some_and(|ip| is_listed(ip.to_string()))
        };
        self.vms.values().filter(is_member).collect()
    }
}

/// The matching rule with the lowest priority decides. Of the default rules, only the one that
/// denies everything matches a public source.
fn allows(group: &Value, source: Ipv4Addr, destination: IpAddr, port: u64) -> bool {
    let covers = |prefix: &str, ip: IpAddr| {
        let range = (prefix.parse::<IpNet>()).or(prefix.parse::<IpAddr>().map(IpNet::from));
        prefix == "*" || range.is_ok_and(|range| range.contains(&ip))
    };
    let is_private = matches!(destination, IpAddr::V4(ip) if ip.is_private());
    let spans = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let bounds = first.parse().ok().zip(last.parse().ok());
        range == "*" || bounds.is_some_and(|(first, last)| (first..=last).contains(&port))
    };
    let matches = |rule: &&Value| {
        let values = |one: &str, several: &str| {
            let all = items(&rule[several]).iter().chain([&rule[one]]);
            all.map(text)
        };
        rule["direction"] == "Inbound"
            && ["Tcp", "*"].contains(&text(&rule["protocol"]))
            && values("sourceAddressPrefix", "sourceAddressPrefixes")
                .any(|prefix| prefix == "Internet" || covers(prefix, source.into()))
            && values("destinationAddressPrefix", "destinationAddressPrefixes").any(|prefix| {
                (prefix == "VirtualNetwork" && is_private) || covers(prefix, destination)
            })
            && values("destinationPortRange", "destinationPortRanges").any(spans)
    };
    let rules = items(&group["properties"]["securityRules"]).iter();
    let matching = rules.map(|rule| &rule["properties"]).filter(matches);
    let first = matching.min_by_key(|rule| rule["priority"].as_u64());
    first.is_some_and(|rule| rule["access"] == "Allow")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_first_matching_rule_decides() {
        let rule = |priority: u64, access: &str, source: &str, ports: &str| {
            json!({"properties": {
                "priority": priority, "access": access, "direction": "Inbound", "protocol": "Tcp",
                "sourceAddressPrefix": source, "destinationAddressPrefixes": ["198.19.0.1"],
                "destinationPortRange": ports,
            }})
        };
        let rules = [
            rule(600, "Allow", "Internet", "80-90"),
            rule(500, "Deny", "192.0.2.0/24", "*"),
        ];
        let group = json!({"properties": {"securityRules": rules}});
        let ask = |source: [u8; 4], last: u8, port| {
            allows(&group, source.into(), [198, 19, 0, last].into(), port)
        };
        assert!(ask([203, 0, 113, 5], 1, 85));
        assert!(!ask([192, 0, 2, 5], 1, 85));
        assert!(!ask([203, 0, 113, 5], 2, 85));
        assert!(!ask([203, 0, 113, 5], 1, 91));
    }
}
