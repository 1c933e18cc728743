//! What the values make of the chart.

use anyhow::Result;
use kubemoor_lab::{Scratch, needs};
use serde_json::{Value, json};

use super::{Helm, Objects, arguments};
use crate::render::render;

pub(super) const KUBEADM: &str = "
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
clusterName: harbour
controlPlaneEndpoint: api.harbour.example:8443
networking: {podSubnet: 10.244.0.0/16}
";
pub(super) const SAME_CLUSTER: &str = "clusterName=harbour,clusterCIDR=10.244.0.0/16,apiServer.host=api.harbour.example,apiServer.port=8443";

/// A static pod has a kubeconfig in place of a token, and the port of the pod that it replaces.
fn is_shared(flag: &&str) -> bool {
    let own = [
        "kubeconfig=",
        "--wait-for-rights=",
        "--secure-port=",
        "--route-reconciliation-period=10s",
    ];
    !own.iter().any(|part| flag.contains(part))
}

#[needs("helm")]
#[tokio::test]
async fn chart_and_render_agree() -> Result<()> {
    let helm = Helm::find().await?;
    let scratch = Scratch::new()?;
    let input = scratch.write("in.yaml", KUBEADM)?;
    for cloud in ["aws", "azure", "gce"] {
        render(&input, scratch.path(), &["--cloud-provider", cloud]).await?;
        let rendered = Objects::rendered(scratch.path())?;
        let chart = helm
            .template(&format!("cloudProvider={cloud},{SAME_CLUSTER}"))
            .await?;

        assert_eq!(
            chart.pod("DaemonSet", "node"),
            rendered.pod("DaemonSet", "node")
        );
        for (kind, component, field) in [
            ("ClusterRole", "node", "rules"),
            ("ClusterRoleBinding", "node", "subjects"),
            ("ValidatingAdmissionPolicy", "node", "spec"),
            ("ValidatingAdmissionPolicyBinding", "node", "spec"),
            ("ClusterRole", "controller", "rules"),
            ("Role", "controller", "rules"),
        ] {
            let ours = &chart.get(kind, component)[field];
            assert!(!ours.is_null(), "{kind}");
            assert_eq!(
                *ours,
                rendered.get(kind, component)[field],
                "{cloud}: {kind}"
            );
        }
        let pods = [
            chart.pod("Deployment", "controller"),
            &rendered.get("Pod", "controller")["spec"],
        ];
        let [deployed, fixed] = pods.map(|pod| {
            let mut flags: Vec<_> = arguments(pod).into_iter().filter(is_shared).collect();
            flags.sort_unstable();
            let container = &pod["containers"][0];
            let same = [
                "image",
                "command",
                "securityContext",
                "resources",
                "terminationMessagePolicy",
            ]
            .map(|f| &container[f]);
            (flags, same, &pod["hostNetwork"], &pod["dnsPolicy"])
        });
        assert_eq!(deployed, fixed, "{cloud}");
    }
    Ok(())
}

#[needs("helm")]
#[tokio::test]
async fn the_optional_parts_follow_the_values() -> Result<()> {
    let helm = Helm::find().await?;
    let plain = helm.template("cloudProvider=aws").await?;
    assert_eq!(plain.get("Deployment", "controller")["spec"]["replicas"], 2);
    assert_eq!(
        plain.pod("Deployment", "controller")["securityContext"]["runAsNonRoot"],
        true
    );
    assert!(plain.get("DaemonSet", "node-windows").is_null());
    assert!(plain.get("ServiceMonitor", "controller").is_null());
    assert!(plain.get("ConfigMap", "dashboard").is_null());

    let clouds = "clouds[0].provider=azure,clouds[1].provider=aws,clouds[2].provider=gce,clouds[2].content=x";
    let values = format!(
        "{clouds},windows.enabled=true,serviceMonitor.enabled=true,serviceMonitor.labels.a=b"
    );
    let full = helm.template(&values).await?;
    let controller = full.pod("Deployment", "controller");
    let accounts = [
        "--cloud=azure=/etc/kubernetes/azure.json",
        "--cloud=aws=",
        "--cloud=gce=/etc/kubemoor/cloud-2/config",
    ];
    assert_eq!(arguments(controller)[..3], accounts);
    assert_eq!(
        controller["volumes"][1]["secret"]["items"][0]["key"],
        "cloud-2"
    );
    assert_eq!(
        full.get("Secret", "controller")["data"],
        json!({"cloud-2": "eA=="})
    );
    assert_eq!(
        arguments(full.pod("DaemonSet", "node"))[0],
        "--cloud-provider=auto"
    );
    let windows = full.pod("DaemonSet", "node-windows");
    assert_eq!(
        windows["securityContext"]["windowsOptions"]["hostProcess"],
        true
    );
    assert_eq!(
        full.get("ServiceMonitor", "controller")["metadata"]["labels"]["a"],
        "b"
    );

    let dry = helm.template(&format!("{clouds},dryRun=true")).await?;
    assert!(arguments(dry.pod("Deployment", "controller")).contains(&"--dry-run"));
    assert!(dry.get("DaemonSet", "node").is_null());
    let rules = ["ClusterRole", "Role"].map(|kind| dry.get(kind, "controller")["rules"].as_array());
    for rule in rules.into_iter().flat_map(Option::unwrap) {
        let reads = |verb: &Value| ["get", "list", "watch"].contains(&verb.as_str().unwrap());
        let is_review = rule["resources"][0].as_str().unwrap().ends_with("reviews");
        assert!(
            is_review || rule["verbs"].as_array().unwrap().iter().all(reads),
            "{rule}"
        );
    }

    for (values, words) in [
        ("dryRun=false", "set cloudProvider"),
        ("cloudProvider=gcp", "cloudProvider"),
        ("cloudProvider=aws,dryrun=true", "dryrun"),
        ("cloudProvider=aws,clouds[0].provider=gce", "either"),
        (
            "cloudProvider=aws,allocateNodeCIDRs=true",
            "needs clusterCIDR",
        ),
        (
            "cloudProvider=aws,cloudConfig.content=a,cloudConfig.secretName=b",
            "only one",
        ),
    ] {
        let output = helm.run(&["template"], values).await?;
        assert!(
            output.code == Some(1) && output.stderr.contains(words),
            "{}",
            output.stderr
        );
    }
    Ok(())
}

#[needs("helm")]
#[tokio::test]
async fn allocating_names_the_allocator_after_the_users_own_list() -> Result<()> {
    let helm = Helm::find().await?;
    for (own, expected) in [
        ("--v=2", &["*,nodeipam"][..]),
        (
            r"--controllers=*\,-nodeipam",
            &["*,-nodeipam", "*,nodeipam"],
        ),
        ("--controllers=route", &["route"]),
    ] {
        let values = "cloudProvider=aws,clusterCIDR=10.244.0.0/16,allocateNodeCIDRs=true";
        let objects = helm
            .template(&format!("{values},controller.extraArgs={{{own}}}"))
            .await?;
        let lists = arguments(objects.pod("Deployment", "controller")).into_iter();
        let lists: Vec<_> = lists
            .filter_map(|flag| flag.strip_prefix("--controllers="))
            .collect();
        assert_eq!(lists, expected);
    }
    Ok(())
}

#[needs("helm")]
#[tokio::test]
async fn configs_are_reloaded_unless_one_is_a_host_file() -> Result<()> {
    let helm = Helm::find().await?;
    let secret = "clouds[0].provider=aws,clouds[0].secretName=aws";
    for (values, reloads) in [
        (secret.to_owned(), true),
        (
            format!("{secret},clouds[1].provider=gce,clouds[1].hostPath=/gce.conf"),
            false,
        ),
    ] {
        let objects = helm.template(&values).await?;
        let flags = arguments(objects.pod("Deployment", "controller"));
        assert_eq!(flags.contains(&"--enable-dynamic-reloading=true"), reloads);
    }
    Ok(())
}

#[needs("helm")]
#[tokio::test]
async fn a_pod_that_fails_at_start_is_not_available_and_says_why() -> Result<()> {
    let helm = Helm::find().await?;
    let open = "controller.extraArgs={--authorization-always-allow-paths=/metrics}";
    let chart = helm.template(&format!("cloudProvider=aws,{open}")).await?;
    for (kind, component) in [("Deployment", "controller"), ("DaemonSet", "node")] {
        assert_eq!(chart.get(kind, component)["spec"]["minReadySeconds"], 10);
        let container = &chart.pod(kind, component)["containers"][0];
        assert_eq!(
            container["terminationMessagePolicy"],
            "FallbackToLogsOnError"
        );
    }
    // Kubernetes calls a Deployment available while it lacks no more than this many replicas.
    let strategy = &chart.get("Deployment", "controller")["spec"]["strategy"];
    assert_eq!(strategy["rollingUpdate"]["maxUnavailable"], 1);
    let pod = chart.pod("Deployment", "controller");
    assert_eq!(
        pod["containers"][0]["readinessProbe"]["httpGet"]["path"],
        "/readyz"
    );
    assert!(arguments(pod).contains(&"--authorization-always-allow-paths=/healthz,/readyz"));
    Ok(())
}

#[needs("helm")]
#[tokio::test]
async fn the_controller_is_root_only_to_read_a_host_file() -> Result<()> {
    let helm = Helm::find().await?;
    for (values, user) in [
        ("cloudProvider=azure", 0),
        ("cloudProvider=gce,cloudConfig.hostPath=/etc/gce.conf", 0),
        ("cloudProvider=azure,cloudConfig.secretName=azure", 65532),
        ("cloudProvider=azure,controller.runAsUser=1000", 1000),
        ("cloudProvider=aws,controller.runAsUser=0", 0),
    ] {
        let chart = helm.template(values).await?;
        let pod = chart.pod("Deployment", "controller");
        assert_eq!(pod["securityContext"]["runAsUser"], user, "{values}");
        assert_eq!(pod["securityContext"]["runAsNonRoot"], user != 0);
        let capabilities = &pod["containers"][0]["securityContext"]["capabilities"];
        assert_eq!(*capabilities, json!({"drop": ["ALL"]}));
    }
    Ok(())
}
