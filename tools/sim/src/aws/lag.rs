//! What takes AWS a while: showing a write in listings, and letting go of what was in use.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use super::AwsCloud;

/// How long each of those things takes.
#[derive(Clone, Copy, Default)]
pub(super) struct Lags {
    /// How long a write to a security group or a route may be missing from listings.
    listing: Duration,
    /// Every listing in that time lacks the write, and not just the first.
    is_whole: bool,
    /// How long a deleted balancer's interfaces stay in its security groups.
    pub(super) interfaces: Duration,
    /// How long a deleted balancer's target groups stay in use.
    pub(super) target_groups: Duration,
    /// How long a new Network Load Balancer is `provisioning`.
    pub(super) provisioning: Duration,
    /// How long a deregistered target is listed as `draining`.
    pub(super) draining: Duration,
}

impl Lags {
    pub(super) const USUAL: Self = Self {
        listing: Duration::from_millis(500),
        is_whole: false,
        interfaces: Duration::from_millis(500),
        target_groups: Duration::ZERO,
        provisioning: Duration::from_secs(120),
        draining: Duration::from_secs(300),
    };
}

/// What some things were before the writes that a listing may still lack, the oldest first.
pub(super) struct Past<Key, Value>(VecDeque<(Instant, Key, Option<Value>)>);

impl<Key, Value> Default for Past<Key, Value> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<Key: Ord + Clone, Value: Clone> Past<Key, Value> {
    pub(super) fn note(&mut self, lags: Lags, key: Key, before: Option<Value>) {
        self.expire();
        self.0
            .push_back((Instant::now() + lags.listing, key, before));
    }

    /// The things that one listing shows otherwise than they are. `None` is one that it lacks.
    pub(super) fn listed(&mut self, lags: Lags) -> BTreeMap<Key, Option<Value>> {
        self.expire();
        let newest_first = self.0.iter().rev();
        let listed = newest_first.map(|(_, key, before)| (key.clone(), before.clone()));
        let mut oldest = BTreeMap::new();
        oldest.extend(listed);
        if !lags.is_whole {
            self.0.clear();
        }
        oldest
    }

    fn expire(&mut self) {
        let now = Instant::now();
        self.0.retain(|(until, ..)| now < *until);
    }
}

/// States that end by themselves, by the name of what is in them.
#[derive(Default)]
pub(super) struct Passing(HashMap<String, Instant>);

impl Passing {
    pub(super) fn begin(&mut self, name: &str, length: Duration) {
        let now = Instant::now();
        self.0.retain(|_, until| now < *until);
        self.0.insert(name.to_owned(), now + length);
    }

    pub(super) fn holds(&self, name: &str) -> bool {
        self.0
            .get(name)
            .is_some_and(|until| Instant::now() < *until)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.0
            .keys()
            .map(String::as_str)
            .filter(|it| self.holds(it))
    }
}

impl AwsCloud {
    /// Makes every listing of security groups and routes this old. At first, only the one listing
    /// that follows a write within half a second lacks it.
    pub fn set_listing_lag(&self, lag: Duration) {
        let lags = &mut self.world().lags;
        (lags.listing, lags.is_whole) = (lag, true);
    }

    /// Keeps a deleted balancer's security groups and target groups in use for this long. At first,
    /// that is half a second, for the security groups alone.
    pub fn set_release_time(&self, time: Duration) {
        let lags = &mut self.world().lags;
        (lags.interfaces, lags.target_groups) = (time, time);
    }

    /// Makes every write show, and take its whole effect, at once.
    pub fn switch_lags_off(&self) {
        self.world().lags = Lags::default();
    }
}
