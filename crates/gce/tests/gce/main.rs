//! The provider against the simulated project. A file per topic.
#![cfg(test)]

mod machines;
mod routes;
mod sign_in;

use kubemoor_gce::{ConfigFile, Options};
use kubemoor_model::{Account, Cloud, ConnectError, ProviderId};
use kubemoor_sim::{Cloud as _, Machine, gce::Gce};
use kubemoor_transport::CallMetrics;
use prometheus_client::registry::Registry;

async fn connect_to(gce: &Gce, config: String) -> Result<Account, ConnectError> {
    kubemoor_gce::connect(Options {
        config: Some(ConfigFile {
            path: "gce.conf".to_owned(),
            bytes: config.into_bytes(),
        }),
        metadata_endpoint: Some(gce.server().url().parse().unwrap()),
        metrics: CallMetrics::register(&mut Registry::default(), Cloud::Gce),
    })
    .await
}

/// With the simulator's config, and `lines` after it.
async fn account(gce: &Gce, lines: &str) -> Account {
    connect_to(gce, gce.config() + lines).await.unwrap()
}

fn ids(machines: &[Machine]) -> Vec<ProviderId> {
    let id = |machine: &Machine| ProviderId::new(machine.provider_id.as_str());
    machines.iter().map(id).collect()
}

fn calls(gce: &Gce, operation: &str) -> usize {
    gce.server().log().count_of(operation)
}
