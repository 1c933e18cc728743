//! Metrics of serving certificates and drains.

use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};

type Counters = Family<[(&'static str, &'static str); 1], Counter>;

#[derive(Clone, Default)]
pub(crate) struct NodeLifeMetrics {
    request_checks: Counters,
    drains: Counters,
    evictions: Counters,
}

impl NodeLifeMetrics {
    pub(super) fn register(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        let registry = registry.sub_registry_with_prefix("kubemoor");
        for (name, help, family, label, values) in [
            (
                "serving_certificate_checks",
                "Checks of kubelets' requests, by outcome",
                &metrics.request_checks,
                "outcome",
                &["approved", "refused", "failed"][..],
            ),
            (
                "drains",
                "Drains that have reached each stage",
                &metrics.drains,
                "stage",
                &["started", "completed", "overdue", "undone"],
            ),
            (
                "drain_evictions",
                "Attempts to evict a pod, by outcome",
                &metrics.evictions,
                "outcome",
                &["evicted", "blocked", "failed"],
            ),
        ] {
            // Prometheus sees no increase in a counter that first appears at 1.
            for value in values {
                family.get_or_create_owned(&[(label, *value)]);
            }
            registry.register(name, help, family.clone());
        }
        metrics
    }

    pub(crate) fn request_judged(&self, outcome: &'static str) {
        self.request_checks
            .get_or_create(&[("outcome", outcome)])
            .inc();
    }

    pub(crate) fn drain_reached(&self, stage: &'static str) {
        self.drains.get_or_create(&[("stage", stage)]).inc();
    }

    pub(crate) fn eviction_tried(&self, outcome: &'static str) {
        self.evictions.get_or_create(&[("outcome", outcome)]).inc();
    }
}
