//! Metrics that name the Services and Nodes which are stuck. Only the leader has them.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    sync::{Arc, Weak},
};

use jiff::Timestamp;
use kubemoor_model::{STUCK_AFTER, services::Service};
use parking_lot::Mutex;
use prometheus_client::{
    collector::Collector, encoding::DescriptorEncoder, metrics::MetricType, registry::Registry,
};

use crate::{cluster::NodeIndex, service::record::ServiceState};

/// The most objects in one state that get a series each. The chart's alerts know this number.
const NAMED: usize = 100;

/// How many Services are in each state, and which are stuck.
#[derive(Default)]
pub(crate) struct ServiceTally(Mutex<Tally>);

#[derive(Default)]
struct Tally {
    counts: BTreeMap<ServiceState, i64>,
    /// By UID.
    stuck: HashMap<String, Stuck>,
}

/// The order puts the oldest of each state first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Stuck {
    state: ServiceState,
    since: Timestamp,
    namespace: String,
    name: String,
}

impl ServiceTally {
    /// Moves a Service from one state to another. It has `since` if it is stuck.
    pub(crate) fn update(
        &self,
        service: &Service,
        before: Option<ServiceState>,
        state: Option<ServiceState>,
        since: Option<Timestamp>,
    ) {
        let tally = &mut *self.0.lock();
        let known = tally.remove(&service.uid, before);
        let Some(state) = state else { return };
        *tally.counts.entry(state).or_default() += 1;
        if let Some(since) = since {
            let stuck = Stuck {
                state,
                // The time is the present for as long as the condition can't be written.
                since: known.map_or(since, |known| known.since.min(since)),
                namespace: service.namespace.clone(),
                name: service.name.clone(),
            };
            tally.stuck.insert(service.uid.clone(), stuck);
        }
    }

    /// Takes out a Service that was counted under `state`.
    pub(crate) fn remove(&self, uid: &str, state: Option<ServiceState>) {
        self.0.lock().remove(uid, state);
    }
}

impl Tally {
    fn remove(&mut self, uid: &str, state: Option<ServiceState>) -> Option<Stuck> {
        *self.counts.entry(state?).or_default() -= 1;
        self.stuck.remove(uid)
    }

    fn encode(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let count = |state| self.counts.get(&state).copied().unwrap_or_default();
        let counts = ServiceState::ALL.map(|state| ([("state", state.label())], count(state)));
        let help = "Services with a load balancer of ours, by state";
        gauges(encoder, "kubemoor_services", help, counts)?;

        let mut stuck = Vec::from_iter(self.stuck.values());
        stuck.sort_unstable();
        let states = stuck.chunk_by(|one, other| one.state == other.state);
        let series = states.flat_map(|all| all.iter().take(NAMED)).map(|it| {
            // Prometheus's operator gives `namespace` and `service` to the controller's own pod.
            let labels = [
                ("service_namespace", &*it.namespace),
                ("service_name", &*it.name),
                ("state", it.state.label()),
            ];
            (labels, it.since.as_second())
        });
        let help = "When a Service got stuck, in Unix time";
        gauges(
            encoder,
            "kubemoor_service_stuck_since_seconds",
            help,
            series,
        )
    }
}

/// What the running controllers let a scrape see.
#[derive(Clone, Default)]
pub(crate) struct ObjectMetrics(Arc<Mutex<Shown>>);

#[derive(Default)]
struct Shown {
    services: Weak<ServiceTally>,
    nodes: Option<Arc<NodeIndex>>,
}

impl ObjectMetrics {
    pub(super) fn register(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        registry.register_collector(Box::new(metrics.clone()));
        metrics
    }

    /// An empty tally, which scrapes see until it is dropped.
    pub(crate) fn tally_services(&self) -> Arc<ServiceTally> {
        let tally = Arc::default();
        self.0.lock().services = Arc::downgrade(&tally);
        tally
    }

    /// Nodes are counted at each scrape, so that their changes cost nothing here.
    pub(super) fn show_nodes(&self, index: Option<Arc<NodeIndex>>) {
        self.0.lock().nodes = index;
    }
}

impl fmt::Debug for ObjectMetrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ObjectMetrics")
    }
}

impl Collector for ObjectMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let shown = self.0.lock();
        if let Some(tally) = shown.services.upgrade() {
            tally.0.lock().encode(&mut encoder)?;
        }
        (shown.nodes.as_ref()).map_or(Ok(()), |index| encode_nodes(index, &mut encoder))
    }
}

fn encode_nodes(index: &NodeIndex, encoder: &mut DescriptorEncoder) -> fmt::Result {
    let mut nodes = index.snapshot();
    nodes.retain(|node| node.is_uninitialized());
    let help = "Nodes that have the uninitialized taint";
    encoder
        .encode_descriptor(
            "kubemoor_uninitialized_nodes",
            help,
            None,
            MetricType::Gauge,
        )?
        .encode_gauge(&(nodes.len() as f64))?;

    // A series for each Node that merely joins would only fill Prometheus's index.
    nodes.retain(|node| node.age() >= STUCK_AFTER);
    nodes.sort_unstable_by_key(|node| (node.created, node.name.clone()));
    let series = (nodes.iter().take(NAMED))
        .filter_map(|it| Some(([("node_name", &*it.name)], it.created?.as_second())));
    let help = "When a Node that still has the uninitialized taint was created, in Unix time";
    gauges(
        encoder,
        "kubemoor_node_uninitialized_since_seconds",
        help,
        series,
    )
}

fn gauges<'a, const N: usize>(
    encoder: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    series: impl IntoIterator<Item = ([(&'a str, &'a str); N], i64)>,
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
    for (labels, value) in series {
        family.encode_family(&labels)?.encode_gauge(&value)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use prometheus_client::encoding::prometheus_text::encode;
    use serde_json::json;

    use super::*;
    use crate::{ControllerMetrics, cluster::NodeRecord};

    #[test]
    fn the_oldest_are_named_all_are_counted_and_nothing_outlasts_its_leader() {
        let mut registry = Registry::default();
        let metrics = ControllerMetrics::register(&mut registry);
        let count = |start: &str| {
            let mut text = String::new();
            encode(&mut text, &registry).unwrap();
            text.lines().filter(|line| line.starts_with(start)).count()
        };
        let (tally, mut nodes) = (metrics.objects.tally_services(), Vec::new());
        for number in 0..=150 {
            let (name, since) = (format!("n{number}"), Timestamp::from_second(number).ok());
            let service = Service {
                uid: name.clone(),
                name: name.clone(),
                ..Service::default()
            };
            let state = match number {
                150 => ServiceState::Exposed,
                _ => ServiceState::Refused,
            };
            tally.update(&service, None, Some(state), since);
            nodes.push(Arc::new(NodeRecord::from_json(json!({
                "metadata": {"name": name, "creationTimestamp": since},
                "spec": {"taints": [{"key": crate::keys::UNINITIALIZED_TAINT, "effect": "NoSchedule"}]},
            }))));
        }
        let leading = metrics.lead(Arc::new(NodeIndex::of(&nodes)));
        metrics.set_withheld_deletions("a", 1);
        let named = |name| {
            count(&format!(
                r#"kubemoor_service_stuck_since_seconds{{service_namespace="",service_name="{name}""#
            ))
        };
        assert_eq!(["n0", "n99", "n100", "n150"].map(named), [1, 1, 0, 1]);
        assert_eq!(count("kubemoor_node_uninitialized_since_seconds"), NAMED);
        assert_eq!(count("kubemoor_uninitialized_nodes 151"), 1);

        tally.remove("n0", Some(ServiceState::Refused));
        assert_eq!(["n0", "n100"].map(named), [0, 1]);
        assert_eq!(count(r#"kubemoor_services{state="refused"} 149"#), 1);

        drop((tally, leading));
        for start in ["service", "node_uninitialized", "uninitialized", "withheld"] {
            assert_eq!(count(&format!("kubemoor_{start}")), 0, "{start}");
        }
    }
}
