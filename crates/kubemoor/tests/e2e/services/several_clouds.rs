//! One controller for three clouds: each Service stays in its own, and `plan` foretells each write.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::{Patch, PatchParams};
use kubemoor_lab::{Lab, Process, Program, Rights, ServiceFixture, eventually};
use kubemoor_sim::{CallKind, Cloud, SeveralClouds, start_cloud};
use serde_json::{Value, json};

use super::{FLAGS, PIN, USER, event_message, node_of, pin, wait_serving};
use crate::kubemoor;

const WISH: &str = "kubemoor.io/cloud";
const LOCK: &str = "aks-managed-resource-locker";
/// Longer than the pause between two polls of an operation.
const QUIET: Duration = Duration::from_secs(2);
const CLUSTER_ID: &str = "5eed5eed5eed5eed";
/// Each cloud, and the annotation that asks for its other kind of load balancer.
const CLOUDS: &[(&str, &str, &str)] = &[
    (
        "azure",
        "service.beta.kubernetes.io/azure-load-balancer-internal",
        "true",
    ),
    (
        "aws",
        "service.beta.kubernetes.io/aws-load-balancer-type",
        "nlb",
    ),
    ("gce", "networking.gke.io/load-balancer-type", "Internal"),
];

struct Scene {
    lab: Lab,
    clouds: Vec<Box<dyn Cloud>>,
    /// The flag that names the user.
    user: String,
    setup: SeveralClouds,
    /// Where the controller did otherwise than planned.
    surprises: RefCell<Vec<String>>,
}

#[tokio::test]
async fn each_service_stays_in_its_cloud_and_plan_lists_what_is_then_done() -> Result<()> {
    let mut scene = Scene::new().await?;
    let (lab, clouds) = (&scene.lab, &scene.clouds);
    let machines: Vec<_> = clouds.iter().map(|cloud| cloud.add_machines(2)).collect();
    let resources = |clouds: &[Box<dyn Cloud>]| {
        Vec::from_iter(clouds.iter().map(|cloud| cloud.balancer_resources()))
    };
    let before = resources(clouds);
    let mut names = Vec::new();
    for (&(provider, key, value), machines) in CLOUDS.iter().zip(&machines) {
        lab.create_node(node_of(&machines[0])).await?;
        // The first cloud needs no annotation.
        let fixture = |name: &str| match provider {
            "azure" => ServiceFixture::new(name),
            _ => ServiceFixture::new(name).annotation(WISH, provider),
        };
        let other = format!("{provider}-other");
        lab.create_service(fixture(provider).source_ranges(&["192.0.2.0/24"]))
            .await?;
        lab.create_service(fixture(&other).annotation(key, value).local_traffic())
            .await?;
        names.extend([provider.to_owned(), other]);
    }

    scene.set_lock_holder("aks").await?;
    let planned = scene.plan().await?;
    let controller = scene.command("controller").spawn()?;
    lab.wait_address("aws").await?;
    lab.wait_address("gce").await?;
    assert!(
        event_message(lab, "azure", "SyncLoadBalancerFailed")
            .await?
            .contains(LOCK)
    );
    assert_eq!(clouds[0].server().log().count(CallKind::Write), 0);
    scene.set_lock_holder("").await?;
    scene.finish(controller, &planned).await?;
    assert!(
        clouds[2]
            .balancer_resources()
            .keys()
            .any(|name| name.contains(CLUSTER_ID))
    );

    // Neither the order of the flags nor a new wish moves a Service that is pinned.
    scene.setup.flags.reverse();
    let (lab, clouds) = (&scene.lab, &scene.clouds);
    let mut addresses = Vec::new();
    for name in &names {
        addresses.push(lab.wait_address(name).await?);
        let ports = json!([{"name": "https", "port": 443}]);
        let edit = json!({"metadata": {"annotations": {WISH: "gce"}}, "spec": {"ports": ports}});
        lab.edit_service(name, edit).await?;
    }
    for machines in &machines {
        lab.create_node(node_of(&machines[1])).await?;
    }
    let planned = scene.plan().await?;
    scene
        .finish(scene.command("controller").spawn()?, &planned)
        .await?;
    for (index, (name, address)) in names.iter().zip(&addresses).enumerate() {
        let (cloud, backends) = (&*clouds[index / 2], Vec::from_iter(&machines[index / 2]));
        assert_eq!(lab.wait_address(name).await?, *address);
        wait_serving(cloud, address, &[443], &backends).await?;
    }

    scene
        .a_removed_pin_is_put_back_and_an_unknown_cloud_is_refused()
        .await?;

    for name in &names {
        lab.delete_service(name).await?;
    }
    let planned = scene.plan().await?;
    scene
        .finish(scene.command("controller").spawn()?, &planned)
        .await?;
    let surprises = scene.surprises.take();
    assert!(surprises.is_empty(), "{surprises:#?}");
    assert_eq!(resources(clouds), before);
    Ok(())
}

impl Scene {
    async fn new() -> Result<Self> {
        let lab = Lab::start().await?;
        let user = lab.user(USER, Rights::controller("gce")).await?.flag();
        let mut clouds = Vec::new();
        for (provider, ..) in CLOUDS {
            clouds.push(start_cloud(provider).await?);
        }
        let id = json!({"metadata": {"name": "ingress-uid"}, "data": {"uid": CLUSTER_ID}});
        Api::<ConfigMap>::namespaced(lab.client(), "kube-system")
            .create(&Default::default(), &serde_json::from_value(id)?)
            .await?;
        let setup = SeveralClouds::set_up(&clouds, lab.folder())?;
        Ok(Self {
            lab,
            clouds,
            user,
            setup,
            surprises: RefCell::default(),
        })
    }

    fn command(&self, name: &str) -> Program {
        self.clouds.iter().for_each(|cloud| cloud.rest());
        kubemoor()
            .args([name, &self.user, "--logging-format=json"])
            .args(FLAGS)
            .args(&self.setup.flags)
            .envs(self.setup.env.clone())
    }

    async fn set_lock_holder(&self, holder: &str) -> Result<()> {
        let now = format!("{:.6}", k8s_openapi::jiff::Timestamp::now());
        let lease = json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": LOCK},
            "spec": {"holderIdentity": holder, "leaseDurationSeconds": 900, "renewTime": now},
        });
        Api::<Lease>::namespaced(self.lab.client(), "kube-system")
            .patch(LOCK, &PatchParams::apply("aks"), &Patch::Apply(lease))
            .await?;
        Ok(())
    }

    /// Every change that `plan` lists, as the log would begin it.
    async fn plan(&self) -> Result<BTreeSet<String>> {
        let output = self
            .command("plan")
            .quiet()
            .args(["-o", "json"])
            .output()
            .await?;
        ensure!(
            matches!(output.code, Some(0 | 3)),
            "{}{}",
            output.stdout,
            output.stderr
        );
        let plan: Value = serde_json::from_str(&output.stdout)?;
        let describe = |change: &Value| {
            let [action, resource, subject] =
                ["action", "resource", "for"].map(|key| change[key].as_str().unwrap_or_default());
            format!("{action} {resource} for {subject}")
        };
        Ok(plan["changes"]
            .as_array()
            .context("no changes")?
            .iter()
            .map(describe)
            .collect())
    }

    /// Lets the controller work until a second plan is empty, and compares its log with `planned`.
    async fn finish(&self, controller: Process, planned: &BTreeSet<String>) -> Result<()> {
        // Writes to the Service itself are logged as its Events.
        let in_clouds: BTreeSet<_> = planned
            .iter()
            .filter(|change| !change.starts_with("update Service "))
            .cloned()
            .collect();
        assert!(!in_clouds.is_empty());
        eventually("an empty plan", async || {
            let left = self.plan().await?;
            ensure!(left.is_empty(), "it lists {left:#?}");
            Ok(())
        })
        .await?;
        // A write shows in the cloud before its answer arrives and is logged.
        let mut seen = None;
        while seen.replace(self.cloud_calls()) != Some(self.cloud_calls()) {
            tokio::time::sleep(QUIET).await;
        }
        let done = changes_in(&controller.terminate().await?.stderr);
        let unforeseen = done
            .difference(&in_clouds)
            .map(|change| format!("not planned: {change}"));
        let undone = in_clouds
            .difference(&done)
            .map(|change| format!("not done: {change}"));
        self.surprises.borrow_mut().extend(unforeseen.chain(undone));
        Ok(())
    }

    fn cloud_calls(&self) -> usize {
        let calls = self
            .clouds
            .iter()
            .map(|cloud| cloud.server().log().count_where(|_| true));
        calls.sum()
    }

    async fn a_removed_pin_is_put_back_and_an_unknown_cloud_is_refused(&self) -> Result<()> {
        let lab = &self.lab;
        let controller = self.command("controller").spawn()?;
        lab.create_service(ServiceFixture::new("lost").annotation(WISH, "moon"))
            .await?;
        assert!(
            event_message(lab, "lost", "SyncLoadBalancerFailed")
                .await?
                .contains("moon")
        );
        lab.delete_service("lost").await?;
        lab.wait_service_deleted("lost").await?;

        let home = pin(lab, "azure").await?;
        assert!(home.as_ref().is_some_and(|home| home.starts_with("azure/")));
        lab.edit_service("azure", json!({"metadata": {"annotations": {PIN: null}}}))
            .await?;
        eventually("the same pin", async || {
            ensure!(pin(lab, "azure").await? == home);
            Ok(())
        })
        .await?;
        controller.terminate().await.map(drop)
    }
}

fn changes_in(log: &str) -> BTreeSet<String> {
    let change = |line: &str| {
        let line: Value = serde_json::from_str(line).ok()?;
        let (change, _reason) = line["message"].as_str()?.split_once(": ")?;
        let (action, _) = change.split_once(' ')?;
        ["create", "update", "delete"]
            .contains(&action)
            .then(|| change.to_owned())
    };
    log.lines().filter_map(change).collect()
}
