//! What surrounds the controllers: flags, election, serving, credentials and reloading.

mod configs;
mod credentials;
mod election;
mod flags;
mod health;
pub(crate) mod manifests;
pub(crate) mod serving;
mod tls;

use std::path::Path;

use anyhow::{Context, Result};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::Api;
use kubemoor_lab::{Lab, NodeFixture, Port, Program};

use crate::kubemoor;

const LEASE: &str = "cloud-controller-manager";

/// A controller whose cloud is never there, which does for all that needs no machine.
fn controller(folder: &Path, closed: &Port) -> Result<Program> {
    let config = folder.join("gce.conf");
    std::fs::write(&config, gce_config("project-one", closed))?;
    Ok(kubemoor()
        .args(["controller", "--cloud-provider=gce", "--secure-port=0"])
        .args(["--bind-address=127.0.0.1", "--cloud-config"])
        .arg(config))
}

fn gce_config(project: &str, closed: &Port) -> String {
    let api = closed.url("http");
    format!(
        "[global]\nproject-id = {project}\nlocal-zone = us-central1-a\nnetwork-name = default\n\
         api-endpoint = {api}/compute/v1/\n"
    )
}

/// A Node that a running controller writes to, without asking any cloud.
fn on_prem(name: &str) -> NodeFixture {
    NodeFixture::new(name).label("kubemoor.io/managed", "false")
}

fn leases(lab: &Lab) -> Api<Lease> {
    Api::namespaced(lab.client(), "kube-system")
}

async fn record(lab: &Lab, name: &str) -> Result<LeaseSpec> {
    leases(lab).get(name).await?.spec.context("no spec")
}
