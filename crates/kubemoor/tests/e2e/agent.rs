//! `kubemoor node` under cloud-node-manager's rights.

use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Node;
use kube::{
    ResourceExt,
    api::{DeleteParams, Patch, PatchParams},
};
use kubemoor_lab::{
    Lab, NodeFixture, Program, Rights, UNINITIALIZED_TAINT, User, consistently, has_taint, until,
};
use kubemoor_sim::{Effect, Fault, MetadataServer, Vector};
use serde_json::{Value, json};

use crate::kubemoor;

const NODE_IP: &str = "alpha.kubernetes.io/provided-node-ip";

fn agent(user: &User, metadata: &MetadataServer, node: &str) -> Program {
    kubemoor()
        .args(["node", &user.flag()])
        .args(metadata.flags())
        .env("NODE_NAME", node)
}

async fn serve(name: &str) -> Result<(Vector, MetadataServer)> {
    let vector = Vector::named(name)?;
    let server = MetadataServer::start(&vector).await?;
    Ok((vector, server))
}

fn addresses(node: &Node) -> Value {
    json!(
        node.status
            .as_ref()
            .and_then(|status| status.addresses.as_ref())
    )
}

fn reads(metadata: &MetadataServer) -> usize {
    metadata.server().log().count_of("GetMetadata")
}

async fn wait_for_reads(metadata: &MetadataServer, more: usize) -> Result<()> {
    let target = reads(metadata) + more;
    until("more reads of metadata", || reads(metadata) >= target).await
}

#[tokio::test]
async fn every_vectors_node_is_complete_after_four_calls() -> Result<()> {
    let lab = Lab::start().await?;
    let user = lab.user("agent", Rights::node_manager()).await?;
    for vector in Vector::all()? {
        let metadata = MetadataServer::start(&vector).await?;
        if vector.flavor().provider() == "openstack" {
            assert_eq!(
                agent(&user, &metadata, &vector.node).output().await?.code,
                Some(2)
            );
            continue;
        }
        lab.create_node(NodeFixture::new(&vector.node).taint("theirs", "NoExecute"))
            .await?;
        lab.reset_calls()?;
        let families = (!vector.ip_families.is_empty())
            .then(|| format!("--ip-families={}", vector.ip_families.join(",")));
        let process = agent(&user, &metadata, &vector.node)
            .args(families)
            .spawn()?;

        let node = lab.wait_initialized(&vector.node).await?;
        let spec = node.spec.clone().unwrap_or_default();
        assert_eq!(json!(spec.provider_id), vector.expect["providerID"]);
        assert_eq!(
            addresses(&node),
            vector.expect["addresses"],
            "{}",
            vector.node
        );
        assert_eq!(
            node.labels()["topology.kubernetes.io/zone"],
            vector.expect["zone"]
        );
        for (key, value) in vector.expect["labels"].as_object().into_iter().flatten() {
            assert_eq!(node.labels()[key], *value);
        }
        let on_azure = vector.flavor().provider() == "azure";
        assert_eq!(
            node.labels()
                .contains_key("beta.kubernetes.io/instance-type"),
            !on_azure
        );
        assert!(has_taint(&node, "theirs"));

        assert_eq!(process.terminate().await?.code, Some(0));
        let calls = lab.calls()?.by("agent");
        assert!(calls.count() <= 4, "{:?}", calls.summary());
        assert_eq!(
            calls.clone().writes().summary(),
            ["patch nodes/status", "patch nodes"]
        );
        let whole_list = |call: &kubemoor_lab::ApiCall| call.name != vector.node;
        assert_eq!(calls.matching(whole_list).count(), 0);
        lab.nodes()
            .delete(&vector.node, &DeleteParams::default())
            .await?;
    }
    Ok(())
}

#[tokio::test]
async fn addresses_follow_the_machine_but_not_its_failures() -> Result<()> {
    let mut lab = Lab::start().await?;
    let user = lab.user("agent", Rights::node_manager()).await?;
    let (vector, metadata) = serve("azure/public-ip-from-load-balancer").await?;
    let name = &vector.node;

    // The agent may start before the API server, its Node and its metadata service are there.
    lab.stop_api_server();
    metadata.server().inject(Fault::status(500).times(3));
    let flags = ["--node-status-update-frequency=500ms", "--wait-routes"];
    let process = agent(&user, &metadata, name).args(flags).spawn()?;
    process.wait_for_log("waiting for the API server").await?;
    lab.start_api_server().await?;
    lab.create_node(NodeFixture::new(name)).await?;
    let node = lab.wait_initialized(name).await?;
    let conditions = json!(node.status.as_ref().map(|status| &status.conditions));
    let is = |kind: &str| {
        conditions
            .as_array()
            .unwrap()
            .iter()
            .any(|c| c["type"] == kind && c["status"] == "True")
    };
    assert!(is("NetworkUnavailable") && is("Ready"), "{conditions}");

    lab.reset_calls()?;
    wait_for_reads(&metadata, 4).await?;
    metadata
        .server()
        .inject(Fault::status(503).on_path("loadbalancer"));
    wait_for_reads(&metadata, 4).await?;
    assert_eq!(lab.calls()?.by("agent").resource("nodes/status").count(), 0);
    assert_eq!(
        lab.calls()?.by("agent").resource("nodes").writes().count(),
        0
    );

    // A new Node doesn't wait for the public IP, and gets it once that can be read.
    lab.nodes().delete(name, &DeleteParams::default()).await?;
    lab.create_node(NodeFixture::new(name)).await?;
    assert_ne!(
        addresses(&lab.wait_initialized(name).await?),
        addresses(&node)
    );
    metadata.server().clear_faults();
    let whole = |now: &Node| addresses(now) == addresses(&node);
    lab.wait_node(name, "the public IP to come", whole).await?;

    metadata.remove("/metadata/loadbalancer");
    let private = |node: &Node| !addresses(node).to_string().contains("ExternalIP");
    lab.wait_node(name, "the public IP to go", private).await?;
    Ok(())
}

#[tokio::test]
async fn a_node_that_cannot_be_initialised_is_told_why() -> Result<()> {
    let lab = Lab::start().await?;
    let user = lab
        .user(
            "agent",
            Rights::node_manager().allow("", "events", "create"),
        )
        .await?;
    let (_, metadata) = serve("aws/plain").await?;

    lab.create_node(NodeFixture::new("on-prem").label("kubemoor.io/managed", "false"))
        .await?;
    let _on_prem = agent(&user, &metadata, "on-prem").spawn()?;
    let node = lab.wait_initialized("on-prem").await?;
    assert_eq!(node.spec.unwrap_or_default().provider_id, None);
    assert_eq!(metadata.server().log().calls().len(), 0);

    lab.reset_calls()?;
    let cases = [
        (
            "other",
            NodeFixture::new("other").provider_id("aws:///z/i-0123"),
            "ProviderIDMismatch",
            "i-0123",
        ),
        (
            "stray",
            NodeFixture::new("stray").annotation(NODE_IP, "10.99.0.1"),
            "NodeIPMismatch",
            "10.99.0.1",
        ),
    ];
    for (name, fixture, reason, quoted) in cases {
        lab.create_node(fixture).await?;
        let _process = agent(&user, &metadata, name).spawn()?;
        let message = lab
            .wait_event("Node", name, reason)
            .await?
            .message
            .unwrap_or_default();
        assert!(message.contains(quoted), "{message}");
    }

    let page = kubemoor_sim::Response::new(200, "text/html", "<html>Sign in</html>");
    metadata
        .server()
        .inject(Fault::respond(page).on_method("GET"));
    lab.create_node(NodeFixture::new("proxied")).await?;
    let _proxied = agent(&user, &metadata, "proxied").spawn()?;
    let message = lab
        .wait_event("Node", "proxied", "MachineUnreadable")
        .await?
        .message
        .unwrap_or_default();
    assert!(message.contains(metadata.server().url()), "{message}");

    let mut writes = lab.calls()?.by("agent").writes().summary();
    writes.dedup();
    assert_eq!(writes, ["create events"]);
    Ok(())
}

#[tokio::test]
async fn taints_and_labels_added_during_initialisation_survive() -> Result<()> {
    let lab = Lab::start().await?;
    let user = lab.user("agent", Rights::node_manager()).await?;
    let (vector, metadata) = serve("gce/plain").await?;
    let name = &vector.node;
    lab.create_node(NodeFixture::new(name)).await?;

    // Paused while it waits for metadata, the agent wakes up with an outdated Node.
    metadata
        .server()
        .inject(Fault::new(Effect::Delay(Duration::from_millis(500))).times(1));
    let process = agent(&user, &metadata, name).spawn()?;
    wait_for_reads(&metadata, 1).await?;
    process.signal(kubemoor_lab::Signal::STOP)?;
    let taints = json!([{"key": UNINITIALIZED_TAINT, "effect": "NoSchedule"}, {"key": "late", "effect": "NoSchedule"}]);
    let late = json!({"metadata": {"labels": {"late": "yes"}}, "spec": {"taints": taints}});
    lab.nodes()
        .patch(name, &PatchParams::default(), &Patch::Merge(late))
        .await?;
    tokio::time::sleep(Duration::from_millis(600)).await;
    process.signal(kubemoor_lab::Signal::CONT)?;

    lab.wait_initialized(name).await?;
    consistently(
        "the late taint and label",
        Duration::from_millis(300),
        async || {
            let node = lab.nodes().get(name).await?;
            ensure!(has_taint(&node, "late") && node.labels().contains_key("late"));
            Ok(())
        },
    )
    .await
}
