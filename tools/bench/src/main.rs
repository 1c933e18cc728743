//! The benchmarks: `cargo xtask bench`. docs/development/benchmarks.md describes the methods.
//!
//! ```text
//! plan ─► session ─► work on a stage ─► a file of samples ─► medians, targets and a chart
//! ```

mod floor;
mod kubelets;
mod meter;
mod peers;
mod plan;
mod report;
mod results;
mod session;
mod stage;
mod work;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use self::peers::Peers;
use self::results::Results;
use self::session::Session;

/// Measures kubemoor and, if given, upstream's programs. Prints the medians beside their targets.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    #[command(flatten)]
    choice: plan::Choice,
    /// Measure this kubemoor instead of building the release binary
    #[arg(long, value_name = "PATH", required_unless_present = "report_only")]
    binary: Option<PathBuf>,
    /// Upstream's program, or a folder of them; may be repeated
    #[arg(long, value_name = "PATH")]
    peer: Vec<PathBuf>,
    /// How many samples each figure is the median of
    #[arg(long, value_name = "N", default_value = "3")]
    runs: NonZeroUsize,
    /// Add each sample to this file as it comes, and skip the runs that it already has
    #[arg(long, value_name = "FILE")]
    results: Option<PathBuf>,
    /// How many of the runs that mostly wait go side by side
    #[arg(long, value_name = "N", default_value = "12")]
    jobs: NonZeroUsize,
    /// Stop waiting for one piece of work after this many seconds
    #[arg(long, value_name = "SECONDS", default_value_t = 900)]
    timeout: u64,
    /// Run nothing, and report what --results has
    #[arg(long, requires = "results")]
    report_only: bool,
    /// Write a chart of the ratios to upstream here, as SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    let results = Results::open(options.results.as_deref())?;
    let mut outcome = Ok(());
    if let Some(binary) = options.binary.as_ref().filter(|_| !options.report_only) {
        ensure!(
            cfg!(target_os = "linux"),
            "the benchmarks read /proc, so they need Linux"
        );
        ensure!(binary.is_file(), "--binary {} is no file", binary.display());
        let session = Session {
            ours: std::path::absolute(binary)?,
            peers: Peers::find(&options.peer)?,
            results: &results,
            samples: options.runs.get(),
            timeout: Duration::from_secs(options.timeout),
            quick: options.choice.quick,
        };
        outcome = tokio::select! {
            outcome = session.perform(options.choice.runs(), options.jobs.get()) => outcome,
            _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
        };
    }
    print!("{}", report::markdown(&results));
    if let Some(path) = &options.chart {
        std::fs::write(path, report::chart(&results))
            .with_context(|| format!("--chart {}", path.display()))?;
    }
    outcome
}
