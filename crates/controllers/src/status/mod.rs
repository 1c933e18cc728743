//! `kubemoor status`: the leader, its accounts, counts and what is stuck, from the cluster alone.
//!
//! It decides nothing anew. The leader has left its findings on its Lease, in conditions and in Events.

mod objects;

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Event};
use kube::{Api, Client, api::ListParams};
use kubemoor_model::Subject;
use serde::Serialize;
use tokio::time::timeout;

pub use self::objects::{NodeCounts, ServiceCounts, Stuck};
use crate::{
    Tolerant,
    cluster::{NodeIndex, watch::list_all},
    describe,
    inspect::Unknown,
    lease::{AccountReport, LeaderReport, record},
    service::wire::WireService,
};

/// How long the API server has for each answer.
const PATIENCE: Duration = Duration::from_secs(15);
/// The Events in which the controller or an agent says why a Node keeps its taint.
const INITIALISERS: [&str; 2] = ["cloud-node-controller", "cloud-node-manager"];

/// How kubemoor stands in a cluster.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    /// Who holds the Lease, if anybody does and it was read.
    pub leader: Option<Leader>,
    /// The leader's accounts, in the order of its flags.
    pub accounts: Vec<AccountReport>,
    /// The Nodes, if they were read.
    pub nodes: Option<NodeCounts>,
    /// The Services that have or want a load balancer, if they were read.
    pub services: Option<ServiceCounts>,
    /// What is stuck, the worst first.
    pub stuck: Vec<Stuck>,
    /// What is wrong with the controller itself.
    pub problems: Vec<String>,
    /// What could not be read.
    pub unknown: Vec<Unknown>,
}

/// The holder of the Lease.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Leader {
    /// Its host's name and a random ID.
    pub identity: String,
    /// Its version, if it has left a report.
    pub version: Option<String>,
    /// When it took the Lease, by its own clock.
    pub since: Option<Timestamp>,
    /// When it last renewed the Lease, by its own clock.
    pub renewed: Option<Timestamp>,
}

impl Status {
    /// Reads the cluster at `server`. `lease` is a namespace and a name, unless there is no election.
    pub async fn read(client: &Client, server: &str, lease: Option<(&str, &str)>) -> Self {
        let get_lease = async {
            let (namespace, name) = lease?;
            let leases = Api::<Tolerant<Lease>>::namespaced(client.clone(), namespace);
            let found = answer(leases.get_opt(name)).await;
            // The lists may take longer than a Lease lasts.
            Some((
                format!("the Lease {namespace}/{name}"),
                found,
                Timestamp::now(),
            ))
        };
        let (lease, nodes, services) = tokio::join!(
            get_lease,
            NodeIndex::list(client, PATIENCE),
            list_all(client, PATIENCE, |it: WireService| it.record),
        );
        let (mut status, now) = (Self::default(), Timestamp::now());
        if let Some((title, found, read_at)) = lease
            && let Some(found) = status.known(&title, server, found)
        {
            status.add_leader(&title, &found.map(|it| it.0).unwrap_or_default(), read_at);
        }
        if let Some(services) = status.known("the Services", server, services) {
            status.services = Some(objects::services(&services, now, &mut status.stuck));
        }
        if let Some(nodes) = status.known("the Nodes", server, nodes) {
            let causes = match nodes.iter().any(|it| objects::keeps_taint(it, now)) {
                true => initialisers_warnings(client).await,
                false => BTreeMap::new(),
            };
            status.nodes = Some(objects::nodes(&nodes, &causes, now, &mut status.stuck));
        }
        status
    }

    /// Whether all was read, and nothing needs attention.
    pub fn is_well(&self) -> bool {
        self.stuck.is_empty() && self.problems.is_empty() && self.unknown.is_empty()
    }

    fn known<T>(&mut self, what: &str, server: &str, read: Result<T, String>) -> Option<T> {
        let unknown = |cause| Unknown::cluster(format!("{what} at {server}"), cause);
        read.map_err(|cause| self.unknown.push(unknown(cause))).ok()
    }

    fn add_leader(&mut self, title: &str, lease: &Lease, now: Timestamp) {
        let spec = lease.spec.clone().unwrap_or_default();
        let Some(holder) = record::holder(&spec) else {
            let problem = format!("Nobody holds {title}, so no controller is at work");
            return self.problems.push(problem);
        };
        if let Some(silence) = record::overdue(&spec, now) {
            (self.problems).push(format!("The leader last renewed {title} {silence}s ago"));
        }
        let report = LeaderReport::of(lease);
        self.leader = Some(Leader {
            identity: holder.into(),
            version: report.as_ref().map(|it| it.version.clone()),
            since: spec.acquire_time.as_ref().map(|it| it.0),
            renewed: spec.renew_time.as_ref().map(|it| it.0),
        });
        let report = report.unwrap_or_default();
        let impaired = |cause| format!("The leader is impaired: {cause}");
        self.problems.extend(report.impairment.map(impaired));
        for account in report.accounts.iter().filter(|it| !it.config_loaded) {
            self.problems.push(format!(
                "The cloud config of {} ({}) is not in effect, and the leader's log says why",
                account.cloud, account.source
            ));
        }
        self.accounts = report.accounts;
    }
}

async fn answer<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T, String> {
    let answer = timeout(PATIENCE, call).await;
    let answer = answer.map_err(|_| format!("no answer in {PATIENCE:?}"))?;
    answer.map_err(|error| describe(&error))
}

/// The newest warning about each Node. Events only add causes, so the right to list them is optional.
async fn initialisers_warnings(client: &Client) -> BTreeMap<Subject, String> {
    let (api, mut events) = (
        Api::<Event>::namespaced(client.clone(), "default"),
        Vec::new(),
    );
    for source in INITIALISERS {
        let params = ListParams::default().fields(&format!("type=Warning,source={source}"));
        events.extend(answer(api.list(&params)).await.into_iter().flatten());
    }
    events.sort_by_key(|it| it.last_timestamp.as_ref().map(|time| time.0));
    let cause = |it: Event| Some((Subject::Node(it.involved_object.name?), it.message?));
    events.into_iter().filter_map(cause).collect()
}
