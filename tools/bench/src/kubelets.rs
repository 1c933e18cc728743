//! Kubelets that join at once, and the clock on their Nodes.
//!
//! This shares the machine with what it measures. So bodies are serialised beforehand, the API
//! server is asked to answer with metadata only, and answers are not parsed.

use std::collections::HashMap;
use std::future::ready;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{AsyncBufReadExt, Stream, StreamExt, TryStreamExt, stream};
use kube::Client;
use kube::api::ListParams;
use kubemoor_lab::{Lab, NodeFixture, UNINITIALIZED_TAINT, has_taint};
use kubemoor_sim::Machine;
use serde_json::{Value, json};
use tokio::time::{MissedTickBehavior, interval};

pub(crate) const CONCURRENCY: usize = 32;
pub(crate) const TYPE_LABEL: &str = "node.kubernetes.io/instance-type";
/// How often a kubelet reports a status that has not changed.
const HEARTBEAT_PERIOD: Duration = Duration::from_secs(300);
const METADATA_ONLY: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";

/// The body with which a machine's kubelet registers.
pub(crate) fn registration(machine: &Machine) -> Vec<u8> {
    body(&NodeFixture::new(&machine.node_name).realistic())
}

pub(crate) fn body(node: &NodeFixture) -> Vec<u8> {
    node.json().to_string().into_bytes()
}

/// Creates the Nodes, and gives `created` the index and the metadata of each once it exists.
pub(crate) async fn register(
    client: &Client,
    bodies: Vec<Vec<u8>>,
    created: impl Fn(usize, String),
) -> Result<()> {
    let created = &created;
    stream::iter(bodies.into_iter().enumerate().map(Ok))
        .try_for_each_concurrent(CONCURRENCY, |(index, body)| async move {
            created(index, create(client, body).await?);
            Ok(())
        })
        .await
}

pub(crate) async fn create(client: &Client, body: Vec<u8>) -> Result<String> {
    let request = http::Request::post("/api/v1/nodes")
        .header("content-type", "application/json")
        .header("accept", METADATA_ONLY);
    let reply = client.request_text(request.body(body)?).await;
    reply.context("cannot create a Node")
}

/// The metadata of a Node.
pub(crate) async fn read(client: &Client, name: &str) -> Result<String> {
    let request =
        http::Request::get(format!("/api/v1/nodes/{name}")).header("accept", METADATA_ONLY);
    Ok(client.request_text(request.body(Vec::new())?).await?)
}

pub(crate) fn has_status(error: &anyhow::Error, code: u16) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == code)
}

/// The `resourceVersion` in a reply, found without parsing the managed fields that follow it.
pub(crate) fn version_of(reply: &str) -> Result<&str> {
    let rest = reply.split_once(r#""resourceVersion":""#);
    let version = rest.and_then(|(_, rest)| rest.split('"').next());
    version.context("a reply has no resourceVersion")
}

/// Patches `/api/v1/nodes/{target}`. The patch is a strategic one.
pub(crate) async fn patch(client: &Client, target: &str, body: &Value) -> Result<String> {
    let request = http::Request::patch(format!("/api/v1/nodes/{target}"))
        .header("content-type", "application/strategic-merge-patch+json")
        .header("accept", METADATA_ONLY)
        .body(body.to_string().into_bytes())?;
    client
        .request_text(request)
        .await
        .with_context(|| format!("cannot patch Node {target}"))
}

/// Reports each Node's status in turn. It ends only with an error.
pub(crate) async fn heartbeats(client: &Client, machines: &[Machine]) -> Result<()> {
    let mut ticks = interval(HEARTBEAT_PERIOD / u32::try_from(machines.len())?.max(1));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    for machine in machines.iter().cycle() {
        ticks.tick().await;
        let now = format!("{:.0}", k8s_openapi::jiff::Timestamp::now());
        let body = json!({"status": {"conditions": [{"type": "Ready", "lastHeartbeatTime": now}]}});
        let target = format!("{}/status", machine.node_name);
        if let Err(error) = patch(client, &target, &body).await {
            let not_yet_registered = has_status(&error, 404);
            ensure!(not_yet_registered, error);
        }
    }
    Ok(())
}

/// An item for each Node that is initialised already, and then for each that becomes so.
///
/// A watch cannot select by taint, but the instance type label comes in the write that lifts it.
/// [`verify`] checks the taints afterwards.
pub(crate) async fn initialized(client: &Client) -> Result<impl Stream<Item = ()>> {
    let request = http::Request::get(format!(
        "/api/v1/nodes?watch=1&resourceVersion=0&labelSelector={TYPE_LABEL}"
    ))
    .header("accept", METADATA_ONLY);
    let events = client.request_stream(request.body(Vec::new())?).await?;
    let lines = events.lines().scan((), |(), line| ready(line.ok()));
    Ok(lines.filter_map(|line| ready(line.starts_with(r#"{"type":"ADDED""#).then_some(()))))
}

/// How far a join has got.
#[derive(Default)]
pub(crate) struct Progress {
    pub(crate) initialized: usize,
    pub(crate) nearly_all_at: Option<Instant>,
}

impl Progress {
    /// Follows the Nodes until `total` are initialised.
    pub(crate) async fn follow(&mut self, client: &Client, total: usize) -> Result<()> {
        while self.initialized < total {
            self.initialized = 0;
            let mut nodes = std::pin::pin!(initialized(client).await?.take(total));
            while nodes.next().await.is_some() {
                self.initialized += 1;
                if self.initialized * 100 >= total * 99 {
                    self.nearly_all_at.get_or_insert_with(Instant::now);
                }
            }
        }
        Ok(())
    }
}

/// Fails unless every machine's Node is untainted and has that machine's ID and address.
pub(crate) async fn verify(lab: &Lab, machines: &[Machine]) -> Result<()> {
    let mut unseen: HashMap<_, _> = machines
        .iter()
        .map(|machine| (machine.node_name.as_str(), machine))
        .collect();
    let mut page = ListParams::default().limit(500);
    loop {
        let nodes = lab.nodes().list(&page).await?;
        for node in &nodes.items {
            let name = node.metadata.name.as_deref().unwrap_or_default();
            let machine = unseen
                .remove(name)
                .with_context(|| format!("Node {name} has no machine"))?;
            ensure!(
                !has_taint(node, UNINITIALIZED_TAINT),
                "Node {name} is still tainted"
            );
            let id = node
                .spec
                .as_ref()
                .and_then(|spec| spec.provider_id.as_ref());
            ensure!(
                id == Some(&machine.provider_id),
                "Node {name} has the provider ID {id:?}"
            );
            let ip = machine.primary_ip.to_string();
            let mut addresses = node
                .status
                .iter()
                .flat_map(|status| status.addresses.iter().flatten());
            ensure!(
                addresses.any(|entry| entry.address == ip),
                "Node {name} lacks the address {ip}"
            );
        }
        match nodes.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => page = page.continue_token(&token),
            None => break,
        }
    }
    ensure!(
        unseen.is_empty(),
        "{} Nodes have been deleted",
        unseen.len()
    );
    Ok(())
}
