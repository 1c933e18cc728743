//! Giving way to a second allocator.
//!
//! Some manifests have kube-controller-manager cut blocks from the same range. The API server lets
//! two Nodes hold one block, so the only safe course is to give out none while the other does.

use std::{collections::HashMap, sync::Arc, time::Duration};

use ipnet::IpNet;
use tokio::time::Instant;

use crate::cluster::NodeRecord;

/// How long the first Node waits, to show whether there is another allocator.
const PROBE: Duration = Duration::from_secs(3);
/// How long an allocator that was seen must leave a Node waiting before we take over.
const TAKEOVER: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Deference {
    /// A Node has waited in vain, and no other allocator has been seen since.
    is_alone: bool,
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
                    if self.is_alone || self.other_last_seen.is_none() {
                        tracing::warn!(
                            node = &*node.name,
                            "another allocator, such as kube-controller-manager's, gives out pod \
                             CIDRs, so none is given here while it does; turn one of them off"
                        );
                    }
                    (self.is_alone, self.other_last_seen) = (false, Some(now));
                }
                _ => {}
            }
        }
    }

    /// Until when `nodes` are left to another allocator. `None` once they are ours to serve.
    pub(super) fn holds_until<'a>(
        &mut self,
        nodes: impl Iterator<Item = &'a NodeRecord>,
        now: Instant,
    ) -> Option<Instant> {
        let waiting = nodes.filter_map(|node| self.waiting.get(&node.uid));
        let since = waiting.map(|waiting| waiting.since).min()?;
        let end = match self.other_last_seen {
            Some(seen) => since.max(seen) + TAKEOVER,
            None => since + PROBE,
        };
        self.is_alone |= end <= now;
        (!self.is_alone).then_some(end)
    }

    pub(super) fn note_offered(&mut self, node: &NodeRecord, cidrs: &[IpNet]) {
        if let Some(waiting) = self.waiting.get_mut(&node.uid) {
            waiting.offered = cidrs.into();
        }
    }
}
