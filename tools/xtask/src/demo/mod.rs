//! `cargo xtask demo`: the real binary, a real API server, and simulated clouds.

mod agents;
mod mixed;
mod service;
mod show;

use std::path::PathBuf;

use anyhow::Result;
use kubemoor_lab::{Lab, Program, Tools};

use crate::cargo;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Leave everything running until Ctrl-C, and print a kubeconfig
    #[arg(long)]
    keep: bool,
    /// Run this kubemoor instead of building one
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
}

pub(crate) async fn run(options: Options) -> Result<()> {
    let binary = options.binary.map_or_else(cargo::debug_binary, Ok)?;
    let kubemoor = Program::new(binary).quiet();
    let tools = Tools::find_or_install().await?;
    println!(
        "Starting etcd and kube-apiserver on loopback. They are real; the clouds are simulated."
    );
    let lab = Lab::start().await?;

    let _agents = agents::play(&lab, &kubemoor).await?;
    let _controller = mixed::play(&lab, &kubemoor).await?;

    if !options.keep {
        println!("Done. With --keep, all of this stays up for you to look at.");
        return Ok(());
    }
    let kubectl = tools.program("kubectl").unwrap_or_else(|| "kubectl".into());
    println!("Everything keeps running until Ctrl-C. In another terminal:\n");
    println!("  export KUBECONFIG={}", lab.kubeconfig().display());
    println!(
        "  {} get --all-namespaces nodes,services,events",
        kubectl.display()
    );
    Ok(tokio::signal::ctrl_c().await?)
}
