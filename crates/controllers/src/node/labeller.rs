//! The labels that only the controller can give, for Nodes that an agent initialised.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use backon::BackoffBuilder;
use futures::{StreamExt, stream};
use kubemoor_model::Detail;
use tokio::time::{Instant, sleep_until};

use super::{LONGEST_RETRY_DELAY, labels, refresh::Refresh, retry_delays};
use crate::{
    accounts::{Answer, Need},
    cluster::{ClusterError, NodeRecord},
    run::DEFAULT_WRITERS,
};

/// The initialiser may have just read the same machine, in a race that the agent won.
const NEED: Need = Need {
    detail: Detail::Identity,
    max_age: Duration::from_secs(60),
};
/// Nodes that are still tainted share the lookups' lane, and get their turn between batches.
const BATCH: usize = 400;
/// The machine of an older Node that this account doesn't show is not about to appear.
const VISIBLE_WITHIN: Duration = Duration::from_secs(120);

type Names = HashSet<Arc<str>>;

/// Completes the labels of one account's Nodes. Each Node is looked up once.
pub(super) struct Labeller<'a> {
    refresh: &'a Refresh,
    /// By name, the UID of each Node that has been looked up.
    asked: HashMap<Arc<str>, Arc<str>>,
    /// The Nodes to try again.
    failed: Names,
}

impl<'a> Labeller<'a> {
    pub(super) fn new(refresh: &'a Refresh) -> Self {
        let (asked, failed) = Default::default();
        Self {
            refresh,
            asked,
            failed,
        }
    }

    /// One attempt on every Node.
    pub(super) async fn pass(&mut self) {
        let nodes = self.refresh.context.index.snapshot();
        let names = nodes.iter().map(|node| node.name.clone()).collect();
        self.label(names).await;
    }

    /// Labels Nodes as they join, and tries the failed ones again.
    pub(super) async fn follow(mut self) {
        let changes = self.refresh.context.index.subscribe();
        let (mut delays, mut due) = (retry_delays().build(), None);
        loop {
            if self.failed.is_empty() {
                (delays, due) = (retry_delays().build(), None);
            } else if due.is_none() {
                due = Some(Instant::now() + delays.next().unwrap_or(LONGEST_RETRY_DELAY));
            }
            let names = tokio::select! {
                names = changes.next() => names,
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {
                    due = None;
                    self.asked.retain(|name, _| !self.failed.contains(name));
                    std::mem::take(&mut self.failed)
                }
            };
            self.label(names).await;
        }
    }

    async fn label(&mut self, names: Names) {
        let mut nodes = Vec::new();
        for name in names {
            let Some(node) = self.refresh.context.index.get(&name) else {
                self.asked.remove(&name);
                continue;
            };
            if self.is_incomplete(&node) && self.asked.get(&name) != Some(&node.uid) {
                self.asked.insert(name, node.uid.clone());
                nodes.push(node);
            }
        }
        let (refresh, mut last_cause) = (self.refresh, None);
        for batch in nodes.chunks(BATCH) {
            let lookups: Vec<_> = batch.iter().map(|node| look_up(refresh, node)).collect();
            // Unconstrained, so that the lookups make one batch.
            let answers = tokio::task::unconstrained(futures::future::join_all(lookups)).await;
            let writes = batch.iter().cloned().zip(answers);
            let writes: Vec<_> = writes.map(|pair| complete(refresh, pair)).collect();
            let writers = refresh.address_writers.unwrap_or(DEFAULT_WRITERS);
            let mut outcomes = stream::iter(writes).buffer_unordered(writers);
            while let Some(outcome) = outcomes.next().await {
                if let Err((name, cause)) = outcome {
                    self.failed.insert(name);
                    last_cause = Some(cause);
                }
            }
        }
        if let Some(cause) = last_cause {
            let nodes = self.failed.len();
            tracing::warn!(
                nodes,
                cause,
                "some Nodes may lack labels that only the cloud's API has; retrying"
            );
        }
    }

    fn is_incomplete(&self, node: &NodeRecord) -> bool {
        // Without the node controller, no Azure Node gets the deprecated labels unasked.
        let initialises = self.refresh.address_writers.is_some();
        let lacks_twins = initialises && labels::missing_twins(node).is_some();
        (lacks_twins || labels::may_lack_api_labels(node)) && self.refresh.is_candidate(node)
    }
}

/// `None` for a Node whose labels need no call.
async fn look_up(refresh: &Refresh, node: &NodeRecord) -> Option<Answer> {
    let id = node.provider_id.as_ref();
    let id = id.filter(|_| labels::may_lack_api_labels(node))?;
    Some(refresh.inventory.look_up(id, NEED).await)
}

/// An error holds the name of a Node to try again, and the cause.
async fn complete(
    refresh: &Refresh,
    (node, answer): (Arc<NodeRecord>, Option<Answer>),
) -> Result<(), (Arc<str>, String)> {
    let retry = |cause: String| Err((node.name.clone(), cause));
    let sighting = match answer {
        Some(Answer::Seen(sighting)) => Some(sighting),
        Some(Answer::Failed(error)) => return retry(error.to_string()),
        Some(Answer::Missing) if node.age() < VISIBLE_WITHIN => {
            return retry("the account doesn't show the machine yet".into());
        }
        Some(Answer::Missing) => return Ok(()),
        None => None,
    };
    let plan = |node: &NodeRecord| match &sighting {
        Some(seen) => labels::missing_extras(node, &seen.machine),
        None => labels::missing_twins(node),
    };
    match Box::pin(refresh.cluster.amend_node(&node, plan)).await {
        Ok(written) if written.labels != node.labels => {
            tracing::info!(node = &*node.name, "completed the Node's labels");
            Ok(())
        }
        Ok(_) | Err(ClusterError::Gone) => Ok(()),
        Err(error) => retry(error.to_string()),
    }
}
