//! A Network Load Balancer's target groups and their targets.

use std::collections::BTreeSet;

use kubemoor_model::{Action, services::Removal};

use super::{Draft, PlanInput, Stage, backends::Backends, field_changes, fields, list_change};
use crate::{
    api::{Api, Write, elb_shapes::TargetGroup},
    balancer::{
        names,
        spec::annotations::{PREFIX, Pairs},
        spec::{Network, NetworkPort, Spec},
    },
};

const TARGETS_PER_CALL: usize = 100;
/// What a new group has.
const DEFAULT_ATTRIBUTES: [(&str, &str); 2] = [
    ("preserve_client_ip.enabled", "true"),
    ("proxy_protocol_v2.enabled", "false"),
];

fn resource(group: &TargetGroup) -> String {
    format!("target group {}", group.target_group_name)
}

fn write(action: &'static str, group: &TargetGroup) -> Write {
    Api::Network
        .write(action)
        .with("TargetGroupArn", &group.target_group_arn)
}

/// What a group's name depends on, so that a change takes a new group.
fn identity(it: &TargetGroup) -> [&str; 4] {
    [
        &it.port,
        &it.protocol,
        &it.health_check_protocol,
        &it.health_check_interval_seconds,
    ]
}

/// Plans the group behind `port`, whose listener forwards to `current`, and returns its ARN.
pub(super) fn ensure(
    input: PlanInput,
    spec: &Spec,
    network: &Network,
    port: &NetworkPort,
    current: &str,
    backends: &Backends,
    draft: &mut Draft,
) -> String {
    let name = names::target_group(
        input.vpc.cluster.name(),
        input.service,
        port.port,
        &port.group,
    );
    let mut all = input.vpc.target_groups.iter();
    let serving =
        all.find(|it| it.target_group_arn == current && identity(it) == identity(&port.group));
    let own = &input.observed.target_groups;
    let found = serving.filter(|it| {
        own.iter()
            .any(|other| other.target_group_arn == it.target_group_arn)
    });
    let found = found.or_else(|| own.iter().find(|it| it.target_group_name == name));
    let planned = TargetGroup {
        target_group_name: name.clone(),
        target_group_arn: name.clone(),
        ..port.group.clone()
    };
    let group = found.unwrap_or(&planned);
    if found.is_none() {
        let write = (Api::Network.write("CreateTargetGroup").with("Name", &name))
            .with("Port", &group.port)
            .with("Protocol", &group.protocol)
            .with("VpcId", &input.vpc.cluster.vpc)
            .with("TargetType", "instance")
            .with_fields("", group.check_fields())
            .with_pairs("Tags.member", &input.tags(spec));
        let reason = format!("port {} needs one for node port {}", port.port, group.port);
        let step = draft.step(Stage::Create, Action::Create, resource(group), &reason);
        step.showing(field_changes([], group.check_fields()))
            .send([write]);
    }
    let changes = field_changes(group.check_fields(), port.group.check_fields());
    if !changes.is_empty() {
        draft
            .step(
                Stage::Switch,
                Action::Update,
                resource(group),
                "its health check differs",
            )
            .showing(changes)
            .send([write("ModifyTargetGroup", group).with_fields("", port.group.check_fields())]);
    }
    set_attributes(input, group, &network.group_attributes, draft);
    let stage = if group.target_group_arn == current {
        Stage::Any
    } else {
        Stage::Wire
    };
    register(input, group, backends, stage, draft);
    group.target_group_arn.clone()
}

fn set_attributes(input: PlanInput, group: &TargetGroup, wanted: &Pairs, draft: &mut Draft) {
    let changes = match input
        .observed
        .details
        .members
        .get(&group.target_group_arn)
        .map(|it| &it.attributes)
    {
        None => field_changes(
            DEFAULT_ATTRIBUTES.map(|(key, value)| (key, value.to_owned())),
            fields(wanted),
        ),
        Some(Ok(actual)) => field_changes(fields(actual), fields(wanted)),
        Some(Err(denial)) => {
            let message = format!("{PREFIX}target-group-attributes is not applied: {denial}");
            return draft.warn("SyncLoadBalancerFailed", message);
        }
    };
    if !changes.is_empty() {
        draft
            .step(
                Stage::Wire,
                Action::Update,
                resource(group),
                "its attributes differ",
            )
            .showing(changes)
            .send([
                write("ModifyTargetGroupAttributes", group).with_pairs("Attributes.member", wanted)
            ]);
    }
}

fn register(
    input: PlanInput,
    group: &TargetGroup,
    backends: &Backends,
    stage: Stage,
    draft: &mut Draft,
) {
    let members = input.observed.details.members.get(&group.target_group_arn);
    let node_port = group.port.as_str();
    let actual: BTreeSet<_> = (members.iter().flat_map(|it| &it.targets))
        .map(|it| {
            (
                it.id.as_str(),
                if it.port.is_empty() {
                    node_port
                } else {
                    &it.port
                },
            )
        })
        .collect();
    // AWS refuses a whole call for one instance that is not running.
    let running = backends
        .instances
        .iter()
        .filter(|(_, member)| member.running);
    let new: Vec<_> = running
        .map(|(id, _)| (*id, node_port))
        .filter(|it| !actual.contains(it))
        .collect();
    let old = actual
        .into_iter()
        .filter(|(id, port)| *port != node_port || !backends.kept.contains(id));
    let old: Vec<_> = old.collect();
    let shown = |targets: &[(&str, &str)]| {
        Vec::from_iter(targets.iter().map(|(id, port)| format!("{id}:{port}")))
    };
    for (action, targets, change, reason) in [
        (
            "RegisterTargets",
            &new,
            list_change("targets", &[], &shown(&new)),
            "it lacks Nodes",
        ),
        (
            "DeregisterTargets",
            &old,
            list_change("targets", &shown(&old), &[]),
            "it has targets that are no backends",
        ),
    ] {
        if change.is_some() {
            let writes = targets.chunks(TARGETS_PER_CALL).map(|chunk| {
                write(action, group)
                    .with_members("Targets", ".Id", chunk.iter().map(|(id, _)| id))
                    .with_members("Targets", ".Port", chunk.iter().map(|(_, port)| port))
            });
            draft
                .step(stage, Action::Update, resource(group), reason)
                .showing(change)
                .send(writes);
        }
    }
}

/// Deletes the Service's own groups, but for those with these ARNs.
pub(super) fn delete_unused(input: PlanInput, in_use: &[String], draft: &mut Draft) {
    let own = input.observed.target_groups.iter();
    for group in own.filter(|it| !in_use.contains(&it.target_group_arn)) {
        draft
            .step(
                Stage::Last,
                Action::Delete,
                resource(group),
                "no port of the Service needs it",
            )
            .send([write("DeleteTargetGroup", group)])
            .removals
            .push(Removal::Part {
                what: resource(group),
                mark: input.service.qualified_name(),
            });
    }
}
