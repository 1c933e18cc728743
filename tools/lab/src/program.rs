//! A child program's command line and environment.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::{Output, Port, Process};

/// A program to run apart from the user's cluster, cloud accounts and metadata service.
///
/// It inherits only `PATH`, and gets an empty home. Each SDK's endpoint variable, and the proxy for
/// everything but loopback, name a closed loopback port until the caller says otherwise.
#[derive(Clone, Debug)]
pub struct Program {
    pub(crate) path: PathBuf,
    pub(crate) quiet: bool,
    args: Vec<OsString>,
    env: BTreeMap<OsString, Option<OsString>>,
}

impl Program {
    /// The program at this path.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            quiet: false,
            args: Vec::new(),
            env: BTreeMap::new(),
        }
    }

    /// Adds an argument.
    pub fn arg(self, arg: impl AsRef<OsStr>) -> Self {
        self.args([arg])
    }

    /// Adds arguments.
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.args
            .extend(args.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    /// Sets a variable.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.env
            .insert(name.as_ref().into(), Some(value.as_ref().into()));
        self
    }

    /// Sets variables.
    pub fn envs(
        self,
        pairs: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> Self {
        pairs
            .into_iter()
            .fold(self, |program, (name, value)| program.env(name, value))
    }

    /// Leaves out one of the default variables.
    pub fn env_remove(mut self, name: &str) -> Self {
        self.env.insert(name.into(), None);
        self
    }

    /// Does not print the log's end when the process is dropped. A test wants it printed, since
    /// the harness shows that only on failure.
    pub fn quiet(mut self) -> Self {
        self.quiet = true;
        self
    }

    /// Starts the program.
    pub fn spawn(&self) -> Result<Process> {
        Process::start(self)
    }

    /// Runs the program to its end.
    pub async fn output(&self) -> Result<Output> {
        self.spawn()?.wait().await
    }

    pub(crate) fn command(&self, home: &Path, closed: &Port) -> Command {
        let mut command = Command::new(&self.path);
        command
            .args(&self.args)
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap_or_default())
            .env("HOME", home)
            .env("TMPDIR", home)
            .env("AWS_EC2_METADATA_SERVICE_ENDPOINT", closed.url("http"))
            .env("AWS_ENDPOINT_URL", closed.url("http"))
            .env("AZURE_AUTHORITY_HOST", closed.url("https"))
            .env(
                "GCE_METADATA_HOST",
                format!("127.0.0.1:{}", closed.number()),
            )
            .env("HTTP_PROXY", closed.url("http"))
            .env("HTTPS_PROXY", closed.url("http"))
            .env("NO_PROXY", "127.0.0.1,localhost,::1");
        for (name, value) in &self.env {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command
    }
}
