//! What the process knows of its own health.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::SetOnce, time::Instant};

use crate::Impairments;

/// The checks behind `/healthz`, which fail only for what a restart may cure. Clones share them.
#[derive(Clone, Default)]
pub struct Health {
    checks: Arc<Mutex<BTreeMap<String, Option<Failure>>>>,
    fatal: Arc<SetOnce<String>>,
    /// What a restart would not cure, but another replica may be free of.
    pub impairments: Impairments,
}

struct Failure {
    from: Instant,
    cause: String,
}

impl Health {
    /// Adds `check` if it is new, and lets it pass.
    pub fn pass(&self, check: &str) {
        self.checks.lock().insert(check.into(), None);
    }

    /// Makes `check` fail after `delay`, unless it passes first. Repeating this delays nothing.
    pub fn fail_after(&self, check: &str, delay: Duration, cause: &str) {
        let mut checks = self.checks.lock();
        let failure = checks.entry(check.into()).or_default();
        failure.get_or_insert_with(|| Failure {
            from: Instant::now() + delay,
            cause: cause.into(),
        });
    }

    /// Takes away the check of something that no longer runs.
    pub fn remove(&self, check: &str) {
        self.checks.lock().remove(check);
    }

    /// Each check by name, with the cause if it fails.
    pub fn results(&self) -> BTreeMap<String, Result<(), String>> {
        let result = |failure: &Option<Failure>| match failure {
            Some(failure) if failure.from <= Instant::now() => Err(failure.cause.clone()),
            _ => Ok(()),
        };
        let checks = self.checks.lock();
        let results = checks.iter().map(|(name, it)| (name.clone(), result(it)));
        results.collect()
    }

    /// Asks the process to exit, because only a restart can help. The first cause is kept.
    pub fn abort(&self, cause: String) {
        let _ = self.fatal.set(cause);
    }

    /// Waits for [`Self::abort`], and returns its cause.
    pub async fn aborted(&self) -> String {
        self.fatal.wait().await.clone()
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_check_fails_once_its_trouble_has_lasted() {
        let (health, second) = (Health::default(), Duration::from_secs(1));
        for _ in 0..3 {
            health.fail_after("a", 3 * second, "stuck");
            assert_eq!(health.results()["a"], Ok(()));
            sleep(second).await;
        }
        assert_eq!(health.results()["a"], Err("stuck".into()));
        health.pass("a");
        assert_eq!(health.results()["a"], Ok(()));
    }
}
