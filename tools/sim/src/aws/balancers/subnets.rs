//! The VPC's subnets: a public and a private one in each zone, and three that must lose to them.

use std::net::Ipv4Addr;

use serde_json::{Value, json};

use super::document::{self, list, require, text, unpair};
use crate::aws::AwsCloud;
use crate::aws::instance::SUBNET;
use crate::aws::query::{Filter, Outcome, Params, Refusal, element, set};
use crate::aws::world::World;

const PUBLIC: &str = "kubernetes.io/role/elb";
const PRIVATE: &str = "kubernetes.io/role/internal-elb";
const OURS: &str = AwsCloud::CLUSTER_ID;

/// ID, name, zone, role and cluster. Those named `public-…` have a route to the internet.
const SUBNETS: [(&str, &str, char, &str, &str); 9] = [
    (
        "subnet-00000000000000001",
        "public-other",
        'a',
        PUBLIC,
        "blog",
    ),
    ("subnet-00000000000000002", "public-plain", 'b', "", OURS),
    (
        "subnet-00000000000000003",
        "public-untagged",
        'c',
        PUBLIC,
        "",
    ),
    ("subnet-0a00000000000000a", "public-a", 'a', PUBLIC, OURS),
    ("subnet-0a00000000000000b", "public-b", 'b', PUBLIC, OURS),
    ("subnet-0a00000000000000c", "public-c", 'c', PUBLIC, OURS),
    (SUBNET, "private-a", 'a', PRIVATE, OURS),
    ("subnet-0c00000000000000b", "private-b", 'b', PRIVATE, OURS),
    ("subnet-0c00000000000000c", "private-c", 'c', PRIVATE, OURS),
];

pub(in crate::aws) fn describe(world: &mut World, mut params: Params) -> Outcome {
    let ids = params.list("SubnetId");
    let filters = params.filters(&["vpc-id", "subnet-id", "tag:Name"])?;
    params.finish()?;
    if let Some(id) = ids.iter().find(|id| SUBNETS.iter().all(|s| s.0 != *id)) {
        return Err(Refusal::bad("InvalidSubnetID.NotFound", id));
    }
    let [a, b, ..] = world.network().octets();
    let now = tokio::time::Instant::now();
    let listed = (0..)
        .zip(SUBNETS)
        .filter_map(|(n, (id, name, zone, role, cluster))| {
            let passes = |filter: &Filter| match filter.name.as_str() {
                "subnet-id" => filter.passes(id),
                "tag:Name" => filter.passes(name),
                _ => filter.passes(&world.vpc),
            };
            let mut tags = json!({"Name": name});
            let role = world.subnet_roles.get(name).map_or(role, String::as_str);
            if !role.is_empty() {
                tags[role] = "1".into();
            }
            if !cluster.is_empty() {
                let value = if cluster == OURS { "shared" } else { "owned" };
                tags[format!("kubernetes.io/cluster/{cluster}")] = value.into();
            }
            let named = ids.is_empty() || ids.iter().any(|other| other == id);
            (named && world.shows(now, now) && filters.iter().all(passes)).then(|| {
                json!({
                    "subnetId": id, "vpcId": world.vpc, "state": "available",
                    "availabilityZone": format!("{}{zone}", world.region),
                    "cidrBlock": format!("{a}.{b}.{}.0/20", 16 * n),
                    "tagSet": unpair(&tags, ["key", "value"]),
                })
            })
        });
    Ok(document::xml(
        &json!({"subnetSet": listed.collect::<Value>()}),
        "item",
    ))
}

/// An address that a balancer may have in this subnet.
pub(super) fn address_in(world: &World, id: &str) -> Option<Ipv4Addr> {
    let [a, b, ..] = world.network().octets();
    let (n, _) = (0..).zip(SUBNETS).find(|(_, subnet)| subnet.0 == id)?;
    Some(Ipv4Addr::new(a, b, 16 * n, 9))
}

/// The fields of the public subnets' route table, but for its ID.
pub(in crate::aws) fn public_table(world: &World) -> String {
    let public = SUBNETS
        .iter()
        .filter(|subnet| subnet.1.starts_with("public"));
    let route = element("destinationCidrBlock", "0.0.0.0/0")
        + &element("gatewayId", "igw-0123456789abcdef0")
        + &element("state", "active");
    let links = public.map(|subnet| element("subnetId", subnet.0) + &element("main", false));
    element("vpcId", &world.vpc) + &set("routeSet", [route]) + &set("associationSet", links)
}

/// The zones of a balancer's subnets, of which there must be at least one, and one in a zone.
pub(super) fn zones(world: &World, ids: &Value) -> Outcome<Vec<String>> {
    let mut zones = Vec::new();
    for id in list(ids) {
        let subnet = SUBNETS.iter().find(|subnet| subnet.0 == text(id));
        let subnet = subnet.ok_or_else(|| Refusal::bad("SubnetNotFound", text(id)))?;
        let zone = format!("{}{}", world.region, subnet.2);
        let message = "A load balancer cannot have two subnets in one zone";
        require(
            !zones.contains(&zone),
            "InvalidConfigurationRequest",
            message,
        )?;
        zones.push(zone);
    }
    require(
        !zones.is_empty(),
        "InvalidConfigurationRequest",
        "A subnet is required",
    )?;
    Ok(zones)
}
