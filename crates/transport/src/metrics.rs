//! Metrics of cloud calls: each cloud's under upstream's names, and each account's by outcome.

use std::{sync::Arc, time::Duration};

use kubemoor_model::{Cloud, CloudError, ErrorClass};
use parking_lot::Mutex;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::Registry,
};

type Labels = Vec<(&'static str, String)>;

const BUCKETS: [f64; 12] = [
    0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0,
];

/// How one account's calls have ended. Clones share it.
#[derive(Clone, Default)]
pub struct CallOutcomes {
    answered: Counter,
    throttled: Counter,
    failed: Counter,
    last_failure: Arc<Mutex<Option<String>>>,
}

impl CallOutcomes {
    /// Counts in the counters that `counter` gives for each outcome's name.
    pub fn new(counter: impl Fn(&'static str) -> Counter) -> Self {
        Self {
            answered: counter("answered"),
            throttled: counter("throttled"),
            failed: counter("failed"),
            last_failure: Arc::default(),
        }
    }

    /// The error of the newest call, if that was throttled or failed.
    pub fn last_failure(&self) -> Option<String> {
        self.last_failure.lock().clone()
    }

    /// An error about one resource, such as its absence, shows that the account works.
    pub(crate) fn note(&self, error: Option<&CloudError>) {
        use ErrorClass::{Denied, OutcomeUnknown, Throttled, Transient};

        let (counter, failure) = match error.map(|it| it.class) {
            Some(Throttled) => (&self.throttled, error),
            Some(Denied | Transient | OutcomeUnknown) => (&self.failed, error),
            _ => (&self.answered, None),
        };
        counter.inc();
        *self.last_failure.lock() = failure.map(ToString::to_string);
    }
}

/// The call metrics of one cloud, shared by its accounts.
#[derive(Clone)]
pub struct CallMetrics {
    duration: Family<Labels, Histogram>,
    // Upstream's counters that lack the suffix `_total` are gauges here, as the library would add it.
    errors: Family<Labels, Gauge>,
    aws_throttled: Family<Labels, Counter>,
    aws_statuses: Family<Labels, Counter>,
    azure_throttled: Family<Labels, Gauge>,
    pub(crate) outcomes: CallOutcomes,
}

impl CallMetrics {
    /// Adds `cloud`'s metrics to `registry`. Call it once for each cloud.
    pub fn register(registry: &mut Registry, cloud: Cloud) -> Self {
        let metrics = Self {
            duration: Family::new_with_constructor(|| Histogram::new(BUCKETS)),
            errors: Family::default(),
            aws_throttled: Family::default(),
            aws_statuses: Family::default(),
            azure_throttled: Family::default(),
            outcomes: CallOutcomes::default(),
        };
        let registry = registry.sub_registry_with_prefix(format!("cloudprovider_{cloud}_api"));
        registry.register(
            "request_duration_seconds",
            "Latency of calls",
            metrics.duration.clone(),
        );
        registry.register(
            "request_errors",
            "Calls that failed",
            metrics.errors.clone(),
        );
        let throttled = "Calls that the cloud throttled";
        match cloud {
            Cloud::Aws => {
                registry.register(
                    "throttled_requests",
                    throttled,
                    metrics.aws_throttled.clone(),
                );
                registry.register("response_status", "Replies", metrics.aws_statuses.clone());
            }
            Cloud::Azure => {
                let count = metrics.azure_throttled.clone();
                registry.register("request_throttled_count", throttled, count);
            }
            Cloud::Gce | Cloud::OpenStack => {}
        }
        metrics
    }

    /// The same metrics for one account, whose calls are also counted in `outcomes`.
    #[must_use]
    pub fn for_account(&self, outcomes: CallOutcomes) -> Self {
        Self {
            outcomes,
            ..self.clone()
        }
    }

    pub(crate) fn record(
        &self,
        operation: &str,
        took: Duration,
        status: Option<u16>,
        error: Option<&CloudError>,
    ) {
        self.outcomes.note(error);
        let named = |label| vec![(label, operation.to_owned())];
        self.duration
            .get_or_create(&named("request"))
            .observe(took.as_secs_f64());
        if let Some(status) = status {
            let mut labels = named("operation");
            labels.push(("status_code", status.to_string()));
            self.aws_statuses.get_or_create(&labels).inc();
        }
        let Some(error) = error else { return };
        self.errors.get_or_create(&named("request")).inc();
        if error.class == ErrorClass::Throttled {
            self.aws_throttled
                .get_or_create(&named("operation_name"))
                .inc();
            self.azure_throttled.get_or_create(&named("request")).inc();
        }
    }
}
