//! What a command must know to stand in for a controller that runs on another machine.

use kubemoor_model::{CloudError, ConfigError, ConfigNeeds, CredentialSource};
use url::Url;

use crate::{
    api::{Ec2, Filter},
    auth::Sdk,
    config::Config,
    connect::{metadata_override, missing_settings},
};

/// What the config at `path` depends on.
pub fn needs(path: &str, config: &[u8]) -> Result<ConfigNeeds, ConfigError> {
    let config = Config::parse(path, config)?;
    let origin = |url: &Url| url.origin().ascii_serialization();
    Ok(ConfigNeeds {
        endpoints: config.overrides.iter().map(|it| origin(&it.url)).collect(),
        from_metadata: missing_settings(&config),
        metadata_endpoint: metadata_override(&config).as_ref().map(origin),
        credentials: CredentialSource::Environment,
    })
}

/// Whether this process has other credentials than an instance role's. It dials nothing.
pub async fn has_credentials() -> Result<bool, ConfigError> {
    Ok(Sdk::load(None).await?.has_own_credentials())
}

/// Reads how instances have set up their metadata service.
pub struct MetadataSettings(pub(crate) Ec2);

impl MetadataSettings {
    /// How many hops an instance's metadata token may travel: 0 if the service is off, and `None`
    /// if AWS doesn't say.
    pub async fn hop_limit(&self, instance: &str) -> Result<Option<u8>, CloudError> {
        let filters = [Filter::new("instance-id", [instance])];
        let listed = self.0.instances(&filters).await?;
        let options = listed.first().map(|it| &it.metadata_options);
        Ok(options.and_then(|it| match it.http_endpoint.as_str() {
            "disabled" => Some(0),
            _ => it.http_put_response_hop_limit.parse().ok(),
        }))
    }
}
