//! Lists and removes what has outlived its Service, as `kubemoor prune` does.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures::future::join_all;
use kubemoor_model::{
    CloudError, ErrorClass, Permit,
    services::{Leftover, Service, ServiceIntent, ServiceStatus, Wanted},
};

use crate::{ROUND_LIMIT, Rig};

impl Rig {
    /// What the cloud holds for Services that the intent lacks.
    pub async fn leftovers(&self) -> Result<Vec<Leftover>, CloudError> {
        self.balancers.provider.leftovers(&self.intent).await
    }

    /// Removes in turn each Service that is proven to have departed.
    pub async fn prune(&self) -> Result<(), CloudError> {
        let found = self.leftovers().await?.into_iter();
        let departed = found.filter_map(|it| it.departed);
        for service in BTreeMap::from_iter(departed.map(|it| (it.subject(), it))).into_values() {
            self.remove_departed(service).await?;
        }
        Ok(())
    }

    /// The present Services are in the plan, so that what they share stays, and get no write.
    async fn remove_departed(&self, service: Arc<Service>) -> Result<(), CloudError> {
        let (subject, wanted) = (service.subject(), Wanted::new(service, true, 0));
        let mut intent = self.intent.clone();
        Arc::make_mut(&mut intent.services).insert(subject.clone(), wanted.clone());
        let own = ServiceIntent {
            services: Arc::new([(subject.clone(), wanted)].into()),
            ..self.intent.clone()
        };
        let present = BTreeSet::from_iter(self.intent.services.keys().cloned());
        let (reconciler, permit) = (&self.balancers.reconciler, Permit::unlimited());
        for scope in reconciler.scopes_of(&own) {
            let held = scope.service().map_or(present.clone(), |_| BTreeSet::new());
            for round in 0.. {
                let observation = reconciler.clone().read(&scope, &intent).await?;
                let plan = observation.plan(&intent, &held);
                let mut steps = Vec::from_iter(plan.stages.into_iter().take(1).flatten());
                steps.retain(|step| {
                    let subjects = || step.changes.iter().map(|change| &change.subject);
                    subjects().any(|it| *it == subject)
                        && !subjects().any(|it| present.contains(it))
                });
                let status = &plan.reports[&subject].status;
                if steps.is_empty() && *status == ServiceStatus::Removed {
                    break;
                }
                assert!(round < ROUND_LIMIT, "{subject} never goes: {status:?}");
                let endings = join_all(steps.iter().map(|step| step.apply(&permit))).await;
                let mut failures = endings.into_iter().filter_map(Result::err);
                if let Some(error) = failures.find(|it| it.class != ErrorClass::Conflict) {
                    return Err(error);
                }
            }
        }
        Ok(())
    }
}
