//! Decides what to write, for all Services at once.
//!
//! [`Round::next_stage`] gives the writes that can go now. The later stages are found by asking
//! again, of the cloud as those writes would leave it.

mod access;
mod backends;
mod balancer;
mod frontend;
mod public_ip;

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
};

pub(super) use frontend::frontends_of;
use kubemoor_model::{
    Action, Change, Difference, Plan, Standing, Subject,
    services::{Ingress, Remark, Service, ServiceIntent, ServiceOutcome},
};

use self::{access::Openings, backends::Placement, balancer::BalancerDraft};
use super::{
    observe::Observed,
    resource::{Progress, progress, short_id},
    settings::{Settings, Side},
    spec::{self, FamilySpec, Spec},
    write::{Kind, Step},
};
use crate::arm::Expected;

/// Well above the longest chain, which replaces an IP and switches the type of four pools.
const STAGE_LIMIT: usize = 16;

type Blocker = Standing<ServiceOutcome>;

/// A Service that this plan may change things for.
struct ServiceInput<'a> {
    subject: &'a Subject,
    service: &'a Service,
    /// `None` if it is leaving.
    spec: Option<Spec>,
}

impl ServiceInput<'_> {
    fn change(
        &self,
        action: Action,
        id: &str,
        reason: &str,
        differences: Vec<Difference>,
    ) -> Change {
        change(self.subject.clone(), action, id, reason, differences)
    }

    fn rewrite(&self, id: &str) -> Change {
        self.change(Action::Update, id, "its last write failed", Vec::new())
    }

    fn is_leaving(&self, side: Side) -> bool {
        self.spec.is_none() && spec::side(self.service) == Ok(side)
    }

    fn names_its_address(&self) -> bool {
        let mut families = self.spec.iter().flat_map(|spec| &spec.families);
        families.any(|family_spec| family_spec.address.is_some() || family_spec.ip_name.is_some())
    }

    fn why_unwanted(&self) -> &'static str {
        match self.spec {
            Some(_) => "the Service no longer asks for it",
            None => "the Service is giving up its load balancer",
        }
    }
}

fn change(
    subject: Subject,
    action: Action,
    id: &str,
    reason: &str,
    differences: Vec<Difference>,
) -> Change {
    Change {
        action,
        resource: short_id(id).to_owned(),
        subject,
        reason: reason.to_owned(),
        differences,
    }
}

/// One family of a Service, with the ID of its public IP if it is to have one.
struct FamilyIp<'a> {
    family_spec: &'a FamilySpec,
    ip: Option<String>,
}

/// How far a party has come in one round.
struct ServiceState<'a> {
    input: &'a ServiceInput<'a>,
    ips: Vec<FamilyIp<'a>>,
    /// Each claim's address, once known.
    addresses: Vec<Option<String>>,
    /// Its unwanted entries must leave the security group before its load balancer changes.
    narrows_first: bool,
    /// Why one of its rules is held back.
    withheld: Option<Blocker>,
}

/// What one stage is planned from.
struct Planner<'a> {
    settings: &'a Settings,
    intent: &'a ServiceIntent,
    held: &'a BTreeSet<Subject>,
    cloud: &'a Observed,
    standings: BTreeMap<Subject, Blocker>,
}

pub(super) fn plan(
    settings: &Settings,
    intent: &ServiceIntent,
    observed: &Observed,
    held: &BTreeSet<Subject>,
) -> Plan<Step, ServiceOutcome> {
    let (mut inputs, mut standings) = (Vec::new(), BTreeMap::new());
    for (subject, wanted) in intent
        .services
        .iter()
        .filter(|(subject, _)| !held.contains(subject))
    {
        match (!wanted.leaving)
            .then(|| Spec::read(&wanted.service, settings))
            .transpose()
        {
            Ok(spec) => inputs.push(ServiceInput {
                subject,
                service: &wanted.service,
                spec,
            }),
            Err(why) => drop(standings.insert(subject.clone(), Standing::Refused(why))),
        }
    }
    // A frontend is named for its first Service. Upstream needs that to be the one that brought the IP.
    inputs.sort_by_key(|input| (input.names_its_address(), input.service.created));
    let (mut cloud, mut stages) = (Cow::Borrowed(observed), Vec::<Vec<Step>>::new());
    while stages.len() < STAGE_LIMIT {
        let mut planner = Planner {
            settings,
            intent,
            held,
            cloud: &cloud,
            standings: BTreeMap::new(),
        };
        let stage = planner.next_stage(&inputs);
        if stages.is_empty() {
            standings.extend(planner.standings);
        }
        if stage.is_empty() {
            break;
        }
        stage.iter().for_each(|step| step.simulate(cloud.to_mut()));
        stages.push(stage);
    }
    for change in stages.iter().flatten().flat_map(|step| &step.changes).rev() {
        if intent.services.contains_key(&change.subject) {
            standings.insert(
                change.subject.clone(),
                Standing::Waiting(format!("{} has yet to be written", change.resource)),
            );
        }
    }
    Plan { stages, standings }
}

impl<'a> Planner<'a> {
    /// A Service gains what it needs before it loses anything, so a rejected write costs it nothing.
    /// Only shutting out the sources that it no longer allows comes sooner.
    fn next_stage(&mut self, inputs: &'a [ServiceInput<'a>]) -> Vec<Step> {
        for input in inputs {
            let waiting = Standing::Waiting("writes for other Services go first".to_owned());
            self.standings.insert(input.subject.clone(), waiting);
        }
        let (mut states, ip_steps) = self.plan_ips(inputs);
        let mut drafts = Side::BOTH.map(|side| BalancerDraft::new(self, side));
        let openings = Openings::new(self);
        states.retain_mut(|state| {
            let mut outcomes = drafts.iter_mut().map(|draft| draft.build(state, &openings));
            let blocker = outcomes.find_map(Result::err);
            blocker
                .map(|blocker| self.stop(state.input, blocker))
                .is_none()
        });

        let building = subjects(drafts.iter().flat_map(|draft| &draft.changes));
        let (built, unbuilt): (Vec<_>, Vec<_>) = states
            .iter()
            .partition(|state| !building.contains(state.input.subject));
        let (urgent, others): (Vec<_>, Vec<_>) =
            unbuilt.into_iter().partition(|state| state.narrows_first);
        let early = others
            .into_iter()
            .filter(|state| self.can_open_early(state));
        let with_access: Vec<_> = built.iter().chain(&urgent).copied().chain(early).collect();
        let access_step = self.plan_security_group(&with_access);
        let access_changes = access_step.iter().flat_map(|step| &step.changes);
        let closing = subjects(access_changes.filter(|change| change.action == Action::Delete));
        let is_narrowing_first = (urgent.iter()).any(|state| closing.contains(state.input.subject));
        for state in &built {
            if let Some(blocker) =
                (state.withheld.clone()).filter(|_| !self.is_stopped(state.input))
            {
                self.stop(state.input, blocker);
            }
        }

        let awaiting_access = subjects(access_step.iter().flat_map(|step| &step.changes));
        let is_free = |state: &&ServiceState| {
            state.withheld.is_none()
                && !awaiting_access.contains(state.input.subject)
                && !self.is_stopped(state.input)
        };
        let mut done: Vec<_> = built.into_iter().filter(is_free).collect();
        for draft in &mut drafts {
            done.iter().for_each(|state| draft.withdraw(state));
            draft.retag(&done);
        }
        let withdrawing = subjects(drafts.iter().flat_map(|draft| &draft.changes));
        done.retain(|state| !withdrawing.contains(state.input.subject));
        let balancer_steps = drafts.into_iter().filter_map(|draft| draft.finish(&states));
        let (deletions, mut stage): (Vec<_>, Vec<_>) =
            balancer_steps.partition(|step| step.body.is_none());
        let members = self.place_members(&states, &deletions);
        let releases = self.release_ips(&done);
        let releasing = subjects(releases.iter().flat_map(|step| &step.changes));
        done.retain(|state| !releasing.contains(state.input.subject));
        for state in &done {
            self.conclude(state, &members);
        }

        // An IP that is in use may be locked by a balancer's write. A new one holds nothing up, or a
        // steady stream of new Services would starve all other work.
        if !(ip_steps.iter()).all(|step| step.expected == Expected::Absent) {
            return ip_steps;
        }
        // A change of members moves the balancer's ETag, so the two never share a stage.
        if is_narrowing_first {
            stage.clear();
        } else if stage.is_empty() {
            stage = members.steps;
        }
        stage.extend(access_step);
        if stage.is_empty() {
            stage = deletions;
            stage.extend(releases);
        }
        stage.extend(ip_steps);
        stage
    }

    fn stop(&mut self, input: &ServiceInput, blocker: Blocker) {
        self.standings.insert(input.subject.clone(), blocker);
    }

    fn is_stopped(&self, input: &ServiceInput) -> bool {
        matches!(
            self.standings.get(input.subject),
            Some(Standing::Refused(_) | Standing::Unknown(_))
        )
    }

    /// Whether the read shows for certain that a leaving Service has nothing.
    fn proves_removal(&self, input: &ServiceInput) -> bool {
        let mut balancers = self.cloud.balancers.iter();
        self.cloud.leavers.contains(&input.service.uid)
            && !balancers.any(|(side, balancer)| {
                input.is_leaving(*side) && progress(&balancer.shell) == Progress::Running
            })
    }

    fn conclude(&mut self, state: &ServiceState, members: &Placement) {
        let service = state.input.service;
        let addresses: Option<Vec<_>> = state.addresses.iter().cloned().collect();
        let standing = match (&state.input.spec, addresses) {
            _ if self.is_security_group_busy(state.input) => {
                Standing::Waiting("the security group is being written".to_owned())
            }
            (None, _) if self.proves_removal(state.input) => {
                Standing::Settled(ServiceOutcome::Removed)
            }
            (None, _) => Standing::Waiting("Azure has yet to show that nothing is left".to_owned()),
            (_, None) => Standing::Waiting("Azure has not given it an address yet".to_owned()),
            (Some(spec), _)
                if service.ingress.is_empty() && members.awaited.contains(&spec.side) =>
            {
                match &members.trouble {
                    Some(why) => Standing::Refused(why.clone()),
                    None => Standing::Waiting("Nodes are joining its backend pool".to_owned()),
                }
            }
            (Some(spec), Some(addresses)) => {
                let additional = spec.additional_ips.iter().map(ToString::to_string);
                let mut ingress: Vec<_> = addresses
                    .into_iter()
                    .chain(additional)
                    .map(Ingress::Ip)
                    .collect();
                // Upstream's order depends on the Service's history, and is not worth a write.
                if ingress.len() == service.ingress.len()
                    && ingress.iter().all(|each| service.ingress.contains(each))
                {
                    ingress.clone_from(&service.ingress);
                }
                let mut remarks = spec::remarks(service);
                remarks.extend(members.trouble.clone().map(|message| Remark {
                    warning: true,
                    reason: "UpdateLoadBalancerFailed",
                    message,
                }));
                Standing::Settled(ServiceOutcome::Served { ingress, remarks })
            }
        };
        self.standings.insert(state.input.subject.clone(), standing);
    }
}

fn subjects<'a>(changes: impl Iterator<Item = &'a Change>) -> BTreeSet<Subject> {
    changes.map(|change| change.subject.clone()).collect()
}

impl Step {
    /// Makes `cloud` what it would be after this step.
    fn simulate(&self, cloud: &mut Observed) {
        match self.kind {
            Kind::PublicIp => public_ip::simulate(self, cloud),
            Kind::Balancer(side) => balancer::simulate(self, side, cloud),
            Kind::SecurityGroup => access::simulate(self, cloud),
            Kind::Pool(_) | Kind::Member(_) => backends::simulate(self, cloud),
        }
    }
}

/// Stands for an address that Azure has yet to pick.
fn placeholder(name: &str) -> serde_json::Value {
    format!("(the address of {name})").into()
}
