//! The floor: a client that watches nothing, asks no cloud, and makes each Node's two writes.
//!
//! The writes are kubemoor's in kind and content, and like those they land only on the version that
//! was last seen. The replies are the smallest that the API server can give.

use anyhow::Result;
use kube::Client;
use kubemoor_sim::Machine;
use serde_json::json;

use crate::kubelets::{TYPE_LABEL, has_status, patch, read, version_of};

const MANAGER: &str = "?fieldManager=floor";

/// `created` is the API server's reply to the Node's registration.
pub(crate) async fn initialize(client: &Client, machine: &Machine, created: &str) -> Result<()> {
    let mut outcome = write_both(client, machine, created).await;
    // A heartbeat may have come between.
    while outcome.as_ref().is_err_and(|it| has_status(it, 409)) {
        outcome = write_both(client, machine, &read(client, &machine.node_name).await?).await;
    }
    outcome
}

async fn write_both(client: &Client, machine: &Machine, last_seen: &str) -> Result<()> {
    let name = &machine.node_name;
    let addresses = json!({
        "metadata": {"resourceVersion": version_of(last_seen)?},
        "status": {"addresses": [
            {"type": "InternalIP", "address": machine.primary_ip},
            {"type": "Hostname", "address": name},
            {"$patch": "replace"},
        ]},
    });
    let target = format!("{name}/status{MANAGER}");
    let written = patch(client, &target, &addresses).await?;
    let identity = json!({
        "metadata": {
            "resourceVersion": version_of(&written)?,
            "labels": {
                TYPE_LABEL: machine.instance_type,
                "beta.kubernetes.io/instance-type": machine.instance_type,
                "topology.kubernetes.io/region": "region",
                "failure-domain.beta.kubernetes.io/region": "region",
                "topology.kubernetes.io/zone": machine.zone,
                "failure-domain.beta.kubernetes.io/zone": machine.zone,
            },
        },
        "spec": {
            "providerID": machine.provider_id,
            "taints": [{"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}],
        },
    });
    let target = format!("{name}{MANAGER}");
    patch(client, &target, &identity).await.map(drop)
}
