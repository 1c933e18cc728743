//! Which blocks a Node gets.
//!
//! What is taken is worked out afresh from the Nodes each time. All that is remembered is what a
//! write may have given to a Node that doesn't show it yet.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use ipnet::IpNet;
use kubemoor_model::{CidrSet, Event, EventReason, IpFamily, PodRange};

use super::{IpamSettings, pool::Pool};
use crate::cluster::NodeRecord;

pub(super) struct Allocator {
    settings: IpamSettings,
    pub(super) pools: Vec<Pool>,
    /// By Node UID. Blocks stay here, whatever became of their write, until the Node shows pod
    /// CIDRs or is gone. Only then can that write no longer land.
    promised: HashMap<Arc<str>, Vec<IpNet>>,
}

/// The blocks that a Node should be given.
#[derive(Default)]
pub(super) struct Grant {
    pub(super) cidrs: Vec<IpNet>,
    /// Each cluster CIDR that was searched, and how many blocks were looked at there.
    pub(super) searches: Vec<(IpNet, u32)>,
}

/// Allocations against one snapshot of the Nodes.
pub(super) struct Round<'a> {
    allocator: &'a mut Allocator,
    taken: CidrSet,
    /// The pools and lengths for which a search has already failed.
    exhausted: HashSet<(IpNet, u8)>,
}

impl Allocator {
    pub(super) fn new(settings: IpamSettings) -> Self {
        let pools = settings
            .cluster_cidrs
            .iter()
            .copied()
            .map(Pool::new)
            .collect();
        Self {
            settings,
            pools,
            promised: HashMap::new(),
        }
    }

    /// Begins a round. `nodes` are all that the cluster has.
    pub(super) fn round(&mut self, nodes: &[Arc<NodeRecord>]) -> Round<'_> {
        let held = nodes.iter().flat_map(|node| &node.pod_cidrs);
        let mut taken: CidrSet = held.chain(&self.settings.service_cidrs).copied().collect();
        let waiting: HashSet<_> = nodes
            .iter()
            .filter(|n| n.pod_cidrs.is_empty())
            .map(|n| &n.uid)
            .collect();
        // A promise also ends if another allocator has given its block away meanwhile.
        self.promised.retain(|uid, cidrs| {
            waiting.contains(uid) && cidrs.iter().all(|cidr| taken.overlap(*cidr).is_none())
        });
        for cidr in self.promised.values().flatten() {
            taken.insert(*cidr);
        }
        Round {
            allocator: self,
            taken,
            exhausted: HashSet::new(),
        }
    }
}

impl Round<'_> {
    /// The pod CIDRs that `node` should have: one of each family, or none at all.
    pub(super) fn grant(&mut self, node: &NodeRecord, range: &PodRange) -> Result<Grant, Event> {
        if let Some(cidrs) = self.allocator.promised.get(&node.uid) {
            return Ok(Grant {
                cidrs: cidrs.clone(),
                searches: Vec::new(),
            });
        }
        let grant = match range {
            PodRange::Sized { v4, v6 } => self.cut(*v4, *v6)?,
            PodRange::Assigned(cidrs) => self.adopt(node, cidrs)?,
        };
        for cidr in &grant.cidrs {
            self.taken.insert(*cidr);
        }
        self.allocator
            .promised
            .insert(node.uid.clone(), grant.cidrs.clone());
        Ok(grant)
    }

    fn cut(&mut self, v4: Option<u8>, v6: Option<u8>) -> Result<Grant, Event> {
        let Allocator {
            settings, pools, ..
        } = &mut *self.allocator;
        let mut found = Vec::new();
        for pool in pools.iter() {
            let range = pool.range;
            let length = match range {
                IpNet::V4(_) => v4.unwrap_or(settings.mask_v4),
                IpNet::V6(_) => v6.unwrap_or(settings.mask_v6),
            };
            if !(range.prefix_len()..=range.max_prefix_len()).contains(&length) {
                return Err(failed(format!(
                    "a /{length} cannot be cut from the cluster CIDR {range}"
                )));
            }
            let searchable = !self.exhausted.contains(&(range, length));
            let Some(block) = searchable
                .then(|| pool.next_free(length, &self.taken))
                .flatten()
            else {
                self.exhausted.insert((range, length));
                return Err(not_available(format!(
                    "the cluster CIDR {range} has no free /{length}"
                )));
            };
            found.push(block);
        }
        let mut grant = Grant::default();
        for (pool, (block, tries)) in pools.iter_mut().zip(found) {
            pool.note_given(block);
            grant.cidrs.push(block);
            grant.searches.push((pool.range, tries));
        }
        Ok(grant)
    }

    /// Takes the cloud's ranges in the families of the Service CIDRs, as upstream does.
    fn adopt(&self, node: &NodeRecord, assigned: &[IpNet]) -> Result<Grant, Event> {
        if !node.pod_cidrs.is_empty() {
            return Ok(Grant {
                cidrs: node.pod_cidrs.to_vec(),
                searches: Vec::new(),
            });
        }
        let mut families: Vec<_> = self
            .allocator
            .settings
            .service_cidrs
            .iter()
            .map(family)
            .collect();
        if families.is_empty() {
            families.push(IpFamily::V4);
        }
        let mut cidrs = Vec::new();
        for wanted in families {
            let cidr = assigned.iter().find(|cidr| family(cidr) == wanted);
            cidrs.push(
                *cidr.ok_or_else(|| {
                    not_available(format!("its machine has no {wanted} pod range"))
                })?,
            );
        }
        if let Some(cidr) = cidrs
            .iter()
            .find(|cidr| self.taken.overlap(**cidr).is_some())
        {
            return Err(failed(format!(
                "its machine's range {cidr} overlaps another Node's or the Services'"
            )));
        }
        Ok(Grant {
            cidrs,
            searches: Vec::new(),
        })
    }
}

fn family(cidr: &IpNet) -> IpFamily {
    IpFamily::of(cidr.addr())
}

/// Whether `node` has a pod CIDR from another allocator, and not from its machine's `range`.
pub(super) fn is_foreign_to(node: &NodeRecord, range: &PodRange) -> bool {
    let PodRange::Assigned(assigned) = range else {
        return false;
    };
    node.pod_cidrs.iter().any(|cidr| !assigned.contains(cidr))
}

/// What to tell a Node whose machine has another IPv4 range than it does. A machine without one
/// is no fault, and an IPv6 range comes with any IPv6 address, whoever allocates.
pub(super) fn mismatch(node: &NodeRecord, range: &PodRange) -> Option<Event> {
    let PodRange::Assigned(assigned) = range else {
        return None;
    };
    let is_v4 = |cidr: &&IpNet| family(cidr) == IpFamily::V4;
    let (held, own) = (
        node.pod_cidrs.iter().find(is_v4)?,
        assigned.iter().find(is_v4)?,
    );
    let why = format!("it has {held} and its machine has {own}, but a pod CIDR cannot be changed");
    (held != own).then(|| failed(why))
}

pub(super) fn not_available(why: String) -> Event {
    EventReason::CIDRNotAvailable.because(format!("The Node has no pod CIDR: {why}"))
}

pub(super) fn failed(why: String) -> Event {
    EventReason::CIDRAssignmentFailed.because(format!("Cannot assign the Node's pod CIDR: {why}"))
}

/// Each Node whose pod CIDR overlaps another's, once, with what to tell it.
pub(super) fn overlaps(nodes: &[Arc<NodeRecord>]) -> Vec<(Arc<NodeRecord>, Event)> {
    let mut held: Vec<_> = nodes
        .iter()
        .flat_map(|node| node.pod_cidrs.iter().map(move |cidr| (cidr.trunc(), node)))
        .collect();
    held.sort_unstable_by_key(|(cidr, node)| (*cidr, &node.name));
    let (mut found, mut told) = (Vec::new(), HashSet::new());
    // In this order, a CIDR that overlaps any earlier one lies inside the last that overlapped none.
    let mut outer: Option<(IpNet, &Arc<NodeRecord>)> = None;
    for inner in held {
        let Some(outer) = outer.filter(|(wide, _)| wide.contains(&inner.0)) else {
            outer = Some(inner);
            continue;
        };
        for ((cidr, node), (other_cidr, other)) in [(inner, outer), (outer, inner)] {
            if told.insert(&node.uid) {
                let message = format!(
                    "The pod CIDR {cidr} overlaps {other_cidr} of Node {}. Is a second allocator running, \
                     such as kube-controller-manager's? Stop it, then drain and delete one of the Nodes",
                    other.name
                );
                found.push((node.clone(), EventReason::CIDROverlap.because(message)));
            }
        }
    }
    found
}
