//! Client assertions signed with a certificate's key.

use aws_lc_rs::{
    digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest},
    rand::SystemRandom,
    signature::{KeyPair, RSA_PKCS1_SHA256, RsaKeyPair},
};
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use jiff::Timestamp;
use kubemoor_model::decode_text;
use p12_keystore::{KeyStore, KeyStoreEntry, Pkcs12ImportPolicy};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use serde_json::json;

use crate::config::read_small_file;

const LIFETIME_SECONDS: i64 = 600;

pub(super) struct Certificate {
    key: RsaKeyPair,
    /// The key's own certificate, in DER.
    leaf: Vec<u8>,
    issuers: Vec<Vec<u8>>,
}

/// A private key and certificates, in DER.
type Contents = (Vec<u8>, Vec<Vec<u8>>);

impl Certificate {
    /// Reads a PEM or PKCS#12 file.
    pub(super) fn load(path: &str, password: &str) -> Result<Self, String> {
        Self::parse(&read_small_file(path)?, password).map_err(|cause| format!("{path} {cause}"))
    }

    fn parse(bytes: &[u8], password: &str) -> Result<Self, &'static str> {
        // PKCS#12 is binary, so bytes that are not text are no error yet.
        let text = decode_text(bytes);
        let pem = text.as_deref().map_or(bytes, str::as_bytes);
        let (key, mut issuers) = if contains(pem, b"-----BEGIN ") {
            from_pem(pem)?
        } else {
            from_pkcs12(bytes, password)?
        };
        let key = RsaKeyPair::from_pkcs8(&key)
            .or_else(|_| RsaKeyPair::from_der(&key))
            .map_err(|_| "holds a key that is not RSA of 2048 to 8192 bits")?;
        let leaf = issuers
            .iter()
            .position(|certificate| contains(certificate, key.public_key().as_ref()));
        let leaf = issuers.remove(leaf.ok_or("holds no certificate for its key")?);
        Ok(Self { key, leaf, issuers })
    }

    /// A JWT that proves `client_id` to the token endpoint `audience`.
    pub(super) fn assertion(&self, client_id: &str, audience: &str) -> Result<String, String> {
        let encode = |bytes: &[u8]| BASE64_URL_SAFE_NO_PAD.encode(bytes);
        let chain = [&self.leaf].into_iter().chain(&self.issuers);
        let header = json!({
            "alg": "RS256",
            "typ": "JWT",
            // AD FS knows only the first of these thumbprints.
            "x5t": encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, &self.leaf).as_ref()),
            "x5t#S256": encode(digest(&SHA256, &self.leaf).as_ref()),
            "x5c": chain.map(|der| BASE64_STANDARD.encode(der)).collect::<Vec<_>>(),
        });
        let now = Timestamp::now().as_second();
        let claims = json!({
            "aud": audience,
            "iss": client_id,
            "sub": client_id,
            "jti": uuid::Uuid::new_v4().to_string(),
            "nbf": now,
            "exp": now + LIFETIME_SECONDS,
        });
        let signed = [header, claims]
            .map(|part| encode(part.to_string().as_bytes()))
            .join(".");
        let mut signature = vec![0; self.key.public_modulus_len()];
        self.key
            .sign(
                &RSA_PKCS1_SHA256,
                &SystemRandom::new(),
                signed.as_bytes(),
                &mut signature,
            )
            .map_err(|_| "the certificate's key cannot sign")?;
        Ok(format!("{signed}.{}", encode(&signature)))
    }
}

fn from_pem(bytes: &[u8]) -> Result<Contents, &'static str> {
    let key = PrivateKeyDer::from_pem_slice(bytes)
        .map_err(|_| "holds no unencrypted private key; for a key with a password, use PKCS#12")?;
    let certificates = CertificateDer::pem_slice_iter(bytes).map(|der| der.map(|der| der.to_vec()));
    let certificates = certificates
        .collect::<Result<_, _>>()
        .map_err(|_| "holds a damaged certificate")?;
    Ok((key.secret_der().to_vec(), certificates))
}

fn from_pkcs12(bytes: &[u8], password: &str) -> Result<Contents, &'static str> {
    let store = KeyStore::from_pkcs12(bytes, password, Pkcs12ImportPolicy::Raw)
        .map_err(|_| "is neither PEM nor PKCS#12, or aadClientCertPassword is wrong")?;
    let (mut key, mut certificates) = (None, Vec::new());
    for (_, entry) in store.entries() {
        match entry {
            KeyStoreEntry::PrivateKeyChain(chain) => {
                key.get_or_insert_with(|| chain.key().as_der().to_vec());
                certificates.extend(chain.certs().iter().map(|c| c.as_der().to_vec()));
            }
            KeyStoreEntry::Certificate(certificate) => {
                certificates.push(certificate.as_der().to_vec())
            }
            KeyStoreEntry::Secret(_) => {}
        }
    }
    Ok((key.ok_or("holds no private key")?, certificates))
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes
        .windows(part.len().max(1))
        .any(|window| window == part)
}
