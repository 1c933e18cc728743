//! The choice of subnets. A new balancer gets upstream's, and a live one keeps what it can.

use std::collections::BTreeMap;

use kubemoor_model::services::Scheme;

use super::{PREFIX, PlanInput, Spec};
use crate::{api::Subnet, cluster::TAG_PREFIX};

/// The IDs of the balancer's subnets: in the annotation's order, or else by zone.
pub(super) fn choose(input: PlanInput, spec: &Spec) -> Result<Vec<String>, String> {
    // Upstream moves a balancer to private subnets for `internal`. For `scheme` it never did, and
    // an upgrade must not cut the clients off.
    let may_move = spec.scheme == Scheme::Internal && !spec.is_internal_by_scheme;
    match (&spec.subnets, input.seen.balancer()) {
        (Some(items), _) => items.iter().map(|item| resolve(input, item)).collect(),
        (None, Some(it)) if it.scheme != spec.scheme && !may_move => {
            Ok(it.subnets.into_iter().cloned().collect())
        }
        (None, _) => discover(input, spec.scheme == Scheme::Internal),
    }
}

fn resolve(input: PlanInput, item: &str) -> Result<String, String> {
    let is_named = |subnet: &&Subnet| match item.starts_with("subnet-") {
        true => subnet.subnet_id == item,
        false => subnet
            .tag_set
            .iter()
            .any(|tag| tag.key == "Name" && tag.value == item),
    };
    match input
        .vpc
        .layout
        .subnets
        .iter()
        .filter(is_named)
        .collect::<Vec<_>>()[..]
    {
        [only] => {
            let is_in_use =
                (input.seen.balancer()).is_some_and(|it| it.subnets.contains(&&only.subnet_id));
            match input.vpc.cluster.other_owner(&only.tag_set) {
                Some(cluster) if !is_in_use => Err(format!(
                    "{PREFIX}subnets: {} belongs to the cluster {cluster}; tag it for this one to share it",
                    only.subnet_id
                )),
                _ => Ok(only.subnet_id.clone()),
            }
        }
        ref found => Err(format!(
            "{PREFIX}subnets: {} names {} subnets of {}, not one",
            kubemoor_model::quoted(item),
            found.len(),
            input.vpc.cluster.vpc
        )),
    }
}

pub(super) fn discover(input: PlanInput, internal: bool) -> Result<Vec<String>, String> {
    let vpc = input.vpc;
    let is_ours = |subnet: &Subnet| vpc.cluster.marks(&subnet.tag_set);
    let is_free = |subnet: &Subnet| {
        !subnet
            .tag_set
            .iter()
            .any(|tag| tag.key.starts_with(TAG_PREFIX))
    };
    let mut candidates: Vec<_> = vpc
        .layout
        .subnets
        .iter()
        .filter(|it| is_ours(it) || is_free(it))
        .collect();
    if candidates.is_empty() {
        let own = vpc
            .cluster
            .own_instance
            .as_ref()
            .and_then(|id| input.seen.instances.get(id));
        let own = input
            .settings
            .own_subnet
            .as_ref()
            .or(own.map(|it| &it.subnet));
        candidates.extend(own.and_then(|id| vpc.subnet(id)));
    }
    candidates.retain(|subnet| {
        !vpc.layout.edge_zones.contains(&subnet.availability_zone)
            && (internal || is_public(input, subnet))
    });
    let role = if internal {
        "kubernetes.io/role/internal-elb"
    } else {
        "kubernetes.io/role/elb"
    };
    let balancer = input.seen.balancer();
    let staying = balancer.filter(|it| (it.scheme == Scheme::Internal) == internal);
    let in_use = staying.map(|it| it.subnets).unwrap_or_default();
    let is_dual_stack = input.seen.is_dual_stack();
    let count = candidates.len();
    candidates.retain(|it| {
        in_use.contains(&&it.subnet_id) || !it.is_full() && (it.has_ipv6() || !is_dual_stack)
    });
    if candidates.is_empty() && count > 0 {
        return Err(format!(
            "no suitable subnet in {}: each has fewer than {} free addresses",
            vpc.cluster.vpc,
            Subnet::LEAST_FREE
        ));
    }
    candidates.sort_by_key(|subnet| {
        (
            !in_use.contains(&&subnet.subnet_id),
            !subnet.tag_set.iter().any(|tag| tag.key == role),
            !is_ours(subnet),
            &subnet.subnet_id,
        )
    });
    let mut by_zone = BTreeMap::new();
    for subnet in candidates {
        by_zone
            .entry(&subnet.availability_zone)
            .or_insert(&subnet.subnet_id);
    }
    if by_zone.is_empty() {
        let need = if internal {
            ""
        } else {
            " and has a route to an internet gateway"
        };
        return Err(format!(
            "no suitable subnet in {}: none is tagged for this cluster, or for no cluster,{need}",
            vpc.cluster.vpc
        ));
    }
    Ok(by_zone.into_values().cloned().collect())
}

fn is_public(input: PlanInput, subnet: &Subnet) -> bool {
    let tables = || input.vpc.layout.tables.iter();
    let own = tables().find(|it| {
        it.association_set
            .iter()
            .any(|link| link.subnet_id == subnet.subnet_id)
    });
    let table = own
        .or_else(|| tables().find(|it| it.association_set.iter().any(|link| link.main == "true")));
    table.is_some_and(|table| {
        table
            .route_set
            .iter()
            .any(|route| route.gateway_id.starts_with("igw"))
    })
}
