//! What the runs of one command share: the programs, the machine and the report.

use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use futures::FutureExt;
use tokio::sync::{Mutex, MutexGuard};

use super::peers::Peers;
use super::report::Report;
use crate::cargo;

#[derive(clap::Args)]
pub(super) struct Programs {
    /// Upstream's program, or a folder of them; may be repeated
    #[arg(long, value_name = "PATH")]
    peer: Vec<PathBuf>,
    /// Measure this kubemoor instead of building the release binary
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
}

pub(super) struct Session {
    pub(super) ours: PathBuf,
    pub(super) peers: Peers,
    pub(super) report: Report,
    turns: Mutex<()>,
}

/// The right to load the machine. A run that mostly waits gives it up once it is set up.
pub(super) type Turn<'a> = MutexGuard<'a, ()>;

impl Session {
    pub(super) fn new(programs: &Programs) -> Result<Self> {
        let peers = Peers::find(&programs.peer)?;
        let ours = match &programs.binary {
            Some(path) => existing(path)?,
            None => cargo::release_binary()?,
        };
        Ok(Self {
            ours,
            peers,
            report: Report::new(),
            turns: Mutex::default(),
        })
    }

    /// Waits for the turn of the run `name`, and makes it. Turns go in order of asking.
    ///
    /// A failure goes to the report, and costs no other run its figures.
    pub(super) async fn attempt<'a, T>(
        &'a self,
        name: &str,
        run: impl AsyncFnOnce(Turn<'a>) -> Result<T>,
    ) -> Option<T> {
        let turn = self.turns.lock().await;
        self.report.progress(name);
        let outcome = AssertUnwindSafe(run(turn)).catch_unwind().await;
        let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("the benchmark panicked")));
        outcome.map_err(|error| self.report.fail(name, &error)).ok()
    }
}

fn existing(path: &Path) -> Result<PathBuf> {
    anyhow::ensure!(path.is_file(), "--binary {} is no file", path.display());
    Ok(std::path::absolute(path)?)
}
