//! What the security group lets in now. A load balancer and the group are written apart, so a rule
//! that forwards must not meet an entry that was meant for something else.

use std::collections::BTreeSet;

use kubemoor_model::{IpFamily, services::Scheme};

use crate::balancer::{
    names::deny_rule,
    plan::{Blocker, Planner, ServiceInput, refused},
    resource::{Json, Ports, SecurityRule, transport},
    spec::Listener,
};

pub(in crate::balancer::plan) struct Openings<'a> {
    /// The rules that controllers keep, and all that deny.
    rules: Vec<&'a SecurityRule<'a>>,
    node_addresses: BTreeSet<String>,
    is_being_written: bool,
}

impl<'a> Openings<'a> {
    pub(in crate::balancer::plan) fn new(planner: &Planner<'a>) -> Self {
        let (rules, nodes) = (planner.security_rules.iter(), planner.intent.nodes.iter());
        let addresses = nodes.flat_map(|node| &node.internal_ips);
        Self {
            rules: rules.filter(|it| it.is_managed || !it.allows).collect(),
            node_addresses: addresses.map(ToString::to_string).collect(),
            is_being_written: planner.is_security_group_busy(),
        }
    }

    pub(in crate::balancer::plan) fn has_entry(&self, address: &str) -> bool {
        (self.rules.iter()).any(|rule| rule.destinations.contains(address))
    }

    /// Why `listener`, at `address`, could be reached by more sources than its Service allows.
    pub(in crate::balancer::plan) fn overexposure(
        &self,
        input: &ServiceInput,
        family: IpFamily,
        address: Option<&str>,
        listener: &Listener,
    ) -> Option<Blocker> {
        let spec = input.spec.filter(|spec| spec.access.is_limited())?;
        if self.is_being_written {
            let why = "the security group is being written";
            return Some(Blocker::Waiting(why.into()));
        }
        let mut present = (self.rules.iter()).filter(|rule| match input.basics.floating_ip {
            true => address.is_some_and(|address| rule.destinations.contains(address)),
            false => !rule.destinations.is_disjoint(&self.node_addresses),
        });
        // By default a group lets in the whole virtual network.
        let deny = deny_rule(family);
        if (spec.scheme == Scheme::Internal
            && input.basics.floating_ip
            && spec.access.denies_others)
            && present.clone().all(|rule| rule.name != deny)
        {
            return Some(Blocker::Waiting(format!("{deny} lacks its address")));
        }
        let rule = &listener.properties;
        let wanted = spec.access.rules(family, &spec.access.ports);
        let port = rule["backendPort"].as_u64().filter(|port| *port != 0)?;
        let ports = Ports::from([(transport(rule["protocol"].text()), port)]);
        let is_unwanted = |rule: &SecurityRule| wanted.iter().all(|(name, _)| name != rule.name);
        let stray = present.find(|it| it.allows && it.meets(&ports) && is_unwanted(it))?;
        let (name, port) = (stray.name, &rule["frontendPort"]);
        Some(refused(format!(
            "the security rule {name} would open port {port} to other sources"
        )))
    }
}
