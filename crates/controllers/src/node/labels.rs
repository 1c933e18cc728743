//! The labels that one of the agent and the controller adds after the other has initialised a Node.
//!
//! Labels are only ever added here. The controller adds none to a Node that no agent has written,
//! so Nodes that are taken over from upstream cost no call and no write.

use std::collections::BTreeMap;

use kubemoor_model::{
    Machine, ProviderId,
    labels::{BETA_TWINS, is_usable_value},
};
use serde_json::json;

use super::plan::agent_keeps_addresses;
use crate::cluster::{NodePatch, NodeRecord};

/// EC2's metadata has no network layers, and the agent may have found no zone ID in it.
const EC2_LABELS: [&str; 2] = [
    "topology.k8s.aws/network-node-layer-1",
    "topology.k8s.aws/zone-id",
];

fn is_agents(node: &NodeRecord) -> bool {
    agent_keeps_addresses(node) && !node.is_uninitialized() && !node.is_unmanaged()
}

/// Whether the cloud's API may have labels for `node` that its agent could not give.
pub(super) fn may_lack_api_labels(node: &NodeRecord) -> bool {
    let on_aws = node.provider_id.as_ref().and_then(ProviderId::as_aws);
    is_agents(node)
        && on_aws.is_some()
        && EC2_LABELS.iter().any(|key| node.labels.get(key).is_none())
}

/// Whether the agent should add what metadata has. Only Azure's has labels that the API lacks, and
/// elsewhere the agent makes up only for its own incomplete read.
pub(super) fn agent_completes(node: &NodeRecord, machine: &Machine) -> bool {
    machine.provider_id.as_azure().is_some() || is_agents(node)
}

/// The deprecated labels that the controller gives at initialisation, and Azure's agent doesn't.
pub(super) fn missing_twins(node: &NodeRecord) -> Option<NodePatch> {
    let on_azure = node.provider_id.as_ref().and_then(ProviderId::as_azure);
    on_azure.filter(|_| is_agents(node))?;
    let twin = |(stable, beta)| Some((beta, node.labels.get(stable)?));
    add(node, BETA_TWINS.into_iter().filter_map(twin))
}

/// The cloud's own labels that `machine` has and `node` lacks.
pub(super) fn missing_extras(node: &NodeRecord, machine: &Machine) -> Option<NodePatch> {
    let labels = machine.extra_labels.iter();
    add(node, labels.map(|(key, value)| (&**key, &**value)))
}

fn add<'a>(
    node: &NodeRecord,
    labels: impl Iterator<Item = (&'a str, &'a str)>,
) -> Option<NodePatch> {
    let missing: BTreeMap<_, _> = labels
        .filter(|(key, value)| node.labels.get(key).is_none() && is_usable_value(value))
        .collect();
    (!missing.is_empty()).then(|| NodePatch::Main(json!({"metadata": {"labels": missing}})))
}
