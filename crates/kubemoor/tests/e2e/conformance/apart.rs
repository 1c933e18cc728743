//! Who may connect, the backends and the rest go on apart.

use anyhow::{Result, ensure};
use kube::api::Patch;
use kubemoor_lab::{ServiceFixture, until};
use kubemoor_sim::{Call, CallKind, Effect, Fault};
use serde_json::json;

use super::{
    dialect::Dialect,
    scene::{IN_OFFICE, Scene, annotated},
};

pub(super) async fn a_refused_spec_stops_neither_backends_nor_narrowing<C: Dialect>(
    scene: &mut Scene<'_, C>,
) -> Result<()> {
    let mut served = Vec::new();
    for (number, kind) in C::KINDS.iter().enumerate() {
        let name = format!("refused-{number}");
        let address = scene.serve(annotated(&name, kind)).await?;
        let (key, value) = C::INVALID;
        let spoilt = json!({"metadata": {"annotations": {key: value}}});
        scene.lab.edit_service(&name, spoilt).await?;
        scene
            .wait_event(&name, "SyncLoadBalancerFailed", value)
            .await?;
        served.push((name, address));
    }
    for (old, new) in [(0, 2), (1, 3)] {
        scene.join(new).await?;
        scene.leave(old).await?;
    }
    for (name, address) in &served {
        scene.wait_backends(address, &[80], &[2, 3]).await?;
        scene.narrow(name, address).await?;
        ensure!(scene.lab.wait_address(name).await? == *address);
    }
    Ok(())
}

pub(super) async fn a_failing_write_stops_neither_backends_nor_narrowing<C: Dialect>(
    scene: &mut Scene<'_, C>,
) -> Result<()> {
    let address = scene.serve(ServiceFixture::new("failing")).await?;
    scene
        .cloud
        .server()
        .inject(C::on_new_port(Fault::status(403)));
    scene.add_port("failing").await?;
    scene
        .wait_event("failing", "SyncLoadBalancerFailed", "403")
        .await?;
    scene.join(2).await?;
    scene.wait_backends(&address, &[80], &[0, 1, 2]).await?;
    scene.narrow("failing", &address).await?;

    scene.cloud.server().clear_faults();
    scene.wait_backends(&address, &[80, 81], &[0, 1, 2]).await
}

/// A stalled write is sent again once it has timed out. So whatever happens while there is still
/// only one did not wait for it.
pub(super) async fn a_slow_write_holds_up_only_what_depends_on_it<C: Dialect>(
    scene: &mut Scene<'_, C>,
) -> Result<()> {
    let server = scene.cloud.server();
    let is_stalled = |call: &Call| call.kind == CallKind::Write && call.status.is_none();
    let stalled = || server.log().count_where(is_stalled);

    let address = scene.serve(ServiceFixture::new("slow-backend")).await?;
    server.log().reset();
    server.inject(C::on_new_backend(Fault::new(Effect::Stall)));
    scene.join(2).await?;
    until("the write of the backend", || stalled() > 0).await?;
    scene.narrow("slow-backend", &address).await?;
    scene.add_port("slow-backend").await?;
    scene.wait_backends(&address, &[80, 81], &[0, 1]).await?;
    until("only the first try to be open", || stalled() == 1).await?;
    scene.pause().await?;
    server.clear_faults();
    scene.resume()?;
    scene.wait_backends(&address, &[80, 81], &[0, 1, 2]).await?;

    let address = scene.serve(ServiceFixture::new("slow-port")).await?;
    server.log().reset();
    server.inject(C::on_new_port(Fault::new(Effect::Stall)));
    scene.add_port("slow-port").await?;
    until("the write of the port", || stalled() > 0).await?;
    scene.narrow("slow-port", &address).await?;
    scene.join(3).await?;
    scene.wait_backends(&address, &[80], &[0, 1, 2, 3]).await?;
    until("only the first try to be open", || stalled() == 1).await?;
    scene.pause().await.map(drop)
}

pub(super) async fn a_draining_node_keeps_its_connections<C: Dialect>(
    scene: &mut Scene<'_, C>,
) -> Result<()> {
    let address = scene.serve(ServiceFixture::new("drained")).await?;
    let taint = json!({"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"});
    let drain = Patch::Merge(json!({"spec": {"taints": [taint]}}));
    let name = &scene.machines[0].node_name;
    scene
        .lab
        .nodes()
        .patch(name, &Default::default(), &drain)
        .await?;
    // Once a later Node has joined, the controller has seen the taint too.
    scene.join(2).await?;
    scene.wait_backends(&address, &[80], &[0, 1, 2]).await?;
    scene.wait_empty_plan().await?;
    ensure!(scene.cloud.admits(IN_OFFICE, &address, 80));
    scene.leave(0).await?;
    scene.wait_backends(&address, &[80], &[1, 2]).await
}
