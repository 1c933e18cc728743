//! Where a connection to a balancer goes, and whether the security groups let it in.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

use super::document::{list, text};
use super::{classic, groups, network, subnets, target_groups};
use crate::aws::AwsCloud;
use crate::aws::world::World;
use crate::filtering::{Ports, range};
use crate::{Destination, Filtering, Packet, Probe, Protocol, Serving};

/// One listener.
struct Forwarding<'a> {
    port: Option<u16>,
    protocols: &'static [Protocol],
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
            protocols: &[Protocol::Tcp],
            shows_client: false,
            targets: instances.iter().map(target).collect(),
        }
    });
    let network = list(&balancer["_listeners"]).iter().filter_map(|listener| {
        let group = (world.resources).get(target_groups::KIND, network::group_name(listener))?;
        let targets = list(&group["_targets"]).iter();
        Some(Forwarding {
            port: number(&listener["Port"]),
            protocols: Protocol::meant_by(text(&listener["Protocol"])),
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

/// An inbound rule, whose source is a range or a group.
struct Rule<'a> {
    ports: Ports,
    range: Option<IpNet>,
    source: &'a Value,
}

/// The rules of every security group, by its ID.
struct Groups<'a>(HashMap<&'a str, Vec<Rule<'a>>>);

impl<'a> Groups<'a> {
    fn of(world: &'a World) -> Self {
        let rule = |rule: &'a Value| Rule {
            ports: Ports {
                protocols: Protocol::meant_by(text(&rule[0])),
                runs: match (number(&rule[1]), number(&rule[2])) {
                    (Some(first), Some(last)) if rule[0] != "-1" => vec![first..=last],
                    _ => vec![Ports::ALL],
                },
            },
            range: range(text(&rule[3])),
            source: &rule[3],
        };
        let group = |it: &'a Value| {
            let rules = list(&it["_rules"]).iter().map(rule);
            (text(&it["groupId"]), rules.collect())
        };
        Self(world.resources.all(groups::KIND).map(group).collect())
    }

    /// Whether one of these groups lets the packet in, whose sender is a member of `peers`.
    fn let_in<'i>(
        &self,
        ids: impl Iterator<Item = &'i str>,
        packet: Packet,
        peers: &[Value],
    ) -> bool {
        ids.filter_map(|id| self.0.get(id)).flatten().any(|rule| {
            let has_sender = rule.range.is_some_and(|it| it.contains(&packet.source));
            rule.ports.cover(packet) && (has_sender || peers.contains(rule.source))
        })
    }
}

/// All that decides what becomes of a packet to one balancer.
struct Front<'a> {
    groups: &'a [Value],
    own_addresses: Vec<IpAddr>,
    /// Each listener, and the groups and ports of its running targets, without repeats.
    listeners: Vec<(Forwarding<'a>, BTreeSet<Target<'a>>)>,
}

type Target<'a> = (&'a [String], u16);

impl<'a> Front<'a> {
    fn of(world: &'a World, balancer: &'a Value) -> Self {
        let zones = list(&balancer["AvailabilityZones"]).iter();
        let subnets = (list(&balancer["Subnets"]).iter()).chain(zones.map(|it| &it["SubnetId"]));
        let own_addresses = subnets.filter_map(|id| subnets::address_in(world, text(id)));
        let target = |(id, port): &(&str, &Value)| {
            let instance = world
                .instances
                .get(*id)
                .filter(|it| it.state == "running")?;
            Some((&instance.groups[..], number(port)?))
        };
        let listeners = forwardings(world, balancer).into_iter().map(|listener| {
            let targets = listener.targets.iter().filter_map(target).collect();
            (listener, targets)
        });
        Self {
            groups: list(&balancer["SecurityGroups"]),
            own_addresses: own_addresses.map(IpAddr::from).collect(),
            listeners: listeners.collect(),
        }
    }

    fn passes(&self, packet: Packet, groups: &Groups<'_>) -> bool {
        let own = self.groups;
        if packet.source.is_ipv6()
            || !own.is_empty() && !groups.let_in(own.iter().map(text), packet, &[])
        {
            return false;
        }
        self.listeners.iter().any(|(listener, targets)| {
            let senders = match listener.shows_client {
                true => std::slice::from_ref(&packet.source),
                false => &self.own_addresses,
            };
            let is_let_in = |&(ids, port): &Target<'_>| {
                senders.iter().any(|&source| {
                    let passed_on = Packet {
                        source,
                        port,
                        ..packet
                    };
                    groups.let_in(ids.iter().map(String::as_str), passed_on, own)
                })
            };
            listener.port == Some(packet.port)
                && listener.protocols.contains(&packet.protocol)
                && targets.iter().any(is_let_in)
        })
    }
}

impl Filtering for AwsCloud {
    fn arrivals(&self, probes: &[Probe<'_>]) -> Vec<bool> {
        let world = &*self.world();
        let (groups, mut fronts) = (Groups::of(world), HashMap::new());
        let running = world.instances.values().filter(|it| it.state == "running");
        let machines: BTreeSet<_> = running.map(|it| &it.groups).collect();
        let arrivals = probes.iter().map(|&(packet, destination)| {
            let Destination::Balancer(address) = destination else {
                let lets_in =
                    |ids: &&Vec<String>| groups.let_in(ids.iter().map(String::as_str), packet, &[]);
                return destination.is_reached(machines.iter().map(lets_in));
            };
            let front = (fronts.entry(address))
                .or_insert_with(|| balancer(world, address).map(|it| Front::of(world, it)));
            front.as_ref().is_some_and(|it| it.passes(packet, &groups))
        });
        arrivals.collect()
    }
}
