//! From a Service to what its load balancer must be, or to why it can't have one.

pub(super) mod annotations;
mod classic;
mod network;

use std::collections::BTreeSet;

use kubemoor_model::services::{MIXED_PROTOCOLS, Protocol, Service};

pub(super) use self::{
    classic::Classic,
    network::{Network, NetworkPort},
};
use super::{
    Settings,
    spec::annotations::{Annotations, Pairs},
};

pub(super) const ANYWHERE: &str = "0.0.0.0/0";
/// Several times what the security groups of one interface can hold.
const RULE_LIMIT: usize = 5000;
const TRAFFIC_PORT: &str = "traffic-port";

pub(super) struct Spec {
    pub(super) internal: bool,
    pub(super) protocol: &'static str,
    /// IPv4 ranges; never none.
    pub(super) sources: BTreeSet<String>,
    pub(super) user_tags: Pairs,
    pub(super) subnets: Option<Vec<String>>,
    pub(super) groups: Vec<String>,
    pub(super) node_labels: Pairs,
    pub(super) tls_policy: Option<String>,
    /// The balancer's attributes, by the API's names. An empty one is not asked for.
    pub(super) attributes: Vec<(&'static str, String)>,
    pub(super) kind: Kind,
}

pub(super) enum Kind {
    Classic(Classic),
    Network(Network),
}

impl Spec {
    pub(super) fn of(service: &Service, settings: &Settings) -> Result<Self, String> {
        service.check_lists()?;
        let annotations = Annotations(service);
        let protocol = protocol(service)?;
        if service.client_ip_affinity {
            return Err("AWS load balancers do not support sessionAffinity: ClientIP".into());
        }
        if service.load_balancer_ip.is_some() {
            return Err("AWS load balancers do not support spec.loadBalancerIP".into());
        }
        let ports: Vec<_> = (service.ports.iter())
            .filter_map(|port| Some((port, port.node_port?)))
            .collect();
        let subnets = annotations
            .get("subnets")
            .map(|_| annotations.list("subnets"));
        if subnets.as_ref().is_some_and(Vec::is_empty) {
            return Err(annotations.refusal("subnets", "names no subnet"));
        }
        let (kind, attributes) = if annotations.asks_for_network() {
            (
                Kind::Network(network::of(annotations, &ports, settings)?),
                network::attributes(annotations)?,
            )
        } else {
            (
                Kind::Classic(classic::of(annotations, &ports, settings)?),
                classic::attributes(annotations)?,
            )
        };
        Ok(Self {
            internal: annotations
                .text("internal")
                .is_some_and(|value| value != "false"),
            protocol,
            sources: sources(service)?,
            user_tags: annotations.pairs("additional-resource-tags"),
            subnets,
            groups: annotations.list("security-groups"),
            node_labels: annotations.pairs("target-node-labels"),
            tls_policy: annotations
                .text("ssl-negotiation-policy")
                .map(str::to_owned),
            attributes,
            kind,
        })
    }
}

fn protocol(service: &Service) -> Result<&'static str, String> {
    let first = service
        .ports
        .first()
        .ok_or("the Service has no ports")?
        .protocol;
    if service.ports.iter().any(|port| port.protocol != first) {
        return Err(MIXED_PROTOCOLS.into());
    }
    match (first, Annotations(service).asks_for_network()) {
        (Protocol::Tcp, _) => Ok("tcp"),
        (Protocol::Udp, true) => Ok("udp"),
        (_, true) => Err(format!(
            "a Network Load Balancer does not support the protocol {first}"
        )),
        (_, false) => Err(format!(
            "a Classic Load Balancer does not support the protocol {first}"
        )),
    }
}

/// These balancers have no IPv6 address, so an IPv6 range admits nobody.
fn sources(service: &Service) -> Result<BTreeSet<String>, String> {
    let ranges = service.allowed_sources()?;
    if ranges.len() * service.ports.len() > RULE_LIMIT {
        return Err(format!(
            "its source ranges times its ports are over the limit of {RULE_LIMIT} rules"
        ));
    }
    let usable = ranges.iter().filter(|range| range.addr().is_ipv4());
    let usable: BTreeSet<_> = usable.map(ToString::to_string).collect();
    match (ranges.is_empty(), usable.is_empty()) {
        (true, _) => Ok([ANYWHERE.to_owned()].into()),
        (false, true) => {
            Err("all source ranges are IPv6, but the load balancer has only IPv4".into())
        }
        (false, false) => Ok(usable),
    }
}

fn local_probe(service: &Service) -> Option<u16> {
    service
        .health_check_node_port
        .filter(|_| service.local_traffic)
}

/// A setting's details count only while it is on.
fn details(on: bool, value: Option<impl ToString>) -> String {
    value
        .filter(|_| on)
        .map(|value| value.to_string())
        .unwrap_or_default()
}
