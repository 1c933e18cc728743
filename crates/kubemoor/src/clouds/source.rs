//! Where a cloud config comes from, and noticing that it changed.

use std::{
    fmt,
    path::PathBuf,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use kubemoor_controllers::{Tolerant, describe};
use kubemoor_model::ConfigError;
use tokio::time::{sleep, timeout};

use super::mount::FileMount;
use crate::config_file;

// Reading again, unlike a watch, survives symlink swaps and remounts, and needs only `get`.
const FILE_PERIOD: Duration = Duration::from_secs(1);
const SECRET_PERIOD: Duration = Duration::from_secs(3);
const SECRET_TIMEOUT: Duration = Duration::from_secs(20);

/// How long new text must stay as it is, as a file may be read while it is being written.
const SETTLE: Duration = Duration::from_millis(500);
const REPEAT_WARNING_AFTER: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(super) enum Source {
    /// AWS and GCE need no config on their own machines.
    Absent,
    File(PathBuf),
    Secret(Box<SecretKey>),
    /// Text that has been read already, and where that was.
    Supplied(String, Vec<u8>),
}

#[derive(Clone)]
pub(super) struct SecretKey {
    pub(super) secrets: Api<Tolerant<Secret>>,
    pub(super) namespace: String,
    pub(super) name: String,
    pub(super) key: String,
}

enum Unreadable {
    Wrong(ConfigError),
    /// It may still come, as on a cluster that is being built.
    NotYet(String),
}

impl Source {
    /// The text at start. A Secret is waited for; a file must be there.
    pub(super) async fn first(&self) -> Result<Vec<u8>, ConfigError> {
        let mut warnings = RepeatedWarning::default();
        loop {
            match self.read().await {
                Ok(text) => return Ok(text),
                Err(Unreadable::Wrong(error)) => return Err(error),
                Err(Unreadable::NotYet(cause)) => {
                    warnings.log(format!("waiting for the cloud config in {self}: {cause}"));
                }
            }
            sleep(SECRET_PERIOD).await;
        }
    }

    pub(super) fn own_mount(&self) -> Option<FileMount> {
        match self {
            Self::File(path) => FileMount::of(path),
            Self::Absent | Self::Secret(_) | Self::Supplied(..) => None,
        }
    }

    /// Waits until the text is other than `old`.
    pub(super) async fn changed_from(&self, old: &[u8]) -> Vec<u8> {
        let period = match self {
            Self::Absent | Self::Supplied(..) => return std::future::pending().await,
            Self::File(_) => FILE_PERIOD,
            Self::Secret(_) => SECRET_PERIOD,
        };
        let mut warnings = RepeatedWarning::default();
        loop {
            sleep(period).await;
            match self.read().await {
                Ok(text) if text == old => {}
                Ok(text) => {
                    sleep(SETTLE).await;
                    if self.read().await.is_ok_and(|again| again == text) {
                        return text;
                    }
                }
                Err(Unreadable::Wrong(ConfigError { cause, .. }) | Unreadable::NotYet(cause)) => {
                    warnings.log(format!("keeping the old cloud config: {self}: {cause}"));
                }
            }
        }
    }

    async fn read(&self) -> Result<Vec<u8>, Unreadable> {
        match self {
            Self::Absent => Ok(Vec::new()),
            Self::Supplied(_, text) => Ok(text.clone()),
            Self::File(path) => config_file::read(path).map_err(Unreadable::Wrong),
            Self::Secret(place) => {
                let mut data = place.fetch().await.map_err(Unreadable::NotYet)?.data;
                let data = data.get_or_insert_default();
                data.remove(&place.key).map(|text| text.0).ok_or_else(|| {
                    let keys: Vec<_> = data.keys().collect();
                    let cause = format!("no such key; it has {keys:?} (see --cloud-config-key)");
                    Unreadable::Wrong(ConfigError::new(self.to_string(), cause))
                })
            }
        }
    }
}

impl SecretKey {
    async fn fetch(&self) -> Result<Secret, String> {
        match timeout(SECRET_TIMEOUT, self.secrets.get(&self.name)).await {
            Ok(reply) => reply.map(|found| found.0).map_err(|error| describe(&error)),
            Err(_) => Err("the API server did not answer in time".into()),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Absent => f.write_str("--cloud-config (not given)"),
            Self::File(path) => path.display().fmt(f),
            Self::Supplied(place, _) => f.write_str(place),
            Self::Secret(at) => write!(f, "Secret {}/{}, key {}", at.namespace, at.name, at.key),
        }
    }
}

/// Keeps a lasting failure from filling the log.
#[derive(Default)]
struct RepeatedWarning {
    last: Option<(String, Instant)>,
}

impl RepeatedWarning {
    fn log(&mut self, warning: String) {
        let is_repeat = |(said, at): &(String, Instant)| {
            *said == warning && at.elapsed() < REPEAT_WARNING_AFTER
        };
        if !self.last.as_ref().is_some_and(is_repeat) {
            tracing::warn!("{warning}");
            self.last = Some((warning, Instant::now()));
        }
    }
}
