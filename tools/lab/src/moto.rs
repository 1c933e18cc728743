//! moto, an AWS emulator written by others: a second opinion on our wire format.

use std::path::PathBuf;

use anyhow::{Context, Result};
use tokio::net::TcpStream;
use tokio::process::Command;

use crate::tools::{Cache, on_path, run_installer};
use crate::{Port, Process, Program, Tools};

const VERSION: &str = "5.2.7";
const SUITABLE_PYTHON: &str = "import sys, venv, ensurepip; sys.exit(sys.version_info < (3, 10))";

/// A running moto server with no resources but its defaults. It accepts any credentials.
pub struct Moto {
    _process: Process,
    port: Port,
}

impl Moto {
    /// Installs moto into the cache and returns its interpreter. Without Python 3.10 or later and
    /// its venv module, the answer is `None`.
    pub(crate) async fn install() -> Result<Option<PathBuf>> {
        let (cache, entry) = (Cache::of_user()?, format!("moto-{VERSION}"));
        if let Some(venv) = cache.get(&entry) {
            return Ok(Some(venv.join("bin/python")));
        }
        let Some(python) = suitable_python().await else {
            return Ok(None);
        };
        let venv = cache.get_or_install(&entry, async |venv| {
            eprintln!("Installing moto {VERSION} into {}", venv.display());
            run_installer(Command::new(python).args(["-m", "venv"]).arg(venv)).await?;
            let mut pip = Command::new(venv.join("bin/python"));
            // Tests import a small part of moto, so compiling all of it would be wasted.
            pip.args([
                "-m",
                "pip",
                "install",
                "--no-compile",
                "--disable-pip-version-check",
            ]);
            run_installer(pip.arg(format!("moto[server]=={VERSION}"))).await
        });
        Ok(Some(
            venv.await
                .context("cannot install moto")?
                .join("bin/python"),
        ))
    }

    /// Starts moto.
    pub async fn start() -> Result<Self> {
        let python = Tools::require("moto").await?;
        let port = Port::reserve()?;
        let process = Program::new(python)
            .args(["-m", "moto.server", "--host", "127.0.0.1", "--port"])
            .arg(port.number().to_string())
            .spawn()?;
        let connect = async || Ok(TcpStream::connect(("127.0.0.1", port.number())).await?);
        process.wait_for("moto to listen", connect).await?;
        Ok(Self {
            _process: process,
            port,
        })
    }

    /// The endpoint of every AWS service.
    pub fn url(&self) -> String {
        self.port.url("http")
    }
}

async fn suitable_python() -> Option<PathBuf> {
    let python = on_path("python3")?;
    let check = Command::new(&python)
        .args(["-c", SUITABLE_PYTHON])
        .output()
        .await;
    check.ok()?.status.success().then_some(python)
}
