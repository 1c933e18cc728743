//! The security group. A rule belongs to no Service: all that let the same sources reach the same
//! ports share it. So what we own, add and remove is an *entry*: one destination of one rule.
//!
//! Only an address that is ours, or nobody's, is ever removed, which leaves another cluster's entries alone.

mod as_built;
mod desired;
mod openings;
mod owners;

use std::collections::BTreeSet;

use kubemoor_model::{Action, Change};
use serde_json::{Value, json};

pub(super) use self::openings::Openings;
use self::{
    desired::{Desired, DesiredRule},
    owners::Owners,
};
use super::{Planner, ServiceState, Step, change, refused, stage::step, with_field};
use crate::balancer::{
    resource::{
        Balancer, Json, Progress, ResourceId, SECURITY_RULES, SecurityRule, holders, progress,
        retag, set_destinations,
    },
    write::{Kind, Write},
};

const PRIORITIES: std::ops::Range<u64> = 500..4096;

impl<'a> Planner<'a> {
    pub(super) fn is_security_group_busy(&self) -> bool {
        self.cloud.security_group.as_ref().map(progress) == Some(Progress::Running)
    }

    /// Whether a Service's entries can follow its spec before its load balancer does.
    pub(super) fn can_set_access_early(&self, state: &ServiceState) -> bool {
        let (input, cloud, base) = (state.input, self.cloud, state.input.service.balancer_name());
        // A new Service's entries can go in along with its rules, as a tag shows whose address it is.
        let is_tagged = |id: &String| {
            let ip = cloud.ips.get(&ResourceId::new(id));
            ip.is_some_and(|ip| !holders(ip, &self.intent.cluster_name).is_empty())
        };
        let is_new =
            |it: &Balancer| it.frontends_of(input.service).is_empty() && !it.is_being_written();
        let is_early = state.narrows_first
            || (state.families.iter()).all(|family| family.ip.as_ref().is_some_and(is_tagged))
                && (input.basics.floating_ip && input.basics.additional_ips.is_empty())
                && cloud.balancers.values().all(is_new);
        // A port that another Service is only about to give up must not open to this one's sources.
        is_early
            && !cloud.forwardings("").any(|rule| {
                state.families.iter().any(|it| it.address == rule.address)
                    && input.basics.ports.contains(&(rule.protocol, rule.port))
                    && !rule.name.to_lowercase().starts_with(&base)
            })
    }

    /// The write that gives `states` exactly the entries that they want, and keeps the entries of
    /// all other Services in line with their sources and the Nodes.
    pub(super) fn plan_security_group(&mut self, states: &[&ServiceState<'a>]) -> Option<Step> {
        let id = self.settings.security_group.as_ref()?;
        let old = self.cloud.security_group.as_ref()?;
        let (owners, group) = (self.owners(states), progress(old));
        let mut desired = self.desired(states, &owners);
        let (mut rules, mut changes) = (Vec::new(), Vec::new());
        for rule in self.security_rules {
            let id = format!("{id}/{SECURITY_RULES}/{}", rule.name);
            let revised = revise(rule, &id, group, &mut desired, &owners, &mut changes);
            rules.extend(revised);
        }
        let mut taken = BTreeSet::from_iter(self.security_rules.iter().map(|rule| rule.priority));
        desired.rules.retain(|_, it| !it.destinations.is_empty());
        for (name, rule) in &desired.rules {
            let mut free = PRIORITIES.filter(|priority| !taken.contains(priority));
            let priority = match rule.properties["access"] == "Deny" {
                true => free.next_back(),
                false => free.next(),
            };
            let Some(priority) = priority else {
                let full =
                    refused("the security group has no free priority from 500 to 4095".into());
                (rule.inputs()).for_each(|input| self.set_status(input, full.clone()));
                continue;
            };
            taken.insert(priority);
            changes
                .extend(rule.additions(&format!("{id}/{SECURITY_RULES}/{name}"), &BTreeSet::new()));
            let mut document = json!({"name": name, "properties": rule.properties});
            document["properties"]["priority"] = priority.into();
            set_destinations(&mut document, &rule.destinations.keys().cloned().collect());
            rules.push(document);
        }
        if group == Progress::Failed {
            // The entries that the group no longer lists may still be in force.
            let leavers = states.iter().filter(|state| state.input.leaving);
            changes.extend(leavers.map(|state| state.input.rewrite(id)));
        }
        let mut new = old.clone();
        if let Some(state) = states.iter().find(|state| !state.input.leaving) {
            // The tags get a write of their own only if no other is about to follow.
            let change = (state.input).retag(id, retag(&mut new, &self.settings.tags));
            changes.extend(change.filter(|_| changes.is_empty() && !state.narrows_first));
        }
        *new.field("properties").field(SECURITY_RULES) = rules.into();
        let write = Write::new(Kind::SecurityGroup, id, Some(old), Some(new));
        step(write, changes)
    }
}

/// The next document of an existing rule, or `None` if the rule goes. It leaves in `desired` only
/// the rules that have yet to be created.
fn revise(
    rule: &SecurityRule,
    id: &str,
    group: Progress,
    desired: &mut Desired,
    owners: &Owners,
    changes: &mut Vec<Change>,
) -> Option<Value> {
    let (mut document, mut after) = (rule.document.clone(), rule.destinations.clone());
    let wanted: Option<DesiredRule> = desired.rules.remove(rule.name);
    if wanted.is_none() && !rule.is_managed {
        return Some(document);
    }
    let admits_nodes = wanted.as_ref().is_some_and(|it| it.admits_nodes);
    let is_unwanted =
        |address: &&String| (wanted.iter()).all(|it| !it.destinations.contains_key(*address));
    for address in rule.destinations.iter().filter(is_unwanted) {
        let subjects = match desired.evictions.get(&(rule.name, address.clone())) {
            Some(subject) => vec![*subject],
            None => owners.of_unwanted(rule, address, admits_nodes),
        };
        for subject in subjects {
            after.remove(address);
            let why = "no Service wants this address in it";
            let change = change(subject, Action::Delete, id, why);
            changes.push(with_field(change, "destination", Some(address), None));
        }
    }
    if let Some(wanted) = wanted {
        changes.extend(wanted.additions(id, &rule.destinations));
        changes.extend(wanted.repair(id, &mut document, group));
        after.extend(wanted.destinations.into_keys());
    }
    if after == rule.destinations {
        return Some(document);
    }
    set_destinations(&mut document, &after);
    let groups = document.property("destinationApplicationSecurityGroups");
    (!after.is_empty() || !groups.items().is_empty()).then_some(document)
}
