//! One read for all who want the same thing at the same time.

use std::{sync::Arc, time::Duration};

use kubemoor_model::CloudError;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep_until},
};

use crate::urgency::{UrgentWaiters, urgent_while};

type Answer<T> = Result<Arc<T>, CloudError>;

/// The last answer to a read, and when that read began.
pub struct SharedRead<T> {
    last: Mutex<Option<(Instant, Answer<T>)>>,
    urgent: UrgentWaiters,
}

impl<T> Default for SharedRead<T> {
    fn default() -> Self {
        Self {
            last: Mutex::new(None),
            urgent: UrgentWaiters::default(),
        }
    }
}

impl<T> SharedRead<T> {
    /// The answer of a read that began after `since`, or an older one that `is_still_good` accepts
    /// at its age. Failing both, it runs `read` once others have had `gathering` since then to ask.
    pub async fn get(
        &self,
        since: Instant,
        gathering: Duration,
        is_still_good: impl Fn(Duration, &T) -> bool,
        read: impl Future<Output = Result<T, CloudError>>,
    ) -> Answer<T> {
        let _place = self.urgent.join();
        let mut last = self.last.lock().await;
        if let Some((began, answer)) = &*last
            && (*began > since
                || (answer.as_ref()).is_ok_and(|it| is_still_good(began.elapsed(), it)))
        {
            return answer.clone();
        }
        if !gathering.is_zero() {
            sleep_until(since + gathering).await;
        }
        // The read is as urgent as anyone who waits for it.
        let read = urgent_while(|| self.urgent.any(), read);
        let (began, answer) = (Instant::now(), read.await.map(Arc::new));
        *last = Some((began, answer.clone()));
        answer
    }

    /// Drops the last answer, which a write has shown to be wrong.
    pub async fn forget(&self) {
        *self.last.lock().await = None;
    }
}
