//! A running child program.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::{Child, ExitStatus, Stdio};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};

use crate::watchdog::Watchdog;
use crate::{Port, Program, Scratch, Usage, eventually};

const TAIL_LINES: usize = 60;

/// A child whose output is captured. Dropping it kills it and all that it started.
#[derive(Debug)]
pub struct Process {
    name: String,
    pid: u32,
    started: Instant,
    quiet: bool,
    child: Mutex<Child>,
    _watchdog: Watchdog,
    _closed: Port,
    home: Scratch,
}

/// How a program ended.
#[derive(Clone, Debug)]
pub struct Output {
    /// The exit code, or `None` if a signal ended it.
    pub code: Option<i32>,
    /// All that it wrote to stdout.
    pub stdout: String,
    /// All that it wrote to stderr.
    pub stderr: String,
}

impl Process {
    pub(crate) fn start(program: &Program) -> Result<Self> {
        let (home, closed, watchdog) = (
            Scratch::new()?,
            Port::reserve()?,
            Watchdog::for_processes()?,
        );
        let started = Instant::now();
        let child = program
            .command(home.path(), &closed)
            .stdin(Stdio::null())
            .stdout(File::create(home.path().join("stdout"))?)
            .stderr(File::create(home.path().join("stderr"))?)
            .process_group(watchdog.group().as_raw_pid())
            .spawn()
            .with_context(|| format!("cannot start {}", program.path.display()))?;
        Ok(Self {
            name: program
                .path
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into(),
            pid: child.id(),
            started,
            quiet: program.quiet,
            child: Mutex::new(child),
            _watchdog: watchdog,
            _closed: closed,
            home,
        })
    }

    /// The moment just before it was started.
    pub fn started(&self) -> Instant {
        self.started
    }

    /// What it has written to stderr so far.
    pub fn log(&self) -> String {
        self.captured("stderr")
    }

    /// What it has written to stdout so far.
    pub fn stdout(&self) -> String {
        self.captured("stdout")
    }

    /// Waits for a line on stderr that contains `text`, and returns it. Fails if the program exits
    /// without one.
    pub async fn wait_for_log(&self, text: &str) -> Result<String> {
        self.wait_for(&format!("{text:?} in the log"), async || {
            let log = self.log();
            let line = log.lines().find(|line| line.contains(text));
            Ok(line.context("no line has it")?.to_owned())
        })
        .await
    }

    /// [`eventually`], but fails at once if the program exits first, and shows its log.
    pub async fn wait_for<T>(
        &self,
        what: &str,
        mut probe: impl AsyncFnMut() -> Result<T>,
    ) -> Result<T> {
        let outcome = eventually(what, async || {
            let running = self.ensure_running();
            match (probe().await, running) {
                (Ok(found), _) => Ok(Ok(found)),
                (Err(_), Err(exited)) => Ok(Err(exited)),
                (Err(not_yet), Ok(())) => Err(not_yet),
            }
        })
        .await;
        outcome
            .with_context(|| self.log_tail())?
            .with_context(|| format!("while waiting for {what}"))
    }

    /// Fails, with the log's end, if the program has exited.
    pub fn ensure_running(&self) -> Result<()> {
        match self.status()? {
            Some(status) => bail!("{} ended ({status})\n{}", self.name, self.log_tail()),
            None => Ok(()),
        }
    }

    /// Waits, however long, for a program that should keep running to exit, and says how it did.
    pub async fn exited(&self) -> anyhow::Error {
        loop {
            if let Err(exit) = self.ensure_running() {
                return exit;
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    /// Sends a signal, such as `Signal::STOP` or `Signal::CONT`.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        // Held throughout, so that the child is not reaped and its number given to another.
        let mut child = self.child.lock().unwrap_or_else(PoisonError::into_inner);
        ensure!(
            child.try_wait()?.is_none(),
            "{} has already ended\n{}",
            self.name,
            self.log_tail()
        );
        Ok(kill_process(Pid::from_child(&child), signal)?)
    }

    /// Sends SIGTERM and waits for the program's end.
    pub async fn terminate(&self) -> Result<Output> {
        self.signal(Signal::TERM)?;
        self.wait().await
    }

    /// Waits for the program's end.
    pub async fn wait(&self) -> Result<Output> {
        let what = format!("{} to exit", self.name);
        let status = eventually(&what, async || self.status()?.context("it still runs")).await?;
        Ok(Output {
            code: status.code(),
            stdout: self.stdout(),
            stderr: self.log(),
        })
    }

    /// Its memory and CPU time. Linux only.
    pub fn usage(&self) -> Result<Usage> {
        self.ensure_running()?;
        Usage::of(self.pid)
    }

    fn status(&self) -> Result<Option<ExitStatus>> {
        Ok(self
            .child
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .try_wait()?)
    }

    fn captured(&self, stream: &str) -> String {
        let bytes = std::fs::read(self.home.path().join(stream)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The last lines of its log, under a heading.
    pub fn log_tail(&self) -> String {
        let log = self.log();
        let skipped = log.lines().count().saturating_sub(TAIL_LINES);
        let tail: Vec<_> = log.lines().skip(skipped).collect();
        format!(
            "--- the end of {}'s log ---\n{}",
            self.name,
            tail.join("\n")
        )
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let child = self.child.get_mut().unwrap_or_else(PoisonError::into_inner);
        let _ = child.kill();
        let _ = child.wait();
        if !self.quiet {
            eprintln!("{}", self.log_tail());
        }
    }
}
