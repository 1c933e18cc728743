//! The chart in a cluster. No kubelet runs here, so a test starts each pod's command itself, with
//! the pod's arguments and its account's token.

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod};
use kube::{
    Api,
    api::{DeleteParams, Patch, PatchParams, PostParams},
};
use kubemoor_lab::{
    Lab, NodeFixture, Port, Process, Rights, ServiceFixture, User, eventually, has_taint, needs,
    until,
};
use kubemoor_sim::{Cloud, MetadataServer, PROVIDERS, Vector, start_cloud};
use serde_json::{Value, from_value, json};

use super::{Helm, Objects, arguments};
use crate::{
    frame::{manifests::FOR_THE_TEST, serving::get},
    kubemoor,
};

const CONTROLLER: &str = "kubemoor-controller";
const AGENT: &str = "kubemoor-node";
const SPOT_NOTICE: &str = "/latest/meta-data/spot/instance-action";

#[needs("helm")]
#[tokio::test]
async fn the_controller_works_with_just_its_rights() -> Result<()> {
    let helm = Helm::find().await?;
    let lab = Lab::start().await?;
    let scraper = lab.user("scraper", Rights::default()).await?;
    lab.bind_role("scraper", "system:monitoring").await?;
    for (index, provider) in PROVIDERS.into_iter().enumerate() {
        let cloud = start_cloud(provider).await?;
        let values = format!(
            "cloudProvider={provider},clusterCIDR=10.2{index}.0.0/16,allocateNodeCIDRs=true,agent.enabled=false"
        );
        let installed = helm.install(&lab, &values).await?;
        let port = Port::reserve()?;
        let controller = start_controller(&lab, &installed, &*cloud, &port).await?;

        // The second is Ready and seen, which shows that this is the right account.
        let machines = cloud.add_machines(2);
        for machine in &machines {
            let node = NodeFixture::new(&machine.node_name).provider_id(&machine.provider_id);
            lab.create_node(node).await?;
            lab.wait_initialized(&machine.node_name).await?;
        }
        until("both routes", || cloud.routes().len() == 2).await?;
        lab.create_service(ServiceFixture::new("web")).await?;
        lab.wait_address("web").await?;
        lab.delete_service("web").await?;
        lab.wait_service_deleted("web").await?;
        lab.set_ready(&machines[0].node_name, false).await?;
        cloud.delete_machine(&machines[0].node_name)?;
        lab.wait_node_deleted(&machines[0].node_name).await?;

        let (code, _) = get(&port, "/metrics", Some(&scraper.token)).await?;
        assert_eq!(code, 200);

        assert_eq!(controller.terminate().await?.code, Some(0));
        assert_eq!(lab.calls()?.by(CONTROLLER).forbidden().summary(), [""; 0]);
        lab.nodes()
            .delete(&machines[1].node_name, &DeleteParams::default())
            .await?;
    }
    Ok(())
}

#[needs("helm")]
#[tokio::test]
async fn a_dry_run_needs_no_right_to_write() -> Result<()> {
    let helm = Helm::find().await?;
    let (lab, cloud, port) = (
        Lab::start().await?,
        start_cloud("gce").await?,
        Port::reserve()?,
    );
    let installed = helm.install(&lab, "cloudProvider=gce,dryRun=true").await?;
    let machine = cloud.add_machines(1).remove(0);
    let node = NodeFixture::new(&machine.node_name).provider_id(&machine.provider_id);
    lab.create_node(node).await?;
    let controller = start_controller(&lab, &installed, &*cloud, &port).await?;
    controller
        .wait_for_log(&format!("node/{}", machine.node_name))
        .await?;
    assert_eq!(lab.calls()?.by(CONTROLLER).writes().summary(), [""; 0]);
    assert_eq!(lab.calls()?.by(CONTROLLER).forbidden().summary(), [""; 0]);
    Ok(())
}

async fn start_controller(
    lab: &Lab,
    installed: &Objects,
    cloud: &dyn Cloud,
    port: &Port,
) -> Result<Process> {
    let user = lab.existing_user(CONTROLLER, None).await?;
    let (setup, kubeconfig) = (
        cloud.controller_setup(lab.folder())?,
        user.kubeconfig.display(),
    );
    kubemoor()
        .arg("controller")
        .args(arguments(installed.pod("Deployment", "controller")))
        .args(setup.flags())
        .args([user.flag(), format!("--secure-port={}", port.number())])
        .arg(format!("--authentication-kubeconfig={kubeconfig}"))
        .arg(format!("--authorization-kubeconfig={kubeconfig}"))
        .args(FOR_THE_TEST)
        .envs(setup.env)
        .spawn()
}

#[needs("helm")]
#[tokio::test]
async fn an_agent_can_change_only_its_own_node() -> Result<()> {
    let helm = Helm::find().await?;
    let lab = Lab::start().await?;
    publish_address(&lab, "https://[fd00::1]:8443").await?;
    let installed = helm
        .install(&lab, "cloudProvider=aws,windows.enabled=true")
        .await?;
    let template = installed.pod("DaemonSet", "node");
    assert_eq!(template["containers"][0]["env"][1]["value"], "fd00::1");
    assert_eq!(template["containers"][0]["env"][2]["value"], "8443");

    let vector = Vector::named("aws/plain")?;
    let (own, service) = (vector.node.as_str(), MetadataServer::start(&vector).await?);
    let node = NodeFixture::new(own).taint("dedicated", "NoSchedule");
    lab.create_node(node.label("node-role.kubernetes.io/worker", ""))
        .await?;
    lab.create_node(NodeFixture::new("other")).await?;
    let mut pod = json!({"metadata": {"name": "agent"}, "spec": template});
    pod["spec"]["nodeName"] = json!(own);
    let pods = Api::<Pod>::namespaced(lab.client(), "kube-system");
    pods.create(&PostParams::default(), &from_value(pod)?)
        .await?;

    let unbound = lab.existing_user(AGENT, None).await?;
    let label = json!({"metadata": {"labels": {"a": "b"}}});
    eventually("the policy to be in force", async || {
        refused(&lab, &unbound, own, &label).await
    })
    .await?;
    let user = lab.existing_user(AGENT, Some("agent")).await?;
    refused(&lab, &user, "other", &label).await?;
    for patch in [
        json!({"spec": {"taints": null}}),
        json!({"spec": {"unschedulable": true}}),
        json!({"spec": {"podCIDR": "10.0.0.0/8", "podCIDRs": ["10.0.0.0/8"]}}),
    ] {
        let nodes = Api::<Node>::all(lab.client_as(&user)?);
        by_policy(
            nodes
                .patch(own, &PatchParams::default(), &Patch::Merge(patch))
                .await,
        )?;
    }
    for (key, value) in [("control-plane", json!("")), ("worker", json!(null))] {
        let key = format!("node-role.kubernetes.io/{key}");
        refused(
            &lab,
            &user,
            own,
            &json!({"metadata": {"labels": {key: value}}}),
        )
        .await?;
    }

    for key in [
        "kubemoor.io/capacity-type",
        "tag.kubemoor.io/team",
        "kubemoor.node-restriction.kubernetes.io/drain",
    ] {
        let label = json!({"metadata": {"labels": {key: "a"}}});
        refused(&lab, &user, own, &label).await?;
    }

    lab.reset_calls()?;
    let flags = arguments(template)
        .into_iter()
        .map(|flag| flag.replace("$(NODE_NAME)", own));
    let agent = kubemoor()
        .arg("node")
        .args(flags)
        .arg("--interruption-notices");
    let _agent = agent.arg(user.flag()).args(service.flags()).spawn()?;
    lab.wait_initialized(own).await?;
    let notice = r#"{"action": "terminate", "time": "2099-01-01T00:00:00Z"}"#;
    service.set(SPOT_NOTICE, notice);
    let is_tainted = |node: &Node| has_taint(node, "kubemoor.io/interruption");
    lab.wait_node(own, "the interruption taint", is_tainted)
        .await?;
    assert_eq!(lab.calls()?.by(AGENT).forbidden().summary(), [""; 0]);
    Ok(())
}

/// As kubeadm does.
async fn publish_address(lab: &Lab, server: &str) -> Result<()> {
    let kubeconfig = json!({"clusters": [{"cluster": {"server": server}}]}).to_string();
    let info = json!({"metadata": {"name": "cluster-info"}, "data": {"kubeconfig": kubeconfig}});
    let (maps, info) = (
        Api::<ConfigMap>::namespaced(lab.client(), "kube-public"),
        from_value(info)?,
    );
    maps.create(&PostParams::default(), &info).await?;
    Ok(())
}

/// Checks that the policy stops `patch`, on the Node and through its status.
async fn refused(lab: &Lab, user: &User, node: &str, patch: &Value) -> Result<()> {
    let nodes = Api::<Node>::all(lab.client_as(user)?);
    let (params, patch) = (PatchParams::default().dry_run(), Patch::Merge(patch));
    by_policy(nodes.patch(node, &params, &patch).await)?;
    by_policy(nodes.patch_status(node, &params, &patch).await)
}

fn by_policy(answer: kube::Result<Node>) -> Result<()> {
    let cause = answer
        .err()
        .map(|error| error.to_string())
        .unwrap_or_default();
    ensure!(
        cause.contains("an agent may"),
        "not refused by the policy: {cause}"
    );
    Ok(())
}

#[needs("helm")]
#[tokio::test]
async fn the_default_replicas_fit_the_control_plane() -> Result<()> {
    const ROLE: &str = "node-role.kubernetes.io/control-plane";
    let (helm, lab) = (Helm::find().await?, Lab::start().await?);
    let upgrade = async |values: &str| -> Result<Value> {
        let chart = helm
            .install(
                &lab,
                &format!("cloudProvider=aws,agent.enabled=false,{values}"),
            )
            .await?;
        let spec = &chart.get("Deployment", "controller")["spec"];
        Ok(json!([spec["replicas"], spec["strategy"]["type"]]))
    };
    let (one, two) = (json!([1, "Recreate"]), json!([2, "RollingUpdate"]));
    lab.create_node(NodeFixture::new("first").label(ROLE, ""))
        .await?;
    lab.create_node(NodeFixture::new("worker").label("pool", "a"))
        .await?;
    // These were once the defaults, and the upgrade from them changes the strategy's type.
    assert_eq!(
        upgrade("controller.replicas=2,controller.maxUnavailable=100%").await?,
        two
    );
    assert_eq!(upgrade("").await?, one);
    lab.create_node(NodeFixture::new("second").label(ROLE, ""))
        .await?;
    assert_eq!(upgrade("").await?, two);
    assert_eq!(upgrade("controller.nodeSelector.pool=a").await?, one);

    let old_role = "node-role.kubernetes.io/master";
    lab.create_node(NodeFixture::new("old").label(old_role, ""))
        .await?;
    let kubeconfig = format!("--kubeconfig={}", lab.kubeconfig().display());
    let output = helm
        .run(
            &["upgrade", "--output=json", &kubeconfig],
            "cloudProvider=aws",
        )
        .await?;
    let term = format!("matchExpressions: [{{key: {old_role}");
    assert!(output.stdout.contains(&term), "{}", output.stderr);
    Ok(())
}
