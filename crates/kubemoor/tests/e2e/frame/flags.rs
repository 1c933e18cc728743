//! Wrong and unbuilt settings are refused by name, before any call.

use anyhow::Result;
use kubemoor_lab::{Port, Scratch};

use super::controller;

#[tokio::test]
async fn a_wrong_setting_exits_with_2_and_its_name() -> Result<()> {
    let (folder, closed) = (Scratch::new()?, Port::reserve()?);
    let program = controller(folder.path(), &closed)?.args(["--master", &closed.url("http")]);
    let huge = folder.write("huge.conf", vec![b'\n'; 2 << 20])?;
    let huge = format!("--cloud-config={}", huge.display());
    for (flag, named) in [
        ("--webhooks=*,labeler", "--webhooks: is not supported"),
        (
            "--enable-multi-project",
            "--enable-multi-project: is not supported",
        ),
        ("--controllers=*,gke-tenant", "no gke-tenant controller"),
        ("--controllers=*,tagging", "the tagging controller needs"),
        ("--cloud-provider=gcp", "called gce"),
        ("--cloud=aws.conf", "expected PROVIDER=FILE"),
        ("--cloud-config=missing.conf", "missing.conf: No such file"),
        ("--cloud-config=.", "is a directory"),
        (&huge, "huge.conf: is over the limit"),
        ("--kubeconfig=missing", "--kubeconfig=missing: No such file"),
        (
            "--leader-elect-lease-duration=10s",
            "--leader-elect-lease-duration: must be more",
        ),
        (
            "--leader-elect-retry-period=9s",
            "--leader-elect-renew-deadline: must be more",
        ),
        (
            "--leader-elect-resource-lock=endpoints",
            "--leader-elect-resource-lock",
        ),
        ("--min-resync-period=1d", "--min-resync-period"),
        ("--port=0", "--port"),
    ] {
        let ended = program.clone().arg(flag).output().await?;
        assert_eq!(ended.code, Some(2), "{flag}: {}", ended.stderr);
        assert!(ended.stderr.contains(named), "{flag}: {}", ended.stderr);
    }
    Ok(())
}

#[tokio::test]
async fn what_can_have_no_effect_is_let_by() -> Result<()> {
    let (folder, closed) = (Scratch::new()?, Port::reserve()?);
    let manager = controller(folder.path(), &closed)?
        .args(["--master", &closed.url("http"), "--kubeconfig=", "", "-v=2"])
        .args([
            "--profiling=false",
            "--min_resync_period",
            "12h",
            "--webhook-secure-port=10260",
        ])
        .args([
            "--client-ca-file=",
            "--enable-l4-deny-firewall=F",
            "--feature-gates=A=true,B=false",
        ])
        .spawn()?;
    manager.wait_for_log("waiting to take the Lease").await?;
    manager.wait_for_log("feature gate B=false").await?;
    assert_eq!(manager.terminate().await?.code, Some(0));
    Ok(())
}
