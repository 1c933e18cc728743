//! An access token, kept until it is due for renewal or the cloud rejects it.

use std::{sync::Arc, time::Duration};

use kubemoor_model::CloudError;
use tokio::{sync::Mutex, time::Instant};

/// How long a failure stands, so that all who waited for one sign-in share its outcome.
const FAILURE_HOLD: Duration = Duration::from_secs(1);
/// How long a token that still works is used before its renewal is tried again.
const RENEWAL_RETRY: Duration = Duration::from_secs(30);

/// What a sign-in gave.
pub struct Token<T> {
    value: Arc<T>,
    renew_at: Instant,
    expires_at: Instant,
}

impl<T> Token<T> {
    /// One that is renewed when `margin` of its `lifetime` is left, but not in its first half.
    pub fn new(value: T, lifetime: Duration, margin: Duration) -> Self {
        let lifetime = lifetime.min(Duration::from_secs(24 * 3600));
        let expires_at = Instant::now() + lifetime;
        Self {
            value: Arc::new(value),
            renew_at: expires_at - margin.min(lifetime / 2),
            expires_at,
        }
    }

    /// What authorises a call.
    pub fn value(&self) -> &Arc<T> {
        &self.value
    }
}

/// One account's token. Calls that need one at the same time share a sign-in.
pub struct TokenCache<T>(Mutex<State<T>>);

struct State<T> {
    token: Option<Token<T>>,
    failure: Option<(CloudError, Instant)>,
    last_discard: Option<Instant>,
}

impl<T> Default for TokenCache<T> {
    fn default() -> Self {
        let (token, failure, last_discard) = (None, None, None);
        Self(Mutex::new(State {
            token,
            failure,
            last_discard,
        }))
    }
}

impl<T> TokenCache<T> {
    /// The present token. `sign_in` is awaited only if a new one is due.
    pub async fn get(
        &self,
        sign_in: impl Future<Output = Result<Token<T>, CloudError>>,
    ) -> Result<Arc<T>, CloudError> {
        let (mut state, now) = (self.0.lock().await, Instant::now());
        match (&state.token, &state.failure) {
            (Some(token), _) if now < token.renew_at => return Ok(token.value.clone()),
            (_, Some((error, until))) if now < *until => return Err(error.clone()),
            _ => {}
        }
        let error = match sign_in.await {
            Ok(token) => return Ok(state.token.insert(token).value.clone()),
            Err(error) => error,
        };
        let now = Instant::now();
        if let Some(token) = state.token.as_mut().filter(|token| now < token.expires_at) {
            tracing::warn!(%error, "the token was not renewed; the old one serves until it expires");
            token.renew_at = token.expires_at.min(now + RENEWAL_RETRY);
            return Ok(token.value.clone());
        }
        state.failure = Some((error.clone(), now + FAILURE_HOLD));
        Err(error)
    }

    /// Forgets a token that the cloud rejected, and then calls `forget`, unless another call has
    /// replaced it already or the last was forgotten within `pause`. Says whether another token is worth a try.
    pub async fn discard(&self, rejected: &Arc<T>, pause: Duration, forget: impl FnOnce()) -> bool {
        let mut state = self.0.lock().await;
        if !(state.token.as_ref()).is_some_and(|token| Arc::ptr_eq(&token.value, rejected)) {
            return true;
        }
        if (state.last_discard).is_some_and(|last| last.elapsed() < pause) {
            return false;
        }
        (state.token, state.last_discard) = (None, Some(Instant::now()));
        forget();
        true
    }
}
