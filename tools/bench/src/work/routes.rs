//! Nodes with pod CIDRs that join at once, and each want a route.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures::{AsyncBufReadExt, StreamExt};
use kube::Client;
use kubemoor_sim::{Cloud, Machine, NextHop};
use serde_json::Value;

use crate::kubelets;
use crate::meter::Meter;
use crate::session::Trial;
use crate::stage::{Stage, WRITE_TIME, initialized_node};

const FLAGS: [&str; 3] = [
    "--controllers=route",
    "--configure-cloud-routes=true",
    "--cluster-cidr=100.64.0.0/10",
];

pub(super) async fn measure(trial: &Trial<'_>) -> Result<()> {
    let (stage, size) = (Stage::new(trial).await?, trial.run.size);
    stage.cloud.cap_routes(size + 100);
    stage.set_pace(WRITE_TIME);
    let machines = stage.cloud.add_machines(size);
    let controller = stage
        .start(&stage.contender()?.args(FLAGS), "nodes")
        .await?;
    let body = |(index, machine)| kubelets::body(&initialized_node(machine).pod_cidr(&cidr(index)));
    let bodies = machines.iter().enumerate().map(body).collect();

    let (client, mut routed) = (stage.lab.client(), HashSet::new());
    let meter = Meter::start(&stage, &controller)?;
    let routing = async {
        let registering = kubelets::register(&client, bodies, |_, _| {});
        tokio::try_join!(registering, follow(&client, &mut routed, size)).map(drop)
    };
    let finished = stage.finishes(&controller, routing).await?;
    let sample = meter.read(Instant::now(), size - routed.len())?;
    if finished {
        verify(&*stage.cloud, &machines)?;
    }
    trial.save(sample)
}

/// Fails unless the cloud leads each pod CIDR to its machine, whatever the Nodes say.
fn verify(cloud: &dyn Cloud, machines: &[Machine]) -> Result<()> {
    let routes = cloud.routes().into_iter();
    let hops: HashMap<_, _> = routes.map(|it| (it.destination, it.next_hop)).collect();
    for (index, Machine { node_name, .. }) in machines.iter().enumerate() {
        ensure!(
            hops.get(&cidr(index)) == Some(&NextHop::Machine(node_name.clone())),
            "Node {node_name} is marked as routed, but is not"
        );
    }
    Ok(())
}

fn cidr(index: usize) -> String {
    format!("100.{}.{}.0/24", 64 + index / 256, index % 256)
}

/// Returns once `total` Nodes say that their routes exist.
async fn follow(client: &Client, routed: &mut HashSet<String>, total: usize) -> Result<()> {
    while routed.len() < total {
        let request =
            http::Request::get("/api/v1/nodes?watch=1&resourceVersion=0").body(Vec::new())?;
        let mut lines = std::pin::pin!(client.request_stream(request).await?.lines());
        while routed.len() < total
            && let Some(Ok(line)) = lines.next().await
        {
            if line.contains(r#""reason":"RouteCreated""#) {
                let event: Value = serde_json::from_str(&line)?;
                let name = event["object"]["metadata"]["name"].as_str();
                routed.insert(name.context("a Node has no name")?.to_owned());
            }
        }
    }
    Ok(())
}
