//! Shared listings, and what the cloud can't show about a Service. A restart loses all of it.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicU64},
    },
    time::Duration,
};

use kubemoor_model::CloudError;
use kubemoor_transport::SharedRead;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    Intent, Write,
    group_writes::GroupWrites,
    names,
    observe::{Absences, Batches, Details, History, Instances, LatestGroups, Layout, VpcSnapshot},
    spec::Pairs,
};
use crate::{
    api::{Request, Zone},
    unlisted::LONGEST_LAG,
};

/// How long the details of a Service serve while it only waits for an instance.
const IDLE_LIFE: Duration = Duration::from_secs(30);
/// However few the departed Services are, they are forgotten this often.
const PRUNE_EVERY: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Cache {
    pub(super) vpc: SharedRead<VpcSnapshot>,
    pub(super) instances: SharedRead<Instances>,
    pub(super) zones: SharedRead<Vec<Zone>>,
    pub(super) layout: SharedRead<Layout>,
    pub(super) batches: Batches,
    pub(super) latest_groups: Mutex<LatestGroups>,
    pub(super) group_writes: Mutex<GroupWrites>,
    pub(super) absences: Mutex<Absences>,
    pub(super) tags_unreadable: AtomicBool,
    pub(super) listener_tags_unreadable: AtomicBool,
    pub(super) group_attributes_unreadable: AtomicBool,
    /// When the first read began. Until then, another controller may have written.
    pub(super) first_read: OnceLock<Instant>,
    /// How many reads of Services have begun.
    pub(super) reads: AtomicU64,
    /// The revision of the Nodes, and when a read first had it.
    nodes: Mutex<Option<(u64, Instant)>>,
    /// The key is the name of the Service's balancer.
    services: Mutex<HashMap<String, ServiceCache>>,
    pruned: Mutex<Option<Instant>>,
}

impl Cache {
    pub(super) fn edit<T>(&self, balancer: &str, edit: impl FnOnce(&mut ServiceCache) -> T) -> T {
        edit(self.services.lock().entry(balancer.to_owned()).or_default())
    }

    /// When a read first had the Nodes as `intent` has them.
    pub(super) fn nodes_changed(&self, intent: &Intent) -> Instant {
        let mut nodes = self.nodes.lock();
        nodes.take_if(|(revision, _)| *revision != intent.nodes_revision);
        (nodes.get_or_insert((intent.nodes_revision, Instant::now()))).1
    }

    pub(super) fn forget_departed(&self, intent: &Intent) {
        let (mut services, mut pruned) = (self.services.lock(), self.pruned.lock());
        let is_due = pruned.get_or_insert_with(Instant::now).elapsed() >= PRUNE_EVERY;
        if is_due || services.len() > 2 * intent.services.len() + 100 {
            *pruned = None;
            let present = names::balancers(intent);
            services.retain(|name, it| present.contains(name) || it.is_leftover);
        }
    }
}

#[derive(Default)]
pub(super) struct ServiceCache {
    pub(super) history: History,
    /// Whether a target group, by ARN, was made for the Service.
    pub(super) target_groups: BTreeMap<String, bool>,
    /// The security groups that were traced to a departed Service, whose name can't be derived.
    pub(super) traced_groups: Vec<String>,
    /// `prune` found what the Service left, and needs this entry although no intent has it yet.
    pub(super) is_leftover: bool,
    /// The user's tags as last sent or first seen, for when they may not be read.
    pub(super) user_tags: Option<Pairs>,
    /// The revision and details of a Service that only waits for an instance to run. Every Service
    /// may wait for the same one, and their polls must not use up ELB's quota of reads.
    pub(super) idle: Option<(u64, Details)>,
    pub(super) rejected: Option<Rejection>,
    /// A write that traffic needs has failed since listings last showed all that the Service wants.
    pub(super) has_failed: bool,
    /// Listings have shown all that the Service wanted, at some time.
    pub(super) was_complete: bool,
    /// The requests that listings may not show yet, by the Service's revision.
    unconfirmed: BTreeMap<u64, Sent>,
}

/// A replacement that was rejected and undone, which interrupts traffic each time.
#[derive(Clone)]
pub(super) struct Rejection {
    pub(super) revision: u64,
    pub(super) requests: Vec<Request>,
    pub(super) error: CloudError,
    pub(super) at: Instant,
    /// How often it has been tried again.
    pub(super) retries: usize,
}

struct Sent {
    last: Instant,
    /// A request had no answer, so it may take effect even after its repetition has shown.
    is_unanswered: bool,
}

impl ServiceCache {
    pub(super) fn record_request(&mut self, revision: u64, is_unanswered: bool) {
        let earlier = self.unconfirmed.get(&revision);
        let sent = Sent {
            last: Instant::now(),
            is_unanswered: is_unanswered || earlier.is_some_and(|it| it.is_unanswered),
        };
        self.unconfirmed.insert(revision, sent);
    }

    pub(super) fn record_outcome(&mut self, write: &Write, outcome: &Result<(), CloudError>) {
        self.idle = None;
        self.has_failed |= outcome.is_err() && !write.is_upkeep;
        if outcome.is_ok() && write.user_tags.is_some() {
            self.user_tags.clone_from(&write.user_tags);
        }
    }

    /// The details that need not be read again. They serve once, until a plan finds nothing to do.
    pub(super) fn idle_details(&mut self, revision: u64) -> Option<Details> {
        let (_, details) = self.idle.take().filter(|it| it.0 == revision)?;
        (details.read_at?.elapsed() < IDLE_LIFE).then_some(details)
    }

    /// The last rejection, if it was of this very write.
    pub(super) fn rejection_of(&self, write: &Write) -> Option<Rejection> {
        let last = self.rejected.as_ref();
        (last.filter(|it| it.revision == write.revision && it.requests == write.requests)).cloned()
    }

    /// Notes that listings show all that `revision` wants.
    pub(super) fn confirm(&mut self, revision: u64) {
        (self.was_complete, self.has_failed) = (true, false);
        (self.unconfirmed).retain(|other, sent| *other != revision || sent.is_unanswered);
    }

    /// Whether a request may have made something that neither the last read nor its answer shows.
    pub(super) fn has_loose_writes(&self, revision: u64) -> bool {
        let mut recent = (self.unconfirmed.iter()).filter(|it| it.1.last.elapsed() < LONGEST_LAG);
        recent.any(|(other, sent)| *other != revision || sent.is_unanswered)
    }

    /// Whether listings asked for at `time` may lack a write for another revision than this. A plan
    /// repeats the writes for its own revision, but would take the others for never made.
    pub(super) fn may_lack_writes(&mut self, revision: u64, time: Instant) -> bool {
        (self.unconfirmed).retain(|_, sent| time < sent.last + LONGEST_LAG);
        self.unconfirmed.keys().any(|other| *other != revision)
    }
}
