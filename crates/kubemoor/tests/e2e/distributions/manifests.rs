//! A case's programs as objects in a cluster, where `kubemoor migrate` can find them.

use std::fs;

use anyhow::{Context, Result};
use kubemoor_sim::AzureCloud;
use serde_json::{Value, json};

use super::{
    case::{Case, ConfigVolume, Kind, Manifest},
    cluster::{Cluster, split_account},
    pod::openshift_script,
    site::Site,
};

pub(super) const OLD_IMAGE: &str = "upstream.test/cloud-provider:old";
pub(super) const CONTROLLER: &str = "old";
pub(super) const NODE_MANAGER: &str = "old-node";

/// The path of the controller's object, after creating it and all that it refers to.
pub(super) async fn install(case: &Case, cluster: &Cluster, site: &Site) -> Result<String> {
    let (manifest, node) = (&case.controller, &site.machines[0].node_name);
    let namespace = split_account(&manifest.account).0;
    let core = format!("/api/v1/namespaces/{namespace}");
    let mut pod = pod(manifest, site)?;
    // Upstream's chart for AWS has no host network.
    pod["hostNetwork"] = json!(case.provider != "aws" || case.config.is_some());
    let env = site.variables()?.into_iter();
    let env = env.map(|(name, value)| json!({"name": name, "value": value}));
    pod["containers"][0]["env"] = env.collect();

    let (mut volumes, mut mounts) = (Vec::new(), Vec::new());
    let mut mount = |name: &str, path: &str, source: Value| {
        let mut volume = source;
        volume["name"] = json!(name);
        volumes.push(volume);
        mounts.push(json!({"name": name, "mountPath": path}));
    };
    let secret = |name, data| json!({"metadata": {"name": name}, "stringData": data});
    let config = case.config.as_ref().map(|it| site.config(it)).transpose()?;
    if let Some(path) = manifest.value("--cloud-config") {
        let (folder, file) = path.rsplit_once('/').context("no folder")?;
        let items = json!([{"key": "the.config", "path": file}]);
        let data = json!({"the.config": config});
        match case.config_volume {
            ConfigVolume::Host => mount("config", path, json!({"hostPath": {"path": path}})),
            ConfigVolume::EmptyDir => mount("config", folder, json!({"emptyDir": {}})),
            ConfigVolume::Secret => {
                cluster
                    .post(&format!("{core}/secrets"), secret("config", data))
                    .await?;
                mount(
                    "config",
                    folder,
                    json!({"secret": {"secretName": "config", "items": items}}),
                );
            }
            ConfigVolume::ConfigMap => {
                let map = json!({"metadata": {"name": "config", "labels": {"case": "own"}}, "data": data});
                cluster.post(&format!("{core}/configmaps"), map).await?;
                mount(
                    "config",
                    folder,
                    json!({"configMap": {"name": "config", "items": items}}),
                );
            }
        }
    } else if let Some(name) = manifest.value("--cloud-config-secret-name") {
        let data = json!({"cloud-config": config});
        cluster
            .post(&format!("{core}/secrets"), secret(name, data))
            .await?;
    }
    let token = cluster.token(&manifest.account).await?;
    match manifest.value("--kubeconfig") {
        None => {}
        Some(path) if case.kind == Kind::StaticPod => {
            mount("kubeconfig", path, json!({"hostPath": {"path": path}}));
        }
        Some(path) => {
            let (folder, file) = path.rsplit_once('/').context("no folder")?;
            let kubeconfig = json!({
                "current-context": "site",
                "contexts": [{"name": "site", "context": {"cluster": "site", "user": "site"}}],
                "users": [{"name": "site", "user": {"tokenFile": format!("{folder}/token")}}],
            });
            let data = json!({file: kubeconfig.to_string(), "token": token});
            cluster
                .post(&format!("{core}/secrets"), secret("access", data))
                .await?;
            let sources = json!({"sources": [{"secret": {"name": "access"}}]});
            mount("kubeconfig", folder, json!({"projected": sources}));
            // Its own ServiceAccount has no rights, so it must not be the one that is checked.
            pod["serviceAccountName"] = json!("default");
        }
    }
    (pod["volumes"], pod["containers"][0]["volumeMounts"]) = (json!(volumes), json!(mounts));

    if let Some(manifest) = &case.node_manager {
        create(
            cluster,
            "daemonsets",
            namespace,
            NODE_MANAGER,
            &self::pod(manifest, site)?,
        )
        .await?;
    }
    let mut running = json!({"apiVersion": "v1", "kind": "Pod", "spec": pod});
    running["metadata"] = json!({"name": CONTROLLER, "labels": {"app": CONTROLLER}});
    if case.kind == Kind::StaticPod {
        fs::create_dir_all(cluster.lab.folder().join("manifests"))?;
        fs::write(
            cluster.lab.folder().join("manifests/old.json"),
            running.to_string(),
        )?;
        let annotations = json!({"kubernetes.io/config.mirror": "hash"});
        running["metadata"] =
            json!({"name": format!("{CONTROLLER}-{node}"), "annotations": annotations});
    }
    running["spec"]["nodeName"] = json!(node);
    cluster.post(&format!("{core}/pods"), running).await?;
    match case.kind {
        Kind::StaticPod => Ok(format!("{core}/pods/{CONTROLLER}-{node}")),
        Kind::Deployment => create(cluster, "deployments", namespace, CONTROLLER, &pod).await,
        Kind::DaemonSet => create(cluster, "daemonsets", namespace, CONTROLLER, &pod).await,
    }
}

/// Makes a Deployment or a DaemonSet, and returns its path.
pub(super) async fn create(
    cluster: &Cluster,
    kinds: &str,
    namespace: &str,
    name: &str,
    pod: &Value,
) -> Result<String> {
    let labels = json!({"app": name});
    let template = json!({"metadata": {"labels": labels}, "spec": pod});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    let path = format!("/apis/apps/v1/namespaces/{namespace}/{kinds}");
    cluster
        .post(&path, json!({"metadata": {"name": name}, "spec": spec}))
        .await?;
    Ok(format!("{path}/{name}"))
}

fn pod(manifest: &Manifest, site: &Site) -> Result<Value> {
    let args = site.fill(&manifest.args)?;
    let args = args.replace(&site.machines[0].node_name, "$(NODE_NAME)");
    let args: Vec<_> = args.split_whitespace().map(str::to_owned).collect();
    let mut container = json!({"name": "main", "image": OLD_IMAGE});
    match (&manifest.command, manifest.through_bash) {
        (Some(command), true) => {
            container["command"] = json!(["/bin/bash", "-c", openshift_script(command, &args)]);
        }
        (command, _) => {
            container["command"] = json!(command.as_ref().map(|it| [it]));
            container["args"] = json!(args);
        }
    }
    let sidecar = json!({"name": "proxy", "image": "proxy.test/rbac", "args": ["--v=2"]});
    Ok(
        json!({"serviceAccountName": split_account(&manifest.account).1, "containers": [container, sidecar]}),
    )
}

/// An operator's own credentials for Azure.
pub(super) const AZURE_LOGIN: [(&str, &str); 3] = [
    ("AZURE_TENANT_ID", AzureCloud::TENANT),
    ("AZURE_CLIENT_ID", AzureCloud::CLIENT_ID),
    ("AZURE_CLIENT_SECRET", AzureCloud::CLIENT_SECRET),
];
