//! Each source of credentials, against a simulator that checks signatures.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Node;
use kubemoor_lab::{Lab, NodeFixture, Program};
use kubemoor_sim::{
    AwsCloud, AwsKey, CallKind, Cloud, Effect, Fault, Listen, Machine, MetadataServer, Operation,
    Request, Response, Server, Service, Vector,
};
use serde_json::{Value, json};

use super::{addresses, controller, label, provider_id, with_config};
use crate::kubemoor;

const ROLE: &str = "arn:aws:iam::111122223333:role/controller";
const ROLES: &str = "/latest/meta-data/iam/security-credentials/";

/// Serves texts by path to anyone.
struct Open(HashMap<String, String>);

impl Service for Open {
    fn operation(&self, request: &Request) -> Operation {
        Operation::new(CallKind::Read, request.method.as_str())
    }

    async fn handle(&self, request: Request) -> Response {
        let text = self.0.get(&request.path);
        text.map_or(Response::empty(404), |text| Response::text(200, text))
    }
}

fn grant(key: AwsKey) -> Result<String> {
    let (token, end) = key.session.context("the key has no session")?;
    Ok(json!({"Code": "Success", "AccessKeyId": key.id, "SecretAccessKey": key.secret, "Token": token, "Expiration": end.to_string()}).to_string())
}

async fn join(lab: &Lab, machine: &Machine) -> Result<Node> {
    lab.create_node(NodeFixture::new(&machine.node_name))
        .await?;
    lab.wait_initialized(&machine.node_name).await
}

/// Shows that `program` can read the cloud, and says no secret at any verbosity.
async fn initialises_a_node(lab: &Lab, cloud: &AwsCloud, program: Program) -> Result<()> {
    let process = program.arg("--v=9").spawn()?;
    let machine = cloud.add_machines(1).remove(0);
    assert_eq!(
        provider_id(&join(lab, &machine).await?),
        machine.provider_id
    );
    let log = process.terminate().await?.stderr;
    for secret in [
        "simulated/secret",
        "session-secret",
        "session/token",
        "pod.account.token",
    ] {
        assert!(!log.contains(secret), "{log}");
    }
    Ok(())
}

#[tokio::test]
async fn files_web_identity_containers_and_roles_all_sign_in() -> Result<()> {
    let lab = Lab::start().await?;
    let cloud = AwsCloud::start_account(Listen::HTTPS, 1111_2222_3333, "eu-west-1").await?;
    let write = |name: &str, text: &str| {
        let path = lab.folder().join(name);
        std::fs::write(&path, text).map(|()| path)
    };
    let ca = write("aws-ca.pem", cloud.server().ca_pem().context("no CA")?)?;
    // The lab's metadata address is a closed port, so none of these may need it.
    let ours = |more| {
        let program = controller(&lab)
            .env("AWS_CA_BUNDLE", &ca)
            .env("AWS_ENDPOINT_URL", cloud.server().url());
        with_config(program, lab.folder(), &cloud.config(more))
    };

    // A file as Windows PowerShell saves it, whose keys are replaced while the controller runs.
    let profile = lab.folder().join("credentials");
    let save = |AwsKey {
                    id,
                    secret,
                    session,
                }| {
        let token = session.map(|(token, _)| format!("aws_session_token = {token}"));
        let text = format!(
            "\u{feff}[ccm]\r\naws_access_key_id = {id}\r\naws_secret_access_key = {secret}\r\n{}",
            token.unwrap_or_default()
        );
        std::fs::write(
            &profile,
            Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes)),
        )
    };
    save(cloud.issue_session())?;
    let by_file = |program: Program| {
        program
            .env("AWS_SHARED_CREDENTIALS_FILE", &profile)
            .env("AWS_PROFILE", "ccm")
    };
    let process = by_file(ours("")?).spawn()?;
    join(&lab, &cloud.add_machines(1)[0]).await?;
    save(AwsKey::permanent())?;
    cloud.expire_sessions();
    join(&lab, &cloud.add_machines(1)[0]).await?;
    process.terminate().await?;
    initialises_a_node(&lab, &cloud, by_file(ours("")?)).await?;

    let token = write("token", "pod.account.token")?;
    // Web identity comes before the shared files.
    let by_token = by_file(ours("")?)
        .env("AWS_WEB_IDENTITY_TOKEN_FILE", token)
        .env("AWS_ROLE_ARN", ROLE);
    initialises_a_node(&lab, &cloud, by_token).await?;
    assert_eq!(
        cloud.server().log().count_of("AssumeRoleWithWebIdentity"),
        1
    );

    let agent = Open([("/v1/credentials".to_owned(), grant(cloud.issue_session())?)].into());
    let agent = Server::start(Listen::HTTP, Arc::new(agent)).await?;
    agent.inject(Fault::new(Effect::Delay(Duration::from_secs(6))));
    let by_agent = ours("")?.env(
        "AWS_CONTAINER_CREDENTIALS_FULL_URI",
        format!("{}/v1/credentials", agent.url()),
    );
    initialises_a_node(&lab, &cloud, by_agent).await?;
    assert_eq!(agent.log().calls().len(), 1);

    let source = "arn:aws:eks:eu-west-1:111122223333:cluster/shop";
    let role = format!("RoleARN = {ROLE}\nSourceARN = {source}");
    let _process = by_file(ours(&role)?).spawn()?;
    join(&lab, &cloud.add_machines(1)[0]).await?;
    cloud.expire_sessions();
    join(&lab, &cloud.add_machines(1)[0]).await?;
    let mut assumed = cloud.server().log().calls();
    assumed.retain(|call| call.operation == "AssumeRole");
    assert!(assumed.len() >= 2);
    assert_eq!(
        assumed[0].request.header("x-amz-source-account"),
        Some("111122223333")
    );
    assert_eq!(assumed[0].request.header("x-amz-source-arn"), Some(source));
    Ok(())
}

#[tokio::test]
async fn with_no_config_metadata_gives_the_rest_and_agrees_with_the_api() -> Result<()> {
    let (lab, cloud) = (Lab::start().await?, AwsCloud::start().await?);
    let own = cloud.add_machines(1).remove(0);
    let mut vector = Vector::of(&own)?;
    vector.metadata.insert(
        format!("{ROLES}nodes"),
        grant(cloud.issue_session())?.into(),
    );
    let metadata = MetadataServer::start(&vector).await?;
    let slow = Fault::new(Effect::Delay(Duration::from_millis(2500)));
    metadata
        .server()
        .inject(slow.on_path("security-credentials/nodes"));
    let ours = controller(&lab)
        .env("AWS_ENDPOINT_URL_EC2", cloud.server().url())
        .env("AWS_REGION", "us-east-2");

    let process = ours
        .clone()
        .env("AWS_EC2_METADATA_SERVICE_ENDPOINT", metadata.server().url())
        .spawn()?;
    let node = join(&lab, &own).await?;
    process.terminate().await?;
    let identified = kubemoor()
        .args(["identify", "-o", "json"])
        .args(metadata.flags())
        .output()
        .await?;
    let identity: Value = serde_json::from_str(&identified.stdout)?;
    assert_eq!(identity["providerID"], provider_id(&node));
    assert_eq!(
        identity["instanceType"],
        label(&node, "node.kubernetes.io/instance-type")
    );
    assert_eq!(
        identity["region"],
        label(&node, "topology.kubernetes.io/region")
    );
    assert_eq!(
        identity["zone"],
        label(&node, "topology.kubernetes.io/zone")
    );
    let primary = identity["addresses"][0]["address"]
        .as_str()
        .context("no address")?;
    assert_eq!(addresses(&node)[0], format!("InternalIP={primary}"));

    // One hop too far, on an instance where tokens are optional: nothing is read without one.
    let text = |value: Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned)
    };
    let mut texts: HashMap<_, _> = vector
        .metadata
        .into_iter()
        .map(|(path, value)| (path, text(value)))
        .collect();
    texts.insert(ROLES.to_owned(), "nodes".to_owned());
    let tokenless = Server::start(Listen::HTTP, Arc::new(Open(texts))).await?;
    tokenless.inject(Fault::new(Effect::Stall).on_method("PUT"));
    let too_far = ours.args(["--metadata-endpoint", tokenless.url()]);
    let output = too_far.output().await?;
    assert_eq!(output.code, Some(1), "{}", output.stderr);
    assert!(output.stderr.contains("hop limit"), "{}", output.stderr);
    assert_eq!(tokenless.log().count_of("GET"), 0);
    Ok(())
}
