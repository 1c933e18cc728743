//! Which security groups and target groups were made for a Service.

use std::collections::{BTreeMap, HashSet};

use kubemoor_model::{CloudError, services::Service};
use tokio::task::yield_now;

use super::{Instances, VpcSnapshot};
use crate::{
    api::{SecurityGroup, elb_shapes::TargetGroup},
    balancer::{AwsBalancers, Intent, names},
    cluster::clusters_named,
};

/// How many names to try before other work gets a turn.
const PORTS_PER_TURN: u16 = 512;
/// How many target groups a Service remembers before it forgets those that are no longer listed.
const MOST_REMEMBERED: usize = 20;
/// The AWS Load Balancer Controller gives its security groups the same names, and this tag.
const OTHER_CONTROLLER_TAG: &str = "elbv2.k8s.aws/cluster";

fn is_other_controllers(group: &SecurityGroup) -> bool {
    group.tags.iter().any(|tag| tag.key == OTHER_CONTROLLER_TAG)
}

/// Whether `group` looks as if it was made for some Network Load Balancer of a cluster with our ID.
pub(crate) fn is_made_for_network(group: &SecurityGroup, vpc: &VpcSnapshot) -> bool {
    group.description == names::NETWORK_GROUP_TEXT
        && vpc.cluster.marks(&group.tags)
        && !is_other_controllers(group)
}

/// Their names derive from the Service's UID, so they are ours unless their tags say otherwise.
pub(crate) fn own_security_groups(
    service: &Service,
    intent: &Intent,
    vpc: &VpcSnapshot,
) -> Vec<String> {
    let classic = names::classic_group(service);
    let network = names::network_group(&intent.cluster_name, service);
    let network = vpc.groups.named(&network);
    let named = (vpc.groups.named(&classic)).chain(network.filter(|it| !is_other_controllers(it)));
    let own = named.filter(|group| {
        clusters_named(&group.tags).next().is_none() || vpc.cluster.owns(&group.tags)
    });
    own.map(|group| group.id.clone()).collect()
}

impl AwsBalancers {
    /// The answers are remembered, as they get harder to find once a group is out of use.
    pub(crate) async fn own_target_groups(
        &self,
        service: &Service,
        intent: &Intent,
        vpc: &VpcSnapshot,
        instances: &Instances,
    ) -> Result<Vec<TargetGroup>, CloudError> {
        let (stem, balancer, mut own) = (names::stem(service), service.balancer_name(), Vec::new());
        let mut known = self.cache.edit(&balancer, |it| it.target_groups.clone());
        if known.len() > MOST_REMEMBERED && vpc.is_whole() && !vpc.is_empty() {
            known.retain(|arn, _| vpc.target_group(arn).is_some());
        }
        let candidates = (vpc.target_groups_from(&stem))
            .chain(vpc.target_groups_from(names::OLD_TARGET_GROUP_PREFIX))
            .chain(known.keys().filter_map(|arn| vpc.target_group(arn)));
        let candidates = BTreeMap::from_iter(candidates.map(|it| (&it.target_group_name, it)));
        for group in candidates.into_values() {
            let arn = &group.target_group_arn;
            let is_own = match (vpc.user_of(group), known.get(arn)) {
                (Some(user), _) if user == balancer => true,
                (Some(_), _) => continue,
                // Its user may be one of the balancers that were not read.
                (None, _) if !vpc.is_whole() && !group.load_balancer_arns.is_empty() => continue,
                (None, Some(true)) => true,
                (None, Some(false)) if !has_node_port(service, group) => continue,
                (None, _) => {
                    self.owns_unused(service, group, intent, vpc, instances)
                        .await?
                }
            };
            known.insert(arn.clone(), is_own);
            own.extend(is_own.then(|| group.clone()));
        }
        self.cache.edit(&balancer, |it| it.target_groups = known);
        Ok(own)
    }

    /// A name is not enough: a cluster with our ID gives the same to a Service of the same name.
    async fn owns_unused(
        &self,
        service: &Service,
        group: &TargetGroup,
        intent: &Intent,
        vpc: &VpcSnapshot,
        instances: &Instances,
    ) -> Result<bool, CloudError> {
        let (cluster, is_on_own_port) = (vpc.cluster.name(), has_node_port(service, group));
        let fits = |service: &Service| {
            let ports = service.ports.iter().map(|it| it.port);
            names::was_made_for(cluster, service, ports, group)
        };
        let mut others = intent
            .services
            .values()
            .filter(|it| it.service.uid != service.uid);
        if !is_on_own_port && others.any(|it| fits(&it.service)) {
            return Ok(false);
        }
        let is_named = fits(service) || fits_any_port(cluster, service, group).await;
        let is_old = is_on_own_port
            && group
                .target_group_name
                .starts_with(names::OLD_TARGET_GROUP_PREFIX);
        if !is_named && !is_old {
            return Ok(false);
        }
        let targets = self.elb.targets(&group.target_group_arn).await?;
        let targets: HashSet<_> = targets.iter().map(|it| it.id.as_str()).collect();
        let has_node = (instances.of_our_nodes(intent)).any(|(id, _)| targets.contains(id));
        Ok(has_node || is_named && !targets.iter().any(|id| instances.is_live(id)))
    }
}

fn has_node_port(service: &Service, group: &TargetGroup) -> bool {
    let mut ports = service.ports.iter().filter_map(|it| it.node_port);
    ports.any(|port| group.port.parse() == Ok(port))
}

/// The Service may have had any port when the group was made.
async fn fits_any_port(cluster: &str, service: &Service, group: &TargetGroup) -> bool {
    if !group.target_group_name.starts_with(&names::stem(service)) {
        return false;
    }
    for first in (1..=u16::MAX).step_by(PORTS_PER_TURN.into()) {
        let ports = first..=first.saturating_add(PORTS_PER_TURN - 1);
        if names::was_made_for(cluster, service, ports, group) {
            return true;
        }
        yield_now().await;
    }
    false
}
