//! The allocator's loop. Decisions are made in turn; reads and writes run beside them.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use ipnet::IpNet;
use kubemoor_model::{CloudError, ErrorClass, Event, PodRange};
use tokio::{
    sync::Semaphore,
    task::JoinSet,
    time::{Instant, sleep_until},
};
use tracing::instrument::WithSubscriber;

use super::{
    IpamSettings,
    deference::Deference,
    plan::{self, Allocator},
    write,
};
use crate::{
    accounts::{AccountId, Owner},
    cluster::{Cluster, ClusterError, Events, NodeRecord, Recorder},
    keys::NETWORK_UNAVAILABLE,
    preview::Unknown,
    run::{Context, DEFAULT_WRITERS, resume_panic},
    scope_worker::retry_delay,
};

/// A pass looks at every Node, so while Nodes keep changing, passes are spaced out.
const BETWEEN_PASSES: Duration = Duration::from_millis(100);
/// Keeps the Events about lasting states from expiring.
const IDLE_PASS: Duration = Duration::from_secs(300);
const DEFAULT_SIZE: PodRange = PodRange::Sized { v4: None, v6: None };

/// Where the work on a Node stands.
#[derive(Default)]
struct Progress {
    /// What the cloud said, until it is acted on.
    range: Option<PodRange>,
    busy: bool,
    /// The Node has pod CIDRs that its cloud does not route, and those never change.
    left_alone: bool,
    failures: u32,
    retry: Option<Instant>,
}

impl Progress {
    fn back_off(&mut self) {
        self.busy = false;
        self.failures += 1;
        self.retry = Some(Instant::now() + retry_delay(self.failures));
    }
}

/// Who decides a Node's blocks.
enum Decider {
    Flags,
    Cloud(AccountId),
}

/// The end of a task.
enum Done {
    Read(
        AccountId,
        Vec<(Arc<NodeRecord>, Result<PodRange, CloudError>)>,
    ),
    Wrote(Arc<NodeRecord>, Result<(), ClusterError>),
}

struct Ipam {
    context: Arc<Context>,
    cluster: Cluster,
    events: Events,
    asks_cloud: bool,
    deference: Option<Deference>,
    /// Then `NetworkUnavailable` is the route controller's alone, or the two could take turns.
    routes_run: bool,
    /// By Node UID.
    progress: HashMap<Arc<str>, Progress>,
    /// The accounts that are being read. Nodes that come meanwhile share the next read.
    reading: HashSet<AccountId>,
    /// The pod CIDRs that the last pass saw.
    held: BTreeSet<IpNet>,
    writers: Arc<Semaphore>,
    tasks: JoinSet<Done>,
}

/// Gives every Node its pod CIDRs, for ever. The index must hold a full list.
pub(crate) async fn run(
    context: Arc<Context>,
    cluster: Cluster,
    settings: IpamSettings,
    routes_run: bool,
) {
    let changes = context.index.subscribe();
    let mut ipam = Ipam::new(context, cluster, &settings, routes_run);
    if ipam.cuts_blocks() {
        ipam.deference = settings.defers.then(Deference::default);
        let mut nodes = ipam.context.index.snapshot();
        nodes.retain(|node| ipam.decider(node).is_some());
        write::fence(&ipam.cluster, nodes).await;
    }
    let mut allocator = Allocator::new(settings);
    loop {
        let passed = Instant::now();
        let held_until = ipam.pass(&mut allocator, passed);
        let retries = ipam.progress.values().filter_map(|progress| progress.retry);
        let mut next = retries
            .chain(held_until)
            .filter(|retry| passed < *retry)
            .min()
            .unwrap_or(passed + IDLE_PASS);
        loop {
            tokio::select! {
                () = sleep_until(next) => break,
                _ = changes.next() => {}
                Some(done) = ipam.tasks.join_next() => resume_panic(done).into_iter().for_each(|done| ipam.finish(done)),
            }
            next = next.min(passed + BETWEEN_PASSES);
        }
    }
}

/// The passes that it takes to read the clouds and then write.
pub(crate) async fn dry_run(
    context: &Arc<Context>,
    cluster: &Cluster,
    recorder: &Recorder,
    settings: IpamSettings,
    routes_run: bool,
) {
    let mut ipam = Ipam::new(context.clone(), cluster.clone(), &settings, routes_run);
    let (mut allocator, now) = (Allocator::new(settings), Instant::now());
    for _ in 0..2 {
        ipam.pass(&mut allocator, now);
        while let Some(done) = ipam.tasks.join_next().await.and_then(resume_panic) {
            if let Done::Read(_, answers) = &done
                && let Some(error) = answers.iter().find_map(|(_, answer)| answer.as_ref().err())
                && !is_final(error)
            {
                recorder.failed_read(Unknown::cloud("some pod ranges", error));
            }
            ipam.finish(done);
        }
    }
}

impl Ipam {
    fn new(
        context: Arc<Context>,
        cluster: Cluster,
        settings: &IpamSettings,
        routes_run: bool,
    ) -> Self {
        Self {
            events: Events::new(cluster.clone(), "cidrAllocator"),
            context,
            cluster,
            asks_cloud: settings.asks_cloud,
            deference: None,
            routes_run,
            progress: HashMap::new(),
            reading: HashSet::new(),
            held: BTreeSet::new(),
            writers: Arc::new(Semaphore::new(DEFAULT_WRITERS)),
            tasks: JoinSet::new(),
        }
    }

    /// Returns when the first Node that is left to another allocator stops waiting for it.
    fn pass(&mut self, allocator: &mut Allocator, now: Instant) -> Option<Instant> {
        let nodes = self.context.index.snapshot();
        let mut wanting: Vec<_> = nodes
            .iter()
            .filter_map(|node| Some((node, self.decider(node)?)))
            .collect();
        wanting.sort_unstable_by_key(|(node, _)| (node.created, &node.name));
        let uids: HashSet<_> = wanting.iter().map(|(node, _)| &node.uid).collect();
        self.progress.retain(|uid, _| uids.contains(uid));

        let held_until = self.deference.as_mut().and_then(|deference| {
            deference.observe(&nodes, now);
            deference.hold_back(&mut wanting, now)
        });

        let mut round = allocator.round(&nodes);
        let mut unread = BTreeMap::<AccountId, Vec<_>>::new();
        for (node, decider) in wanting {
            let progress = self.progress.entry(node.uid.clone()).or_default();
            let is_waiting = progress.retry.is_some_and(|retry| now < retry);
            if progress.busy || progress.left_alone || is_waiting {
                continue;
            }
            let range = match (decider, progress.range.take()) {
                (Decider::Flags, _) => DEFAULT_SIZE,
                (Decider::Cloud(_), Some(range)) => range,
                (Decider::Cloud(account_id), None) => {
                    unread.entry(account_id).or_default().push(node.clone());
                    continue;
                }
            };
            if plan::is_foreign_to(node, &range) {
                progress.left_alone = true;
                if let Some(event) = plan::mismatch(node, &range) {
                    self.events.record(node, event);
                }
                continue;
            }
            match round.grant(node, &range) {
                Ok(grant) => {
                    progress.busy = true;
                    self.context
                        .metrics
                        .network
                        .blocks_searched(&grant.searches);
                    let routed = !self.routes_run && matches!(range, PodRange::Assigned(_));
                    self.write(node.clone(), grant.cidrs, routed);
                }
                // A block may be free at the next pass, and finding that out costs no call.
                Err(event) if !self.asks_cloud => self.events.record(node, event),
                Err(event) => self.fail(node.clone(), event),
            }
        }
        for (account_id, nodes) in unread {
            self.read(account_id, nodes);
        }
        self.take_stock(allocator, &nodes);
        held_until
    }

    /// `None` if the Node needs nothing, or must first get a provider ID.
    fn decider(&self, node: &NodeRecord) -> Option<Decider> {
        let lacks_cidr = node.pod_cidrs.is_empty();
        if !self.asks_cloud {
            return lacks_cidr.then_some(Decider::Flags);
        }
        let accounts = &self.context.accounts;
        let owner = accounts.owner(node);
        let with_a_say = accounts.iter().find(|(account_id, inventory)| {
            owner == Owner::Managed(*account_id) && inventory.account.pod_ranges.is_some()
        });
        match with_a_say {
            Some((account_id, inventory)) => {
                let condition = node.condition(NETWORK_UNAVAILABLE);
                let lacks_condition = !self.routes_run
                    && inventory.policy().assigns_pod_cidrs
                    && condition.is_none_or(|condition| condition.status != "False");
                (lacks_cidr || lacks_condition).then_some(Decider::Cloud(account_id))
            }
            None => {
                // Such a machine has its range already, even if its account has yet to connect.
                let has_range = node.policy().assigns_pod_cidrs;
                let ours_to_cut = owner != Owner::Unidentified && !has_range && self.cuts_blocks();
                (lacks_cidr && ours_to_cut).then_some(Decider::Flags)
            }
        }
    }

    /// Where a cloud hands out the cluster CIDR itself, a block of our choosing could be its next.
    fn cuts_blocks(&self) -> bool {
        !self.asks_cloud || self.context.accounts.any(|it| !it.assigns_pod_cidrs)
    }

    fn read(&mut self, account_id: AccountId, nodes: Vec<Arc<NodeRecord>>) {
        let inventory = self.context.accounts.get(account_id);
        let Some(ranges) = inventory.and_then(|it| it.account.pod_ranges.clone()) else {
            return;
        };
        if !self.reading.insert(account_id) {
            return;
        }
        let (nodes, ids): (Vec<_>, Vec<_>) = nodes
            .into_iter()
            .filter_map(|node| Some((node.clone(), node.provider_id.clone()?)))
            .unzip();
        self.tasks.spawn(async move {
            let answers = ranges.read(&ids).await.into_iter();
            Done::Read(account_id, nodes.into_iter().zip(answers).collect())
        });
    }

    fn write(&mut self, node: Arc<NodeRecord>, cidrs: Vec<IpNet>, routed: bool) {
        if let Some(deference) = &mut self.deference {
            deference.note_offered(&node, &cidrs);
        }
        let (cluster, writers) = (self.cluster.clone(), self.writers.clone());
        self.tasks.spawn(
            async move {
                let _turn = writers.acquire().await;
                let outcome = Box::pin(write::assign(&cluster, &node, &cidrs, routed)).await;
                Done::Wrote(node, outcome)
            }
            .with_current_subscriber(),
        );
    }

    fn fail(&mut self, node: Arc<NodeRecord>, event: Event) {
        if let Some(progress) = self.progress.get_mut(&node.uid) {
            progress.back_off();
            self.events.record(&node, event);
        }
    }

    fn finish(&mut self, done: Done) {
        match done {
            Done::Wrote(node, Ok(())) => drop(self.progress.remove(&node.uid)),
            // The index will hear of it.
            Done::Wrote(_, Err(ClusterError::Gone)) => {}
            Done::Wrote(node, Err(error)) => self.fail(node, plan::failed(error.to_string())),
            Done::Read(account_id, answers) => {
                self.reading.remove(&account_id);
                for (node, answer) in answers {
                    match (answer, self.progress.get_mut(&node.uid)) {
                        (Ok(range), Some(progress)) => progress.range = Some(range),
                        (Ok(_), None) => {}
                        // Only its condition waits for the answer, which is no cause for an Event.
                        (Err(error), Some(progress)) if !node.pod_cidrs.is_empty() => {
                            tracing::warn!(node = &*node.name, %error, "cannot read its pod range");
                            progress.left_alone = is_final(&error);
                            progress.back_off();
                        }
                        (Err(error), _) => self.fail(node, plan::not_available(error.to_string())),
                    }
                }
            }
        }
    }

    /// Reports overlaps and updates the metrics.
    fn take_stock(&mut self, allocator: &Allocator, nodes: &[Arc<NodeRecord>]) {
        let overlaps = plan::overlaps(nodes);
        let metrics = &self.context.metrics.network;
        let waiting = nodes.iter().filter(|node| node.pod_cidrs.is_empty());
        metrics.set_cidr_troubles(waiting.count(), overlaps.len());
        let held: BTreeSet<_> = nodes
            .iter()
            .flat_map(|node| &node.pod_cidrs)
            .map(IpNet::trunc)
            .collect();
        for pool in &allocator.pools {
            let inside = |cidr: &&IpNet| pool.range.contains(*cidr);
            let allocated = held.difference(&self.held).filter(inside).count();
            let released = self.held.difference(&held).filter(inside).count();
            metrics.pool_changed(pool.range, allocated, released, pool.usage(held.iter()));
        }
        self.held = held;
        for (node, event) in overlaps {
            self.events.record(&node, event);
        }
    }
}

/// Whether the cloud has answered, though not with a range.
fn is_final(error: &CloudError) -> bool {
    matches!(error.class, ErrorClass::NotFound | ErrorClass::Invalid)
}
