//! Load balancers, driven as the controller drives them.

mod calls;
mod corpus;
mod faults;
mod lifecycle;
mod openshift;
mod oracle;
mod sharing;
mod snapshots;
mod sources;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures::future::join_all;
use kubemoor_model::{
    Change, CloudError, ErrorClass, Permit, ProviderId, Scope, Standing,
    services::{
        BackendNode, Balancers, Ingress, Protocol, Remark, Service, ServiceIntent, ServiceOutcome,
        ServicePort, Wanted,
    },
};
use kubemoor_sim::{Balancing, CallKind, Cloud, Machine, gce::Gce};
use serde_json::Value;

const CLUSTER_ID: &str = "5eed5eed5eed5eed";
const REGION: &str = "projects/moor-gce/regions/europe-west1";
const GLOBAL: &str = "projects/moor-gce/global";
const TYPE: &str = "networking.gke.io/load-balancer-type";
const SUBNET: &str = "networking.gke.io/internal-load-balancer-subnet";
const GLOBAL_ACCESS: &str = "networking.gke.io/internal-load-balancer-allow-global-access";
const TIER: &str = "cloud.google.com/network-tier";
const SHARE: &str = "cloud.google.com/load-balancer-backend-share";

type Resources = BTreeMap<String, Value>;

/// A project with four Nodes in three zones, and a stand-in for the controller.
struct Rig {
    gce: Gce,
    balancers: Balancers,
    intent: ServiceIntent,
    machines: Vec<Machine>,
    /// The changes that have been carried out.
    applied: Vec<Change>,
    remarks: Vec<Remark>,
    refusals: Vec<String>,
}

impl Rig {
    async fn new() -> Self {
        Self::on(Gce::start().await.unwrap(), "").await
    }

    async fn on(gce: Gce, config: &str) -> Self {
        let machines = gce.add_machines(4);
        Self {
            balancers: account(&gce, config).await.balancers.unwrap(),
            intent: ServiceIntent {
                cluster_id: CLUSTER_ID.into(),
                nodes: machines.iter().map(node).collect(),
                ..ServiceIntent::default()
            },
            gce,
            machines,
            applied: Vec::new(),
            remarks: Vec::new(),
            refusals: Vec::new(),
        }
    }

    /// Forgets all that the provider holds in memory.
    async fn restart(&mut self, config: &str) {
        self.balancers = account(&self.gce, config).await.balancers.unwrap();
    }

    /// Creates a Service, or changes its spec.
    fn put(&mut self, mut service: Service) {
        let services = Arc::make_mut(&mut self.intent.services);
        let mut revision = 0;
        if let Some(old) = services.get(&service.subject()) {
            revision = old.revision + 1;
            service.finalizers.clone_from(&old.service.finalizers);
            service.ingress.clone_from(&old.service.ingress);
        }
        let (subject, service) = (service.subject(), Arc::new(service));
        services.insert(
            subject,
            Wanted {
                service,
                leaving: false,
                revision,
            },
        );
    }

    fn delete(&mut self, service: &Service) {
        let services = Arc::make_mut(&mut self.intent.services);
        services.get_mut(&service.subject()).unwrap().leaving = true;
    }

    /// Deletes every Service, and holds that the project is then as `before`.
    async fn delete_all(&mut self, before: &Resources) {
        let services = Arc::make_mut(&mut self.intent.services);
        services
            .values_mut()
            .for_each(|wanted| wanted.leaving = true);
        self.settle().await.unwrap();
        assert!(self.intent.services.is_empty());
        assert_eq!(&self.resources(), before);
    }

    fn current(&self, service: &Service) -> &Service {
        &self.intent.services[&service.subject()].service
    }

    fn ip(&self, service: &Service) -> String {
        self.current(service).ingress[0].to_string()
    }

    /// Puts `service`, and returns its IP once it is served.
    async fn serve(&mut self, service: &Service) -> String {
        self.put(service.clone());
        self.settle().await.unwrap();
        assert_eq!(self.refusals, [""; 0]);
        let ip = self.ip(service);
        let ports = service.ports.iter().map(|port| port.port).collect();
        assert_eq!(self.gce.serving(&ip).unwrap().ports, ports);
        ip
    }

    fn resources(&self) -> Resources {
        self.gce.balancer_resources()
    }

    /// The number of writes since the last time that this was asked.
    fn writes(&self) -> usize {
        let count = self.gce.server().log().count(CallKind::Write);
        self.gce.server().log().reset();
        count
    }

    /// Runs rounds, of all Services at once, until one changes nothing or a write fails.
    async fn settle(&mut self) -> Result<(), CloudError> {
        for _ in 0..20 {
            self.refusals.clear();
            let scopes = self.balancers.reconciler.scopes_of(&self.intent);
            let rounds = join_all(scopes.iter().map(|scope| self.round(scope))).await;
            let mut is_settled = true;
            for (scope, round) in scopes.iter().zip(rounds) {
                let (standing, applied) = round?;
                is_settled &= applied.is_none() & self.respond(scope, standing);
                self.applied.extend(applied.into_iter().flatten());
            }
            if is_settled {
                return Ok(());
            }
        }
        panic!("the plans go on: {:#?}", self.applied.last());
    }

    /// What the plans list, of all stages, once each Service has the finalizer that it needs.
    async fn listed(&mut self) -> Vec<Change> {
        let (reconciler, mut listed) = (self.balancers.reconciler.clone(), Vec::new());
        for scope in reconciler.scopes_of(&self.intent) {
            loop {
                let observed = reconciler.clone().read(&scope, &self.intent).await.unwrap();
                let mut plan = observed.plan(&self.intent, &BTreeSet::new());
                let (_, standing) = plan.standings.pop_first().unwrap();
                if !matches!(
                    standing,
                    Standing::Settled(ServiceOutcome::NeedsFinalizer(_))
                ) {
                    listed.extend(
                        plan.stages
                            .into_iter()
                            .flatten()
                            .flat_map(|step| step.changes),
                    );
                    break;
                }
                self.respond(&scope, standing);
            }
        }
        listed
    }

    async fn round(
        &self,
        scope: &Scope,
    ) -> Result<(Standing<ServiceOutcome>, Option<Vec<Change>>), CloudError> {
        let reconciler = self.balancers.reconciler.clone();
        let observed = reconciler.read(scope, &self.intent).await?;
        let mut plan = observed.plan(&self.intent, &BTreeSet::new());
        let (_, standing) = plan.standings.pop_first().unwrap();
        let Some(stage) = plan.stages.first() else {
            return Ok((standing, None));
        };
        let (permit, mut applied) = (Permit::unlimited(), Vec::new());
        let endings = join_all(stage.iter().map(|step| step.apply(&permit))).await;
        for (step, ending) in stage.iter().zip(endings) {
            match ending {
                Ok(()) => applied.extend(step.changes.clone()),
                Err(error) if error.class == ErrorClass::Conflict => {}
                Err(error) => return Err(error),
            }
        }
        Ok((standing, Some(applied)))
    }

    /// Writes to the Service as the controller would. Returns whether that needs no new round.
    fn respond(&mut self, scope: &Scope, standing: Standing<ServiceOutcome>) -> bool {
        let subject = scope.service().unwrap();
        let services = Arc::make_mut(&mut self.intent.services);
        let service = Arc::make_mut(&mut services.get_mut(&subject).unwrap().service);
        match standing {
            Standing::Settled(ServiceOutcome::NeedsFinalizer(name)) => {
                service.finalizers.push(name.into());
                return false;
            }
            Standing::Settled(ServiceOutcome::SpareFinalizer(name)) => {
                service.finalizers.retain(|finalizer| finalizer != name);
                return false;
            }
            Standing::Settled(ServiceOutcome::Served { ingress, remarks }) => {
                assert!(matches!(ingress[..], [Ingress::Ip(_)]));
                service.ingress = ingress;
                self.remarks.extend(remarks);
            }
            Standing::Settled(ServiceOutcome::RemovedExcept(remarks)) => {
                services.remove(&subject);
                self.remarks.extend(remarks);
            }
            Standing::Settled(ServiceOutcome::Removed | ServiceOutcome::LeftToOthers(_)) => {
                services.remove(&subject);
            }
            Standing::Refused(why) | Standing::Unknown(why) => self.refusals.push(why),
            Standing::Waiting(_) => return false,
        }
        true
    }
}

fn node(machine: &Machine) -> BackendNode {
    BackendNode {
        name: format!("{}.corp.example", machine.node_name).into(),
        provider_id: Some(ProviderId::new(machine.provider_id.as_str())),
        labels: Default::default(),
        internal_ips: Vec::new(),
        exclusion: None,
    }
}

/// An external Service on TCP port 80.
fn service(number: u16) -> Service {
    let service = Service {
        namespace: "default".into(),
        name: format!("web-{number}"),
        uid: format!("{number:08}-0000-4000-8000-000000000000"),
        ..Service::default()
    };
    with_ports(service, Protocol::Tcp, &[80])
}

fn internal(number: u16) -> Service {
    annotated(service(number), TYPE, "Internal")
}

fn annotated(mut service: Service, key: &str, value: &str) -> Service {
    service.annotations.insert(key.into(), value.into());
    service
}

fn with_ports(service: Service, protocol: Protocol, ports: &[u16]) -> Service {
    let port = |&port: &u16| ServicePort {
        name: format!("port-{port}"),
        protocol,
        port,
        node_port: None,
        app_protocol: None,
    };
    Service {
        ports: ports.iter().map(port).collect(),
        ..service
    }
}

/// With the traffic policy `Local`.
fn local(service: Service, check_port: u16) -> Service {
    Service {
        local_traffic: true,
        health_check_node_port: Some(check_port),
        ..service
    }
}

fn with_ip(service: Service, ip: &str) -> Service {
    Service {
        load_balancer_ip: Some(ip.into()),
        ..service
    }
}

/// Reserves `ip` as a user would. One in 10.0.0.0/8 is in the Nodes' subnet.
fn reserve(gce: &Gce, ip: &str) {
    let name = format!("user-{}", ip.replace('.', "-"));
    let mut address = serde_json::json!({
        "name": name, "address": ip, "addressType": "EXTERNAL", "networkTier": "PREMIUM",
    });
    if ip.starts_with("10.") {
        address["addressType"] = "INTERNAL".into();
        address["subnetwork"] = link(&format!("{REGION}/subnetworks/nodes")).into();
    }
    gce.set_resource(&format!("{REGION}/addresses/{name}"), Some(address));
}

fn link(path: &str) -> String {
    format!("https://www.googleapis.com/compute/v1/{path}")
}

/// The account with the simulator's config, and `lines` after it.
async fn account(gce: &Gce, lines: &str) -> kubemoor_model::Account {
    let options = crate::Options {
        config: Some(crate::ConfigFile {
            path: "gce.conf".to_owned(),
            bytes: (gce.config() + lines).into_bytes(),
        }),
        metadata_endpoint: Some(gce.server().url().parse().unwrap()),
        metrics: kubemoor_transport::CallMetrics::register(
            &mut Default::default(),
            kubemoor_model::Cloud::Gce,
        ),
    };
    crate::connect(options).await.unwrap()
}

fn count_of(gce: &Gce, operation: &str) -> usize {
    gce.server().log().count_of(operation)
}
