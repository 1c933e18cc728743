//! The steps of docs/migrating.md, beside upstream's own controller.
//!
//! Runs only if `KUBEMOOR_PEERS` names a folder that holds upstream's three controllers.

use anyhow::{Result, ensure};
use kubemoor_lab::{NodeFixture, Program, Rights, ServiceFixture, Tools, eventually, until};
use kubemoor_sim::{CallKind, Cloud};
use serde_json::json;

use super::{NETWORK, Scene};
use crate::clouds::on_each_cloud;

/// A short Lease, as upstream doesn't release its own.
const ELECTION: [&str; 4] = [
    "--secure-port=0",
    "--leader-elect-lease-duration=8s",
    "--leader-elect-renew-deadline=6s",
    "--leader-elect-retry-period=1s",
];

on_each_cloud!(plan_dry_run_switch_and_roll_back needs "upstream");
async fn plan_dry_run_switch_and_roll_back(cloud: &dyn Cloud) -> Result<()> {
    let scene = Scene::new(cloud).await?;
    let lab = &scene.lab;
    let incumbent = lab
        .user("incumbent", Rights::default().allow("*", "*", "*"))
        .await?;
    let upstream = Program::new(Tools::upstream(cloud.provider())?)
        .arg(incumbent.flag())
        .args(NETWORK)
        .args(ELECTION);
    let upstream = upstream
        .args(scene.setup.flags())
        .envs(scene.setup.env.clone())
        .arg("--route-reconciliation-period=1s");

    for (number, machine) in cloud.add_machines(3).iter().enumerate() {
        let node = NodeFixture::new(&machine.node_name).provider_id(&machine.provider_id);
        lab.create_node(node.pod_cidr(&format!("10.244.{number}.0/24")))
            .await?;
    }
    let running = upstream.spawn()?;
    until("upstream's routes", || cloud.routes().len() == 3).await?;
    lab.create_service(ServiceFixture::new("web")).await?;
    let address = lab.wait_address("web").await?;
    eventually("a plan with nothing to change", async || {
        let (code, plan) = scene.json(&["plan"]).await?;
        ensure!(code == Some(0) && plan["changes"] == json!([]), "{plan:#}");
        Ok(())
    })
    .await?;
    let doctor = scene.run(&["doctor"]).await?;
    assert_eq!(doctor.code, Some(0), "{}", doctor.stdout);
    println!("{}\n{}", scene.run(&["plan"]).await?.stdout, doctor.stdout);

    let log = cloud.server().log();
    log.reset();
    let dry_run = scene
        .command(&["controller", "--dry-run", "--secure-port=0"])
        .spawn()?;
    dry_run.wait_for_log("dry run: 0 changes").await?;
    dry_run.terminate().await?;
    scene.ensure_nothing_was_written()?;

    let ours = scene.command(&["controller"]).args(ELECTION).spawn()?;
    running.terminate().await?;
    eventually("our records", async || {
        let (_, plan) = scene.json(&["plan"]).await?;
        ensure!(
            plan["records"] == json!([]) && plan["changes"] == json!([]),
            "{plan:#}"
        );
        Ok(())
    })
    .await?;
    ours.terminate().await?;
    assert_eq!(log.count(CallKind::Write), 0, "{:?}", log.summary());

    let _running = upstream.spawn()?;
    lab.create_service(ServiceFixture::new("after")).await?;
    lab.wait_address("after").await?;
    assert_eq!(lab.wait_address("web").await?, address);
    Ok(())
}
