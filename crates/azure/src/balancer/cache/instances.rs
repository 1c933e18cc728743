//! Our share of each instance's reads. Compute allows an instance 12 a minute from all callers, and
//! one that can't take its place in a pool is asked for at every pass.

use std::{collections::BTreeMap, time::Duration};

use serde_json::Value;
use tokio::time::Instant;

use crate::balancer::resource::{Json, ResourceId};

const BURST: u32 = 12;
const REFILL: Duration = Duration::from_secs(20);

/// Each instance's last direct read, until it is written, and when its share is whole again.
#[derive(Default)]
pub(in crate::balancer) struct InstanceReads(BTreeMap<ResourceId, (Option<Value>, Instant)>);

impl InstanceReads {
    pub(in crate::balancer) fn note(&mut self, instance: &Value) {
        let now = Instant::now();
        self.0.retain(|_, (_, whole_at)| *whole_at > now);
        let (last, whole_at) = self.0.entry(instance.key()).or_insert((None, now));
        (*last, *whole_at) = (
            Some(instance.clone()),
            (*whole_at + REFILL).min(now + REFILL * BURST),
        );
    }

    /// The last read, if the share is spent. A write that is planned from it carries its ETag.
    pub(in crate::balancer) fn reuse(&self, id: &ResourceId) -> Option<Value> {
        let (last, whole_at) = self.0.get(id)?;
        last.clone()
            .filter(|_| *whole_at > Instant::now() + REFILL * (BURST - 1))
    }

    pub(super) fn outdate(&mut self, id: &ResourceId) {
        if let Some((last, _)) = self.0.get_mut(id) {
            *last = None;
        }
    }
}
