//! The last look at a route before it is removed. Plain on purpose, and apart from the planner.

use super::{NextHop, Route, RouteIntent, RouteNode, Target};
use crate::IpFamily;

impl RouteIntent {
    /// Says why one of `routes` must not be removed or overwritten, if so.
    pub fn check_removals<'a>(
        &self,
        routes: impl IntoIterator<Item = &'a Route>,
    ) -> Result<(), String> {
        (routes.into_iter()).try_for_each(|route| self.check_removal(route))
    }

    pub(super) fn check_removal(&self, route: &Route) -> Result<(), String> {
        let to = route.destination;
        if !self.cluster_cidrs.iter().any(|cidr| cidr.contains(&to)) {
            return Err(format!("the route to {to} is not inside the cluster CIDR"));
        }
        if let NextHop::Other(what) = &route.next_hop {
            return Err(format!("the route to {to} leads to {what}, not a machine"));
        }
        match self.nodes.iter().find(|node| may_serve(route, node)) {
            Some(node) => Err(format!("the route to {to} may serve Node {}", node.name)),
            None => Ok(()),
        }
    }
}

fn may_serve(route: &Route, node: &RouteNode) -> bool {
    let to = route.destination.trunc();
    let Target::Machine(machine, _) = &node.target else {
        return (node.pod_cidrs.iter()).any(|cidr| cidr.contains(&to) || to.contains(cidr))
            && !(node.target == Target::OtherAccount && was_anothers(route, node));
    };
    node.pod_cidrs.contains(&to)
        && !route.blackhole
        && (route.named_for.as_ref()).is_none_or(|name| name.eq_ignore_ascii_case(&node.name))
        && match &route.next_hop {
            NextHop::Machine(id) => id.names_same_machine(&machine.provider_id),
            NextHop::Address(ip) => machine.internal_ip(IpFamily::of(to.addr())) == Some(*ip),
            NextHop::LostMachine | NextHop::Other(_) => false,
        }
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
