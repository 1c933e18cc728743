//! The SDK's view of the environment: variables, shared files and the source of credentials.

use aws_config::{BehaviorVersion, SdkConfig, imds, provider_config::ProviderConfig};
use kubemoor_input::{env, file};
use kubemoor_model::{ConfigError, decode_text};
use kubemoor_transport::{cloud_client, metadata_client};
use reqwest::{Certificate, Client};
use url::Url;

use super::{
    connector::Connector,
    metadata::Metadata,
    origin::{Origin, SdkSource},
    shared_files::{SharedFiles, profile_name},
};
use crate::region::Region;

/// The variables that name files which the SDK reads by itself, at each fetch.
const TOKEN_FILES: [&str; 2] = [
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
];

pub(crate) struct Sdk {
    settings: SdkConfig,
    providers: ProviderConfig,
    metadata: Metadata,
    cloud_client: Client,
    origin: Origin,
}

impl Sdk {
    /// Reads variables and files, and dials nothing.
    pub(crate) async fn load(metadata_url: Option<&Url>) -> Result<Self, ConfigError> {
        vet_token_files()?;
        let SharedFiles { texts, profiles } = SharedFiles::read().await?;
        let bundle = variable("AWS_CA_BUNDLE").or(profiles.get("ca_bundle").map(str::to_owned));
        let cloud_client = cloud_client(
            bundle
                .as_deref()
                .map(read_bundle)
                .transpose()?
                .unwrap_or_default(),
        )?;
        let connector = Connector {
            cloud: cloud_client.clone(),
            direct: metadata_client()?,
        };
        let http = connector.into_http_client();
        let settings = aws_config::defaults(BehaviorVersion::latest())
            .http_client(http.clone())
            // Or it would ask metadata for a region, which is never taken from here.
            .region(None::<aws_config::Region>)
            .no_credentials()
            .profile_files(texts)
            .profile_name(profile_name())
            .load()
            .await;
        let providers = ProviderConfig::without_region()
            .with_http_client(http)
            .with_behavior_version(Some(BehaviorVersion::latest()))
            .with_use_fips(settings.use_fips())
            .with_use_dual_stack(settings.use_dual_stack());

        let mut client = imds::Client::builder()
            .configure(&providers)
            .max_attempts(2);
        if let Some(url) = metadata_url {
            let chosen = client.endpoint(url.origin().ascii_serialization());
            client = chosen
                .map_err(|error| ConfigError::new("the metadata endpoint", error.to_string()))?;
        }
        Ok(Self {
            settings,
            providers,
            metadata: Metadata {
                client: client.build(),
                disabled: is_true("AWS_EC2_METADATA_DISABLED"),
            },
            cloud_client,
            origin: Origin::choose(&profiles)?,
        })
    }

    /// Whether something other than the instance role offers credentials.
    pub(crate) fn has_own_credentials(&self) -> bool {
        !matches!(self.origin, Origin::InstanceRole)
    }

    pub(crate) fn settings(&self) -> &SdkConfig {
        &self.settings
    }

    pub(crate) fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    pub(crate) fn cloud_client(&self) -> Client {
        self.cloud_client.clone()
    }

    pub(crate) fn credential_source(&self, region: &Region) -> SdkSource {
        let region = aws_config::Region::new(region.to_string());
        SdkSource {
            origin: self.origin.clone(),
            providers: self.providers.clone().with_region(Some(region)),
            metadata: self.metadata.client.clone(),
        }
    }
}

pub(super) fn variable(name: &str) -> Option<String> {
    env::var(name).filter(|value| !value.trim().is_empty())
}

fn is_true(name: &str) -> bool {
    variable(name).is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

fn vet_token_files() -> Result<(), ConfigError> {
    for name in TOKEN_FILES {
        if let Some(path) = variable(name) {
            let place = format!("{name} {path}");
            file::vet(&path).map_err(|error| ConfigError::new(place, error.to_string()))?;
        }
    }
    Ok(())
}

fn read_bundle(path: &str) -> Result<Vec<Certificate>, ConfigError> {
    let bad = |cause: String| ConfigError::new(format!("AWS_CA_BUNDLE {path}"), cause);
    let pem = file::read(path, file::LARGE).map_err(|error| bad(error.to_string()))?;
    let pem = decode_text(&pem).map_err(|error| bad(error.to_string()))?;
    match Certificate::from_pem_bundle(pem.as_bytes()) {
        Ok(roots) if !roots.is_empty() => Ok(roots),
        _ => Err(bad("is not a list of PEM certificates".to_owned())),
    }
}
