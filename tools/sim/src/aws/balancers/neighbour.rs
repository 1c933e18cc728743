//! Another cluster in the VPC. Its balancers and rules pass the same checks as any client's.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use ipnet::Ipv4Net;
use serde_json::{Value, json};

use super::document::{list, text};
use super::{classic, estate, groups, network, perform, target_groups};
use crate::aws::query::{Outcome, Params, Refusal};
use crate::aws::routes::{TableRoute, Target};
use crate::aws::world::World;
use crate::aws::{AwsCloud, Ec2Instance};
use crate::{Estate, Neighbour};

/// Its cluster's name begins with ours.
const CLUSTER_TAG: &str = "kubernetes.io/cluster/shop-2";
/// With one more digit, what a controller would call a Service's balancer.
const LOOK_ALIKE: &str = "a0123456789abcdef0123456789abcd";
/// How the ranges of its clients begin.
const CLIENTS: &str = "198.18.";
/// The key of its tag on what the cluster owns.
const NOTE: &str = "neighbour";
const SLOTS: u64 = 4;
pub(super) const SUBNET: &str = "subnet-00000000000000001";

/// A choice, taken apart.
#[derive(Clone, Copy)]
struct Whim {
    /// Which of its things of one kind.
    slot: u64,
    removes: bool,
    /// What varies in the thing.
    detail: u64,
}

impl Neighbour for AwsCloud {
    fn settle(&self, friends: Ipv4Net) -> Result<Estate> {
        estate::settle(&mut self.world(), friends).map_err(|refusal| anyhow!("{}", refusal.code))
    }

    fn meddle(&self, choice: u64) -> String {
        let world = &mut *self.world();
        let whim = Whim {
            slot: choice / 8 % SLOTS,
            removes: choice / 32 % 4 == 3,
            detail: choice / 128 % 200,
        };
        let edit = match choice % 8 {
            0 => meddle_with_machine(world, whim),
            1 | 2 => meddle_with_route(world, whim),
            3 | 4 => meddle_with_node_rules(world, whim),
            5 => meddle_with_classic(world, whim),
            6 => meddle_with_network(world, whim),
            _ => annotate(world, whim),
        };
        edit.unwrap_or_else(|refusal| format!("was refused: {}", refusal.code))
    }

    fn belongings(&self) -> BTreeMap<String, Value> {
        let world = &*self.world();
        let mut theirs = BTreeMap::new();
        for (name, resource) in &world.resources.0 {
            if is_theirs(resource) {
                theirs.insert(name.clone(), resource.clone());
                continue;
            }
            let rules = list(&resource["_rules"]).iter();
            for rule in rules.filter(|rule| is_their_rule(rule)) {
                theirs.insert(format!("{name}/{rule}"), rule.clone());
            }
            if let Some(note) = resource["_tags"].get(NOTE) {
                theirs.insert(format!("{name}/{NOTE}"), note.clone());
            }
        }
        for it in machines(world) {
            let checks = Vec::from_iter(it.interfaces.iter().map(|nic| nic.source_dest_check));
            theirs.insert(it.id.clone(), json!([it.state, it.tags, it.groups, checks]));
        }
        for destination in (0..2 * SLOTS).map(destination) {
            let route = (destination.parse().ok()).and_then(|it| world.tables[0].routes.get(&it));
            theirs.extend(route.map(|it| (format!("route/{destination}"), json!(it.target.id()))));
        }
        theirs
    }

    fn held_for_services(&self) -> Vec<String> {
        let mut held = Vec::new();
        for (name, resource) in &self.world().resources.0 {
            // Only a group that the account began with has no description.
            let is_given = name.starts_with(groups::KIND) && resource["groupDescription"].is_null();
            if is_given && !is_theirs(resource) {
                let rules = list(&resource["_rules"]).iter();
                let own = rules.filter(|rule| !is_their_rule(rule));
                held.extend(own.map(|rule| format!("{name}/{rule}")));
            } else if !is_theirs(resource) {
                held.push(name.clone());
            }
        }
        held
    }

    fn expire_tokens(&self) {
        self.expire_sessions();
    }
}

fn is_theirs(resource: &Value) -> bool {
    resource["_tags"].get(CLUSTER_TAG).is_some() || estate::has(resource)
}

fn is_their_rule(rule: &Value) -> bool {
    let source = text(&rule[3]);
    source.starts_with(CLIENTS)
        || text(&rule[4]).contains(LOOK_ALIKE)
        || rule == estate::control_plane_rule()
        || source.starts_with("sg-") && (0..SLOTS).any(|it| source == groups::id_for(&group(it)))
}

fn machines(world: &World) -> impl Iterator<Item = &Ec2Instance> {
    let all = world.instances.values();
    all.filter(|it| it.tags.contains_key(CLUSTER_TAG) && it.state != "terminated")
}

/// The first few lead to its machines, and the others to another VPC.
fn destination(n: u64) -> String {
    match n < SLOTS {
        true => format!("10.245.{n}.0/24"),
        false => format!("10.244.{}.0/24", 240 + n),
    }
}

fn group(slot: u64) -> String {
    format!("k8s-elb-{LOOK_ALIKE}{slot}")
}

pub(super) fn params(form: &str) -> Params {
    Params::parse(form.as_bytes())
}

fn tagged(form: &str) -> Params {
    params(&format!(
        "{form}&Tags.member.1.Key={CLUSTER_TAG}&Tags.member.1.Value=owned"
    ))
}

fn meddle_with_machine(world: &mut World, whim: Whim) -> Outcome {
    let machine = machines(world).nth(whim.slot as usize);
    let name = machine.map(|it| it.node_name.clone());
    if let Some(name) = &name
        && whim.removes
    {
        world.terminate(name).ok();
        return Ok(format!("terminated {name}"));
    }
    let name = name.unwrap_or_else(|| world.launch(None).node_name);
    if let Ok(instance) = world.instance_named(&name) {
        let tags = [
            (CLUSTER_TAG, "owned".into()),
            (NOTE, whim.detail.to_string()),
        ];
        instance.tags = tags.map(|(key, value)| (key.to_owned(), value)).into();
    }
    Ok(format!("runs and tagged {name}"))
}

fn meddle_with_route(world: &mut World, whim: Whim) -> Outcome {
    let machine = machines(world).nth(whim.slot as usize);
    let (name, target) = match machine.filter(|_| whim.detail.is_multiple_of(2)) {
        Some(machine) => (destination(whim.slot), Target::of(machine, 0)),
        None => (destination(SLOTS + whim.slot), Target::Peering),
    };
    let invalid = |_| Refusal::bad("InvalidParameterValue", &name);
    let route = TableRoute::new(name.parse().map_err(invalid)?, target);
    let routes = &mut world.tables[0].routes;
    routes.remove(&route.destination);
    if whim.removes || routes.len() >= world.route_limit {
        return Ok(format!("has no route {name} now"));
    }
    routes.insert(route.destination, route);
    Ok(format!("set the route {name}"))
}

/// Adds a rule to the group of the cluster's Nodes, or takes it out.
fn set_node_rule(world: &mut World, is_wanted: bool, fields: &[String]) {
    let fields = fields.iter().map(|it| format!("&IpPermissions.1.{it}"));
    let form = format!("GroupId={}{}", groups::NODES, String::from_iter(fields));
    let action = match is_wanted {
        true => groups::authorize,
        false => groups::revoke,
    };
    // It may be so already.
    action(world, params(&form)).ok();
}

/// The rules that a Network Load Balancer has on the Nodes.
fn meddle_with_node_rules(world: &mut World, whim: Whim) -> Outcome {
    let Whim { slot, removes, .. } = whim;
    let (port, clients) = (20000 + slot, format!("{CLIENTS}{slot}.0/24"));
    let (client, health) = (
        format!("client={LOOK_ALIKE}{slot}"),
        format!("health={LOOK_ALIKE}{slot}"),
    );
    for (protocol, from, to, source, purpose) in [
        ("tcp", port, port, clients.clone(), client),
        ("tcp", port, port, format!("{}/20", world.network()), health),
        ("icmp", 3, 4, clients, "mtu".to_owned()),
    ] {
        let fields = [
            format!("IpProtocol={protocol}"),
            format!("FromPort={from}"),
            format!("ToPort={to}"),
            format!("IpRanges.1.CidrIp={source}"),
            format!("IpRanges.1.Description=kubernetes.io/rule/nlb/{purpose}"),
        ];
        set_node_rule(world, !removes, &fields);
    }
    let verb = if removes { "closed" } else { "opened" };
    Ok(format!("{verb} port {port} of the Nodes"))
}

fn meddle_with_classic(world: &mut World, whim: Whim) -> Outcome {
    let (name, group) = (format!("{LOOK_ALIKE}{}", whim.slot), group(whim.slot));
    let id = groups::id_for(&group);
    let named = format!("LoadBalancerName={name}");
    let rule = ["IpProtocol=-1".to_owned(), format!("Groups.1.GroupId={id}")];
    if world.resources.get(classic::KIND, &name).is_some() {
        perform(world, true, "DeleteLoadBalancer", params(&named))?;
        set_node_rule(world, false, &rule);
        // The neighbour has waited for the balancer's interfaces to go.
        world.lingering.begin(&id, std::time::Duration::ZERO);
        groups::delete(world, params(&format!("GroupId={id}")))?;
        return Ok(format!("deleted the Classic balancer {name}"));
    }
    let form = format!(
        "GroupName={group}&GroupDescription=front&VpcId={}&TagSpecification.1.Tag.1.Key={CLUSTER_TAG}\
         &TagSpecification.1.Tag.1.Value=owned",
        world.vpc
    );
    groups::create(world, params(&form))?;
    let form = format!(
        "{named}&Subnets.member.1={SUBNET}&SecurityGroups.member.1={id}\
         &Listeners.member.1.Protocol=tcp&Listeners.member.1.LoadBalancerPort={port}\
         &Listeners.member.1.InstanceProtocol=tcp&Listeners.member.1.InstancePort={port}",
        port = 20100 + whim.detail
    );
    perform(world, true, "CreateLoadBalancer", tagged(&form))?;
    set_node_rule(world, true, &rule);
    Ok(format!("built the Classic balancer {name}"))
}

/// Its target group is named like one of ours, and outlasts the balancer.
fn meddle_with_network(world: &mut World, whim: Whim) -> Outcome {
    let (slot, port) = (whim.slot, 20000 + whim.slot);
    let name = format!("{LOOK_ALIKE}{}", SLOTS + slot);
    let group = format!("k8s-default-web{slot}-0123456789");
    let arn = |world: &World, kind, name: &str, field: &str| {
        let resource = world.resources.get(kind, name);
        resource.map(|it| text(&it[field]).to_owned())
    };
    if let Some(arn) = arn(world, network::KIND, &name, "LoadBalancerArn") {
        let form = format!("LoadBalancerArn={arn}");
        perform(world, false, "DeleteLoadBalancer", params(&form))?;
        return Ok(format!("deleted the Network balancer {name}"));
    }
    let listening = format!("Port={port}&Protocol=TCP");
    let vpc = &world.vpc;
    let form = format!("Name={group}&{listening}&VpcId={vpc}&TargetType=instance");
    perform(world, false, "CreateTargetGroup", tagged(&form))?;
    let form = format!("Name={name}&Type=network&SubnetMappings.member.1.SubnetId={SUBNET}");
    perform(world, false, "CreateLoadBalancer", tagged(&form))?;
    let form = format!(
        "LoadBalancerArn={}&{listening}&DefaultActions.member.1.Type=forward\
         &DefaultActions.member.1.TargetGroupArn={}",
        arn(world, network::KIND, &name, "LoadBalancerArn").unwrap_or_default(),
        arn(world, target_groups::KIND, &group, "TargetGroupArn").unwrap_or_default(),
    );
    perform(world, false, "CreateListener", params(&form))?;
    Ok(format!("built the Network balancer {name}"))
}

fn annotate(world: &mut World, whim: Whim) -> Outcome {
    let group = (world.resources).edit(groups::KIND, groups::NODES, "InvalidGroup.NotFound")?;
    group["_tags"][NOTE] = whim.detail.to_string().into();
    Ok("tagged the Nodes' security group".to_owned())
}
