//! Which routes to create, repair, delete or leave.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use ipnet::IpNet;

use super::{
    HopStyle, NewRoute, NextHop, Route, RouteDecision, RouteEdit, RouteIntent, RouteNode, Target,
    Ties, obstacle,
    standing::{Standing, excess},
};
use crate::{CidrIndex, IpFamily, Machine, Power, RouteStatus, Subject};

/// Compares a table's `routes` with `intent`. No edit is for a `held` subject.
///
/// A route is ours only if it leads to a machine, lies inside the cluster CIDR or was provably made
/// for a Node, and can't be serving a Node that is someone else's or could not be looked up.
pub fn decide(
    routes: &[Route],
    style: HopStyle,
    intent: &RouteIntent,
    held: &BTreeSet<Subject>,
) -> RouteDecision {
    let standing = Standing::new(routes, intent);
    let mut planner = Planner::new(routes, intent, &standing, style);
    for node in intent.nodes.iter().filter(|n| !n.pod_cidrs.is_empty()) {
        match &node.target {
            Target::Machine(..) => planner.record(node, RouteStatus::Routed),
            Target::Unknown { cause, .. } => {
                planner.record(node, RouteStatus::Unknown(cause.clone()))
            }
            Target::OtherAccount | Target::Elsewhere => {}
        }
    }
    for (node, _, why) in &standing.void {
        if matches!(node.target, Target::Machine(..)) {
            planner.record(node, RouteStatus::Refused(why.clone()));
        }
    }
    let blocks = standing.holders.keys().map(|block| (*block, Vec::new()));
    let mut destinations: BTreeMap<IpNet, Vec<&Route>> = blocks.collect();
    for route in routes {
        (destinations.entry(route.destination.trunc()).or_default()).push(route);
    }
    for (destination, present) in &destinations {
        match standing
            .holders
            .get(destination)
            .map(|it| (*it, &it.target))
        {
            Some((node, Target::Machine(machine, power))) => {
                let power = *power;
                planner.settle(
                    *destination,
                    present,
                    &Claimant {
                        node,
                        machine,
                        power,
                    },
                );
            }
            _ => present.iter().for_each(|route| planner.delete_stale(route)),
        }
    }
    planner.report_leftovers(routes);
    let mut decision = planner.decision;
    decision.edits.retain(|edit| !held.contains(&edit.subject));
    decision.edits.sort_by_key(|edit| edit.add.is_some());
    decision
}

/// A Node that wants a route.
struct Claimant<'a> {
    node: &'a RouteNode,
    machine: &'a Machine,
    power: Power,
}

impl Claimant<'_> {
    fn next_hop(&self, style: HopStyle, destination: IpNet) -> Option<NextHop> {
        match style {
            HopStyle::Machine => Some(NextHop::Machine(self.machine.provider_id.clone())),
            HopStyle::Address => (self.machine)
                .internal_ip(IpFamily::of(destination.addr()))
                .map(NextHop::Address),
        }
    }

    fn is_led_to_by(&self, route: &Route) -> bool {
        match &route.next_hop {
            NextHop::Machine(id) => id.names_same_machine(&self.machine.provider_id),
            hop => self.next_hop(HopStyle::Address, route.destination).as_ref() == Some(hop),
        }
    }

    fn is_served_by(&self, route: &Route) -> bool {
        let named_for = route.named_for.as_ref();
        self.is_led_to_by(route)
            && !route.blackhole
            && named_for.is_none_or(|name| name.eq_ignore_ascii_case(&self.node.name))
    }
}

struct Planner<'a> {
    style: HopStyle,
    routes: CidrIndex<&'a Route>,
    intent: &'a RouteIntent,
    standing: &'a Standing<'a>,
    ties: Ties<'a>,
    /// The standing blocks of Nodes that are someone else's or could not be looked up.
    untouchable: CidrIndex<&'a RouteNode>,
    by_name: HashMap<&'a str, &'a RouteNode>,
    decision: RouteDecision,
}

impl<'a> Planner<'a> {
    fn new(
        routes: &'a [Route],
        intent: &'a RouteIntent,
        standing: &'a Standing<'a>,
        style: HopStyle,
    ) -> Self {
        Self {
            style,
            routes: routes.iter().map(|it| (it.destination, it)).collect(),
            intent,
            standing,
            ties: Ties::new(intent),
            untouchable: (standing.holders.iter())
                .filter(|(_, node)| !matches!(node.target, Target::Machine(..)))
                .map(|(block, node)| (*block, *node))
                .collect(),
            by_name: (intent.nodes.iter().map(|node| (node.name.as_str(), node))).collect(),
            decision: RouteDecision::default(),
        }
    }

    fn is_ours(&self, route: &Route) -> bool {
        let to = route.destination;
        if matches!(route.next_hop, NextHop::Other(_) | NextHop::Local) {
            return false;
        }
        // No cluster has a use for a pod route so wide.
        if excess(to, self.intent).is_some() && (route.signed || self.was_made_here(route)) {
            return true;
        }
        (self.intent.covers(to) || self.was_made_here(route))
            && (self.untouchable.overlapping(to)).all(|node| self.is_left_over(route, node))
    }

    /// Whether there is proof that a controller of this cluster made the route for a Node.
    ///
    /// That a Node names its destination and its machine is none: it could name a NAT instance's.
    fn was_made_here(&self, route: &Route) -> bool {
        let has_block = |node: &&RouteNode| node.pod_cidrs.contains(&route.destination);
        let behind = self.ties.behind(route).iter().copied();
        let mut owners = behind.filter(|node| node.own_machine().is_some());
        let mut departed = self.intent.departed.iter().filter(has_block);
        if route.signed {
            let mut nodes = self.intent.nodes.iter().filter(has_block).chain(departed);
            return owners.next().is_some() || nodes.any(|node| node.is_named_in(route));
        }
        route.name.is_empty()
            && (owners.any(|node| has_block(&node))
                || (route.next_hop == NextHop::LostMachine && departed.next().is_some()))
    }

    /// Whether the route is plainly not for `node`, which is another's and now has its destination.
    /// Left in place, it would swallow that Node's traffic.
    fn is_left_over(&self, route: &Route, node: &RouteNode) -> bool {
        let former = self.intent.departed.iter().find(|node| node.has(route));
        match (&route.named_for, &route.next_hop) {
            _ if former.is_some_and(|it| it.name != node.name) && !node.has(route) => true,
            _ if node.target != Target::OtherAccount => false,
            (Some(name), _) => !name.eq_ignore_ascii_case(&node.name),
            (None, NextHop::LostMachine) => true,
            (None, hop @ NextHop::Machine(_)) if !route.name.is_empty() => {
                let host = node.name.split('.').next();
                host != Some(&hop.to_string()) && !route.name.ends_with(&node.uid)
            }
            (None, _) => false,
        }
    }

    /// Reports the departed Nodes that a later plan may need as proof of whose a route is.
    fn report_leftovers(&mut self, routes: &[Route]) {
        let (mut destinations, mut reached) = (HashSet::new(), HashSet::new());
        for route in routes.iter().filter(|_| !self.intent.departed.is_empty()) {
            let to = route.destination.trunc();
            if !(self.standing.holders.get(&to)).is_some_and(|node| node.has(route)) {
                destinations.insert(to);
                reached.extend(self.ties.behind(route).iter().map(|node| &node.uid));
            }
        }
        for node in &self.intent.departed {
            let has_block = node.pod_cidrs.iter().any(|it| destinations.contains(it));
            if has_block || reached.contains(&node.uid) {
                let report = self
                    .decision
                    .reports
                    .entry(Subject::Node(node.name.clone()));
                report.or_insert(RouteStatus::Leftover);
            }
        }
    }

    /// Keeps the worst status of a Node's pod CIDRs.
    fn record(&mut self, node: &RouteNode, status: RouteStatus) {
        let subject = Subject::Node(node.name.clone());
        let reports = &mut self.decision.reports;
        if !matches!(reports.get(&subject), Some(RouteStatus::Refused(_))) {
            reports.insert(subject, status);
        }
    }

    fn settle(&mut self, destination: IpNet, present: &[&Route], claimant: &Claimant) {
        let name = &claimant.node.name;
        let mut wrong = present.to_vec();
        wrong.retain(|route| !claimant.is_served_by(route));
        if wrong.len() == present.len() {
            match self.next_hop_for(claimant, destination, present) {
                Ok(next_hop) => self.add(claimant, destination, next_hop, wrong.pop()),
                Err(status) => {
                    self.record(claimant.node, status);
                    // Even so, no route may lead the block to a Node that has lost it.
                    let void = &self.standing.void;
                    wrong.retain(|route| {
                        !claimant.is_led_to_by(route) && void.iter().any(|(it, ..)| it.has(route))
                    });
                }
            }
        }
        for route in wrong {
            if self.is_ours(route) {
                let reason = format!("a second route to {destination} misses Node {name}");
                self.delete(route, name.clone(), reason);
            }
        }
    }

    /// The next hop of the route that `claimant` lacks, or why none can be made now.
    fn next_hop_for(
        &self,
        claimant: &Claimant,
        destination: IpNet,
        present: &[&Route],
    ) -> Result<NextHop, RouteStatus> {
        let near = self.routes.overlapping(destination).copied();
        let theirs = near.filter(|route| !self.is_ours(route));
        if let Some(why) = obstacle::find(self.intent, claimant.node, destination, theirs) {
            return Err(RouteStatus::Refused(why));
        }
        // A route to a stopped machine is a blackhole until it starts; a new one would be too.
        let asleep = |route: &&Route| route.blackhole && claimant.is_led_to_by(route);
        if claimant.power == Power::Stopped && present.iter().any(asleep) {
            return Err(RouteStatus::Waiting("its machine is stopped".to_owned()));
        }
        claimant.next_hop(self.style, destination).ok_or_else(|| {
            let family = IpFamily::of(destination.addr());
            let why =
                format!("its machine has no private {family} address to lead {destination} to");
            match present {
                [] => RouteStatus::Refused(why),
                // The route that is there may well work.
                _ => RouteStatus::Unknown(why),
            }
        })
    }

    fn add(&mut self, to: &Claimant, destination: IpNet, next_hop: NextHop, old: Option<&Route>) {
        let reason = match old {
            None => format!("its pod CIDR {destination} has no route"),
            Some(old) if old.blackhole => format!("the route to {destination} is a blackhole"),
            Some(old) if to.is_led_to_by(old) => {
                format!("the route to {destination} is named for another Node")
            }
            Some(old) => format!(
                "the route to {destination} leads to {}, not {next_hop}",
                old.next_hop
            ),
        };
        self.record(to.node, RouteStatus::Waiting(reason.clone()));
        self.decision.edits.push(RouteEdit {
            remove: old.cloned(),
            add: Some(NewRoute {
                node_name: to.node.name.clone(),
                node_uid: to.node.uid.clone(),
                destination,
                next_hop,
            }),
            subject: Subject::Node(to.node.name.clone()),
            reason,
        });
    }

    fn delete_stale(&mut self, route: &Route) {
        if !self.is_ours(route) {
            return;
        }
        let to = route.destination;
        let mut void = self.standing.void.iter();
        if let Some((node, _, why)) = void.find(|(node, block, _)| *block == to && node.has(route))
        {
            return self.delete(route, node.name.clone(), why.clone());
        }
        let name = match (&route.named_for, self.ties.behind(route).first()) {
            (Some(name), _) => match self.by_name.get(name.to_ascii_lowercase().as_str()) {
                Some(node) if matches!(node.target, Target::Unknown { .. }) => return,
                Some(node) => node.name.clone(),
                None => name.clone(),
            },
            (None, Some(node)) => node.name.clone(),
            (None, None) if route.next_hop == NextHop::LostMachine => to.addr().to_string(),
            (None, None) => route.next_hop.to_string(),
        };
        self.delete(route, name, format!("no Node has the pod CIDR {to}"));
    }

    fn delete(&mut self, route: &Route, node_name: String, reason: String) {
        self.decision.edits.push(RouteEdit {
            remove: Some(route.clone()),
            add: None,
            subject: Subject::Node(node_name),
            reason,
        });
    }
}
