//! The binary as users run it, against a real API server and simulated clouds. A file per topic.
#![cfg(test)]
#![cfg(unix)]

mod agent;
mod aws;
mod azure;
mod boot_step;
mod chart;
mod clouds;
mod conformance;
mod credential_provider;
mod distributions;
mod frame;
mod gce;
mod identify;
mod inspect;
mod limits;
mod manual;
mod monitoring;
mod network;
mod nodes;
mod notices;
mod packages;
mod probe_proxy;
mod real_kubelet;
mod render;
mod rude;
mod services;
mod static_pods;
mod units;
mod usage;

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Node;
use kubemoor_lab::Program;

/// The binary under test, with a scrubbed environment.
fn kubemoor() -> Program {
    Program::new(env!("CARGO_BIN_EXE_kubemoor"))
}

/// A Node's labels without the capacity type, which upstream doesn't give.
fn shared_labels(node: &Node) -> BTreeMap<String, String> {
    let mut labels = node.metadata.labels.clone().unwrap_or_default();
    labels.remove("kubemoor.io/capacity-type");
    labels
}
