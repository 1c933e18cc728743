//! What the cloud shows to be whose.

use kubemoor_model::services::{Service, ServiceIntent};
use serde_json::Value;

use crate::balancer::{
    names,
    resource::{BALANCER_PARTS, Balancer, Json, POOLS},
};

/// The tags of a managed public IP: today's name, then the one that older releases wrote.
pub(crate) const SERVICES_TAG: [&str; 2] = ["k8s-azure-service", "service"];
pub(crate) const CLUSTER_TAG: [&str; 2] = ["k8s-azure-cluster-name", "kubernetes-cluster-name"];
pub(crate) const DNS_TAG: [&str; 2] = [
    "k8s-azure-dns-label-service",
    "kubernetes-dns-label-service",
];

pub(crate) fn tag<'a>(ip: &'a Value, names: [&str; 2]) -> &'a str {
    names
        .iter()
        .find_map(|name| ip["tags"][name].as_str())
        .unwrap_or_default()
}

/// The Services for which this cluster keeps a public IP. With none, it is someone else's.
pub(crate) fn holders<'a>(ip: &'a Value, cluster: &str) -> Vec<&'a str> {
    let marked = tag(ip, CLUSTER_TAG);
    if !marked.is_empty() && !marked.eq_ignore_ascii_case(cluster) {
        return Vec::new();
    }
    let listed = tag(ip, SERVICES_TAG).split(',').map(str::trim);
    listed.filter(|name| name.contains('/')).collect()
}

/// Whether a frontend, rule or probe is named for `service`.
pub(crate) fn is_named_for(part: &Value, service: &Service) -> bool {
    names::owner(part["name"].text())
        .is_some_and(|owner| owner.eq_ignore_ascii_case(&service.balancer_name()))
}

/// Whether a load balancer has nothing but what Services bring.
pub(crate) fn serves_only_services(balancer: &Balancer, intent: &ServiceIntent) -> bool {
    let is_usual = |kind: &str, name: &Value| match kind {
        POOLS => crate::balancer::FAMILIES
            .iter()
            .any(|family| name.is(&names::pool_name(&intent.cluster_name, *family))),
        _ => names::owner(name.text()).is_some() || name.is(names::SHARED_PROBE),
    };
    BALANCER_PARTS
        .iter()
        .all(|kind| balancer.all(kind).all(|part| is_usual(kind, &part["name"])))
}
