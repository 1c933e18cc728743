//! Upstream's names and descriptions. They must match byte for byte.

use kubemoor_model::services::Protocol;

use super::{
    resource::{Document, Kind, Resource},
    spec::{BalancerKind, Spec},
};
use crate::{names::last_segment, network::Network};

/// The start of the SHA-1 of `None` and of `ClientIP`.
const AFFINITY_HASHES: [&str; 2] = ["6eef6648406c333a", "1668fd70f588116e"];

/// Where Google's health checks come from.
pub(super) const PROBE_RANGES: [&str; 4] = [
    "130.211.0.0/22",
    "209.85.152.0/22",
    "209.85.204.0/22",
    "35.191.0.0/16",
];

/// The names of one Service's resources, and of those that it shares.
#[derive(Clone)]
pub(super) struct Names {
    pub(super) project: String,
    pub(super) region: String,
    pub(super) network: Network,
    pub(super) link_base: String,
    pub(super) cluster_id: String,
    /// What most of its resources are called.
    pub(super) balancer: String,
    /// `NAMESPACE/NAME`.
    pub(super) service: String,
}

impl Names {
    pub(super) fn link(&self, resource: &Resource) -> String {
        format!("{}{}", self.link_base, resource.path)
    }

    pub(super) fn instance_link(&self, zone: &str, name: &str) -> String {
        let (base, project) = (&self.link_base, &self.project);
        format!("{base}projects/{project}/zones/{zone}/instances/{name}")
    }

    /// `subnet` is a name, or a link already.
    pub(super) fn subnet_link(&self, subnet: &str) -> String {
        let (base, host, region) = (&self.link_base, &self.network.project, &self.region);
        match subnet.contains('/') {
            true => subnet.to_owned(),
            false => format!("{base}projects/{host}/regions/{region}/subnetworks/{subnet}"),
        }
    }

    pub(super) fn rule(&self) -> Resource {
        self.named(Kind::ForwardingRule, &self.balancer)
    }

    pub(super) fn address(&self) -> Resource {
        self.named(Kind::Address, &self.balancer)
    }

    /// The target pool or the backend service that is the Service's alone.
    pub(super) fn own_target(&self, kind: BalancerKind) -> Resource {
        match kind {
            BalancerKind::ExternalPool => self.named(Kind::TargetPool, &self.balancer),
            BalancerKind::InternalService => self.named(Kind::BackendService, &self.balancer),
        }
    }

    pub(super) fn target(&self, spec: &Spec) -> Resource {
        let [none, client_ip] = AFFINITY_HASHES;
        match (spec.shares_backend, spec.client_ip_affinity) {
            (false, _) => self.own_target(spec.kind),
            (true, false) => self.shared_backend(spec.protocol, none),
            (true, true) => self.shared_backend(spec.protocol, client_ip),
        }
    }

    pub(super) fn shared_backends(&self) -> impl Iterator<Item = Resource> {
        let protocols = [Protocol::Tcp, Protocol::Udp].into_iter();
        protocols.flat_map(|protocol| AFFINITY_HASHES.map(|h| self.shared_backend(protocol, h)))
    }

    fn shared_backend(&self, protocol: Protocol, hash: &str) -> Resource {
        let protocol = protocol.to_string().to_lowercase();
        let name = format!("k8s-{}-internal-{protocol}-nmv1-{hash}", self.cluster_id);
        self.named(Kind::BackendService, &name)
    }

    /// The Service's own health check if `local`, else the cluster's.
    pub(super) fn check(&self, kind: BalancerKind, local: bool) -> Resource {
        let check_kind = match kind {
            BalancerKind::ExternalPool => Kind::HttpHealthCheck,
            BalancerKind::InternalService => Kind::HealthCheck,
        };
        match local {
            true => self.named(check_kind, &self.balancer),
            false => self.named(check_kind, &format!("k8s-{}-node", self.cluster_id)),
        }
    }

    pub(super) fn check_firewall(&self, kind: BalancerKind, local: bool) -> Resource {
        let check = self.check(kind, local);
        let name = match (kind, local) {
            (BalancerKind::ExternalPool, true) => format!("k8s-{}-http-hc", check.name()),
            (BalancerKind::ExternalPool, false) => format!("{}-http-hc", check.name()),
            (BalancerKind::InternalService, _) => format!("{}-hc", check.name()),
        };
        self.named(Kind::Firewall, &name)
    }

    pub(super) fn traffic_firewall(&self) -> Resource {
        self.named(Kind::Firewall, &format!("k8s-fw-{}", self.balancer))
    }

    /// The firewalls that may admit the clients of a load balancer of this kind.
    pub(super) fn client_firewalls(&self, kind: BalancerKind) -> Vec<Resource> {
        let old = (kind == BalancerKind::InternalService).then(|| self.inherited_firewall(kind));
        [self.traffic_firewall()].into_iter().chain(old).collect()
    }

    /// Those, and the ones for its health checks.
    pub(super) fn firewalls(&self, kind: BalancerKind) -> Vec<Resource> {
        let mut all = self.client_firewalls(kind);
        all.extend([true, false].map(|local| self.check_firewall(kind, local)));
        all
    }

    /// A firewall that we never make: old versions' for internal traffic, or the optional deny rule.
    pub(super) fn inherited_firewall(&self, kind: BalancerKind) -> Resource {
        match kind {
            BalancerKind::InternalService => self.named(Kind::Firewall, &self.balancer),
            BalancerKind::ExternalPool => {
                self.named(Kind::Firewall, &format!("k8s-fw-{}-deny", self.balancer))
            }
        }
    }

    pub(super) fn group(&self, zone: &str, name: &str) -> Resource {
        Resource {
            kind: Kind::InstanceGroup,
            path: format!(
                "projects/{}/zones/{zone}/instanceGroups/{name}",
                self.project
            ),
            shared: true,
        }
    }

    /// Whether this is the name of one of the Service's resources, or of one that it may share.
    pub(super) fn covers(&self, name: &str) -> bool {
        name.contains(&self.balancer)
            || name.starts_with(&format!("k8s-{}-", self.cluster_id))
            || name == group_name(&self.cluster_id)
    }

    /// Whether a firewall or a rule applies in the cluster's network. An external rule names none.
    pub(super) fn is_in_network(&self, document: &Document) -> bool {
        ["", last_segment(&self.network.link)].contains(&last_segment(document.text("network")))
    }

    pub(super) fn description(&self) -> String {
        describe(&self.service)
    }

    pub(super) fn firewall_description(&self, ip: &str) -> String {
        let service = &self.service;
        format!(r#"{{"{SERVICE_KEY}":"{service}", "kubernetes.io/service-ip":"{ip}"}}"#)
    }

    pub(super) fn cluster_description(&self) -> String {
        format!(r#"{{"kubernetes.io/cluster-id":"{}"}}"#, self.cluster_id)
    }

    pub(super) fn named(&self, kind: Kind, name: &str) -> Resource {
        let scope = match kind {
            Kind::Firewall => format!("{}/global", self.network.project),
            Kind::HealthCheck | Kind::HttpHealthCheck => format!("{}/global", self.project),
            _ => format!("{}/regions/{}", self.project, self.region),
        };
        Resource {
            kind,
            path: format!("projects/{scope}/{}/{name}", kind.collection()),
            shared: !name.contains(&self.balancer),
        }
    }
}

/// The key under which descriptions name a Service.
pub(super) const SERVICE_KEY: &str = "kubernetes.io/service-name";

pub(super) fn describe(name: &str) -> String {
    format!(r#"{{"{SERVICE_KEY}":"{name}"}}"#)
}

/// The name of the cluster's instance group in each zone.
pub(super) fn group_name(cluster_id: &str) -> String {
    match cluster_id {
        "" => "k8s-ig".to_owned(),
        id => format!("k8s-ig--{id}"),
    }
}

/// The balancer name in the name of a resource that is one Service's alone, in any cluster.
pub(super) fn balancer_in(name: &str) -> Option<&str> {
    let shapes = [
        ("", ""),
        ("", "-hc"),
        ("k8s-", "-http-hc"),
        ("k8s-fw-", ""),
        ("k8s-fw-", "-deny"),
    ];
    let is_from_uid = |it: &&str| {
        it.len() == 32 && it.starts_with('a') && it.bytes().all(|b| b.is_ascii_hexdigit())
    };
    let inside = |(start, end)| {
        name.strip_prefix(start)?
            .strip_suffix(end)
            .filter(is_from_uid)
    };
    shapes.into_iter().find_map(inside)
}

/// The cluster's ID in the name of a shared health check or instance group, in any cluster.
pub(super) fn cluster_id_in(name: &str) -> Option<&str> {
    // Groups that someone else manages have more after the ID.
    let in_group = name
        .strip_prefix("k8s-ig--")
        .and_then(|it| it.split('-').next());
    (in_group.or_else(|| name.strip_prefix("k8s-")?.strip_suffix("-node")))
        .filter(|id| !id.is_empty())
}
