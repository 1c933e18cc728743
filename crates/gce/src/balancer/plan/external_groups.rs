//! Others' instance groups that serve as backends, under `external-instance-groups-prefix`.
//!
//! An instance can be in only one load-balanced group, and OpenShift's installer has put the control
//! plane into its own. Such a group is used as it is and is never written.

use std::collections::BTreeSet;

use super::{Settings, Observed, Resource, backends::present};
use crate::balancer::hosts::HostKey;

/// The groups that hold backends and nothing else, and the instances in them.
pub(super) fn reusable(
    seen: &Observed,
    settings: &Settings,
    is_backend: impl Fn(&HostKey) -> bool,
) -> (Vec<Resource>, BTreeSet<HostKey>) {
    let (mut groups, mut covered) = (Vec::new(), BTreeSet::new());
    for (group, document) in &seen.external_groups {
        let members: Vec<_> = present(Some(document))
            .map(|(host, _)| host)
            .filter(|(_, name)| *name != settings.bootstrap_instance)
            .collect();
        if !members.is_empty() && members.iter().all(&is_backend) {
            groups.push(group.clone());
            covered.extend(members);
        }
    }
    (groups, covered)
}
