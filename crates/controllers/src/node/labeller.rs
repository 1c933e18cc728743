//! The labels that only the controller can give, for Nodes that are initialised.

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
    cluster::{ClusterError, Events, NodeEdit, NodeRecord},
    run::DEFAULT_WRITERS,
};

/// The initialiser may have just read the same machine, in a race that the agent won.
const SHARED_FOR: Duration = Duration::from_secs(60);
/// An older sighting may be of the machine that had a new Node's provider ID before.
const FRESH: Duration = Duration::from_millis(200);
/// Nodes that are still tainted share the lookups' lane, and get their turn between batches.
const BATCH: usize = 400;
/// The machine of an older Node that this account doesn't show is not about to appear.
const VISIBLE_WITHIN: Duration = Duration::from_secs(120);

type Names = HashSet<Arc<str>>;

/// Completes the labels of one account's Nodes. Each Node is looked up once.
pub(super) struct Labeller<'a> {
    refresh: &'a Refresh,
    events: &'a Events,
    /// By name, the UID of each Node that has been looked up.
    asked: HashMap<Arc<str>, Arc<str>>,
    /// The Nodes to try again.
    failed: Names,
}

impl<'a> Labeller<'a> {
    pub(super) fn new(refresh: &'a Refresh, events: &'a Events) -> Self {
        let (asked, failed) = Default::default();
        Self {
            refresh,
            events,
            asked,
            failed,
        }
    }

    /// One attempt on every Node.
    pub(super) async fn pass(&mut self) {
        let nodes = self.refresh.context.nodes_in_focus();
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
        let (machine_labels, mut nodes) = (&self.refresh.context.machine_labels, Vec::new());
        for name in names {
            let Some(node) = self.refresh.context.index.get(&name) else {
                self.asked.remove(&name);
                machine_labels.forget(&name);
                continue;
            };
            let is_new = self.asked.get(&name) != Some(&node.uid) && self.is_incomplete(&node);
            let is_wrong = !node.is_uninitialized() && machine_labels.add_to(None, &node).is_some();
            if (is_new || is_wrong) && self.refresh.is_candidate(&node) {
                self.asked.extend(is_new.then(|| (name, node.uid.clone())));
                nodes.push((node, is_new));
            }
        }
        let (refresh, events, mut last_cause) = (self.refresh, self.events, None);
        for batch in nodes.chunks(BATCH) {
            let lookups: Vec<_> = batch
                .iter()
                .map(|(node, is_new)| look_up(refresh, node, *is_new))
                .collect();
            // Unconstrained, so that the lookups make one batch.
            let answers = tokio::task::unconstrained(futures::future::join_all(lookups)).await;
            let writes = batch.iter().map(|(node, _)| node.clone()).zip(answers);
            let writes: Vec<_> = writes.map(|pair| complete(refresh, events, pair)).collect();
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
        missing_twins(self.refresh, node).is_some() || needs_sighting(self.refresh, node)
    }
}

/// Without the node controller, no Azure Node gets the deprecated labels unasked.
fn missing_twins(refresh: &Refresh, node: &NodeRecord) -> Option<NodeEdit> {
    refresh
        .address_writers
        .and_then(|_| labels::missing_twins(node))
}

fn needs_sighting(refresh: &Refresh, node: &NodeRecord) -> bool {
    labels::may_lack_api_labels(node) || refresh.context.machine_labels.awaits_sighting(node)
}

/// `None` for a Node whose labels need no call.
async fn look_up(refresh: &Refresh, node: &NodeRecord, is_new: bool) -> Option<Answer> {
    let id = node.provider_id.as_ref();
    let id = id.filter(|_| is_new && needs_sighting(refresh, node))?;
    // The labels that only the API has take calls of their own.
    let spares_calls = !id.policy().api_labels.is_empty() && !labels::may_lack_api_labels(node);
    let is_successor = refresh.context.index.is_successor(node);
    let need = Need {
        detail: if spares_calls {
            Detail::Addresses
        } else {
            Detail::Identity
        },
        max_age: if is_successor { FRESH } else { SHARED_FOR },
    };
    Some(refresh.inventory.look_up(id, need).await)
}

/// An error holds the name of a Node to try again, and the cause.
async fn complete(
    refresh: &Refresh,
    events: &Events,
    (node, answer): (Arc<NodeRecord>, Option<Answer>),
) -> Result<(), (Arc<str>, String)> {
    let machine_labels = &refresh.context.machine_labels;
    let (sighting, mut failure) = match answer {
        Some(Answer::Seen(sighting)) => (Some(sighting), None),
        Some(Answer::Failed(error)) => (None, Some(error.to_string())),
        Some(Answer::Missing) if node.age() < VISIBLE_WITHIN => (
            None,
            Some("the account doesn't show the machine yet".into()),
        ),
        Some(Answer::Missing) | None => (None, None),
    };
    if let Some(seen) = sighting.as_ref().filter(|_| machine_labels.covers(&node)) {
        events.record_all(&node, &machine_labels.learn(&node, seen));
    }
    let plan = |node: &NodeRecord| {
        let seen = sighting
            .as_ref()
            .filter(|_| labels::may_lack_api_labels(node));
        let extras = seen.and_then(|seen| labels::missing_extras(node, &seen.machine));
        machine_labels.add_to(extras.or_else(|| missing_twins(refresh, node)), node)
    };
    match Box::pin(refresh.cluster.amend_node(&node, plan)).await {
        Ok(written) if written.labels != node.labels => {
            tracing::info!(node = &*node.name, "completed the Node's labels");
        }
        Ok(_) | Err(ClusterError::Gone) => {}
        Err(error) => failure = Some(error.to_string()),
    }
    failure.map_or(Ok(()), |cause| Err((node.name.clone(), cause)))
}
