//! The security group that is made for one balancer.

use std::collections::BTreeSet;

use kubemoor_model::Part;

use super::{
    Draft, PlanInput, Stage,
    access::{exceeds, has_rule_like, mtu_rule, port_rule},
    names,
};
use crate::api::{Api, Request, Rule, SecurityGroup};

/// Whether a Network Load Balancer has, or is to get, a group of its own for the sake of IPv6.
pub(super) fn is_for_dual_stack(input: PlanInput) -> bool {
    let Some(balancer) = input.seen.balancer() else {
        return input.has_ipv6 && input.basics.groups.is_empty();
    };
    let mut own = input
        .seen
        .own_groups()
        .filter(|it| balancer.has_group(&it.id));
    own.any(|it| input.has_ipv6 || it.tags.iter().any(|tag| tag.key == names::DUAL_STACK_TAG))
}

/// Plans the group and its rules, and returns its ID.
pub(super) fn ensure(
    input: PlanInput,
    is_network: bool,
    ports: &[(&str, u16)],
    sources: &BTreeSet<String>,
    draft: &mut Draft,
) -> Result<String, String> {
    let name = match is_network {
        false => names::classic_group(input.service),
        true => names::network_group(&input.intent.cluster_name, input.service),
    };
    let (resource, cluster) = (format!("security group {name}"), &input.vpc.cluster);
    let planned = SecurityGroup {
        id: name.clone(),
        name: name.clone(),
        ..SecurityGroup::default()
    };
    let found = input.vpc.groups.named(&name).next();
    match found {
        Some(group) if !input.seen.is_own_group(&group.id) => {
            return Err(format!(
                "{resource} exists, but its tags do not say that this cluster owns it"
            ));
        }
        Some(group) if !cluster.marks(&group.tags) => {
            let request = Api::Ec2.write("CreateTags").with("ResourceId.1", &group.id);
            let step = draft.update(Stage::Create, resource, "it lacks the cluster's tag");
            step.send([request.with_pairs("Tag", &cluster.owner_tags())])
                .part = Part::Upkeep;
        }
        Some(_) => {}
        None => {
            let step = draft.create(Stage::Group, resource, "the load balancer needs one");
            step.send([creation(input, is_network, &name)]);
        }
    }
    let group = found.unwrap_or(&planned);
    let unwanted = admit_clients(group, ports, sources, draft);
    draft.revoke(Stage::Trim, group, &unwanted);
    Ok(group.id.clone())
}

fn creation(input: PlanInput, is_network: bool, name: &str) -> Request {
    let (balancer, service) = (input.name, input.service.qualified_name());
    let description = match is_network {
        true => names::NETWORK_GROUP_TEXT.to_owned(),
        false => format!("Security group for Kubernetes ELB {balancer} ({service})"),
    };
    let mut tags = input.group_tags();
    if is_network && !input.settings.manages_network_groups {
        tags.insert(names::DUAL_STACK_TAG.to_owned(), "true".to_owned());
    }
    let kind = (!tags.is_empty()).then(|| ("ResourceType", "security-group".to_owned()));
    (Api::Ec2.write("CreateSecurityGroup"))
        .with("GroupName", name)
        .with("GroupDescription", description)
        .with("VpcId", &input.vpc.cluster.vpc)
        .with_fields("TagSpecification.1.", kind)
        .with_pairs("TagSpecification.1.Tag", &tags)
}

/// Lets `sources` in to `ports` and shuts all others out. Returns the rules that can go later.
pub(super) fn admit_clients(
    group: &SecurityGroup,
    ports: &[(&str, u16)],
    sources: &BTreeSet<String>,
    draft: &mut Draft,
) -> Vec<Rule> {
    let mut wanted = Vec::new();
    for source in sources {
        let rule = |(protocol, port): &(&str, u16)| port_rule(protocol, *port, source, "");
        wanted.extend(ports.iter().map(rule).chain([mtu_rule(source, "")]));
    }
    let unwanted = group.rules.iter().filter(|it| !has_rule_like(&wanted, it));
    let (wide, rest): (Vec<_>, _) = unwanted.cloned().partition(|it| exceeds(it, sources));
    if wide.is_empty() {
        let why = "clients must reach the load balancer";
        draft.authorize(Stage::Create, false, group, &wanted, why);
    } else {
        draft.narrow(group, wide, &wanted);
    }
    rest
}

/// Deletes the Service's own group, unless it is among `wanted`, or the config or another balancer
/// has it. That another Service merely names it keeps nothing.
pub(super) fn delete_unused(input: PlanInput, wanted: &[String], draft: &mut Draft) {
    for group in (input.seen.own_groups()).filter(|it| !wanted.contains(&it.id)) {
        let balancers = (input.vpc.balancers_in(&group.id)).filter(|it| it.name != input.name);
        let users = Vec::from_iter(balancers.map(|it| it.name));
        let is_common = input.settings.common_group.as_ref() == Some(&group.id);
        let is_twins = input.seen.twin().is_some_and(|it| it.has_group(&group.id));
        if is_common || is_twins || input.any_stays(users.iter().copied()) {
            continue;
        }
        let resource = format!("security group {}", group.name);
        if let Some(user) = users.first() {
            draft.wait(format!(
                "load balancer {user} has yet to give up {resource}"
            ));
        } else {
            let request = Api::Ec2.write("DeleteSecurityGroup");
            let step = draft.delete_unused(input, resource, "no load balancer uses it");
            step.send([request.with("GroupId", &group.id)]);
        }
    }
}
