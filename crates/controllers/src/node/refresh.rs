//! The slow pass over one account's initialised Nodes: addresses, labels, and machines that were replaced.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::{StreamExt, future::join_all, stream};
use jiff::SignedDuration;
use kubemoor_model::{Detail, Event, EventReason, ProviderId, Sighting};

use super::{
    InitError, jittered,
    labeller::Labeller,
    plan::{self, Writer},
};
use crate::{
    accounts::{AccountId, Answer, Inventory, Need},
    cluster::{Cluster, Events, NodeRecord},
    run::{Context, DEFAULT_WRITERS},
};

/// The API server's clock and the cloud's may differ by this much.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(2);
const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(30);
/// The longest that a pass gives way to joining Nodes.
const YIELD_AT_MOST: Duration = Duration::from_secs(60);

pub(crate) struct Refresh {
    pub(crate) context: Arc<Context>,
    pub(crate) cluster: Cluster,
    pub(crate) account_id: AccountId,
    pub(crate) inventory: Arc<Inventory>,
    pub(crate) period: Duration,
    /// How many Nodes' addresses may be written at once. `None` leaves addresses alone.
    pub(crate) address_writers: Option<usize>,
}

/// By Node UID, which machine of those that had its provider ID was seen first.
type Incarnations = HashMap<Arc<str>, String>;

impl Refresh {
    pub(crate) async fn run(self) {
        // The labeller goes first, since its lookups then serve the first pass as well.
        let events = Events::new(self.cluster.clone(), "cloud-node-controller");
        let mut labeller = Labeller::new(&self, &events);
        labeller.pass().await;
        tokio::join!(labeller.follow(), self.repeat(&events));
    }

    async fn repeat(&self, events: &Events) {
        let mut incarnations = Incarnations::new();
        loop {
            let _ = tokio::time::timeout(YIELD_AT_MOST, self.yield_to_joining_nodes()).await;
            let complete = self.pass(events, &mut incarnations).await;
            let pause = if complete {
                self.period
            } else {
                self.period.min(RETRY_AFTER_FAILURE)
            };
            tokio::time::sleep(jittered(pause)).await;
        }
    }

    pub(crate) async fn dry_run(self) {
        let events = Events::new(self.cluster.clone(), "cloud-node-controller");
        Labeller::new(&self, &events).pass().await;
        self.pass(&events, &mut Incarnations::new()).await;
    }

    async fn yield_to_joining_nodes(&self) {
        let Context { index, joining, .. } = &*self.context;
        while index
            .snapshot()
            .iter()
            .any(|node| joining.contains(node) && self.is_candidate(node))
        {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    pub(super) fn is_candidate(&self, node: &NodeRecord) -> bool {
        self.context
            .accounts
            .owner(node)
            .candidates()
            .contains(&self.account_id)
    }

    /// Returns whether every machine could be read.
    async fn pass(&self, events: &Events, incarnations: &mut Incarnations) -> bool {
        let mut nodes = self.context.nodes_in_focus();
        nodes.retain(|node| !node.is_uninitialized() && self.is_candidate(node));
        let keeps_addresses = self.address_writers.is_some()
            && !nodes.iter().all(|node| plan::agent_keeps_addresses(node));
        let detail = if keeps_addresses || self.context.machine_labels.follows_tags() {
            Detail::Addresses
        } else {
            Detail::Power
        };
        let need = Need {
            detail,
            max_age: self.period / 2,
        };
        let ids: Vec<_> = nodes
            .iter()
            .filter_map(|node| node.provider_id.as_ref())
            .collect();
        let answers = self.inventory.look_up_all(ids, need).await;

        let earlier = std::mem::take(incarnations);
        let (mut seen, mut missing, mut failure) = (Vec::new(), Vec::new(), None);
        for (node, answer) in nodes.into_iter().zip(answers) {
            let mut first = earlier.get(&node.uid).cloned();
            match answer {
                Answer::Seen(sighting) => {
                    first = first.or_else(|| sighting.incarnation.clone());
                    if is_successor(&node, &sighting, first.as_deref()) {
                        events.record(&node, replaced_under_same_id(&sighting.machine.provider_id));
                    }
                    seen.push((node.clone(), sighting));
                }
                Answer::Missing if node.ready => missing.push(node.clone()),
                Answer::Missing => {}
                Answer::Failed(error) => failure = Some(error),
            }
            incarnations.extend(first.map(|first| (node.uid.clone(), first)));
        }
        self.update_labels(events, &seen).await;
        if keeps_addresses {
            let update = |(node, sighting)| self.update_addresses(events, node, sighting);
            stream::iter(seen)
                .for_each_concurrent(self.address_writers, update)
                .await;
        }
        self.look_for_successors(events, &missing).await;
        if let Some(error) = &failure {
            let account = &self.inventory.account.name;
            tracing::warn!(account, %error, "some machines could not be read; their Nodes stay as they are");
        }
        failure.is_none()
    }

    async fn update_labels(&self, events: &Events, seen: &[(Arc<NodeRecord>, Arc<Sighting>)]) {
        let labels = &self.context.machine_labels;
        let mut updates = Vec::new();
        for (node, sighting) in seen.iter().filter(|(node, _)| labels.covers(node)) {
            events.record_all(node, &labels.learn(node, sighting));
            if labels.add_to(None, node).is_some() {
                updates.push(
                    self.cluster
                        .amend_node(node, |node| labels.add_to(None, node)),
                );
            }
        }
        let writers = self.address_writers.unwrap_or(DEFAULT_WRITERS);
        let mut outcomes = stream::iter(updates).buffer_unordered(writers);
        while let Some(outcome) = outcomes.next().await {
            match outcome {
                Ok(node) => tracing::info!(node = &*node.name, "updated the Node's labels"),
                Err(error) => tracing::warn!(%error, "cannot update a Node's labels"),
            }
        }
    }

    async fn update_addresses(
        &self,
        events: &Events,
        node: Arc<NodeRecord>,
        sighting: Arc<Sighting>,
    ) {
        let describe = |node: &NodeRecord| {
            // Someone may have put the taint back, and this sighting lacks the labels.
            if node.is_uninitialized() {
                return Ok(Vec::new());
            }
            let writer = Writer::Controller { account: None };
            plan::describe(node, &sighting.machine, writer).map_err(InitError::from)
        };
        match self.cluster.edit_node(&node, describe).await {
            Ok(written) if written.addresses != node.addresses => {
                tracing::info!(node = &*node.name, "the Node's addresses changed");
            }
            Ok(_) => {}
            Err(error) => {
                if let Some(event) = error.event(false) {
                    events.record(&node, event);
                }
            }
        }
    }

    /// A Node that is Ready without its machine may be run by a new machine with the same name.
    async fn look_for_successors(&self, events: &Events, nodes: &[Arc<NodeRecord>]) {
        let need = Need {
            detail: Detail::Power,
            max_age: self.period,
        };
        let searches: Vec<_> = nodes
            .iter()
            .map(|node| self.inventory.find_by_name(node, need))
            .collect();
        for (node, answer) in nodes.iter().zip(join_all(searches).await) {
            if let (Answer::Seen(sighting), Some(old)) = (answer, &node.provider_id)
                && !old.names_same_machine(&sighting.machine.provider_id)
            {
                let message = format!(
                    "The Node's machine {old} can't be seen, and {} now has its name. A provider ID \
                     can't be changed: delete the Node and restart the kubelet",
                    sighting.machine.provider_id
                );
                events.record(node, EventReason::MachineReplaced.because(message));
            }
        }
    }
}

/// Whether `sighting` is of a later machine than the one that registered `node`.
fn is_successor(node: &NodeRecord, sighting: &Sighting, first_seen: Option<&str>) -> bool {
    let changed = first_seen
        .zip(sighting.incarnation.as_deref())
        .is_some_and(|(first, now)| first != now);
    let made_later = sighting
        .created
        .zip(node.created)
        .is_some_and(|(machine, node)| machine.duration_since(node) > CLOCK_SKEW);
    changed || made_later
}

fn replaced_under_same_id(id: &ProviderId) -> Event {
    let message = format!(
        "The machine {id} was replaced under the same name after this Node registered, so the \
         Node's labels may describe the old one. To renew them, delete the Node and restart the kubelet"
    );
    EventReason::MachineReplaced.because(message)
}
