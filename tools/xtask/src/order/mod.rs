//! `cargo xtask order`: finds the functions that the agent runs, and lists them for the linker.

mod patterns;
mod trace;

use std::{path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};

use self::patterns::Function;
use crate::cargo;

const FILE: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../../crates/kubemoor/agent.order"
);
const HEADING: &str = "# The functions that the agent runs, as patterns of symbols. `cargo xtask order` writes this file.";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Trace this release binary, which must have its symbols, in place of a new build
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
}

pub(crate) async fn run(options: Options) -> Result<()> {
    let binary = match options.binary {
        Some(path) => std::path::absolute(path)?,
        None => cargo::release_binary(&["-Cstrip=none"])?,
    };
    let listing = Command::new("nm").arg("--print-size").arg(&binary).output();
    let listing = String::from_utf8(listing.context("cannot start nm")?.stdout)?;
    let has_symbols = listing.contains("8kubemoor");
    ensure!(has_symbols, "{}: has no symbols", binary.display());

    let traced = trace::functions_run(&binary).await?;
    let function = |line| match str::split_whitespace(line).collect::<Vec<_>>()[..] {
        [_, size, "t" | "T", symbol] => Some(Function {
            symbol,
            size: u64::from_str_radix(size, 16).ok()?,
            is_run: traced.contains(symbol),
        }),
        _ => None,
    };
    let functions = Vec::from_iter(listing.lines().filter_map(function));
    let patterns = Vec::from_iter(patterns::covering(functions));
    std::fs::write(FILE, format!("{HEADING}\n{}\n", patterns.join("\n"))).context(FILE)?;
    println!("agent.order has {} patterns.", patterns.len());
    Ok(())
}
