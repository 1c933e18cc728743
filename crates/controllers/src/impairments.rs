//! What keeps a leader from its work although its Lease renews.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

/// A call that has not been tried again for this long may work by now.
const STALE_AFTER: Duration = Duration::from_secs(30);

tokio::task_local! {
    static CURRENT: Impairments;
}

/// Failures by their subject, such as a watch or a ServiceAccount. Clones share them.
#[derive(Clone, Default)]
pub struct Impairments(Arc<Mutex<BTreeMap<String, Impairment>>>);

struct Impairment {
    since: Instant,
    /// Set for a call that is made only on demand, of which nothing is known between tries.
    last_try: Option<Instant>,
    cause: String,
}

impl Impairments {
    /// Runs `work`, whose watches report here. Watches in the agent or a dry run report nowhere.
    pub(crate) fn scope<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        CURRENT.scope(self.clone(), work)
    }

    /// Those of the enclosing [`Self::scope`].
    pub(crate) fn current() -> Self {
        CURRENT.try_get().unwrap_or_default()
    }

    /// Records a failure that lasts until it is cleared.
    pub(crate) fn watch_failed(&self, subject: &str, cause: String) {
        self.record(subject, cause, None);
    }

    /// Records a failure that counts only while further calls fail too.
    pub fn call_failed(&self, subject: &str, cause: String) {
        self.record(subject, cause, Some(Instant::now()));
    }

    fn record(&self, subject: &str, cause: String, last_try: Option<Instant>) {
        let mut all = self.0.lock();
        let since = all.get(subject).map_or_else(Instant::now, |old| old.since);
        let impairment = Impairment {
            since,
            last_try,
            cause,
        };
        all.insert(subject.into(), impairment);
    }

    /// Records that `subject` works.
    pub fn clear(&self, subject: &str) {
        self.0.lock().remove(subject);
    }

    /// Forgets everything, for when the controllers stop.
    pub fn clear_all(&self) {
        self.0.lock().clear();
    }

    /// How long the oldest has lasted, and its latest cause.
    pub(crate) fn longest(&self) -> Option<(Duration, String)> {
        let (now, all) = (Instant::now(), self.0.lock());
        let lasted = all.values().filter_map(|impairment| {
            let known = impairment.last_try.unwrap_or(now);
            (now - known < STALE_AFTER)
                .then(|| (known - impairment.since, impairment.cause.clone()))
        });
        lasted.max()
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_failed_call_counts_only_while_it_is_repeated() {
        let (all, second) = (Impairments::default(), Duration::from_secs(1));
        let lasted = || all.longest().map(|(lasted, _)| lasted.as_secs());
        all.call_failed("account", String::new());
        sleep(25 * second).await;
        assert_eq!(lasted(), Some(0));
        all.call_failed("account", String::new());
        assert_eq!(lasted(), Some(25));
        all.watch_failed("nodes", String::new());
        sleep(40 * second).await;
        assert_eq!(lasted(), Some(40));
        all.clear("nodes");
        assert_eq!(lasted(), None);
    }
}
