//! What `cargo xtask package` makes of the real binary, in use.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::{Api, api::PostParams};
use kubemoor_lab::{Kubelet, Lab, NodeFixture, Program, Rights, Tools};
use kubemoor_package::{DEFAULT_IMAGE, Packages, Release, shell_image_name};
use kubemoor_sim::{Cloud, MetadataServer, Vector, gce::Gce};
use serde_json::{Value, from_value, json};

use crate::{
    chart::{Helm, Objects},
    render::render,
};

const KUBEADM: &str = "
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
controllerManager:
  extraArgs: [{name: cloud-config, value: /etc/kubernetes/gce.conf}]
";

#[tokio::test]
#[ignore = "needs root and containerd: cargo xtask test --kubelet"]
async fn each_package_initialises_a_node_and_the_image_does_under_a_real_kubelet() -> Result<()> {
    let lab = Lab::start().await?;
    let binary = Path::new(env!("CARGO_BIN_EXE_kubemoor"));
    let packages = Release::for_tests(binary, DEFAULT_IMAGE)?.pack(&lab.folder().join("dist"))?;
    unpacked_programs_initialise_nodes(&lab, &packages).await?;

    let vector = Vector::named("gce/plain")?;
    let service = MetadataServer::start(&vector).await?;
    let manifests = lab.folder().join("manifests");
    fs::create_dir(&manifests)?;
    let flags = [
        "--cloud-provider=external".to_owned(),
        format!("--hostname-override={}", vector.node),
    ];
    let shell_image = packages.shell_image.context("no image with a shell")?;
    let images = [packages.image.as_path(), &shell_image];
    let kubelet = Kubelet::start(&lab, &manifests, &images, &flags).await?;
    let registration = async || Ok(lab.nodes().get(&vector.node).await?);
    kubelet.process.wait_for("the Node", registration).await?;

    start_charts_agent(&lab, &vector.node, &service).await?;
    let node = lab.wait_initialized(&vector.node).await?;
    assert_eq!(
        node.spec.unwrap().provider_id.unwrap(),
        vector.expect["providerID"]
    );
    assert_eq!(
        lab.calls()?.by("kubemoor-node").forbidden().summary(),
        [""; 0]
    );

    let gce = Gce::start().await?;
    let (rendered, log) = (static_pod(&lab, &gce).await?, lab.folder().join("log"));
    let pods = Api::<Pod>::namespaced(lab.client(), "kube-system");
    let name = rendered["metadata"]["name"].as_str().context("no name")?;
    let mirror = format!("{name}-{}", vector.node);
    for pod in [
        rendered.clone(),
        behind_the_log_wrapper(rendered.clone(), &log)?,
        behind_bash(rendered)?,
    ] {
        let file = manifests.join("cloud-controller-manager.yaml");
        fs::write(file, pod.to_string())?;
        let replaced = async || {
            let found = json!(pods.get(&mirror).await?);
            let args = |pod: &Value| pod["spec"]["containers"][0]["args"].clone();
            ensure!(args(&found) == args(&pod), "the former pod is still there");
            Ok(())
        };
        kubelet.process.wait_for("the pod", replaced).await?;
        // This Node has no agent, so only the controller can serve it.
        let machine = gce.add_machines(1).remove(0);
        lab.create_node(NodeFixture::new(&machine.node_name).provider_id(&machine.provider_id))
            .await?;
        lab.wait_initialized(&machine.node_name).await?;
    }
    let log = fs::read_to_string(log)?;
    ensure!(
        log.contains("initialised the Node") && log.contains("SIGTERM"),
        "{log}"
    );
    Ok(())
}

/// The pod in the form of GCP's own: it has no command, and its first flags are the wrapper's.
fn behind_the_log_wrapper(mut pod: Value, log: &Path) -> Result<Value> {
    let volume = json!({"name": "log", "hostPath": {"path": log, "type": "FileOrCreate"}});
    let volumes = pod["spec"]["volumes"].as_array_mut();
    volumes.context("no volumes")?.push(volume);
    let container = &mut pod["spec"]["containers"][0];
    let mount = json!({"name": "log", "mountPath": "/var/log/controller.log"});
    let mounts = container["volumeMounts"].as_array_mut();
    mounts.context("no mounts")?.push(mount);
    let wrapper = [
        "--log-file=/var/log/controller.log",
        "--also-stdout=false",
        "--redirect-stderr=true",
        "/cloud-controller-manager",
    ];
    let flags: Vec<String> = from_value(container["args"].take())?;
    container["args"] = wrapper.map(String::from).into_iter().chain(flags).collect();
    container["command"] = Value::Null;
    Ok(pod)
}

/// The pod in the form of OpenShift's, whose script ends by becoming the controller.
fn behind_bash(mut pod: Value) -> Result<Value> {
    let container = &mut pod["spec"]["containers"][0];
    let flags: Vec<String> = from_value(container["args"].take())?;
    let script = format!("exec /bin/gcp-cloud-controller-manager {}", flags.join(" "));
    container["image"] = json!(shell_image_name(DEFAULT_IMAGE));
    container["command"] = json!(["/bin/bash", "-c"]);
    container["args"] = json!([script]);
    Ok(pod)
}

async fn succeeds(program: Program) -> Result<()> {
    let output = program.output().await?;
    ensure!(output.code == Some(0), "{}", output.stderr);
    Ok(())
}

async fn unpacked_programs_initialise_nodes(lab: &Lab, packages: &Packages) -> Result<()> {
    let folder = lab.folder().join("unpacked");
    let deb = Program::new("dpkg-deb")
        .arg("--extract")
        .args([&packages.deb, &folder]);
    succeeds(deb).await?;
    let tar = Program::new("tar")
        .args(["--strip-components=1", "-xf"])
        .arg(&packages.tarball);
    succeeds(tar.arg("-C").arg(&folder)).await?;

    let user = lab.user("agent", Rights::node_manager()).await?;
    for (program, vector) in [
        ("kubemoor", "aws/plain"),
        ("usr/bin/kubemoor", "azure/vmss-zonal"),
    ] {
        let vector = Vector::named(vector)?;
        let service = MetadataServer::start(&vector).await?;
        lab.create_node(NodeFixture::new(&vector.node)).await?;
        let agent = Program::new(folder.join(program)).args(["node", "--node-name", &vector.node]);
        let _agent = agent.arg(user.flag()).args(service.flags()).spawn()?;
        lab.wait_initialized(&vector.node).await?;
    }
    Ok(())
}

/// The rendered pod, with its rights applied. Only what lies outside the lab is changed in it: the
/// machine's files, and the cloud's addresses.
async fn static_pod(lab: &Lab, gce: &Gce) -> Result<Value> {
    let out = lab.folder().join("rendered");
    let input = lab.folder().join("kubeadm.yaml");
    fs::write(&input, KUBEADM)?;
    render(&input, &out, &["--cloud-provider=gce"]).await?;
    let kubectl = Tools::require("kubectl").await?;
    let kubectl = Program::new(kubectl)
        .arg("--kubeconfig")
        .arg(lab.kubeconfig());
    let apply = kubectl
        .clone()
        .args(["apply", "--filename"])
        .arg(out.join("rbac.yaml"));
    succeeds(apply).await?;
    let check = kubectl
        .clone()
        .args(["apply", "--dry-run=server", "--filename"]);
    succeeds(check.arg(out.join("node-agent.yaml"))).await?;

    // The administrator's kubeconfig, acting as the user of kubeadm's controller-manager.conf.
    let flattened = kubectl.args(["config", "view", "--raw", "--flatten", "-o=json"]);
    let mut kubeconfig: Value = serde_json::from_str(&flattened.output().await?.stdout)?;
    kubeconfig["users"][0]["user"]["as"] = json!("system:kube-controller-manager");
    let kubeconfig_path = lab.folder().join("controller-manager.conf");
    fs::write(&kubeconfig_path, kubeconfig.to_string())?;

    let setup = gce.controller_setup(lab.folder())?;
    let mut pod = Objects::rendered(&out)?.get("Pod", "controller").clone();
    pod["spec"]["volumes"][0]["hostPath"]["path"] = json!(kubeconfig_path);
    pod["spec"]["volumes"][1]["hostPath"]["path"] = json!(setup.config);
    let container = &mut pod["spec"]["containers"][0];
    let variables = setup.env.iter();
    container["env"] = variables
        .map(|(name, value)| json!({"name": name, "value": value}))
        .collect();
    let endpoint = format!("--metadata-endpoint={}", gce.server().url());
    let arguments = container["args"].as_array_mut().context("no arguments")?;
    arguments.push(json!(endpoint));
    Ok(pod)
}

/// Does what the DaemonSet controller and the ServiceAccount admission plug-in would do.
async fn start_charts_agent(lab: &Lab, node: &str, service: &MetadataServer) -> Result<()> {
    let helm = Helm::find().await?;
    let url = lab.url();
    let (_, port) = url.rsplit_once(':').context("no port")?;
    let [_, endpoint] = service.flags();
    let values = format!(
        "cloudProvider=gce,apiServer.host=127.0.0.1,apiServer.port={port},agent.extraArgs[0]={endpoint}"
    );
    let installed = helm.install(lab, &values).await?;

    let ca = fs::read_to_string(lab.folder().join("ca.crt"))?;
    let ca = json!({"metadata": {"name": "kube-root-ca.crt"}, "data": {"ca.crt": ca}});
    let maps = Api::<ConfigMap>::namespaced(lab.client(), "kube-system");
    maps.create(&PostParams::default(), &from_value(ca)?)
        .await?;
    let namespace = json!({"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}});
    let sources = json!([
        {"serviceAccountToken": {"path": "token"}},
        {"configMap": {"name": "kube-root-ca.crt"}},
        {"downwardAPI": {"items": [namespace]}},
    ]);
    let mut spec = installed.pod("DaemonSet", "node").clone();
    spec["nodeName"] = json!(node);
    spec["volumes"] = json!([{"name": "token", "projected": {"sources": sources}}]);
    spec["containers"][0]["volumeMounts"] =
        json!([{"name": "token", "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"}]);
    let pod = from_value(json!({"metadata": {"name": "agent"}, "spec": spec}))?;
    let pods = Api::<Pod>::namespaced(lab.client(), "kube-system");
    pods.create(&PostParams::default(), &pod).await?;
    Ok(())
}
