//! Our own writes that EC2 has accepted, and that its listings may not show yet.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

/// How long a write may be missing from listings.
pub(crate) const LONGEST_LAG: Duration = Duration::from_secs(10);
/// How long a write that never showed is remembered, so that its repetition is not trusted again.
const MEMORY: Duration = Duration::from_secs(600);

/// The last write to each thing, until a listing shows it.
pub(crate) struct Unlisted<Key, Value> {
    /// How long a write is trusted over the listings.
    life: Duration,
    writes: BTreeMap<Key, Written<Value>>,
}

struct Written<Value> {
    value: Value,
    at: Instant,
    /// The write before it had not shown, so a listing that agrees may be older than both.
    follows_another: bool,
}

impl<Key: Ord, Value: PartialEq> Unlisted<Key, Value> {
    pub(crate) fn new(life: Duration) -> Self {
        let writes = BTreeMap::new();
        Self { life, writes }
    }

    pub(crate) fn record(&mut self, key: Key, value: Value) {
        let earlier = self.writes.get(&key);
        if earlier.is_none_or(|it| it.value != value) {
            let written = Written {
                value,
                at: Instant::now(),
                follows_another: earlier.is_some_and(|it| it.at.elapsed() < self.life),
            };
            self.writes.insert(key, written);
        }
    }

    /// Forgets the writes that a new listing shows, and returns those that must be added to it.
    pub(crate) fn beyond(
        &mut self,
        is_listed: impl Fn(&Key, &Value) -> bool,
    ) -> Vec<(&Key, &Value)> {
        self.writes.retain(|key, it| {
            let age = it.at.elapsed();
            age < MEMORY && (it.follows_another && age < LONGEST_LAG || !is_listed(key, &it.value))
        });
        let trusted = self
            .writes
            .iter()
            .filter(|(_, it)| it.at.elapsed() < self.life);
        trusted.map(|(key, it)| (key, &it.value)).collect()
    }
}
