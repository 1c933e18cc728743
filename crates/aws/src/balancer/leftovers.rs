//! What `explain` and `doctor` ask about load balancers.

use async_trait::async_trait;
use kubemoor_model::{
    CloudError,
    services::{BackendNode, Leftovers, Outline, Service, ServiceIntent, ServiceRules},
};

use super::{
    AwsBalancers, names,
    observe::listings::instance_id,
    plan,
    spec::annotations::{Annotations, PREFIX, selects},
    spec::{ANYWHERE, Kind, Spec},
};

impl ServiceRules for AwsBalancers {
    fn left_to_others(&self, service: &Service) -> Option<String> {
        let kind = Annotations(service)
            .get("type")
            .filter(|kind| matches!(*kind, "external" | "nlb-ip"))?;
        Some(format!(
            "{PREFIX}type is {kind}, so the AWS Load Balancer Controller serves it"
        ))
    }

    fn unsupported(&self, _: &Service) -> Vec<String> {
        Vec::new()
    }

    fn outline(&self, service: &Service, intent: &ServiceIntent) -> Result<Outline, String> {
        let (spec, name) = (Spec::of(service, &self.settings)?, service.balancer_name());
        let mut groups = spec.groups;
        let mut resources = Vec::new();
        match spec.kind {
            Kind::Classic(classic) => {
                resources.push(format!("Classic Load Balancer {name}"));
                if groups.is_empty() {
                    let common = self.settings.common_group.clone();
                    groups.push(common.unwrap_or_else(|| names::classic_group(service)));
                }
                groups.extend(classic.extra_groups);
            }
            Kind::Network(network) => {
                resources.push(format!("Network Load Balancer {name}"));
                let stem = names::stem(service);
                let ports = network.ports.iter();
                resources
                    .extend(ports.map(|it| format!("target group {stem}… for port {}", it.port)));
                if !self.settings.manages_network_groups {
                    groups.clear();
                } else if groups.is_empty() {
                    groups.push(names::network_group(&intent.cluster_name, service));
                }
            }
        }
        resources.extend(groups.iter().map(|group| format!("security group {group}")));
        let is_open = spec.sources.contains(ANYWHERE);
        Ok(Outline {
            resources,
            internal: spec.internal,
            sources: spec.sources.into_iter().filter(|_| !is_open).collect(),
        })
    }

    fn passes_over(&self, service: &Service, node: &BackendNode) -> Option<String> {
        if !selects(&Annotations(service).pairs("target-node-labels"), node) {
            return Some(format!(
                "it lacks a label that {PREFIX}target-node-labels asks for"
            ));
        }
        instance_id(node)
            .is_none()
            .then(|| "its provider ID names no EC2 instance".to_owned())
    }

    fn finalizers(&self) -> &'static [&'static str] {
        &[]
    }
}

/// Balancers' tags may not be readable, so it goes by the cluster's security groups and their rules.
#[async_trait]
impl Leftovers for AwsBalancers {
    async fn find(&self, intent: &ServiceIntent) -> Result<Vec<String>, CloudError> {
        let vpc = self.vpc().await?;
        if let (Some(error), Some(_)) = (&vpc.classic_denied, &vpc.network_denied) {
            return Err(error.clone());
        }
        let present = plan::balancer_names(intent, |_| true);
        let mut found = Vec::new();
        for group in vpc
            .groups
            .iter()
            .filter(|group| vpc.cluster.marks(&group.tags))
        {
            if let Some(name) = group.name.strip_prefix(names::CLASSIC_GROUP_PREFIX)
                && !present.contains(name)
            {
                found.push(format!("security group {} ({})", group.name, group.id));
                found.extend(
                    vpc.classic_named(name)
                        .map(|_| format!("Classic Load Balancer {name}")),
                );
            }
            let owners = group
                .rules
                .iter()
                .filter_map(|rule| rule.description.strip_prefix(names::CLIENT_RULE));
            for name in owners.filter(|name| !present.contains(*name)) {
                found.push(format!("rules for {name} in security group {}", group.id));
                found.extend(
                    vpc.network_named(name)
                        .map(|_| format!("Network Load Balancer {name}")),
                );
            }
        }
        found.sort();
        found.dedup();
        Ok(found)
    }
}
