//! One version of the settings and credentials, ready to connect with.

use std::sync::Arc;

use http::{
    HeaderValue,
    header::{AUTHORIZATION, USER_AGENT},
};
use jiff::Timestamp;
use kube::{Config, client::ConfigExt, config::AuthInfo};
use kubemoor_model::with_causes;
use kubemoor_transport::Proxies;
use rustls::{
    ClientConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
use url::Url;

use super::{
    kubeconfig::{Access, Identity},
    plugin,
};

pub(super) struct Session {
    pub(super) access: Access,
    pub(super) proxy: Option<Url>,
    /// When the plugin's credentials end.
    pub(super) expires: Option<Timestamp>,
    pub(super) own: Presentation,
    /// For calls that bring a ServiceAccount's token, over which a certificate would prevail.
    pub(super) anonymous: Presentation,
}

/// What the server is shown: the library's settings for the address and headers, and TLS.
#[derive(Clone)]
pub(super) struct Presentation {
    pub(super) config: Config,
    pub(super) tls: ClientConfig,
}

impl Access {
    pub(super) fn has_plugin(&self) -> bool {
        self.user["exec"].is_object()
    }
}

impl Session {
    /// Blocks while the plugin runs, if there is one.
    pub(super) fn open(access: Access) -> Result<Self, String> {
        let anonymous = Presentation::anonymous(&access)?;
        let mut own = anonymous.clone();
        let mut user: AuthInfo = serde_json::from_value(access.user.clone()).unwrap_or_default();
        let mut identity = access.identity.clone();
        let expires = user
            .exec
            .take()
            .map(|exec| plugin::run(&exec, &mut identity));
        let expires = expires.transpose()?.flatten();
        own.config.auth_info = user;
        own.present(&identity)?;
        Ok(Self {
            proxy: proxy(&access)?,
            access,
            expires,
            own,
            anonymous,
        })
    }
}

impl Presentation {
    fn anonymous(access: &Access) -> Result<Self, String> {
        let mut config = Config::new(access.server.clone());
        config.accept_invalid_certs = access.is_insecure;
        config.tls_server_name.clone_from(&access.server_name);
        if let Some(pem) = &access.authority {
            let roots = certificates("certificate-authority", pem)?;
            config.root_cert = Some(roots.iter().map(|root| root.to_vec()).collect());
        }
        let agent = HeaderValue::from_static(concat!("kubemoor/", env!("CARGO_PKG_VERSION")));
        config.headers.push((USER_AGENT, agent));
        let tls = config
            .rustls_client_config()
            .map_err(|error| with_causes(&error))?;
        Ok(Self { config, tls })
    }

    fn present(&mut self, identity: &Identity) -> Result<(), String> {
        if let Some(text) = &identity.authorization {
            let mut header =
                HeaderValue::try_from(text).map_err(|_| "the token cannot go into a header")?;
            header.set_sensitive(true);
            self.config.headers.push((AUTHORIZATION, header));
        }
        let (chain, key) = match (&identity.certificate, &identity.key) {
            (None, None) => return Ok(()),
            (Some(chain), Some(key)) => (certificates("client-certificate", chain)?, key),
            _ => return Err("client-certificate and client-key must be given together".into()),
        };
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes());
        let key = key.map_err(|_| "client-key holds no unencrypted private key in PEM")?;
        let key = self
            .tls
            .crypto_provider()
            .key_provider
            .load_private_key(key);
        let pair = CertifiedKey::new(chain, key.map_err(|error| format!("client-key: {error}"))?);
        // The library can compare the keys of version 3 only, but the API server takes version 1 too.
        if pair.keys_match() == Err(rustls::InconsistentKeys::KeyMismatch.into()) {
            return Err("client-key is not the key of client-certificate".into());
        }
        self.tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(pair));
        // A resumed TLS session would keep the identity of the connection that began it.
        self.tls.resumption = rustls::client::Resumption::default();
        Ok(())
    }
}

fn certificates(key: &str, pem: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    let all = all.ok().filter(|all| !all.is_empty());
    all.ok_or_else(|| format!("{key} holds no whole certificate in PEM"))
}

/// No message quotes the proxy, whose URL may hold a password.
fn proxy(access: &Access) -> Result<Option<Url>, String> {
    let proxy = match (&access.proxy, access.server.to_string().parse()) {
        (Some(named), _) => Some(named.parse().map_err(|_| "proxy-url is not a URL")?),
        (None, Ok(server)) if !access.is_direct => Proxies::from_env().route(&server),
        (None, _) => None,
    };
    match proxy.as_ref().map(Url::scheme) {
        None | Some("http" | "https") => Ok(proxy),
        Some(_) => Err("only http and https proxies are supported".into()),
    }
}
