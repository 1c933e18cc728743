//! A whole cluster in namespaces, on a simulated cloud that carries real packets.
//!
//! The program runs twice. On the host it installs what is needed and makes the outer namespaces.
//! As their first process it is the cloud, and when it ends, so does every machine.

mod checks;
mod client;
mod cluster;
mod controllers;
mod host;
mod keep;
mod machine;
mod manual;
mod media;
mod migration;
mod plan;
mod relay;
mod web;

use std::process::ExitCode;
use std::sync::LazyLock;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;

use crate::{cluster::Cluster, host::Outside, plan::Plan};

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Shows progress.
fn say(news: impl std::fmt::Display) {
    eprintln!("{:>4} s  {news}", START.elapsed().as_secs());
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    LazyLock::force(&START);
    let mut plan = Plan::parse();
    let checks = checks::choose(&mut plan)?;
    let Some(outside) = Outside::of_this_process()? else {
        return host::run(&plan).await;
    };
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let cluster = Cluster::prepare(plan, outside).await?;
    let outcome = async {
        manual::install(&cluster).await?;
        checks::run(&cluster, &checks).await
    };
    let outcome = outcome.await;
    if let Err(error) = &outcome {
        say(format!("Failed: {error:#}\n{}", cluster.diagnosis().await));
    }
    if cluster.plan.keep {
        keep::stay(&cluster, outcome.is_ok()).await?;
    }
    Ok(outcome.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS))
}
