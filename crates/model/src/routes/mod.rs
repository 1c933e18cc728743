//! Routes to pod CIDRs, in terms that fit every cloud.
//!
//! A cloud translates its table into [`Route`]s, calls [`decide`], and translates the
//! [`RouteEdit`]s into writes.

mod check;
mod decide;
mod obstacle;
mod rivals;
mod standing;
#[cfg(test)]
mod tests;
mod ties;

use std::{collections::BTreeMap, fmt, net::IpAddr, sync::Arc};

use ipnet::IpNet;

pub use self::{check::RouteCheck, decide::decide, rivals::Rivals, ties::Ties};

use crate::{Action, Change, Difference, Intent, Machine, Power, ProviderId, Subject};

/// The routes that the cluster wants in one account.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RouteIntent {
    /// `--cluster-name`.
    pub cluster_name: String,
    /// `--cluster-cidr`. A route outside these is removed only on proof that it was made for a Node.
    pub cluster_cidrs: Vec<IpNet>,
    /// Every Node of the cluster, whoever manages it. The older come first.
    pub nodes: Vec<RouteNode>,
    /// The Nodes that had their routes and have lately been deleted, as they last were.
    pub departed: Vec<RouteNode>,
}

impl RouteIntent {
    /// Whether `cidr` lies wholly inside the cluster CIDR.
    pub fn covers(&self, cidr: IpNet) -> bool {
        self.cluster_cidrs.iter().any(|range| range.contains(&cidr))
    }
}

/// A Node, as far as routes go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RouteNode {
    /// Its name.
    pub name: String,
    /// Its UID.
    pub uid: String,
    /// Its `spec.podCIDRs`, without host bits. May be empty.
    pub pod_cidrs: Vec<IpNet>,
    /// Where they should lead.
    pub target: Target,
}

/// Where a Node's pod CIDRs should lead.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// To this machine of the account, as the cloud describes it, addresses included.
    Machine(Arc<Machine>, Power),
    /// The Node could not be placed or looked up, so nothing of its is touched.
    Unknown {
        /// The machine that the Node names.
        provider_id: Option<ProviderId>,
        /// What is missing or failed.
        cause: String,
    },
    /// The Node is in another of our accounts, and is routed there.
    OtherAccount,
    /// The Node is unmanaged or foreign: someone else routes it.
    Elsewhere,
}

/// One route of a cloud's table. Those whose destination is no CIDR are left out of the view.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// The cloud's handle for it: its name, or empty where the destination identifies it. A named
    /// route to a [`NextHop::Machine`] is named as this cluster's.
    pub name: String,
    /// What it routes.
    pub destination: IpNet,
    /// Where to.
    pub next_hop: NextHop,
    /// The cloud says that it drops its traffic.
    pub blackhole: bool,
    /// The Node in its name, where upstream matches routes to Nodes by that (Azure).
    pub named_for: Option<String>,
    /// Its name is one that only a route controller gives, though perhaps another cluster's.
    pub signed: bool,
}

/// Where a [`Route`] leads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NextHop {
    /// To a machine, by its identity.
    Machine(ProviderId),
    /// To a machine, by its address.
    Address(IpAddr),
    /// To a machine that the cloud no longer names.
    LostMachine,
    /// Nowhere: the destination is the network that the Nodes are in.
    Local,
    /// To a gateway or a peering, or the route is marked as someone else's. Says which.
    Other(String),
}

impl fmt::Display for NextHop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Machine(id) => f.write_str(id.as_str().rsplit('/').next().unwrap_or_default()),
            Self::Address(ip) => ip.fmt(f),
            Self::LostMachine => f.write_str("a machine that is gone"),
            Self::Local => f.write_str("the Nodes' own network"),
            Self::Other(what) => f.write_str(what),
        }
    }
}

/// How a cloud's routes name their next hop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HopStyle {
    /// As [`NextHop::Machine`].
    Machine,
    /// As [`NextHop::Address`]: the machine's first internal IP of the destination's family.
    Address,
}

/// A route to make.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NewRoute {
    /// The Node's name.
    pub node_name: String,
    /// The Node's UID.
    pub node_uid: String,
    /// One of its pod CIDRs.
    pub destination: IpNet,
    /// Where it leads, in the cloud's [`HopStyle`].
    pub next_hop: NextHop,
}

/// A creation, a deletion or, with both parts, a repair of one destination.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RouteEdit {
    /// The route that goes.
    pub remove: Option<Route>,
    /// The route that comes.
    pub add: Option<NewRoute>,
    /// The Node that it is for, or was for.
    pub subject: Subject,
    /// Why.
    pub reason: String,
}

impl RouteEdit {
    /// Describes the edit, given the cloud's name for the route.
    pub fn change(&self, resource: impl Into<String>) -> Change {
        let old = self
            .remove
            .as_ref()
            .map(|route| (route.destination.to_string(), route.next_hop.to_string()));
        let new = self
            .add
            .as_ref()
            .map(|route| (route.destination.to_string(), route.next_hop.to_string()));
        let (old, new) = (old.unzip(), new.unzip());
        let differences = [
            Difference::of("destination", old.0, new.0),
            Difference::of("nextHop", old.1, new.1),
        ];
        Change {
            differences: differences.into_iter().flatten().collect(),
            action: match (&self.remove, &self.add) {
                (None, _) => Action::Create,
                (Some(_), Some(_)) => Action::Update,
                (Some(_), None) => Action::Delete,
            },
            resource: resource.into(),
            subject: self.subject.clone(),
            reason: self.reason.clone(),
        }
    }
}

/// What [`decide`] concludes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RouteDecision {
    /// Deletions first. No two touch the same route, and no two add the same destination.
    pub edits: Vec<RouteEdit>,
    /// Where each Node stands that has a pod CIDR and is not routed by someone else, and which of
    /// the departed ones have left a route.
    pub reports: BTreeMap<Subject, RouteStatus>,
}

/// Where a Node's routes stand.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RouteStatus {
    /// The cloud has all of them.
    Routed,
    /// One is missing, and should come by itself.
    Waiting(String),
    /// One is missing, and will not come until someone acts.
    Refused(String),
    /// Nothing can be said of them, so those that exist are left alone.
    Unknown(String),
    /// The Node has departed, and a route that may have been its own is still there.
    Leftover,
}

impl RouteStatus {
    /// Takes in a Node's status in one more table. It is routed only if it is so in all of them.
    pub fn merge(&mut self, other: Self) {
        let severity = |status: &Self| match status {
            Self::Routed => 0,
            Self::Leftover => 1,
            Self::Waiting(_) => 2,
            Self::Unknown(_) => 3,
            Self::Refused(_) => 4,
        };
        if severity(&other) > severity(self) {
            *self = other;
        }
    }
}

impl Intent for RouteIntent {
    type Report = RouteStatus;

    fn is_settled(status: &RouteStatus) -> bool {
        matches!(status, RouteStatus::Routed | RouteStatus::Leftover)
    }

    fn await_change(status: &mut RouteStatus, change: &Change) {
        *status = RouteStatus::Waiting(format!("{} is being written", change.resource));
    }
}
