//! The Helm chart, with the real helm.

mod alerts;
mod installed;
mod node_life;
mod templates;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use kubemoor_lab::{Lab, Output, Program, Tools};
use serde_json::Value;

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/chart");

pub(crate) struct Helm(Program);

impl Helm {
    pub(crate) async fn find() -> Result<Self> {
        Ok(Self(Program::new(Tools::require("helm").await?)))
    }

    async fn run(&self, command: &[&str], values: &str) -> Result<Output> {
        let helm = self.0.clone().args(command);
        helm.args(["kubemoor", CHART, "--set", values])
            .output()
            .await
    }

    pub(crate) async fn template(&self, values: &str) -> Result<Objects> {
        let output = self.run(&["template"], values).await?;
        ensure!(output.code == Some(0), "{}", output.stderr);
        Ok(Objects(serde_saphyr::from_multiple(&output.stdout)?))
    }

    /// Installs the chart, or changes the values of the installed one.
    pub(crate) async fn install(&self, lab: &Lab, values: &str) -> Result<Objects> {
        let kubeconfig = format!("--kubeconfig={}", lab.kubeconfig().display());
        let command = ["upgrade", "--install", "--output=json", &kubeconfig];
        let output = self.run(&command, values).await?;
        ensure!(output.code == Some(0), "{}", output.stderr);
        ensure!(!output.stderr.contains("deprecated"), "{}", output.stderr);
        let release: Value = serde_json::from_str(&output.stdout)?;
        Ok(Objects(serde_saphyr::from_multiple(
            release["manifest"].as_str().context("no manifest")?,
        )?))
    }
}

/// Manifests.
pub(crate) struct Objects(Vec<Value>);

impl Objects {
    /// Those that `kubemoor render` wrote into `folder`.
    pub(crate) fn rendered(folder: &Path) -> Result<Self> {
        let mut objects = Vec::new();
        for name in [
            "cloud-controller-manager.yaml",
            "rbac.yaml",
            "node-agent.yaml",
        ] {
            let text = std::fs::read_to_string(folder.join(name))?;
            objects.extend(serde_saphyr::from_multiple::<Value>(&text)?);
        }
        Ok(Self(objects))
    }

    /// Null if there is none.
    pub(crate) fn get(&self, kind: &str, component: &str) -> &Value {
        let name = format!("kubemoor-{component}");
        let is_it = |object: &&Value| object["kind"] == kind && object["metadata"]["name"] == name;
        self.0.iter().find(is_it).unwrap_or(&Value::Null)
    }

    /// The spec of the pods of a Deployment or DaemonSet.
    pub(crate) fn pod(&self, kind: &str, component: &str) -> &Value {
        &self.get(kind, component)["spec"]["template"]["spec"]
    }
}

pub(crate) fn arguments(pod: &Value) -> Vec<&str> {
    let arguments = pod["containers"][0]["args"]
        .as_array()
        .into_iter()
        .flatten();
    arguments.filter_map(Value::as_str).collect()
}
