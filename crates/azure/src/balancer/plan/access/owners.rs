//! Whose entries in the security group an address may have.

use std::collections::{BTreeMap, BTreeSet};

use kubemoor_model::Subject;
use serde_json::Value;

use crate::balancer::plan::{Planner, ServiceInput, ServiceState, frontends_of};
use crate::balancer::{
    names,
    observe::canonical,
    resource::security_rule::Ports,
    resource::{Json, RULES},
    spec::{Annotations, keys, transport},
};

/// Who may have entries for an address, or for the Nodes' addresses.
#[derive(Default)]
pub(in crate::balancer::plan) struct RuleOwners<'a> {
    /// Those whose entries this round decides, with their ports.
    inputs: Vec<(&'a ServiceInput<'a>, Ports)>,
    /// The ports of everyone else, whose entries stay.
    others: Ports,
}

impl<'a> Planner<'a> {
    /// The stakes in each address that a Service has or had, and those in the Nodes' addresses.
    pub(in crate::balancer::plan) fn owners(
        &self,
        states: &[&ServiceState<'a>],
    ) -> (BTreeMap<String, RuleOwners<'a>>, RuleOwners<'a>) {
        let (mut owners, mut on_nodes) = (BTreeMap::<_, RuleOwners>::new(), RuleOwners::default());
        let held_by = self.ips_by_holder();
        for ServiceState {
            input, addresses, ..
        } in states
        {
            let (service, base) = (input.service, input.service.balancer_name());
            let mut ports = Ports::of_service(service);
            let mut own: BTreeSet<_> = addresses.iter().flatten().cloned().collect();
            own.extend(
                service
                    .ingress
                    .iter()
                    .map(|ingress| canonical(&ingress.to_string())),
            );
            own.extend(
                Annotations(service)
                    .additional_ips()
                    .flatten()
                    .map(|ip| ip.to_string()),
            );
            let held = held_by
                .get(service.qualified_name().as_str())
                .into_iter()
                .flatten();
            own.extend(
                held.filter_map(|ip| ip.property("ipAddress").as_str())
                    .map(canonical),
            );
            let mut node_ports = Ports::default();
            for balancer in self.cloud.balancers.values() {
                own.extend(
                    frontends_of(balancer, service)
                        .into_iter()
                        .filter_map(|frontend| self.cloud.address_of(frontend)),
                );
                for rule in balancer.named_for(RULES, &base) {
                    ports.add_rule(rule);
                    if *rule.property("enableFloatingIP") != true {
                        node_ports.add_rule(rule);
                    }
                }
            }
            if Annotations(service).flag(keys::NO_FLOATING_IP) {
                service.ports.iter().for_each(|port| {
                    node_ports.add(transport(port.protocol), port.node_port.map(u64::from))
                });
            }
            if !node_ports.is_empty() {
                on_nodes.inputs.push((input, node_ports));
            }
            for address in own {
                owners
                    .entry(address)
                    .or_default()
                    .inputs
                    .push((input, ports.clone()));
            }
        }
        // The others are known by their rules, since some may not be in the intent yet.
        let deciding: BTreeSet<_> = states
            .iter()
            .map(|state| state.input.service.balancer_name())
            .collect();
        for balancer in self.cloud.balancers.values() {
            let is_undecided = |rule: &&Value| {
                names::owner(rule["name"].text())
                    .is_some_and(|owner| !deciding.contains(&owner.to_lowercase()))
            };
            for rule in balancer.all(RULES).filter(is_undecided) {
                if let Some(address) = balancer
                    .frontend_of(rule)
                    .and_then(|frontend| self.cloud.address_of(frontend))
                {
                    owners.entry(address).or_default().others.add_rule(rule);
                }
                if *rule.property("enableFloatingIP") != true {
                    on_nodes.others.add(
                        rule.property("protocol").text(),
                        rule.property("backendPort").as_u64(),
                    );
                }
            }
        }
        let services = self.intent.services.values().map(|wanted| &wanted.service);
        for service in services.filter(|service| !deciding.contains(&service.balancer_name())) {
            for ingress in &service.ingress {
                owners
                    .entry(canonical(&ingress.to_string()))
                    .or_default()
                    .others
                    .merge(Ports::of_service(service));
            }
        }
        (owners, on_nodes)
    }
}

impl RuleOwners<'_> {
    /// On whose behalf an unwanted entry of `rule` goes: those whose ports it opens, else the Node
    /// at that address, else all who have the address. With none, it stays.
    pub(in crate::balancer::plan) fn removers(
        &self,
        rule: &Value,
        node: Option<&Subject>,
    ) -> Vec<Subject> {
        if self.others.meet(rule) {
            return Vec::new();
        }
        let subject = |(input, _): &(&ServiceInput, Ports)| input.subject.clone();
        let concerned: Vec<_> = self
            .inputs
            .iter()
            .filter(|(_, ports)| ports.meet(rule))
            .map(subject)
            .collect();
        match node {
            _ if !concerned.is_empty() => concerned,
            Some(node) => vec![node.clone()],
            None => self.inputs.iter().map(subject).collect(),
        }
    }
}
