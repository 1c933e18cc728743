//! What keeps a block that stands from getting a new route. None of it removes one that exists.

use ipnet::IpNet;

use super::{
    NextHop, Route, RouteIntent, RouteNode, Target,
    standing::{is_node_sized, overlap},
};
use crate::address::is_private;

/// A route this wide is meant for whatever has no route of its own.
const CATCH_ALL_PREFIX: u8 = 12;

/// Why a route for `node`'s `block` would take traffic that is another's, if it would.
/// `theirs` are the routes that overlap it and are not ours to change.
pub(super) fn find<'a>(
    intent: &RouteIntent,
    node: &RouteNode,
    block: IpNet,
    mut theirs: impl Iterator<Item = &'a Route>,
) -> Option<String> {
    if let Some(route) = theirs.find(|route| is_in_the_way(route, block, intent)) {
        return Some(format!(
            "a route that is not kubemoor's to change already leads {} to {}",
            route.destination, route.next_hop
        ));
    }
    let inside = intent.covers(block);
    // Inside the cluster CIDR, a Node could shut out another by naming a machine in another network.
    let others = if inside { &[] } else { &intent.nodes[..] };
    let mut ips = (others.iter().chain([node])).flat_map(|node| match &node.target {
        Target::Machine(machine, _) => Vec::from_iter(machine.ips()),
        _ => Vec::new(),
    });
    let is_kept_private = |range: &IpNet| {
        range.addr().is_ipv4() == block.addr().is_ipv4() && is_private(range.addr())
    };
    let fault = if let Some(ip) = ips.find(|ip| block.contains(ip)) {
        format!("holds {ip}, the address of a Node's machine")
    } else if intent.cluster_cidrs.contains(&block) && !is_node_sized(block) {
        "contains the cluster CIDR".to_owned()
    } else if !inside
        && !is_private(block.addr())
        && intent.cluster_cidrs.iter().any(is_kept_private)
    {
        "is outside the cluster CIDR, and its addresses are not private ones".to_owned()
    } else {
        return None;
    };
    Some(format!("its pod CIDR {block} {fault}"))
}

fn is_in_the_way(route: &Route, block: IpNet, intent: &RouteIntent) -> bool {
    let (to, inside) = (route.destination.trunc(), intent.covers(block));
    if to == block || route.next_hop == NextHop::Local {
        return overlap(to, block);
    }
    if block.contains(&to) {
        // The narrower route keeps its traffic, and an allocator can't know of it.
        return !(inside && is_node_sized(block));
    }
    let is_a_supernet = to.prefix_len() <= CATCH_ALL_PREFIX
        || intent.cluster_cidrs.iter().any(|range| to.contains(range))
        || (inside && !is_node_sized(to));
    !is_a_supernet
}
