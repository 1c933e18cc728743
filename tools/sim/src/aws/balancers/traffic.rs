//! Where a connection to a balancer goes, and whether the security groups let it in.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde_json::Value;

use super::document::{list, text};
use super::{classic, groups, network, subnets, target_groups};
use crate::aws::AwsCloud;
use crate::aws::world::World;
use crate::{Filtering, Serving};

/// One listener.
struct Forwarding<'a> {
    port: Option<u16>,
    is_tcp: bool,
    /// Whether the instances see the client's address rather than the balancer's.
    shows_client: bool,
    /// Instance IDs and ports.
    targets: Vec<(&'a str, &'a Value)>,
}

fn number(value: &Value) -> Option<u16> {
    text(value).parse().ok()
}

fn balancer<'a>(world: &'a World, address: &str) -> Option<&'a Value> {
    let mut all = (world.resources.all(classic::KIND)).chain(world.resources.all(network::KIND));
    all.find(|it| it["DNSName"] == address)
}

fn forwardings<'a>(world: &'a World, balancer: &'a Value) -> Vec<Forwarding<'a>> {
    let classic = list(&balancer["ListenerDescriptions"]).iter().map(|entry| {
        let (listener, instances) = (&entry["Listener"], list(&balancer["Instances"]));
        let target = |it: &'a Value| (text(&it["InstanceId"]), &listener["InstancePort"]);
        Forwarding {
            port: number(&listener["LoadBalancerPort"]),
            is_tcp: true,
            shows_client: false,
            targets: instances.iter().map(target).collect(),
        }
    });
    let network = list(&balancer["_listeners"]).iter().filter_map(|listener| {
        let group = (world.resources).get(target_groups::KIND, network::group_name(listener))?;
        let targets = list(&group["_targets"]).iter();
        Some(Forwarding {
            port: number(&listener["Port"]),
            is_tcp: listener["Protocol"] != "UDP",
            shows_client: group["_attributes"]["preserve_client_ip.enabled"] == "true",
            targets: targets.map(|it| (text(&it["Id"]), &it["Port"])).collect(),
        })
    });
    classic.chain(network).collect()
}

pub(super) fn serving(world: &World, address: &str) -> Option<Serving> {
    let mut serving = Serving::default();
    for Forwarding { port, targets, .. } in forwardings(world, balancer(world, address)?) {
        serving.ports.extend(port);
        let instances = targets.iter().filter_map(|it| world.instances.get(it.0));
        (serving.backends).extend(instances.map(|it| it.node_name.clone()));
    }
    Some(serving)
}

/// Whether one of these groups lets in TCP to `port`, from one of `senders` or a member of `peers`.
fn lets_in<'a>(
    world: &World,
    ids: impl Iterator<Item = &'a str>,
    port: Option<u16>,
    senders: &[Ipv4Addr],
    peers: &[Value],
) -> bool {
    let groups = ids.filter_map(|id| world.resources.get(groups::KIND, id));
    groups.flat_map(|it| list(&it["_rules"])).any(|rule| {
        let in_range = rule[0] == "tcp" && (number(&rule[1])..=number(&rule[2])).contains(&port);
        let range = text(&rule[3]).parse::<Ipv4Net>();
        let has_sender = range.is_ok_and(|range| senders.iter().any(|ip| range.contains(ip)));
        (rule[0] == "-1" || in_range) && (has_sender || peers.contains(&rule[3]))
    })
}

impl Filtering for AwsCloud {
    /// An internal balancer is judged by its filters too, as if the source could reach the VPC.
    fn admits(&self, source: Ipv4Addr, address: &str, port: u16) -> bool {
        let world = &*self.world();
        let Some(balancer) = balancer(world, address) else {
            return false;
        };
        let front = list(&balancer["SecurityGroups"]);
        if !front.is_empty() && !lets_in(world, front.iter().map(text), Some(port), &[source], &[])
        {
            return false;
        }
        let zones = list(&balancer["AvailabilityZones"]).iter();
        let own_addresses: Vec<_> = (list(&balancer["Subnets"]).iter())
            .chain(zones.map(|zone| &zone["SubnetId"]))
            .filter_map(|id| subnets::address_in(world, text(id)))
            .collect();
        let listeners = forwardings(world, balancer).into_iter();
        let mut listeners = listeners.filter(|it| it.is_tcp && it.port == Some(port));
        listeners.any(|listener| {
            let senders = match listener.shows_client {
                true => std::slice::from_ref(&source),
                false => &own_addresses,
            };
            listener.targets.iter().any(|(id, port)| {
                world.instances.get(*id).is_some_and(|instance| {
                    let groups = instance.groups.iter().map(String::as_str);
                    instance.state == "running"
                        && lets_in(world, groups, number(port), senders, front)
                })
            })
        })
    }
}
