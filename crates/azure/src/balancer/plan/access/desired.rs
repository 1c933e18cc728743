//! The entries that Services want in the security group.

use std::collections::{BTreeMap, BTreeSet};

use kubemoor_model::{
    Action, Change, Difference, IpFamily, Subject,
    services::{Membership, Scheme},
};
use serde_json::Value;

use super::Owners;
use crate::balancer::{
    FAMILIES,
    names::pool_name,
    plan::{Planner, ServiceInput, ServiceState},
    resource::{POOLS, Progress, conform, progress},
};

#[derive(Default)]
pub(super) struct Desired<'a> {
    pub(super) rules: BTreeMap<String, DesiredRule<'a>>,
    /// The entries, by rule and address, that Services whose specs are not applied give up.
    pub(super) evictions: BTreeMap<(&'a str, String), &'a Subject>,
}

/// The entries that Services want in one rule.
#[derive(Default)]
pub(super) struct DesiredRule<'a> {
    pub(super) properties: Value,
    pub(super) destinations: BTreeMap<String, Vec<&'a ServiceInput<'a>>>,
    /// The rule serves a Service without floating IP, so any backend's address may stay in it.
    pub(super) admits_nodes: bool,
}

impl<'a> Desired<'a> {
    pub(super) fn add(
        &mut self,
        input: &'a ServiceInput<'a>,
        rules: Vec<(String, Value)>,
        addresses: &[String],
        admits_nodes: bool,
    ) {
        for (name, properties) in rules {
            let new = DesiredRule {
                properties,
                ..DesiredRule::default()
            };
            let rule = self.rules.entry(name).or_insert(new);
            rule.admits_nodes |= admits_nodes;
            for address in addresses {
                (rule.destinations.entry(address.clone()).or_default()).push(input);
            }
        }
    }
}

impl<'a> Planner<'a> {
    pub(super) fn desired(&self, states: &[&ServiceState<'a>], owners: &Owners) -> Desired<'a> {
        let mut desired = Desired::default();
        for (input, families) in states.iter().map(|it| (it.input, &it.families)) {
            let Some(spec) = input.spec else { continue };
            for family in FAMILIES {
                let own = families.iter().filter(|it| it.asked.family == family);
                let mut addresses = match input.basics.floating_ip {
                    true => own.filter_map(|it| it.address.clone()).collect(),
                    false => self.backend_addresses(spec.scheme, family),
                };
                let additional = input.basics.additional_ips.iter();
                let additional = additional.filter(|ip| IpFamily::of(**ip) == family);
                addresses.extend(additional.map(ToString::to_string));
                if !addresses.is_empty() || !input.basics.floating_ip {
                    let rules = spec.access.rules(family, &spec.access.ports);
                    desired.add(input, rules, &addresses, !input.basics.floating_ip);
                }
            }
        }
        let deciding = BTreeSet::from_iter(states.iter().map(|state| state.input.subject));
        for input in (self.inputs.iter()).filter(|it| !deciding.contains(it.subject)) {
            self.follow_as_built(input, owners, &mut desired);
        }
        desired
    }

    /// The Nodes' addresses in one family. As upstream has it, a Service's own families don't matter.
    pub(super) fn backend_addresses(&self, scheme: Scheme, family: IpFamily) -> Vec<String> {
        let name = pool_name(&self.intent.cluster_name, family);
        let pool = (self.cloud.balancer(scheme)).and_then(|balancer| balancer.get(POOLS, &name));
        let per_node = match self.settings.by_address {
            true => usize::from(pool.is_some()),
            false => usize::MAX,
        };
        let nodes = (self.backends.iter()).filter(|(_, place)| place.membership == Membership::Add);
        let addresses = nodes.flat_map(|(node, _)| {
            let ips = node.internal_ips.iter();
            ips.filter(|ip| IpFamily::of(**ip) == family).take(per_node)
        });
        addresses.map(ToString::to_string).collect()
    }
}

impl<'a> DesiredRule<'a> {
    pub(super) fn inputs(&self) -> impl Iterator<Item = &'a ServiceInput<'a>> + use<'a, '_> {
        self.destinations.values().flatten().copied()
    }

    /// One change for each Service that lacks an entry.
    pub(super) fn additions(&self, id: &str, present: &BTreeSet<String>) -> Vec<Change> {
        let mut changes = BTreeMap::new();
        for (address, inputs) in (self.destinations.iter()).filter(|(it, _)| !present.contains(*it))
        {
            for input in inputs {
                let new =
                    || input.change(Action::Create, id, "it decides who may reach the Service");
                let change: &mut Change = changes.entry(input.subject).or_insert_with(new);
                let difference = Difference::of("destination", None, Some(address.clone()));
                change.differences.extend(difference);
            }
        }
        changes.into_values().collect()
    }

    /// Undoes someone's edit of a rule, or has the rule written again if the last write failed.
    pub(super) fn repair(&self, id: &str, rule: &mut Value, group: Progress) -> Option<Change> {
        let differences = conform(rule, &self.properties);
        if !differences.is_empty() {
            let change =
                (self.inputs().next()?).change(Action::Update, id, "someone has edited it");
            return Some(Change {
                differences,
                ..change
            });
        }
        let is_unproven = |input: &&ServiceInput| {
            let is_limited = (input.basics.access.as_ref()).is_some_and(|it| it.is_limited());
            input.service.ingress.is_empty() || progress(rule) == Progress::Failed || is_limited
        };
        let input = self.inputs().find(is_unproven)?;
        (group == Progress::Failed).then(|| input.rewrite(id))
    }
}
