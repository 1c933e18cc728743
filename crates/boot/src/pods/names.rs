//! The names and labels of a static pod, held to the rules of the kubelet's validation.

use std::collections::HashSet;

use kubemoor_metadata::{NODE_NAME_LIMIT, is_dns_subdomain};
use kubemoor_model::labels::is_usable_value;
use serde_json::Value;

/// The longest name of a Pod, which for a static one includes a dash and the node name.
const NAME_LIMIT: usize = 253;
/// Up to this length, a name leaves room for any node name.
pub(super) const SAFE_NAME_LENGTH: usize = NAME_LIMIT - 1 - NODE_NAME_LIMIT;

/// Whether `name` is valid once the kubelet has added the shortest of node names.
pub(super) fn is_pod_name(name: &str) -> bool {
    is_dns_subdomain(&format!("{name}-n"))
}

pub(super) fn is_dns_label(name: &str) -> bool {
    name.len() <= 63 && !name.contains('.') && is_dns_subdomain(name)
}

pub(super) fn check_pod_name(name: &str) -> Result<(), String> {
    if name.is_empty() {
        return Err("metadata.name: a static pod needs a name".into());
    }
    if is_pod_name(name) {
        return Ok(());
    }
    Err(format!(
        "metadata.name: {} is not a valid Pod name: with the dash and the node name that the \
         kubelet adds, it may have {NAME_LIMIT} lower-case letters, digits, dashes and dots",
        short(name)
    ))
}

/// Checks the keys of labels and annotations, and the values of labels.
pub(super) fn check_labels(pod: &Value) -> Result<(), String> {
    const RULE: &str = "up to 63 letters, digits, dashes, underscores and dots, with a letter or \
                        digit at each end";
    let entries = |map: &'static str| pod["metadata"][map].as_object().into_iter().flatten();
    let labels = entries("labels").map(|(key, _)| ("labels", key.clone()));
    let annotations = entries("annotations").map(|(key, _)| ("annotations", key.to_lowercase()));
    for (map, key) in labels.chain(annotations) {
        let is_key = match key.split_once('/') {
            Some((domain, name)) => is_dns_subdomain(domain) && is_usable_value(name),
            None => is_usable_value(&key),
        };
        if !is_key {
            let key = short(&key);
            return Err(format!(
                "metadata.{map}: the key {key} must have, after any domain, {RULE}"
            ));
        }
    }
    for (key, value) in entries("labels") {
        let value = value.as_str().unwrap_or_default();
        if !value.is_empty() && !is_usable_value(value) {
            return Err(format!("metadata.labels.{key}: a label's value has {RULE}"));
        }
    }
    Ok(())
}

/// Checks that the `name` of `item` is a DNS label that is not among `taken`, and adds it there.
pub(super) fn claim<'a>(item: &'a Value, taken: &mut HashSet<&'a str>) -> Result<(), String> {
    let name = item["name"].as_str().unwrap_or_default();
    if is_dns_label(name) && taken.insert(name) {
        return Ok(());
    }
    Err(format!(
        "name: {} is not a valid, unique name of up to 63 lower-case letters, digits and dashes",
        short(name)
    ))
}

/// Checks the numbers and names of a container's ports.
pub(super) fn check_ports(container: &Value) -> Result<(), String> {
    for (index, port) in container["ports"]
        .as_array()
        .into_iter()
        .flatten()
        .enumerate()
    {
        for (field, least) in [("containerPort", 1.0), ("hostPort", 0.0)] {
            if !(least..=65_535.0).contains(&port[field].as_f64().unwrap_or_default()) {
                return Err(format!(
                    "ports[{index}].{field}: expected a number from 1 to 65535"
                ));
            }
        }
        let name = port["name"].as_str().unwrap_or_default();
        let is_service_name = name.len() <= 15
            && is_dns_label(name)
            && name.contains(char::is_alphabetic)
            && !name.contains("--");
        if !name.is_empty() && !is_service_name {
            return Err(format!(
                "ports[{index}].name: expected up to 15 lower-case letters, digits and single \
                 dashes, with a letter among them"
            ));
        }
    }
    Ok(())
}

pub(super) fn short(text: &str) -> String {
    format!("{:?}", text.chars().take(80).collect::<String>())
}
