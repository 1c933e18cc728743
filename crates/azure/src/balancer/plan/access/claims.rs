//! Whose each port of an address is. The security group knows only addresses and ports, so a Service
//! that names another's would otherwise open or shut it.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use kubemoor_model::{
    Subject,
    services::{Scheme, Sources},
};

use crate::balancer::{
    Intent, Wanted,
    names::owner,
    observe::Observed,
    plan::{Blocker, Planner, ServiceInput, published, refused},
    resource::{
        Json, NODES, Ports, SecurityRule, VIRTUAL_NETWORK, family_at, is_named_for, overlaps,
    },
    spec::Access,
};

/// What a claim rests on, the strongest first. Among equals, the older Service wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Ground {
    /// A load-balancing rule forwards the port.
    Forwarded,
    /// The address was made for the Service, or the ports are its node ports.
    Host,
    /// It shares the address, or asks to.
    Guest,
    /// It is served on the port, and has published the address as an additional one.
    Published,
    /// It only names the address as an additional one.
    Named,
}

struct Claim<'a> {
    /// `None` for a load-balancing rule that is no Service's of ours.
    by: Option<(&'a Subject, &'a Wanted)>,
    ground: Ground,
    is_internal: bool,
    asked: Rc<Ports>,
    /// Those of `asked` on which no claim is stronger.
    won: Rc<Ports>,
}

impl<'a> Claim<'a> {
    fn access(&self) -> Option<&'a Access> {
        self.by.map(|(_, wanted)| &wanted.parsed.basics.access)
    }

    fn is_by(&self, subject: &Subject) -> bool {
        self.by.is_some_and(|(it, _)| it == subject)
    }
}

/// The claims on each address, and on [`NODES`], the strongest first.
#[derive(Default)]
pub(in crate::balancer::plan) struct Claims<'a>(BTreeMap<String, Vec<Claim<'a>>>);

impl<'a> Claims<'a> {
    pub(in crate::balancer::plan) fn new(intent: &'a Intent, cloud: &Observed) -> Self {
        let by_base = intent
            .services
            .iter()
            .map(|it| (it.1.service.balancer_name(), it));
        let (by_base, mut claims) = (BTreeMap::from_iter(by_base), Self::default());
        let mut forwarded = BTreeMap::<_, Ports>::new();
        for rule in cloud.forwardings("") {
            let base = owner(rule.name).filter(|base| by_base.contains_key(base));
            let key = rule
                .place()
                .map(|place| (place.to_owned(), base, rule.scheme));
            if let Some(key) = key {
                forwarded
                    .entry(key)
                    .or_default()
                    .insert((rule.protocol, rule.port));
            }
        }
        for ((place, base, scheme), ports) in forwarded {
            let by = base.and_then(|base| by_base.get(&base).copied());
            claims.add(
                place,
                by,
                Ground::Forwarded,
                scheme == Scheme::Internal,
                &Rc::new(ports),
            );
        }
        let made_for = cloud
            .ips
            .values()
            .filter_map(|ip| Some((ip.made_for()?, ip.address("ipAddress")?)));
        let mut hosted = BTreeMap::<_, Vec<_>>::new();
        made_for.for_each(|(base, address)| hosted.entry(base).or_default().push(address));
        for (base, by) in by_base.iter().filter(|(_, (_, it))| !it.leaving) {
            claims.add_spec(*by, hosted.remove(base).unwrap_or_default(), cloud);
        }
        claims.0.values_mut().for_each(|claims| settle(claims));
        claims
    }

    fn add(
        &mut self,
        place: String,
        by: Option<(&'a Subject, &'a Wanted)>,
        ground: Ground,
        is_internal: bool,
        ports: &Rc<Ports>,
    ) {
        let (asked, won) = (ports.clone(), ports.clone());
        self.0.entry(place).or_default().push(Claim {
            by,
            ground,
            is_internal,
            asked,
            won,
        });
    }

    /// Adds the claims of a Service's spec. `hosted` are the public IPs that were made for it.
    fn add_spec(
        &mut self,
        by @ (_, wanted): (&'a Subject, &'a Wanted),
        hosted: Vec<String>,
        cloud: &Observed,
    ) {
        let (service, basics) = (&*wanted.service, &wanted.parsed.basics);
        let is_internal = basics.scheme == Some(Scheme::Internal);
        let mut add = |place, ground, ports: &Rc<Ports>| {
            self.add(place, Some(by), ground, is_internal, ports)
        };
        if !basics.node_ports.is_empty() {
            add(
                NODES.to_owned(),
                Ground::Host,
                &Rc::new(basics.node_ports.clone()),
            );
        }
        let ports = Rc::new(basics.access.ports.clone());
        let mut grounds = BTreeMap::from_iter(
            cloud
                .asked_addresses(wanted)
                .into_iter()
                .map(|it| (it, Ground::Guest)),
        );
        for frontend in cloud
            .balancers
            .values()
            .flat_map(|it| it.frontends_of(service))
        {
            let ground = if is_named_for(frontend, service) {
                Ground::Host
            } else {
                Ground::Guest
            };
            grounds.extend(cloud.address_of(frontend).map(|address| (address, ground)));
        }
        for address in hosted {
            grounds.entry(address).or_insert(Ground::Host);
        }
        for (address, ground) in grounds.into_iter().filter(|_| basics.floating_ip) {
            add(address, ground, &ports);
        }
        let served = Rc::new(
            cloud
                .forwardings(&service.balancer_name())
                .map(|it| (it.protocol, it.port))
                .collect(),
        );
        let published = BTreeSet::from_iter(published(service));
        for address in cloud.additional_ips(service, basics) {
            if published.contains(&address) {
                add(address.clone(), Ground::Published, &served);
            }
            if wanted.parsed.spec.is_ok() {
                add(address, Ground::Named, &ports);
            }
        }
    }

    fn at(&self, place: &str) -> impl Iterator<Item = &Claim<'a>> + Clone + use<'a, '_> {
        self.0.get(place).into_iter().flatten()
    }

    pub(super) fn forwards_to_nodes(&self, subject: &Subject) -> bool {
        self.at(NODES)
            .any(|it| it.ground == Ground::Forwarded && it.is_internal && it.is_by(subject))
    }

    /// A Service that `rule`, which has these `sources`, opens wider at `place` than it allows.
    pub(super) fn opened_by(
        &self,
        rule: &SecurityRule,
        sources: &Sources,
        place: &str,
    ) -> Option<&'a Subject> {
        let claims = self
            .at(place)
            .filter(|it| rule.allows && it.ground != Ground::Named && rule.applies_to_any(&it.won));
        let mut services = claims
            .filter_map(|it| it.by)
            .filter(|(_, wanted)| !wanted.leaving);
        services
            .find(|(_, wanted)| wanted.parsed.basics.access.forbids(sources))
            .map(|(subject, _)| subject)
    }

    /// The ports that a Service's deny rule may cover at `place`, or `None` for all.
    pub(super) fn deniable(&self, subject: &Subject, place: &str, ports: &Ports) -> Option<Ports> {
        let others = self.at(place).filter(|it| !it.is_by(subject));
        // Whoever gets in by an allow rule is in before the deny rule is reached.
        let is_unharmed = |it: &Claim| {
            it.access().is_some_and(|access| {
                access.denies_others || (!it.is_internal && access.listed.iter().next().is_some())
            })
        };
        let is_shared = place == NODES
            || others
                .clone()
                .any(|it| it.ground < Ground::Published && !is_unharmed(it));
        let is_own = |port: &&(&str, u64)| {
            !others
                .clone()
                .any(|it| overlaps(&it.won, **port) && !is_unharmed(it))
        };
        is_shared.then(|| ports.iter().filter(is_own).copied().collect())
    }

    /// Whether the deny rule `rule` keeps sources from a port that is forwarded at `place`, and that
    /// none of `others` covers. Behind it, Azure's default rule admits the whole virtual network.
    pub(super) fn needs_denial(
        &self,
        rule: &SecurityRule,
        place: &str,
        others: &[&SecurityRule],
        held: &BTreeSet<Subject>,
    ) -> bool {
        let is_bare = |port: &(&str, u64)| {
            rule.applies_to(*port) && !others.iter().any(|it| it.applies_to(*port))
        };
        let relies_on_it = |claim: &&Claim| {
            claim.by.is_none_or(|(subject, wanted)| {
                let access = &wanted.parsed.basics.access;
                (claim.is_internal
                    && (wanted.leaving
                        || access.forbids(&Sources::from_iter([VIRTUAL_NETWORK.into()]))))
                    || (access.denies_others && held.contains(subject))
            })
        };
        let forwarded = self.at(place).filter(|it| it.ground == Ground::Forwarded);
        forwarded
            .filter(relies_on_it)
            .any(|claim| claim.asked.iter().any(is_bare))
    }
}

/// Puts the claims on one place in order, and gives each port to the first that asks for it.
fn settle(claims: &mut [Claim]) {
    claims.sort_by_key(|it| {
        (
            it.ground,
            it.by
                .map(|(subject, wanted)| (wanted.service.created, subject)),
        )
    });
    let (mut taken, last) = (Ports::new(), claims.len().saturating_sub(1));
    for (index, claim) in claims.iter_mut().enumerate() {
        if claim.asked.iter().any(|port| overlaps(&taken, *port)) {
            claim.won = Rc::new(
                claim
                    .asked
                    .iter()
                    .filter(|port| !overlaps(&taken, **port))
                    .copied()
                    .collect(),
            );
        }
        taken.extend(claim.won.iter().filter(|_| index < last));
    }
}

impl Planner<'_> {
    /// Refuses entries for `ports` at `place` that would open another's port to more sources, and a
    /// new port there that another's entries would open.
    pub(in crate::balancer::plan) fn check_claims(
        &self,
        input: &ServiceInput,
        place: &str,
        ports: &Ports,
    ) -> Result<(), Blocker> {
        let (access, all) = (&input.basics.access, self.claims.at(place));
        let is_served = all.clone().any(|it| {
            it.is_by(input.subject) && [Ground::Forwarded, Ground::Published].contains(&it.ground)
        });
        for claim in all.filter(|it| !it.is_by(input.subject)) {
            // Nothing shows whose an additional address is, so nobody may newly open one that is in use.
            let theirs = if claim.ground == Ground::Published && !self.has_entries(input, place) {
                &claim.asked
            } else {
                &claim.won
            };
            let Some((protocol, port)) = ports.iter().find(|port| overlaps(theirs, **port)) else {
                continue;
            };
            let nobody = Sources::default();
            let granted = claim.access().map_or(&nobody, |it| &it.granted);
            let whose = claim.by.map_or_else(
                || "someone else's load-balancing rule".into(),
                |(subject, _)| subject.to_string(),
            );
            let address = if place == NODES { "the Nodes" } else { place };
            let taken = format!("{protocol} port {port} of {address} is taken by {whose}");
            let is_inherited = claim.by.is_none() && self.has_entries(input, place);
            if let Some(source) = granted
                .first_outside(&access.listed)
                .filter(|_| !is_inherited)
            {
                return Err(refused(format!(
                    "{taken}, and this Service would open it to {source}"
                )));
            }
            if !is_served && claim.access().is_some_and(|it| access.forbids(&it.listed)) {
                return Err(refused(format!(
                    "{taken}, which admits sources that this Service does not"
                )));
            }
        }
        Ok(())
    }

    /// Whether the group has all of a Service's allow rules at `place` already.
    fn has_entries(&self, input: &ServiceInput, place: &str) -> bool {
        let access = &input.basics.access;
        let rules = access.allow_rules(family_at(place), &access.ports);
        let present = self
            .security_rules
            .iter()
            .filter(|it| place == NODES || it.destinations.contains(place));
        let present = BTreeSet::from_iter(present.map(|rule| rule.name));
        rules
            .iter()
            .all(|(name, _)| present.contains(name.as_str()))
    }
}
