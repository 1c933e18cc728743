//! The one rule for which Nodes are added to a load balancer, kept in it and removed from it.

use std::{borrow::Cow, collections::HashSet, net::IpAddr, sync::Arc};

use crate::{ProviderId, labels::Pairs};

/// A Node, as load balancers see it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BackendNode {
    /// Its name.
    pub name: Arc<str>,
    /// Its provider ID, once it has one.
    pub provider_id: Option<ProviderId>,
    /// Its labels.
    pub labels: Pairs,
    /// Its `InternalIP` addresses, in order.
    pub internal_ips: Vec<IpAddr>,
    /// Why it joins no load balancer of this account, if so.
    pub exclusion: Option<Exclusion>,
}

/// Why a Node joins no load balancer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exclusion {
    /// It has the exclusion label, old or new.
    Labelled,
    /// It is being deleted.
    Deleting,
    /// The autoscaler is draining it. It stays where it is, so that its connections can end.
    Draining,
    /// It is unmanaged, foreign, or in another of our accounts.
    Elsewhere,
    /// A write that added it has failed, so it waits while the others join.
    HeldBack,
}

/// Why a Node is not simply added, as a sentence about the Node.
pub type Reason = Cow<'static, str>;

/// What is done about a Node in one load balancer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Membership {
    /// It is added, unless it is a member already.
    Add,
    /// It is neither added nor removed.
    Keep(Reason),
    /// It should get traffic, but can't be added. The Service's owner is told.
    Blocked(Reason),
    /// It is removed, if it is a member.
    Remove(Reason),
}

impl Membership {
    /// The membership of a Node that a cloud can't name.
    pub const UNIDENTIFIED: Self = Self::Keep(Cow::Borrowed("it has no provider ID"));

    /// Combines a Node's exclusion with what its cloud's own rule says of it.
    pub fn of(node: &BackendNode, cloud_rule: impl FnOnce() -> Self) -> Self {
        let why = match node.exclusion {
            None => return cloud_rule(),
            Some(Exclusion::Draining) => match cloud_rule() {
                Self::Remove(why) => why,
                _ => return Self::Keep("the autoscaler is draining it".into()),
            },
            Some(Exclusion::HeldBack) => match cloud_rule() {
                Self::Add => return Self::Keep("a write that added it has failed".into()),
                other => return other,
            },
            Some(Exclusion::Labelled) => {
                "it has the label that excludes it from load balancers".into()
            }
            Some(Exclusion::Deleting) => "it is about to be deleted".into(),
            Some(Exclusion::Elsewhere) => "it is unmanaged, foreign or in another account".into(),
        };
        Self::Remove(why)
    }

    /// Whether a member stays one.
    pub fn stays(&self) -> bool {
        !matches!(self, Self::Remove(_))
    }

    /// Why the Node is not simply added.
    pub fn reason(&self) -> Option<&str> {
        match self {
            Self::Add => None,
            Self::Keep(why) | Self::Blocked(why) | Self::Remove(why) => Some(why),
        }
    }
}

/// One Node's place in one load balancer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backend {
    /// What is done about it.
    pub membership: Membership,
    /// The read shows that the load balancer sends it traffic.
    pub is_member: bool,
}

/// Every Node's place in one load balancer. A planner writes membership from this alone, notes in
/// it what the read showed, and returns it in its report.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Backends {
    nodes: Arc<[BackendNode]>,
    places: Vec<Backend>,
}

impl Backends {
    /// Decides for each of `nodes`. None counts as a member yet.
    pub fn decide(
        nodes: &Arc<[BackendNode]>,
        cloud_rule: impl Fn(&BackendNode) -> Membership,
    ) -> Self {
        let place = |node| Backend {
            membership: Membership::of(node, || cloud_rule(node)),
            is_member: false,
        };
        let mut backends = Self {
            nodes: nodes.clone(),
            places: nodes.iter().map(place).collect(),
        };
        backends.keep_shared_machines();
        backends
    }

    /// A stale or lying Node that names a live Node's machine must not take it out.
    fn keep_shared_machines(&mut self) {
        let machine = |node: &BackendNode| node.provider_id.as_ref().map(ProviderId::key);
        let removed = self.iter().filter(|(_, place)| !place.membership.stays());
        let removed: HashSet<_> = removed.filter_map(|(node, _)| machine(node)).collect();
        let staying = self
            .iter()
            .filter(|(_, place)| !removed.is_empty() && place.membership.stays());
        let shared = staying.filter_map(|(node, _)| machine(node));
        let shared: HashSet<_> = shared.filter(|key| removed.contains(key)).collect();
        for (node, place) in self
            .iter_mut()
            .filter(|(_, place)| !place.membership.stays())
        {
            if machine(node).is_some_and(|key| shared.contains(&key)) {
                place.membership = Membership::Keep("another Node has the same machine".into());
            }
        }
    }

    /// Each Node with its place.
    pub fn iter(&self) -> impl Iterator<Item = (&BackendNode, &Backend)> {
        self.nodes.iter().zip(&self.places)
    }

    /// Each Node with its place, to note who is a member and who is blocked.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&BackendNode, &mut Backend)> {
        self.nodes.iter().zip(&mut self.places)
    }

    /// The Nodes that get traffic.
    pub fn members(&self) -> impl Iterator<Item = &BackendNode> {
        (self.iter()).filter_map(|(node, place)| place.is_member.then_some(node))
    }
}
