//! Removes what a departed Service left, with the planner and the checker that serve any other.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::future::join_all;
use kubemoor_model::{
    Change, CheckedStep, CloudError, ErrorClass, Permit, Subject,
    services::{Balancers, Service, ServiceIntent, ServiceStatus, Wanted},
};
use tokio::time::{Instant, sleep};

/// How long to wait for a cloud that still shows what was deleted, or has it in use.
const PAUSE: Duration = Duration::from_secs(1);

/// The removal of one departed Service.
pub(crate) struct Removal<'a> {
    balancers: &'a Balancers,
    subject: Subject,
    /// The account's Services are in it too, so that what they share with the departed one stays.
    intent: ServiceIntent,
    /// The departed Service alone.
    own: ServiceIntent,
}

impl<'a> Removal<'a> {
    pub(crate) fn new(balancers: &'a Balancers, present: &ServiceIntent, departed: &Arc<Service>) -> Self {
        let (subject, mut intent, mut own) = (departed.subject(), present.clone(), present.clone());
        let wanted = Wanted::new(departed.clone(), true, 0);
        Arc::make_mut(&mut intent.services).insert(subject.clone(), wanted.clone());
        own.services = Arc::new([(subject.clone(), wanted)].into());
        Self { balancers, subject, intent, own }
    }

    /// The writes that it would take.
    pub(crate) async fn changes(&self) -> Result<Vec<Change>, CloudError> {
        let (stages, _) = self.plan().await?;
        Ok(stages.into_iter().flatten().flat_map(|step| step.changes).collect())
    }

    /// Goes on until a read shows nothing left, and adds each write to `done`. An error says what
    /// stood in the way at `deadline`, or for good.
    pub(crate) async fn run(&self, permit: &Permit, deadline: Instant, done: &mut Vec<Change>) -> Result<(), String> {
        loop {
            let (stages, status) = self.plan().await.map_err(|error| error.to_string())?;
            let steps = Vec::from_iter(stages.into_iter().take(1).flatten());
            let mut obstacle = match status {
                ServiceStatus::Removed if steps.is_empty() => return Ok(()),
                ServiceStatus::Refused(refusal) if steps.is_empty() => return Err(refusal.message),
                ServiceStatus::LeftToOthers(why) => return Err(why),
                ServiceStatus::Waiting(why) | ServiceStatus::Unknown(why) => why,
                _ => "the cloud still shows some of it".into(),
            };
            let outcomes = join_all(steps.iter().map(|step| step.apply(permit))).await;
            let (mut is_progress, mut is_final) = (false, false);
            for (step, outcome) in steps.into_iter().zip(outcomes) {
                match outcome {
                    Ok(()) => {
                        let news = Vec::from_iter(step.changes.into_iter().filter(|it| !done.contains(it)));
                        is_progress |= !news.is_empty();
                        done.extend(news);
                    }
                    Err(error) => {
                        is_final |= matches!(error.class, ErrorClass::Denied | ErrorClass::Invalid);
                        obstacle = error.to_string();
                    }
                }
            }
            if !is_progress {
                if is_final || Instant::now() >= deadline {
                    return Err(obstacle);
                }
                sleep(PAUSE).await;
            }
        }
    }

    /// Only the steps for the departed Service are kept, so nothing is written for a present one.
    async fn plan(&self) -> Result<(Vec<Vec<CheckedStep>>, ServiceStatus), CloudError> {
        let reconciler = &self.balancers.reconciler;
        let others = self.intent.services.keys().filter(|it| **it != self.subject);
        let others = BTreeSet::from_iter(others.cloned());
        let (mut stages, mut status) = (Vec::new(), ServiceStatus::Removed);
        for scope in reconciler.scopes_of(&self.own) {
            let observation = reconciler.clone().read(&scope, &self.intent).await?;
            let nobody = BTreeSet::new();
            let mut plan = observation.plan(&self.intent, scope.service().map_or(&others, |_| &nobody));
            let unknown = || ServiceStatus::Unknown("the planner says nothing of it".into());
            status = plan.reports.remove(&self.subject).map_or_else(unknown, |it| it.status);
            stages = plan.stages;
        }
        for stage in &mut stages {
            stage.retain(|step| {
                let subjects = || step.changes.iter().map(|change| &change.subject);
                subjects().any(|it| *it == self.subject) && !subjects().any(|it| others.contains(it))
            });
        }
        Ok((stages, status))
    }
}
