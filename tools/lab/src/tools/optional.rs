//! Programs that only some tests need. Such a test is marked with [`needs`](crate::needs).

use std::env::var_os;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::{Cache, Tools, conda, create_prefix, on_path};
use crate::Moto;

/// The programs whose absence makes a test show as ignored. Any other's absence fails the test.
const OPTIONAL: [&str; 10] = [
    "helm",
    "kube-controller-manager",
    "kube-scheduler",
    "kubeadm",
    "kubectl",
    "kubelet",
    "moto",
    "prometheus",
    "promtool",
    "systemd-analyze",
];

impl Tools {
    /// A program that the test has named in [`needs`](crate::needs). For moto it is the interpreter.
    pub async fn require(name: &str) -> Result<PathBuf> {
        let program = optional(name).await?;
        program.with_context(|| format!("this test needs {name}, which is not installed"))
    }

    /// Upstream's controller for the provider `azure`, `aws` or `gce`.
    pub fn upstream(provider: &str) -> Result<PathBuf> {
        let folder = var_os("KUBEMOOR_PEERS").context("KUBEMOOR_PEERS is not set")?;
        let name = format!(
            "{}-cloud-controller-manager",
            provider.replace("gce", "gcp")
        );
        let program = PathBuf::from(folder).join(&name);
        ensure!(
            program.is_file(),
            "the folder in KUBEMOOR_PEERS has no {name}"
        );
        Ok(program)
    }

    /// Installs those of the optional programs that the lab can install, and names the absent ones.
    pub async fn install_optional() -> Result<Vec<&'static str>> {
        let mut missing = Vec::new();
        for name in OPTIONAL {
            if optional(name).await?.is_none() {
                missing.push(name);
            }
        }
        Ok(missing)
    }
}

async fn optional(name: &str) -> Result<Option<PathBuf>> {
    match name {
        "helm" => from_conda(name, "conda-helm-4", "kubernetes-helm=4").await,
        "prometheus" => from_conda(name, "conda-prometheus-2", "prometheus=2").await,
        "moto" => Moto::install().await,
        _ => Ok(Tools::find_or_install().await?.program(name)),
    }
}

/// Takes a program from `PATH` or the cache, or installs it there. Without conda the answer is `None`.
async fn from_conda(name: &str, entry: &str, package: &str) -> Result<Option<PathBuf>> {
    if let Some(program) = on_path(name) {
        return Ok(Some(program));
    }
    let cache = Cache::of_user()?;
    let prefix = match (cache.get(entry), conda()) {
        (Some(prefix), _) => prefix,
        (None, None) => return Ok(None),
        (None, Some(conda)) => {
            let installed = cache.get_or_install(entry, async |prefix| {
                eprintln!("Installing {name} into {}", prefix.display());
                create_prefix(conda, prefix, &[package]).await
            });
            installed.await?
        }
    };
    Ok(Some(prefix.join("bin").join(name)))
}
