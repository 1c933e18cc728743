//! Whose each port of an address is. The security group knows only addresses and ports, so a Service
//! that names another's would otherwise open or shut it.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use kubemoor_model::{
    Subject,
    services::{Scheme, Source, Sources},
};

use crate::balancer::{
    Intent, Wanted,
    names::owner,
    observe::Observed,
    plan::{Blocker, Planner, ServiceInput, published, refused},
    resource::{
        IpIndex, Json, NODES, Ports, SecurityRule, VIRTUAL_NETWORK, family_at, is_named_for,
        overlaps,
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

#[derive(Default)]
pub(in crate::balancer::plan) struct Claims<'a> {
    /// The claims on each address, and on [`NODES`], the strongest first.
    by_place: BTreeMap<String, Vec<Claim<'a>>>,
    /// The answers of [`Self::excess`]. Long lists of sources may meet at a thousand addresses.
    excesses: RefCell<BTreeMap<[String; 2], Option<Source>>>,
}

impl<'a> Claims<'a> {
    pub(in crate::balancer::plan) fn new(
        intent: &'a Intent,
        cloud: &Observed,
        ips: &IpIndex,
    ) -> Self {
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
            claims.add_spec(*by, hosted.remove(base).unwrap_or_default(), cloud, ips);
        }
        claims
            .by_place
            .values_mut()
            .for_each(|claims| settle(claims));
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
        self.by_place.entry(place).or_default().push(Claim {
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
        ips: &IpIndex,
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
                .asked_addresses(wanted, ips)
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
        self.by_place.get(place).into_iter().flatten()
    }

    /// The first of some sources that a Service does not grant. Those are a rule's or a Service's, by name.
    fn excess(
        &self,
        (subject, access): (&Subject, &Access),
        (name, sources): (&str, &Sources),
    ) -> Option<Source> {
        let mut known = self.excesses.borrow_mut();
        let answer = known.entry([subject.to_string(), name.to_owned()]);
        answer
            .or_insert_with(|| access.granted.first_outside(sources).cloned())
            .clone()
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
        let is_opened = |(subject, wanted): &(&Subject, &Wanted)| {
            let access = &wanted.parsed.basics.access;
            access.is_limited
                && self
                    .excess((subject, access), (rule.name, sources))
                    .is_some()
        };
        services.find(is_opened).map(|(subject, _)| subject)
    }

    /// Whether `rule` lets traffic in to a port that is not `subject`'s at `place`.
    pub(super) fn serves_another(
        &self,
        rule: &SecurityRule,
        place: &str,
        subject: &Subject,
    ) -> bool {
        self.at(place).any(|it| {
            !it.is_by(subject) && it.ground != Ground::Named && rule.applies_to_any(&it.asked)
        })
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
                .any(|it| it.ground == Ground::Forwarded && !is_unharmed(it));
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
        let mut grounds = all
            .clone()
            .filter(|it| it.is_by(input.subject))
            .map(|it| it.ground);
        let is_additional = grounds.clone().all(|it| it >= Ground::Published);
        let is_served = grounds.any(|it| [Ground::Forwarded, Ground::Published].contains(&it));
        let (own_name, address) = (
            input.subject.to_string(),
            if place == NODES { "the Nodes" } else { place },
        );
        for claim in all.filter(|it| !it.is_by(input.subject)) {
            let first_in = |theirs: &Ports| ports.iter().find(|port| overlaps(theirs, **port));
            // Nothing shows whose an additional address is, so nobody may newly open one that is in use.
            let is_in_use = is_additional && claim.ground == Ground::Published;
            let won = first_in(&claim.won);
            let Some((protocol, port)) =
                won.or_else(|| first_in(&claim.asked).filter(|_| is_in_use))
            else {
                continue;
            };
            let other = claim.by.map(|(subject, _)| subject).zip(claim.access());
            let whose = other.map_or_else(
                || "someone else's load-balancing rule".into(),
                |(it, _)| it.to_string(),
            );
            let taken = format!("{protocol} port {port} of {address} is taken by {whose}");
            let excess = match other {
                Some(other) => self.claims.excess(other, (&own_name, &access.listed)),
                None => access.listed.iter().next().cloned(),
            };
            let is_settled =
                || (other.is_none() || won.is_none()) && self.has_entries(input, place);
            if let Some(source) = excess.filter(|_| !is_settled()) {
                return Err(refused(format!(
                    "{taken}, and this Service would open it to {source}"
                )));
            }
            let is_wider = |(_, theirs): (_, &Access)| {
                self.claims
                    .excess((input.subject, access), (&whose, &theirs.listed))
                    .is_some()
            };
            if !is_served && access.is_limited && other.is_some_and(is_wider) {
                return Err(refused(format!(
                    "{taken}, which admits sources that this Service does not"
                )));
            }
        }
        Ok(())
    }

    /// Whether the group has all of a Service's allow rules at `place` already.
    fn has_entries(&self, input: &ServiceInput, place: &str) -> bool {
        let present = self
            .security_rules
            .iter()
            .filter(|it| place == NODES || it.destinations.contains(place));
        let present = BTreeSet::from_iter(present.map(|rule| rule.name));
        let names = input.basics.access.rule_names(family_at(place));
        names.iter().all(|name| present.contains(name.as_str()))
    }
}
