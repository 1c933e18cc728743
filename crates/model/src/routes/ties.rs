//! What ties a route to a Node of this cluster, present or departed.

use std::collections::HashMap;

use super::{NextHop, Route, RouteIntent, RouteNode, Target};
use crate::{IpFamily, Machine};

/// The Nodes, by the next hops that lead to their machines.
pub struct Ties<'a>(HashMap<String, Vec<&'a RouteNode>>);

impl<'a> Ties<'a> {
    /// Those of `intent`'s Nodes, the present ones first.
    pub fn new(intent: &'a RouteIntent) -> Self {
        let mut by_hop = HashMap::<_, Vec<_>>::new();
        let departed = intent
            .departed
            .iter()
            .filter(|it| it.own_machine().is_some());
        for node in intent.nodes.iter().chain(departed) {
            for key in node.hop_keys() {
                by_hop.entry(key).or_default().push(node);
            }
        }
        Self(by_hop)
    }

    /// Whether `route` leads a Node's pod CIDR to the machine that this Node names.
    pub fn is_a_nodes(&self, route: &Route) -> bool {
        (self.behind(route).iter()).any(|node| node.pod_cidrs.contains(&route.destination))
    }

    /// Whether `route` leads to a machine that is a Node's own, and not merely named by one.
    pub fn is_familiar(&self, route: &Route) -> bool {
        (self.behind(route).iter()).any(|node| node.own_machine().is_some())
    }

    /// The Nodes that name the machine to which `route` leads.
    pub(super) fn behind(&self, route: &Route) -> &[&'a RouteNode] {
        let nodes = hop_key(&route.next_hop).and_then(|key| self.0.get(&key));
        nodes.map_or(&[], Vec::as_slice)
    }
}

impl RouteNode {
    /// Its machine, if that bears its name.
    pub(super) fn own_machine(&self) -> Option<&Machine> {
        match &self.target {
            Target::Machine(machine, _) if machine.bears_name(&self.name) => Some(machine),
            _ => None,
        }
    }

    /// Whether the name of `route` says that it was made for this Node.
    pub(super) fn is_named_in(&self, route: &Route) -> bool {
        match &route.named_for {
            Some(name) => name.eq_ignore_ascii_case(&self.name),
            None => {
                route.signed && (route.name.replace('-', "")).contains(&self.uid.replace('-', ""))
            }
        }
    }

    /// Whether `route` is for one of its pod CIDRs and was made for it, working or not.
    pub(super) fn has(&self, route: &Route) -> bool {
        let leads_here = || {
            hop_key(&route.next_hop).is_some_and(|key| self.hop_keys().contains(&key))
                || self.name.split('.').next() == Some(&route.next_hop.to_string())
        };
        self.pod_cidrs.contains(&route.destination.trunc())
            && (self.is_named_in(route) || (route.named_for.is_none() && leads_here()))
    }

    fn hop_keys(&self) -> Vec<String> {
        match &self.target {
            Target::Machine(machine, _) => {
                let ips = [IpFamily::V4, IpFamily::V6].map(|family| machine.internal_ip(family));
                let ips = ips.into_iter().flatten().map(|ip| ip.to_string());
                ips.chain([machine.provider_id.key()]).collect()
            }
            Target::Unknown { provider_id, .. } => provider_id.iter().map(|id| id.key()).collect(),
            Target::OtherAccount | Target::Elsewhere => Vec::new(),
        }
    }
}

fn hop_key(hop: &NextHop) -> Option<String> {
    match hop {
        NextHop::Machine(id) => Some(id.key()),
        NextHop::Address(ip) => Some(ip.to_string()),
        NextHop::LostMachine | NextHop::Local | NextHop::Other(_) => None,
    }
}
