//! Giving way to a second allocator.
//!
//! Some manifests have kube-controller-manager cut blocks from the same range. The API server lets
//! two Nodes hold one block, so the only safe course is to give out none while the other does.

use std::{collections::HashMap, sync::Arc, time::Duration};

use ipnet::IpNet;
use tokio::time::Instant;

use crate::cluster::NodeRecord;

/// How long a Node waits, to show whether there is another allocator. Every Node does, since the
/// other may start, or get its Lease back, at any time.
const PROBE: Duration = Duration::from_secs(2);
/// How long an allocator that was seen must leave a Node waiting before we take over.
const TAKEOVER: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Deference {
    /// When another allocator last gave a block, unless it has left a Node waiting since.
    other_last_seen: Option<Instant>,
    /// The Nodes without pod CIDRs, by UID.
    waiting: HashMap<Arc<str>, Waiting>,
}

struct Waiting {
    since: Instant,
    /// The blocks that we have tried to give it.
    offered: Vec<IpNet>,
}

impl Deference {
    /// Looks for blocks that another allocator has given. `nodes` are all that the cluster has.
    pub(super) fn observe(&mut self, nodes: &[Arc<NodeRecord>], now: Instant) {
        let mut earlier = std::mem::take(&mut self.waiting);
        for node in nodes {
            match (earlier.remove(&node.uid), node.pod_cidrs.first()) {
                (known, None) => {
                    let new = Waiting {
                        since: now,
                        offered: Vec::new(),
                    };
                    self.waiting.insert(node.uid.clone(), known.unwrap_or(new));
                }
                (Some(waited), Some(given)) if !waited.offered.contains(given) => {
                    if self.other_last_seen.is_none() {
                        tracing::warn!(
                            node = &*node.name,
                            "another allocator, such as kube-controller-manager's, gives out pod \
                             CIDRs, so none is given here while it does; turn one of them off"
                        );
                    }
                    self.other_last_seen = Some(now);
                }
                _ => {}
            }
        }
    }

    /// Leaves in `wanting` the Nodes that are ours to serve. Returns when the next of the others is.
    pub(super) fn hold_back<T>(
        &mut self,
        wanting: &mut Vec<(&Arc<NodeRecord>, T)>,
        now: Instant,
    ) -> Option<Instant> {
        let since = |node: &NodeRecord| self.waiting.get(&node.uid).map(|it| it.since);
        let oldest = wanting.iter().filter_map(|(node, _)| since(node)).min()?;
        let takeover = self.other_last_seen.map(|seen| oldest.max(seen) + TAKEOVER);
        let takeover = takeover.filter(|takeover| now < *takeover);
        self.other_last_seen = takeover.and(self.other_last_seen);
        let end = |node: &NodeRecord| {
            let end = since(node).map(|since| takeover.unwrap_or(since + PROBE));
            end.filter(|end| now < *end)
        };
        let next = wanting.iter().filter_map(|(node, _)| end(node)).min();
        wanting.retain(|(node, _)| end(node).is_none());
        next
    }

    pub(super) fn note_offered(&mut self, node: &NodeRecord, cidrs: &[IpNet]) {
        if let Some(waiting) = self.waiting.get_mut(&node.uid) {
            waiting.offered = cidrs.into();
        }
    }
}
