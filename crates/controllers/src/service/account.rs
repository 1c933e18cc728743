//! One account's load balancers: its intent, its worker, and what the worker found.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use async_trait::async_trait;
use kubemoor_model::{
    CloudError, ErrorClass, Part, Scope, Subject,
    services::{
        BackendNode, Balancers, Service, ServiceIntent, ServiceReport, ServiceStatus, Wanted,
    },
};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{
    Shared, assign::BalancerAccount, backends, cluster_id, node_sync::NodeSync, status::SyncResult,
};
use crate::{
    accounts::{AccountId, Inventory},
    scope_worker::{Dirty, Reports, Revision, Source, Worker, retry_delay},
};

pub(super) struct AccountWorker {
    pub(super) id: AccountId,
    pub(super) balancers: Balancers,
    pub(super) dirty: Dirty,
    pub(super) inventory: Arc<Inventory>,
    shared: Arc<Shared>,
    intent: watch::Sender<ServiceIntent>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each result is kept with the revision of the Service that it is about.
    results: HashMap<Subject, (u64, Arc<SyncResult>)>,
    /// The scope that last reported on each Service.
    scopes: HashMap<Subject, Scope>,
    /// The Services whose sources have narrowed, until their writes have ended or failed.
    narrowed: HashSet<Subject>,
    /// The Services with a new revision, whose scopes the worker has yet to list.
    additions: BTreeSet<Subject>,
    /// The Services with a result that the controller has yet to look at.
    reported: BTreeSet<Subject>,
    last_revision: u64,
    /// Why the worker can't start.
    start_error: Option<String>,
    node_sync: Option<NodeSync>,
}

impl AccountWorker {
    pub(super) fn new(
        id: AccountId,
        inventory: &Arc<Inventory>,
        shared: &Arc<Shared>,
    ) -> Option<Self> {
        Some(Self {
            id,
            balancers: inventory.account.balancers.clone()?,
            dirty: Dirty::default(),
            inventory: inventory.clone(),
            shared: shared.clone(),
            intent: watch::Sender::new(ServiceIntent {
                cluster_name: shared.settings.cluster_name.clone(),
                ..ServiceIntent::default()
            }),
            state: Mutex::default(),
        })
    }

    pub(super) fn account(&self) -> BalancerAccount {
        let known = self.balancers.account_key.as_deref().map(Arc::from);
        BalancerAccount {
            id: self.id,
            cloud: self.inventory.account.cloud,
            key: known.or_else(|| self.inventory.identity()),
            provider: self.balancers.provider.clone(),
            finalizers: self.balancers.finalizers,
        }
    }

    pub(super) fn start_error(&self) -> Option<String> {
        self.state.lock().start_error.clone()
    }

    pub(super) fn set_start_error(&self, error: Option<String>) {
        self.state.lock().start_error = error;
    }

    pub(super) fn set_cluster_id(&self, id: String) {
        self.intent.send_modify(|intent| intent.cluster_id = id);
    }

    /// Asks nothing of the cloud, and makes no cluster ID, until a Service needs it.
    pub(super) async fn run(self: Arc<Self>) {
        let _ = (self.shared.needed.subscribe().wait_for(|needed| *needed)).await;
        if self.account().key.is_none() {
            self.retry_until_done(|| self.learn_key()).await;
        }
        let has_services = |intent: &ServiceIntent| !intent.services.is_empty();
        let _ = self.intent.subscribe().wait_for(has_services).await;
        if self.inventory.policy().needs_cluster_id {
            let ensure = || cluster_id::ensure(&self.shared.provider);
            self.set_cluster_id(self.retry_until_done(ensure).await);
        }
        let worker = Worker {
            reconciler: self.balancers.reconciler.clone(),
            source: &*self,
            dirty: &self.dirty,
            permit: self.shared.permit.clone(),
            metrics: &self.shared.context.metrics.service_queue,
            drift_period: self.shared.settings.drift_period,
            concurrent_rounds: self.shared.settings.concurrent_syncs,
        };
        worker.run().await;
    }

    async fn learn_key(&self) -> Result<(), String> {
        self.inventory.probe().await.map_err(|e| e.to_string())?;
        let unnamed = "the cloud does not say which account this is";
        self.account().key.map(drop).ok_or(unnamed.into())
    }

    async fn retry_until_done<T, Try>(&self, attempt: impl Fn() -> Try) -> T
    where
        Try: Future<Output = Result<T, String>>,
    {
        let (account, mut failures) = (&self.inventory.account.name, 0);
        loop {
            let outcome = attempt().await;
            self.set_start_error(outcome.as_ref().err().cloned());
            self.shared.wake.notify_one();
            match outcome {
                Ok(value) => return value,
                Err(cause) => tracing::warn!(account, cause, "cannot serve load balancers yet"),
            }
            failures += 1;
            tokio::time::sleep(retry_delay(failures)).await;
        }
    }

    pub(super) fn services(&self) -> Arc<BTreeMap<Subject, Wanted>> {
        self.intent.borrow().services.clone()
    }

    /// Whether the cloud may hold something for this very Service.
    pub(super) fn may_own_resources(&self, service: &Service) -> bool {
        let is_over = |result: Arc<SyncResult>| {
            matches!(
                result.report.status,
                ServiceStatus::Removed | ServiceStatus::LeftToOthers(_)
            )
        };
        let known = self.services();
        (known.get(&service.subject())).is_some_and(|wanted| wanted.service.uid == service.uid)
            && !self.result(service).is_some_and(is_over)
    }

    pub(super) fn wanted(&self, subject: &Subject) -> Option<Wanted> {
        self.intent.borrow().services.get(subject).cloned()
    }

    /// Sets one Service with whether it is leaving, or removes it. Returns whether that calls for a
    /// round.
    pub(super) fn set_service(&self, subject: &Subject, now: Option<(Arc<Service>, bool)>) -> bool {
        let (before, mut state) = (self.wanted(subject), self.state.lock());
        let Some((service, leaving)) = now else {
            if before.is_some() {
                state.forget(subject);
                (self.intent).send_modify(|it| _ = Arc::make_mut(&mut it.services).remove(subject));
            }
            return before.is_some();
        };
        let is_same =
            |old: &&Wanted| old.leaving == leaving && Service::is_same_spec(&old.service, &service);
        let same = before.as_ref().filter(is_same);
        match same {
            Some(old) if Arc::ptr_eq(&old.service, &service) => return false,
            Some(_) => {}
            None => {
                let narrows =
                    |old: &Wanted| self.balancers.provider.narrows(&old.service, &service);
                if before.as_ref().is_some_and(narrows) {
                    state.narrowed.insert(subject.clone());
                }
                state.additions.insert(subject.clone());
                state.last_revision += 1;
            }
        }
        let revision = same.map_or(state.last_revision, |old| old.revision);
        let wanted = Wanted::new(service, leaving, revision);
        self.intent.send_modify(|intent| {
            Arc::make_mut(&mut intent.services).insert(subject.clone(), wanted);
        });
        same.is_none()
    }

    /// The Services that have got a result since this was last asked.
    pub(super) fn take_reported(&self) -> BTreeSet<Subject> {
        std::mem::take(&mut self.state.lock().reported)
    }

    /// Returns whether that calls for a round.
    pub(super) fn set_nodes(&self, nodes: Vec<BackendNode>) -> bool {
        let before = self.intent();
        let watched = self.balancers.provider.watched_labels(&before);
        let changed = !backends::are_alike(&before.nodes, &nodes, &watched);
        // A label that no Service watches now may matter to the next.
        self.intent.send_modify(|intent| {
            intent.nodes = nodes.into();
            intent.nodes_revision += u64::from(changed);
        });
        if changed {
            let served = before.services.iter().filter(|(_, it)| has_address(it));
            let behind = served.map(|(subject, _)| subject.clone()).collect();
            let mut state = self.state.lock();
            state.node_sync = Some(NodeSync::begin(state.node_sync.take(), behind));
        }
        changed
    }

    /// Whether any read has told of `service`, be it for an earlier spec.
    pub(super) fn has_reported(&self, service: &Service) -> bool {
        self.state.lock().results.contains_key(&service.subject())
    }

    /// Whether any plan has been made for `service`. Until then nothing is written for it.
    pub(super) fn has_planned(&self, service: &Service) -> bool {
        self.state.lock().scopes.contains_key(&service.subject())
    }

    /// What is known of this very Service, as it is now in the intent.
    pub(super) fn result(&self, service: &Service) -> Option<Arc<SyncResult>> {
        let (subject, services) = (service.subject(), self.services());
        let wanted = (services.get(&subject)).filter(|it| it.service.uid == service.uid)?;
        let state = self.state.lock();
        match state.results.get(&subject) {
            Some((revision, result)) if *revision == wanted.revision => Some(result.clone()),
            _ => state.start_error.clone().map(|why| Arc::new(unknown(why))),
        }
    }
}

fn has_address(wanted: &Wanted) -> bool {
    !wanted.leaving && !wanted.service.ingress.is_empty()
}

fn unknown(why: String) -> SyncResult {
    ServiceStatus::Unknown(why).into()
}

impl State {
    fn forget(&mut self, subject: &Subject) {
        self.results.remove(subject);
        self.scopes.remove(subject);
        self.narrowed.remove(subject);
        self.additions.remove(subject);
        self.last_revision += 1;
    }

    fn results_of(
        &mut self,
        scope: &Scope,
        intent: &ServiceIntent,
        read: Result<Reports<ServiceReport>, CloudError>,
    ) -> Vec<(Subject, SyncResult)> {
        let Reports {
            by_subject,
            last_errors,
            with_steps,
        } = match (read, scope.service()) {
            (Ok(reports), _) => reports,
            (Err(error), Some(own)) => return vec![(own.clone(), unknown(error.to_string()))],
            (Err(error), None) => {
                let may_be_here = |it: &&Subject| self.scopes.get(*it).is_none_or(|at| at == scope);
                let affected = intent.services.keys().filter(may_be_here);
                return Vec::from_iter(affected.map(|it| (it.clone(), unknown(error.to_string()))));
            }
        };
        let result = |(subject, mut report): (Subject, ServiceReport)| {
            self.scopes.insert(subject.clone(), scope.clone());
            // In a Service's own scope, a write that is put down to another holds it up too.
            // A Node's failure holds up nothing once it is served, and its report names the Node.
            let matters = |(it, _): &(&Subject, _)| {
                matches!(it, Subject::Service { .. }) || !report.status.is_settled()
            };
            let any = scope
                .service()
                .and(last_errors.iter().find(matters))
                .map(|(_, why)| why);
            let last_error = last_errors.get(&subject).or(any).cloned();
            // Only `explain` needs these, and they grow with Services times Nodes.
            (report.resources, report.backends, report.exposure) = Default::default();
            let result = SyncResult {
                has_steps: with_steps.contains(&subject),
                report,
                last_error,
            };
            (subject, result)
        };
        by_subject.into_iter().map(result).collect()
    }
}

#[async_trait]
impl Source<ServiceIntent> for AccountWorker {
    fn intent(&self) -> ServiceIntent {
        self.intent.borrow().clone()
    }

    fn take_additions(&self) -> ServiceIntent {
        let added = std::mem::take(&mut self.state.lock().additions);
        let added = (added.into_iter()).filter_map(|it| Some((it.clone(), self.wanted(&it)?)));
        ServiceIntent {
            services: Arc::new(added.collect()),
            ..self.intent()
        }
    }

    fn version(&self, scope: &Scope, subject: &Subject, part: Part) -> u64 {
        let intent = self.intent.borrow();
        let own = intent
            .services
            .get(subject)
            .or_else(|| intent.services.get(scope.service()?));
        let own = own.map(|it| it.revision);
        // Both revisions only grow, so their sum changes when either does.
        match (own, part) {
            (Some(own), Part::Rest | Part::Upkeep) => own,
            _ => own.unwrap_or_default() + intent.nodes_revision,
        }
    }

    fn revision(&self, scope: &Scope) -> Option<Revision> {
        let intent = self.intent.borrow();
        let wanted = intent.services.get(scope.service()?)?;
        Some((wanted.revision, intent.nodes_revision))
    }

    fn revision_without_nodes(&self, scope: &Scope) -> Option<u64> {
        match scope.service() {
            Some(_) => self.revision(scope).map(|(own, _)| own),
            None => Some(self.state.lock().last_revision),
        }
    }

    fn can_wait(&self, scope: &Scope) -> bool {
        let services = self.services();
        (scope.service().and_then(|own| services.get(own))).is_some_and(has_address)
    }

    fn is_urgent(&self, scope: &Scope) -> bool {
        (scope.service()).is_some_and(|own| self.state.lock().narrowed.contains(own))
    }

    fn expects_progress(&self, scope: &Scope) -> bool {
        let state = self.state.lock();
        let is_unsettled = |subject: &Subject| {
            let result = state.results.get(subject);
            state.scopes.get(subject) == Some(scope)
                && result.is_some_and(|(_, result)| {
                    let report = &result.report;
                    !report.status.is_settled() || report.awaits_status || report.awaits_cloud
                })
        };
        match scope.service() {
            Some(own) => is_unsettled(own),
            None => state.scopes.keys().any(is_unsettled),
        }
    }

    async fn before_writes(&self) -> Result<(), CloudError> {
        if !self.inventory.policy().has_write_lock {
            return Ok(());
        }
        let taken = self.shared.lock.acquire().await;
        taken.map_err(|why| CloudError::new(ErrorClass::Transient, why))
    }

    async fn after_writes(&self) {
        if self.inventory.policy().has_write_lock {
            self.shared.lock.release().await;
        }
    }

    fn report(
        &self,
        scope: &Scope,
        intent: &ServiceIntent,
        read: Result<Reports<ServiceReport>, CloudError>,
    ) {
        let metrics = &self.shared.context.metrics.services;
        metrics.read();
        if let Ok(reports) = &read {
            self.shared.context.departures.note(&reports.by_subject);
        }
        let has_newest_nodes = intent.nodes_revision == self.intent.borrow().nodes_revision;
        let (newest, mut state) = (self.services(), self.state.lock());
        for (subject, result) in state.results_of(scope, intent, read) {
            if let Some(sync) = state.node_sync.as_mut().filter(|_| has_newest_nodes) {
                sync.note(&subject, &result, metrics);
            }
            // A Service that has gone since the plan must leave nothing behind.
            let Some((wanted, newest)) = intent.services.get(&subject).zip(newest.get(&subject))
            else {
                state.scopes.remove(&subject);
                continue;
            };
            if newest.revision == wanted.revision && !result.is_under_way() {
                state.narrowed.remove(&subject);
            }
            state.reported.insert(subject.clone());
            (state.results).insert(subject, (wanted.revision, Arc::new(result)));
        }
        self.shared.wake.notify_one();
    }
}
