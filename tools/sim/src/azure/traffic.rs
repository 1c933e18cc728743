//! Where a packet to a frontend goes, and whether the security group lets it in.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

use super::balancer::{FRONTENDS, POOLS, RULES};
use super::network::{items, target, text};
use super::store::Document;
use super::vm::Vm;
use super::{AzureCloud, GROUP, SECURITY_GROUP, State};
use crate::filtering::{Ports, range};
use crate::{Destination, Filtering, Packet, Probe, Protocol, Serving};

/// One load-balancing rule of a frontend.
struct Forwarding<'a> {
    rule: &'a Value,
    backends: Vec<&'a Vm>,
}

impl Filtering for AzureCloud {
    /// The cluster's security group guards the subnet of the machines.
    fn arrivals(&self, probes: &[Probe<'_>]) -> Vec<bool> {
        let mut state = self.state();
        state.finish_operations();
        let id = state.network_id(&format!("{GROUP}/networkSecurityGroups/{SECURITY_GROUP}"));
        let rules = inbound_rules(state.json(&id));
        let addresses = probes.iter().filter_map(|probe| match probe.1 {
            Destination::Balancer(address) => Some(address),
            _ => None,
        });
        let forwardings = state.forwardings(&addresses.collect());
        let arrives = |&(packet, destination): &Probe<'_>| {
            let own = |vm: &Vm| match packet.source {
                IpAddr::V4(_) => Some(vm.ipv4().into()),
                IpAddr::V6(_) => vm.ipv6().map(IpAddr::from),
            };
            let Destination::Balancer(address) = destination else {
                let (allows, ips) = (filter(&rules, packet), state.vms.values().filter_map(own));
                return destination.is_reached(ips.map(allows));
            };
            let front = address.parse::<IpAddr>().ok();
            let Some(front) = front.filter(|ip| ip.is_ipv4() == packet.source.is_ipv4()) else {
                return false;
            };
            let mut all = forwardings.get(address).into_iter().flatten();
            all.any(|Forwarding { rule, backends }| {
                let number = |field: &str| rule[field].as_u64().unwrap_or_default() as u16;
                // Port 0 stands for all ports.
                if ![0, packet.port].contains(&number("frontendPort"))
                    || !Protocol::meant_by(text(&rule["protocol"])).contains(&packet.protocol)
                {
                    return false;
                }
                // The group sees a packet after the balancer has translated it, if it does.
                if rule["enableFloatingIP"] == true {
                    return !backends.is_empty() && filter(&rules, packet)(front);
                }
                let port = Some(number("backendPort")).filter(|port| *port != 0);
                let port = port.unwrap_or(packet.port);
                let mut ips = backends.iter().copied().filter_map(own);
                ips.any(filter(&rules, Packet { port, ..packet }))
            })
        };
        probes.iter().map(arrives).collect()
    }
}

impl State {
    pub(super) fn serving(&mut self, address: &str) -> Option<Serving> {
        self.finish_operations();
        let mut serving = Serving::default();
        for Forwarding { rule, backends } in self.forwardings(&[address].into()).remove(address)? {
            let port = u16::try_from(rule["frontendPort"].as_u64()?).ok()?;
            serving.ports.insert(port);
            (serving.backends).extend(backends.into_iter().map(Vm::node_name));
        }
        Some(serving)
    }

    fn json(&self, id: &str) -> &Value {
        self.store.get(id).map_or(&Value::Null, Document::json)
    }

    /// The rules of the frontends that have one of these addresses.
    fn forwardings(&self, addresses: &BTreeSet<&str>) -> BTreeMap<&str, Vec<Forwarding<'_>>> {
        let (mut found, path) = (BTreeMap::new(), self.listing_path("loadBalancers"));
        for balancer in self.store.list(&path, "").map(Document::json) {
            let parts = |kind: &str| items(&balancer["properties"][kind]).iter();
            let mut fronts = HashMap::new();
            for frontend in parts(FRONTENDS) {
                let ip = self.json(text(&frontend["properties"]["publicIPAddress"]["id"]));
                let public = ip["properties"]["ipAddress"].as_str();
                let address = public.unwrap_or(text(&frontend["properties"]["privateIPAddress"]));
                if addresses.contains(address) {
                    fronts.insert(target(frontend), address);
                    found.insert(address, Vec::new());
                }
            }
            let mut pools = HashMap::new();
            for rule in parts(RULES).map(|rule| &rule["properties"]) {
                let Some(address) = fronts.get(&target(&rule["frontendIPConfiguration"])) else {
                    continue;
                };
                let pool = pools.entry(target(&rule["backendAddressPool"]));
                let backends = pool.or_insert_with_key(|id| {
                    let pool = parts(POOLS).find(|pool| target(pool) == *id);
                    pool.map(|pool| self.backends(pool)).unwrap_or_default()
                });
                let backends = backends.clone();
                (found.entry(*address).or_default()).push(Forwarding { rule, backends });
            }
        }
        found
    }

    fn backends(&self, pool: &Value) -> Vec<&Vm> {
        let id = target(pool);
        let listed = items(&pool["properties"]["loadBalancerBackendAddresses"]);
        let listed = listed.iter().map(|at| text(&at["properties"]["ipAddress"]));
        let listed: BTreeSet<IpAddr> = listed.filter_map(|ip| ip.parse().ok()).collect();
        let is_member = |vm: &&Vm| {
            vm.membership.has(&id).contains(&true)
                || listed.contains(&vm.ipv4().into())
                || vm.ipv6().is_some_and(|ip| listed.contains(&ip.into()))
        };
        self.vms.values().filter(is_member).collect()
    }
}

struct SecurityRule {
    allows: bool,
    ports: Ports,
    sources: Vec<Prefix>,
    destinations: Vec<Prefix>,
}

enum Prefix {
    Any,
    Internet,
    VirtualNetwork,
    Range(IpNet),
}

impl Prefix {
    /// `None` for the other service tags, which hold no simulated address.
    fn parse(text: &str) -> Option<Self> {
        match text {
            "*" => Some(Self::Any),
            "Internet" => Some(Self::Internet),
            "VirtualNetwork" => Some(Self::VirtualNetwork),
            _ => range(text).map(Self::Range),
        }
    }

    fn covers(&self, ip: IpAddr) -> bool {
        match self {
            Self::Any => true,
            Self::Internet => !is_in_network(ip),
            Self::VirtualNetwork => is_in_network(ip),
            Self::Range(range) => range.contains(&ip),
        }
    }
}

fn is_in_network(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => matches!(ip.octets(), [10, 224..=226, ..]),
        IpAddr::V6(ip) => matches!(ip.segments(), [0xfd00, 0x224..=0x226, ..]),
    }
}

/// In order of priority.
fn inbound_rules(group: &Value) -> Vec<SecurityRule> {
    let rules = items(&group["properties"]["securityRules"]).iter();
    let rules = rules.map(|rule| &rule["properties"]);
    let mut rules = Vec::from_iter(rules.filter(|rule| rule["direction"] == "Inbound"));
    rules.sort_by_key(|rule| rule["priority"].as_u64());
    let run = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        match range {
            "*" => Some(Ports::ALL),
            _ => Some(first.parse().ok()?..=last.parse().ok()?),
        }
    };
    let parse = |rule: &Value| {
        let values = |one: &str, several: &str| {
            let all = items(&rule[several]).iter().chain([&rule[one]]);
            all.map(text)
        };
        let prefixes = |one, several| values(one, several).filter_map(Prefix::parse).collect();
        let runs = values("destinationPortRange", "destinationPortRanges").filter_map(run);
        SecurityRule {
            allows: rule["access"] == "Allow",
            ports: Ports {
                protocols: Protocol::meant_by(text(&rule["protocol"])),
                runs: runs.collect(),
            },
            sources: prefixes("sourceAddressPrefix", "sourceAddressPrefixes"),
            destinations: prefixes("destinationAddressPrefix", "destinationAddressPrefixes"),
        }
    };
    rules.into_iter().map(parse).collect()
}

/// Says to which destinations the packet is let in. The first matching rule decides. The default
/// rules admit only what stays inside the virtual network.
fn filter(rules: &[SecurityRule], packet: Packet) -> impl Fn(IpAddr) -> bool {
    let covers = |prefixes: &[Prefix], ip| prefixes.iter().any(|prefix| prefix.covers(ip));
    let is_for_it =
        |rule: &&SecurityRule| rule.ports.cover(packet) && covers(&rule.sources, packet.source);
    let rules = Vec::from_iter(rules.iter().filter(is_for_it));
    move |destination| match (rules.iter()).find(|rule| covers(&rule.destinations, destination)) {
        Some(rule) => rule.allows,
        None => is_in_network(packet.source) && is_in_network(destination),
    }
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
        let rules = inbound_rules(&json!({"properties": {"securityRules": rules}}));
        let ask = |source: [u8; 4], last: u8, port| {
            filter(&rules, Packet::tcp(source, port))([198, 19, 0, last].into())
        };
        assert!(ask([203, 0, 113, 5], 1, 85));
        assert!(!ask([192, 0, 2, 5], 1, 85));
        assert!(!ask([203, 0, 113, 5], 2, 85));
        assert!(!ask([203, 0, 113, 5], 1, 91));

        let udp = |source: [u8; 4], destination: [u8; 4]| {
            let protocol = Protocol::Udp;
            filter(
                &rules,
                Packet {
                    protocol,
                    ..Packet::tcp(source, 85)
                },
            )(destination.into())
        };
        assert!(!udp([203, 0, 113, 5], [198, 19, 0, 1]));
        assert!(udp([10, 226, 0, 9], [10, 224, 0, 4]));
    }
}
