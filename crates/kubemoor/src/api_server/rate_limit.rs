//! `--kube-api-qps` and `--kube-api-burst`.

use std::{num::NonZeroU32, time::Duration};

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter, clock::Clock};
use kubemoor_model::ConfigError;
use tokio::sync::Mutex;

// Upstream's values, for the flag that is left out when the other is given.
const DEFAULT_QPS: f64 = 20.0;
const DEFAULT_BURST: u32 = 30;

/// The lock is fair, so calls leave in the order in which they came.
pub(super) struct RateLimit(Mutex<DefaultDirectRateLimiter>);

impl RateLimit {
    /// There is none unless a flag asks for one: the API server has its own flow control.
    pub(super) fn new(qps: Option<f64>, burst: Option<u32>) -> Result<Option<Self>, ConfigError> {
        let rate = qps.unwrap_or(DEFAULT_QPS);
        if (qps.is_none() && burst.is_none()) || rate <= 0.0 {
            return Ok(None);
        }
        if rate.is_nan() || rate < 0.001 {
            return Err(ConfigError::new("--kube-api-qps", "must be at least 0.001"));
        }
        let burst = burst.unwrap_or(DEFAULT_BURST).min(1_000_000);
        let burst = NonZeroU32::new(burst).unwrap_or(NonZeroU32::MIN);
        let quota = Quota::with_period(Duration::from_secs_f64(rate.recip()));
        Ok(quota.map(|quota| Self(Mutex::new(RateLimiter::direct(quota.allow_burst(burst))))))
    }

    pub(super) async fn wait(&self) {
        let limiter = self.0.lock().await;
        while let Err(refusal) = limiter.check() {
            tokio::time::sleep(refusal.wait_time_from(limiter.clock().now())).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn only_a_given_flag_limits_calls() {
        assert!(RateLimit::new(None, None).unwrap().is_none());
        assert!(RateLimit::new(Some(-1.0), Some(5)).unwrap().is_none());
        assert!(RateLimit::new(Some(f64::NAN), None).is_err());

        let rate_limit = RateLimit::new(Some(0.001), Some(2)).unwrap().unwrap();
        let passed = (0..5).filter_map(|_| rate_limit.wait().now_or_never());
        assert_eq!(passed.count(), 2);
    }
}
