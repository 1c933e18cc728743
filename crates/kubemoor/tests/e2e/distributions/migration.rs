//! `kubemoor migrate` on a case, from a machine that is not in the cloud, and every command that
//! it writes.
//!
//! The cluster has work waiting, so a plan shows all that a controller would do. The plan must be
//! the same from typed flags, from the old manifest, from the patched one and from the chart.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use http::Method;
use kubemoor_lab::{NodeFixture, Port, Program, Scratch, ServiceFixture, Tools, eventually};
use kubemoor_sim::{AwsKey, AzureCloud, CallKind};
use serde_json::{Value, json};

use super::{
    case::{Case, ConfigVolume, Kind, PodCidrs},
    cluster::{Cluster, split_account},
    manifests::{self, AZURE_LOGIN, NODE_MANAGER, OLD_IMAGE},
    site::Site,
};
use crate::kubemoor;

const NEW_IMAGE: &str = "registry.test/kubemoor:new";
const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/chart");

struct Operator<'a> {
    case: &'a Case,
    cluster: &'a Cluster,
    site: &'a Site,
    folder: Scratch,
    /// A copy of the cloud config.
    config: PathBuf,
    /// Where nothing answers.
    nowhere: Port,
}

pub(super) async fn run(case: &Case) -> Result<()> {
    let cluster = Cluster::with_rights(&case.rights).await?;
    let site = Site::start(case, 2).await?;
    for machine in &site.machines {
        let node = NodeFixture::new(&machine.node_name).provider_id(&machine.provider_id);
        let node = match case.node_manager {
            Some(_) => node
                .address("InternalIP", &machine.primary_ip.to_string())
                .initialized(),
            None => node,
        };
        let node = match case
            .kube_controller_manager
            .filter(|_| case.pod_cidrs == PodCidrs::None)
        {
            Some(range) => {
                let index = usize::from(machine.node_name != site.machines[0].node_name);
                node.pod_cidr(
                    &range
                        .subnets(24)?
                        .nth(index)
                        .context("no block")?
                        .to_string(),
                )
            }
            None => node,
        };
        cluster.lab.create_node(node).await?;
    }
    cluster
        .lab
        .create_service(ServiceFixture::new("web"))
        .await?;
    let id = json!({"metadata": {"name": "ingress-uid"}, "data": {"uid": "0123456789abcdef"}});
    cluster
        .post("/api/v1/namespaces/kube-system/configmaps", id)
        .await?;
    let allocates = format!(
        "--allocate-node-cidrs={}",
        case.kube_controller_manager.is_some()
    );
    let container =
        json!({"name": "a", "image": "a", "command": ["kube-controller-manager", allocates]});
    let pod = json!({"metadata": {"name": "manager"}, "spec": {"containers": [container]}});
    cluster
        .post("/api/v1/namespaces/kube-system/pods", pod)
        .await?;
    let object = manifests::install(case, &cluster, &site).await?;
    let folder = Scratch::new()?;
    let config = folder.write(
        "config",
        site.config(case.config.as_deref().unwrap_or_default())?,
    )?;
    let operator = Operator {
        case,
        cluster: &cluster,
        site: &site,
        folder,
        config,
        nowhere: Port::reserve()?,
    };
    operator.migrate(&object).await?;
    let writes = site.cloud.server().log().count(CallKind::Write);
    ensure!(writes == 0, "the cloud was written to");
    cluster.lab.delete_service("web").await?;
    cluster.release().await
}

impl Operator<'_> {
    async fn migrate(&self, object: &str) -> Result<()> {
        let wanted = self.plan_from_typed_flags().await?;
        let verdict = self.verdict().await?;
        ensure!(
            verdict["plan"]["changes"] == wanted,
            "{:#} is not {wanted:#}",
            verdict["plan"]
        );
        let mut texts = vec![verdict.to_string()];
        for file in fs::read_dir(self.folder.path().join("out"))? {
            texts.push(fs::read_to_string(file?.path())?);
        }
        for secret in [AzureCloud::CLIENT_SECRET, &AwsKey::permanent().secret] {
            ensure!(
                texts.iter().all(|it| !it.contains(secret)),
                "a secret is in {texts:#?}"
            );
        }

        let before = self.pods(object).await?;
        self.follow("Switch the image").await?;
        let shell = if self.case.controller.through_bash {
            "-shell"
        } else {
            ""
        };
        let patched = before.replace(OLD_IMAGE, &format!("{NEW_IMAGE}{shell}"));
        ensure!(
            self.pods(object).await? == patched && patched != before,
            "{}",
            self.pods(object).await?
        );
        self.follow("Switch the image back").await?;
        ensure!(self.pods(object).await? == before);

        self.follow("Install the chart").await?;
        ensure!(
            self.pods(object).await.ok() != Some(before.clone()),
            "the old one still runs"
        );
        self.check_chart(&wanted).await?;
        self.follow("Go back from the chart").await?;
        ensure!(self.pods(object).await? == before);
        Ok(())
    }

    /// What the controller would do on its own machine, which must be what the case says.
    async fn plan_from_typed_flags(&self) -> Result<Value> {
        let args = self.site.fill(&self.case.controller.args)?;
        let words: Vec<_> = args.split_whitespace().collect();
        let start = words
            .iter()
            .position(|it| it.starts_with('/'))
            .map_or(0, |it| it + 1);
        let mut plan = kubemoor()
            .args(["plan", "--cloud-provider", self.case.provider])
            .args(&words[start..]);
        if self.case.config.is_some() {
            plan = plan.arg("--cloud-config").arg(&self.config);
        }
        let plan = plan.args(["--metadata-endpoint", self.site.metadata_url()]);
        let plan = self
            .json(plan.envs(self.site.env_here(self.folder.path())?), 3)
            .await?;
        let text = plan["changes"].to_string();
        let allocates = self.case.pod_cidrs != PodCidrs::None;
        ensure!(text.contains("podCIDR") == allocates, "{plan:#}");
        let mut resources = plan["changes"].as_array().into_iter().flatten();
        let routes = resources.any(|it| {
            it["resource"]
                .as_str()
                .is_some_and(|it| it.contains("route"))
        });
        ensure!(routes == self.case.routes, "{plan:#}");
        Ok(plan["changes"].clone())
    }

    /// A command on the operator's own machine, where instance metadata is out of reach.
    fn command(&self, name: &str) -> Result<Program> {
        let mut env = self.site.env_here(self.folder.path())?;
        // The keys must come from the pod.
        env.retain(|(name, _)| !name.contains("ACCESS_KEY") && !name.contains("METADATA"));
        let mut program = kubemoor().args([name, "--trust-endpoints"]).envs(env);
        let config = self.case.config.as_deref().unwrap_or_default();
        if config.contains(r#""useManagedIdentityExtension": true"#) {
            program = program.envs(AZURE_LOGIN);
        }
        if let Some(key) = &self.site.key_file {
            program = program.env(
                "GOOGLE_APPLICATION_CREDENTIALS",
                self.folder.write("key.json", key)?,
            );
        }
        Ok(program.arg(format!("--metadata-endpoint={}", self.nowhere.url("http"))))
    }

    async fn json(&self, program: Program, code: i32) -> Result<Value> {
        let program = program
            .arg("--kubeconfig")
            .arg(self.cluster.lab.kubeconfig());
        let output = program.args(["-o", "json"]).quiet().output().await?;
        ensure!(
            output.code == Some(code),
            "{:?}: {}{}",
            output.code,
            output.stdout,
            output.stderr
        );
        Ok(serde_json::from_str(&output.stdout)?)
    }

    fn has_config_on(&self, volumes: &[ConfigVolume]) -> bool {
        self.case.controller.value("--cloud-config").is_some()
            && volumes.contains(&self.case.config_volume)
    }

    /// Runs `migrate`, and adds a flag only after it has asked for that.
    async fn verdict(&self) -> Result<Value> {
        let mut migrate = self
            .command("migrate")?
            .args(["--accept-changes", "--image", NEW_IMAGE]);
        migrate = migrate.arg("--out").arg(self.folder.path().join("out"));
        if self.case.is_hosted {
            migrate = migrate
                .arg("--from-kubeconfig")
                .arg(self.cluster.lab.kubeconfig());
        }
        let user = "system:serviceaccount:kube-system:cloud-controller-manager";
        for (is_needed, flag, value) in [
            (
                self.has_config_on(&[ConfigVolume::Host, ConfigVolume::EmptyDir]),
                "--cloud-config",
                self.config.to_str().context("no text")?,
            ),
            (self.case.kind == Kind::StaticPod, "--controller-user", user),
        ] {
            if is_needed {
                let refusal = self.json(migrate.clone(), 1).await?;
                ensure!(
                    refusal["checks"]
                        .to_string()
                        .contains(&format!("Pass {flag} ")),
                    "{refusal:#}"
                );
                migrate = migrate.args([flag, value]);
            }
        }
        let verdict = self.json(migrate, 0).await?;
        self.check_allocators(&verdict)?;
        Ok(verdict)
    }

    fn check_allocators(&self, verdict: &Value) -> Result<()> {
        let own = match self.case.controller.value("--cidr-allocator-type") {
            Some("CloudAllocator") => Some("kubemoor for instances with an alias range"),
            _ => (self.case.pod_cidrs != PodCidrs::None).then_some("kubemoor"),
        };
        let manager = self
            .case
            .kube_controller_manager
            .map(|_| "kube-controller-manager");
        let after = match Vec::from_iter(own.into_iter().chain(manager)).join(" and ") {
            none if none.is_empty() => "neither controller".to_owned(),
            some => some,
        };
        let before = after.replace("kubemoor", "the old controller");
        let (checks, wanted) = (
            &verdict["checks"],
            format!("before, {before}; after, {after} ("),
        );
        ensure!(
            checks.to_string().contains(&wanted),
            "{wanted} is not in {checks}"
        );
        Ok(())
    }

    async fn check_chart(&self, wanted: &Value) -> Result<()> {
        let namespace = split_account(&self.case.controller.account).0;
        let from = |name| {
            let program = self
                .command(name)?
                .arg(format!("--from=deploy/{namespace}/kubemoor-controller"));
            anyhow::Ok(match self.has_config_on(&[ConfigVolume::Host]) {
                true => program.arg("--cloud-config").arg(&self.config),
                false => program,
            })
        };
        // This checks the chart's rights too, which the API server takes in a moment later.
        let migrate = from("migrate")?.arg("--accept-changes");
        let verdict = eventually("a go for the chart", async || {
            self.json(migrate.clone(), 0).await
        })
        .await?;
        let changes = &verdict["plan"]["changes"];
        ensure!(changes == wanted, "{changes:#} is not {wanted:#}");
        self.check_allocators(&verdict)?;
        let lease = "--leader-elect-resource-namespace=openshift";
        ensure!(verdict.to_string().contains(lease) == self.case.controller.args.contains(lease));
        Ok(())
    }

    /// Runs the commands under one heading of the instructions.
    async fn follow(&self, heading: &str) -> Result<()> {
        let out = self.folder.path().join("out");
        let page = fs::read_to_string(out.join("README.md"))?;
        let (_, section) = page
            .split_once(&format!("## {heading}\n"))
            .context("no such heading")?;
        let commands = section
            .split("```")
            .nth(1)
            .and_then(|it| it.strip_prefix("sh"));
        // No kubelet runs here, so no pod would ever be ready.
        let commands = commands.context("no commands")?.replace(" --wait", "");
        let mut path = vec![
            Tools::require("helm").await?,
            Tools::require("kubectl").await?,
        ];
        path.iter_mut().for_each(|program| _ = program.pop());
        path.extend(std::env::split_paths(
            &std::env::var_os("PATH").unwrap_or_default(),
        ));
        let shell = Program::new("sh").args(["-ec", &format!("cd \"$OUT\"\n{commands}")]);
        let shell = shell
            .env("PATH", std::env::join_paths(path)?)
            .env("OUT", out)
            .env("CHART", CHART);
        let shell = shell
            .env("CLOUD_CONFIG", &self.config)
            .env("MANIFESTS", self.manifests());
        let output = shell.quiet().output().await?;
        ensure!(output.code == Some(0), "{commands}\n{}", output.stderr);
        Ok(())
    }

    fn manifests(&self) -> PathBuf {
        self.cluster.lab.folder().join("manifests")
    }

    /// What decides the pods of the controller and of its node manager.
    async fn pods(&self, object: &str) -> Result<String> {
        if self.case.kind == Kind::StaticPod {
            let text = fs::read_to_string(self.manifests().join("old.json"))?;
            return Ok(serde_saphyr::from_str::<Value>(&text)?["spec"].to_string());
        }
        let namespace = split_account(&self.case.controller.account).0;
        let manager = format!("/apis/apps/v1/namespaces/{namespace}/daemonsets/{NODE_MANAGER}");
        let mut specs = String::new();
        for path in [object]
            .into_iter()
            .chain(self.case.node_manager.as_ref().map(|_| &*manager))
        {
            specs += &self.cluster.call(Method::GET, path, json!({})).await?["spec"].to_string();
        }
        Ok(specs)
    }
}
