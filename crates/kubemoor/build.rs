//! Has the linker put the functions in `agent.order` side by side.
//!
//! The kernel maps 64 KiB around each page of a program that is used. The agent runs a tenth of the
//! code, which would keep more than half of it resident if it lay scattered.

use std::{env, fs, io, path::Path, process::Command};

const ORDER: &str = "agent.order";
/// Rust links its other Linux targets with GNU ld, which is far too slow at matching the patterns.
const LINKED_BY_LLD: &str = "x86_64-unknown-linux-gnu";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={ORDER}");
    let setting = |name| env::var(name).unwrap_or_default();
    // Whoever replaces the project's flags gets other symbols, and may have a linker without scripts.
    if setting("PROFILE") != "release"
        || setting("TARGET") != LINKED_BY_LLD
        || !setting("CARGO_ENCODED_RUSTFLAGS").contains("symbol-mangling-version=v0")
    {
        return Ok(());
    }
    // A distribution's Rust may come without lld.
    let libraries = Command::new(setting("RUSTC"))
        .args(["--print", "target-libdir"])
        .output()?;
    let libraries = String::from_utf8_lossy(&libraries.stdout);
    if !Path::new(libraries.trim()).join("../bin/gcc-ld").exists() {
        return Ok(());
    }
    let order = fs::read_to_string(ORDER)?;
    let patterns = order.lines().filter(|line| !line.starts_with('#'));
    let sections =
        String::from_iter(patterns.map(|it| format!(".text.{it} .text.unlikely.{it}\n")));
    let script = Path::new(&setting("OUT_DIR")).join("agent.ld");
    let text = format!("SECTIONS {{ .text.agent : {{ *({sections}) }} }} INSERT BEFORE .text;");
    fs::write(&script, text)?;
    println!("cargo::rustc-link-arg-bins=-T{}", script.display());
    Ok(())
}
