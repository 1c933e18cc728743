//! A Network Load Balancer's rules name address ranges, and their descriptions say whose they are.

use std::collections::{BTreeSet, HashSet};

use kubemoor_model::{Standing, services::Removal};

use super::editable;
use crate::{
    api::{Rule, SecurityGroup},
    balancer::{
        names::{CLIENT_RULE, HEALTH_RULE, MTU_RULE},
        plan::{
            Draft, PlanInput, Stage,
            access::{self, exceeds, has_rule_like, mtu_rule, port_rule},
            backends::Backends,
            balancer_names,
        },
        spec::{ANYWHERE, Kind, Network, Spec},
    },
};

/// What a Service needs of one group.
#[derive(Default)]
struct Needs {
    clients: Vec<Rule>,
    probes: Vec<Rule>,
    /// The clients' rules admit the health checks too.
    probes_covered: bool,
}

fn probed_ports(network: &Network) -> BTreeSet<u16> {
    network
        .ports
        .iter()
        .filter_map(|it| it.group.probed_port())
        .collect()
}

pub(in crate::balancer::plan) fn admit_network(
    input: PlanInput,
    spec: &Spec,
    network: &Network,
    subnets: &[String],
    backends: &Backends,
    draft: &mut Draft,
) {
    let node_ports: BTreeSet<u16> = network
        .ports
        .iter()
        .filter_map(|it| it.group.port.parse().ok())
        .collect();
    let probed = probed_ports(network);
    let (client, health) = (
        format!("{CLIENT_RULE}{}", input.name),
        format!("{HEALTH_RULE}{}", input.name),
    );
    let mut needs = Needs {
        probes_covered: spec.protocol == "tcp"
            && probed == node_ports
            && spec.sources.iter().eq([ANYWHERE]),
        ..Needs::default()
    };
    for source in &spec.sources {
        needs.clients.extend(
            node_ports
                .iter()
                .map(|port| port_rule(spec.protocol, *port, source, &client)),
        );
    }
    for subnet in subnets.iter().filter_map(|id| input.vpc.subnet(id)) {
        needs.probes.extend(
            probed
                .iter()
                .map(|port| port_rule("tcp", *port, &subnet.cidr_block, &health)),
        );
    }
    for group in editable(input) {
        let (id, none) = (group.id.as_str(), Needs::default());
        let is_backend = backends.groups.contains(id);
        let is_idle = !is_backend
            && input.vpc.cluster.marks(&group.tags)
            && !backends.spared_groups.contains(id);
        let (own, mut rest) = unwanted(input, group, if is_idle { &none } else { &needs });
        if is_backend {
            // The rules that replace a wider one come before anything new listens.
            let stage = match own.iter().any(|(rule, _)| exceeds(rule, &spec.sources)) {
                true => Stage::Create,
                false => Stage::Wire,
            };
            grant(input, group, &needs, stage, draft);
        }
        let coming = if is_backend { &needs.clients[..] } else { &[] };
        rest.extend(draft.narrow(group, own, &spec.sources, coming));
        draft.revoke(Stage::Trim, group, rest);
    }
}

pub(in crate::balancer::plan) fn withdraw_network(input: PlanInput, draft: &mut Draft) {
    for group in editable(input) {
        let (clients, probes) = unwanted(input, group, &Needs::default());
        draft.revoke(Stage::Trim, group, [clients, probes].concat());
    }
}

/// Why nothing may forward to `node_port` yet: the Service that had it last still has a rule that
/// opens it to more than this one's sources.
pub(in crate::balancer::plan) fn exposure(
    input: PlanInput,
    spec: &Spec,
    node_port: &str,
) -> Option<String> {
    let port = node_port.parse().ok()?;
    let rules = editable(input).flat_map(|group| &group.rules);
    let mut open = rules.filter(|rule| {
        rule.ports == Some((port, port))
            && rule.protocol == spec.protocol
            && exceeds(rule, &spec.sources)
    });
    open.find_map(|rule| {
        let owner = rule.description.strip_prefix(CLIENT_RULE)?;
        (owner != input.name && balancer_names(input.intent, |_| true).contains(owner))
            .then(|| format!("load balancer {owner} has yet to give up the rule for {rule}"))
    })
}

fn grant(input: PlanInput, group: &SecurityGroup, needs: &Needs, stage: Stage, draft: &mut Draft) {
    let mut wanted = needs.clients.clone();
    wanted.extend(
        needs
            .probes
            .iter()
            .filter(|_| !needs.probes_covered)
            .cloned(),
    );
    draft.authorize(
        stage,
        group,
        &wanted,
        "clients and health checks must reach the Nodes",
    );

    let mut mtu = Vec::new();
    for rule in &needs.clients {
        let present = group.rules.iter().find(|other| other.equals(rule));
        match present.map(|other| other.description.strip_prefix(CLIENT_RULE)) {
            // The node port has just changed hands, and its last holder is about to revoke this.
            Some(Some(owner))
                if owner != input.name
                    && balancer_names(input.intent, |_| true).contains(owner) =>
            {
                let why = format!("the rule for {rule} still belongs to load balancer {owner}");
                draft.blocker.get_or_insert(Standing::Waiting(why));
            }
            Some(None) => {}
            _ => mtu.push(mtu_rule(&rule.source, MTU_RULE)),
        }
    }
    // A call of its own, as other Services may be adding the same.
    draft.authorize(Stage::Wire, group, &mtu, "path MTU discovery must work");
}

type Revocations = Vec<(Rule, Removal)>;

/// The rules that must go: those for clients, and those for health checks.
fn unwanted(input: PlanInput, group: &SecurityGroup, needs: &Needs) -> (Revocations, Revocations) {
    let (mut clients, mut probes) = (Vec::new(), Vec::new());
    let (is_tagged, gone) = (input.vpc.cluster.marks(&group.tags), gone(input, group));
    let was_probed = |rule: &Rule| {
        let groups = input.observed.target_groups.iter();
        let mut ports = groups.filter_map(|it| it.probed_port());
        ports.any(|port| rule.ports == Some((port.into(), port.into())))
    };
    for rule in &group.rules {
        if rule.description.strip_prefix(CLIENT_RULE) == Some(input.name) {
            let needed = has_rule_like(&needs.clients, rule)
                || !needs.probes_covered && has_rule_like(&needs.probes, rule);
            clients.extend((!needed).then(|| access::own(rule, &rule.description)));
        } else if let Some(owner) = rule.description.strip_prefix(HEALTH_RULE) {
            let may_go = match owner == input.name {
                // Upstream leaves old ones where the clients' rules admit health checks, and
                // taking over must cost no write.
                true => !needs.probes_covered || was_probed(rule),
                false => gone.contains(owner) && (is_tagged || was_probed(rule)),
            };
            if may_go && !has_rule_like(&needs.probes, rule) && !has_rule_like(&needs.clients, rule)
            {
                probes.extend(access::shared(rule, probers(input, rule)));
            }
        }
    }
    if !clients.is_empty() || !probes.is_empty() || input.leaving() && is_tagged {
        for rule in group.rules.iter().filter(|it| it.description == MTU_RULE) {
            if needs.clients.iter().all(|it| it.source != rule.source) {
                clients.extend(access::shared(rule, clients_of(input, group, &rule.source)));
            }
        }
    }
    (clients, probes)
}

/// The balancers of which only health rules are left in `group`. Those stayed for other balancers,
/// so whoever finds them unused takes them out.
fn gone<'a>(input: PlanInput, group: &'a SecurityGroup) -> HashSet<&'a str> {
    let owners = |prefix: &'static str| {
        let rules = group.rules.iter();
        rules.filter_map(move |rule| rule.description.strip_prefix(prefix))
    };
    let mut gone: HashSet<_> = owners(HEALTH_RULE).collect();
    for owner in owners(CLIENT_RULE) {
        gone.remove(owner);
    }
    if !gone.is_empty() {
        let staying = balancer_names(input.intent, |it| !it.leaving);
        gone.retain(|name| {
            input.vpc.network_denied.is_none()
                && input.vpc.network_named(name).is_none()
                && !staying.contains(*name)
        });
    }
    gone
}

/// The other balancers, present or coming, whose health checks `rule` admits.
fn probers(input: PlanInput, rule: &Rule) -> Vec<String> {
    let (vpc, departing) = (input.vpc, input.departing());
    let opens = |port: u16| rule.ports == Some((port.into(), port.into()));
    let groups = vpc
        .target_groups
        .iter()
        .filter(|it| it.probed_port().is_some_and(opens));
    let arns: BTreeSet<_> = groups.flat_map(|it| it.load_balancer_arns.iter()).collect();
    let in_range = |name: &str| {
        vpc.network_named(name).is_none_or(|balancer| {
            let mut subnets = balancer
                .availability_zones
                .iter()
                .filter_map(|it| vpc.subnet(&it.subnet_id));
            subnets.any(|subnet| subnet.cidr_block == rule.source)
        })
    };
    let present = vpc
        .network
        .iter()
        .filter(|it| arns.contains(&it.load_balancer_arn));
    let coming = input.other_specs().into_iter().filter(|(_, spec)| {
        matches!(&spec.kind, Kind::Network(network) if probed_ports(network).into_iter().any(opens))
    });
    (present
        .map(|it| it.load_balancer_name.clone())
        .chain(coming.map(|(name, _)| name)))
    .filter(|name| !departing.contains(name) && in_range(name))
    .collect()
}

/// The other balancers, present or coming, that have clients in `source`.
fn clients_of(input: PlanInput, group: &SecurityGroup, source: &str) -> Vec<String> {
    let departing = input.departing();
    let rules = group.rules.iter().filter(|rule| rule.source == source);
    let present = rules
        .filter_map(|rule| rule.description.strip_prefix(CLIENT_RULE))
        .map(str::to_owned);
    let coming = input
        .other_specs()
        .into_iter()
        .filter(|(_, spec)| matches!(spec.kind, Kind::Network(_)) && spec.sources.contains(source));
    present
        .chain(coming.map(|(name, _)| name))
        .filter(|name| !departing.contains(name))
        .collect()
}
