//! Where the CAs of client certificates come from: files, else the API server's own ConfigMap.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use clap::Args;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use kubemoor_controllers::{Tolerant, describe};
use kubemoor_model::ConfigError;
use tokio::{sync::Mutex, time::Instant};

use super::{
    identity::{Authority, ProxyRules, Trust},
    pem::{Pem, Reloading},
};
use crate::cli::values;

const NAMESPACE: &str = "kube-system";
const CONFIG_MAP: &str = "extension-apiserver-authentication";
const LOOKUP_PERIOD: Duration = Duration::from_secs(10);
/// Leaves a caller that also has a token the time for its review.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Args)]
pub(super) struct AuthorityFlags {
    /// The CAs whose client certificates name a user [default: the API server's]
    #[arg(long, value_name = "FILE", default_value = "")]
    client_ca_file: String,

    /// The CAs of front proxies, which name a user in headers [default: the API server's, and its
    /// names and headers too]
    #[arg(long, value_name = "FILE", default_value = "")]
    requestheader_client_ca_file: String,

    /// The common names that a front proxy may have [default: any]
    #[arg(long, value_name = "NAMES")]
    requestheader_allowed_names: Vec<String>,

    /// The headers for the user's name
    #[arg(long, value_name = "HEADERS", default_value = "x-remote-user")]
    requestheader_username_headers: Vec<String>,

    /// The headers for the user's UID
    #[arg(long, value_name = "HEADERS")]
    requestheader_uid_headers: Vec<String>,

    /// The headers for the user's groups
    #[arg(long, value_name = "HEADERS", default_value = "x-remote-group")]
    requestheader_group_headers: Vec<String>,

    /// How the headers for the user's other attributes begin
    #[arg(long, value_name = "PREFIXES", default_value = "x-remote-extra-")]
    requestheader_extra_headers_prefix: Vec<String>,

    /// Never ask the API server for its CAs
    #[arg(long)]
    authentication_skip_lookup: bool,

    /// If its CAs can't be read, take a caller with a certificate as anonymous, with no warning
    #[arg(long)]
    authentication_tolerate_lookup_failure: bool,
}

pub(super) struct Authorities {
    clients: Option<Reloading<Authority, 1>>,
    proxies: Option<(Reloading<Authority, 1>, Arc<ProxyRules>)>,
    lookup: Option<Lookup>,
}

/// Reads the ConfigMap only when a caller shows a certificate, so that nobody else needs the right.
struct Lookup {
    config_maps: Api<Tolerant<ConfigMap>>,
    tolerates_failure: bool,
    last: Mutex<LastLookup>,
}

#[derive(Default)]
struct LastLookup {
    at: Option<Instant>,
    /// The last answer, which outlasts later failures.
    trust: Option<Trust>,
}

/// The authorities in force, and whether some are missing because the lookup has failed.
pub(super) struct Known {
    pub(super) trust: Trust,
    pub(super) is_incomplete: bool,
}

impl Authorities {
    pub(super) fn new(flags: &AuthorityFlags, client: Option<Client>) -> Result<Self, ConfigError> {
        let from_file = |file: &str| match file {
            "" => Ok(None),
            file => Reloading::new([file.into()], Authority::parse).map(Some),
        };
        let (clients, rules) = (from_file(&flags.client_ca_file)?, flags.proxy_rules()?);
        let proxies = from_file(&flags.requestheader_client_ca_file)?;
        let looks_up =
            !flags.authentication_skip_lookup && (clients.is_none() || proxies.is_none());
        Ok(Self {
            clients,
            proxies: proxies.map(|file| (file, Arc::new(rules))),
            lookup: client.filter(|_| looks_up).map(|client| Lookup {
                config_maps: Api::namespaced(client, NAMESPACE),
                tolerates_failure: flags.authentication_tolerate_lookup_failure,
                last: Mutex::default(),
            }),
        })
    }

    /// Whether a client certificate could ever count.
    pub(super) fn has_any_source(&self) -> bool {
        self.clients.is_some() || self.proxies.is_some() || self.lookup.is_some()
    }

    pub(super) async fn current(&self) -> Known {
        let (mut trust, mut is_incomplete) = (Trust::default(), false);
        if let Some(lookup) = &self.lookup {
            match lookup.current().await {
                Some(published) => trust = published,
                None => is_incomplete = !lookup.tolerates_failure,
            }
        }
        if let Some(file) = &self.clients {
            trust.clients = Some(file.current());
        }
        if let Some((file, rules)) = &self.proxies {
            trust.proxies = Some((file.current(), Arc::clone(rules)));
        }
        Known {
            trust,
            is_incomplete,
        }
    }
}

impl AuthorityFlags {
    fn proxy_rules(&self) -> Result<ProxyRules, ConfigError> {
        let list = |flag, given| values::list(&format!("--requestheader-{flag}"), given);
        Ok(ProxyRules {
            allowed_names: list("allowed-names", &self.requestheader_allowed_names)?,
            username_headers: list("username-headers", &self.requestheader_username_headers)?,
            uid_headers: list("uid-headers", &self.requestheader_uid_headers)?,
            group_headers: list("group-headers", &self.requestheader_group_headers)?,
            extra_prefixes: list(
                "extra-headers-prefix",
                &self.requestheader_extra_headers_prefix,
            )?,
        })
    }
}

impl Lookup {
    /// `None` until a lookup has worked.
    async fn current(&self) -> Option<Trust> {
        let mut last = self.last.lock().await;
        if last.at.is_none_or(|at| at.elapsed() >= LOOKUP_PERIOD) {
            match self.read().await {
                Ok(trust) => last.trust = Some(trust),
                Err(cause) if self.tolerates_failure => {
                    tracing::debug!("cannot read the ConfigMap {NAMESPACE}/{CONFIG_MAP}: {cause}");
                }
                Err(cause) => tracing::warn!(
                    "cannot read the CAs of client certificates from the ConfigMap \
                     {NAMESPACE}/{CONFIG_MAP}: {cause}. The Role {CONFIG_MAP}-reader grants that, \
                     and --client-ca-file with --authentication-skip-lookup does without"
                ),
            }
            last.at = Some(Instant::now());
        }
        last.trust.clone()
    }

    async fn read(&self) -> Result<Trust, String> {
        let found = tokio::time::timeout(LOOKUP_TIMEOUT, self.config_maps.get_opt(CONFIG_MAP))
            .await
            .map_err(|_| "the API server did not answer in time")?
            .map_err(|error| describe(&error))?;
        let data = found.and_then(|found| found.0.data).unwrap_or_default();
        published(&data).map_err(|error| error.to_string())
    }
}

/// The ConfigMap's keys are named after the flags, and its lists are in JSON.
fn published(data: &BTreeMap<String, String>) -> Result<Trust, ConfigError> {
    let value = |key: &str| data.get(key).filter(|text| !text.trim().is_empty());
    let authority = |key: &str| {
        let pem = value(key).map(|text| Pem {
            origin: key.into(),
            bytes: text.as_bytes().into(),
        });
        pem.map(|pem| Authority::parse(&[pem]).map(Arc::new))
            .transpose()
    };
    let list = |key: &str| {
        let key = format!("requestheader-{key}");
        let list = serde_json::from_str::<Option<_>>(value(&key).map_or("null", String::as_str));
        (list.map(Option::unwrap_or_default))
            .map_err(|error| ConfigError::new(key, error.to_string()))
    };
    let rules = Arc::new(ProxyRules {
        allowed_names: list("allowed-names")?,
        username_headers: list("username-headers")?,
        uid_headers: list("uid-headers")?,
        group_headers: list("group-headers")?,
        extra_prefixes: list("extra-headers-prefix")?,
    });
    Ok(Trust {
        clients: authority("client-ca-file")?,
        proxies: authority("requestheader-client-ca-file")?.map(|authority| (authority, rules)),
    })
}
