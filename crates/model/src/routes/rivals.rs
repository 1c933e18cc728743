//! Routes that another controller keeps putting back.
//!
//! Another cluster's route can look just like a stale one of ours. But a stale one stays deleted.

use std::collections::{HashMap, HashSet};

use ipnet::IpNet;
use parking_lot::Mutex;

use super::{NextHop, Route, Ties};

/// For how many reads a route that has gone is remembered.
const READS_REMEMBERED: u32 = 360;

/// What the reads of one table have shown of routes to machines that are no Node's.
#[derive(Default)]
pub struct Rivals(Mutex<HashMap<(String, IpNet, String), History>>);

#[derive(Default)]
struct History {
    reads_absent: u32,
    came_back: bool,
}

impl Rivals {
    /// Takes in a read, and marks each route that has come back as someone else's.
    pub fn mark(&self, routes: &mut [Route], ties: &Ties) {
        let (mut known, mut present) = (self.0.lock(), HashSet::new());
        for route in routes {
            if !matches!(route.next_hop, NextHop::Machine(_) | NextHop::Address(_)) {
                continue;
            }
            let hop = route.next_hop.to_string();
            let key = (route.name.clone(), route.destination, hop.clone());
            if ties.is_a_nodes(route) || ties.is_familiar(route) {
                known.remove(&key);
                continue;
            }
            let history = known.entry(key.clone()).or_default();
            history.came_back |= std::mem::take(&mut history.reads_absent) > 0;
            if history.came_back && !route.blackhole {
                route.next_hop =
                    NextHop::Other(format!("{hop}, where someone else keeps putting it"));
            }
            present.insert(key);
        }
        known.retain(|key, history| {
            history.reads_absent += u32::from(!present.contains(key));
            history.reads_absent <= READS_REMEMBERED
        });
    }
}
