//! `cargo xtask chaos`: builds the fault campaign and the controller, and runs the campaign.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::cargo;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Options {
    /// The campaign's own flags, which --help lists
    #[arg(allow_hyphen_values = true)]
    flags: Vec<String>,
}

pub(crate) fn run(options: Options) -> Result<()> {
    // Many seeds repay an optimised build, and one does not.
    let many = options.flags.iter().any(|flag| flag.starts_with("--seeds"));
    let profile = if many { "campaign" } else { "dev" };
    let build = |name| cargo::binary(name, &["--workspace", "--profile", profile]);
    if options.flags.iter().any(|flag| flag == "--real") {
        build("kubemoor")?;
    }
    let status = Command::new(build("kubemoor-chaos")?)
        .args(&options.flags)
        .status()
        .context("cannot start the campaign")?;
    ensure!(status.success(), "the campaign failed");
    Ok(())
}
