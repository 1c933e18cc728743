//! Failures that operators have reported, each of which `doctor` or `explain` must name.

use anyhow::Result;
use k8s_openapi::api::core::v1::{Pod, ServiceAccount};
use kube::{
    Api,
    api::{ApiResource, DynamicObject},
};
use kubemoor_controllers::Tolerant;
use kubemoor_lab::{Lab, NodeFixture, Rights};
use kubemoor_sim::{Machine, Trouble, start_cloud};
use serde_json::{Value, json};

use super::{NETWORK, Scene};
use crate::kubemoor;

fn node_of(machine: &Machine) -> NodeFixture {
    NodeFixture::new(&machine.node_name).provider_id(&machine.provider_id)
}

#[track_caller]
fn assert_says(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is not in:\n{text}");
    }
}

/// Adds a pod of kube-controller-manager, with a time that is beyond the library's types.
async fn run_manager(lab: &Lab, flag: &str) -> Result<()> {
    let accounts = Api::<ServiceAccount>::namespaced(lab.client(), "kube-system");
    if accounts.get_opt("default").await?.is_none() {
        let account = serde_json::from_value(json!({"metadata": {"name": "default"}}))?;
        accounts.create(&Default::default(), &account).await?;
    }
    let container =
        json!({"name": "c", "image": "i", "command": ["kube-controller-manager", flag]});
    let pod = json!({"metadata": {"generateName": "kcm-"}, "spec": {"containers": [container]}});
    let pods = Api::<Tolerant<DynamicObject>>::namespaced_with(
        lab.client(),
        "kube-system",
        &ApiResource::erase::<Pod>(&()),
    );
    let pod = pods
        .create(&Default::default(), &serde_json::from_value(pod)?)
        .await?;
    let name = pod.0.metadata.name.unwrap_or_default();
    let entry = json!({
        "manager": "m", "operation": "Update", "apiVersion": "v1", "time": "9999-12-31T23:59:59Z",
        "fieldsType": "FieldsV1", "fieldsV1": {"f:spec": {"f:containers": {}}},
    });
    let patch = kube::api::Patch::Merge(json!({"metadata": {"managedFields": [entry]}}));
    pods.patch(&name, &Default::default(), &patch).await?;
    let strict = Api::<Pod>::namespaced(lab.client(), "kube-system");
    assert!(strict.get(&name).await.is_err());
    Ok(())
}

/// The status and the words of doctor's check `name`, given only these flags.
async fn check_of(scene: &Scene<'_>, flags: &[&str], name: &str) -> Result<(String, String)> {
    let program = kubemoor().args(["doctor", "-o", "json", &scene.user.flag()]);
    let program = program.args(flags).args(scene.setup.flags());
    let output = program.envs(scene.setup.env.clone()).output().await?;
    let said: Value = serde_json::from_str(&output.stdout)?;
    let checks = said["checks"].as_array().unwrap();
    let check = checks.iter().find(|it| it["check"] == name).unwrap();
    Ok((check["status"].as_str().unwrap().into(), check.to_string()))
}

#[tokio::test]
async fn explain_names_why_a_node_is_stuck_or_kept() -> Result<()> {
    let cloud = start_cloud("aws").await?;
    let scene = Scene::new(&*cloud).await?;
    let machines = cloud.add_machines(3);
    let node_ips = format!("{},2001:db8::20", machines[0].primary_ip);
    let elsewhere = format!("aws:///{}/i-0ffffffffffffff01", machines[0].zone);
    cloud.replace_machine(&machines[1].node_name)?;
    cloud.stop_machine(&machines[2].node_name)?;
    let cases = [
        (
            node_of(&machines[0]).annotation("alpha.kubernetes.io/provided-node-ip", &node_ips),
            "managed",
            "running",
            "NodeIPFamilies",
        ),
        (
            node_of(&machines[1]).initialized(),
            "managed",
            "gone",
            "now has its name",
        ),
        (
            node_of(&machines[2]).initialized().not_ready(),
            "managed",
            "stopped",
            "its machine is stopped",
        ),
        (
            NodeFixture::new("worker-9").not_ready(),
            "managed",
            "unknown",
            "matches no machine",
        ),
        (
            NodeFixture::new("other-account")
                .provider_id(&elsewhere)
                .initialized()
                .not_ready(),
            "managed",
            "unknown",
            "may be in another account",
        ),
        (
            NodeFixture::new("edge")
                .provider_id("metal://r1/7")
                .not_ready(),
            "foreign",
            "unknown",
            "never: it is not managed",
        ),
        (
            NodeFixture::new("shop")
                .label("kubemoor.io/managed", "false")
                .initialized(),
            "unmanaged",
            "unknown",
            "kubemoor.io/managed=false",
        ),
    ];
    for (fixture, owner, machine, cause) in cases {
        let object = format!(
            "node/{}",
            scene
                .lab
                .create_node(fixture)
                .await?
                .metadata
                .name
                .unwrap_or_default()
        );
        let (code, said) = scene.json(&["explain", &object]).await?;
        assert_eq!(
            (code, &said["owner"], &said["machine"]),
            (Some(0), &json!(owner), &json!(machine)),
            "{said:#}"
        );
        assert_says(
            &scene.run(&["explain", &object]).await?.stdout,
            &[cause, "Next step"],
        );
    }
    let absent = scene.run(&["explain", "node/absent"]).await?;
    assert_eq!(absent.code, Some(1));
    assert_says(&absent.stderr, &["no node/absent"]);
    scene.ensure_nothing_was_written()
}

#[tokio::test]
async fn doctor_passes_a_sound_cluster_and_names_each_fault_with_its_fix() -> Result<()> {
    let cloud = start_cloud("azure").await?;
    let mut scene = Scene::new(&*cloud).await?;
    let machines = cloud.add_machines(3);
    scene
        .lab
        .create_node(
            node_of(&machines[0])
                .initialized()
                .pod_cidr("10.244.1.0/24"),
        )
        .await?;
    let sound = scene.run(&["doctor"]).await?;
    assert_eq!(sound.code, Some(0), "{}", sound.stdout);
    assert_says(
        &sound.stdout,
        &["nobody holds", "write permissions: not checked"],
    );

    let fails_with = async |scene: &Scene<'_>, words: &[&str]| {
        let output = scene.run(&["doctor"]).await?;
        assert_eq!(output.code, Some(1), "{output:?}");
        assert_says(&output.stdout, words);
        anyhow::Ok(())
    };
    cloud.set_trouble(Trouble::Denied);
    fails_with(
        &scene,
        &["AuthorizationFailed", "grant them the permission"],
    )
    .await?;
    cloud.set_trouble(Trouble::WrongAccount);
    fails_with(&scene, &["SubscriptionNotFound", "Check the subscription"]).await?;
    cloud.heal();

    let lab = &scene.lab;
    lab.create_node(
        node_of(&machines[1])
            .initialized()
            .pod_cidr("10.244.1.0/24"),
    )
    .await?;
    lab.create_node(NodeFixture::new(&machines[2].node_name).initialized())
        .await?;
    run_manager(lab, "--allocate-node-cidrs=true").await?;
    fails_with(
        &scene,
        &[
            "both kube-controller-manager and kubemoor",
            "CIDROverlap",
            "--cloud-provider=external",
        ],
    )
    .await?;
    scene.ensure_nothing_was_written()?;

    scene.user = scene
        .lab
        .user(
            "reader",
            Rights::default().allow("", "nodes services", "list watch"),
        )
        .await?;
    fails_with(&scene, &["may not:", "delete nodes"]).await?;
    scene.lab.stop_api_server();
    fails_with(&scene, &["the Nodes at 127.0.0.1", "--master"]).await?;
    std::fs::write(&scene.setup.config, "")?;
    fails_with(
        &scene,
        &["empty", &scene.setup.config.display().to_string()],
    )
    .await
}

#[tokio::test]
async fn doctor_knows_who_allocates_pod_cidrs() -> Result<()> {
    const CHECK: &str = "pod CIDR allocators";
    let cloud = start_cloud("gce").await?;
    let scene = Scene::new(&*cloud).await?;
    run_manager(&scene.lab, "--leader-elect").await?;
    let (status, words) = check_of(&scene, &NETWORK[..1], CHECK).await?;
    assert_eq!(status, "warning");
    assert_says(&words, &["neither", "--controllers=*,nodeipam"]);

    run_manager(&scene.lab, "--allocate-node-cidrs").await?;
    for (flag, wanted, word) in [
        ("--allocate-node-cidrs=false", "ok", "allocates none"),
        ("--cidr-allocator-type=CloudAllocator", "ok", "alias ranges"),
        ("--controllers=*", "warning", "gives way"),
        ("--controllers=*,nodeipam", "failed", "both"),
    ] {
        let (status, words) = check_of(&scene, &[NETWORK[0], NETWORK[1], flag], CHECK).await?;
        assert_eq!(status, wanted, "{words}");
        assert_says(&words, &[word]);
    }
    scene.ensure_nothing_was_written()
}

#[tokio::test]
async fn doctor_checks_azures_lock_under_the_account_that_takes_it() -> Result<()> {
    const ACCOUNT: &str = "azure-cloud-provider";
    let cloud = start_cloud("azure").await?;
    let mut scene = Scene::new(&*cloud).await?;
    let rights = Rights::default()
        .allow("", "nodes services", "list watch")
        .allow("", "serviceaccounts serviceaccounts/token", "create");
    scene.user = scene.lab.user("leaseless", rights).await?;
    let flags = ["--use-service-account-credentials", "--leader-elect=false"];

    let (status, words) = check_of(&scene, &flags, "RBAC").await?;
    assert_eq!(status, "unknown");
    assert_says(&words, &[ACCOUNT, "not found"]);

    // This would fail if doctor had created the account.
    let reading = Rights::default().allow("coordination.k8s.io", "leases", "get");
    scene.lab.user(ACCOUNT, reading).await?;
    let (status, words) = check_of(&scene, &flags, "RBAC").await?;
    assert_eq!(status, "failed");
    assert_says(
        &words,
        &["may not: update leases aks-managed-resource-locker"],
    );

    let writing = Rights::default().allow("coordination.k8s.io", "leases", "update");
    scene.lab.user("granted", writing.clone()).await?;
    scene.lab.bind_role(ACCOUNT, "lab:granted").await?;
    // RBAC takes in bindings in order, so this waits for the one above.
    scene.lab.user("later", writing).await?;
    assert_eq!(check_of(&scene, &flags, "RBAC").await?.0, "ok");
    Ok(())
}
