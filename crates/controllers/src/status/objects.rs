//! Counting Nodes and Services, and picking those that are stuck. Pure.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use kubemoor_model::Subject;
use serde::Serialize;

use crate::{
    cluster::NodeRecord,
    keys,
    service::{
        record::{NotReady, ServiceRecord, ServiceState},
        standing::PENDING_AFTER,
    },
};

const NO_WORD: &str = "no controller has said why";

/// A Node or a Service that needs attention.
#[derive(Debug, Serialize)]
pub struct Stuck {
    /// Which, as `explain` takes it.
    pub subject: String,
    /// One word for its trouble.
    pub state: &'static str,
    /// Since when, if that is known.
    pub since: Option<Timestamp>,
    /// Why.
    pub cause: String,
}

/// How many Nodes there are. One may count in several ways.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeCounts {
    /// All of them.
    pub total: usize,
    /// Those that are Ready.
    pub ready: usize,
    /// Those with the uninitialized taint.
    pub uninitialized: usize,
    /// Those whose machines are stopped.
    pub shut_down: usize,
    /// Those that a label puts out of kubemoor's hands.
    pub unmanaged: usize,
}

/// How many Services of the type `LoadBalancer` there are. Each counts once.
#[derive(Debug, Default, Serialize)]
pub struct ServiceCounts {
    /// All of them.
    pub total: usize,
    /// Those that kubemoor has claimed or that are stuck, by their states' names.
    #[serde(flatten)]
    pub states: BTreeMap<&'static str, usize>,
    /// The rest, such as those that another controller serves.
    pub unclaimed: usize,
}

fn is_overdue(created: Option<Timestamp>, now: Timestamp) -> bool {
    let age = created.and_then(|it| now.duration_since(it).try_into().ok());
    age.is_some_and(|age: std::time::Duration| age >= PENDING_AFTER)
}

pub(super) fn keeps_taint(node: &NodeRecord, now: Timestamp) -> bool {
    node.is_uninitialized() && is_overdue(node.created, now)
}

pub(super) fn services(
    all: &[ServiceRecord],
    now: Timestamp,
    stuck: &mut Vec<Stuck>,
) -> ServiceCounts {
    let mut counts = ServiceCounts {
        states: ServiceState::ALL.map(|it| (it.label(), 0)).into(),
        ..ServiceCounts::default()
    };
    let mut troubled = Vec::new();
    for record in all.iter().filter(|it| it.is_balancer || it.pin.is_some()) {
        let service = &record.service;
        let lacks_address = record.wants_balancer() && service.ingress.is_empty();
        // A controller that is down, or lacks a right, can't write the condition.
        let unexplained = (lacks_address && is_overdue(service.created, now)).then(|| NotReady {
            state: ServiceState::Pending,
            message: format!("it has no address, and {NO_WORD}"),
            since: service.created,
        });
        let trouble = record.not_ready.as_deref().cloned().or(unexplained);
        let state = match &trouble {
            Some(trouble) => Some(trouble.state),
            None if record.pin.is_none() => None,
            None if lacks_address || !record.wants_balancer() => Some(ServiceState::Progressing),
            None => Some(ServiceState::Served),
        };
        counts.total += 1;
        match state {
            Some(state) => *counts.states.entry(state.label()).or_default() += 1,
            None => counts.unclaimed += 1,
        }
        troubled.extend(trouble.map(|it| (it, service.subject())));
    }
    troubled.sort_by_key(|(it, _)| (it.state, it.since));
    stuck.extend(troubled.into_iter().map(|(it, subject)| Stuck {
        subject: subject.to_string(),
        state: it.state.label(),
        since: it.since,
        cause: it.message,
    }));
    counts
}

/// `causes` says why Nodes keep the uninitialized taint.
pub(super) fn nodes(
    all: &[Arc<NodeRecord>],
    causes: &BTreeMap<Subject, String>,
    now: Timestamp,
    stuck: &mut Vec<Stuck>,
) -> NodeCounts {
    let trouble = |node: &Arc<NodeRecord>| {
        let subject = Subject::Node(node.name.to_string());
        let (state, since, cause) = if keeps_taint(node, now) {
            let cause = causes.get(&subject).map_or(NO_WORD, String::as_str);
            ("uninitialized", node.created, cause)
        } else {
            // A CNI plugin sets this condition too, under reasons of its own.
            let network = (node.condition(keys::NETWORK_UNAVAILABLE))
                .filter(|it| it.status == "True" && it.reason == "NoRouteCreated")
                .filter(|_| is_overdue(node.created, now))?;
            ("unrouted", None, &*network.message)
        };
        Some(Stuck {
            subject: subject.to_string(),
            state,
            since,
            cause: cause.into(),
        })
    };
    let mut troubled = Vec::from_iter(all.iter().filter_map(trouble));
    troubled.sort_by_key(|it| (it.state, it.since));
    stuck.append(&mut troubled);
    let count = |counts: fn(&NodeRecord) -> bool| all.iter().filter(|it| counts(it)).count();
    NodeCounts {
        total: all.len(),
        ready: count(|it| it.ready),
        uninitialized: count(NodeRecord::is_uninitialized),
        shut_down: count(|it| it.has_taint(keys::SHUTDOWN_TAINT)),
        unmanaged: count(NodeRecord::is_unmanaged),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::service::wire::WireService;

    const OLD: &str = "2030-01-01T00:00:00Z";
    const YOUNG: &str = "2030-01-01T00:09:00Z";

    fn now() -> Timestamp {
        "2030-01-01T00:10:00Z".parse().unwrap()
    }

    fn told(stuck: &[Stuck]) -> Vec<String> {
        let line = |it: &Stuck| format!("{} {}: {}", it.subject, it.state, it.cause);
        stuck.iter().map(line).collect()
    }

    #[test]
    fn a_service_is_stuck_by_its_condition_or_by_a_long_silence() {
        let service = |name: &str, created: &str, class: Option<&str>, status: Value| {
            let pin = (class.is_none()).then(|| json!({keys::ACCOUNT_ANNOTATION: "aws/x"}));
            let service = json!({
                "metadata": {
                    "namespace": "a", "name": name, "creationTimestamp": created,
                    "annotations": pin.unwrap_or(json!({})),
                },
                "spec": {"type": "LoadBalancer", "loadBalancerClass": class},
                "status": status,
            });
            serde_json::from_value::<WireService>(service)
                .unwrap()
                .record
        };
        let address = json!({"ingress": [{"ip": "192.0.2.1"}]});
        let open = json!({"type": "kubemoor.io/LoadBalancerReady", "reason": "Exposed", "message": "to all"});
        let all = [
            service("forgotten", OLD, None, json!({})),
            service("new", YOUNG, None, json!({})),
            service("theirs", OLD, Some("other"), json!({})),
            service("fine", OLD, None, json!({"loadBalancer": address})),
            service(
                "open",
                OLD,
                None,
                json!({"loadBalancer": address, "conditions": [open]}),
            ),
        ];
        let mut stuck = Vec::new();
        assert_eq!(
            json!(services(&all, now(), &mut stuck)),
            json!({
                "total": 5, "served": 1, "progressing": 1, "pending": 1, "refused": 0,
                "failing": 0, "exposed": 1, "unclaimed": 1,
            })
        );
        assert_eq!(
            told(&stuck),
            [
                "service/a/open exposed: to all",
                "service/a/forgotten pending: it has no address, and no controller has said why",
            ]
        );
    }

    #[test]
    fn a_node_is_stuck_once_it_has_had_time_to_join() {
        let node = |name: &str, created: &str, taint: &str, network: &str| {
            let condition = json!({
                "type": keys::NETWORK_UNAVAILABLE, "status": "True", "reason": network, "message": "full",
            });
            Arc::new(NodeRecord::from_json(json!({
                "metadata": {"name": name, "creationTimestamp": created},
                "spec": {"taints": [{"key": taint, "effect": "NoSchedule"}]},
                "status": {"conditions": [condition]},
            })))
        };
        let all = [
            node("lost", OLD, "other", "NoRouteCreated"),
            node(
                "joining",
                YOUNG,
                keys::UNINITIALIZED_TAINT,
                "NoRouteCreated",
            ),
            node("tainted", OLD, keys::UNINITIALIZED_TAINT, "NoRouteCreated"),
            node("stopped", OLD, keys::SHUTDOWN_TAINT, "CalicoIsDown"),
        ];
        let causes = [(Subject::Node("tainted".into()), "no machine".into())].into();
        let mut stuck = Vec::new();
        let counts = nodes(&all, &causes, now(), &mut stuck);
        assert_eq!(
            (counts.total, counts.uninitialized, counts.shut_down),
            (4, 2, 1)
        );
        assert_eq!(
            told(&stuck),
            [
                "node/tainted uninitialized: no machine",
                "node/lost unrouted: full"
            ]
        );
    }
}
