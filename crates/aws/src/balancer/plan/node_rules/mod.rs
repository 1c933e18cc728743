//! The rules that let balancers and their clients reach the Nodes.

mod classic;
mod needs;
mod network;
mod probes;

pub(super) use classic::{admit_classic, follow_classic, is_named_by_classic, withdraw_classic};
pub(super) use network::{
    admit_network, follow_network, left_open, present_clients, withdraw_network, would_widen,
};
pub(super) use probes::check_probes;

use super::PlanInput;
use crate::api::SecurityGroup;

/// The groups that may be edited, and that hold rules for the balancer or may have to.
fn editable<'a>(input: PlanInput<'a>) -> impl Iterator<Item = &'a SecurityGroup> {
    let settings = input.settings;
    let ids = input.seen.rule_holders.iter();
    let groups = ids.filter_map(move |id| input.vpc.group(id));
    groups.filter(|group| {
        !settings.leaves_node_groups && settings.common_group.as_ref() != Some(&group.id)
    })
}

/// Whether unused rules that name no Service of ours may go from `group`. The cluster's tag is not
/// enough where it has machines, since those may be another cluster's with the same ID.
fn may_sweep(input: PlanInput, group: &SecurityGroup) -> bool {
    input.seen.node_groups.contains(&group.id)
        || input.vpc.cluster.marks(&group.tags)
            && input.seen.instances.in_group(&group.id).is_empty()
}
