//! The security groups that a Service or the config names, and which of them a balancer may get.

use kubemoor_model::{IpFamily, Part, quoted};

use super::{
    Basics, Draft, PREFIX, PlanInput, Settings, Stage, classic, enforcement, list_change, names,
    network,
};
use crate::{api::SecurityGroup, balancer::observe::instance_id};

/// The groups that stand in for the balancer's own.
pub(super) fn groups<'a>(
    settings: &'a Settings,
    basics: &'a Basics,
    is_network: bool,
) -> &'a [String] {
    match basics.groups.is_empty() && !is_network {
        true => settings.common_group.as_slice(),
        false => &basics.groups,
    }
}

fn refusal(input: PlanInput, id: &String, cause: &str) -> String {
    let extra = if input.basics.groups.contains(id) {
        ""
    } else {
        "extra-"
    };
    format!("{PREFIX}{extra}security-groups: {} {cause}", quoted(id))
}

/// Refuses to attach a group that is another's, which could then not be deleted.
pub(super) fn check_owners(input: PlanInput, groups: &[String]) -> Result<(), String> {
    let attached = input.attached();
    let is_new =
        |id: &&String| !attached.contains(id) && input.settings.common_group.as_ref() != Some(id);
    for id in groups.iter().filter(is_new) {
        let cause = match input.vpc.group(id) {
            None => Some(format!("is no security group of {}", input.vpc.cluster.vpc)),
            Some(group) => owner(input, group).map(|owner| format!("belongs to {owner}")),
        };
        cause.map_or(Ok(()), |cause| Err(refusal(input, id, &cause)))?;
    }
    Ok(())
}

fn owner(input: PlanInput, group: &SecurityGroup) -> Option<String> {
    if input.seen.is_own_group(&group.id) {
        return None;
    }
    let balancer = group.name.strip_prefix(names::CLASSIC_GROUP_PREFIX);
    let (intent, vpc) = (input.intent, input.vpc);
    let is_for_service = match balancer {
        Some(name) => names::service_of(intent, name).is_some(),
        None => (intent
            .services
            .values()
            .filter(|_| group.name.starts_with("k8s-")))
        .any(|it| names::network_group(&intent.cluster_name, &it.service) == group.name),
    };
    let is_for_balancer = balancer
        .is_some_and(|it| vpc.classic.contains_key(it) || vpc.network.contains_key(it))
        || group.description == names::NETWORK_GROUP_TEXT
            && vpc.balancers_in(&group.id).next().is_some();
    match input.vpc.cluster.other_owner(&group.tags) {
        Some(cluster) => Some(format!("the cluster {cluster}")),
        None => (is_for_service || is_for_balancer).then(|| "another Service".into()),
    }
}

/// The Nodes will admit all traffic from one of a Classic balancer's `groups`, if it has none of
/// its own. That must let nothing else in.
pub(super) fn check_members(input: PlanInput, groups: &[String]) -> Result<(), String> {
    let attached = input.attached();
    let has_own = attached.iter().any(|id| input.seen.is_own_group(id));
    for id in groups {
        let is_inherited = input.is_served() && !has_own && attached.contains(id);
        if is_inherited || input.settings.leaves_node_groups || nodes_admit(input, id, false) {
            continue;
        }
        let is_operators = input.settings.common_group.as_ref() == Some(id);
        let member = input.seen.instances.in_group(id).first();
        if let Some(member) = member.filter(|_| !is_operators && !nodes_admit(input, id, true)) {
            let cause = format!(
                "has instances, such as {member}, and the Nodes would admit all traffic from them. Name a group that only load balancers have, or have the Nodes admit this one first"
            );
            return Err(refusal(input, id, &cause));
        }
        let would_open = input.others().any(|other| {
            let (basics, balancer) = (
                &other.parsed.basics,
                input.vpc.network_named(&other.service.balancer_name()),
            );
            let ports = other.service.ports.iter().map(|it| ("tcp", it.port));
            let ports = Vec::from_iter(ports.flat_map(|it| [it, ("udp", it.1)]));
            balancer.is_some_and(|it| {
                let leaks =
                    enforcement::leaks_for(input.vpc, basics, std::slice::from_ref(id), &ports);
                let mut families = leaks.iter().map(|(_, rule)| rule.family());
                it.security_groups.contains(id)
                    && families.any(|family| family == IpFamily::V4 || it.is_dual_stack())
            })
        });
        if would_open {
            let cause = "is on another Service's Network Load Balancer, whose source ranges would no longer hold";
            return Err(refusal(input, id, cause));
        }
    }
    Ok(())
}

/// Whether every Node that could be a backend admits the group `id` already. With `or_is_theirs`,
/// so does one whose rules go into that very group.
fn nodes_admit(input: PlanInput, id: &str, or_is_theirs: bool) -> bool {
    let eligible = input
        .intent
        .nodes
        .iter()
        .filter(|it| it.exclusion.is_none());
    let instances = eligible.filter_map(|node| input.seen.instances.get(instance_id(node)?));
    let mut instances = instances.filter(|it| it.is_tagged).peekable();
    instances.peek().is_some()
        && instances.all(|instance| {
            instance
                .groups
                .iter()
                .filter_map(|it| input.vpc.group(it))
                .any(|group| {
                    let gets_rules =
                        instance.groups.len() == 1 || input.vpc.cluster.marks(&group.tags);
                    group.admits_all_from(id) || or_is_theirs && group.id == id && gets_rules
                })
        })
}

/// Gives the balancer just these `groups`. It is planned after the rules that they need.
pub(super) fn attach(input: PlanInput, groups: &[String], draft: &mut Draft) {
    let Some(balancer) = input.seen.balancer() else {
        return;
    };
    let dropped = Vec::from_iter(
        balancer
            .groups
            .iter()
            .filter(|id| !groups.contains(id))
            .cloned(),
    );
    let narrows = !enforcement::leaks(input, &dropped, &input.seen.front_ports()).is_empty();
    let is_prepared = !(draft.steps.iter())
        .any(|it| it.stage == Stage::Group || it.part == Part::Access && it.stage <= Stage::Wire);
    let request = match balancer.is_network {
        true => network::request(input, "SetSecurityGroups"),
        false => classic::request(input, "ApplySecurityGroupsToLoadBalancer"),
    };
    let step = draft.mend(
        if narrows && is_prepared {
            Stage::Narrow
        } else {
            Stage::Switch
        },
        input.resource(),
        "its security groups differ",
        list_change("security groups", balancer.groups, groups),
        request.with_members("SecurityGroups", "", groups),
    );
    if let Some(step) = step.filter(|_| narrows) {
        step.part = Part::Access;
    }
}
