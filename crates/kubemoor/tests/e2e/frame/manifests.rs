//! What the charts allow beyond the start that the distributions' cases cover: a Node's end under
//! their RBAC, an agent that asks the cloud's API, and a config in a Secret that changes.

use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    Api,
    api::{ObjectMeta, PostParams},
};
use kubemoor_lab::{
    Lab, NodeFixture, Rights, SHUTDOWN_TAINT, UNINITIALIZED_TAINT, consistently, has_taint,
};
use kubemoor_sim::{AwsCloud, AzureCloud, Cloud, Machine, gce::Gce};

use crate::kubemoor;

/// Spares the test the wait, and the Lease a slow machine.
pub(crate) const FOR_THE_TEST: [&str; 5] = [
    "--bind-address=127.0.0.1",
    "--node-monitor-period=200ms",
    "--node-deletion-grace=200ms",
    "--leader-elect-lease-duration=1h",
    "--leader-elect-renew-deadline=50m",
];

async fn register(lab: &Lab, cloud: &dyn Cloud) -> Result<Machine> {
    let machine = cloud.add_machines(1).remove(0);
    let node = NodeFixture::new(&machine.node_name).provider_id(&machine.provider_id);
    lab.create_node(node).await?;
    Ok(machine)
}

/// Takes a Node through its life, and checks that RBAC refused nothing on the way.
async fn follow_a_node(lab: &Lab, cloud: &dyn Cloud, rights: Rights, flags: &[&str]) -> Result<()> {
    let setup = cloud.controller_setup(lab.folder())?;
    let user = lab.user(cloud.provider(), rights).await?;
    let manager = kubemoor()
        .args(["controller", &user.flag(), "--secure-port=0"])
        .args(setup.flags())
        .args(flags)
        .args(FOR_THE_TEST)
        .envs(setup.env)
        .spawn()?;
    // A Ready Node that is seen shows that this is the right account.
    let witness = register(lab, cloud).await?;
    let name = register(lab, cloud).await?.node_name;
    lab.wait_initialized(&witness.node_name).await?;
    lab.wait_initialized(&name).await?;

    cloud.stop_machine(&name)?;
    lab.set_ready(&name, false).await?;
    lab.wait_node(&name, "the shutdown taint", |node| {
        has_taint(node, SHUTDOWN_TAINT)
    })
    .await?;
    cloud.delete_machine(&name)?;
    lab.wait_node_deleted(&name).await?;

    assert_eq!(manager.terminate().await?.code, Some(0));
    assert_eq!(
        lab.calls()?.by(cloud.provider()).forbidden().summary(),
        [""; 0]
    );
    Ok(())
}

#[tokio::test]
async fn each_charts_rights_cover_a_nodes_whole_life() -> Result<()> {
    let lab = Lab::start().await?;
    let aws = AwsCloud::start().await?;
    follow_a_node(&lab, &aws, Rights::aws_controller(), &[]).await?;
    let (gce, flags) = (Gce::start().await?, ["--use-service-account-credentials"]);
    follow_a_node(&lab, &gce, Rights::gcp_controller(), &flags).await?;

    // Azure's chart has an agent too, which here asks the API in place of instance metadata.
    let azure = AzureCloud::start().await?;
    let setup = azure.controller_setup(lab.folder())?;
    let user = lab.user("agent", Rights::node_manager()).await?;
    let machine = azure.add_machines(1).remove(0);
    let _agent = kubemoor()
        .args(["node", "--cloud-provider=azure"])
        .args([&user.flag(), "--v=2", "--use-instance-metadata=false"])
        .arg(format!("--node-name={}", machine.node_name.to_uppercase()))
        .arg(format!("--cloud-config={}", setup.config.display()))
        .envs(setup.env)
        .spawn()?;
    lab.create_node(NodeFixture::new(&machine.node_name))
        .await?;
    let node = lab.wait_initialized(&machine.node_name).await?;
    assert_eq!(node.spec.unwrap().provider_id, Some(machine.provider_id));

    follow_a_node(&lab, &azure, Rights::azure_controller(), &[]).await
}

#[tokio::test]
async fn azure_json_in_a_secret_is_waited_for_and_followed() -> Result<()> {
    let (lab, azure) = (Lab::start().await?, AzureCloud::start().await?);
    let setup = azure.controller_setup(lab.folder())?;
    let user = lab.user("manager", Rights::azure_controller()).await?;
    let manager = kubemoor()
        .args(["controller", "--cloud-provider=azure"])
        .args([
            &user.flag(),
            "--cloud-config=",
            "--enable-dynamic-reloading=true",
            "--secure-port=0",
        ])
        .args(FOR_THE_TEST)
        .envs(setup.env)
        .spawn()?;
    manager
        .wait_for_log("waiting for the cloud config in Secret")
        .await?;

    let (secrets, params) = (
        Api::namespaced(lab.client(), "kube-system"),
        PostParams::default(),
    );
    let name = "azure-cloud-provider";
    let secret = |text: &[u8]| Secret {
        metadata: ObjectMeta {
            name: Some(name.into()),
            ..Default::default()
        },
        data: Some([("cloud-config".into(), ByteString(text.into()))].into()),
        ..Default::default()
    };
    let config = std::fs::read(&setup.config)?;
    secrets.create(&params, &secret(&config)).await?;
    lab.wait_initialized(&register(&lab, &azure).await?.node_name)
        .await?;

    secrets
        .replace(name, &params, &secret(br#"{"disableCloudProvider": true}"#))
        .await?;
    manager.wait_for_log("this account is left alone").await?;
    let waiting = register(&lab, &azure).await?.node_name;
    consistently("the Node to wait", Duration::from_secs(1), async || {
        ensure!(has_taint(
            &lab.nodes().get(&waiting).await?,
            UNINITIALIZED_TAINT
        ));
        Ok(())
    })
    .await?;

    secrets.replace(name, &params, &secret(&config)).await?;
    lab.wait_initialized(&waiting).await.map(drop)
}
