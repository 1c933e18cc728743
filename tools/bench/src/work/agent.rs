//! Our agent or upstream's Azure node manager: one Node, from start to untainted, then at rest.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use kubemoor_lab::{Lab, NodeFixture, Process, Program, Rights, UNINITIALIZED_TAINT, has_taint};
use kubemoor_sim::{Listen, MetadataServer, Vector};
use rustix::fs::{Advice, fadvise};
use tokio::time::{sleep, timeout};

use crate::kubelets;
use crate::meter::mebibytes;
use crate::plan::Work;
use crate::results::figures;
use crate::session::Trial;
use crate::stage::{SETTLE, USER, start_lab};

/// Upstream's metadata address is a constant, so a peer must be built with this one on loopback.
const PEER_METADATA_PORT: u16 = 18254;
const REST: Duration = Duration::from_secs(60);

pub(super) async fn measure(trial: &Trial<'_>) -> Result<()> {
    let (lab, vector) = (start_lab().await?, Vector::named("azure/vmss-zonal")?);
    let (user, name) = (lab.user(USER, Rights::node_manager()).await?, &vector.node);
    let (port, file) = match trial.is_upstream() {
        true => (PEER_METADATA_PORT, "cloud-node-manager"),
        false => (0, "kubemoor"),
    };
    let metadata = MetadataServer::start_on(Listen::HTTP.on_port(port), &vector).await?;
    let mut program = Program::new(cold_copy(trial.program, lab.folder().join(file))?);
    if !trial.is_upstream() {
        program = program.arg("node").args(metadata.flags());
    }
    let program = program.quiet().env("NODE_NAME", name);
    let program = program.args([format!("--node-name={name}"), user.flag()]);

    while trial.lacks_samples() {
        let (agent, took) = initialize(trial, &lab, name, &program).await?;
        if trial.run.work == Work::AgentStart {
            let calls = lab.calls()?.by(USER).count();
            let milliseconds = took.as_secs_f64() * 1e3;
            let start = [("ms", milliseconds), ("API server calls", calls as f64)];
            trial.save(figures(start))?;
            continue;
        }
        lab.reset_calls()?;
        sleep(trial.rest(REST)).await;
        let (usage, writes) = (agent.usage()?, lab.calls()?.by(USER).writes().count());
        trial.save(figures([
            ("RSS MiB", mebibytes(usage.rss)),
            ("anonymous MiB", mebibytes(usage.anonymous)),
            ("API server writes", writes as f64),
        ]))?;
    }
    Ok(())
}

/// A copy of `program` that is not in the page cache, as after a boot.
///
/// The kernel maps cached pages around each one that is touched, and more of them for a file
/// that was just written in large pieces. RSS would tell how the file got here.
fn cold_copy(program: &Path, path: PathBuf) -> Result<PathBuf> {
    std::fs::copy(program, &path)?;
    let copy = File::open(&path)?;
    copy.sync_all()?;
    fadvise(&copy, 0, None, Advice::DontNeed)?;
    Ok(path)
}

/// Registers the Node anew and times a start of the program, which is left running.
async fn initialize(
    trial: &Trial<'_>,
    lab: &Lab,
    name: &str,
    program: &Program,
) -> Result<(Process, Duration)> {
    let (nodes, client) = (lab.nodes(), lab.client());
    let all = Default::default();
    nodes.delete_collection(&Default::default(), &all).await?;
    lab.create_node(NodeFixture::new(name).realistic()).await?;
    // A watch is served from a cache, which must have lost the earlier Node by now.
    sleep(SETTLE / 5).await;
    let mut initialized = pin!(kubelets::initialized(&client).await?);
    lab.reset_calls()?;

    let agent = program.spawn()?;
    let seen = timeout(trial.session.timeout, initialized.next()).await;
    let took = agent.started().elapsed();
    let tainted = || format!("the Node stayed tainted\n{}", agent.log_tail());
    seen.ok().flatten().with_context(tainted)?;
    // This also lets the 5 calls a second that Azure's metadata service allows recover.
    sleep(SETTLE).await;
    let node = nodes.get(name).await?;
    ensure!(!has_taint(&node, UNINITIALIZED_TAINT), tainted());
    Ok((agent, took))
}
