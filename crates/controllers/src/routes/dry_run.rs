//! The route controller's own plans and conditions, with every write going to a recorder.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::future::join_all;
use kubemoor_model::{RouteStatus, Scope, Subject};

use super::{
    RouteSettings, Routes,
    condition::{self, Network},
    set_condition,
};
use crate::{
    cluster::{Cluster, Events, Recorder},
    run::Context,
    scope_worker::{Reports, Source, plan_once},
};

/// Where each Node's routes stand, and in which scope.
pub(crate) type Findings = HashMap<Subject, (Scope, RouteStatus)>;

/// A sighting of a machine may be up to `max_age` old.
pub(crate) async fn run(
    context: &Arc<Context>,
    cluster: &Cluster,
    recorder: &Recorder,
    settings: &RouteSettings,
    max_age: Duration,
) -> Findings {
    let reachable = context
        .accounts
        .iter()
        .filter(|(_, it)| it.outage().is_none());
    let all =
        Vec::from_iter(reachable.filter_map(|(id, it)| Routes::new(context, id, it, settings)));
    let each = all.iter().map(|it| it.dry_run(cluster, recorder, max_age));
    let findings = join_all(each).await.into_iter().flatten().collect();
    for node in context.index.snapshot() {
        let released = |node: &_| condition::is_stuck(node).then_some(Network::UNMANAGED);
        set_condition(cluster, &node, released).await;
    }
    findings
}

impl Routes {
    async fn dry_run(&self, cluster: &Cluster, recorder: &Recorder, max_age: Duration) -> Findings {
        self.locator.start(max_age).await;
        let (intent, mut findings) = (self.intent(), Findings::new());
        let scopes = self.reconciler.scopes_of(&intent);
        let plans = plan_once(&self.reconciler, &intent, scopes, &self.account, recorder);
        for (scope, mut plan) in plans.await {
            let written_for = recorder.steps(plan.stages);
            for (subject, status) in &mut plan.reports {
                findings.insert(subject.clone(), (scope.clone(), status.clone()));
                // The condition follows once the route is made.
                if matches!(status, RouteStatus::Waiting(_))
                    && written_for.get(subject) == Some(&true)
                {
                    *status = RouteStatus::Routed;
                }
            }
            let reports = Reports {
                by_subject: plan.reports,
                last_errors: Default::default(),
                with_steps: Default::default(),
            };
            self.report(&scope, &intent, Ok(reports));
        }
        let events = Events::new(cluster.clone(), "route_controller");
        for node in self.context.index.snapshot() {
            self.report_to_node(cluster, &events, node).await;
        }
        findings
    }
}
