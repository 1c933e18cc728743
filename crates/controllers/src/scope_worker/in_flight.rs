//! The steps of one scope that have been sent, and have not been planned from yet.

use std::{collections::BTreeMap, pin::pin, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use kubemoor_model::{BusyLanes, Change, Lane, Part, Setbacks};
use tokio::time::{Instant, sleep_until};

use super::backoff::{Ending, Sent};

/// How long the steps in flight may take to end before the scope is read again without them. So a
/// quick stage costs one read, and a slow step delays other lanes by no more than this.
/// An exclusive lane leaves no other, so its steps are always awaited.
const PATIENCE: Duration = Duration::from_secs(2);
/// A step that ends while hundreds of its part queue for a quota waits longer, as what follows it
/// would join that queue. A plan covers them all, so one in every 2 s would cost their square.
const PATIENCE_PER_STEP: Duration = Duration::from_millis(100);
const LONGEST_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct InFlight<'a> {
    futures: FuturesUnordered<BoxFuture<'a, (u64, Ending)>>,
    running: BTreeMap<u64, Arc<Sent>>,
    /// How many steps of each lane, and of each part, are running.
    lanes: BTreeMap<Lane, u32>,
    parts: BTreeMap<Part, u32>,
    ended: Vec<(Arc<Sent>, Ending)>,
    started: u64,
}

/// The steps that were in flight when a read began. The read may show any part of them.
#[derive(Default)]
pub(super) struct Busy {
    steps: Vec<Arc<Sent>>,
    lanes: BusyLanes,
}

impl Busy {
    pub(super) fn holds_up(&self, lane: &Lane) -> bool {
        self.lanes.hold_up(lane)
    }

    /// The changes that are worth waiting for. Upkeep is not, nor is another try for a failing Node.
    pub(super) fn awaited<'a>(
        &'a self,
        setbacks: &'a Setbacks,
    ) -> impl Iterator<Item = &'a Change> {
        let needed = self
            .steps
            .iter()
            .filter(|step| setbacks.awaits(&step.lane, step.joining()));
        needed.flat_map(|step| &step.changes)
    }
}

impl<'a> InFlight<'a> {
    pub(super) fn start(&mut self, step: Sent, work: impl Future<Output = Ending> + Send + 'a) {
        let id = self.started;
        self.started += 1;
        *self.lanes.entry(step.lane.clone()).or_default() += 1;
        *self.parts.entry(step.lane.part()).or_default() += 1;
        self.running.insert(id, Arc::new(step));
        (self.futures).push(Box::pin(async move { (id, work.await) }));
    }

    /// Notes a step that ended without being sent.
    pub(super) fn fail(&mut self, step: Sent, ending: Ending) {
        self.ended.push((Arc::new(step), ending));
    }

    pub(super) fn is_running(&self) -> bool {
        !self.running.is_empty()
    }

    /// Whether any step has been started at all.
    pub(super) fn was_used(&self) -> bool {
        self.started > 0 || !self.ended.is_empty()
    }

    /// The steps that have ended since this was last asked, and those that have not.
    pub(super) fn take_stock(&mut self) -> (Vec<(Arc<Sent>, Ending)>, Busy) {
        let steps: Vec<_> = self.running.values().cloned().collect();
        let lanes = steps.iter().map(|step| &step.lane).collect();
        (std::mem::take(&mut self.ended), Busy { steps, lanes })
    }

    /// Runs `work`, and keeps the steps going meanwhile.
    pub(super) async fn beside<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                biased;
                Some(_) = self.next_end() => {}
                result = &mut work => return result,
            }
        }
    }

    /// Returns once all steps have ended, or soon after a lane is freed or `news` comes.
    pub(super) async fn wait(&mut self, news: impl Future<Output = ()>) {
        if self.running.values().any(|step| step.lane.is_exclusive()) {
            return self.finish().await;
        }
        let mut news = pin!(news.fuse());
        let ended = self.ended.iter();
        let mut patience = ended
            .filter_map(|(step, _)| self.patience_after(&step.lane))
            .min();
        let mut deadline = None;
        while self.is_running() {
            let asked = patience.map(|it| Instant::now() + it);
            deadline = deadline.into_iter().chain(asked).min();
            patience = tokio::select! {
                ended = self.next_end() => ended.and_then(|it| self.patience_after(&it.lane)),
                () = &mut news => Some(PATIENCE),
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => return,
            };
        }
    }

    async fn finish(&mut self) {
        while self.next_end().await.is_some() {}
    }

    /// Safe to cancel.
    async fn next_end(&mut self) -> Option<Arc<Sent>> {
        let (id, ending) = self.futures.next().await?;
        let step = self.running.remove(&id)?;
        self.lanes
            .entry(step.lane.clone())
            .and_modify(|it| *it -= 1);
        self.parts.entry(step.lane.part()).and_modify(|it| *it -= 1);
        self.ended.push((step.clone(), ending));
        Some(step)
    }

    /// How long to wait for the other steps once one of `lane` has ended, if that frees the lane.
    fn patience_after(&self, lane: &Lane) -> Option<Duration> {
        let alike = self.parts.get(&lane.part()).copied().unwrap_or_default();
        let is_free = self.lanes.get(lane).is_none_or(|running| *running == 0);
        is_free.then(|| (PATIENCE_PER_STEP * alike).clamp(PATIENCE, LONGEST_PATIENCE))
    }
}
