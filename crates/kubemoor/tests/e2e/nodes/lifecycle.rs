//! Stopped machines, gone ones, and all that merely looks like it.

use anyhow::Result;
use kubemoor_lab::{Lab, NodeFixture, SHUTDOWN_TAINT, has_taint};
use kubemoor_sim::{Cloud, Trouble, start_cloud};

use super::{USER, controller, event_message, join, node_of, wait_for_reads};
use crate::clouds::on_each_cloud;

const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";

fn deletes(lab: &Lab) -> Result<usize> {
    Ok(lab.calls()?.by(USER).verb("delete").count())
}

on_each_cloud!(the_stopped_are_tainted_and_half_a_lost_cluster_is_deleted);
async fn the_stopped_are_tainted_and_half_a_lost_cluster_is_deleted(
    cloud: &dyn Cloud,
) -> Result<()> {
    let lab = Lab::start().await?;
    let _process = controller(&lab, cloud).await?.spawn()?;
    let machines = join(&lab, cloud, 12).await?;
    let names: Vec<_> = machines
        .iter()
        .map(|machine| machine.node_name.as_str())
        .collect();
    let [stopped, unwell, still_ready, _, _, _, lost @ ..] = &names[..] else {
        unreachable!()
    };

    cloud.stop_machine(stopped)?;
    for name in lost.iter().chain([still_ready]) {
        cloud.delete_machine(name)?;
    }
    for name in lost.iter().chain([stopped, unwell]) {
        lab.set_ready(name, false).await?;
    }
    for name in lost {
        lab.wait_node_deleted(name).await?;
        let evidence = event_message(&lab, name, "DeletingNode").await?;
        assert!(
            evidence.contains("two direct reads") && evidence.contains("Ready Node"),
            "{evidence}"
        );
    }
    let node = lab
        .wait_node(stopped, "the shutdown taint", |node| {
            has_taint(node, SHUTDOWN_TAINT)
        })
        .await?;
    assert_eq!(
        has_taint(&node, OUT_OF_SERVICE),
        cloud.provider() == "azure"
    );

    cloud.start_machine(stopped)?;
    lab.set_ready(stopped, true).await?;
    let node = lab
        .wait_node(stopped, "the taint to go", |node| {
            !has_taint(node, SHUTDOWN_TAINT)
        })
        .await?;
    assert!(!has_taint(&node, OUT_OF_SERVICE));
    assert!(!has_taint(&lab.nodes().get(unwell).await?, SHUTDOWN_TAINT));
    assert_eq!(deletes(&lab)?, lost.len());
    Ok(())
}

on_each_cloud!(no_trouble_with_the_account_deletes_a_node);
async fn no_trouble_with_the_account_deletes_a_node(cloud: &dyn Cloud) -> Result<()> {
    let lab = Lab::start().await?;
    let process = controller(&lab, cloud)
        .await?
        .arg("--node-deletion-grace=0")
        .spawn()?;
    let machines = join(&lab, cloud, 4).await?;
    for machine in &machines[1..] {
        lab.set_ready(&machine.node_name, false).await?;
    }
    for trouble in [Trouble::Denied, Trouble::Down, Trouble::WrongAccount] {
        cloud.set_trouble(trouble);
        wait_for_reads(cloud, 8).await?;
        cloud.heal();
    }
    process.wait_for_log("their Nodes are kept").await?;
    assert_eq!(deletes(&lab)?, 0);
    Ok(())
}

on_each_cloud!(nothing_is_deleted_while_no_ready_nodes_machine_can_be_seen);
async fn nothing_is_deleted_while_no_ready_nodes_machine_can_be_seen(
    cloud: &dyn Cloud,
) -> Result<()> {
    let lab = Lab::start().await?;
    let _process = controller(&lab, cloud).await?.spawn()?;
    let machines = join(&lab, cloud, 2).await?;
    let (first, second) = (&machines[0].node_name, &machines[1].node_name);
    cloud.delete_machine(first)?;
    cloud.delete_machine(second)?;
    lab.set_ready(first, false).await?;
    let message = event_message(&lab, first, "DeletionBlocked").await?;
    assert!(message.contains("wrong account"), "{message}");
    assert_eq!(deletes(&lab)?, 0);

    // With no Ready Node left, it is enough that the account can be read.
    lab.set_ready(second, false).await?;
    lab.wait_node_deleted(first).await?;
    lab.wait_node_deleted(second).await
}

on_each_cloud!(a_node_that_falsely_says_it_is_ready_blocks_no_deletion);
async fn a_node_that_falsely_says_it_is_ready_blocks_no_deletion(cloud: &dyn Cloud) -> Result<()> {
    let lab = Lab::start().await?;
    let _process = controller(&lab, cloud).await?.spawn()?;
    let machines = join(&lab, cloud, 3).await?;
    let [liar, lost, unwell] = [0, 1, 2].map(|number| &machines[number].node_name);
    cloud.delete_machine(liar)?;
    cloud.delete_machine(lost)?;
    lab.set_ready(unwell, false).await?;
    lab.set_ready(lost, false).await?;
    lab.wait_node_deleted(lost).await?;
    assert_eq!(deletes(&lab)?, 1);
    Ok(())
}

on_each_cloud!(doubtful_nodes_get_an_event_and_go_only_by_opting_in);
async fn doubtful_nodes_get_an_event_and_go_only_by_opting_in(cloud: &dyn Cloud) -> Result<()> {
    let lab = Lab::start().await?;
    let program = controller(&lab, cloud)
        .await?
        .arg("--node-status-update-frequency=500ms");
    let process = program.spawn()?;
    let machines = join(&lab, cloud, 2).await?;
    lab.create_node(NodeFixture::new("worker-9").not_ready())
        .await?;
    lab.create_node(
        NodeFixture::new("twin")
            .provider_id(&machines[0].provider_id)
            .initialized(),
    )
    .await?;
    let message = event_message(&lab, "twin", "DuplicateProviderID").await?;
    assert!(message.contains(&machines[0].node_name), "{message}");
    event_message(&lab, "worker-9", "NodeUnmatched").await?;

    wait_for_reads(cloud, 6).await?;
    cloud.replace_machine(&machines[1].node_name)?;
    event_message(&lab, &machines[1].node_name, "MachineReplaced").await?;
    process.terminate().await?;
    assert_eq!(deletes(&lab)?, 0);

    let _opted_in = program.arg("--delete-unmatched-nodes-after=1s").spawn()?;
    lab.wait_node_deleted("worker-9").await?;
    assert_eq!(deletes(&lab)?, 1);
    Ok(())
}

#[tokio::test]
async fn a_machine_that_comes_back_within_the_grace_period_keeps_its_node() -> Result<()> {
    let (lab, cloud) = (Lab::start().await?, start_cloud("gce").await?);
    let machines = cloud.add_machines(2);
    lab.create_node(node_of(&machines[0]).initialized()).await?;
    lab.create_node(node_of(&machines[1]).initialized().not_ready())
        .await?;
    let name = &machines[1].node_name;
    let path = format!("/instances/{name}");
    let message = format!(
        "The resource 'projects/p/zones/{}{path}' was not found",
        machines[1].zone
    );
    let body = serde_json::json!({"error": {"code": 404, "message": message, "errors": [{"reason": "notFound"}]}});
    // Stale answers for the two surveys at start, and for the first direct read.
    let stale = kubemoor_sim::Fault::respond(kubemoor_sim::Response::json(404, &body));
    cloud.server().inject(stale.on_path(&path).times(3));

    let process = controller(&lab, &*cloud).await?.spawn()?;
    process.wait_for_log("seems gone").await?;
    wait_for_reads(&*cloud, 4).await?;
    assert_eq!(deletes(&lab)?, 0);
    Ok(())
}
