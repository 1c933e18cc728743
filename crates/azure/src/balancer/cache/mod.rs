//! What earlier reads and writes showed.

mod instances;
mod ips;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::{Arc, Weak},
    time::Duration,
};

use kubemoor_model::{
    CloudError, ErrorClass,
    services::{BackendNode, Exclusion, Scheme},
};
use serde_json::Value;
use tokio::{sync::Semaphore, time::Instant};

use super::{
    observe::{Machine, Report, Verdicts},
    resource::{Json, MemberKind, ResourceId, SecurityRule},
    write::{Kind, Write},
};
use crate::arm::{Expected, POOL_IN_USE};

const DEPARTED_LIMIT: usize = 1000;
/// How long reads must show no trace of a departed Node before it is forgotten. One may be stale.
const DEPARTED_LIFE: Duration = Duration::from_secs(600);

/// The IPs that a listing must show, each with an ETag that it must not show.
pub(super) type ExpectedIps = BTreeMap<ResourceId, Option<String>>;

/// What was written last, where writes exclude each other and so must take turns.
#[derive(Clone, Default)]
pub(super) struct Turns {
    /// A public IP was updated since the public balancer was last written.
    pub(super) updated_an_ip: bool,
    /// How often a pool was written since a balancer last was.
    pub(super) pool_writes: usize,
    /// The last write of the security group had a new rule with a service tag.
    pub(super) tried_a_tag: bool,
    /// The new rules of that write, if Azure rejected it.
    pub(super) rejected_rules: BTreeSet<String>,
}

impl Turns {
    pub(super) fn note(&mut self, write: &Write, is_rejected: bool) {
        match write.kind {
            Kind::PublicIp => {
                self.updated_an_ip |= write.body.is_some() && write.expected != Expected::Absent
            }
            Kind::Balancer(scheme) => {
                self.updated_an_ip &= scheme != Scheme::Public;
                self.pool_writes = 0;
            }
            Kind::Pool => self.pool_writes += 1,
            Kind::SecurityGroup => {
                let mut new = SecurityRule::all(write.body.as_ref());
                new.retain(|rule| rule.document.id().is_empty());
                self.tried_a_tag = new.iter().any(|rule| rule.service_tag().is_some());
                self.rejected_rules = new
                    .iter()
                    .filter(|_| is_rejected)
                    .map(|it| it.name.into())
                    .collect();
            }
            Kind::Member(_) | Kind::Link | Kind::Connection | Kind::Subnet => {}
        }
    }
}

#[derive(Default)]
pub(super) struct Cache {
    pub(super) turns: Turns,
    /// The IPs and the security rules for Nodes that were once proven ours.
    pub(super) own_ips: BTreeSet<ResourceId>,
    pub(super) node_rules: BTreeSet<String>,
    /// The last verdicts on additional IPs, by their Service's balancer name.
    pub(super) additional: BTreeMap<String, Verdicts>,
    /// The balancer name that each public address of the subscription served when it was listed.
    pub(super) served_elsewhere: BTreeMap<String, String>,
    /// Whether each address that a Node reports is its machine's, and when that was read.
    pub(super) node_reports: BTreeMap<Report, (bool, Instant)>,
    pub(super) expected_ips: ExpectedIps,
    /// The IPs whose creation is in flight, or waits for the quota.
    pub(super) coming_ips: BTreeSet<ResourceId>,
    pub(super) ip_listing: ips::IpListing,
    /// The IPs outside the cluster's group, by their Service's balancer name. They are listed once.
    pub(super) ips_elsewhere: Option<BTreeMap<String, Vec<ResourceId>>>,
    /// The private link services on our load balancers, as last read. One that is yet to be read is null.
    pub(super) links: BTreeMap<ResourceId, Value>,
    pub(super) has_listed_links: bool,
    /// The pools that were once found missing, and so are not preconfigured.
    pub(super) own_pools: BTreeSet<ResourceId>,
    /// The VMs outside uniform sets by lower-case name, as of `vms_revision` of the Nodes.
    pub(super) vms: BTreeMap<String, Machine>,
    pub(super) vms_revision: Option<u64>,
    /// When each unknown address in the security rules was found in use.
    pub(super) occupied: BTreeMap<IpAddr, Instant>,
    /// Why the last write of a member or a pool failed.
    pub(super) failing: BTreeMap<ResourceId, CloudError>,
    /// The models and instances whose writes are in flight.
    pub(super) writing: BTreeSet<ResourceId>,
    /// The load balancers that Azure would not delete, because a scale set uses them.
    pub(super) pinned: BTreeSet<ResourceId>,
    /// The scale sets that take several writes at once.
    pub(super) coordinated_sets: BTreeSet<ResourceId>,
    pub(super) instances: instances::InstanceReads,
    set_turns: BTreeMap<ResourceId, Weak<Semaphore>>,
    nodes: Arc<[BackendNode]>,
    /// Each with the time since which reads have shown no trace of it.
    departed: Vec<(BackendNode, Option<Instant>)>,
}

fn is_compute(write: &Write) -> bool {
    matches!(
        write.kind,
        Kind::Member(MemberKind::Instance | MemberKind::Model)
    )
}

impl Cache {
    /// What the writes of one scale set take turns with. Compute refuses those that overlap.
    pub(super) fn turns_for(&mut self, write: &Write, batch_size: usize) -> Option<Arc<Semaphore>> {
        let set = is_compute(write).then(|| write.key().owner())?;
        self.set_turns.retain(|_, turns| turns.strong_count() > 0);
        let size = if self.coordinated_sets.contains(&set) {
            batch_size
        } else {
            1
        };
        let turns = self.set_turns.get(&set).and_then(Weak::upgrade);
        let turns = turns.unwrap_or_else(|| Arc::new(Semaphore::new(size)));
        self.set_turns.insert(set, Arc::downgrade(&turns));
        Some(turns)
    }

    pub(super) fn before_write(&mut self, write: &Write) {
        self.writing.extend(is_compute(write).then(|| write.key()));
        self.doubt_listings(write);
        self.ip_listing.note(write, false);
        let creates_ip = write.kind == Kind::PublicIp && write.expected == Expected::Absent;
        self.coming_ips.extend(creates_ip.then(|| write.key()));
    }

    /// Whatever comes of an IP's write, listings are in doubt until they agree with a direct read.
    fn doubt_listings(&mut self, write: &Write) {
        if write.kind == Kind::PublicIp {
            let outdated = self.expected_ips.entry(write.key()).or_default();
            if let Expected::Etag(etag) = &write.expected {
                outdated.get_or_insert_with(|| etag.clone());
            }
        }
    }

    pub(super) fn after_write(&mut self, write: &Write, outcome: &Result<(), CloudError>) {
        // A read during the write may have taken the IP out of `expected_ips`.
        self.doubt_listings(write);
        self.ip_listing.note(write, outcome.is_err());
        self.writing.remove(&write.key());
        self.coming_ips.remove(&write.key());
        match (write.kind, outcome) {
            (Kind::Link, _) => _ = self.links.entry(write.key()).or_default(),
            // Someone may have put a private link service on a frontend that was to go.
            (Kind::Balancer(_), Err(error)) if error.class == ErrorClass::Invalid => {
                self.has_listed_links = false
            }
            _ => {}
        }
        self.instances.outdate(&write.key());
        if let (Kind::Balancer(_), None, Err(error)) = (write.kind, &write.body, outcome)
            && error.code == POOL_IN_USE
        {
            self.pinned.insert(write.key());
        }
        let class = outcome.as_ref().err().map(|error| error.class);
        self.turns.note(
            write,
            matches!(class, Some(ErrorClass::Invalid | ErrorClass::Denied)),
        );
        match (write.kind, outcome) {
            (Kind::Member(_) | Kind::Pool, Err(error))
                if !error.is_ordinary_wait(Duration::ZERO) =>
            {
                self.failing.insert(write.key(), error.clone())
            }
            _ => self.failing.remove(&write.key()),
        };
    }

    /// The Nodes that we saw go, or change their machine or address, as they were before. Only
    /// those are taken out of pools, since a member with no Node may be about to register.
    pub(super) fn departed(
        &mut self,
        nodes: &Arc<[BackendNode]>,
        group: Option<&Value>,
    ) -> Vec<BackendNode> {
        if !Arc::ptr_eq(&self.nodes, nodes) {
            let earlier = std::mem::replace(&mut self.nodes, nodes.clone());
            let nodes: BTreeMap<_, _> = nodes.iter().map(|now| (&now.name, now)).collect();
            let is_over = |old: &BackendNode| {
                nodes.get(&old.name).is_none_or(|now| {
                    (old.provider_id.is_some() && old.provider_id != now.provider_id)
                        || (old.internal_ips.iter()).any(|ip| !now.internal_ips.contains(ip))
                })
            };
            self.departed.retain(|(node, _)| is_over(node));
            let gone = (earlier.iter())
                .filter(|node| is_over(node) && node.exclusion != Some(Exclusion::Elsewhere));
            let gone = gone.map(|node| BackendNode {
                exclusion: Some(Exclusion::Deleting),
                ..node.clone()
            });
            self.departed.extend(gone.map(|node| (node, None)));
            let excess = self.departed.len().saturating_sub(DEPARTED_LIMIT);
            self.departed.drain(..excess);
        }
        if group.is_some() && !self.departed.is_empty() {
            // Once an address has left the security group, it may come back as someone else's.
            let rules = SecurityRule::all(group).into_iter();
            let listed: BTreeSet<_> = rules.flat_map(|rule| rule.destinations).collect();
            for (node, _) in &mut self.departed {
                (node.internal_ips).retain(|ip| listed.contains(&ip.to_string()));
            }
        }
        self.departed.iter().map(|(node, _)| node.clone()).collect()
    }

    /// Forgets the departed Nodes that have long had nothing left to clean up.
    pub(super) fn forget_departed(&mut self, has_trace: impl Fn(&BackendNode) -> bool) {
        self.departed.retain_mut(|(node, since)| {
            *since = (!has_trace(node)).then(|| since.unwrap_or_else(Instant::now));
            since.is_none_or(|since| since.elapsed() < DEPARTED_LIFE)
        });
    }
}
