//! Cloud configs: several of them, and changes while the controller runs.

use std::{fs, os::unix::fs::symlink};

use anyhow::{Result, ensure};
use kubemoor_lab::{Lab, Port, Process, Program, Rights, Scratch};
use kubemoor_sim::{ControllerSetup, PROVIDERS, start_cloud};

use super::{LEASE, gce_config, on_prem, record, serving::get};
use crate::kubemoor;

#[tokio::test]
async fn a_changed_or_late_account_restarts_the_controllers_under_the_same_lease() -> Result<()> {
    let (lab, closed, port) = (Lab::start().await?, Port::reserve()?, Port::reserve()?);
    let folder = Scratch::new()?;
    // As the kubelet updates a mounted Secret: a new target, and the link renamed over the old.
    let link = folder.path().join("first.conf");
    let swap_in = |name: &str, text: &str| -> Result<()> {
        let new_link = folder.path().join("new-link");
        symlink(folder.write(name, text)?, &new_link)?;
        Ok(fs::rename(new_link, &link)?)
    };
    swap_in("v1", &gce_config("project-one", &closed))?;
    // This one leaves its project to a metadata server that isn't there.
    let late = folder.write("late.conf", "[global]\n")?;

    let user = lab.user("manager", Rights::controller("gce")).await?;
    let manager = kubemoor()
        .args(["controller", &user.flag(), "--bind-address=127.0.0.1"])
        .arg(format!("--cloud=gce={}", link.display()))
        .arg(format!("--cloud=gce={}", late.display()))
        .arg(format!("--secure-port={}", port.number()))
        .arg("--authorization-always-allow-paths=/metrics")
        .arg("--enable-dynamic-reloading=true")
        .args([
            "--leader-elect-lease-duration=1h",
            "--leader-elect-renew-deadline=50m",
        ])
        .spawn()?;
    let still_works = async |node: &str| -> Result<()> {
        lab.create_node(on_prem(node)).await?;
        lab.wait_initialized(node).await.map(drop)
    };
    let shows_loaded = async |file: &str, value: u8| {
        let shown = async || {
            let (_, metrics) = get(&port, "/metrics", None).await?;
            ensure!(
                metrics.contains(&format!("{file}\"}} {value}")),
                "{metrics}"
            );
            Ok(())
        };
        manager.wait_for("the config's metric", shown).await
    };
    still_works("without-the-late-one").await?;
    let first_term = record(&lab, LEASE).await?;
    shows_loaded("late.conf", 0).await?;

    swap_in("v2", "[global\n")?;
    manager.wait_for_log("keeping the old cloud config").await?;
    shows_loaded("first.conf", 0).await?;
    still_works("with-the-old-config").await?;

    swap_in("emptied", "; the generator failed\n")?;
    manager.wait_for_log("it now holds no setting").await?;

    swap_in("v3", &gce_config("project-two", &closed))?;
    manager
        .wait_for_log("connected to GCE project project-two")
        .await?;
    fs::write(&late, gce_config("project-three", &closed))?;
    shows_loaded("late.conf", 1).await?;
    shows_loaded("first.conf", 1).await?;
    still_works("with-both").await?;

    let term = record(&lab, LEASE).await?;
    assert_eq!(term.holder_identity, first_term.holder_identity);
    assert_eq!(term.acquire_time, first_term.acquire_time);
    Ok(())
}

#[tokio::test]
async fn without_the_flag_only_json_is_reloaded() -> Result<()> {
    let (lab, closed) = (Lab::start().await?, Port::reserve()?);
    let folder = Scratch::new()?;
    let yaml = |subscription: &str| {
        let endpoint = closed.url("https");
        format!(
            "subscriptionId: {subscription}, resourceGroup: g, useManagedIdentityExtension: true, \
             resourceManagerEndpoint: '{endpoint}'"
        )
    };
    let block = |subscription| yaml(subscription).replace(", ", "\n");
    let ini = folder.write("gce.conf", gce_config("project-one", &closed))?;
    let azure = folder.write("azure.json", block("first"))?;
    let manager = kubemoor()
        .args([
            "controller",
            "--secure-port=0",
            "--leader-elect=false",
            "--kubeconfig",
        ])
        .arg(lab.kubeconfig())
        .arg(format!("--metadata-endpoint={}", closed.url("http")))
        .arg(format!("--cloud=gce={}", ini.display()))
        .arg(format!("--cloud=azure={}", azure.display()))
        .spawn()?;
    lab.create_node(on_prem("after-the-start")).await?;
    lab.wait_initialized("after-the-start").await?;

    fs::write(&ini, gce_config("project-two", &closed))?;
    fs::write(&azure, block("second"))?;
    manager.wait_for_log("a cut INI file").await?;
    manager.wait_for_log("a cut YAML file").await?;
    fs::write(&azure, "")?;
    manager.wait_for_log("the file is empty").await?;
    fs::write(&azure, format!("{{{}}}", yaml("third")))?;
    manager
        .wait_for_log("connected to Azure subscription third")
        .await?;

    let log = manager.terminate().await?.stderr;
    assert!(
        !log.contains("project-two") && !log.contains("subscription second"),
        "{log}"
    );
    Ok(())
}

#[tokio::test]
async fn one_account_given_twice_is_refused() -> Result<()> {
    let (folder, closed) = (Scratch::new()?, Port::reserve()?);
    let mut program = kubemoor().args([
        "controller",
        "--secure-port=0",
        "--master",
        &closed.url("http"),
    ]);
    for name in ["a.conf", "b.conf"] {
        let file = folder.write(name, gce_config("project-one", &closed))?;
        program = program.arg(format!("--cloud=gce={}", file.display()));
    }
    let ended = program.output().await?;
    assert_eq!(ended.code, Some(2));
    assert!(
        ended.stderr.contains("both name GCE project project-one"),
        "{}",
        ended.stderr
    );
    Ok(())
}

/// A controller that sees its cloud config as a pod does: through a mount of the single file.
fn behind_a_mount(folder: &Scratch, setup: &ControllerSetup, closed: &Port) -> Result<Process> {
    let point = folder.write("mount point", "")?;
    let script = r#"mount --bind "$1" "$2" && shift 2 && exec "$@""#;
    Program::new("unshare")
        .args(["--map-root-user", "--mount", "sh", "-c", script, "sh"])
        .args([&setup.config, &point])
        .args([env!("CARGO_BIN_EXE_kubemoor"), "controller"])
        .args(["--secure-port=0", "--master", &closed.url("http")])
        .args(setup.flags())
        .arg(format!("--cloud-config={}", point.display()))
        .envs(setup.env.clone())
        .spawn()
}

#[tokio::test]
async fn a_config_that_is_replaced_behind_its_mount_restarts_or_is_reported() -> Result<()> {
    let closed = Port::reserve()?;
    let cases = PROVIDERS.map(|provider| (provider, "-i"));
    for (provider, in_place) in cases.into_iter().chain([("azure", "-i.old")]) {
        let (cloud, folder) = (start_cloud(provider).await?, Scratch::new()?);
        let setup = cloud.controller_setup(folder.path())?;
        let manager = behind_a_mount(&folder, &setup, &closed)?;
        manager.wait_for_log("connected to").await?;
        let edit = Program::new("sed")
            .args([in_place, "$G"])
            .arg(&setup.config);
        assert_eq!(edit.output().await?.code, Some(0));
        if provider == "azure" {
            let ended = manager.wait().await?;
            assert_eq!(ended.code, Some(1));
            assert!(
                ended.stderr.contains("restarting to reload"),
                "{}",
                ended.stderr
            );
        } else {
            manager
                .wait_for_log("restart the container, or mount the folder")
                .await?;
            assert_eq!(manager.terminate().await?.code, Some(0));
        }
    }
    Ok(())
}
