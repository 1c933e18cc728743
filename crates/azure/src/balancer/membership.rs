//! Azure's own rule for which Nodes are backends. It is the same for every Service.

use kubemoor_model::services::{BackendNode, Membership};

use super::Settings;

/// The labels that the rule reads.
pub(super) const NODE_LABELS: [&str; 4] = [
    "node-role.kubernetes.io/control-plane",
    "node-role.kubernetes.io/master",
    "kubernetes.io/role",
    "kubernetes.azure.com/resource-group",
];

pub(super) fn of(settings: &Settings, node: &BackendNode) -> Membership {
    let [control_plane, master, role, group] = NODE_LABELS.map(|key| node.labels.get(key));
    let is_control_plane = control_plane.or(master).is_some() || role == Some("master");
    let machine = node.provider_id.as_ref().and_then(|id| id.as_azure());
    let mut groups = machine.iter().map(|it| it.group).chain(group);
    let is_elsewhere = groups.any(|it| !it.is_empty() && it.to_lowercase() != settings.group);
    match (settings.by_address, machine) {
        (true, _) if is_control_plane => Membership::Remove("it is a control-plane Node".into()),
        (true, _) if node.internal_ips.is_empty() => {
            Membership::Keep("it has no InternalIP".into())
        }
        (true, _) => Membership::Add,
        _ if is_elsewhere => Membership::Remove(
            "it is in another resource group, and pools are of type nodeIPConfiguration".into(),
        ),
        _ if is_control_plane && settings.excludes_control_plane => Membership::Keep(
            "it is a control-plane Node, and excludeMasterFromStandardLB is on".into(),
        ),
        (_, None) => Membership::UNIDENTIFIED,
        (_, Some(machine)) if machine.subscription.to_lowercase() != settings.subscription => {
            Membership::Blocked("its machine is in another subscription".into())
        }
        _ => Membership::Add,
    }
}
