//! Classic Load Balancers: API version 2012-06-01.

use serde_json::{Value, json};

use super::document::{
    add, check_bucket, check_certificate, chosen, list, or, page, pairs, remove, require, serial,
    sorted, text, unpair, within,
};
use super::{Action, done, groups, subnets};
use crate::aws::query::Outcome;
use crate::aws::world::World;

pub(super) const KIND: &str = "classic";
const ABSENT: &str = "LoadBalancerNotFound";

#[rustfmt::skip]
pub(super) const ACTIONS: &[Action] = &[
    ("DescribeLoadBalancers", "LoadBalancerNames.N Marker PageSize", describe),
    ("CreateLoadBalancer", "!LoadBalancerName !Listeners.N.Protocol Listeners.N.LoadBalancerPort \
        Listeners.N.InstanceProtocol Listeners.N.InstancePort Listeners.N.SSLCertificateId \
        !Subnets.N SecurityGroups.N Scheme Tags.N.Key Tags.N.Value", create),
    ("DeleteLoadBalancer", "!LoadBalancerName", delete),
    ("CreateLoadBalancerListeners", "!LoadBalancerName !Listeners.N.Protocol \
        Listeners.N.LoadBalancerPort Listeners.N.InstanceProtocol Listeners.N.InstancePort \
        Listeners.N.SSLCertificateId", create_listeners),
    ("DeleteLoadBalancerListeners", "!LoadBalancerName !LoadBalancerPorts.N", delete_listeners),
    ("AttachLoadBalancerToSubnets", "!LoadBalancerName !Subnets.N", attach),
    ("DetachLoadBalancerFromSubnets", "!LoadBalancerName !Subnets.N", detach),
    ("ApplySecurityGroupsToLoadBalancer", "!LoadBalancerName !SecurityGroups.N", apply_groups),
    ("ConfigureHealthCheck", "!LoadBalancerName !HealthCheck.Target HealthCheck.Interval \
        HealthCheck.Timeout HealthCheck.HealthyThreshold HealthCheck.UnhealthyThreshold", check),
    ("RegisterInstancesWithLoadBalancer", "!LoadBalancerName !Instances.N.InstanceId", register),
    ("DeregisterInstancesFromLoadBalancer", "!LoadBalancerName !Instances.N.InstanceId", deregister),
    ("DescribeInstanceHealth", "!LoadBalancerName", health),
    ("DescribeLoadBalancerAttributes", "!LoadBalancerName", attributes),
    ("ModifyLoadBalancerAttributes", "!LoadBalancerName \
        LoadBalancerAttributes.CrossZoneLoadBalancing.Enabled \
        LoadBalancerAttributes.AccessLog.Enabled LoadBalancerAttributes.AccessLog.EmitInterval \
        LoadBalancerAttributes.AccessLog.S3BucketName LoadBalancerAttributes.AccessLog.S3BucketPrefix \
        LoadBalancerAttributes.ConnectionDraining.Enabled \
        LoadBalancerAttributes.ConnectionDraining.Timeout \
        LoadBalancerAttributes.ConnectionSettings.IdleTimeout", modify_attributes),
    ("AddTags", "!LoadBalancerNames.N !Tags.N.Key Tags.N.Value", add_tags),
    ("DescribeTags", "!LoadBalancerNames.N", tags),
    ("CreateLoadBalancerPolicy", "!LoadBalancerName !PolicyName !PolicyTypeName \
        PolicyAttributes.N.AttributeName PolicyAttributes.N.AttributeValue", create_policy),
    ("DescribeLoadBalancerPolicies", "!LoadBalancerName !PolicyNames.N", policies),
    ("SetLoadBalancerPoliciesForBackendServer", "!LoadBalancerName !InstancePort !PolicyNames.N",
        set_backend_policies),
    ("SetLoadBalancerPoliciesOfListener", "!LoadBalancerName !LoadBalancerPort !PolicyNames.N",
        set_listener_policies),
];

fn named<'a>(world: &'a mut World, request: &Value) -> Outcome<&'a mut Value> {
    let name = request
        .get("LoadBalancerName")
        .unwrap_or(&request["LoadBalancerNames"][0]);
    world.resources.edit(KIND, text(name), ABSENT)
}

fn describe(world: &mut World, request: &Value) -> Outcome<Value> {
    let found = chosen(world, request, (KIND, ABSENT), "LoadBalancerNames")?;
    page(
        request,
        "LoadBalancerDescriptions",
        "LoadBalancerName",
        found,
    )
}

fn create(world: &mut World, request: &Value) -> Outcome<Value> {
    let name = text(&request["LoadBalancerName"]);
    require(name.len() <= 32, "ValidationError", "The name is too long")?;
    require(
        named(world, request).is_err(),
        "DuplicateLoadBalancerName",
        name,
    )?;
    require(
        world.resources.all(KIND).count() < world.limits.classic_balancers,
        "TooManyLoadBalancers",
        "The account has reached its quota of load balancers",
    )?;
    subnets::zones(world, &request["Subnets"])?;
    list(&request["Subnets"])
        .iter()
        .try_for_each(|id| subnets::check_room(world, id))?;
    groups::check_all_exist(world, &request["SecurityGroups"])?;
    let prefix = if request["Scheme"] == "internal" {
        "internal-"
    } else {
        ""
    };
    let host = format!(
        "{prefix}{name}-{}.{}.elb.amazonaws.com",
        serial(name, 8),
        world.region
    );
    let mut balancer = json!({
        "LoadBalancerName": name, "DNSName": host, "VPCId": world.vpc,
        "Scheme": or(&request["Scheme"], "internet-facing"),
        "Subnets": sorted(&request["Subnets"]), "SecurityGroups": request["SecurityGroups"],
        "Instances": [], "BackendServerDescriptions": [],
        "HealthCheck": {
            "Target": format!("TCP:{}", text(&request["Listeners"][0]["InstancePort"])),
            "Interval": "30", "Timeout": "5", "HealthyThreshold": "10", "UnhealthyThreshold": "2",
        },
        "_tags": pairs(&request["Tags"]),
        "_attributes": {
            "CrossZoneLoadBalancing": {"Enabled": "false"},
            "AccessLog": {"Enabled": "false"},
            "ConnectionDraining": {"Enabled": "false", "Timeout": "300"},
            "ConnectionSettings": {"IdleTimeout": "60"},
        },
    });
    add_listeners(&mut balancer, request)?;
    world.number_balancer(name);
    world.resources.put(KIND, name, balancer);
    Ok(json!({"DNSName": host}))
}

fn delete(world: &mut World, request: &Value) -> Outcome<Value> {
    if let Ok(balancer) = named(world, request).cloned() {
        groups::release(world, &balancer);
    }
    world
        .resources
        .delete(KIND, text(&request["LoadBalancerName"]));
    done()
}

fn add_listeners(balancer: &mut Value, request: &Value) -> Outcome<()> {
    let mut all = balancer["ListenerDescriptions"].clone();
    require(
        !list(&request["Listeners"]).is_empty(),
        "ValidationError",
        "No listener",
    )?;
    for mut listener in list(&request["Listeners"]).iter().cloned() {
        for field in ["Protocol", "InstanceProtocol"] {
            listener[field] = text(&listener[field]).to_uppercase().into();
        }
        let policies = match text(&listener["Protocol"]) {
            "TCP" | "HTTP" => json!([]),
            "SSL" | "HTTPS" => {
                check_certificate(&listener["SSLCertificateId"])?;
                json!(["ELBSecurityPolicy-2016-08"])
            }
            other => return require(false, "UnsupportedProtocol", other),
        };
        let port = &listener["LoadBalancerPort"];
        match list(&all)
            .iter()
            .find(|it| it["Listener"]["LoadBalancerPort"] == *port)
        {
            Some(old) => require(old["Listener"] == listener, "DuplicateListener", text(port))?,
            None => add(
                &mut all,
                [json!({"Listener": listener, "PolicyNames": policies})],
            ),
        }
    }
    balancer["ListenerDescriptions"] = all;
    Ok(())
}

fn create_listeners(world: &mut World, request: &Value) -> Outcome<Value> {
    add_listeners(named(world, request)?, request)?;
    done()
}

fn delete_listeners(world: &mut World, request: &Value) -> Outcome<Value> {
    remove(&mut named(world, request)?["ListenerDescriptions"], |it| {
        list(&request["LoadBalancerPorts"]).contains(&it["Listener"]["LoadBalancerPort"])
    });
    done()
}

fn attach(world: &mut World, request: &Value) -> Outcome<Value> {
    let mut ids = named(world, request)?["Subnets"].clone();
    let mut new = list(&request["Subnets"])
        .iter()
        .filter(|id| !list(&ids).contains(id));
    new.try_for_each(|id| subnets::check_room(world, id))?;
    add(&mut ids, list(&request["Subnets"]).to_vec());
    subnets::zones(world, &ids)?;
    named(world, request)?["Subnets"] = ids;
    done()
}

fn detach(world: &mut World, request: &Value) -> Outcome<Value> {
    let mut ids = named(world, request)?["Subnets"].clone();
    remove(&mut ids, |id| list(&request["Subnets"]).contains(id));
    subnets::zones(world, &ids)?;
    named(world, request)?["Subnets"] = ids;
    done()
}

fn apply_groups(world: &mut World, request: &Value) -> Outcome<Value> {
    groups::check_all_exist(world, &request["SecurityGroups"])?;
    named(world, request)?["SecurityGroups"] = request["SecurityGroups"].clone();
    done()
}

fn check(world: &mut World, request: &Value) -> Outcome<Value> {
    let check = &request["HealthCheck"];
    within(check, "Interval", 5, 300)?;
    within(check, "Timeout", 2, 60)?;
    within(
        check,
        "Timeout",
        2,
        text(&check["Interval"]).parse::<u32>().unwrap_or(1) - 1,
    )?;
    within(check, "HealthyThreshold", 2, 10)?;
    within(check, "UnhealthyThreshold", 2, 10)?;
    named(world, request)?["HealthCheck"] = check.clone();
    Ok(json!({"HealthCheck": check}))
}

fn register(world: &mut World, request: &Value) -> Outcome<Value> {
    for entry in list(&request["Instances"]) {
        let id = text(&entry["InstanceId"]);
        let usable = world
            .instances
            .get(id)
            .is_some_and(|it| it.state == "running" && it.vpc == world.vpc);
        require(
            usable,
            "InvalidInstance",
            &format!("{id} is not running in this VPC"),
        )?;
    }
    let instances = &mut named(world, request)?["Instances"];
    add(instances, list(&request["Instances"]).to_vec());
    done()
}

fn deregister(world: &mut World, request: &Value) -> Outcome<Value> {
    let instances = &mut named(world, request)?["Instances"];
    remove(instances, |it| list(&request["Instances"]).contains(it));
    done()
}

fn health(world: &mut World, request: &Value) -> Outcome<Value> {
    let instances = list(&named(world, request)?["Instances"]).to_vec();
    let state = |entry: &Value| {
        let address =
            (world.instances.get(text(&entry["InstanceId"]))).and_then(|it| it.address(false));
        let health = address.and_then(|it| world.health_of(text(&request["LoadBalancerName"]), it));
        let state = if health == Some(true) {
            "InService"
        } else {
            "OutOfService"
        };
        json!({"InstanceId": entry["InstanceId"], "State": state})
    };
    Ok(json!({"InstanceStates": instances.iter().map(state).collect::<Value>()}))
}

fn attributes(world: &mut World, request: &Value) -> Outcome<Value> {
    Ok(json!({"LoadBalancerAttributes": named(world, request)?["_attributes"]}))
}

fn modify_attributes(world: &mut World, request: &Value) -> Outcome<Value> {
    let new = &request["LoadBalancerAttributes"];
    within(&new["ConnectionSettings"], "IdleTimeout", 1, 4000)?;
    within(&new["ConnectionDraining"], "Timeout", 1, 3600)?;
    let log = &new["AccessLog"];
    let has_bucket = log["Enabled"] != "true" || log["S3BucketName"].is_string();
    require(has_bucket, "ValidationError", "Access logs need a bucket")?;
    check_bucket(&log["S3BucketName"])?;
    let old = &mut named(world, request)?["_attributes"];
    for (name, section) in new.as_object().into_iter().flatten() {
        let complete = name == "ConnectionSettings" || section["Enabled"].is_string();
        require(
            complete,
            "ValidationError",
            &format!("{name}.Enabled is required"),
        )?;
        for (field, value) in section.as_object().into_iter().flatten() {
            old[name][field] = value.clone();
        }
    }
    // A log that is off keeps no settings.
    if old["AccessLog"]["Enabled"] == "false" {
        old["AccessLog"] = json!({"Enabled": "false"});
    }
    done()
}

fn add_tags(world: &mut World, request: &Value) -> Outcome<Value> {
    let balancer = named(world, request)?;
    for (key, value) in pairs(&request["Tags"]) {
        balancer["_tags"][key] = value;
    }
    done()
}

fn tags(world: &mut World, request: &Value) -> Outcome<Value> {
    let described = |it: &Value| {
        let tags = unpair(&it["_tags"], ["Key", "Value"]);
        json!({"LoadBalancerName": it["LoadBalancerName"], "Tags": tags})
    };
    let found = chosen(world, request, (KIND, ABSENT), "LoadBalancerNames")?;
    Ok(json!({"TagDescriptions": found.iter().map(described).collect::<Value>()}))
}

fn create_policy(world: &mut World, request: &Value) -> Outcome<Value> {
    let policy = json!([request["PolicyTypeName"], request["PolicyAttributes"]]);
    let name = text(&request["PolicyName"]);
    let old = &mut named(world, request)?["_policies"][name];
    require(old.is_null() || *old == policy, "DuplicatePolicyName", name)?;
    *old = policy;
    done()
}

fn with_policies<'a>(world: &'a mut World, request: &Value) -> Outcome<&'a mut Value> {
    let balancer = named(world, request)?;
    for name in list(&request["PolicyNames"]).iter().map(text) {
        let known = balancer
            .get("_policies")
            .and_then(|all| all.get(name))
            .is_some();
        require(
            known || name == "ELBSecurityPolicy-2016-08",
            "PolicyNotFound",
            name,
        )?;
    }
    Ok(balancer)
}

fn policies(world: &mut World, request: &Value) -> Outcome<Value> {
    with_policies(world, request)?;
    Ok(json!({"PolicyDescriptions": [{"PolicyName": request["PolicyNames"][0]}]}))
}

fn set_backend_policies(world: &mut World, request: &Value) -> Outcome<Value> {
    let backends = &mut with_policies(world, request)?["BackendServerDescriptions"];
    let (port, names) = (&request["InstancePort"], &request["PolicyNames"]);
    remove(backends, |it| it["InstancePort"] == *port);
    let entry = json!({"InstancePort": port, "PolicyNames": names});
    add(backends, (!list(names).is_empty()).then_some(entry));
    done()
}

fn set_listener_policies(world: &mut World, request: &Value) -> Outcome<Value> {
    let all = &mut with_policies(world, request)?["ListenerDescriptions"];
    let port = &request["LoadBalancerPort"];
    let place = list(all)
        .iter()
        .position(|it| it["Listener"]["LoadBalancerPort"] == *port);
    require(place.is_some(), "ListenerNotFound", text(port))?;
    all[place.unwrap_or_default()]["PolicyNames"] = request["PolicyNames"].clone();
    done()
}
