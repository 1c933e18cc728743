//! One account's Nodes: tainting the stopped and deleting the gone.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use kubemoor_model::{
    CloudError, Detail, ErrorClass, Evidence, Power, ProviderId, STUCK_AFTER, Verdict,
};
use tokio::time::Instant;

use super::{
    Lifecycle,
    effects::WRITERS,
    plan::{self, AccountCheck, Decision, DeletionInput},
};
use crate::{
    accounts::{AccountId, Answer, Inventory, Need, Owner},
    cluster::NodeRecord,
};

/// How many machines are verified between two checks of the account. Deletions follow each batch,
/// so no evidence is older than one batch.
const BATCH: usize = 100;
/// How long a Node that we decided to keep, or could not place, is left before we ask again.
const REST: Duration = Duration::from_secs(30);
const LOG_FAILURE_EVERY: Duration = Duration::from_secs(60);

type Nodes = Vec<Arc<NodeRecord>>;

pub(crate) struct Monitor {
    lifecycle: Arc<Lifecycle>,
    account_id: AccountId,
    inventory: Arc<Inventory>,
    /// By UID, the Nodes that are not Ready and whose machine a direct read has called gone.
    suspects: HashMap<Arc<str>, Suspicion>,
    /// By UID, when this account last failed to show the machine of an unproven, Ready Node.
    unplaced: HashMap<Arc<str>, Instant>,
    /// By UID, since when the machine of a Node that is not Ready could not be read.
    unreadable: HashMap<Arc<str>, Instant>,
    failure_logged: Option<Instant>,
}

struct Suspicion {
    since: Instant,
    /// When it was last kept although the grace period was over.
    kept: Option<Instant>,
}

impl Monitor {
    pub(crate) fn new(
        lifecycle: Arc<Lifecycle>,
        account_id: AccountId,
        inventory: Arc<Inventory>,
    ) -> Self {
        let (suspects, unplaced, unreadable) = Default::default();
        Self {
            lifecycle,
            account_id,
            inventory,
            suspects,
            unplaced,
            unreadable,
            failure_logged: None,
        }
    }

    pub(crate) async fn run(mut self) {
        loop {
            self.pass().await;
            tokio::time::sleep(self.lifecycle.settings.monitor_period).await;
        }
    }

    /// The two passes that a deletion takes.
    pub(crate) async fn dry_run(mut self) {
        self.pass().await;
        self.pass().await;
    }

    async fn pass(&mut self) {
        let lifecycle = self.lifecycle.clone();
        let context = &lifecycle.context;
        let (mut unready, mut unproven) = (Nodes::new(), Nodes::new());
        for node in context.nodes_in_focus() {
            let owner = context.accounts.owner(&node);
            if !owner.candidates().contains(&self.account_id) || context.joining.contains(&node) {
                continue;
            }
            if node.ready {
                lifecycle
                    .unmark_stopped(&node, self.out_of_service(), false)
                    .await;
            } else if !node.deleting {
                unready.push(node.clone());
            }
            if node.ready && matches!(owner, Owner::Unproven(_)) {
                unproven.push(node);
            }
        }
        self.suspects = carry_over(std::mem::take(&mut self.suspects), &unready);
        self.unreadable = carry_over(std::mem::take(&mut self.unreadable), &unready);
        self.unplaced = carry_over(std::mem::take(&mut self.unplaced), &unproven);
        self.place(unproven).await;

        let (suspected, watched): (Nodes, Nodes) = unready
            .into_iter()
            .partition(|node| self.suspects.contains_key(&node.uid));
        let mut doubtful: Nodes = suspected
            .into_iter()
            .filter(|node| self.is_due(node))
            .collect();
        doubtful.extend(self.survey(watched).await);
        for batch in doubtful.chunks(BATCH) {
            self.verify(batch).await;
        }
        let kept = self
            .suspects
            .values()
            .filter(|suspicion| suspicion.kept.is_some())
            .count();
        context
            .metrics
            .set_withheld_deletions(&self.inventory.account.name, kept);
    }

    /// Finds out which of the Ready Nodes whose provider ID names no account are in this one.
    async fn place(&mut self, mut nodes: Nodes) {
        // A new machine may not be visible yet. An old one is probably in someone else's account.
        let is_new = |node: &NodeRecord| node.age() < REST * 2;
        let is_rested = |at: &Instant| at.elapsed() > REST * 10;
        nodes.retain(|node| is_new(node) || self.unplaced.get(&node.uid).is_none_or(is_rested));
        for (node, answer) in self.look_up(nodes, REST).await {
            if matches!(answer, Answer::Missing) {
                self.unplaced.insert(node.uid.clone(), Instant::now());
            }
        }
    }

    /// Taints the Nodes whose machine is stopped. Returns those that call for a direct read: their
    /// machine did not show, or seems to have started again.
    async fn survey(&mut self, nodes: Nodes) -> Nodes {
        let period = self.lifecycle.settings.monitor_period;
        let out_of_service = self.out_of_service();
        let skipped = self.inventory.policy().skipped_power_reads;
        let max_age = plan::tolerated_age(period, nodes.len(), skipped);
        let (mut stopped, mut missing) = (Nodes::new(), Nodes::new());
        let has_started =
            |node: &NodeRecord| plan::unmark_stopped(node, out_of_service, true).is_some();
        for (node, answer) in self.look_up(nodes, max_age).await {
            if matches!(answer, Answer::Seen(_)) {
                self.unreadable.remove(&node.uid);
            }
            match answer {
                Answer::Seen(sighting) if sighting.power == Power::Stopped => stopped.push(node),
                Answer::Seen(_) if has_started(&node) => missing.push(node),
                Answer::Seen(_) => {}
                Answer::Failed(error) if error.class != ErrorClass::NotFound => {
                    self.note_failure(&node, &error)
                }
                Answer::Missing | Answer::Failed(_) => missing.push(node),
            }
        }
        // The taint can detach volumes, so an old sighting isn't enough.
        stopped.retain(|node| plan::mark_stopped(node, out_of_service).is_some());
        let answers = self.look_up(stopped, period / 2).await;
        let lifecycle = &self.lifecycle;
        let taint = |(node, answer): (Arc<NodeRecord>, Answer)| async move {
            if matches!(answer, Answer::Seen(sighting) if sighting.power == Power::Stopped) {
                lifecycle.mark_stopped(&node, out_of_service).await;
            }
        };
        stream::iter(answers)
            .for_each_concurrent(WRITERS, taint)
            .await;
        missing
    }

    /// Looks the machines up, and records this account on each Node that needs the record.
    async fn look_up(&self, nodes: Nodes, max_age: Duration) -> Vec<(Arc<NodeRecord>, Answer)> {
        let need = Need {
            detail: Detail::Power,
            max_age,
        };
        let answers = self
            .inventory
            .look_up_all(&provider_ids(&nodes), need)
            .await;
        let answers: Vec<_> = nodes.into_iter().zip(answers).collect();
        let record = |(node, answer): (Arc<NodeRecord>, Answer)| async move {
            if let Answer::Seen(sighting) = answer
                && let Some(account) = &sighting.account
            {
                self.lifecycle
                    .amend(&node, |node| plan::record_account(node, account))
                    .await;
            }
        };
        stream::iter(answers.clone())
            .for_each_concurrent(WRITERS, record)
            .await;
        answers
    }

    fn out_of_service(&self) -> bool {
        self.inventory.policy().out_of_service_taint
    }

    fn is_due(&self, node: &NodeRecord) -> bool {
        let settings = &self.lifecycle.settings;
        let rest = REST.min(settings.monitor_period.saturating_mul(6));
        self.suspects
            .get(&node.uid)
            .is_some_and(|Suspicion { since, kept }| {
                since.elapsed() >= settings.deletion_grace
                    && node.age() >= self.inventory.account.machines.youngest_deletable()
                    && kept.is_none_or(|at| at.elapsed() >= rest)
            })
    }

    /// Asks directly. A first "gone" starts the grace period, and a second leads to a decision.
    async fn verify(&mut self, nodes: &[Arc<NodeRecord>]) {
        let mut check = None;
        if nodes
            .iter()
            .any(|node| self.suspects.contains_key(&node.uid))
        {
            check = Some(
                self.lifecycle
                    .check_account(self.account_id, &self.inventory)
                    .await,
            );
        }
        let identity = self.inventory.identity();
        let verdicts = self.inventory.verify(&provider_ids(nodes)).await;
        let mut confirmed = Vec::new();
        for (node, verdict) in nodes.iter().zip(verdicts) {
            if !matches!(verdict, Verdict::Unknown(_)) {
                self.unreadable.remove(&node.uid);
            }
            match (verdict, self.suspects.get(&node.uid)) {
                (Verdict::Gone(evidence), Some(first)) => {
                    confirmed.push((node.clone(), evidence, first.since.elapsed()));
                }
                (Verdict::Gone(Evidence { statement, .. }), None) => {
                    let grace = self.lifecycle.settings.deletion_grace;
                    tracing::info!(
                        node = &*node.name,
                        statement,
                        ?grace,
                        "the machine seems gone; asking again after the grace period"
                    );
                    self.suspects.insert(
                        node.uid.clone(),
                        Suspicion {
                            since: Instant::now(),
                            kept: None,
                        },
                    );
                }
                (Verdict::Running, _) => {
                    self.suspects.remove(&node.uid);
                    (self
                        .lifecycle
                        .unmark_stopped(node, self.out_of_service(), true))
                    .await;
                }
                (Verdict::Stopped, _) => {
                    self.suspects.remove(&node.uid);
                    self.lifecycle
                        .mark_stopped(node, self.out_of_service())
                        .await;
                }
                (Verdict::Unknown(error), _) => self.note_failure(node, &error),
            }
        }
        let Some(mut check) = check.filter(|_| !confirmed.is_empty()) else {
            return;
        };
        // The account must be the right one on both sides of the read. Otherwise a "gone" from the
        // wrong one could meet a check made just after the mistake was put right.
        if check.is_sound() {
            check = self
                .lifecycle
                .check_account(self.account_id, &self.inventory)
                .await;
        }
        if self.inventory.identity() == identity {
            self.judge(confirmed, &check).await;
        }
    }

    async fn judge(
        &mut self,
        confirmed: Vec<(Arc<NodeRecord>, Evidence, Duration)>,
        check: &AccountCheck,
    ) {
        let lifecycle = &*self.lifecycle;
        let account = (self.account_id, self.inventory.account.name.as_str());
        if let Err(doubt) = check.trust(account.1) {
            tracing::error!(nodes = confirmed.len(), "deleting nothing: {doubt}");
        }
        let decide = |(node, evidence, apart): (Arc<NodeRecord>, Evidence, Duration)| async move {
            let node = lifecycle.context.index.latest(&node)?;
            let owner = &lifecycle.context.accounts.owner(&node);
            match plan::decide(
                &node,
                &DeletionInput {
                    owner,
                    account,
                    evidence: &evidence,
                    apart,
                    check,
                },
            ) {
                Decision::Delete(why) => lifecycle.delete(&node, why).await,
                Decision::Keep(why) => {
                    lifecycle.events.record(&node, why);
                    return Some(node.uid.clone());
                }
                Decision::Dismiss => {}
            }
            None
        };
        let kept: Vec<_> = stream::iter(confirmed)
            .map(decide)
            .buffer_unordered(WRITERS)
            .collect()
            .await;
        for uid in kept.into_iter().flatten() {
            self.suspects
                .entry(uid)
                .and_modify(|suspicion| suspicion.kept = Some(Instant::now()));
        }
    }

    fn note_failure(&mut self, node: &NodeRecord, error: &CloudError) {
        let since = self
            .unreadable
            .entry(node.uid.clone())
            .or_insert_with(Instant::now);
        if since.elapsed() >= STUCK_AFTER {
            self.lifecycle.report_unreadable(node, error);
        }
        if self
            .failure_logged
            .is_none_or(|at| at.elapsed() > LOG_FAILURE_EVERY)
        {
            self.failure_logged = Some(Instant::now());
            let account = &self.inventory.account.name;
            tracing::warn!(account, %error, "cannot tell whether machines exist; their Nodes are kept");
        }
    }
}

/// One for each of `nodes`: an account's candidates all have one.
fn provider_ids(nodes: &[Arc<NodeRecord>]) -> Vec<ProviderId> {
    nodes
        .iter()
        .filter_map(|node| node.provider_id.clone())
        .collect()
}

/// What `known` says of `nodes`, and of no others.
pub(super) fn carry_over<T>(
    mut known: HashMap<Arc<str>, T>,
    nodes: &[Arc<NodeRecord>],
) -> HashMap<Arc<str>, T> {
    nodes
        .iter()
        .filter_map(|node| known.remove_entry(&node.uid))
        .collect()
}
