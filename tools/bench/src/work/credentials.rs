//! A credential provider, from its start to its answer.

use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use kubemoor_lab::Scratch;
use kubemoor_sim::Registries;
use serde_json::json;
use tokio::task::block_in_place;

use crate::results::figures;
use crate::session::Trial;

pub(super) async fn measure(trial: &Trial<'_>) -> Result<()> {
    let (registries, folder) = (Registries::start_for_upstream().await?, Scratch::new()?);
    let setup = registries.plugin_setup(&trial.run.cloud, folder.path())?;
    // As in the public cloud, neither program has to discover Azure's endpoints.
    let mut config = registries.azure_config();
    config["resourceManagerEndpoint"].take();
    folder.write("azure.json", config.to_string())?;
    let request = json!({
        "apiVersion": "credentialprovider.kubelet.k8s.io/v1",
        "kind": "CredentialProviderRequest",
        "image": format!("{}/app", setup.registry),
    });
    let request = folder.write("request.json", request.to_string())?;

    // The lab's `Program` is no use here: it notices an exit only when it polls.
    let link = folder.path().join(setup.program);
    std::os::unix::fs::symlink(trial.program, &link)?;
    let mut command = Command::new(link);
    command.args(&setup.args).env_clear();
    command.envs(setup.env.iter().cloned());
    match trial.is_upstream() {
        true => setup.vet_upstream(trial.program)?,
        false => _ = command.args(&setup.endpoint_flags),
    }
    // Go would add the machine's roots to the simulator's, and so have more to read.
    let empty = folder.path().join("empty");
    std::fs::create_dir(&empty)?;
    command.env("HOME", &empty).env("SSL_CERT_DIR", &empty);

    let mut ask = || block_in_place(|| milliseconds(&mut command, &request));
    // The first start only brings the program into the page cache.
    ask()?;
    while trial.lacks_samples() {
        trial.save(figures([("ms", ask()?)]))?;
    }
    Ok(())
}

fn milliseconds(command: &mut Command, request: &Path) -> Result<f64> {
    command.stdin(File::open(request)?);
    let started = Instant::now();
    let output = command.output().context("cannot start it")?;
    let took = started.elapsed();
    ensure!(
        String::from_utf8_lossy(&output.stdout).contains(Registries::SECRET_MARK),
        "it gave no password: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(took.as_secs_f64() * 1e3)
}
