//! A Network Load Balancer's rules name address ranges, and their descriptions say whose they are.

use std::collections::{BTreeSet, HashSet};

use kubemoor_model::{IpFamily, Part};

use super::{
    editable, may_sweep,
    needs::{Needs, Path},
};
use crate::{
    api::{Rule, SecurityGroup, elb_shapes::transports, family_of},
    balancer::{
        names::{self, HEALTH_RULE, MTU_RULE, client_rule_owner},
        observe::Balancer,
        plan::{
            Draft, PlanInput, Selection, Stage,
            access::{covers, exceeds, has_rule_like, mtu_rule},
        },
        spec::{Kind, Network, NetworkPort, Spec},
    },
};

/// How many rules a security group takes, unless its quota has been raised.
const USUAL_RULE_LIMIT: usize = 60;

type Ranges = BTreeSet<String>;

fn probed_ports(network: &Network) -> BTreeSet<u16> {
    let groups = network.ports.iter().map(|it| &it.group);
    groups.filter_map(|it| it.probed_port()).collect()
}

/// `front` has the balancer's subnets and its security groups.
pub(crate) fn admit_network(
    input: PlanInput,
    spec: &Spec,
    network: &Network,
    front: (&[String], &[String]),
    selection: &Selection,
    draft: &mut Draft,
) {
    let paths = Vec::from_iter(network.ports.iter().flat_map(Path::planned));
    let needs = Needs::new(input, &paths, &spec.sources, front);
    for group in editable(input) {
        let is_backend = selection.groups.contains(&*group.id);
        let is_idle = !is_backend
            && input.vpc.cluster.marks(&group.tags)
            && !selection.spared_groups.contains(&*group.id);
        let (needs, stage) = match is_idle {
            true => (&Needs::default(), Stage::Release),
            false => (&needs, Stage::Trim),
        };
        let unwanted = admit(input, group, is_backend, needs, &spec.sources, draft);
        draft.revoke(stage, group, &unwanted);
    }
}

/// The sources that the balancer's rules on the Nodes admit.
pub(crate) fn present_clients<'a>(input: PlanInput<'a>) -> BTreeSet<&'a str> {
    let rules = editable(input).flat_map(|group| &group.rules);
    let own = rules.filter(|rule| client_rule_owner(rule) == Some(input.name));
    own.map(|rule| rule.source.as_str()).collect()
}

/// Whether the balancer has its rules on the Nodes, and they admit less than `sources`.
pub(crate) fn would_widen(input: PlanInput, sources: &Ranges) -> bool {
    let rules = || editable(input).flat_map(|group| &group.rules);
    let is_admitted = |source: &String| {
        let opens = |rule: &Rule| {
            input
                .basics
                .node_ports
                .iter()
                .any(|port| rule.is_for_port(*port))
        };
        let mut clients = rules().filter(|it| match client_rule_owner(it) {
            Some(owner) => owner == input.name,
            None => opens(it),
        });
        clients.any(|it| covers(&it.source, source))
    };
    let mut sources = sources.iter().filter(|it| family_of(it) == IpFamily::V4);
    rules().any(|it| it.description.ends_with(input.name)) && !sources.all(is_admitted)
}

/// Opens the Nodes to what the present listeners send, and revokes only what exceeds `sources`.
pub(crate) fn follow_network(
    input: PlanInput,
    balancer: &Balancer,
    sources: &Ranges,
    selection: &Selection,
    draft: &mut Draft,
) {
    let mut listeners = input.seen.listeners();
    listeners.retain(|it| !input.has_lost(it.node_port));
    let paths = Vec::from_iter(listeners.iter().filter_map(Path::present));
    let needs = Needs::new(input, &paths, sources, (&balancer.subnets, balancer.groups));
    for group in editable(input) {
        let is_backend = selection.groups.contains(&*group.id);
        admit(input, group, is_backend, &needs, sources, draft);
    }
}

pub(crate) fn withdraw_network(input: PlanInput, draft: &mut Draft) {
    for group in editable(input) {
        let (clients, probes) = unwanted(input, group, &Needs::default());
        draft.revoke(Stage::Trim, group, &[clients, probes].concat());
    }
}

/// Why nothing may forward to the node port of `port` yet: the Service that had it last still has a rule that
/// opens it to more than this one's sources.
pub(crate) fn left_open(input: PlanInput, spec: &Spec, port: &NetworkPort) -> Option<String> {
    let rules = editable(input).flat_map(|group| &group.rules);
    let mut open = rules.filter(|it| {
        it.is_for_port(port.node_port)
            && transports(port.protocol).contains(&&*it.protocol)
            && it.family() == port.group.family()
            && exceeds(it, &spec.sources)
    });
    open.find_map(|rule| {
        let owner = other_owner(input, rule)?;
        Some(format!(
            "load balancer {owner} has yet to give up the rule for {rule}"
        ))
    })
}

/// The balancer of another of our Services, if `rule` is for its clients.
fn other_owner<'a>(input: PlanInput, rule: &'a Rule) -> Option<&'a str> {
    let is_ours = |owner: &str| names::service_of(input.intent, owner).is_some();
    client_rule_owner(rule).filter(|owner| *owner != input.name && is_ours(owner))
}

/// Grants a backend's group its `needs`, and shuts out what exceeds `sources` in any group.
/// Returns the rules that can go later.
fn admit(
    input: PlanInput,
    group: &SecurityGroup,
    is_backend: bool,
    needs: &Needs,
    sources: &Ranges,
    draft: &mut Draft,
) -> Vec<Rule> {
    let (clients, probes) = unwanted(input, group, needs);
    let is_lost = |rule: &Rule| {
        let port = rule.ports.and_then(|(first, _)| first.try_into().ok());
        rule.description != MTU_RULE && port.is_some_and(|port| input.has_lost(port))
    };
    let (wide, rest): (Vec<_>, _) = clients
        .into_iter()
        .partition(|it| exceeds(it, sources) || is_lost(it));
    let needed_probes = needs.probes.iter().filter(|_| !needs.probes_covered);
    let wanted = needs.clients.iter().chain(needed_probes);
    let wanted = Vec::from_iter(wanted.filter(|_| is_backend).cloned());
    let is_ready = wide.is_empty() && !input.seen.details.listeners.is_empty();
    if wide.is_empty() {
        let why = "clients and health checks must reach the Nodes";
        draft.authorize(Stage::Wire, is_ready, group, &wanted, why);
    } else {
        draft.narrow(group, wide, &wanted);
    }
    let mut mtu = Vec::new();
    for rule in needs.clients.iter().filter(|_| is_backend) {
        let present = group.rules.iter().find(|other| other.equals(rule));
        if let Some(owner) = present.and_then(|it| other_owner(input, it)) {
            // The node port has just changed hands, and its last holder is about to revoke this.
            draft.wait(format!(
                "the rule for {rule} still belongs to load balancer {owner}"
            ));
        } else if present.is_none_or(|it| client_rule_owner(it).is_some()) {
            mtu.push(mtu_rule(&rule.source, MTU_RULE));
        }
    }
    // These rules get a call of their own, as other Services may be adding the same.
    let why = "path MTU discovery must work";
    // Traffic does without them, so they must not take the last room from the others.
    let new = wanted
        .iter()
        .chain(&mtu)
        .filter(|it| !has_rule_like(&group.rules, it));
    let has_room = group.rules.len() + new.count() <= USUAL_RULE_LIMIT;
    let stage = if has_room { Stage::Wire } else { Stage::Last };
    if let Some(step) = draft.authorize(stage, is_ready && has_room, group, &mtu, why) {
        step.part = Part::Upkeep;
    }
    [probes, rest].concat()
}

/// The rules that must go: those for clients, and those for health checks.
fn unwanted(input: PlanInput, group: &SecurityGroup, needs: &Needs) -> (Vec<Rule>, Vec<Rule>) {
    let (mut clients, mut probes) = (Vec::new(), Vec::new());
    let (may_sweep, mut clients_owners) = (may_sweep(input, group), None);
    let was_probed = |rule: &Rule| {
        let mut groups = input.seen.target_groups.iter();
        groups.any(|it| it.probed_port().is_some_and(|port| rule.is_for_port(port)))
    };
    for rule in (group.rules.iter()).filter(|rule| !has_rule_like(&needs.clients, rule)) {
        let is_probe = has_rule_like(&needs.probes, rule);
        if client_rule_owner(rule) == Some(input.name) {
            clients.extend((needs.probes_covered || !is_probe).then(|| rule.clone()));
        } else if let Some(owner) = rule.description.strip_prefix(HEALTH_RULE) {
            let may_go = match owner == input.name {
                // Upstream leaves old ones where the clients' rules admit health checks, and
                // taking over must cost no write.
                true => !needs.probes_covered || was_probed(rule),
                // Of some balancers only health rules are left. Those stayed for other balancers, so
                // whoever finds them unused takes them out.
                false => {
                    let owners = || group.rules.iter().filter_map(client_rule_owner);
                    (may_sweep || was_probed(rule))
                        && input.vpc.network_named(owner).is_none()
                        && !(clients_owners
                            .get_or_insert_with(|| HashSet::<_>::from_iter(owners())))
                        .contains(owner)
                        && input.vpc.network_denied.is_none()
                        && names::service_of(input.intent, owner).is_none_or(|it| it.leaving)
                }
            };
            probes.extend(
                (may_go && !is_probe && !has_other_prober(input, rule)).then(|| rule.clone()),
            );
        }
    }
    let sweeps_all = !clients.is_empty() || !probes.is_empty() || input.wanted.leaving && may_sweep;
    // Two Services that leave a group at once each keep the path MTU rule for the other.
    let sweeps_own = input.wanted.leaving && input.vpc.cluster.marks(&group.tags);
    let is_own = |source: &String| {
        (input.wanted.parsed.sources.ranges_of(family_of(source))).contains(source)
    };
    for rule in group.rules.iter().filter(|it| it.description == MTU_RULE) {
        if (sweeps_all || sweeps_own && is_own(&rule.source))
            && needs.clients.iter().all(|it| it.source != rule.source)
            && !has_other_clients(input, group, &rule.source)
        {
            clients.push(rule.clone());
        }
    }
    (clients, probes)
}

/// Whether `rule` admits the health checks of another balancer, present or coming.
fn has_other_prober(input: PlanInput, rule: &Rule) -> bool {
    let vpc = input.vpc;
    let is_in_range = |name: String| {
        let balancer = vpc.network_named(&name).map(Balancer::from);
        balancer.is_none_or(|it| {
            vpc.ranges_of(&it.subnets, rule.family())
                .contains(&&*rule.source)
        })
    };
    let probes = |network| (probed_ports(network).iter()).any(|port| rule.is_for_port(*port));
    input.any_stays(vpc.probers(rule))
        || input.other_specs().any(|(other, spec)| {
            matches!(&spec.kind, Kind::Network(network) if probes(network))
                && (other.service.families.contains(&rule.family())
                    || rule.family() == IpFamily::V4 && other.service.families.is_empty())
                && is_in_range(other.service.balancer_name())
        })
}

/// Whether another balancer, present or coming, has clients in `source`.
fn has_other_clients(input: PlanInput, group: &SecurityGroup, source: &str) -> bool {
    let rules = group.rules.iter().filter(|rule| rule.source == source);
    // No rule comes to a group that no Node has, and nobody would look there again.
    let has_nodes = input.seen.node_groups.contains(&group.id);
    let mut coming = input.other_specs().filter(|_| has_nodes);
    input.any_stays(rules.filter_map(client_rule_owner))
        || coming
            .any(|(other, spec)| other.parsed.basics.is_network && spec.sources.contains(source))
}
