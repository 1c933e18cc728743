//! Python environments in the cache.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tokio::process::Command;

use super::{Cache, on_path, run_installer};

const SUITABLE: &str = "import sys, venv, ensurepip; sys.exit(sys.version_info < (3, 10))";

/// A Python environment.
pub struct Python(PathBuf);

impl Python {
    /// The cache's environment `entry`, which `fill` is first asked to set up unless that was done.
    /// Without Python 3.10 or later and its venv module, the answer is `None`.
    pub async fn find_or_install(
        entry: &str,
        fill: impl AsyncFnOnce(&Self) -> Result<()>,
    ) -> Result<Option<Self>> {
        let cache = Cache::of_user()?;
        if let Some(venv) = cache.get(entry) {
            return Ok(Some(Self(venv)));
        }
        let Some(python) = suitable_python().await else {
            return Ok(None);
        };
        let installed = cache.get_or_install(entry, async |venv| {
            eprintln!("Installing {entry} into {}", venv.display());
            run_installer(Command::new(python).args(["-m", "venv"]).arg(venv)).await?;
            fill(&Self(venv.to_owned())).await
        });
        let venv = (installed.await).with_context(|| format!("cannot install {entry}"))?;
        Ok(Some(Self(venv)))
    }

    /// Its folder.
    pub fn prefix(&self) -> &Path {
        &self.0
    }

    /// Its interpreter.
    pub fn interpreter(&self) -> PathBuf {
        self.0.join("bin/python")
    }

    /// Runs its pip.
    pub async fn pip(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<()> {
        let mut pip = Command::new(self.interpreter());
        pip.args(["-m", "pip", "--disable-pip-version-check"]);
        run_installer(pip.args(args)).await
    }
}

async fn suitable_python() -> Option<PathBuf> {
    let python = on_path("python3")?;
    let check = Command::new(&python).args(["-c", SUITABLE]).output().await;
    check.ok()?.status.success().then_some(python)
}
