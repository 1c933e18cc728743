//! `kubemoor node`, the agent on every machine, in place of Azure's cloud-node-manager.

use std::{sync::Arc, time::Duration};

use clap::Args;
use kubemoor_controllers::{AgentSettings, Health, MachineSource, run_agent};
use kubemoor_metadata::Metadata;
use kubemoor_model::{Cloud, ConfigError, Permit};
use prometheus_client::registry::Registry;
use serde_json::json;

use crate::{
    api_server::{ApiServer, ClusterFlags},
    cli::{
        metadata::MetadataFlags,
        unsupported_flags::{NodeManager, UnsupportedFlags},
        values,
    },
    clouds::{Accounts, Connector, Setting},
    runtime,
    serve::{self, Pages, ServingFlags},
    watchdog,
};

#[derive(Args)]
pub(crate) struct Flags {
    /// This machine's Node [default: the host name]
    #[arg(long, value_name = "NAME", env = "NODE_NAME", default_value = "")]
    node_name: String,

    /// Mark a new Node NetworkUnavailable until the route controller has made its route
    #[arg(long)]
    wait_routes: bool,

    /// How often to refresh the Node's addresses
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = values::period)]
    node_status_update_frequency: Duration,

    /// On Azure, also set the beta labels for type, region and zone
    #[arg(long)]
    enable_deprecated_beta_topology_labels: bool,

    /// Show the cloud's spot, preemption and maintenance notices as a condition, Events and a taint
    #[arg(long)]
    interruption_notices: bool,

    /// If false, ask the cloud's API instead, as --cloud-config describes it
    #[arg(long, default_value_t = true)]
    use_instance_metadata: bool,

    /// The cloud's config, read only with --use-instance-metadata=false
    #[arg(long, value_name = "FILE", default_value = "")]
    cloud_config: String,

    #[command(flatten)]
    metadata: MetadataFlags,
    #[command(flatten)]
    cluster: ClusterFlags,
    #[command(flatten)]
    serving: ServingFlags,
    #[command(flatten)]
    unsupported_flags: UnsupportedFlags<NodeManager>,
}

impl Flags {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        runtime::single_threaded(runtime::until_stopped(self.start()))
    }

    async fn start(&self) -> anyhow::Result<()> {
        self.unsupported_flags.check()?;
        let node_name = self.node_name()?;
        // One reader for both jobs, so that they share a token and a rate limit.
        let metadata = self.metadata.reader()?.map(Arc::new);
        if self.metadata.cloud() == Some(Cloud::OpenStack) {
            let cause = "OpenStack's metadata lacks a Node's type and addresses, so only the boot step works there";
            return Err(ConfigError::new("--cloud-provider", cause).into());
        }
        let mut registry = serve::new_registry();
        let api_server = ApiServer::new(&self.cluster, &mut registry)?;
        let health = &api_server.health;
        let accounts = self.accounts(health, &mut registry)?;
        let pages = Pages {
            program: "cloud-node-manager",
            default_port: 0,
            metrics: registry,
            health: health.clone(),
            settings: json!({"kubemoor": {"nodeName": node_name}}),
        };
        // Upstream names the agent's check after the Node.
        health.pass(&node_name);
        self.serving.start(pages, &api_server).await?;
        let work = self.look_after(node_name, &api_server, metadata, accounts);
        watchdog::supervise(health, work).await
    }

    async fn look_after(
        &self,
        node_name: String,
        api_server: &ApiServer,
        metadata: Option<Arc<Metadata>>,
        accounts: Option<Accounts>,
    ) -> anyhow::Result<()> {
        let client = api_server.client(&Permit::unlimited())?;
        let agent = |source| {
            let settings = AgentSettings {
                node_name: node_name.clone(),
                server: api_server.address(),
                refresh_period: self.node_status_update_frequency,
                wait_routes: self.wait_routes,
                beta_labels: self.enable_deprecated_beta_topology_labels,
                notices: metadata.clone().filter(|_| self.interruption_notices),
            };
            run_agent(client.clone(), source, settings)
        };
        let Some(mut accounts) = accounts else {
            let source = metadata.clone().map(MachineSource::Metadata);
            agent(source.unwrap_or(MachineSource::NoCloud)).await;
            anyhow::bail!("the agent stopped by itself");
        };
        accounts.ready().await?;
        loop {
            match accounts.current().pop() {
                Some(account) => tokio::select! {
                    () = accounts.changed() => {}
                    () = agent(MachineSource::Api(account)) => anyhow::bail!("the agent stopped by itself"),
                },
                None => accounts.changed().await,
            }
        }
    }

    /// Lower-cased, as the kubelet does.
    fn node_name(&self) -> Result<String, ConfigError> {
        let (origin, name) = match self.node_name.trim() {
            "" => (
                "the host name",
                gethostname::gethostname().display().to_string(),
            ),
            name => ("--node-name", name.to_owned()),
        };
        let name = name.to_lowercase();
        values::object_name(origin, &name)?;
        Ok(name)
    }

    /// The one account that stands in for instance metadata, if that is asked for.
    fn accounts(
        &self,
        health: &Health,
        registry: &mut Registry,
    ) -> Result<Option<Accounts>, ConfigError> {
        if self.use_instance_metadata {
            return Ok(None);
        }
        let Some(cloud @ (Cloud::Aws | Cloud::Azure | Cloud::Gce)) = self.metadata.cloud() else {
            let cause = "needs --cloud-provider aws, azure or gce";
            return Err(ConfigError::new("--use-instance-metadata=false", cause));
        };
        let settings = vec![Setting::from_file(
            "--cloud-config",
            cloud,
            &self.cloud_config,
        )?];
        let connector = Connector {
            // The agent touches nothing that a cluster ID would mark as ours.
            allow_untagged_cloud: true,
            metadata_endpoint: self.metadata.endpoint().cloned(),
            stands_in: false,
            machine: None,
        };
        Ok(Some(Accounts::follow(
            settings, connector, health, registry,
        )))
    }
}
