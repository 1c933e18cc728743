//! What `plan`, `explain` and `doctor` report is what the controller does.

use std::{collections::BTreeSet, net::Ipv4Addr};

use anyhow::{Context, Result, ensure};
use kube::ResourceExt;
use kubemoor_lab::{ServiceFixture, eventually};
use kubemoor_sim::{CallKind, Fault};
use serde_json::{Value, json};

use super::{
    dialect::Dialect,
    scene::{IN_OFFICE, OFFICE, STRANGER, Scene, annotated},
};

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn has_obstacle(result: &Value, reason: &str, said: &str) -> bool {
    items(&result["obstacles"])
        .any(|it| it["reason"] == reason && text(&it["message"]).contains(said))
}

pub(super) async fn the_plan_is_what_the_controller_then_does<C: Dialect>(
    scene: &mut Scene<'_, C>,
) -> Result<()> {
    scene.pause().await?;
    for kind in C::KINDS.iter().copied().chain([&[C::INTERNAL][..]]) {
        let service = annotated("planned", kind).source_ranges(&[OFFICE]);
        scene.lab.create_service(service).await?;
        compare_plan_and_deeds(scene).await.context("creation")?;
        scene.add_port("planned").await?;
        scene.join(2).await?;
        compare_plan_and_deeds(scene).await.context("an edit")?;
        scene.leave(2).await?;
        let plain = json!({"spec": {"type": "ClusterIP", "loadBalancerSourceRanges": null}});
        scene.lab.edit_service("planned", plain).await?;
        compare_plan_and_deeds(scene).await.context("removal")?;
        scene.lab.delete_service("planned").await?;
    }
    Ok(())
}

/// Plans, lets the controller run until nothing is left, and compares.
async fn compare_plan_and_deeds<C: Dialect>(scene: &mut Scene<'_, C>) -> Result<()> {
    let before = scene.lab.service("planned").await?;
    let (code, plan) = scene.json(&["plan"]).await?;
    ensure!(code == Some(3), "{plan:#}");
    scene.resume()?;
    scene.wait_empty_plan().await?;
    let (log, after) = (scene.pause().await?, scene.lab.service("planned").await?);

    let in_cluster = |it: &&Value| {
        ["Service ", "ConfigMap "]
            .iter()
            .any(|kind| text(&it["resource"]).starts_with(kind))
    };
    let (on_objects, in_cloud): (Vec<_>, Vec<_>) = items(&plan["changes"]).partition(in_cluster);
    let name = |it: &&Value| format!("{} {}", text(&it["action"]), text(&it["resource"]));
    let planned = BTreeSet::from_iter(in_cloud.iter().map(name));
    let writes = log
        .lines()
        .filter_map(|line| Some(line.split_once("INFO ")?.1.split_once(" for ")?.0));
    let is_write = |line: &&str| {
        ["create ", "update ", "delete "]
            .iter()
            .any(|it| line.starts_with(it))
    };
    let done = BTreeSet::from_iter(writes.filter(is_write).map(str::to_owned));
    ensure!(planned == done, "planned {planned:#?}, and did {done:#?}");

    let differences = on_objects.iter().flat_map(|it| items(&it["differences"]));
    let planned = BTreeSet::from_iter(differences.map(|it| text(&it["field"])));
    let edited = [
        (
            "metadata.finalizers",
            before.finalizers() != after.finalizers(),
        ),
        ("status.loadBalancer.ingress", before.status != after.status),
    ];
    let done = BTreeSet::from_iter(
        edited
            .into_iter()
            .filter_map(|(field, is)| is.then_some(field)),
    );
    ensure!(planned == done, "planned {planned:?}, and edited {done:?}");
    Ok(())
}

pub(super) async fn explain_says_what_the_cloud_lets_through<C: Dialect>(
    scene: &mut Scene<'_, C>,
) -> Result<()> {
    for (number, kind) in C::KINDS.iter().enumerate() {
        let name = &format!("explained-{number}");
        let address = &scene.serve(annotated(name, kind)).await?;
        compare_explain_and_cloud(scene, name, address, "anyone").await?;

        // With no controller at work, the spec and the cloud differ.
        scene.pause().await?;
        let ranges = json!({"spec": {"loadBalancerSourceRanges": [OFFICE]}});
        scene.lab.edit_service(name, ranges).await?;
        scene.join(2).await?;
        scene.leave(0).await?;
        scene.join(0).await?;
        compare_explain_and_cloud(scene, name, address, "anyone").await?;

        scene.resume()?;
        scene.wait_empty_plan().await?;
        compare_explain_and_cloud(scene, name, address, OFFICE).await?;
        scene.leave(2).await?;
    }
    Ok(())
}

async fn compare_explain_and_cloud<C: Dialect>(
    scene: &Scene<'_, C>,
    name: &str,
    address: &str,
    sources: &str,
) -> Result<()> {
    let said = scene.explain(name).await?;
    let serving = scene.cloud.serving(address).context("nothing serves it")?;
    let backends = BTreeSet::from_iter(items(&said["backends"]).map(|it| text(it).to_owned()));
    ensure!(backends == serving.backends, "{serving:?}, but {said:#}");
    let listed = text(&said["reachableFrom"]).strip_suffix(", on a public address");
    let listed = Vec::from_iter(listed.unwrap_or_default().split(", "));
    ensure!(listed.contains(&sources), "{said:#}");
    // Where health checks use the node port, the balancer's own subnets get through too.
    for range in listed.into_iter().filter(|it| *it != sources) {
        let first: Ipv4Addr = range.split('/').next().unwrap_or_default().parse()?;
        ensure!(
            first.is_private() && scene.cloud.admits(first, address, 80),
            "{said:#}"
        );
    }
    ensure!(scene.cloud.admits(IN_OFFICE, address, 80));
    ensure!(scene.cloud.admits(STRANGER, address, 80) == (sources == "anyone"));
    Ok(())
}

pub(super) async fn the_plan_lists_conditions_and_warnings<C: Dialect>(
    scene: &mut Scene<'_, C>,
) -> Result<()> {
    scene.pause().await?;
    scene.leave(0).await?;
    scene.leave(1).await?;
    scene
        .lab
        .create_service(ServiceFixture::new("lonely"))
        .await?;
    let mixed = ServiceFixture::new("mixed").port("TCP", 53).port("UDP", 53);
    scene.lab.create_service(mixed).await?;
    let (_, plan) = scene.json(&["plan"]).await?;
    ensure!(
        has_obstacle(&plan, "UnAvailableLoadBalancer", "no available nodes"),
        "{plan:#}"
    );
    let mut differences = items(&plan["changes"]).flat_map(|it| items(&it["differences"]));
    let has_condition = differences.any(|it| text(&it["field"]).contains("LoadBalancerPortsError"));
    // Only a Classic Load Balancer can't mix protocols.
    ensure!(
        has_condition == (scene.cloud.provider() == "aws"),
        "{plan:#}"
    );

    scene.resume()?;
    for obstacle in items(&plan["obstacles"]) {
        let name = text(&obstacle["for"]).trim_start_matches("service/default/");
        (scene.wait_event(name, text(&obstacle["reason"]), text(&obstacle["message"]))).await?;
    }
    let conditions = scene
        .lab
        .service("mixed")
        .await?
        .status
        .and_then(|it| it.conditions);
    let mut types = conditions.iter().flatten().map(|it| &it.type_);
    let is_written = types.any(|it| it == "LoadBalancerPortsError");
    ensure!(is_written == has_condition, "{conditions:?}");
    Ok(())
}

pub(super) async fn a_failed_write_shows_in_explain_and_doctor<C: Dialect>(
    scene: &mut Scene<'_, C>,
) -> Result<()> {
    scene
        .cloud
        .server()
        .inject(Fault::status(403).on_kind(CallKind::Write));
    scene
        .lab
        .create_service(ServiceFixture::new("denied"))
        .await?;
    scene
        .wait_event("denied", "SyncLoadBalancerFailed", "403")
        .await?;
    let said = scene.explain("denied").await?;
    ensure!(
        has_obstacle(&said, "SyncLoadBalancerFailed", "403"),
        "{said:#}"
    );
    ensure!(
        text(&said["state"]).contains("403") && said["resources"] == json!([]),
        "{said:#}"
    );
    let doctor = scene.run(&["doctor"]).await?;
    ensure!(
        doctor.code == Some(1) && doctor.stdout.contains("403"),
        "{doctor:?}"
    );

    scene.cloud.server().clear_faults();
    scene.lab.wait_address("denied").await?;
    scene.wait_empty_plan().await?;
    let conditions = scene
        .lab
        .service("denied")
        .await?
        .status
        .and_then(|it| it.conditions);
    ensure!(
        conditions.as_ref().is_none_or(Vec::is_empty),
        "{conditions:?}"
    );
    Ok(())
}

pub(super) async fn a_served_service_that_would_be_refused_fails_the_plan<C: Dialect>(
    scene: &mut Scene<'_, C>,
) -> Result<()> {
    scene.serve(ServiceFixture::new("inherited")).await?;
    scene.pause().await?;
    let (key, value) = C::INVALID;
    let spoilt = json!({"metadata": {"annotations": {key: value}}});
    scene.lab.edit_service("inherited", spoilt).await?;
    let plan = scene.run(&["plan"]).await?;
    let last_line = plan.stdout.lines().last().unwrap_or_default();
    ensure!(
        plan.code == Some(4) && last_line.contains("service/default/inherited"),
        "{plan:?}"
    );
    Ok(())
}

pub(super) async fn a_node_that_gets_no_traffic_is_named<C: Dialect>(
    scene: &mut Scene<'_, C>,
) -> Result<()> {
    let unfit = scene.add_unfit_machine()?;
    let node = &scene.machines[unfit].node_name.clone();
    scene.leave(0).await?;
    scene.leave(1).await?;
    scene.join(unfit).await?;
    scene
        .lab
        .create_service(ServiceFixture::new("hopeless"))
        .await?;
    eventually("an Event that names the Node", async || {
        let events = scene.lab.events("Service", "hopeless").await?;
        ensure!(
            events
                .iter()
                .filter_map(|it| it.message.as_ref())
                .any(|it| it.contains(node))
        );
        Ok(())
    })
    .await?;
    let said = scene.explain("hopeless").await?;
    ensure!(
        said["ingress"] == json!([]) && said["backends"] == json!([]),
        "{said:#}"
    );

    scene.join(0).await?;
    let address = scene.lab.wait_address("hopeless").await?;
    scene.wait_backends(&address, &[80], &[0]).await?;
    scene
        .wait_event("hopeless", "UpdateLoadBalancerFailed", node)
        .await?;
    let said = scene.explain("hopeless").await?;
    ensure!(
        has_obstacle(&said, "UpdateLoadBalancerFailed", node),
        "{said:#}"
    );
    ensure!(
        items(&said["leftOut"]).any(|it| text(it).starts_with(node)),
        "{said:#}"
    );

    // The last Node that gets traffic goes, and the address stays.
    scene.leave(0).await?;
    scene.wait_backends(&address, &[80], &[]).await?;
    ensure!(scene.explain("hopeless").await?["ingress"] == json!([address]));
    Ok(())
}
