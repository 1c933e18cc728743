//! `azure.json`.

mod keys;
mod settings;
mod syntax;

use std::time::Duration;

use http::HeaderValue;
use kubemoor_input::file;
use kubemoor_model::{ConfigError, ConfigNeeds, CredentialSource, decode_text};
use secrecy::SecretString;
pub(crate) use settings::Settings;
use url::Url;

use crate::{
    arm::CloudSetting,
    auth::{Credential, NetworkTenant},
    balancer,
    routes::TableSetting,
};

const DISABLE: &str = "disableCloudProvider";

/// Reads an environment variable. An empty one counts as unset.
pub(crate) type Environment<'a> = &'a (dyn Fn(&str) -> Option<String> + Sync);

/// What the file and the environment say, checked.
pub(crate) struct Config {
    pub(crate) machines: MachineSetting,
    pub(crate) cloud: CloudSetting,
    pub(crate) credential: Credential,
    pub(crate) network_tenant: Option<NetworkTenant>,
    pub(crate) user_agent: Option<HeaderValue>,
    pub(crate) balancers: balancer::Settings,
    pub(crate) route_table: Option<TableSetting>,
}

/// Where the cluster's machines are.
pub(crate) struct MachineSetting {
    pub(crate) subscription: String,
    pub(crate) group: String,
    pub(crate) searched: Searched,
    pub(crate) not_found_grace: Duration,
}

/// Where Nodes without a provider ID are sought. The credential may have rights to no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Searched {
    pub(crate) named_vms: bool,
    pub(crate) uniform_sets: bool,
}

impl Config {
    pub(crate) fn parse(
        path: &str,
        bytes: &[u8],
        env: Environment<'_>,
    ) -> Result<Self, ConfigError> {
        let (settings, warnings) = Settings::parse_checked(path, bytes)?;
        for warning in warnings {
            tracing::warn!("{warning}");
        }
        let settings = &settings;
        refuse_unsupported(settings, env)?;
        if settings.flag(DISABLE)? {
            let cause = "it counts only when a running controller's file gains it, as upstream";
            settings.warn(DISABLE, cause);
        }
        let user_agent = settings
            .text("userAgent")?
            .map(HeaderValue::from_str)
            .transpose();
        let grace = settings.whole_number("nodeInstanceNotFoundGracePeriodInSeconds")?;
        let subscription = settings.required_name("subscriptionId")?.to_lowercase();
        let group = settings.required_name("resourceGroup")?.to_lowercase();
        let route_table = TableSetting::read(settings, &subscription, &group)?;
        let balancers = balancer::Settings::read(settings, &subscription, &group)?;
        let cloud = CloudSetting::read(settings, env)?;
        let credential = Credential::read(settings, env)?;
        Ok(Self {
            route_table,
            balancers,
            cloud,
            network_tenant: NetworkTenant::read(settings, env, &credential, &subscription)?,
            credential,
            user_agent: user_agent
                .map_err(|_| settings.error("userAgent", "expected one line of text"))?,
            machines: MachineSetting {
                searched: searched(settings)?,
                not_found_grace: Duration::from_secs(grace.into()),
                subscription,
                group,
            },
        })
    }
}

/// Names every such key at once, so that one edit of the file is enough.
fn refuse_unsupported(settings: &Settings, env: Environment<'_>) -> Result<(), ConfigError> {
    let mut refused = balancer::Settings::unsupported(settings)?;
    refused.extend(Credential::unsupported(settings, env)?);
    let Some(((key, cause), rest)) = refused.split_first() else {
        return Ok(());
    };
    let rest: String = rest
        .iter()
        .map(|(key, cause)| format!(". Also key {key}: {cause}"))
        .collect();
    Err(settings.error(key, format!("{cause}{rest}")))
}

fn searched(settings: &Settings) -> Result<Searched, ConfigError> {
    let vm_type = settings.text("vmType")?.unwrap_or("vmss");
    let uniform_sets = vm_type.eq_ignore_ascii_case("vmss");
    let only_uniform = uniform_sets
        && settings.flag("disableAvailabilitySetNodes")?
        && !settings.flag("enableVmssFlexNodes")?;
    Ok(Searched {
        named_vms: !only_uniform,
        uniform_sets,
    })
}

/// Reads a file that the config or the environment names. The error names it too.
pub(crate) fn read_small_file(path: &str) -> Result<Vec<u8>, String> {
    match file::read(path, file::SMALL) {
        Ok(bytes) if bytes.is_empty() => Err(format!("{path} is empty")),
        read => read.map_err(|error| format!("cannot read {path}: {error}")),
    }
}

/// Reads a file that holds one token.
pub(crate) fn read_token_file(path: &str) -> Result<SecretString, String> {
    let bytes = read_small_file(path)?;
    let text = decode_text(&bytes).map_err(|error| format!("{path} {error}"))?;
    match text.trim() {
        "" => Err(format!("{path} is empty")),
        token => Ok(token.into()),
    }
}

/// Whether a config is well formed without showing that it is whole: YAML with no braces around it.
pub fn may_be_cut(config: &[u8]) -> bool {
    Settings::parse("", config).is_ok() && !syntax::is_braced(config)
}

/// Whether a config has `disableCloudProvider`, upstream's way to stop a running controller.
pub fn asks_to_disable(config: &[u8]) -> bool {
    let flag = Settings::parse("", config).and_then(|file| file.flag(DISABLE));
    flag.unwrap_or(false)
}

/// What the config at `path` depends on.
pub fn needs(path: &str, config: &[u8]) -> Result<ConfigNeeds, ConfigError> {
    let settings = Settings::parse(path, config)?;
    let file = |key| {
        let path = settings.text(key)?;
        Ok::<_, ConfigError>(path.map(|it| CredentialSource::File(it.to_owned())))
    };
    // The order is that in which `Credential::read` chooses.
    let credentials = if settings.flag("useFederatedWorkloadIdentityExtension")? {
        file("aadFederatedTokenFile")?
    } else if settings.flag("useManagedIdentityExtension")? {
        Some(CredentialSource::Machine)
    } else if settings.has("aadClientSecret") {
        Some(CredentialSource::Inline)
    } else {
        file("aadClientCertPath")?
    };
    let endpoint = settings.text("resourceManagerEndpoint")?;
    let endpoint = endpoint.and_then(|text| Url::parse(text).ok());
    Ok(ConfigNeeds {
        endpoints: Vec::from_iter(endpoint.map(|url| url.origin().ascii_serialization())),
        credentials: credentials.unwrap_or_default(),
        ..ConfigNeeds::default()
    })
}
