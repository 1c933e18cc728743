//! The Azure provider: machines, routes, load balancers and pod CIDR sizes, through Azure Resource Manager.

mod arm;
mod auth;
mod balancer;
mod compute;
mod config;
mod machines;
mod pod_ranges;
pub mod registry;
mod routes;
mod tags;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use kubemoor_model::{Account, Cloud, ConnectError};
use kubemoor_transport::{CallMetrics, Caller, cloud_client, metadata_client};

pub use crate::config::{asks_to_disable, may_be_cut, needs};
use crate::{
    arm::Arm, auth::SignIn, balancer::AzureBalancers, config::Config, machines::AzureMachines,
    pod_ranges::MaskTags, routes::AzureRoutes,
};

const DEFAULT_METADATA_ENDPOINT: &str = "http://169.254.169.254";

/// What [`connect`] needs.
pub struct Options {
    /// Where the config came from, for messages.
    pub config_path: String,
    /// The content of `azure.json`.
    pub config: Vec<u8>,
    /// Scheme, host and port that replace the metadata service's, for managed identities.
    pub metadata_endpoint: Option<String>,
    /// Where calls are counted.
    pub metrics: CallMetrics,
}

/// Checks the config and the `AZURE_*` variables, and sets up their account.
///
/// It makes no call: endpoints are discovered, and tokens fetched, when first needed.
pub async fn connect(options: Options) -> Result<Account, ConnectError> {
    let config = Config::parse(&options.config_path, &options.config, &variable)?;
    assemble(config, options, cloud_client(Vec::new())?)
}

fn variable(name: &str) -> Option<String> {
    kubemoor_input::env::var(name).filter(|value| !value.is_empty())
}

fn assemble(
    config: Config,
    options: Options,
    client: reqwest::Client,
) -> Result<Account, ConnectError> {
    let metadata = Caller::new(metadata_client()?, options.metrics.clone());
    let metadata_endpoint = options
        .metadata_endpoint
        .unwrap_or_else(|| DEFAULT_METADATA_ENDPOINT.to_owned());
    let sign_in = SignIn::new(config.cloud, config.credential, metadata, metadata_endpoint)
        .with_network_tenant(config.network_tenant);
    let arm = Arc::new(Arm::new(
        Caller::new(client, options.metrics),
        sign_in,
        config.user_agent,
    ));
    let routes = config.route_table.map(|table| {
        Arc::new(AzureRoutes {
            arm: arm.clone(),
            table,
        }) as _
    });
    Ok(Account {
        tagger: None,
        cloud: Cloud::Azure,
        name: format!("Azure subscription {}", config.machines.subscription),
        machines: Arc::new(AzureMachines::new(arm.clone(), config.machines)),
        routes,
        balancers: Some(AzureBalancers::assemble(arm.clone(), config.balancers)),
        pod_ranges: Some(Arc::new(MaskTags(arm))),
    })
}
