//! Target groups: API version 2015-12-01.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::document::{
    add, chosen, list, or, page, pairs, remove, require, serial, text, unpair, within,
};
use super::{Action, done, network};
use crate::aws::query::Outcome;
use crate::aws::world::World;

pub(super) const KIND: &str = "target-group";

/// Some of the instance families that can be no target of a Network Load Balancer.
const OLD_FAMILIES: [&str; 5] = ["c1", "m1", "m2", "m3", "t1"];

#[rustfmt::skip]
pub(super) const ACTIONS: &[Action] = &[
    ("DescribeTargetGroups", "LoadBalancerArn TargetGroupArns.N Names.N Marker PageSize", describe),
    ("CreateTargetGroup", "!Name !Port !Protocol !VpcId !TargetType IpAddressType HealthCheckProtocol \
        HealthCheckPort HealthCheckPath HealthCheckIntervalSeconds HealthyThresholdCount \
        UnhealthyThresholdCount Tags.N.Key Tags.N.Value", create),
    ("ModifyTargetGroup", "!TargetGroupArn HealthCheckProtocol HealthCheckPort HealthCheckPath \
        HealthCheckIntervalSeconds HealthyThresholdCount UnhealthyThresholdCount", modify),
    ("DeleteTargetGroup", "!TargetGroupArn", delete),
    ("DescribeTargetHealth", "!TargetGroupArn", health),
    ("RegisterTargets", "!TargetGroupArn !Targets.N.Id Targets.N.Port", register),
    ("DeregisterTargets", "!TargetGroupArn !Targets.N.Id Targets.N.Port", deregister),
    ("DescribeTargetGroupAttributes", "!TargetGroupArn", attributes),
    ("ModifyTargetGroupAttributes", "!TargetGroupArn !Attributes.N.Key Attributes.N.Value",
        modify_attributes),
];

pub(super) fn name_in(arn: &Value) -> &str {
    text(arn).split('/').nth(1).unwrap_or_default()
}

pub(super) fn named<'a>(world: &'a mut World, request: &Value) -> Outcome<&'a mut Value> {
    let name = name_in(&request["TargetGroupArn"]);
    world.resources.edit(KIND, name, "TargetGroupNotFound")
}

pub(super) fn is_ipv6(group: &Value) -> bool {
    group["IpAddressType"] == "ipv6"
}

/// Each listener's group name, and its balancer's ARN.
fn links(world: &World) -> impl Iterator<Item = (&str, &Value)> {
    world.resources.all(network::KIND).flat_map(|balancer| {
        let listeners = list(&balancer["_listeners"]).iter();
        listeners.map(move |it| (network::group_name(it), &balancer["LoadBalancerArn"]))
    })
}

pub(super) fn users(world: &World, name: &str) -> Vec<Value> {
    let own = links(world).filter(|(group, _)| *group == name);
    own.map(|(_, arn)| arn.clone()).collect()
}

fn describe(world: &mut World, request: &Value) -> Outcome<Value> {
    let (balancer, arns) = (
        request.get("LoadBalancerArn"),
        list(&request["TargetGroupArns"]),
    );
    if balancer.is_some() {
        network::named(world, request)?;
    }
    let groups = chosen(world, request, (KIND, "TargetGroupNotFound"), "Names")?;
    let links: BTreeMap<_, _> = links(world).collect();
    let found = groups.into_iter().filter_map(|mut group| {
        let user = links.get(text(&group["TargetGroupName"])).copied();
        let named = arns.is_empty() || arns.contains(&group["TargetGroupArn"]);
        (named && (balancer.is_none() || balancer == user)).then(|| {
            group["IpAddressType"] = or(&group["IpAddressType"], "ipv4");
            group["HealthCheckEnabled"] = "true".into();
            let is_http = group["HealthCheckProtocol"] == "HTTP";
            group["HealthCheckTimeoutSeconds"] = if is_http { "6" } else { "10" }.into();
            if group["HealthCheckProtocol"] != "TCP" {
                group["Matcher"] = json!({"HttpCode": "200-399"});
            }
            group["LoadBalancerArns"] = user.into_iter().cloned().collect();
            group
        })
    });
    page(request, "TargetGroups", "TargetGroupName", found.collect())
}

/// `group` with the health check fields of `request`.
fn with_check(mut group: Value, request: &Value) -> Outcome<Value> {
    for (field, value) in request.as_object().into_iter().flatten() {
        if field.to_lowercase().contains("health") {
            group[field] = value.clone();
        }
    }
    within(&group, "HealthCheckIntervalSeconds", 5, 300)?;
    within(&group, "HealthyThresholdCount", 2, 10)?;
    within(&group, "UnhealthyThresholdCount", 2, 10)?;
    let fits = match text(&group["HealthCheckProtocol"]) {
        "TCP" => request["HealthCheckPath"].is_null(),
        _ => text(&group["HealthCheckPath"]).starts_with('/'),
    };
    require(
        fits,
        "ValidationError",
        "The health check's path does not fit its protocol",
    )?;
    Ok(group)
}

fn create(world: &mut World, request: &Value) -> Outcome<Value> {
    let name = text(&request["Name"]);
    let valid = name.len() <= 32
        && request["VpcId"] == world.vpc
        && matches!(
            text(&request["Protocol"]),
            "TCP" | "UDP" | "TLS" | "TCP_UDP"
        );
    require(
        valid,
        "ValidationError",
        "The name, VPC or protocol is not valid",
    )?;
    let (region, account, id) = (&world.region, world.account, serial(name, 16));
    let group = json!({
        "TargetGroupArn":
            format!("arn:aws:elasticloadbalancing:{region}:{account:012}:targetgroup/{name}/{id}"),
        "TargetGroupName": name, "Port": request["Port"], "Protocol": request["Protocol"],
        "VpcId": world.vpc, "TargetType": request["TargetType"], "HealthCheckProtocol": "TCP",
        "_tags": pairs(&request["Tags"]), "_targets": [],
        "_attributes": {"preserve_client_ip.enabled": "true", "proxy_protocol_v2.enabled": "false"},
    });
    let mut group = with_check(group, request)?;
    if is_ipv6(request) {
        group["IpAddressType"] = "ipv6".into();
    }
    match world.resources.get(KIND, name) {
        Some(old) => {
            let same = with_check(old.clone(), request)? == *old;
            require(same, "DuplicateTargetGroupName", name)?;
        }
        None => world.resources.put(KIND, name, group.clone()),
    }
    Ok(json!({"TargetGroups": [group]}))
}

fn modify(world: &mut World, request: &Value) -> Outcome<Value> {
    let group = named(world, request)?;
    *group = with_check(group.clone(), request)?;
    Ok(json!({"TargetGroups": [group]}))
}

fn delete(world: &mut World, request: &Value) -> Outcome<Value> {
    let name = name_in(&request["TargetGroupArn"]);
    require(
        users(world, name).is_empty() && !world.lingering.holds(name),
        "ResourceInUse",
        "A listener uses the target group",
    )?;
    world.resources.delete(KIND, name);
    done()
}

fn health(world: &mut World, request: &Value) -> Outcome<Value> {
    let group = named(world, request)?.clone();
    let targets = list(&group["_targets"]);
    let users = users(world, name_in(&request["TargetGroupArn"]));
    let balancer =
        (world.resources.all(network::KIND)).find(|it| users.contains(&it["LoadBalancerArn"]));
    let zones = balancer.map_or(&[][..], |it| list(&it["AvailabilityZones"]));
    let prefix = format!("{}/", name_in(&request["TargetGroupArn"]));
    let mut draining = Vec::from_iter(world.draining.names());
    draining.sort_unstable();
    let draining = (draining.into_iter())
        .filter_map(|name| name.strip_prefix(&prefix)?.split_once('/'))
        .map(|(id, port)| json!({"Id": id, "Port": port}))
        .filter(|it| !targets.contains(it));
    let leaving = json!({"State": "draining", "Reason": "Target.DeregistrationInProgress"});
    let entries = (targets.iter())
        .map(|it| json!({"Target": it, "TargetHealth": state_of(world, &group, zones, it)}))
        .chain(draining.map(|it| json!({"Target": it, "TargetHealth": leaving})));
    Ok(json!({"TargetHealthDescriptions": entries.collect::<Value>()}))
}

/// How `target` fares, behind a balancer that has `zones`.
fn state_of(world: &World, group: &Value, zones: &[Value], target: &Value) -> Value {
    let instance = world.instances.get(text(&target["Id"]));
    let Some(instance) = instance.filter(|it| it.state == "running") else {
        return json!({"State": "unused", "Reason": "Target.InvalidState"});
    };
    if zones.iter().all(|it| it["ZoneName"] != instance.zone) {
        return json!({"State": "unused", "Reason": "Target.NotInUse"});
    }
    let address = instance.address(is_ipv6(group));
    match address.and_then(|it| world.health_of(text(&group["TargetGroupName"]), it)) {
        Some(true) => json!({"State": "healthy"}),
        Some(false) => json!({"State": "unhealthy", "Reason": "Target.FailedHealthChecks"}),
        None => json!({"State": "initial", "Reason": "Elb.InitialHealthChecking"}),
    }
}

fn targets(group: &Value, request: &Value) -> Vec<Value> {
    let complete =
        |it: &Value| json!({"Id": it["Id"], "Port": or(&it["Port"], text(&group["Port"]))});
    list(&request["Targets"]).iter().map(complete).collect()
}

fn register(world: &mut World, request: &Value) -> Outcome<Value> {
    let needs_ipv6 = is_ipv6(named(world, request)?);
    for id in list(&request["Targets"]).iter().map(|it| text(&it["Id"])) {
        let instance = world.instances.get(id);
        let usable = instance.is_some_and(|it| it.state == "running" && it.vpc == world.vpc);
        require(
            usable,
            "InvalidTarget",
            &format!("{id} is not running in this VPC"),
        )?;
        let primary = instance.and_then(|it| it.interfaces.first());
        require(
            !needs_ipv6 || primary.is_some_and(|it| it.has_primary_ipv6),
            "InvalidTarget",
            &format!("{id} has no primary IPv6 address"),
        )?;
        let family = instance.and_then(|it| it.instance_type.split('.').next());
        require(
            !family.is_some_and(|it| OLD_FAMILIES.contains(&it)),
            "InvalidTarget",
            &format!("{id} has an instance type that is not supported"),
        )?;
    }
    let limit = world.limits.targets;
    let group = named(world, request)?;
    let mut all = group["_targets"].clone();
    add(&mut all, targets(group, request));
    require(
        list(&all).len() <= limit,
        "TooManyTargets",
        "The target group is full",
    )?;
    group["_targets"] = all;
    done()
}

fn deregister(world: &mut World, request: &Value) -> Outcome<Value> {
    let group = named(world, request)?;
    let mut old = targets(group, request);
    old.retain(|it| list(&group["_targets"]).contains(it));
    remove(&mut group["_targets"], |it| old.contains(it));
    let group = name_in(&request["TargetGroupArn"]);
    for target in &old {
        let name = format!("{group}/{}/{}", text(&target["Id"]), text(&target["Port"]));
        world.draining.begin(&name, world.lags.draining);
    }
    done()
}

fn attributes(world: &mut World, request: &Value) -> Outcome<Value> {
    let defaults = json!({
        "deregistration_delay.timeout_seconds": "300", "stickiness.enabled": "false",
    });
    Ok(show_attributes(named(world, request)?, defaults))
}

/// A read lists the attributes that nobody has set too.
pub(super) fn show_attributes(resource: &Value, mut defaults: Value) -> Value {
    for (key, value) in resource["_attributes"].as_object().into_iter().flatten() {
        defaults[key] = value.clone();
    }
    json!({"Attributes": unpair(&defaults, ["Key", "Value"])})
}

fn modify_attributes(world: &mut World, request: &Value) -> Outcome<Value> {
    let (group, asked) = (named(world, request)?, pairs(&request["Attributes"]));
    let hides_clients = (asked.get("preserve_client_ip.enabled")).is_some_and(|it| it == "false");
    require(
        !hides_clients || !text(&group["Protocol"]).contains("UDP"),
        "InvalidConfigurationRequest",
        "Client IP preservation cannot be disabled for UDP",
    )?;
    set_attributes(group, request)
}

pub(super) fn set_attributes(resource: &mut Value, request: &Value) -> Outcome<Value> {
    let mut all = resource["_attributes"].clone();
    for (key, value) in pairs(&request["Attributes"]) {
        require(
            all.get(&key).is_some(),
            "ValidationError",
            &format!("Unknown attribute {key}"),
        )?;
        all[key] = value;
    }
    resource["_attributes"] = all;
    done()
}
