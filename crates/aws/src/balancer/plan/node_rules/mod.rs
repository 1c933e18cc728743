//! The rules that let balancers and their clients reach the Nodes.

mod classic;
mod network;

pub(super) use classic::{admit_classic, follow_classic, supplied_groups, withdraw_classic};
pub(super) use network::{admit_network, follow_network, left_open, withdraw_network};

use super::PlanInput;
use crate::api::SecurityGroup;

/// The groups that may be edited.
fn editable<'a>(input: PlanInput<'a>) -> impl Iterator<Item = &'a SecurityGroup> {
    let settings = input.settings;
    input.vpc.groups.iter().filter(|group| {
        !settings.leaves_node_groups && settings.common_group.as_ref() != Some(&group.id)
    })
}
