//! One round: plan, send what is ready, and go on around any step that is slow.

use std::collections::{BTreeMap, BTreeSet};

use kubemoor_model::{
    Action, CheckedStep, ErrorClass, Intent, Observation, Part, Plan, Scope, Subject,
};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};

use super::{
    FailedReads, Reports, Worker,
    backoff::{Backoff, Ending},
    in_flight::{Busy, InFlight},
    source::Marks,
};

/// Each part may have as many steps in flight as upstream has. The account's quotas set the pace.
const PARALLEL_STEPS: usize = 200;
/// New setbacks reorder a plan's stages, so that plan is reviewed once more.
const REVIEWS: usize = 2;

pub(super) struct Round<'a, I: Intent> {
    pub(super) worker: &'a Worker<'a, I>,
    pub(super) scope: &'a Scope,
    pub(super) backoff: &'a mut Backoff,
    pub(super) marks: &'a mut Marks,
    /// The full read that reads of the backends build on. A round ends it if it can't be relied on.
    pub(super) settled: &'a mut Option<Box<dyn Observation<I>>>,
}

/// How a round ended.
pub(super) enum Outcome<I: Intent> {
    /// Steps were sent, so the scope must be read again at once.
    Wrote,
    /// Nothing could be sent.
    Idle {
        /// When the scope should be read for the sake of a subject that backs off.
        due: Option<Instant>,
        /// The read, if its plan had no step at all.
        quiet: Option<Box<dyn Observation<I>>>,
    },
}

impl<I: Intent> Round<'_, I> {
    /// Returns once no step is in flight.
    pub(super) async fn run(mut self, observation: Box<dyn Observation<I>>) -> Outcome<I> {
        let (worker, scope) = (self.worker, self.scope);
        let turns = BTreeMap::from(Part::ALL.map(|part| (part, Semaphore::new(PARALLEL_STEPS))));
        let (mut in_flight, mut busy) = (InFlight::default(), Busy::default());
        let (mut observation, mut locks) = (Some(observation), 0);
        let mut failed_reads = FailedReads::default();
        loop {
            let now = Instant::now();
            let (steps, due) = match &observation {
                Some(observation) => {
                    let steps = in_flight.beside(self.due_steps(&**observation, &busy, now));
                    (steps.await, self.backoff.next_due(now))
                }
                None => (Vec::new(), Some(now + failed_reads.pause())),
            };
            if steps.is_empty() && !in_flight.was_used() {
                let quiet = observation.filter(|_| self.backoff.wants_nothing());
                return Outcome::Idle { due, quiet };
            }
            drop(observation);
            let drift_pass = now + worker.drift_period;
            let due = due.map_or(drift_pass, |due| due.min(drift_pass));
            if !steps.is_empty() {
                let lock = in_flight.beside(worker.source.before_writes()).await;
                locks += usize::from(lock.is_ok());
                if let Err(error) = &lock {
                    tracing::warn!(%scope, %error, "cannot write yet");
                }
                for step in steps {
                    let sent =
                        Backoff::sending(&step, &|it, part| worker.source.version(scope, it, part));
                    let turns = turns.get(&step.lane.part());
                    match &lock {
                        Ok(()) => in_flight.start(sent, worker.apply(scope, step, turns)),
                        Err(error) => in_flight.fail(sent, Ending::Failed(error.clone())),
                    }
                }
            }
            let changed = self.marks.changed(|| worker.source.revision(scope));
            (in_flight.wait(async { drop(timeout_at(due, changed).await) })).await;

            let ended;
            (ended, busy) = in_flight.take_stock();
            if ended.iter().any(|(_, ending)| ending.casts_doubt()) {
                *self.settled = None;
            }
            self.backoff.record(ended, &busy, Instant::now());
            if !in_flight.is_running() {
                break;
            }
            self.marks.catch_up(worker.source.revision(scope));
            observation = in_flight
                .beside(worker.read(scope, self.settled, &mut failed_reads))
                .await;
        }
        for _ in 0..locks {
            worker.source.after_writes().await;
        }
        Outcome::Wrote
    }

    async fn due_steps(
        &mut self,
        observation: &dyn Observation<I>,
        busy: &Busy,
        now: Instant,
    ) -> Vec<CheckedStep> {
        let steps = self.plan(observation, busy, now);
        let overwritten: BTreeSet<_> = (steps.iter().flat_map(|step| &step.changes))
            .filter(|change| change.action == Action::Update)
            .map(|change| change.subject.clone())
            .collect();
        if overwritten.is_empty() || !self.worker.source.renew(overwritten).await {
            return steps;
        }
        self.plan(observation, busy, now)
    }

    /// Reports where all subjects stand, and returns the steps that may start.
    fn plan(
        &mut self,
        observation: &dyn Observation<I>,
        busy: &Busy,
        now: Instant,
    ) -> Vec<CheckedStep> {
        // The intent is taken after the read, so that nothing in the cloud is newer than it.
        let intent = self.worker.source.intent();
        let (source, backoff) = (self.worker.source, &mut *self.backoff);
        let versions = &|subject: &Subject, part| source.version(self.scope, subject, part);
        let mut plan = observation.plan_around(&intent, &BTreeSet::new(), &backoff.setbacks);
        for _ in 0..REVIEWS {
            let is_settled = |it: &Subject| plan.reports.get(it).is_none_or(I::is_settled);
            if !backoff.review(&plan.stages, is_settled, versions, now) {
                break;
            }
            plan = observation.plan_around(&intent, &BTreeSet::new(), &backoff.setbacks);
        }
        if !plan.keeps_to_backends() || !backoff.setbacks.failures.is_empty() {
            *self.settled = None;
        }
        let Plan {
            stages,
            mut reports,
        } = plan;
        for change in busy.awaited(&backoff.setbacks) {
            let subject = self.scope.service().unwrap_or(&change.subject);
            if let Some(report) = reports.get_mut(subject) {
                I::await_change(report, change);
            }
        }
        let changes = stages.iter().flatten().flat_map(|step| &step.changes);
        let subjects = changes.map(|change| self.scope.service().unwrap_or(&change.subject));
        let reports = Reports {
            with_steps: subjects.cloned().collect(),
            by_subject: reports,
            last_errors: backoff.setbacks.failures.clone(),
        };
        source.report(self.scope, &intent, Ok(reports));
        let startable = |stages: Vec<Vec<CheckedStep>>, backoff: &Backoff| {
            let ready = stages.into_iter().take(1).flatten();
            let free = ready.filter(|step| !busy.holds_up(&step.lane));
            Vec::from_iter(free.filter(|step| backoff.is_due(step, versions, now)))
        };
        loop {
            let mut deferred = backoff.deferred(now);
            // In a Service's own scope each step backs off alone, as none is shared with others.
            deferred.retain(|it| self.scope.service().is_none() || matches!(it, Subject::Node(_)));
            if deferred.is_empty() {
                return startable(stages, backoff);
            }
            let plan = observation.plan_around(&intent, &deferred, &backoff.setbacks);
            let steps = startable(plan.stages, backoff);
            if !steps.is_empty() || !backoff.resume(busy) {
                return steps;
            }
        }
    }
}

impl<I: Intent> Worker<'_, I> {
    async fn apply(&self, scope: &Scope, step: CheckedStep, turns: Option<&Semaphore>) -> Ending {
        let _turn = futures::future::OptionFuture::from(turns.map(Semaphore::acquire)).await;
        let Err(error) = step.apply(&self.permit).await else {
            for change in &step.changes {
                tracing::info!("{change}");
            }
            return Ending::Applied;
        };
        self.metrics.retried();
        let what = match &step.changes[..] {
            [only] => only.to_string(),
            several => format!("{} changes", several.len()),
        };
        match error.class {
            ErrorClass::Conflict => {
                tracing::info!(%scope, what, %error, "someone else wrote first; planning again");
            }
            ErrorClass::Busy => tracing::info!(%scope, what, %error, "a write must wait"),
            _ => tracing::warn!(%scope, what, %error, "a write failed"),
        }
        match self.reconciler.is_full(&error) {
            true => Ending::Full(error),
            false => Ending::Failed(error),
        }
    }
}
