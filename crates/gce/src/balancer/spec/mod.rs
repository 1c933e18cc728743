//! What a Service asks for. Pure.

mod sources;

use std::{collections::BTreeSet, net::Ipv4Addr};

use kubemoor_model::{
    Event, EventReason, IpFamily, quoted,
    services::{
        AddressRequest, Annotations, Catalog, Parsed, Protocol, Refusal, Scheme, Service, Sources,
    },
};

pub(super) use self::sources::RANGES_IN_A_FIREWALL;
use super::Settings;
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
/// Controllers write their own keys under the same domains, so the domains alone would not do.
const PREFIXES: [&str; 9] = [
    "alpha.cloud.google.com/load-balancer",
    "cloud.google.com/internal-",
    "cloud.google.com/l4-",
    "cloud.google.com/load-balancer",
    "cloud.google.com/network-",
    "networking.gke.io/internal-",
    "networking.gke.io/l4-",
    "networking.gke.io/load-balancer",
    "networking.gke.io/weighted-",
];
/// What only ingress-gce reads, after `networking.gke.io/`.
const OF_INGRESS_GCE: [&str; 5] = [
    "l4-logging-config-map",
    "l4-strong-session-affinity",
    "load-balancer-ip-addresses",
    "load-balancer-subnet",
    "weighted-load-balancing",
];
/// The Node label that names the subnet of a GKE node pool.
pub(super) const POOL_SUBNET_LABEL: &str = "cloud.google.com/gke-node-pool-subnet";

/// The port on which kube-proxy answers for the Node as a whole.
const NODE_HEALTH_PORT: u16 = 10256;

/// The kinds of load balancer. Each has a scheme, a kind of target and a finalizer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BalancerKind {
    /// A public address in front of a target pool.
    ExternalPool,
    /// A private address in front of a backend service.
    InternalService,
}

impl BalancerKind {
    pub(super) const BOTH: [Self; 2] = [Self::ExternalPool, Self::InternalService];

    pub(super) fn scheme(self) -> Scheme {
        match self {
            Self::ExternalPool => Scheme::Public,
            Self::InternalService => Scheme::Internal,
        }
    }

    pub(super) const fn finalizer(self) -> &'static str {
        match self {
            Self::ExternalPool => "gke.networking.io/l4-netlb-v1",
            Self::InternalService => "gke.networking.io/l4-ilb-v1",
        }
    }
}

/// What can be read of any Service.
pub(crate) struct Basics {
    /// The kind that it asks for. As upstream does, this takes any doubtful value for external.
    pub(super) kind: BalancerKind,
    /// The kinds whose finalizers it has, and of which something may therefore have been built.
    pub(super) claimed: Vec<BalancerKind>,
    /// Why ingress-gce builds the kind that it asks for, if it does.
    pub(super) other_controller: Option<String>,
}

/// A valid Service.
pub(crate) struct Spec {
    pub(super) kind: BalancerKind,
    pub(super) protocol: Protocol,
    pub(super) ports: BTreeSet<u16>,
    /// The ranges for its firewall. With none it has no firewall, since that would admit everyone.
    pub(super) sources: BTreeSet<String>,
    pub(super) client_ip_affinity: bool,
    /// It has a health check of its own, and not the cluster's.
    pub(super) local: bool,
    pub(super) check_port: u16,
    pub(super) requested_ip: Option<String>,
    /// The network tier, as the API spells it.
    pub(super) tier: Option<&'static str>,
    pub(super) subnet: Option<String>,
    pub(super) global_access: bool,
    pub(super) shares_backend: bool,
}

pub(super) fn catalog() -> Catalog {
    let known = [GLOBAL_ACCESS, SUBNET, RBS, TIER].into_iter();
    Catalog {
        prefixes: PREFIXES.into(),
        known: Catalog::keys("", known.chain(TYPE).chain(BACKEND_SHARE)),
        restrictions: Catalog::keys("", TYPE),
        of_others: Catalog::keys("networking.gke.io/", OF_INGRESS_GCE),
    }
}

pub(super) fn parse(service: &Service, settings: &Settings) -> Parsed<Basics, Spec> {
    let (basics, ranges) = (Basics::of(service), sources::ranges(service));
    let (sources, mut warnings) = (ranges.sources(), ranges.left_out);
    let spec = Spec::of(service, basics.kind, &sources);
    if spec.is_ok() {
        warnings.extend(of_the_other_kind(service, basics.kind));
    }
    let unenforced = (!sources.is_open() && !settings.manages_firewalls).then(|| {
        EventReason::SourceRangesIgnored.because(
            "The cloud config has firewall-rules-management = Disabled, so kubemoor can't enforce \
             source ranges. The network's own firewall rules decide who reaches a Service",
        )
    });
    Parsed {
        addresses: spec.iter().map(Spec::address_request).collect(),
        watched_labels: vec![POOL_SUBNET_LABEL.into()],
        warnings,
        unenforced,
        sources,
        basics,
        spec,
    }
}

/// A warning for each annotation that asks something of the kind that the Service doesn't have.
fn of_the_other_kind(service: &Service, kind: BalancerKind) -> Vec<Event> {
    let [old_share, share] = BACKEND_SHARE;
    let (keys, kind): (&[_], _) = match kind {
        BalancerKind::ExternalPool => (&[SUBNET, GLOBAL_ACCESS, old_share, share], "external"),
        BalancerKind::InternalService => (&[TIER, RBS], "internal"),
    };
    let is_set = |key: &&&str| {
        (service.annotation(key))
            .is_some_and(|it| !["", "false", "disabled", "Premium"].contains(&it))
    };
    let warning = |key| {
        let message = format!("The annotation {key} has no effect, as the load balancer is {kind}");
        EventReason::IgnoredAnnotation.because(message)
    };
    keys.iter().filter(is_set).map(warning).collect()
}

impl Basics {
    pub(super) fn of(service: &Service) -> Self {
        let kind = match TYPE.iter().find_map(|key| service.annotation(key)) {
            Some("Internal" | "internal") => BalancerKind::InternalService,
            _ => BalancerKind::ExternalPool,
        };
        let has = |finalizer: &str| service.finalizers.iter().any(|name| name == finalizer);
        let claimed = Vec::from_iter(
            BalancerKind::BOTH
                .into_iter()
                .filter(|it| has(it.finalizer())),
        );
        let of_ingress_gce = |names: &[&str]| {
            let found = names.iter().find(|name| has(name))?;
            Some(format!("its finalizer {found} is ingress-gce's"))
        };
        let other_controller = match kind {
            _ if claimed.contains(&kind) => None,
            BalancerKind::ExternalPool if service.annotation(RBS) == Some("enabled") => {
                Some(format!("{RBS} leaves it to ingress-gce"))
            }
            BalancerKind::ExternalPool => of_ingress_gce(&[
                "gke.networking.io/l4-netlb-v2",
                "gke.networking.io/l4-netlb-v3",
            ]),
            BalancerKind::InternalService => of_ingress_gce(&["gke.networking.io/l4-ilb-v2"]),
        };
        Self {
            kind,
            claimed,
            other_controller,
        }
    }
}

impl Spec {
    fn of(service: &Service, kind: BalancerKind, sources: &Sources) -> Result<Self, Refusal> {
        let annotations = Annotations {
            service,
            prefix: "",
        };
        service.check_lists()?;
        let internal = kind.scheme() == Scheme::Internal;
        if !internal {
            require_external(annotations)?;
        }
        if service.families == [IpFamily::V6] {
            return Err("spec.ipFamilies: these GCE load balancers have no IPv6".into());
        }
        let requested_ip = service.load_balancer_ip.clone().filter(|ip| !ip.is_empty());
        if let Some(ip) = (requested_ip.as_ref()).filter(|ip| ip.parse::<Ipv4Addr>().is_err()) {
            return Err(
                format!("spec.loadBalancerIP: {} is not an IPv4 address", quoted(ip)).into(),
            );
        }
        let subnet = annotations.text(SUBNET).filter(|_| internal);
        if subnet.is_some_and(|name| !is_resource_name(name)) {
            return Err(annotations.invalid(SUBNET, "is not a subnet's name"));
        }
        let tier = match annotations.get(TIER).filter(|_| !internal) {
            None => None,
            Some("Premium") => Some("PREMIUM"),
            Some("Standard") => Some("STANDARD"),
            Some(_) => return Err(annotations.invalid(TIER, "is not Premium or Standard")),
        };
        let check_port = match service.local_traffic {
            true => {
                (service.health_check_node_port).ok_or("spec.healthCheckNodePort is not set")?
            }
            false => NODE_HEALTH_PORT,
        };
        let protocol = service.single_protocol()?;
        if protocol == Protocol::Sctp {
            return Err("spec.ports: GCE forwards TCP or UDP, not SCTP".into());
        }
        let is_on = |key: &str| internal && annotations.get(key) == Some("true");
        Ok(Self {
            kind,
            protocol,
            ports: service.ports.iter().map(|port| port.port).collect(),
            sources: sources.ipv4_ranges(),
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

    pub(super) fn scheme(&self) -> Scheme {
        self.kind.scheme()
    }

    pub(super) fn affinity(&self) -> &'static str {
        if self.client_ip_affinity {
            "CLIENT_IP"
        } else {
            "NONE"
        }
    }

    /// An empty subnet stands for the cluster's.
    fn address_request(&self) -> AddressRequest {
        let tier = self.tier.map(|tier| ("tier", tier.to_owned()));
        let subnet = ("subnet", self.subnet.clone().unwrap_or_default());
        AddressRequest {
            family: IpFamily::V4,
            scheme: self.scheme(),
            ip: self.requested_ip.as_ref().and_then(|ip| ip.parse().ok()),
            traits: tier.into_iter().chain([subnet]).collect(),
        }
    }
}

/// A Service that seems to want privacy is never made public.
fn require_external(annotations: Annotations) -> Result<(), Refusal> {
    match TYPE
        .iter()
        .find_map(|key| Some((key, annotations.text(key)?)))
    {
        Some((key, "Internal" | "internal")) => {
            Err(format!("{key} is hidden by an empty {}", TYPE[0]).into())
        }
        Some((key, value)) if !value.eq_ignore_ascii_case("external") => {
            Err(annotations.invalid(key, "is not Internal or External"))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_exactly_the_annotations_that_are_read() {
        let manual = include_str!("../../../../../docs/gce-load-balancers.md");
        let (_, rest) = manual.split_once("## Annotations").unwrap();
        let rows = rest.lines().take_while(|line| !line.starts_with("## "));
        let listed = rows.filter_map(|row| row.strip_prefix("| `")?.split('`').next());
        let common = "service.beta.kubernetes.io/load-balancer-source-ranges";
        let known = catalog().known;
        let read: BTreeSet<_> = known.iter().map(String::as_str).chain([common]).collect();
        assert_eq!(listed.collect::<BTreeSet<_>>(), read);
    }
}
