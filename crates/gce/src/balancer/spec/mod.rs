//! What a Service asks for. Pure.

use std::{collections::BTreeSet, net::Ipv4Addr};

use kubemoor_model::{
    IpFamily, quoted,
    services::{MIXED_PROTOCOLS, Protocol, Service},
};

use crate::names::is_resource_name;

const TYPE: [&str; 2] = [
    "networking.gke.io/load-balancer-type",
    "cloud.google.com/load-balancer-type",
];
const GLOBAL_ACCESS: &str = "networking.gke.io/internal-load-balancer-allow-global-access";
const SUBNET: &str = "networking.gke.io/internal-load-balancer-subnet";
const RBS: &str = "cloud.google.com/l4-rbs";
const TIER: &str = "cloud.google.com/network-tier";
const BACKEND_SHARE: [&str; 2] = [
    "alpha.cloud.google.com/load-balancer-backend-share",
    "cloud.google.com/load-balancer-backend-share",
];

/// Where kube-proxy answers for the Node as a whole.
const NODE_HEALTH_PORT: u16 = 10256;

/// The two kinds of load balancer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BalancerKind {
    External,
    Internal,
}

impl BalancerKind {
    pub(super) const BOTH: [Self; 2] = [Self::ExternalPool, Self::InternalService];

    /// As upstream reads it, which takes any doubtful value for external.
    pub(super) fn of(service: &Service) -> Self {
        match TYPE.iter().find_map(|key| service.annotation(key)) {
            Some("Internal" | "internal") => Self::InternalService,
            _ => Self::ExternalPool,
        }
    }

    pub(super) const fn finalizer(self) -> &'static str {
        match self {
            Self::ExternalPool => "gke.networking.io/l4-netlb-v1",
            Self::InternalService => "gke.networking.io/l4-ilb-v1",
        }
    }

    /// Whether something of this kind may have been built for `service`.
    pub(super) fn has_claimed(self, service: &Service) -> bool {
        service.finalizers.iter().any(|f| f == self.finalizer())
    }
}

/// A valid Service.
pub(super) struct Spec {
    pub(super) kind: BalancerKind,
    pub(super) protocol: Protocol,
    pub(super) ports: BTreeSet<u16>,
    pub(super) sources: Vec<String>,
    pub(super) client_ip_affinity: bool,
    /// It has a health check of its own, and not the cluster's.
    pub(super) local: bool,
    pub(super) check_port: u16,
    pub(super) requested_ip: Option<String>,
    /// As the API spells it.
    pub(super) tier: Option<&'static str>,
    pub(super) subnet: Option<String>,
    pub(super) global_access: bool,
    pub(super) shares_backend: bool,
}

impl Spec {
    /// Whether the Service admits every source.
    pub(super) fn is_open(&self) -> bool {
        self.sources.iter().any(|range| range == "0.0.0.0/0")
    }

    pub(super) fn parse(service: &Service) -> Result<Self, String> {
        service.check_lists()?;
        let kind = certain_kind(service)?;
        if service.families == [IpFamily::V6] {
            return Err("spec.ipFamilies: these GCE load balancers have no IPv6".into());
        }
        let allowed = service.allowed_sources()?;
        // A firewall holds one family, and no IPv6 client can reach an IPv4 address.
        let usable = allowed.iter().filter(|range| range.addr().is_ipv4());
        let mut sources: BTreeSet<_> = usable.map(ToString::to_string).collect();
        if allowed.is_empty() {
            sources.insert("0.0.0.0/0".into());
        } else if sources.is_empty() {
            return Err("the source ranges are all IPv6, and the load balancer is IPv4".into());
        }
        let requested_ip = service.load_balancer_ip.clone().filter(|ip| !ip.is_empty());
        if let Some(ip) = (requested_ip.as_ref()).filter(|ip| ip.parse::<Ipv4Addr>().is_err()) {
            return Err(format!(
                "spec.loadBalancerIP: {ip:?} is not an IPv4 address"
            ));
        }
        let internal = kind == BalancerKind::InternalService;
        let subnet = (service.annotation(SUBNET)).filter(|name| internal && !name.is_empty());
        if let Some(name) = subnet.filter(|name| !is_resource_name(name)) {
            return Err(format!("{SUBNET}: {} is not a subnet's name", quoted(name)));
        }
        let tier = match service.annotation(TIER).filter(|_| !internal) {
            None => None,
            Some("Premium") => Some("PREMIUM"),
            Some("Standard") => Some("STANDARD"),
            Some(other) => {
                return Err(format!(
                    "{TIER}: {} is not Premium or Standard",
                    quoted(other)
                ));
            }
        };
        let check_port = match (service.local_traffic, service.health_check_node_port) {
            (false, _) => NODE_HEALTH_PORT,
            (true, Some(port)) => port,
            (true, None) => return Err("spec.healthCheckNodePort is not set".into()),
        };
        let is_on = |key: &str| internal && service.annotation(key) == Some("true");
        Ok(Self {
            kind,
            protocol: protocol(service)?,
            ports: service.ports.iter().map(|port| port.port).collect(),
            sources: sources.into_iter().collect(),
            client_ip_affinity: service.client_ip_affinity,
            local: service.local_traffic,
            check_port,
            requested_ip,
            tier,
            subnet: subnet.map(str::to_owned),
            global_access: is_on(GLOBAL_ACCESS),
            shares_backend: !service.local_traffic && BACKEND_SHARE.into_iter().any(is_on),
        })
    }

    pub(super) fn affinity(&self) -> &'static str {
        if self.client_ip_affinity {
            "CLIENT_IP"
        } else {
            "NONE"
        }
    }
}

/// A Service that seems to want privacy is never made public.
fn certain_kind(service: &Service) -> Result<BalancerKind, String> {
    let mut stated = (TYPE.iter()).filter_map(|key| Some((key, service.annotation(key)?)));
    match (BalancerKind::of(service), stated.find(|(_, v)| !v.is_empty())) {
        (BalancerKind::ExternalPool, Some((key, value))) if !value.eq_ignore_ascii_case("external") => {
            Err(match value {
                "Internal" | "internal" => format!("{key} is hidden by an empty {}", TYPE[0]),
                _ => format!("{key}: {} is not Internal or External", quoted(value)),
            })
        }
        (kind, _) => Ok(kind),
    }
}

fn protocol(service: &Service) -> Result<Protocol, String> {
    let protocols: BTreeSet<_> = service.ports.iter().map(|port| port.protocol).collect();
    match Vec::from_iter(protocols)[..] {
        [] => Err("spec.ports is empty".into()),
        [Protocol::Sctp] => Err("spec.ports: GCE forwards TCP or UDP, not SCTP".into()),
        [only] => Ok(only),
        _ => Err(MIXED_PROTOCOLS.into()),
    }
}

/// Why ingress-gce builds the kind of load balancer that `service` now asks for, if it does.
pub(super) fn other_controller(service: &Service) -> Option<String> {
    let kind = BalancerKind::of(service);
    let theirs: &[&str] = match kind {
        _ if kind.has_claimed(service) => return None,
        BalancerKind::ExternalPool if service.annotation(RBS) == Some("enabled") => {
            return Some(format!("{RBS} leaves it to ingress-gce"));
        }
        BalancerKind::ExternalPool => &[
            "gke.networking.io/l4-netlb-v2",
            "gke.networking.io/l4-netlb-v3",
        ],
        BalancerKind::InternalService => &["gke.networking.io/l4-ilb-v2"],
    };
    let found = (service.finalizers.iter()).find(|f| theirs.contains(&f.as_str()))?;
    Some(format!("its finalizer {found} is ingress-gce's"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_exactly_the_annotations_that_are_read() {
        let manual = include_str!("../../../../docs/gce-load-balancers.md");
        let (_, rest) = manual.split_once("## Annotations").unwrap();
        let rows = rest.lines().take_while(|line| !line.starts_with("## "));
        let listed = rows.filter_map(|row| row.strip_prefix("| `")?.split('`').next());
        let common = "service.beta.kubernetes.io/load-balancer-source-ranges";
        let read = [GLOBAL_ACCESS, SUBNET, RBS, TIER, common];
        let read: BTreeSet<_> = read.into_iter().chain(TYPE).chain(BACKEND_SHARE).collect();
        assert_eq!(listed.collect::<BTreeSet<_>>(), read);
    }
}
