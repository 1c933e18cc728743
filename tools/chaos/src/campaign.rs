//! Many seeds, each in a process of its own with no way out but loopback.

use std::{
    env, fs,
    num::NonZeroU32,
    ops::Range,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use kubemoor_lab::{Port, Process, Program, Scratch, Tools};
use kubemoor_sim::TRANSCRIPTS_VARIABLE;

use crate::{script::Script, stage::CREDENTIALS_VARIABLE};

/// Far longer than a run takes: it only keeps one that hangs from holding up the rest.
const LONGEST_RUN: Duration = Duration::from_secs(3000);

pub(crate) struct Campaign {
    pub(crate) seeds: Range<u64>,
    pub(crate) jobs: usize,
    /// The controller, if the runs are to use real parts.
    pub(crate) binary: Option<PathBuf>,
    pub(crate) extent: crate::script::Extent,
    pub(crate) logs: PathBuf,
}

impl Campaign {
    pub(crate) async fn run(&self) -> Result<()> {
        let mut program = Program::new(env::current_exe()?).quiet().arg("--play");
        program = program.args(self.extent.flags());
        if let Some(binary) = &self.binary {
            let tools = Tools::find_or_install().await?;
            let found = ["etcd", "kube-apiserver"].map(|name| tools.program(name));
            let path = env::var_os("PATH").unwrap_or_default();
            let folders = found
                .iter()
                .flatten()
                .filter_map(|tool| tool.parent())
                .map(Path::to_owned);
            let path = env::join_paths(folders.chain(env::split_paths(&path)))?;
            program = program.env("PATH", path).arg("--real").arg("--binary");
            program = program.arg(binary);
        }
        let runs = stream::iter(self.seeds.clone()).map(|seed| self.run_seed(&program, seed));
        let outcomes: Vec<_> = runs.buffer_unordered(self.jobs).try_collect().await?;

        let mut times: Vec<f64> = outcomes.iter().flatten().copied().collect();
        times.sort_by(f64::total_cmp);
        let sizes = self
            .seeds
            .clone()
            .map(|seed| Script::draw(seed, self.extent).size());
        let [nodes, services, faults] =
            sizes.fold([0; 3], |sum, size| [0, 1, 2].map(|at| sum[at] + size[at]));
        let (passed, all) = (times.len(), outcomes.len());
        println!(
            "{passed} of {all} seeds passed, with {nodes} machines, {services} Services and \
             {faults} faults."
        );
        if let (Some(median), Some(longest)) = (times.get(passed / 2), times.last()) {
            println!(
                "The last write came {median:.0} s after the faults stopped in the median run, and \
                 {longest:.0} s at most."
            );
        }
        ensure!(passed == all, "replay a failed seed with --seed N");
        Ok(())
    }

    /// Plays a week of churn on the first seed's clouds.
    pub(crate) async fn run_week(&self, rounds: NonZeroU32) -> Result<()> {
        let program = Program::new(env::current_exe()?).quiet();
        let program = program.args(["--play", &format!("--week={rounds}")]);
        let run = play(program, self.seeds.start).await?;
        let (said, log) = (run.stdout(), run.log());
        let path = self.keep_log(self.seeds.start, &log)?;
        println!("{said}  its log: {}", path.display());
        let last = log.lines().last().unwrap_or_default();
        ensure!(!said.is_empty(), "the week failed: {last}");
        Ok(())
    }

    /// The seconds until the last write, or `None` if the seed failed.
    async fn run_seed(&self, program: &Program, seed: u64) -> Result<Option<f64>> {
        let transcripts = env::var_os(TRANSCRIPTS_VARIABLE).unwrap_or_default();
        let run = play(program.clone().env(TRANSCRIPTS_VARIABLE, transcripts), seed).await?;
        let said = run.stdout();
        let seconds = said.trim().parse().ok();
        let clouds = Script::draw(seed, self.extent).providers.join(", ");
        if seconds.is_none() {
            let why = said.lines().next().unwrap_or("the run crashed or hung");
            println!("seed {seed} ({clouds}) FAILED: {why}");
        }
        if seconds.is_none() || self.seeds.clone().count() == 1 {
            println!("  its log: {}", self.keep_log(seed, &run.log())?.display());
        }
        Ok(seconds)
    }

    fn keep_log(&self, seed: u64, log: &str) -> Result<PathBuf> {
        let mut lines: Vec<_> = log.lines().collect();
        if self.binary.is_some() {
            // The controllers' lines come in blocks, and each begins with its time.
            lines.sort();
        }
        let path = self.logs.join(format!("seed-{seed}.log"));
        fs::create_dir_all(&self.logs)
            .and_then(|()| fs::write(&path, lines.join("\n") + "\n"))
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }
}

/// Runs a player of one seed until it ends or hangs.
async fn play(program: Program, seed: u64) -> Result<Process> {
    let (port, folder) = (Port::reserve()?, Scratch::new()?);
    let run = (program.arg(format!("--seed={seed}")))
        .env(CREDENTIALS_VARIABLE, port.url("http"))
        .env("SSL_CERT_FILE", folder.path().join("ca.pem"))
        .spawn()?;
    let _ = tokio::time::timeout(LONGEST_RUN, run.exited()).await;
    Ok(run)
}
