//! Whom a client certificate stands for: its own subject, or the user that a front proxy names.

use std::{collections::BTreeMap, sync::Arc};

use http::HeaderMap;
use k8s_openapi::api::authentication::v1::UserInfo;
use kubemoor_model::ConfigError;
use percent_encoding::percent_decode_str;
use rustls::{
    RootCertStore,
    crypto::aws_lc_rs,
    pki_types::UnixTime,
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
};
use x509_parser::x509::{AttributeTypeAndValue, X509Version};

use super::{handshake::ClientCertificate, pem::Pem};

/// A bundle of CA certificates.
pub(super) struct Authority(Arc<dyn ClientCertVerifier>);

/// Which front proxies may name a user, and in which headers.
#[derive(Default)]
pub(super) struct ProxyRules {
    /// If there are none, any certificate of the proxies' CA will do.
    pub(super) allowed_names: Vec<String>,
    pub(super) username_headers: Vec<String>,
    pub(super) uid_headers: Vec<String>,
    pub(super) group_headers: Vec<String>,
    pub(super) extra_prefixes: Vec<String>,
}

/// The authorities in force.
#[derive(Clone, Default)]
pub(super) struct Trust {
    pub(super) clients: Option<Arc<Authority>>,
    pub(super) proxies: Option<(Arc<Authority>, Arc<ProxyRules>)>,
}

/// Why a certificate stands for nobody.
#[derive(Debug, thiserror::Error)]
pub(super) enum Untrusted {
    #[error("it is not valid X.509")]
    Malformed,
    #[error("it is X.509 v1; reissue it as v3, with extendedKeyUsage=clientAuth")]
    Version1,
    #[error("{0:?} is not among the allowed names of front proxies")]
    ProxyName(String),
    #[error(transparent)]
    Invalid(#[from] rustls::Error),
}

impl Authority {
    pub(super) fn parse([pem]: &[Pem; 1]) -> Result<Self, ConfigError> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(pem.certificates()?);
        let provider = Arc::new(aws_lc_rs::default_provider());
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider).build();
        (verifier.map(Self)).map_err(|_| pem.error("has no certificate that is valid X.509"))
    }

    fn verify(&self, shown: &ClientCertificate) -> Result<(), Untrusted> {
        shown.possession.clone()?;
        (self.0).verify_client_cert(&shown.leaf, &shown.intermediates, UnixTime::now())?;
        Ok(())
    }
}

impl Trust {
    /// A proxy's headers come first, then the certificate's subject. `None` if no authority is
    /// known, or if neither names anybody.
    pub(super) fn identify(
        &self,
        shown: &ClientCertificate,
        headers: &HeaderMap,
    ) -> Result<Option<UserInfo>, Untrusted> {
        if self.clients.is_none() && self.proxies.is_none() {
            return Ok(None);
        }
        let (name, groups) = subject(shown)?;
        let mut outcome = Ok(None);
        if let Some((authority, rules)) = &self.proxies {
            outcome = authority
                .verify(shown)
                .and_then(|()| rules.user(&name, headers));
        }
        if let Some(authority) = &self.clients
            && !matches!(outcome, Ok(Some(_)))
        {
            match authority.verify(shown) {
                Ok(()) if name.is_empty() => {}
                Ok(()) => return Ok(Some(authenticated(name, groups))),
                Err(_) if matches!(outcome, Err(Untrusted::ProxyName(_))) => {}
                Err(cause) => return Err(cause),
            }
        }
        outcome
    }
}

/// The common name and the organisations, which Kubernetes takes as a user and groups.
fn subject(shown: &ClientCertificate) -> Result<(String, Vec<String>), Untrusted> {
    let (_, leaf) =
        x509_parser::parse_x509_certificate(&shown.leaf).map_err(|_| Untrusted::Malformed)?;
    if leaf.version() == X509Version::V1 {
        return Err(Untrusted::Version1);
    }
    let text = |part: &AttributeTypeAndValue| {
        let text = part.as_str().map_err(|_| Untrusted::Malformed);
        text.map(String::from)
    };
    let name = leaf.subject().iter_common_name().last().map(text);
    let groups = leaf.subject().iter_organization().map(text);
    Ok((
        name.transpose()?.unwrap_or_default(),
        groups.collect::<Result<_, _>>()?,
    ))
}

impl ProxyRules {
    fn user(&self, proxy: &str, headers: &HeaderMap) -> Result<Option<UserInfo>, Untrusted> {
        if !self.allowed_names.is_empty() && !self.allowed_names.iter().any(|name| name == proxy) {
            return Err(Untrusted::ProxyName(proxy.into()));
        }
        let text = |value: &http::HeaderValue| String::from_utf8(value.as_bytes().into()).ok();
        let values = |names: &[String]| -> Vec<String> {
            let values = names.iter().flat_map(|name| headers.get_all(name.trim()));
            values
                .filter_map(text)
                .filter(|it| !it.is_empty())
                .collect()
        };
        let Some(name) = values(&self.username_headers).into_iter().next() else {
            return Ok(None);
        };
        let mut extra = BTreeMap::<String, Vec<String>>::new();
        for prefix in &self.extra_prefixes {
            for (header, value) in headers {
                if let Some(key) = header.as_str().strip_prefix(&prefix.trim().to_lowercase()) {
                    let key = percent_decode_str(key).decode_utf8().unwrap_or(key.into());
                    extra.entry(key.into()).or_default().extend(text(value));
                }
            }
        }
        Ok(Some(UserInfo {
            uid: values(&self.uid_headers).into_iter().next(),
            extra: Some(extra),
            ..authenticated(name, values(&self.group_headers))
        }))
    }
}

const ANONYMOUS: &str = "system:anonymous";
const AUTHENTICATED: &str = "system:authenticated";
const UNAUTHENTICATED: &str = "system:unauthenticated";

fn authenticated(name: String, mut groups: Vec<String>) -> UserInfo {
    let is_decided = |group: &String| group == AUTHENTICATED || group == UNAUTHENTICATED;
    if name != ANONYMOUS && !groups.iter().any(is_decided) {
        groups.push(AUTHENTICATED.into());
    }
    UserInfo {
        username: Some(name),
        groups: Some(groups),
        ..Default::default()
    }
}

pub(super) fn anonymous() -> UserInfo {
    authenticated(ANONYMOUS.into(), vec![UNAUTHENTICATED.into()])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_proxys_headers_give_the_whole_user() {
        let rules = ProxyRules {
            allowed_names: Vec::new(),
            username_headers: vec!["X-Absent".into(), "X-User".into()],
            uid_headers: vec!["X-Uid".into()],
            group_headers: vec!["X-Group".into()],
            extra_prefixes: vec!["X-Extra-".into()],
        };
        let headers = [
            ("x-user", "zoë"),
            ("x-uid", "7"),
            ("x-group", "a"),
            ("x-group", "b"),
            ("x-extra-example.com%2fscope", "read"),
        ];
        let headers = headers
            .map(|(name, value)| (name.parse().unwrap(), value.as_bytes().try_into().unwrap()));
        assert_eq!(
            json!(rules.user("any", &HeaderMap::from_iter(headers)).unwrap()),
            json!({
                "username": "zoë",
                "uid": "7",
                "groups": ["a", "b", "system:authenticated"],
                "extra": {"example.com/scope": ["read"]},
            })
        );
        assert_eq!(rules.user("any", &HeaderMap::new()).unwrap(), None);
    }
}
