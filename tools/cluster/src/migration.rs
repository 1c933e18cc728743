//! The commands of docs/migrating.md, typed on the control plane.

use std::fs;

use anyhow::{Context, Result, ensure};

use crate::cluster::Cluster;
use crate::controllers::{self, WayToCloud};
use crate::machine::METADATA_URL;
use crate::manual;

const FOLDER: &str = "/root/migration";
/// The visiting controller has the administrator's kubeconfig, which is a file of the machine.
const USER: &str = "--controller-user kubernetes-admin,kubeadm:cluster-admins";

/// Runs `kubemoor migrate`, and returns what it says if that is a go.
pub(crate) async fn ask(cluster: &Cluster) -> Result<String> {
    let image = manual::image_name(cluster).await?;
    let words = format!("migrate {USER} --image {image} --out {FOLDER}");
    kubemoor(cluster, &words).await
}

/// Runs the commands that `migrate` wrote under `heading`.
pub(crate) async fn follow(cluster: &Cluster, heading: &str) -> Result<()> {
    let first = &cluster.control_plane;
    let page = fs::read_to_string(first.file(&format!("{FOLDER}/README.md")))?;
    let section = page.split(&format!("## {heading}\n")).nth(1);
    let commands = section.and_then(|it| it.split("```").nth(1)?.strip_prefix("sh"));
    let commands = commands.with_context(|| format!("nothing is under {heading}"))?;
    first.run(&format!("cd {FOLDER}{commands}")).await.map(drop)
}

/// Checks the switched controller with `--from`, and returns what the commands say.
pub(crate) async fn inspect(cluster: &Cluster) -> Result<String> {
    let mut said = String::new();
    for words in [
        format!("doctor {USER}"),
        "explain service/default/migrate-cluster".into(),
        "plan".into(),
    ] {
        said += &kubemoor(cluster, &format!("{words} --from auto")).await?;
    }
    // Only kubemoor makes its records, so this also shows which program leads.
    ensure!(!said.contains("Records that only kubemoor keeps"), "{said}");
    Ok(said)
}

async fn kubemoor(cluster: &Cluster, words: &str) -> Result<String> {
    let variables = WayToCloud::of(cluster).env.into_iter();
    let variables = variables.map(|it| format!("{}={} ", it["name"], it["value"]));
    let command = format!(
        "env {} kubemoor {words} --cloud-config {} --metadata-endpoint {METADATA_URL} --trust-endpoints",
        variables.collect::<String>(),
        controllers::cloud_config_path(cluster),
    );
    cluster.control_plane.run(&command).await
}
