//! Decides what to write for one frontend. `service` puts the frontends' plans together. Pure.

mod access;
mod address;
mod backend_service;
mod backends;
mod checks;
mod edit;
mod followup;
mod narrowing;
mod neighbours;
mod pool;
mod report;
mod rule;
mod service;
mod steps;
mod subnets;
mod teardown;

use std::collections::BTreeSet;

use kubemoor_model::{
    Subject,
    services::{Backends, Ingress, Refusal, ServiceStatus},
};

pub(super) use self::{backends::loosest_membership, service::ServicePlanner};
use self::{
    backends::{Groups, Members},
    edit::Edit,
};
use super::{
    Intent, Settings, Wanted,
    cache::SkippedWrite,
    frontend::Frontend,
    names::Names,
    observe::{Observed, ObservedService},
    resource::{Document, Kind, Resource},
    spec::{BalancerKind, Spec},
    write::{Verb, Write},
};

/// Edits that follow each other.
type Chain = Vec<Edit>;
/// Chains that run side by side.
type Stage = Vec<Chain>;

/// All that a frontend's plan is made from.
#[derive(Clone, Copy)]
struct Planner<'a> {
    settings: &'a Settings,
    intent: &'a Intent,
    wanted: &'a Wanted,
    service: &'a ObservedService,
    seen: &'a Observed,
    /// Why the Service as a whole is refused.
    refusal: Option<&'a Refusal>,
}

/// The planner for a frontend whose spec is valid.
#[derive(Clone, Copy)]
struct Builder<'a> {
    planner: Planner<'a>,
    seen: &'a Observed,
    names: &'a Names,
    spec: &'a Spec,
}

/// The plan for one frontend.
struct Draft {
    stages: Vec<Stage>,
    /// Where it stands once those are done.
    goal: ServiceStatus,
    backends: Option<Backends>,
}

impl<'a> Planner<'a> {
    fn builder(self) -> Option<Builder<'a>> {
        Some(Builder {
            planner: self,
            seen: self.seen,
            names: &self.seen.names,
            spec: self.seen.spec.as_ref().filter(|_| self.refusal.is_none())?,
        })
    }

    fn needs_new_rule(self) -> bool {
        (self.builder()).is_some_and(|it| it.reason_for_new_rule().is_some())
    }

    /// All but the sources and the backends wait for `delay` stages of another frontend.
    fn draft(self, delay: usize) -> Draft {
        if self.seen.is_leaving {
            // Its empty stages stay, so that nothing shared goes before every frontend's own has gone.
            let stages = match self
                .seen
                .live_kind()
                .filter(|_| self.awaits_refused_first())
            {
                Some(kind) => vec![self.follow_sources(kind, true)],
                None => self.teardown(true),
            };
            return Draft {
                stages,
                goal: ServiceStatus::Removed,
                backends: None,
            };
        }
        let mut draft = self.draft_staying(delay);
        let later = draft.stages.split_off(delay.min(draft.stages.len()));
        draft.stages.extend(without_gaps(later));
        draft
    }

    /// Whether it is a second frontend, whose protocol the first may have been about to take over.
    fn awaits_refused_first(self) -> bool {
        let frontend = self.seen.names.frontend;
        let first = self.service.get(frontend.sibling());
        self.refusal.is_some() && frontend.is_second && first.is_some_and(|it| !it.is_leaving)
    }

    /// Whatever becomes of the rest, what exists goes on following the sources and the Nodes.
    fn draft_staying(self, delay: usize) -> Draft {
        let (live, family) = (self.seen.live_kind(), self.seen.names.frontend.family);
        let asked = self.wanted.parsed.basics.kind.in_family(family);
        if let Some(error) = self.service.unread_backends() {
            let narrow = |kind| self.follow_sources(kind, self.refusal.is_some() || kind != asked);
            return Draft {
                stages: Vec::from_iter(live.map(narrow)),
                goal: ServiceStatus::Waiting(error.to_string()),
                backends: None,
            };
        }
        let refusal = || {
            self.refusal
                .cloned()
                .unwrap_or("it was not read for this spec".into())
        };
        let built = self.builder().ok_or_else(refusal).and_then(|builder| {
            let mut members = Members::of(self, asked);
            let (stages, ingress) = builder.build(&mut members)?;
            Ok((stages, ServiceStatus::Served(ingress), members))
        });
        let (built, goal, mut members) = built.unwrap_or_else(|refusal| {
            let members = Members::of(self, live.unwrap_or(asked));
            (Vec::new(), ServiceStatus::Refused(refusal), members)
        });
        let mut stages =
            Vec::from_iter((0..delay).map(|_| Stage::new()).chain(without_gaps(built)));
        let is_refused = matches!(goal, ServiceStatus::Refused(_));
        if let Some(kind) = live.filter(|kind| is_refused || *kind == asked) {
            let [mut now, later] = self.follow_nodes(kind, &mut members);
            now.extend(self.follow_sources(kind, is_refused));
            // The rest may be about to write the same resource, and then does this part too.
            let first = stages.first().into_iter().flatten().flatten();
            let written = BTreeSet::from_iter(first.map(|edit| edit.call.resource.clone()));
            now.retain(|chain| chain.iter().all(|it| !written.contains(&it.call.resource)));
            stages.resize_with(stages.len().max(1), Stage::new);
            stages[0].extend(now);
            stages.push(later);
        } else if is_refused {
            let mut chain = self.close_idle_firewall();
            chain.extend(self.release_unpublished());
            stages.push(vec![chain]);
        }
        let has_read_nodes = live.is_some() || self.seen.spec.is_some();
        Draft {
            stages,
            goal,
            backends: has_read_nodes.then(|| members.into_backends()),
        }
    }

    /// The edits that make the live target's backends right: those that are ready, and the rest.
    fn follow_nodes(self, kind: BalancerKind, members: &mut Members) -> [Stage; 2] {
        let Some(target) = self
            .seen
            .live_target()
            .filter(|it| self.seen.get(it).is_some())
        else {
            return Default::default();
        };
        if kind == BalancerKind::ExternalPool {
            return [vec![members.of_pool()], Stage::new()];
        }
        let Groups {
            mut chains,
            serving,
            founders,
            hands_over,
        } = members.groups();
        let zones = self.zones_of(target, &serving);
        let zones = Chain::from_iter(zones.map(|edit| edit.admitting(founders)));
        if !hands_over
            && serving
                .iter()
                .all(|group| self.seen.group(&group.path).is_some())
        {
            chains.push(zones);
            return [chains, Stage::new()];
        }
        [chains, vec![zones]]
    }

    /// The Services that stay and, by their specs, need the shared `resource`.
    fn users(self, resource: &Resource) -> impl Iterator<Item = &'a Subject> {
        let names = &self.seen.names;
        let needs = move |spec: &Spec, frontend: Frontend| {
            let kind = spec.kind.in_family(frontend.family);
            match resource.kind {
                Kind::InstanceGroup => kind.uses_groups(),
                _ if frontend.family != names.frontend.family => false,
                Kind::BackendService => spec.shares_backend && names.target(spec) == *resource,
                Kind::Firewall => !spec.local && names.check_firewall(kind, false) == *resource,
                _ => !spec.local && names.check(kind, false) == *resource,
            }
        };
        let services = self.intent.services.iter().filter(move |(_, other)| {
            let (service, claimed) = (&other.service, &other.parsed.basics.claimed);
            let spec = other.parsed.spec.as_ref().ok().map(|it| &it.common);
            let is_user = |spec: &Spec| match service.uid == self.wanted.service.uid {
                true => (self.service.frontends.iter())
                    .any(|it| !it.is_leaving && needs(spec, it.names.frontend)),
                false => Frontend::likely_of(service).any(|it| needs(spec, it)),
            };
            let spec = spec.filter(|it| resource.shared && claimed.contains(&it.kind));
            !other.leaving && spec.is_some_and(is_user)
        });
        services.map(|(subject, _)| subject)
    }
}

/// Leaves out the chains and the stages that are empty.
fn without_gaps(stages: Vec<Stage>) -> impl Iterator<Item = Stage> {
    let filled = |stage: Stage| Stage::from_iter(stage.into_iter().filter(|it| !it.is_empty()));
    stages.into_iter().map(filled).filter(|it| !it.is_empty())
}

impl<'a> Builder<'a> {
    /// The stages for all but the backends of a target that is in use, and the address after them.
    fn build(self, members: &mut Members) -> Result<(Vec<Stage>, Vec<Ingress>), Refusal> {
        if self.seen.has_foreign_rule() {
            let name = self.names.own();
            return Err(format!("someone else's forwarding rule is named {name}").into());
        }
        if self.seen.hosts.is_empty() && self.rule().is_none() {
            return Err("no Node can be a backend".into());
        }
        if let Some(failure) = &self.seen.unread_ips {
            return Err(failure.as_str().into());
        }
        // With no rule to show that it is private, the frame can't see that this would open it.
        if let Some(doubt) = &self.planner.wanted.parsed.unenforced
            && self.seen.to_delete.contains(&BalancerKind::InternalService)
            && self.seen.live_kind().is_none()
        {
            return Err(doubt.message.as_str().into());
        }
        let rebuild = self.reason_for_new_rule();
        let address = self.address(rebuild.is_some())?;
        if let Some(ip) = address.ip.filter(|_| rebuild.is_some()) {
            self.require_free_ports(ip)?;
        }
        let firewalls = self.firewalls(address.ip, rebuild.is_some(), address.is_unreserved)?;
        let (mut chain, mut reserving) = (firewalls.before_rule, Chain::new());
        if !address.given_back.is_empty() {
            reserving.extend(chain.drain(..).chain(address.given_back));
        }
        reserving.extend(address.before);
        let check = self.check();
        // A first target needs its check and its groups, but not the IP that is being reserved.
        let mut is_target_early = !reserving.is_empty()
            && check.is_empty()
            && self.seen.to_delete.is_empty()
            && self.rule().is_none()
            && self.seen.get(&self.names.target(self.spec)).is_none();
        let mut first = vec![reserving, check];
        first.extend(firewalls.first);
        if let (Some(why), Some(_)) = (&rebuild, self.rule()) {
            chain.push(Edit::delete(self.names.rule(), why));
        }
        let target = match self.spec.kind {
            BalancerKind::ExternalPool => self.pool(members),
            BalancerKind::ExternalService | BalancerKind::InternalService => {
                let groups = members.groups();
                let target = self.backend_service(&groups.serving);
                is_target_early &= groups.chains.iter().all(Vec::is_empty);
                if target.is_some() || self.rule().is_none() {
                    first.extend(groups.chains);
                }
                Chain::from_iter(target)
            }
        };
        match is_target_early {
            true => first.push(target),
            false => chain.extend(target),
        }
        chain.extend(rebuild.map(|why| self.new_rule(address.ip, address.tier, &why)));
        chain.extend(self.superseded_shared());
        let (mut second, mut last) = (firewalls.beside_rule, firewalls.last);
        second.push(chain);
        last.extend([address.after, self.superseded_own()]);
        let mut stages = self.planner.teardown(false);
        stages.extend([first, second, last]);
        let ingress = Vec::from_iter(address.ip.map(|ip| Ingress::Ip(ip.to_owned())));
        Ok((stages, ingress))
    }

    fn rule(self) -> Option<&'a Document> {
        self.seen.rule(self.spec.kind)
    }

    /// Whether a plan would write to nothing but the target and the groups.
    fn has_sound_frontend(self) -> bool {
        let is_whole = self.seen.to_delete.is_empty() && self.reason_for_new_rule().is_none();
        let chains = self.address(false).and_then(|address| {
            let mut chains = self.firewalls(address.ip, false, false)?.first;
            chains.extend([self.check(), address.after]);
            chains.extend([self.superseded_shared(), self.superseded_own()]);
            Ok(chains)
        });
        is_whole && chains.is_ok_and(|chains| chains.iter().all(Vec::is_empty))
    }
}

/// Whether two lists hold the same, in any order.
fn same_set<T: Ord>(a: impl IntoIterator<Item = T>, b: impl IntoIterator<Item = T>) -> bool {
    BTreeSet::from_iter(a) == BTreeSet::from_iter(b)
}
