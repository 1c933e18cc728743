//! Runs the agent on each cloud's metadata under callgrind, which names every function that it enters.

use std::{collections::HashSet, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use kubemoor_lab::{Lab, NodeFixture, Program, Rights, UNINITIALIZED_TAINT, has_taint};
use kubemoor_sim::{MetadataServer, Vector};
use tokio::time::sleep;

const VECTORS: [&str; 3] = ["azure/vmss-zonal", "aws/plain", "gce/plain"];
const CALLGRIND: [&str; 3] = ["--tool=callgrind", "--demangle=no", "--compress-strings=no"];
/// Long enough for a watch to end, and for the addresses and the credentials to be read again.
const REST: Duration = Duration::from_secs(330);

/// The symbols of those functions.
pub(super) async fn functions_run(binary: &Path) -> Result<HashSet<String>> {
    let (lab, mut running) = (Lab::start().await?, Vec::new());
    let user = lab.user("agent", Rights::node_manager()).await?;
    for (number, name) in VECTORS.into_iter().enumerate() {
        let (vector, profile) = (
            Vector::named(name)?,
            lab.folder().join(format!("callgrind.{number}")),
        );
        let metadata = MetadataServer::start(&vector).await?;
        lab.create_node(NodeFixture::new(&vector.node).realistic())
            .await?;
        let agent = Program::new("valgrind")
            .args(CALLGRIND)
            .arg(format!("--callgrind-out-file={}", profile.display()))
            .arg(binary)
            .args(["node", &user.flag()])
            .args(metadata.flags())
            .env("NODE_NAME", &vector.node);
        let agent = agent.quiet().spawn().context("cannot start valgrind")?;
        let is_initialised = async || {
            ensure!(!has_taint(
                &lab.nodes().get(&vector.node).await?,
                UNINITIALIZED_TAINT
            ));
            Ok(())
        };
        agent
            .wait_for("the Node to lose its taint", is_initialised)
            .await?;
        running.push((agent, profile, metadata));
    }
    sleep(REST).await;
    let mut symbols = HashSet::new();
    for (agent, profile, _metadata) in running {
        agent.terminate().await?;
        let profile = std::fs::read_to_string(&profile)?;
        let entered = profile.lines().filter_map(|line| line.strip_prefix("fn="));
        // A recursive call has its depth after an apostrophe.
        symbols.extend(entered.filter_map(|it| it.split('\'').next().map(str::to_owned)));
    }
    Ok(symbols)
}
