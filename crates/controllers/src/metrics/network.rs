//! Metrics of pod CIDRs and routes.

use std::sync::atomic::AtomicU64;

use ipnet::IpNet;
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use super::{Label, set};

#[derive(Clone)]
pub(crate) struct NetworkMetrics {
    allocations: Family<Label, Counter>,
    releases: Family<Label, Counter>,
    usage: Family<Label, Gauge<f64, AtomicU64>>,
    tries: Family<Label, Histogram>,
    without_cidr: Gauge,
    overlapping: Gauge,
    route_syncs: Counter,
    unrouted: Family<Label, Gauge>,
}

impl NetworkMetrics {
    pub(super) fn register(registry: &mut Registry) -> Self {
        let metrics = Self {
            allocations: Family::default(),
            releases: Family::default(),
            usage: Family::default(),
            tries: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(1.0, 5.0, 5))
            }),
            without_cidr: Gauge::default(),
            overlapping: Gauge::default(),
            route_syncs: Counter::default(),
            unrouted: Family::default(),
        };
        let copy = metrics.clone();
        registry.register(
            "route_controller_route_sync",
            "Passes over routes",
            copy.route_syncs,
        );
        let pool = registry.sub_registry_with_prefix("node_ipam_controller_cidrset");
        pool.register(
            "cidrs_allocations",
            "Blocks that came into use",
            copy.allocations,
        );
        pool.register("cidrs_releases", "Blocks that were freed", copy.releases);
        pool.register(
            "usage_cidrs",
            "The share of the range that Nodes hold",
            copy.usage,
        );
        pool.register(
            "allocation_tries_per_request",
            "Blocks looked at to find a free one",
            copy.tries,
        );
        let ours = registry.sub_registry_with_prefix("kubemoor");
        ours.register(
            "nodes_without_pod_cidr",
            "Nodes that have no pod CIDR",
            copy.without_cidr,
        );
        ours.register(
            "nodes_with_overlapping_pod_cidr",
            "Nodes whose pod CIDR overlaps another's",
            copy.overlapping,
        );
        ours.register(
            "unrouted_nodes",
            "Nodes whose routes the cloud has not confirmed",
            copy.unrouted,
        );
        metrics
    }

    pub(super) fn clear_gauges(&self) {
        self.usage.clear();
        self.unrouted.clear();
        self.set_cidr_troubles(0, 0);
    }

    pub(crate) fn blocks_searched(&self, searches: &[(IpNet, u32)]) {
        for (range, tries) in searches {
            self.tries
                .get_or_create(&label(*range))
                .observe((*tries).into());
        }
    }

    pub(crate) fn pool_changed(&self, range: IpNet, allocated: usize, released: usize, usage: f64) {
        let label = label(range);
        self.allocations
            .get_or_create(&label)
            .inc_by(allocated as u64);
        self.releases.get_or_create(&label).inc_by(released as u64);
        self.usage.get_or_create(&label).set(usage);
    }

    pub(crate) fn set_cidr_troubles(&self, without_cidr: usize, overlapping: usize) {
        set(&self.without_cidr, without_cidr);
        set(&self.overlapping, overlapping);
    }

    pub(crate) fn routes_read(&self) {
        self.route_syncs.inc();
    }

    pub(crate) fn set_unrouted_nodes(&self, account: &str, count: usize) {
        set(
            &self.unrouted.get_or_create(&[("account", account.into())]),
            count,
        );
    }
}

fn label(range: IpNet) -> Label {
    [("clusterCIDR", range.to_string())]
}
