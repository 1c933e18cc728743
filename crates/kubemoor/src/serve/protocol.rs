//! The TLS versions, cipher suites and key exchanges that the port offers.

use std::sync::Arc;

use clap::Args;
use kubemoor_model::ConfigError;
use rustls::{
    ConfigBuilder, ServerConfig, SignatureAlgorithm, SupportedCipherSuite, WantsVerifier,
    crypto::{CryptoProvider, SupportedKxGroup, aws_lc_rs},
    version::{TLS12, TLS13},
};

use crate::cli::values;

/// The suites that Go has and rustls lacks, after the `TLS_` that starts their names.
const LEGACY_SUITES: [&str; 16] = [
    "ECDHE_ECDSA_WITH_AES_128_CBC_SHA",
    "ECDHE_ECDSA_WITH_AES_128_CBC_SHA256",
    "ECDHE_ECDSA_WITH_AES_256_CBC_SHA",
    "ECDHE_ECDSA_WITH_RC4_128_SHA",
    "ECDHE_RSA_WITH_3DES_EDE_CBC_SHA",
    "ECDHE_RSA_WITH_AES_128_CBC_SHA",
    "ECDHE_RSA_WITH_AES_128_CBC_SHA256",
    "ECDHE_RSA_WITH_AES_256_CBC_SHA",
    "ECDHE_RSA_WITH_RC4_128_SHA",
    "RSA_WITH_3DES_EDE_CBC_SHA",
    "RSA_WITH_AES_128_CBC_SHA",
    "RSA_WITH_AES_128_CBC_SHA256",
    "RSA_WITH_AES_128_GCM_SHA256",
    "RSA_WITH_AES_256_CBC_SHA",
    "RSA_WITH_AES_256_GCM_SHA384",
    "RSA_WITH_RC4_128_SHA",
];

#[derive(Args)]
pub(super) struct ProtocolFlags {
    /// VersionTLS12 or VersionTLS13; nothing older is ever offered
    #[arg(long, value_name = "VERSION", default_value = "")]
    tls_min_version: String,

    /// The cipher suites for TLS 1.2, by Go's names [default: ECDHE with AES-GCM or ChaCha20]
    #[arg(long, value_name = "NAMES")]
    tls_cipher_suites: Vec<String>,

    /// The key exchanges, by number, such as 29 for X25519 [default: 4588,24,29,23]
    #[arg(long, value_name = "NUMBERS")]
    tls_curve_preferences: Vec<String>,
}

/// A server's settings so far: all but the certificates.
pub(super) type Protocol = ConfigBuilder<ServerConfig, WantsVerifier>;

impl ProtocolFlags {
    pub(super) fn protocol(&self) -> Result<Protocol, ConfigError> {
        let mut provider = aws_lc_rs::default_provider();
        let suites = values::list("--tls-cipher-suites", &self.tls_cipher_suites)?;
        if !suites.is_empty() {
            provider.cipher_suites = cipher_suites(&suites)?;
        }
        let curves = values::list("--tls-curve-preferences", &self.tls_curve_preferences)?;
        if !curves.is_empty() {
            provider.kx_groups = key_exchanges(&curves)?;
        }
        let flag = "--tls-min-version";
        let versions: &[_] = match self.tls_min_version.as_str() {
            "" | "VersionTLS12" => &[&TLS13, &TLS12],
            old @ ("VersionTLS10" | "VersionTLS11") => {
                tracing::info!("{flag} allows {old}, but nothing older than TLS 1.2 is offered");
                &[&TLS13, &TLS12]
            }
            "VersionTLS13" => {
                provider.cipher_suites.retain(is_tls13);
                &[&TLS13]
            }
            _ => {
                return Err(ConfigError::new(
                    flag,
                    "expected VersionTLS12 or VersionTLS13",
                ));
            }
        };
        ServerConfig::builder_with_provider(Arc::new(provider))
            .with_protocol_versions(versions)
            .map_err(|error| ConfigError::new("--tls-curve-preferences", error.to_string()))
    }
}

/// The kind of key with which a self-signed certificate can use the suites of `provider`.
/// Upstream's is always RSA, so a list may have no other kind. ECDSA's is far quicker to make.
pub(super) fn key_algorithm(provider: &CryptoProvider) -> &'static rcgen::SignatureAlgorithm {
    let has_suite_for = |algorithm| {
        let mut suites = provider.cipher_suites.iter();
        suites.any(|suite| !is_tls13(suite) && suite.usable_for_signature_algorithm(algorithm))
    };
    if has_suite_for(SignatureAlgorithm::RSA) && !has_suite_for(SignatureAlgorithm::ECDSA) {
        &rcgen::PKCS_RSA_SHA256
    } else {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

fn is_tls13(suite: &SupportedCipherSuite) -> bool {
    suite.tls13().is_some()
}

/// Go writes TLS 1.3's suites without the version, and ChaCha20's with or without the hash.
fn is_called(suite: &SupportedCipherSuite, name: &str) -> bool {
    let own = suite.suite().as_str().unwrap_or_default();
    let own = own.replace("TLS13_", "TLS_");
    own == name || name.ends_with("POLY1305") && own.strip_suffix("_SHA256") == Some(name)
}

/// As in Go, the list has no say in TLS 1.3, so any real suite leaves something to serve.
fn cipher_suites(names: &[String]) -> Result<Vec<SupportedCipherSuite>, ConfigError> {
    let flag = "--tls-cipher-suites";
    let all = aws_lc_rs::ALL_CIPHER_SUITES;
    let (legacy, unknown): (Vec<_>, Vec<_>) = (names.iter().map(String::as_str))
        .filter(|name| !all.iter().any(|suite| is_called(suite, name)))
        .partition(|name| {
            (name.strip_prefix("TLS_")).is_some_and(|it| LEGACY_SUITES.contains(&it))
        });
    if unknown.len() == names.len() {
        let cause = format!(
            "{:?} names no cipher suite, such as TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256",
            names.join(",")
        );
        return Err(ConfigError::new(flag, cause));
    }
    if !unknown.is_empty() {
        tracing::warn!("{flag}: no cipher suite is called {}", unknown.join(" or "));
    }
    if !legacy.is_empty() {
        tracing::info!("{flag}: these are never offered: {}", legacy.join(", "));
    }
    let mut suites = all.to_vec();
    suites.retain(|suite| is_tls13(suite) || names.iter().any(|name| is_called(suite, name)));
    if suites.iter().all(is_tls13) {
        tracing::warn!("{flag} leaves no suite for TLS 1.2, so callers need TLS 1.3");
    }
    Ok(suites)
}

fn key_exchanges(numbers: &[String]) -> Result<Vec<&'static dyn SupportedKxGroup>, ConfigError> {
    let flag = "--tls-curve-preferences";
    let number = |group: &&dyn SupportedKxGroup| u16::from(group.name()).to_string();
    let all = aws_lc_rs::ALL_KX_GROUPS;
    let known: Vec<_> = all.iter().map(number).collect();
    let mut groups = all.to_vec();
    groups.retain(|group| numbers.contains(&number(group)));
    if groups.is_empty() {
        let cause = format!("expected at least one of {}", known.join(", "));
        return Err(ConfigError::new(flag, cause));
    }
    for lacking in numbers.iter().filter(|number| !known.contains(number)) {
        tracing::warn!("{flag}: the key exchange {lacking} is never offered");
    }
    Ok(groups)
}

#[cfg(test)]
mod tests {
    use rustls::CipherSuite::{self, *};

    use super::*;

    fn for_tls12(list: &str) -> Option<Vec<CipherSuite>> {
        let names: Vec<_> = list.split(',').map(String::from).collect();
        let (newer, older): (Vec<_>, Vec<_>) =
            cipher_suites(&names).ok()?.into_iter().partition(is_tls13);
        assert_eq!(newer.len(), 3, "{list}");
        Some(older.iter().map(SupportedCipherSuite::suite).collect())
    }

    #[test]
    fn suites_go_by_gos_names_and_never_restrict_tls_13() {
        for alias in ["", "_SHA256"] {
            assert_eq!(
                for_tls12(&format!("TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305{alias}")).unwrap(),
                [TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256]
            );
        }
        assert_eq!(
            for_tls12("TLS_RSA_WITH_RC4_128_SHA,NEW,TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384"),
            Some(vec![TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384])
        );
        assert_eq!(for_tls12("TLS_AES_128_GCM_SHA256"), Some(vec![]));
        assert_eq!(for_tls12("TLS_RSA_WITH_AES_128_CBC_SHA"), Some(vec![]));
        assert_eq!(for_tls12("ECDHE-RSA-AES128-GCM-SHA256"), None);
    }
}
