//! What is kept between rounds. A restart loses it, and none of it ever justifies a deletion.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use kubemoor_transport::SharedRead;
use parking_lot::Mutex;
use tokio::{
    sync::{OnceCell, watch},
    time::Instant,
};

use super::{
    listing::Listings,
    observe::{HostCache, HostKey, PendingOperations},
    recent_writes::RecentWrites,
    resource::{Document, Resource},
};

/// After this long a skipped write is tried again.
const SKIP_LIFETIME: Duration = Duration::from_secs(3600);
/// A Service whose skipped writes nobody has asked for in this time has most likely gone.
const UNASKED_LIFETIME: Duration = Duration::from_secs(900);
/// Each edit of a Service may add a skipped write, and a plan can meet only a few of them.
const SKIPS_FOR_A_SERVICE: usize = 32;
/// After this long an instance that someone else's group had is offered to ours again.
const REJECTION_LIFETIME: Duration = Duration::from_secs(600);
/// After this long without a use, a shared resource is forgotten. No plan is that old.
const SHARED_LIFETIME: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(super) struct Cache {
    pub(super) zones: OnceCell<Vec<String>>,
    pub(super) hosts: HostCache,
    pub(super) listings: Listings,
    pub(super) recent_writes: RecentWrites,
    pub(super) operations: PendingOperations,
    pub(super) skipped: SkippedWrites,
    pub(super) balanced_elsewhere: BalancedElsewhere,
    pub(super) remakes: Remakes,
    /// The turns to read and to write each shared resource, by its path, and when it was last used.
    shared: Mutex<HashMap<String, (Arc<SharedResource>, Instant)>>,
    /// The listings of instance groups, by their zone and the start of their names.
    groups: Mutex<HashMap<(String, String), Arc<GroupListing>>>,
}

type GroupListing = SharedRead<Vec<Document>>;

#[derive(Default)]
pub(super) struct SharedResource {
    pub(super) read: SharedRead<Option<Arc<Document>>>,
    /// When the reads behind its last write began, and when that write ended.
    pub(super) last_write: tokio::sync::Mutex<Option<(Instant, Instant)>>,
}

impl Cache {
    pub(super) fn shared(&self, resource: &Resource) -> Arc<SharedResource> {
        let (mut all, now) = (self.shared.lock(), Instant::now());
        // There are only a few at a time, but others' instance groups may come and go.
        if !all.contains_key(&resource.path) {
            all.retain(|_, (it, used)| Arc::strong_count(it) > 1 || now < *used + SHARED_LIFETIME);
        }
        let entry = all.entry(resource.path.clone());
        let (shared, used) = entry.or_insert_with(|| (Arc::default(), now));
        *used = now;
        shared.clone()
    }

    pub(super) fn groups(&self, zone: &str, prefix: &str) -> Arc<GroupListing> {
        let key = (zone.to_owned(), prefix.to_owned());
        self.groups.lock().entry(key).or_default().clone()
    }
}

/// Why a Service goes on without a write.
#[derive(Clone, PartialEq)]
pub(super) enum SkippedWrite {
    /// Something else uses this shared resource, so it can't be deleted.
    InUse(Resource),
    /// Only the host project's administrator may do what this command does.
    Manual(String),
    /// GCE would not give it this IP.
    Taken(String),
    /// One of its writes was refused, so it holds no IP that it has not published.
    Reservation,
    /// GCE would not make its pool with one of the instances, so they are added afterwards.
    FirstMembers,
    /// The quota has no room for its forwarding rule, so it lets others remake theirs first.
    RuleOverQuota,
    /// GCE has refused to make this part of an IPv6 frontend.
    RefusedOnce(Resource),
    /// GCE has done so again, in these words, so a new Service that did not ask for IPv6 goes without.
    Ipv6(String),
}

/// The skipped writes, by the name of their frontend. After a restart each is learnt again from the refusal.
#[derive(Default)]
pub(super) struct SkippedWrites(Mutex<HashMap<String, Skips>>);

struct Skips {
    asked: Instant,
    all: Vec<(Instant, SkippedWrite)>,
}

impl SkippedWrites {
    pub(super) fn of(&self, balancer: &str) -> Vec<SkippedWrite> {
        let mut services = self.0.lock();
        let Some(own) = services.get_mut(balancer) else {
            return Vec::new();
        };
        own.asked = Instant::now();
        own.all.retain(|(since, _)| since.elapsed() < SKIP_LIFETIME);
        own.all.iter().map(|(_, skip)| skip.clone()).collect()
    }

    /// Also forgets the Services that have gone, as one may go without a last read.
    pub(super) fn add(&self, balancer: &str, skip: SkippedWrite) {
        let (mut services, now) = (self.0.lock(), Instant::now());
        services.retain(|_, it| !it.all.is_empty() && now < it.asked + UNASKED_LIFETIME);
        let new = Skips {
            asked: now,
            all: Vec::new(),
        };
        let own = &mut services.entry(balancer.to_owned()).or_insert(new).all;
        own.retain(|(_, known)| *known != skip);
        if own.len() >= SKIPS_FOR_A_SERVICE {
            own.remove(0);
        }
        own.push((now, skip));
    }

    /// The Service itself may have been the user, and its last write may have ended that.
    pub(super) fn forget_uses(&self, balancer: &str) {
        if let Some(own) = self.0.lock().get_mut(balancer) {
            (own.all).retain(|(_, skip)| !matches!(skip, SkippedWrite::InUse(_)));
        }
    }
}

/// The instances that GCE says are in another load-balanced group, and when it said so.
#[derive(Default)]
pub(super) struct BalancedElsewhere(Mutex<BTreeMap<HostKey, Instant>>);

impl BalancedElsewhere {
    pub(super) fn all(&self) -> Vec<HostKey> {
        let mut all = self.0.lock();
        all.retain(|_, since| since.elapsed() < REJECTION_LIFETIME);
        all.keys().cloned().collect()
    }

    /// Returns since when it has been known.
    pub(super) fn add(&self, host: HostKey) -> Instant {
        *self.0.lock().entry(host).or_insert_with(Instant::now)
    }
}

/// The steps in flight that delete a forwarding rule and make it again. Each holds a receiver.
#[derive(Default)]
pub(super) struct Remakes(watch::Sender<()>);

impl Remakes {
    /// The remake lasts until the result is dropped.
    pub(super) fn begin(&self) -> watch::Receiver<()> {
        self.0.subscribe()
    }

    pub(super) async fn outlast(&self) {
        self.0.closed().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_service_that_is_still_read_keeps_its_skipped_writes() {
        let skipped = SkippedWrites::default();
        skipped.add("stays", SkippedWrite::Reservation);
        skipped.add("gone", SkippedWrite::Reservation);
        for _ in 0..2 {
            tokio::time::advance(UNASKED_LIFETIME / 2).await;
            assert_eq!(skipped.of("stays").len(), 1);
        }
        skipped.add("new", SkippedWrite::Reservation);
        let kept = ["stays", "gone", "new"].map(|it| skipped.of(it).len());
        assert_eq!(kept, [1, 0, 1]);
    }
}
