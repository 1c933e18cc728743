//! Decides what to write for one Service. Pure.

mod access;
mod address;
mod backend_service;
mod backends;
mod checks;
mod edit;
mod narrowing;
mod neighbours;
mod pool;
mod report;
mod rule;
mod subnets;
mod teardown;

use std::{collections::BTreeSet, sync::Arc};

use kubemoor_model::{
    Lane, Part, Subject,
    services::{Backends, Ingress, Refusal, ServicePlan, ServiceStatus, Step},
};

pub(super) use self::backends::membership;
use self::{
    backends::{Groups, Members},
    edit::Edit,
};
use super::{
    Intent, Settings, Wanted,
    cache::SkippedWrite,
    names::Names,
    observe::{Followup, Observed, Progress, host_key},
    resource::{Document, Kind, Resource},
    spec::{BalancerKind, Spec},
    write::{Verb, Write},
};

/// Edits that follow each other.
type Chain = Vec<Edit>;
/// Chains that run side by side.
type Stage = Vec<Chain>;

/// All that a plan is made from.
#[derive(Clone, Copy)]
pub(super) struct Planner<'a> {
    settings: &'a Settings,
    intent: &'a Intent,
    wanted: &'a Wanted,
    seen: &'a Observed,
}

/// The planner for a Service whose spec is valid.
#[derive(Clone, Copy)]
struct Builder<'a> {
    planner: Planner<'a>,
    seen: &'a Observed,
    names: &'a Names,
    spec: &'a Spec,
}

impl<'a> Planner<'a> {
    pub(super) fn new(
        settings: &'a Settings,
        intent: &'a Intent,
        wanted: &'a Wanted,
        seen: &'a Observed,
    ) -> Self {
        Self {
            settings,
            intent,
            wanted,
            seen,
        }
    }

    pub(super) fn followup(self) -> Option<Followup> {
        if let Some(error) = &self.seen.unread_backends {
            return (!self.must_narrow()).then(|| Followup::Fail(error.clone()));
        }
        let builder = self.builder().ok()?;
        match self.seen.progress {
            Progress::Complete => None,
            Progress::Cached => {
                let releases = builder.address(false).is_ok_and(|it| !it.after.is_empty());
                (releases || !builder.has_sound_frontend()).then_some(Followup::ReadAfresh)
            }
            Progress::Frontend if builder.reason_for_new_rule().is_some() => {
                let held = builder.rule().map(|rule| rule.text("IPAddress"));
                let parse = |ip: Option<&str>| ip?.parse().ok();
                Some(Followup::ReadIps {
                    present: parse(held.or(builder.published_ip())),
                    requested: parse(builder.spec.requested_ip.as_deref()),
                    must_narrow: self.must_narrow(),
                })
            }
            Progress::Frontend => builder
                .has_sound_frontend()
                .then_some(Followup::CacheFrontend),
        }
    }

    pub(super) fn plan(self) -> ServicePlan<Write> {
        let (seen, basics) = (self.seen, &self.wanted.parsed.basics);
        let mut needed_finalizers = Vec::new();
        let (mut stages, mut goal, backends) = match seen.other_controller.clone() {
            Some(why) => (self.teardown(true), ServiceStatus::LeftToOthers(why), None),
            None if self.wanted.leaving => (self.teardown(true), ServiceStatus::Removed, None),
            None if self.builder().is_ok() && !basics.claimed.contains(&basics.kind) => {
                needed_finalizers.push(basics.kind.finalizer());
                let why = format!("it needs the finalizer {}", basics.kind.finalizer());
                (Vec::new(), ServiceStatus::Waiting(why), None)
            }
            None => self.plan_staying(),
        };
        let manual_changes = self.skip_forbidden_firewalls(&mut stages, &mut goal);
        let mut report = self.report(goal, &stages, backends);
        report.events.extend(manual_changes);
        report.needed_finalizers = needed_finalizers;
        let steps = |stage: Stage| stage.into_iter().filter_map(|it| self.step(it)).collect();
        ServicePlan {
            stages: stages.into_iter().map(steps).collect(),
            reports: [(self.wanted.service.subject(), report)].into(),
        }
    }

    fn builder(self) -> Result<Builder<'a>, Refusal> {
        Ok(Builder {
            planner: self,
            seen: self.seen,
            names: &self.seen.names,
            spec: self.wanted.parsed.spec.as_ref().map_err(Clone::clone)?,
        })
    }

    /// Whatever becomes of the rest, what exists goes on following the sources and the Nodes.
    fn plan_staying(self) -> (Vec<Stage>, ServiceStatus, Option<Backends>) {
        let (live, asked) = (self.seen.live_kind(), self.wanted.parsed.basics.kind);
        if let Some((error, kind)) = self.seen.unread_backends.as_ref().zip(live) {
            let narrowing = self.follow_sources(kind, self.builder().is_err() || kind != asked);
            return (
                vec![narrowing],
                ServiceStatus::Waiting(error.to_string()),
                None,
            );
        }
        let built = self.builder().and_then(|builder| {
            let mut members = Members::of(self, asked);
            let (stages, ingress) = builder.build(&mut members)?;
            Ok((stages, ServiceStatus::Served(ingress), members))
        });
        let (mut stages, goal, mut members) = built.unwrap_or_else(|refusal| {
            let members = Members::of(self, live.unwrap_or(asked));
            (Vec::new(), ServiceStatus::Refused(refusal), members)
        });
        stages
            .iter_mut()
            .for_each(|stage| stage.retain(|chain| !chain.is_empty()));
        stages.retain(|stage| !stage.is_empty());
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
        let has_read_nodes = live.is_some() || self.wanted.parsed.spec.is_ok();
        (
            stages,
            goal,
            has_read_nodes.then(|| members.into_backends()),
        )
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

    fn step(self, chain: Chain) -> Option<Step<Write>> {
        let first = &chain.first()?.call.resource;
        // Whichever Service sends a shared write, it is put down to the same one.
        let is_shared = chain.iter().all(|edit| edit.call.resource.shared);
        let first_user = self.users(first).next().filter(|_| is_shared).cloned();
        let subject = first_user.unwrap_or_else(|| self.wanted.service.subject());
        Some(Step {
            lane: self.lane(&chain),
            joining: self.joining(&chain),
            changes: chain.iter().map(|edit| edit.change(&subject)).collect(),
            write: Write {
                balancer: self.seen.names.balancer.clone(),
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

    /// The Services that stay and, by their specs, need the shared `resource`.
    fn users(self, resource: &Resource) -> impl Iterator<Item = &'a Subject> {
        let names = &self.seen.names;
        let needs = move |spec: &Spec| match resource.kind {
            Kind::InstanceGroup => spec.kind == BalancerKind::InternalService,
            Kind::BackendService => spec.shares_backend && names.target(spec) == *resource,
            Kind::Firewall => !spec.local && names.check_firewall(spec.kind, false) == *resource,
            _ => !spec.local && names.check(spec.kind, false) == *resource,
        };
        let services = self.intent.services.iter().filter(move |(_, wanted)| {
            let is_user =
                |spec: &Spec| wanted.parsed.basics.claimed.contains(&spec.kind) && needs(spec);
            resource.shared && !wanted.leaving && wanted.parsed.spec.as_ref().is_ok_and(is_user)
        });
        services.map(|(subject, _)| subject)
    }
}

impl<'a> Builder<'a> {
    /// The stages for all but the backends of a target that is in use, and the address after them.
    fn build(self, members: &mut Members) -> Result<(Vec<Stage>, Vec<Ingress>), Refusal> {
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
        let mut first = vec![reserving, self.check()];
        first.extend(firewalls.first);
        if let (Some(why), Some(_)) = (&rebuild, self.rule()) {
            chain.push(Edit::delete(self.names.rule(), why));
        }
        match self.spec.kind {
            BalancerKind::ExternalPool => chain.extend(self.pool(members)),
            BalancerKind::InternalService => {
                let groups = members.groups();
                let target = self.backend_service(&groups.serving);
                if target.is_some() || self.rule().is_none() {
                    first.extend(groups.chains);
                }
                chain.extend(target);
            }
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

    /// Whether a plan would write to nothing but the target, the groups and a spare reservation.
    fn has_sound_frontend(self) -> bool {
        let is_whole = self.seen.to_delete.is_empty() && self.reason_for_new_rule().is_none();
        let chains = self.address(false).and_then(|address| {
            let mut chains = self.firewalls(address.ip, false, false)?.first;
            chains.push(self.check());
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
