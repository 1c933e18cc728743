//! Upstream builds the corpus, we take over, and upstream takes back what we build.
//!
//! Runs only if `KUBEMOOR_PEERS` names a folder that holds `aws-cloud-controller-manager`. With
//! `KUBEMOOR_RECORD` set, it also rewrites the fixtures of the provider's own tests.

use std::{collections::BTreeMap, path::Path};

use anyhow::Result;
use kubemoor_lab::{Lab, NodeFixture, Program, ServiceFixture, Tools, needs, until};
use kubemoor_sim::{AwsCloud, Balancing, CallKind, Cloud};
use serde_json::json;

use super::{controller, corpus::corpus, pointed_at};

const SHARED: &str =
    "NLBSecurityGroupMode=Managed\nClusterServiceLoadBalancerHealthProbeMode=Shared";

pub(super) async fn until_quiet(cloud: &AwsCloud) {
    let (log, mut calls) = (cloud.server().log(), 0);
    while std::mem::replace(&mut calls, log.calls().len()) != calls {
        tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    }
}

/// The writes by action, once a controller has read every balancer and gone quiet.
async fn restart(
    program: &Program,
    cloud: &AwsCloud,
    count: usize,
) -> Result<BTreeMap<String, usize>> {
    let log = cloud.server().log();
    log.reset();
    let process = program.clone().spawn()?;
    until("every balancer to be read", || {
        log.count_of("DescribeLoadBalancerAttributes") >= count
    })
    .await?;
    until_quiet(cloud).await;
    process.terminate().await?;
    let mut writes = BTreeMap::new();
    for call in log
        .calls()
        .into_iter()
        .filter(|call| call.kind == CallKind::Write)
    {
        *writes.entry(call.operation).or_default() += 1;
    }
    Ok(writes)
}

async fn record(
    lab: &Lab,
    cloud: &AwsCloud,
    names: &[String],
    config: &str,
    file: &str,
) -> Result<()> {
    let mut lines = vec![json!({"config": config})];
    for name in names {
        let service = json!(lab.service(name).await?);
        let (metadata, spec) = (&service["metadata"], &service["spec"]);
        lines.push(json!({
            "service": name, "uid": metadata["uid"], "annotations": metadata["annotations"],
            "ports": spec["ports"], "healthCheckNodePort": spec["healthCheckNodePort"],
            "sourceRanges": spec["loadBalancerSourceRanges"],
        }));
    }
    let resources = cloud.balancer_resources().into_iter();
    lines.extend(resources.map(|(key, value)| json!({"resource": key, "value": value})));
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../aws/fixtures");
    std::fs::create_dir_all(&folder)?;
    let text: String = lines.iter().map(|line| format!("{line}\n")).collect();
    Ok(std::fs::write(folder.join(file), text)?)
}

async fn hand_over(config: &str, count: usize, file: &str) -> Result<()> {
    let (lab, cloud) = (Lab::start().await?, AwsCloud::start().await?);
    let setup = cloud.controller_setup(lab.folder())?;
    std::fs::write(&setup.config, cloud.config(config))?;
    cloud.lift_limits();
    cloud.set_allowed("DescribeTargetGroupAttributes", true);
    cloud.set_allowed("ModifyTargetGroupAttributes", true);
    let prepare = |program: Program| {
        let program = program
            .envs(setup.env.clone())
            .arg("--cloud-config")
            .arg(&setup.config);
        program.args([
            "--configure-cloud-routes=false",
            "--kube-api-qps=500",
            "--kube-api-burst=500",
        ])
    };
    let upstream = Program::new(Tools::upstream("aws")?);
    let (upstream, ours) = (
        prepare(pointed_at(upstream, lab.kubeconfig())),
        prepare(controller(&lab)),
    );
    for (n, machine) in cloud.add_machines(3).iter().enumerate() {
        let node = NodeFixture::new(&machine.node_name).provider_id(&machine.provider_id);
        lab.create_node(node.initialized().label("pool", ["edge", "core"][n % 2]))
            .await?;
    }
    let (names, services): (Vec<String>, Vec<ServiceFixture>) =
        corpus(&cloud, count).into_iter().unzip();
    let empty = cloud.balancer_resources();
    for service in services {
        lab.create_service(service).await?;
    }

    let process = upstream.clone().spawn()?;
    for name in &names {
        lab.wait_address(name).await?;
    }
    process.terminate().await?;
    if std::env::var_os("KUBEMOOR_RECORD").is_some() {
        record(&lab, &cloud, &names, config, file).await?;
    }
    let own_restart = restart(&upstream, &cloud, count).await?;
    assert_eq!(restart(&ours, &cloud, count).await?, BTreeMap::new());

    cloud.set_balancer_resources(empty.clone());
    // Our controller reads no attributes of a Classic Load Balancer that it has just made.
    restart(&ours, &cloud, 1).await?;
    let taking_back = restart(&upstream, &cloud, count).await?;
    eprintln!("upstream's writes at its own restart: {own_restart:?}; after us: {taking_back:?}");
    assert!(
        taking_back
            .iter()
            .all(|(action, count)| Some(count) <= own_restart.get(action))
    );

    let _process = ours.spawn()?;
    for name in &names {
        lab.delete_service(name).await?;
    }
    for name in &names {
        lab.wait_service_deleted(name).await?;
    }
    assert_eq!(cloud.balancer_resources(), empty);
    Ok(())
}

#[needs("upstream")]
#[tokio::test]
async fn load_balancers_change_hands_with_the_default_config() -> Result<()> {
    hand_over("", 70, "upstream-default.jsonl").await
}

#[needs("upstream")]
#[tokio::test]
async fn load_balancers_change_hands_with_managed_groups_and_a_shared_probe() -> Result<()> {
    hand_over(SHARED, 36, "upstream-shared.jsonl").await
}
