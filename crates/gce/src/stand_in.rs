//! What a command must know to stand in for a controller that runs on another machine.

use kubemoor_model::{
    CloudError, ConfigError, ConfigNeeds, CredentialSource, ErrorClass, GceInstance,
};
use serde_json::Value;
use url::Url;

use crate::{
    auth::KeyFile,
    config::{Config, SignIn},
    instances,
    names::{is_resource_name, last_segment},
    project::Project,
};

/// What the config at `path` depends on.
pub fn needs(path: &str, config: &[u8]) -> Result<ConfigNeeds, ConfigError> {
    let config = Config::parse(path, config)?;
    let (credentials, exchange) = match config.sign_in {
        SignIn::Metadata => (CredentialSource::Machine, None),
        SignIn::Exchange { url, .. } => (CredentialSource::Machine, Some(url)),
        SignIn::ApplicationDefault => (CredentialSource::Environment, None),
    };
    let api = config.api_endpoint.and_then(|it| Url::parse(&it).ok());
    let endpoints = api.into_iter().chain(exchange);
    let settings = [
        ("project-id", config.project),
        ("local-zone", config.local_zone),
        ("network-name", config.network),
    ];
    let missing = settings.into_iter().filter(|(_, value)| value.is_none());
    Ok(ConfigNeeds {
        endpoints: (endpoints.map(|url| url.origin().ascii_serialization())).collect(),
        from_metadata: missing.map(|(key, _)| key).collect(),
        metadata_endpoint: None,
        credentials,
    })
}

/// Whether this process has Application Default Credentials in a file. It dials nothing.
pub fn has_credentials() -> Result<bool, ConfigError> {
    Ok(KeyFile::find()?.is_some())
}

/// The name of the network that `host`'s own metadata would give.
pub(crate) async fn network_of(
    project: &Project,
    host: GceInstance<'_>,
) -> Result<String, CloudError> {
    let (zone, name) = (host.zone, host.name);
    let path = format!("projects/{}/zones/{zone}/instances/{name}", host.project);
    let fields = "networkInterfaces(network)";
    let instance: Value = project.api.get(instances::GET, &path, fields).await?;
    let link = instance["networkInterfaces"][0]["network"].as_str();
    let network = link.map(last_segment).filter(|it| is_resource_name(it));
    network.map(str::to_owned).ok_or_else(|| {
        let message = format!("the cloud config has no network-name, and {path} names no network");
        CloudError::new(ErrorClass::Invalid, message)
    })
}
