//! The tagging controller, from a preview to the deletion of Nodes.

use anyhow::Result;
use kubemoor_lab::{Lab, NodeFixture, Rights, until};
use kubemoor_sim::{AwsCloud, CallKind, Cloud, Machine};
use serde_json::Value;

use super::label;
use crate::kubemoor;

const LABEL: &str = "k8s.io/cloud-provider-aws";
/// What upstream writes for `env=prod,team=a`.
const CHECKSUM: &str = "981a1efd09b0732c5085e6df56d38e94";
const ACCOUNT: &str = "tagging-controller";
const FLAGS: [&str; 7] = [
    "--leader-elect=false",
    "--secure-port=0",
    "--controllers=tagging",
    "--tags=team=a,env=prod",
    "--resources=instance",
    "--tagging-controller-enable-batching",
    "--use-service-account-credentials",
];

fn node_of(machine: &Machine) -> NodeFixture {
    NodeFixture::new(&machine.node_name)
        .provider_id(&machine.provider_id)
        .initialized()
}

fn is_tagged(cloud: &AwsCloud, machine: &Machine) -> bool {
    let mut tagged = false;
    let read = cloud.edit_instance(&machine.node_name, |instance| {
        tagged = instance.tags.get("env").is_some_and(|env| env == "prod");
    });
    assert!(read.is_ok(), "{read:?}");
    tagged
}

async fn wait_labelled(lab: &Lab, machine: &Machine) -> Result<()> {
    let is_labelled = |node: &_| label(node, LABEL) == CHECKSUM;
    let name = &machine.node_name;
    lab.wait_node(name, "the label", is_labelled).await?;
    Ok(())
}

#[tokio::test]
async fn instances_have_the_tags_while_they_have_a_node() -> Result<()> {
    let (lab, cloud) = (Lab::start().await?, AwsCloud::start().await?);
    let user = lab.user("controller", Rights::aws_controller()).await?;
    let rights = Rights::default().allow("", "nodes", "get patch");
    let rights = rights.allow("", "events", "create");
    lab.user(ACCOUNT, rights).await?;
    let setup = cloud.controller_setup(lab.folder())?;
    let command = |name: &str| {
        let program = kubemoor().args([name, &user.flag()]).args(FLAGS);
        program.args(setup.flags()).envs(setup.env.clone())
    };
    let log = cloud.server().log();

    let (plain, spared) = (cloud.add_machines(6), cloud.add_machines(3));
    for machine in &plain {
        lab.create_node(node_of(machine).label(LABEL, "older"))
            .await?;
    }
    let elsewhere = "aws/444455556666/eu-west-1";
    for fixture in [
        node_of(&spared[0]).label(LABEL, CHECKSUM),
        node_of(&spared[1]).label("kubemoor.io/managed", "false"),
        node_of(&spared[2]).annotation("kubemoor.io/account", elsewhere),
        NodeFixture::new("task").provider_id("aws:///eu-west-1a/x/fargate-ip-10-0-0-9"),
        NodeFixture::new("fake").provider_id("aws:///eu-west-1a/i-fake"),
    ] {
        lab.create_node(fixture).await?;
    }

    let plan = command("plan").args(["-o", "json"]).output().await?;
    let preview: Value = serde_json::from_str(&plan.stdout)?;
    let changes = preview["changes"].as_array().unwrap();
    assert_eq!(changes.len(), 2 * plain.len(), "{}", plan.stdout);
    assert_eq!(log.count(CallKind::Write), 0);

    // One call serves all.
    let process = command("controller").spawn()?;
    for machine in &plain {
        wait_labelled(&lab, machine).await?;
        assert!(is_tagged(&cloud, machine));
    }
    assert_eq!(log.count_of("CreateTags"), 1);
    assert_eq!(lab.calls()?.by("controller").verb("patch").count(), 0);

    // The documented policy denies untagging.
    let delete = async |machine: &Machine| {
        let (nodes, name) = (lab.nodes(), &machine.node_name);
        nodes.delete(name, &Default::default()).await.map(drop)
    };
    delete(&plain[0]).await?;
    process.wait_for_log("cannot untag").await?;
    cloud.set_allowed("DeleteTags", true);
    for machine in [&spared[1], &spared[2], &plain[1]] {
        delete(machine).await?;
    }
    until("the tags to go", || !is_tagged(&cloud, &plain[1])).await?;
    process.terminate().await?;
    assert_eq!(log.count_of("DeleteTags"), 2);
    for call in log.calls() {
        let is_untagging = call.operation == "DeleteTags";
        assert!(!is_untagging || call.request.form_field("ResourceId.2").is_none());
    }

    // An instance with no room for tags shares its batch with two others.
    let late = cloud.add_machines(3);
    cloud.edit_instance(&late[0].node_name, |instance| {
        let filler = (0..48).map(|n| (format!("filler-{n}"), String::new()));
        instance.tags.extend(filler);
    })?;
    for machine in &late {
        lab.create_node(node_of(machine)).await?;
    }
    let _process = command("controller").spawn()?;
    wait_labelled(&lab, &late[1]).await?;
    wait_labelled(&lab, &late[2]).await?;
    let name = &late[0].node_name;
    let event = lab.wait_event("Node", name, "TaggingFailed").await?;
    assert!(event.message.unwrap().contains("TagLimitExceeded"));
    cloud.edit_instance(name, |instance| instance.tags.clear())?;
    wait_labelled(&lab, &late[0]).await?;
    assert!(spared.iter().all(|machine| !is_tagged(&cloud, machine)));

    // Two Nodes name instances that don't bear their names, and only one of those is the cluster's.
    let named = cloud.add_machines(2);
    cloud.edit_instance(&named[0].node_name, |instance| instance.tags.clear())?;
    for (name, machine) in ["liar", "renamed"].into_iter().zip(&named) {
        lab.create_node(NodeFixture::new(name).provider_id(&machine.provider_id))
            .await?;
    }
    lab.wait_event("Node", "liar", "TaggingFailed").await?;
    until("the tags", || is_tagged(&cloud, &named[1])).await?;
    assert!(!is_tagged(&cloud, &named[0]));
    Ok(())
}
