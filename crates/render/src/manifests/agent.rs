//! The agent, as a DaemonSet.

use kubemoor_model::Cloud;
use serde_json::{Value, json};

use super::{AGENT, HostPath, labels, metadata, pod};
use crate::{Endpoint, Version};

pub(crate) struct Agent<'a> {
    pub(super) cloud: Cloud,
    image: &'a str,
    pub(super) api_server: Option<Endpoint>,
    pub(crate) args: Vec<String>,
    pub(crate) host_paths: Vec<HostPath>,
    pub(crate) variables: Vec<(&'a str, &'a str)>,
}

impl<'a> Agent<'a> {
    pub(crate) fn new(cloud: Cloud, image: &'a str, api_server: Option<Endpoint>) -> Self {
        Self {
            cloud,
            image,
            api_server,
            args: vec![
                format!("--cloud-provider={cloud}"),
                "--node-name=$(NODE_NAME)".into(),
            ],
            host_paths: Vec::new(),
            variables: Vec::new(),
        }
    }

    pub(super) fn object(&self, version: Version) -> Value {
        let container = json!({
            "name": "node",
            "image": self.image,
            "command": ["kubemoor", "node"],
            "args": self.args,
            "env": self.environment(),
            "resources": {"requests": {"cpu": "5m", "memory": "16Mi"}},
        });
        let mut spec = pod::spec(container, &self.host_paths, version);
        let os_label = match version < Version(14) {
            true => "beta.kubernetes.io/os",
            false => "kubernetes.io/os",
        };
        spec["nodeSelector"] = json!({os_label: "linux"});
        spec["serviceAccountName"] = json!(AGENT);
        spec["tolerations"] = json!([{"operator": "Exists"}]);
        json!({
            "apiVersion": if version < Version(9) { "apps/v1beta2" } else { "apps/v1" },
            "kind": "DaemonSet",
            "metadata": metadata(AGENT),
            "spec": {
                // An agent that fails at start must not count as available, and let a rollout go on.
                "minReadySeconds": 10,
                "selector": {"matchLabels": labels(AGENT)},
                "template": {"metadata": {"labels": labels(AGENT)}, "spec": spec},
                "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "10%"}},
            },
        })
    }

    fn environment(&self) -> Vec<Value> {
        let node_name = json!({"fieldRef": {"fieldPath": "spec.nodeName"}});
        let mut list = vec![json!({"name": "NODE_NAME", "valueFrom": node_name})];
        if let Some(Endpoint { host, port }) = &self.api_server {
            list.push(pod::variable(&("KUBERNETES_SERVICE_HOST", host)));
            list.push(pod::variable(&(
                "KUBERNETES_SERVICE_PORT",
                &port.to_string(),
            )));
        }
        list.extend(self.variables.iter().map(pod::variable));
        list
    }
}
