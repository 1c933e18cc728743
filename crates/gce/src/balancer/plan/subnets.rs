//! Which subnet an instance group is for. It takes the instances of only one.

use std::collections::{BTreeMap, BTreeSet};

use super::{Planner, Resource};
use crate::{balancer::observe::HostKey, names::last_segment, network::Subnet};

impl<'a> Planner<'a> {
    /// The name of an instance's subnet.
    pub(super) fn subnet_of(self, host: &HostKey) -> &'a str {
        (self.seen.hosts.get(host)).map_or("", |host| last_segment(&host.subnet))
    }

    /// The name of the subnet of the members that stay. With none, it is the cluster's if one of
    /// `newcomers` is in that, and else that of most of them.
    pub(super) fn subnet_for(
        self,
        group: &Resource,
        staying: &BTreeSet<HostKey>,
        newcomers: &[HostKey],
    ) -> &'a str {
        let shown = self.seen.get(group).map_or("", |it| it.text("subnetwork"));
        if !staying.is_empty() {
            return last_segment(shown);
        }
        let clusters = match &self.seen.subnet {
            Subnet::Named(subnet) => Some(&**subnet),
            _ => commonest(self.seen.hosts.values().map(|it| &*it.subnet)),
        };
        let offered = || newcomers.iter().map(|host| self.subnet_of(host));
        let preferred = offered().find(|it| Some(*it) == clusters.map(last_segment));
        preferred
            .or_else(|| commonest(offered()))
            .unwrap_or_default()
    }
}

/// The subnet that comes most often. Of several, it is the last by name.
pub(super) fn commonest<'a>(subnets: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let mut counts = BTreeMap::<_, usize>::new();
    subnets.for_each(|subnet| *counts.entry(subnet).or_default() += 1);
    Some(counts.into_iter().max_by_key(|(_, count)| *count)?.0)
}
