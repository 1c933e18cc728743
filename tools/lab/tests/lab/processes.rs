//! Child programs: what they see, and that none is left behind.

use std::path::Path;

use anyhow::{Context, Result};
use kubemoor_lab::{Program, Scratch, Signal, until};

fn shell(script: &str) -> Program {
    Program::new("/bin/sh").args(["-c", script])
}

#[tokio::test]
async fn a_child_sees_only_loopback_endpoints_and_an_empty_home() -> Result<()> {
    let output = Program::new("/usr/bin/env")
        .env("GIVEN", "1")
        .output()
        .await?;
    assert!(output.stdout.contains("GIVEN=1") && output.stdout.contains("GCE_METADATA_HOST="));
    for line in output.stdout.lines() {
        match line.split_once('=').context("not a variable")? {
            ("PATH" | "GIVEN", _) => {}
            ("HOME" | "TMPDIR", folder) => assert!(folder.contains("kubemoor-lab-")),
            (_, endpoint) => assert!(endpoint.contains("127.0.0.1"), "{line}"),
        }
    }
    Ok(())
}

#[tokio::test]
async fn waiting_for_a_log_line_ends_with_the_program() -> Result<()> {
    let process = shell("trap 'exit 3' TERM; echo up >&2; while :; do sleep 0.1; done").spawn()?;
    assert_eq!(process.wait_for_log("up").await?, "up");
    assert_eq!(process.terminate().await?.code, Some(3));
    let error = process.wait_for_log("never").await.unwrap_err();
    assert!(format!("{error:#}").contains("exit status: 3"), "{error:#}");
    Ok(())
}

/// The parent in the test below, which runs it in a process of its own.
#[tokio::test]
#[ignore = "a part of another test"]
async fn doomed_parent() -> Result<()> {
    let heartbeat = std::env::var("HEARTBEAT")?;
    let script = r#"echo "home $HOME" >&2; while :; do : > "$0"; sleep 0.05; done"#;
    let child = shell(script).arg(heartbeat).spawn()?;
    eprintln!("{}", child.wait_for_log("home").await?);
    std::future::pending().await
}

#[tokio::test]
async fn a_killed_parent_leaves_no_process_or_folder() -> Result<()> {
    let scratch = Scratch::new()?;
    let heartbeat = scratch.path().join("heartbeat");
    let parent = Program::new(std::env::current_exe()?)
        .args(["doomed_parent", "--ignored", "--nocapture"])
        .env("HEARTBEAT", &heartbeat)
        .spawn()?;
    let line = parent.wait_for_log("home ").await?;
    let home = Path::new(line.trim_start_matches("home "));
    until("a heartbeat", || heartbeat.exists()).await?;
    assert!(home.exists());

    parent.signal(Signal::KILL)?;
    until("the folder's removal", || !home.exists()).await?;
    std::fs::remove_file(&heartbeat)?;
    tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    assert!(!heartbeat.exists(), "the child still runs");
    Ok(())
}
