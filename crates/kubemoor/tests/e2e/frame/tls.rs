//! Client certificates and the TLS settings of the secure port.

use std::{fs, sync::Arc};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use kubemoor_lab::{Lab, Port, Process, Program, Rights, Scratch, eventually};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth},
    IsCa, KeyPair,
};
use rustls::{
    CipherSuite, ClientConfig, NamedGroup, RootCertStore, SupportedProtocolVersion,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
    version::{TLS12, TLS13},
};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::TlsConnector;

use super::controller;

const PUBLISHED: &str = "extension-apiserver-authentication";
const SCRAPER: &str = "system:serviceaccount:kube-system:scraper";

struct Ca(CertifiedIssuer<'static, KeyPair>);

fn subject(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

impl Ca {
    fn new(name: &str) -> Result<Self> {
        let mut params = subject(name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Ok(Self(CertifiedIssuer::self_signed(
            params,
            KeyPair::generate()?,
        )?))
    }

    fn issue(&self, name: &str, edit: fn(&mut CertificateParams)) -> Result<CertifiedKey> {
        let (mut params, key) = (subject(name), KeyPair::generate()?);
        params.extended_key_usages = vec![ClientAuth];
        edit(&mut params);
        let chain = vec![params.signed_by(&key, &self.0)?.into()];
        let key = aws_lc_rs::sign::any_supported_type(&PrivateKeyDer::from(key))?;
        Ok(CertifiedKey::new(chain, key))
    }

    fn client(&self, name: &str) -> Result<CertifiedKey> {
        self.issue(name, |_| {})
    }
}

/// A controller that serves with the certificate that it has made.
struct Server {
    process: Process,
    port: Port,
    roots: Arc<RootCertStore>,
}

struct Reply {
    status: u16,
    suite: CipherSuite,
    key_exchange: NamedGroup,
}

impl Server {
    async fn start(program: Program) -> Result<Self> {
        let (port, certs) = (Port::reserve()?, Scratch::new()?);
        let process = program
            .args([
                format!("--secure-port={}", port.number()),
                "--cert-dir".into(),
            ])
            .arg(certs.path())
            .spawn()?;
        process.wait_for_log("serving health and metrics").await?;
        let (mut roots, made) = (RootCertStore::empty(), "cloud-controller-manager.crt");
        roots.add(CertificateDer::from_pem_file(certs.path().join(made))?)?;
        Ok(Self {
            process,
            port,
            roots: roots.into(),
        })
    }

    /// `headers` are whole lines.
    async fn call(
        &self,
        version: &'static SupportedProtocolVersion,
        certificate: Option<&CertifiedKey>,
        path: &str,
        headers: &str,
    ) -> Result<Reply> {
        let config = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_protocol_versions(&[version])?
            .with_root_certificates(self.roots.clone());
        let config = match certificate.cloned().map(SingleCertAndKey::from) {
            Some(shown) => config.with_client_cert_resolver(Arc::new(shown)),
            None => config.with_no_client_auth(),
        };
        let stream = TcpStream::connect(("127.0.0.1", self.port.number())).await?;
        let connector = TlsConnector::from(Arc::new(config));
        let mut stream = connector.connect("localhost".try_into()?, stream).await?;
        let request = format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n");
        stream.write_all(request.as_bytes()).await?;
        let mut start = *b"HTTP/1.1 000";
        stream.read_exact(&mut start).await?;
        let agreed = stream.get_ref().1;
        Ok(Reply {
            status: str::from_utf8(&start[9..])?.parse()?,
            suite: agreed
                .negotiated_cipher_suite()
                .context("no suite")?
                .suite(),
            key_exchange: agreed
                .negotiated_key_exchange_group()
                .context("no group")?
                .name(),
        })
    }

    /// The status of `/metrics`, which must be the same in both versions of TLS.
    async fn scrape(&self, certificate: &CertifiedKey, headers: &str) -> Result<u16> {
        let status = async |version| {
            let reply = self.call(version, Some(certificate), "/metrics", headers);
            reply.await.map(|reply| reply.status)
        };
        let (older, newer) = (status(&TLS12).await?, status(&TLS13).await?);
        ensure!(older == newer, "{older} with TLS 1.2, and {newer} with 1.3");
        Ok(newer)
    }
}

/// The cluster, with a user who may read `/metrics`, and the controller's command there.
async fn cluster(closed: &Port) -> Result<(Lab, Program, String)> {
    let lab = Lab::start().await?;
    let scraper = lab.user("scraper", Rights::default()).await?;
    lab.bind_role("scraper", "system:monitoring").await?;
    let user = lab.user("manager", Rights::aws_controller()).await?;
    let kubeconfig = user.kubeconfig.display();
    let program = controller(lab.folder(), closed)?
        .args([user.flag(), "--leader-elect=false".into()])
        .arg(format!("--authentication-kubeconfig={kubeconfig}"))
        .arg(format!("--authorization-kubeconfig={kubeconfig}"));
    Ok((
        lab,
        program,
        format!("Authorization: Bearer {}\r\n", scraper.token),
    ))
}

#[tokio::test]
async fn client_certificates_name_a_caller_as_they_do_upstream() -> Result<()> {
    let closed = Port::reserve()?;
    let (lab, program, token) = cluster(&closed).await?;
    let (clients, proxies) = (Ca::new("clients")?, Ca::new("proxies")?);
    with_files(&lab, program.clone(), &token, &clients, &proxies).await?;
    assert_eq!(lab.calls()?.by("manager").forbidden().summary(), [""; 0]);
    with_lookup(&lab, program.clone(), &token, &clients, &proxies).await?;
    with_azures_main_credentials(&lab, &token).await
}

async fn with_files(
    lab: &Lab,
    program: Program,
    token: &str,
    clients: &Ca,
    proxies: &Ca,
) -> Result<()> {
    let files = [
        ("client-ca-file", clients),
        ("requestheader-client-ca-file", proxies),
    ];
    let folder = Scratch::new()?;
    let mut program = program.arg("--requestheader-allowed-names=front");
    for (flag, ca) in files {
        // As Windows PowerShell saves text.
        let text = format!("\u{feff}{}", ca.0.pem().replace('\n', "\r\n"));
        let bytes: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        program = program
            .arg(format!("--{flag}"))
            .arg(folder.write(flag, bytes)?);
    }
    let server = Server::start(program).await?;
    check_callers(&server, token, clients, proxies).await?;

    let (renewed, file) = (Ca::new("renewed")?, folder.path().join("client-ca-file"));
    fs::write(&file, &renewed.0.pem()[..200])?;
    assert_eq!(server.scrape(&clients.client(SCRAPER)?, "").await?, 200);
    server
        .process
        .wait_for_log("client-ca-file: has a PEM section")
        .await?;
    fs::write(&file, renewed.0.pem())?;
    assert_eq!(server.scrape(&clients.client(SCRAPER)?, "").await?, 401);
    assert_eq!(server.scrape(&renewed.client(SCRAPER)?, "").await?, 200);
    assert_eq!(lookups(lab)?, 0);
    Ok(())
}

fn lookups(lab: &Lab) -> Result<usize> {
    let calls = lab.calls()?.by("manager");
    Ok(calls.matching(|call| call.resource == "configmaps").count())
}

async fn with_lookup(
    lab: &Lab,
    program: Program,
    token: &str,
    clients: &Ca,
    proxies: &Ca,
) -> Result<()> {
    let config_maps = Api::<ConfigMap>::namespaced(lab.client(), "kube-system");
    let published = Patch::Merge(json!({"data": {
        "client-ca-file": clients.0.pem(),
        "requestheader-client-ca-file": proxies.0.pem(),
        "requestheader-allowed-names": r#"["front"]"#,
        "requestheader-username-headers": r#"["X-Remote-User"]"#,
        "requestheader-group-headers": r#"["X-Remote-Group"]"#,
    }}));
    eventually("the API server's ConfigMap", async || {
        Ok(config_maps
            .patch(PUBLISHED, &PatchParams::default(), &published)
            .await?)
    })
    .await?;
    let scraper = clients.client(SCRAPER)?;

    // The controller has no right to the ConfigMap yet, and all but certificates works.
    for flag in [
        "--authentication-skip-lookup",
        "--authentication-tolerate-lookup-failure",
    ] {
        assert_eq!(lookups(lab)?, 0);
        let server = Server::start(program.clone().arg(flag)).await?;
        assert_eq!(server.scrape(&scraper, "").await?, 403, "{flag}");
    }
    let server = Server::start(program).await?;
    assert_eq!(server.scrape(&scraper, "").await?, 401);
    assert_eq!(server.scrape(&scraper, token).await?, 200);
    server
        .process
        .wait_for_log(&format!("{PUBLISHED}-reader"))
        .await?;

    lab.user("reader", Rights::default().allow("", "configmaps", "get"))
        .await?;
    lab.bind_role("manager", "lab:reader").await?;
    eventually("the lookup to work", async || {
        ensure!(server.scrape(&scraper, "").await? == 200);
        Ok(())
    })
    .await?;
    check_callers(&server, token, clients, proxies).await
}

async fn check_callers(server: &Server, token: &str, clients: &Ca, proxies: &Ca) -> Result<()> {
    let as_scraper = &*format!("X-Remote-User: {SCRAPER}\r\n");
    let as_admin = "X-Remote-User: admin\r\nX-Remote-Group: system:masters\r\n";
    let monitoring = clients.issue("prometheus", |params| {
        (params.distinguished_name).push(DnType::OrganizationName, "system:monitoring");
    })?;
    let expired = clients.issue(SCRAPER, |it| {
        it.not_after = rcgen::date_time_ymd(2001, 1, 1)
    })?;
    let for_servers = clients.issue(SCRAPER, |it| it.extended_key_usages = vec![ServerAuth])?;
    let wrong_key = CertifiedKey::new(monitoring.cert.clone(), expired.key.clone());
    let unreadable = CertifiedKey::new(vec![vec![0x30, 0].into()], expired.key.clone());
    let untrusted = Ca::new("clients")?.client(SCRAPER)?;
    for (case, certificate, headers, expected) in [
        ("by name", &clients.client(SCRAPER)?, "", 200),
        ("by group", &monitoring, "", 200),
        (
            "before a token",
            &monitoring,
            "Authorization: Bearer wrong\r\n",
            200,
        ),
        ("no rights", &clients.client("stranger")?, "", 403),
        ("a proxy's user", &proxies.client("front")?, as_scraper, 200),
        ("a proxy's group", &proxies.client("front")?, as_admin, 200),
        (
            "a proxy's stranger",
            &proxies.client("front")?,
            "X-Remote-User: x\r\n",
            403,
        ),
        ("a proxy alone", &proxies.client("front")?, "", 401),
        ("another proxy", &proxies.client(SCRAPER)?, as_admin, 401),
        (
            "a client is no proxy",
            &clients.client("front")?,
            as_admin,
            403,
        ),
    ] {
        assert_eq!(
            server.scrape(certificate, headers).await?,
            expected,
            "{case}"
        );
    }
    for useless in [untrusted, expired, for_servers, wrong_key, unreadable] {
        assert_eq!(server.scrape(&useless, as_admin).await?, 401);
        assert_eq!(server.scrape(&useless, token).await?, 200);
        let health = server.call(&TLS13, Some(&useless), "/healthz", "").await?;
        assert_eq!(health.status, 200);
    }
    assert_eq!(
        server
            .call(&TLS13, None, "/metrics", as_admin)
            .await?
            .status,
        403
    );
    Ok(())
}

async fn with_azures_main_credentials(lab: &Lab, token: &str) -> Result<()> {
    let program = crate::kubemoor()
        .args([
            "controller",
            "--cloud-provider=azure",
            "--bind-address=127.0.0.1",
        ])
        .args(["--cloud-config-secret-name=not-there-yet", "--kubeconfig"])
        .arg(lab.kubeconfig());
    let server = Server::start(program).await?;
    assert_eq!(
        server.call(&TLS13, None, "/metrics", token).await?.status,
        200
    );
    Ok(())
}

#[tokio::test]
async fn the_port_offers_only_what_the_tls_flags_allow() -> Result<()> {
    let (folder, closed) = (Scratch::new()?, Port::reserve()?);
    let program = controller(folder.path(), &closed)?.args(["--master", &closed.url("http")]);
    let health = async |server: &Server, version| server.call(version, None, "/healthz", "").await;

    // Only a self-signed certificate with an RSA key can serve this list.
    let server = Server::start(program.clone().args([
        "--tls-cipher-suites=TLS_RSA_WITH_AES_128_CBC_SHA,TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305",
        "--tls-curve-preferences=23,25",
        "--tls-min-version=VersionTLS10",
    ]))
    .await?;
    let older = health(&server, &TLS12).await?;
    assert_eq!(
        older.suite,
        CipherSuite::TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256
    );
    for reply in [older, health(&server, &TLS13).await?] {
        assert_eq!(
            (reply.status, reply.key_exchange),
            (200, NamedGroup::secp256r1)
        );
    }

    for flag in [
        "--tls-cipher-suites=TLS_RSA_WITH_RC4_128_SHA",
        "--tls-min-version=VersionTLS13",
    ] {
        let server = Server::start(program.clone().arg(flag)).await?;
        assert!(health(&server, &TLS12).await.is_err(), "{flag}");
        assert_eq!(health(&server, &TLS13).await?.status, 200, "{flag}");
    }
    Ok(())
}

#[tokio::test]
async fn a_wrong_serving_flag_stops_only_a_process_that_serves() -> Result<()> {
    let (folder, closed, port) = (Scratch::new()?, Port::reserve()?, Port::reserve()?);
    let program = controller(folder.path(), &closed)?.args(["--master", &closed.url("http")]);
    let wrong = [
        ("--bind-address=localhost", "--bind-address: "),
        ("--tls-cipher-suites=AES128-SHA", "names no cipher suite"),
        ("--tls-curve-preferences=25", "--tls-curve-preferences: "),
        ("--tls-min-version=1.2", "--tls-min-version: "),
        ("--tls-cert-file=tls.crt", "give both or neither"),
        ("--tls-sni-cert-key=tls.crt", "is not CERT,KEY"),
        ("--client-ca-file=ca.crt", "ca.crt: No such file"),
        ("--requestheader-allowed-names=,", "has only empty items"),
        (
            "--authentication-kubeconfig=missing",
            "=missing: No such file",
        ),
    ];
    for (flag, cause) in wrong {
        let serving = program
            .clone()
            .arg(format!("--secure-port={}", port.number()));
        let ended = serving.arg(flag).output().await?;
        assert_eq!(ended.code, Some(2), "{flag}: {}", ended.stderr);
        assert!(ended.stderr.contains(cause), "{flag}: {}", ended.stderr);
    }
    let silent = program.args(wrong.map(|(flag, _)| flag)).spawn()?;
    silent.wait_for_log("waiting to take the Lease").await?;
    Ok(())
}
