//! Which pod CIDRs count. A kubelet chooses its own when it registers, so none is taken on trust.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
};

use ipnet::IpNet;

use super::{NextHop, Route, RouteIntent, RouteNode};
use crate::CidrSet;

/// The blocks that stand, no two of which overlap, and those that don't.
#[derive(Default)]
pub(super) struct Standing<'a> {
    pub(super) holders: BTreeMap<IpNet, &'a RouteNode>,
    /// A Node, its block, and why that doesn't stand.
    pub(super) void: Vec<(&'a RouteNode, IpNet, String)>,
}

impl<'a> Standing<'a> {
    pub(super) fn new(routes: &[Route], intent: &'a RouteIntent) -> Self {
        let mut by_destination = HashMap::<_, Vec<_>>::new();
        for route in routes {
            (by_destination.entry(route.destination.trunc()).or_default()).push(route);
        }
        let local = routes.iter().filter(|it| it.next_hop == NextHop::Local);
        let networks: CidrSet = local.map(|route| route.destination).collect();
        let mut addresses = BTreeMap::<IpAddr, &RouteNode>::new();
        let mut claims = Vec::new();
        for node in &intent.nodes {
            let ips = node.own_machine().into_iter().flat_map(|it| it.ips());
            addresses.extend(ips.map(|ip| (ip, node)));
            claims.extend(node.pod_cidrs.iter().map(|block| (node, *block)));
        }
        // Whoever has the route keeps it, or two Nodes would take turns. The sort is stable.
        claims.sort_by_cached_key(|(node, block)| {
            !(by_destination.get(block).into_iter().flatten()).any(|route| node.has(route))
        });
        let (mut standing, mut taken) = (Self::default(), CidrSet::default());
        for (node, block) in claims {
            let mut inside = addresses.range(block.network()..=block.broadcast());
            let rival = (taken.overlap(block)).and_then(|it| standing.holders.get_key_value(&it));
            let network = networks.overlap(block).filter(|_| !intent.covers(block));
            let fault = if let Some(excess) = excess(block, intent) {
                excess
            } else if let Some((ip, other)) = inside.find(|(_, other)| other.name != node.name) {
                format!("holds {ip}, the address of Node {}", other.name)
            } else if let Some(network) = network {
                format!("overlaps the Nodes' own network, {network}")
            } else if let Some((theirs, other)) = rival {
                format!("overlaps {theirs} of Node {}", other.name)
            } else {
                taken.insert(block);
                standing.holders.insert(block, node);
                continue;
            };
            (standing.void).push((node, block, format!("its pod CIDR {block} {fault}")));
        }
        standing
    }
}

/// Why `block` is too wide to be any Node's, if it is.
pub(super) fn excess(block: IpNet, intent: &RouteIntent) -> Option<String> {
    // A cluster of one Node may give it all that there is.
    let may_be_all = is_node_sized(block) || intent.nodes.len() == 1;
    let is_swallowed = |range: &&IpNet| block.contains(*range) && !(may_be_all && block == **range);
    if let Some(range) = intent.cluster_cidrs.iter().find(is_swallowed) {
        return Some(format!("contains the cluster CIDR {range}"));
    }
    let widest = if block.addr().is_ipv4() { 16 } else { 48 };
    (!intent.covers(block) && block.prefix_len() < widest)
        .then(|| format!("is outside the cluster CIDR and wider than a /{widest}"))
}

/// Whether it is no wider than the block that Kubernetes gives a Node by default.
pub(super) fn is_node_sized(block: IpNet) -> bool {
    block.prefix_len() >= if block.addr().is_ipv4() { 24 } else { 64 }
}

pub(super) fn overlap(a: IpNet, b: IpNet) -> bool {
    a.contains(&b) || b.contains(&a)
}
