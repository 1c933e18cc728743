//! Upstream's controller against our simulator, and handing over in both directions.
//!
//! Runs only if `KUBEMOOR_PEERS` names a folder that holds `aws-cloud-controller-manager`.

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kubemoor_lab::{Lab, NodeFixture, Program, SHUTDOWN_TAINT, Tools, has_taint, needs, until};
use kubemoor_sim::{AwsCloud, CallKind, Cloud, Ec2Interface, Machine};

use super::{ROUTING, addresses, controller, is_routed, pointed_at, provider_id};

/// A machine with all that makes a Node's addresses and labels differ.
fn elaborate(cloud: &AwsCloud) -> Result<Machine> {
    let machine = cloud.add_machines(1).remove(0);
    let mut second = Ec2Interface::new(2, "10.8.1.77".parse()?);
    second.ipv4s.push("10.8.1.78".parse()?);
    second.ipv6s = vec!["2001:db8::77".parse()?, "2001:db8::78".parse()?];
    let (public_ip, ipv6) = ("203.0.113.5".parse()?, "2001:db8::20".parse()?);
    cloud.edit_instance(&machine.node_name, |instance| {
        instance.interfaces[0].ipv6s.push(ipv6);
        instance.interfaces.push(second);
        instance.public_ip = Some(public_ip);
        instance.instance_type = "p5.48xlarge".into();
        instance.network_nodes = vec!["nn-1".into(), "nn-2".into(), "nn-3".into()];
    })?;
    Ok(machine)
}

/// Registers the machine's Node, and deletes it again once it is initialised.
async fn initialised(lab: &Lab, machine: &Machine) -> Result<Node> {
    let name = &machine.node_name;
    lab.create_node(NodeFixture::new(name)).await?;
    lab.wait_initialized(name).await?;
    let node = lab
        .wait_node(name, "addresses", |node| !addresses(node).is_empty())
        .await?;
    lab.nodes().delete(name, &Default::default()).await?;
    Ok(node)
}

/// Adds routed Nodes, and shows that this took no write but their own.
async fn grow(lab: &Lab, cloud: &AwsCloud, count: usize) -> Result<Vec<Machine>> {
    let first = cloud.routes().len();
    let machines = cloud.add_machines(count);
    for (n, machine) in (first..).zip(&machines) {
        let fixture = NodeFixture::new(&machine.node_name).provider_id(&machine.provider_id);
        lab.create_node(fixture.pod_cidr(&format!("10.244.{n}.0/24")))
            .await?;
    }
    for machine in &machines {
        lab.wait_node(&machine.node_name, "a route", is_routed)
            .await?;
    }
    let log = cloud.server().log();
    assert_eq!(
        (cloud.routes().len(), log.count(CallKind::Write)),
        (first + count, 2 * count),
        "{:?}",
        log.summary()
    );
    Ok(machines)
}

#[needs("upstream")]
#[tokio::test]
async fn upstream_converges_and_either_takes_over_with_no_write() -> Result<()> {
    let (lab, cloud) = (Lab::start().await?, AwsCloud::start().await?);
    let setup = cloud.controller_setup(lab.folder())?;
    std::fs::write(
        &setup.config,
        cloud.config("NodeIPFamilies=ipv4\nNodeIPFamilies=ipv6"),
    )?;
    let prepare = |program: Program| {
        let program = program
            .envs(setup.env.clone())
            .arg("--cloud-config")
            .arg(&setup.config);
        program.args([
            "--node-monitor-period=1s",
            "--route-reconciliation-period=1s",
        ])
    };
    let upstream = Program::new(Tools::upstream("aws")?);
    let upstream = prepare(pointed_at(upstream, lab.kubeconfig())).arg("--controllers=*,-service");
    let ours = prepare(controller(&lab));
    let log = cloud.server().log();

    let machine = elaborate(&cloud)?;
    let mut nodes = Vec::new();
    for program in [&upstream, &ours] {
        let process = program
            .clone()
            .arg("--configure-cloud-routes=false")
            .spawn()?;
        let node = initialised(&lab, &machine).await?;
        nodes.push((
            provider_id(&node).to_owned(),
            addresses(&node),
            crate::shared_labels(&node),
        ));
        process.terminate().await?;
    }
    assert_eq!(
        (nodes[0].0.as_str(), nodes[0].1.len()),
        (machine.provider_id.as_str(), 9)
    );
    assert_eq!(nodes[0], nodes[1]);

    cloud.add_foreign_route("192.168.0.0/16")?;
    let mut machines = Vec::new();
    for (turn, program) in [&upstream, &ours, &upstream].into_iter().enumerate() {
        let before = cloud.routes();
        log.reset();
        let process = program.clone().args(ROUTING).spawn()?;
        machines.extend(grow(&lab, &cloud, 10).await?);
        assert_eq!(
            cloud
                .routes()
                .iter()
                .filter(|route| before.contains(route))
                .count(),
            1 + 10 * turn
        );
        process.terminate().await?;
        // EC2's listings lag behind writes. A real successor waits longer than this for the Lease.
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    }

    let _process = upstream.args(ROUTING).spawn()?;
    let (stopped, deleted) = (&machines[0].node_name, &machines[10].node_name);
    cloud.stop_machine(stopped)?;
    cloud.delete_machine(deleted)?;
    lab.set_ready(stopped, false).await?;
    lab.set_ready(deleted, false).await?;
    lab.wait_node(stopped, "the shutdown taint", |node| {
        has_taint(node, SHUTDOWN_TAINT)
    })
    .await?;
    lab.wait_node_deleted(deleted).await?;
    until("the stale route to go", || {
        cloud
            .routes()
            .iter()
            .all(|route| route.destination != "10.244.11.0/24")
    })
    .await
}
