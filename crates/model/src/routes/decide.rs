//! Which routes to create, repair, delete or leave.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ipnet::IpNet;

use super::{
    HopStyle, NewRoute, NextHop, Route, RouteDecision, RouteEdit, RouteIntent, RouteNode, Target,
};
use crate::{CidrSet, IpFamily, Machine, Power, RouteStatus, Subject};

/// Compares a table's `routes` with `intent`. No edit is for a `held` subject.
///
/// A route is ours only if it lies wholly inside the cluster CIDR, leads to a machine, and overlaps
/// the pod CIDR of no Node that is someone else's or could not be looked up. The one exception is
/// what a Node of ours left behind before its block went to one in another of our accounts.
pub fn decide(
    routes: &[Route],
    style: HopStyle,
    intent: &RouteIntent,
    held: &BTreeSet<Subject>,
) -> RouteDecision {
    let mut planner = Planner::new(intent, style);
    let mut destinations = BTreeMap::<IpNet, (Vec<&Route>, Vec<Claimant>)>::new();
    for route in routes {
        let (present, _) = destinations.entry(route.destination.trunc()).or_default();
        present.push(route);
    }
    for node in intent.nodes.iter().filter(|n| !n.pod_cidrs.is_empty()) {
        match &node.target {
            Target::Machine(machine, power) => {
                planner.record(node, RouteStatus::Routed);
                for cidr in &node.pod_cidrs {
                    let (_, claimants) = destinations.entry(*cidr).or_default();
                    claimants.push(Claimant {
                        node,
                        machine,
                        power: *power,
                    });
                }
            }
            Target::Unknown { cause, .. } => {
                planner.record(node, RouteStatus::Unknown(cause.clone()))
            }
            Target::OtherAccount | Target::Elsewhere => {}
        }
    }
    for (destination, (present, claimants)) in &destinations {
        planner.settle(*destination, present, claimants);
    }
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
    cluster_cidrs: &'a [IpNet],
    /// The pod CIDRs of Nodes that are someone else's or could not be looked up.
    untouchable: CidrSet,
    nodes: &'a [RouteNode],
    by_name: HashMap<&'a str, &'a RouteNode>,
    by_machine: HashMap<String, &'a RouteNode>,
    decision: RouteDecision,
}

impl<'a> Planner<'a> {
    fn new(intent: &'a RouteIntent, style: HopStyle) -> Self {
        let machine_key = |node: &RouteNode| match &node.target {
            Target::Machine(machine, _) => Some(machine.provider_id.key()),
            Target::Unknown { provider_id, .. } => provider_id.as_ref().map(|id| id.key()),
            Target::OtherAccount | Target::Elsewhere => None,
        };
        let nodes = || intent.nodes.iter();
        Self {
            style,
            cluster_cidrs: &intent.cluster_cidrs,
            untouchable: nodes()
                .filter(|node| !matches!(node.target, Target::Machine(..)))
                .flat_map(|node| node.pod_cidrs.iter().copied())
                .collect(),
            nodes: &intent.nodes,
            by_name: nodes().map(|node| (node.name.as_str(), node)).collect(),
            by_machine: nodes()
                .filter_map(|node| Some((machine_key(node)?, node)))
                .collect(),
            decision: RouteDecision::default(),
        }
    }

    fn is_ours(&self, route: &Route) -> bool {
        (self.cluster_cidrs.iter()).any(|cidr| cidr.contains(&route.destination))
            && !matches!(route.next_hop, NextHop::Other(_))
            && (self.untouchable.overlap(route.destination).is_none() || self.is_left_over(route))
    }

    /// Whether the route is plainly not for the other accounts' Nodes that now have its destination.
    /// Left in place, it would swallow their traffic.
    fn is_left_over(&self, route: &Route) -> bool {
        let is_not_for = |node: &RouteNode| match (&route.named_for, &route.next_hop) {
            _ if node.target != Target::OtherAccount => false,
            (Some(name), _) => !name.eq_ignore_ascii_case(&node.name),
            (None, NextHop::LostMachine) => true,
            (None, hop @ NextHop::Machine(_)) if !route.name.is_empty() => {
                let host = node.name.split('.').next();
                host != Some(&hop.to_string()) && !route.name.ends_with(&node.uid)
            }
            (None, _) => false,
        };
        let to = route.destination;
        let overlaps = |cidr: &IpNet| cidr.contains(&to) || to.contains(cidr);
        let nodes = self.nodes.iter();
        (nodes.filter(|node| node.pod_cidrs.iter().any(overlaps))).all(is_not_for)
    }

    /// Keeps the worst status of a Node's pod CIDRs.
    fn record(&mut self, node: &RouteNode, status: RouteStatus) {
        let subject = Subject::Node(node.name.clone());
        let reports = &mut self.decision.reports;
        if !matches!(reports.get(&subject), Some(RouteStatus::Refused(_))) {
            reports.insert(subject, status);
        }
    }

    fn settle(&mut self, destination: IpNet, present: &[&Route], claimants: &[Claimant]) {
        // Whoever has the route keeps it, or two Nodes with one CIDR would take turns.
        let holder = (claimants.iter())
            .find(|claimant| present.iter().any(|route| claimant.is_served_by(route)));
        let Some(winner) = holder.or(claimants.first()) else {
            return present.iter().for_each(|route| self.delete_stale(route));
        };
        let name = &winner.node.name;
        for loser in claimants.iter().filter(|other| other.node.name != *name) {
            let why = format!("Node {name} has the same pod CIDR, {destination}");
            self.record(loser.node, RouteStatus::Refused(why));
        }
        let mut wrong: Vec<&Route> = (present.iter().copied())
            .filter(|route| !claimants.iter().any(|any| any.is_served_by(route)))
            .collect();
        if holder.is_none() {
            match self.next_hop_for(winner, destination, present) {
                Ok(next_hop) => self.add(winner, destination, next_hop, wrong.pop()),
                Err(status) => return self.record(winner.node, status),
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
        if let Some(theirs) = present.iter().find(|route| !self.is_ours(route)) {
            return Err(RouteStatus::Refused(format!(
                "a route that is not kubemoor's to change already leads {destination} to {}",
                theirs.next_hop
            )));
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
        let node = match (&route.named_for, &route.next_hop) {
            (Some(name), _) => self.by_name.get(name.to_ascii_lowercase().as_str()),
            (None, NextHop::Machine(id)) => self.by_machine.get(&id.key()),
            (None, _) => None,
        };
        let in_doubt = node.is_some_and(|node| matches!(node.target, Target::Unknown { .. }));
        if in_doubt || !self.is_ours(route) {
            return;
        }
        let name = match (node, &route.named_for, &route.next_hop) {
            (Some(node), ..) => node.name.clone(),
            (None, Some(name), _) => name.clone(),
            (None, None, NextHop::LostMachine) => route.destination.addr().to_string(),
            (None, None, hop) => hop.to_string(),
        };
        let reason = format!("no Node has the pod CIDR {}", route.destination);
        self.delete(route, name, reason);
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
