//! One pass of every controller over a copy of the cluster.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::future::join_all;
use kubemoor_model::{CloudError, ErrorClass, Verdict};
use tokio::time::timeout;
use tracing::{instrument::WithSubscriber, subscriber::NoSubscriber};

use super::{FIRST_ANSWER, Inspector, Preview, Unknown};
use crate::{
    ControllerMetrics, LifecycleSettings, Settings,
    accounts::{Answer, Inventory, Need, Owner},
    certificates,
    cluster::{Cluster, NodeIndex, NodeRecord, Recorder},
    drain,
    focus::Focus,
    ipam,
    lifecycle::{self, Lifecycle, monitor::Monitor},
    node::{initialiser::Initialiser, refresh::Refresh},
    routes,
    run::{Context, DEFAULT_WRITERS},
    service::{self, record::ServiceRecord},
    tagging,
};

/// How old a machine's sighting may be. It lets all controllers of a pass share one read.
const SHARED_FOR: Duration = Duration::from_secs(30);

/// What a pass found.
#[derive(Default)]
pub(super) struct Report {
    pub(super) preview: Preview,
    /// The Nodes as they really are.
    pub(super) nodes: Vec<Arc<NodeRecord>>,
    /// What the cloud says of each Node's machine, by the Node's name.
    pub(super) machines: HashMap<Arc<str>, MachineLookup>,
    pub(super) routes: routes::dry_run::Findings,
    pub(super) balancers: service::dry_run::Findings,
}

/// A lookup, and if that showed nothing, a direct read.
pub(super) struct MachineLookup {
    pub(super) answer: Answer,
    pub(super) verdict: Option<Verdict>,
}

pub(super) async fn run(
    inspector: &Inspector,
    nodes: Vec<Arc<NodeRecord>>,
    services: Result<Vec<Arc<ServiceRecord>>, Unknown>,
    focus: Focus,
) -> Report {
    let Inspector {
        settings,
        accounts,
        client,
        ..
    } = inspector;
    let (copy, recorder) = (Arc::new(NodeIndex::of(&nodes)), &Arc::<Recorder>::default());
    let cluster = &Cluster::dry(client.clone(), copy.clone(), recorder.clone());
    let metrics = ControllerMetrics::register(&mut Default::default());
    let context = &Context::new(copy, accounts.clone(), metrics, settings, focus);
    let is_on_nodes = context.focus.is_on_nodes();
    let mut report = Report {
        nodes,
        ..Report::default()
    };
    let services = (services.map_err(|unknown| recorder.failed_read(unknown))).unwrap_or_default();
    let stages = Stages {
        inspector,
        recorder,
    };
    inspector.stage.send_replace("the accounts");
    join_all(accounts.iter().map(|(_, it)| reach(it, recorder))).await;

    let work = async {
        report.machines = look_up_machines(context).await;
        run_node_controllers(context, cluster, settings).await;
    };
    stages.run("the machines", work).await;
    if let Some(ipam) = settings.ipam.clone().filter(|_| is_on_nodes) {
        let work = ipam::run::dry_run(context, cluster, recorder, ipam, settings.routes.is_some());
        stages.run("the pod ranges", work).await;
    }
    if let Some(settings) = settings.tagging.as_ref().filter(|_| is_on_nodes) {
        let work = tagging::dry_run(context, cluster, recorder, settings, SHARED_FOR);
        stages.run("the machines to tag", work).await;
    }
    if let Some(settings) = settings.approver.as_ref().filter(|_| is_on_nodes) {
        let work = async {
            certificates::dry_run(context, settings, cluster, FIRST_ANSWER)
                .await
                .err()
        };
        if let Some(cause) = stages.run("the requests for certificates", work).await {
            recorder.failed_read(Unknown::cluster("the CertificateSigningRequests", cause));
        }
    }
    if let Some(settings) = &settings.drain {
        let work = drain::dry_run(context, (cluster, recorder), settings, &services);
        stages.run("the pods to evict", work).await;
    }
    for (_, inventory) in accounts.iter() {
        if let Some(error) = inventory.take_failure() {
            recorder.failed_read(Unknown::in_account(
                &inventory.account.name,
                "some machines",
                &error,
            ));
        }
    }
    if let Some(settings) = settings.routes.as_ref().filter(|_| is_on_nodes) {
        let work = routes::dry_run::run(context, cluster, recorder, settings, SHARED_FOR);
        report.routes = stages.run("the routes", work).await;
    }
    if let Some(settings) = &settings.services {
        let work = service::dry_run::run(context, cluster, recorder, &services, settings);
        report.balancers = stages.run("the load balancers", work).await;
    }
    report.preview = recorder.take();
    report.preview.refused = report.balancers.served_but_refused().cloned().collect();
    report
}

struct Stages<'a> {
    inspector: &'a Inspector,
    recorder: &'a Recorder,
}

impl Stages<'_> {
    /// Runs `work` within the time limit, and without its log, which would say that things were done.
    async fn run<T: Default>(&self, what: &'static str, work: impl Future<Output = T>) -> T {
        let limit = self.inspector.timeout;
        self.inspector.stage.send_replace(what);
        let work = Box::pin(work).with_subscriber(NoSubscriber::new());
        timeout(limit, work).await.unwrap_or_else(|_| {
            let cause = format!("reading {what} took over {limit:?} (see --timeout)");
            let error = CloudError::new(ErrorClass::Transient, cause);
            self.recorder.failed_read(Unknown::cloud(what, &error));
            T::default()
        })
    }
}

/// An account that doesn't answer is asked nothing more, or each read would wait in turn.
async fn reach(inventory: &Inventory, recorder: &Recorder) {
    inventory.set_outage(None);
    let name = &inventory.account.name;
    let silence = |_| {
        let cause = format!("{name} gave no answer in {FIRST_ANSWER:?}");
        Err(CloudError::new(ErrorClass::Transient, cause))
    };
    let Err(error) = (timeout(FIRST_ANSWER, inventory.probe()).await).unwrap_or_else(silence)
    else {
        return;
    };
    recorder.failed_read(Unknown {
        account: Some(name.clone()),
        ..Unknown::cloud(name, &error)
    });
    if matches!(
        error.class,
        ErrorClass::Transient | ErrorClass::Throttled | ErrorClass::Busy
    ) {
        inventory.set_outage(Some(error));
    }
}

async fn run_node_controllers(context: &Arc<Context>, cluster: &Cluster, settings: &Settings) {
    if settings.nodes.is_some() {
        Initialiser::new(context.clone(), cluster.clone(), DEFAULT_WRITERS)
            .dry_run(SHARED_FOR)
            .await;
    }
    if let Some(real) = &settings.lifecycle {
        // Two passes with no time between them stand for the grace period.
        let at_once = LifecycleSettings {
            monitor_period: SHARED_FOR * 2,
            deletion_grace: Duration::ZERO,
            delete_unmatched_after: real.delete_unmatched_after.map(|_| Duration::ZERO),
        };
        let lifecycle = Lifecycle::new(context.clone(), cluster.clone(), at_once);
        let monitors = context.accounts.iter().map(|(account_id, inventory)| {
            Monitor::new(lifecycle.clone(), account_id, inventory.clone())
        });
        join_all(monitors.map(Monitor::dry_run)).await;
        lifecycle::unidentified::dry_run(&lifecycle).await;
        lifecycle::audit::pass(&lifecycle, 0).await;
    }
    if settings.nodes.is_some() || settings.lifecycle.is_some() {
        let refreshes = context
            .accounts
            .iter()
            .map(|(account_id, inventory)| Refresh {
                context: context.clone(),
                cluster: cluster.clone(),
                account_id,
                inventory: inventory.clone(),
                period: SHARED_FOR * 2,
                address_writers: settings.nodes.as_ref().map(|_| DEFAULT_WRITERS),
            });
        join_all(refreshes.map(Refresh::dry_run)).await;
    }
}

/// Reads every machine in one batch, for `explain` and for the controllers' passes to share.
async fn look_up_machines(context: &Context) -> HashMap<Arc<str>, MachineLookup> {
    let accounts = &context.accounts;
    let nodes = context.nodes_in_focus();
    let look = |node: &Arc<NodeRecord>| {
        let node = node.clone();
        async move {
            let need = Need::to_update(&node, SHARED_FOR);
            match (accounts.owner(&node), &node.provider_id) {
                (Owner::Unmanaged | Owner::Foreign(_), _) => None,
                (owner, Some(id)) => Some(accounts.locate(id, owner.candidates(), need).await),
                (_, None) => Some(accounts.locate_by_name(&node, need).await),
            }
        }
    };
    let answers = tokio::task::unconstrained(join_all(nodes.iter().map(look))).await;
    let mut lookups: HashMap<_, _> = (nodes.iter().zip(answers))
        .filter_map(|(node, answer)| {
            Some((
                node.name.clone(),
                MachineLookup {
                    answer: answer?,
                    verdict: None,
                },
            ))
        })
        .collect();
    for (account_id, inventory) in accounts.iter() {
        let is_unseen = |node: &&Arc<NodeRecord>| {
            lookups
                .get(&node.name)
                .is_some_and(|lookup| matches!(lookup.answer, Answer::Missing))
                && accounts.owner(node).candidates().contains(&account_id)
        };
        let (names, ids): (Vec<_>, Vec<_>) = nodes
            .iter()
            .filter(is_unseen)
            .filter_map(|node| Some((node.name.clone(), node.provider_id.clone()?)))
            .unzip();
        for (name, verdict) in names.into_iter().zip(inventory.verify(&ids).await) {
            lookups
                .entry(name)
                .and_modify(|lookup| lookup.verdict = Some(verdict));
        }
    }
    lookups
}
