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

/// By UID, each Node that had its routes or was getting them, and since when it has been missed.
#[derive(Default)]
pub(super) struct Departed(Mutex<HashMap<String, (RouteNode, Option<Instant>)>>);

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
        known.retain(|uid, (_, missed)| {
            uids.contains(uid) || missed.get_or_insert_with(Instant::now).elapsed() < KEPT_FOR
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
