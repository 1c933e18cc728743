//! `cargo xtask test`: everything that needs the network first, then the tests without it.

use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use kubemoor_lab::{Kubelet, Scratch, Tools};
use kubemoor_sim::TRANSCRIPTS_VARIABLE;

use crate::cargo;
use crate::judge::{Coverage, Judge};

const LOOPBACK_UP: [&str; 4] = ["sh", "-c", r#"ip link set lo up && exec "$@""#, "sh"];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Run only the tests whose names contain this
    filter: Option<String>,
    /// Run only the test with a real kubelet and containerd, which needs root
    #[arg(long, conflicts_with = "filter")]
    kubelet: bool,
    /// Arguments for the test programs, such as --nocapture
    #[arg(last = true)]
    harness: Vec<String>,
}

pub(crate) async fn run(options: Options) -> Result<()> {
    Tools::find_or_install().await?;
    let missing = Tools::install_optional().await?.join(",");
    if !missing.is_empty() {
        ensure!(
            std::env::var_os("CI").is_none(),
            "CI must run the tests that need these programs, which are not installed: {missing}"
        );
        eprintln!("The tests that need these programs will show as ignored: {missing}");
    }
    let judge = Judge::find_or_install().await?;
    if judge.is_none() {
        ensure!(
            std::env::var_os("CI").is_none(),
            "CI must judge the calls to the clouds, which needs Python 3.10 or later"
        );
        eprintln!("Without Python 3.10 or later, the calls to the clouds will not be judged.");
    }
    if options.kubelet {
        Kubelet::prepare().await?;
    }
    // The tests' `needs` attribute reads this when they are compiled.
    let missing = [("KUBEMOOR_MISSING", &missing)];
    // Always the whole workspace: fewer packages would get fewer features, and a second build.
    let test = ["test", "--workspace", "--locked"];
    cargo::run(cargo::command().envs(missing).args(test).arg("--no-run"))?;

    let isolation = loopback_only();
    if isolation.is_empty() {
        ensure!(
            !options.kubelet,
            "a real kubelet needs a network namespace, and this machine offers none"
        );
        eprintln!("This machine offers no network namespace, so the tests run without one.");
    }
    let coverage = match (&options.filter, options.kubelet) {
        (None, false) => Coverage::Whole,
        _ => Coverage::Partial,
    };
    let transcripts = Scratch::new()?;
    let tested = cargo::run(
        cargo::command_under(&isolation)
            .envs(missing)
            .env(TRANSCRIPTS_VARIABLE, transcripts.path())
            .args(test)
            .args(["--offline", "--no-fail-fast"])
            .args(options.filter)
            .arg("--")
            .args(
                options
                    .kubelet
                    .then_some(["--ignored", "real_kubelet"])
                    .into_iter()
                    .flatten(),
            )
            .args(options.harness),
    );
    // A finding may explain a failed test, so the judge speaks either way.
    let judged = judge.map_or(Ok(()), |judge| {
        if coverage == Coverage::Whole {
            judge.test()?;
        }
        judge.judge(transcripts.path(), coverage)
    });
    tested.and(judged)
}

/// A wrapper that leaves a command no network but loopback, or nothing if none works here. It is a
/// second fence: the lab already points its children's endpoints at loopback.
fn loopback_only() -> Vec<&'static str> {
    let as_root: &[&str] = &["--net"];
    let as_user: &[&str] = &["--net", "--user", "--map-root-user"];
    for flags in [as_root, as_user] {
        let arguments = [flags, &LOOPBACK_UP].concat();
        let probe = Command::new("unshare")
            .args(&arguments)
            .arg("true")
            .stderr(Stdio::null())
            .status();
        if probe.is_ok_and(|status| status.success()) {
            return [&["unshare"], arguments.as_slice()].concat();
        }
    }
    Vec::new()
}
