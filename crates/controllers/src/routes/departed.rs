//! The Nodes that had routes, kept for a while after their deletion as proof of whose those are.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::Duration,
};

use kubemoor_model::{
    RouteStatus, Subject,
    routes::{RouteNode, Target},
};
use parking_lot::Mutex;
use tokio::time::Instant;

/// Counted from the first read of the routes after the deletion, so it outlasts any outage.
const KEPT_FOR: Duration = Duration::from_secs(3600);
/// How long reads must show no route of a departed Node before it is forgotten. A read may be stale,
/// and a creation may land late.
const KEPT_WITHOUT_ROUTE: Duration = Duration::from_secs(600);

/// By UID, each Node that had its routes or was getting them.
#[derive(Default)]
pub(super) struct Departed(Mutex<HashMap<String, (RouteNode, Option<Absence>)>>);

struct Absence {
    since: Instant,
    /// Since when the plans have reported no route of it.
    without_route: Option<Instant>,
}

impl Departed {
    /// Takes in what a plan said of the `present` Nodes.
    pub(super) fn note(&self, present: &[RouteNode], reports: &BTreeMap<Subject, RouteStatus>) {
        let (mut known, uids) = (self.0.lock(), uids(present));
        for node in present {
            let status = reports.get(&Subject::Node(node.name.clone()));
            if matches!(node.target, Target::Machine(..))
                && matches!(status, Some(RouteStatus::Routed | RouteStatus::Waiting(_)))
            {
                known.insert(node.uid.clone(), (node.clone(), None));
            }
        }
        let now = Instant::now();
        known.retain(|uid, (node, absence)| {
            if uids.contains(uid) {
                return true;
            }
            let absence = absence.get_or_insert(Absence {
                since: now,
                without_route: None,
            });
            let has_route = reports.contains_key(&Subject::Node(node.name.clone()));
            absence.without_route = (!has_route).then(|| absence.without_route.unwrap_or(now));
            now < absence.since + KEPT_FOR
                && (absence.without_route).is_none_or(|since| now < since + KEPT_WITHOUT_ROUTE)
        });
    }

    /// Those that are not among the `present` ones, by name.
    pub(super) fn beside(&self, present: &[RouteNode]) -> Vec<RouteNode> {
        let (known, uids) = (self.0.lock(), uids(present));
        let gone = known.iter().filter(|(uid, _)| !uids.contains(uid));
        let mut nodes: Vec<_> = gone.map(|(_, (node, _))| node.clone()).collect();
        nodes.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        nodes
    }
}

fn uids(nodes: &[RouteNode]) -> HashSet<&String> {
    nodes.iter().map(|node| &node.uid).collect()
}

#[cfg(test)]
mod tests {
    use kubemoor_model::{Machine, Power, ProviderId};
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_node_is_kept_for_an_hour_only_while_it_has_a_route() {
        let node = |name: &str| RouteNode {
            name: name.into(),
            uid: name.into(),
            pod_cidrs: Vec::new(),
            target: Target::Machine(Machine::new(ProviderId::new(name)).into(), Power::Running),
        };
        let report = |name: &str, status| (Subject::Node(name.into()), status);
        let (departed, names) = (Departed::default(), ["clean", "stuck"]);
        let routed = names.map(|name| report(name, RouteStatus::Routed));
        departed.note(&names.map(node), &routed.into());

        let later = BTreeMap::from([report("stuck", RouteStatus::Leftover)]);
        for (pause, kept) in [
            (KEPT_FOR, &names[..]),
            (KEPT_WITHOUT_ROUTE / 2, &names),
            (KEPT_WITHOUT_ROUTE / 2, &["stuck"]),
            (KEPT_FOR - KEPT_WITHOUT_ROUTE, &[]),
        ] {
            advance(pause).await;
            departed.note(&[], &later);
            let gone = departed.beside(&[]);
            assert_eq!(Vec::from_iter(gone.iter().map(|it| &it.name)), kept);
        }
    }
}
