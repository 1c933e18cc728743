//! `bench services`: kubemoor and upstream build load balancers, each on a new cluster and cloud.
//!
//! Runs that spend minutes waiting for the cloud go on beside the others, which take turns.

mod rows;
mod stage;

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::join_all;
use kubemoor_lab::Program;
use kubemoor_sim::PROVIDERS;
use tokio::time::sleep;

use self::rows::Results;
use self::stage::{Batch, Calls, Stage};
use super::session::{Session, Turn};

const UPSTREAM_TUNING: [&str; 3] = [
    "--concurrent-service-syncs=50",
    "--kube-api-qps=1000",
    "--kube-api-burst=2000",
];
/// Time for work that trails a start or the last address, such as Events.
const SETTLE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The clouds
    #[arg(long, value_delimiter = ',', value_parser = PROVIDERS, default_values = PROVIDERS)]
    cloud: Vec<String>,
    /// The runs, where the cloud has them
    #[arg(long, value_delimiter = ',', default_values = ["kubemoor", "quotas", "newcomer", "upstream", "tuned", "large"])]
    runs: Vec<Run>,
    /// How many Services are created at once
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..))]
    services: u16,
    /// How many are created in the large run
    #[arg(long, value_name = "SERVICES", default_value_t = 1000, value_parser = clap::value_parser!(u16).range(1..))]
    large: u16,
    /// How many Services the newcomer finds
    #[arg(long, default_value_t = 500, value_parser = clap::value_parser!(u16).range(1..))]
    crowd: u16,
    /// How long each cloud write takes
    #[arg(long, value_name = "MILLISECONDS", default_value_t = 1000)]
    write_time: u64,
    /// Stop waiting for a run's addresses after this many seconds
    #[arg(long, value_name = "SECONDS", default_value_t = 520)]
    timeout: u64,
    /// The same for the runs that take turns, if they should get less
    #[arg(long, value_name = "SECONDS")]
    turn_timeout: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Run {
    /// kubemoor with no cloud quotas, then restarted
    Kubemoor,
    /// kubemoor under the documented quotas (AWS and GCE)
    Quotas,
    /// One more Service, just as kubemoor restarts over a crowd (Azure)
    Newcomer,
    /// Upstream with its defaults; on Azure, then restarted
    Upstream,
    /// Upstream with 50 workers, then restarted (AWS and GCE)
    Tuned,
    /// kubemoor with many more Services, and no quotas or caps
    Large,
}

/// What one run measured.
struct Figures {
    batch: Batch,
    restart: Option<Calls>,
}

/// One run on one cloud.
struct Trial<'a> {
    options: &'a Options,
    provider: &'a str,
    run: Run,
    program: Program,
}

pub(super) async fn run(session: &Session, options: &Options) -> Result<()> {
    let mut trials = Vec::new();
    for provider in &options.cloud {
        let peer = session.peers.controller(provider);
        for &run in &options.runs {
            let program = program(run, provider, &session.ours, peer);
            trials.extend(program.map(|program| Trial {
                options,
                provider,
                run,
                program,
            }));
        }
    }
    ensure!(
        !trials.is_empty(),
        "none of these runs applies; upstream's need --peer"
    );
    trials.sort_by_key(|trial| !trial.mostly_waits());
    let attempts = trials.iter().map(async |trial| {
        let measure = async |turn| trial.measure(turn).await;
        session.attempt(&trial.name(), measure).await
    });
    let outcomes = join_all(attempts).await;

    for provider in &options.cloud {
        let here = trials
            .iter()
            .zip(&outcomes)
            .filter(|(trial, _)| trial.provider == provider);
        let figures = here.filter_map(|(trial, outcome)| Some((trial.run, outcome.as_ref()?)));
        let results = Results {
            options,
            provider,
            figures: figures.collect(),
        };
        session.report.add(results.section());
    }
    Ok(())
}

/// `None` if this cloud has no such run.
fn program(run: Run, provider: &str, ours: &Path, peer: Option<&Path>) -> Option<Program> {
    match (run, provider == "azure") {
        (Run::Kubemoor | Run::Large, _) | (Run::Quotas, false) | (Run::Newcomer, true) => {
            Some(Program::new(ours).arg("controller"))
        }
        (Run::Upstream, _) => peer.map(Program::new),
        (Run::Tuned, false) => Some(Program::new(peer?).args(UPSTREAM_TUNING)),
        // Azure's program refuses more than one worker.
        (Run::Quotas | Run::Tuned, true) | (Run::Newcomer, false) => None,
    }
}

impl Run {
    fn is_upstream(self) -> bool {
        matches!(self, Self::Upstream | Self::Tuned)
    }
}

impl Options {
    /// How many Services `run` is timed on.
    fn size_of(&self, run: Run) -> usize {
        match run {
            Run::Large => self.large.into(),
            Run::Newcomer => 1,
            _ => self.services.into(),
        }
    }

    /// The least time that the quotas allow. Only one binds at these sizes: AWS lets a region
    /// create 10 balancers at once, and then one every 5 s.
    fn quota_floor(&self, provider: &str) -> Duration {
        match provider {
            "aws" => Duration::from_secs(5) * self.services.saturating_sub(10).into(),
            _ => Duration::ZERO,
        }
    }
}

impl Trial<'_> {
    fn name(&self) -> String {
        let run = format!("{:?}", self.run).to_lowercase();
        format!("Services on {}: {run}", self.provider)
    }

    fn mostly_waits(&self) -> bool {
        match self.run {
            Run::Upstream => true,
            Run::Quotas => !self.options.quota_floor(self.provider).is_zero(),
            // It polls at most five operations a second, whatever its flags.
            Run::Tuned => self.provider == "gce",
            Run::Kubemoor | Run::Newcomer | Run::Large => false,
        }
    }

    async fn measure(&self, turn: Turn<'_>) -> Result<Figures> {
        let stage = Stage::new(self.provider, self.program.clone()).await?;
        let mut controller = stage.start().await?;
        sleep(SETTLE).await;
        let turn = (!self.mostly_waits()).then_some(turn);

        let shorter = self.options.turn_timeout.filter(|_| turn.is_some());
        let cap = Duration::from_secs(shorter.unwrap_or(self.options.timeout));
        let mut numbers = 0..self.options.size_of(self.run);
        if self.run == Run::Newcomer {
            let crowd = usize::from(self.options.crowd);
            let served = stage.serve(&controller, 0..crowd, cap).await?.served;
            ensure!(served == crowd, "only {served} of the crowd got an address");
            controller.terminate().await?;
            controller = stage.start().await?;
            stage.first_read(&controller).await?;
            numbers = crowd..crowd + 1;
        }
        stage.cloud.set_quotas(self.run == Run::Quotas);
        let write_time = Duration::from_millis(self.options.write_time);
        stage.cloud.server().set_latency(Duration::ZERO, write_time);
        let batch = stage.serve(&controller, numbers.clone(), cap).await?;
        sleep(SETTLE).await;
        controller.terminate().await?;
        stage.verify().await?;

        let restarts = match self.run {
            Run::Kubemoor | Run::Tuned => true,
            Run::Upstream => self.provider == "azure",
            Run::Quotas | Run::Newcomer | Run::Large => false,
        };
        let mut restart = None;
        if restarts && batch.served == numbers.len() {
            // Only calls are counted.
            stage
                .cloud
                .server()
                .set_latency(Duration::ZERO, Duration::ZERO);
            restart = Some(stage.restart().await?);
        }
        Ok(Figures { batch, restart })
    }
}
