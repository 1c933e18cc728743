//! Repeating a read until a deadline.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::time::{Instant, sleep};

use crate::{Result, error::Outlook, service::Limits};

/// A hop limit doesn't cure itself. This many lost tokens take about ten seconds.
const LOST_TOKENS: usize = 4;

tokio::task_local! {
    /// Requests end themselves at the deadline, so that the error can name the one that stalled.
    static DEADLINE: Instant;
}

/// The endless waits between attempts: 0.1 s, doubling up to 3 s, each with up to as much again.
pub fn delays() -> impl Iterator<Item = Duration> + Send {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(100))
        .with_max_delay(Duration::from_secs(3))
        .with_jitter()
        .without_max_times()
        .build()
}

/// Calls `read` until it succeeds, fails in a way that will last, or `patience` runs out.
pub async fn retry<T, Read>(patience: Duration, read: impl Fn() -> Read) -> Result<T>
where
    Read: Future<Output = Result<T>>,
{
    let deadline = Instant::now() + patience;
    let mut delays = delays();
    let mut lost_tokens = 0;
    let mut earlier = None;
    loop {
        let mut error = match DEADLINE.scope(deadline, read()).await {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            // An attempt that was cut short says less than one that ran its course.
            error = earlier.unwrap_or(error);
            error.cause = format!("{} (gave up after {patience:?})", error.cause);
            return Err(error);
        }
        let mut delay = delays.next().unwrap_or(left);
        match error.outlook {
            Outlook::Lasting => return Err(error),
            Outlook::TokenLost if lost_tokens + 1 == LOST_TOKENS => return Err(error),
            Outlook::TokenLost => lost_tokens += 1,
            Outlook::After(asked) => delay = delay.max(asked),
            Outlook::Passing => {}
        }
        if earlier.as_ref() != Some(&error) {
            tracing::warn!(%error, "cannot read instance metadata; retrying");
        }
        earlier = Some(error);
        sleep(delay.min(left)).await;
    }
}

/// `wait`, or what is left of the deadline if that is less.
pub(crate) fn within_deadline(wait: Duration) -> Duration {
    let left = DEADLINE.try_with(|end| end.saturating_duration_since(Instant::now()));
    left.map_or(wait, |left| left.min(wait))
}

/// `wait`, or half of what is left of the deadline, so that an optional item can't use it up.
pub(crate) fn half_the_time(wait: Duration) -> Duration {
    within_deadline(wait * 2) / 2
}

/// One attempt at something that the caller may not need, which leaves it time for the rest.
pub(crate) async fn sparingly<T>(read: impl Future<Output = T>) -> T {
    let deadline = Instant::now() + half_the_time(Limits::USUAL.time);
    DEADLINE.scope(deadline, read).await
}
