//! Decides what to write, for all Services at once.
//!
//! [`Planner::next_stage`] gives the writes that can go now. The later stages are found by asking
//! again, of the cloud as those writes would leave it.

mod access;
mod assignment;
mod backends;
mod balancer;
mod frontend;
mod placement;
mod pools;
mod prepare;
mod private_link;
mod public_ip;
mod report;
mod service_pool;
mod simulate;
mod stage;

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use kubemoor_model::{
    Action, Change, Difference, Subject,
    services::{self, Backends, Ingress, Scheme, Service, ServicePlan, ServiceStatus},
};

use self::{
    access::Claims,
    assignment::Assignment,
    placement::Home,
    simulate::simulate,
    stage::{Stage, is_upkeep},
};
use super::{
    Intent, Wanted, membership,
    observe::Observed,
    resource::{Balancer, IpIndex, ResourceId, RuleIndex, SecurityRule, canonical, short_id},
    settings::Settings,
    spec::{Basics, FamilySpec, Spec},
    write::Write,
};

/// The most stages in a plan: well above the longest chain, which replaces an IP and switches the type of four pools.
const STAGE_LIMIT: usize = 16;

type Step = services::Step<Write>;
/// Why a Service gets no further in this stage.
type Blocker = ServiceStatus;

/// All Services, by their balancer names.
type Bases<'a> = BTreeMap<String, &'a Wanted>;

/// A Service that this plan may change things for.
struct ServiceInput<'a> {
    subject: &'a Subject,
    service: &'a Service,
    basics: &'a Basics,
    /// What to build, or `None` if the Service is leaving or its spec is refused.
    spec: Option<&'a Spec>,
    leaving: bool,
    refusal: Option<Blocker>,
    /// A Service before it is held. The tags of what they share are that one's upkeep, and if this
    /// one took it over, a write that doesn't take would be sent for each Service in turn.
    follows_held: bool,
}

impl ServiceInput<'_> {
    fn change(&self, action: Action, id: &str, reason: &str) -> Change {
        change(self.subject, action, id, reason)
    }

    fn rewrite(&self, id: &str) -> Change {
        self.change(Action::Update, id, "its last write failed")
    }

    fn retag(&self, id: &str, differences: Vec<Difference>) -> Option<Change> {
        let change = self.change(Action::Update, id, "the cloud config asks for these tags");
        (!differences.is_empty() && !self.follows_held).then_some(Change {
            differences,
            ..change
        })
    }

    fn removal(&self, id: &str) -> Change {
        let reason = match self.leaving {
            true => "the Service is giving up its load balancer",
            false => "the Service no longer asks for it",
        };
        self.change(Action::Delete, id, reason)
    }

    fn is_leaving(&self, scheme: Scheme) -> bool {
        self.leaving && self.basics.scheme == Some(scheme)
    }

    fn is_limited(&self) -> bool {
        self.spec.is_some() && self.basics.access.is_limited
    }

    fn names_its_address(&self) -> bool {
        let mut families = self.spec.iter().flat_map(|spec| &spec.families);
        families.any(|asked| asked.address.is_some() || asked.ip_name.is_some())
    }
}

fn change(subject: &Subject, action: Action, id: &str, reason: &str) -> Change {
    Change {
        action,
        resource: short_id(id).to_owned(),
        subject: subject.clone(),
        reason: reason.to_owned(),
        differences: Vec::new(),
    }
}

/// `change`, with one field that gains or loses a value.
fn with_field(mut change: Change, field: &str, from: Option<&str>, to: Option<&str>) -> Change {
    let difference = Difference::of(field, from.map(str::to_owned), to.map(str::to_owned));
    change.differences.extend(difference);
    change
}

fn published(service: &Service) -> impl Iterator<Item = String> {
    (service.ingress.iter()).map(|ingress| canonical(ingress.as_str()))
}

/// One IP family of a Service.
struct FamilyState<'a> {
    asked: &'a FamilySpec,
    /// The ID of its public IP, if it is to have one.
    ip: Option<String>,
    /// Its address, once that is known.
    address: Option<String>,
    /// The pool that its rules stay on until the one that they are to use has members.
    kept_pool: Option<String>,
    /// The addresses that its deny rule must cover on the Nodes, once it has a pool.
    guarded: Option<Vec<String>>,
}

/// How far a Service has come in one stage.
struct ServiceState<'a> {
    input: &'a ServiceInput<'a>,
    families: Vec<FamilyState<'a>>,
    /// `None` if it is leaving.
    home: Option<Home>,
    /// Its unwanted entries must leave the security group before its load balancer changes.
    narrows_first: bool,
    /// Why one of its rules is held back.
    withheld: Option<Blocker>,
}

impl ServiceState<'_> {
    fn belongs_on(&self, balancer: &Balancer) -> bool {
        self.home.as_ref().is_some_and(|it| it.id == balancer.id)
    }

    fn must_vacate(&self) -> bool {
        self.home.as_ref().is_some_and(|it| it.must_vacate)
    }
}

/// What one stage is planned from.
struct Planner<'a> {
    settings: &'a Settings,
    intent: &'a Intent,
    inputs: &'a [ServiceInput<'a>],
    /// What is decided for each Node before any one pool is looked at.
    backends: &'a Arc<Backends>,
    assignment: &'a Assignment<'a>,
    held: &'a BTreeSet<Subject>,
    cloud: &'a Observed,
    security_rules: &'a [SecurityRule<'a>],
    rule_index: &'a RuleIndex<'a>,
    ip_index: &'a IpIndex<'a>,
    claims: &'a Claims<'a>,
    bases: &'a Bases<'a>,
    statuses: BTreeMap<&'a Subject, ServiceStatus>,
    /// The load balancer for which each Service is leaving its own in this stage.
    moves: BTreeMap<&'a Subject, String>,
}

pub(super) fn plan(
    settings: &Settings,
    intent: &Intent,
    seen: &Observed,
    held: &BTreeSet<Subject>,
) -> ServicePlan<Write> {
    let inputs = inputs(intent, held);
    let backends = Backends::decide(&intent.nodes, |node| membership::of(settings, node));
    let backends = Arc::new(backends);
    let services = intent.services.values();
    let bases = Bases::from_iter(services.map(|it| (it.service.balancer_name(), it)));
    let (mut cloud, mut plan) = (Cow::Borrowed(seen), ServicePlan::default());
    let (mut stopped, mut outcomes) = (BTreeSet::new(), BTreeMap::new());
    while plan.stages.len() < STAGE_LIMIT {
        let security_rules = &SecurityRule::all(cloud.security_group.as_ref());
        let ip_index = &IpIndex::new(cloud.ips.values());
        let mut planner = Planner {
            settings,
            intent,
            inputs: &inputs,
            backends: &backends,
            assignment: &Assignment::new(settings, &cloud, &backends),
            held,
            cloud: &cloud,
            security_rules,
            rule_index: &RuleIndex::new(security_rules),
            ip_index,
            bases: &bases,
            claims: &Claims::new(intent, &cloud, ip_index),
            statuses: BTreeMap::new(),
            moves: BTreeMap::new(),
        };
        let Stage { steps, pools } = planner.next_stage();
        if plan.stages.is_empty() {
            plan.reports = planner.reports(&pools);
        }
        let still_stopped = inputs.iter().filter(|input| planner.is_stopped(input));
        stopped = still_stopped.map(|input| input.subject).collect();
        if steps.is_empty() {
            outcomes.extend(
                planner
                    .statuses
                    .into_iter()
                    .map(|(subject, status)| (subject.clone(), status)),
            );
            break;
        }
        for step in &steps {
            simulate(&step.write, cloud.to_mut());
        }
        plan.stages.push(steps);
    }
    // A refusal that the planned writes would not lift is more use to the owner than a wait.
    let steps = plan.stages.iter().flatten();
    for change in steps
        .flat_map(|step| &step.changes)
        .filter(|it| !is_upkeep(it))
        .rev()
    {
        if let Some(report) = plan.reports.get_mut(&change.subject)
            && !(stopped.contains(&change.subject) && is_lasting(&report.status))
        {
            let why = format!("{} has yet to be written", change.resource);
            report.status = ServiceStatus::Waiting(why);
            report.goal = outcomes.get(&change.subject).and_then(goal);
        }
    }
    plan
}

fn inputs<'a>(intent: &'a Intent, held: &BTreeSet<Subject>) -> Vec<ServiceInput<'a>> {
    let mut inputs = Vec::new();
    for (subject, wanted) in intent.services.iter() {
        let spec = (!wanted.leaving).then_some(wanted.parsed.spec.as_ref());
        inputs.push(ServiceInput {
            subject,
            service: &wanted.service,
            basics: &wanted.parsed.basics,
            spec: spec.and_then(Result::ok),
            leaving: wanted.leaving,
            refusal: spec.and_then(Result::err).cloned().map(Blocker::Refused),
            follows_held: false,
        });
    }
    // A frontend is named for its first Service. Upstream needs that to be the one that brought the IP.
    inputs.sort_by_key(|input| (input.names_its_address(), input.service.created));
    let mut follows_held = false;
    inputs.retain_mut(|input| {
        follows_held |= held.contains(input.subject);
        input.follows_held = follows_held;
        !held.contains(input.subject)
    });
    inputs
}

/// The addresses with which the plan ends, unless Azure has yet to pick one.
fn goal(outcome: &ServiceStatus) -> Option<Vec<Ingress>> {
    let ServiceStatus::Served(ingress) = outcome else {
        return None;
    };
    ingress
        .iter()
        .all(|it| it.as_str().parse::<IpAddr>().is_ok())
        .then(|| ingress.clone())
}

fn is_lasting(status: &ServiceStatus) -> bool {
    matches!(status, Blocker::Refused(_) | Blocker::Unknown(_))
}

fn refused(why: String) -> Blocker {
    Blocker::Refused(why.into())
}

fn being_written(id: &str) -> Blocker {
    Blocker::Waiting(format!("{} is being written", short_id(id)))
}

impl<'a> Planner<'a> {
    fn set_status(&mut self, input: &ServiceInput<'a>, status: ServiceStatus) {
        self.statuses.insert(input.subject, status);
    }

    /// The load balancer that a Service is to be on, if that exists.
    fn balancer_at(&self, home: Option<&Home>) -> Option<&'a Balancer> {
        self.cloud.balancers.get(&ResourceId::new(&home?.id))
    }

    fn is_stopped(&self, input: &ServiceInput) -> bool {
        self.statuses.get(input.subject).is_some_and(is_lasting)
    }
}
