//! Whether the restrictions that a Service asks for will hold, which depends on others' rules.
//!
//! Where one would not, a new Service is refused, and so is an edit that would open a served one
//! wider. Any other served Service goes on with a warning.

use kubemoor_model::{EventReason, IpFamily};

use super::{
    Basics, Draft, PREFIX, PlanInput, Selection, Spec, VpcSnapshot,
    access::{covers, exceeds},
    names, node_rules, report,
};
use crate::{
    api::{Rule, SecurityGroup},
    balancer::spec::{ANYWHERE, PRESERVE_CLIENT_IP, transport},
};

/// Why a restriction does not hold.
struct Gap {
    cause: String,
    /// The balancer as it is does not have this gap.
    is_new: bool,
}

impl Gap {
    fn judge(self, input: PlanInput, restriction: &str, draft: &mut Draft) -> Result<(), String> {
        if !input.is_served() || self.is_new && input.seen.balancer().is_some() {
            return Err(format!(
                "{restriction} would not be enforced: {}",
                self.cause
            ));
        }
        let message = format!("{restriction} are not enforced: {}", self.cause);
        draft.warn(EventReason::SourceRangesIgnored, message);
        Ok(())
    }
}

const RANGES: &str = "the source ranges";

/// The rules of `groups` that open one of `ports` to more than the Service allows, in the families
/// of its balancer.
pub(super) fn leaks<'a>(
    input: PlanInput<'a>,
    groups: &[String],
    ports: &[(&str, u16)],
) -> Vec<(&'a SecurityGroup, &'a Rule)> {
    let mut leaks = leaks_for(input.vpc, input.basics, groups, ports);
    leaks.retain(|(_, it)| input.has_ipv6 || it.family() == IpFamily::V4);
    leaks
}

/// The same for any Service, in both families.
pub(super) fn leaks_for<'a>(
    vpc: &'a VpcSnapshot,
    basics: &Basics,
    groups: &[String],
    ports: &[(&str, u16)],
) -> Vec<(&'a SecurityGroup, &'a Rule)> {
    let groups = groups.iter().filter_map(|id| vpc.group(id));
    let rules = groups.flat_map(|group| group.rules.iter().map(move |rule| (group, rule)));
    let opens = |rule: &Rule| {
        ports
            .iter()
            .any(|(protocol, port)| rule.opens(protocol, *port))
    };
    rules
        .filter(|(_, it)| opens(it) && !basics.allows(&it.source))
        .collect()
}

/// A leak for clients of `family` in those of `groups` whose rules are not ours.
pub(super) fn supplied_leak<'a>(
    input: PlanInput<'a>,
    groups: &[String],
    ports: &[(&str, u16)],
    family: IpFamily,
) -> Option<(&'a SecurityGroup, &'a Rule)> {
    let mut all = leaks_for(input.vpc, input.basics, groups, ports).into_iter();
    all.find(|(group, rule)| rule.family() == family && !input.seen.is_own_group(&group.id))
}

/// Whether the balancer, with these `groups`, lets in no client of `family` that is not allowed.
pub(super) fn holds_in_front(
    input: PlanInput,
    groups: &[String],
    port: (&str, u16),
    family: IpFamily,
) -> bool {
    match groups {
        [] => !input.basics.limits(family),
        _ => supplied_leak(input, groups, &[port], family).is_none(),
    }
}

/// `supplied` are the balancer's groups whose rules are not ours, and `has_own` tells of one more.
pub(super) fn check_classic(
    input: PlanInput,
    spec: &Spec,
    supplied: &[String],
    has_own: bool,
    draft: &mut Draft,
) -> Result<(), String> {
    let gap = input
        .basics
        .limits_sources()
        .then(|| gap_in_groups(input, spec, supplied, has_own));
    gap.flatten()
        .map_or(Ok(()), |gap| gap.judge(input, RANGES, draft))
}

/// For a balancer that gets no group of its own, but `groups`. Either those or the Nodes must filter.
pub(super) fn check_network(
    input: PlanInput,
    spec: &Spec,
    groups: &[String],
    selection: &Selection,
    draft: &mut Draft,
) -> Result<(), String> {
    if input.basics.groups.iter().any(|id| !groups.contains(id)) {
        let cause = "a Network Load Balancer takes them only if it is created with NLBSecurityGroupMode = Managed in the cloud config";
        let gap = Gap {
            cause: cause.into(),
            is_new: node_rules::would_widen(input, &spec.sources),
        };
        gap.judge(
            input,
            &format!("the groups in {PREFIX}security-groups"),
            draft,
        )?;
    }
    let on_nodes = || {
        input
            .basics
            .limits_sources()
            .then(|| gap_on_nodes(input, spec, groups, selection))
    };
    let Some(mut gap) = on_nodes()
        .flatten()
        .or_else(|| gap_in_translation(input, spec, groups))
    else {
        return Ok(());
    };
    if !groups.is_empty() {
        let Some(front) = gap_in_groups(input, spec, groups, false) else {
            return Ok(());
        };
        gap.cause = format!("{}, and {}", gap.cause, front.cause);
        gap.is_new |= front.is_new;
    }
    gap.judge(input, RANGES, draft)
}

/// The Nodes can't filter what a dual-stack balancer passes on from the other family.
fn gap_in_translation(input: PlanInput, spec: &Spec, groups: &[String]) -> Option<Gap> {
    let has_ipv6_targets = spec.has_ipv6_targets();
    let leaks =
        |family| (spec.ports.iter()).any(|port| !holds_in_front(input, groups, *port, family));
    (input.has_ipv6 && (leaks(IpFamily::V6) || has_ipv6_targets && leaks(IpFamily::V4))).then(
        || Gap {
            cause: "the Nodes can't filter clients whose IP family the load balancer translates"
                .into(),
            is_new: false,
        },
    )
}

fn gap_in_groups(input: PlanInput, spec: &Spec, supplied: &[String], has_own: bool) -> Option<Gap> {
    let (present, asked) = (input.seen.front_ports(), &spec.ports);
    let leaks = leaks(input, supplied, &[&present[..], asked].concat());
    let admitted = |groups: &[String], ports: &[(&str, u16)]| {
        let admitted = |(protocol, port): &(&str, u16)| {
            report::admitted_by(input.seen, groups, protocol, *port)
        };
        Vec::from_iter(ports.iter().flat_map(admitted))
    };
    let is_new = |(group, rule): &&(&SecurityGroup, &Rule)| {
        let before = admitted(std::slice::from_ref(&group.id), &present);
        !input.attached().contains(&group.id)
            || !present.is_empty() && !before.iter().any(|it| covers(it, &rule.source))
    };
    let new = leaks.iter().find(is_new);
    if let Some((group, rule)) = new.or(leaks.first()) {
        return Some(Gap {
            cause: format!("security group {} admits {rule}", group.id),
            is_new: new.is_some(),
        });
    }
    // Such a group has yet to get its rules, and nothing says that they will be the ranges.
    (!has_own && admitted(supplied, asked).is_empty()).then(|| Gap {
        cause: format!(
            "only the rules of {} say who may connect, and none is for its ports",
            supplied.join(", ")
        ),
        is_new: false,
    })
}

fn gap_on_nodes(
    input: PlanInput,
    spec: &Spec,
    groups: &[String],
    selection: &Selection,
) -> Option<Gap> {
    let inherited = |cause: String| {
        Some(Gap {
            cause,
            is_new: false,
        })
    };
    if input.settings.leaves_node_groups {
        return inherited("DisableSecurityGroupIngress is set".into());
    }
    let listeners = input.seen.listeners();
    let unseen =
        format!("the Nodes see the clients' addresses only with {PRESERVE_CLIENT_IP}=true");
    match input.basics.target_group_attributes.get(PRESERVE_CLIENT_IP) {
        Some(value) if value == "false" => {
            let is_new = !listeners.is_empty() && listeners.iter().all(|it| it.shows_clients);
            return Some(Gap {
                cause: unseen,
                is_new,
            });
        }
        None if listeners.iter().any(|it| !it.shows_clients) => return inherited(unseen),
        _ => {}
    }
    let is_wide = |rule: &Rule| match names::client_rule_owner(rule) {
        Some(owner) => {
            exceeds(rule, &spec.sources) && names::service_of(input.intent, owner).is_none()
        }
        // An operator who lets some network in to the Nodes has let it in to every node port.
        None => rule.source == ANYWHERE || groups.contains(&rule.source),
    };
    let opens = |rule: &Rule| {
        let mut ports = input.service.ports.iter();
        rule.family() == IpFamily::V4
            && ports.any(|it| {
                it.node_port
                    .is_some_and(|port| rule.opens(transport(it.protocol), port))
            })
    };
    for group in selection
        .instance_groups
        .iter()
        .filter_map(|id| input.vpc.group(id))
    {
        if let Some(rule) = group.rules.iter().find(|it| opens(it) && is_wide(it)) {
            let is_new = groups.contains(&rule.source) && !input.attached().contains(&rule.source);
            return Some(Gap {
                cause: format!("the Nodes' security group {} admits {rule}", group.id),
                is_new,
            });
        }
    }
    let mut coming = groups.iter().filter(|id| !input.attached().contains(id));
    let shared = coming.find(|id| node_rules::is_named_by_classic(input, id))?;
    Some(Gap {
        cause: format!("the Nodes admit all traffic from {shared} for a Classic Load Balancer"),
        is_new: true,
    })
}
