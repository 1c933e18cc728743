//! What outlives its Service is listed, and is pruned only on proof.

use anyhow::{Result, ensure};
use kubemoor_lab::ServiceFixture;
use kubemoor_sim::CallKind;
use serde_json::json;

use super::{
    dialect::Dialect,
    scene::{IN_OFFICE, OFFICE, Scene, annotated},
};

/// Deletes a Service behind the controller's back.
async fn orphan<C: Dialect>(scene: &Scene<'_, C>, name: &str) -> Result<()> {
    let unguarded = json!({"metadata": {"finalizers": null}});
    scene.lab.edit_service(name, unguarded).await?;
    scene.lab.delete_service(name).await?;
    scene.lab.wait_service_deleted(name).await
}

pub(super) async fn prune_deletes_only_what_is_proven_ours<C: Dialect>(
    scene: &mut Scene<'_, C>,
) -> Result<()> {
    let (server, mut names, mut addresses) = (scene.cloud.server(), Vec::new(), Vec::new());
    let staying = scene.serve(ServiceFixture::new("staying")).await?;
    for (number, kind) in C::KINDS
        .iter()
        .copied()
        .chain([&[C::INTERNAL][..]])
        .enumerate()
    {
        let name = format!("orphan-{number}");
        addresses.push(
            scene
                .serve(annotated(&name, kind).source_ranges(&[OFFICE]))
                .await?,
        );
        names.push(name);
    }
    scene.wait_empty_plan().await?;
    scene.pause().await?;
    for name in &names {
        orphan(scene, name).await?;
    }
    server.log().reset();
    let writes = || {
        server
            .log()
            .count_where(|call| call.kind == CallKind::Write)
    };

    // They lead to a machine that is no Node of ours, and then to none but such, as would those of
    // another cluster with our name.
    for (old, new) in [(0, 2), (1, 3)] {
        scene.leave(old).await?;
        scene.join(new).await?;
        let (code, pruned) = scene.json(&["prune", "--yes"]).await?;
        ensure!(
            code == Some(0) && pruned["changes"] == json!([]) && writes() == 0,
            "{pruned:#}"
        );
    }
    for (old, new) in [(2, 0), (3, 1)] {
        scene.leave(old).await?;
        scene.join(new).await?;
    }

    let (code, shown) = scene.json(&["prune"]).await?;
    ensure!(code == Some(3) && writes() == 0, "{shown:#}");
    let doctor = scene.run(&["doctor"]).await?.stdout;
    for leftover in shown["leftovers"].as_array().into_iter().flatten() {
        let facts = ["kind", "name", "service", "evidence"]
            .map(|key| leftover[key].as_str().unwrap_or_default());
        let has_all = |line: &str| {
            facts
                .iter()
                .all(|fact| !fact.is_empty() && line.contains(fact))
        };
        ensure!(
            leftover["prunable"] == true && doctor.lines().any(has_all),
            "{leftover:#}\n{doctor}"
        );
    }

    let (code, pruned) = scene.json(&["prune", "--yes"]).await?;
    ensure!(code == Some(0), "{pruned:#}");
    ensure!(
        addresses
            .iter()
            .all(|address| scene.cloud.serving(address).is_none()),
        "{pruned:#}"
    );
    scene.wait_backends(&staying, &[80], &[0, 1]).await?;
    ensure!(scene.cloud.admits(IN_OFFICE, &staying, 80));
    let (code, plan) = scene.json(&["plan"]).await?;
    ensure!(code == Some(0), "{plan:#}");

    // The last one takes with it what the Services shared, though a new Service has its name.
    orphan(scene, "staying").await?;
    scene
        .lab
        .create_service(ServiceFixture::new("staying").of_type("ClusterIP"))
        .await?;
    let (code, pruned) = scene.json(&["prune", "--yes"]).await?;
    ensure!(
        code == Some(0) && scene.cloud.serving(&staying).is_none(),
        "{pruned:#}"
    );
    let (code, shown) = scene.json(&["prune"]).await?;
    ensure!(
        code == Some(0) && shown["leftovers"] == json!([]),
        "{shown:#}"
    );
    Ok(())
}
