//! From a cloud config to an account.

use std::{sync::Arc, time::Duration};

use kubemoor_metadata::Endpoint;
use kubemoor_model::{
    Account, Cloud, CloudError, ConfigError, ConnectError, ErrorClass, GceInstance, ProviderId,
};
use kubemoor_transport::{CallMetrics, Caller, cloud_client};

use crate::{
    api::Compute,
    auth::{Credentials, KeyFile, Source},
    balancer::GceBalancers,
    config::{Config, SignIn},
    machines::GceMachines,
    metadata::MetadataServer,
    names::{is_project, is_resource_name, region_of},
    network::Networking,
    project::Project,
    routes::GceRoutes,
    stand_in,
};

const METADATA_PATIENCE: Duration = Duration::from_secs(14);
const UNIVERSE_VARIABLE: &str = "GOOGLE_CLOUD_UNIVERSE_DOMAIN";
const PUBLIC_UNIVERSE: &str = "googleapis.com";

/// What [`connect`] needs.
pub struct Options {
    /// `gce.conf`, if there is one.
    pub config: Option<ConfigFile>,
    /// Replaces the metadata server's address, and `GCE_METADATA_HOST`.
    pub metadata_endpoint: Option<Endpoint>,
    /// Where calls are counted.
    pub metrics: CallMetrics,
}

/// A `gce.conf`.
pub struct ConfigFile {
    /// Where it came from, for messages.
    pub path: String,
    /// What it holds.
    pub bytes: Vec<u8>,
}

/// Opens the account that a config describes.
///
/// It makes no call to the Compute API, and asks instance metadata only for what the config leaves
/// out, giving up within 15 s.
pub async fn connect(options: Options) -> Result<Account, ConnectError> {
    Ok(assemble(open_project(options).await?))
}

/// As [`connect`], for a process that stands in for a controller on the instance `host`.
///
/// What the config leaves to instance metadata is taken from that instance, and Application Default
/// Credentials are used if there are any, whatever `token-url` says.
pub async fn connect_as(
    options: Options,
    host: Option<&ProviderId>,
) -> Result<Account, ConnectError> {
    let mut config = read_config(&options)?;
    if stand_in::has_credentials()? {
        config.sign_in = SignIn::ApplicationDefault;
    }
    let is_valid = |it: &GceInstance<'_>| {
        is_project(it.project) && is_resource_name(it.zone) && is_resource_name(it.name)
    };
    let host = host.and_then(ProviderId::as_gce).filter(is_valid);
    if let Some(host) = host {
        config.project.get_or_insert_with(|| host.project.into());
        config.local_zone.get_or_insert_with(|| host.zone.into());
    }
    let (project, networking, config) = open(options, config).await?;
    if let Some(host) = host.filter(|_| config.network.is_none()) {
        networking.assume(stand_in::network_of(&project, host).await?);
    }
    Ok(assemble((project, networking, config)))
}

fn assemble((project, networking, config): (Arc<Project>, Arc<Networking>, Config)) -> Account {
    let routes = GceRoutes::new(project.clone(), networking.clone(), &config);
    Account {
        tagger: None,
        cloud: Cloud::Gce,
        name: format!("GCE project {} in {}", project.handle, project.region),
        machines: Arc::new(GceMachines::new(project.clone(), &config)),
        routes: Some(Arc::new(routes)),
        balancers: Some(
            GceBalancers::new(project.clone(), networking, config.balancing).into_balancers(),
        ),
        pod_ranges: Some(project),
    }
}

pub(crate) async fn open_project(
    options: Options,
) -> Result<(Arc<Project>, Arc<Networking>, Config), ConnectError> {
    let config = read_config(&options)?;
    open(options, config).await
}

fn read_config(options: &Options) -> Result<Config, ConfigError> {
    let config = match &options.config {
        Some(file) => Config::parse(&file.path, &file.bytes)?,
        None => Config::parse("gce.conf", b"")?,
    };
    for warning in &config.warnings {
        tracing::warn!("{warning}");
    }
    Ok(config)
}

async fn open(
    options: Options,
    config: Config,
) -> Result<(Arc<Project>, Arc<Networking>, Config), ConnectError> {
    let endpoint = options.metadata_endpoint;
    let metadata = Arc::new(MetadataServer::new(endpoint, options.metrics.clone())?);
    let client = cloud_client(Vec::new())?;
    let caller = || Caller::new(client.clone(), options.metrics.clone());
    let source = match &config.sign_in {
        SignIn::Metadata => Source::Metadata(metadata.clone()),
        SignIn::Exchange { url, body } => {
            Source::exchange(metadata.clone(), caller(), url.clone(), body.clone())
        }
        SignIn::ApplicationDefault => {
            KeyFile::find()?.map_or_else(|| Source::Metadata(metadata.clone()), Source::KeyFile)
        }
    };
    let place = tokio::time::timeout(METADATA_PATIENCE, locate(&config, &source, &metadata));
    let (handle, zone, universe) = place.await.map_err(|_| {
        let message = "instance metadata does not answer; off GCE, set project-id and local-zone";
        CloudError::new(ErrorClass::Transient, message)
    })??;
    let (api_base, link_base) = bases(config.api_endpoint.as_deref(), &universe)?;

    let api = Compute::new(caller(), Credentials::new(source), api_base);
    let project = Arc::new(Project::new(api, handle, zone));
    let networking = Arc::new(Networking::new(
        project.clone(),
        metadata,
        link_base,
        &config,
    ));
    Ok((project, networking, config))
}

/// The project, the local zone, and the domain of the cloud's APIs.
async fn locate(
    config: &Config,
    source: &Source,
    metadata: &MetadataServer,
) -> Result<(String, String, String), CloudError> {
    let project = async {
        match &config.project {
            Some(project) => Ok(project.clone()),
            None => (metadata.default_for("project-id", "project/project-id", is_project)).await,
        }
    };
    let zone = async {
        let is_zone = |zone: &str| region_of(zone).is_some();
        match &config.local_zone {
            Some(zone) => Ok(zone.clone()),
            None => (metadata.default_for("local-zone", "instance/zone", is_zone)).await,
        }
    };
    let universe = async {
        let stated = match (source, &config.sign_in, &config.api_endpoint) {
            (Source::KeyFile(file), ..) => file.universe.clone(),
            (_, SignIn::ApplicationDefault, None) => {
                let path = "universe/universe-domain";
                match metadata.default_for("api-endpoint", path, is_domain).await {
                    Err(error) if error.class == ErrorClass::NotFound => None,
                    domain => Some(domain?),
                }
            }
            (_, SignIn::ApplicationDefault, Some(_)) => None,
            _ => kubemoor_input::env::var(UNIVERSE_VARIABLE),
        };
        let stated = stated.filter(|domain| !domain.is_empty());
        Ok(stated.unwrap_or_else(|| PUBLIC_UNIVERSE.to_owned()))
    };
    tokio::try_join!(project, zone, universe)
}

/// What the URLs of calls start with, and what links in resources start with.
fn bases(api_endpoint: Option<&str>, universe: &str) -> Result<(String, String), ConfigError> {
    let on = |host| format!("https://{host}.{universe}/compute/v1/");
    match api_endpoint {
        Some(endpoint) => Ok((endpoint.to_owned(), endpoint.to_owned())),
        None if is_domain(universe) => Ok((on("compute"), on("www"))),
        None => Err(ConfigError::new(
            format!("{UNIVERSE_VARIABLE}, or universe_domain in the credentials"),
            "must be a domain name",
        )),
    }
}

fn is_domain(text: &str) -> bool {
    text.split('.').all(is_resource_name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_endpoint_follows_the_universe() {
        let (api, links) = bases(None, PUBLIC_UNIVERSE).unwrap();
        assert_eq!(api, "https://compute.googleapis.com/compute/v1/");
        assert_eq!(links, "https://www.googleapis.com/compute/v1/");
        let (api, _) = bases(None, "apis.example").unwrap();
        assert_eq!(api, "https://compute.apis.example/compute/v1/");
        assert!(bases(None, "apis.example/x").is_err());
    }
}
