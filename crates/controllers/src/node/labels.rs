//! The labels that one of the agent and the controller adds after the other has initialised a Node.
//!
//! Labels are only ever added here. The controller adds none to a Node that no agent has written,
//! so Nodes that are taken over from upstream cost no call and no write.

use kubemoor_model::{
    Machine,
    labels::{BETA_TWINS, is_usable_value},
};

use super::plan::agent_keeps_addresses;
use crate::cluster::{NodeEdit, NodePatch, NodeRecord};

fn is_agents(node: &NodeRecord) -> bool {
    agent_keeps_addresses(node) && !node.is_uninitialized() && !node.is_unmanaged()
}

/// Whether the cloud's API may have labels for `node` that its agent could not give.
pub(super) fn may_lack_api_labels(node: &NodeRecord) -> bool {
    let lacks = |key: &&str| node.labels.get(key).is_none();
    is_agents(node) && node.policy().api_labels.iter().any(lacks)
}

/// Whether the agent should add what metadata has. Only Azure's has labels that the API lacks, and
/// elsewhere the agent makes up only for its own incomplete read.
pub(super) fn agent_completes(node: &NodeRecord, machine: &Machine) -> bool {
    machine.provider_id.policy().has_node_manager || is_agents(node)
}

/// The deprecated labels that the controller gives at initialisation, and Azure's agent doesn't.
pub(super) fn missing_twins(node: &NodeRecord) -> Option<NodeEdit> {
    if !is_agents(node) || !node.policy().has_node_manager {
        return None;
    }
    let twin = |(stable, beta)| Some((beta, node.labels.get(stable)?));
    add(node, BETA_TWINS.into_iter().filter_map(twin))
}

/// The cloud's own labels that `machine` has and `node` lacks.
pub(super) fn missing_extras(node: &NodeRecord, machine: &Machine) -> Option<NodeEdit> {
    let labels = machine.extra_labels.iter();
    add(node, labels.map(|(key, value)| (&**key, &**value)))
}

fn add<'a>(
    node: &NodeRecord,
    labels: impl Iterator<Item = (&'a str, &'a str)>,
) -> Option<NodeEdit> {
    let missing =
        labels.filter(|(key, value)| node.labels.get(key).is_none() && is_usable_value(value));
    Some(NodePatch::labels(missing)?.because("its agent could not give it these labels"))
}
