//! What the two pods share: they start with no network, and with no privilege to spare.

use serde_json::{Value, json};

use crate::Version;

const NON_ROOT: u32 = 65532;

/// A file or folder of the machine, mounted read-only at the same path.
#[derive(Clone)]
pub(crate) struct HostPath {
    path: String,
    kind: &'static str,
}

impl HostPath {
    pub(crate) fn file(path: &str) -> Self {
        let path = path.into();
        Self { path, kind: "File" }
    }

    pub(crate) fn folder(path: &str) -> Self {
        let (path, kind) = (path.into(), "Directory");
        Self { path, kind }
    }
}

/// A pod's spec around its one container.
pub(super) fn spec(mut container: Value, host_paths: &[HostPath], version: Version) -> Value {
    // The machine's credentials are readable by root alone.
    let user = if host_paths.is_empty() { NON_ROOT } else { 0 };
    let mut security = json!({"runAsNonRoot": user != 0, "runAsUser": user});
    if version >= Version(14) {
        security["runAsGroup"] = json!(user);
    }
    if version >= Version(19) {
        security["seccompProfile"] = json!({"type": "RuntimeDefault"});
    }
    container["imagePullPolicy"] = json!("IfNotPresent");
    container["terminationMessagePolicy"] = json!("FallbackToLogsOnError");
    container["securityContext"] = json!({
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": true,
    });
    let mut spec =
        json!({"dnsPolicy": "Default", "hostNetwork": true, "securityContext": security});
    if version >= Version(11) {
        spec["priorityClassName"] = json!("system-node-critical");
    }
    if !host_paths.is_empty() {
        let mount = |(index, HostPath { path, kind }): (usize, &HostPath)| {
            let name = format!("host-{index}");
            (
                json!({"name": name, "hostPath": {"path": path, "type": kind}}),
                json!({"name": name, "mountPath": path, "readOnly": true}),
            )
        };
        let (volumes, mounts): (Vec<_>, Vec<_>) = host_paths.iter().enumerate().map(mount).unzip();
        spec["volumes"] = json!(volumes);
        container["volumeMounts"] = json!(mounts);
    }
    spec["containers"] = json!([container]);
    spec
}

pub(super) fn variable(&(name, value): &(&str, &str)) -> Value {
    json!({"name": name, "value": value})
}
