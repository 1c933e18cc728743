//! A Network Load Balancer and its listeners.

use kubemoor_model::{Action, Difference, Standing};

use super::{
    Draft, PlanInput, Stage, backends, field_changes, list_change, node_rules, own_group, subnets,
    target_groups,
};
use crate::{
    api::{
        Api, Write,
        elb_shapes::{NetworkBalancer, NetworkListener},
    },
    balancer::{
        spec::annotations::{Annotations, PREFIX, Pairs},
        spec::{Network, NetworkPort, Spec},
    },
};

/// What AWS gives a new TLS listener.
const DEFAULT_TLS_POLICY: &str = "ELBSecurityPolicy-2016-08";

pub(super) fn build(
    input: PlanInput,
    spec: &Spec,
    network: &Network,
    draft: &mut Draft,
) -> Result<(), String> {
    let found = input.vpc.network_named(input.name);
    let attached = found.map(|it| it.security_groups.to_vec());
    // One that was created without security groups can never have any.
    let groups =
        if !input.settings.manages_network_groups || attached.as_ref().is_some_and(Vec::is_empty) {
            attached.unwrap_or_default()
        } else if spec.groups.is_empty() {
            vec![own_group::ensure(input, spec, draft)?]
        } else {
            spec.groups.clone()
        };
    // With a group of its own, the balancer filters. Otherwise the Nodes do.
    let filters =
        input.settings.manages_network_groups && spec.groups.is_empty() && !groups.is_empty();
    let hides_clients = network.group_attributes.get("preserve_client_ip.enabled");
    if !filters && hides_clients.is_some_and(|value| value == "false") {
        draft.warn_of_ranges(spec, "the Nodes do not see the clients' addresses");
    } else if !filters && input.settings.leaves_node_groups {
        draft.warn_of_ranges(spec, "DisableSecurityGroupIngress is set");
    }
    let subnets = match found {
        Some(balancer) => adopt(input, spec, balancer, &groups, draft)?,
        None => create(input, spec, &groups, draft)?,
    };
    let arn = found.map_or(input.name, |it| &it.load_balancer_arn);
    set_attributes(input, spec, arn, draft);

    let backends = backends::choose(input, spec, draft);
    let listeners = &input.observed.details.listeners;
    let mut in_use = Vec::new();
    for port in &network.ports {
        let listener = listeners.iter().find(|it| it.port == port.port);
        let current = listener.map_or("", forwards_to);
        let group = target_groups::ensure(input, spec, network, port, current, &backends, draft);
        let exposure = (!filters && group != current)
            .then(|| node_rules::exposure(input, spec, &port.group.port));
        if let Some(why) = exposure.flatten() {
            draft.blocker.get_or_insert(Standing::Waiting(why));
            in_use.push(current.to_owned());
        } else {
            set_listener(input, spec, arn, port, listener, &group, draft);
        }
        in_use.push(group);
    }
    for old in listeners
        .iter()
        .filter(|it| network.ports.iter().all(|port| port.port != it.port))
    {
        let resource = listener_name(input, old.port);
        draft
            .step(
                Stage::Trim,
                Action::Delete,
                resource.clone(),
                "the Service has no such port",
            )
            .removing(resource)
            .send([Api::Network
                .write("DeleteListener")
                .with("ListenerArn", &old.listener_arn)]);
    }
    node_rules::admit_network(input, spec, network, &subnets, &backends, draft);
    target_groups::delete_unused(input, &in_use, draft);
    own_group::delete_unused(input, &groups, draft);
    Ok(())
}

/// The balancer goes first, so that one that is protected from deletion keeps working.
pub(super) fn remove(input: PlanInput, draft: &mut Draft) {
    if let Some(it) = input.vpc.network_named(input.name) {
        let write = Api::Network
            .write("DeleteLoadBalancer")
            .with("LoadBalancerArn", &it.load_balancer_arn);
        draft.delete_balancer(Stage::Switch, &it.load_balancer_name, &it.dns_name, write);
    }
    node_rules::withdraw_network(input, draft);
    target_groups::delete_unused(input, &[], draft);
}

/// Returns its subnets.
fn create(
    input: PlanInput,
    spec: &Spec,
    groups: &[String],
    draft: &mut Draft,
) -> Result<Vec<String>, String> {
    let (subnets, annotations) = (subnets::choose(input, spec)?, Annotations(input.service));
    let mut write = (Api::Network
        .write("CreateLoadBalancer")
        .with("Name", input.name))
    .with("Type", "network")
    .with_members("SubnetMappings", ".SubnetId", &subnets)
    .with_members("SecurityGroups", "", groups)
    .with_pairs("Tags.member", &input.tags(spec));
    for (name, field) in [
        ("eip-allocations", ".AllocationId"),
        ("private-ipv4-addresses", ".PrivateIPv4Address"),
    ] {
        let addresses = annotations.list(name);
        if annotations.get(name).is_some() && addresses.len() != subnets.len() {
            return Err(annotations.refusal(
                name,
                &format!("must have one entry for each of {} subnets", subnets.len()),
            ));
        }
        write = write.with_members("SubnetMappings", field, addresses);
    }
    draft.create_balancer(spec, &subnets, write);
    Ok(subnets)
}

/// Returns its subnets.
fn adopt(
    input: PlanInput,
    spec: &Spec,
    balancer: &NetworkBalancer,
    groups: &[String],
    draft: &mut Draft,
) -> Result<Vec<String>, String> {
    if balancer.state.code == "failed" {
        return Err(format!(
            "AWS could not set up load balancer {}: {}",
            input.name, balancer.state.reason
        ));
    }
    draft.found(spec, &balancer.dns_name, &balancer.scheme);
    let subnets: Vec<_> = balancer
        .availability_zones
        .iter()
        .map(|zone| zone.subnet_id.clone())
        .collect();
    let as_asked =
        || subnets::choose(input, spec).is_ok_and(|ids| list_change("", &subnets, &ids).is_none());
    if spec.subnets.is_some() && !as_asked() {
        let message = format!(
            "the load balancer keeps its subnets: {PREFIX}subnets counts only at its creation"
        );
        draft.warn("ImmutableSetting", message);
    }
    if let Some(change) = list_change("security groups", &balancer.security_groups, groups) {
        let write = Api::Network
            .write("SetSecurityGroups")
            .with("LoadBalancerArn", &balancer.load_balancer_arn);
        draft
            .update(Stage::Switch, "its security groups differ")
            .showing([change])
            .send([write.with_members("SecurityGroups", "", groups)]);
    }
    Ok(subnets)
}

fn set_attributes(input: PlanInput, spec: &Spec, arn: &str, draft: &mut Draft) {
    let (mut changed, mut shown) = (Pairs::new(), Vec::new());
    for (key, value) in &spec.attributes {
        let default = if key.ends_with(".enabled") {
            "false"
        } else {
            ""
        };
        let actual = input
            .observed
            .details
            .attributes
            .get(*key)
            .map_or(default, String::as_str);
        if actual != value {
            changed.insert((*key).to_owned(), value.clone());
            shown.extend(Difference::of(
                *key,
                Some(actual.to_owned()),
                Some(value.clone()),
            ));
        }
    }
    if !changed.is_empty() {
        let write = Api::Network
            .write("ModifyLoadBalancerAttributes")
            .with("LoadBalancerArn", arn);
        draft
            .update(Stage::Wire, "its attributes differ")
            .showing(shown)
            .send([write.with_pairs("Attributes.member", &changed)]);
    }
}

fn listener_name(input: PlanInput, port: u16) -> String {
    format!("listener {port} of load balancer {}", input.name)
}

fn forwards_to(listener: &NetworkListener) -> &str {
    listener
        .default_actions
        .first()
        .map_or("", |it| &it.target_group_arn)
}

fn listener_fields(
    protocol: &str,
    group: &str,
    certificate: &str,
    policy: &str,
) -> [(&'static str, String); 4] {
    [
        ("Protocol", protocol),
        ("DefaultActions.member.1.TargetGroupArn", group),
        ("Certificates.member.1.CertificateArn", certificate),
        ("SslPolicy", policy),
    ]
    .map(|(name, value)| (name, value.to_owned()))
}

fn set_listener(
    input: PlanInput,
    spec: &Spec,
    arn: &str,
    port: &NetworkPort,
    actual: Option<&NetworkListener>,
    group: &str,
    draft: &mut Draft,
) {
    // An edit that turns TLS on must name a policy.
    let was_plain = actual.is_some_and(|it| it.protocol != "TLS");
    let policy = (spec.tls_policy.as_deref())
        .or(was_plain.then_some(DEFAULT_TLS_POLICY))
        .filter(|_| port.protocol == "TLS");
    let wanted = listener_fields(
        port.protocol,
        group,
        &port.certificate,
        policy.unwrap_or_default(),
    );
    let complete = |write: Write| {
        let write = write
            .with("Port", port.port)
            .with("DefaultActions.member.1.Type", "forward");
        write.with_fields("", wanted.clone())
    };
    let resource = listener_name(input, port.port);
    let Some(actual) = actual else {
        let write = complete(
            Api::Network
                .write("CreateListener")
                .with("LoadBalancerArn", arn),
        );
        draft
            .step(
                Stage::Wire,
                Action::Create,
                resource,
                "the Service has this port",
            )
            .showing(field_changes([], wanted.clone()))
            .send([write.with_pairs("Tags.member", &input.tags(spec))]);
        return;
    };
    let certificate = actual
        .certificates
        .first()
        .map_or("", |it| &it.certificate_arn);
    let now = listener_fields(
        &actual.protocol,
        forwards_to(actual),
        certificate,
        &actual.ssl_policy,
    );
    let changes = field_changes(now, wanted.clone());
    if !changes.is_empty() {
        let write = Api::Network
            .write("ModifyListener")
            .with("ListenerArn", &actual.listener_arn);
        draft
            .step(
                Stage::Switch,
                Action::Update,
                resource,
                "it differs from the Service's port",
            )
            .showing(changes)
            .send([complete(write)]);
    }
}
