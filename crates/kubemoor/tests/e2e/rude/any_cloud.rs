//! The cases that read the same on every cloud.

use std::time::Duration;

use anyhow::{Result, ensure};
use kube::api::Patch;
use kubemoor_lab::{SHUTDOWN_TAINT, ServiceFixture, has_taint};
use kubemoor_sim::{Cloud, Trouble};
use serde_json::json;

use super::Stage;

pub(super) async fn a_restarted_machine_loses_its_taints(
    stage: &mut Stage<'_, impl Cloud>,
) -> Result<()> {
    let machines = stage.cloud.add_machines(2);
    let (lab, name) = (stage.lab, machines[0].node_name.as_str());
    stage.join(&machines).await?;
    stage.cloud.stop_machine(name)?;
    lab.set_ready(name, false).await?;
    stage.start("cloud-node-lifecycle", &["--node-monitor-period=500ms"])?;
    let is_tainted = async |wanted: bool| {
        let node = lab.nodes().get(name).await?;
        let ours = [SHUTDOWN_TAINT, "node.kubernetes.io/out-of-service"];
        let has_any = ours.iter().any(|key| has_taint(&node, key));
        ensure!(has_any == wanted, "its spec is {}", json!(node.spec));
        Ok(())
    };
    stage
        .soon("a stopped machine's Node is tainted", async || {
            is_tainted(true).await
        })
        .await;

    stage.cloud.start_machine(name)?;
    let point = "the taints stay while the kubelet is silent";
    stage
        .throughout(point, Duration::from_secs(2), async || {
            is_tainted(true).await
        })
        .await;
    let no_network = json!({"type": "Ready", "status": "False", "reason": "KubeletNotReady"});
    let report = Patch::Strategic(json!({"status": {"conditions": [no_network]}}));
    lab.nodes()
        .patch_status(name, &Default::default(), &report)
        .await?;
    stage
        .soon("they go once it reports", async || is_tainted(false).await)
        .await;
    Ok(())
}

pub(super) async fn a_service_that_was_never_built_can_be_deleted(
    stage: &mut Stage<'_, impl Cloud>,
) -> Result<()> {
    stage.join(&stage.cloud.add_machines(1)).await?;
    stage.start("service", &[])?;
    let address = stage.serve(ServiceFixture::new("built")).await?;
    stage.cloud.set_trouble(Trouble::Denied);
    stage
        .lab
        .create_service(ServiceFixture::new("unbuilt"))
        .await?;
    stage
        .lab
        .wait_event("Service", "unbuilt", "SyncLoadBalancerFailed")
        .await?;
    for name in ["built", "unbuilt"] {
        stage.lab.delete_service(name).await?;
    }
    let is_gone = async || {
        ensure!(
            stage
                .lab
                .services("default")
                .get_opt("unbuilt")
                .await?
                .is_none(),
            "it is held"
        );
        Ok(())
    };
    stage
        .soon("it goes though the cloud denies every call", is_gone)
        .await;
    let is_told = async || stage.warns("Service", "built", "delete").await;
    stage
        .soon("one that was built says why it can't go", is_told)
        .await;
    ensure!(stage.address("built").await? == address);
    Ok(())
}
