//! What every simulated cloud can say of its load balancers, in words that fit all of them.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

/// The load balancers of one account.
pub trait Balancing {
    /// Every resource that load balancers make or edit, by a stable name, without etags and
    /// times. If it is equal before and after, nothing leaked.
    fn balancer_resources(&self) -> BTreeMap<String, Value>;

    /// What stands behind an IP or host name of a Service's status, if anything does.
    fn serving(&self, address: &str) -> Option<Serving>;
}

/// Where the traffic to one address goes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Serving {
    /// The ports on which it listens, whatever their protocol.
    pub ports: BTreeSet<u16>,
    /// The node names of the machines that get the traffic.
    pub backends: BTreeSet<String>,
}
