//! The reads of a load balancer's target, its instance groups and the Nodes' instances.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use kubemoor_model::CloudError;

use super::{Document, GceBalancers, Intent, Names, Observed, Resource, hosts::Hosts};
use crate::{
    balancer::names::group_name,
    names::{is_resource_name, segment_after},
};

impl GceBalancers {
    /// Reads the backends of the load balancer that exists, and of the one that is asked for.
    pub(super) async fn read_backends(
        &self,
        intent: &Intent,
        seen: &mut Observed,
    ) -> Result<(), CloudError> {
        let spec = seen.spec.as_deref();
        let kinds = Vec::from_iter(
            spec.map(|spec| spec.kind)
                .into_iter()
                .chain(seen.live_kind()),
        );
        if kinds.is_empty() {
            return Ok(());
        }
        seen.hosts = self.read_hosts(intent).await?;
        let mut targets = Vec::from_iter(kinds.iter().map(|kind| seen.names.own_target(*kind)));
        targets.extend(spec.map(|spec| seen.names.target(spec)));
        targets.extend(seen.shared_backend_in_use());
        self.read_into(seen, targets.clone()).await?;
        match kinds.iter().any(|kind| kind.uses_groups()) {
            true => self.read_groups(&targets, seen).await,
            false => Ok(()),
        }
    }

    pub(super) async fn read_hosts(&self, intent: &Intent) -> Result<Arc<Hosts>, CloudError> {
        let (hosts, needs_tags) = (&self.cache.hosts, self.settings.node_tags.is_empty());
        hosts.read(&self.project, &intent.nodes, needs_tags).await
    }

    /// Reads the groups in each zone that has a Node, or that one of `targets` uses.
    async fn read_groups(
        &self,
        targets: &[Resource],
        seen: &mut Observed,
    ) -> Result<(), CloudError> {
        seen.subnet = self.networking.subnet().await?;
        let links = (targets.iter().filter_map(|it| seen.get(it))).flat_map(Document::groups);
        let zones: BTreeSet<_> = (links.filter_map(|link| segment_after(link, "zones")))
            .chain(seen.hosts.keys().map(|(zone, _)| zone.as_str()))
            .filter(|zone| is_resource_name(zone))
            .collect();
        let name = group_name(&seen.names.cluster_id);
        let mut own: Vec<_> = zones.iter().map(|z| seen.names.group(z, &name)).collect();
        if let Some(prefix) = &self.settings.external_groups_prefix {
            let listed = self.groups_by_prefix(seen, &own, prefix).await?;
            for group in listed.into_iter().filter(|group| !own.contains(group)) {
                let found = self.read_one(&group, seen.began).await?;
                (seen.external_groups).extend(found.map(|document| (group, document)));
            }
        }
        if !self.settings.manages_groups {
            own = self.groups_by_prefix(seen, &own, &name).await?;
        }
        self.read_into(seen, own).await
    }

    /// The groups whose names start with `prefix`, in the zones of the cluster's `own`.
    async fn groups_by_prefix(
        &self,
        seen: &Observed,
        own: &[Resource],
        prefix: &str,
    ) -> Result<Vec<Resource>, CloudError> {
        let (mut groups, filter) = (Vec::new(), format!("name eq {prefix}.*"));
        for sample in own {
            let (method, path) = (sample.kind.methods().list, sample.collection_path());
            let listing = (self.project.api).list(method, path, Some(&filter), "name");
            let shared = self.cache.groups(sample.zone(), prefix);
            let listed = (shared.get(seen.began, Duration::ZERO, |_, _| false, listing)).await?;
            let matching = (listed.iter().map(|group| group.text("name")))
                .filter(|name| name.starts_with(prefix) && is_resource_name(name));
            groups.extend(matching.map(|name| seen.names.group(sample.zone(), name)));
        }
        Ok(groups)
    }

    /// The cluster's group in every zone of the region, unless someone else manages them.
    pub(in crate::balancer) async fn managed_groups(
        &self,
        names: &Names,
    ) -> Result<Vec<Resource>, CloudError> {
        if !self.settings.manages_groups {
            return Ok(Vec::new());
        }
        let zones = self.cache.zones.get_or_try_init(|| self.project.zones());
        let name = group_name(&names.cluster_id);
        Ok(zones
            .await?
            .iter()
            .map(|it| names.group(it, &name))
            .collect())
    }
}
