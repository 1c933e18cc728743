//! From a cloud config to an account.

use std::{sync::Arc, time::Duration};

use kubemoor_model::{Account, Cloud, ConfigError, ConnectError, ProviderId, services::Balancers};
use kubemoor_transport::{CallMetrics, Caller};
use tokio::time::timeout;
use url::Url;

use crate::{
    api::{Ec2, Elb, Endpoint, QueryClient, Service, Sts, parse_endpoint},
    auth::{AssumedRole, Keyring, Sdk},
    balancer::AwsBalancers,
    cluster::{Clues, ClusterFinder},
    config::Config,
    machines::Instances,
    overrides,
    region::Region,
    routes::Routes,
    stand_in::MetadataSettings,
    tagging::InstanceTags,
};

const NAMING_TIMEOUT: Duration = Duration::from_millis(1500);

/// What [`connect`] needs. The SDK's variables and files are read too.
pub struct Options<'a> {
    /// The cloud config, which is optional on AWS.
    pub config: Option<ConfigFile<'a>>,
    /// `--allow-untagged-cloud`.
    pub allow_untagged_cloud: bool,
    /// Replaces the address of the metadata service, however else that is set.
    pub metadata_endpoint: Option<&'a str>,
    /// Other AWS accounts are given too, so the name must tell this one from them.
    pub is_one_of_several: bool,
    /// Where calls are counted.
    pub metrics: CallMetrics,
}

/// A cloud config that has been read.
#[derive(Clone, Copy)]
pub struct ConfigFile<'a> {
    /// Its path, for messages.
    pub path: &'a str,
    /// Its content.
    pub bytes: &'a [u8],
}

/// Prepares an account. It calls a cloud API only to name one of several that has no `RoleARN`.
///
/// Instance metadata is asked only if the region, VPC, cluster ID or credentials are not given, and
/// gets 10 s to answer.
pub async fn connect(options: Options<'_>) -> Result<Account, ConnectError> {
    Ok(connect_as(options, None).await?.0)
}

/// As [`connect`], for a process that stands in for a controller on the instance `host`. What the
/// config leaves to instance metadata is taken from that provider ID.
pub async fn connect_as(
    options: Options<'_>,
    host: Option<&ProviderId>,
) -> Result<(Account, MetadataSettings), ConnectError> {
    let config = read_config(options.config)?;
    let metadata_url = match options.metadata_endpoint {
        Some(text) => Some(
            parse_endpoint(text).map_err(|cause| ConfigError::new("--metadata-endpoint", cause))?,
        ),
        None => metadata_override(&config),
    };
    let sdk = Sdk::load(metadata_url.as_ref()).await?;

    let mut missing = missing_settings(&config);
    missing.extend((!sdk.has_own_credentials()).then_some("credentials"));
    let host = host.and_then(ProviderId::as_aws);
    let host_region = || Region::of_zone(host?.zone?);
    let (region, own_instance) = match (config.region.clone().or_else(host_region), host) {
        (Some(region), Some(host)) => (region, Some(host.id.to_owned())),
        (Some(region), None) if missing.is_empty() => (region, None),
        (region, _) => {
            let own = sdk.metadata().own_instance(region, &missing).await?;
            (own.region, Some(own.id))
        }
    };

    let endpoint = |service| Endpoint::choose(service, &region, &config.overrides, sdk.settings());
    let (ec2, sts) = (endpoint(Service::EC2)?, endpoint(Service::STS)?);
    let caller = Arc::new(Caller::new(sdk.cloud_client(), options.metrics));
    let mut keyring = Keyring::new(sdk.credential_source(&region));
    if let Some(role) = config.role.clone() {
        let sts = Sts::new(QueryClient::new(caller.clone(), sts.clone(), keyring));
        keyring = Keyring::new(AssumedRole { sts, role });
    }
    let client = |endpoint| QueryClient::new(caller.clone(), endpoint, keyring.clone());
    let metadata_settings = MetadataSettings(Ec2::new(client(ec2.clone())));
    let ec2 = Ec2::new(client(ec2));
    let elb = Elb {
        classic: client(endpoint(Service::ELB)?),
        network: client(endpoint(Service::ELB_V2)?),
    };
    let sts = Sts::new(QueryClient::new(caller, sts, keyring));
    let clues = Clues {
        id: config.cluster_id.clone(),
        vpc: config.vpc.clone(),
        own_instance,
        allow_untagged: options.allow_untagged_cloud,
    };
    let must_ask = options.is_one_of_several && config.role.is_none();
    let mut account = assemble(config, region, clues, ec2, elb, sts);
    if must_ask {
        name_by_number(&mut account).await;
    }
    Ok((account, metadata_settings))
}

pub(crate) fn metadata_override(config: &Config) -> Option<Url> {
    let overrides = overrides::of_service(&config.overrides, overrides::METADATA);
    overrides.first().map(|it| it.url.clone())
}

/// The settings that a controller with this config has to ask instance metadata for.
pub(crate) fn missing_settings(config: &Config) -> Vec<&'static str> {
    let settings = [
        ("Region", config.region.is_some()),
        ("VPC", config.vpc.is_some()),
        ("KubernetesClusterID", config.cluster_id.is_some()),
    ];
    let missing = settings.into_iter().filter(|(_, given)| !given);
    missing.map(|(name, _)| name).collect()
}

/// Gives the account the name that it would have with a `RoleARN`, if AWS tells its number soon.
pub(crate) async fn name_by_number(account: &mut Account) {
    if let Ok(Ok(Some(identity))) = timeout(NAMING_TIMEOUT, account.machines.probe()).await
        && let [_, number, region] = identity.split('/').collect::<Vec<_>>()[..]
    {
        account.name = numbered(number, region);
    }
}

fn numbered(number: &str, region: &str) -> String {
    format!("AWS account {number} in {region}")
}

fn read_config(file: Option<ConfigFile<'_>>) -> Result<Config, ConfigError> {
    let Some(ConfigFile { path, bytes }) = file else {
        return Config::parse("", b"");
    };
    if bytes.trim_ascii().is_empty() {
        tracing::warn!("{path} is empty, so every setting has its default");
    }
    let config = Config::parse(path, bytes)?;
    for warning in &config.warnings {
        tracing::warn!("{warning}");
    }
    Ok(config)
}

pub(crate) fn assemble(
    config: Config,
    region: Region,
    clues: Clues,
    ec2: Ec2,
    elb: Elb,
    sts: Sts,
) -> Account {
    let name = match &config.role {
        Some(role) => numbered(&role.account, &region.to_string()),
        None => format!("AWS {region}"),
    };
    let ec2 = Arc::new(ec2);
    let cluster = Arc::new(ClusterFinder::new(ec2.clone(), clues));
    let balancers = AwsBalancers::new(ec2.clone(), elb, cluster.clone(), config.balancers.clone());
    Account {
        cloud: Cloud::Aws,
        routes: Some(Arc::new(Routes::new(
            ec2.clone(),
            cluster.clone(),
            config.route_table.clone(),
        ))),
        balancers: Some(Balancers::new(balancers, None)),
        pod_ranges: None,
        name,
        tagger: Some(Arc::new(InstanceTags {
            ec2: ec2.clone(),
            cluster: cluster.clone(),
        })),
        machines: Arc::new(Instances::new(ec2, sts, cluster, region, &config)),
    }
}
