//! The security group that is made for one balancer.

use kubemoor_model::{Action, services::Removal};

use super::{
    Draft, PlanInput, Stage,
    access::{self, has_rule_like, mtu_rule, port_rule},
};
use crate::{
    api::{Api, SecurityGroup},
    balancer::{
        names,
        spec::annotations::Annotations,
        spec::{Kind, Spec},
    },
    cluster::clusters_named,
};

/// The AWS Load Balancer Controller gives its groups the same names, and this tag.
const OTHER_CONTROLLER_TAG: &str = "elbv2.k8s.aws/cluster";

/// Its name has the Service's UID, so it is ours unless its tags say otherwise.
fn is_ours(input: PlanInput, group: &SecurityGroup) -> bool {
    let foreign = group.tags.iter().any(|tag| tag.key == OTHER_CONTROLLER_TAG);
    let untagged = clusters_named(&group.tags).next().is_none();
    !foreign && (untagged || input.vpc.cluster.owns(&group.tags))
}

/// The Service's own groups, of either kind.
pub(super) fn existing<'a>(input: PlanInput<'a>) -> impl Iterator<Item = &'a SecurityGroup> {
    let names = [
        names::classic_group(input.service),
        names::network_group(&input.intent.cluster_name, input.service),
    ];
    input
        .vpc
        .groups
        .iter()
        .filter(move |group| names.contains(&group.name) && is_ours(input, group))
}

/// Plans the group and its rules, and returns its ID.
pub(super) fn ensure(input: PlanInput, spec: &Spec, draft: &mut Draft) -> Result<String, String> {
    let (name, description) = match spec.kind {
        Kind::Classic(_) => (
            names::classic_group(input.service),
            format!(
                "Security group for Kubernetes ELB {} ({})",
                input.name,
                input.service.qualified_name()
            ),
        ),
        Kind::Network(_) => (
            names::network_group(&input.intent.cluster_name, input.service),
            "[k8s] Managed SecurityGroup for LoadBalancer".to_owned(),
        ),
    };
    let resource = format!("security group {name}");
    let planned = SecurityGroup {
        id: name.clone(),
        name: name.clone(),
        tags: Vec::new(),
        rules: Vec::new(),
    };
    let group = match input.vpc.groups.iter().find(|group| group.name == name) {
        Some(group) if !is_ours(input, group) => {
            return Err(format!(
                "{resource} exists, but its tags do not say that this cluster owns it"
            ));
        }
        Some(group) => {
            if !input.vpc.cluster.marks(&group.tags) {
                let write = Api::Ec2.write("CreateTags").with("ResourceId.1", &group.id);
                draft
                    .step(
                        Stage::Create,
                        Action::Update,
                        resource,
                        "it lacks the cluster's tag",
                    )
                    .send([write.with_pairs("Tag", &input.vpc.cluster.owner_tags())]);
            }
            group
        }
        None => {
            let tags = input.group_tags(spec);
            let kind = (!tags.is_empty()).then(|| ("ResourceType", "security-group".to_owned()));
            let write = (Api::Ec2
                .write("CreateSecurityGroup")
                .with("GroupName", &name))
            .with("GroupDescription", description)
            .with("VpcId", &input.vpc.cluster.vpc)
            .with_fields("TagSpecification.1.", kind)
            .with_pairs("TagSpecification.1.Tag", &tags);
            let step = draft.step(
                Stage::Group,
                Action::Create,
                resource,
                "the load balancer needs one",
            );
            step.send([write]);
            &planned
        }
    };
    let is_classic = matches!(spec.kind, Kind::Classic(_));
    let mut wanted = Vec::new();
    for source in &spec.sources {
        let ports = input
            .service
            .ports
            .iter()
            .filter(|it| is_classic || it.node_port.is_some());
        wanted.extend(ports.map(|it| port_rule(spec.protocol, it.port, source, "")));
        wanted.push(mtu_rule(source, ""));
    }
    draft.authorize(
        Stage::Create,
        group,
        &wanted,
        "clients must reach the load balancer",
    );
    let unwanted = group
        .rules
        .iter()
        .filter(|rule| !has_rule_like(&wanted, rule));
    let unwanted = unwanted.map(|rule| access::own(rule, input.name)).collect();
    let rest = draft.narrow(group, unwanted, &spec.sources, &wanted);
    draft.revoke(Stage::Trim, group, rest);
    Ok(group.id.clone())
}

/// Whether the config or any Service names the group, or another balancer has it.
fn is_used_elsewhere(input: PlanInput, id: &String) -> bool {
    let named = input.intent.services.values().any(|wanted| {
        let annotations = Annotations(&wanted.service);
        annotations.list("security-groups").contains(id)
            || annotations.list("extra-security-groups").contains(id)
    });
    let classic = input
        .vpc
        .classic
        .iter()
        .map(|it| (&it.load_balancer_name, &it.security_groups));
    let network = input
        .vpc
        .network
        .iter()
        .map(|it| (&it.load_balancer_name, &it.security_groups));
    named
        || input.settings.common_group.as_ref() == Some(id)
        || classic
            .chain(network)
            .any(|(name, groups)| name != input.name && groups.contains(id))
}

/// Deletes the Service's own group, unless it is among `wanted` or the user has put it to use.
pub(super) fn delete_unused(input: PlanInput, wanted: &[String], draft: &mut Draft) {
    for group in
        existing(input).filter(|it| !wanted.contains(&it.id) && !is_used_elsewhere(input, &it.id))
    {
        let what = format!("security group {}", group.name);
        draft
            .step(
                Stage::Last,
                Action::Delete,
                what.clone(),
                "no load balancer uses it",
            )
            .send([Api::Ec2
                .write("DeleteSecurityGroup")
                .with("GroupId", &group.id)])
            .removals
            .push(Removal::Part {
                what,
                mark: input.name.to_owned(),
            });
    }
}
