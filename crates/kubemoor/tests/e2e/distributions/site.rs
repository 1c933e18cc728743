//! One site of a distribution: a simulated cloud, and the values that the manifests leave open.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use kubemoor_lab::Scratch;
use kubemoor_sim::{
    AwsCloud, AzureCloud, Cloud, Machine, MetadataServer, Placement, Pool, Vector,
    gce::{Gce, ZONES},
};

use super::{
    case::{Case, Machines, PodCidrs},
    image::Container,
};

/// Gardener and OpenShift fill in their own lists, which mix both versions of TLS as this does.
const CIPHER_SUITES: &str = "TLS_AES_128_GCM_SHA256,TLS_AES_256_GCM_SHA384,\
    TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,\
    TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384";

pub(super) struct Site {
    pub(super) cloud: Box<dyn Cloud>,
    /// The programs run on the first.
    pub(super) machines: Vec<Machine>,
    /// The first machine's metadata service. On GCE the cloud's own server is that too.
    metadata: Option<MetadataServer>,
    values: Vec<(&'static str, String)>,
    /// On GCE, credentials that need no metadata server.
    pub(super) key_file: Option<String>,
}

/// The value of a key in a simulator's own INI config.
fn ini_value(config: &str, key: &str) -> Result<String> {
    let mut lines = config.lines();
    let value = lines.find_map(|line| line.strip_prefix(key)?.strip_prefix(" = "));
    Ok(value.with_context(|| format!("no {key}"))?.to_owned())
}

impl Site {
    pub(super) async fn start(case: &Case, size: usize) -> Result<Self> {
        let mut site = match case.provider {
            "aws" => Self::aws(size).await?,
            "azure" => Self::azure(case.machines, size).await?,
            _ => Self::gce(case.pod_cidrs == PodCidrs::AliasRange, size).await?,
        };
        site.values.push(("CIPHER_SUITES", CIPHER_SUITES.into()));
        Ok(site)
    }

    async fn aws(size: usize) -> Result<Self> {
        let aws = AwsCloud::start().await?;
        let (machines, config) = (aws.add_machines(size), aws.config(""));
        Ok(Self {
            metadata: Some(MetadataServer::start(&Vector::of(&machines[0])?).await?),
            values: vec![
                ("REGION", ini_value(&config, "Region")?),
                ("VPC", ini_value(&config, "VPC")?),
                ("SUBNET", ini_value(&config, "SubnetID")?),
                ("ZONE", machines[0].zone.clone()),
            ],
            key_file: None,
            cloud: Box::new(aws),
            machines,
        })
    }

    async fn azure(kind: Machines, size: usize) -> Result<Self> {
        let azure = AzureCloud::start().await?;
        let placement = match kind {
            Machines::ScaleSet => Placement::Uniform,
            Machines::AvailabilitySet => Placement::AvailabilitySet,
            Machines::Standalone => Placement::Standalone,
        };
        let machines = azure.add_vms(&Pool::new("pool0", placement), size);
        let mut vector = Vector::of(&machines[0])?;
        let instance = azure.instance_metadata(&machines[0].node_name)?;
        vector
            .metadata
            .insert("/metadata/instance".into(), instance);
        let metadata = MetadataServer::start(&vector).await?;
        metadata.grant_identity(&azure.issue_token());
        let config = azure.config();
        let subscription = config["subscriptionId"]
            .as_str()
            .context("no subscription")?;
        Ok(Self {
            metadata: Some(metadata),
            values: vec![
                ("TENANT", AzureCloud::TENANT.into()),
                ("SUBSCRIPTION", subscription.into()),
                ("CLIENT", AzureCloud::CLIENT_ID.into()),
                ("SECRET", AzureCloud::CLIENT_SECRET.into()),
            ],
            key_file: None,
            cloud: Box::new(azure),
            machines,
        })
    }

    async fn gce(alias_ranges: bool, size: usize) -> Result<Self> {
        let gce = Gce::start().await?;
        let (machines, config) = (gce.add_machines(size), gce.config());
        for machine in &machines {
            gce.edit_instance(&machine.node_name, |settings| {
                settings.alias_range = alias_ranges;
            })?;
        }
        let (project, network) = (
            ini_value(&config, "project-id")?,
            ini_value(&config, "network-name")?,
        );
        Ok(Self {
            metadata: None,
            values: vec![
                ("TAG", format!("{project}-node")),
                ("PROJECT", project),
                ("NETWORK", network.rsplit('/').take(1).collect()),
                ("ZONE", ZONES[0].into()),
            ],
            key_file: Some(gce.service_account_key()?.to_string()),
            cloud: Box::new(gce),
            machines,
        })
    }

    /// Puts in the site's values, and the Node's name as a kubelet does.
    pub(super) fn fill(&self, text: &str) -> Result<String> {
        let mut text = text.replace("$(NODE_NAME)", &self.machines[0].node_name);
        for (name, value) in &self.values {
            text = text.replace(&format!("${{{name}}}"), value);
        }
        ensure!(!text.contains('$'), "a value is missing in {text}");
        Ok(text)
    }

    /// The cloud config, filled in and pointed at the simulator. AWS's endpoint is a variable.
    pub(super) fn config(&self, template: &str) -> Result<String> {
        let (text, url) = (self.fill(template)?, self.cloud.server().url());
        Ok(match (self.cloud.provider(), text.strip_prefix('{')) {
            ("azure", Some(rest)) => format!("{{\"resourceManagerEndpoint\": \"{url}\", {rest}"),
            ("azure", None) => format!("{text}resourceManagerEndpoint: {url}\n"),
            ("gce", _) => format!("{text}api-endpoint = {url}/compute/v1/\n"),
            _ => text,
        })
    }

    pub(super) fn metadata_url(&self) -> &str {
        let metadata = self.metadata.as_ref().map(MetadataServer::server);
        metadata.unwrap_or(self.cloud.server()).url()
    }

    /// The variables that lead a program outside a container to the simulator.
    pub(super) fn env_here(&self, folder: &Path) -> Result<Vec<(String, String)>> {
        Ok(self.cloud.controller_setup(folder)?.env)
    }

    /// Those of them that name no file.
    pub(super) fn variables(&self) -> Result<Vec<(String, String)>> {
        let mut env = self.env_here(Scratch::new()?.path())?;
        env.retain(|(name, _)| name != "SSL_CERT_FILE");
        Ok(env)
    }

    /// The same for a container, into which the simulator's CA goes at `bundle`.
    pub(super) fn env(&self, container: &Container, bundle: &str) -> Result<Vec<(String, String)>> {
        let env = self.variables()?;
        if let Some(ca) = self.cloud.server().ca_pem() {
            container.write(bundle, ca)?;
        }
        Ok(env)
    }
}
