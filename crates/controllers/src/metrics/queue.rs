//! The `workqueue_*` metrics that dashboards for Go controllers read.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};
use prometheus_client::{
    encoding::{EncodeMetric, MetricEncoder},
    metrics::{
        MetricType,
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

type Name = [(&'static str, &'static str); 1];

/// All queues of a process.
#[derive(Clone, Debug)]
pub(super) struct Queues {
    depth: Family<Name, Gauge>,
    adds: Family<Name, Counter>,
    retries: Family<Name, Counter>,
    waited: Family<Name, Histogram>,
    worked: Family<Name, Histogram>,
    in_progress: InProgress,
}

/// By queue, when each piece of work in progress began.
#[derive(Clone, Debug, Default)]
struct InProgress(Arc<Mutex<HashMap<Name, Vec<Instant>>>>);

impl InProgress {
    fn lock(&self) -> MutexGuard<'_, HashMap<Name, Vec<Instant>>> {
        self.0.lock()
    }
}

/// A gauge that folds the ages of work in progress at each scrape.
#[derive(Debug)]
struct Ages(InProgress, fn(Duration, Duration) -> Duration);

impl EncodeMetric for Ages {
    fn encode(&self, mut encoder: MetricEncoder<'_>) -> std::fmt::Result {
        for (name, starts) in self.0.lock().iter() {
            let folded = starts
                .iter()
                .map(Instant::elapsed)
                .fold(Duration::ZERO, self.1);
            encoder
                .encode_family(name)?
                .encode_gauge(&folded.as_secs_f64())?;
        }
        Ok(())
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Gauge
    }
}

impl Queues {
    pub(super) fn register(registry: &mut Registry) -> Self {
        let histogram: fn() -> Histogram = || Histogram::new(exponential_buckets(1e-8, 10.0, 12));
        let queues = Self {
            depth: Family::default(),
            adds: Family::default(),
            retries: Family::default(),
            waited: Family::new_with_constructor(histogram),
            worked: Family::new_with_constructor(histogram),
            in_progress: InProgress::default(),
        };
        let registry = registry.sub_registry_with_prefix("workqueue");
        registry.register("depth", "Work that waits", queues.depth.clone());
        registry.register("adds", "Work that came", queues.adds.clone());
        registry.register("retries", "Work that failed", queues.retries.clone());
        registry.register(
            "queue_duration_seconds",
            "Time that work waited",
            queues.waited.clone(),
        );
        registry.register(
            "work_duration_seconds",
            "Time that work took",
            queues.worked.clone(),
        );
        let total = Ages(queues.in_progress.clone(), Duration::saturating_add);
        registry.register(
            "unfinished_work_seconds",
            "Total age of work in progress",
            total,
        );
        let longest = Ages(queues.in_progress.clone(), Duration::max);
        registry.register(
            "longest_running_processor_seconds",
            "Age of the oldest work in progress",
            longest,
        );
        queues
    }

    pub(super) fn named(&self, name: &'static str) -> QueueMetrics {
        let name = [("name", name)];
        self.in_progress.lock().entry(name).or_default();
        QueueMetrics {
            name,
            depth: self.depth.get_or_create_owned(&name),
            adds: self.adds.get_or_create_owned(&name),
            retries: self.retries.get_or_create_owned(&name),
            waited: self.waited.get_or_create_owned(&name),
            worked: self.worked.get_or_create_owned(&name),
            in_progress: self.in_progress.clone(),
        }
    }
}

/// One queue.
#[derive(Clone)]
pub(crate) struct QueueMetrics {
    name: Name,
    depth: Gauge,
    adds: Counter,
    retries: Counter,
    waited: Histogram,
    worked: Histogram,
    in_progress: InProgress,
}

impl QueueMetrics {
    /// Counts work as waiting until the result is started or dropped.
    pub(crate) fn enqueue(&self) -> Queued<'_> {
        self.adds.inc();
        self.depth.inc();
        Queued(self, Instant::now())
    }

    pub(crate) fn retried(&self) {
        self.retries.inc();
    }
}

pub(crate) struct Queued<'a>(&'a QueueMetrics, Instant);

impl<'a> Queued<'a> {
    /// Counts the work as in progress until the result is dropped.
    pub(crate) fn start(self) -> Working<'a> {
        let (queue, now) = (self.0, Instant::now());
        queue
            .in_progress
            .lock()
            .entry(queue.name)
            .or_default()
            .push(now);
        Working(queue, now)
    }
}

impl Drop for Queued<'_> {
    fn drop(&mut self) {
        self.0.depth.dec();
        self.0.waited.observe(self.1.elapsed().as_secs_f64());
    }
}

pub(crate) struct Working<'a>(&'a QueueMetrics, Instant);

impl Drop for Working<'_> {
    fn drop(&mut self) {
        let Self(queue, began) = *self;
        queue.worked.observe(began.elapsed().as_secs_f64());
        let mut in_progress = queue.in_progress.lock();
        let starts = in_progress.entry(queue.name).or_default();
        if let Some(position) = starts.iter().position(|start| *start == began) {
            starts.swap_remove(position);
        }
    }
}
