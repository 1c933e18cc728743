//! The controller's initialisation of Nodes that have no agent.

use std::{collections::HashSet, sync::Arc, time::Duration};

use backon::BackoffBuilder;
use futures::future::join_all;
use kubemoor_model::Detail;
use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::{Notify, Semaphore},
    time::Instant,
};

use super::{
    InitError, LONGEST_RETRY_DELAY,
    plan::{self, Leading, Writer},
    require_sighting, retry_delays,
};
use crate::{
    accounts::{Need, Owner},
    allowance::Allowance,
    cluster::{Changes, Cluster, Events, NodeRecord},
    node_tasks,
    run::Context,
};

/// A machine exists before its Node, so one listing serves all that join within this time.
const SHARED_FOR: Duration = Duration::from_secs(60);
/// A retry must not fail again on the same old facts.
const FRESH: Duration = Duration::from_millis(200);
/// A Node that has failed this often is probably no cloud machine, so it is asked about less.
const EAGER_ATTEMPTS: u32 = 12;
const SLOW_RETRY: Duration = Duration::from_secs(60);

/// The Nodes on their first attempt. Lifecycle leaves them be, or it would read them all again.
#[derive(Default)]
pub(crate) struct Joining(Mutex<HashSet<Arc<str>>>);

impl Joining {
    pub(crate) fn contains(&self, node: &NodeRecord) -> bool {
        self.names().contains(&node.name)
    }

    fn names(&self) -> MutexGuard<'_, HashSet<Arc<str>>> {
        self.0.lock()
    }
}

pub(crate) struct Initialiser {
    context: Arc<Context>,
    cluster: Cluster,
    events: Events,
    writers: Semaphore,
}

impl Initialiser {
    pub(crate) fn new(context: Arc<Context>, cluster: Cluster, writers: usize) -> Arc<Self> {
        let events = Events::new(cluster.clone(), "cloud-node-controller");
        Arc::new(Self {
            context,
            cluster,
            events,
            writers: Semaphore::new(writers),
        })
    }

    /// Counts the waiting Nodes as joining at once, before the returned future is polled. Lifecycle
    /// may start first on another thread, and its writes to them would conflict with ours.
    pub(crate) fn run(self: Arc<Self>) -> impl Future<Output = ()> {
        let changes = self.context.index.subscribe();
        for node in self.context.index.snapshot() {
            if self.needs_init(&node.name).is_some() {
                self.context.joining.names().insert(node.name.clone());
            }
        }
        self.follow(changes)
    }

    async fn follow(self: Arc<Self>, changes: Arc<Changes>) {
        let has_work = |name: &Arc<str>| {
            let has_work = self.needs_init(name).is_some();
            match has_work {
                true => self.context.joining.names().insert(name.clone()),
                false => self.context.joining.names().remove(name),
            };
            has_work
        };
        let work = |name, changed| self.clone().retry_until_done(name, changed);
        node_tasks::follow(&changes, has_work, work).await;
    }

    /// One attempt on each Node that needs something.
    pub(crate) async fn dry_run(&self, max_age: Duration) {
        let nodes: Vec<_> = self
            .context
            .nodes_in_focus()
            .iter()
            .filter_map(|node| self.needs_init(&node.name))
            .collect();
        let attempts: Vec<_> = nodes
            .iter()
            .map(|node| self.attempt(node, max_age))
            .collect();
        for (node, outcome) in nodes.iter().zip(join_all(attempts).await) {
            if let Some(event) = outcome
                .err()
                .and_then(|error| error.event(node.is_uninitialized()))
            {
                self.events.record(node, event);
            }
        }
    }

    /// The Node of that name, if there is something to do for it.
    fn needs_init(&self, name: &str) -> Option<Arc<NodeRecord>> {
        let node = self.context.index.get(name)?;
        let wants = node.is_uninitialized() || plan::align_twins(&node, Leading::Beta).is_some();
        (wants && !matches!(self.context.accounts.owner(&node), Owner::Foreign(_))).then_some(node)
    }

    async fn retry_until_done(self: Arc<Self>, name: Arc<str>, changed: Arc<Notify>) {
        let (mut delays, mut failures) = (retry_delays().build(), 0);
        let (mut allowance, began) = (Allowance::default(), Instant::now());
        while let Some(node) = self.needs_init(&name) {
            let may_share = failures == 0 && !self.context.index.is_successor(&node);
            let max_age = if may_share { SHARED_FOR } else { FRESH };
            let outcome = self.attempt(&node, max_age).await;
            self.context.joining.names().remove(&name);
            let Err(error) = outcome else { break };
            failures += 1;
            self.context.metrics.node_queue.retried();
            // A new machine may not be visible yet, and old facts may have caused the first failure.
            if failures > 1
                && !matches!(&error, InitError::Cloud(it) if it.is_ordinary_wait(began.elapsed()))
                && let Some(event) = error.event(node.is_uninitialized())
            {
                self.events.record(&node, event);
            }
            let pause = match error {
                InitError::NoMachine(_) if failures > EAGER_ATTEMPTS => SLOW_RETRY,
                _ => delays.next().unwrap_or(LONGEST_RETRY_DELAY),
            };
            let unchanged = || {
                self.context
                    .index
                    .get(&name)
                    .is_some_and(|now| same_question(&node, &now))
            };
            let due = Instant::now() + pause;
            while unchanged()
                && tokio::time::timeout_at(due, changed.notified())
                    .await
                    .is_ok()
            {}
            let now = Instant::now();
            let is_early = now < due && self.context.index.latest(&node).is_some();
            if is_early && let Err(later) = allowance.spend(now) {
                tokio::time::sleep_until(later.min(due)).await;
            }
        }
        self.context.joining.names().remove(&name);
    }

    async fn attempt(&self, node: &NodeRecord, max_age: Duration) -> Result<(), InitError> {
        let queued = self.context.metrics.node_queue.enqueue();
        let accounts = &self.context.accounts;
        let need = Need {
            detail: Detail::Identity,
            max_age,
        };
        let answer = match &node.provider_id {
            _ if node.is_unmanaged() || !node.is_uninitialized() => None,
            Some(id) => Some(
                accounts
                    .locate(id, accounts.owner(node).candidates(), need)
                    .await,
            ),
            None => Some(Box::pin(accounts.locate_by_name(node, need)).await),
        };
        let sighting = answer
            .map(|answer| require_sighting(node, answer))
            .transpose()?;
        let _turn = self.writers.acquire().await;
        let _working = queued.start();
        let plan = |node: &NodeRecord| match &sighting {
            Some(seen) => {
                let writer = Writer::Controller {
                    account: seen.account.as_deref(),
                };
                let mut edits = plan::describe(node, &seen.machine, writer)?;
                // The write that lifts the taint comes last, and no pod may see other labels.
                if node.is_uninitialized() && !node.is_unmanaged() {
                    let labels = &self.context.machine_labels;
                    labels.learn(node, seen);
                    let last = labels.add_to(edits.pop(), node);
                    edits.extend(last);
                }
                Ok::<_, InitError>(edits)
            }
            None if node.is_unmanaged() => Ok(plan::release(node).into_iter().collect()),
            None => Ok(plan::align_twins(node, Leading::Beta).into_iter().collect()),
        };
        // Boxed, so that thousands of waiting tasks don't each carry room for a request.
        let written = Box::pin(self.cluster.edit_node(node, plan)).await?;
        if node.is_uninitialized() && !written.is_uninitialized() {
            self.context.metrics.node_initialised(node.age());
            match &written.provider_id {
                Some(id) if sighting.is_some() => {
                    tracing::info!(node = &*node.name, provider_id = %id, "initialised the Node");
                }
                _ => tracing::info!(node = &*node.name, "lifted the taint of an unmanaged Node"),
            }
        }
        Ok(())
    }
}

/// Whether an attempt on `now` would ask the cloud, and plan, as the one on `before` did.
fn same_question(before: &NodeRecord, now: &NodeRecord) -> bool {
    before.uid == now.uid
        && before.provider_id == now.provider_id
        && before.labels == now.labels
        && before.annotations == now.annotations
        && before.is_uninitialized() == now.is_uninitialized()
}
