//! Load balancers, driven as the worker drives them.

mod backends;
mod corpus;
mod faults;
mod lifecycle;
mod oracle;
mod sharing;
mod snapshots;
mod sources;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use kubemoor_model::{
    Change, CloudError, ErrorClass, Permit, Scope, Standing,
    services::{
        BackendNode, Balancers, Protocol, Service, ServiceIntent, ServiceOutcome, ServicePort,
        Wanted,
    },
};
use kubemoor_sim::{AwsCloud, Balancing, CallKind, Cloud, Machine, Serving};
use serde_json::Value;

use super::spec::annotations::PREFIX;
use crate::tests::{account, id};

const NLB: (&str, &str) = ("type", "nlb");
const CERTIFICATE: &str = "arn:aws:acm:eu-west-1:111122223333:certificate/shop";
const NODE_GROUP: &str = "group/sg-0a1b2c3d4e5f60789";

type Outcome = Result<Standing<ServiceOutcome>, CloudError>;

fn port(port: u16, node_port: u16) -> ServicePort {
    ServicePort {
        name: format!("p{port}"),
        protocol: Protocol::Tcp,
        port,
        node_port: Some(node_port),
        app_protocol: None,
    }
}

/// Service `shop/web-N`, with port 80.
fn service(n: u16, annotations: &[(&str, &str)]) -> Service {
    let annotation =
        |(name, value): &(&str, &str)| (format!("{PREFIX}{name}"), (*value).to_owned());
    Service {
        namespace: "shop".into(),
        name: format!("web-{n}"),
        uid: format!("{n:08x}-7b4d-4e8a-9c55-0d1e2f3a4b5c"),
        annotations: annotations.iter().map(annotation).collect(),
        ports: vec![port(80, 30000 + n)],
        ..Service::default()
    }
}

/// Every other Node has the label `pool=edge`.
fn nodes(machines: &[Machine]) -> Arc<[BackendNode]> {
    let node = |(n, machine): (usize, &Machine)| BackendNode {
        name: machine.node_name.as_str().into(),
        provider_id: Some(id(machine)),
        labels: [("pool", ["edge", "core"][n % 2])].into_iter().collect(),
        internal_ips: Vec::new(),
        exclusion: None,
    };
    machines.iter().enumerate().map(node).collect()
}

struct Rig {
    /// The writes of the Services that have settled.
    done: std::sync::Mutex<BTreeSet<String>>,
    cloud: AwsCloud,
    config: String,
    balancers: Balancers,
    machines: Vec<Machine>,
    intent: ServiceIntent,
}

fn name(change: &Change) -> String {
    format!("{:?} {}", change.action, change.resource)
}

/// Moves the clock on until listings are trusted to show every write.
async fn outlast_lag() {
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(11)).await;
    tokio::time::resume();
}

impl Rig {
    async fn start(config: &str) -> Self {
        let cloud = AwsCloud::start().await.unwrap();
        let machines = cloud.add_machines(3);
        Self {
            balancers: account(&cloud, config).balancers.unwrap(),
            intent: ServiceIntent {
                cluster_name: "kubernetes".into(),
                nodes: nodes(&machines),
                ..ServiceIntent::default()
            },
            config: config.to_owned(),
            machines,
            cloud,
            done: Default::default(),
        }
    }

    fn restart(&mut self) {
        self.balancers = account(&self.cloud, &self.config).balancers.unwrap();
    }

    fn put(&mut self, service: &Service, leaving: bool) {
        let old = self.intent.services.get(&service.subject());
        let differs = |old: &Wanted| (&*old.service, old.leaving) != (service, leaving);
        let wanted = Wanted {
            service: Arc::new(service.clone()),
            leaving,
            revision: old.map_or(0, |old| old.revision + u64::from(differs(old))),
        };
        Arc::make_mut(&mut self.intent.services).insert(service.subject(), wanted);
    }

    /// Works on one Service until it needs no step or a call fails, and holds that the first plan
    /// named what was then done.
    async fn settle(&self, scope: &Scope) -> Outcome {
        let (mut foreseen, mut done) = (None, BTreeSet::new());
        for _ in 0..12 {
            let observation = self
                .balancers
                .reconciler
                .clone()
                .read(scope, &self.intent)
                .await?;
            let mut plan = observation.plan(&self.intent, &BTreeSet::new());
            let all = plan.stages.iter().flatten().flat_map(|step| &step.changes);
            let foreseen = foreseen.get_or_insert(all.map(name).collect::<BTreeSet<_>>());
            let Some(stage) = plan.stages.first() else {
                assert!(
                    self.intent.services.len() > 1 || *foreseen == done,
                    "{foreseen:?} {done:?}"
                );
                self.done.lock().unwrap().extend(done);
                return Ok(plan.standings.pop_first().unwrap().1);
            };
            done.extend(stage.iter().flat_map(|step| &step.changes).map(name));
            let permit = Permit::unlimited();
            for result in join_all(stage.iter().map(|step| step.apply(&permit))).await {
                match result {
                    Err(error) if error.class != ErrorClass::Conflict => return Err(error),
                    _ => {}
                }
            }
        }
        panic!("{scope} does not settle: {done:?}");
    }

    async fn offer(&mut self, service: &Service) -> Outcome {
        self.put(service, false);
        let scope = Scope::of_service(&service.subject());
        let outcome = self.settle(&scope).await;
        if !matches!(outcome, Ok(Standing::Waiting(_))) {
            return outcome;
        }
        outlast_lag().await;
        self.settle(&scope).await
    }

    async fn serve(&mut self, service: &Service) -> Serving {
        match self.offer(service).await.unwrap() {
            Standing::Settled(ServiceOutcome::Served { ingress, .. }) => {
                self.cloud.serving(&ingress[0].to_string()).unwrap()
            }
            other => panic!("{other:?}"),
        }
    }

    /// All that the Services' plans list now, of all stages.
    async fn changes(&self) -> Vec<Change> {
        let (reconciler, mut changes) = (&self.balancers.reconciler, Vec::new());
        for scope in reconciler.scopes_of(&self.intent) {
            let read = reconciler.clone().read(&scope, &self.intent).await;
            let plan = read.unwrap().plan(&self.intent, &BTreeSet::new());
            changes.extend(
                plan.stages
                    .iter()
                    .flatten()
                    .flat_map(|step| step.changes.clone()),
            );
        }
        changes
    }

    /// Each of those changes as its action and resource.
    async fn listed(&self) -> BTreeSet<String> {
        self.changes().await.iter().map(name).collect()
    }

    async fn settle_all(&self) -> Vec<Standing<ServiceOutcome>> {
        let scopes = self.balancers.reconciler.scopes_of(&self.intent);
        let outcomes = join_all(scopes.iter().map(|scope| self.settle(scope))).await;
        outcomes.into_iter().map(Result::unwrap).collect()
    }

    /// Deletes them all at once.
    async fn delete(&mut self, services: &[Service]) {
        services.iter().for_each(|service| self.put(service, true));
        let scopes: Vec<_> = services
            .iter()
            .map(|it| Scope::of_service(&it.subject()))
            .collect();
        let settle = || join_all(scopes.iter().map(|scope| self.settle(scope)));
        let mut outcomes = settle().await;
        if outcomes
            .iter()
            .any(|it| matches!(it, Ok(Standing::Waiting(_))))
        {
            outlast_lag().await;
            outcomes = settle().await;
        }
        for outcome in outcomes {
            assert_eq!(outcome, Ok(Standing::Settled(ServiceOutcome::Removed)));
        }
        for service in services {
            Arc::make_mut(&mut self.intent.services).remove(&service.subject());
        }
    }

    fn state(&self) -> BTreeMap<String, Value> {
        self.cloud.balancer_resources()
    }

    fn node_rules(&self) -> String {
        self.state()[NODE_GROUP]["_rules"].to_string()
    }

    /// The writes since the last time that this was asked.
    fn writes(&self) -> Vec<String> {
        let log = self.cloud.server().log();
        let writes = log
            .calls()
            .into_iter()
            .filter(|call| call.kind == CallKind::Write);
        let mut names: Vec<_> = writes.map(|call| call.operation).collect();
        names.sort();
        log.reset();
        names
    }
}
