//! Running cargo from under cargo, without building anything twice.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// What `cargo run` tells a program about its package. Build scripts watch some of these, so a
/// nested cargo that saw them would rebuild, and so would the next one that didn't.
const PACKAGE_VARIABLES: [&str; 5] = [
    "CARGO_PKG_",
    "CARGO_MANIFEST_",
    "CARGO_CRATE_NAME",
    "CARGO_BIN_NAME",
    "CARGO_PRIMARY_PACKAGE",
];

/// The compiler's flag for a program that needs no library.
pub(crate) const STATIC: &str = "-Ctarget-feature=+crt-static";

/// Cargo, in the workspace's root.
pub(crate) fn command() -> Command {
    command_under(&[])
}

/// Cargo, started by a wrapper that takes a command as its last arguments.
pub(crate) fn command_under(wrapper: &[&str]) -> Command {
    let cargo = env::var_os("CARGO").unwrap_or_else(|| "cargo".into());
    let mut words = wrapper.iter().map(OsString::from).chain([cargo]);
    let mut command = Command::new(words.next().unwrap_or_default());
    command
        .args(words)
        .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."));
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if PACKAGE_VARIABLES
            .iter()
            .any(|prefix| text.starts_with(prefix))
        {
            command.env_remove(&name);
        }
    }
    command
}

/// Runs a command with its output on ours, and fails if it does.
pub(crate) fn run(command: &mut Command) -> Result<()> {
    let status = command.status().context("cannot start cargo")?;
    ensure!(status.success(), "cargo failed ({status})");
    Ok(())
}

/// Builds the debug binary. Selecting the workspace gives it the dependencies built for this task.
pub(crate) fn debug_binary() -> Result<PathBuf> {
    binary("kubemoor", &["--workspace"])
}

/// Builds the static binary that the images hold. The compiler's `flags` reach only the final link.
pub(crate) fn release_binary(flags: &[&str]) -> Result<PathBuf> {
    let mut cargo = command();
    cargo.args(["rustc", "--release", "--package", "kubemoor"]);
    build("kubemoor", &mut cargo, &[&["--", STATIC], flags].concat())
}

/// Builds one of the workspace's programs, and says where it is.
pub(crate) fn binary(name: &str, flags: &[&str]) -> Result<PathBuf> {
    build(name, command().arg("build").args(flags), &[])
}

/// Finishes and runs a `cargo build` or a `cargo rustc` of one program, and says where that is.
pub(crate) fn build(name: &str, cargo: &mut Command, last: &[&str]) -> Result<PathBuf> {
    let output = cargo
        .args(["--locked", "--bin", name])
        .arg("--message-format=json-render-diagnostics")
        .args(last)
        .stderr(Stdio::inherit())
        .output()
        .context("cannot start cargo")?;
    ensure!(output.status.success(), "cargo failed ({})", output.status);
    serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<Value>()
        .map_while(Result::ok)
        .filter(|message| message["target"]["name"] == name)
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .context("cargo built no binary")
}
