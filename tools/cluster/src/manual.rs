//! The manual's steps, as an operator types them. All that is added is the way to the simulator.

use std::fs;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Node;
use kubemoor_lab::within;
use serde_json::{Value, json};

use crate::cluster::{Cluster, PATIENCE};
use crate::controllers::{self, Visitor};
use crate::machine::{METADATA_URL, Machine};
use crate::plan::with_commas;
use crate::{media, say};

/// From docs/reference/packages.md.
const ENABLE_BOOT_STEP: &str = "
    systemctl enable kubemoor-kubelet.service
    mkdir -p /etc/systemd/system/kubelet.service.d
    ln -s /usr/share/kubemoor/kubelet.service.d/50-kubemoor.conf /etc/systemd/system/kubelet.service.d/
    systemctl daemon-reload";
/// From docs/reference/boot.md. A kubeadm command follows, with [`NODE_NAME`].
const RUN_BOOT_STEP: &str = "
    systemctl start kubemoor-kubelet
    . /etc/kubernetes/node.env";
const NODE_NAME: &str = r#"--node-name="$KUBELET_NODE_NAME""#;

/// Goes from one bare machine to a cluster whose Nodes are all ready.
pub(crate) async fn install(cluster: &Cluster) -> Result<()> {
    let (plan, first) = (&cluster.plan, &cluster.control_plane);
    say(format!("Installing the package on {}", first.name));
    provision(cluster, first).await?;
    first
        .run(&import("/run/media/control-plane-images/*"))
        .await?;
    controllers::write_cloud_config(cluster)?;
    write_kubeadm_files(cluster)?;
    render(cluster).await?;
    say("kubeadm init");
    let init = format!("{RUN_BOOT_STEP}\nkubeadm init --config switch/kubeadm.yaml {NODE_NAME}");
    first.run(&init).await?;
    cluster.sign_in().await?;
    deploy(cluster).await?;
    let workers = cluster.cloud.add_machines(usize::from(plan.nodes) - 1);
    try_join_all(workers.iter().map(|it| join(cluster, &it.node_name))).await?;
    wait_ready(cluster, first).await?;
    if plan.upstream {
        controllers::stop_ours(cluster).await?;
        controllers::start(cluster, Visitor::Upstream).await?;
    }
    say(format!("{} Nodes are ready, with routes", plan.nodes));
    Ok(())
}

/// Boots a machine that the cloud has, and makes it a ready Node.
pub(crate) async fn join(cluster: &Cluster, name: &str) -> Result<Arc<Machine>> {
    let machine = cluster.boot_worker(name).await?;
    provision(cluster, &machine).await?;
    say(format!("kubeadm join on {name}"));
    let invite = "kubeadm token create --print-join-command";
    let command = cluster.control_plane.run(invite).await?;
    let command = command.trim();
    let lenient = "--ignore-preflight-errors=SystemVerification";
    let join = format!("{RUN_BOOT_STEP}\n{command} {NODE_NAME} {lenient}");
    machine.run(&join).await?;
    wait_ready(cluster, &machine).await?;
    Ok(machine)
}

/// Moves every machine, the controller and the agents to the checkout's packages.
pub(crate) async fn upgrade(cluster: &Cluster) -> Result<()> {
    *cluster.packages.lock() = media::CURRENT;
    for machine in cluster.machines() {
        machine.run(&install_packages(media::CURRENT)).await?;
        // The kubelet needs no restart, and one would mark its pods unready for a moment.
        let restart = "systemctl daemon-reload; systemctl restart kubemoor-kubelet";
        machine.run(restart).await?;
    }
    render(cluster).await?;
    deploy(cluster).await?;
    let agents = "-n kube-system rollout status --timeout=6m daemonset/kubemoor-node";
    cluster.kubectl(agents).await.map(drop)
}

/// Waits until a machine's Node is initialised, Ready and has its routes.
pub(crate) async fn wait_ready(cluster: &Cluster, machine: &Machine) -> Result<()> {
    let nodes = cluster.admin()?.nodes();
    within(PATIENCE, &format!("Node {}", machine.name), async || {
        let node = nodes.get(&machine.name).await?;
        ensure!(has(&node, "Ready", "True"), "it is not Ready");
        ensure!(has(&node, "NetworkUnavailable", "False"), "it has no route");
        let mut taints = node.spec.iter().flat_map(|it| it.taints.iter().flatten());
        let taint = taints.find(|taint| !taint.key.starts_with("node-role."));
        ensure!(taint.is_none(), "it has {taint:?}");
        Ok(())
    })
    .await
}

fn has(node: &Node, kind: &str, status: &str) -> bool {
    let mut conditions = node
        .status
        .iter()
        .flat_map(|it| it.conditions.iter().flatten());
    conditions.any(|it| it.type_ == kind && it.status == status)
}

/// Loads the images, installs the package and turns the boot step on.
async fn provision(cluster: &Cluster, machine: &Machine) -> Result<()> {
    // A machine has no DMI files, so it is told its cloud too.
    let flags = format!(
        "--cloud-provider={} --metadata-endpoint={METADATA_URL}",
        cluster.plan.cloud
    );
    machine.write(
        "/etc/default/kubemoor",
        format!("KUBEMOOR_KUBELET_ARGS={flags}\n"),
    )?;
    let drop_ins = "/etc/systemd/system/kubemoor-kubelet.service.d";
    fs::create_dir(machine.file(drop_ins))?;
    let allow = "[Service]\nIPAddressAllow=127.0.0.1\n";
    machine.write(&format!("{drop_ins}/simulator.conf"), allow)?;
    let (images, packages) = (
        import("/run/media/images/*"),
        install_packages(*cluster.packages.lock()),
    );
    machine
        .run(&format!("{images}\n{packages}{ENABLE_BOOT_STEP}"))
        .await
        .map(drop)
}

fn install_packages(folder: &str) -> String {
    let image = import(&format!("{folder}/*[0-9].oci.tar"));
    format!("{image}\ndpkg -i {folder}/*.deb")
}

fn import(archives: &str) -> String {
    format!(r#"for image in {archives}; do ctr -n k8s.io images import "$image"; done"#)
}

fn write_kubeadm_files(cluster: &Cluster) -> Result<()> {
    let (plan, first) = (&cluster.plan, &cluster.control_plane);
    let address = first
        .network
        .addresses()
        .first()
        .context("the machine has no address")?;
    let settings = [
        ("$ADDRESS", address.to_string()),
        ("$KUBERNETES_VERSION", cluster.versions.kubernetes.clone()),
        ("$ETCD_VERSION", cluster.versions.etcd.clone()),
        ("$REPOSITORY", media::REPOSITORY.to_owned()),
        ("$POD_RANGES", with_commas(&plan.pod_ranges())),
        ("$SERVICE_RANGES", with_commas(&plan.service_ranges())),
        ("$PROXY_MODE", plan.proxy_mode.clone()),
    ];
    let template = include_str!("kubeadm.yaml").to_owned();
    let text = (settings.iter()).fold(template, |text, (name, value)| text.replace(name, value));
    first.write("/root/kubeadm.yaml", text)?;
    // etcd 3.4 has neither of the paths that kubeadm probes.
    let probe = json!({"httpGet": {"path": "/health"}});
    let etcd = json!({"name": "etcd", "livenessProbe": probe, "readinessProbe": probe, "startupProbe": probe});
    fs::create_dir(first.file("/root/patches"))?;
    first.write(
        "/root/patches/etcd.json",
        json!({"spec": {"containers": [etcd]}}).to_string(),
    )
}

/// The name of the image in the packages that are installed.
pub(crate) async fn image_name(cluster: &Cluster) -> Result<String> {
    let read = format!(
        "tar -xOf {}/*[0-9].oci.tar manifest.json",
        *cluster.packages.lock()
    );
    let manifest: Value = serde_json::from_str(&cluster.control_plane.run(&read).await?)?;
    let name = manifest[0]["RepoTags"][0].as_str();
    Ok(name.context("the image has no name")?.to_owned())
}

/// From docs/reference/render.md.
async fn render(cluster: &Cluster) -> Result<()> {
    let command = format!(
        "kubemoor render --kubeadm kubeadm.yaml --cloud-provider {} --cloud-config {} --image {} --out switch {}",
        cluster.plan.cloud,
        controllers::cloud_config_path(cluster),
        image_name(cluster).await?,
        cluster.plan.render_flags.join(" "),
    );
    cluster.control_plane.run(&command).await.map(drop)
}

/// Starts the controller and the agents, or updates them.
async fn deploy(cluster: &Cluster) -> Result<()> {
    let first = &cluster.control_plane;
    let metadata_flag = format!("--metadata-endpoint={METADATA_URL}");
    if cluster.plan.chart {
        say("helm install");
        let values = chart_values(cluster, &image_name(cluster).await?, &metadata_flag)?;
        first.write("/root/values.json", values.to_string())?;
        let sets = cluster.plan.chart_values.iter();
        let sets: String = sets.map(|value| format!(" --set '{value}'")).collect();
        let chart = format!("{}/*.tgz", *cluster.packages.lock());
        let helm = format!("helm upgrade --install kubemoor {chart} -f values.json{sets} --wait");
        return first.run(&helm).await.map(drop);
    }
    say("Applying render's manifests");
    let agent = fs::read_to_string(first.file("/root/switch/node-agent.yaml"))?;
    let mut agent: Value = serde_saphyr::from_str(&agent)?;
    let container = &mut agent["spec"]["template"]["spec"]["containers"][0];
    controllers::extend(&mut container["args"], [json!(metadata_flag)]);
    first.write("/root/node-agent.json", agent.to_string())?;
    controllers::start_ours(cluster).await?;
    let apply = "apply -f switch/rbac.yaml -f node-agent.json";
    cluster.kubectl(apply).await.map(drop)
}

fn chart_values(cluster: &Cluster, image: &str, metadata_flag: &str) -> Result<Value> {
    let plan = &cluster.plan;
    let (repository, tag) = image.rsplit_once(':').context("the image has no tag")?;
    let way = controllers::WayToCloud::of(cluster);
    let families = match plan.dual_stack && plan.cloud == "aws" {
        true => json!(["ipv4", "ipv6"]),
        false => json!([]),
    };
    Ok(json!({
        "cloudProvider": plan.cloud,
        "cloudConfig": {"hostPath": controllers::cloud_config_path(cluster)},
        "clusterCIDR": with_commas(&plan.pod_ranges()),
        "image": {"repository": repository, "tag": tag},
        "controller": {"env": way.env, "extraVolumes": way.volumes, "extraVolumeMounts": way.mounts},
        "agent": {"extraArgs": [metadata_flag], "ipFamilies": families},
    }))
}
