//! Credentials that renew themselves.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use aws_credential_types::Credentials;
use kubemoor_model::{CloudError, ErrorClass};
use tokio::{sync::Mutex, time::Instant};

use crate::{api::Sts, config::Role};

const RENEW_AHEAD: Duration = Duration::from_secs(300);
/// The least time between fetches, so that waiting calls share one failure.
const REST: Duration = Duration::from_secs(1);
/// Keys that state no end may still be replaced in their file.
const REREAD_AFTER: Duration = Duration::from_secs(300);
const LONGEST_HOLD: Duration = Duration::from_secs(24 * 3600);

/// Where credentials come from.
#[async_trait]
pub(crate) trait Source: Send + Sync + 'static {
    async fn fetch(&self) -> Result<Credentials, CloudError>;
}

/// The config's `RoleARN`.
pub(crate) struct AssumedRole {
    pub(crate) sts: Sts,
    pub(crate) role: Role,
}

#[async_trait]
impl Source for AssumedRole {
    async fn fetch(&self) -> Result<Credentials, CloudError> {
        self.sts
            .assume_role(&self.role)
            .await
            .map_err(|error| CloudError {
                // STS's code or class must not pass for that of the call that needed the role.
                retry_after: error.retry_after,
                ..CloudError::new(
                    ErrorClass::Denied,
                    format!("cannot assume {}: {error}", self.role.arn),
                )
            })
    }
}

/// One identity's present credentials.
pub(crate) struct Keyring {
    source: Box<dyn Source>,
    held: Mutex<Option<Held>>,
    distrusted: AtomicBool,
}

struct Held {
    outcome: Result<Credentials, CloudError>,
    renew_at: Instant,
}

impl Keyring {
    pub(crate) fn new(source: impl Source) -> Arc<Self> {
        Arc::new(Self {
            source: Box::new(source),
            held: Mutex::default(),
            distrusted: AtomicBool::new(false),
        })
    }

    /// Credentials to sign with. A failed renewal leaves the old ones in use while they last.
    pub(crate) async fn current(&self) -> Result<Credentials, CloudError> {
        let mut held = self.held.lock().await;
        let distrusted = self.distrusted.load(Ordering::Relaxed);
        if let Some(held) = held.as_ref()
            && !distrusted
            && Instant::now() < held.renew_at
        {
            return held.outcome.clone();
        }
        let fetched = self.source.fetch().await;
        // The mark stays until now, as a caller may give up during the fetch.
        self.distrusted.store(false, Ordering::Relaxed);
        let outcome = match (fetched, held.take().map(|old| old.outcome)) {
            (Err(error), Some(Ok(old)))
                if time_left(&old) != Some(Duration::ZERO) && !distrusted =>
            {
                tracing::warn!(%error, "AWS credentials were not renewed; the old ones still hold");
                Ok(old)
            }
            (fetched, _) => fetched,
        };
        let wait = match outcome.as_ref().map(time_left) {
            Ok(Some(left)) => left - RENEW_AHEAD.min(left / 2),
            Ok(None) => REREAD_AFTER,
            Err(_) => REST,
        };
        *held = Some(Held {
            outcome: outcome.clone(),
            renew_at: Instant::now() + wait.clamp(REST, LONGEST_HOLD),
        });
        outcome
    }

    /// Makes the next call fetch anew, after AWS has refused the present credentials.
    pub(crate) fn distrust(&self) {
        self.distrusted.store(true, Ordering::Relaxed);
    }
}

fn time_left(credentials: &Credentials) -> Option<Duration> {
    Some(
        credentials
            .expiry()?
            .duration_since(SystemTime::now())
            .unwrap_or_default(),
    )
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU32;

    use super::*;

    /// Gives keys named 0, 1 and so on, good for an hour, but fails in place of key 2.
    struct Counting(AtomicU32);

    #[async_trait]
    impl Source for Counting {
        async fn fetch(&self) -> Result<Credentials, CloudError> {
            let expiry = SystemTime::now() + Duration::from_secs(3600);
            match self.0.fetch_add(1, Ordering::Relaxed) {
                2 => Err(CloudError::new(ErrorClass::Denied, "down")),
                n => Ok(Credentials::new(
                    n.to_string(),
                    "s",
                    None,
                    Some(expiry),
                    "test",
                )),
            }
        }
    }

    #[tokio::test]
    async fn renews_when_due_or_refused_and_outlasts_a_failed_renewal() {
        let keyring = Keyring::new(Counting(AtomicU32::new(0)));
        let key = async || keyring.current().await.unwrap().access_key_id().to_owned();
        let fall_due =
            async || keyring.held.lock().await.as_mut().unwrap().renew_at = Instant::now();
        assert_eq!([key().await, key().await], ["0", "0"]);
        fall_due().await;
        assert_eq!(key().await, "1");
        fall_due().await;
        assert_eq!(key().await, "1");
        keyring.distrust();
        assert_eq!([key().await, key().await], ["3", "3"]);
    }
}
