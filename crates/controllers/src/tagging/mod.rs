//! The tagging controller: a machine has the operator's tags for as long as it has a Node.

mod plan;
mod round;

use std::{sync::Arc, time::Duration};

use kubemoor_model::{Permit, TagEdit, Tags};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};

use self::{
    plan::{Backlog, Job},
    round::Tagging,
};
use crate::{
    cluster::{Cluster, Recorder},
    run::{Context, resume_panic},
};

/// How long a job waits for company.
const GATHER: Duration = Duration::from_millis(200);
/// Labels are written at the end of a round, so this bounds what a restart does again.
const LARGEST_ROUND: usize = 500;

/// Which tags machines get, and how fast.
#[derive(Clone, Debug)]
pub struct TaggingSettings {
    /// The tags.
    pub tags: Tags,
    /// How many Nodes are labelled at once, if the operator said.
    pub concurrent_syncs: Option<usize>,
    /// The most Nodes in one go, if the operator said.
    pub burst: Option<usize>,
    /// The least time that each Node takes, on average.
    pub pace: Duration,
}

/// Each account has a loop of its own, so that none holds up another.
pub(crate) fn start(
    context: &Arc<Context>,
    cluster: &Cluster,
    permit: &Permit,
    settings: &TaggingSettings,
    tasks: &mut JoinSet<()>,
) {
    for tagging in Tagging::of_accounts(context, cluster, settings) {
        tasks.spawn(run(context.clone(), Arc::new(tagging), permit.clone()));
    }
}

/// One round at a time, so a removal never overtakes the tagging of a Node that came back.
async fn run(context: Arc<Context>, tagging: Arc<Tagging>, permit: Permit) {
    let changes = context.index.subscribe();
    let TaggingSettings { burst, pace, .. } = tagging.settings;
    let most = burst.unwrap_or(LARGEST_ROUND).min(LARGEST_ROUND);
    let (mut backlog, mut round) = (Backlog::default(), JoinSet::<Vec<Job>>::new());
    loop {
        let due = backlog.next_due().filter(|_| round.is_empty());
        tokio::select! {
            names = changes.next() => {
                for name in names {
                    let node = context.index.get(&name);
                    backlog.notice(&name, node, &tagging.checksum, Instant::now());
                }
            }
            Some(finished) = round.join_next() => {
                for job in resume_panic(finished).unwrap_or_default() {
                    backlog.retry(job, Instant::now());
                }
            }
            () = sleep_until(due.unwrap_or_else(Instant::now) + GATHER), if due.is_some() => {
                let jobs = tagging.still_wanted(backlog.take(most, Instant::now()));
                let rest = sleep(pace.saturating_mul(jobs.len().try_into().unwrap_or(u32::MAX)));
                let (tagging, permit) = (tagging.clone(), permit.clone());
                round.spawn(async move { tokio::join!(tagging.work(jobs, &permit), rest).0 });
            }
        }
    }
}

/// What the controller would do. No Node of a dry run is deleted while its machine exists.
pub(crate) async fn dry_run(
    context: &Arc<Context>,
    cluster: &Cluster,
    recorder: &Recorder,
    settings: &TaggingSettings,
    max_age: Duration,
) {
    for tagging in Tagging::of_accounts(context, cluster, settings) {
        let nodes = context.nodes_in_focus().into_iter();
        let jobs = nodes.map(|node| Job::new(node, TagEdit::Add, Instant::now()));
        let jobs = tagging.still_wanted(jobs.collect());
        let (sighted, _) = tagging.sight(jobs, max_age).await;
        for job in sighted {
            (tagging.change(&job).into_iter()).for_each(|change| recorder.change(change));
            // A write to the copy can't fail.
            let _ = tagging.label(&job.node).await;
        }
    }
}
