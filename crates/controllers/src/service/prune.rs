//! Removes what a departed Service left, with the planner and the checker that serve any other.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::future::join_all;
use kubemoor_model::{
    Change, CheckedStep, CloudError, ErrorClass, Permit, Subject,
    services::{Balancers, Service, ServiceIntent, ServiceStatus, Wanted},
};
use tokio::time::{Instant, sleep};

use super::lock::ResourceLock;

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
    pub(crate) fn new(
        balancers: &'a Balancers,
        present: &ServiceIntent,
        departed: &Arc<Service>,
    ) -> Self {
        let (subject, mut intent, mut own) = (departed.subject(), present.clone(), present.clone());
        let wanted = Wanted::new(departed.clone(), true, 0);
        Arc::make_mut(&mut intent.services).insert(subject.clone(), wanted.clone());
        own.services = Arc::new([(subject.clone(), wanted)].into());
        Self {
            balancers,
            subject,
            intent,
            own,
        }
    }

    /// The writes that it would take, or why it would fail.
    pub(crate) async fn changes(&self) -> Result<Vec<Change>, String> {
        let steps = self.plan().await?.0.into_iter().flatten();
        Ok(steps.flat_map(|step| step.changes).collect())
    }

    /// Goes on until a read shows nothing left, and adds each write to `done`. An error says what
    /// stood in the way at `deadline`, or for good. `confirm` is asked between each read and its
    /// writes whether the cluster's Services are still those of the intent.
    pub(crate) async fn run(
        &self,
        lock: Option<&ResourceLock>,
        confirm: impl AsyncFn() -> Result<(), String>,
        deadline: Instant,
        done: &mut Vec<Change>,
    ) -> Result<(), String> {
        loop {
            let (stages, status) = self.plan().await?;
            let steps = Vec::from_iter(stages.into_iter().take(1).flatten());
            let (mut obstacle, count) = ("the cloud still shows some of it".to_owned(), done.len());
            match status {
                ServiceStatus::Removed if steps.is_empty() => return Ok(()),
                ServiceStatus::Waiting(why) if steps.is_empty() => obstacle = why,
                _ => {
                    confirm().await?;
                    match send(steps, lock, done).await {
                        Err(error)
                            if matches!(error.class, ErrorClass::Denied | ErrorClass::Invalid)
                                && done.len() == count =>
                        {
                            return Err(error.to_string());
                        }
                        Err(error) => obstacle = error.to_string(),
                        Ok(()) => {}
                    }
                }
            }
            if done.len() == count {
                if Instant::now() >= deadline {
                    return Err(obstacle);
                }
                sleep(PAUSE).await;
            }
        }
    }

    /// Only the steps for the departed Service are kept, so nothing is written for a present one.
    async fn plan(&self) -> Result<(Vec<Vec<CheckedStep>>, ServiceStatus), String> {
        let reconciler = &self.balancers.reconciler;
        let others = self
            .intent
            .services
            .keys()
            .filter(|it| **it != self.subject);
        let others = BTreeSet::from_iter(others.cloned());
        let (mut stages, mut status) = (Vec::new(), ServiceStatus::Removed);
        for scope in reconciler.scopes_of(&self.own) {
            let read = reconciler.clone().read(&scope, &self.intent).await;
            let observation = read.map_err(|error| error.to_string())?;
            let nobody = BTreeSet::new();
            let mut plan =
                observation.plan(&self.intent, scope.service().map_or(&others, |_| &nobody));
            let unknown = || ServiceStatus::Unknown("the planner says nothing of it".into());
            status = plan
                .reports
                .remove(&self.subject)
                .map_or_else(unknown, |it| it.status);
            stages = plan.stages;
        }
        for stage in &mut stages {
            stage.retain(|step| {
                let subjects = || step.changes.iter().map(|change| &change.subject);
                subjects().any(|it| *it == self.subject)
                    && !subjects().any(|it| others.contains(it))
            });
        }
        if let Some(objection) = stages.iter().flatten().find_map(CheckedStep::objection) {
            return Err(format!("the safety check stops a write: {objection}"));
        }
        match (status, stages.iter().all(Vec::is_empty)) {
            (ServiceStatus::Refused(refusal), true) => Err(refusal.message),
            (ServiceStatus::LeftToOthers(why), _) | (ServiceStatus::Unknown(why), true) => Err(why),
            (status, _) => Ok((stages, status)),
        }
    }
}

/// Adds the changes that are new to `done`, and returns the last failure.
async fn send(
    steps: Vec<CheckedStep>,
    lock: Option<&ResourceLock>,
    done: &mut Vec<Change>,
) -> Result<(), CloudError> {
    if let Some(lock) = lock {
        (lock.acquire().await).map_err(|why| CloudError::new(ErrorClass::Transient, why))?;
    }
    let (permit, mut result) = (Permit::unlimited(), Ok(()));
    let outcomes = join_all(steps.iter().map(|step| step.apply(&permit))).await;
    for (step, outcome) in steps.into_iter().zip(outcomes) {
        let news = (step.changes.into_iter()).filter(|it| outcome.is_ok() && !done.contains(it));
        done.extend(Vec::from_iter(news));
        result = outcome.and(result);
    }
    if let Some(lock) = lock {
        lock.release().await;
    }
    result
}
