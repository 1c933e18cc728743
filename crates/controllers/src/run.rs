//! Starting the controllers.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{FutureExt, future::select_all};
use kube::Client;
use kubemoor_model::{Account, Permit};
use tokio::task::{JoinError, JoinSet};

use crate::{
    ApproverSettings, ControllerMetrics, DrainSettings, Impairments, IpamSettings, LabelSettings,
    LifecycleSettings, RouteSettings, ServiceSettings, TaggingSettings,
    accounts::Accounts,
    certificates,
    cluster::{Cluster, NodeIndex, NodeRecord},
    drain::{self, Departures},
    focus::Focus,
    ipam,
    lifecycle::{self, Lifecycle, monitor::Monitor},
    node::{
        initialiser::{Initialiser, Joining},
        machine_labels::MachineLabels,
        refresh::Refresh,
    },
    routes, service, tagging,
};

/// Enough to keep an API server busy, and few enough to leave room for its other clients.
pub(crate) const DEFAULT_WRITERS: usize = 32;

/// Which controllers run, and how. One that is `None` doesn't.
#[derive(Clone, Debug)]
pub struct Settings {
    /// How often every machine is read again.
    pub refresh_period: Duration,
    /// Initialisation of Nodes, and their addresses.
    pub nodes: Option<NodeSettings>,
    /// Stopped and gone machines.
    pub lifecycle: Option<LifecycleSettings>,
    /// Pod CIDRs.
    pub ipam: Option<IpamSettings>,
    /// Routes to them.
    pub routes: Option<RouteSettings>,
    /// Load balancers.
    pub services: Option<ServiceSettings>,
    /// Tags on machines.
    pub tagging: Option<TaggingSettings>,
    /// Labels from the cloud's API, which initialisation and lifecycle both keep.
    pub labels: LabelSettings,
    /// Kubelets' serving certificates.
    pub approver: Option<ApproverSettings>,
    /// Drains ahead of interruptions.
    pub drain: Option<DrainSettings>,
    /// A configured account is not among those given, so what no account claims may be its.
    pub some_account_absent: bool,
}

/// Ceilings for the node controller, where the operator gave any.
#[derive(Clone, Debug)]
pub struct NodeSettings {
    /// How many Nodes are initialised at once.
    pub concurrent_syncs: Option<usize>,
    /// How many have their addresses refreshed at once.
    pub concurrent_status_updates: Option<usize>,
}

/// The identities under which the controllers call the API server. They may all be one.
#[derive(Clone)]
pub struct Clients {
    /// The API server's address, for messages.
    pub server: String,
    /// For watches, and for the controllers that upstream has no ServiceAccount for.
    pub main: Client,
    /// For initialisation, lifecycle and pod CIDRs.
    pub node: Client,
    /// For routes.
    pub route: Client,
    /// For Services.
    pub service: Client,
    /// For the label of tagged Nodes.
    pub tagging: Client,
    /// For the cluster's ID.
    pub provider: Client,
    /// For the Lease that guards a cloud's load balancers.
    pub locker: Client,
    /// Where the watches report that they fail.
    pub impairments: Impairments,
}

/// What the controllers share.
pub(crate) struct Context {
    pub(crate) index: Arc<NodeIndex>,
    pub(crate) accounts: Accounts,
    pub(crate) some_account_absent: bool,
    pub(crate) joining: Joining,
    pub(crate) machine_labels: MachineLabels,
    pub(crate) departures: Departures,
    pub(crate) metrics: ControllerMetrics,
    pub(crate) focus: Focus,
}

impl Context {
    pub(crate) fn new(
        index: Arc<NodeIndex>,
        accounts: Accounts,
        metrics: ControllerMetrics,
        settings: &Settings,
        focus: Focus,
    ) -> Arc<Self> {
        Arc::new(Self {
            index,
            accounts,
            some_account_absent: settings.some_account_absent,
            joining: Joining::default(),
            machine_labels: MachineLabels::new(settings.labels.clone()),
            departures: Departures::default(),
            metrics,
            focus,
        })
    }

    /// The Nodes whose machines are read, in no order.
    pub(crate) fn nodes_in_focus(&self) -> Vec<Arc<NodeRecord>> {
        let mut nodes = self.index.snapshot();
        nodes.retain(|node| self.focus.includes(node));
        nodes
    }
}

/// The controllers' tasks, by the name of the part that they belong to. None may end.
#[derive(Default)]
struct Supervisor(BTreeMap<&'static str, JoinSet<()>>);

impl Supervisor {
    fn tasks_of(&mut self, part: &'static str) -> &mut JoinSet<()> {
        self.0.entry(part).or_default()
    }

    /// Waits for any task to end, and names its part.
    async fn first_to_end(&mut self) -> &'static str {
        let parts = self.0.iter_mut().filter(|(_, tasks)| !tasks.is_empty());
        let ends = parts.map(|(part, tasks)| tasks.join_next().map(|end| (*part, end)).boxed());
        let ((part, end), ..) = select_all(ends).await;
        end.and_then(resume_panic);
        part
    }
}

/// Runs the controllers until it is dropped. They write only while `permit` holds.
///
/// If a task ends, all are stopped, and the name of its part is returned.
pub async fn run(
    accounts: Vec<Account>,
    clients: Clients,
    permit: Permit,
    metrics: ControllerMetrics,
    settings: Settings,
) -> &'static str {
    let mut supervisor = Supervisor::default();
    let index = Arc::new(NodeIndex::default());
    let inventories = supervisor.tasks_of("the inventory");
    let accounts = Accounts::start(accounts, &settings.labels.tags, inventories);
    let context = Context::new(
        index.clone(),
        accounts,
        metrics,
        &settings,
        Focus::Everything,
    );
    let node_cluster = Cluster::new(clients.node.clone(), permit.clone(), index.clone());
    let route_cluster = Cluster::new(clients.route.clone(), permit.clone(), index.clone());
    let (client, server) = (clients.main.clone(), clients.server.clone());
    let watch = async move { index.follow(client, &server, None).await };
    let tasks = supervisor.tasks_of("the watch of Nodes");
    tasks.spawn(clients.impairments.scope(watch));

    tokio::select! {
        biased;
        () = context.index.synced() => {}
        part = supervisor.first_to_end() => return part,
    }
    let _leading = context.metrics.lead(context.index.clone());
    tracing::info!(
        nodes = context.index.snapshot().len(),
        "the controllers are running"
    );
    let tasks = supervisor.tasks_of("the Node controllers");
    start_node_controllers(&context, &node_cluster, &settings, tasks);
    let own_cluster = || Cluster::new(clients.main.clone(), permit.clone(), context.index.clone());
    if let Some(approver) = &settings.approver {
        let tasks = supervisor.tasks_of("the approver of serving certificates");
        certificates::start(
            &context,
            approver,
            own_cluster(),
            clients.server.clone(),
            tasks,
        );
    }
    if let Some(drain) = &settings.drain {
        let (access, tasks) = (
            (own_cluster(), clients.server.clone()),
            supervisor.tasks_of("the drain"),
        );
        drain::start(&context, access, drain, settings.services.is_some(), tasks);
    }
    if let Some(ipam) = settings.ipam {
        let routes_run = settings.routes.is_some();
        supervisor
            .tasks_of("the pod CIDR allocator")
            .spawn(ipam::run::run(
                context.clone(),
                node_cluster,
                ipam,
                routes_run,
            ));
    }
    if let Some(routes) = &settings.routes {
        let tasks = supervisor.tasks_of("the route controller");
        routes::start(&context, &route_cluster, &permit, routes, tasks);
    }
    if let Some(services) = settings.services {
        let tasks = supervisor.tasks_of("the Service controller");
        service::start(&context, &clients, &permit, services, tasks);
    }
    if let Some(settings) = &settings.tagging {
        let cluster = Cluster::new(clients.tagging, permit.clone(), context.index.clone());
        let tasks = supervisor.tasks_of("the tagging controller");
        tagging::start(&context, &cluster, &permit, settings, tasks);
    }
    supervisor.first_to_end().await
}

fn start_node_controllers(
    context: &Arc<Context>,
    cluster: &Cluster,
    settings: &Settings,
    tasks: &mut JoinSet<()>,
) {
    let writers = |ceiling: Option<usize>| ceiling.unwrap_or(DEFAULT_WRITERS).clamp(1, 1024);
    if let Some(nodes) = &settings.nodes {
        tasks.spawn(
            Initialiser::new(
                context.clone(),
                cluster.clone(),
                writers(nodes.concurrent_syncs),
            )
            .run(),
        );
    }
    if let Some(settings) = &settings.lifecycle {
        let lifecycle = Lifecycle::new(context.clone(), cluster.clone(), settings.clone());
        for (account_id, inventory) in context.accounts.iter() {
            tasks.spawn(Monitor::new(lifecycle.clone(), account_id, inventory.clone()).run());
        }
        tasks.spawn(lifecycle::unidentified::run(lifecycle.clone()));
        tasks.spawn(lifecycle::audit::run(lifecycle));
    }
    if settings.nodes.is_none() && settings.lifecycle.is_none() {
        return;
    }
    let address_writers = settings
        .nodes
        .as_ref()
        .map(|nodes| writers(nodes.concurrent_status_updates.or(nodes.concurrent_syncs)));
    for (account_id, inventory) in context.accounts.iter() {
        let refresh = Refresh {
            context: context.clone(),
            cluster: cluster.clone(),
            account_id,
            inventory: inventory.clone(),
            period: settings.refresh_period,
            address_writers,
        };
        tasks.spawn(refresh.run());
    }
}

/// A task's result. A task that panicked takes the process with it, rather than leave a leader
/// that silently does only part of its work.
pub(crate) fn resume_panic<T>(finished: Result<T, JoinError>) -> Option<T> {
    match finished.map_err(JoinError::try_into_panic) {
        Ok(result) => Some(result),
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_cancelled)) => None,
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use super::*;

    #[tokio::test]
    async fn a_task_that_ends_is_named() {
        let mut supervisor = Supervisor::default();
        supervisor.tasks_of("empty");
        supervisor.tasks_of("lasting").spawn(pending());
        supervisor.tasks_of("short").spawn(pending());
        supervisor.tasks_of("short").spawn(ready(()));
        assert_eq!(supervisor.first_to_end().await, "short");
    }
}
