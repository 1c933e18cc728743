//! The VPC and its load balancers as they were read, and the ways to look things up in them.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::Bound,
    sync::Arc,
};

use kubemoor_model::{CloudError, IpFamily};
use tokio::time::Instant;

use crate::{
    api::{
        RouteTable, Rule, SecurityGroup, Subnet,
        elb_shapes::{ClassicBalancer, NetworkBalancer, TargetGroup},
        family_of,
    },
    balancer::names,
    cluster::Cluster,
};

pub(crate) type ByName<T> = BTreeMap<String, Arc<T>>;

/// The VPC and the region's load balancers, or the part of them that concerns one Service.
#[derive(Default)]
pub(crate) struct VpcSnapshot {
    /// When the listing began. It is `None` if only a part was read.
    pub(crate) listed_at: Option<Instant>,
    pub(crate) cluster: Cluster,
    pub(crate) groups: Groups,
    /// The balancers for which `groups` holds writes that EC2 does not list yet.
    pub(crate) ahead_of_listing: BTreeSet<String>,
    pub(crate) layout: Arc<Layout>,
    pub(crate) classic: ByName<ClassicBalancer>,
    pub(crate) network: ByName<NetworkBalancer>,
    pub(crate) target_groups: ByName<TargetGroup>,
    /// Why a kind's listing is empty. A policy may allow only the kind that the cluster uses.
    pub(crate) classic_denied: Option<CloudError>,
    pub(crate) network_denied: Option<CloudError>,
}

/// Where in the VPC a balancer can be.
#[derive(Default)]
pub(crate) struct Layout {
    pub(crate) subnets: Vec<Subnet>,
    pub(crate) tables: Vec<RouteTable>,
    /// Local and Wavelength Zones.
    pub(crate) edge_zones: BTreeSet<String>,
}

/// Security groups, indexed so that no Service's plan looks at those of all the others.
#[derive(Default)]
pub(crate) struct Groups {
    by_id: BTreeMap<String, Arc<SecurityGroup>>,
    /// A listing that is behind may have two groups of one name.
    by_name: HashMap<String, Vec<Arc<SecurityGroup>>>,
    /// Those with a rule whose source is a group.
    with_peers: Vec<Arc<SecurityGroup>>,
    marked: Vec<Arc<SecurityGroup>>,
}

impl FromIterator<Arc<SecurityGroup>> for Groups {
    fn from_iter<All: IntoIterator<Item = Arc<SecurityGroup>>>(all: All) -> Self {
        let mut groups = Self::default();
        for group in all {
            if group.rules.iter().any(Rule::is_from_group) {
                groups.with_peers.push(group.clone());
            }
            if group.rules.iter().any(names::is_marked) {
                groups.marked.push(group.clone());
            }
            let namesakes = groups.by_name.entry(group.name.clone()).or_default();
            namesakes.push(group.clone());
            groups.by_id.insert(group.id.clone(), group);
        }
        groups
    }
}

impl Groups {
    pub(crate) fn all(&self) -> impl Iterator<Item = &SecurityGroup> {
        self.by_id.values().map(Arc::as_ref)
    }

    pub(crate) fn named(&self, name: &str) -> impl Iterator<Item = &SecurityGroup> + use<'_> {
        let namesakes = self.by_name.get(name).into_iter().flatten();
        namesakes.map(Arc::as_ref)
    }

    /// Those with a rule whose source is the group `id`.
    pub(crate) fn admitting(&self, id: &str) -> impl Iterator<Item = &SecurityGroup> {
        let groups = self.with_peers.iter().map(Arc::as_ref);
        groups.filter(move |group| group.rules.iter().any(|rule| rule.source == id))
    }

    /// Those with a rule whose description shows that it was made for a load balancer.
    pub(crate) fn marked(&self) -> impl Iterator<Item = &SecurityGroup> {
        self.marked.iter().map(Arc::as_ref)
    }
}

impl VpcSnapshot {
    /// Whether it shows the resources of all Services, and not just those of one.
    pub(crate) fn is_whole(&self) -> bool {
        self.listed_at.is_some()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.layout.subnets.is_empty() && self.groups.by_id.is_empty()
    }

    pub(crate) fn group(&self, id: &str) -> Option<&SecurityGroup> {
        self.groups.by_id.get(id).map(Arc::as_ref)
    }

    pub(crate) fn is_tagged(&self, id: &str) -> bool {
        self.group(id)
            .is_some_and(|group| self.cluster.marks(&group.tags))
    }

    pub(crate) fn subnet(&self, id: &str) -> Option<&Subnet> {
        (self.layout.subnets.iter()).find(|subnet| subnet.subnet_id == id)
    }

    /// The address ranges that these subnets have in one family.
    pub(crate) fn ranges_of(&self, subnets: &[impl AsRef<str>], family: IpFamily) -> Vec<&str> {
        let subnets = subnets.iter().filter_map(|id| self.subnet(id.as_ref()));
        let ranges = subnets.flat_map(Subnet::ranges);
        ranges.filter(|it| family_of(it) == family).collect()
    }

    pub(crate) fn classic_named(&self, name: &str) -> Option<&ClassicBalancer> {
        self.classic.get(name).map(Arc::as_ref)
    }

    pub(crate) fn network_named(&self, name: &str) -> Option<&NetworkBalancer> {
        self.network.get(name).map(Arc::as_ref)
    }

    /// An ARN ends in `loadbalancer/TYPE/NAME/ID`.
    fn network_by_arn(&self, arn: &str) -> Option<&NetworkBalancer> {
        let found = self.network_named(arn.split('/').nth(2)?);
        found.filter(|it| it.load_balancer_arn == arn)
    }

    /// An ARN ends in `targetgroup/NAME/ID`.
    pub(crate) fn target_group(&self, arn: &str) -> Option<&TargetGroup> {
        let found = self.target_groups.get(arn.split('/').nth(1)?);
        (found.map(Arc::as_ref)).filter(|it| it.target_group_arn == arn)
    }

    /// The target groups whose names begin with `prefix`.
    pub(crate) fn target_groups_from(&self, prefix: &str) -> impl Iterator<Item = &TargetGroup> {
        let later = (Bound::Included(prefix), Bound::Unbounded);
        (self.target_groups.range::<str, _>(later))
            .map_while(move |(name, group)| name.starts_with(prefix).then_some(&**group))
    }

    /// The name of the balancer that uses `group`. A deleted one may be named in it for a while.
    pub(crate) fn user_of(&self, group: &TargetGroup) -> Option<&str> {
        let user = (group.load_balancer_arns.iter()).find_map(|arn| self.network_by_arn(arn));
        user.map(|it| it.load_balancer_name.as_str())
    }

    /// The names of the Network Load Balancers whose health checks `rule` admits.
    pub(crate) fn probers(&self, rule: &Rule) -> impl Iterator<Item = &str> {
        let groups = (self.target_groups.values())
            .filter(|it| it.family() == rule.family())
            .filter(|it| it.probed_port().is_some_and(|port| rule.is_for_port(port)));
        let arns = groups.flat_map(|it| it.load_balancer_arns.iter());
        let probing = arns.filter_map(|arn| self.network_by_arn(arn));
        let admitted = probing.filter(|it| {
            let subnets = Vec::from_iter(it.availability_zones.iter().map(|zone| &zone.subnet_id));
            (self.ranges_of(&subnets, rule.family())).contains(&&*rule.source)
        });
        admitted.map(|it| it.load_balancer_name.as_str())
    }
}
