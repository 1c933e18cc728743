//! Steps a cloud's load balancers round by round, with no API server and no waiting.
//!
//! A cloud's own tests use it to stop at any write, or to play hundreds of Services. What every
//! cloud must do alike is tested through the real controller, in the conformance suite.

mod leftovers;
mod snapshot;
mod tampered;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures::future::join_all;
use kubemoor_model::{
    Change, CheckedStep, CloudError, ErrorClass, Observation, Permit, Plan, Scope, Subject,
    services::{
        BackendNode, Balancers, Service, ServiceIntent, ServiceReport, ServiceStatus, Wanted,
    },
};

pub use self::{snapshot::Snapshot, tampered::Tampered};

/// No Service needs so many rounds, so a run that takes more never ends.
const ROUND_LIMIT: usize = 60;

type Read = Box<dyn Observation<ServiceIntent>>;
type ScopePlan = (Scope, Plan<CheckedStep, ServiceReport>);

/// One account's load balancers, and what the Service controller would keep for them.
pub struct Rig {
    /// The provider in its frame. Replacing it stands for a restart.
    pub balancers: Balancers,
    /// The Services and Nodes. A Service leaves it once it is reported removed.
    pub intent: ServiceIntent,
    /// The newest report of each Service, also of those that have left.
    pub reports: BTreeMap<Subject, ServiceReport>,
    /// The changes that the last run carried out.
    pub applied: Vec<Change>,
    /// The reads and writes that failed in the last run, conflicts and the checker's objections too.
    pub errors: Vec<CloudError>,
    /// Each scope's last full read, if that found it settled.
    settled: BTreeMap<Scope, Read>,
    follows_nodes: bool,
}

impl Rig {
    /// A rig that has made no call yet.
    pub fn new(balancers: Balancers, intent: ServiceIntent) -> Self {
        Self {
            balancers,
            intent,
            reports: BTreeMap::new(),
            applied: Vec::new(),
            errors: Vec::new(),
            settled: BTreeMap::new(),
            follows_nodes: false,
        }
    }

    /// Creates a Service, or changes its spec. One that exists keeps its status and finalizers.
    pub fn put(&mut self, mut service: Service) {
        let subject = service.subject();
        if let Some(old) = self.intent.services.get(&subject)
            && old.service.uid == service.uid
        {
            service.finalizers.clone_from(&old.service.finalizers);
            service.ingress.clone_from(&old.service.ingress);
        }
        self.set(Arc::new(service), false);
    }

    /// Asks for a Service's deletion.
    pub fn delete(&mut self, subject: &Subject) {
        if let Some(wanted) = self.intent.services.get(subject) {
            self.set(wanted.service.clone(), true);
        }
    }

    /// Asks for the deletion of every Service.
    pub fn delete_all(&mut self) {
        let services = self.intent.services.clone();
        services.keys().for_each(|subject| self.delete(subject));
    }

    /// Changes the Nodes.
    pub fn edit_nodes(&mut self, edit: impl FnOnce(&mut Vec<BackendNode>)) {
        let mut nodes = self.intent.nodes.to_vec();
        edit(&mut nodes);
        self.intent.nodes = nodes.into();
        self.intent.nodes_revision += 1;
    }

    /// What the plans list now, of all stages, once each Service has the finalizers that it needs.
    pub async fn planned(&mut self) -> Result<Vec<Change>, CloudError> {
        loop {
            let (mut changes, mut is_stale) = (Vec::new(), false);
            for plan in self.plan_all(&BTreeMap::new()).await {
                let Plan { stages, reports } = plan?.1;
                changes.extend(stages.into_iter().flatten().flat_map(|step| step.changes));
                let needy = reports
                    .into_iter()
                    .filter(|(_, it)| !it.needed_finalizers.is_empty());
                is_stale |= self.publish(needy.collect());
            }
            if !is_stale {
                return Ok(changes);
            }
        }
    }

    /// Runs until nothing is left to do, and returns the first failure that is no conflict.
    pub async fn settle(&mut self) -> Result<(), CloudError> {
        assert!(
            self.run(usize::MAX).await,
            "it never settles: {:#?}",
            self.applied.last()
        );
        let mut failures = self.errors.iter();
        (failures.find(|error| error.class != ErrorClass::Conflict))
            .map_or(Ok(()), |it| Err(it.clone()))
    }

    /// Settles as the controller does when only the Nodes have changed since the last run: a scope
    /// that was settled then has only its backends read.
    pub async fn follow_nodes(&mut self) -> Result<(), CloudError> {
        self.follows_nodes = true;
        let outcome = self.settle().await;
        self.follows_nodes = false;
        outcome
    }

    /// Runs rounds of all scopes at once, applies at most `budget` steps, and says whether that was
    /// enough. A conflict is planned again. Any other failure holds its subjects for the rest of
    /// the run, and a failed read ends the run after that round.
    pub async fn run(&mut self, mut budget: usize) -> bool {
        (self.applied, self.errors) = Default::default();
        let (mut held, permit) = (BTreeMap::<Scope, BTreeSet<_>>::new(), Permit::unlimited());
        for _ in 0..ROUND_LIMIT {
            let (mut due, mut is_stale, mut read_failed) = (Vec::new(), false, false);
            for plan in self.plan_all(&held).await {
                match plan {
                    Ok((scope, plan)) => {
                        is_stale |= self.publish(plan.reports);
                        let stage = plan.stages.into_iter().take(1).flatten();
                        due.extend(stage.map(|step| (scope.clone(), step)));
                    }
                    Err(error) => {
                        self.errors.push(error);
                        read_failed = true;
                    }
                }
            }
            let (is_over_budget, is_done) = (due.len() > budget, due.is_empty() && !is_stale);
            due.truncate(budget);
            budget -= due.len();
            let endings = join_all(due.iter().map(|(_, step)| step.apply(&permit))).await;
            for ((scope, step), ending) in due.into_iter().zip(endings) {
                let Err(error) = ending else {
                    self.applied.extend(step.changes);
                    continue;
                };
                if error.class != ErrorClass::Conflict {
                    self.settled.remove(&scope);
                    let subjects = step.changes.into_iter().map(|change| change.subject);
                    held.entry(scope).or_default().extend(subjects);
                }
                self.errors.push(error);
            }
            if is_over_budget || is_done || read_failed {
                return !is_over_budget;
            }
        }
        false
    }

    /// Each scope's steps for those who are not held, and its reports on all.
    async fn plan_all(
        &mut self,
        held: &BTreeMap<Scope, BTreeSet<Subject>>,
    ) -> Vec<Result<ScopePlan, CloudError>> {
        let (reconciler, intent) = (&self.balancers.reconciler, &self.intent);
        let mut earlier = std::mem::take(&mut self.settled);
        earlier.retain(|_, _| self.follows_nodes);
        let plan = |scope: Scope| {
            let settled = earlier.remove(&scope);
            async move {
                let observation = match &settled {
                    Some(settled) => settled.read_backends(&scope, intent).await?,
                    None => reconciler.clone().read(&scope, intent).await?,
                };
                let mut plan = observation.plan(intent, &BTreeSet::new());
                let is_settled = plan.stages.is_empty()
                    && plan.reports.values().all(|it| it.status.is_settled());
                let keeps_to_backends = plan.keeps_to_backends();
                if let Some(held) = held.get(&scope) {
                    plan.stages = observation.plan(intent, held).stages;
                }
                let settled = match settled {
                    Some(settled) => keeps_to_backends.then_some(settled),
                    None => is_settled.then(|| observation.trimmed()),
                };
                Ok(((scope, plan), settled))
            }
        };
        let plans = join_all(reconciler.scopes_of(intent).into_iter().map(plan)).await;
        let mut keep = |((scope, plan), settled): (ScopePlan, Option<Read>)| {
            self.settled.extend(settled.map(|it| (scope.clone(), it)));
            (scope, plan)
        };
        Vec::from_iter(plans.into_iter().map(|it| it.map(&mut keep)))
    }

    /// Writes to the Services as the controller would. Returns whether that calls for another plan.
    fn publish(&mut self, reports: BTreeMap<Subject, ServiceReport>) -> bool {
        let mut is_stale = false;
        for (subject, report) in &reports {
            let Some(wanted) = self.intent.services.get(subject) else {
                continue;
            };
            let (mut service, leaving) = (Service::clone(&wanted.service), wanted.leaving);
            (service.finalizers).retain(|name| !report.spare_finalizers.contains(&name.as_str()));
            (service.finalizers).extend(report.needed_finalizers.iter().map(|it| it.to_string()));
            is_stale |= service.finalizers != wanted.service.finalizers;
            is_stale |= report.awaits_status;
            match &report.status {
                ServiceStatus::Removed | ServiceStatus::LeftToOthers(_) => {
                    Arc::make_mut(&mut self.intent.services).remove(subject);
                    continue;
                }
                ServiceStatus::Served(ingress) => service.ingress.clone_from(ingress),
                _ => {}
            }
            if service != *wanted.service {
                self.set(Arc::new(service), leaving);
            }
        }
        self.reports.extend(reports);
        is_stale
    }

    fn set(&mut self, service: Arc<Service>, leaving: bool) {
        let services = Arc::make_mut(&mut self.intent.services);
        let revision = services.get(&service.subject()).map_or(0, |old| {
            let is_same = old.leaving == leaving && Service::is_same_spec(&old.service, &service);
            old.revision + u64::from(!is_same)
        });
        services.insert(service.subject(), Wanted::new(service, leaving, revision));
    }
}
