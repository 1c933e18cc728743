//! What the security group lets in now. A load balancer and the group are written apart, so a rule
//! that forwards must not meet an entry that was meant for something else.

use std::collections::BTreeSet;

use kubemoor_model::services::Scheme;

use crate::balancer::{
    plan::{Blocker, FamilyState, Planner, ServiceInput, refused},
    resource::{RuleIndex, SecurityRule},
    spec::Listener,
};

pub(in crate::balancer::plan) struct Openings<'a> {
    rules: &'a RuleIndex<'a>,
    node_addresses: BTreeSet<String>,
    is_being_written: bool,
}

impl<'a> Openings<'a> {
    pub(in crate::balancer::plan) fn new(planner: &Planner<'a>) -> Self {
        let nodes = planner.intent.nodes.iter();
        let addresses = nodes.flat_map(|node| &node.internal_ips);
        let addresses = BTreeSet::from_iter(addresses.map(ToString::to_string));
        Self {
            rules: planner.rule_index,
            node_addresses: &addresses - &planner.cloud.all_frontend_addresses(),
            is_being_written: planner.is_security_group_busy(),
        }
    }

    /// Whether a rule that controllers keep, or any that denies, lists `address`.
    pub(in crate::balancer::plan) fn has_entry(&self, address: &str) -> bool {
        (self.rules.near(Some(address)).iter())
            .any(|rule| (rule.is_managed || !rule.allows) && rule.destinations.contains(address))
    }

    pub(in crate::balancer::plan) fn has_denial(&self, address: &str) -> bool {
        (self.rules.near(Some(address)).iter())
            .any(|rule| rule.is_managed && !rule.allows && rule.destinations.contains(address))
    }

    /// Why `listener`, at `address`, could be reached by more sources than its Service allows.
    pub(in crate::balancer::plan) fn overexposure(
        &self,
        input: &ServiceInput,
        family: &FamilyState,
        address: Option<&str>,
        listener: &Listener,
    ) -> Option<Blocker> {
        let (spec, access) = (
            input.spec.filter(|_| input.is_limited())?,
            &input.basics.access,
        );
        if self.is_being_written {
            let why = "the security group is being written";
            return Some(Blocker::Waiting(why.into()));
        }
        let port = listener.backend_port();
        let mut present = self.rules.near(address.filter(|_| listener.floats()));
        present.retain(|rule| rule.is_managed && rule.applies_to(port));
        let is_denied = |address: &str| {
            present
                .iter()
                .any(|it| !it.allows && it.destinations.contains(address))
        };
        let is_guarded = || match listener.floats() {
            true => address.is_some_and(is_denied),
            false => {
                (family.guarded.as_ref()).is_some_and(|all| all.iter().all(|it| is_denied(it)))
            }
        };
        // By default a group lets in the whole virtual network.
        if spec.scheme == Scheme::Internal && access.denies_others && !is_guarded() {
            return Some(Blocker::Waiting(
                "its deny rule has yet to be written".into(),
            ));
        }
        let reaches = |rule: &SecurityRule| match listener.floats() {
            true => address.is_some_and(|address| rule.destinations.contains(address)),
            false => !rule.destinations.is_disjoint(&self.node_addresses),
        };
        let stray = present
            .iter()
            .find(|it| it.allows && reaches(it) && access.forbids(&it.sources().collect()))?;
        let (name, port) = (stray.name, &listener.properties["frontendPort"]);
        Some(refused(format!(
            "the security rule {name} would open port {port} to other sources"
        )))
    }
}
