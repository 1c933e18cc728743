//! Service load balancers: external ones on target pools, internal ones on backend services.
//!
//! Each Service is a scope. What they share (the Nodes' health check, its firewall, the instance
//! groups) is planned by each that needs it, and written by the first.

mod annotations;
mod apply;
mod frontends;
mod gcloud;
mod hosts;
mod leftovers;
mod names;
mod observe;
mod observed;
mod plan;
mod reader;
mod removals;
mod resource;
mod rules;
mod step;
mod operations;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, sync::Arc};

use async_trait::async_trait;
use kubemoor_model::{
    Change, CloudError, Permit, Plan, Reconciler, Scope, Subject,
    services::{Balancers, Removal, ServiceIntent, ServiceOutcome},
};
use tokio::sync::OnceCell;

use self::{
    apply::{SkippedWrites, LastWrite},
    frontends::FrontendCache,
    hosts::HostCache,
    observed::Observed,
    reader::{Locks, Reader},
    step::Step,
    operations::PendingOperations,
};
use crate::{config::Settings, network::Networking, project::Project};

struct GceBalancers {
    project: Arc<Project>,
    networking: Arc<Networking>,
    settings: Settings,
    zones: OnceCell<Vec<String>>,
    hosts: HostCache,
    reader: Reader,
    frontends: FrontendCache,
    operations: PendingOperations,
    writers: Locks<LastWrite>,
    skipped: SkippedWrites,
}

pub(crate) fn balancers(
    project: Arc<Project>,
    networking: Arc<Networking>,
    settings: Settings,
) -> Balancers {
    let home = format!("gce/{}/{}", project.handle, project.region);
    let balancers = Arc::new(GceBalancers {
        project,
        networking,
        settings,
        zones: OnceCell::new(),
        hosts: HostCache::default(),
        reader: Reader::default(),
        frontends: FrontendCache::default(),
        operations: PendingOperations::default(),
        writers: Locks::default(),
        skipped: SkippedWrites::default(),
    });
    Balancers {
        reconciler: balancers.clone(),
        rules: balancers.clone(),
        leftovers: balancers,
        home: Some(home),
    }
}

#[async_trait]
impl Reconciler for GceBalancers {
    type Intent = ServiceIntent;
    /// `None` if the Service has left the intent.
    type Observed = Option<Observed>;
    type Step = Step;

    fn scopes(&self, intent: &ServiceIntent) -> Vec<Scope> {
        intent.own_scopes()
    }

    async fn observe(
        &self,
        scope: &Scope,
        intent: &ServiceIntent,
    ) -> Result<Option<Observed>, CloudError> {
        match intent.wanted_in(scope) {
            Some(wanted) => self.observe_service(wanted, intent).await.map(Some),
            None => Ok(None),
        }
    }

    fn plan(
        &self,
        intent: &ServiceIntent,
        observed: &Option<Observed>,
        held: &BTreeSet<Subject>,
    ) -> Plan<Step, ServiceOutcome> {
        let mut plan = Plan::default();
        if let Some(seen) = observed {
            let (stages, standing) = plan::plan(seen, intent, &self.settings);
            plan.standings.insert(seen.subject.clone(), standing);
            // Whoever is held in this scope is held for one of these steps.
            if held.is_empty() {
                plan.stages = stages;
            }
        }
        plan
    }

    fn changes(&self, step: &Step) -> Vec<Change> {
        step.writes
            .iter()
            .map(|write| write.change(&step.subject))
            .collect()
    }

    fn removals(&self, step: &Step, observed: &Option<Observed>) -> Vec<Removal> {
        observed
            .iter()
            .flat_map(|seen| removals::of(step, seen))
            .collect()
    }

    async fn apply(&self, step: &Step, permit: &Permit) -> Result<(), CloudError> {
        self.apply_step(step, permit).await
    }

    /// A scope holds one Service, so there is nobody else to spare a try.
    fn means_full(&self, _: &CloudError) -> bool {
        false
    }
}
