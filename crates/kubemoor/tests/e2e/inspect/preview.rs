//! What is previewed is what the controller then does.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use kubemoor_lab::{NodeFixture, ServiceFixture, eventually};
use kubemoor_sim::{Cloud, Effect, Fault, Trouble, start_cloud};
use serde_json::{Value, json};

use super::{Scene, USER};
use crate::clouds::on_each_cloud;

const ALONE: [&str; 3] = ["controller", "--leader-elect=false", "--secure-port=0"];

fn changes(plan: &Value) -> impl Iterator<Item = &Value> {
    plan["changes"].as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

on_each_cloud!(the_plan_is_what_the_controller_does_and_the_next_is_empty);
async fn the_plan_is_what_the_controller_does_and_the_next_is_empty(
    cloud: &dyn Cloud,
) -> Result<()> {
    let scene = Scene::new(cloud).await?;
    let lab = &scene.lab;
    let machines = cloud.add_machines(4);
    let [new, stopped, gone, _] = [0, 1, 2, 3].map(|number| machines[number].node_name.as_str());
    lab.create_node(NodeFixture::new(new)).await?;
    for machine in &machines[1..3] {
        let node = NodeFixture::new(&machine.node_name).provider_id(&machine.provider_id);
        lab.create_node(node.initialized().not_ready()).await?;
    }
    lab.create_node(NodeFixture::new("on-prem").label("kubemoor.io/managed", "false"))
        .await?;
    cloud.add_machine_route("10.244.200.0/24", &machines[3].node_name)?;
    cloud.stop_machine(stopped)?;
    cloud.delete_machine(gone)?;

    let (code, plan) = scene.json(&["plan"]).await?;
    assert_eq!(code, Some(3), "{plan:#}");
    let is_deletion = |c: &Value| {
        c["for"] == format!("node/{gone}") && c["action"] == "delete" && c["destructive"] == true
    };
    assert!(changes(&plan).any(is_deletion), "{plan:#}");
    let shown = scene.run(&["plan"]).await?.stdout;
    assert!(
        shown.contains(&format!("spec.providerID: {}", machines[0].provider_id)),
        "{shown}"
    );

    let dry_run = scene
        .command(&["controller", "--dry-run", "--secure-port=0"])
        .spawn()?;
    dry_run
        .wait_for_log(&format!("would delete Node {gone}"))
        .await?;
    lab.create_node(NodeFixture::new("x-later").label("kubemoor.io/managed", "false"))
        .await?;
    dry_run.wait_for_log("would update Node x-later").await?;
    let log = dry_run.terminate().await?.stderr;
    assert_eq!(log.matches("would delete Node").count(), 1, "{log}");
    scene.run(&["explain", &format!("node/{gone}")]).await?;
    scene.run(&["doctor"]).await?;
    scene.ensure_nothing_was_written()?;
    lab.nodes().delete("x-later", &Default::default()).await?;

    let controller = scene
        .command(&ALONE)
        .args(["--node-deletion-grace=0", "--node-monitor-period=200ms"])
        .spawn()?;
    eventually("an empty plan", async || {
        let (code, plan) = scene.json(&["plan"]).await?;
        ensure!(
            code == Some(0) && plan["changes"] == json!([]) && plan["records"] == json!([]),
            "{plan:#}"
        );
        Ok(())
    })
    .await?;
    let log = controller.terminate().await?.stderr;
    let (on_nodes, in_cloud): (Vec<_>, Vec<_>) =
        changes(&plan).partition(|c| text(&c["resource"]).starts_with("Node "));
    let planned: BTreeSet<_> = on_nodes
        .iter()
        .map(|c| text(&c["resource"]).replace("Node ", ""))
        .collect();
    let written = lab
        .calls()?
        .by(USER)
        .writes()
        .matching(|call| call.resource.starts_with("nodes"));
    assert_eq!(
        planned,
        written.0.into_iter().map(|call| call.name).collect()
    );
    let done = |action: &str| {
        log.lines()
            .filter(|line| line.contains(&format!("INFO {action} ")))
            .count()
    };
    for action in ["create", "update", "delete"] {
        assert_eq!(
            in_cloud.iter().filter(|c| c["action"] == action).count(),
            done(action),
            "{plan:#}\n{log}"
        );
    }
    assert!(
        scene
            .run(&["plan"])
            .await?
            .stdout
            .contains("nothing to change")
    );
    Ok(())
}

#[tokio::test]
async fn what_cannot_be_read_is_unknown_and_never_nothing_to_change() -> Result<()> {
    let cloud = start_cloud("azure").await?;
    let mut scene = Scene::new(&*cloud).await?;
    let machine = &cloud.add_machines(1)[0];
    let node = NodeFixture::new(&machine.node_name).provider_id(&machine.provider_id);
    scene
        .lab
        .create_node(node.initialized().not_ready().pod_cidr("10.244.1.0/24"))
        .await?;
    let ensure_unknown = async |scene: &Scene<'_>| {
        let plan = scene.run(&["plan"]).await?;
        ensure!(
            plan.code == Some(1) && plan.stdout.contains("unknown"),
            "{plan:?}"
        );
        ensure!(
            !plan.stdout.contains("nothing to change") && !plan.stdout.contains("delete Node"),
            "{plan:?}"
        );
        Ok(plan.stdout)
    };
    for trouble in [Trouble::WrongAccount, Trouble::Denied] {
        cloud.set_trouble(trouble);
        ensure_unknown(&scene).await?;
        let (_, explanation) = scene
            .json(&["explain", &format!("node/{}", machine.node_name)])
            .await?;
        assert_eq!(explanation["machine"], "unknown");
        cloud.heal();
    }

    let hostile = json!({"error": {"code": "Nope", "message": "\u{1b}]0;title\u{7}\u{9b}2J"}});
    cloud.server().inject(
        Fault::respond(kubemoor_sim::Response::json(403, &hostile))
            .on_kind(kubemoor_sim::CallKind::Read),
    );
    let shown = ensure_unknown(&scene).await?;
    assert!(
        shown.contains("title") && !shown.contains(['\u{1b}', '\u{7}', '\u{9b}']),
        "{shown:?}"
    );

    cloud.server().clear_faults();
    cloud.server().inject(Fault::new(Effect::Stall));
    assert!(ensure_unknown(&scene).await?.contains("no answer"));
    scene.lab.stop_api_server();
    assert!(
        ensure_unknown(&scene)
            .await?
            .contains("the Nodes at 127.0.0.1")
    );
    Ok(())
}

#[tokio::test]
async fn the_plan_leaves_out_what_leader_migration_gives_to_another_component() -> Result<()> {
    let cloud = start_cloud("aws").await?;
    let scene = Scene::new(&*cloud).await?;
    let service = ServiceFixture::new("web");
    scene.lab.create_service(service).await?;
    let file = scene.lab.folder().join("migration.json");
    let flag = format!("--leader-migration-config={}", file.display());
    for (component, code) in [("*", 3), ("kube-controller-manager", 0), ("", 2)] {
        let config = json!({
            "kind": "LeaderMigrationConfiguration",
            "apiVersion": "controllermanager.config.k8s.io/v1",
            "leaderName": "shared",
            "controllerLeaders": [{"name": "service-lb-controller", "component": component}],
        });
        std::fs::write(&file, config.to_string())?;
        let plan = scene
            .run(&["plan", "--enable-leader-migration", &flag])
            .await?;
        assert_eq!(plan.code, Some(code), "{plan:?}");
    }
    Ok(())
}
