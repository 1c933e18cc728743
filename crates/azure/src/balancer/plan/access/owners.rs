//! Whose entries in the security group an address may have. That a Service or a Node names an address
//! doesn't make its entries ours: the rule must also be one that we use.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use kubemoor_model::{
    Subject,
    services::{Exclusion, Membership},
};
use serde_json::Value;

use super::DesiredRule;
use crate::balancer::{
    FAMILIES, names,
    observe::{Observed, is_private},
    plan::{Planner, ServiceState, published},
    resource::{Forwarding, Json, NODES, Ports, SecurityRule, family_at},
};

/// A Service whose entries at one address this stage decides.
struct Owner<'a> {
    subject: &'a Subject,
    ports: Rc<Ports>,
    /// It has or had the address itself, and doesn't just name it.
    is_proven: bool,
}

/// Who may have entries for one address, or for the Nodes' addresses.
#[derive(Default)]
struct RuleOwners<'a> {
    deciding: Vec<Owner<'a>>,
    /// The ports of everyone else, whose entries stay.
    others: Ports,
}

struct NodeAddress {
    /// `None` while the Node is backing off, so that its entries stay.
    node: Option<Subject>,
    /// It may be a backend.
    stays: bool,
    gets_traffic: bool,
}

pub(super) struct Owners<'a> {
    cloud: &'a Observed,
    /// The owners of each address that a Service has or had.
    by_address: BTreeMap<String, RuleOwners<'a>>,
    on_nodes: RuleOwners<'a>,
    /// A free address stands for its unknown Node.
    nodes: BTreeMap<String, NodeAddress>,
    leavers: Vec<&'a Subject>,
    /// The addresses of our Services' frontends and managed IPs.
    own_addresses: BTreeSet<String>,
    /// The rules that list one of those, or that serve the Nodes.
    own_rules: BTreeSet<&'a str>,
}

impl<'a> Planner<'a> {
    pub(super) fn owners(&self, states: &[&ServiceState<'a>]) -> Owners<'a> {
        let held_by = self.ips_by_holder();
        let mut own_addresses = self.cloud.frontend_addresses(self.intent);
        own_addresses.extend(
            held_by
                .values()
                .flatten()
                .filter_map(|ip| ip.address("ipAddress")),
        );
        // Without floating IP and with no Node left, only its name ties a rule to its additional IPs.
        let mut named = BTreeSet::new();
        for basics in self.inputs.iter().map(|it| it.basics) {
            if !basics.floating_ip && !basics.additional_ips.is_empty() {
                named.extend(
                    FAMILIES
                        .into_iter()
                        .flat_map(|it| basics.access.rule_names(it))
                        .map(String::as_str),
                );
            }
        }
        let is_own = |it: &&SecurityRule| {
            (it.allows && named.contains(it.name))
                || self.cloud.node_rules.contains(it.name)
                || !it.destinations.is_disjoint(&own_addresses)
        };
        let mut owners = Owners {
            cloud: self.cloud,
            by_address: BTreeMap::new(),
            on_nodes: RuleOwners::default(),
            nodes: self.node_addresses(),
            leavers: states
                .iter()
                .filter(|it| it.input.leaving)
                .map(|it| it.input.subject)
                .collect(),
            own_rules: self
                .security_rules
                .iter()
                .filter(is_own)
                .map(|it| it.name)
                .collect(),
            own_addresses,
        };
        let both_ends = |it: &Forwarding| [(it.protocol, it.frontend_port), (it.protocol, it.port)];
        for state in states {
            let (subject, basics) = (state.input.subject, state.input.basics);
            let (mut ports, mut node_ports) = (
                &basics.ports | &basics.access.ports,
                basics.node_ports.clone(),
            );
            for rule in self.cloud.forwardings(&state.input.service.balancer_name()) {
                ports.extend(both_ends(&rule));
                node_ports.extend(both_ends(&rule).into_iter().filter(|_| !rule.floats));
            }
            if !node_ports.is_empty() {
                owners.on_nodes.deciding.push(Owner {
                    subject,
                    ports: node_ports.into(),
                    is_proven: false,
                });
            }
            let (ports, held) = (
                Rc::new(ports),
                held_by.get(subject).map_or(&[][..], Vec::as_slice),
            );
            for (address, is_proven) in self.addresses_of(state, held) {
                owners.at(address).deciding.push(Owner {
                    subject,
                    ports: ports.clone(),
                    is_proven,
                });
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
        for wanted in self
            .intent
            .services
            .values()
            .filter(|it| !deciding.contains(&it.service.balancer_name()))
        {
            for address in published(&wanted.service) {
                if let Some(owners) = owners.by_address.get_mut(&address) {
                    owners.others.extend(&wanted.parsed.basics.access.ports);
                }
            }
        }
        owners
    }

    /// The addresses at which a Service may have entries, each with whether it is or was its own.
    fn addresses_of(&self, state: &ServiceState, held: &[&Value]) -> BTreeMap<String, bool> {
        let (service, cloud) = (state.input.service, self.cloud);
        let mut own =
            BTreeSet::from_iter(state.families.iter().filter_map(|it| it.address.clone()));
        own.extend(held.iter().filter_map(|ip| ip.address("ipAddress")));
        let frontends = (cloud.balancers.values()).flat_map(|it| it.frontends_of(service));
        own.extend(frontends.filter_map(|frontend| cloud.address_of(frontend)));
        let verdicts = cloud.additional.get(&service.balancer_name());
        let is_additional = |ip: &String| verdicts.is_some_and(|it| it.contains_key(ip));
        let is_former = |ip: &String| {
            !is_additional(ip) && (is_private(ip) || !self.ip_index.at(ip).is_empty())
        };
        // In a family that the Service itself lacks, its rules list nothing but additional addresses.
        let is_alone = |ip: &String| {
            !own.is_empty()
                && !is_private(ip)
                && own.iter().all(|it| family_at(it) != family_at(ip))
        };
        let usable = verdicts
            .into_iter()
            .flatten()
            .filter(|(_, is_usable)| **is_usable);
        let others = published(service).chain(usable.map(|(ip, _)| ip.clone()));
        let others = others.filter(|ip| !cloud.foreign_addresses.contains(ip));
        let mut all =
            BTreeMap::from_iter(others.map(|ip| (ip.clone(), is_former(&ip) || is_alone(&ip))));
        all.extend(own.iter().map(|ip| (ip.clone(), true)));
        all
    }

    fn node_addresses(&self) -> BTreeMap<String, NodeAddress> {
        let unless_held =
            |name: &str| Some(Subject::Node(name.into())).filter(|it| !self.held.contains(it));
        let unused = |name: &str| NodeAddress {
            node: unless_held(name),
            stays: false,
            gets_traffic: false,
        };
        let free = self.cloud.free_addresses.iter().map(ToString::to_string);
        let mut addresses = BTreeMap::from_iter(free.map(|ip| (ip.clone(), unused(&ip))));
        let departed = self.cloud.departed.iter().map(|node| (node, false));
        let present = (self.backends.iter()).map(|(node, place)| (node, place.membership.stays()));
        let is_empty = self
            .backends
            .iter()
            .all(|(_, place)| place.membership != Membership::Add);
        let (members, frontends) = (self.internal_members(), self.cloud.all_frontend_addresses());
        for (node, stays) in departed
            .chain(present)
            .filter(|(it, _)| it.exclusion != Some(Exclusion::Elsewhere))
        {
            for ip in node
                .internal_ips
                .iter()
                .map(ToString::to_string)
                .filter(|ip| !frontends.contains(ip))
            {
                let address = addresses.entry(ip).or_insert_with(|| unused(&node.name));
                if stays && !address.stays {
                    (address.node, address.stays) = (unless_held(&node.name), true);
                }
                address.gets_traffic |= stays || is_empty || members.contains(&node.name);
            }
        }
        addresses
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
        self.nodes.get(address).is_some_and(|it| !it.stays)
    }

    /// Whether `address` is that of a Node to which the internal balancer may still send traffic.
    pub(super) fn gets_traffic(&self, address: &str) -> bool {
        self.nodes.get(address).is_some_and(|it| it.gets_traffic)
    }

    /// The place whose claims decide on an entry, if the entry is ours at all.
    pub(super) fn place_of<'p>(&self, rule: &SecurityRule, address: &'p str) -> Option<&'p str> {
        if self.is_node(address) && self.cloud.node_rules.contains(rule.name) {
            return Some(NODES);
        }
        let is_ours =
            self.own_rules.contains(rule.name) && !self.cloud.foreign_addresses.contains(address);
        (is_ours || self.own_addresses.contains(address)).then_some(address)
    }

    /// The subjects on whose behalf an unwanted entry is removed. With none, it stays.
    pub(super) fn of_unwanted(
        &self,
        rule: &SecurityRule,
        address: &str,
        wanted: Option<&DesiredRule>,
    ) -> Vec<&Subject> {
        let on_nodes = self
            .nodes
            .get(address)
            .map(|node| self.of_node_entry(rule, address, node, wanted));
        if let Some(subjects) =
            on_nodes.filter(|it| !it.is_empty() || wanted.is_some_and(|it| it.admits_nodes))
        {
            return subjects;
        }
        let Some(owners) = self
            .by_address
            .get(address)
            .filter(|it| !(rule.allows && rule.meets(&it.others)))
        else {
            return Vec::new();
        };
        let is_used = wanted.is_some() || self.own_rules.contains(rule.name);
        let is_for_nodes =
            self.is_node(address) && rule.allows && rule.meets(&self.on_nodes.others);
        let entitled = owners
            .deciding
            .iter()
            .filter(|it| (it.is_proven || is_used) && !is_for_nodes);
        let concerned = Vec::from_iter(
            entitled
                .clone()
                .filter(|it| rule.meets(&it.ports))
                .map(|it| it.subject),
        );
        if concerned.is_empty() {
            entitled.map(|it| it.subject).collect()
        } else {
            concerned
        }
    }

    /// The Services whose ports the entry opens, else any that are leaving, else its Node.
    fn of_node_entry<'s>(
        &'s self,
        rule: &SecurityRule,
        address: &str,
        at: &'s NodeAddress,
        wanted: Option<&DesiredRule>,
    ) -> Vec<&'s Subject> {
        let is_free = self
            .cloud
            .free_addresses
            .iter()
            .any(|ip| ip.to_string() == address);
        let is_needed = (at.stays && wanted.is_some_and(|it| it.admits_nodes))
            || (rule.allows && rule.meets(&self.on_nodes.others));
        let Some(node) = at
            .node
            .as_ref()
            .filter(|_| !is_needed && (is_free || self.cloud.node_rules.contains(rule.name)))
        else {
            return Vec::new();
        };
        let concerned = self
            .on_nodes
            .deciding
            .iter()
            .filter(|it| rule.meets(&it.ports));
        let leavers = if wanted.is_none() && at.stays {
            self.leavers.clone()
        } else {
            Vec::new()
        };
        let choices = [
            concerned.map(|it| it.subject).collect(),
            leavers,
            vec![node],
        ];
        choices
            .into_iter()
            .find(|it| !it.is_empty())
            .unwrap_or_default()
    }
}
