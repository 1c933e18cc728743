//! Nodes that register with a pod CIDR of their own choosing, or never keep still.

use anyhow::Result;
use kube::api::{Patch, PatchParams};
use kubemoor_lab::{Lab, NodeFixture, until};
use kubemoor_sim::{CallKind, Cloud};
use serde_json::json;

use super::{controller, node_of, pod_cidrs, user, wait_unavailable};
use crate::clouds::on_each_cloud;

const FLAGS: [&str; 2] = ["--cluster-cidr=100.64.0.0/16", "--allocate-node-cidrs"];

fn destinations(cloud: &dyn Cloud) -> Vec<String> {
    let mut all = Vec::from_iter(cloud.routes().into_iter().map(|route| route.destination));
    all.sort();
    all
}

on_each_cloud!(a_node_gets_only_what_is_its_own);
async fn a_node_gets_only_what_is_its_own(cloud: &dyn Cloud) -> Result<()> {
    let lab = Lab::start().await?;
    let program = controller(&lab, &user(&lab, cloud.provider()).await?, cloud)?.args(FLAGS);
    let machines = cloud.add_machines(8);
    let name = |number: usize| &machines[number].node_name;
    let join =
        |number: usize, block: &str| lab.create_node(node_of(&machines[number]).pod_cidr(block));
    cloud.add_foreign_route("192.168.0.0/16")?;
    cloud.add_foreign_route("172.16.0.0/12")?;
    // An earlier release gave this Node the default route.
    cloud.add_machine_route("0.0.0.0/0", name(2))?;
    join(2, "0.0.0.0/0").await?;
    let unmanaged = NodeFixture::new("grabber").label("kubemoor.io/managed", "false");
    lab.create_node(unmanaged.pod_cidr("100.64.0.0/16")).await?;
    join(0, "100.64.0.0/24").await?;
    join(1, "172.20.1.0/24").await?;
    let process = program.spawn()?;
    wait_unavailable(&lab, name(0), "False").await?;
    wait_unavailable(&lab, name(1), "False").await?;

    join(3, "100.64.0.128/25").await?;
    join(4, "192.168.5.0/24").await?;
    join(5, &format!("{}/32", machines[0].primary_ip)).await?;
    let causes = [
        "contains the cluster CIDR",
        name(0),
        "192.168.0.0/16",
        "address of Node",
    ];
    for (number, cause) in (2..).zip(causes) {
        let event = lab
            .wait_event("Node", name(number), "FailedToCreateRoute")
            .await?;
        let message = event.message.unwrap_or_default();
        assert!(message.contains(cause), "{message}");
    }
    lab.create_node(node_of(&machines[6])).await?;
    let newcomer = wait_unavailable(&lab, name(6), "False").await?;
    assert_eq!(pod_cidrs(&newcomer), ["100.64.1.0/24"]);

    lab.nodes().delete(name(1), &Default::default()).await?;
    let wanted = [
        "100.64.0.0/24",
        "100.64.1.0/24",
        "172.16.0.0/12",
        "192.168.0.0/16",
    ];
    until("only honest routes to be left", || {
        destinations(cloud) == wanted
    })
    .await?;
    assert!(!process.log().contains("safety check"), "{}", process.log());
    Ok(())
}

on_each_cloud!(a_restless_node_does_not_spend_the_accounts_quota);
async fn a_restless_node_does_not_spend_the_accounts_quota(cloud: &dyn Cloud) -> Result<()> {
    let lab = Lab::start().await?;
    let program = controller(&lab, &user(&lab, cloud.provider()).await?, cloud)?.args(FLAGS);
    let machines = cloud.add_machines(2);
    let name = &machines[0].node_name;
    lab.create_node(node_of(&machines[0]).pod_cidr("100.64.0.0/24"))
        .await?;
    let _process = program.arg("--route-reconciliation-period=1h").spawn()?;
    wait_unavailable(&lab, name, "False").await?;

    let log = cloud.server().log();
    log.reset();
    for number in 0..60 {
        let addresses = json!([{"type": "InternalIP", "address": format!("10.9.9.{number}")}]);
        let patch = Patch::Merge(json!({"status": {"addresses": addresses}}));
        lab.nodes()
            .patch_status(name, &PatchParams::default(), &patch)
            .await?;
        // Slower than lookups gather, so that each change would get one.
        tokio::time::sleep(std::time::Duration::from_millis(120)).await;
    }
    let reads = log.count(CallKind::Read);
    assert!((1..=24).contains(&reads), "{reads}");
    lab.create_node(node_of(&machines[1]).pod_cidr("100.64.1.0/24"))
        .await?;
    wait_unavailable(&lab, &machines[1].node_name, "False")
        .await
        .map(drop)
}
