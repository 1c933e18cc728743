//! Makes the runs that still lack samples: first those that can share the machine, then the others.

use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use futures::{FutureExt, StreamExt, stream};
use k8s_openapi::jiff::Timestamp;

use crate::peers::Peers;
use crate::plan::{Contender, Load, Run, Work};
use crate::results::{Figures, Results};
use crate::work;

/// Work of a few milliseconds is noisy and cheap, so it gets this many times the samples.
const MORE_OF_SMALL_WORK: usize = 3;

pub(crate) struct Session<'a> {
    pub(crate) ours: PathBuf,
    pub(crate) peers: Peers,
    pub(crate) results: &'a Results,
    pub(crate) samples: usize,
    pub(crate) timeout: Duration,
    pub(crate) quick: bool,
}

/// One run in the making.
pub(crate) struct Trial<'a> {
    pub(crate) session: &'a Session<'a>,
    pub(crate) run: &'a Run,
    /// The contender's program. The floor has none, and gets kubemoor's.
    pub(crate) program: &'a Path,
}

impl Session<'_> {
    /// A run that fails costs no other its figures.
    pub(crate) async fn perform(&self, plan: Vec<(Run, Load)>, jobs: usize) -> Result<()> {
        let (mut shared, mut alone) = (Vec::new(), Vec::new());
        for (run, load) in &plan {
            let Some(program) = self.program(run) else {
                continue;
            };
            let lacking = self.results.count(run)..self.wanted(run);
            let stages = match run.work.keeps_its_stage() {
                true => 1,
                false => lacking.len(),
            };
            let trials = lacking.take(stages).map(|round| (round, run, program));
            match load {
                Load::Shared => shared.extend(trials),
                Load::Alone => alone.extend(trials),
            }
        }
        // Taking turns spreads a slow spell of the machine over all contenders.
        alone.sort_by_key(|(round, ..)| *round);
        let attempt = |(_, run, program)| {
            Box::pin(self.attempt(Trial {
                session: self,
                run,
                program,
            }))
        };
        let shared = stream::iter(shared).map(attempt).buffer_unordered(jobs);
        let outcomes = shared.chain(stream::iter(alone).then(attempt));
        let failures: Vec<_> = outcomes.filter_map(async |it| it.err()).collect().await;
        ensure!(failures.is_empty(), "failed: {}", failures.join("; "));
        Ok(())
    }

    /// The error is the run's name.
    async fn attempt(&self, trial: Trial<'_>) -> Result<(), String> {
        trial.tell("begins");
        let outcome = AssertUnwindSafe(work::measure(&trial)).catch_unwind().await;
        let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("the benchmark panicked")));
        outcome.map_err(|error| {
            trial.tell(&format!("FAILED: {error:#}"));
            trial.run.to_string()
        })
    }

    /// `None` if the run needs one of upstream's programs that was not given.
    fn program(&self, run: &Run) -> Option<&Path> {
        match (run.contender, run.work) {
            (Contender::Kubemoor | Contender::Floor, _) => Some(&self.ours),
            (_, Work::AgentStart | Work::AgentRest) => self.peers.node_manager(),
            (_, Work::Credentials) => self.peers.plugin(&run.cloud),
            _ => self.peers.controller(&run.cloud),
        }
    }

    fn wanted(&self, run: &Run) -> usize {
        match run.work {
            Work::Churn => 1,
            Work::LoneNode | Work::Change | Work::AgentStart | Work::Credentials => {
                self.samples * MORE_OF_SMALL_WORK
            }
            _ => self.samples,
        }
    }
}

impl Trial<'_> {
    pub(crate) fn is_upstream(&self) -> bool {
        self.run.contender == Contender::Upstream
    }

    pub(crate) fn lacks_samples(&self) -> bool {
        self.session.results.count(self.run) < self.session.wanted(self.run)
    }

    /// `full`, or a small part of it under `--quick`.
    pub(crate) fn rest(&self, full: Duration) -> Duration {
        if self.session.quick { full / 10 } else { full }
    }

    pub(crate) fn save(&self, figures: Figures) -> Result<()> {
        self.tell("has a sample");
        self.session.results.add(self.run.clone(), figures)
    }

    pub(crate) fn tell(&self, news: &str) {
        eprintln!("{} [{}] {news}", Timestamp::now().strftime("%T"), self.run);
    }
}
