//! `kubemoor status`, with only a kubeconfig that may read.

use std::{any::Any, time::Duration};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, ResourceExt};
use kubemoor_lab::{Port, Program, Rights, ServiceFixture, eventually};
use kubemoor_sim::{PROVIDERS, gce::Gce};
use serde_json::{Value, json};

use super::{items, stage::Stage};
use crate::kubemoor;

/// The exit code, and the result as JSON.
async fn ask(status: &Program) -> Result<(Option<i32>, Value)> {
    let output = status.clone().args(["-o", "json"]).output().await?;
    let result = serde_json::from_str(&output.stdout).context(output.stderr)?;
    Ok((output.code, result))
}

#[tokio::test]
async fn status_shows_the_leader_its_accounts_counts_and_what_is_stuck() -> Result<()> {
    let (stage, port) = (Stage::start().await?, Port::reserve()?);
    let (lab, lists) = (
        &stage.lab,
        Rights::default().allow("", "nodes services", "list"),
    );
    let rights = lists.allow("coordination.k8s.io", "leases", "get");
    let status = kubemoor().args(["status", &lab.user("viewer", rights).await?.flag()]);
    let (code, said) = ask(&status).await?;
    assert_eq!((code, &said["leader"]), (Some(1), &Value::Null));
    assert!(
        said["problems"][0]
            .as_str()
            .unwrap()
            .starts_with("Nobody holds")
    );
    assert_eq!(
        ask(&status.clone().arg("--leader-elect=false")).await?.0,
        Some(0)
    );

    let controller = stage.lead(&port).await?;
    stage.work().await?;
    let (code, said) = ask(&status).await?;
    assert_eq!(code, Some(0), "{said:#}");
    assert_eq!(said["leader"]["version"], env!("CARGO_PKG_VERSION"));
    let clouds = items(&said["accounts"]).map(|it| it["cloud"].as_str().unwrap());
    assert_eq!(Vec::from_iter(clouds), PROVIDERS);
    assert!(items(&said["accounts"]).all(|it| it["name"].is_string()));
    let counts = json!([
        said["nodes"]["total"],
        said["services"]["served"],
        said["stuck"]
    ]);
    assert_eq!(counts, json!([6, 3, []]));

    stage.add_stuck_objects().await?;
    stage.throttle().await?;
    eventually("the refusal and each account's failure", async || {
        let (code, said) = ask(&status).await?;
        let is_named = items(&said["stuck"]).any(|it| it["subject"] == "service/default/lost");
        let all_fail = items(&said["accounts"]).all(|it| it["lastFailure"].is_string());
        ensure!(code == Some(1) && is_named && all_fail, "{said:#}");
        Ok(())
    })
    .await?;
    let screen = status.output().await?.stdout;
    for words in [
        "Nodes     7: 7 ready, 1 uninitialized",
        "Its last call failed",
        "service/default/lost: refused for",
        r#"kubemoor.io/cloud is "elsewhere""#,
    ] {
        assert!(screen.contains(words), "{screen}");
    }
    assert_eq!(lab.calls()?.by("viewer").writes().summary(), [""; 0]);

    let stranger = lab.user("stranger", Rights::default()).await?;
    let (code, said) = ask(&kubemoor().args(["status", &stranger.flag()])).await?;
    assert_eq!((code, items(&said["unknown"]).count()), (Some(1), 3));
    assert!(said["nodes"].is_null() && said["problems"] == json!([]));

    // Whoever leads next inherits no report.
    controller.terminate().await?;
    let leases = Api::<Lease>::namespaced(lab.client(), "kube-system");
    let lease = leases.get("cloud-controller-manager").await?;
    assert!(lease.annotations().is_empty());
    Ok(())
}

#[tokio::test]
async fn after_two_minutes_a_wait_is_stuck_and_has_its_cause() -> Result<()> {
    let (stage, port) = (Stage::start().await?, Port::reserve()?);
    let _controller = stage.lead(&port).await?;
    stage.work().await?;
    let mut clouds = stage.clouds.iter().map(|it| &**it as &dyn Any);
    let gce = clouds.find_map(|it| it.downcast_ref::<Gce>()).unwrap();
    gce.set_operation_time(Duration::from_secs(3600));
    let slow = ServiceFixture::new("slow").annotation("kubemoor.io/cloud", "gce");
    stage.lab.create_service(slow).await?;
    stage.add_stuck_objects().await?;
    tokio::time::sleep(Duration::from_secs(120)).await;

    let status = kubemoor()
        .args(["status", "--kubeconfig"])
        .arg(stage.lab.kubeconfig());
    eventually("the causes", async || {
        let (_, said) = ask(&status).await?;
        for (subject, state, words) in [
            ("service/default/slow", "pending", "projects/"),
            ("node/ghost", "uninitialized", "no machine named ghost"),
        ] {
            let fits = |it: &Value| {
                let has_cause = it["cause"].as_str().is_some_and(|it| it.contains(words));
                it["subject"] == subject && it["state"] == state && has_cause
            };
            ensure!(items(&said["stuck"]).any(fits), "{said:#}");
        }
        Ok(())
    })
    .await?;
    let page = stage.scrape(&port).await?;
    assert!(
        page.contains(r#"service_name="slow",state="pending""#),
        "{page}"
    );
    Ok(())
}
