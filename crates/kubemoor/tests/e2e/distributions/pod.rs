//! A manifest's container, running with what its pod would mount.

use std::fs;

use anyhow::{Context, Result};
use kubemoor_lab::{Port, Process};
use serde_json::json;

use super::{
    case::Manifest,
    cluster::{Cluster, split_account},
    image::Container,
    site::Site,
};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const API_SERVER_ENV: &str = "/etc/kubernetes/apiserver-url.env";
const CA_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
const OPENSHIFT_CA_BUNDLE: &str = "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem";

pub(super) struct Pod {
    pub(super) process: Process,
    container: Container,
    log_file: Option<String>,
}

impl Pod {
    /// Starts the container. The only flags that it adds are loopback endpoints.
    pub(super) async fn start(
        manifest: &Manifest,
        config: Option<&str>,
        secure_port: Option<&Port>,
        cluster: &Cluster,
        site: &Site,
    ) -> Result<Self> {
        let container = Container::new(manifest.through_bash).await?;
        mount_files(&container, manifest)?;
        if let Some(config) = config {
            provide_config(&container, manifest, &site.config(config)?, cluster).await?;
        }
        let mut env = mount_credentials(&container, manifest, cluster).await?;

        let args = site.fill(&manifest.args)?;
        let mut args: Vec<_> = args.split_whitespace().map(str::to_owned).collect();
        args.push(format!("--metadata-endpoint={}", site.metadata_url()));
        if let Some(port) = secure_port {
            args.push(format!("--secure-port={}", port.number()));
            args.push("--bind-address=127.0.0.1".into());
        }
        let command = manifest.command.as_deref();
        let program = if manifest.through_bash {
            // The API server's address is in a file alone, so the script must do its work.
            let lines = env
                .drain(..)
                .map(|(name, value)| format!("{name}='{value}'\n"));
            container.write(API_SERVER_ENV, lines.collect::<String>())?;
            env.extend(site.env(&container, OPENSHIFT_CA_BUNDLE)?);
            let script = openshift_script(command.context("no command")?, &args);
            container.program(Some("/bin/bash"), &["-c", &script])
        } else {
            env.extend(site.env(&container, CA_BUNDLE)?);
            container.program(command, &args)
        };
        Ok(Self {
            process: program.envs(env).quiet().spawn()?,
            container,
            log_file: manifest.value("--log-file").map(str::to_owned),
        })
    }

    /// All that it has written, wherever its manifest sends that.
    pub(super) fn log(&self) -> String {
        let file = self.log_file.iter();
        let file: String = file.flat_map(|path| self.container.read(path)).collect();
        file + &self.process.stdout() + &self.process.log()
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        // The harness shows this only if the test fails.
        eprintln!("--- a container's log ---\n{}", self.log());
    }
}

/// OpenShift's scripts export what a file holds, if it exists, and then become the command.
pub(super) fn openshift_script(command: &str, args: &[String]) -> String {
    format!(
        "#!/bin/bash\nset -o allexport\n\
         if [[ -f {API_SERVER_ENV} ]]; then source {API_SERVER_ENV}; fi\n\
         exec {command} \\\n  {}\n",
        args.join(" \\\n  ")
    )
}

fn mount_files(container: &Container, manifest: &Manifest) -> Result<()> {
    if let Some(path) = manifest.value("--log-file") {
        container.write(path, "")?;
    }
    let certificate = manifest.value("--tls-cert-file");
    if let Some((certificate, key)) = certificate.zip(manifest.value("--tls-private-key-file")) {
        let pair = rcgen::generate_simple_self_signed(["cloud-controller-manager".to_owned()])?;
        container.write(certificate, pair.cert.pem())?;
        container.write(key, pair.signing_key.serialize_pem())?;
    }
    Ok(())
}

async fn provide_config(
    container: &Container,
    manifest: &Manifest,
    config: &str,
    cluster: &Cluster,
) -> Result<()> {
    if let Some(path) = manifest.value("--cloud-config") {
        return container.write(path, config);
    }
    let name = manifest.value("--cloud-config-secret-name");
    let secret = json!({"metadata": {"name": name}, "stringData": {"cloud-config": config}});
    let secrets = "/api/v1/namespaces/kube-system/secrets";
    cluster.post(secrets, secret).await.map(drop)
}

/// Mounts the kubeconfig that the manifest names, or else the pod's ServiceAccount. Returns the
/// variables that the latter needs.
async fn mount_credentials(
    container: &Container,
    manifest: &Manifest,
    cluster: &Cluster,
) -> Result<Vec<(String, String)>> {
    let (url, token) = (cluster.lab.url(), cluster.token(&manifest.account).await?);
    let ca = fs::read(cluster.lab.folder().join("ca.crt"))?;
    if let Some(path) = manifest.value("--kubeconfig") {
        let (ca_file, token_file) = (format!("{path}.ca"), format!("{path}.token"));
        container.write(&ca_file, ca)?;
        container.write(&token_file, token)?;
        let kubeconfig = json!({
            "current-context": "site",
            "contexts": [{"name": "site", "context": {"cluster": "site", "user": "site"}}],
            "clusters": [{"name": "site", "cluster": {"server": url, "certificate-authority": ca_file}}],
            "users": [{"name": "site", "user": {"tokenFile": token_file}}],
        });
        container.write(path, kubeconfig.to_string())?;
        return Ok(Vec::new());
    }
    let namespace = split_account(&manifest.account).0;
    container.write(&format!("{SERVICE_ACCOUNT}/ca.crt"), ca)?;
    container.write(&format!("{SERVICE_ACCOUNT}/token"), token)?;
    container.write(&format!("{SERVICE_ACCOUNT}/namespace"), namespace)?;
    let (_, port) = url.rsplit_once(':').context("no port")?;
    Ok(vec![
        ("KUBERNETES_SERVICE_HOST".into(), "127.0.0.1".into()),
        ("KUBERNETES_SERVICE_PORT".into(), port.into()),
    ])
}
