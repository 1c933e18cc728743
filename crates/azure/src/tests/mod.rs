//! The provider against the simulator. These tests live in the crate, because a test cannot set
//! the environment through which a user would name the simulator's CA.

mod config;
mod machines;
mod routes;
mod sign_in;
mod verdicts;

use kubemoor_model::{Account, ConnectError, ProviderId};
use kubemoor_sim::{AzureCloud, CallKind, Cloud, Machine};
use kubemoor_transport::{CallMetrics, cloud_client};
use prometheus_client::registry::Registry;
use serde_json::Value;

use crate::{Options, assemble, config::Config};

/// Nothing listens here.
pub(crate) const NO_METADATA: &str = "http://127.0.0.1:1";

pub(crate) fn try_connect(
    cloud: &AzureCloud,
    config: &Value,
    env: &[(&str, &str)],
    metadata: &str,
) -> Result<Account, ConnectError> {
    let options = Options {
        config_path: "azure.json".to_owned(),
        config: config.to_string().into_bytes(),
        metadata_endpoint: Some(metadata.to_owned()),
        metrics: CallMetrics::register(&mut Registry::default(), kubemoor_model::Cloud::Azure),
    };
    let env = |name: &str| {
        env.iter()
            .find(|(set, _)| *set == name)
            .map(|(_, value)| value.to_string())
    };
    let config = Config::parse(&options.config_path, &options.config, &env)?;
    let ca = reqwest::Certificate::from_pem(cloud.server().ca_pem().unwrap().as_bytes()).unwrap();
    assemble(config, options, cloud_client(vec![ca])?)
}

/// Connects with the simulator's config, in which `changes` replace keys.
pub(crate) fn connect_with(cloud: &AzureCloud, changes: Value) -> Account {
    try_connect(cloud, &changed(cloud.config(), changes), &[], NO_METADATA).unwrap()
}

pub(crate) fn changed(mut config: Value, changes: Value) -> Value {
    config
        .as_object_mut()
        .unwrap()
        .extend(changes.as_object().cloned().unwrap_or_default());
    config
}

/// `text` as Windows PowerShell saves it.
fn as_utf_16(text: &str) -> Vec<u8> {
    let units = "\u{feff}".encode_utf16().chain(text.encode_utf16());
    units.flat_map(u16::to_le_bytes).collect()
}

async fn start() -> (AzureCloud, Account) {
    let cloud = AzureCloud::start().await.unwrap();
    let account = connect_with(&cloud, Value::Null);
    (cloud, account)
}

fn ids(machines: &[Machine]) -> Vec<ProviderId> {
    machines
        .iter()
        .map(|machine| ProviderId::new(machine.provider_id.as_str()))
        .collect()
}

/// The reads since the last time that this was asked.
fn take_reads(cloud: &AzureCloud) -> usize {
    let reads = cloud.server().log().count(CallKind::Read);
    cloud.server().log().reset();
    reads
}
