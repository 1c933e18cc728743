//! What can be seen to be wrong from the Nodes alone.

use std::{collections::HashMap, sync::Arc};

use kubemoor_model::{Event, EventReason};

use super::Lifecycle;
use crate::{accounts::Owner, cluster::NodeRecord, keys};

pub(crate) async fn run(lifecycle: Arc<Lifecycle>) {
    let mut foreign = 0;
    loop {
        foreign = pass(&lifecycle, foreign).await;
        tokio::time::sleep(lifecycle.settings.monitor_period).await;
    }
}

/// Returns how many Nodes are foreign.
pub(crate) async fn pass(lifecycle: &Lifecycle, foreign_before: usize) -> usize {
    let context = &lifecycle.context;
    let mut counts = HashMap::from(["managed", "unmanaged", "foreign"].map(|owner| (owner, 0)));
    let mut objection = None;
    let mut ours = context.index.snapshot();
    ours.retain(|node| {
        let owner = match context.accounts.owner(node) {
            Owner::Unmanaged => "unmanaged",
            Owner::Foreign(reason) => {
                objection = Some((node.name.clone(), reason));
                "foreign"
            }
            Owner::Managed(_) | Owner::Unproven(_) | Owner::Unidentified => "managed",
        };
        *counts.entry(owner).or_default() += 1;
        owner == "managed"
    });
    let foreign = counts.get("foreign").copied().unwrap_or_default();
    // A config for the wrong account makes every Node foreign, which must not pass in silence.
    if let Some((node, reason)) = objection.filter(|_| foreign != foreign_before) {
        tracing::warn!(
            foreign,
            example = &*node,
            reason,
            "some Nodes are in no configured account and are left alone"
        );
    }
    for (owner, count) in counts {
        context.metrics.set_nodes(owner, count);
    }
    for (node, event) in findings(&ours) {
        lifecycle.events.record(node, event);
    }
    foreign
}

fn findings(nodes: &[Arc<NodeRecord>]) -> Vec<(&NodeRecord, Event)> {
    let mut findings = Vec::new();
    let mut by_machine: HashMap<String, Vec<&NodeRecord>> = HashMap::new();
    for node in nodes {
        let Some(id) = &node.provider_id else {
            continue;
        };
        by_machine.entry(id.key()).or_default().push(node);
        if let Some((group, hint)) = id.resource_group().zip(node.group_hint())
            && group.to_lowercase() != hint.to_lowercase()
        {
            let message = format!(
                "The label {} says {hint}, but the provider ID names the resource group {group}. The label is ignored",
                keys::GROUP_HINT_LABEL,
            );
            findings.push((&**node, EventReason::ResourceGroupMismatch.because(message)));
        }
    }
    for sharers in by_machine.into_values().filter(|sharers| sharers.len() > 1) {
        let mut names: Vec<_> = sharers.iter().map(|node| &*node.name).collect();
        names.sort_unstable();
        names.truncate(10);
        let message = format!(
            "The Nodes {} have the same provider ID. Delete those that no kubelet runs",
            names.join(", ")
        );
        let event = EventReason::DuplicateProviderID.because(message);
        findings.extend(sharers.into_iter().map(|node| (node, event.clone())));
    }
    findings
}
