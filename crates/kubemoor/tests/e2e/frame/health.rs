//! Silent connections are found, and a leader that can't work hands over.

use anyhow::{Result, ensure};
use kubemoor_lab::{Lab, Port, Program, Proxy, Rights, User};
use serde_json::{Value, json};

use super::{LEASE, controller, on_prem, record};
use crate::kubemoor;

const LEADS: &str = "became the leader";
const RECOVERED: &str = "the API server answers again: watching nodes";
/// A slow test machine has time to renew, and so has a leader that meets a dead connection.
const ROOMY: [&str; 2] = [
    "--leader-elect-lease-duration=1h",
    "--leader-elect-renew-deadline=40s",
];

/// Points `user`'s kubeconfig at another address of the same API server.
fn reroute(user: &User, server: &str) -> Result<()> {
    let mut config: Value = serde_json::from_slice(&std::fs::read(&user.kubeconfig)?)?;
    config["clusters"][0]["cluster"]["server"] = json!(server);
    config["clusters"][0]["cluster"]["tls-server-name"] = json!("127.0.0.1");
    Ok(std::fs::write(&user.kubeconfig, config.to_string())?)
}

fn agent(user: &User, node: &str, closed: &Port) -> Program {
    kubemoor()
        .args([
            "node",
            "--cloud-provider=aws",
            "--node-name",
            node,
            &user.flag(),
        ])
        .args(["--metadata-endpoint", &closed.url("http")])
}

#[tokio::test]
async fn silent_connections_are_replaced_with_no_new_list() -> Result<()> {
    let (lab, closed) = (Lab::start().await?, Port::reserve()?);
    let (proxy, hole) = (
        Proxy::start(&lab.url()).await?,
        Proxy::start(&lab.url()).await?,
    );
    let user = lab.user("leader", Rights::aws_controller()).await?;
    reroute(&user, "https://api.kubemoor.invalid")?;
    let leader = controller(lab.folder(), &closed)?
        .arg(user.flag())
        .args(ROOMY)
        .env("HTTPS_PROXY", "")
        .env("https_proxy", proxy.url("http").replace("http://", ""))
        .env("NO_PROXY", "127.0.0.1,,localhost,");
    let leader = leader.spawn()?;
    let user = lab.user("agent", Rights::node_manager()).await?;
    reroute(&user, &proxy.url("https"))?;
    let waiting = agent(&user, "last", &closed).spawn()?;
    let user = lab.user("unheard", Rights::node_manager()).await?;
    reroute(&user, &hole.url("https"))?;
    hole.swallow_new_connections(true);
    let unheard = agent(&user, "absent", &closed).spawn()?;

    lab.create_node(on_prem("before")).await?;
    lab.wait_initialized("before").await?;
    let watching = async || {
        ensure!(lab.calls()?.by("agent").verb("watch").count() > 0);
        Ok(())
    };
    waiting.wait_for("the agent's watch", watching).await?;
    let holder = record(&lab, LEASE).await?.holder_identity;
    proxy.silence_open_connections();
    lab.create_node(on_prem("after")).await?;

    unheard.wait_for_log("cannot watch nodes").await?;
    hole.swallow_new_connections(false);
    unheard.wait_for_log(RECOVERED).await?;

    lab.wait_initialized("after").await?;
    leader.wait_for_log("cannot watch nodes").await?;
    leader.wait_for_log(RECOVERED).await?;
    assert_eq!(record(&lab, LEASE).await?.holder_identity, holder);
    assert!(proxy.tunnels() > 0);
    assert_eq!(leader.terminate().await?.code, Some(0));

    lab.create_node(on_prem("last")).await?;
    lab.wait_initialized("last").await?;
    waiting.wait_for_log(RECOVERED).await?;
    for user in ["leader", "agent"] {
        let lists = lab.calls()?.by(user).verb("list").resource("nodes");
        assert_eq!(lists.count(), 1, "{user}");
    }
    Ok(())
}

#[tokio::test]
async fn a_leader_that_cannot_work_hands_over_unless_it_is_alone() -> Result<()> {
    let (lab, closed) = (Lab::start().await?, Port::reserve()?);
    let rights = Rights::default()
        .allow("", "nodes nodes/status", "get list watch patch")
        .allow("coordination.k8s.io", "leases", "get create update");
    let limited = lab.user("limited", rights).await?;
    let full = lab.user("full", Rights::aws_controller()).await?;
    let program = controller(lab.folder(), &closed)?.args(ROOMY);
    let replica = |user: &User, lease: &str, flags: &[&str]| {
        let lease = format!("--leader-elect-resource-name={lease}");
        program
            .clone()
            .args([user.flag(), lease])
            .args(flags)
            .spawn()
    };

    // One can't see Services, and the other can get no token for its controller.
    let cases = [
        (
            "blind",
            ["--controllers=service", "--v=2"],
            "cannot watch services",
        ),
        (
            "tokenless",
            [
                "--controllers=cloud-node",
                "--use-service-account-credentials",
            ],
            "cannot act as",
        ),
    ];
    lab.create_node(on_prem("first")).await?;
    let mut pairs = Vec::new();
    for (lease, flags, cause) in cases {
        let leader = replica(&limited, lease, &flags)?;
        leader.wait_for_log(LEADS).await?;
        pairs.push((leader, replica(&full, lease, &flags)?, cause));
    }
    for (leader, standby, cause) in &pairs {
        standby.wait_for_log(LEADS).await?;
        leader
            .wait_for_log(&format!("offering the Lease to another replica: {cause}"))
            .await?;
        leader.wait_for_log("standing by").await?;
    }
    lab.wait_initialized("first").await?;
    drop(pairs);

    lab.reset_calls()?;
    let lone = replica(&limited, "lone", &["--controllers=cloud-node,service"])?;
    lone.wait_for_log("released the Lease").await?;
    lab.create_node(on_prem("second")).await?;
    lab.wait_initialized("second").await?;
    // The write waited until the Lease was back, and the controllers were never restarted.
    assert!(lone.log().contains("no other replica took the Lease"));
    assert_eq!(lab.calls()?.verb("list").resource("nodes").count(), 1);
    lone.ensure_running()
}
