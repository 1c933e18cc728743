//! The seeded fault campaign: `cargo xtask chaos`.
//!
//! ```text
//! seed ─► script ─┬► users ─► API server ◄─► gateway ◄─► two controllers ◄─► simulated clouds
//!                 │               └──────────► checker ◄─────────────────────────────┘
//!                 ├► truth ───────────────────────┘
//!                 └► saboteur and trials ─► every part
//! ```

mod campaign;
mod check;
mod gateway;
mod journal;
mod lenient;
mod run;
mod saboteur;
mod script;
mod stage;
mod stand_in;
mod trials;
mod truth;
mod users;
mod violation;
mod week;

use std::{
    env,
    num::{NonZeroU32, NonZeroUsize},
    path::PathBuf,
    thread,
};

use anyhow::Result;
use clap::Parser;

use self::campaign::Campaign;

/// Plays seeded scripts of changes and faults against two controllers, and checks the safety rules.
#[derive(Parser)]
#[command(bin_name = "cargo xtask chaos")]
struct Options {
    /// The first seed
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// How many seeds to play
    #[arg(long, value_name = "N", default_value_t = 1)]
    seeds: u64,
    /// Use the real binary and API server, in real time
    #[arg(long)]
    real: bool,
    /// The binary for --real [default: the one beside this program]
    #[arg(long, value_name = "PATH", requires = "real")]
    binary: Option<PathBuf>,
    #[command(flatten)]
    extent: script::Extent,
    /// Instead of faults, play a week with N steps of churn a day on each cloud, and watch the heap
    #[arg(long, value_name = "N", conflicts_with_all = ["real", "seeds"])]
    week: Option<NonZeroU32>,
    /// How many seeds to play at once [default: one for each core; with --real, four]
    #[arg(long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// Where the logs of failed seeds go, and that of a single seed [default: beside this program]
    #[arg(long, value_name = "DIR")]
    logs: Option<PathBuf>,
    /// Play the seed in this process, whose environment a campaign has prepared
    #[arg(long, hide = true)]
    play: bool,
}

fn main() -> Result<()> {
    let (options, program) = (Options::parse(), env::current_exe()?);
    let beside = |name| program.with_file_name(name);
    let binary = (options.binary).or(options.real.then(|| beside("kubemoor")));
    if let Some(rounds) = options.week.filter(|_| options.play) {
        let days = week::play(options.seed, rounds)?;
        println!("The heap is level. Its least size on each day, in bytes: {days:?}");
        return Ok(());
    }
    if options.play {
        match run::play(options.seed, options.extent, binary.as_deref()) {
            Ok(took) => println!("{}", took.as_secs_f64()),
            Err(error) => println!("{error:#}"),
        }
        return Ok(());
    }
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let usual = if options.real { 4 * cores } else { cores };
    let campaign = Campaign {
        seeds: options.seed..options.seed.saturating_add(options.seeds),
        jobs: options.jobs.map_or(usual, usize::from),
        binary,
        extent: options.extent,
        logs: options.logs.unwrap_or_else(|| beside("chaos")),
    };
    let runtime = tokio::runtime::Runtime::new()?;
    match options.week {
        Some(rounds) => runtime.block_on(campaign.run_week(rounds)),
        None => runtime.block_on(campaign.run()),
    }
}
