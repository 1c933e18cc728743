//! Services of type `LoadBalancer`, on every cloud.
//!
//! ```text
//! index ─► assign ─► AccountWorker ─► the cloud's planner ─► ServiceReport
//!   ▲                 (account.rs)                                │
//!   └── edit ◄── status ◄──────────── ServiceController::sync ◄───┘
//! ```
//!
//! A [`dry_run`] makes the same syncs and plans, and its edits go to a recorder.

mod account;
mod agenda;
mod assign;
pub(crate) mod backends;
pub(crate) mod cluster_id;
mod controller;
pub(crate) mod dry_run;
mod edit;
mod endpoints;
pub(crate) mod index;
pub(crate) mod lock;
mod message;
mod node_sync;
pub(crate) mod prune;
pub(crate) mod record;
mod reminders;
pub(crate) mod standing;
mod status;
mod surroundings;
pub(crate) mod wire;

use std::{sync::Arc, time::Duration};

use kubemoor_model::Permit;
use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
};

use self::{
    controller::ServiceController, index::ServiceIndex, lock::ResourceLock,
    surroundings::SurroundingsReader,
};
use crate::{Clients, cluster::Cluster, run::Context};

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

/// What the controller and the accounts' workers share.
struct Shared {
    context: Arc<Context>,
    settings: ServiceSettings,
    permit: Permit,
    /// For the cluster ID, which upstream reads and writes under an identity of its own.
    provider: Cluster,
    lock: ResourceLock,
    /// Whether any Service has yet wanted something of a cloud.
    needed: watch::Sender<bool>,
    /// Tells the controller that a worker has news.
    wake: Notify,
}

impl Shared {
    fn new(
        context: &Arc<Context>,
        settings: &ServiceSettings,
        permit: &Permit,
        provider: &Cluster,
        locker: &Cluster,
    ) -> Arc<Self> {
        Arc::new(Self {
            context: context.clone(),
            settings: settings.clone(),
            permit: permit.clone(),
            provider: provider.clone(),
            lock: ResourceLock::new(locker.clone()),
            needed: watch::Sender::default(),
            wake: Notify::new(),
        })
    }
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
    let (provider, locker) = (cluster(&clients.provider), cluster(&clients.locker));
    let shared = Shared::new(context, &settings, permit, &provider, &locker);
    let (client, server) = (clients.main.clone(), clients.server.clone());
    let reader = SurroundingsReader::new(client.clone(), locker.reader(), settings.drift_period);
    let (endpoints, waker) = (reader.endpoints.clone(), shared.clone());
    // Services can be served without their endpoints, so this watch is no matter of health.
    tasks.spawn(async move { endpoints.follow(client, &server, &waker.wake).await });
    let (writer, index) = (cluster(&clients.service), ServiceIndex::default());
    let controller = ServiceController::new(shared, writer, index, reader);
    for worker in &controller.workers {
        tasks.spawn(worker.clone().run());
    }
    let index = controller.index.clone();
    tasks.spawn(controller.run());
    let (client, server) = (clients.main.clone(), clients.server.clone());
    let watch = async move { index.follow(client, &server).await };
    tasks.spawn(clients.impairments.scope(watch));
}
