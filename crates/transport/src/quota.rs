//! Staying inside a documented rate limit.

use std::{
    num::NonZeroU32,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use governor::{
    RateLimiter,
    clock::Clock,
    middleware::NoOpMiddleware,
    state::{InMemoryState, NotKeyed},
};
use tokio::time::sleep;

use crate::urgency::{UrgentWaiters, is_routine};

/// How long a call gives way to urgent ones, so that a tenant who keeps narrowing stops nobody.
const LONGEST_COURTESY: Duration = Duration::from_secs(5);

/// The runtime's clock, so that a quota keeps step with every other timer.
struct RuntimeClock;

impl Clock for RuntimeClock {
    type Instant = Instant;

    fn now(&self) -> Instant {
        tokio::time::Instant::now().into_std()
    }
}

/// A token bucket that mirrors one of a cloud's, so that we wait before the cloud makes us.
pub struct Quota {
    bucket: RateLimiter<NotKeyed, InMemoryState, RuntimeClock, NoOpMiddleware<Instant>>,
    refill: Duration,
    enforced: AtomicBool,
    urgent: UrgentWaiters,
    /// Each call that waits, and is not routine, holds a clone.
    pressing: Arc<()>,
}

impl Quota {
    /// A full bucket of `burst` calls that gains one every `refill`.
    pub fn new(burst: u32, refill: Duration) -> Self {
        let rate = governor::Quota::with_period(refill)
            .unwrap_or(governor::Quota::per_second(NonZeroU32::MAX))
            .allow_burst(NonZeroU32::new(burst).unwrap_or(NonZeroU32::MIN));
        Self {
            bucket: RateLimiter::direct_with_clock(rate, RuntimeClock),
            refill: rate.replenish_interval(),
            enforced: AtomicBool::new(true),
            urgent: UrgentWaiters::default(),
            pressing: Arc::default(),
        }
    }

    /// Holds nothing back until the cloud has throttled a call that draws on it. This is for a
    /// low default limit that an account may have had raised.
    #[must_use]
    pub fn once_throttled(self) -> Self {
        self.enforced.store(false, Ordering::Relaxed);
        self
    }

    /// Waits for a token and takes it.
    pub async fn take(&self) {
        let (mut place, mut courtesy) = (None, Duration::ZERO);
        let pressing = (!is_routine()).then(|| self.pressing.clone());
        while self.enforced.load(Ordering::Relaxed) {
            place = place.or_else(|| self.urgent.join());
            let is_outranked =
                self.urgent.any() || pressing.is_none() && Arc::strong_count(&self.pressing) > 1;
            if place.is_none() && is_outranked && courtesy < LONGEST_COURTESY {
                courtesy += self.refill;
                sleep(self.refill).await;
                continue;
            }
            let Err(empty) = self.bucket.check() else {
                return;
            };
            sleep(empty.wait_time_from(RuntimeClock.now())).await;
        }
    }

    pub(crate) fn note_throttling(&self) {
        if !self.enforced.swap(true, Ordering::Relaxed) {
            // The cloud's bucket is empty, so ours must start so.
            while self.bucket.check().is_ok() {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU32;

    use super::*;
    use crate::{SharedRead, as_routine, urgent_while};

    #[tokio::test(start_paused = true)]
    async fn routine_calls_give_way() {
        let quota = Arc::new(Quota::new(1, Duration::from_millis(100)));
        for quota in vec![quota.clone(); 100] {
            tokio::spawn(as_routine(async move { quota.take().await }));
        }
        sleep(Duration::from_millis(50)).await;
        let began = tokio::time::Instant::now();
        for _ in 0..5 {
            quota.take().await;
        }
        assert!(began.elapsed() <= Duration::from_millis(600));
    }

    #[tokio::test(start_paused = true)]
    async fn an_urgent_call_and_the_shared_read_that_it_needs_overtake_a_queue() {
        let quota = Arc::new(Quota::new(1, Duration::from_millis(100)));
        let (listing, served) = (
            Arc::<SharedRead<()>>::default(),
            Arc::<AtomicU32>::default(),
        );
        for _ in 0..40 {
            let (quota, served) = (quota.clone(), served.clone());
            tokio::spawn(async move {
                quota.take().await;
                served.fetch_add(1, Ordering::Relaxed);
            });
        }
        let list = move || {
            let (quota, listing) = (quota.clone(), listing.clone());
            async move {
                let now = tokio::time::Instant::now();
                let read = async {
                    quota.take().await;
                    Ok(())
                };
                listing
                    .get(now, Duration::ZERO, |_, ()| false, read)
                    .await
                    .unwrap();
                quota.take().await;
            }
        };
        tokio::spawn(list());
        sleep(Duration::from_millis(50)).await;
        urgent_while(|| true, list()).await;
        assert!(served.load(Ordering::Relaxed) <= 4, "{served:?}");
        sleep(Duration::from_secs(10)).await;
        assert_eq!(served.load(Ordering::Relaxed), 40);
    }

    #[tokio::test]
    async fn a_lenient_quota_starts_empty_at_the_first_throttling() {
        let quota = Quota::new(2, Duration::from_secs(3600)).once_throttled();
        for _ in 0..5 {
            quota.take().await;
        }
        quota.note_throttling();
        let taken = tokio::time::timeout(Duration::from_millis(20), quota.take()).await;
        assert!(taken.is_err());
    }
}
