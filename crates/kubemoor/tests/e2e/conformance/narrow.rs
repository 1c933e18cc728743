//! `explain` reads what bears on its object, and says the same as if it had read everything.

use anyhow::{Result, ensure};
use kubemoor_lab::ServiceFixture;
use kubemoor_sim::CallKind;
use serde_json::{Value, json};

use super::{dialect::Dialect, scene::Scene};

/// Two more than `explain` reads for a Node.
const SERVICES: usize = 12;

/// A command's result, and how often it read the cloud.
async fn counted<C: Dialect>(scene: &Scene<'_, C>, words: &[&str]) -> Result<(Value, usize)> {
    let log = scene.cloud.server().log();
    let before = log.count(CallKind::Read);
    let (_, result) = scene.json(words).await?;
    Ok((result, log.count(CallKind::Read) - before))
}

pub(super) async fn explain_costs_no_more_among_many_services<C: Dialect>(
    scene: &mut Scene<'_, C>,
) -> Result<()> {
    let words = ["explain", "service/default/web-0"];
    scene.serve(ServiceFixture::new("web-0")).await?;
    scene.wait_empty_plan().await?;
    scene.pause().await?;
    let (alone, reads_alone) = counted(scene, &words).await?;

    scene.resume()?;
    for number in 1..SERVICES {
        let service = ServiceFixture::new(&format!("web-{number}"));
        scene.lab.create_service(service).await?;
    }
    scene.wait_empty_plan().await?;
    scene.pause().await?;
    let (among_many, reads) = counted(scene, &words).await?;
    ensure!(among_many == alone, "{among_many:#} is not {alone:#}");
    ensure!(reads <= reads_alone, "{reads} reads, not {reads_alone}");

    let node = format!("node/{}", scene.machines[0].node_name);
    let (some, _) = counted(scene, &["explain", &node]).await?;
    let (all, _) = counted(scene, &["explain", &node, "--all-services"]).await?;
    let counts = |it: &Value| {
        json!([
            it["balancers"].as_array().map(Vec::len),
            it["unreadServices"]
        ])
    };
    ensure!(counts(&all) == json!([SERVICES, 0]), "{all:#}");
    // Azure's Services share their documents, so one read shows them all.
    let unread = if scene.cloud.provider() == "azure" {
        0
    } else {
        2
    };
    ensure!(
        counts(&some) == json!([SERVICES - unread, unread]),
        "{some:#}"
    );
    Ok(())
}
