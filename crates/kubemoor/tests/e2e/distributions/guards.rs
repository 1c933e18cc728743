//! What `migrate` and `--from` refuse, and what they say of a cluster that is not ready.

use std::fs;

use anyhow::{Result, ensure};
use http::Method;
use kubemoor_lab::{
    NodeFixture, Output, Port, Program, Rights, Scratch, ServiceFixture, eventually,
};
use kubemoor_sim::{AwsKey, CallKind};
use serde_json::{Value, json};

use super::{
    case::Case,
    cluster::Cluster,
    manifests::{self, OLD_IMAGE},
    run,
    site::Site,
};
use crate::kubemoor;

const SECRETS: &str = "/api/v1/namespaces/kube-system/secrets";

fn last_line(output: &Output) -> &str {
    output.stdout.lines().last().unwrap_or_default()
}

/// Checks that the verdict is no-go, with this code and these words.
async fn no_go(migrate: &Program, code: i32, words: &[&str]) -> Result<Output> {
    let output = migrate.output().await?;
    let says_all = words.iter().all(|it| output.stdout.contains(it));
    ensure!(
        output.code == Some(code) && last_line(&output).starts_with("No-go: ") && says_all,
        "{words:?} and {code} are not in {output:?}"
    );
    Ok(output)
}

/// A command whose metadata address is `nowhere`.
fn command(words: &[&str], cluster: &Cluster, nowhere: &Port) -> Program {
    let program = kubemoor()
        .args(words)
        .arg("--kubeconfig")
        .arg(cluster.lab.kubeconfig());
    program.arg(format!("--metadata-endpoint={}", nowhere.url("http")))
}

async fn deploy(
    cluster: &Cluster,
    name: &str,
    mut container: Value,
    volumes: Value,
) -> Result<String> {
    container["name"] = json!("main");
    container["image"] = json!(container["image"].as_str().unwrap_or(OLD_IMAGE));
    let pod = json!({"containers": [container], "volumes": volumes});
    manifests::create(cluster, "deployments", "kube-system", name, &pod).await
}

#[test]
fn only_one_real_controller_is_found() -> Result<()> {
    run("aws_chart", async |_: &Case| {
        let (cluster, nowhere) = (Cluster::with_rights(&[]).await?, Port::reserve()?);
        let migrate = command(&["migrate"], &cluster, &nowhere);
        for (name, container) in [
            (
                "autoscaler",
                json!({"image": "a.test/autoscaler", "args": ["--cloud-provider=aws"]}),
            ),
            (
                "other-cloud",
                json!({"command": ["cloud-controller-manager", "--cloud-provider=rke2"]}),
            ),
            (
                "node",
                json!({"command": ["cloud-node-manager", "--node-name=a"]}),
            ),
        ] {
            deploy(&cluster, name, container, json!([])).await?;
        }
        no_go(
            &migrate,
            1,
            &["no Deployment, DaemonSet or static pod", "--from"],
        )
        .await?;
        no_go(
            &migrate.clone().arg("--from=deploy/node"),
            1,
            &["node manager"],
        )
        .await?;
        no_go(&migrate.clone().arg("--from=ds/absent"), 1, &["404"]).await?;
        ensure!(migrate.clone().arg("--from=job/a").output().await?.code == Some(2));

        for (name, flag) in [("one", "--vault-token=hunter2"), ("two", "--webhooks=a")] {
            let command = json!([
                "/opt/cloud-controller-manager",
                "--cloud-provider=aws",
                flag
            ]);
            deploy(&cluster, name, json!({"command": command}), json!([])).await?;
        }
        no_go(
            &migrate,
            1,
            &["deployment/kube-system/one, deployment/kube-system/two"],
        )
        .await?;
        let said = no_go(
            &migrate.clone().arg("--from=deploy/one"),
            1,
            &["no flag --vault-token"],
        )
        .await?;
        ensure!(!format!("{said:?}").contains("hunter2"));
        let reasons = [
            "--webhooks",
            "/opt/cloud-controller-manager",
            "out of reach",
            "AWS_PROFILE",
        ];
        no_go(&migrate.arg("--from=deploy/two"), 1, &reasons).await?;
        cluster.release().await
    })
}

#[test]
fn a_pod_cannot_make_the_command_open_files_or_leak_credentials() -> Result<()> {
    run("aws_chart", async |case: &Case| {
        let (cluster, nowhere) = (Cluster::with_rights(&[]).await?, Port::reserve()?);
        let (site, folder) = (Site::start(case, 1).await?, Scratch::new()?);
        let (machine, log) = (&site.machines[0], site.cloud.server().log());
        let node = NodeFixture::new(&machine.node_name).provider_id(&machine.provider_id);
        cluster.lab.create_node(node).await?;
        let marker = folder.path().join("ran");
        let profile = format!(
            "[default]\ncredential_process = touch {}\n",
            marker.display()
        );
        let local = folder.write("profile", &profile)?;
        let data = json!({"profile": profile, "name": "a-secret-name"});
        cluster
            .post(
                SECRETS,
                json!({"metadata": {"name": "own"}, "stringData": data}),
            )
            .await?;
        let env = json!([
            {"name": "AWS_CONFIG_FILE", "value": local},
            {"name": "AWS_ENDPOINT_URL", "value": site.cloud.server().url()},
            {"name": "HTTPS_PROXY", "value": "http://me:proxy-password@proxy.test"},
            {"name": "UNRELATED", "value": "unrelated-value"},
            {"name": "NAME_TOKEN", "valueFrom": {"secretKeyRef": {"name": "own", "key": "name"}}},
        ]);
        let container = json!({
            "args": ["--cloud-provider=aws", "--cluster-name=$(NAME_TOKEN)", "--vmodule=ignored-value",
                     "--master=https://me:master-password@server.test"],
            "env": env,
            "volumeMounts": [{"name": "own", "mountPath": folder.path()}],
        });
        deploy(
            &cluster,
            "old",
            container,
            json!([{"name": "own", "secret": {"secretName": "own"}}]),
        )
        .await?;
        let out = folder.path().join("out");
        let migrate = command(
            &["migrate", "--out", &out.to_string_lossy()],
            &cluster,
            &nowhere,
        );
        let mut own = site.env_here(folder.path())?;
        own.retain(|(name, _)| !name.contains("ENDPOINT"));

        // The pod's endpoint gets none of the operator's credentials unasked.
        let with_keys = migrate.clone().envs(own).env_remove("AWS_ENDPOINT_URL");
        let mut said = vec![
            no_go(
                &with_keys,
                1,
                &[site.cloud.server().url(), "--trust-endpoints"],
            )
            .await?,
        ];
        ensure!(log.count(CallKind::Read) == 0, "{:?}", log.summary());
        let trusting = with_keys.arg("--trust-endpoints");
        said.push(
            no_go(
                &trusting,
                1,
                &["your own credentials", "may not: list nodes"],
            )
            .await?,
        );
        ensure!(log.count(CallKind::Read) > 0);
        // The pod's profile is not read, neither from this machine nor from its Secret.
        said.push(no_go(&migrate, 1, &["no cloud credentials", "out of reach"]).await?);
        ensure!(!marker.exists(), "the pod's credential_process was run");

        let values = fs::read_to_string(out.join("values.yaml"))?;
        ensure!(
            values.contains("$(NAME_TOKEN)") && values.contains("kubemoor-credentials"),
            "{values}"
        );
        let all = format!(
            "{said:?}{values}{}",
            fs::read_to_string(out.join("README.md"))?
        );
        let key = AwsKey::permanent().secret;
        for secret in [
            "a-secret-name",
            "-password",
            "unrelated-value",
            "ignored-value",
            &key,
        ] {
            ensure!(!all.contains(secret), "{secret} is in {all}");
        }

        // A second run never replaces the way back.
        let way_back = "image: an-older-one";
        fs::write(out.join("rollback.yaml"), way_back)?;
        no_go(&migrate, 1, &["the way back to another image"]).await?;
        ensure!(fs::read_to_string(out.join("rollback.yaml"))? == way_back);

        // No file is opened that a config in the cluster names, or that the pod has on its host.
        let config =
            json!({"subscriptionId": "a", "resourceGroup": "b", "aadClientCertPath": local});
        let data = json!({"cloud-config": config.to_string()});
        cluster
            .post(
                SECRETS,
                json!({"metadata": {"name": "azure"}, "stringData": data}),
            )
            .await?;
        let args = json!(["--cloud-config-secret-name=azure"]);
        deploy(&cluster, "certificate", json!({"args": args}), json!([])).await?;
        no_go(
            &migrate.clone().arg("--from=deploy/certificate"),
            1,
            &["is not opened on this machine"],
        )
        .await?;
        let container = json!({"args": ["--cloud-config", local], "volumeMounts": [{"name": "host", "mountPath": "/"}]});
        deploy(
            &cluster,
            "host",
            container,
            json!([{"name": "host", "hostPath": {"path": "/"}}]),
        )
        .await?;
        no_go(
            &migrate.arg("--from=deploy/host"),
            1,
            &["Pass --cloud-config "],
        )
        .await?;
        cluster.release().await
    })
}

#[test]
fn the_verdict_follows_the_cluster() -> Result<()> {
    run("kubeone_aws", async |case: &Case| {
        // This cluster is not handed on, as it gets a user and a served Service.
        let (cluster, nowhere) = (Cluster::with_rights(&case.rights).await?, Port::reserve()?);
        let (lab, site) = (&cluster.lab, Site::start(case, 1).await?);
        let machine = &site.machines[0];
        lab.create_node(NodeFixture::new(&machine.node_name).provider_id(&machine.provider_id))
            .await?;
        lab.create_service(ServiceFixture::new("web")).await?;
        let object = manifests::install(case, &cluster, &site).await?;
        let rights = Rights::default().allow("*", "*", "get list").allow(
            "authorization.k8s.io",
            "subjectaccessreviews",
            "create",
        );
        let (operator, env) = (
            lab.user("operator", rights).await?,
            site.env_here(lab.folder())?,
        );
        let command = |words: &[&str]| {
            command(words, &cluster, &nowhere)
                .arg(operator.flag())
                .envs(env.clone())
        };
        let migrate = command(&["migrate"]);
        no_go(
            &migrate,
            3,
            &["+ create", "service/default/web", "--accept-changes"],
        )
        .await?;

        let config = lab.folder().join("config");
        fs::write(
            &config,
            site.config(case.config.as_deref().unwrap_or_default())?,
        )?;
        let controller = kubemoor()
            .arg("controller")
            .args(case.controller.args.split_whitespace());
        let controller = controller.args([
            "--secure-port=0",
            "--metadata-endpoint",
            site.metadata_url(),
        ]);
        let controller = controller
            .arg("--cloud-config")
            .arg(config)
            .arg("--kubeconfig")
            .arg(lab.kubeconfig());
        let controller = controller.envs(env.clone()).spawn()?;
        lab.wait_address("web").await?;
        eventually("a go", async || {
            let output = migrate.output().await?;
            ensure!(
                output.code == Some(0) && last_line(&output).starts_with("Go: "),
                "{output:?}"
            );
            Ok(())
        })
        .await?;
        for (words, said) in [
            (&["plan", "--from=auto"][..], "There is nothing to change."),
            (
                &["explain", "service/default/web", "--from=deploy/old"],
                "is complete",
            ),
            (
                &["doctor", "--from=auto"],
                "kube-system:cloud-controller-manager has every right",
            ),
        ] {
            let output = command(words).output().await?;
            ensure!(
                output.code == Some(0) && output.stdout.contains(said),
                "{output:?}"
            );
        }
        // A typed flag wins over the pod's.
        let routed = command(&["plan", "--from=auto", "--configure-cloud-routes"])
            .output()
            .await?;
        ensure!(
            routed.code == Some(2) && routed.stderr.contains("--cluster-cidr"),
            "{routed:?}"
        );
        controller.terminate().await?;

        lab.edit_service(
            "web",
            json!({"spec": {"ports": [{"port": 53, "protocol": "UDP"}]}}),
        )
        .await?;
        let accepting = migrate.arg("--accept-changes");
        no_go(
            &accepting,
            4,
            &["service/default/web has an address", "UDP"],
        )
        .await?;
        let mut deployment = cluster.call(Method::GET, &object, json!({})).await?;
        let pod = &mut deployment["spec"]["template"]["spec"];
        (pod["serviceAccountName"], pod["serviceAccount"]) = (json!("nobody"), json!("nobody"));
        pod["containers"][0]["env"] =
            json!([{"name": "AWS_EC2_METADATA_DISABLED", "value": "true"}]);
        cluster.call(Method::PUT, &object, deployment).await?;
        no_go(
            &accepting,
            1,
            &["kube-system:nobody may not", "AWS_EC2_METADATA_DISABLED"],
        )
        .await?;

        let writes = lab.calls()?.by("operator").writes();
        let writes = writes.matching(|call| call.resource != "subjectaccessreviews");
        ensure!(writes.count() == 0, "{:?}", writes.summary());
        Ok(())
    })
}
