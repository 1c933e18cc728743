//! Which blocks a Node gets.
//!
//! What is taken is worked out afresh from the Nodes each time. All that is remembered is what a
//! write may have given to a Node that doesn't show it yet.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use ipnet::IpNet;
use kubemoor_model::{CidrSet, Event, EventReason, IpFamily, PodRange};

use super::{IpamSettings, pool::Pool};
use crate::cluster::NodeRecord;

/// How long a new Node waits for its machine's range while another Node holds it. The Node of a
/// deleted machine has gone by then, and one that merely says it has the range never would.
const WAIT_FOR_HOLDER: Duration = Duration::from_secs(180);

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
    /// All that any Node holds or is promised, and the Services' ranges.
    taken: CidrSet,
    /// The same, but for the blocks that grab far more than their Node can have been given.
    rightly_taken: CidrSet,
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
        let mut rightly_taken = self.rightly_held(nodes);
        for cidr in &self.settings.service_cidrs {
            rightly_taken.insert(*cidr);
        }
        let waiting: HashSet<_> = nodes
            .iter()
            .filter(|n| n.pod_cidrs.is_empty())
            .map(|n| &n.uid)
            .collect();
        // A promise also ends if another allocator has given its block away meanwhile.
        self.promised.retain(|uid, cidrs| {
            waiting.contains(uid)
                && cidrs
                    .iter()
                    .all(|cidr| rightly_taken.overlap(*cidr).is_none())
        });
        for cidr in self.promised.values().flatten() {
            taken.insert(*cidr);
            rightly_taken.insert(*cidr);
        }
        Round {
            allocator: self,
            taken,
            rightly_taken,
            exhausted: HashSet::new(),
        }
    }

    /// A kubelet can register with any block. One that is wider than the flags' is a grab if it
    /// contains the cluster CIDR or an older Node's block, as no allocator gives such a one.
    fn rightly_held(&self, nodes: &[Arc<NodeRecord>]) -> CidrSet {
        let mut by_age = Vec::from_iter(nodes);
        by_age.sort_unstable_by_key(|node| (node.created, &node.name));
        let mut held = CidrSet::default();
        for cidr in by_age.iter().flat_map(|node| &node.pod_cidrs) {
            let cidr = cidr.trunc();
            let is_grab = cidr.prefix_len() < self.settings.mask_for(cidr)
                && (self.pools.iter().any(|pool| cidr.contains(&pool.range))
                    || held
                        .overlap(cidr)
                        .is_some_and(|older| cidr.contains(&older)));
            if !is_grab {
                held.insert(cidr);
            }
        }
        held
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
            self.rightly_taken.insert(*cidr);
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
            // A tag must not give one Node the whole of a range that the flags would share out.
            let takes_all = length == range.prefix_len() && length < settings.mask_for(range);
            if takes_all || !(range.prefix_len()..=range.max_prefix_len()).contains(&length) {
                return Err(failed(format!(
                    "a /{length} cannot be cut from the cluster CIDR {range}"
                )));
            }
            let searchable = !self.exhausted.contains(&(range, length));
            // Pods may be using what a Node has grabbed, so that is given out last.
            let mut searches = [&self.taken, &self.rightly_taken]
                .into_iter()
                .filter(|_| searchable);
            let Some(block) = searches.find_map(|taken| pool.next_free(length, taken)) else {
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
        let services = CidrSet::from_iter(self.allocator.settings.service_cidrs.iter().copied());
        let taken = match node.age() < WAIT_FOR_HOLDER {
            true => &self.rightly_taken,
            false => &services,
        };
        if let Some(cidr) = cidrs.iter().find(|cidr| taken.overlap(**cidr).is_some()) {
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
