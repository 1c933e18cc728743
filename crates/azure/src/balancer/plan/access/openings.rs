//! What the security group lets in now. A load balancer and the group are written apart, so a rule
//! that forwards must not meet an entry that was meant for something else.

use std::collections::{BTreeMap, BTreeSet};

use kubemoor_model::{IpFamily, Standing};
use serde_json::Value;

use crate::balancer::plan::{
    Blocker, Planner, ServiceState, balancer::BalancerDraft, frontend::FrontendChoice, frontends_of,
};
use crate::balancer::{
    names::deny_rule,
    observe::canonical,
    resource::security_rule::{Ports, destinations, is_managed},
    resource::{FRONTENDS, Json, Progress, SECURITY_RULES, progress},
    settings::Side,
    spec::{Listener, Spec},
};

#[derive(Default)]
pub(in crate::balancer::plan) struct Openings<'a> {
    /// The rules that controllers keep, by destination.
    at_address: BTreeMap<String, Vec<&'a Value>>,
    /// Those of them that have a Node's address.
    at_nodes: Vec<&'a Value>,
    is_being_written: bool,
}

impl<'a> Openings<'a> {
    pub(in crate::balancer::plan) fn new(planner: &Planner<'a>) -> Self {
        let mut openings = Self::default();
        let Some(group) = &planner.cloud.security_group else {
            return openings;
        };
        openings.is_being_written = progress(group) == Progress::Running;
        let nodes = planner.intent.nodes.iter();
        let nodes = nodes.flat_map(|node| node.internal_ips.iter().map(ToString::to_string));
        let nodes: BTreeSet<_> = nodes.collect();
        let rules = group.property(SECURITY_RULES).items().iter();
        for rule in rules.filter(|rule| is_managed(rule) || rule.property("access").is("Deny")) {
            let addresses = destinations(rule);
            if !addresses.is_disjoint(&nodes) {
                openings.at_nodes.push(rule);
            }
            for address in addresses {
                openings.at_address.entry(address).or_default().push(rule);
            }
        }
        openings
    }

    /// Why `listener`, at `address`, could be reached by more sources than its Service allows.
    fn overexposure(
        &self,
        spec: &Spec,
        family: IpFamily,
        address: Option<&str>,
        listener: &Listener,
    ) -> Option<Blocker> {
        if spec.access.sources().is_empty() {
            return None;
        }
        if self.is_being_written {
            let why = "the security group is being written";
            return Some(Standing::Waiting(why.to_owned()));
        }
        let present = match spec.floating_ip {
            true => address.and_then(|address| self.at_address.get(address)),
            false => Some(&self.at_nodes),
        };
        let present = present.map_or(&[][..], Vec::as_slice);
        let rules = spec.access.rules(family);
        let is_wanted = |name: &str| rules.iter().any(|(wanted, _)| wanted == name);
        // By default a group lets in the whole virtual network.
        let deny = deny_rule(family);
        if spec.side == Side::Internal
            && spec.floating_ip
            && is_wanted(&deny)
            && !present.iter().any(|rule| rule["name"].is(&deny))
        {
            return Some(Standing::Waiting(format!("{deny} lacks its address")));
        }
        let (rule, mut ports) = (&listener.properties, Ports::default());
        let port = rule["backendPort"].as_u64().filter(|port| *port != 0);
        ports.add(rule["protocol"].text(), port);
        let stray = present.iter().find(|rule| {
            rule.property("access").is("Allow")
                && !is_wanted(rule["name"].text())
                && ports.meet(rule)
        })?;
        Some(Standing::Refused(format!(
            "the security rule {} would open port {} to other sources",
            stray["name"].text(),
            rule["frontendPort"]
        )))
    }
}

/// How one Service's edits of a load balancer must give way to the security group.
#[derive(Default)]
pub(in crate::balancer::plan) struct AccessOrder<'a> {
    /// Its unwanted entries must go before the edits.
    pub(in crate::balancer::plan) narrows_first: bool,
    /// The names of the rules that must not forward yet, and why.
    pub(in crate::balancer::plan) withheld: Vec<(&'a str, Blocker)>,
}

impl BalancerDraft<'_> {
    pub(in crate::balancer::plan) fn access_order<'a>(
        &self,
        state: &ServiceState<'a>,
        spec: &Spec,
        choices: &[FrontendChoice],
        openings: &Openings,
    ) -> AccessOrder<'a> {
        let (service, mut access_order) = (state.input.service, AccessOrder::default());
        for (family_ip, choice) in state.ips.iter().zip(choices) {
            let (family_spec, frontend) = match choice {
                FrontendChoice::Existing(name) => {
                    (family_ip.family_spec, self.balancer.get(FRONTENDS, name))
                }
                FrontendChoice::New(frontend) => (family_ip.family_spec, Some(frontend)),
            };
            let address = frontend.and_then(|frontend| self.cloud.address_of(frontend));
            for listener in &family_spec.listeners {
                let Some(overexposure) =
                    openings.overexposure(spec, family_spec.family, address.as_deref(), listener)
                else {
                    continue;
                };
                access_order.narrows_first = true;
                let forwards = self.rule_at(choice, listener).is_some_and(|rule| {
                    *rule.property("backendPort") == listener.properties["backendPort"]
                });
                if !forwards {
                    access_order
                        .withheld
                        .push((listener.name.as_str(), overexposure));
                }
            }
        }
        // An address that is not in the status is forgotten with its frontend.
        let is_published = |address: &str| {
            (service.ingress.iter()).any(|ip| canonical(&ip.to_string()) == address)
        };
        access_order.narrows_first |= frontends_of(&self.balancer, service)
            .into_iter()
            .filter(|old| {
                !(choices.iter().filter_map(FrontendChoice::existing))
                    .any(|kept| old["name"].is(kept))
            })
            .filter_map(|old| self.cloud.address_of(old))
            .any(|address| openings.at_address.contains_key(&address) && !is_published(&address));
        access_order
    }
}
