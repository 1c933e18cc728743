//! Load balancers: the reconciler against the simulator, with no API server.

mod backends;
mod calls;
mod corpus;
mod faults;
mod lifecycle;
mod oracle;
mod peer;
mod sharing;
mod snapshots;
mod sources;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    sync::Arc,
};

use kubemoor_model::{
    Change, ErrorClass, IpFamily, Permit, ProviderId, Standing, Subject,
    services::{
        BackendNode, Balancers, Exclusion, Ingress, Protocol, Service, ServiceIntent,
        ServiceOutcome, ServicePort, Wanted,
    },
};
use kubemoor_sim::{
    AzureCloud, Balancing, CallKind, Cloud, Effect, Fault, Filtering, Machine, Neighbour,
    Placement, Pool, Response,
};
use serde_json::{Value, json};

use self::{
    corpus::{BY_ADDRESS, BY_INTERFACE, Corpus, addresses, manifest},
    peer::ID_START,
};
use crate::tests::{NO_METADATA, changed, connect_with, try_connect};

const BALANCER: &str = "cluster-rg/loadBalancers/kubernetes";
const GROUP: &str = "cluster-rg/networkSecurityGroups/nsg";
const STRANGER: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 9);
const FRIEND: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 9);

/// A subscription, and what the Service controller would keep for it.
struct Site {
    cloud: AzureCloud,
    config: Value,
    balancers: Balancers,
    intent: ServiceIntent,
    standings: BTreeMap<Subject, Standing<ServiceOutcome>>,
    /// The changes that the first plan of the last run listed, and those that were made.
    listed: Vec<Change>,
    made: Vec<Change>,
    errors: Vec<String>,
}

impl Site {
    async fn start(corpus: &Corpus) -> Self {
        let (cloud, machines, config) = corpus.start().await;
        let intent = ServiceIntent {
            cluster_name: "kubernetes".into(),
            nodes: machines.iter().map(node).collect(),
            ..ServiceIntent::default()
        };
        let balancers = connect_with(&cloud, config.clone()).balancers.unwrap();
        Self {
            cloud,
            config,
            balancers,
            intent,
            standings: BTreeMap::new(),
            listed: Vec::new(),
            made: Vec::new(),
            errors: Vec::new(),
        }
    }

    /// With one Node, which saves writes.
    async fn small() -> Self {
        let mut site = Self::start(&BY_INTERFACE).await;
        site.edit_nodes(|nodes| nodes.retain(|node| &*node.name == "plain-0"));
        site
    }

    /// As if the write of the status had not happened yet.
    fn forget_status(&mut self, name: &str) {
        let wanted = Arc::make_mut(&mut self.intent.services).get_mut(&subject(name));
        Arc::make_mut(&mut wanted.unwrap().service).ingress.clear();
    }

    fn address_of(&self, ip: &str) -> String {
        let ip = &self.cloud.balancer_resources()[&format!("cluster-rg/publicIPAddresses/{ip}")];
        ip["properties"]["ipAddress"].as_str().unwrap().to_owned()
    }

    fn security_rules(&self) -> String {
        let group = &self.cloud.balancer_resources()["cluster-rg/networkSecurityGroups/nsg"];
        group["properties"]["securityRules"].to_string()
    }

    /// Forgets all that the process knew.
    fn restart(&mut self) {
        self.balancers = connect_with(&self.cloud, self.config.clone())
            .balancers
            .unwrap();
        self.cloud.server().log().reset();
    }

    fn insert(&mut self, service: Service) {
        let wanted = Wanted {
            service: Arc::new(service),
            leaving: false,
            revision: 0,
        };
        Arc::make_mut(&mut self.intent.services).insert(wanted.service.subject(), wanted);
    }

    /// Creates or changes a Service, from the words of [`manifest`].
    fn want(&mut self, name: &str, words: &str) {
        let mut service = service(&manifest(name, words));
        let digest = md5::compute(name);
        service.uid = format!("{digest:x}");
        let first = 30000 + u16::from(digest[0]) * 10;
        service.health_check_node_port = service.local_traffic.then_some(first);
        (first + 1..)
            .zip(&mut service.ports)
            .for_each(|(number, port)| port.node_port = Some(number));
        if let Some(earlier) = self.intent.services.get(&subject(name)) {
            service.ingress.clone_from(&earlier.service.ingress);
        }
        self.insert(service);
    }

    fn delete(&mut self, name: &str) {
        Arc::make_mut(&mut self.intent.services)
            .get_mut(&subject(name))
            .unwrap()
            .leaving = true;
    }

    async fn delete_all(&mut self) {
        Arc::make_mut(&mut self.intent.services)
            .values_mut()
            .for_each(|wanted| wanted.leaving = true);
        self.settle().await;
        assert!(
            self.intent.services.is_empty(),
            "{:?} {:?}",
            self.standings,
            self.errors
        );
    }

    fn edit_nodes(&mut self, edit: impl FnOnce(&mut Vec<BackendNode>)) {
        let mut nodes = self.intent.nodes.to_vec();
        edit(&mut nodes);
        self.intent.nodes = nodes.into();
        self.intent.nodes_revision += 1;
    }

    async fn settle(&mut self) {
        assert!(
            self.run(300).await,
            "it never settles: {:#?}",
            self.made.last()
        );
    }

    /// Applies at most `budget` steps, and says whether that was enough. Those whose step fails
    /// are held from then on.
    async fn run(&mut self, mut budget: usize) -> bool {
        let (reconciler, permit) = (self.balancers.reconciler.clone(), Permit::unlimited());
        let mut held = BTreeSet::new();
        (self.made, self.errors) = Default::default();
        for round in 0.. {
            let Some(scope) = reconciler.scopes_of(&self.intent).pop() else {
                break;
            };
            let observation = reconciler.clone().read(&scope, &self.intent).await.unwrap();
            let plan = observation.plan(&self.intent, &held);
            self.publish(match held.is_empty() {
                true => plan.standings,
                false => observation.plan(&self.intent, &BTreeSet::new()).standings,
            });
            if round == 0 {
                self.listed = plan
                    .stages
                    .iter()
                    .flatten()
                    .flat_map(|step| step.changes.clone())
                    .collect();
            }
            let Some(stage) = plan.stages.first() else {
                break;
            };
            let allowed = &stage[..stage.len().min(budget)];
            let outcomes =
                futures::future::join_all(allowed.iter().map(|step| step.apply(&permit))).await;
            for (step, outcome) in allowed.iter().zip(outcomes) {
                match outcome {
                    Ok(()) => self.made.extend(step.changes.clone()),
                    Err(error) => {
                        self.errors.push(error.to_string());
                        held.extend(step.changes.iter().map(|change| change.subject.clone()));
                    }
                }
            }
            if allowed.len() < stage.len() {
                return false;
            }
            budget -= allowed.len();
        }
        true
    }

    fn publish(&mut self, standings: BTreeMap<Subject, Standing<ServiceOutcome>>) {
        let services = Arc::make_mut(&mut self.intent.services);
        for (subject, standing) in &standings {
            match standing {
                Standing::Settled(ServiceOutcome::Served { ingress, .. }) => {
                    Arc::make_mut(&mut services.get_mut(subject).unwrap().service)
                        .ingress
                        .clone_from(ingress);
                }
                Standing::Settled(ServiceOutcome::Removed) => drop(services.remove(subject)),
                _ => {}
            }
        }
        self.standings = standings;
    }

    fn assert_all_served(&self) {
        assert_eq!(self.errors, [""; 0]);
        for subject in self.intent.services.keys() {
            let standing = &self.standings[subject];
            assert!(
                matches!(standing, Standing::Settled(_)),
                "{subject}: {standing:?}"
            );
        }
    }

    fn ingress(&self, name: &str) -> Vec<String> {
        let ingress = &self.intent.services[&subject(name)].service.ingress;
        ingress.iter().map(ToString::to_string).collect()
    }

    fn ports(&self, name: &str) -> Vec<u16> {
        Vec::from_iter(self.cloud.serving(&self.ingress(name)[0]).unwrap().ports)
    }

    fn refusal(&self, name: &str) -> &str {
        match &self.standings[&subject(name)] {
            Standing::Refused(why) => why,
            other => unreachable!("{name} is {other:?}"),
        }
    }

    fn count(&self, kind: CallKind) -> usize {
        self.cloud.server().log().count(kind)
    }

    /// Names each resource that differs, since the whole is too long to read.
    #[track_caller]
    fn assert_resources(&self, expected: &BTreeMap<String, Value>) {
        let found = self.cloud.balancer_resources();
        for name in found.keys().chain(expected.keys()) {
            assert_eq!(found.get(name), expected.get(name), "{name}");
        }
    }
}

fn subject(name: &str) -> Subject {
    Subject::Service {
        namespace: "default".into(),
        name: name.into(),
    }
}

fn node(machine: &Machine) -> BackendNode {
    BackendNode {
        name: machine.node_name.as_str().into(),
        provider_id: Some(ProviderId::new(machine.provider_id.as_str())),
        labels: Default::default(),
        internal_ips: addresses(machine).map(|ip| ip.parse().unwrap()).into(),
        exclusion: None,
    }
}

/// Reads a Service as the API server spells it.
fn service(object: &Value) -> Service {
    let text = |value: &Value| value.as_str().map(str::to_owned);
    let number = |value: &Value| value.as_u64().map(|number| number as u16);
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default().into_iter();
    let (metadata, spec) = (&object["metadata"], &object["spec"]);
    let port = |port: Value| ServicePort {
        name: text(&port["name"]).unwrap_or_default(),
        protocol: match port["protocol"].as_str() {
            Some("UDP") => Protocol::Udp,
            Some("SCTP") => Protocol::Sctp,
            _ => Protocol::Tcp,
        },
        port: number(&port["port"]).unwrap(),
        node_port: number(&port["nodePort"]),
        app_protocol: text(&port["appProtocol"]),
    };
    Service {
        namespace: "default".into(),
        name: text(&metadata["name"]).unwrap(),
        uid: text(&metadata["uid"]).unwrap_or_default(),
        annotations: serde_json::from_value(metadata["annotations"].clone()).unwrap_or_default(),
        ports: list(&spec["ports"]).map(port).collect(),
        families: list(&spec["ipFamilies"])
            .map(|family| {
                if family == "IPv6" {
                    IpFamily::V6
                } else {
                    IpFamily::V4
                }
            })
            .collect(),
        client_ip_affinity: spec["sessionAffinity"] == "ClientIP",
        local_traffic: spec["externalTrafficPolicy"] == "Local",
        health_check_node_port: number(&spec["healthCheckNodePort"]),
        load_balancer_ip: text(&spec["loadBalancerIP"]),
        source_ranges: list(&spec["loadBalancerSourceRanges"])
            .filter_map(|range| text(&range))
            .collect(),
        ingress: list(&object["status"]["loadBalancer"]["ingress"])
            .filter_map(|each| text(&each["ip"]))
            .map(Ingress::Ip)
            .collect(),
        ..Service::default()
    }
}
