//! moto, an AWS emulator written by others: a second opinion on our wire format.

use std::path::PathBuf;

use anyhow::Result;
use tokio::net::TcpStream;

use crate::{Port, Process, Program, Python, Tools};

const VERSION: &str = "5.2.7";

/// A running moto server with no resources but its defaults. It accepts any credentials.
pub struct Moto {
    _process: Process,
    port: Port,
}

impl Moto {
    /// Installs moto into the cache and returns its interpreter. Without Python 3.10 or later and
    /// its venv module, the answer is `None`.
    pub(crate) async fn install() -> Result<Option<PathBuf>> {
        let entry = format!("moto-{VERSION}");
        let python = Python::find_or_install(&entry, async |python| {
            // Tests import a small part of moto, so compiling all of it would be wasted.
            let package = format!("moto[server]=={VERSION}");
            python.pip(["install", "--no-compile", &package]).await
        });
        Ok(python.await?.as_ref().map(Python::interpreter))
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
