//! The two kinds of HTTP client.

use std::time::Duration;

use kubemoor_input::file;
use kubemoor_model::{ConfigError, with_causes};
use reqwest::{Certificate, Client, ClientBuilder, Proxy, redirect};

use crate::Proxies;

const USER_AGENT: &str = concat!("kubemoor/", env!("CARGO_PKG_VERSION"));

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// Shorter than a call's timeout, so that the retry of a call that met a dead connection finds
/// none of that age in the pool.
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);

/// For a metadata service: no proxy, no redirects, and no roots, which a node may lack.
///
/// It limits only the time to connect. Each request brings its own timeout.
pub fn metadata_client() -> Result<Client, ConfigError> {
    build(
        Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .connect_timeout(Duration::from_secs(2)),
    )
}

/// For a cloud's API: the system's roots or `SSL_CERT_FILE`, plus `extra_roots`, and the proxy
/// variables.
pub fn cloud_client(extra_roots: Vec<Certificate>) -> Result<Client, ConfigError> {
    vet_roots()?;
    let proxies = Proxies::from_env();
    let builder = Client::builder()
        .proxy(Proxy::custom(move |target| proxies.route(target)))
        .pool_idle_timeout(IDLE_TIMEOUT)
        .tls_certs_merge(extra_roots)
        .connect_timeout(Duration::from_secs(10))
        .timeout(CALL_TIMEOUT);
    build(builder)
}

/// Refuses an `SSL_CERT_FILE` that the TLS library would read without end.
pub fn vet_roots() -> Result<(), ConfigError> {
    let path = std::env::var_os("SSL_CERT_FILE").unwrap_or_default();
    let place = || format!("SSL_CERT_FILE={}", path.display());
    file::vet(&path).map_err(|error| ConfigError::new(place(), error.to_string()))
}

fn build(builder: ClientBuilder) -> Result<Client, ConfigError> {
    builder
        .user_agent(USER_AGENT)
        // A redirect would carry tokens to an address that nobody configured.
        .redirect(redirect::Policy::none())
        .build()
        .map_err(|error| ConfigError::new("TLS roots or proxy settings", with_causes(&error)))
}
