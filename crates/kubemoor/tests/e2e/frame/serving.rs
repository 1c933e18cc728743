//! The HTTPS port, and the identities under which the controller calls.

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::{Api, api::DeleteParams};
use kubemoor_lab::{Lab, Port, Rights};

use super::{controller, on_prem};
use crate::kubemoor;

pub(crate) async fn get(port: &Port, path: &str, token: Option<&str>) -> Result<(u16, String)> {
    let client = reqwest::Client::builder()
        .no_proxy()
        .tls_danger_accept_invalid_certs(true);
    let mut request = client.build()?.get(port.url("https") + path);
    if let Some(token) = token {
        request = request.bearer_auth(token);
    }
    let reply = request.send().await?;
    Ok((reply.status().as_u16(), reply.text().await?))
}

#[tokio::test]
async fn metrics_need_rights_and_writes_use_the_controllers_own_accounts() -> Result<()> {
    let (lab, closed, port) = (Lab::start().await?, Port::reserve()?, Port::reserve()?);
    let scraper = lab.user("scraper", Rights::default()).await?;
    lab.bind_role("scraper", "system:monitoring").await?;
    let stranger = lab.user("stranger", Rights::default()).await?;
    let user = lab.user("manager", Rights::aws_controller()).await?;
    let kubeconfig = user.kubeconfig.display();
    let manager = controller(lab.folder(), &closed)?
        .args([user.flag(), format!("--secure-port={}", port.number())])
        .arg(format!("--authentication-kubeconfig={kubeconfig}"))
        .arg(format!("--authorization-kubeconfig={kubeconfig}"))
        .args([
            "--use-service-account-credentials",
            "--logging-format=json",
            "--v=9",
        ])
        .args([
            "--leader-elect-lease-duration=1h",
            "--leader-elect-renew-deadline=50m",
        ])
        .spawn()?;
    lab.create_node(on_prem("first")).await?;
    lab.wait_initialized("first").await?;

    let tokens = [
        None,
        Some("wrong"),
        Some(&stranger.token),
        Some(&scraper.token),
    ];
    for (path, expected) in [
        ("/healthz", [200, 401, 200, 200]),
        ("/metrics", [403, 401, 403, 200]),
        ("/readyz", [200, 401, 200, 200]),
        ("/livez", [404, 401, 404, 404]),
    ] {
        for (token, expected) in tokens.into_iter().zip(expected) {
            assert_eq!(get(&port, path, token).await?.0, expected, "{path}");
        }
    }
    let (_, metrics) = get(&port, "/metrics", Some(&scraper.token)).await?;
    for line in [
        r#"leader_election_master_status{name="cloud-controller-manager"} 1"#,
        r#"running_managed_controllers{manager="cloud-controller-manager",name="cloud-node"} 1"#,
        r#"rest_client_requests_total{code="200","#,
        "rest_client_request_duration_seconds_bucket{",
        "kubemoor_build_info{",
    ] {
        assert!(metrics.contains(line), "no {line} in {metrics}");
    }

    // A deleted account takes its token with it, and both come back.
    let accounts = Api::<ServiceAccount>::namespaced(lab.client(), "kube-system");
    accounts
        .delete("node-controller", &DeleteParams::default())
        .await?;
    let mut joined = 0;
    manager
        .wait_for("the account to be made again", async || {
            joined += 1;
            lab.create_node(on_prem(&format!("later-{joined}"))).await?;
            lab.wait_initialized(&format!("later-{joined}")).await?;
            ensure!(accounts.get_opt("node-controller").await?.is_some());
            Ok(())
        })
        .await?;
    let own_writes = lab.calls()?.by("manager").writes();
    assert_eq!(
        own_writes
            .matching(|call| call.resource.starts_with("nodes"))
            .count(),
        0
    );
    assert_eq!(lab.calls()?.by("manager").forbidden().summary(), [""; 0]);

    let log = manager.terminate().await?.stderr;
    assert!(!log.contains("eyJ"), "a token is in the log");
    for line in log.lines() {
        assert!(serde_json::from_str::<serde_json::Value>(line)?["message"].is_string());
    }
    Ok(())
}

#[tokio::test]
async fn the_agent_is_healthy_while_the_api_server_is_away() -> Result<()> {
    let (closed, port) = (Port::reserve()?, Port::reserve()?);
    let agent = kubemoor()
        .args(["node", "--cloud-provider=aws", "--bind-address=127.0.0.1"])
        .args([
            "--metadata-endpoint",
            &closed.url("http"),
            "--master",
            &closed.url("http"),
        ])
        .arg(format!("--secure-port={}", port.number()))
        .env("NODE_NAME", "Worker-1")
        .spawn()?;
    agent
        .wait_for_log(&format!("127.0.0.1:{}", closed.number()))
        .await?;
    assert_eq!(get(&port, "/healthz", None).await?, (200, "ok".into()));
    assert_eq!(get(&port, "/metrics", Some("any")).await?.0, 403);
    assert_eq!(agent.terminate().await?.code, Some(0));
    Ok(())
}
