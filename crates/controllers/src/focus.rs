//! Which objects the clouds are asked about. `explain` narrows this to what bears on one object.

use std::{collections::HashSet, sync::Arc};

use kubemoor_model::{CidrSet, Scope, Subject};

use crate::cluster::NodeRecord;

/// How many Services' own load balancers are read to explain a Node. Each takes calls of its own.
const SERVICES_FOR_A_NODE: usize = 10;

/// The part of the cluster that a pass attends to. Planners still see all Nodes and Services.
pub(crate) enum Focus {
    Everything,
    Node {
        /// The Node, and those whose pod CIDRs compete with its own for a route.
        names: HashSet<Arc<str>>,
        all_services: bool,
    },
    Service(Subject),
}

impl Focus {
    pub(crate) fn on(subject: &Subject, nodes: &[Arc<NodeRecord>], all_services: bool) -> Self {
        let Subject::Node(name) = subject else {
            return Self::Service(subject.clone());
        };
        let own = nodes.iter().find(|node| *node.name == **name);
        let own = CidrSet::from_iter(own.iter().flat_map(|node| &node.pod_cidrs).copied());
        let competes =
            |node: &NodeRecord| (node.pod_cidrs.iter()).any(|it| own.overlap(*it).is_some());
        let names = nodes.iter().filter(|it| *it.name == **name || competes(it));
        Self::Node {
            names: names.map(|node| node.name.clone()).collect(),
            all_services,
        }
    }

    /// Whether the Node controllers read `node`'s machine.
    pub(crate) fn includes(&self, node: &NodeRecord) -> bool {
        match self {
            Self::Everything => true,
            Self::Node { names, .. } => names.contains(&node.name),
            // Initialising or deleting a Node changes the Service's backends.
            Self::Service(_) => node.is_uninitialized() || !node.ready,
        }
    }

    /// Whether pod CIDRs, routes, tags and certificates matter.
    pub(crate) fn is_on_nodes(&self) -> bool {
        !matches!(self, Self::Service(_))
    }

    /// Splits an account's load balancer scopes into those to read and those to leave unread.
    pub(crate) fn split(&self, scopes: Vec<Scope>) -> (Vec<Scope>, Vec<Scope>) {
        let mut room = 0..SERVICES_FOR_A_NODE;
        let is_read = |scope: &Scope| match (self, scope.service()) {
            (Self::Everything, _) | (_, None) => true,
            (Self::Node { all_services, .. }, Some(_)) => *all_services || room.next().is_some(),
            (Self::Service(subject), Some(own)) => own == subject,
        };
        scopes.into_iter().partition(is_read)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_node_brings_in_those_whose_pod_cidrs_overlap_its_own() {
        let cidrs = [
            ("a", "10.0.1.0/24"),
            ("wider", "10.0.0.0/16"),
            ("narrower", "10.0.1.128/25"),
            ("apart", "10.0.2.0/24"),
        ];
        let nodes = cidrs.map(|(name, cidr)| {
            let node = json!({"metadata": {"name": name}, "spec": {"podCIDRs": [cidr]}});
            Arc::new(NodeRecord::from_json(node))
        });
        let focus = Focus::on(&Subject::Node("a".into()), &nodes, false);
        assert_eq!(
            nodes.map(|it| focus.includes(&it)),
            [true, true, true, false]
        );
    }
}
