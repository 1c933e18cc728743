//! Services of type `LoadBalancer`, on every cloud.
//!
//! The [`coordinator`] gives each Service to an account's [`desk`], whose worker drives that
//! cloud's reconciler, and writes back to the Service what the worker found.

mod backends;
pub(crate) mod cluster_id;
mod coordinator;
mod desk;
pub(crate) mod index;
pub(crate) mod lock;
mod node_sync;
mod plan;
pub(crate) mod preview;
pub(crate) mod record;
pub(crate) mod wire;

use std::{sync::Arc, time::Duration};

use kubemoor_model::Permit;
use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
};

use self::{coordinator::Coordinator, desk::Desk, index::ServiceIndex, lock::ResourceLock};
use crate::{Clients, accounts::Inventory, cluster::Cluster, run::Context};

/// How the Service controller runs.
#[derive(Clone, Debug)]
pub struct ServiceSettings {
    /// `--cluster-name`.
    pub cluster_name: String,
    /// How often load balancers are read when nothing changes.
    pub drift_period: Duration,
    /// The most scopes to work on at once, if the operator set a ceiling.
    pub concurrent_syncs: Option<usize>,
}

/// What the coordinator and the desks share.
struct Shared {
    context: Arc<Context>,
    settings: ServiceSettings,
    permit: Permit,
    /// For the cluster ID, which upstream reads and writes under an identity of its own.
    provider: Cluster,
    lock: ResourceLock,
    /// Whether any Service has yet wanted something of a cloud.
    needed: watch::Sender<bool>,
    /// Tells the coordinator that a desk has news.
    wake: Notify,
}

pub(crate) fn start(
    context: &Arc<Context>,
    clients: &Clients,
    permit: &Permit,
    settings: ServiceSettings,
    tasks: &mut JoinSet<()>,
) {
    let cluster =
        |client: &kube::Client| Cluster::new(client.clone(), permit.clone(), context.index.clone());
    let shared = Arc::new(Shared {
        context: context.clone(),
        settings,
        permit: permit.clone(),
        provider: cluster(&clients.provider),
        lock: ResourceLock::new(cluster(&clients.azure_provider)),
        needed: watch::Sender::default(),
        wake: Notify::new(),
    });
    let desk = |(number, inventory): (_, &Arc<Inventory>)| {
        Desk::new(number, inventory.clone(), shared.clone())
    };
    let desks: Vec<_> = context
        .accounts
        .iter()
        .filter_map(desk)
        .map(Arc::new)
        .collect();
    for desk in &desks {
        tasks.spawn(desk.clone().run());
    }
    let index = Arc::new(ServiceIndex::default());
    tasks.spawn(Coordinator::new(shared, cluster(&clients.service), index.clone(), desks).run());
    let (client, server) = (clients.main.clone(), clients.server.clone());
    let watch = async move { index.follow(client, &server).await };
    tasks.spawn(clients.impairments.scope(watch));
}
