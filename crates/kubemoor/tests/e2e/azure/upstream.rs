//! Upstream's Azure controller against the simulator, and each program after the other.
//!
//! Runs only if `KUBEMOOR_PEERS` names a folder that holds `azure-cloud-controller-manager`, built
//! so that it takes `--concurrent-node-syncs`: as released, its `cloud-node` controller does nothing.

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Node;
use kubemoor_lab::{
    Lab, NodeFixture, Process, Program, Rights, SHUTDOWN_TAINT, Tools, has_taint, needs, until,
};
use kubemoor_sim::{AzureCloud, CallKind, Cloud, Machine, NextHop, Placement, Pool};

use crate::kubemoor;

const FLAGS: [&str; 9] = [
    "--controllers=cloud-node,cloud-node-lifecycle,route",
    "--concurrent-node-syncs=4",
    "--allocate-node-cidrs=true",
    "--configure-cloud-routes=true",
    "--cluster-cidr=10.244.0.0/16,fd00:10:244::/48",
    "--route-reconciliation-period=1s",
    "--node-monitor-period=1s",
    "--leader-elect=false",
    "--secure-port=0",
];

/// Upstream's timers and caches, each of which is set to a second.
const DELAYS: [&str; 4] = [
    "routeUpdateIntervalInSeconds",
    "routeUpdateWaitingInSeconds",
    "routeTableCacheTTLInSeconds",
    "vmssVirtualMachinesCacheTTLInSeconds",
];

#[needs("upstream")]
#[tokio::test]
async fn upstream_converges_and_either_takes_over_without_a_write() -> Result<()> {
    let (lab, azure) = (Lab::start().await?, AzureCloud::start().await?);
    let user = lab.user("controller", Rights::controller("azure")).await?;
    let setup = azure.controller_setup(lab.folder())?;
    let mut config = azure.config();
    config["enableVmssFlexNodes"] = true.into();
    DELAYS.iter().for_each(|key| config[key] = 1.into());
    std::fs::write(&setup.config, config.to_string())?;
    let upstream = Program::new(Tools::upstream("azure")?);
    let [upstream, ours] = [upstream, kubemoor().arg("controller")].map(|program| {
        program
            .args(FLAGS)
            .args(setup.flags())
            .arg(user.flag())
            .envs(setup.env.clone())
    });

    let pools = [
        ("set", Placement::Uniform),
        ("plain", Placement::Standalone),
        ("flex", Placement::Flexible),
    ]
    .map(|(name, placement)| Pool {
        ipv6: true,
        public_ip: true,
        ..Pool::new(name, placement)
    });
    let one_of_each = || -> Vec<Machine> {
        pools
            .iter()
            .flat_map(|pool| azure.add_vms(pool, 1))
            .collect()
    };
    let (first, second) = (one_of_each(), one_of_each());
    let doomed = azure.add_vms(&pools[0], 1);
    azure.add_foreign_route("192.168.0.0/16")?;

    let running = upstream.spawn()?;
    let theirs = join(&lab, &first, 0).await?;
    join(&lab, &doomed, 9).await?;
    let name = &doomed[0].node_name;
    azure.stop_machine(name)?;
    lab.set_ready(name, false).await?;
    lab.wait_node(name, "the shutdown taint", |node| {
        has_taint(node, SHUTDOWN_TAINT)
    })
    .await?;
    azure.delete_machine(name)?;
    lab.wait_node_deleted(name).await?;
    until("the stale routes to go", || azure.routes().len() == 1 + 6).await?;
    running.terminate().await?;

    let running = take_over(&ours, &lab, &azure).await?;
    let mine = join(&lab, &second, 3).await?;
    running.terminate().await?;
    take_over(&upstream, &lab, &azure).await?;

    let routes = azure.routes();
    assert_eq!(routes.len(), 1 + 12);
    for machine in first.iter().chain(&second) {
        let hop = NextHop::Machine(machine.node_name.clone());
        assert_eq!(
            routes.iter().filter(|route| route.next_hop == hop).count(),
            2
        );
    }
    for (theirs, mine) in theirs.iter().zip(&mine) {
        assert_eq!(outline(theirs), outline(mine));
    }
    Ok(())
}

/// Registers these machines, every other one without its provider ID, and waits for their routes.
async fn join(lab: &Lab, machines: &[Machine], first_number: usize) -> Result<Vec<Node>> {
    for (number, machine) in (first_number..).zip(machines) {
        let node = NodeFixture::new(&machine.node_name)
            .pod_cidr(&format!("10.244.{number}.0/24"))
            .pod_cidr(&format!("fd00:10:244:{}::/64", number + 1));
        lab.create_node(if number % 2 == 0 {
            node
        } else {
            node.provider_id(&machine.provider_id)
        })
        .await?;
    }
    let mut nodes = Vec::new();
    for machine in machines {
        lab.wait_initialized(&machine.node_name).await?;
        let node = lab
            .wait_node(&machine.node_name, "routes and addresses", is_complete)
            .await?;
        let provider_id = node
            .spec
            .as_ref()
            .and_then(|spec| spec.provider_id.as_ref());
        assert_eq!(provider_id, Some(&machine.provider_id));
        let zone = node
            .metadata
            .labels
            .as_ref()
            .and_then(|labels| labels.get("topology.kubernetes.io/zone"));
        assert_eq!(zone, Some(&machine.zone));
        nodes.push(node);
    }
    Ok(nodes)
}

fn is_complete(node: &Node) -> bool {
    let status = node.status.clone().unwrap_or_default();
    let mut conditions = status.conditions.iter().flatten();
    conditions.any(|c| c.type_ == "NetworkUnavailable" && c.status == "False")
        && status
            .addresses
            .iter()
            .flatten()
            .any(|address| address.type_ == "ExternalIP")
}

/// The names of its labels, and the types of its addresses in order.
fn outline(node: &Node) -> Vec<String> {
    let labels = crate::shared_labels(node).into_keys();
    let addresses = node
        .status
        .clone()
        .and_then(|status| status.addresses)
        .unwrap_or_default();
    labels
        .chain(addresses.into_iter().map(|address| address.type_))
        .collect()
}

/// Starts `program`, and holds that it changes no route and no Node in three passes.
async fn take_over(program: &Program, lab: &Lab, azure: &AzureCloud) -> Result<Process> {
    let log = azure.server().log();
    let before = lab.nodes().list(&Default::default()).await?.items;
    log.reset();
    let running = program.spawn()?;
    let passes = async || {
        ensure!(log.count_of("RouteTables_Get") > 3);
        Ok(())
    };
    running.wait_for("three passes", passes).await?;
    assert_eq!(log.count(CallKind::Write), 0);
    assert_eq!(lab.nodes().list(&Default::default()).await?.items, before);
    Ok(running)
}
