//! The floor: a client that watches nothing, asks no cloud, and makes each Node's two writes.

use anyhow::Result;
use futures::{Stream, StreamExt, TryStreamExt};
use kube::Client;
use kubemoor_sim::Machine;
use serde_json::json;

use super::join::{CONCURRENCY, TYPE_LABEL, patch};

/// Initialises each machine's Node as soon as it is known to exist.
pub(super) async fn initialize(
    client: &Client,
    registered: impl Stream<Item = &Machine>,
) -> Result<()> {
    registered
        .map(Ok)
        .try_for_each_concurrent(CONCURRENCY, |machine| write_node(client, machine))
        .await
}

async fn write_node(client: &Client, machine: &Machine) -> Result<()> {
    let name = &machine.node_name;
    let addresses = json!({"status": {"addresses": [
        {"type": "InternalIP", "address": machine.primary_ip},
        {"type": "Hostname", "address": name},
    ]}});
    patch(client, &format!("{name}/status"), "merge", &addresses).await?;
    let identity = json!({
        "metadata": {"labels": {
            TYPE_LABEL: machine.instance_type,
            "topology.kubernetes.io/region": "region",
            "topology.kubernetes.io/zone": machine.zone,
        }},
        "spec": {
            "providerID": machine.provider_id,
            "taints": [{"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}],
        },
    });
    patch(client, name, "merge", &identity).await
}
