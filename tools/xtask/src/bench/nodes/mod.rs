//! `bench nodes`: the floor, kubemoor and upstream, each on a new cluster and a new cloud.

mod rows;
mod stage;

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::join_all;
use kubemoor_lab::Program;
use kubemoor_sim::PROVIDERS;

use self::stage::{Joined, Rest, Stage};
use super::report::Section;
use super::row::{TUNED, UPSTREAM};
use super::session::{Session, Turn};

const UPSTREAM_TUNING: [&str; 3] = [
    "--concurrent-node-syncs=50",
    "--kube-api-qps=1000",
    "--kube-api-burst=2000",
];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The clouds
    #[arg(long, value_delimiter = ',', value_parser = PROVIDERS, default_values = PROVIDERS)]
    cloud: Vec<String>,
    /// How many Nodes join
    #[arg(long, value_delimiter = ',', default_values = ["500", "5000"], value_parser = clap::value_parser!(u16).range(1..))]
    nodes: Vec<u16>,
    /// Register the Nodes with their provider IDs, as after `kubemoor kubelet`
    #[arg(long)]
    with_provider_ids: bool,
    /// The refresh period at rest, in seconds; 0 leaves that part out
    #[arg(long, value_name = "SECONDS", default_value_t = 10)]
    refresh: u64,
    /// Stop waiting for a join after this many seconds
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    timeout: u64,
}

/// One cloud at one size.
struct Trial<'a> {
    session: &'a Session,
    options: &'a Options,
    provider: &'a str,
    size: usize,
}

/// What a trial measured. Only kubemoor's join must be there.
struct Figures {
    size: usize,
    ours: Joined,
    rest: Option<Rest>,
    floor: Option<Duration>,
    default: Option<Joined>,
    tuned: Option<Joined>,
}

pub(super) async fn run(session: &Session, options: &Options) -> Result<()> {
    let clouds = options.cloud.iter();
    join_all(clouds.map(|provider| on_cloud(session, options, provider))).await;
    Ok(())
}

async fn on_cloud(session: &Session, options: &Options, provider: &str) {
    let trials = options.nodes.iter().map(|&size| Trial {
        session,
        options,
        provider,
        size: size.into(),
    });
    let measured = join_all(trials.map(Trial::measure)).await;
    let mut measured: Vec<_> = measured.into_iter().flatten().collect();
    measured.sort_by_key(|figures| figures.size);
    if let [small, .., large] = &measured[..] {
        let title = format!("From {} to {} Nodes on {provider}", small.size, large.size);
        let section = Section::new(title, rows::growth(small, large));
        session.report.add(section);
    }
}

impl Trial<'_> {
    async fn measure(self) -> Option<Figures> {
        let session = self.session;
        let topic = format!("{} Nodes", self.size);
        let title = format!("{topic} on {}", self.provider);
        let name = |contender| format!("{title}: {contender}");
        let peer = session.peers.controller(self.provider).map(Program::new);
        let upstream = async |contender, program: Option<Program>| {
            let program = program?;
            let run = async |turn| self.upstream(program, turn, contender == UPSTREAM).await;
            session.attempt(&name(contender), run).await
        };
        let (floor, ours) = (name("the floor"), name("kubemoor"));
        let (default, floor, ours, tuned) = futures::join!(
            upstream(UPSTREAM, peer.clone().filter(|_| self.is_smallest())),
            session.attempt(&floor, async |_turn| self.stage().await?.floor().await),
            session.attempt(&ours, async |_turn| self.kubemoor().await),
            upstream(TUNED, peer.clone().map(|peer| peer.args(UPSTREAM_TUNING))),
        );
        let (ours, rest) = ours?;
        let figures = Figures {
            size: self.size,
            ours,
            rest,
            floor,
            default,
            tuned,
        };
        let mut section = Section::new(title, rows::comparison(self.provider, &figures));
        section.notes = rows::notes(&figures);
        if self.is_largest() {
            section = section.charted(&topic, self.provider);
        }
        session.report.add(section);
        Some(figures)
    }

    fn is_smallest(&self) -> bool {
        (self.options.nodes.iter()).all(|&other| self.size <= other.into())
    }

    fn is_largest(&self) -> bool {
        (self.options.nodes.iter()).all(|&other| self.size >= other.into())
    }

    async fn stage(&self) -> Result<Stage<'_>> {
        Stage::new(self.options, self.provider, self.size).await
    }

    async fn kubemoor(&self) -> Result<(Joined, Option<Rest>)> {
        let stage = self.stage().await?;
        let program = Program::new(&self.session.ours).arg("controller");
        stage.cloud.set_quotas(true);
        let controller = stage.start(program.clone()).await?;
        let (joined, machines) = stage.measure(controller).await?;
        let initialized = joined.initialized;
        ensure!(
            initialized == self.size,
            "only {initialized} Nodes were initialised in time"
        );
        let mut rest = None;
        if self.options.refresh > 0 && self.is_largest() {
            rest = Some(stage.rest(program, &machines).await?);
        }
        Ok((joined, rest))
    }

    /// With no quotas: under them its time would be the quota's, and its retries would count as reads.
    async fn upstream(
        &self,
        program: Program,
        turn: Turn<'_>,
        mostly_waits: bool,
    ) -> Result<Joined> {
        let stage = self.stage().await?;
        let controller = stage.start(program).await?;
        let _turn = (!mostly_waits).then_some(turn);
        Ok(stage.measure(controller).await?.0)
    }
}
