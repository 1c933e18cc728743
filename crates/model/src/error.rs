//! Errors that cross crates.

use std::{error::Error, time::Duration};

/// Whatever has made no progress for this long is stuck, and gets an Event.
pub const STUCK_AFTER: Duration = Duration::from_secs(30);
/// A resource that is absent for longer than this is missing, and not merely new.
const LONGEST_LAG: Duration = Duration::from_secs(5);

/// What a caller can do about a [`CloudError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorClass {
    /// Over the rate limit for this kind of call. The call had no effect.
    Throttled,
    /// One resource can't be used just now: it is being written, has spent a limit of its own, is
    /// still in use or is not visible yet. The call had no effect.
    Busy,
    /// Someone else wrote first: observe again and replan.
    Conflict,
    /// Something on the call's path is absent. That alone never proves a machine gone.
    NotFound,
    /// The credentials are bad or lack a right.
    Denied,
    /// The request is refused for what it asks, a resource quota included.
    Invalid,
    /// May pass by itself. The call had no effect.
    Transient,
    /// A write that may or may not have landed.
    OutcomeUnknown,
}

/// A failed call to a cloud. Its text holds no secret, so it may go into logs and Events.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct CloudError {
    /// What can be done about it.
    pub class: ErrorClass,
    /// The cloud's own error code, or empty.
    pub code: String,
    /// The HTTP status with which the cloud's API refused the call, if that is known.
    pub status: Option<u16>,
    /// The call and the cause.
    pub message: String,
    /// How long the cloud asked us to wait.
    pub retry_after: Option<Duration>,
}

impl CloudError {
    /// An error with no code.
    pub fn new(class: ErrorClass, message: impl Into<String>) -> Self {
        Self {
            class,
            code: String::new(),
            status: None,
            message: message.into(),
            retry_after: None,
        }
    }

    /// Adds the cloud's own error code.
    #[must_use]
    pub fn with_code(mut self, code: impl Into<String>) -> Self {
        self.code = code.into();
        self
    }

    /// Whether a call that has failed like this for so long is only waiting, as calls to a sound
    /// cloud do. Nobody is told of that.
    pub fn is_ordinary_wait(&self, so_far: Duration) -> bool {
        let patience = match self.class {
            ErrorClass::Throttled | ErrorClass::Busy | ErrorClass::Conflict => STUCK_AFTER,
            ErrorClass::NotFound => LONGEST_LAG,
            _ => Duration::ZERO,
        };
        so_far.saturating_add(self.retry_after.unwrap_or_default()) < patience
    }
}

/// A setting that the operator must correct. Commands exit with 2.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {cause}")]
pub struct ConfigError {
    /// The flag, or the file and then the line or key.
    pub place: String,
    /// What is wrong there.
    pub cause: String,
}

impl ConfigError {
    /// Says what is wrong, and where.
    pub fn new(place: impl Into<String>, cause: impl Into<String>) -> Self {
        Self {
            place: place.into(),
            cause: cause.into(),
        }
    }
}

/// Why a cloud config did not become an [`Account`](crate::Account).
#[derive(Clone, Debug, thiserror::Error)]
pub enum ConnectError {
    /// The config is wrong.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The config leaves something to instance metadata, which did not tell.
    #[error(transparent)]
    Cloud(#[from] CloudError),
}

/// Text from outside for a message: in quotes, cut short and with its line breaks escaped.
pub fn quoted(text: &str) -> String {
    let start: String = text.chars().take(160).collect();
    let more = if start.len() < text.len() { "…" } else { "" };
    format!("{start:?}{more}")
}

/// A server's words, on one line and short enough for an Event.
pub fn excerpt(text: &str) -> String {
    let plain = |c: char| if c.is_control() { ' ' } else { c };
    text.chars().take(600).map(plain).collect()
}

/// The first few of `all` in order, and how many more there are.
pub fn some_of(all: &[impl AsRef<str>]) -> String {
    let mut named: Vec<_> = all.iter().map(AsRef::as_ref).collect();
    named.sort_unstable();
    named.truncate(5);
    match all.len() - named.len() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

/// An error and its sources on one line, leaving out those that only repeat what is there.
pub fn with_causes(error: &dyn Error) -> String {
    let mut text = error.to_string();
    let mut source = error.source();
    while let Some(cause) = source {
        let said = cause.to_string();
        if !text.contains(&said) {
            text.push_str(": ");
            text.push_str(&said);
        }
        source = cause.source();
    }
    text
}
