//! `bench node`: our agent and upstream's Azure node manager, in turns, on one cluster.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::TryStreamExt;
use kube::ResourceExt;
use kube::api::{WatchEvent, WatchParams};
use kubemoor_lab::{
    Lab, NodeFixture, Process, Program, Rights, UNINITIALIZED_TAINT, Usage, has_taint,
};
use kubemoor_sim::{Listen, MetadataServer, Vector};
use rustix::fs::{Advice, fadvise};
use tokio::time::{sleep, timeout};

use super::join::TYPE_LABEL;
use super::report::Section;
use super::row::{Row, Target, UPSTREAM, Unit};
use super::session::{Session, Turn};

/// Upstream's metadata address is a constant, so a peer must be built with this one on loopback.
const PEER_METADATA_PORT: u16 = 18254;
/// Time for the calls that trail the taint's removal, and for Azure's 5 calls a second to recover.
const SETTLE: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(30);
const USER: &str = "agent";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How many starts to take the median of
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..))]
    starts: u16,
    /// How long each program rests before its memory is read, in seconds
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    rest: u64,
}

struct Figures {
    start_to_untainted: Duration,
    api_calls: usize,
    metadata_calls: usize,
    writes_at_rest: usize,
    usage: Usage,
}

/// One start.
struct Start {
    time: Duration,
    api_calls: usize,
    metadata_calls: usize,
}

pub(super) async fn run(session: &Session, options: &Options) -> Result<()> {
    let measure = async |turn| measure(session, options, turn).await;
    session.attempt("The agent", measure).await;
    Ok(())
}

async fn measure(session: &Session, options: &Options, turn: Turn<'_>) -> Result<()> {
    let peer = session.peers.node_manager();
    let listen = Listen::HTTP.on_port(if peer.is_none() {
        0
    } else {
        PEER_METADATA_PORT
    });
    let vector = Vector::named("azure/vmss-zonal")?;
    let stage = Stage {
        lab: Lab::start().await?,
        metadata: MetadataServer::start_on(listen, &vector).await?,
        node_name: vector.node,
    };
    let user = stage.lab.user(USER, Rights::node_manager()).await?;

    let ours = Program::new(stage.cold_copy(&session.ours, "kubemoor")?)
        .arg("node")
        .args(stage.metadata.flags());
    let peer = peer.map(|peer| stage.cold_copy(peer, "cloud-node-manager"));
    let name = &stage.node_name;
    let mut contenders: Vec<(Program, Vec<Start>)> = std::iter::once(ours)
        .chain(peer.transpose()?.map(Program::new))
        .map(|program| program.quiet().env("NODE_NAME", name))
        .map(|program| {
            (
                program.args([format!("--node-name={name}"), user.flag()]),
                Vec::new(),
            )
        })
        .collect();

    // Taking turns spreads any other load on the machine evenly.
    for _ in 0..options.starts {
        for (program, starts) in &mut contenders {
            starts.push(stage.initialize(program).await?.1);
        }
    }
    drop(turn);
    let mut figures = Vec::new();
    for (program, starts) in &contenders {
        let (writes_at_rest, usage) = stage
            .rest(program, Duration::from_secs(options.rest))
            .await?;
        figures.push(Figures {
            start_to_untainted: median(starts, |start| start.time),
            api_calls: median(starts, |start| start.api_calls),
            metadata_calls: median(starts, |start| start.metadata_calls),
            writes_at_rest,
            usage,
        });
    }
    let ours = figures.first().context("nothing was measured")?;
    let title = format!("The agent on Azure, median of {} starts", options.starts);
    let section = Section::new(title, rows(ours, figures.get(1)).into());
    session.report.add(section.charted("Agent", "azure"));
    Ok(())
}

fn median<T: Ord + Copy + Default>(starts: &[Start], figure: impl Fn(&Start) -> T) -> T {
    let mut figures: Vec<T> = starts.iter().map(figure).collect();
    figures.sort();
    figures.get(figures.len() / 2).copied().unwrap_or_default()
}

fn rows(ours: &Figures, upstream: Option<&Figures>) -> [Row; 6] {
    let row = |measure, unit, figure: fn(&Figures) -> f64, target| Row {
        measure,
        unit,
        ours: figure(ours),
        other: upstream.map(|upstream| (UPSTREAM, figure(upstream))),
        target,
    };
    [
        row(
            "Memory at rest, RSS",
            Unit::Bytes,
            |run| run.usage.rss as f64,
            Target::Part(4),
        ),
        row(
            "of which anonymous",
            Unit::Bytes,
            |run| run.usage.anonymous as f64,
            Target::Part(3),
        ),
        row(
            "Start to untainted",
            Unit::Milliseconds,
            |run| run.start_to_untainted.as_secs_f64() * 1000.0,
            Target::Part(3),
        ),
        row(
            "API server calls to initialise",
            Unit::Count,
            |run| run.api_calls as f64,
            Target::AtMost(4.0),
        ),
        row(
            "Metadata calls to initialise",
            Unit::Count,
            |run| run.metadata_calls as f64,
            Target::None,
        ),
        row(
            "At rest: API server writes",
            Unit::Count,
            |run| run.writes_at_rest as f64,
            Target::AtMost(0.0),
        ),
    ]
}

struct Stage {
    lab: Lab,
    metadata: MetadataServer,
    node_name: String,
}

impl Stage {
    /// A copy of `program` that is not in the page cache, as after a boot.
    ///
    /// The kernel maps cached pages around each one that is touched, and more of them for a file
    /// that was just written in large pieces. RSS would tell how the file got here.
    fn cold_copy(&self, program: &Path, name: &str) -> Result<PathBuf> {
        let path = self.lab.folder().join(name);
        std::fs::copy(program, &path)?;
        let copy = File::open(&path)?;
        copy.sync_all()?;
        fadvise(&copy, 0, None, Advice::DontNeed)?;
        Ok(path)
    }

    /// Registers the Node anew and times a start of the program, which is left running.
    async fn initialize(&self, program: &Program) -> Result<(Process, Start)> {
        let (nodes, name) = (self.lab.nodes(), &self.node_name);
        nodes
            .delete_collection(&Default::default(), &Default::default())
            .await?;
        let node = self
            .lab
            .create_node(NodeFixture::new(name).realistic())
            .await?;
        let version = node.resource_version().unwrap_or_default();
        let mut changes = std::pin::pin!(
            nodes
                .watch_metadata(&WatchParams::default(), &version)
                .await?
        );
        self.lab.reset_calls()?;
        self.metadata.server().log().reset();

        let process = program.spawn()?;
        let untainted = async {
            while let Some(change) = changes.try_next().await? {
                // The label comes in the write that lifts the taint, and is cheaper to watch for.
                if matches!(change, WatchEvent::Modified(node) if node.labels().contains_key(TYPE_LABEL))
                {
                    return Ok(process.started().elapsed());
                }
            }
            bail!("the watch ended");
        };
        let time = timeout(PATIENCE, untainted).await;
        let time =
            time.with_context(|| format!("the Node stayed tainted\n{}", process.log_tail()))??;
        sleep(SETTLE).await;
        ensure!(
            !has_taint(&nodes.get(name).await?, UNINITIALIZED_TAINT),
            "the Node is labelled but tainted"
        );
        let start = Start {
            time,
            api_calls: self.lab.calls()?.by(USER).count(),
            metadata_calls: self.metadata.server().log().calls().len(),
        };
        Ok((process, start))
    }

    /// The program's writes during a rest that follows initialisation, and its usage after it.
    async fn rest(&self, program: &Program, period: Duration) -> Result<(usize, Usage)> {
        let (process, _) = self.initialize(program).await?;
        self.lab.reset_calls()?;
        sleep(period).await;
        Ok((
            self.lab.calls()?.by(USER).writes().count(),
            process.usage()?,
        ))
    }
}
