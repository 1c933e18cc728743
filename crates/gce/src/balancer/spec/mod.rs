//! What a Service asks for. Pure.

mod frontend;
mod kind;
mod sources;

use std::{collections::BTreeSet, net::IpAddr};

use kubemoor_model::{
    Event, EventReason, IpFamily, quoted,
    services::{
        AddressRequest, Annotations, Catalog, FamilyRule, Parsed, Protocol, Refusal, Scheme,
        Service, Sources,
    },
};

pub(crate) use self::kind::BalancerKind;
pub(super) use self::{frontend::Spec, sources::RANGES_IN_A_FIREWALL};
use super::{
    Settings,
    frontend::{Frontend, family_of, has_finalizer},
    ports,
};
use crate::names::is_resource_name;

const TYPE: [&str; 2] = [
    "networking.gke.io/load-balancer-type",
    "cloud.google.com/load-balancer-type",
];
const GLOBAL_ACCESS: &str = "networking.gke.io/internal-load-balancer-allow-global-access";
const SUBNET: &str = "networking.gke.io/internal-load-balancer-subnet";
/// ingress-gce also takes it for an internal IPv4 address, which upstream has not, so that would move.
pub(super) const IPV6_SUBNET: &str = "networking.gke.io/load-balancer-subnet";
pub(super) const ADDRESSES: &str = "networking.gke.io/load-balancer-ip-addresses";
pub(super) const FAMILIES: FamilyRule = FamilyRule {
    annotation: "kubemoor.io/ip-address-type",
    translates: false,
};
const LOAD_BALANCER_IP: &str = "spec.loadBalancerIP";
/// The checker's trait for an address that no reservation in [`ADDRESSES`] would replace.
pub(super) const IS_NAMED: (&str, &str) = ("reservation", "named");
const RBS: &str = "cloud.google.com/l4-rbs";
pub(super) const TIER: &str = "cloud.google.com/network-tier";
const BACKEND_SHARE: [&str; 2] = [
    "alpha.cloud.google.com/load-balancer-backend-share",
    "cloud.google.com/load-balancer-backend-share",
];
/// Controllers write their own keys under the same domains, so the domains alone would not do.
const PREFIXES: [&str; 11] = [
    "alpha.cloud.google.com/load-balancer",
    "cloud.google.com/internal-",
    "cloud.google.com/l4-",
    "cloud.google.com/load-balancer",
    "cloud.google.com/network-",
    "kubemoor.io/ip-",
    "networking.gke.io/internal-",
    "networking.gke.io/ip-collection",
    "networking.gke.io/l4-",
    "networking.gke.io/load-balancer",
    "networking.gke.io/weighted-",
];
/// What only ingress-gce reads, after `networking.gke.io/`.
const OF_INGRESS_GCE: [&str; 4] = [
    "ip-collection-v6",
    "l4-logging-config-map",
    "l4-strong-session-affinity",
    "weighted-load-balancing",
];
/// The Node label that names the subnet of a GKE node pool.
pub(super) const POOL_SUBNET_LABEL: &str = "cloud.google.com/gke-node-pool-subnet";

/// The port on which kube-proxy answers for the Node as a whole.
const NODE_HEALTH_PORT: u16 = 10256;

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
pub(crate) struct ServiceSpec {
    /// What all its frontends start from: that of IPv4, with every port and no source.
    pub(super) common: Spec,
    /// The families that it asks for. A load balancer that is being served may keep others.
    families: Vec<IpFamily>,
    pub(super) has_family_annotation: bool,
    ipv6_subnet: Option<String>,
    /// The names of the reservations whose IPs it asks for.
    pub(super) reservations: Vec<String>,
}

pub(super) fn catalog() -> Catalog {
    let known = [
        GLOBAL_ACCESS,
        SUBNET,
        IPV6_SUBNET,
        ADDRESSES,
        RBS,
        TIER,
        FAMILIES.annotation,
    ]
    .into_iter();
    Catalog {
        prefixes: PREFIXES.into(),
        known: Catalog::keys("", known.chain(TYPE).chain(BACKEND_SHARE)),
        restrictions: Catalog::keys("", TYPE),
        of_others: Catalog::keys("networking.gke.io/", OF_INGRESS_GCE),
    }
}

pub(super) fn parse(service: &Service, settings: &Settings) -> Parsed<Basics, ServiceSpec> {
    let (basics, ranges) = (Basics::of(service), sources::ranges(service));
    let (sources, mut warnings) = (ranges.sources(), ranges.left_out);
    let spec = ServiceSpec::of(service, basics.kind);
    if spec.is_ok() {
        warnings.extend(without_effect(service, basics.kind));
    }
    // A Service whose IPv6 alone would be restricted goes without IPv6, unless it has that already.
    let is_open = match service.families[..] {
        [IpFamily::V6] => sources.is_open_to(IpFamily::V6),
        _ if Frontend::IPV6.is_claimed_by(service) => {
            sources.is_open() && sources.is_open_to(IpFamily::V6)
        }
        _ => sources.is_open(),
    };
    let unenforced = (!is_open && !settings.manages_firewalls).then(|| {
        EventReason::SourceRangesIgnored.because(
            "The cloud config has firewall-rules-management = Disabled, so kubemoor can't enforce \
             source ranges. The network's own firewall rules decide who reaches a Service",
        )
    });
    let requests = |it: &ServiceSpec| {
        Vec::from_iter(it.families.iter().map(|family| it.address_request(*family)))
    };
    Parsed {
        addresses: spec.iter().flat_map(requests).collect(),
        watched_labels: vec![POOL_SUBNET_LABEL.into()],
        warnings,
        unenforced,
        sources,
        basics,
        spec,
    }
}

/// A warning for each annotation that asks something of a kind or family that the Service lacks.
fn without_effect(service: &Service, kind: BalancerKind) -> Vec<Event> {
    let [old_share, share] = BACKEND_SHARE;
    let (keys, cause): (&[_], _) = match kind.scheme() {
        Scheme::Public => (&[SUBNET, GLOBAL_ACCESS, old_share, share], "is external"),
        Scheme::Internal => (&[TIER, RBS], "is internal"),
    };
    let mut idle = Vec::from_iter(keys.iter().map(|key| (*key, cause)));
    idle.extend(
        (!service.families.contains(&IpFamily::V6)).then_some((IPV6_SUBNET, "has no IPv6")),
    );
    let is_set = |(key, _): &(&str, _)| {
        (service.annotation(key))
            .is_some_and(|it| !["", "false", "disabled", "Premium"].contains(&it))
    };
    let warning = |(key, cause)| {
        let message = format!("The annotation {key} has no effect, as the load balancer {cause}");
        EventReason::IgnoredAnnotation.because(message)
    };
    idle.into_iter().filter(is_set).map(warning).collect()
}

impl Basics {
    pub(super) fn of(service: &Service) -> Self {
        let kind = match TYPE.iter().find_map(|key| service.annotation(key)) {
            Some("Internal" | "internal") => BalancerKind::InternalService,
            _ => BalancerKind::ExternalPool,
        };
        let has = |finalizer: &str| has_finalizer(service, finalizer);
        let claimed = Vec::from_iter(
            BalancerKind::OF_IPV4
                .into_iter()
                .filter(|it| has(it.finalizer())),
        );
        let of_ingress_gce = |names: &[&str]| {
            let found = names.iter().find(|name| has(name))?;
            Some(format!("its finalizer {found} is ingress-gce's"))
        };
        let other_controller = match kind {
            _ if claimed.contains(&kind) => None,
            BalancerKind::InternalService => of_ingress_gce(&["gke.networking.io/l4-ilb-v2"]),
            _ if service.annotation(RBS) == Some("enabled") => {
                Some(format!("{RBS} leaves it to ingress-gce"))
            }
            _ => of_ingress_gce(&[
                "gke.networking.io/l4-netlb-v2",
                "gke.networking.io/l4-netlb-v3",
            ]),
        };
        Self {
            kind,
            claimed,
            other_controller,
        }
    }

    /// Whether it still has the finalizer of the scheme that it no longer asks for.
    pub(super) fn changes_scheme(&self) -> bool {
        self.claimed.iter().any(|kind| *kind != self.kind)
    }
}

impl ServiceSpec {
    pub(super) const MOST_RESERVATIONS: usize = 2;

    fn of(service: &Service, kind: BalancerKind) -> Result<Self, Refusal> {
        let annotations = Annotations {
            service,
            prefix: "",
        };
        service.check_lists()?;
        let internal = kind.scheme() == Scheme::Internal;
        if !internal {
            require_external(annotations)?;
        }
        let families = FAMILIES.asked(service)?;
        let requested_ip = service
            .load_balancer_ip
            .as_ref()
            .filter(|ip| !ip.is_empty());
        let requested_ip = requested_ip.map(|ip| match ip.parse::<IpAddr>() {
            Ok(ip) => Ok(ip.to_string()),
            Err(_) => Err(format!(
                "{LOAD_BALANCER_IP}: {} is not an IP address",
                quoted(ip)
            )),
        });
        let requested_ip = requested_ip.transpose()?;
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
        let ports = ports::of_service(service);
        ports.first().ok_or("spec.ports is empty")?;
        if ports.iter().any(|it| it.1 == Protocol::Sctp) {
            return Err("spec.ports: GCE forwards TCP or UDP, not SCTP".into());
        }
        let is_on = |key: &str| internal && annotations.get(key) == Some("true");
        let mut common = Spec {
            kind,
            ports,
            sources: BTreeSet::new(),
            client_ip_affinity: service.client_ip_affinity,
            local: service.local_traffic,
            check_port,
            requested_ip,
            requested_by: LOAD_BALANCER_IP,
            tier,
            subnet: subnet.map(str::to_owned),
            global_access: is_on(GLOBAL_ACCESS),
            shares_backend: !service.local_traffic && BACKEND_SHARE.into_iter().any(is_on),
            shares_ip: false,
        };
        common.shares_backend &= common.protocol().is_some();
        Ok(Self {
            common,
            families,
            has_family_annotation: annotations.text(FAMILIES.annotation).is_some(),
            ipv6_subnet: annotations.text(IPV6_SUBNET).map(str::to_owned),
            reservations: annotations.list(ADDRESSES),
        })
    }

    /// What it asks of one family, with both protocols.
    pub(super) fn in_family(&self, family: IpFamily, sources: &Sources) -> Spec {
        let mut spec = self.common.clone();
        spec.kind = spec.kind.in_family(family);
        spec.sources = sources.ranges_of(family);
        (spec.requested_ip).take_if(|ip| family_of(ip) != Some(family));
        if family == IpFamily::V6 {
            spec.subnet = self.ipv6_subnet.clone().or(spec.subnet);
            spec.shares_backend = false;
        }
        spec
    }

    /// An empty subnet stands for the cluster's.
    fn address_request(&self, family: IpFamily) -> AddressRequest {
        let spec = self.in_family(family, &Sources::default());
        let tier = spec.tier.map(|tier| ("tier", tier.to_owned()));
        let subnet = ("subnet", spec.subnet.clone().unwrap_or_default());
        let may_move = self.has_family_annotation || family == IpFamily::V6;
        let named = (may_move && !self.reservations.is_empty()).then_some(IS_NAMED);
        let named = named.map(|(key, value)| (key, value.to_owned()));
        AddressRequest {
            family,
            scheme: spec.scheme(),
            ip: spec.requested_ip.as_ref().and_then(|ip| ip.parse().ok()),
            traits: tier.into_iter().chain([subnet]).chain(named).collect(),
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
        let manual = include_str!("../../../../../docs/reference/gce-load-balancers.md");
        let (_, rest) = manual.split_once("## Annotations").unwrap();
        let rows = rest.lines().take_while(|line| !line.starts_with("## "));
        let listed = rows.filter_map(|row| row.strip_prefix("| `")?.split('`').next());
        let common = "service.beta.kubernetes.io/load-balancer-source-ranges";
        let known = catalog().known;
        let read: BTreeSet<_> = known.iter().map(String::as_str).chain([common]).collect();
        assert_eq!(listed.collect::<BTreeSet<_>>(), read);
    }
}
