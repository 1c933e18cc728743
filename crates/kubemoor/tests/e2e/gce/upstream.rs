//! Upstream's controller against the simulator, and each program after the other.
//!
//! Runs only if `KUBEMOOR_PEERS` names a folder that holds `gcp-cloud-controller-manager`.

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Node;
use kubemoor_lab::{Lab, NodeFixture, Process, Program, Rights, Tools, needs, until};
use kubemoor_sim::{CallKind, Cloud, Machine, NextHop, gce::Gce};

use super::on_gce;
use crate::kubemoor;

const FLAGS: [&str; 6] = [
    "--controllers=cloud-node,cloud-node-lifecycle,route",
    "--cluster-name=a-cluster-whose-name-gets-cut-short",
    "--allocate-node-cidrs",
    "--cluster-cidr=10.244.0.0/16",
    "--route-reconciliation-period=1s",
    "--node-monitor-period=1s",
];

#[needs("upstream")]
#[tokio::test]
async fn upstream_converges_and_either_takes_over_without_a_write() -> Result<()> {
    let (lab, gce) = (Lab::start().await?, Gce::start().await?);
    let user = lab.user("controller", Rights::controller("gce")).await?;
    let upstream = Program::new(Tools::upstream("gce")?);
    let [upstream, ours] = [upstream, kubemoor().arg("controller")]
        .map(|program| on_gce(program.args(FLAGS), &gce, &user, lab.folder()));
    let (upstream, ours) = (upstream?, ours?);
    let vms = gce.add_machines(7);

    let running = upstream.spawn()?;
    let theirs = join(&lab, &vms, 0..4).await?;
    gce.delete_machine(&vms[3].node_name)?;
    lab.set_ready(&vms[3].node_name, false).await?;
    lab.wait_node_deleted(&vms[3].node_name).await?;
    until("the stale route to go", || gce.routes().len() == 3).await?;
    running.terminate().await?;

    let running = take_over(&ours, &lab, &gce).await?;
    let mine = join(&lab, &vms, 4..7).await?;
    running.terminate().await?;
    take_over(&upstream, &lab, &gce).await?;

    let routes = gce.routes();
    assert_eq!(routes.len(), 6);
    // Nodes 0 and 6 are in one zone, so each program must have labelled its own alike.
    assert_eq!(
        crate::shared_labels(&theirs[0]),
        crate::shared_labels(&mine[2])
    );
    for node in theirs[..3].iter().chain(&mine) {
        let (name, uid) = (node.metadata.name.clone(), node.metadata.uid.clone());
        let hop = NextHop::Machine(name.unwrap_or_default());
        let route = routes.iter().find(|route| route.next_hop == hop).unwrap();
        let expected = format!("a-cluster-whose-name-gets--{}", uid.unwrap_or_default());
        assert_eq!(route.raw["name"], expected);
        for field in ["description", "network", "priority"] {
            assert_eq!(route.raw[field], routes[0].raw[field]);
        }
    }
    Ok(())
}

/// Registers these machines, every other one without its provider ID, and waits for their routes.
async fn join(lab: &Lab, vms: &[Machine], numbers: std::ops::Range<usize>) -> Result<Vec<Node>> {
    let mut nodes = Vec::new();
    for number in numbers {
        let vm = &vms[number];
        let node = NodeFixture::new(&vm.node_name)
            .label("kubernetes.io/hostname", "any")
            .pod_cidr(&format!("10.244.{number}.0/24"));
        lab.create_node(match number % 2 {
            0 => node,
            _ => node.provider_id(&vm.provider_id),
        })
        .await?;
        lab.wait_initialized(&vm.node_name).await?;
        let node = lab.wait_node(&vm.node_name, "a route", is_routed).await?;
        let provider_id = node
            .spec
            .as_ref()
            .and_then(|spec| spec.provider_id.as_ref());
        assert_eq!(provider_id, Some(&vm.provider_id));
        nodes.push(node);
    }
    Ok(nodes)
}

fn is_routed(node: &Node) -> bool {
    let mut conditions = node
        .status
        .iter()
        .flat_map(|s| s.conditions.iter().flatten());
    conditions.any(|c| c.type_ == "NetworkUnavailable" && c.status == "False")
}

/// Starts `program`, and holds that it changes no route and no Node in three passes.
async fn take_over(program: &Program, lab: &Lab, gce: &Gce) -> Result<Process> {
    let log = gce.server().log();
    let before = lab.nodes().list(&Default::default()).await?.items;
    log.reset();
    let running = program.spawn()?;
    let passes = async || {
        ensure!(log.count_of("routes.list") > 3);
        Ok(())
    };
    running.wait_for("three passes", passes).await?;
    assert_eq!(log.count(CallKind::Write), 0);
    assert_eq!(lab.nodes().list(&Default::default()).await?.items, before);
    Ok(running)
}
