//! A wish, as a Service spells it.

use std::net::IpAddr;

use kubemoor_sim::Estate;
use serde_json::{Value, json};

use crate::script::{Port, Role, Slip, Wish};

pub(super) const PREFIX: &str = "service.beta.kubernetes.io/";

/// The annotations and the spec, as a merge patch.
pub(super) fn spell(wish: &Wish, estate: &Estate) -> (Value, Value) {
    let (key, invalid) = match wish.provider {
        "azure" => (
            format!("{PREFIX}azure-load-balancer-tcp-idle-timeout"),
            "soon",
        ),
        "aws" => (
            format!("{PREFIX}aws-load-balancer-healthcheck-interval"),
            "soon",
        ),
        _ => ("cloud.google.com/network-tier".to_owned(), "Gold"),
    };
    let mut annotations = json!({
        "kubemoor.io/cloud": wish.provider,
        key: (wish.slip == Some(Slip::BadValue)).then_some(invalid),
    });
    if let Some((key, value)) = wish.annotation {
        annotations[key] = value.into();
    }
    let mut ranges = Vec::from_iter(wish.sources.iter().map(network_of));
    ranges.extend((wish.slip == Some(Slip::BadRange)).then(|| "100.64.0.7/24".to_owned()));
    let mut address = None;
    if wish.has_lent_group() {
        annotations[format!("{PREFIX}aws-load-balancer-security-groups")] = json!(estate.lent.name);
        ranges.clear();
    } else if wish.role == Role::Borrower {
        address = Some(&estate.lent.address);
    }
    let policy = if wish.local { "Local" } else { "Cluster" };
    let spec = json!({
        "type": if wish.balanced { "LoadBalancer" } else { "ClusterIP" },
        "ports": ports(wish.ports.iter().copied()),
        "ipFamilies": wish.families,
        "ipFamilyPolicy": family_policy(wish.families),
        "externalTrafficPolicy": wish.balanced.then_some(policy),
        "loadBalancerIP": address,
        "loadBalancerSourceRanges": (wish.balanced && !ranges.is_empty()).then_some(ranges),
    });
    (annotations, spec)
}

pub(super) fn ports(ports: impl IntoIterator<Item = Port>) -> Value {
    let spell = |(protocol, port): Port| {
        let name = format!("{}-{port}", protocol.name().to_lowercase());
        json!({"name": name, "protocol": protocol.name(), "port": port})
    };
    ports.into_iter().map(spell).collect()
}

pub(super) fn family_policy(families: &[&str]) -> &'static str {
    match families {
        [_] => "SingleStack",
        _ => "RequireDualStack",
    }
}

/// The /24 or /64 of an address.
pub(crate) fn network_of(address: &IpAddr) -> String {
    let length = if address.is_ipv4() { 24 } else { 64 };
    ipnet::IpNet::new_assert(*address, length)
        .trunc()
        .to_string()
}
