//! One round of jobs in one account: find the machines, edit their tags, label the Nodes.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use kubemoor_model::{
    Change, CloudError, Detail, ErrorClass, EventReason, Permit, ProviderId, STUCK_AFTER, TagEdit,
    Tagger,
};

use super::{
    TaggingSettings,
    plan::{self, Job},
};
use crate::{
    accounts::{AccountId, Answer, Inventory, Need},
    cluster::{Cluster, ClusterError, Events, NodePatch, NodeRecord},
    keys::TAGGED_LABEL,
    run::{Context, DEFAULT_WRITERS},
};

/// A sighting only has to show whose the machine is, so initialisation's will do.
const SHARED_FOR: Duration = Duration::from_secs(60);

const NOT_OURS: &str = "its machine is not tagged: it has neither the Node's name nor the \
                        cluster's tag, so it may be someone else's";

/// The tagging of one account's machines.
pub(super) struct Tagging {
    pub(super) settings: TaggingSettings,
    pub(super) checksum: String,
    context: Arc<Context>,
    cluster: Cluster,
    events: Events,
    account_id: AccountId,
    inventory: Arc<Inventory>,
    tagger: Arc<dyn Tagger>,
}

impl Tagging {
    /// One for each account that can tag.
    pub(super) fn of_accounts(
        context: &Arc<Context>,
        cluster: &Cluster,
        settings: &TaggingSettings,
    ) -> Vec<Self> {
        let of_account = |(account_id, inventory): (AccountId, &Arc<Inventory>)| {
            Some(Self {
                tagger: inventory.account.tagger.clone()?,
                settings: settings.clone(),
                checksum: plan::checksum(&settings.tags),
                context: context.clone(),
                cluster: cluster.clone(),
                events: Events::new(cluster.clone(), "tagging-controller"),
                account_id,
                inventory: inventory.clone(),
            })
        };
        context.accounts.iter().filter_map(of_account).collect()
    }

    /// Those of `jobs` that the cluster, as it is now, asks of this account. Each has a provider ID.
    pub(super) fn still_wanted(&self, jobs: Vec<Job>) -> Vec<Job> {
        let index = &self.context.index;
        let machine = |node: &NodeRecord| node.provider_id.as_ref().map(ProviderId::key);
        let mut in_use = HashSet::new();
        if jobs.iter().any(|job| job.edit == TagEdit::Remove) {
            in_use.extend(index.snapshot().iter().filter_map(|node| machine(node)));
        }
        let wanted = |mut job: Job| {
            let is_done = match job.edit {
                TagEdit::Add => {
                    job.node = index.latest(&job.node)?;
                    plan::is_tagged(&job.node, &self.checksum)
                }
                TagEdit::Remove => in_use.contains(&machine(&job.node)?),
            };
            let owner = self.context.accounts.owner(&job.node);
            self.tagger.resource(job.node.provider_id.as_ref()?)?;
            (!is_done && owner.candidates().contains(&self.account_id)).then_some(job)
        };
        jobs.into_iter().filter_map(wanted).collect()
    }

    /// The jobs whose machines this account shows, and those to ask about again.
    pub(super) async fn sight(&self, jobs: Vec<Job>, max_age: Duration) -> (Vec<Job>, Vec<Job>) {
        let (ids, detail) = (provider_ids(&jobs), Detail::Power);
        let need = Need { detail, max_age };
        let answers = self.inventory.look_up_all(&ids, need).await;
        let (mut sighted, mut later, mut failure) = (Vec::new(), Vec::new(), None);
        let mut misnamed = Vec::new();
        for (job, answer) in jobs.into_iter().zip(answers) {
            match (answer, job.edit) {
                (Answer::Seen(seen), _) if seen.machine.bears_name(&job.node.name) => {
                    sighted.push(job)
                }
                (Answer::Seen(_), _) => misnamed.push(job),
                (Answer::Missing, TagEdit::Remove) => {}
                // A new machine may not be visible yet.
                (Answer::Missing, TagEdit::Add) => later.push(job),
                (Answer::Failed(error), edit) => {
                    if edit == TagEdit::Add && job.since.elapsed() >= STUCK_AFTER {
                        let why = format!("cannot read its machine: {error}");
                        (self.events).record(&job.node, EventReason::TaggingFailed.because(why));
                    }
                    failure = Some(error);
                    later.push(job);
                }
            }
        }
        // A Node can name any machine of the account, and tags may carry rights.
        if !misnamed.is_empty() {
            match self.tagger.are_the_clusters(&provider_ids(&misnamed)).await {
                Ok(marks) => {
                    for (job, is_ours) in misnamed.into_iter().zip(marks) {
                        match (is_ours, job.edit) {
                            (true, _) => sighted.push(job),
                            (false, TagEdit::Remove) => {}
                            (false, TagEdit::Add) => {
                                self.events.record(
                                    &job.node,
                                    EventReason::TaggingFailed.because(NOT_OURS),
                                );
                                later.push(job);
                            }
                        }
                    }
                }
                Err(error) => {
                    failure = Some(error);
                    later.extend(misnamed);
                }
            }
        }
        if let Some(error) = failure {
            tracing::warn!(%error, "cannot read some machines, so their tags wait");
        }
        // The read took time, and may have told that a Node's recorded account is another.
        (self.still_wanted(sighted), later)
    }

    /// Returns the jobs to try again.
    pub(super) async fn work(&self, jobs: Vec<Job>, permit: &Permit) -> Vec<Job> {
        let (sighted, mut later) = self.sight(jobs, SHARED_FOR).await;
        let (adding, removing): (Vec<Job>, Vec<Job>) = sighted
            .into_iter()
            .partition(|job| job.edit == TagEdit::Add);
        let writers = self.settings.concurrent_syncs.unwrap_or(DEFAULT_WRITERS);
        for (edit, jobs) in [(TagEdit::Add, adding), (TagEdit::Remove, removing)] {
            let (ids, tags) = (provider_ids(&jobs), &self.settings.tags);
            let outcomes = self.tagger.edit(edit, &ids, tags, permit).await;
            let endings: Vec<_> = (jobs.into_iter().zip(outcomes))
                .map(|(job, outcome)| self.conclude(job, outcome))
                .collect();
            let failed: Vec<_> = stream::iter(endings)
                .buffer_unordered(writers)
                .collect()
                .await;
            later.extend(failed.into_iter().flatten());
        }
        later
    }

    pub(super) fn change(&self, job: &Job) -> Option<Change> {
        let resource = self.tagger.resource(job.node.provider_id.as_ref()?)?;
        Some(job.change(resource, &self.settings.tags))
    }

    pub(super) async fn label(&self, node: &NodeRecord) -> Result<(), ClusterError> {
        let patch = |node: &NodeRecord| {
            let is_wanted = !node.is_unmanaged() && !plan::is_tagged(node, &self.checksum);
            let label = NodePatch::labels(is_wanted.then_some((TAGGED_LABEL, &*self.checksum)))?;
            Some(label.because("the label records which tags its machine got"))
        };
        match self.cluster.amend_node(node, patch).await {
            Ok(_) | Err(ClusterError::Gone) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Follows up the cloud's answer. Returns the job if it is to be tried again.
    async fn conclude(&self, job: Job, outcome: Result<(), CloudError>) -> Option<Job> {
        if outcome.is_ok() {
            tracing::info!("{}", self.change(&job)?);
        }
        let trouble = match (job.edit, outcome) {
            (TagEdit::Add, Ok(())) => {
                let error = self.label(&job.node).await.err()?;
                format!("its machine is tagged, but the label that says so is not set: {error}")
            }
            (TagEdit::Add, Err(error)) if error.is_ordinary_wait(job.since.elapsed()) => {
                return Some(job);
            }
            (TagEdit::Add, Err(error)) => format!("cannot tag its machine: {error}"),
            (TagEdit::Remove, Ok(())) => return None,
            (TagEdit::Remove, Err(error)) if error.class == ErrorClass::NotFound => return None,
            (TagEdit::Remove, Err(error)) => {
                let node = &*job.node.name;
                tracing::warn!(node, %error, "cannot untag the machine of a deleted Node");
                // Upstream's documented policy lacks the right, so a denial is no passing fault.
                let lasts = matches!(error.class, ErrorClass::Denied | ErrorClass::Invalid);
                return (!lasts).then_some(job);
            }
        };
        let event = EventReason::TaggingFailed.because(trouble);
        self.events.record(&job.node, event);
        Some(job)
    }
}

fn provider_ids(jobs: &[Job]) -> Vec<ProviderId> {
    jobs.iter()
        .filter_map(|job| job.node.provider_id.clone())
        .collect()
}
