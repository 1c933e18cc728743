//! Which source of credentials the environment chooses, and fetching from it.

use std::time::Duration;

use async_trait::async_trait;
use aws_config::{
    ecs::EcsCredentialsProvider,
    imds::{self, credentials::ImdsCredentialsProvider},
    profile::{ProfileFileCredentialsProvider, ProfileSet},
    provider_config::ProviderConfig,
    web_identity_token::WebIdentityTokenCredentialsProvider,
};
use aws_credential_types::{
    Credentials,
    provider::{ProvideCredentials, SharedCredentialsProvider},
};
use kubemoor_model::{CloudError, ConfigError, ErrorClass, with_causes};
use tokio::time::timeout;

use super::{
    keyring::Source,
    sdk::variable,
    shared_files::{SharedFiles, profile_name},
};

/// What upstream's SDK gives `credential_process`, the slowest source.
const FETCH_TIMEOUT: Duration = Duration::from_secs(60);
const PROFILE_KEYS: [&str; 3] = ["aws_access_key_id", "role_arn", "credential_process"];
const SINGLE_SIGN_ON_KEYS: [&str; 2] = ["sso_session", "sso_start_url"];
const AGENT_VARIABLES: [&str; 2] = [
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
];

/// The sources, in the order of upstream's SDK. One is chosen at start and kept, so that a file
/// which is empty while it is renewed never changes our identity.
#[derive(Clone)]
pub(super) enum Origin {
    Variables(Credentials),
    WebIdentity,
    Profile,
    Agent,
    InstanceRole,
}

impl Origin {
    pub(super) fn choose(profiles: &ProfileSet) -> Result<Self, ConfigError> {
        let either = |name, older| variable(name).or_else(|| variable(older));
        let id = either("AWS_ACCESS_KEY_ID", "AWS_ACCESS_KEY");
        let secret = either("AWS_SECRET_ACCESS_KEY", "AWS_SECRET_KEY");
        let in_profile = |key: &&str| profiles.get(key).is_some();
        if let Some((id, secret)) = id.zip(secret) {
            let token = variable("AWS_SESSION_TOKEN").map(|token| token.trim().to_owned());
            let keys = Credentials::new(id.trim(), secret.trim(), token, None, "variables");
            Ok(Self::Variables(keys))
        } else if variable("AWS_WEB_IDENTITY_TOKEN_FILE").is_some() {
            Ok(Self::WebIdentity)
        } else if PROFILE_KEYS.iter().any(in_profile) {
            Ok(Self::Profile)
        } else if let Some(key) = SINGLE_SIGN_ON_KEYS.into_iter().find(in_profile) {
            let place = format!("AWS profile {}, key {key}", profile_name());
            Err(ConfigError::new(place, "single sign-on is not supported"))
        } else if AGENT_VARIABLES
            .into_iter()
            .any(|name| variable(name).is_some())
        {
            Ok(Self::Agent)
        } else {
            Ok(Self::InstanceRole)
        }
    }
}

/// Fetches through the SDK's providers. They keep what they have read, so each fetch has new ones.
pub(crate) struct SdkSource {
    pub(super) origin: Origin,
    pub(super) providers: ProviderConfig,
    pub(super) metadata: imds::Client,
}

impl SdkSource {
    async fn provider(&self) -> Result<SharedCredentialsProvider, ConfigError> {
        let config = &self.providers;
        let instance_role = || {
            let builder = ImdsCredentialsProvider::builder().configure(config);
            builder.imds_client(self.metadata.clone()).build()
        };
        Ok(match &self.origin {
            Origin::Variables(keys) => SharedCredentialsProvider::new(keys.clone()),
            Origin::WebIdentity => {
                let builder = WebIdentityTokenCredentialsProvider::builder().configure(config);
                SharedCredentialsProvider::new(builder.build())
            }
            Origin::Profile => {
                let builder = ProfileFileCredentialsProvider::builder()
                    .configure(config)
                    .profile_files(SharedFiles::read().await?.texts)
                    .profile_name(profile_name())
                    // A profile that names the instance role must use our metadata endpoint too.
                    .with_custom_provider("Ec2InstanceMetadata", instance_role());
                SharedCredentialsProvider::new(builder.build())
            }
            Origin::Agent => {
                let builder = EcsCredentialsProvider::builder().configure(config);
                SharedCredentialsProvider::new(builder.build())
            }
            Origin::InstanceRole => SharedCredentialsProvider::new(instance_role()),
        })
    }
}

#[async_trait]
impl Source for SdkSource {
    async fn fetch(&self) -> Result<Credentials, CloudError> {
        let provider = self.provider().await;
        let provider = provider.map_err(|error| denied(&error.to_string()))?;
        provider.fetch().await
    }
}

#[async_trait]
impl Source for SharedCredentialsProvider {
    async fn fetch(&self) -> Result<Credentials, CloudError> {
        match timeout(FETCH_TIMEOUT, self.provide_credentials()).await {
            Ok(outcome) => outcome.map_err(|error| denied(&with_causes(&error))),
            Err(_) => Err(denied(&format!("no answer in {FETCH_TIMEOUT:?}"))),
        }
    }
}

fn denied(cause: &str) -> CloudError {
    let message = format!("cannot get AWS credentials: {cause}");
    CloudError::new(ErrorClass::Denied, message)
}

#[cfg(test)]
mod tests {
    use aws_credential_types::credential_fn::provide_credentials_fn;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_provider_that_never_answers_is_given_up_on() {
        let silent = SharedCredentialsProvider::new(provide_credentials_fn(std::future::pending));
        let error = silent.fetch().await.unwrap_err();
        assert!(error.message.contains("no answer"), "{error}");
    }
}
