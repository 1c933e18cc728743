//! Others in the project: an administrator, ingress-gce, and a second cluster.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use ipnet::Ipv4Net;
use serde_json::{Value, json};

use super::{items, last_segment, path_of, text};
use crate::{
    Estate, Holding, Neighbour,
    gce::{Gce, LINK_BASE, REGION, ZONES, routes, world::World},
};

const OTHER_CLUSTER: &str = "k8s-0ddc0ffee0ddf00d";
const OTHER_GROUP: &str = "k8s-ig--0ddc0ffee0ddf00d";
const FIRST_PORT: u64 = 20000;
/// How many it may have of each kind of thing.
const VARIANTS: u64 = 4;

impl Neighbour for Gce {
    /// No name here holds the cluster's name, so every other cluster is one of the same name.
    fn settle(&self, _: Ipv4Net) -> Result<Estate> {
        let world = &mut *self.api.world();
        let lent = address(world, "lent-to-the-cluster", "198.18.0.1");
        let mut twin = other_clusters_balancer(world, VARIANTS);
        for (_, document) in &mut twin {
            document["description"] = r#"{"kubernetes.io/service-name":"default/web-0"}"#.into();
        }
        let holding = |(path, address): &Part| Holding {
            name: last_segment(path).to_owned(),
            address: text(address, "address").to_owned(),
            port: None,
        };
        let estate = Estate {
            lent: holding(&lent),
            kept: twin.iter().take(1).map(holding).collect(),
            insider: None,
        };
        toggle(world, [vec![lent], twin].concat());
        Ok(estate)
    }

    fn meddle(&self, choice: u64) -> String {
        let (mut world, variant) = (self.api.world(), choice / 8 % VARIANTS);
        let parts = match choice % 8 {
            0 | 1 => vec![route(&world, choice % 8 * VARIANTS + variant)],
            2 => vec![firewall(&world, &format!("office-{variant}"), variant)],
            3 => other_clusters_balancer(&world, variant),
            4 => vec![other_clusters_group(&world, variant)],
            5 => look_alikes(&world, variant),
            6 => return share_group(&mut world, variant),
            _ => return tune_shared(&mut world, variant),
        };
        toggle(&mut world, parts)
    }

    fn belongings(&self) -> BTreeMap<String, Value> {
        let world = self.api.world();
        let documents = &world.balancers.documents;
        let held = world.neighbours.iter().map(|path| {
            let found = match path.contains("/routes/") {
                true => world.routes.get(last_segment(path)),
                false => documents.get(path),
            };
            (path.clone(), found.cloned().unwrap_or_default())
        });
        let ports = shared_groups(&world).into_iter().map(|path| {
            let ports = documents.get(path).map(|group| group["namedPorts"].clone());
            (format!("{path}#namedPorts"), ports.unwrap_or_default())
        });
        held.chain(ports).collect()
    }

    fn held_for_services(&self) -> Vec<String> {
        let world = self.api.world();
        let shared = shared_groups(&world);
        let paths = clusters_own(&world).filter(|path| !shared.contains(path.as_str()));
        paths.cloned().collect()
    }

    fn expire_tokens(&self) {
        self.revoke_tokens();
    }
}

/// A path, and the document to put there.
type Part = (String, Value);

fn clusters_own(world: &World) -> impl Iterator<Item = &String> {
    let paths = world.balancers.documents.keys();
    paths.filter(|path| !path.contains("networks/") && !world.neighbours.contains(*path))
}

/// The cluster's groups that the neighbour's backend services lead to.
fn shared_groups(world: &World) -> BTreeSet<&str> {
    let theirs = (world.neighbours.iter()).filter_map(|path| world.balancers.documents.get(path));
    let backends = theirs.flat_map(|service| items(service, "backends"));
    backends.map(|b| path_of(text(b, "group"))).collect()
}

/// Makes the parts, or removes them if it has them already.
fn toggle(world: &mut World, parts: Vec<Part>) -> String {
    let mut done = Vec::new();
    for (path, mut document) in parts {
        let name = last_segment(&path).to_owned();
        document["name"] = name.as_str().into();
        let is_new = !world.neighbours.remove(&path);
        match (path.contains("/routes/"), is_new) {
            (true, true) => drop(world.routes.insert(name, document)),
            (true, false) => drop(world.routes.remove(&name)),
            (false, _) => world.balancers.set(&path, is_new.then_some(document)),
        }
        let verb = if is_new { "made" } else { "deleted" };
        done.push(format!("{verb} {path}"));
        world.neighbours.extend(is_new.then_some(path));
    }
    done.join(", ")
}

fn regional(world: &World, collection: &str, name: &str) -> String {
    let project = world.layout.project;
    format!("projects/{project}/regions/{REGION}/{collection}/{name}")
}

/// Some have the default cluster's prefix or its description, and some have both.
fn route(world: &World, number: u64) -> Part {
    let uid = format!("0ddc0ffe-0000-4000-8000-{number:012}");
    let (name, description, to_machine) = match number % 4 {
        0 => (format!("office-vpn-{number}"), "to the office", false),
        1 => (format!("kubernetes-vpn-{number}"), "k8s-node-route", false),
        2 => (format!("kubernetes-2-{uid}"), "k8s-node-route", true),
        _ => (format!("kubernetes-{uid}"), "k8s-node-route", true),
    };
    let (layout, path) = (world.layout, routes::path(world.layout, &name));
    let mut route = json!({
        "kind": "compute#route", "description": description, "priority": 1000,
        "network": layout.network_link(), "selfLink": format!("{LINK_BASE}{path}"),
    });
    if to_machine {
        let zone = format!("{LINK_BASE}projects/{}/zones/{}", layout.project, ZONES[0]);
        route["destRange"] = format!("10.245.{number}.0/24").into();
        route["nextHopInstance"] = format!("{zone}/instances/other-{number}").into();
    } else {
        let global = format!("{LINK_BASE}projects/{}/global", layout.network_project);
        route["destRange"] = format!("10.244.{}.0/24", 200 + number).into();
        route["nextHopGateway"] = format!("{global}/gateways/default-internet-gateway").into();
    }
    (path, route)
}

fn firewall(world: &World, name: &str, variant: u64) -> Part {
    let verdict = if variant == 0 { "denied" } else { "allowed" };
    let firewall = json!({
        "network": world.layout.network_link(), "direction": "INGRESS", "disabled": false,
        "priority": 900 + 50 * variant, "sourceRanges": ["0.0.0.0/0"],
        verdict: [{"IPProtocol": "tcp", "ports": [(FIRST_PORT + variant).to_string()]}],
    });
    let host = world.layout.network_project;
    (format!("projects/{host}/global/firewalls/{name}"), firewall)
}

fn address(world: &World, name: &str, ip: &str) -> Part {
    let address = json!({"address": ip, "addressType": "EXTERNAL", "networkTier": "PREMIUM"});
    (regional(world, "addresses", name), address)
}

fn other_clusters_balancer(world: &World, variant: u64) -> Vec<Part> {
    let (name, ip) = (format!("a0dd{variant:028}"), format!("192.0.2.{variant}"));
    let (project, port) = (world.layout.project, FIRST_PORT + variant);
    let checks = format!("projects/{project}/global/httpHealthChecks");
    let check = match variant {
        0 => format!("{checks}/{OTHER_CLUSTER}-node"),
        _ => format!("{checks}/{name}"),
    };
    let pool = regional(world, "targetPools", &name);
    let rule = json!({
        "IPAddress": ip, "IPProtocol": "TCP", "portRange": format!("{port}-{port}"),
        "loadBalancingScheme": "EXTERNAL", "networkTier": "PREMIUM",
        "target": format!("{LINK_BASE}{pool}"),
    });
    let members = json!({"healthChecks": [format!("{LINK_BASE}{check}")]});
    let mut parts = vec![
        address(world, &name, &ip),
        firewall(world, &format!("k8s-fw-{name}"), variant),
        (check, json!({"port": port, "requestPath": "/healthz"})),
        (pool, members),
        (regional(world, "forwardingRules", &name), rule),
    ];
    let description = format!(r#"{{"kubernetes.io/service-name":"default/web-{variant}"}}"#);
    for (_, document) in &mut parts {
        document["description"] = description.as_str().into();
    }
    parts
}

fn other_clusters_group(world: &World, variant: u64) -> Part {
    let (project, zone) = (world.layout.project, ZONES[variant as usize % ZONES.len()]);
    let path = format!("projects/{project}/zones/{zone}/instanceGroups/{OTHER_GROUP}");
    (path, json!({}))
}

/// An address and a firewall whose names begin as those of a Service's.
fn look_alikes(world: &World, variant: u64) -> Vec<Part> {
    let suffix = format!("-copy-{variant}");
    let made = (world.neighbours.iter()).find_map(|path| path.strip_suffix(&suffix));
    let rules = clusters_own(world).filter(|path| path.contains("/forwardingRules/"));
    let model = made.or(rules.take(variant as usize + 1).last().map(String::as_str));
    let model = last_segment(model.unwrap_or("a")).trim_start_matches("k8s-fw-");
    let (name, ip) = (format!("{model}{suffix}"), format!("192.0.2.10{variant}"));
    vec![
        address(world, &name, &ip),
        firewall(world, &format!("k8s-fw-{name}"), variant),
    ]
}

/// As ingress-gce: it names a port in a group of the cluster's, and leads a backend service there.
/// When it is done with the group, it deletes it unless something else uses it.
fn share_group(world: &mut World, variant: u64) -> String {
    let zone = ZONES[variant as usize % ZONES.len()];
    let groups = format!("/zones/{zone}/instanceGroups/");
    let Some(path) = clusters_own(world).find(|p| p.contains(&groups)).cloned() else {
        return toggle(world, vec![other_clusters_group(world, variant)]);
    };
    let service = regional(world, "backendServices", &format!("k8s-be-{zone}"));
    let backends = json!({"backends": [{"group": format!("{LINK_BASE}{path}")}]});
    let done = toggle(world, vec![(service.clone(), backends)]);
    let mut group = world.balancers.documents[&path].clone();
    group["namedPorts"] = match world.neighbours.contains(&service) {
        true => json!([{"name": "port20000", "port": FIRST_PORT}]),
        false => Value::Null,
    };
    let group = super::admit::without_empty_fields(group);
    let is_used = world.balancers.user_of(&path).is_some();
    world.balancers.set(&path, is_used.then_some(group));
    done
}

/// What it sets on the cluster's checks and their firewalls goes with them, so it owns none of it.
fn tune_shared(world: &mut World, variant: u64) -> String {
    let shared = clusters_own(world).filter(|path| last_segment(path).contains("-node"));
    let Some(path) = shared.take(variant as usize + 1).last().cloned() else {
        return toggle(world, vec![other_clusters_group(world, variant)]);
    };
    let mut document = world.balancers.documents[&path].clone();
    match path.contains("/firewalls/") {
        true => document["logConfig"] = json!({"enable": document["logConfig"]["enable"] != true}),
        false => document["checkIntervalSec"] = (10 + variant).into(),
    }
    world.balancers.set(&path, Some(document));
    format!("tuned {path}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Cloud;

    #[tokio::test]
    async fn its_things_are_told_from_the_clusters_and_a_loss_shows() {
        let gce = Gce::start().await.unwrap();
        let group = "projects/moor-gce/zones/europe-west1-b/instanceGroups/k8s-ig--1";
        let rule = "projects/moor-gce/regions/europe-west1/forwardingRules/a1";
        gce.set_resource(group, Some(json!({"name": "k8s-ig--1"})));
        gce.set_resource(rule, Some(json!({"name": "a1"})));
        for choice in 0..24 {
            assert_ne!(gce.meddle(choice), "");
        }
        assert_eq!(gce.held_for_services(), [rule]);
        assert_eq!(gce.routes().len(), 6);
        let before = gce.belongings();
        assert!(before.values().all(|value| !value.is_null()));
        assert!(before.keys().any(|path| path.ends_with("/a1-copy-0")));

        gce.set_resource(group, Some(json!({"name": "k8s-ig--1"})));
        assert_ne!(gce.belongings(), before);
        gce.meddle(6);
        assert!(!gce.api.world().balancers.documents.contains_key(group));
    }
}
