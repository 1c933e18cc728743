//! The one place that names every cloud's crate.

use std::time::Duration;

use futures::future::join_all;
use kubemoor_metadata::Endpoint;
use kubemoor_model::{
    Account, Cloud, CloudError, ConfigError, ConfigNeeds, ConnectError, ErrorClass, ProviderId,
};
use kubemoor_transport::CallMetrics;
use tokio::time::timeout;

use super::{Setting, source::Source};

/// A Secret is otherwise waited for until the API server answers.
const READ_ONCE_WITHIN: Duration = Duration::from_secs(6);

/// What every account is opened with, besides its config.
pub(crate) struct Connector {
    pub(crate) allow_untagged_cloud: bool,
    pub(crate) metadata_endpoint: Option<Endpoint>,
    /// The process stands in for a controller that runs elsewhere.
    pub(crate) stands_in: bool,
    /// That controller's machine, which tells what its config leaves to instance metadata.
    pub(crate) machine: Option<ProviderId>,
}

impl Setting {
    async fn read_once(&self) -> Result<Vec<u8>, ConnectError> {
        let unread = |_| {
            let message = format!("cannot read {} in {READ_ONCE_WITHIN:?}", self.source);
            CloudError::new(ErrorClass::Transient, message)
        };
        let text = timeout(READ_ONCE_WITHIN, self.source.first()).await;
        Ok(text.map_err(unread)??)
    }

    /// Says what its config depends on, and keeps that text, so that what was judged is what is used.
    pub(crate) async fn settle(&mut self) -> Result<ConfigNeeds, ConnectError> {
        let (place, text) = (self.source.to_string(), self.read_once().await?);
        let needs = match self.cloud {
            Cloud::Aws => kubemoor_aws::stand_in::needs(&place, &text)?,
            Cloud::Gce => kubemoor_gce::stand_in::needs(&place, &text)?,
            Cloud::Azure => kubemoor_azure::needs(&place, &text)?,
            Cloud::OpenStack => ConfigNeeds::default(),
        };
        if !matches!(self.source, Source::Absent) {
            self.supply(place, text);
        }
        Ok(needs)
    }
}

/// For calls that nobody scrapes.
fn uncounted(cloud: Cloud) -> CallMetrics {
    CallMetrics::register(&mut Default::default(), cloud)
}

impl Connector {
    /// Connects each setting, with no retry and no reloading. Each comes with its source.
    pub(crate) async fn connect_once(
        &self,
        settings: &[Setting],
    ) -> Vec<(String, Result<Account, ConnectError>)> {
        let connect = async |setting: &Setting| {
            let outcome = async {
                let text = setting.read_once().await?;
                self.connect(setting, &text, uncounted(setting.cloud)).await
            };
            (setting.source.to_string(), outcome.await)
        };
        join_all(settings.iter().map(connect)).await
    }

    /// The lowest metadata hop limit of these AWS instances. `None` unless it is known for all.
    pub(crate) async fn lowest_hop_limit(
        &self,
        setting: &Setting,
        instances: &[&str],
    ) -> Option<u8> {
        let read = async {
            let text = setting.read_once().await.ok()?;
            let connected = self
                .connect_aws(setting, &text, uncounted(Cloud::Aws))
                .await;
            let (_, metadata) = connected.ok()?;
            let limits = join_all(instances.iter().map(|id| metadata.hop_limit(id))).await;
            limits.into_iter().map(|limit| limit.ok().flatten()).min()?
        };
        timeout(READ_ONCE_WITHIN, read).await.ok()?
    }

    async fn connect_aws(
        &self,
        setting: &Setting,
        text: &[u8],
        metrics: CallMetrics,
    ) -> Result<(Account, kubemoor_aws::stand_in::MetadataSettings), ConnectError> {
        let path = setting.source.to_string();
        let config = kubemoor_aws::ConfigFile {
            path: &path,
            bytes: text,
        };
        let metadata_endpoint = self.metadata_endpoint.as_ref().map(Endpoint::to_string);
        let options = kubemoor_aws::Options {
            config: (!matches!(setting.source, Source::Absent)).then_some(config),
            allow_untagged_cloud: self.allow_untagged_cloud,
            is_one_of_several: setting.has_siblings,
            metadata_endpoint: metadata_endpoint.as_deref(),
            metrics,
        };
        kubemoor_aws::connect_as(options, self.machine.as_ref()).await
    }

    pub(super) async fn connect(
        &self,
        setting: &Setting,
        text: &[u8],
        metrics: CallMetrics,
    ) -> Result<Account, ConnectError> {
        let path = setting.source.to_string();
        let has_config = !matches!(setting.source, Source::Absent);
        let metadata_endpoint = self.metadata_endpoint.as_ref().map(Endpoint::to_string);
        match setting.cloud {
            Cloud::Aws => Ok(self.connect_aws(setting, text, metrics).await?.0),
            Cloud::Gce => {
                let bytes = text.into();
                let options = kubemoor_gce::Options {
                    config: has_config.then_some(kubemoor_gce::ConfigFile { path, bytes }),
                    metadata_endpoint: self.metadata_endpoint.clone(),
                    metrics,
                };
                match self.stands_in {
                    true => kubemoor_gce::connect_as(options, self.machine.as_ref()).await,
                    false => kubemoor_gce::connect(options).await,
                }
            }
            Cloud::Azure => {
                let options = kubemoor_azure::Options {
                    config_path: path,
                    config: text.into(),
                    metadata_endpoint,
                    metrics,
                };
                kubemoor_azure::connect(options).await
            }
            cloud @ Cloud::OpenStack => {
                Err(ConfigError::new(path, format!("kubemoor cannot call {cloud}'s API")).into())
            }
        }
    }
}
