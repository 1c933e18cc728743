//! What a write would do, for the checker. It compares the write with the read, and knows nothing
//! of the Services or of the planner.

use std::collections::{BTreeMap, BTreeSet};

use kubemoor_model::{
    ProviderId,
    services::{Effect, HeldAddress, Scheme, Sources, Target},
};
use serde_json::Value;

use super::{
    names::{self, SHARED_PROBE},
    observe::Observed,
    resource::{
        self, BALANCER_PARTS, Balancer, CONNECTIONS, FRONTENDS, Forwarding, Json, Member,
        MemberKind, POOLS, PROBES, RULES, ResourceId, RuleIndex, SERVICES_TAG, SecurityRule,
        VIRTUAL_NETWORK, is_live, is_tagged_for, linked_frontends, live_connections, short_id, tag,
    },
    settings::Settings,
    spec::keys,
    write::{Kind, Write},
};

pub(super) fn of(write: &Write, seen: &Observed, settings: &Settings) -> Vec<Effect> {
    let id = write.key();
    let effects = match (write.kind, &write.body) {
        (Kind::PublicIp, None) => seen.ips.get(&id).map(|ip| {
            let (mut address, mark) = (public_address(ip), ip_mark(ip, seen));
            // An IP by itself is tied to no load balancer.
            let names = settings
                .configurations
                .iter()
                .map(|it| ("balancer", it.name.clone()));
            address.traits.extend(names);
            vec![Effect::LoseAddress { address, mark }]
        }),
        (Kind::Balancer(scheme), body) => {
            let new = Balancer::new(&write.id, scheme, body.clone().unwrap_or_default());
            let old = seen.balancers.get(&id).into_iter();
            let lost = old.flat_map(|old| lost_parts(old, &new, seen, settings));
            Some(lost.chain(new_forwardings(&new, seen)).collect())
        }
        (Kind::SecurityGroup, body) => {
            let [old, new] = [&seen.security_group, body].map(|it| SecurityRule::all(it.as_ref()));
            let mut effects = lost_entries(&old, &new, seen);
            effects.extend(new_sources(&old, &new, seen));
            effects.extend(lifted_denials(&old, &new, seen));
            Some(effects)
        }
        // When the config changes the pools' type, all members of the old type must leave.
        (Kind::Pool, Some(new)) if settings.by_address => lost_addresses(&id, new, seen),
        (Kind::Member(_), Some(new)) if !settings.by_address => {
            (seen.members.get(&id)).map(|old| lost_links(old, new, seen))
        }
        (Kind::Link | Kind::Connection, _) => Some(link_effects(write, seen)),
        _ => None,
    };
    effects.unwrap_or_default()
}

/// An IP's tag marks it only beside other proof, as another cluster's may list the same names.
fn ip_mark(ip: &Value, seen: &Observed) -> String {
    let is_proven = seen.own_ips.contains(&ip.key());
    format!(
        "{} {}",
        ip.made_for().unwrap_or_default(),
        if is_proven { tag(ip, SERVICES_TAG) } else { "" }
    )
}

fn public_address(ip: &Value) -> HeldAddress {
    HeldAddress {
        address: ip.address("ipAddress").unwrap_or_default(),
        scheme: Scheme::Public,
        traits: vec![
            ("group", ip.key().group().unwrap_or_default().to_owned()),
            ("name", ip.name().to_owned()),
            ("owner", ip.made_for().unwrap_or_default()),
            ("prefix", ip.property("publicIPPrefix").id().to_owned()),
            ("ip tags", format!("{:?}", resource::ip_tags(ip))),
        ],
    }
}

fn held_address(frontend: &Value, seen: &Observed, settings: &Settings) -> HeldAddress {
    if let Some(ip) = seen.ips.get(&frontend.public_ip()) {
        return public_address(ip);
    }
    let owner = names::owner(frontend.name()).unwrap_or_default();
    let subnet = resource::referred(frontend, "subnet");
    // The empty name stands for the subnet of a Service that names none.
    let is_default = frontend.name().trim_end_matches("-IPv6") == owner
        || (settings.subnet.iter()).any(|default| default.eq_ignore_ascii_case(subnet));
    let mut traits = vec![("owner", owner), ("subnet", subnet.to_owned())];
    traits.extend(is_default.then(|| ("subnet", String::new())));
    HeldAddress {
        address: seen.address_of(frontend).unwrap_or_default(),
        scheme: Scheme::Internal,
        traits,
    }
}

fn user_names(balancer: &Balancer, kind: &'static str, name: &str) -> Vec<String> {
    let users = balancer.users(kind, name);
    users.map(|rule| rule.name().to_owned()).collect()
}

/// A shared frontend is named for its first Service only, so its rules mark it too.
fn frontend_mark(balancer: &Balancer, name: &str) -> String {
    format!("{name} {}", user_names(balancer, FRONTENDS, name).join(" "))
}

fn lost_parts(old: &Balancer, new: &Balancer, seen: &Observed, settings: &Settings) -> Vec<Effect> {
    let mut effects = Vec::new();
    for kind in BALANCER_PARTS {
        for part in old.all(kind) {
            let name = part.name();
            let keeps_address = |kept| seen.address_of(kept) == seen.address_of(part);
            if new.get(kind, name).is_some_and(keeps_address) {
                continue;
            }
            let what = format!("{}/{kind}/{name}", short_id(&old.id));
            let is_shared = kind == POOLS || (kind == PROBES && part["name"].is(SHARED_PROBE));
            let link = seen.link_on(old, name).filter(|_| kind == FRONTENDS);
            effects.extend(link.map(|it| disconnect(it, live_connections(it), seen)));
            effects.push(match kind {
                FRONTENDS => {
                    let mut address = held_address(part, seen, settings);
                    let configuration = settings.configuration_of(old);
                    (address.traits).extend(configuration.map(|it| ("balancer", it.name.clone())));
                    let mark = frontend_mark(old, name);
                    Effect::LoseAddress { address, mark }
                }
                _ if is_shared => {
                    let users = user_names(new, kind, name);
                    Effect::RemoveShared { what, users }
                }
                _ => {
                    let mark = name.to_owned();
                    Effect::Remove { what, mark }
                }
            });
        }
    }
    effects
}

/// A private link service is its frontend's Services', but only if it has our cluster's tag.
fn link_mark(link: &Value, seen: &Observed) -> String {
    let mark = |id: ResourceId| Some(frontend_mark(seen.balancers.get(&id.owner())?, id.name()));
    let marks: Option<Vec<_>> = linked_frontends(link).map(mark).collect();
    let marks = marks
        .filter(|_| is_tagged_for(link, &seen.cluster))
        .unwrap_or_default();
    marks.join(" ")
}

fn disconnect(link: &Value, connections: usize, seen: &Observed) -> Effect {
    Effect::Disconnect {
        what: short_id(link.id()).to_owned(),
        mark: link_mark(link, seen),
        connections,
        asked_by: keys::full(keys::PRIVATE_LINK),
    }
}

fn link_effects(write: &Write, seen: &Observed) -> Vec<Effect> {
    let (what, old) = (
        short_id(&write.id).to_owned(),
        seen.links.get(&write.key().owner()),
    );
    let mark = old
        .or(write.body.as_ref())
        .map(|it| link_mark(it, seen))
        .unwrap_or_default();
    let lost = old.map(|old| match &write.body {
        Some(new) if linked_frontends(new).eq(linked_frontends(old)) => 0,
        None if write.kind == Kind::Connection => {
            let all = old.property(CONNECTIONS).items().iter();
            all.filter(|it| it.key() == write.key() && is_live(it))
                .count()
        }
        _ => live_connections(old),
    });
    let change = match write.body {
        None => Effect::Remove { what, mark },
        // It admits no source of its own, but must be ours to write.
        Some(_) => Effect::Admit {
            what,
            mark,
            port: None,
            sources: Sources::default(),
        },
    };
    let cut_off = old
        .zip(lost)
        .map(|(link, count)| disconnect(link, count, seen));
    std::iter::once(change).chain(cut_off).collect()
}

fn admit(mark: &str, sources: Sources) -> Option<Effect> {
    sources.iter().next()?;
    Some(Effect::Admit {
        what: "a security rule".to_owned(),
        mark: mark.to_owned(),
        port: None,
        sources,
    })
}

/// A new load-balancing rule lets in whomever a controller's security rule admits to its port, and on
/// the internal balancer the virtual network too, unless a rule denies it.
fn new_forwardings(new: &Balancer, seen: &Observed) -> Vec<Effect> {
    let rules = SecurityRule::all(seen.security_group.as_ref());
    let rules = RuleIndex::new(&rules);
    let old: BTreeSet<_> = seen.forwardings("").collect();
    let admitted = |forwarding: Forwarding| {
        let reaches =
            |rule: &SecurityRule| forwarding.destination().is_some_and(|it| rule.reaches(it));
        let met = (rules.along(&forwarding).into_iter())
            .filter(|it| it.is_managed && reaches(it) && it.carries(&forwarding));
        let is_open = forwarding.scheme == Scheme::Internal
            && forwarding.floats
            && met.clone().all(|it| it.allows);
        let listed = met.filter(|it| it.allows).flat_map(SecurityRule::sources);
        let sources = listed
            .chain(is_open.then(|| VIRTUAL_NETWORK.into()))
            .collect();
        admit(forwarding.name, sources)
    };
    let added = (seen.forwardings_in(new, "")).filter(|it| !old.contains(it));
    added.filter_map(admitted).collect()
}

fn new_sources(old: &[SecurityRule], new: &[SecurityRule], seen: &Observed) -> Vec<Effect> {
    let groups = [old, new].map(RuleIndex::new);
    let gained = |address: Option<&str>, applies: &dyn Fn(&SecurityRule) -> bool| {
        let [old, new] = groups.each_ref().map(|rules| {
            let open =
                (rules.near(address).into_iter()).filter(|rule| rule.allows && applies(rule));
            BTreeSet::from_iter(open.flat_map(SecurityRule::sources))
        });
        Sources::from_iter(new.difference(&old).cloned())
    };
    let forwardings = Vec::from_iter(seen.forwardings(""));
    let frontends = BTreeSet::from_iter(forwardings.iter().flat_map(|it| &it.address));
    let mut effects = Vec::new();
    for forwarding in &forwardings {
        let reaches = |rule: &SecurityRule| match forwarding.destination() {
            Some(address) => rule.reaches(address),
            None => {
                !forwarding.floats && rule.destinations.iter().any(|it| !frontends.contains(it))
            }
        };
        let address = forwarding.destination().map(String::as_str);
        let sources = gained(address, &|rule| rule.carries(forwarding) && reaches(rule));
        effects.extend(admit(forwarding.name, sources));
    }
    // A new Service's entries are written beside its first rules, so only its IP's tag marks them.
    for ip in seen.ips.values() {
        let holder = tag(ip, SERVICES_TAG);
        let address = ip.address("ipAddress").filter(|it| !frontends.contains(it));
        if let Some(address) = address.filter(|_| !holder.is_empty() && !holder.contains(',')) {
            effects.extend(admit(
                holder,
                gained(Some(&address), &|rule| rule.reaches(&address)),
            ));
        }
    }
    effects
}

/// An internal rule that loses its deny rule is open to the whole virtual network, even if its
/// Service is about to give it up.
fn lifted_denials(old: &[SecurityRule], new: &[SecurityRule], seen: &Observed) -> Vec<Effect> {
    // No packet for the Nodes goes to a frontend, a free address or a Node that is gone.
    let mut elsewhere = seen.all_frontend_addresses();
    let departed = seen.departed.iter().flat_map(|node| &node.internal_ips);
    elsewhere.extend(
        departed
            .chain(&seen.free_addresses)
            .map(ToString::to_string),
    );
    let groups = [old, new].map(RuleIndex::new);
    let lifted = |forwarding: Forwarding| {
        let is_met = |address: &String| match forwarding.destination() {
            Some(own) => own == address,
            None => {
                !elsewhere.contains(address) && resource::family_at(address) == forwarding.family
            }
        };
        // Without floating IP, a rule for all ports counts only where it is known to list Nodes.
        let denies = |rule: &SecurityRule| {
            !rule.allows
                && rule.carries(&forwarding)
                && rule.destinations.iter().any(is_met)
                && (forwarding.floats
                    || !rule.has_all_ports()
                    || seen.node_rules.contains(rule.name))
        };
        let address = forwarding.destination().map(String::as_str);
        let is_denied = |rules: &RuleIndex| rules.near(address).into_iter().any(denies);
        let is_lifted = groups.each_ref().map(is_denied) == [true, false];
        admit(
            forwarding.name,
            is_lifted
                .then(|| VIRTUAL_NETWORK.into())
                .into_iter()
                .collect(),
        )
    };
    let internal = seen
        .forwardings("")
        .filter(|it| it.scheme == Scheme::Internal);
    internal.filter_map(lifted).collect()
}

fn lost_entries(old: &[SecurityRule], new: &[SecurityRule], seen: &Observed) -> Vec<Effect> {
    let mut marks = BTreeMap::<String, String>::new();
    let mut add = |address: Option<String>, mark: &str| {
        address
            .into_iter()
            .for_each(|it| marks.entry(it).or_default().extend([" ", mark]));
    };
    seen.ips
        .values()
        .for_each(|ip| add(ip.address("ipAddress"), &ip_mark(ip, seen)));
    for (base, verdicts) in &seen.additional {
        verdicts
            .iter()
            .for_each(|(ip, is_usable)| add(is_usable.then(|| ip.clone()), base));
    }
    for balancer in seen.balancers.values() {
        balancer
            .all(FRONTENDS)
            .for_each(|it| add(seen.address_of(it), &frontend_mark(balancer, it.name())));
    }
    let departed = seen.departed.iter().flat_map(|node| &node.internal_ips);
    let departed = BTreeSet::from_iter(departed.map(ToString::to_string));
    let free = BTreeSet::from_iter(seen.free_addresses.iter().map(ToString::to_string));
    let new = BTreeMap::from_iter(new.iter().rev().map(|rule| (rule.name, rule)));
    let mut effects = Vec::new();
    for rule in old {
        let (kept, is_for_nodes) = (new.get(rule.name), seen.node_rules.contains(rule.name));
        let is_lost = |it: &&String| kept.is_none_or(|kept| !kept.destinations.contains(*it));
        for address in rule.destinations.iter().filter(is_lost) {
            let what = format!("{address} in the security rule {}", rule.name);
            // That a Service has published an address counts only if it is not known to be another's.
            let published = if seen.foreign_addresses.contains(address) {
                ""
            } else {
                address
            };
            let mark = format!(
                "{published}{}",
                marks.get(address).map_or("", String::as_str)
            );
            effects.push(match address.parse() {
                _ if !rule.is_managed => Effect::Remove {
                    what,
                    mark: String::new(),
                },
                _ if free.contains(address) || (is_for_nodes && departed.contains(address)) => {
                    continue;
                }
                Ok(address) if is_for_nodes => Effect::RemoveEntry {
                    what,
                    address,
                    mark,
                },
                _ => Effect::Remove { what, mark },
            });
        }
    }
    effects
}

fn lost_addresses(pool: &ResourceId, new: &Value, seen: &Observed) -> Option<Vec<Effect>> {
    let old = seen.balancers.get(&pool.owner())?.get(POOLS, pool.name())?;
    // A Node whose entry only gets another address stays a member.
    let kept = resource::listed_addresses(new).flat_map(|(name, ip)| [name.to_owned(), ip]);
    let kept: BTreeSet<_> = kept.collect();
    let lost = resource::listed_addresses(old)
        .filter(|(name, ip)| !kept.contains(*name) && !kept.contains(ip))
        .map(|(_, ip)| Target {
            ip: ip.parse().ok(),
            ..Target::default()
        });
    Some(vec![lose_backends(pool, lost.collect(), seen)?])
}

fn lost_links(old: &Member, new: &Value, seen: &Observed) -> Vec<Effect> {
    let machine = match old.kind {
        MemberKind::Interface => old.document.property("virtualMachine"),
        MemberKind::Instance | MemberKind::Model => &old.document,
    };
    let target = Target {
        provider_id: ProviderId::azure(machine.id()),
        ..Target::default()
    };
    let (kind, document) = (old.kind, new.clone());
    let kept = Member { kind, document }.pools();
    let lost = old.pools().into_iter().filter(|pool| !kept.contains(pool));
    (lost.filter_map(|pool| lose_backends(&pool, vec![target.clone()], seen))).collect()
}

fn lose_backends(pool: &ResourceId, targets: Vec<Target>, seen: &Observed) -> Option<Effect> {
    let balancer = seen.balancers.get(&pool.owner())?;
    // A Service that has moved to the other load balancer needs this one's backends no more.
    let has_moved = |owner: String| {
        let mut others = seen.balancers.values().filter(|it| it.id != balancer.id);
        let mut kinds = [FRONTENDS, RULES].into_iter();
        others.any(|other| kinds.any(|kind| other.named_for(kind, &owner).next().is_some()))
    };
    let mut users = user_names(balancer, POOLS, pool.name());
    users.retain(|rule| !names::owner(rule).is_some_and(has_moved));
    Some(Effect::LoseBackends {
        what: short_id(pool).to_owned(),
        mark: users.join(" "),
        targets,
    })
}
