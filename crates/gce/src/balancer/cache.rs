//! What was last read of each sound load balancer, but for its backends. It spares those reads when
//! only the Nodes have changed, and never justifies a write to what it holds.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::time::Instant;

use super::{
    observed::{Found, Observed},
    resource::Kind,
};

/// Nodes that never stop changing must not put off the check for drift for ever.
const LIFETIME: Duration = Duration::from_secs(300);
const BACKENDS: [Kind; 3] = [Kind::TargetPool, Kind::BackendService, Kind::InstanceGroup];

/// By balancer name.
#[derive(Default)]
pub(super) struct FrontendCache(Mutex<HashMap<String, CachedFrontend>>);

struct CachedFrontend {
    found: Found,
    read: Instant,
    revision: u64,
    /// The Nodes that the last read was for, unless a write has followed it.
    nodes_revision: Option<u64>,
}

impl FrontendCache {
    pub(super) fn remember(&self, seen: &Observed, nodes_revision: u64) {
        let mut found = seen.found.clone();
        found.retain(|resource, _| !BACKENDS.contains(&resource.kind));
        let frontend = CachedFrontend {
            found,
            read: seen.began,
            revision: seen.wanted.revision,
            nodes_revision: Some(nodes_revision),
        };
        self.all().insert(seen.names.balancer.clone(), frontend);
    }

    /// A read that follows neither a change of the Nodes nor a write is a check for drift, and
    /// gets nothing.
    pub(super) fn recall(&self, seen: &Observed, nodes_revision: u64) -> Option<Found> {
        let mut all = self.all();
        let frontend = all.get_mut(&seen.names.balancer)?;
        let is_news = frontend.nodes_revision.replace(nodes_revision) != Some(nodes_revision);
        let holds = frontend.revision == seen.wanted.revision && frontend.read.elapsed() < LIFETIME;
        (is_news && holds).then(|| frontend.found.clone())
    }

    pub(super) fn note_write(&self, balancer: &str) {
        if let Some(frontend) = self.all().get_mut(balancer) {
            frontend.nodes_revision = None;
        }
    }

    /// Also forgets what has expired, as a Service may go without a last read.
    pub(super) fn forget(&self, balancer: &str) {
        let mut all = self.all();
        all.retain(|name, frontend| name != balancer && frontend.read.elapsed() < LIFETIME);
    }

    fn all(&self) -> MutexGuard<'_, HashMap<String, CachedFrontend>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
