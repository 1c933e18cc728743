//! What a static pod must have, and what it can't.
//!
//! The kubelet stops a pod whose file it can't take, so such a file must never be written.
//! Messages name fields and never quote their values, which may be secret.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::Pod;
use serde_json::Value;

use super::names::{self, is_dns_label, short};

const CONTAINER_LISTS: [&str; 2] = ["containers", "initContainers"];

/// Fields that lead to an API object, under `spec`. A `*` stands for each item or field.
const REFERENCES: [(&str, &str); 21] = [
    ("serviceAccountName", "a service account"),
    ("serviceAccount", "a service account"),
    ("imagePullSecrets.*", "a Secret"),
    ("resourceClaims.*", "a resource claim"),
    ("volumes.*.secret", "a Secret"),
    ("volumes.*.*.secretRef", "a Secret"),
    ("volumes.*.azureFile", "a Secret"),
    ("volumes.*.configMap", "a ConfigMap"),
    ("volumes.*.persistentVolumeClaim", "a volume claim"),
    ("volumes.*.ephemeral", "a volume claim"),
    ("volumes.*.csi", "a CSI driver"),
    ("volumes.*.glusterfs", "an Endpoints object"),
    ("*.*.env.*.valueFrom.secretKeyRef", "a Secret"),
    ("*.*.env.*.valueFrom.configMapKeyRef", "a ConfigMap"),
    ("*.*.envFrom.*.secretRef", "a Secret"),
    ("*.*.envFrom.*.configMapRef", "a ConfigMap"),
    ("volumes.*.projected.sources.*.secret", "a Secret"),
    ("volumes.*.projected.sources.*.configMap", "a ConfigMap"),
    (
        "volumes.*.projected.sources.*.serviceAccountToken",
        "a service account",
    ),
    (
        "volumes.*.projected.sources.*.clusterTrustBundle",
        "a trust bundle",
    ),
    (
        "volumes.*.projected.sources.*.podCertificate",
        "a certificate request",
    ),
];

/// The Pod's namespace and name, if the kubelet can run it.
pub(super) fn static_pod(pod: &Value) -> Result<(&str, &str), String> {
    if pod["kind"] != "Pod" {
        let found = pod["kind"]
            .as_str()
            .map(|kind| format!(", not {}", short(kind)));
        return Err(format!(
            "kind: expected Pod or PodList{}",
            found.unwrap_or_default()
        ));
    }
    if pod["apiVersion"] != "v1" {
        return Err("apiVersion: expected v1".into());
    }
    check_types(pod)?;
    let name = pod["metadata"]["name"].as_str().unwrap_or_default();
    names::check_pod_name(name)?;
    let namespace = pod["metadata"]["namespace"]
        .as_str()
        .filter(|text| !text.is_empty());
    let namespace = namespace.unwrap_or("default");
    if !is_dns_label(namespace) {
        return Err(format!(
            "metadata.namespace: {} is not a valid namespace",
            short(namespace)
        ));
    }
    let checked = names::check_labels(pod).and_then(|()| check_spec(&pod["spec"]));
    checked.map_err(|cause| format!("Pod {namespace}/{name}: {cause}"))?;
    Ok((namespace, name))
}

/// `value` without its nulls, which to the kubelet are empty values of any type.
fn without_nulls(value: &Value) -> Value {
    match value {
        Value::Object(fields) => {
            let set = fields.iter().filter(|(_, field)| !field.is_null());
            set.map(|(key, field)| (key.clone(), without_nulls(field)))
                .collect()
        }
        Value::Array(items) => items
            .iter()
            .filter(|item| !item.is_null())
            .map(without_nulls)
            .collect(),
        _ => value.clone(),
    }
}

fn check_types(pod: &Value) -> Result<(), String> {
    let Err(error) = serde_path_to_error::deserialize::<_, Pod>(without_nulls(pod)) else {
        return Ok(());
    };
    let cause = error.inner().to_string();
    let wanted =
        cause
            .rsplit_once(", expected ")
            .map_or("another value", |(_, wanted)| match wanted {
                "i32" | "i64" => "a whole number, without quotes",
                other => other,
            });
    Err(format!(
        "{:.300}: expected {wanted}",
        error.path().to_string()
    ))
}

fn check_spec(spec: &Value) -> Result<(), String> {
    for (pattern, object) in REFERENCES {
        let steps: Vec<_> = pattern.split('.').collect();
        if let Some(path) = find(spec, &steps) {
            return Err(format!(
                "spec{path:.300}: a static pod can't refer to {object}"
            ));
        }
    }
    if spec["containers"].get(0).is_none() {
        return Err("spec.containers: a Pod needs a container".into());
    }
    if spec["ephemeralContainers"].get(0).is_some() {
        return Err("spec.ephemeralContainers: a new Pod can't have any".into());
    }
    let (mut volumes, mut containers) = (HashSet::new(), HashSet::new());
    for (index, volume) in spec["volumes"].as_array().into_iter().flatten().enumerate() {
        names::claim(volume, &mut volumes)
            .map_err(|cause| format!("spec.volumes[{index}].{cause}"))?;
    }
    for list in CONTAINER_LISTS {
        for (index, container) in spec[list].as_array().into_iter().flatten().enumerate() {
            let place = format!("spec.{list}[{index}]");
            names::claim(container, &mut containers).map_err(|cause| format!("{place}.{cause}"))?;
            if container["image"].as_str().is_none_or(str::is_empty) {
                return Err(format!("{place}.image: a container needs an image"));
            }
            let checked =
                check_mounts(&volumes, container).and_then(|()| names::check_ports(container));
            checked.map_err(|cause| format!("{place}.{cause}"))?;
        }
    }
    Ok(())
}

fn check_mounts(volumes: &HashSet<&str>, container: &Value) -> Result<(), String> {
    let mut mounts = container["volumeMounts"].as_array().into_iter().flatten();
    match mounts.position(|mount| !volumes.contains(mount["name"].as_str().unwrap_or_default())) {
        Some(index) => Err(format!(
            "volumeMounts[{index}].name: there is no such volume"
        )),
        None => Ok(()),
    }
}

/// The path of the first value that is set at the end of `steps`.
fn find(value: &Value, steps: &[&str]) -> Option<String> {
    let Some((step, rest)) = steps.split_first() else {
        return (!value.is_null() && value != "").then(String::new);
    };
    let below = |name: String, child| find(child, rest).map(|path| name + &path);
    match (value, *step) {
        (Value::Array(items), "*") => {
            let mut items = items.iter().enumerate();
            items.find_map(|(index, item)| below(format!("[{index}]"), item))
        }
        (Value::Object(fields), "*") => fields
            .iter()
            .find_map(|(key, field)| below(format!(".{key}"), field)),
        _ => below(format!(".{step}"), value.get(step)?),
    }
}
