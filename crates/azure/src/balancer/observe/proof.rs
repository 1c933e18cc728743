//! What shows that an IP, an address or a security rule is ours, where a name could be anyone's.
//! What was proven once is remembered, since the proof may go before the thing itself.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use kubemoor_model::services::{BackendNode, Exclusion, Scheme, Service};
use serde_json::Value;

use super::Observed;
use crate::balancer::{
    AzureBalancers, Intent, Settings, Wanted,
    names::owner,
    resource::{
        FRONTENDS, HEIR_TAG, IpIndex, Json, Ports, ResourceId, SecurityRule, canonical, holders,
    },
    spec::{Basics, FamilySpec},
};

/// For each additional IP of a Service, whether the Service may use it.
pub(in crate::balancer) type Verdicts = BTreeMap<String, bool>;

impl AzureBalancers {
    pub(super) fn prove(&self, intent: &Intent, seen: &mut Observed) {
        let cache = &mut *self.cache.lock();
        let services = intent.services.values();
        let bases = BTreeSet::from_iter(services.map(|it| it.service.balancer_name()));
        cache.own_ips.retain(|id| {
            seen.ips.contains_key(id)
                || id
                    .group()
                    .is_none_or(|it| !seen.ip_groups.get(it).is_some_and(Result::is_ok))
        });
        cache.own_ips.extend(used_ips(intent, seen, &self.settings));
        seen.own_ips.clone_from(&cache.own_ips);

        let own = seen.frontend_addresses(intent);
        let is_anothers = |ip: &&Value| {
            serving(ip).is_some_and(|it| !bases.contains(&it)) && !seen.own_ips.contains(&ip.key())
        };
        let listed = seen
            .ips
            .values()
            .filter(is_anothers)
            .filter_map(|ip| ip.address("ipAddress"));
        let elsewhere = cache
            .served_elsewhere
            .iter()
            .filter(|(_, base)| !bases.contains(*base));
        let known = BTreeSet::from_iter(seen.ips.values().filter_map(|ip| ip.address("ipAddress")));
        let elsewhere = elsewhere
            .map(|(address, _)| address.clone())
            .filter(|it| !known.contains(it));
        seen.foreign_addresses = listed
            .chain(elsewhere)
            .filter(|it| !own.contains(it))
            .collect();

        let group = seen.security_group.clone();
        let mut rules = SecurityRule::all(group.as_ref());
        rules.retain(|rule| rule.is_managed);
        seen.node_rules = node_rules(intent, seen, &rules, &cache.node_rules);
        // Every cluster shares the rule that denies all ports, so it must prove itself each time.
        let specific = rules
            .iter()
            .filter(|it| seen.node_rules.contains(it.name) && !it.has_all_ports());
        cache.node_rules = specific.map(|it| it.name.to_owned()).collect();

        let judge = Judge::new(intent, seen, &rules, &cache.additional);
        let verdicts = intent
            .services
            .values()
            .map(|it| (it.service.balancer_name(), judge.verdicts(it)));
        let verdicts = BTreeMap::from_iter(verdicts);
        cache.additional.clone_from(&verdicts);
        seen.additional = verdicts;
    }
}

/// The balancer name of the Service, of any cluster, that a public IP was made for or is in use by.
pub(super) fn serving(ip: &Value) -> Option<String> {
    owner(ip.property("ipConfiguration").key().name()).or_else(|| ip.made_for())
}

/// The IPs that are named for a Service or were left to one, or that one uses whose name is in their tag.
fn used_ips(intent: &Intent, seen: &Observed, settings: &Settings) -> Vec<ResourceId> {
    let is_used = |ip: &Value, wanted: &Wanted| {
        let (service, address) = (&wanted.service, ip.address("ipAddress").unwrap_or_default());
        let mut frontends = seen.frontends_of(Scheme::Public, service);
        let is_published = service
            .ingress
            .iter()
            .any(|it| canonical(it.as_str()) == address)
            && wanted
                .parsed
                .basics
                .additional_ips
                .iter()
                .all(|it| it.to_string() != address);
        // An IP still names its frontend for a while after that has gone.
        let user = ip.property("ipConfiguration").key();
        frontends.any(|it| it.public_ip() == ip.key())
            || (is_published && (user.is_empty() || settings.is_own_balancer(&seen.cluster, &user)))
    };
    let bases = BTreeSet::from_iter(
        intent
            .services
            .values()
            .map(|it| it.service.balancer_name()),
    );
    let is_proven = |ip: &&Value| {
        let subjects = holders(ip, &intent.cluster_name)
            .into_iter()
            .filter_map(|it| format!("service/{it}").parse().ok());
        ip.made_for().is_some_and(|base| bases.contains(&base))
            || bases.contains(ip["tags"][HEIR_TAG].text())
            || subjects
                .filter_map(|it| intent.services.get(&it))
                .any(|wanted| is_used(ip, wanted))
    };
    seen.ips.values().filter(is_proven).map(Json::key).collect()
}

/// The rules that serve our Nodes. One Node's word is not enough: a rule must list several, or have
/// a node port of ours.
fn node_rules(
    intent: &Intent,
    seen: &Observed,
    rules: &[SecurityRule],
    known: &BTreeSet<String>,
) -> BTreeSet<String> {
    let mut ports = Ports::from_iter(
        seen.forwardings("")
            .filter(|it| !it.floats)
            .map(|it| (it.protocol, it.port)),
    );
    ports.extend(
        intent
            .services
            .values()
            .flat_map(|it| &it.parsed.basics.node_ports),
    );
    let is_ours = |node: &&BackendNode| node.exclusion != Some(Exclusion::Elsewhere);
    let frontends = seen.all_frontend_addresses();
    let nodes = intent.nodes.iter().chain(&seen.departed).filter(is_ours);
    let mut names = BTreeMap::from_iter(nodes.flat_map(|node| {
        node.internal_ips
            .iter()
            .map(|ip| (ip.to_string(), &node.name))
    }));
    names.retain(|ip, _| !frontends.contains(ip));
    let enough = intent.nodes.iter().filter(is_ours).count().clamp(1, 2);
    let serves_nodes = |rule: &&SecurityRule| {
        let listed =
            BTreeSet::from_iter(rule.destinations.iter().filter_map(|ip| names.get(ip))).len();
        known.contains(rule.name)
            || listed >= enough
            || (listed > 0 && !rule.has_all_ports() && rule.meets(&ports))
    };
    rules
        .iter()
        .filter(serves_nodes)
        .map(|rule| rule.name.to_owned())
        .collect()
}

/// Decides which additional IPs may be used. Only those are published, so a Service's status is the
/// record of which addresses' entries are its own.
struct Judge<'a> {
    seen: &'a Observed,
    earlier: &'a BTreeMap<String, Verdicts>,
    /// The rules that list each address.
    rules: BTreeMap<&'a str, Vec<&'a SecurityRule<'a>>>,
    nodes: BTreeSet<String>,
    /// The addresses that any of our Services has, or may use.
    ours: BTreeSet<String>,
}

impl<'a> Judge<'a> {
    fn new(
        intent: &Intent,
        seen: &'a Observed,
        all: &'a [SecurityRule<'a>],
        earlier: &'a BTreeMap<String, Verdicts>,
    ) -> Self {
        let mut rules = BTreeMap::<_, Vec<_>>::new();
        for (address, rule) in all
            .iter()
            .flat_map(|rule| rule.destinations.iter().map(move |it| (it, rule)))
        {
            rules.entry(address.as_str()).or_default().push(rule);
        }
        let mut ours = seen.frontend_addresses(intent);
        ours.extend(
            intent
                .services
                .values()
                .flat_map(|it| &it.service.ingress)
                .map(|it| canonical(it.as_str())),
        );
        ours.extend(
            earlier
                .values()
                .flatten()
                .filter(|(_, is_usable)| **is_usable)
                .map(|(ip, _)| ip.clone()),
        );
        let nodes = intent.nodes.iter().flat_map(|node| &node.internal_ips);
        Self {
            seen,
            earlier,
            rules,
            nodes: nodes.map(ToString::to_string).collect(),
            ours,
        }
    }

    fn verdicts(&self, wanted: &Wanted) -> Verdicts {
        let (seen, service) = (self.seen, &wanted.service);
        let earlier = self.earlier.get(&service.balancer_name());
        let published =
            BTreeSet::from_iter(service.ingress.iter().map(|it| canonical(it.as_str())));
        let frontends = seen
            .balancers
            .values()
            .flat_map(|it| it.frontends_of(service));
        let own = BTreeSet::from_iter(frontends.filter_map(|it| seen.address_of(it)));
        // A process that stopped may have written the entries, and not the status.
        let may_have_written = |rule: &&SecurityRule| {
            earlier.is_none()
                && !own.is_empty()
                && (seen.node_rules.contains(rule.name)
                    || !rule.destinations.is_disjoint(&own)
                    || own
                        .iter()
                        .all(|it| it.contains(':') != rule.name.contains("IPv6")))
        };
        let is_usable = |ip: &String| {
            let was_usable = earlier.is_some_and(|it| it.get(ip) == Some(&true));
            match (is_private(ip), self.nodes.contains(ip)) {
                _ if seen.foreign_addresses.contains(ip) => false,
                (true, is_node) => {
                    !is_node
                        && !own.contains(ip)
                        && (was_usable || (earlier.is_none() && published.contains(ip)))
                }
                _ if was_usable || published.contains(ip) => true,
                (_, is_node) => {
                    !is_node
                        && (self.ours.contains(ip)
                            || self
                                .rules
                                .get(ip.as_str())
                                .into_iter()
                                .flatten()
                                .all(may_have_written))
                }
            }
        };
        let named = wanted
            .parsed
            .basics
            .additional_ips
            .iter()
            .map(ToString::to_string);
        let mut verdicts = Verdicts::from_iter(named.map(|ip| (ip.clone(), is_usable(&ip))));
        // An address that is named no more is remembered until its entries are gone.
        for (ip, was_usable) in earlier.into_iter().flatten() {
            if !own.contains(ip)
                && (published.contains(ip) || (*was_usable && self.rules.contains_key(ip.as_str())))
            {
                verdicts.entry(ip.clone()).or_insert(*was_usable);
            }
        }
        verdicts
    }
}

/// Whether `address` is from a range that is meant for virtual networks.
pub(in crate::balancer) fn is_private(address: &str) -> bool {
    match address.parse() {
        Ok(IpAddr::V4(ip)) => ip.is_private() || matches!(ip.octets(), [100, 64..128, ..]),
        Ok(IpAddr::V6(ip)) => ip.is_unique_local(),
        Err(_) => false,
    }
}

impl Observed {
    /// The addresses of the frontends that our Services use.
    pub(in crate::balancer) fn frontend_addresses(&self, intent: &Intent) -> BTreeSet<String> {
        let of = |wanted: &Wanted| {
            Vec::from_iter(
                self.balancers
                    .values()
                    .flat_map(|it| it.frontends_of(&wanted.service)),
            )
        };
        intent
            .services
            .values()
            .flat_map(of)
            .filter_map(|it| self.address_of(it))
            .collect()
    }

    /// The addresses that are no machine's, whatever a Node says: all frontends' and public IPs'.
    pub(in crate::balancer) fn all_frontend_addresses(&self) -> BTreeSet<String> {
        let frontends = self.balancers.values().flat_map(|it| it.all(FRONTENDS));
        let public = self.ips.values().filter_map(|ip| ip.address("ipAddress"));
        frontends
            .filter_map(|it| self.address_of(it))
            .chain(public)
            .collect()
    }

    /// The additional IPs that a Service names and may use.
    pub(in crate::balancer) fn additional_ips<'s>(
        &'s self,
        service: &Service,
        basics: &'s Basics,
    ) -> impl Iterator<Item = String> + use<'s> {
        let verdicts = self.additional.get(&service.balancer_name());
        let named = basics.additional_ips.iter().map(ToString::to_string);
        named.filter(move |ip| verdicts.is_some_and(|it| it.get(ip) == Some(&true)))
    }

    /// The existing addresses that a Service asks for and could get.
    pub(in crate::balancer) fn asked_addresses(
        &self,
        wanted: &Wanted,
        ips: &IpIndex,
    ) -> Vec<String> {
        let Ok(spec) = &wanted.parsed.spec else {
            return Vec::new();
        };
        let is_free = |ip: &&Value| {
            let user = ip.property("ipConfiguration").key();
            ip.key().group() == Some(&wanted.parsed.basics.ip_group)
                && (user.is_empty() || self.balancers.contains_key(&user.owner()))
        };
        let address = |asked: &FamilySpec| {
            let address = asked.address.map(|ip| ip.to_string());
            let meant = match (spec.scheme, &asked.ip_name) {
                (Scheme::Internal, _) => return address.filter(|it| is_private(it)),
                (Scheme::Public, Some(name)) => ips.named(name),
                (Scheme::Public, None) => ips.at(&address?),
            };
            meant.iter().copied().find(is_free)?.address("ipAddress")
        };
        spec.families.iter().filter_map(address).collect()
    }
}
