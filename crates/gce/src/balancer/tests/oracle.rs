//! We against upstream. `upstream.json` is what upstream built for the corpus.

use std::{fs, time::Duration};

use anyhow::{Context, Result, ensure};
use kubemoor_lab::{Lab, NodeFixture, Program, Rights, Tools, needs};
use kubemoor_model::services::Service;
use kubemoor_sim::Cloud;
use serde_json::Value;

use super::{
    CLUSTER_ID, GLOBAL, REGION, Resources, Rig,
    corpus::{corpus, manifest},
};

const RECORDING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/upstream.json");

fn recording() -> Resources {
    serde_json::from_slice(&fs::read(RECORDING).unwrap()).unwrap()
}

#[tokio::test]
async fn we_build_what_upstream_builds() {
    let mut rig = Rig::new().await;
    let services = corpus(&rig.gce);
    let before = rig.resources();
    services.iter().for_each(|service| rig.put(service.clone()));
    let listed = rig.listed().await;
    rig.settle().await.unwrap();
    let name = |change: &kubemoor_model::Change| format!("{:?} {}", change.action, change.resource);
    let [listed, done] = [&listed, &rig.applied]
        .map(|changes| std::collections::BTreeSet::from_iter(changes.iter().map(name)));
    assert_eq!(Vec::from_iter(listed.symmetric_difference(&done)), [""; 0]);
    assert_eq!(rig.listed().await, []);
    assert_eq!(rig.refusals, [""; 0]);
    assert_eq!(rig.applied.len(), rig.writes());
    assert_alike(rig.resources(), recording(), &services);
    rig.delete_all(&before).await;
}

#[tokio::test]
async fn we_take_over_without_a_write_and_can_remove_it_all() {
    let mut rig = Rig::new().await;
    let services = corpus(&rig.gce);
    let (before, built) = (rig.resources(), recording());
    for (path, resource) in &built {
        rig.gce.set_resource(path, Some(resource.clone()));
    }
    services.iter().for_each(|service| rig.put(service.clone()));
    rig.settle().await.unwrap();
    assert_eq!(rig.writes(), 0, "{:#?}", rig.applied);
    for service in &services {
        assert_eq!(rig.ip(service), ip_in(&built, service));
    }
    rig.delete_all(&before).await;
}

/// Takes some minutes. With `KUBEMOOR_RECORD` set, it renews the recording.
#[needs("upstream")]
#[tokio::test(flavor = "multi_thread")]
async fn upstream_builds_the_recording_and_takes_back_what_we_build() -> Result<()> {
    let (lab, mut rig) = (Lab::start().await?, Rig::new().await);
    let services = corpus(&rig.gce);
    let before = rig.resources();
    let upstream = upstream(&lab, &rig).await?;
    let mut live = services.clone();
    for service in &mut live {
        let created = lab.create_service(manifest(service).into()).await?;
        service.uid = created.metadata.uid.context("no UID")?;
    }
    sync_all(&upstream, live.len()).await?;
    let theirs = rig.resources();
    let group = theirs.keys().find_map(|path| path.split_once("/k8s-ig--"));
    rig.intent.cluster_id = group.context("no instance group")?.1.to_owned();

    let mut text = serde_json::to_string(&theirs)?.replace(&rig.intent.cluster_id, CLUSTER_ID);
    for (live, service) in live.iter().zip(&services) {
        text = text.replace(&live.balancer_name(), &service.balancer_name());
    }
    let respelled: Resources = serde_json::from_str(&text)?;
    if std::env::var_os("KUBEMOOR_RECORD").is_some() {
        let lines = (respelled.iter()).map(|(path, resource)| format!("{path:?}:{resource}"));
        fs::write(
            RECORDING,
            format!("{{\n{}\n}}\n", Vec::from_iter(lines).join(",\n")),
        )?;
    }
    assert_alike(respelled, recording(), &services);

    rig.writes();
    sync_all(&upstream, live.len()).await?;
    let on_its_own = rig.writes();

    live.iter().for_each(|service| rig.put(service.clone()));
    rig.settle().await?;
    assert_eq!(rig.writes(), 0);
    rig.delete_all(&before).await;
    live.iter().for_each(|service| rig.put(service.clone()));
    rig.settle().await?;
    let ours = rig.resources();
    rig.writes();
    sync_all(&upstream, live.len()).await?;
    let after_us = rig.writes();
    eprintln!("upstream's writes: {on_its_own} at its own restart, {after_us} after us");
    assert!(after_us <= on_its_own);
    assert_eq!(rig.resources(), ours);
    Ok(())
}

async fn upstream(lab: &Lab, rig: &Rig) -> Result<Program> {
    for machine in &rig.machines {
        let node = NodeFixture::new(&machine.node_name)
            .initialized()
            .provider_id(&machine.provider_id)
            .label("topology.kubernetes.io/zone", &machine.zone);
        lab.create_node(node).await?;
    }
    let rights = Rights::controller("gce").allow("", "configmaps", "create");
    let user = lab.user("controller", rights).await?;
    let setup = rig.gce.controller_setup(lab.folder())?;
    Ok(Program::new(Tools::upstream("gce")?)
        .args(setup.flags())
        .args([&user.flag(), "--leader-elect=false", "--secure-port=0"])
        .args(["--controllers=service", "--concurrent-service-syncs=20"])
        .args(["--enable-l4-ilb-fine-grained-lock", "--kube-api-qps=200"])
        .envs(setup.env))
}

/// Runs upstream until it has said of `count` Services that they are done.
async fn sync_all(upstream: &Program, count: usize) -> Result<()> {
    let running = upstream.spawn()?;
    for second in 0.. {
        if running
            .log()
            .matches(r#"reason="EnsuredLoadBalancer""#)
            .count()
            >= count
        {
            break;
        }
        running.ensure_running()?;
        ensure!(second < 400, "upstream is stuck: {}", running.log_tail());
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    running.terminate().await.map(drop)
}

fn ip_in(resources: &Resources, service: &Service) -> String {
    let rule = &resources[&format!("{REGION}/forwardingRules/{}", service.balancer_name())];
    rule["IPAddress"].as_str().unwrap().to_owned()
}

fn assert_alike(a: Resources, b: Resources, services: &[Service]) {
    let [a, b] = [a, b].map(|resources| comparable(resources, services));
    assert_eq!(Vec::from_iter(a.keys()), Vec::from_iter(b.keys()));
    for (path, resource) in &a {
        assert_eq!(resource, &b[path], "{path}");
    }
}

/// Without the IPs that the cloud chose, the order of lists, and the one intended difference.
fn comparable(mut resources: Resources, services: &[Service]) -> Resources {
    for service in services.iter().filter(|s| s.load_balancer_ip.is_none()) {
        let (ip, name) = (ip_in(&resources, service), service.balancer_name());
        for (_, own) in resources
            .iter_mut()
            .filter(|(path, _)| path.contains(&name))
        {
            *own = serde_json::from_str(&own.to_string().replace(&ip, "IP")).unwrap();
        }
    }
    let shared = format!("{GLOBAL}/firewalls/k8s-{CLUSTER_ID}-node-http-hc");
    resources.get_mut(&shared).unwrap()["destinationRanges"] = Value::Null;
    let fields = resources
        .values_mut()
        .flat_map(|r| r.as_object_mut().unwrap().values_mut());
    for list in fields.filter_map(Value::as_array_mut) {
        list.sort_by_key(Value::to_string);
    }
    resources
}
