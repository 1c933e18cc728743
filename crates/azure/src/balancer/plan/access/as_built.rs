//! The entries of a Service whose spec can't be applied now. For the rules that it has, sources
//! that it no longer allows go, and new Nodes join. Nothing is opened wider.

use std::collections::{BTreeMap, BTreeSet};

use kubemoor_model::IpFamily;

use super::{Desired, Owners};
use crate::balancer::{
    FAMILIES,
    names::{deny_rule, owner},
    plan::{Planner, ServiceInput, published},
    resource::{Forwarding, Ports, SecurityRule},
};

/// A Service's load-balancing rules whose packets go to the same addresses of one family.
struct Flow<'f> {
    family: IpFamily,
    forwardings: Vec<&'f Forwarding<'f>>,
    /// Its frontend's address, or else the Nodes'.
    addresses: Vec<String>,
    /// The Service's additional IPs, which have the same entries.
    additional: Vec<String>,
    floats: bool,
    is_published: bool,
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
        let mut additional = BTreeSet::from_iter(published(input.service));
        additional.retain(|ip| own.iter().all(|it| it.address.as_ref() != Some(ip)));
        let mut flows = BTreeMap::new();
        for (rule, family) in own.iter().flat_map(|rule| FAMILIES.map(|it| (rule, it))) {
            let is_published = published(input.service).any(|ip| Some(ip) == rule.address);
            let counts =
                |ip: &&String| is_published && ip.contains(':') == (family == IpFamily::V6);
            let new = || Flow {
                family,
                forwardings: Vec::new(),
                addresses: match rule.floats {
                    true => Vec::from_iter(rule.address.clone().filter(|_| family == rule.family)),
                    false => self.backend_addresses(rule.scheme, family),
                },
                additional: additional.iter().filter(counts).cloned().collect(),
                floats: rule.floats,
                is_published,
            };
            let flow = flows.entry((family, rule.floats, &rule.address));
            flow.or_insert_with(new).forwardings.push(rule);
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
        let addresses = [&flow.addresses[..], &flow.additional].concat();
        let is_own = |ip: &String| {
            let is_of_family = ip.contains(':') == (flow.family == IpFamily::V6);
            (!flow.floats && is_of_family && owners.is_node(ip)) || addresses.contains(ip)
        };
        let present = Vec::from_iter(self.security_rules.iter().filter(|rule| {
            rule.is_managed
                && flow.forwardings.iter().any(|it| rule.carries(it))
                && rule.destinations.iter().any(is_own)
        }));
        let access = input.basics.access.as_ref();
        let is_too_wide = |rule: &SecurityRule| {
            let sources = rule.sources().collect();
            rule.allows
                && access.is_some_and(|it| it.sources().first_outside(&sources).is_some())
                && !self.serves_another(rule, flow)
        };
        // A deny rule covers all ports, so it goes on Nodes only where the Service asks for that.
        let lacks_deny = access.is_some_and(|access| access.denies_others)
            && flow.is_published
            && (flow.floats || !input.basics.floating_ip)
            && present.iter().all(|it| it.name != deny_rule(flow.family));
        if let Some(access) =
            access.filter(|_| lacks_deny || present.iter().any(|it| is_too_wide(it)))
        {
            let mut ports =
                Ports::from_iter(flow.forwardings.iter().map(|it| (it.protocol, it.port)));
            if ports.remove(&("*", 0)) {
                ports.extend(&access.ports);
            }
            let rules = access.rules(flow.family, &ports);
            desired.add(input, rules, &addresses, !flow.floats);
        }
        for rule in present {
            let is_too_wide = is_too_wide(rule);
            let goes = |ip: &&String| is_own(ip) && (is_too_wide || owners.has_left(ip));
            for address in rule.destinations.iter().filter(goes) {
                (desired.evictions).insert((rule.name, address.clone()), input.subject);
            }
            if !flow.floats && !is_too_wide {
                let same = (rule.name.to_owned(), rule.document["properties"].clone());
                desired.add(input, vec![same], &flow.addresses, true);
            }
        }
    }

    /// Whether another Service's packets to the same addresses need `rule`.
    fn serves_another(&self, rule: &SecurityRule, flow: &Flow) -> bool {
        self.cloud.forwardings("").any(|other| {
            let is_beside = |own: &&Forwarding| {
                own.destination() == other.destination() && owner(own.name) != owner(other.name)
            };
            rule.carries(&other) && flow.forwardings.iter().any(is_beside)
        })
    }
}
