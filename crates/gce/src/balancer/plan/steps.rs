//! From chains of edits to steps: whose they are, and what they wait for.

use std::{collections::BTreeSet, sync::Arc};

use kubemoor_model::{Lane, Part, services::Step};

use super::{Chain, Kind, Planner, Write};
use crate::balancer::observe::host_key;

impl Planner<'_> {
    pub(super) fn step(self, chain: Chain) -> Option<Step<Write>> {
        let first = &chain.first()?.call.resource;
        // Whichever Service sends a shared write, it is put down to the same one.
        let is_shared = chain.iter().all(|edit| edit.call.resource.shared);
        let first_user = is_shared
            .then(|| self.users(first).next().cloned())
            .flatten();
        let subject = first_user.unwrap_or_else(|| self.wanted.service.subject());
        Some(Step {
            lane: self.lane(&chain),
            joining: self.joining(&chain),
            changes: chain.iter().map(|edit| edit.change(&subject)).collect(),
            write: Write {
                balancer: self.seen.names.balancer.clone(),
                frontend: self.seen.names.frontend,
                basis: self.seen.began,
                calls: chain.into_iter().map(|edit| edit.call).collect(),
            },
        })
    }

    /// The Nodes that a chain adds before it does anything else, and that may so be why it fails.
    fn joining(self, chain: &Chain) -> Vec<Arc<str>> {
        let first = chain.iter().take_while(|edit| edit.part == Part::Backends);
        let hosts = BTreeSet::from_iter(first.flat_map(|edit| &edit.joining));
        if hosts.is_empty() {
            return Vec::new();
        }
        let nodes = self.intent.nodes.iter().filter(|node| {
            let host = node.provider_id.as_ref().and_then(host_key);
            node.exclusion.is_none() && host.is_some_and(|it| hosts.contains(&it))
        });
        nodes.map(|node| node.name.clone()).collect()
    }

    /// The rest never overtakes a narrowing, nor writes a resource that another part is writing.
    fn lane(self, chain: &Chain) -> Lane {
        if chain.iter().all(|edit| edit.part == Part::Upkeep) {
            // A rule that is made again relies on the reservation, which must not go meanwhile.
            let lane = Lane::of(Part::Upkeep).after(Part::Rest);
            let releases = chain
                .iter()
                .any(|it| it.call.resource.kind == Kind::Address);
            return if releases {
                lane.blocking(Part::Rest)
            } else {
                lane
            };
        }
        if let [first, others @ ..] = &chain[..]
            && first.part != Part::Rest
            && others.iter().all(|edit| edit.part == first.part)
        {
            return Lane::of(first.part).on(&first.call.resource.path);
        }
        let mut lane = Lane::of(Part::Rest).after(Part::Access);
        for resource in chain.iter().map(|edit| &edit.call.resource) {
            lane = match resource.kind {
                Kind::Firewall if !resource.shared => lane.blocking(Part::Access),
                Kind::TargetPool | Kind::BackendService | Kind::InstanceGroup => {
                    lane.after(Part::Backends).blocking(Part::Backends)
                }
                _ => lane,
            };
        }
        lane
    }
}
