//! The entries of a Service whose spec can't be applied now. For the rules that it has, sources
//! that it no longer allows go, and new Nodes join. Nothing is opened wider.

use std::collections::{BTreeMap, BTreeSet};

use kubemoor_model::{IpFamily, services::Sources};

use super::{Desired, Owners};
use crate::balancer::{
    FAMILIES,
    plan::{Planner, ServiceInput, published},
    resource::{NODES, Ports, RULES, SecurityRule, family_at},
    spec::allow_rules,
};

/// A Service's load-balancing rules whose packets go to the same addresses of one family.
struct Flow {
    family: IpFamily,
    /// Its frontend's address, or else [`NODES`].
    place: String,
    ports: Ports,
    /// Its frontend's address, or else the Nodes'.
    addresses: Vec<String>,
    /// The Service's additional IPs, which have the same entries.
    additional: Vec<String>,
}

impl<'a> Planner<'a> {
    pub(super) fn follow_as_built(
        &self,
        input: &'a ServiceInput<'a>,
        owners: &Owners,
        desired: &mut Desired<'a>,
    ) {
        let base = input.service.balancer_name();
        let own = Vec::from_iter(self.cloud.forwardings(&base).filter(|_| !input.leaving));
        let published = BTreeSet::from_iter(published(input.service));
        let mut additional = Vec::from_iter(self.cloud.additional_ips(input.service, input.basics));
        additional.retain(|ip| published.contains(ip));
        let mut flows = BTreeMap::new();
        for (rule, family) in own.iter().flat_map(|rule| FAMILIES.map(|it| (rule, it))) {
            let Some(place) = rule.place() else { continue };
            let is_published = rule
                .address
                .as_ref()
                .is_some_and(|it| published.contains(it));
            let new = || Flow {
                family,
                place: place.to_owned(),
                ports: Ports::new(),
                addresses: match rule.floats {
                    true => Vec::from_iter(rule.address.clone().filter(|_| family == rule.family)),
                    // Upstream lists the Nodes in both families, but only for a Service that asks for them.
                    false if input.basics.floating_ip && family != rule.family => Vec::new(),
                    false => {
                        let mut balancers = self.cloud.balancers_of(rule.scheme);
                        let balancer = balancers.find(|it| it.get(RULES, rule.name).is_some());
                        self.backend_addresses(input.service, balancer, family)
                    }
                },
                additional: additional
                    .iter()
                    .filter(|ip| is_published && family_at(ip) == family)
                    .cloned()
                    .collect(),
            };
            let flow = flows
                .entry((family, rule.floats, &rule.address))
                .or_insert_with(new);
            flow.ports.insert((rule.protocol, rule.port));
        }
        for flow in flows.values().filter(|flow| !flow.addresses.is_empty()) {
            self.follow(input, flow, owners, desired);
        }
    }

    fn follow(
        &self,
        input: &'a ServiceInput<'a>,
        flow: &Flow,
        owners: &Owners,
        desired: &mut Desired<'a>,
    ) {
        let (access, on_nodes) = (&input.basics.access, flow.place == NODES);
        let is_own = |ip: &String| match on_nodes {
            true => family_at(ip) == flow.family && owners.is_node(ip),
            false => *ip == flow.place,
        };
        let lists_own = |rule: &SecurityRule| match on_nodes {
            true => rule.destinations.iter().any(is_own),
            false => rule.destinations.contains(&flow.place),
        };
        let mut present = (self.rule_index).near(Some(&*flow.place).filter(|_| !on_nodes));
        present
            .retain(|rule| rule.is_managed && rule.applies_to_any(&flow.ports) && lists_own(rule));
        let mut ports = flow.ports.clone();
        if ports.remove(&("*", 0)) {
            ports.extend(&access.ports);
        }
        let mut addresses = flow.addresses.clone();
        let is_harmless =
            |ip: &&String| self.may_add_entries(ip) && self.check_claims(input, ip, &ports).is_ok();
        addresses.extend(flow.additional.iter().filter(is_harmless).cloned());
        let mut is_narrowed = access.denies_others && present.iter().all(|rule| rule.allows);
        for rule in present.iter().filter(|rule| rule.allows) {
            let sources = Sources::from_iter(rule.sources());
            if access.forbids(&sources) {
                is_narrowed = true;
                let is_its = |ip: &String| {
                    self.is_additional(input, ip)
                        && !self.claims.serves_another(rule, ip, input.subject)
                };
                self.evict(input, rule, |ip| is_own(ip) || is_its(ip), desired);
            } else if self.claims.opened_by(rule, &sources, &flow.place).is_some() {
                // The rule goes for another Service's sake, so this one's ports need one of their own.
                let kept =
                    Ports::from_iter(ports.iter().filter(|port| rule.applies_to(**port)).copied());
                if self.check_claims(input, &flow.place, &kept).is_ok() {
                    desired.add(
                        input,
                        allow_rules(flow.family, &rule.source_texts(), &kept),
                        &flow.addresses,
                        on_nodes,
                    );
                }
            } else if on_nodes {
                self.evict(input, rule, |ip| is_own(ip) && owners.has_left(ip), desired);
                let same = (rule.name.to_owned(), rule.document["properties"].clone());
                desired.add(input, vec![same], &flow.addresses, true);
            }
        }
        let can_add = access.room(flow.family, addresses.len()).fits()
            && self.check_claims(input, &flow.place, &ports).is_ok();
        if is_narrowed && can_add {
            // The spec's sources are meant for the spec's ports, not for one that it has given up.
            let is_asked = |(protocol, number): &(&str, u64)| {
                input.service.ports.iter().any(|it| {
                    (*protocol == "*" || protocol.eq_ignore_ascii_case(&it.protocol.to_string()))
                        && [Some(it.port), it.node_port].contains(&u16::try_from(*number).ok())
                })
            };
            let ports = ports.iter().copied().filter(is_asked).collect();
            desired.add(
                input,
                access.allow_rules(flow.family, &ports),
                &addresses,
                on_nodes,
            );
        }
        self.deny(
            input,
            flow.family,
            &flow.addresses,
            &ports,
            on_nodes,
            desired,
        );
    }

    /// Whether a Service may have entries at `address` for naming it, now or before.
    fn is_additional(&self, input: &ServiceInput, address: &String) -> bool {
        let verdicts = self.cloud.additional.get(&input.service.balancer_name());
        let is_published = || {
            input
                .service
                .ingress
                .iter()
                .any(|it| it.as_str() == address)
        };
        !self.cloud.foreign_addresses.contains(address)
            && verdicts
                .and_then(|it| it.get(address))
                .copied()
                .unwrap_or_else(is_published)
    }

    fn evict(
        &self,
        input: &ServiceInput<'a>,
        rule: &SecurityRule<'a>,
        goes: impl Fn(&String) -> bool,
        desired: &mut Desired<'a>,
    ) {
        for address in rule.destinations.iter().filter(|ip| goes(ip)) {
            (desired.evictions).insert((rule.name, address.clone()), input.subject);
        }
    }
}
