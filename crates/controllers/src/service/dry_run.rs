//! The Service controller's own syncs and plans, with every write going to a recorder.

use std::{collections::BTreeMap, sync::Arc};

use futures::future::join_all;
use kubemoor_model::{
    Action, Change, CheckedStep, Permit, Plan, Scope, Subject,
    services::{Ingress, Service, ServiceIntent, ServiceReport, ServiceStatus, Wanted},
};

use super::{
    ServiceSettings, Shared, account::AccountWorker, assign::Assignment, cluster_id,
    controller::ServiceController, index::ServiceIndex, record::ServiceRecord,
    surroundings::SurroundingsReader,
};
use crate::{
    accounts::AccountId,
    cluster::{Cluster, Recorder},
    focus::Focus,
    preview::Unknown,
    run::Context,
    scope_worker::{Reports, Source, plan_once},
};

/// This stands in names for the cluster ID that the controller would make.
const NEW_CLUSTER_ID: &str = "0000000000000000";
const NEW_ADDRESS: &str = "(chosen by the cloud)";

type Plans = Vec<(Scope, Plan<CheckedStep, ServiceReport>)>;

/// What a dry run found out about the Services.
#[derive(Default)]
pub(crate) struct Findings {
    pub(crate) services: BTreeMap<Subject, Finding>,
    /// Each account's Services and Nodes.
    pub(crate) intents: BTreeMap<AccountId, ServiceIntent>,
    /// Why an account could not serve a Service, if it got one.
    pub(crate) start_errors: BTreeMap<AccountId, String>,
    /// How many Services' own scopes lay outside the focus.
    pub(crate) unread: usize,
}

/// What it found out about one.
pub(crate) struct Finding {
    /// The Service as it really is.
    pub(crate) service: Arc<Service>,
    /// The account that serves it.
    pub(crate) account: Option<AccountId>,
    pub(crate) report: ServiceReport,
    /// The failure that the controller last met in a write that is still to be made.
    pub(crate) last_error: Option<String>,
}

pub(crate) async fn run(
    context: &Arc<Context>,
    cluster: &Cluster,
    recorder: &Recorder,
    records: &[Arc<ServiceRecord>],
    settings: &ServiceSettings,
) -> Findings {
    let shared = Shared::new(context, settings, &Permit::none(), cluster, cluster);
    let reader = SurroundingsReader::new(cluster.reader(), cluster.reader(), settings.drift_period);
    let index = ServiceIndex::of(records);
    let mut controller = ServiceController::new(shared, cluster.clone(), index, reader);
    let workers = controller.workers.clone();
    for worker in workers.iter().filter(|it| it.account().key.is_none()) {
        worker.set_start_error(Some("it could not be read".into()));
    }
    // Leftovers are known by the Nodes that they lead to, even where no Service is left.
    controller.follow_nodes();
    // The first sync claims the new Services, and the second hands them to their workers.
    controller.sync().await;
    controller.sync().await;
    let mut findings = Findings::before_reads(&controller, records);
    let ready = join_all(workers.iter().map(|it| prepare(it, cluster, recorder))).await;
    let workers = Vec::from_iter(
        workers
            .iter()
            .zip(ready)
            .filter_map(|(it, ready)| ready.then_some(it)),
    );
    let focus = &context.focus;
    let plan_all = || join_all(workers.iter().map(|worker| plan(worker, focus, recorder)));

    let mut plans = plan_all().await;
    let asked = workers.iter().zip(&plans);
    if asked
        .filter(|(worker, plans)| ask_for_finalizers(worker, plans))
        .count()
        > 0
    {
        // What is read for a Service depends on its finalizers.
        controller.sync().await;
        controller.sync().await;
        plans = plan_all().await;
    }
    let records = controller.index.snapshot();
    for (worker, plans) in workers.iter().zip(plans) {
        let intent = worker.intent();
        let scopes = worker.balancers.reconciler.scopes_of(&intent);
        findings.unread += focus.split(scopes).1.len();
        for (scope, mut plan) in plans {
            let written_for = recorder.steps(plan.stages);
            let mut last_errors = BTreeMap::new();
            for (subject, report) in &mut plan.reports {
                let Some(record) = records.get(subject) else {
                    continue;
                };
                let last_error = findings.note(record, report, &written_for);
                last_errors.extend(last_error.map(|error| (subject.clone(), error)));
            }
            let reports = Reports {
                by_subject: plan.reports,
                last_errors,
                with_steps: Default::default(),
            };
            worker.report(&scope, &intent, Ok(reports));
        }
        findings.intents.insert(worker.id, intent);
        (findings.start_errors).extend(worker.start_error().map(|why| (worker.id, why)));
    }
    controller.sync().await;
    findings
}

/// Gives `worker` the cluster's ID if it needs one. Returns whether it can plan.
async fn prepare(worker: &AccountWorker, cluster: &Cluster, recorder: &Recorder) -> bool {
    if worker.inventory.policy().needs_cluster_id {
        let first = worker.services().keys().next().cloned();
        match (cluster_id::read(cluster).await, first) {
            (Ok(Some(id)), _) => worker.set_cluster_id(id),
            (Err(cause), Some(_)) => {
                recorder.failed_read(Unknown::cluster("the cluster ID", cause));
                return false;
            }
            // With no Service it is needed only to find leftovers.
            (Err(cause), None) => worker.set_start_error(Some(cause)),
            (Ok(None), first) => {
                worker.set_cluster_id(NEW_CLUSTER_ID.into());
                let why =
                    "the cluster has no ID yet; it will be random, and is shown here as zeros";
                first.into_iter().for_each(|subject| {
                    recorder.change(Change {
                        action: Action::Create,
                        resource: format!("ConfigMap kube-system/{}", cluster_id::NAME),
                        subject,
                        reason: why.into(),
                        differences: Vec::new(),
                    });
                });
            }
        }
    }
    worker.inventory.outage().is_none()
}

async fn plan(worker: &AccountWorker, focus: &Focus, recorder: &Recorder) -> Plans {
    let (reconciler, account) = (&worker.balancers.reconciler, &worker.inventory.account.name);
    let intent = worker.intent();
    let (scopes, _) = focus.split(reconciler.scopes_of(&intent));
    plan_once(reconciler, &intent, scopes, account, recorder).await
}

/// Reports only on the Services that need a finalizer, and returns whether any does.
fn ask_for_finalizers(worker: &AccountWorker, plans: &Plans) -> bool {
    let mut any = false;
    for (scope, plan) in plans {
        let mut by_subject = plan.reports.clone();
        by_subject.retain(|_, report| !report.needed_finalizers.is_empty());
        any |= !by_subject.is_empty();
        let last_errors = BTreeMap::new();
        worker.report(
            scope,
            &worker.intent(),
            Ok(Reports {
                by_subject,
                last_errors,
                with_steps: Default::default(),
            }),
        );
    }
    any
}

impl Findings {
    fn before_reads(controller: &ServiceController, real: &[Arc<ServiceRecord>]) -> Self {
        let claimed = controller.index.snapshot();
        let assigned = controller.assign(&claimed).into_iter();
        let mut assignments: BTreeMap<_, _> =
            (assigned.map(|it| (it.record.service.subject(), it.assignment))).collect();
        let finding = |record: &Arc<ServiceRecord>| {
            let subject = record.service.subject();
            let (account, status) = match assignments.remove(&subject)? {
                Assignment::Serve(id) | Assignment::CleanUp(id) => (
                    Some(id),
                    ServiceStatus::Unknown("the cloud could not be read".into()),
                ),
                Assignment::Ignore(why) => (None, ServiceStatus::LeftToOthers(why)),
                Assignment::Unassignable(why) => (None, ServiceStatus::Refused(why.into())),
                Assignment::Claim { .. } => return None,
            };
            let finding = Finding {
                service: record.service.clone(),
                account,
                report: status.into(),
                last_error: None,
            };
            Some((subject, finding))
        };
        Self {
            services: real.iter().filter_map(finding).collect(),
            ..Self::default()
        }
    }

    /// Keeps `report`, and makes it what it would be once the planned writes were made. Returns the
    /// Service's last error instead, if its record shows that those writes fail.
    fn note(
        &mut self,
        record: &ServiceRecord,
        report: &mut ServiceReport,
        written_for: &BTreeMap<Subject, bool>,
    ) -> Option<String> {
        let (service, subject) = (&record.service, record.service.subject());
        let has_writes = written_for.contains_key(&subject);
        let is_waiting = matches!(report.status, ServiceStatus::Waiting(_));
        let last_error = (record.write_failure.clone()).filter(|_| has_writes || is_waiting);
        if let Some(finding) = self.services.get_mut(&subject) {
            (finding.report, finding.last_error) = (report.clone(), last_error.clone());
        }
        if is_waiting && last_error.is_none() && written_for.get(&subject) != Some(&false) {
            report.too_open = None;
            report.status = match (record.wants_balancer(), report.awaits_address) {
                (false, _) => ServiceStatus::Removed,
                (true, true) => ServiceStatus::Served(vec![Ingress::Hostname(NEW_ADDRESS.into())]),
                (true, false) => ServiceStatus::Served(service.ingress.clone()),
            };
        }
        last_error
    }

    /// The intent of `account` with every Service of the cluster, whoever serves it. A resource
    /// that serves none of these is a leftover.
    pub(crate) fn with_every_service(&self, account: AccountId) -> Option<ServiceIntent> {
        let wanted = |(subject, it): (&Subject, &Finding)| {
            (subject.clone(), Wanted::new(it.service.clone(), false, 0))
        };
        Some(ServiceIntent {
            services: Arc::new(self.services.iter().map(wanted).collect()),
            ..self.intents.get(&account)?.clone()
        })
    }

    /// The Services that have an address, and that the controller would refuse.
    pub(crate) fn served_but_refused(&self) -> impl Iterator<Item = &Subject> {
        let is_refused = |it: &Finding| matches!(it.report.status, ServiceStatus::Refused(_));
        let refused = self.services.iter().filter(move |(_, it)| is_refused(it));
        refused.filter_map(|(subject, it)| (!it.service.ingress.is_empty()).then_some(subject))
    }
}
