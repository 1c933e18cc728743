//! The entries that Services want in the security group.

use std::collections::{BTreeMap, BTreeSet};

use kubemoor_model::{
    Action, Change, Difference, IpFamily, Subject,
    services::{Scheme, Sources},
};
use serde_json::Value;

use super::{
    Additions, Owners,
    draft::{Draft, Entry},
};
use crate::balancer::{
    FAMILIES,
    names::deny_rule,
    observe::is_private,
    plan::{Blocker, Planner, ServiceInput, ServiceState, refused},
    resource::{
        Balancer, NODES, Ports, Progress, Room, SecurityRule, conform, family_at, progress,
    },
    spec::{FamilySpec, Listener, Rule, deny_rules},
};

#[derive(Default)]
pub(super) struct Desired<'a> {
    pub(super) rules: BTreeMap<String, DesiredRule<'a>>,
    /// The entries, by rule and address, that Services whose specs are not applied give up.
    pub(super) evictions: BTreeMap<(&'a str, String), &'a Subject>,
}

/// The entries that Services want in one rule.
#[derive(Default)]
pub(super) struct DesiredRule<'a> {
    pub(super) properties: Value,
    pub(super) destinations: BTreeMap<String, Vec<&'a ServiceInput<'a>>>,
    /// The rule serves a Service without floating IP, so any backend's address may stay in it.
    pub(super) admits_nodes: bool,
}

impl<'a> Desired<'a> {
    pub(super) fn add(
        &mut self,
        input: &'a ServiceInput<'a>,
        rules: Vec<Rule>,
        addresses: &[String],
        admits_nodes: bool,
    ) {
        for (name, properties) in rules {
            let new = DesiredRule {
                properties,
                ..DesiredRule::default()
            };
            let rule = self.rules.entry(name).or_insert(new);
            rule.admits_nodes |= admits_nodes;
            for address in addresses {
                (rule.destinations.entry(address.clone()).or_default()).push(input);
            }
        }
    }

    pub(super) fn has(&self, (rule, address): Entry) -> bool {
        self.rules
            .get(rule)
            .is_some_and(|it| it.destinations.contains_key(address))
    }

    /// The entries that `draft` lacks.
    pub(super) fn missing(&self, draft: &Draft) -> Additions<'_> {
        let mut missing = Additions::new();
        for (name, rule) in &self.rules {
            for (address, inputs) in rule
                .destinations
                .iter()
                .filter(|(it, _)| !draft.has((name, it)))
            {
                inputs
                    .iter()
                    .for_each(|it| missing.entry(it.subject).or_default().push((name, address)));
            }
        }
        missing
    }
}

impl<'a> Planner<'a> {
    pub(super) fn desired(&self, states: &[&ServiceState<'a>], owners: &Owners) -> Desired<'a> {
        let mut desired = Desired::default();
        for state in states {
            for family in FAMILIES {
                self.follow_spec(state, family, &mut desired);
            }
        }
        let deciding = BTreeSet::from_iter(states.iter().map(|state| state.input.subject));
        for input in (self.inputs.iter()).filter(|it| !deciding.contains(it.subject)) {
            self.follow_as_built(input, owners, &mut desired);
        }
        desired
    }

    fn follow_spec(&self, state: &ServiceState<'a>, family: IpFamily, desired: &mut Desired<'a>) {
        let (input, access) = (state.input, &state.input.basics.access);
        let Some(spec) = input.spec else { return };
        let own = state.families.iter().find(|it| it.asked.family == family);
        let (frontend, on_nodes) = (
            Vec::from_iter(own.and_then(|it| it.address.clone())),
            !input.basics.floating_ip,
        );
        let mut want = |addresses: &[String], ports: &Ports, on_nodes| {
            if on_nodes || !addresses.is_empty() {
                desired.add(
                    input,
                    access.allow_rules(family, ports),
                    addresses,
                    on_nodes,
                );
                self.deny(input, family, addresses, ports, on_nodes, desired);
            }
        };
        let nodes =
            || self.backend_addresses(input.service, self.balancer_at(state.home.as_ref()), family);
        want(
            &if on_nodes { nodes() } else { frontend.clone() },
            &access.ports,
            on_nodes,
        );
        // An additional address is listed only beside the Service's own, which shows whose it is.
        let mut additional = Vec::from_iter(self.cloud.additional_ips(input.service, input.basics));
        additional.retain(|ip| {
            family_at(ip) == family && (on_nodes || own.is_none() || !frontend.is_empty())
        });
        let (open, private): (Vec<_>, Vec<_>) = additional
            .into_iter()
            .partition(|ip| self.may_add_entries(ip));
        want(&open, &access.ports, false);
        // Where Azure overrules the choice of floating IP, the deny rule must follow the packets.
        let asked = own.map(|it| it.asked).filter(|it| {
            spec.scheme == Scheme::Internal && access.denies_others && !self.is_unguarded(input, it)
        });
        if asked.is_some_and(|it| it.listeners.iter().any(|it| it.floats() == on_nodes)) {
            match on_nodes {
                true => want(&frontend, &input.basics.ports, false),
                false => want(
                    &nodes(),
                    &asked
                        .into_iter()
                        .flat_map(|it| &it.listeners)
                        .map(Listener::backend_port)
                        .collect(),
                    true,
                ),
            }
        }
        for address in private {
            let mut rules = access.allow_rules(family, &access.ports);
            rules.extend(
                deny_rules(family, None)
                    .into_iter()
                    .filter(|_| access.denies_others),
            );
            rules.retain(|(name, _)| self.lists(name, &address));
            desired.add(input, rules, &[address], false);
        }
    }

    /// A private address may be any machine's, so as an additional one it only keeps what it has.
    pub(super) fn may_add_entries(&self, additional: &str) -> bool {
        !is_private(additional)
    }

    fn lists(&self, rule: &str, address: &str) -> bool {
        (self.rule_index.near(Some(address)).iter())
            .any(|it| it.name == rule && it.destinations.contains(address))
    }

    /// Whether a served Service has its deny rule only where upstream puts it for internal IPv6: at
    /// the frontend, whose address no packet keeps. It stays so until its sources or ports change.
    pub(in crate::balancer::plan) fn is_unguarded(
        &self,
        input: &ServiceInput,
        asked: &FamilySpec,
    ) -> bool {
        let (access, base) = (&input.basics.access, input.service.balancer_name());
        if !(access.denies_others
            && input.basics.floating_ip
            && asked.listeners.iter().any(|it| !it.floats()))
        {
            return false;
        }
        let built = Vec::from_iter(
            self.cloud
                .forwardings(&base)
                .filter(|it| it.family == asked.family),
        );
        let has_rules = |address: &String| {
            let names = access
                .allow_rules(asked.family, &access.ports)
                .into_iter()
                .map(|(name, _)| name);
            names
                .chain([deny_rule(asked.family)])
                .all(|name| self.lists(&name, address))
        };
        let ports = Ports::from_iter(asked.listeners.iter().map(Listener::backend_port));
        let mut on_nodes = self
            .security_rules
            .iter()
            .filter(|it| !it.allows && !it.has_all_ports());
        !input.service.ingress.is_empty()
            && ports == built.iter().map(|it| (it.protocol, it.port)).collect()
            && built
                .first()
                .and_then(|it| it.address.as_ref())
                .is_some_and(has_rules)
            && !on_nodes.any(|rule| rule.is_managed && rule.applies_to_any(&ports))
    }

    /// Adds a Service's deny rule, if it has one. Where others have ports too, it covers only its own.
    pub(super) fn deny(
        &self,
        input: &'a ServiceInput<'a>,
        family: IpFamily,
        addresses: &[String],
        ports: &Ports,
        on_nodes: bool,
        desired: &mut Desired<'a>,
    ) {
        let groups = addresses.chunks(if on_nodes { addresses.len().max(1) } else { 1 });
        for group in groups.filter(|_| input.basics.access.denies_others) {
            let place = group
                .first()
                .filter(|_| !on_nodes)
                .map_or(NODES, String::as_str);
            let ports = self.claims.deniable(input.subject, place, ports);
            desired.add(input, deny_rules(family, ports.as_ref()), group, on_nodes);
        }
    }

    /// Whether controllers' rules decide on a port that is forwarded for `base`, and none admits everybody.
    fn is_restricted(&self, base: &str) -> bool {
        self.cloud.forwardings(base).any(|forwarding| {
            let reaches = |rule: &SecurityRule| match forwarding.destination() {
                Some(address) => rule.destinations.contains(address),
                None => self.cloud.node_rules.contains(rule.name),
            };
            let mut rules = self
                .security_rules
                .iter()
                .filter(|it| it.is_managed && reaches(it) && it.carries(&forwarding))
                .peekable();
            rules.peek().is_some()
                && rules.all(|it| !(it.allows && Sources::from_iter(it.sources()).is_open()))
        })
    }

    /// Refuses a Service whose entries could never fit, or would alter another's port. `addresses`
    /// are those of its frontends, as far as they are known.
    pub(in crate::balancer::plan) fn check_entries(
        &self,
        input: &ServiceInput,
        balancer: Option<&Balancer>,
        addresses: Vec<String>,
    ) -> Result<(), Blocker> {
        let (basics, base) = (input.basics, input.service.balancer_name());
        let verdicts = self.cloud.additional.get(&base);
        if !basics
            .additional_ips
            .iter()
            .all(|ip| verdicts.is_some_and(|it| it.contains_key(&ip.to_string())))
        {
            return Err(Blocker::Waiting(
                "its additional IPs have yet to be looked up".into(),
            ));
        }
        // Upstream shuts a Service for an empty list, and a template may have lost its value.
        if let Some(key) = basics
            .access
            .blank
            .as_ref()
            .filter(|_| self.is_restricted(&base))
        {
            return Err(refused(format!(
                "{key} is empty, so the Service keeps its sources. Remove it to admit everybody"
            )));
        }
        if !basics.node_ports.is_empty() {
            let [ipv4, ipv6] = FAMILIES.map(|it| {
                basics.access.room(
                    it,
                    self.backend_addresses(input.service, balancer, it).len(),
                )
            });
            if !(ipv4 + ipv6).fits() {
                return Err(refused(format!(
                    "its security rules for all Nodes could never fit: {}",
                    Room::LIMITS
                )));
            }
            self.check_claims(input, NODES, &basics.node_ports)?;
        }
        let additional = self.cloud.additional_ips(input.service, basics);
        let mut places = addresses
            .into_iter()
            .filter(|_| basics.floating_ip)
            .chain(additional);
        places.try_for_each(|place| self.check_claims(input, &place, &basics.access.ports))
    }
}

impl<'a> DesiredRule<'a> {
    pub(super) fn inputs(&self) -> impl Iterator<Item = &'a ServiceInput<'a>> + use<'a, '_> {
        self.destinations.values().flatten().copied()
    }

    /// One change for each Service that gains an entry.
    pub(super) fn additions(&self, id: &str, added: &BTreeSet<String>) -> Vec<Change> {
        let mut changes = BTreeMap::new();
        for (address, inputs) in (self.destinations.iter()).filter(|(it, _)| added.contains(*it)) {
            for input in inputs {
                let new =
                    || input.change(Action::Create, id, "it decides who may reach the Service");
                let change: &mut Change = changes.entry(input.subject).or_insert_with(new);
                let difference = Difference::of("destination", None, Some(address.clone()));
                change.differences.extend(difference);
            }
        }
        changes.into_values().collect()
    }

    /// Undoes someone's edit of a rule, or has the rule written again if the last write failed.
    pub(super) fn repair(&self, id: &str, rule: &mut Value, group: Progress) -> Option<Change> {
        let differences = conform(rule, &self.properties);
        if !differences.is_empty() {
            let change =
                (self.inputs().next()?).change(Action::Update, id, "someone has edited it");
            return Some(Change {
                differences,
                ..change
            });
        }
        let is_unproven = |input: &&ServiceInput| {
            let is_limited = input.basics.access.is_limited;
            input.service.ingress.is_empty() || progress(rule) == Progress::Failed || is_limited
        };
        let input = self.inputs().find(is_unproven)?;
        (group == Progress::Failed).then(|| input.rewrite(id))
    }
}
