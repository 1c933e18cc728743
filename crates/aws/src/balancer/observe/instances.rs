//! The listing of instances that all Services share.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use futures::FutureExt;
use kubemoor_model::{
    CloudError, IpFamily,
    services::{BackendNode, Exclusion},
};
use tokio::time::Instant;

use super::{
    Absences,
    listings::{GATHERING, LISTING_LIFE},
};
use crate::{
    api::Filter,
    balancer::{AwsBalancers, Intent},
};

/// The VPC's live instances that have the cluster's tag or are Nodes.
#[derive(Default)]
pub(crate) struct Instances {
    pub(crate) by_id: HashMap<String, ListedInstance>,
    /// All live instances of the VPC, whosever they are.
    live: HashSet<String>,
    /// Those in each security group.
    by_group: HashMap<String, Vec<String>>,
    /// The different lists of security groups that the instances in `by_id` have.
    pub(crate) group_lists: BTreeSet<Vec<String>>,
    /// The Nodes' instances at the time, so that one that is absent or unusable is sought just once.
    of_nodes: BTreeSet<String>,
    pub(super) absences: Absences,
}

impl Instances {
    pub(crate) fn get(&self, id: &str) -> Option<&ListedInstance> {
        self.by_id.get(id)
    }

    pub(crate) fn in_group(&self, id: &str) -> &[String] {
        self.by_group.get(id).map_or(&[], Vec::as_slice)
    }

    /// The security groups of all that are or may become backends.
    pub(crate) fn groups(&self) -> impl Iterator<Item = &String> {
        self.group_lists.iter().flatten()
    }

    /// Whether a balancer's member is an address, or an instance that has not been terminated.
    pub(crate) fn is_live(&self, member: &str) -> bool {
        !member.starts_with("i-") || self.live.contains(member)
    }

    /// The instances of our Nodes. One without the cluster's tag is not ours on a Node's word.
    pub(crate) fn of_our_nodes<'a>(
        &'a self,
        intent: &'a Intent,
    ) -> impl Iterator<Item = (&'a str, &'a ListedInstance)> {
        let nodes = intent
            .nodes
            .iter()
            .filter(|it| it.exclusion != Some(Exclusion::Elsewhere));
        let listed = nodes
            .filter_map(instance_id)
            .filter_map(|id| Some((id, self.get(id)?)));
        listed.filter(|(_, it)| it.is_tagged)
    }

    /// The security groups of our Nodes.
    pub(crate) fn node_groups(&self, intent: &Intent) -> BTreeSet<String> {
        let groups = self.of_our_nodes(intent).flat_map(|(_, it)| &it.groups);
        BTreeSet::from_iter(groups).into_iter().cloned().collect()
    }
}

pub(crate) struct ListedInstance {
    pub(crate) is_running: bool,
    pub(crate) is_pending: bool,
    pub(crate) is_tagged: bool,
    pub(crate) private_name: String,
    pub(crate) zone: String,
    pub(crate) subnet: String,
    /// Only such an instance can be in an IPv6 target group.
    pub(crate) has_primary_ipv6: bool,
    pub(crate) groups: Vec<String>,
}

impl ListedInstance {
    /// Whether ELB would take it as a target in `family`.
    pub(crate) fn can_be_reached_in(&self, family: IpFamily) -> bool {
        family == IpFamily::V4 || self.has_primary_ipv6
    }
}

pub(crate) fn instance_id(node: &BackendNode) -> Option<&str> {
    Some(node.provider_id.as_ref()?.as_aws()?.id)
}

impl AwsBalancers {
    /// Unless it must be `fresh`, a recent listing will do if it shows every newer Node as running.
    pub(crate) async fn instances(
        &self,
        intent: &Intent,
        fresh: bool,
    ) -> Result<Arc<Instances>, CloudError> {
        let ids = || intent.nodes.iter().filter_map(instance_id);
        let is_still_good = |age, listed: &Instances| {
            let is_running = |id| listed.get(id).is_some_and(|it| it.is_running);
            let is_covered = |id| is_running(id) || listed.of_nodes.contains(id);
            !fresh && age < LISTING_LIFE && ids().all(is_covered)
        };
        let read = async {
            self.read_instances(ids().map(str::to_owned).collect())
                .await
        };
        let (shared, now) = (&self.cache.instances, Instant::now());
        shared
            .get(now, GATHERING, is_still_good, read.boxed())
            .await
    }

    async fn read_instances(&self, of_nodes: BTreeSet<String>) -> Result<Instances, CloudError> {
        let (cluster, mut listed) = (self.cluster.get().await?, Instances::default());
        let in_vpc = [Filter::new("vpc-id", [&cluster.vpc])];
        for it in self.ec2.instances(&in_vpc).await? {
            let is_tagged = cluster.marks(&it.tag_set);
            let is_live = !matches!(&*it.instance_state.name, "terminated" | "shutting-down");
            if !is_live {
                continue;
            }
            listed.live.insert(it.instance_id.clone());
            for group in it.group_set.iter() {
                let members = listed.by_group.entry(group.group_id.clone()).or_default();
                members.push(it.instance_id.clone());
            }
            if is_tagged || of_nodes.contains(&it.instance_id) {
                let primary = it
                    .network_interface_set
                    .iter()
                    .min_by_key(|it| it.position());
                let instance = ListedInstance {
                    has_primary_ipv6: primary.is_some_and(|it| it.has_primary_ipv6()),
                    zone: it.placement.availability_zone,
                    is_running: it.instance_state.name == "running",
                    is_pending: it.instance_state.name == "pending",
                    is_tagged,
                    private_name: it.private_dns_name,
                    subnet: it.subnet_id,
                    groups: it.group_set.iter().map(|it| it.group_id.clone()).collect(),
                };
                listed.group_lists.insert(instance.groups.clone());
                listed.by_id.insert(it.instance_id, instance);
            }
        }
        let mut absences = self.cache.absences.lock();
        absences
            .update((of_nodes.iter()).filter(|id| listed.get(id).is_none_or(|it| !it.is_running)));
        Ok(Instances {
            of_nodes,
            absences: absences.clone(),
            ..listed
        })
    }
}
