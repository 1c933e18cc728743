//! Credentials that are renewed in place, and the identities that calls are made under.

use anyhow::{Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use kubemoor_lab::{Lab, NodeFixture, Port, Rights, ServiceFixture};
use kubemoor_sim::start_cloud;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SigningKey,
};
use serde_json::{Value, json};

use super::{LEASE, controller, on_prem, record, serving::get};
use crate::kubemoor;

const NEVER: &str = "9999-12-31T23:59:59.000000Z";
const PATIENT: [&str; 2] = [
    "--leader-elect-lease-duration=1h",
    "--leader-elect-renew-deadline=50m",
];
const MIGRATION: &str = "kind: LeaderMigrationConfiguration
apiVersion: controllermanager.config.k8s.io/v1
leaderName: shared
controllerLeaders:
  - {name: cloud-node-controller, component: '*'}
  - {name: service-lb-controller, component: kube-controller-manager}
";

fn der(tag: u8, content: &[u8]) -> Vec<u8> {
    let header = match (content.len() as u16).to_be_bytes() {
        [0, low @ ..0x80] => vec![tag, low],
        [0, low] => vec![tag, 0x81, low],
        [high, low] => vec![tag, 0x82, high, low],
    };
    [&header, content].concat()
}

/// The content of the first DER value in `bytes`, and what follows that value.
fn split_der(bytes: &[u8]) -> (&[u8], &[u8]) {
    match bytes {
        [_, 0x82, high, low, rest @ ..] => rest.split_at(u16::from_be_bytes([*high, *low]).into()),
        [_, 0x81, length, rest @ ..] | [_, length, rest @ ..] => rest.split_at((*length).into()),
        _ => panic!("not DER"),
    }
}

/// Makes the API server trust a new CA alone, and returns a kubeconfig with a certificate from
/// it. That is of version 1, as older OpenSSL writes it when no extension is asked for.
fn reissue(lab: &Lab, user: &str) -> Result<String> {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    std::fs::write(lab.folder().join("client-ca-file"), authority.pem())?;

    let (mut params, key) = (CertificateParams::default(), KeyPair::generate()?);
    let name = format!("system:serviceaccount:kube-system:{user}");
    params.distinguished_name.push(DnType::CommonName, name);
    let modern = params.signed_by(&key, &authority)?;
    let (fields, rest) = split_der(split_der(modern.der()).0);
    let signed = der(0x30, split_der(fields).1);
    let signature = [vec![0], authority.key().sign(&signed)?].concat();
    let parts = [signed, der(0x30, split_der(rest).0), der(0x03, &signature)];
    let certificate = BASE64_STANDARD.encode(der(0x30, &parts.concat()));
    let pem = format!("-----BEGIN CERTIFICATE-----\n{certificate}\n-----END CERTIFICATE-----\n");
    let config = json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "k", "user": "u"}}],
        "clusters": [{"name": "k", "cluster": {"server": lab.url(), "certificate-authority": "ca.crt"}}],
        "users": [{"name": "u", "user": {
            "client-certificate-data": BASE64_STANDARD.encode(pem),
            "client-key-data": BASE64_STANDARD.encode(key.serialize_pem()),
        }}],
    });
    Ok(config.to_string())
}

/// The library's types could not read the reply.
async fn apply(lab: &Lab, path: &str, object: &Value) -> Result<()> {
    let mut object = object.clone();
    object["metadata"]["name"] = json!(path.rsplit('/').next());
    let request = http::Request::patch(format!("{path}?fieldManager=test&force=true"))
        .header("content-type", "application/apply-patch+yaml")
        .body(object.to_string().into_bytes())?;
    Ok(lab.client().request_text(request).await.map(drop)?)
}

async fn give_lease_for_ever(lab: &Lab, holder: &str) -> Result<()> {
    let spec = json!({"holderIdentity": holder, "leaseDurationSeconds": 3600, "renewTime": NEVER});
    let lease = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "spec": spec});
    let path = format!("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/{LEASE}");
    apply(lab, &path, &lease).await
}

#[tokio::test]
async fn a_standby_is_unhealthy_until_its_certificate_is_renewed_and_then_leads() -> Result<()> {
    let (lab, closed, port) = (Lab::start().await?, Port::reserve()?, Port::reserve()?);
    let file = lab
        .user("standby", Rights::aws_controller())
        .await?
        .kubeconfig;
    let scraper = lab.user("scraper", Rights::default()).await?;
    lab.bind_role("scraper", "system:monitoring").await?;
    give_lease_for_ever(&lab, "upstream").await?;
    let spec = json!({"taints": [{"key": "k", "effect": "NoExecute", "timeAdded": NEVER}]});
    let odd = json!({"apiVersion": "v1", "kind": "Node", "spec": spec});
    apply(&lab, "/api/v1/nodes/odd", &odd).await?;
    std::fs::write(&file, reissue(&lab, "standby")?)?;
    let migration = lab.folder().join("migration.yaml");
    std::fs::write(&migration, MIGRATION)?;
    let flags = [
        "kubeconfig",
        "authentication-kubeconfig",
        "authorization-kubeconfig",
    ];
    let standby = controller(lab.folder(), &closed)?
        .args(flags.map(|flag| format!("--{flag}={}", file.display())))
        .arg(format!("--secure-port={}", port.number()))
        .args(PATIENT)
        .args(["--enable-leader-migration", "--leader-migration-config"])
        .arg(migration)
        .spawn()?;
    standby.wait_for_log("standing by").await?;

    let renewed = reissue(&lab, "standby")?;
    let unhealthy = async || {
        let (status, text) = get(&port, "/healthz", None).await?;
        ensure!(
            status == 500 && text.contains("[-]credentials failed"),
            "{text}"
        );
        Ok(())
    };
    standby.wait_for("/healthz to fail", unhealthy).await?;
    std::fs::write(&file, renewed)?;
    give_lease_for_ever(&lab, "").await?;
    lab.create_node(on_prem("first")).await?;
    lab.wait_initialized("first").await?;
    let holder = record(&lab, LEASE).await?.holder_identity;
    assert_eq!(record(&lab, "shared").await?.holder_identity, holder);

    let (status, checks) = get(&port, "/healthz?verbose", None).await?;
    assert_eq!(status, 200);
    assert!(checks.contains("[+]cloud-node-controller ok"), "{checks}");
    assert!(!checks.contains("service-lb-controller"), "{checks}");
    let (_, metrics) = get(&port, "/metrics", Some(&scraper.token)).await?;
    for name in [
        "cpu_seconds_total",
        "open_fds",
        "max_fds",
        "resident_memory_bytes",
        "start_time_seconds",
    ] {
        let prefix = format!("process_{name} ");
        let value = metrics.lines().find_map(|line| line.strip_prefix(&prefix));
        assert!(value.unwrap().parse::<f64>()? > 0.0, "{name}");
    }
    assert!(!metrics.contains("kubernetes_build_info"));
    Ok(())
}

#[tokio::test]
async fn azures_lock_is_taken_by_upstreams_account_or_else_by_our_own() -> Result<()> {
    let (lab, cloud) = (Lab::start().await?, start_cloud("azure").await?);
    let user = lab.user("manager", Rights::aws_controller()).await?;
    let leases = Rights::default().allow("coordination.k8s.io", "leases", "get create update");
    let machine = cloud.add_machines(1).remove(0);
    let node = NodeFixture::new(&machine.node_name).provider_id(&machine.provider_id);
    lab.create_node(node.initialized()).await?;
    let setup = cloud.controller_setup(lab.folder())?;
    let program = kubemoor()
        .args([
            "controller",
            &user.flag(),
            "--secure-port=0",
            "--leader-elect=false",
        ])
        .args(["--controllers=service", "--use-service-account-credentials"])
        .args(setup.flags())
        .envs(setup.env);

    for (service, locker) in [("first", "manager"), ("second", "azure-cloud-provider")] {
        lab.reset_calls()?;
        let controller = program.spawn()?;
        lab.create_service(ServiceFixture::new(service)).await?;
        lab.wait_address(service).await?;
        controller.terminate().await?;
        let locking = || Ok::<_, anyhow::Error>(lab.calls()?.resource("leases").writes());
        assert!(locking()?.count() > 0);
        assert_eq!(locking()?.by(locker).count(), locking()?.count());
        if locker == "manager" {
            lab.user("granted", leases.clone()).await?;
            lab.bind_role("azure-cloud-provider", "lab:granted").await?;
            // RBAC takes in bindings in order, so this waits for the one above.
            lab.user("later", leases.clone()).await?;
        }
    }
    Ok(())
}
