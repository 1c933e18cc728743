//! The steps of one scope that have been sent, and have not been planned from yet.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use kubemoor_model::{Change, Lane, Setbacks};
use tokio::time::timeout;

use super::backoff::{Ending, Sent};

/// How long the steps in flight may take to end before the scope is read again without them. So a
/// quick stage costs one read, and a slow step delays other lanes by no more than this.
/// An exclusive lane leaves no other, so its steps are always awaited.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct InFlight<'a> {
    futures: FuturesUnordered<BoxFuture<'a, (u64, Ending)>>,
    running: BTreeMap<u64, Arc<Sent>>,
    ended: Vec<(Arc<Sent>, Ending)>,
    started: u64,
}

/// The steps that were in flight when a read began. The read may show any part of them.
#[derive(Default)]
pub(super) struct Busy {
    steps: Vec<Arc<Sent>>,
    lanes: BTreeSet<Lane>,
}

impl Busy {
    pub(super) fn holds_up(&self, lane: &Lane) -> bool {
        self.lanes.iter().any(|running| lane.waits_for(running))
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
        let lanes = steps.iter().map(|step| step.lane.clone()).collect();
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
        let mut news = pin!(news);
        let mut can_go_on = self.ended.iter().any(|(step, _)| self.is_free(&step.lane));
        while !can_go_on {
            can_go_on = tokio::select! {
                ended = self.next_end() => ended.is_none_or(|step| self.is_free(&step.lane)),
                () = &mut news => true,
            };
        }
        let _ = timeout(PATIENCE, self.finish()).await;
    }

    async fn finish(&mut self) {
        while self.next_end().await.is_some() {}
    }

    /// Safe to cancel.
    async fn next_end(&mut self) -> Option<Arc<Sent>> {
        let (id, ending) = self.futures.next().await?;
        let step = self.running.remove(&id)?;
        self.ended.push((step.clone(), ending));
        Some(step)
    }

    fn is_free(&self, lane: &Lane) -> bool {
        self.running.values().all(|step| step.lane != *lane)
    }
}
