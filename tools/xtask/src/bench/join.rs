//! Kubelets that join at once, and the clock on their Nodes.
//!
//! This shares the machine with what it measures. So bodies are serialised beforehand, the API
//! server is asked to answer with metadata only, and answers are not parsed.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{AsyncBufReadExt, StreamExt, TryStreamExt, stream};
use kube::Client;
use kube::api::ListParams;
use kubemoor_lab::{Lab, NodeFixture, Process, UNINITIALIZED_TAINT, has_taint};
use kubemoor_sim::Machine;
use serde_json::{Value, json};
use tokio::time::{MissedTickBehavior, interval};

pub(super) const CONCURRENCY: usize = 32;
pub(super) const TYPE_LABEL: &str = "node.kubernetes.io/instance-type";
/// How often a kubelet reports a status that has not changed.
const HEARTBEAT_PERIOD: Duration = Duration::from_secs(300);
const METADATA_ONLY: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";

/// Waits until `controller`, which runs as `user`, watches the Nodes.
pub(super) async fn wait_for_watch(lab: &Lab, controller: &Process, user: &str) -> Result<()> {
    let watching = async || {
        let watches = lab.calls()?.by(user).verb("watch");
        ensure!(watches.resource("nodes").count() > 0);
        Ok(())
    };
    controller.wait_for("a watch of Nodes", watching).await
}

/// The bodies with which these machines' kubelets register.
pub(super) fn registrations(machines: &[Machine], with_provider_ids: bool) -> Vec<Vec<u8>> {
    let body = |machine: &Machine| {
        let mut node = NodeFixture::new(&machine.node_name).realistic();
        if with_provider_ids {
            node = node.provider_id(&machine.provider_id);
        }
        node.json().to_string().into_bytes()
    };
    machines.iter().map(body).collect()
}

/// Creates the Nodes, and tells `created` the index of each once it exists.
pub(super) async fn register(
    client: &Client,
    bodies: Vec<Vec<u8>>,
    created: impl Fn(usize),
) -> Result<()> {
    let created = &created;
    stream::iter(bodies.into_iter().enumerate().map(Ok))
        .try_for_each_concurrent(CONCURRENCY, |(index, body)| async move {
            let request = http::Request::post("/api/v1/nodes")
                .header("content-type", "application/json")
                .header("accept", METADATA_ONLY);
            client
                .request_text(request.body(body)?)
                .await
                .context("cannot create a Node")?;
            created(index);
            Ok(())
        })
        .await
}

/// Patches `/api/v1/nodes/{target}`. `kind` is `merge` or `strategic-merge`.
pub(super) async fn patch(client: &Client, target: &str, kind: &str, body: &Value) -> Result<()> {
    let request = http::Request::patch(format!("/api/v1/nodes/{target}"))
        .header("content-type", format!("application/{kind}-patch+json"))
        .header("accept", METADATA_ONLY)
        .body(body.to_string().into_bytes())?;
    client
        .request_text(request)
        .await
        .with_context(|| format!("cannot patch Node {target}"))?;
    Ok(())
}

/// Reports each Node's status in turn. It ends only with an error.
pub(super) async fn heartbeats(client: &Client, machines: &[Machine]) -> Result<()> {
    let mut ticks = interval(HEARTBEAT_PERIOD / u32::try_from(machines.len())?.max(1));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    for machine in machines.iter().cycle() {
        ticks.tick().await;
        let now = format!("{:.0}", k8s_openapi::jiff::Timestamp::now());
        let body = json!({"status": {"conditions": [{"type": "Ready", "lastHeartbeatTime": now}]}});
        let target = format!("{}/status", machine.node_name);
        if let Err(error) = patch(client, &target, "strategic-merge", &body).await {
            let not_yet_registered = matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.is_not_found());
            ensure!(not_yet_registered, error);
        }
    }
    Ok(())
}

/// How far a join has got.
#[derive(Default)]
pub(super) struct Progress {
    pub(super) initialized: usize,
    pub(super) nearly_all_at: Option<Instant>,
}

impl Progress {
    /// Follows the Nodes until `total` are initialised.
    ///
    /// A watch cannot select by taint, but the instance type label comes in the write that lifts
    /// it. [`verify`] checks the taints afterwards.
    pub(super) async fn follow(&mut self, client: &Client, total: usize) -> Result<()> {
        while self.initialized < total {
            // A new watch begins by adding every Node that matches.
            self.initialized = 0;
            let request =
                http::Request::get(format!("/api/v1/nodes?watch=1&labelSelector={TYPE_LABEL}"))
                    .header("accept", METADATA_ONLY);
            let events = client.request_stream(request.body(Vec::new())?).await?;
            let mut lines = std::pin::pin!(events.lines());
            while self.initialized < total
                && let Some(Ok(line)) = lines.next().await
            {
                self.initialized += usize::from(line.starts_with(r#"{"type":"ADDED""#));
                if self.initialized * 100 >= total * 99 {
                    self.nearly_all_at.get_or_insert_with(Instant::now);
                }
            }
        }
        Ok(())
    }
}

/// Fails unless every machine's Node is untainted and has that machine's ID and address.
pub(super) async fn verify(lab: &Lab, machines: &[Machine]) -> Result<()> {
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
