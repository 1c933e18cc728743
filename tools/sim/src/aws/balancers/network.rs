//! Network Load Balancers: API version 2015-12-01.

use serde_json::{Value, json};

use super::document::{check_bucket, chosen, list, or, page, pairs, require, serial, sorted, text};
use super::{Action, done, groups, placement, target_groups};
use crate::aws::query::Outcome;
use crate::aws::world::World;

pub(super) const KIND: &str = "network";
const ABSENT: &str = "LoadBalancerNotFound";

#[rustfmt::skip]
pub(super) const ACTIONS: &[Action] = &[
    ("DescribeLoadBalancers", "Names.N LoadBalancerArns.N Marker PageSize", describe),
    ("CreateLoadBalancer", "!Name !Type Scheme !SubnetMappings.N.SubnetId \
        SubnetMappings.N.AllocationId SubnetMappings.N.PrivateIPv4Address SecurityGroups.N \
        IpAddressType EnablePrefixForIpv6SourceNat Tags.N.Key Tags.N.Value", create),
    ("DeleteLoadBalancer", "!LoadBalancerArn", delete),
    ("SetSecurityGroups", "!LoadBalancerArn !SecurityGroups.N", set_groups),
    ("DescribeLoadBalancerAttributes", "!LoadBalancerArn", attributes),
    ("ModifyLoadBalancerAttributes", "!LoadBalancerArn !Attributes.N.Key Attributes.N.Value",
        modify_attributes),
];

/// The balancer's name in its own ARN or a listener's.
fn name_in(request: &Value) -> &str {
    let arns = [
        &request["LoadBalancerArn"],
        &request["ListenerArn"],
        &request["LoadBalancerArns"][0],
    ];
    let name = arns.into_iter().find_map(|arn| text(arn).split('/').nth(2));
    name.unwrap_or(text(&request["Names"][0]))
}

pub(super) fn named<'a>(world: &'a mut World, request: &Value) -> Outcome<&'a mut Value> {
    world.resources.edit(KIND, name_in(request), ABSENT)
}

pub(super) fn is_dual_stack(balancer: &Value) -> bool {
    balancer["IpAddressType"] == "dualstack"
}

pub(super) fn group_name(listener: &Value) -> &str {
    target_groups::name_in(&listener["DefaultActions"][0]["TargetGroupArn"])
}

fn describe(world: &mut World, request: &Value) -> Outcome<Value> {
    let mut found = match list(&request["LoadBalancerArns"]) {
        [] => chosen(world, request, (KIND, ABSENT), "Names")?,
        _ => vec![named(world, request)?.clone()],
    };
    for balancer in &mut found {
        balancer["IpAddressType"] = or(&balancer["IpAddressType"], "ipv4");
        balancer[placement::SOURCE_NAT] = or(&balancer[placement::SOURCE_NAT], "off");
        if world
            .provisioning
            .holds(text(&balancer["LoadBalancerName"]))
        {
            balancer["State"]["Code"] = "provisioning".into();
        }
    }
    page(request, "LoadBalancers", "LoadBalancerName", found)
}

fn create(world: &mut World, request: &Value) -> Outcome<Value> {
    let name = text(&request["Name"]);
    let valid = name.len() <= 32 && request["Type"] == "network";
    require(valid, "ValidationError", "The name or type is not valid")?;
    groups::check_all_exist(world, &request["SecurityGroups"])?;
    let (region, account, id) = (&world.region, world.account, serial(name, 16));
    let mut balancer = json!({
        "LoadBalancerArn":
            format!("arn:aws:elasticloadbalancing:{region}:{account:012}:loadbalancer/net/{name}/{id}"),
        "LoadBalancerName": name, "DNSName": format!("{name}-{id}.elb.{region}.amazonaws.com"),
        "Type": "network", "Scheme": or(&request["Scheme"], "internet-facing"), "VpcId": world.vpc,
        "State": {"Code": "active"}, "AvailabilityZones": [],
        "SecurityGroups": sorted(&request["SecurityGroups"]),
        "_tags": pairs(&request["Tags"]), "_listeners": [],
        "_attributes": {
            "load_balancing.cross_zone.enabled": "false", "access_logs.s3.enabled": "false",
            "access_logs.s3.bucket": "", "access_logs.s3.prefix": "",
        },
    });
    placement::place(world, &mut balancer, request)?;
    match world.resources.get(KIND, name) {
        Some(old) => {
            let same = ["Scheme", "AvailabilityZones", "IpAddressType"]
                .iter()
                .all(|f| old[f] == balancer[f]);
            require(same, "DuplicateLoadBalancerName", name)?;
        }
        None => {
            require(
                world.resources.all(KIND).count() < world.limits.network_balancers,
                "TooManyLoadBalancers",
                "The account has reached its quota of load balancers",
            )?;
            world.provisioning.begin(name, world.lags.provisioning);
            world.number_balancer(name);
            world.resources.put(KIND, name, balancer.clone());
        }
    }
    Ok(json!({"LoadBalancers": [balancer]}))
}

fn delete(world: &mut World, request: &Value) -> Outcome<Value> {
    if let Ok(balancer) = named(world, request).cloned() {
        require(
            balancer["_attributes"]["deletion_protection.enabled"] != "true",
            "OperationNotPermitted",
            "The load balancer has deletion protection",
        )?;
        groups::release(world, &balancer);
        for listener in list(&balancer["_listeners"]) {
            (world.lingering).begin(group_name(listener), world.lags.target_groups);
        }
    }
    world.resources.delete(KIND, name_in(request));
    done()
}

fn set_groups(world: &mut World, request: &Value) -> Outcome<Value> {
    groups::check_all_exist(world, &request["SecurityGroups"])?;
    let groups = &mut named(world, request)?["SecurityGroups"];
    let message = "The load balancer was created without security groups";
    require(
        !list(groups).is_empty(),
        "InvalidConfigurationRequest",
        message,
    )?;
    *groups = sorted(&request["SecurityGroups"]);
    done()
}

fn attributes(world: &mut World, request: &Value) -> Outcome<Value> {
    let defaults = json!({
        "deletion_protection.enabled": "false",
        "dns_record.client_routing_policy": "any_availability_zone",
    });
    Ok(target_groups::show_attributes(
        named(world, request)?,
        defaults,
    ))
}

fn modify_attributes(world: &mut World, request: &Value) -> Outcome<Value> {
    let new = pairs(&request["Attributes"]);
    new.get("access_logs.s3.bucket")
        .map_or(Ok(()), check_bucket)?;
    target_groups::set_attributes(named(world, request)?, request)
}
