//! A [`Reconciler`] without its own types, so that controllers need not know the cloud.

use std::{cell::LazyCell, collections::BTreeSet, sync::Arc};

use async_trait::async_trait;

use super::{Intent, Lane, Part, Plan, Reconciler, Scope, Setbacks, setbacks::Described};
use crate::{Change, CloudError, Permit, Subject};

/// Any cloud's [`Reconciler`] for the intent `I`. An `Arc` of a reconciler coerces to it.
#[async_trait]
pub trait AnyReconciler<I: Intent>: Send + Sync {
    /// See [`Reconciler::scopes`].
    fn scopes_of(&self, intent: &I) -> Vec<Scope>;

    /// See [`Reconciler::observe`].
    async fn read(
        self: Arc<Self>,
        scope: &Scope,
        intent: &I,
    ) -> Result<Box<dyn Observation<I>>, CloudError>;

    /// See [`Reconciler::means_full`].
    fn is_full(&self, error: &CloudError) -> bool;
}

/// One read of a scope, from which any number of plans can be made without a call.
#[async_trait]
pub trait Observation<I: Intent>: Send + Sync {
    /// See [`Reconciler::trim`]. No plan may be made from the result.
    fn trimmed(self: Box<Self>) -> Box<dyn Observation<I>>;

    /// See [`Reconciler::observe_backends`]. This read is the one that found `scope` settled.
    async fn read_backends(
        &self,
        scope: &Scope,
        intent: &I,
    ) -> Result<Box<dyn Observation<I>>, CloudError>;

    /// Plans, and puts each step of the first stage to the checker.
    fn plan_around(
        &self,
        intent: &I,
        held: &BTreeSet<Subject>,
        setbacks: &Setbacks,
    ) -> Plan<CheckedStep, I::Report>;

    /// The plan of someone who has met no setback.
    fn plan(&self, intent: &I, held: &BTreeSet<Subject>) -> Plan<CheckedStep, I::Report> {
        self.plan_around(intent, held, &Setbacks::default())
    }
}

/// A step of a plan. This is the only way from a plan to a write.
pub struct CheckedStep {
    /// What it does.
    pub changes: Vec<Change>,
    /// What it waits for.
    pub lane: Lane,
    /// See [`Reconciler::joining`].
    pub joining: Vec<Arc<str>>,
    /// The write, or the checker's objection. A step of a later stage has neither, since it is
    /// planned and checked again when its turn comes.
    write: Option<Result<Box<dyn Write>, String>>,
}

impl CheckedStep {
    /// Why the checker refused it, if it did.
    pub fn objection(&self) -> Option<&str> {
        self.write.as_ref()?.as_ref().err().map(String::as_str)
    }

    /// Applies the step, if the checker has passed it.
    pub async fn apply(&self, permit: &Permit) -> Result<(), CloudError> {
        if let Some(Ok(write)) = &self.write {
            return write.send(permit).await;
        }
        let objection = self.objection().unwrap_or("its turn has not come");
        let message = format!("kubemoor's safety check stopped a write: {objection}");
        Err(CloudError::new(crate::ErrorClass::Invalid, message))
    }
}

impl<Report> Plan<CheckedStep, Report> {
    /// Whether its steps would leave alone all that [`Observation::read_backends`] doesn't read.
    pub fn keeps_to_backends(&self) -> bool {
        self.stages.iter().flatten().all(|step| {
            matches!(step.lane.part(), Part::Access | Part::Backends)
                || (step.changes.iter()).all(|it| matches!(it.subject, Subject::Node(_)))
        })
    }
}

#[async_trait]
trait Write: Send + Sync {
    async fn send(&self, permit: &Permit) -> Result<(), CloudError>;
}

struct Bound<R, T> {
    reconciler: Arc<R>,
    value: T,
}

#[async_trait]
impl<R: Reconciler> AnyReconciler<R::Intent> for R {
    fn scopes_of(&self, intent: &R::Intent) -> Vec<Scope> {
        self.scopes(intent)
    }

    async fn read(
        self: Arc<Self>,
        scope: &Scope,
        intent: &R::Intent,
    ) -> Result<Box<dyn Observation<R::Intent>>, CloudError> {
        let value = self.observe(scope, intent).await?;
        Ok(Box::new(Bound {
            reconciler: self,
            value,
        }))
    }

    fn is_full(&self, error: &CloudError) -> bool {
        self.means_full(error)
    }
}

#[async_trait]
impl<R: Reconciler> Observation<R::Intent> for Bound<R, R::Observed> {
    fn trimmed(mut self: Box<Self>) -> Box<dyn Observation<R::Intent>> {
        self.reconciler.trim(&mut self.value);
        self
    }

    async fn read_backends(
        &self,
        scope: &Scope,
        intent: &R::Intent,
    ) -> Result<Box<dyn Observation<R::Intent>>, CloudError> {
        let reconciler = self.reconciler.clone();
        let value = (reconciler.observe_backends(scope, intent, &self.value)).await?;
        Ok(Box::new(Bound { reconciler, value }))
    }

    fn plan_around(
        &self,
        intent: &R::Intent,
        held: &BTreeSet<Subject>,
        setbacks: &Setbacks,
    ) -> Plan<CheckedStep, <R::Intent as Intent>::Report> {
        let reconciler = &self.reconciler;
        let checker = LazyCell::new(|| reconciler.checker(intent, &self.value));
        let check = |step: R::Step| -> Result<Box<dyn Write>, String> {
            checker(&step)?;
            Ok(Box::new(Bound {
                reconciler: reconciler.clone(),
                value: step,
            }))
        };
        let describe = |step| Described {
            changes: reconciler.changes(&step),
            lane: reconciler.lane(&step),
            joining: reconciler.joining(&step),
            step,
        };
        let checked_stage = |(index, stage): (usize, Vec<Described<R::Step>>)| {
            let checked = |it: Described<R::Step>| CheckedStep {
                changes: it.changes,
                lane: it.lane,
                joining: it.joining,
                write: (index == 0).then(|| check(it.step)),
            };
            stage.into_iter().map(checked).collect()
        };
        let Plan {
            stages,
            mut reports,
        } = reconciler.plan(intent, &self.value, held);
        let stages = stages
            .into_iter()
            .map(|stage| stage.into_iter().map(describe).collect());
        let stages = setbacks.arrange(stages);
        let awaited = setbacks.awaited(&stages);
        reconciler.conclude(intent, &self.value, &mut reports, &awaited, setbacks);
        Plan {
            stages: stages.into_iter().enumerate().map(checked_stage).collect(),
            reports,
        }
    }
}

#[async_trait]
impl<R: Reconciler> Write for Bound<R, R::Step> {
    async fn send(&self, permit: &Permit) -> Result<(), CloudError> {
        self.reconciler.apply(&self.value, permit).await
    }
}
