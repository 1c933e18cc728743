//! Adds our own latest writes to a listing of routes, so that no Node waits to see its own.

use std::collections::{HashMap, HashSet};

use ipnet::IpNet;
use kubemoor_model::routes::{NextHop, Route};
use parking_lot::Mutex;

use super::plan::{Step, to_instance};
use crate::unlisted::{LONGEST_LAG, Unlisted};

#[derive(PartialEq)]
struct Edit {
    from: Option<NextHop>,
    to: Option<NextHop>,
}

/// By table and destination.
pub(super) struct RouteWrites(Mutex<Unlisted<(String, IpNet), Edit>>);

impl Default for RouteWrites {
    fn default() -> Self {
        Self(Mutex::new(Unlisted::new(LONGEST_LAG)))
    }
}

impl RouteWrites {
    /// Takes in a step whose deletion, if it has one, was accepted.
    pub(super) fn record(&self, step: &Step, is_added: bool) {
        let (added, removed) = (step.add.as_ref().filter(|_| is_added), step.remove.as_ref());
        let edit = Edit {
            from: removed.map(|route| route.next_hop.clone()),
            to: added.map(|(_, hop)| to_instance(&hop.instance)),
        };
        if let Some(destination) = added.map(|it| it.0).or(removed.map(|it| it.destination)) {
            self.0
                .lock()
                .record((step.table.clone(), destination), edit);
        }
    }

    /// Brings the routes that are `listed` in `table` up to date.
    pub(super) fn complete(&self, table: &str, listed: &mut Vec<Route>) {
        let mut writes = self.0.lock();
        let hops: HashMap<_, _> =
            (listed.iter().map(|it| (it.destination, &it.next_hop))).collect();
        // Any hop but the one that we replaced is ours or someone's who wrote after us.
        let unlisted = writes.beyond(|(id, destination), edit| {
            let hop = hops.get(destination).copied();
            id == table && (hop == edit.to.as_ref() || hop.is_some() && hop != edit.from.as_ref())
        });
        let unlisted = Vec::from_iter(unlisted.into_iter().filter(|(key, _)| key.0 == table));
        let replaced: HashSet<_> = unlisted.iter().map(|(key, _)| key.1).collect();
        listed.retain(|it| !replaced.contains(&it.destination));
        for ((_, destination), edit) in unlisted {
            listed.extend(edit.to.clone().map(|next_hop| Route {
                name: String::new(),
                destination: *destination,
                next_hop,
                blackhole: false,
                named_for: None,
                signed: false,
            }));
        }
    }
}
