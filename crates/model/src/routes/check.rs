//! The last look at a route before it is made or removed. Plain on purpose, and apart from the
//! planner.

use ipnet::IpNet;

use super::{NextHop, Route, RouteIntent, RouteNode, Target};
use crate::{CidrIndex, IpFamily, address::is_private};

/// What the writes to one table are held against.
pub struct RouteCheck<'a> {
    intent: &'a RouteIntent,
    table: CidrIndex<&'a Route>,
    blocks: CidrIndex<Block<'a>>,
    /// The Nodes, by the addresses of their machines.
    addresses: CidrIndex<&'a RouteNode>,
}

/// A pod CIDR, and its Node's place in the order of age.
#[derive(Clone, Copy)]
struct Block<'a> {
    seniority: usize,
    node: &'a RouteNode,
    cidr: IpNet,
}

impl<'a> RouteCheck<'a> {
    /// The check for writes to `table`, as it was read.
    pub fn new(intent: &'a RouteIntent, table: &'a [Route]) -> Self {
        let (mut blocks, mut addresses) = (Vec::new(), Vec::new());
        for node in &intent.nodes {
            for &cidr in &node.pod_cidrs {
                let seniority = blocks.len();
                blocks.push((
                    cidr,
                    Block {
                        seniority,
                        node,
                        cidr,
                    },
                ));
            }
            if let Target::Machine(machine, _) = &node.target {
                addresses.extend(machine.ips().map(|ip| (IpNet::from(ip), node)));
            }
        }
        Self {
            intent,
            table: table.iter().map(|it| (it.destination, it)).collect(),
            blocks: blocks.into_iter().collect(),
            addresses: addresses.into_iter().collect(),
        }
    }

    /// Says why a write must not be sent, if so. An overwritten route counts as both `removed` and
    /// `added`.
    pub fn check_write<'b>(
        &self,
        removed: &[Route],
        added: impl IntoIterator<Item = (IpNet, &'b NextHop)>,
    ) -> Result<(), String> {
        removed.iter().try_for_each(|route| self.removal(route))?;
        added.into_iter().try_for_each(|(to, hop)| {
            let fault = self.fault_of_new(to, hop, removed);
            fault.map_or(Ok(()), |fault| Err(format!("a route to {to} {fault}")))
        })
    }

    fn removal(&self, route: &Route) -> Result<(), String> {
        let to = route.destination.trunc();
        if matches!(route.next_hop, NextHop::Other(_) | NextHop::Local) {
            let what = &route.next_hop;
            return Err(format!("the route to {to} leads to {what}, not a machine"));
        }
        if self.is_too_wide(to) && (route.signed || self.is_proven(route)) {
            return Ok(());
        }
        if !self.is_inside(to) && !self.is_proven(route) {
            return Err(format!(
                "the route to {to} is not inside the cluster CIDR, and nothing shows that it is ours"
            ));
        }
        let mut blocks = self.blocks_meeting(to);
        match blocks.find(|block| self.may_serve(route, block.node) && !self.is_forfeit(*block)) {
            Some(block) => Err(format!(
                "the route to {to} may serve Node {}",
                block.node.name
            )),
            None => Ok(()),
        }
    }

    fn fault_of_new(&self, to: IpNet, hop: &NextHop, removed: &[Route]) -> Option<String> {
        let mut blocks = self.blocks_meeting(to);
        let Some(own) = blocks.find(|block| block.cidr == to && leads_to(hop, to, block.node))
        else {
            return Some(format!(
                "would lead to {hop}, whose Node has no such pod CIDR"
            ));
        };
        if let Some(fault) = self.fault_of_block(own) {
            return Some(fault);
        }
        let mut holders = self.addresses.overlapping(to);
        if holders.any(|node| std::ptr::eq(*node, own.node) || !self.is_inside(to)) {
            return Some("would hold the address of a Node's machine".to_owned());
        }
        let is_private_too =
            |cidr: &IpNet| cidr.addr().is_ipv4() == to.addr().is_ipv4() && is_private(cidr.addr());
        let cluster = &self.intent.cluster_cidrs;
        if !self.is_inside(to) && !is_private(to.addr()) && cluster.iter().any(is_private_too) {
            return Some("would take public addresses".to_owned());
        }
        let mut others = self
            .blocks_meeting(to)
            .filter(|it| !is_same_machine(it.node, own.node));
        if let Some(other) = others.find(|it| self.outranks(*it, own) && !self.is_forfeit(*it)) {
            return Some(format!(
                "would overlap the pod CIDR of Node {}",
                other.node.name
            ));
        }
        let mut routes = self.table.overlapping(to);
        let taken = routes.find(|it| self.would_take_from(it, to) && !removed.contains(it))?;
        Some(format!(
            "would overlap the one that leads {} to {}",
            taken.destination, taken.next_hop
        ))
    }

    fn would_take_from(&self, route: &Route, to: IpNet) -> bool {
        let (theirs, inside) = (route.destination.trunc(), self.is_inside(to));
        match route.next_hop {
            NextHop::Local => true,
            NextHop::Other(_) if theirs == to => true,
            NextHop::Other(_) if to.contains(&theirs) => !inside || is_large(to),
            NextHop::Other(_) => {
                theirs.prefix_len() > 12
                    && !(inside && is_large(theirs))
                    && !(self.intent.cluster_cidrs.iter()).any(|cidr| theirs.contains(cidr))
            }
            _ => theirs == to && !self.is_inside(to) && self.removal(route).is_err(),
        }
    }

    fn is_inside(&self, to: IpNet) -> bool {
        (self.intent.cluster_cidrs.iter()).any(|cidr| cidr.contains(&to))
    }

    fn is_too_wide(&self, to: IpNet) -> bool {
        let cluster = &self.intent.cluster_cidrs;
        if cluster.contains(&to) {
            return is_large(to) && self.intent.nodes.len() != 1;
        }
        let limit = if to.addr().is_ipv4() { 16 } else { 48 };
        cluster.iter().any(|cidr| to.contains(cidr))
            || (!self.is_inside(to) && to.prefix_len() < limit)
    }

    fn blocks_meeting(&self, to: IpNet) -> impl Iterator<Item = Block<'a>> {
        self.blocks.overlapping(to).copied()
    }

    /// What is wrong with the block, whoever else has one.
    fn fault_of_block(&self, Block { node, cidr, .. }: Block) -> Option<String> {
        if self.is_too_wide(cidr) {
            return Some("would be too wide for one Node".to_owned());
        }
        let mut routes = self.table.overlapping(cidr);
        if !self.is_inside(cidr) && routes.any(|it| it.next_hop == NextHop::Local) {
            return Some("would overlap the Nodes' own network".to_owned());
        }
        let mut holders = self.addresses.overlapping(cidr);
        let held = holders.find(|it| it.name != node.name && is_on_its_own_machine(it))?;
        Some(format!("would hold an address of Node {}", held.name))
    }

    fn is_forfeit(&self, block: Block) -> bool {
        let beats_it =
            |other: Block| self.outranks(other, block) && self.fault_of_block(other).is_none();
        self.fault_of_block(block).is_some() || self.blocks_meeting(block.cidr).any(beats_it)
    }

    fn outranks(&self, one: Block, other: Block) -> bool {
        let rank = |block: Block| {
            let mut routes = self
                .table
                .overlapping(block.cidr)
                .filter(|it| it.destination.trunc() == block.cidr);
            (
                !routes.any(|route| was_made_for(route, block.node)),
                block.seniority,
            )
        };
        rank(one) < rank(other)
    }

    /// Whether it shows that this cluster made the route, wherever its destination is.
    fn is_proven(&self, route: &Route) -> bool {
        let (to, departed) = (route.destination, &self.intent.departed);
        let had_it = |node: &RouteNode| node.pod_cidrs.contains(&to);
        let reaches =
            |node: &RouteNode| is_on_its_own_machine(node) && leads_to(&route.next_hop, to, node);
        let mut nodes = self.intent.nodes.iter().chain(departed);
        if route.signed {
            return nodes.any(|node| (had_it(node) && names(route, node)) || reaches(node));
        }
        route.name.is_empty()
            && (nodes.any(|node| had_it(node) && reaches(node))
                || (route.next_hop == NextHop::LostMachine && departed.iter().any(had_it)))
    }

    fn may_serve(&self, route: &Route, node: &RouteNode) -> bool {
        let to = route.destination.trunc();
        if matches!(node.target, Target::Machine(..)) {
            return node.pod_cidrs.contains(&to)
                && !route.blackhole
                && (route.named_for.is_none() || names(route, node))
                && leads_to(&route.next_hop, to, node);
        }
        let is_its = |node: &RouteNode| node.pod_cidrs.contains(&to) && was_made_for(route, node);
        let was_left = (self.intent.departed.iter()).any(|it| it.name != node.name && is_its(it));
        let is_anothers = (was_left && !is_its(node))
            || (node.target == Target::OtherAccount && was_anothers(route, node));
        !is_anothers
    }
}

/// Wider than a Node's block is by default.
fn is_large(cidr: IpNet) -> bool {
    cidr.prefix_len() < if cidr.addr().is_ipv4() { 24 } else { 64 }
}

fn is_on_its_own_machine(node: &RouteNode) -> bool {
    matches!(&node.target, Target::Machine(machine, _) if machine.bears_name(&node.name))
}

fn is_same_machine(one: &RouteNode, other: &RouteNode) -> bool {
    matches!(
        (&one.target, &other.target),
        (Target::Machine(a, _), Target::Machine(b, _)) if a.provider_id == b.provider_id
    )
}

fn leads_to(hop: &NextHop, to: IpNet, node: &RouteNode) -> bool {
    match (hop, &node.target) {
        (NextHop::Machine(id), Target::Machine(it, _)) => id.names_same_machine(&it.provider_id),
        (NextHop::Address(ip), Target::Machine(it, _)) => {
            it.internal_ip(IpFamily::of(to.addr())) == Some(*ip)
        }
        _ => false,
    }
}

fn names(route: &Route, node: &RouteNode) -> bool {
    let bare = |text: &str| text.replace('-', "");
    match &route.named_for {
        Some(name) => name.eq_ignore_ascii_case(&node.name),
        None => route.signed && bare(&route.name).contains(&bare(&node.uid)),
    }
}

fn was_made_for(route: &Route, node: &RouteNode) -> bool {
    let is_named_machine = match (&route.next_hop, &node.target) {
        (
            NextHop::Machine(id),
            Target::Unknown {
                provider_id: Some(its),
                ..
            },
        ) => id.names_same_machine(its),
        (hop, _) => leads_to(hop, route.destination, node),
    };
    let is_namesake = node.name.split('.').next() == Some(&route.next_hop.to_string());
    names(route, node) || (route.named_for.is_none() && (is_named_machine || is_namesake))
}

/// Whether a controller made the route for another Node than this one.
fn was_anothers(route: &Route, node: &RouteNode) -> bool {
    if let Some(name) = &route.named_for {
        return !name.eq_ignore_ascii_case(&node.name);
    }
    let NextHop::Machine(id) = &route.next_hop else {
        return route.next_hop == NextHop::LostMachine;
    };
    let host = node.name.split('.').next().unwrap_or_default();
    let names_it = id.as_str().ends_with(&format!("/{host}")) || route.name.ends_with(&node.uid);
    !route.name.is_empty() && !names_it
}
