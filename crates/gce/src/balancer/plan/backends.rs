//! Which instances are in a target pool, and in the cluster's instance groups.

use std::collections::BTreeSet;

use kubemoor_model::services::{BackendNode, ServiceIntent};

use super::{
    Settings, Chain, Document, Observed, Resource, BalancerKind, Stage, Edit, external_groups,
};
use crate::{
    balancer::{
        hosts::{HostKey, host_key},
        names::group_name,
    },
    names::{last_segment, segment_after},
    network::Subnet,
};

const POOL_SUBNET_LABEL: &str = "cloud.google.com/gke-node-pool-subnet";
const GROUP_SIZE: usize = 1000;

/// The Nodes that should get traffic.
#[derive(Default)]
struct Backends<'a> {
    placed: BTreeSet<HostKey>,
    /// The instance names of those without a provider ID.
    unplaced: BTreeSet<&'a str>,
}

impl<'a> Backends<'a> {
    fn among(nodes: impl Iterator<Item = &'a BackendNode>) -> Self {
        let mut backends = Self::default();
        for node in nodes.filter(|node| node.exclusion.is_none()) {
            match &node.provider_id {
                Some(id) => backends.placed.extend(host_key(id)),
                None => backends.unplaced.extend(node.name.split('.').next()),
            }
        }
        backends
    }

    fn has(&self, host: &HostKey) -> bool {
        self.placed.contains(host) || self.unplaced.contains(&*host.1)
    }

    /// Those that `holder` has and may keep, and those that can be added.
    fn members(&self, seen: &Observed, holder: Option<&Document>) -> BTreeSet<HostKey> {
        let kept = present(holder).filter_map(|(host, _)| self.has(&host).then_some(host));
        let existing = self
            .placed
            .iter()
            .filter(|host| seen.hosts.contains_key(*host));
        kept.chain(existing.cloned()).collect()
    }
}

pub(super) fn present(holder: Option<&Document>) -> impl Iterator<Item = (HostKey, &str)> {
    holder
        .into_iter()
        .flat_map(|holder| holder.texts("instances"))
        .map(|link| {
            let zone = segment_after(link, "zones").unwrap_or_default();
            ((zone.to_owned(), last_segment(link).to_owned()), link)
        })
}

/// The additions and the removals that leave `resource` with `wanted`.
fn edits(seen: &Observed, resource: &Resource, mut wanted: BTreeSet<HostKey>) -> [Option<Edit>; 2] {
    let unwanted = present(seen.get(resource)).filter(|(host, _)| !wanted.remove(host));
    let unwanted: Vec<_> = unwanted.map(|(_, link)| link.to_owned()).collect();
    [
        (!wanted.is_empty()).then(|| Edit::add(resource.clone(), links(seen, &wanted))),
        (!unwanted.is_empty()).then(|| Edit::remove(resource.clone(), unwanted)),
    ]
}

fn links(seen: &Observed, hosts: &BTreeSet<HostKey>) -> Vec<String> {
    (hosts
        .iter()
        .map(|(zone, name)| seen.names.instance_link(zone, name)))
    .collect()
}

pub(super) fn for_new_pool(seen: &Observed, intent: &ServiceIntent) -> Vec<String> {
    let old = seen.get(&seen.names.own_target(BalancerKind::ExternalPool));
    let mut members = Backends::among(intent.nodes.iter()).members(seen, old);
    // The API refuses a new pool that names an instance which is gone.
    members.retain(|host| seen.hosts.contains_key(host));
    links(seen, &members)
}

pub(super) fn of_pool(seen: &Observed, intent: &ServiceIntent) -> Chain {
    let pool = seen.names.own_target(BalancerKind::ExternalPool);
    let wanted = Backends::among(intent.nodes.iter()).members(seen, seen.get(&pool));
    edits(seen, &pool, wanted).into_iter().flatten().collect()
}

pub(super) struct Groups {
    pub(super) chains: Stage,
    /// Those that will have members.
    pub(super) serving: Vec<Resource>,
}

pub(super) fn groups(seen: &Observed, intent: &ServiceIntent, settings: &Settings) -> Groups {
    let in_subnet = |node: &&BackendNode| match &seen.subnet {
        Subnet::Named(subnet) => foreign_subnet(node, subnet).is_none(),
        _ => true,
    };
    let mut backends = Backends::among(intent.nodes.iter().filter(in_subnet));
    let (serving, covered) = external_groups::reusable(seen, settings, |host| backends.has(host));
    for host in &covered {
        backends.placed.remove(host);
        backends.unplaced.remove(&*host.1);
    }
    let mut groups = Groups {
        chains: Stage::new(),
        serving,
    };
    if !settings.manages_groups {
        let has_nodes =
            |group: &&Resource| backends.placed.iter().any(|(z, _)| z == zone_of(group));
        (groups.serving).extend(seen.groups().filter(has_nodes).cloned());
        groups.serving.sort();
        groups.serving.dedup();
        return groups;
    }
    let with_hosts = seen.hosts.keys().map(|(zone, _)| zone.as_str());
    for zone in BTreeSet::from_iter(with_hosts.chain(seen.groups().map(zone_of))) {
        let group = seen.names.group(zone, &group_name(&seen.names.cluster_id));
        let members = backends.members(seen, seen.get(&group)).into_iter();
        let wanted: BTreeSet<_> = members
            .filter(|(z, _)| z == zone)
            .take(GROUP_SIZE)
            .collect();
        let mut chain = Chain::new();
        if !wanted.is_empty() {
            groups.serving.push(group.clone());
            if seen.get(&group).is_none() {
                let reason = "internal load balancers reach the zone's Nodes through it";
                chain.push(Edit::insert(group.clone(), Document::default(), reason));
            }
        }
        // A full group has room only after the removals.
        chain.extend(edits(seen, &group, wanted).into_iter().rev().flatten());
        groups.chains.push(chain);
    }
    groups
}

fn zone_of(group: &Resource) -> &str {
    segment_after(&group.path, "zones").unwrap_or_default()
}

/// For a Service that is refused: the members of what it has, and nothing else.
pub(super) fn only(seen: &Observed, intent: &ServiceIntent, settings: &Settings) -> Stage {
    let pool = seen.names.own_target(BalancerKind::ExternalPool);
    if seen.to_delete.is_empty() && seen.rule(BalancerKind::InternalService).is_some() {
        groups(seen, intent, settings).chains
    } else if seen.rule(BalancerKind::ExternalPool).is_some() && seen.get(&pool).is_some() {
        vec![of_pool(seen, intent)]
    } else {
        Stage::new()
    }
}

/// The subnet of a GKE node pool, if it is not `clusters`. A group can span only one.
pub(in crate::balancer) fn foreign_subnet<'a>(
    node: &'a BackendNode,
    clusters: &str,
) -> Option<&'a str> {
    let subnet = node.labels.get(POOL_SUBNET_LABEL)?;
    (!subnet.is_empty() && subnet != last_segment(clusters)).then_some(subnet)
}
