//! Classic and Network Load Balancers. Each Service is a scope of its own.

mod apply;
mod cache;
mod leftovers;
mod names;
mod observe;
mod plan;
mod settings;
mod spec;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, Mutex, OnceLock, PoisonError, atomic::AtomicBool},
};

use async_trait::async_trait;
use kubemoor_model::{
    Change, CloudError, Permit, Plan, Reconciler, Scope, Standing, Subject,
    services::{self, Removal, ServiceIntent, ServiceOutcome},
};
use tokio::time::Instant;

pub(crate) use self::settings::Settings;
use self::{
    apply::Step,
    cache::ServiceCache,
    observe::Observed,
    observe::listings::{Instances, SharedRead, VpcSnapshot},
};
use crate::{
    api::{Ec2, Elb, Zone},
    cluster::ClusterFinder,
};

pub(crate) struct AwsBalancers {
    ec2: Arc<Ec2>,
    elb: Elb,
    cluster: Arc<ClusterFinder>,
    settings: Settings,
    vpc_reads: SharedRead<VpcSnapshot>,
    instance_reads: SharedRead<Instances>,
    zones: SharedRead<Vec<Zone>>,
    /// By the balancer's name.
    services: Mutex<HashMap<String, ServiceCache>>,
    tags_unreadable: AtomicBool,
    /// Until then, another controller may have written.
    first_read: OnceLock<Instant>,
}

pub(crate) fn assemble(
    ec2: Arc<Ec2>,
    elb: Elb,
    cluster: Arc<ClusterFinder>,
    settings: Settings,
) -> services::Balancers {
    let balancers = Arc::new(AwsBalancers {
        ec2,
        elb,
        cluster,
        settings,
        vpc_reads: SharedRead::default(),
        instance_reads: SharedRead::default(),
        zones: SharedRead::default(),
        services: Mutex::default(),
        tags_unreadable: AtomicBool::new(false),
        first_read: OnceLock::new(),
    });
    services::Balancers {
        reconciler: balancers.clone(),
        rules: balancers.clone(),
        leftovers: balancers,
        home: None,
    }
}

impl AwsBalancers {
    fn with_cached<T>(&self, balancer: &str, edit: impl FnOnce(&mut ServiceCache) -> T) -> T {
        let mut services = self.services.lock().unwrap_or_else(PoisonError::into_inner);
        edit(services.entry(balancer.to_owned()).or_default())
    }

    fn forget_departed(&self, intent: &ServiceIntent) {
        let mut services = self.services.lock().unwrap_or_else(PoisonError::into_inner);
        if services.len() > 2 * intent.services.len() + 100 {
            let present = plan::balancer_names(intent, |_| true);
            services.retain(|name, _| present.contains(name));
        }
    }
}

#[async_trait]
impl Reconciler for AwsBalancers {
    type Intent = ServiceIntent;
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
        self.forget_departed(intent);
        match intent.wanted_in(scope) {
            Some(wanted) => self.read(wanted, intent).await.map(Some),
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
        let Some(observed) = observed else {
            return plan;
        };
        let (read_for, subject) = (&observed.wanted, observed.wanted.service.subject());
        let standing = match intent.services.get(&subject) {
            None => return plan,
            Some(now)
                if (now.revision, now.leaving, &now.service.uid)
                    != (read_for.revision, read_for.leaving, &read_for.service.uid) =>
            {
                Standing::Waiting("the Service has changed since the cloud was read".into())
            }
            Some(_) => {
                let (stages, standing) = plan::draft(&self.settings, intent, observed).finish();
                if !held.contains(&subject) {
                    plan.stages = stages;
                }
                standing
            }
        };
        plan.standings.insert(subject, standing);
        plan
    }

    fn changes(&self, step: &Step) -> Vec<Change> {
        vec![step.change.clone()]
    }

    fn removals(&self, step: &Step, _: &Option<Observed>) -> Vec<Removal> {
        step.removals.clone()
    }

    async fn apply(&self, step: &Step, permit: &Permit) -> Result<(), CloudError> {
        self.send(step, permit).await
    }

    fn means_full(&self, _: &CloudError) -> bool {
        false
    }
}
