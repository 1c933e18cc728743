//! Reading a Service's JSON straight into a [`ServiceRecord`].
//!
//! The API server stores more than its schema allows, such as a condition with no time. So only
//! the fields that we use are read, and none of them is required.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use k8s_openapi::NamespaceResourceScope;
use kube::api::ObjectMeta;
use kubemoor_model::services::{self as model, Ingress, Protocol, ServicePort};
use serde::{Deserialize, de::IgnoredAny};

use super::record::{
    NotReady, PORTS_ERROR, PORTS_ERROR_REASON, READY, ServiceRecord, ServiceState, WRITE_FAILED,
};
use crate::{
    cluster::{Version, core_resource},
    keys,
};

/// This annotation is large, and of no use to any cloud.
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// A record, with the metadata that the watcher needs in order to resume.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Service")]
pub(crate) struct WireService {
    meta: ObjectMeta,
    pub(crate) record: ServiceRecord,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Service {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    namespace: String,
    name: String,
    uid: String,
    resource_version: String,
    creation_timestamp: Option<Timestamp>,
    deletion_timestamp: Option<IgnoredAny>,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
    finalizers: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    #[serde(rename = "type")]
    kind: String,
    ports: Vec<Port>,
    ip_families: Vec<String>,
    session_affinity: String,
    external_traffic_policy: String,
    health_check_node_port: i64,
    load_balancer_class: Option<String>,
    #[serde(rename = "loadBalancerIP")]
    load_balancer_ip: String,
    load_balancer_source_ranges: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Port {
    name: String,
    protocol: String,
    port: i64,
    node_port: i64,
    app_protocol: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    load_balancer: BalancerStatus,
    conditions: Vec<Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct BalancerStatus {
    ingress: Vec<IngressEntry>,
}

#[derive(Deserialize)]
struct IngressEntry {
    ip: Option<String>,
    hostname: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    #[serde(rename = "type")]
    kind: String,
    reason: String,
    message: String,
    last_transition_time: Option<String>,
}

impl Condition {
    fn as_not_ready(&self) -> Option<Box<NotReady>> {
        (self.kind == READY).then(|| {
            Box::new(NotReady {
                state: ServiceState::of_reason(&self.reason),
                message: self.message.clone(),
                since: (self.last_transition_time.as_ref()).and_then(|it| it.parse().ok()),
            })
        })
    }
}

impl From<Service> for WireService {
    fn from(wire: Service) -> Self {
        let (mut metadata, spec, status) = (wire.metadata, wire.spec, wire.status);
        metadata.annotations.remove(LAST_APPLIED);
        let pin = metadata.annotations.remove(keys::ACCOUNT_ANNOTATION);
        let families = spec.ip_families.iter().filter_map(|f| f.parse().ok());
        let ingress = (status.load_balancer.ingress.into_iter())
            .filter_map(|i| i.ip.map(Ingress::Ip).or(i.hostname.map(Ingress::Hostname)));
        let service = model::Service {
            namespace: metadata.namespace,
            name: metadata.name,
            uid: metadata.uid,
            created: metadata.creation_timestamp,
            annotations: metadata.annotations,
            finalizers: metadata.finalizers,
            ports: spec.ports.into_iter().filter_map(port).collect(),
            families: families.collect(),
            client_ip_affinity: spec.session_affinity == "ClientIP",
            local_traffic: spec.external_traffic_policy == "Local",
            health_check_node_port: port_number(spec.health_check_node_port),
            load_balancer_ip: Some(spec.load_balancer_ip).filter(|ip| !ip.is_empty()),
            source_ranges: spec.load_balancer_source_ranges,
            ingress: ingress.collect(),
            has_ports_error: (status.conditions.iter())
                .any(|c| c.kind == PORTS_ERROR && c.reason == PORTS_ERROR_REASON),
            surroundings: Default::default(),
        };
        let record = ServiceRecord {
            service: Arc::new(service),
            version: Version(metadata.resource_version.as_str().into()),
            labels: metadata.labels.iter().collect(),
            is_balancer: spec.kind == "LoadBalancer",
            class: spec.load_balancer_class,
            deleting: metadata.deletion_timestamp.is_some(),
            pin,
            not_ready: status.conditions.iter().find_map(Condition::as_not_ready),
            write_failure: (status.conditions.into_iter())
                .find_map(|c| (c.kind == WRITE_FAILED).then_some(c.message)),
        };
        let meta = ObjectMeta {
            resource_version: Some(metadata.resource_version),
            ..ObjectMeta::default()
        };
        Self { meta, record }
    }
}

fn port(port: Port) -> Option<ServicePort> {
    Some(ServicePort {
        name: port.name,
        protocol: match &*port.protocol {
            "UDP" => Protocol::Udp,
            "SCTP" => Protocol::Sctp,
            _ => Protocol::Tcp,
        },
        port: port_number(port.port)?,
        node_port: port_number(port.node_port),
        app_protocol: port.app_protocol,
    })
}

fn port_number(number: i64) -> Option<u16> {
    u16::try_from(number).ok().filter(|number| *number != 0)
}

core_resource!(WireService: "Service", "services", NamespaceResourceScope);
