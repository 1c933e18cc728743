//! Nodes and Events, for a person to read.

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kubemoor_lab::Lab;

use crate::table;

const NONE: &str = "-";

pub(super) fn heading(text: &str) {
    println!("\n== {text} ==\n");
}

/// What the cloud contributes to a Node, before and after.
pub(super) fn change(before: &Node, after: &Node) {
    let rows = facts(before).into_iter().zip(facts(after));
    let rows = rows.map(|((name, before), (_, after))| [name.to_owned(), before, after]);
    table::print(["", "BEFORE", "AFTER"], rows);
}

fn facts(node: &Node) -> [(&'static str, String); 6] {
    let label = |key: &str| node.labels().get(key).cloned().unwrap_or(NONE.into());
    [
        ("Taints", cloud_taints(node)),
        ("Provider ID", provider_id(node)),
        ("Type", label("node.kubernetes.io/instance-type")),
        ("Region", label("topology.kubernetes.io/region")),
        ("Zone", label("topology.kubernetes.io/zone")),
        ("Addresses", addresses(node)),
    ]
}

/// Each named Node's state, beside what is true of its machine.
pub(super) async fn nodes(lab: &Lab, cast: &[(String, String)]) -> Result<()> {
    let mut rows = Vec::new();
    for (name, truth) in cast {
        let (state, taints) = match lab.nodes().get_opt(name).await? {
            Some(node) => (readiness(&node), cloud_taints(&node)),
            None => ("deleted", NONE.to_owned()),
        };
        rows.push([name.clone(), truth.clone(), state.to_owned(), taints]);
    }
    table::print(["NODE", "MACHINE", "STATE", "TAINTS"], rows);
    Ok(())
}

pub(super) async fn event(lab: &Lab, node: &str, reason: &str) -> Result<()> {
    let event = lab.wait_event("Node", node, reason).await?;
    println!(
        "Event on {node}: {reason}: {}\n",
        event.message.unwrap_or_default()
    );
    Ok(())
}

fn readiness(node: &Node) -> &'static str {
    let mut conditions = node
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    match conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True") {
        true => "Ready",
        false => "NotReady",
    }
}

/// Leaves out `not-ready`, which the API server adds and no controller here is running to remove.
fn cloud_taints(node: &Node) -> String {
    let taints = node
        .spec
        .iter()
        .flat_map(|spec| spec.taints.iter().flatten());
    let names = taints.filter_map(|taint| taint.key.rsplit('/').next());
    lines(names.filter(|name| *name != "not-ready").map(str::to_owned))
}

fn provider_id(node: &Node) -> String {
    let id = node
        .spec
        .as_ref()
        .and_then(|spec| spec.provider_id.as_deref());
    // Azure's are wider than a terminal.
    let parts = id
        .unwrap_or(NONE)
        .replace("/resourceGroups/", "\n  /resourceGroups/");
    parts.replace("/virtualMachine", "\n  /virtualMachine")
}

fn addresses(node: &Node) -> String {
    let addresses = node
        .status
        .iter()
        .flat_map(|status| status.addresses.iter().flatten());
    lines(addresses.map(|entry| format!("{} {}", entry.type_, entry.address)))
}

fn lines(items: impl Iterator<Item = String>) -> String {
    items
        .reduce(|text, item| format!("{text}\n{item}"))
        .unwrap_or(NONE.into())
}
