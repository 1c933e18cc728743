//! Static pods: the kubelet's manifest folder, kept in step with instance metadata.

mod check;
mod manifest;
mod names;
mod outline;
mod plan;
mod user_data;

use std::{fs, io::ErrorKind, path::PathBuf, time::Duration};

use kubemoor_metadata::{AttributeWatch, Metadata, MetadataError, delays, retry};
use kubemoor_model::Cloud;
use tokio::time::{Instant, sleep, sleep_until};

use crate::{
    BootError,
    files::{self, DRAFT_PREFIX, Drafts, Readers, failed},
};
use plan::Files;

const POLL_PERIOD: Duration = Duration::from_secs(10);
/// Keeps a server that answers long polls at once from making us spin.
const WATCH_SPACING: Duration = Duration::from_millis(250);

/// What `kubemoor static-pods` was asked to do.
pub struct StaticPods {
    /// Where the manifests come from.
    pub metadata: Metadata,
    /// The attribute that holds them on GCE.
    pub key: String,
    /// The kubelet's `staticPodPath`.
    pub folder: PathBuf,
}

enum Content {
    Attribute(String),
    UserData(Vec<u8>),
}

impl StaticPods {
    /// Brings the folder up to date once, asking metadata for as long as `patience`.
    pub async fn once(&self, patience: Duration) -> Result<(), BootError> {
        let read = || async {
            self.read(&mut self.metadata.watch_attribute(&self.key))
                .await
        };
        let count = self.apply(retry(patience, read).await?)?;
        tracing::info!("{}", self.summary(count));
        Ok(())
    }

    /// Keeps the folder up to date until it is dropped. Each state is logged once.
    pub async fn follow(&self) {
        let mut watch = self.metadata.watch_attribute(&self.key);
        let period = if self.is_on_gce() {
            WATCH_SPACING
        } else {
            POLL_PERIOD
        };
        let mut retries = delays();
        let mut said = String::new();
        loop {
            let began = Instant::now();
            let content = self.read(&mut watch).await;
            let outcome = content
                .map_err(BootError::from)
                .and_then(|content| self.apply(content));
            let state = match &outcome {
                Ok(count) => self.summary(*count),
                Err(error) => format!("the static pods stay as they are: {error}"),
            };
            match &outcome {
                _ if state == said => {}
                Ok(_) => tracing::info!("{state}"),
                Err(_) => tracing::error!("{state}"),
            }
            said = state;
            if let Err(BootError::Metadata(_) | BootError::File { .. }) = outcome {
                // A new watch answers at once, where the old one would wait for a change.
                watch = self.metadata.watch_attribute(&self.key);
                sleep(retries.next().unwrap_or(POLL_PERIOD)).await;
            } else {
                retries = delays();
                sleep_until(began + period).await;
            }
        }
    }

    fn is_on_gce(&self) -> bool {
        self.metadata.cloud() == Cloud::Gce
    }

    fn source(&self) -> String {
        match self.is_on_gce() {
            true => format!("the attribute {}", self.key),
            false => "the user data".to_owned(),
        }
    }

    fn summary(&self, count: usize) -> String {
        match count {
            0 => format!("no manifest in {}, so no static pods", self.source()),
            _ => format!("static pods from {}: {count}", self.source()),
        }
    }

    async fn read(&self, watch: &mut AttributeWatch<'_>) -> Result<Content, MetadataError> {
        match self.is_on_gce() {
            true => watch.next().await.map(Content::Attribute),
            false => self.metadata.user_data().await.map(Content::UserData),
        }
    }

    /// Returns the number of Pods.
    fn apply(&self, content: Content) -> Result<usize, BootError> {
        let wanted = match content {
            Content::Attribute(text) => plan::from_manifest(text),
            Content::UserData(data) => plan::from_user_data(&data),
        };
        let wanted = wanted.map_err(|cause| BootError::Invalid {
            place: self.source(),
            cause,
        })?;
        let surplus = self.surplus(&wanted)?;
        let mut drafts = Drafts::default();
        for (name, pod) in &wanted {
            drafts.add(&self.folder.join(name), pod.as_bytes(), Readers::Owner)?;
        }
        // Old pods go first, since a renamed one may need their ports.
        for path in surplus {
            files::remove(&path)?;
            tracing::info!(file = %path.display(), "removed");
        }
        for path in drafts.publish()? {
            tracing::info!(file = %path.display(), "wrote");
        }
        Ok(wanted.len())
    }

    /// Our files that are no longer wanted, and drafts that a crash left behind.
    fn surplus(&self, wanted: &Files) -> Result<Vec<PathBuf>, BootError> {
        let entries = match fs::read_dir(&self.folder).and_then(Iterator::collect) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::<fs::DirEntry>::new(),
            listed => listed.map_err(failed("list", &self.folder))?,
        };
        let is_surplus = |entry: &&fs::DirEntry| {
            let name = entry.file_name();
            let name = name.to_str().unwrap_or_default();
            let is_stale = plan::is_ours(name) && !wanted.contains_key(name);
            (is_stale || name.starts_with(DRAFT_PREFIX))
                && entry.file_type().is_ok_and(|kind| kind.is_file())
        };
        Ok(entries
            .iter()
            .filter(is_surplus)
            .map(fs::DirEntry::path)
            .collect())
    }
}
