//! Request quotas, which all three clouds describe as token buckets.

use std::time::Duration;

use tokio::time::Instant;

/// A bucket that starts full and refills at a steady rate.
#[derive(Clone, Debug)]
pub struct TokenBucket {
    capacity: f64,
    per_second: f64,
    tokens: f64,
    refilled: Instant,
}

impl TokenBucket {
    /// A full bucket of `capacity` tokens that gains `per_second`.
    pub fn new(capacity: u32, per_second: f64) -> Self {
        Self {
            capacity: capacity.into(),
            per_second,
            tokens: capacity.into(),
            refilled: Instant::now(),
        }
    }

    /// Takes a token and says how many remain, or says how long it is until there is one.
    pub fn take(&mut self) -> Result<u32, Duration> {
        self.take_at(Instant::now())
    }

    fn take_at(&mut self, now: Instant) -> Result<u32, Duration> {
        let gained = now.duration_since(self.refilled).as_secs_f64() * self.per_second;
        self.tokens = (self.tokens + gained).min(self.capacity);
        self.refilled = now;
        if self.tokens < 1.0 {
            let seconds = (1.0 - self.tokens) / self.per_second;
            return Err(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
        }
        self.tokens -= 1.0;
        Ok(self.tokens as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allows_a_burst_then_the_refill_rate() {
        let mut bucket = TokenBucket::new(2, 4.0);
        let start = bucket.refilled;
        assert_eq!(bucket.take_at(start), Ok(1));
        assert_eq!(bucket.take_at(start), Ok(0));
        assert_eq!(bucket.take_at(start), Err(Duration::from_millis(250)));
        assert_eq!(bucket.take_at(start + Duration::from_millis(250)), Ok(0));
        assert_eq!(bucket.take_at(start + Duration::from_secs(60)), Ok(1));
    }
}
