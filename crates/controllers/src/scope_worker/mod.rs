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
mod waves;

use std::{collections::BTreeSet, future::ready, pin::pin, sync::Arc, time::Duration};

use futures::{
    StreamExt,
    future::join_all,
    stream::{self, FuturesUnordered},
};
use kubemoor_model::{AnyReconciler, CheckedStep, Intent, Observation, Permit, Plan, Scope};
use kubemoor_transport::{as_routine, urgent_while};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, timeout_at},
};

pub(crate) use self::source::{Dirty, Reports, Revision, Source};
use self::{
    backoff::Backoff,
    round::{Outcome, Round},
    waves::Waves,
};
use crate::{cluster::Recorder, metrics::QueueMetrics, preview::Unknown};

/// How many scopes may have a round at once, unless the operator sets a ceiling.
const PARALLEL_ROUNDS: usize = 200;
/// How many scopes are read together in a dry run or a check for drift. They share listings, and
/// the other rounds are for what changed.
const WAVE: usize = 128;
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
    scopes: Vec<Scope>,
    account: &str,
    recorder: &Recorder,
) -> Vec<(Scope, Plan<CheckedStep, I::Report>)> {
    let plan = |scope: Scope| async move {
        let read = reconciler.clone().read(&scope, intent).await;
        let failed = |error| recorder.failed_read(Unknown::in_account(account, &scope, &error));
        let plan = read.map_err(failed).ok()?.plan(intent, &BTreeSet::new());
        Some((scope, plan))
    };
    let plans = Vec::from_iter(scopes.into_iter().map(plan));
    let waves = stream::iter(plans).chunks(WAVE).then(join_all);
    waves
        .flat_map(stream::iter)
        .filter_map(ready)
        .collect()
        .await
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
    routine: Waves,
    /// For urgent rounds alone, so that they queue only behind each other.
    urgent: Semaphore,
    /// The passes for drift are whole periods after this.
    began: Instant,
}

impl<I: Intent> Worker<'_, I> {
    /// Works on every scope, for ever.
    pub(crate) async fn run(&self) {
        let mut marks = self.dirty.subscribe(None);
        let rounds = self
            .concurrent_rounds
            .unwrap_or(PARALLEL_ROUNDS)
            .clamp(1, Semaphore::MAX_PERMITS);
        let turns = Turns {
            any: Semaphore::new(rounds),
            urgent: Semaphore::new(rounds),
            routine: Waves::new(WAVE.min(rounds)),
            began: Instant::now(),
        };
        let mut served = BTreeSet::new();
        let mut servers = FuturesUnordered::new();
        loop {
            for scope in self.reconciler.scopes_of(&self.source.take_additions()) {
                if served.insert(scope.clone()) {
                    let server = self.serve(scope.clone(), &turns);
                    servers.push(urgent_while(move || self.source.is_urgent(&scope), server));
                }
            }
            let mut next_change = pin!(async {
                marks.changed(|| None).await;
                marks.gather().await;
            });
            loop {
                let finished = tokio::select! {
                    Some(finished) = servers.next() => finished,
                    () = &mut next_change => break,
                };
                self.dirty.unsubscribe(finished.service());
                served.remove(&finished);
                // Only a mark brings back a Service's own scope.
                if finished.service().is_none() {
                    break;
                }
            }
        }
    }

    /// Works on `scope` until the reconciler no longer lists it.
    async fn serve(&self, scope: Scope, turns: &Turns) -> Scope {
        let longest_pause = self
            .drift_period
            .clamp(SLOWEST_RETRY, SLOWEST_LASTING_RETRY);
        let mut marks = self.dirty.subscribe(scope.service());
        let mut backoff = Backoff::new(longest_pause);
        let (mut settled, mut settled_revision, mut drift_pass) = (None, None, Instant::now());
        let (mut failed_reads, mut idle_polls) = (FailedReads::default(), 0);
        let revision = || self.source.revision(&scope);
        let mut is_routine = self.source.can_wait(&scope);
        marks.catch_up(revision());
        loop {
            let mut place = tokio::select! {
                biased;
                () = ready(()), if !is_routine => None,
                place = turns.routine.join() => place,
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
                turn = turns.any.acquire() => turn,
                turn = urgent_turn => {
                    place = None;
                    turn
                }
            };
            marks.catch_up(revision());
            if !self.is_wanted(&scope) {
                return scope;
            }
            let own_revision = self.source.revision_without_nodes(&scope);
            if own_revision != settled_revision || Instant::now() >= drift_pass {
                settled = None;
            }
            let (working, is_full) = (self.metrics.enqueue().start(), settled.is_none());
            let read = self.read(&scope, &mut settled, &mut failed_reads);
            let observation = match place {
                Some(_place) => as_routine(read).await,
                None => read.await,
            };
            let Some(observation) = observation else {
                drop((working, turn));
                sleep(failed_reads.pause().min(self.drift_period)).await;
                continue;
            };
            let round = Round {
                worker: self,
                scope: &scope,
                backoff: &mut backoff,
                marks: &mut marks,
                settled: &mut settled,
            };
            let outcome = round.run(observation).await;
            drop((working, turn));
            if is_full {
                drift_pass = self.next_drift_pass(&scope, turns.began);
            }
            let (due, quiet) = match outcome {
                Outcome::Wrote => (Some(Instant::now()), None),
                Outcome::Idle { due, quiet } => (due, quiet),
            };
            let is_quiet = quiet.is_some();
            let mut next_round = due.map_or(drift_pass, |due| due.min(drift_pass));
            is_routine = due.is_none_or(|due| due >= Instant::now() + self.drift_period);
            if is_routine && self.source.expects_progress(&scope) {
                idle_polls += 1;
                is_routine = self.source.can_wait(&scope);
                next_round = next_round.min(Instant::now() + retry_delay(idle_polls));
                settled = None;
            } else {
                idle_polls = 0;
                if is_full && own_revision.is_some() && !self.source.expects_progress(&scope) {
                    settled = quiet.map(Observation::trimmed);
                    settled_revision = own_revision;
                }
            }
            if (timeout_at(next_round, marks.changed(revision)).await).is_ok() {
                marks.gather().await;
                is_routine = false;
            } else if is_quiet {
                settled = None;
            }
        }
    }

    /// All Services' own scopes are checked at the same moments, whenever each was last read.
    fn next_drift_pass(&self, scope: &Scope, began: Instant) -> Instant {
        let (now, period) = (Instant::now(), self.drift_period);
        let late = (now - began).as_nanos().checked_rem(period.as_nanos());
        let late = late.filter(|_| scope.service().is_some());
        now + period - Duration::from_nanos_u128(late.unwrap_or_default())
    }

    /// A Service's own scope is judged by its revision, as listing all scopes for each would cost
    /// their square.
    fn is_wanted(&self, scope: &Scope) -> bool {
        match scope {
            Scope::Service(_) => self.source.revision(scope).is_some(),
            Scope::Shared(_) => (self.reconciler.scopes_of(&self.source.intent())).contains(scope),
        }
    }

    /// Reads `scope`, or reports why it can't. Given a `settled` read, it reads only the backends.
    async fn read(
        &self,
        scope: &Scope,
        settled: &mut Option<Box<dyn Observation<I>>>,
        failed: &mut FailedReads,
    ) -> Option<Box<dyn Observation<I>>> {
        let (intent, began) = (self.source.intent(), Instant::now());
        let read = match settled {
            Some(settled) => settled.read_backends(scope, &intent),
            None => self.reconciler.clone().read(scope, &intent),
        };
        let error = match read.await {
            Ok(observation) => {
                *failed = FailedReads::default();
                return Some(observation);
            }
            Err(error) => error,
        };
        tracing::warn!(%scope, %error, "cannot read, so nothing there is changed");
        self.metrics.retried();
        *settled = None;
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
