//! The security group. A rule belongs to no Service: all that let the same sources reach the same
//! ports share it. So what we own, add and remove is an *entry*: one destination of one rule.
//!
//! Only an address that is ours, or nobody's, is ever removed, which leaves another cluster's entries alone.

mod openings;
mod owners;

use std::collections::{BTreeMap, BTreeSet};

use kubemoor_model::{
    Action, Change, Difference, IpFamily, Standing, Subject, services::Exclusion,
};
use serde_json::{Value, json};

pub(super) use self::openings::Openings;
use super::{Planner, ServiceInput, ServiceState, change, frontends_of};
use crate::balancer::{
    FAMILIES,
    names::pool_name,
    observe::Observed,
    resource::member::{Place, place},
    resource::ownership::holders,
    resource::security_rule::{conform, destinations, is_managed, set_destinations},
    resource::{Json, POOLS, Progress, SECURITY_RULES, progress, retag},
    spec::Spec,
    write::{Kind, Step},
};

const PRIORITIES: std::ops::Range<u64> = 500..4096;

/// The entries that Services want in one rule.
struct DesiredRule<'a> {
    properties: Value,
    destinations: BTreeMap<String, Vec<&'a ServiceInput<'a>>>,
    /// It is for a Service without floating IP, so any backend may stay in it.
    admits_nodes: bool,
}

impl<'a> Planner<'a> {
    /// A new Service's entries can go in along with its rules: a tag records whose address it is.
    pub(super) fn can_open_early(&self, state: &ServiceState) -> bool {
        let is_managed = |id: &String| {
            self.cloud
                .ips
                .get(&id.to_lowercase())
                .is_some_and(|ip| !holders(ip, &self.intent.cluster_name).is_empty())
        };
        let service = state.input.service;
        state
            .ips
            .iter()
            .all(|family_ip| family_ip.ip.as_ref().is_some_and(is_managed))
            && state
                .input
                .spec
                .as_ref()
                .is_some_and(|spec| spec.floating_ip && spec.additional_ips.is_empty())
            && self
                .cloud
                .balancers
                .values()
                .all(|balancer| frontends_of(balancer, service).is_empty())
    }

    pub(super) fn is_security_group_busy(&self, input: &ServiceInput) -> bool {
        let is_at_an_end = input.spec.is_none() || input.service.ingress.is_empty();
        is_at_an_end && self.cloud.security_group.as_ref().map(progress) == Some(Progress::Running)
    }

    /// The write that gives `cases` exactly the entries that they want.
    pub(super) fn plan_security_group(&mut self, states: &[&ServiceState<'a>]) -> Option<Step> {
        let (id, old) = (
            self.settings.security_group.as_ref()?,
            self.cloud.security_group.as_ref()?,
        );
        let mut desired_rules = self.desired_rules(states);
        let (owners, on_nodes) = self.owners(states);
        let nodes = self.node_addresses();
        let (mut rules, mut changes, mut marks) = (Vec::new(), Vec::new(), BTreeMap::new());
        let mut taken: BTreeSet<_> = old
            .property(SECURITY_RULES)
            .items()
            .iter()
            .filter_map(|rule| rule.property("priority").as_u64())
            .collect();
        for present in old.property(SECURITY_RULES).items() {
            let name = present["name"].text();
            let (mut rule, rule_id) = (present.clone(), format!("{id}/{SECURITY_RULES}/{name}"));
            let desired = desired_rules.remove(name);
            if desired.is_none() && !is_managed(present) {
                rules.push(rule);
                continue;
            }
            let before = destinations(present);
            let mut after = before.clone();
            for address in before.iter().filter(|address| {
                desired
                    .as_ref()
                    .is_none_or(|desired| !desired.destinations.contains_key(*address))
            }) {
                let removers = match (nodes.get(address), owners.get(address)) {
                    (Some((_, true)), _)
                        if desired.as_ref().is_some_and(|desired| desired.admits_nodes) =>
                    {
                        Vec::new()
                    }
                    (Some((node, _)), _) if self.held.contains(node) => Vec::new(),
                    (Some((node, _)), _) => on_nodes.removers(present, Some(node)),
                    (None, Some(owners)) => owners.removers(present, None),
                    (None, None) => Vec::new(),
                };
                for subject in removers {
                    after.remove(address);
                    marks.insert((name.to_owned(), address.clone()), subject.clone());
                    let difference = Difference::of("destination", Some(address.clone()), None);
                    changes.push(change(
                        subject,
                        Action::Delete,
                        &rule_id,
                        "no Service wants this address in it",
                        Vec::from_iter(difference),
                    ));
                }
            }
            if let Some(desired) = &desired {
                changes.extend(desired.additions(&rule_id, &before));
                changes.extend(desired.repair(&rule_id, &mut rule, progress(old)));
                after.extend(desired.destinations.keys().cloned());
            }
            if after != before {
                set_destinations(&mut rule, &after);
            }
            let has_groups = !rule
                .property("destinationApplicationSecurityGroups")
                .items()
                .is_empty();
            if after == before || !after.is_empty() || has_groups {
                rules.push(rule);
            }
        }
        for (name, desired) in desired_rules
            .into_iter()
            .filter(|(_, desired)| !desired.destinations.is_empty())
        {
            let mut free = PRIORITIES.filter(|priority| !taken.contains(priority));
            let Some(priority) = (if desired.properties["access"] == "Deny" {
                free.next_back()
            } else {
                free.next()
            }) else {
                let full = Standing::Refused(
                    "the security group has no free priority from 500 to 4095".to_owned(),
                );
                desired
                    .inputs()
                    .for_each(|input| self.stop(input, full.clone()));
                continue;
            };
            taken.insert(priority);
            changes.extend(
                desired.additions(&format!("{id}/{SECURITY_RULES}/{name}"), &BTreeSet::new()),
            );
            let mut rule = json!({"name": name, "properties": desired.properties});
            rule["properties"]["priority"] = priority.into();
            set_destinations(&mut rule, &desired.destinations.into_keys().collect());
            rules.push(rule);
        }
        if progress(old) == Progress::Failed {
            // The entries that it no longer lists may still be in force.
            let leavers = states.iter().filter(|state| state.input.spec.is_none());
            changes.extend(leavers.map(|state| state.input.rewrite(id)));
        }
        let mut new = old.clone();
        if let Some(state) = states.iter().find(|state| state.input.spec.is_some()) {
            let differences = retag(&mut new, &self.settings.tags);
            if changes.is_empty() && !differences.is_empty() {
                changes.push(state.input.change(
                    Action::Update,
                    id,
                    "the cloud config asks for these tags",
                    differences,
                ));
            }
        }
        changes.first()?;
        *new.field("properties").field(SECURITY_RULES) = rules.into();
        Some(Step {
            removers: marks,
            ..Step::new(
                Kind::SecurityGroup,
                id.clone(),
                Some(old),
                Some(new),
                changes,
                self.intent,
            )
        })
    }

    fn desired_rules(&self, states: &[&ServiceState<'a>]) -> BTreeMap<String, DesiredRule<'a>> {
        let mut desired_rules = BTreeMap::new();
        for (state, family) in states
            .iter()
            .flat_map(|state| FAMILIES.map(|family| (state, family)))
        {
            let Some(spec) = &state.input.spec else {
                continue;
            };
            let own = state
                .ips
                .iter()
                .zip(&state.addresses)
                .filter(|(family_ip, _)| family_ip.family_spec.family == family);
            let mut addresses = match spec.floating_ip {
                true => own.filter_map(|(_, address)| address.clone()).collect(),
                false => self.backend_addresses(spec, family),
            };
            addresses.extend(
                spec.additional_ips
                    .iter()
                    .filter(|ip| IpFamily::of(**ip) == family)
                    .map(ToString::to_string),
            );
            if addresses.is_empty() && spec.floating_ip {
                continue;
            }
            for (name, properties) in spec.access.rules(family) {
                let desired = desired_rules.entry(name).or_insert(DesiredRule {
                    properties,
                    destinations: BTreeMap::new(),
                    admits_nodes: false,
                });
                desired.admits_nodes |= !spec.floating_ip;
                for address in &addresses {
                    desired
                        .destinations
                        .entry(address.clone())
                        .or_default()
                        .push(state.input);
                }
            }
        }
        desired_rules
    }

    /// As upstream has it, these don't depend on the Service's own families.
    fn backend_addresses(&self, spec: &Spec, family: IpFamily) -> Vec<String> {
        let pool = pool_name(&self.intent.cluster_name, family);
        let has_pool = self
            .cloud
            .balancers
            .get(&spec.side)
            .is_some_and(|balancer| balancer.get(POOLS, &pool).is_some());
        let per_node = if self.settings.by_address {
            usize::from(has_pool)
        } else {
            usize::MAX
        };
        let nodes = self
            .intent
            .nodes
            .iter()
            .filter(|node| place(node, self.settings) == Place::In);
        let addresses = nodes.flat_map(|node| {
            node.internal_ips
                .iter()
                .filter(|ip| IpFamily::of(**ip) == family)
                .take(per_node)
        });
        addresses.map(ToString::to_string).collect()
    }

    /// The Node at each address, and whether it may be a backend. One long gone goes by its address.
    fn node_addresses(&self) -> BTreeMap<String, (Subject, bool)> {
        let vacant = self.cloud.free_addresses.iter().map(ToString::to_string);
        let mut addresses: BTreeMap<_, _> = vacant
            .map(|ip| (ip.clone(), (Subject::Node(ip), false)))
            .collect();
        let nodes = self.cloud.departed.iter().chain(self.intent.nodes.iter());
        for node in nodes.filter(|node| node.exclusion != Some(Exclusion::Elsewhere)) {
            let facts = (
                Subject::Node(node.name.to_string()),
                !matches!(place(node, self.settings), Place::Out(_)),
            );
            addresses.extend(
                node.internal_ips
                    .iter()
                    .map(|ip| (ip.to_string(), facts.clone())),
            );
        }
        addresses
    }
}

impl<'a> DesiredRule<'a> {
    fn inputs(&self) -> impl Iterator<Item = &'a ServiceInput<'a>> + use<'a, '_> {
        self.destinations.values().flatten().copied()
    }

    /// One change for each Service that lacks an entry.
    fn additions(&self, id: &str, present: &BTreeSet<String>) -> Vec<Change> {
        let mut changes = BTreeMap::new();
        for (address, inputs) in self
            .destinations
            .iter()
            .filter(|(address, _)| !present.contains(*address))
        {
            for input in inputs {
                let new = || {
                    input.change(
                        Action::Create,
                        id,
                        "it decides who may reach the Service",
                        Vec::new(),
                    )
                };
                let change: &mut Change = changes.entry(input.subject).or_insert_with(new);
                change.differences.extend(Difference::of(
                    "destination",
                    None,
                    Some(address.clone()),
                ));
            }
        }
        changes.into_values().collect()
    }

    /// Makes a rule say what its name stands for, and has it written again if that failed.
    fn repair(&self, id: &str, rule: &mut Value, group: Progress) -> Option<Change> {
        let differences = conform(rule, &self.properties);
        if !differences.is_empty() {
            return Some(self.inputs().next()?.change(
                Action::Update,
                id,
                "someone has edited it",
                differences,
            ));
        }
        let is_unproven = |input: &&ServiceInput| {
            let limits_sources = |spec: &Spec| !spec.access.sources().is_empty();
            input.service.ingress.is_empty()
                || progress(rule) == Progress::Failed
                || input.spec.as_ref().is_some_and(limits_sources)
        };
        let input = self
            .inputs()
            .find(is_unproven)
            .filter(|_| group == Progress::Failed)?;
        Some(input.rewrite(id))
    }
}

pub(super) fn simulate(step: &Step, cloud: &mut Observed) {
    cloud.security_group.clone_from(&step.body);
    if let Some(group) = &mut cloud.security_group {
        group
            .field("properties")
            .fields()
            .remove("provisioningState");
    }
}
