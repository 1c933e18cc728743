//! `bench all`: every benchmark in one run, then tables and a chart.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::{Args, Command, FromArgMatches};
use tokio::time::sleep;

use super::session::Session;
use super::{chart, churn, node, nodes, routes, services};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Write a chart of the ratios to upstream here, as SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Stop after this many minutes, and report what has ended
    #[arg(long, value_name = "MINUTES", default_value_t = 32)]
    deadline: u16,
    /// Use tiny sizes, to see that everything runs
    #[arg(long)]
    quick: bool,
}

pub(super) async fn run(session: &Session, options: &Options) -> Result<()> {
    // The timeouts keep one slow run from taking the time of the rest.
    let agent = options.part("", "--starts=1 --rest=1")?;
    let churn = options.part("", "--minutes=1")?;
    let services = options.part(
        "--turn-timeout=180",
        "--services=2 --large=4 --crowd=2 --write-time=50 --timeout=60",
    )?;
    let routes = options.part("--timeout=150", "--nodes=2 --large=4 --timeout=90")?;
    let nodes = options.part("--timeout=120", "--nodes=2,4 --refresh=1 --timeout=60")?;
    // Each asks for all its turns at once, so this is their order. The longest waits start early,
    // and are over by the time of the runs that need every core.
    let parts = async {
        futures::try_join!(
            node::run(session, &agent),
            churn::run(session, &churn),
            services::run(session, &services),
            routes::run(session, &routes),
            nodes::run(session, &nodes),
        )
    };
    let ended = tokio::select! {
        ended = Box::pin(parts) => ended.map(drop),
        () = sleep(Duration::from_secs(60) * options.deadline.into()) => Err(anyhow!("the deadline passed")),
        _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
    };
    session.report.progress("The end");
    println!("\n## Results\n\n{}", session.report.markdown());
    if let Some(path) = &options.chart {
        std::fs::write(path, chart::draw(&session.report.sections()))
            .with_context(|| format!("--chart {}", path.display()))?;
    }
    ended
}

impl Options {
    /// A benchmark's defaults, but for these flags.
    fn part<T: Args + FromArgMatches>(&self, full: &str, quick: &str) -> Result<T> {
        let flags = if self.quick { quick } else { full };
        let grammar = T::augment_args(Command::new("part").no_binary_name(true));
        let matches = grammar.try_get_matches_from(flags.split_whitespace())?;
        Ok(T::from_arg_matches(&matches)?)
    }
}
