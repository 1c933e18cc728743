//! Whose entries in the security group an address may have.

use std::collections::{BTreeMap, BTreeSet};

use kubemoor_model::{Subject, services::Exclusion};

use crate::balancer::{
    names,
    plan::{Planner, ServiceState, published},
    resource::{Forwarding, Json, Ports, SecurityRule},
};

/// Who may have entries for one address, or for the Nodes' addresses.
#[derive(Default)]
struct RuleOwners<'a> {
    /// The Services whose entries this stage decides, with their ports.
    deciding: Vec<(&'a Subject, Ports)>,
    /// The ports of everyone else, whose entries stay.
    others: Ports,
}

#[derive(Default)]
pub(super) struct Owners<'a> {
    /// The owners of each address that a Service has or had.
    by_address: BTreeMap<String, RuleOwners<'a>>,
    on_nodes: RuleOwners<'a>,
    /// The Node at each address, and whether it may be a backend. A free address stands for its
    /// unknown Node. A Node that is backing off is `None`, so that its entries stay.
    nodes: BTreeMap<String, (Option<Subject>, bool)>,
}

impl<'a> Planner<'a> {
    pub(super) fn owners(&self, states: &[&ServiceState<'a>]) -> Owners<'a> {
        let (mut owners, held_by) = (Owners::default(), self.ips_by_holder());
        let both_ends = |it: &Forwarding| [(it.protocol, it.frontend_port), (it.protocol, it.port)];
        for (input, families) in states.iter().map(|it| (it.input, &it.families)) {
            let (service, basics) = (input.service, input.basics);
            let mut own = BTreeSet::from_iter(published(service));
            own.extend(families.iter().filter_map(|family| family.address.clone()));
            own.extend(basics.additional_ips.iter().map(ToString::to_string));
            let held = held_by.get(&*service.qualified_name()).into_iter();
            own.extend(held.flatten().filter_map(|ip| ip.address("ipAddress")));
            let frontends = (self.cloud.balancers.values()).flat_map(|it| it.frontends_of(service));
            own.extend(frontends.filter_map(|frontend| self.cloud.address_of(frontend)));
            let (mut ports, mut node_ports) = (basics.ports.clone(), basics.node_ports.clone());
            for rule in self.cloud.forwardings(&service.balancer_name()) {
                ports.extend(both_ends(&rule));
                node_ports.extend(both_ends(&rule).into_iter().filter(|_| !rule.floats));
            }
            if !node_ports.is_empty() {
                owners.on_nodes.deciding.push((input.subject, node_ports));
            }
            for address in own {
                (owners.at(address).deciding).push((input.subject, ports.clone()));
            }
        }
        // The other Services are known by their rules, since some may not be in the intent yet.
        let deciding =
            BTreeSet::from_iter(states.iter().map(|it| it.input.service.balancer_name()));
        let is_other =
            |it: &Forwarding| names::owner(it.name).is_some_and(|it| !deciding.contains(&it));
        for rule in self.cloud.forwardings("").filter(is_other) {
            if let Some(address) = rule.address.clone() {
                owners.at(address).others.extend(both_ends(&rule));
            }
            (owners.on_nodes.others).extend((!rule.floats).then_some((rule.protocol, rule.port)));
        }
        for wanted in self.intent.services.values() {
            if !deciding.contains(&wanted.service.balancer_name()) {
                let ports = &wanted.parsed.basics.ports;
                published(&wanted.service).for_each(|ip| owners.at(ip).others.extend(ports));
            }
        }
        owners.nodes = self.node_addresses();
        owners
    }

    fn node_addresses(&self) -> BTreeMap<String, (Option<Subject>, bool)> {
        let free =
            (self.cloud.free_addresses.iter()).map(|ip| (ip.to_string(), ip.to_string(), false));
        let departed = self.cloud.departed.iter().map(|node| (node, false));
        let present = (self.backends.iter()).map(|(node, place)| (node, place.membership.stays()));
        let nodes =
            (departed.chain(present)).filter(|(it, _)| it.exclusion != Some(Exclusion::Elsewhere));
        let known = nodes.flat_map(|(node, stays)| {
            (node.internal_ips.iter()).map(move |ip| (ip.to_string(), node.name.to_string(), stays))
        });
        let unless_held = |name| Some(Subject::Node(name)).filter(|it| !self.held.contains(it));
        let entry = |(ip, name, stays)| (ip, (unless_held(name), stays));
        free.chain(known).map(entry).collect()
    }
}

impl<'a> Owners<'a> {
    fn at(&mut self, address: String) -> &mut RuleOwners<'a> {
        self.by_address.entry(address).or_default()
    }

    pub(super) fn is_node(&self, address: &str) -> bool {
        self.nodes.contains_key(address)
    }

    /// Whether `address` is that of a Node that is gone, or is to be no backend.
    pub(super) fn has_left(&self, address: &str) -> bool {
        self.nodes.get(address).is_some_and(|(_, stays)| !stays)
    }

    /// The subjects on whose behalf an unwanted entry is removed: the Services whose ports it opens,
    /// else the Node at that address, else all Services at it. With none, the entry stays.
    pub(super) fn of_unwanted(
        &self,
        rule: &SecurityRule,
        address: &str,
        admits_nodes: bool,
    ) -> Vec<&Subject> {
        let (owners, node) = match (self.nodes.get(address), self.by_address.get(address)) {
            (Some((Some(node), stays)), _) if !(*stays && admits_nodes) => {
                (&self.on_nodes, Some(node))
            }
            (None, Some(owners)) => (owners, None),
            _ => return Vec::new(),
        };
        let concerned = (owners.deciding.iter()).filter(|(_, ports)| rule.meets(ports));
        let concerned = Vec::from_iter(concerned.map(|(subject, _)| *subject));
        match node {
            _ if rule.meets(&owners.others) => Vec::new(),
            _ if !concerned.is_empty() => concerned,
            Some(node) => vec![node],
            None => owners.deciding.iter().map(|(it, _)| *it).collect(),
        }
    }
}
