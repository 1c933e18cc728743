//! The calls that a cloud has told to wait.

use std::{collections::HashMap, time::Duration};

use kubemoor_model::{CloudError, ErrorClass};
use parking_lot::Mutex;
use tokio::time::Instant;

/// A longer `Retry-After` is taken for a mistake.
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// For a throttling reply that doesn't say how long.
const USUAL_PAUSE: Duration = Duration::from_secs(1);

/// An operation, and the path of one resource if only that is meant.
type Key = (String, Option<String>);

/// One account's pauses, each with its end and the reply that caused it.
#[derive(Default)]
pub(crate) struct Pauses(Mutex<HashMap<Key, (Instant, CloudError)>>);

impl Pauses {
    /// Pauses whatever `error` asks to wait. A limit holds up its own kind of call, and a busy
    /// resource only the calls to it.
    pub(crate) fn note(&self, operation: &str, path: &str, error: &CloudError) {
        let (path, length) = match (error.class, error.retry_after) {
            (ErrorClass::Throttled, asked) => (None, asked.unwrap_or(USUAL_PAUSE)),
            (ErrorClass::Busy | ErrorClass::Transient, Some(asked)) => (Some(path.into()), asked),
            _ => return,
        };
        let (now, mut pauses) = (Instant::now(), self.0.lock());
        let (key, end) = (
            (operation.to_owned(), path),
            now + length.min(LONGEST_PAUSE),
        );
        pauses.retain(|_, (end, _)| *end > now);
        if pauses.get(&key).is_none_or(|(known, _)| *known < end) {
            pauses.insert(key, (end, error.clone()));
        }
    }

    /// When this call may be made, if not yet, and the cloud's words for why.
    pub(crate) fn of(&self, operation: &str, path: Option<&str>) -> Option<(Instant, CloudError)> {
        let (now, pauses) = (Instant::now(), self.0.lock());
        let keys = [None, path].map(|path| (operation.to_owned(), path.map(str::to_owned)));
        let known = keys.iter().filter_map(|key| pauses.get(key));
        let (end, error) = known
            .filter(|(end, _)| *end > now)
            .max_by_key(|(end, _)| *end)?;
        let error = CloudError {
            retry_after: Some(*end - now),
            ..error.clone()
        };
        Some((*end, error))
    }
}
