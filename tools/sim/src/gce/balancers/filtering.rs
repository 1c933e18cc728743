//! What the network's firewall rules let through to the backends of a forwarding rule.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde_json::Value;

use super::{
    admit::{forwards, port_range},
    items, text,
};
use crate::{Filtering, gce::Gce};

const DEFAULT_PRIORITY: u64 = 1000;

/// A TCP connection. A passthrough load balancer changes none of this on the way to an instance.
#[derive(Clone, Copy)]
struct Connection {
    source: Ipv4Addr,
    destination: Ipv4Addr,
    port: u16,
}

/// Any source is taken to have a way to an internal address, as a peered network may use any range.
impl Filtering for Gce {
    fn admits(&self, source: Ipv4Addr, address: &str, port: u16) -> bool {
        let Ok(destination) = address.parse() else {
            return false;
        };
        let connection = Connection {
            source,
            destination,
            port,
        };
        let world = self.api.world();
        let (store, network) = (&world.balancers, world.layout.network_link());
        let firewalls = format!("projects/{}/global/firewalls", world.layout.network_project);
        let matching: Vec<_> = (store.inside(&firewalls).map(|(_, firewall)| firewall))
            .filter(|firewall| firewall["network"] == network && connection.meets(firewall))
            .collect();
        let takes_it = |rule: &&Value| rule["IPProtocol"] == "TCP" && forwards(rule, port);
        let rules = store.rules_at(address).filter(takes_it);
        let members = rules.flat_map(|rule| store.members_behind(rule));
        let mut backends = members.filter_map(|link| world.instance_at(link));
        backends.any(|instance| allows(&matching, &instance.settings().tags))
    }
}

/// The lowest priority number decides, a denial wins a tie, and with no rule ingress is denied.
fn allows(matching: &[&Value], tags: &[String]) -> bool {
    let applies = |firewall: &&&Value| {
        let mut targets = items(firewall, "targetTags").peekable();
        targets.peek().is_none() || targets.any(|target| tags.iter().any(|tag| target == tag))
    };
    let verdicts = matching.iter().filter(applies).map(|firewall| {
        let priority = firewall["priority"].as_u64().unwrap_or(DEFAULT_PRIORITY);
        (priority, firewall["allowed"].is_array())
    });
    verdicts.min().is_some_and(|(_, allowed)| allowed)
}

impl Connection {
    fn meets(self, firewall: &Value) -> bool {
        let mut entries = items(firewall, "allowed").chain(items(firewall, "denied"));
        firewall["direction"] != "EGRESS"
            && firewall["disabled"] != true
            && covers(firewall, "sourceRanges", self.source)
            && covers(firewall, "destinationRanges", self.destination)
            && entries.any(|entry| self.is_named_by(entry))
    }

    fn is_named_by(self, entry: &Value) -> bool {
        let mut runs = items(entry, "ports").filter_map(|run| port_range(run.as_str()?));
        matches!(text(entry, "IPProtocol"), "tcp" | "6" | "all")
            && (entry["ports"].is_null() || runs.any(|run| run.contains(&self.port)))
    }
}

/// A rule that lists no range covers every address.
fn covers(firewall: &Value, field: &str, address: Ipv4Addr) -> bool {
    let holds = |range: &str| match range.parse::<Ipv4Net>() {
        Ok(range) => range.contains(&address),
        Err(_) => range.parse() == Ok(address),
    };
    let mut ranges = items(firewall, field).filter_map(Value::as_str);
    firewall[field].is_null() || ranges.any(holds)
}

#[cfg(test)]
mod tests {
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
