//! Drives any cloud's reconciler: observe, plan, apply what is ready, and again until nothing is left.
//!
//! Each scope has one round at a time, which plans for all its subjects at once. Changes in the
//! cluster only mark the scopes dirty.

mod backoff;
mod history;
mod in_flight;
mod round;
mod source;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, future::ready, sync::Arc, time::Duration};

use futures::{
    FutureExt, StreamExt,
    stream::{self, FuturesUnordered},
};
use kubemoor_model::{AnyReconciler, CheckedStep, Intent, Observation, Permit, Plan, Scope};
use kubemoor_transport::urgent_while;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, timeout_at},
};

pub(crate) use self::source::{Dirty, Reports, Revision, Source};
use self::{backoff::Backoff, round::Round};
use crate::{cluster::Recorder, metrics::QueueMetrics, preview::Unknown};

/// How many scopes may have a round at once, unless the operator sets a ceiling.
const PARALLEL_ROUNDS: usize = 200;
/// How many of those may be mere checks for drift. The rest of the quota is for what changed.
const PARALLEL_ROUTINE_ROUNDS: usize = 8;
const PARALLEL_DRY_READS: usize = 16;
const FIRST_RETRY: Duration = Duration::from_secs(1);
const SLOWEST_RETRY: Duration = Duration::from_secs(30);
/// A write that has been refused for long is tried with each drift pass, and as often as upstream does.
const SLOWEST_LASTING_RETRY: Duration = Duration::from_secs(300);

/// How long to wait after so many failures in a row.
pub(crate) fn retry_delay(failures: u32) -> Duration {
    let factor = 2_u32.saturating_pow(failures.saturating_sub(1));
    FIRST_RETRY.saturating_mul(factor).min(SLOWEST_RETRY)
}

/// Reads and plans every scope once, for a dry run. A failed read is noted in `recorder`.
pub(crate) async fn plan_once<I: Intent>(
    reconciler: &Arc<dyn AnyReconciler<I>>,
    intent: &I,
    account: &str,
    recorder: &Recorder,
) -> Vec<(Scope, Plan<CheckedStep, I::Report>)> {
    let plan = |scope: Scope| async move {
        let read = reconciler.clone().read(&scope, intent).await;
        let failed = |error| recorder.failed_read(Unknown::in_account(account, &scope, &error));
        let plan = read.map_err(failed).ok()?.plan(intent, &BTreeSet::new());
        Some((scope, plan))
    };
    let plans = Vec::from_iter(reconciler.scopes_of(intent).into_iter().map(plan));
    let plans = stream::iter(plans).buffered(PARALLEL_DRY_READS);
    plans.filter_map(ready).collect().await
}

/// The worker of one reconciler.
pub(crate) struct Worker<'a, I: Intent> {
    pub(crate) reconciler: Arc<dyn AnyReconciler<I>>,
    pub(crate) source: &'a dyn Source<I>,
    pub(crate) dirty: &'a Dirty,
    pub(crate) permit: Permit,
    pub(crate) metrics: &'a QueueMetrics,
    /// How often a scope is read when nothing changes.
    pub(crate) drift_period: Duration,
    /// The operator's ceiling on scopes that have a round at once.
    pub(crate) concurrent_rounds: Option<usize>,
}

/// What the scopes of one worker take turns with.
struct Turns {
    any: Semaphore,
    routine: Semaphore,
    /// For urgent rounds alone, so that they queue only behind each other.
    urgent: Semaphore,
}

impl<I: Intent> Worker<'_, I> {
    /// Works on every scope, for ever.
    pub(crate) async fn run(&self) {
        let mut marks = self.dirty.subscribe();
        let rounds = self
            .concurrent_rounds
            .unwrap_or(PARALLEL_ROUNDS)
            .clamp(1, Semaphore::MAX_PERMITS);
        let turns = Turns {
            any: Semaphore::new(rounds),
            urgent: Semaphore::new(rounds),
            routine: Semaphore::new(PARALLEL_ROUTINE_ROUNDS.min(rounds)),
        };
        let mut served = BTreeSet::new();
        let mut servers = FuturesUnordered::new();
        loop {
            for scope in self.reconciler.scopes_of(&self.source.intent()) {
                if served.insert(scope.clone()) {
                    let server = self.serve(scope.clone(), &turns);
                    servers.push(urgent_while(move || self.source.is_urgent(&scope), server));
                }
            }
            let next_change = async {
                marks.changed(|| None).await;
                marks.gather().await;
            };
            tokio::select! {
                Some(finished) = servers.next() => {
                    // The scopes that finish together share one listing.
                    served.remove(&finished);
                    while let Some(Some(finished)) = servers.next().now_or_never() {
                        served.remove(&finished);
                    }
                }
                () = next_change => {}
            }
        }
    }

    /// Works on `scope` until the reconciler no longer lists it.
    async fn serve(&self, scope: Scope, turns: &Turns) -> Scope {
        let longest_pause = self
            .drift_period
            .clamp(SLOWEST_RETRY, SLOWEST_LASTING_RETRY);
        let (mut marks, mut backoff) = (self.dirty.subscribe(), Backoff::new(longest_pause));
        let (mut failed_reads, mut idle_polls) = (FailedReads::default(), 0);
        let revision = || self.source.revision(&scope);
        let mut is_routine = self.source.can_wait(&scope);
        marks.catch_up(revision());
        loop {
            let routine_turn = tokio::select! {
                biased;
                () = ready(()), if !is_routine => None,
                turn = turns.routine.acquire() => Some(turn),
                () = marks.changed(revision) => None,
            };
            let urgent_turn = async {
                while !self.source.is_urgent(&scope) {
                    marks.changed(revision).await;
                    marks.catch_up(revision());
                }
                turns.urgent.acquire().await
            };
            let turn = tokio::select! {
                biased;
                turn = turns.any.acquire() => (routine_turn, turn),
                turn = urgent_turn => {
                    drop(routine_turn);
                    (None, turn)
                }
            };
            marks.catch_up(revision());
            if !self.is_wanted(&scope) {
                return scope;
            }
            let working = self.metrics.enqueue().start();
            let Some(observation) = self.read(&scope, &mut failed_reads).await else {
                drop((working, turn));
                sleep(failed_reads.pause().min(self.drift_period)).await;
                continue;
            };
            let round = Round {
                worker: self,
                scope: &scope,
                backoff: &mut backoff,
                marks: &mut marks,
            };
            let began = Instant::now();
            let mut next_round = round.run(observation).await;
            drop((working, turn));
            is_routine = next_round >= began + self.drift_period;
            if is_routine && self.source.expects_progress(&scope) {
                idle_polls += 1;
                is_routine = self.source.can_wait(&scope);
                next_round = next_round.min(Instant::now() + retry_delay(idle_polls));
            } else {
                idle_polls = 0;
            }
            if timeout_at(next_round, marks.changed(revision))
                .await
                .is_ok()
            {
                marks.gather().await;
                is_routine = false;
            }
        }
    }

    /// A Service's own scope is judged by its revision, as listing all scopes for each would cost
    /// their square.
    fn is_wanted(&self, scope: &Scope) -> bool {
        match scope {
            Scope::Service(_) => self.source.revision(scope).is_some(),
            Scope::Shared(_) => (self.reconciler.scopes_of(&self.source.intent())).contains(scope),
        }
    }

    /// Reads `scope`, or reports why it can't.
    async fn read(
        &self,
        scope: &Scope,
        failed: &mut FailedReads,
    ) -> Option<Box<dyn Observation<I>>> {
        let (intent, began) = (self.source.intent(), Instant::now());
        let error = match self.reconciler.clone().read(scope, &intent).await {
            Ok(observation) => {
                *failed = FailedReads::default();
                return Some(observation);
            }
            Err(error) => error,
        };
        tracing::warn!(%scope, %error, "cannot read, so nothing there is changed");
        self.metrics.retried();
        failed.count += 1;
        if !error.is_ordinary_wait(failed.since.get_or_insert(began).elapsed()) {
            self.source.report(scope, &intent, Err(error));
        }
        None
    }
}

/// The reads of a scope that have failed in a row.
#[derive(Default)]
struct FailedReads {
    count: u32,
    since: Option<Instant>,
}

impl FailedReads {
    fn pause(&self) -> Duration {
        retry_delay(self.count)
    }
}
