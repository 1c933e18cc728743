//! What every case must do: initialise Nodes, give or leave pod CIDRs and routes, serve a Service.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Node;
use kubemoor_lab::{
    Lab, NodeFixture, Port, Process, Program, ServiceFixture, Tools, UNINITIALIZED_TAINT,
    has_taint, ingress_addresses,
};
use kubemoor_sim::{CallKind, Machine, NextHop};
use serde_json::json;

use super::{
    case::{Case, PodCidrs},
    cluster::Cluster,
    pod::Pod,
    site::Site,
};
use crate::frame::serving::get;

/// How many Nodes join at once where kube-controller-manager allocates, and elsewhere.
const MANY: usize = 24;
const FEW: usize = 2;
const SERVICE: &str = "web";
/// The simulator's alias ranges lie in this.
const ALIAS_RANGES: &str = "10.64.0.0/14";

struct Trial<'a> {
    case: &'a Case,
    lab: &'a Lab,
    site: &'a Site,
    controller: &'a Process,
}

pub(super) async fn run(case: &Case) -> Result<()> {
    let cluster = Cluster::with_rights(&case.rights).await?;
    let joining = case.kube_controller_manager.map_or(FEW, |_| MANY);
    let site = Site::start(case, 1 + joining).await?;
    let port = Port::reserve()?;
    let port = (case.controller.value("--secure-port") != Some("0")).then_some(&port);
    let config = case.config.as_deref();
    let mut pods = vec![Pod::start(&case.controller, config, port, &cluster, &site).await?];
    if let Some(manifest) = &case.node_manager {
        pods.push(Pod::start(manifest, None, None, &cluster, &site).await?);
    }
    let trial = Trial {
        case,
        lab: &cluster.lab,
        site: &site,
        controller: &pods[0].process,
    };
    tokio::select! {
        outcome = trial.run(port) => outcome?,
        exit = pods[pods.len() - 1].process.exited() => return Err(exit),
    }
    for pod in &pods {
        let code = pod.process.terminate().await?.code;
        ensure!(code == Some(0), "SIGTERM gave the exit code {code:?}");
        ensure!(pod.log().contains("SIGTERM"), "the log's end is missing");
    }
    let refused = cluster.lab.calls()?.forbidden().0;
    ensure!(refused.is_empty(), "RBAC refused {refused:#?}");
    cluster.release().await
}

fn pod_cidr(node: &Node) -> Option<IpNet> {
    node.spec.as_ref()?.pod_cidr.as_ref()?.parse().ok()
}

/// Whether the API server's record of who wrote which field gives the pod CIDR to `manager`.
fn was_allocated_by(manager: &str, node: &Node) -> bool {
    let mut entries = node.metadata.managed_fields.iter().flatten();
    entries.any(|entry| {
        let fields = &json!(entry.fields_v1)["f:spec"];
        entry.manager.as_deref() == Some(manager) && !fields["f:podCIDR"].is_null()
    })
}

fn is_network_available(node: &Node) -> bool {
    let mut conditions = node
        .status
        .iter()
        .flat_map(|s| s.conditions.iter().flatten());
    conditions.any(|c| c.type_ == "NetworkUnavailable" && c.status == "False")
}

impl Trial<'_> {
    async fn run(&self, port: Option<&Port>) -> Result<()> {
        let (first, all) = (&self.site.machines[..1], &self.site.machines[..]);
        // The first Node joins before kube-controller-manager runs, and so shows what we do alone.
        let node = NodeFixture::new(&first[0].node_name);
        self.lab.create_node(node).await?;
        self.wait_initialised(first).await?;
        self.lab
            .create_service(ServiceFixture::new(SERVICE))
            .await?;
        self.wait_served(first).await?;
        self.check_own_pod_cidrs().await?;

        let _kube_controller_manager = self.start_kube_controller_manager().await?;
        let joining = all[1..].iter().map(|machine| self.joining_node(machine));
        try_join_all(joining.map(|node| self.lab.create_node(node))).await?;
        self.wait_initialised(all).await?;
        self.wait_served(all).await?;
        match self.case.kube_controller_manager {
            Some(range) => self.check_shared_pod_cidrs(range).await?,
            None => self.check_own_pod_cidrs().await?,
        }
        self.check_routes().await?;

        if let Some(port) = port {
            let (status, text) = get(port, "/healthz", None).await?;
            ensure!(status == 200, "the kubelet's probe got {status}: {text}");
        }
        self.lab.delete_service(SERVICE).await?;
        self.lab.wait_service_deleted(SERVICE).await?;
        if self.case.leaves_firewalls {
            let calls = self.site.cloud.server().log();
            let writes = calls.count_where(|call| {
                call.kind == CallKind::Write && call.operation.starts_with("firewalls.")
            });
            ensure!(writes == 0, "firewalls were written {writes} times");
        }
        Ok(())
    }

    /// Only the first machine runs a node manager, so the others' Nodes come as theirs leave them.
    fn joining_node(&self, machine: &Machine) -> NodeFixture {
        let node = NodeFixture::new(&machine.node_name);
        if self.case.node_manager.is_none() {
            return node;
        }
        node.provider_id(&machine.provider_id)
            .address("InternalIP", &machine.primary_ip.to_string())
            .initialized()
    }

    async fn start_kube_controller_manager(&self) -> Result<Option<Process>> {
        let Some(range) = self.case.kube_controller_manager else {
            return Ok(None);
        };
        let process = Program::new(Tools::require("kube-controller-manager").await?)
            .args([
                "--controllers=node-ipam-controller",
                "--allocate-node-cidrs",
            ])
            .args(["--leader-elect=false", "--secure-port=0"])
            .arg(format!("--cluster-cidr={range}"))
            .arg(format!("--kubeconfig={}", self.lab.kubeconfig().display()))
            .quiet()
            .spawn()?;
        process
            .wait_for_log(r#""Caches are synced" controller="cidrallocator""#)
            .await?;
        Ok(Some(process))
    }

    /// Waits until every Node passes `test`, and returns them.
    async fn wait_nodes(&self, what: &str, test: impl Fn(&Node) -> bool) -> Result<Vec<Node>> {
        let probe = async || {
            let nodes = self.lab.nodes().list(&Default::default()).await?.items;
            if let Some(node) = nodes.iter().find(|node| !test(node)) {
                let name = &node.metadata.name;
                anyhow::bail!(
                    "{name:?} has {} and {}",
                    json!(node.spec),
                    json!(node.status)
                );
            }
            Ok(nodes)
        };
        self.controller.wait_for(what, probe).await
    }

    async fn wait_initialised(&self, machines: &[Machine]) -> Result<()> {
        let is_initialised = |node: &Node| {
            let name = node.metadata.name.as_ref();
            let machine = machines.iter().find(|m| Some(&m.node_name) == name);
            let addresses = node
                .status
                .iter()
                .flat_map(|s| s.addresses.iter().flatten());
            let addresses: Vec<_> = addresses.map(|entry| &entry.address).collect();
            let id = node.spec.as_ref().and_then(|s| s.provider_id.as_ref());
            machine.is_some_and(|machine| {
                id == Some(&machine.provider_id)
                    && addresses.contains(&&machine.primary_ip.to_string())
                    && !has_taint(node, UNINITIALIZED_TAINT)
            })
        };
        let nodes = self.wait_nodes("initialisation", is_initialised).await?;
        ensure!(nodes.len() == machines.len(), "a Node was deleted");
        Ok(())
    }

    async fn wait_served(&self, machines: &[Machine]) -> Result<()> {
        let names: BTreeSet<_> = machines.iter().map(|m| m.node_name.clone()).collect();
        let probe = async || {
            let address = ingress_addresses(&self.lab.service(SERVICE).await?).pop();
            let serving = self
                .site
                .cloud
                .serving(&address.context("it has no address")?);
            let serving = serving.context("nothing is behind its address")?;
            // On GCE the simulator counts a port only if a firewall opens it.
            let is_open = serving.ports.contains(&80);
            ensure!(is_open != self.case.leaves_firewalls, "{serving:?}");
            ensure!(serving.backends == names, "{serving:?}");
            Ok(())
        };
        self.controller.wait_for("the Service", probe).await
    }

    /// Checks the pod CIDRs while no other program allocates.
    async fn check_own_pod_cidrs(&self) -> Result<()> {
        let range = match self.case.pod_cidrs {
            PodCidrs::Range(range) => range,
            PodCidrs::AliasRange => ALIAS_RANGES.parse()?,
            PodCidrs::None => {
                let nodes = self.lab.nodes().list(&Default::default()).await?.items;
                let given: Vec<_> = nodes.iter().filter_map(pod_cidr).collect();
                ensure!(
                    given.is_empty(),
                    "upstream gives no pod CIDR, but we gave {given:?}"
                );
                return Ok(());
            }
        };
        self.wait_distinct_pod_cidrs(range).await.map(drop)
    }

    /// Checks the pod CIDRs while kube-controller-manager allocates from `range`.
    async fn check_shared_pod_cidrs(&self, range: IpNet) -> Result<()> {
        let nodes = self.wait_distinct_pod_cidrs(range).await?;
        let is_theirs = |node| was_allocated_by("kube-controller-manager", node);
        ensure!(
            self.case.pod_cidrs != PodCidrs::None || nodes.iter().all(is_theirs),
            "upstream leaves pod CIDRs to kube-controller-manager, but we gave one"
        );
        Ok(())
    }

    async fn wait_distinct_pod_cidrs(&self, range: IpNet) -> Result<Vec<Node>> {
        let nodes = self.wait_nodes("pod CIDRs", |node| pod_cidr(node).is_some());
        let nodes = nodes.await?;
        let mut seen = BTreeSet::new();
        for cidr in nodes.iter().filter_map(pod_cidr) {
            ensure!(
                range.contains(&cidr) && cidr.prefix_len() == 24,
                "{cidr} is no /24 of {range}"
            );
            ensure!(seen.insert(cidr), "two Nodes have the pod CIDR {cidr}");
        }
        Ok(nodes)
    }

    async fn check_routes(&self) -> Result<()> {
        if !self.case.routes {
            let routes = self.site.cloud.routes();
            ensure!(
                routes.is_empty(),
                "upstream makes no route, but we made {routes:?}"
            );
            return Ok(());
        }
        let nodes = self.wait_nodes("routes", is_network_available).await?;
        let routes = self.site.cloud.routes();
        ensure!(routes.len() == nodes.len(), "the routes are {routes:?}");
        for node in nodes {
            let cidr = pod_cidr(&node).context("no pod CIDR")?.to_string();
            let machine = NextHop::Machine(node.metadata.name.unwrap_or_default());
            let mut routes = routes.iter();
            let is_routed = routes.any(|r| r.destination == cidr && r.next_hop == machine);
            ensure!(is_routed, "{cidr} does not lead to {machine:?}");
        }
        Ok(())
    }
}
