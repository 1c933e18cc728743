//! `cargo xtask bench`: builds the release binary and the harness in `tools/bench`, and runs that.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::cargo;

/// With one of these flags the harness needs no binary from us.
const SELF_SUFFICIENT: [&str; 4] = ["--binary", "--report-only", "--help", "-h"];

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Options {
    /// The harness's own flags; see `cargo xtask bench --help`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    flags: Vec<String>,
}

pub(crate) fn run(Options { flags }: Options) -> Result<()> {
    let build = ["--package", "kubemoor-bench", "--profile", "harness"];
    let mut harness = Command::new(cargo::binary("kubemoor-bench", &build)?);
    let mut names = flags.iter().filter_map(|flag| flag.split('=').next());
    if !names.any(|name| SELF_SUFFICIENT.contains(&name)) {
        harness.arg("--binary").arg(cargo::release_binary(&[])?);
    }
    let status = harness.args(flags).status();
    let status = status.context("cannot start the harness")?;
    ensure!(status.success(), "the harness failed ({status})");
    Ok(())
}
