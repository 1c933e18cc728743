//! What the network's firewall rules let through to instances and forwarding rules.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
};

use ipnet::IpNet;
use serde_json::Value;

use super::{
    admit::{forwards, port_range},
    items, text,
};
use crate::{
    Destination, Filtering, Packet, Probe, Protocol,
    filtering::{Ports, range},
    gce::{Gce, world::World},
};

const DEFAULT_PRIORITY: u64 = 1000;

/// A passthrough load balancer changes nothing of a packet on its way to an instance.
impl Filtering for Gce {
    fn arrivals(&self, probes: &[Probe<'_>]) -> Vec<bool> {
        let world = &*self.api.world();
        let (firewalls, mut fronts) = (firewalls(world), HashMap::new());
        let instances = world.instances.values();
        let instances = instances.map(|it| (IpAddr::from(it.address()), &it.settings().tags[..]));
        let arrivals = probes.iter().map(|&(packet, destination)| {
            let matching = Vec::from_iter(firewalls.iter().filter(|it| it.meets(packet)));
            let allows = |(ip, tags): (IpAddr, &[String])| {
                ip.is_ipv4() == packet.source.is_ipv4() && allows(&matching, ip, tags)
            };
            let Destination::Balancer(address) = destination else {
                return destination.is_reached(instances.clone().map(allows));
            };
            let rules = (fronts.entry(address)).or_insert_with(|| rules_at(world, address));
            rules.iter().any(|(rule, backends)| {
                rule["IPProtocol"] == packet.protocol.name()
                    && forwards(rule, packet.port)
                    && (address.parse()).is_ok_and(|ip| backends.iter().any(|it| allows((ip, it))))
            })
        });
        arrivals.collect()
    }
}

/// The forwarding rules of an address, each with the sets of tags that its backends have.
fn rules_at<'a>(world: &'a World, address: &'a str) -> Vec<(&'a Value, BTreeSet<&'a [String]>)> {
    let with_tags = |rule| {
        let members = world.balancers.members_behind(rule);
        let backends = members.filter_map(|link| world.instance_at(link));
        (rule, backends.map(|it| &it.settings().tags[..]).collect())
    };
    world.balancers.rules_at(address).map(with_tags).collect()
}

/// A rule that lists no range covers every address, and one with no tag every instance.
struct Firewall<'a> {
    priority: u64,
    allows: bool,
    ports: Vec<Ports>,
    sources: Option<Vec<IpNet>>,
    destinations: Option<Vec<IpNet>>,
    tags: Vec<&'a Value>,
}

/// Those that filter the network's ingress.
fn firewalls(world: &World) -> Vec<Firewall<'_>> {
    let collection = format!("projects/{}/global/firewalls", world.layout.network_project);
    let network = world.layout.network_link();
    let all = world.balancers.inside(&collection).map(|(_, it)| it);
    let in_force = all.filter(|it| {
        it["network"] == network && it["direction"] != "EGRESS" && it["disabled"] != true
    });
    in_force.map(Firewall::of).collect()
}

/// The lowest priority number decides, a denial wins a tie, and with no rule ingress is denied.
fn allows(matching: &[&Firewall<'_>], destination: IpAddr, tags: &[String]) -> bool {
    let applying = matching.iter().filter(|it| {
        covers(&it.destinations, destination)
            && (it.tags.is_empty() || tags.iter().any(|tag| it.tags.iter().any(|t| *t == tag)))
    });
    let verdicts = applying.map(|it| (it.priority, it.allows));
    verdicts.min().is_some_and(|(_, allows)| allows)
}

impl<'a> Firewall<'a> {
    fn of(firewall: &'a Value) -> Self {
        let ranges = |field: &str| {
            let listed = firewall[field].as_array()?.iter();
            Some(listed.filter_map(|it| range(it.as_str()?)).collect())
        };
        let ports = |entry: &Value| Ports {
            protocols: Protocol::meant_by(text(entry, "IPProtocol")),
            runs: match entry["ports"].as_array() {
                Some(runs) => Vec::from_iter(runs.iter().filter_map(|it| port_range(it.as_str()?))),
                None => vec![Ports::ALL],
            },
        };
        let entries = items(firewall, "allowed").chain(items(firewall, "denied"));
        Self {
            priority: firewall["priority"].as_u64().unwrap_or(DEFAULT_PRIORITY),
            allows: firewall["allowed"].is_array(),
            ports: entries.map(ports).collect(),
            sources: ranges("sourceRanges"),
            destinations: ranges("destinationRanges"),
            tags: items(firewall, "targetTags").collect(),
        }
    }

    fn meets(&self, packet: Packet) -> bool {
        self.ports.iter().any(|ports| ports.cover(packet)) && covers(&self.sources, packet.source)
    }
}

fn covers(ranges: &Option<Vec<IpNet>>, address: IpAddr) -> bool {
    (ranges.as_ref()).is_none_or(|ranges| ranges.iter().any(|range| range.contains(&address)))
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use serde_json::json;

    use super::*;
    use crate::{Cloud, Neighbour, gce::LINK_BASE};

    #[tokio::test]
    async fn priority_tags_and_ranges_decide() {
        let gce = Gce::start().await.unwrap();
        let name = gce.add_machines(1).remove(0).node_name;
        let instance = gce.api.world().named(&name).unwrap().link();
        let pool = "projects/moor-gce/regions/europe-west1/targetPools/web";
        gce.set_resource(pool, Some(json!({"instances": [instance]})));
        let rule = json!({
            "IPAddress": "198.19.0.1", "IPProtocol": "TCP", "portRange": "80-90",
            "loadBalancingScheme": "EXTERNAL", "target": format!("{LINK_BASE}{pool}"),
        });
        gce.set_resource(&pool.replace("targetPools", "forwardingRules"), Some(rule));
        let put = |name: &str, mut firewall: Value| {
            firewall["network"] = gce.api.layout.network_link().into();
            let path = format!("projects/moor-gce/global/firewalls/{name}");
            gce.set_resource(&path, Some(firewall));
        };
        let admits = |host, port| gce.admits(Ipv4Addr::new(203, 0, 113, host), "198.19.0.1", port);
        assert!(!admits(1, 80));

        let tcp = json!([{"IPProtocol": "tcp", "ports": ["80", "443"]}]);
        put("tag", json!({"allowed": tcp, "targetTags": ["other"]}));
        put(
            "ip",
            json!({"allowed": tcp, "destinationRanges": ["198.19.0.2"]}),
        );
        put(
            "few",
            json!({"allowed": tcp, "sourceRanges": ["203.0.113.0/25"]}),
        );
        assert!(admits(1, 80));
        assert!(!admits(200, 80) && !admits(1, 81) && !admits(1, 443));

        let direct = |protocol| {
            let packet = Packet {
                protocol,
                ..Packet::tcp([203, 0, 113, 1], 443)
            };
            (packet, Destination::SomeMachine)
        };
        let probes = [Protocol::Tcp, Protocol::Udp].map(direct);
        assert_eq!(gce.arrivals(&probes), [true, false]);

        let all = json!([{"IPProtocol": "all"}]);
        put("deny", json!({"denied": all, "priority": 1001}));
        assert!(admits(1, 80));
        put("deny", json!({"denied": all}));
        assert!(!admits(1, 80));
    }

    #[tokio::test]
    async fn an_internal_balancer_is_filtered_and_counted_too() {
        let gce = Gce::start().await.unwrap();
        let name = gce.add_machines(1).remove(0).node_name;
        let instance = gce.api.world().named(&name).unwrap().link();
        let group = "projects/moor-gce/zones/europe-west1-b/instanceGroups/k8s-ig--1";
        let service = "projects/moor-gce/regions/europe-west1/backendServices/a1";
        let rule = "projects/moor-gce/regions/europe-west1/forwardingRules/a1";
        let firewall = "projects/moor-gce/global/firewalls/k8s-fw-a1";
        gce.set_resource(group, Some(json!({"instances": [instance]})));
        let backends = json!({"backends": [{"group": format!("{LINK_BASE}{group}")}]});
        gce.set_resource(service, Some(backends));
        let front = json!({
            "IPAddress": "10.132.128.1", "IPProtocol": "TCP", "ports": ["80"],
            "loadBalancingScheme": "INTERNAL", "backendService": format!("{LINK_BASE}{service}"),
        });
        gce.set_resource(rule, Some(front));
        let admits = |net, port| gce.admits(Ipv4Addr::new(10, net, 0, 1), "10.132.128.1", port);
        assert!(!admits(1, 80));

        let opening = json!({
            "network": gce.api.layout.network_link(), "sourceRanges": ["10.1.0.0/16"],
            "allowed": [{"IPProtocol": "tcp"}],
        });
        gce.set_resource(firewall, Some(opening));
        assert!(admits(1, 80) && !admits(2, 80) && !admits(1, 81));
        assert_eq!(gce.held_for_services(), [firewall, service, rule, group]);
    }
}
