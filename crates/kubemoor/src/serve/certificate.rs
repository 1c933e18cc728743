//! The serving certificates: given, kept in a directory, or made up at start.

use std::{
    fs,
    io::Write,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use clap::Args;
use kubemoor_model::ConfigError;
use rcgen::{CertificateParams, KeyPair, SignatureAlgorithm};
use rustls::{crypto::aws_lc_rs::sign::any_supported_type, sign::CertifiedKey};
use x509_parser::{certificate::X509Certificate, extensions::GeneralName};

use super::pem::{Pem, Reloading};

#[derive(Args)]
pub(super) struct CertificateFlags {
    /// The certificate chain, in PEM [default: a self-signed one]
    #[arg(long, value_name = "FILE", default_value = "")]
    tls_cert_file: String,

    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE", default_value = "")]
    tls_private_key_file: String,

    /// Where to keep the self-signed certificate [default: in memory]
    #[arg(long, value_name = "DIR", default_value = "")]
    cert_dir: String,

    /// A certificate for callers that ask for these names, or for its own; repeat it
    #[arg(long, value_name = "CERT,KEY[:NAMES]")]
    tls_sni_cert_key: Vec<String>,
}

/// How a certificate is made if none is given.
pub(super) struct SelfSigned {
    /// Names the files in `--cert-dir`.
    pub(super) program: &'static str,
    pub(super) address: IpAddr,
    pub(super) algorithm: &'static SignatureAlgorithm,
}

pub(super) struct Certificates {
    default: DefaultCertificate,
    named: Vec<Named>,
}

enum DefaultCertificate {
    InMemory(Arc<CertifiedKey>),
    Files(Reloading<Certificate, 2>),
}

/// One `--tls-sni-cert-key`.
struct Named {
    files: Reloading<Certificate, 2>,
    /// If there are none, the certificate's own apply.
    names: Vec<String>,
}

struct Certificate {
    key: Arc<CertifiedKey>,
    names: Vec<String>,
}

impl Certificates {
    pub(super) fn new(flags: &CertificateFlags, made: &SelfSigned) -> anyhow::Result<Self> {
        let from_files = |files| Reloading::new(files, parse).map(DefaultCertificate::Files);
        let default = match (&*flags.tls_cert_file, &*flags.tls_private_key_file) {
            ("", "") if flags.cert_dir.is_empty() => {
                DefaultCertificate::InMemory(parse(&made.generate()?)?.key)
            }
            ("", "") => from_files(made.kept_in(Path::new(&flags.cert_dir))?)?,
            ("", _) | (_, "") => {
                let flags = "--tls-cert-file and --tls-private-key-file";
                return Err(ConfigError::new(flags, "give both or neither").into());
            }
            (chain, key) => from_files([chain.into(), key.into()])?,
        };
        let named = flags.tls_sni_cert_key.iter().filter(|it| !it.is_empty());
        let named = named.map(|value| Named::new(value));
        Ok(Self {
            default,
            named: named.collect::<Result<_, _>>()?,
        })
    }

    /// The certificate for a caller that asks for `host`. A whole name beats a wildcard, then a
    /// name in the flag beats one in a certificate, and then the earlier flag wins.
    pub(super) fn for_host(&self, host: &str) -> Arc<CertifiedKey> {
        let wildcard = match host.split_once('.') {
            Some((_, domain)) => format!("*.{domain}"),
            None => "*".into(),
        };
        let matches = self.named.iter().filter_map(|named| {
            let (certificate, is_own) = (named.files.current(), named.names.is_empty());
            let names = if is_own {
                &certificate.names
            } else {
                &named.names
            };
            let has = |wanted: &&str| names.iter().any(|name| name.eq_ignore_ascii_case(wanted));
            let rank = [host, &wildcard].iter().position(has)?;
            Some(((rank, is_own), Arc::clone(&certificate.key)))
        });
        match (matches.min_by_key(|(rank, _)| *rank), &self.default) {
            (Some((_, key)), _) => key,
            (None, DefaultCertificate::InMemory(key)) => Arc::clone(key),
            (None, DefaultCertificate::Files(files)) => Arc::clone(&files.current().key),
        }
    }
}

impl Named {
    fn new(value: &str) -> Result<Self, ConfigError> {
        let (files, names) = value.split_once(':').unwrap_or((value, ""));
        let [chain, key] = files.split(',').map(str::trim).collect::<Vec<_>>()[..] else {
            let cause = format!("{value:?} is not CERT,KEY or CERT,KEY:NAME,...");
            return Err(ConfigError::new("--tls-sni-cert-key", cause));
        };
        let names = names.split(',').map(str::trim).filter(|it| !it.is_empty());
        Ok(Self {
            files: Reloading::new([chain.into(), key.into()], parse)?,
            names: names.map(String::from).collect(),
        })
    }
}

fn parse([chain_pem, key_pem]: &[Pem; 2]) -> Result<Certificate, ConfigError> {
    let chain = chain_pem.certificates()?;
    let key = any_supported_type(&key_pem.private_key()?).map_err(|_| {
        key_pem.error("has a key that is not ECDSA, Ed25519, or RSA of at least 2048 bits")
    })?;
    // rustls can compare the keys too, but not for X.509 v1, which Go serves.
    let leaf = chain
        .first()
        .map(|der| x509_parser::parse_x509_certificate(der));
    let Some(Ok((_, leaf))) = leaf else {
        return Err(chain_pem.error("has a certificate that is not valid X.509"));
    };
    if key
        .public_key()
        .is_some_and(|own| *own != *leaf.public_key().raw)
    {
        let cause = format!(
            "is not the key of the first certificate in {}",
            chain_pem.origin
        );
        return Err(key_pem.error(cause));
    }
    let names = host_names(&leaf);
    Ok(Certificate {
        key: Arc::new(CertifiedKey::new(chain, key)),
        names,
    })
}

fn host_names(leaf: &X509Certificate) -> Vec<String> {
    let common = leaf.subject().iter_common_name();
    let common = common.filter_map(|name| name.as_str().ok());
    let alternative = leaf.subject_alternative_name().ok().flatten();
    let alternative = alternative.iter().flat_map(|it| &it.value.general_names);
    let alternative = alternative.filter_map(|name| match name {
        GeneralName::DNSName(name) => Some(*name),
        _ => None,
    });
    let names = common.filter(|name| name.parse::<IpAddr>().is_err());
    names.chain(alternative).map(String::from).collect()
}

impl SelfSigned {
    fn generate(&self) -> anyhow::Result<[Pem; 2]> {
        let mut names = vec!["localhost".to_owned(), "127.0.0.1".into(), "::1".into()];
        if !self.address.is_unspecified() && !names.contains(&self.address.to_string()) {
            names.push(self.address.to_string());
        }
        let key = KeyPair::generate_for(self.algorithm).context("cannot make a key")?;
        let certificate = CertificateParams::new(names)
            .and_then(|params| params.self_signed(&key))
            .context("cannot make a certificate")?;
        Ok([certificate.pem(), key.serialize_pem()].map(|text| Pem {
            origin: "the self-signed certificate".into(),
            bytes: text.into(),
        }))
    }

    /// The files in `dir`, which are made if both are missing.
    fn kept_in(&self, dir: &Path) -> anyhow::Result<[PathBuf; 2]> {
        let [chain, key] = ["crt", "key"].map(|kind| dir.join(format!("{}.{kind}", self.program)));
        if !chain.exists() && !key.exists() {
            let [chain_pem, key_pem] = self.generate()?;
            let write = |path, pem: Pem| -> std::io::Result<()> {
                fs::create_dir_all(dir)?;
                // Only its owner can read a temporary file, and it appears whole.
                let mut file = tempfile::NamedTempFile::new_in(dir)?;
                file.write_all(&pem.bytes)?;
                file.persist(path)?;
                Ok(())
            };
            write(&key, key_pem)
                .and_then(|()| write(&chain, chain_pem))
                .map_err(|e| {
                    ConfigError::new(format!("--cert-dir={}", dir.display()), e.to_string())
                })?;
        }
        Ok([chain, key])
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    const MADE: SelfSigned = SelfSigned {
        program: "program",
        address: IpAddr::V4(Ipv4Addr::LOCALHOST),
        algorithm: &rcgen::PKCS_ECDSA_P256_SHA256,
    };

    fn flags(cert_dir: &Path, tls_sni_cert_key: Vec<String>) -> CertificateFlags {
        CertificateFlags {
            tls_cert_file: String::new(),
            tls_private_key_file: String::new(),
            cert_dir: cert_dir.display().to_string(),
            tls_sni_cert_key,
        }
    }

    #[test]
    fn a_kept_certificate_is_reused_and_follows_only_a_good_rotation() {
        let dir = tempfile::tempdir().unwrap();
        let dir = dir.path().join("new");
        let start = || Certificates::new(&flags(&dir, Vec::new()), &MADE).unwrap();
        let first = start().for_host("a").cert.clone();
        let certificates = start();
        assert_eq!(certificates.for_host("a").cert, first);

        let [chain, key] = MADE.generate().unwrap();
        fs::write(dir.join("program.crt"), &chain.bytes).unwrap();
        assert_eq!(certificates.for_host("a").cert, first);
        fs::write(dir.join("program.key"), key.bytes).unwrap();
        assert_eq!(
            certificates.for_host("a").cert,
            chain.certificates().unwrap()
        );
    }

    #[test]
    fn the_most_specific_name_chooses_the_certificate() {
        let dir = tempfile::tempdir().unwrap();
        let named = [
            "",
            ":*.example,localhost,10.0.0.1",
            ":a.example",
            ":*.example",
        ];
        let (mut values, mut chains) = (Vec::new(), Vec::new());
        for (number, names) in named.into_iter().enumerate() {
            let [chain, key] = MADE.kept_in(&dir.path().join(number.to_string())).unwrap();
            values.push(format!("{},{}{names}", chain.display(), key.display()));
            let files = Reloading::new([chain, key], parse).unwrap();
            chains.push(files.current().key.cert.clone());
        }
        let chosen = |values: &[String], host| {
            let certificates = Certificates::new(&flags(dir.path(), values.into()), &MADE);
            let chosen = certificates.unwrap().for_host(host);
            chains.iter().position(|chain| *chain == chosen.cert)
        };
        assert_eq!(chosen(&values[..1], "localhost"), Some(0));
        for (host, expected) in [
            ("localhost", Some(1)),
            ("10.0.0.1", Some(1)),
            ("A.example", Some(2)),
            ("b.example", Some(1)),
            ("b.c.example", None),
        ] {
            assert_eq!(chosen(&values, host), expected, "{host}");
        }
    }
}
