//! The controllers' metrics. Those that upstream has keep its names.

mod network;
mod node_life;
mod objects;
mod queue;
mod services;

use std::{sync::Arc, time::Duration};

use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use self::{
    network::NetworkMetrics, node_life::NodeLifeMetrics, objects::ObjectMetrics, queue::Queues,
};
pub(crate) use self::{objects::ServiceTally, queue::QueueMetrics, services::ServiceMetrics};
use crate::cluster::NodeIndex;

type Label = [(&'static str, String); 1];

/// Made once for a process, so that counts survive a restart of the controllers.
#[derive(Clone)]
pub struct ControllerMetrics {
    pub(crate) node_queue: QueueMetrics,
    pub(crate) route_queue: QueueMetrics,
    pub(crate) service_queue: QueueMetrics,
    pub(crate) services: ServiceMetrics,
    pub(crate) network: NetworkMetrics,
    pub(crate) node_life: NodeLifeMetrics,
    pub(crate) objects: ObjectMetrics,
    initialisation_delay: Histogram,
    nodes: Family<Label, Gauge>,
    deleted_nodes: Counter,
    withheld_deletions: Family<Label, Gauge>,
    unmatched_nodes: Gauge,
}

impl ControllerMetrics {
    /// Adds them all to `registry`.
    pub fn register(registry: &mut Registry) -> Self {
        let queues = Queues::register(registry);
        let metrics = Self {
            node_queue: queues.named("Nodes"),
            route_queue: queues.named("Routes"),
            service_queue: queues.named("service"),
            services: ServiceMetrics::register(registry),
            network: NetworkMetrics::register(registry),
            node_life: NodeLifeMetrics::register(registry),
            objects: ObjectMetrics::register(registry),
            initialisation_delay: Histogram::new(exponential_buckets(1.0, 4.0, 6)),
            nodes: Family::default(),
            deleted_nodes: Counter::default(),
            withheld_deletions: Family::default(),
            unmatched_nodes: Gauge::default(),
        };
        // The taint's removal is our last write, so upstream's two delays are one here.
        for name in [
            "cloud_provider_taint_removal_delay_seconds",
            "initial_node_sync_delay_seconds",
        ] {
            let help = "Time from a Node's creation until it is initialised";
            registry.register(
                format!("node_controller_{name}"),
                help,
                metrics.initialisation_delay.clone(),
            );
        }
        let ours = registry.sub_registry_with_prefix("kubemoor");
        ours.register("nodes", "Nodes by owner", metrics.nodes.clone());
        ours.register(
            "node_deletions",
            "Nodes deleted",
            metrics.deleted_nodes.clone(),
        );
        ours.register(
            "withheld_node_deletions",
            "Nodes that are kept although their machine can't be found",
            metrics.withheld_deletions.clone(),
        );
        ours.register(
            "unmatched_nodes",
            "Nodes that are not Ready, have no provider ID and match no machine",
            metrics.unmatched_nodes.clone(),
        );
        metrics
    }

    /// Has the gauges describe the cluster, whose Nodes are in `index`, until the result is dropped.
    pub(crate) fn lead(&self, index: Arc<NodeIndex>) -> Leading<'_> {
        self.objects.show_nodes(Some(index));
        Leading(self)
    }

    pub(crate) fn node_initialised(&self, age: Duration) {
        self.initialisation_delay.observe(age.as_secs_f64());
    }

    pub(crate) fn node_deleted(&self) {
        self.deleted_nodes.inc();
    }

    pub(crate) fn set_nodes(&self, owner: &str, count: usize) {
        set(&self.nodes.get_or_create(&[("owner", owner.into())]), count);
    }

    pub(crate) fn set_withheld_deletions(&self, account: &str, count: usize) {
        set(
            &self
                .withheld_deletions
                .get_or_create(&[("account", account.into())]),
            count,
        );
    }

    pub(crate) fn set_unmatched_nodes(&self, count: usize) {
        set(&self.unmatched_nodes, count);
    }
}

/// Clears the gauges when dropped, or a former leader would keep alerts firing.
pub(crate) struct Leading<'a>(&'a ControllerMetrics);

impl Drop for Leading<'_> {
    fn drop(&mut self) {
        self.0.objects.show_nodes(None);
        self.0.nodes.clear();
        self.0.withheld_deletions.clear();
        self.0.unmatched_nodes.set(0);
        self.0.network.clear_gauges();
    }
}

fn set(gauge: &Gauge, count: usize) {
    gauge.set(count.try_into().unwrap_or(i64::MAX));
}
