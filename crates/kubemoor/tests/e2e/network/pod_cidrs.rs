use std::{collections::BTreeSet, time::Duration};

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Node;
use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
};
use kubemoor_lab::{Lab, NodeFixture, Signal, consistently};
use kubemoor_sim::{AzureCloud, CallKind, Cloud, Placement, Pool, gce::Gce, start_cloud};
use serde_json::json;

use super::{USER, controller, node_of, pod_cidrs, unavailable, user, wait_unavailable};

const ALLOCATE: [&str; 2] = [
    "--allocate-node-cidrs=true",
    "--configure-cloud-routes=false",
];

async fn wait_allocated(lab: &Lab, name: &str) -> Result<Node> {
    lab.wait_node(name, "pod CIDRs", |node| !pod_cidrs(node).is_empty())
        .await
}

#[tokio::test]
async fn the_range_allocator_gives_no_block_twice() -> Result<()> {
    let (lab, cloud) = (Lab::start().await?, start_cloud("azure").await?);
    let program = controller(&lab, &user(&lab, "azure").await?, &*cloud)?
        .args(ALLOCATE)
        .args([
            "--cluster-cidr=fd00::/56,10.244.0.0/21",
            "--node-cidr-mask-size-ipv4=25",
            "--service-cluster-ip-range=10.244.0.0/26",
        ]);
    lab.create_node(NodeFixture::new("old").pod_cidr("10.244.1.0/24"))
        .await?;

    // Thirteen blocks are left, and the allocator dies while it hands them out.
    let first_run = program.spawn()?;
    let names: Vec<_> = (0..13).map(|number| format!("node-{number}")).collect();
    lab.create_node(NodeFixture::new(&names[0])).await?;
    let first = wait_allocated(&lab, &names[0]).await?;
    assert_eq!(pod_cidrs(&first), ["fd00::/64", "10.244.0.128/25"]);
    for name in &names[1..] {
        lab.create_node(NodeFixture::new(name)).await?;
        if name == "node-8" {
            first_run.signal(Signal::KILL)?;
        }
    }
    let second_run = program.spawn()?;
    let mut given = BTreeSet::new();
    for name in &names {
        let node = wait_allocated(&lab, name).await?;
        assert!(
            pod_cidrs(&node).into_iter().all(|cidr| given.insert(cidr)),
            "{node:?}"
        );
        assert!(
            !node
                .annotations()
                .contains_key("kubemoor.io/pod-cidr-fence")
        );
        assert_eq!(unavailable(&node), None, "routes are off");
    }

    // A write that an earlier allocator left on its way can't land, even if the Node must wait.
    second_run.terminate().await?;
    let late = lab.create_node(NodeFixture::new("late")).await?;
    let _third_run = program.spawn()?;
    lab.wait_event("Node", "late", "CIDRNotAvailable").await?;
    let stale = json!({"metadata": {"resourceVersion": late.resource_version()}, "spec": {"podCIDR": "10.244.2.0/25"}});
    let landed = lab
        .nodes()
        .patch("late", &PatchParams::default(), &Patch::Merge(stale))
        .await;
    assert!(matches!(landed, Err(kube::Error::Api(status)) if status.code == 409));

    lab.nodes().delete(&names[0], &Default::default()).await?;
    assert_eq!(
        pod_cidrs(&wait_allocated(&lab, "late").await?)[1],
        "10.244.0.128/25"
    );

    lab.create_node(NodeFixture::new("twin").pod_cidr("10.244.1.0/25"))
        .await?;
    for name in ["old", "twin"] {
        lab.wait_event("Node", name, "CIDROverlap").await?;
    }
    assert_eq!(lab.calls()?.by(USER).forbidden().summary(), [""; 0]);
    Ok(())
}

#[tokio::test]
async fn the_cloud_allocators_follow_tags_and_alias_ranges() -> Result<()> {
    let lab = Lab::start().await?;
    let user = user(&lab, "gce").await?;
    let flags = [
        "--cidr-allocator-type=CloudAllocator",
        "--cluster-cidr=10.244.0.0/16,fd00::/56",
    ];

    let azure = AzureCloud::start().await?;
    let process = controller(&lab, &user, &azure)?
        .args(ALLOCATE)
        .args(flags)
        .spawn()?;
    let mut tagged = Pool::new("small", Placement::Uniform);
    tagged
        .tags
        .push(("kubernetesNodeCIDRMaskIPV4".into(), "26".into()));
    let plain = Pool::new("plain", Placement::AvailabilitySet);
    for (pool, expected) in [
        (tagged, ["10.244.0.0/26", "fd00::/64"]),
        (plain, ["10.244.1.0/24", "fd00:0:0:1::/64"]),
    ] {
        let machine = &azure.add_vms(&pool, 1)[0];
        lab.create_node(node_of(machine)).await?;
        assert_eq!(
            pod_cidrs(&wait_allocated(&lab, &machine.node_name).await?),
            expected
        );
    }
    let machine = &azure.add_vms(&Pool::new("came-with-one", Placement::Uniform), 1)[0];
    azure.server().log().reset();
    lab.create_node(node_of(machine).pod_cidr("10.9.0.0/24"))
        .await?;
    lab.create_node(NodeFixture::new("after").label("kubemoor.io/managed", "false"))
        .await?;
    wait_allocated(&lab, "after").await?;
    assert_eq!(azure.server().log().count(CallKind::Read), 0);
    assert!(lab.events("Node", &machine.node_name).await?.is_empty());
    process.terminate().await?;

    let gce = Gce::start().await?;
    let process = controller(&lab, &user, &gce)?
        .args(ALLOCATE)
        .args(flags)
        .spawn()?;
    lab.create_node(NodeFixture::new("on-premises").label("kubemoor.io/managed", "false"))
        .await?;
    let mut given = BTreeSet::new();
    for machine in gce.add_machines(2) {
        lab.create_node(node_of(&machine)).await?;
        given.extend(pod_cidrs(
            &wait_unavailable(&lab, &machine.node_name, "False").await?,
        ));
    }
    assert_eq!(given.len(), 2, "IPv4 only, as no Service range is IPv6");
    assert_eq!(pod_cidrs(&lab.nodes().get("on-premises").await?), [""; 0]);
    assert_eq!(gce.server().log().count(CallKind::Write), 0);

    // Nodes that came with pod CIDRs are read once, and one whose machine is gone is not told.
    let machines = gce.add_machines(2);
    gce.delete_machine(&machines[0].node_name)?;
    for (number, machine) in machines.iter().enumerate() {
        lab.create_node(node_of(machine).pod_cidr(&format!("192.168.{number}.0/24")))
            .await?;
    }
    lab.wait_event("Node", &machines[1].node_name, "CIDRAssignmentFailed")
        .await?;
    process.wait_for_log("cannot read its pod range").await?;
    gce.server().log().reset();
    consistently("no more reads", Duration::from_secs(3), async || {
        ensure!(gce.server().log().count(CallKind::Read) == 0);
        ensure!(lab.events("Node", &machines[0].node_name).await?.is_empty());
        Ok(())
    })
    .await
}

#[tokio::test]
async fn upstreams_flags_never_make_a_second_allocator() -> Result<()> {
    let lab = Lab::start().await?;
    let start = |cloud: &dyn Cloud| {
        let setup = cloud.controller_setup(lab.folder())?;
        let program =
            crate::kubemoor().args(["controller", "--leader-elect=false", "--secure-port=0"]);
        let program = program
            .args(ALLOCATE)
            .args(["--cluster-cidr=10.244.0.0/16", "--kubeconfig"]);
        program
            .arg(lab.kubeconfig())
            .args(setup.flags())
            .envs(setup.env)
            .spawn()
    };
    let join = async |name: &str| {
        lab.create_node(NodeFixture::new(name).label("kubemoor.io/managed", "false"))
            .await?;
        lab.wait_initialized(name).await
    };
    let stays_without = async |name: &str| {
        consistently("no pod CIDR", Duration::from_secs(4), async || {
            ensure!(pod_cidrs(&lab.nodes().get(name).await?).is_empty());
            Ok(())
        })
        .await
    };

    let aws = start_cloud("aws").await?;
    let process = start(&*aws)?;
    process
        .wait_for_log("kube-controller-manager must allocate them")
        .await?;
    join("first").await?;
    stays_without("first").await?;
    process.terminate().await?;

    // GCP's controller does allocate, and so do we, until another allocator shows itself.
    let gce = start_cloud("gce").await?;
    let process = start(&*gce)?;
    assert_eq!(
        pod_cidrs(&wait_allocated(&lab, "first").await?),
        ["10.244.0.0/24"]
    );
    process.terminate().await?;
    let process = start(&*gce)?;
    // Ours must have seen the Node without a block, which a very quick allocator could prevent.
    for number in 1..=10 {
        let name = format!("served-{number}");
        join(&name).await?;
        tokio::time::sleep(Duration::from_millis(300)).await;
        let given = Patch::Merge(json!({"spec": {"podCIDR": format!("10.244.{number}.0/24")}}));
        lab.nodes()
            .patch(&name, &PatchParams::default(), &given)
            .await?;
        if process.log().contains("another allocator") {
            break;
        }
    }
    process.wait_for_log("another allocator").await?;
    join("third").await?;
    stays_without("third").await
}
