//! The order of writes: which steps are ready, and what each waits for while others are in flight.
//!
//! A Service gains what it needs before it loses anything, so a rejected write costs it nothing.
//! Only shutting out the sources that it no longer allows comes sooner.

use std::collections::{BTreeMap, BTreeSet};

use kubemoor_model::{Action, Change, Lane, Part, Subject, services::Scheme};

use super::{
    Blocker, Planner, ServiceState, Step,
    access::{AccessPlan, Openings},
    balancer::BalancerDraft,
    pools::Pool,
};
use crate::{
    arm::Expected,
    balancer::{
        observe::Observed,
        resource::{Balancer, MARKS, Member},
        write::{Kind, Write},
    },
};

pub(super) struct Stage {
    pub(super) steps: Vec<Step>,
    pub(super) pools: Vec<Pool>,
}

/// After so many writes of pools, a balancer has its turn.
const POOL_TURNS: usize = 8;

/// Whether `change` only sets tags that mark nothing. A policy may undo those for ever.
pub(super) fn is_upkeep(change: &Change) -> bool {
    let is_plain = |field: &str| {
        field
            .strip_prefix("tags.")
            .is_some_and(|tag| !MARKS.contains(&tag))
    };
    let mut fields = change.differences.iter().map(|it| &it.field);
    change.action == Action::Update
        && !change.differences.is_empty()
        && fields.all(|it| is_plain(it))
}

fn is_needed(step: &Step) -> bool {
    step.lane.part() != Part::Upkeep
}

/// Puts `write` in its lane. There is no step without a change.
pub(super) fn step(write: Write, changes: Vec<Change>) -> Option<Step> {
    // Azure takes one write at a time to a balancer with its pools.
    let own = |part| Lane::of(part).on(&*write.key().owner());
    let lane = match (write.kind, &write.body) {
        _ if changes.iter().all(is_upkeep) => own(Part::Upkeep),
        (Kind::SecurityGroup, _) => Lane::of(Part::Access),
        (Kind::Member(_), _) => Lane::of(Part::Backends).on(&*write.key()),
        // A machine that is still leaving would make Azure refuse the deletion.
        (Kind::Balancer(_), None) => own(Part::Rest).after(Part::Backends),
        _ => own(Part::Rest),
    };
    (!changes.is_empty()).then_some(Step {
        write,
        lane,
        changes,
        joining: Vec::new(),
    })
}

/// The subjects for which any of `changes` is made, apart from upkeep.
struct Subjects(BTreeSet<Subject>);

impl Subjects {
    fn of<'c>(changes: impl IntoIterator<Item = &'c Change>) -> Self {
        let needed = changes.into_iter().filter(|it| !is_upkeep(it));
        Self(needed.map(|it| it.subject.clone()).collect())
    }

    fn of_steps<'s>(steps: impl IntoIterator<Item = &'s Step>) -> Self {
        Self::of(steps.into_iter().flat_map(|step| &step.changes))
    }

    fn has(&self, state: &ServiceState) -> bool {
        self.0.contains(state.input.subject)
    }

    fn share(&self, step: &Step) -> bool {
        step.changes.iter().any(|it| self.0.contains(&it.subject))
    }
}

impl<'a> Planner<'a> {
    pub(super) fn next_stage(&mut self) -> Stage {
        for input in self.inputs {
            self.set_status(input, Blocker::Waiting("other writes go first".into()));
        }
        let openings = Openings::new(self);
        let (mut states, mut ip_steps, mut link_steps) = self.prepare(&openings);
        let awaiting_ips = Subjects::of_steps(&ip_steps);
        let mut drafts = BalancerDraft::all(self, &openings);
        states.retain(|state| !awaiting_ips.has(state));
        let moving = Vec::from_iter(states.extract_if(.., |it| it.must_vacate()));
        self.moves = (moving
            .iter()
            .filter_map(|it| Some((it.input.subject, it.home.clone()?.id))))
        .collect();
        states.retain_mut(|state| {
            let built = (drafts.iter_mut()).try_for_each(|draft| draft.build(state));
            (built.map_err(|why| self.set_status(state.input, why))).is_ok()
        });

        let building = Subjects::of(drafts.iter().flat_map(|draft| &draft.changes));
        // Azure locks a balancer while it updates an IP of it, so the two take turns. A new IP holds
        // nothing up.
        let is_update = |ip: &Step| ip.write.expected != Expected::Absent;
        let is_locked = ip_steps.iter().any(|it| is_update(it) && is_needed(it))
            && !self.cloud.turns.updated_an_ip;
        let mut forwardings = BTreeMap::<_, Vec<_>>::new();
        for rule in self.cloud.forwardings("") {
            forwardings
                .entry(rule.address.clone())
                .or_default()
                .push(rule);
        }
        let is_ready = |it: &&ServiceState| {
            !building.has(it)
                || ((it.narrows_first || !is_locked) && self.can_set_access_early(it, &forwardings))
        };
        let ready = Vec::from_iter(states.iter().filter(is_ready));
        let AccessPlan {
            step: access_step,
            postponed,
            precedes_backends,
        } = self.plan_security_group(&ready);
        let mut awaiting_access = Subjects::of_steps(&access_step);
        awaiting_access.0.extend(postponed);
        let narrowing = narrowing(&states, &building, access_step.as_ref());
        if !narrowing.0.is_empty() {
            // The others' edits go ahead. One that needs a narrowing Service's finds out in its turn.
            drafts = BalancerDraft::all(self, &openings);
            for state in states
                .iter_mut()
                .filter(|it| building.has(it) && !narrowing.has(it))
            {
                _ = drafts.iter_mut().try_for_each(|draft| draft.build(state));
            }
        }
        let mut done = Vec::new();
        for state in states.iter().filter(|state| !building.has(state)) {
            match &state.withheld {
                _ if self.is_stopped(state.input) => {}
                Some(blocker) => self.set_status(state.input, blocker.clone()),
                None => done.extend((!awaiting_access.has(state)).then_some(state)),
            }
        }

        let departing = Vec::from_iter(done.iter().copied().chain(&moving));
        drafts
            .iter_mut()
            .for_each(|draft| draft.withdraw(&departing));
        let withdrawing = Subjects::of(drafts.iter().flat_map(|draft| &draft.changes));
        done.retain(|state| !withdrawing.has(state));
        let mut balancer_steps =
            Vec::from_iter(drafts.into_iter().filter_map(|it| it.finish(&states)));
        let pools = self.pools(&states, &balancer_steps);
        let mut steps = self.plan_backends(&pools);
        let is_overdue = |pool: &Step| {
            self.cloud.turns.pool_writes >= POOL_TURNS
                && (balancer_steps.iter()).any(|it| {
                    is_needed(it)
                        && it.write.body.is_some()
                        && it.write.key() == pool.write.key().owner()
                })
        };
        steps.retain(|step| !precedes_backends && !is_overdue(step));
        let releases = self.release_ips(&done);
        let releasing = Subjects::of_steps(&releases);
        link_steps.extend(self.plan_links(&mut done));
        for state in done.into_iter().filter(|state| !releasing.has(state)) {
            self.set_status(state.input, self.conclude(state, &pools));
        }

        self.postpone_deletions(&mut balancer_steps, &states);
        let is_public = |step: &Step| step.write.kind == Kind::Balancer(Scheme::Public);
        balancer_steps.retain(|step| {
            !(is_locked && is_public(step) || awaits_backends(step, &pools, &steps, self.cloud))
        });
        if balancer_steps
            .iter()
            .any(|it| is_public(it) && is_needed(it))
        {
            ip_steps.retain(|ip| !is_update(ip));
        }
        let released = ids(&releases);
        ip_steps.retain(|ip| is_needed(ip) || !released.contains(&ip.write.id));
        // A frontend that is still being removed holds its IP.
        let is_busy = (self.cloud.balancers_of(Scheme::Public)).any(Balancer::is_being_written);
        let written = ids(&ip_steps);
        let is_free = |it: &Step| !is_busy && !written.contains(&it.write.id);
        let rest = (balancer_steps.into_iter()).chain(releases.into_iter().filter(is_free));
        let limited = self.inputs.iter().filter(|input| input.is_limited());
        let limited = Subjects(limited.map(|input| input.subject.clone()).collect());
        steps.splice(..0, rest.map(|step| after_access(step, &limited)));
        steps.extend(access_step.into_iter().chain(ip_steps).chain(link_steps));
        Stage { steps, pools }
    }

    /// A machine that could not be read may be in a pool, so no balancer is deleted meanwhile.
    fn postpone_deletions(&mut self, balancer_steps: &mut Vec<Step>, states: &[ServiceState<'a>]) {
        let Some(error) = &self.cloud.unread else {
            return;
        };
        let deletions = Vec::from_iter(balancer_steps.extract_if(.., |it| it.write.body.is_none()));
        let waiting = Subjects::of_steps(&deletions);
        for state in states.iter().filter(|it| waiting.has(it)) {
            self.set_status(
                state.input,
                Blocker::Unknown(format!(
                    "its load balancer's machines can't be read: {error}"
                )),
            );
        }
    }
}

fn ids(steps: &[Step]) -> BTreeSet<String> {
    steps.iter().map(|it| it.write.id.clone()).collect()
}

/// Makes `step` wait for a write of the security group that is in flight, if that write could open a
/// new rule of a Service whose sources are `limited`, or list an address that `step` gives up.
fn after_access(mut step: Step, limited: &Subjects) -> Step {
    if limited.share(&step) || step.changes.iter().any(|it| it.action != Action::Create) {
        step.lane = step.lane.after(Part::Access);
    }
    step
}

/// The Services that must lose entries before their load balancer changes.
fn narrowing(states: &[ServiceState], building: &Subjects, access_step: Option<&Step>) -> Subjects {
    let urgent = (states.iter()).filter(|state| state.narrows_first && building.has(state));
    let urgent = BTreeSet::from_iter(urgent.map(|state| state.input.subject));
    let changes = access_step.into_iter().flat_map(|step| &step.changes);
    Subjects::of(changes.filter(|it| it.action == Action::Delete && urgent.contains(&it.subject)))
}

/// Whether a balancer's write must wait for writes of its pools or their members.
fn awaits_backends(step: &Step, pools: &[Pool], backend_steps: &[Step], cloud: &Observed) -> bool {
    let shares_etag = |other: &Step| other.write.key().owner() == step.write.key();
    let is_waiting = |it: &Pool| it.balancer == step.write.id && !it.is_writable;
    // An instance has no step while its set's model is written, perhaps for the other balancer.
    let is_linked = |it: &Member| {
        it.pools()
            .iter()
            .any(|pool| pool.owner() == step.write.key())
    };
    let has_members = || {
        pools.iter().any(is_waiting)
            || Subjects::of_steps(backend_steps).share(step)
            || (!backend_steps.is_empty() && cloud.members.values().any(is_linked))
    };
    backend_steps.iter().any(shares_etag) || (step.write.body.is_none() && has_members())
}
