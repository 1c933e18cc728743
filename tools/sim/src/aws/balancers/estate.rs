//! The neighbour's lasting things: the operator's groups, and a second cluster with our tag.

use std::sync::LazyLock;

use ipnet::Ipv4Net;
use serde_json::{Value, json};

use super::document::{add, text};
use super::neighbour::{SUBNET, params};
use super::{groups, perform};
use crate::aws::AwsCloud;
use crate::aws::query::Outcome;
use crate::aws::world::World;
use crate::{Estate, Holding};

/// What a controller would call the second cluster's Service.
const TWIN: &str = "a0ddc0ffee0ddf00d0ddc0ffee0ddf00";
const PREFIX: &str = "neighbour-";
const CONTROL_PLANE: &str = "neighbour-control-plane";

pub(super) fn has(resource: &Value) -> bool {
    let group = text(&resource["groupName"]);
    group.starts_with(PREFIX) || group.ends_with(TWIN) || resource["LoadBalancerName"] == TWIN
}

/// The operator's rule in the Nodes' group. Like a controller's, it has no description.
pub(super) fn control_plane_rule() -> &'static Value {
    static RULE: LazyLock<Value> = LazyLock::new(|| all_from(&groups::id_for(CONTROL_PLANE)));
    &RULE
}

fn all_from(group: &str) -> Value {
    json!(["-1", null, null, group, null])
}

fn admit(world: &mut World, group: &str, rule: Value) -> Outcome<()> {
    let group = (world.resources).edit(groups::KIND, group, "InvalidGroup.NotFound")?;
    add(&mut group["_rules"], [rule]);
    Ok(())
}

fn group(world: &mut World, name: &str, tag: Option<&str>, rule: Value) -> Outcome<String> {
    let id = groups::id_for(name);
    groups::add_own(world, &id, name, tag);
    admit(world, &id, rule)?;
    Ok(id)
}

pub(super) fn settle(world: &mut World, friends: Ipv4Net) -> Outcome<Estate> {
    let tcp_from = |range: &str| json!(["tcp", "1", "65535", range, null]);
    let (owned, lent) = (Some("owned"), format!("{PREFIX}lent"));
    let lent = group(world, &lent, None, tcp_from(&friends.to_string()))?;
    let control_plane = group(world, CONTROL_PLANE, owned, all_from(groups::NODES))?;
    admit(world, groups::NODES, control_plane_rule().clone())?;

    let front = group(
        world,
        &format!("k8s-elb-{TWIN}"),
        owned,
        tcp_from("0.0.0.0/0"),
    )?;
    let nodes = group(
        world,
        &format!("{PREFIX}twin-nodes"),
        owned,
        all_from(&front),
    )?;
    let form = format!(
        "LoadBalancerName={TWIN}&Subnets.member.1={SUBNET}&SecurityGroups.member.1={front}\
         &Listeners.member.1.Protocol=tcp&Listeners.member.1.LoadBalancerPort=80\
         &Listeners.member.1.InstanceProtocol=tcp&Listeners.member.1.InstancePort=20080\
         &Tags.member.1.Key=kubernetes.io/cluster/{}&Tags.member.1.Value=owned\
         &Tags.member.2.Key=kubernetes.io/service-name&Tags.member.2.Value=default/web-0",
        AwsCloud::CLUSTER_ID
    );
    perform(world, true, "CreateLoadBalancer", params(&form))?;

    let holding = |name| Holding {
        name,
        ..Holding::default()
    };
    let kept = [groups::NODES.to_owned(), control_plane, front, nodes];
    Ok(Estate {
        lent: holding(lent),
        kept: kept.map(holding).into(),
        insider: None,
    })
}
