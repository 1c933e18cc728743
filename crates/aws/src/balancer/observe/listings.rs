//! The reads that all Services share.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use kubemoor_model::{
    CloudError,
    services::{BackendNode, ServiceIntent},
};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep_until},
};

use crate::balancer::AwsBalancers;
use crate::{
    api::{
        Filter, RouteTable, SecurityGroup, Subnet,
        elb_shapes::{ClassicBalancer, NetworkBalancer, TargetGroup},
    },
    cluster::Cluster,
};

/// How long a read waits for others to join it.
const GATHERING: Duration = Duration::from_millis(10);
const LISTING_LIFE: Duration = Duration::from_secs(30);

type Outcome<T> = Result<Arc<T>, CloudError>;

/// A read that serves everyone who asked before it began.
pub(in crate::balancer) struct SharedRead<T>(Mutex<Option<(Instant, Outcome<T>)>>);

impl<T> Default for SharedRead<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T> SharedRead<T> {
    /// `still_good` may accept an older result, given its age.
    async fn get(
        &self,
        still_good: impl Fn(Duration, &T) -> bool,
        read: impl Future<Output = Result<T, CloudError>>,
    ) -> Outcome<T> {
        let asked = Instant::now();
        let mut last = self.0.lock().await;
        if let Some((began, outcome)) = &*last
            && (*began > asked
                || outcome
                    .as_ref()
                    .is_ok_and(|value| still_good(began.elapsed(), value)))
        {
            return outcome.clone();
        }
        sleep_until(asked + GATHERING).await;
        let (began, outcome) = (Instant::now(), read.await.map(Arc::new));
        *last = Some((began, outcome.clone()));
        outcome
    }

    pub(in crate::balancer) async fn forget(&self) {
        *self.0.lock().await = None;
    }
}

/// The VPC, and the region's load balancers.
pub(in crate::balancer) struct VpcSnapshot {
    pub(in crate::balancer) cluster: Cluster,
    pub(in crate::balancer) groups: Vec<SecurityGroup>,
    pub(in crate::balancer) subnets: Vec<Subnet>,
    pub(in crate::balancer) tables: Vec<RouteTable>,
    /// Local and Wavelength Zones.
    pub(in crate::balancer) edge_zones: BTreeSet<String>,
    pub(in crate::balancer) classic: Vec<ClassicBalancer>,
    pub(in crate::balancer) network: Vec<NetworkBalancer>,
    pub(in crate::balancer) target_groups: Vec<TargetGroup>,
    /// Why a kind's listing is empty. A policy may allow only the kind that the cluster uses.
    pub(in crate::balancer) classic_denied: Option<CloudError>,
    pub(in crate::balancer) network_denied: Option<CloudError>,
}

impl VpcSnapshot {
    pub(in crate::balancer) fn group(&self, id: &str) -> Option<&SecurityGroup> {
        self.groups.iter().find(|group| group.id == id)
    }

    pub(in crate::balancer) fn is_tagged(&self, id: &str) -> bool {
        self.group(id)
            .is_some_and(|group| self.cluster.marks(&group.tags))
    }

    pub(in crate::balancer) fn subnet(&self, id: &str) -> Option<&Subnet> {
        self.subnets.iter().find(|subnet| subnet.subnet_id == id)
    }

    pub(in crate::balancer) fn classic_named(&self, name: &str) -> Option<&ClassicBalancer> {
        self.classic.iter().find(|it| it.load_balancer_name == name)
    }

    pub(in crate::balancer) fn network_named(&self, name: &str) -> Option<&NetworkBalancer> {
        self.network.iter().find(|it| it.load_balancer_name == name)
    }
}

/// The cluster's instances.
#[derive(Default)]
pub(in crate::balancer) struct Instances {
    pub(in crate::balancer) by_id: HashMap<String, ClusterInstance>,
    /// The Nodes' instances at the time, so that one that is not the cluster's is sought just once.
    missing: BTreeSet<String>,
}

pub(in crate::balancer) struct ClusterInstance {
    pub(in crate::balancer) running: bool,
    pub(in crate::balancer) private_name: String,
    pub(in crate::balancer) subnet: String,
    pub(in crate::balancer) groups: Vec<String>,
}

pub(in crate::balancer) fn instance_id(node: &BackendNode) -> Option<&str> {
    Some(node.provider_id.as_ref()?.as_aws()?.id)
}

/// Only the policy's own refusal counts: any other may pass, and must not hide a balancer.
fn unless_denied<T: Default>(
    read: Result<T, CloudError>,
) -> Result<(T, Option<CloudError>), CloudError> {
    match read {
        Ok(value) => Ok((value, None)),
        Err(error) if error.code.starts_with("AccessDenied") => Ok((T::default(), Some(error))),
        Err(error) => Err(error),
    }
}

impl AwsBalancers {
    /// Always from calls that began after this one.
    pub(in crate::balancer) async fn vpc(&self) -> Outcome<VpcSnapshot> {
        self.vpc_reads.get(|_, _| false, self.read_vpc()).await
    }

    async fn read_vpc(&self) -> Result<VpcSnapshot, CloudError> {
        let cluster = self.cluster.get().await?.clone();
        let in_vpc = || Filter::new("vpc-id", [&cluster.vpc]);
        let (groups, subnets, tables, zones, classic, network, target_groups) = tokio::join!(
            self.ec2.security_groups(in_vpc()),
            self.ec2.subnets(in_vpc()),
            self.ec2.route_tables(in_vpc()),
            self.zones
                .get(|age, _| age < LISTING_LIFE, self.ec2.zones()),
            self.elb.classic_balancers(),
            self.elb.network_balancers(),
            self.elb.target_groups(),
        );
        let (groups, subnets, tables, zones) = (groups?, subnets?, tables?, zones?);
        let (classic, classic_denied) = unless_denied(classic)?;
        let (network, network_denied) = unless_denied(network)?;
        let (mut target_groups, groups_denied) = unless_denied(target_groups)?;
        target_groups.retain(|group| group.vpc_id == cluster.vpc);
        let edge = zones
            .iter()
            .filter(|zone| !matches!(&*zone.zone_type, "" | "availability-zone"));
        Ok(VpcSnapshot {
            edge_zones: edge.map(|zone| zone.zone_name.clone()).collect(),
            network_denied: network_denied.or(groups_denied),
            cluster,
            groups,
            subnets,
            tables,
            classic,
            network,
            target_groups,
            classic_denied,
        })
    }

    /// Unless it must be `fresh`, a recent listing will do if no Node has come since.
    pub(in crate::balancer) async fn instances(
        &self,
        intent: &ServiceIntent,
        fresh: bool,
    ) -> Outcome<Instances> {
        let ids = || intent.nodes.iter().filter_map(instance_id);
        let still_good = |age, instances: &Instances| {
            let covered = |id| instances.by_id.contains_key(id) || instances.missing.contains(id);
            !fresh && age < LISTING_LIFE && ids().all(covered)
        };
        let read = async {
            let cluster = self.cluster.get().await?;
            let listed = self
                .ec2
                .instances(&[Filter::new("vpc-id", [&cluster.vpc])])
                .await?;
            let ours = listed.into_iter().filter(|it| {
                cluster.marks(&it.tag_set)
                    && !matches!(&*it.instance_state.name, "terminated" | "shutting-down")
            });
            let by_id: HashMap<_, _> = ours
                .map(|it| {
                    let member = ClusterInstance {
                        running: it.instance_state.name == "running",
                        private_name: it.private_dns_name,
                        subnet: it.subnet_id,
                        groups: it
                            .group_set
                            .iter()
                            .map(|group| group.group_id.clone())
                            .collect(),
                    };
                    (it.instance_id, member)
                })
                .collect();
            let missing = ids()
                .filter(|id| !by_id.contains_key(*id))
                .map(str::to_owned)
                .collect();
            Ok(Instances { by_id, missing })
        };
        self.instance_reads.get(still_good, read).await
    }
}
