//! The API server's keys and certificates, and kubeconfigs for it.

use std::path::PathBuf;

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::json;

use crate::Scratch;

pub(crate) const ADMIN: &str = "lab-admin";

pub(crate) struct Credentials {
    pub(crate) ca: PathBuf,
    pub(crate) admin_token: String,
    /// The kube-apiserver flags that name the files.
    pub(crate) flags: Vec<String>,
}

impl Credentials {
    pub(crate) fn generate(folder: &Scratch) -> Result<Self> {
        let mut ca = CertificateParams::default();
        ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        ca.distinguished_name
            .push(DnType::CommonName, "kubemoor lab CA");
        let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate()?)?;

        let serving_key = KeyPair::generate()?;
        let mut serving = CertificateParams::new(["127.0.0.1".to_owned()])?;
        serving.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let serving = serving.signed_by(&serving_key, &ca)?;

        let signing_key = KeyPair::generate()?;
        let admin_token = uuid::Uuid::new_v4().to_string();
        let tokens = format!("{admin_token},{ADMIN},{ADMIN},system:masters\n");
        let files = [
            ("client-ca-file", ca.pem()),
            ("tls-cert-file", serving.pem()),
            ("tls-private-key-file", serving_key.serialize_pem()),
            ("service-account-key-file", signing_key.public_key_pem()),
            (
                "service-account-signing-key-file",
                signing_key.serialize_pem(),
            ),
            ("token-auth-file", tokens),
        ];
        let mut flags = Vec::new();
        for (flag, content) in files {
            flags.push(format!(
                "--{flag}={}",
                folder.write(flag, content)?.display()
            ));
        }
        Ok(Self {
            ca: folder.write("ca.crt", ca.pem())?,
            admin_token,
            flags,
        })
    }

    pub(crate) fn kubeconfig(&self, server: &str, token: &str) -> String {
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "clusters": [{"name": "lab", "cluster": {"server": server, "certificate-authority": self.ca}}],
            "users": [{"name": "lab", "user": {"token": token}}],
        })
        .to_string()
    }

    /// A client that ignores the user's own kubeconfig and proxy.
    pub(crate) fn client(&self, server: &str, token: &str) -> Result<kube::Client> {
        let mut config = kube::Config::new(server.parse()?);
        config.root_cert = Some(vec![CertificateDer::from_pem_file(&self.ca)?.to_vec()]);
        config.auth_info.token = Some(token.to_owned().into());
        Ok(config.try_into()?)
    }
}
