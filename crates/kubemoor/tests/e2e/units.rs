//! The systemd units.

use std::fs;
use std::path::Path;

use anyhow::Result;
use kubemoor_lab::{Program, Scratch, Tools, needs};

use crate::kubemoor;

const UNITS: [&str; 2] = ["kubemoor-kubelet.service", "kubemoor-static-pods.service"];
const DROP_IN: &str = "kubelet.service.d/50-kubemoor.conf";

fn shipped(name: &str) -> Result<String> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy/systemd");
    Ok(fs::read_to_string(folder.join(name))?)
}

#[needs("systemd-analyze")]
#[tokio::test]
async fn systemd_finds_nothing_wrong() -> Result<()> {
    let analyze = Program::new(Tools::require("systemd-analyze").await?);
    // It insists that the programs exist, so the copies name ones that do.
    let folder = Scratch::new()?;
    fs::create_dir(folder.path().join("kubelet.service.d"))?;
    let binary = env!("CARGO_BIN_EXE_kubemoor");
    for name in UNITS.into_iter().chain([DROP_IN]) {
        let unit = shipped(name)?.replace("/usr/local/bin/kubemoor", binary);
        folder.write(name, unit.replace("/usr/bin/kubelet", binary))?;
    }
    let kubelet = folder.write("kubelet.service", "[Service]\nExecStart=/bin/true\n")?;
    let units = UNITS.map(|name| folder.path().join(name));
    let output = analyze
        .arg("verify")
        .args(units)
        .arg(kubelet)
        .output()
        .await?;
    assert_eq!(output.code, Some(0));
    // An unknown key is only a warning.
    assert!(!output.stderr.contains("kubemoor"), "{}", output.stderr);
    Ok(())
}

#[tokio::test]
async fn the_units_use_flags_that_exist() -> Result<()> {
    for name in UNITS {
        let unit = shipped(name)?.replace("\\\n", " ");
        let command = unit
            .lines()
            .find(|line| line.starts_with("ExecStart="))
            .unwrap();
        let words = command
            .split_whitespace()
            .skip(1)
            .filter(|word| !word.starts_with('$'));
        // An unknown flag fails before --help is reached, and nothing runs.
        let output = kubemoor().args(words).arg("--help").output().await?;
        assert_eq!(output.code, Some(0), "{name}");
    }
    Ok(())
}
