//! Routes to pod CIDRs: one worker for each account, and what the Nodes are told of its results.

pub(crate) mod condition;
mod departed;
pub(crate) mod dry_run;
mod locator;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use futures::{StreamExt, stream};
use ipnet::IpNet;
use kubemoor_model::{
    AnyReconciler, CloudError, Part, Permit, RouteStatus, STUCK_AFTER, Scope, Subject,
    routes::{RouteIntent, RouteNode, Target},
};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, timeout},
};

use self::{
    condition::{Finding, Network, is_stuck},
    departed::Departed,
    locator::Locator,
};
use crate::{
    accounts::{AccountId, Inventory, Owner},
    cluster::{Cluster, ClusterError, Events, NodeRecord},
    run::{Context, DEFAULT_WRITERS},
    scope_worker::{Dirty, Reports, Source, Worker},
    waits::Waits,
};

/// How the route controller runs.
#[derive(Clone, Debug)]
pub struct RouteSettings {
    /// What GCE's route names begin with.
    pub cluster_name: String,
    /// A route outside these is removed only on proof that it was made for a Node.
    pub cluster_cidrs: Vec<IpNet>,
    /// How often routes are read when no Node changes.
    pub drift_period: Duration,
}

pub(crate) fn start(
    context: &Arc<Context>,
    cluster: &Cluster,
    permit: &Permit,
    settings: &RouteSettings,
    tasks: &mut JoinSet<()>,
) {
    tasks.spawn(release_unmanaged_nodes(
        context.clone(),
        cluster.clone(),
        settings.drift_period,
    ));
    for (account_id, inventory) in context.accounts.iter() {
        match Routes::new(context, account_id, inventory, settings) {
            Some(routes) => drop(tasks.spawn(routes.run(cluster.clone(), permit.clone()))),
            None => tracing::warn!(
                account = inventory.account.name,
                "this account's config provides for no routes"
            ),
        }
    }
}

/// By Node UID. A Node's pod CIDRs never change, so a finding holds for as long as the UID does.
type Findings = HashMap<Arc<str>, Finding>;

/// The routes of one account.
struct Routes {
    context: Arc<Context>,
    account: String,
    reconciler: Arc<dyn AnyReconciler<RouteIntent>>,
    settings: RouteSettings,
    locator: Locator,
    departed: Departed,
    /// `None` for a scope that has not been read yet.
    findings: watch::Sender<BTreeMap<Scope, Option<Findings>>>,
}

impl Routes {
    fn new(
        context: &Arc<Context>,
        account_id: AccountId,
        inventory: &Arc<Inventory>,
        settings: &RouteSettings,
    ) -> Option<Self> {
        Some(Self {
            context: context.clone(),
            account: inventory.account.name.clone(),
            reconciler: inventory.account.routes.clone()?,
            settings: settings.clone(),
            locator: Locator::new(context.clone(), account_id, inventory.clone()),
            departed: Departed::default(),
            findings: watch::Sender::default(),
        })
    }

    async fn run(self, cluster: Cluster, permit: Permit) {
        let dirty = Dirty::default();
        let drift_period = self.settings.drift_period;
        let worker = Worker {
            reconciler: self.reconciler.clone(),
            source: &self,
            dirty: &dirty,
            permit,
            metrics: &self.context.metrics.route_queue,
            drift_period,
            concurrent_rounds: None,
        };
        self.locator.start(Duration::ZERO).await;
        tokio::join!(
            self.locator.follow(&dirty, drift_period),
            worker.run(),
            self.report_to_nodes(cluster)
        );
    }

    /// Runs beside the worker, so that a slow API server holds up no route.
    async fn report_to_nodes(&self, cluster: Cluster) {
        let events = Events::new(cluster.clone(), "route_controller");
        let (mut findings, mut waits) = (self.findings.subscribe(), Waits::default());
        // A write that hangs brings no finding, so the Nodes are also looked at by the clock.
        while !matches!(
            timeout(STUCK_AFTER / 3, findings.changed()).await,
            Ok(Err(_))
        ) {
            let mut nodes = self.context.index.snapshot();
            nodes.retain(|node| self.finding(node).is_some());
            let waiting = nodes.iter().filter_map(|node| {
                let what = condition::awaited(node, &self.finding(node)?)?;
                Some((&*node.uid, what))
            });
            let mut stalled = waits.stalled(waiting, Instant::now());
            for node in &nodes {
                stalled
                    .remove(&*node.uid)
                    .into_iter()
                    .for_each(|event| events.record(node, event));
            }
            let unrouted = nodes
                .iter()
                .filter(|node| self.finding(node) != Some(Finding::Routed));
            self.context
                .metrics
                .network
                .set_unrouted_nodes(&self.account, unrouted.count());
            let tell = |node| self.report_to_node(&cluster, &events, node);
            stream::iter(nodes)
                .for_each_concurrent(DEFAULT_WRITERS, tell)
                .await;
        }
    }

    async fn report_to_node(&self, cluster: &Cluster, events: &Events, node: Arc<NodeRecord>) {
        let plan = |node: &NodeRecord| {
            let proven = matches!(self.context.accounts.owner(node), Owner::Managed(_));
            condition::plan(
                node,
                &self.finding(node).unwrap_or(Finding::Pending),
                proven,
            )
        };
        set_condition(cluster, &node, |node| plan(node).0).await;
        if let (_, Some(event)) = plan(&node) {
            events.record(&node, event);
        }
    }

    /// The worst that any scope shows, if the Node is this account's to route.
    fn finding(&self, node: &NodeRecord) -> Option<Finding> {
        let in_scope = |findings: &Option<Findings>| match findings {
            Some(findings) => findings.get(&node.uid).cloned(),
            None => Some(Finding::Pending),
        };
        self.findings.borrow().values().filter_map(in_scope).max()
    }

    fn interpret(
        &self,
        node: &RouteNode,
        report: &Result<Reports<RouteStatus>, CloudError>,
    ) -> Option<Finding> {
        let report = match (report, &node.target) {
            (Ok(report), _) => report,
            (Err(error), Target::Machine(..)) => return Some(Finding::InDoubt(error.to_string())),
            (Err(_), _) => return None,
        };
        let subject = Subject::Node(node.name.clone());
        Some(
            match (
                report.by_subject.get(&subject)?,
                report.last_errors.get(&subject),
            ) {
                (RouteStatus::Routed, _) => Finding::Routed,
                (RouteStatus::Leftover, _) => return None,
                (RouteStatus::Refused(why), _) | (RouteStatus::Waiting(_), Some(why)) => {
                    Finding::Failed(why.clone())
                }
                (RouteStatus::Unknown(why), _) if self.locator.is_at_a_loss(&node.name) => {
                    Finding::InDoubt(why.clone())
                }
                // The machine is known, so it is the cloud that doubts the route.
                (RouteStatus::Unknown(why), _) if matches!(node.target, Target::Machine(..)) => {
                    Finding::InDoubt(why.clone())
                }
                (RouteStatus::Waiting(_) | RouteStatus::Unknown(_), _) => Finding::Pending,
            },
        )
    }
}

#[async_trait]
impl Source<RouteIntent> for Routes {
    fn intent(&self) -> RouteIntent {
        let mut nodes = self.context.index.snapshot();
        nodes.retain(|node| !node.pod_cidrs.is_empty());
        nodes.sort_unstable_by(|a, b| (a.created, &a.name).cmp(&(b.created, &b.name)));
        let describe = |node: &Arc<NodeRecord>| RouteNode {
            name: node.name.to_string(),
            uid: node.uid.to_string(),
            pod_cidrs: node.pod_cidrs.iter().map(IpNet::trunc).collect(),
            target: self.locator.target(node),
        };
        let nodes: Vec<_> = nodes.iter().map(describe).collect();
        RouteIntent {
            cluster_name: self.settings.cluster_name.clone(),
            cluster_cidrs: self.settings.cluster_cidrs.clone(),
            departed: self.departed.beside(&nodes),
            nodes,
        }
    }

    async fn renew(&self, subjects: BTreeSet<Subject>) -> bool {
        let nodes = subjects.iter().filter_map(|subject| match subject {
            Subject::Node(name) => self.context.index.get(name),
            Subject::Service { .. } => None,
        });
        self.locator.look_up(nodes.collect(), Duration::ZERO).await;
        true
    }

    /// A Node's pod CIDRs never change, so only a new Node of the same name asks for other routes.
    fn version(&self, _: &Scope, subject: &Subject, _: Part) -> u64 {
        let uid = match subject {
            Subject::Node(name) => self.context.index.get(name).map(|node| node.uid.clone()),
            Subject::Service { .. } => None,
        };
        BuildHasherDefault::<DefaultHasher>::new().hash_one(uid)
    }

    fn report(
        &self,
        scope: &Scope,
        intent: &RouteIntent,
        report: Result<Reports<RouteStatus>, CloudError>,
    ) {
        self.context.metrics.network.routes_read();
        if let Ok(report) = &report {
            self.departed.note(&intent.nodes, &report.by_subject);
        }
        let found = (intent.nodes.iter())
            .filter_map(|node| Some((node.uid.as_str().into(), self.interpret(node, &report)?)))
            .collect();
        let scopes = self.reconciler.scopes_of(intent);
        self.findings.send_modify(|findings| {
            let mut earlier = std::mem::take(findings);
            earlier.insert(scope.clone(), Some(found));
            for scope in scopes {
                let known = earlier.remove(&scope).flatten();
                findings.insert(scope, known);
            }
        });
    }
}

/// Nobody else would clear the condition of an unmanaged Node, and it would keep pods off for good.
async fn release_unmanaged_nodes(context: Arc<Context>, cluster: Cluster, retry_period: Duration) {
    let changes = context.index.subscribe();
    let mut stuck = BTreeSet::new();
    loop {
        stuck.extend(
            timeout(retry_period, changes.next())
                .await
                .unwrap_or_default(),
        );
        let mut nodes: Vec<_> = stuck
            .iter()
            .filter_map(|name| context.index.get(name))
            .collect();
        nodes.retain(|node| is_stuck(node));
        stuck = nodes.iter().map(|node| node.name.clone()).collect();
        for node in nodes {
            set_condition(&cluster, &node, |node| {
                is_stuck(node).then_some(Network::UNMANAGED)
            })
            .await;
        }
    }
}

/// A write that fails is made up for by the next pass.
async fn set_condition(
    cluster: &Cluster,
    node: &NodeRecord,
    wanted: impl Fn(&NodeRecord) -> Option<Network>,
) {
    match cluster
        .amend_node(node, |node| wanted(node)?.patch(node))
        .await
    {
        Ok(_) | Err(ClusterError::Gone) => {}
        Err(error) => tracing::warn!(node = &*node.name, %error, "cannot set NetworkUnavailable"),
    }
}
