//! How long a change of Nodes takes to reach the load balancers, for upstream's metrics.

use std::collections::BTreeSet;

use kubemoor_model::{Subject, services::ServiceStatus};
use tokio::time::Instant;

use super::status::SyncResult;
use crate::metrics::ServiceMetrics;

/// The Services that have yet to catch up with the Nodes.
pub(super) struct NodeSync {
    /// When the oldest change that they have missed came.
    since: Instant,
    behind: BTreeSet<Subject>,
}

impl NodeSync {
    /// The Nodes have changed, perhaps before an `earlier` sync was over.
    pub(super) fn begin(earlier: Option<Self>, behind: BTreeSet<Subject>) -> Self {
        let unfinished = earlier.filter(|earlier| !earlier.behind.is_empty());
        Self {
            since: unfinished.map_or_else(Instant::now, |earlier| earlier.since),
            behind,
        }
    }

    /// Takes in what a plan from the newest Nodes found.
    pub(super) fn note(
        &mut self,
        subject: &Subject,
        result: &SyncResult,
        metrics: &ServiceMetrics,
    ) {
        let is_under_way = matches!(result.report.status, ServiceStatus::Waiting(_))
            && result.last_error.is_none();
        if is_under_way || !self.behind.remove(subject) {
            return;
        }
        match result.report.status.is_settled() {
            true => metrics.backends_updated(self.since.elapsed()),
            false => metrics.backends_failed(),
        }
        if self.behind.is_empty() {
            metrics.nodes_synced(self.since.elapsed());
        }
    }
}
