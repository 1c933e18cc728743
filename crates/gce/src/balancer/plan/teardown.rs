//! Deletions. They go by what exists, never by what the spec would build.

use super::{BalancerKind, Builder, Chain, Edit, Planner, Resource, SkippedWrite, Stage};
use crate::names::last_segment;

const UNNEEDED: &str = "the Service no longer needs it";

impl Planner<'_> {
    /// Removes the kinds that must go. Unless `whole`, the other kind takes over the address's name.
    pub(super) fn teardown(self, whole: bool) -> Vec<Stage> {
        let (seen, names) = (self.seen, &self.seen.names);
        let why = match whole {
            true => UNNEEDED,
            false => "the Service has changed between internal and external",
        };
        let (mut own, mut backends, mut shared) = (Vec::new(), Stage::new(), Stage::new());
        // The firewall goes first, or it would open the IP for whoever gets it next.
        if seen.has_rule_to_delete() {
            own.extend([names.traffic_firewall(), names.rule()]);
        } else if whole && !seen.to_delete.is_empty() {
            own.push(names.traffic_firewall());
        }
        if whole && seen.own_address().is_some() && !names.frontend.is_second {
            own.push(names.address());
        }
        for &kind in &seen.to_delete {
            own.extend(names.inherited_firewall(kind));
            own.push(names.own_target(kind));
            own.extend([names.check_firewall(kind, true), names.check(kind, true)]);
            shared.push(self.shared_check(kind));
            if kind.uses_groups() {
                // Named ports show that ingress-gce has a use for a group.
                let is_bare = |it: &&Resource| {
                    seen.get(it)
                        .is_some_and(|g| g.items("namedPorts").is_empty())
                };
                backends.extend(names.shared_backends().map(|it| self.if_unused(it)));
                shared.extend(
                    seen.groups()
                        .filter(is_bare)
                        .map(|it| self.if_unused(it.clone())),
                );
            }
        }
        let stages = vec![vec![self.existing(own, why)], backends, shared];
        if whole || seen.has_rule_to_delete() {
            return stages;
        }
        // The old rule has gone, so the new kind need not wait. Upkeep keeps its order only in a chain.
        let remains = stages.into_iter().flatten().flatten();
        vec![vec![remains.map(|edit| self.tidying(edit)).collect()]]
    }

    /// A deletion is upkeep, unless it is of a firewall that admits clients.
    fn tidying(self, edit: Edit) -> Edit {
        let for_clients = self
            .seen
            .names
            .client_firewalls(BalancerKind::InternalService);
        match for_clients.contains(&edit.call.resource) {
            true => edit,
            false => edit.for_upkeep(),
        }
    }

    /// The firewall goes only once the check has gone, which proves that nothing used it.
    fn shared_check(self, kind: BalancerKind) -> Chain {
        let check = self.seen.names.check(kind, false);
        let mut chain = self.if_unused(check.clone());
        if !chain.is_empty() || self.seen.get(&check).is_none() {
            chain.extend(self.if_unused(self.seen.names.check_firewall(kind, false)));
        }
        chain
    }

    /// GCE refuses the deletion if something that we don't know of uses the resource.
    fn if_unused(self, resource: Resource) -> Chain {
        if self.seen.get(&resource).is_none() {
            return Chain::new();
        }
        let is_used = self
            .seen
            .skipped
            .contains(&SkippedWrite::InUse(resource.clone()))
            || self.users(&resource).next().is_some();
        Chain::from_iter((!is_used).then(|| Edit::delete(resource, "no Service uses it any more")))
    }

    fn existing(self, parts: Vec<Resource>, why: &str) -> Chain {
        let present = parts
            .into_iter()
            .filter(|part| self.seen.get(part).is_some());
        present.map(|part| Edit::delete(part, why)).collect()
    }
}

impl Builder<'_> {
    /// What the Service had to itself under its last spec, or under an old version of upstream.
    pub(super) fn superseded_own(self) -> Chain {
        let (names, kind, mut parts) = (self.names, self.spec.kind, Vec::new());
        if self.spec.shares_backend {
            parts.push(names.own_target(kind));
        }
        if !self.spec.local {
            parts.extend([names.check_firewall(kind, true), names.check(kind, true)]);
        }
        if kind == BalancerKind::InternalService
            && (self.seen.get(&names.traffic_firewall()).is_some() || self.spec.sources.is_empty())
        {
            parts.extend(names.inherited_firewall(kind));
        }
        let edits = self.planner.existing(parts, UNNEEDED).into_iter();
        edits.map(|edit| self.planner.tidying(edit)).collect()
    }

    /// What the Service shared under its last spec. Only what is about to be replaced shows that,
    /// so these deletions follow the replacement in one step.
    pub(super) fn superseded_shared(self) -> Chain {
        let (seen, kind) = (self.seen, self.spec.kind);
        let shared = seen.shared_backend_in_use();
        let target = shared
            .clone()
            .unwrap_or_else(|| self.names.own_target(kind));
        let mut links = seen
            .get(&target)
            .into_iter()
            .flat_map(|it| it.texts("healthChecks"));
        let check = self.names.check(kind, false);
        let mut chain = shared.map_or_else(Chain::new, |old| self.planner.if_unused(old));
        if self.spec.local && links.any(|link| last_segment(link) == check.name()) {
            chain.extend(self.planner.shared_check(kind));
        }
        chain
    }
}
