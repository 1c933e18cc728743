//! Our share of each instance's reads. Compute allows an instance 12 a minute from all callers, and
//! one that can't take its place in a pool is asked for at every pass.

use std::{collections::BTreeMap, time::Duration};

use serde_json::Value;
use tokio::time::Instant;

use crate::balancer::resource::{Json, ResourceId};

const BURST: u32 = 12;
const REFILL: Duration = Duration::from_secs(20);
/// Compute refills its buckets once in this time.
const WINDOW: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(in crate::balancer) struct InstanceReads {
    /// Each instance's last direct read, until it is written, and when its share is whole again.
    reads: BTreeMap<ResourceId, (Option<Value>, Instant)>,
    /// When Compute last said, of some instance in each collection, that its bucket is spent.
    spent: BTreeMap<ResourceId, Instant>,
}

impl InstanceReads {
    pub(in crate::balancer) fn note(&mut self, instance: &Value) {
        let now = Instant::now();
        self.reads.retain(|_, (_, whole_at)| *whole_at > now);
        let (last, whole_at) = self.reads.entry(instance.key()).or_insert((None, now));
        (*last, *whole_at) = (
            Some(instance.clone()),
            (*whole_at + REFILL).min(now + REFILL * BURST),
        );
    }

    /// The last read, if the share is spent. A write that is planned from it carries its ETag.
    pub(in crate::balancer) fn reuse(&self, id: &ResourceId) -> Option<Value> {
        let (last, whole_at) = self.reads.get(id)?;
        last.clone()
            .filter(|_| *whole_at > Instant::now() + REFILL * (BURST - 1))
    }

    pub(in crate::balancer) fn note_spent(&mut self, collection: ResourceId) {
        self.spent.retain(|_, at| at.elapsed() < WINDOW);
        self.spent.insert(collection, Instant::now());
    }

    pub(in crate::balancer) fn is_spent(&self, collection: &ResourceId) -> bool {
        self.spent
            .get(collection)
            .is_some_and(|at| at.elapsed() < WINDOW)
    }

    pub(super) fn outdate(&mut self, id: &ResourceId) {
        if let Some((last, _)) = self.reads.get_mut(id) {
            *last = None;
        }
    }
}
