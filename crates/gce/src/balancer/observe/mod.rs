//! Chooses and makes the reads for one Service.

use std::{collections::BTreeSet, sync::Arc};

use futures::future::join_all;
use kubemoor_model::{
    CloudError, ErrorClass,
    services::{Service, ServiceIntent, Wanted},
};
use tokio::time::Instant;

use super::{
    GceBalancers,
    annotations::{BalancerKind, Spec, other_controller},
    names::{Names, group_name},
    observed::{Found, Observed, is_described_as_ours},
    plan,
    resource::{Document, Kind, Resource},
};
use crate::{
    names::{is_resource_name, segment_after},
    network::Subnet,
};

impl GceBalancers {
    pub(super) async fn observe_service(
        &self,
        wanted: &Wanted,
        intent: &ServiceIntent,
    ) -> Result<Observed, CloudError> {
        let service = &*wanted.service;
        let names = self.names(service, intent).await?;
        self.await_operations(wanted, &names).await?;
        let mut seen = Observed {
            subject: service.subject(),
            wanted: wanted.clone(),
            began: Instant::now(),
            names,
            found: Found::new(),
            external_groups: Found::new(),
            asked: BTreeSet::new(),
            other_controller: None,
            to_delete: Vec::new(),
            subnet: Subnet::Unknown,
            hosts: Arc::default(),
            reservations: Vec::new(),
            skipped: self.skipped.of(&service.balancer_name()),
        };
        if let Some(frontend) = self.frontends.recall(&seen, intent.nodes_revision)
            && let (false, Ok(spec)) = (wanted.leaving, Spec::parse(service))
        {
            seen.found = frontend;
            self.observe_backends(&mut seen, Some(&spec), intent)
                .await?;
            if plan::has_sound_frontend(&seen, &spec, intent, &self.settings) {
                return Ok(seen);
            }
            (seen.found, seen.asked) = Default::default();
        }
        self.frontends.forget(&seen.names.balancer);
        self.observe_whole(&mut seen, wanted, intent).await?;
        Ok(seen)
    }

    async fn await_operations(&self, wanted: &Wanted, names: &Names) -> Result<(), CloudError> {
        let (service, internal) = (&wanted.service, BalancerKind::InternalService);
        let mut samples = vec![names.rule(), names.check(internal, false)];
        samples.extend((self.settings.manages_firewalls).then(|| names.traffic_firewall()));
        // While a Service stays, its later reads put right whatever happens to a group.
        let drops_groups = wanted.leaving || BalancerKind::of(service) != internal;
        if drops_groups && internal.has_claimed(service) {
            samples.extend(self.managed_groups(names).await?);
        }
        for sample in &samples {
            self.operations
                .outlast(&self.project.api, names, sample)
                .await?;
        }
        Ok(())
    }

    async fn observe_whole(
        &self,
        seen: &mut Observed,
        wanted: &Wanted,
        intent: &ServiceIntent,
    ) -> Result<(), CloudError> {
        let service = &*wanted.service;
        let (rule, kind) = (seen.names.rule(), BalancerKind::of(service));
        self.read_into(seen, vec![rule]).await?;
        seen.other_controller = self.other_owner(seen, kind);
        let stays = !wanted.leaving && seen.other_controller.is_none();
        let spec = Spec::parse(service).ok().filter(|_| stays);
        if seen.has_foreign_rule() {
            return Ok(());
        }
        let may_exist = |kind: BalancerKind| {
            let is_asked_for = kind == kind && seen.other_controller.is_none();
            is_asked_for || kind.has_claimed(service) || seen.rule(kind).is_some()
        };
        let must_go = |kind| !stays || (spec.is_some() && kind != kind);
        let kinds = BalancerKind::BOTH.into_iter();
        seen.to_delete = kinds.filter(|k| may_exist(*k) && must_go(*k)).collect();
        if spec.is_some() && !kind.has_claimed(service) {
            return Ok(());
        }
        if !seen.to_delete.is_empty() {
            self.observe_remains(seen).await?;
        } else if let Some(spec) = &spec {
            self.skip_unbuilt(seen, spec).await?;
        }
        if stays {
            self.observe_backends(seen, spec.as_ref(), intent).await?;
        }
        if let Some(spec) = &spec {
            self.observe_frontend(seen, spec).await?;
            if plan::has_sound_frontend(seen, spec, intent, &self.settings) {
                self.frontends.remember(seen, intent.nodes_revision);
            }
        }
        Ok(())
    }

    /// While an IP has yet to be picked, the target and the firewall come in a later stage, which
    /// has reads of its own.
    async fn skip_unbuilt(&self, seen: &mut Observed, spec: &Spec) -> Result<(), CloudError> {
        let has_ip = seen.rule(spec.kind).is_some()
            || spec.requested_ip.is_some()
            || !seen.wanted.service.ingress.is_empty();
        if has_ip
            || (spec.kind == BalancerKind::InternalService
                && self.networking.subnet().await? == Subnet::Legacy)
        {
            return Ok(());
        }
        let address = seen.names.address();
        self.read_into(seen, vec![address.clone()]).await?;
        if seen.get(&address).is_none() {
            let later = [
                seen.names.own_target(spec.kind),
                seen.names.traffic_firewall(),
            ];
            seen.asked.extend(later);
        }
        Ok(())
    }

    async fn names(&self, service: &Service, intent: &ServiceIntent) -> Result<Names, CloudError> {
        if !is_resource_name(&group_name(&intent.cluster_id)) {
            let message = "the cluster ID in the ConfigMap ingress-uid can't be part of a name";
            return Err(CloudError::new(ErrorClass::Invalid, message));
        }
        Ok(Names {
            project: self.project.id().await?.to_owned(),
            region: self.project.region.clone(),
            network: self.networking.network().await?,
            link_base: self.networking.link_base.clone(),
            cluster_id: intent.cluster_id.clone(),
            balancer: service.balancer_name(),
            service: service.qualified_name(),
        })
    }

    fn other_owner(&self, seen: &Observed, kind: BalancerKind) -> Option<String> {
        let service = &seen.wanted.service;
        let is_new = !kind.has_claimed(service) && seen.rule(kind).is_none();
        if seen.has_foreign_rule() {
            let name = &seen.names.balancer;
            Some(format!(
                "another controller built the forwarding rule {name}"
            ))
        } else if kind == BalancerKind::InternalService && self.settings.leaves_new_internal && is_new {
            Some("alpha-features has ILBSubsets, which leaves it to ingress-gce".into())
        } else {
            other_controller(service)
        }
    }

    /// All that a doomed load balancer could consist of, whatever the spec says.
    async fn observe_remains(&self, seen: &mut Observed) -> Result<(), CloudError> {
        let names = &seen.names;
        let mut parts = vec![names.address(), names.traffic_firewall()];
        for &kind in &seen.to_delete {
            parts.extend([names.own_target(kind), names.inherited_firewall(kind)]);
            for local in [true, false] {
                parts.extend([
                    names.check(kind, local),
                    names.check_firewall(kind, local),
                ]);
            }
            if kind == BalancerKind::InternalService {
                parts.extend(names.shared_backends());
                parts.extend(self.managed_groups(names).await?);
            }
        }
        self.read_into(seen, parts).await
    }

    /// Without a valid spec, those of the load balancer that exists.
    async fn observe_backends(
        &self,
        seen: &mut Observed,
        spec: Option<&Spec>,
        intent: &ServiceIntent,
    ) -> Result<(), CloudError> {
        let existing = BalancerKind::BOTH.into_iter().find(|s| seen.rule(*s).is_some());
        let Some(kind) = spec.map(|spec| spec.kind).or(existing) else {
            return Ok(());
        };
        let needs_tags = self.settings.node_tags.is_empty();
        seen.hosts = (self.hosts.read(&self.project, &intent.nodes, needs_tags)).await?;
        let mut targets = vec![seen.names.own_target(kind)];
        targets.extend(spec.map(|spec| seen.names.target(spec)));
        targets.extend(seen.shared_backend_in_use());
        self.read_into(seen, targets.clone()).await?;
        if kind == BalancerKind::ExternalPool {
            return Ok(());
        }
        seen.subnet = self.networking.subnet().await?;
        let links =
            (targets.iter().filter_map(|target| seen.get(target))).flat_map(Document::groups);
        let zones: BTreeSet<_> = (links.filter_map(|link| segment_after(link, "zones")))
            .chain(seen.hosts.keys().map(|(zone, _)| zone.as_str()))
            .filter(|zone| is_resource_name(zone))
            .collect();
        let name = group_name(&seen.names.cluster_id);
        let groups: Vec<_> = zones.iter().map(|z| seen.names.group(z, &name)).collect();
        seen.external_groups = self.external_groups(seen, &groups).await?;
        if self.settings.manages_groups {
            return self.read_into(seen, groups).await;
        }
        for group in self.groups_by_prefix(&seen.names, &groups, &name).await? {
            seen.found.insert(group, Arc::default());
        }
        Ok(())
    }

    /// The groups under `external-instance-groups-prefix`, in the zones of the cluster's `own`.
    async fn external_groups(
        &self,
        seen: &Observed,
        own: &[Resource],
    ) -> Result<Found, CloudError> {
        let mut found = Found::new();
        let Some(prefix) = &self.settings.external_groups_prefix else {
            return Ok(found);
        };
        for group in self.groups_by_prefix(&seen.names, own, prefix).await? {
            if !own.contains(&group) {
                let read = self.reader.read(&self.project.api, &group, seen.began);
                found.extend(read.await?.map(|document| (group.clone(), document)));
            }
        }
        Ok(found)
    }

    /// The groups whose names start with `prefix`, in the zones of the cluster's `own`.
    async fn groups_by_prefix(
        &self,
        names: &Names,
        own: &[Resource],
        prefix: &str,
    ) -> Result<Vec<Resource>, CloudError> {
        let (mut groups, filter) = (Vec::new(), format!("name eq {prefix}.*"));
        for sample in own {
            let (method, path) = (sample.kind.methods().list, sample.collection_path());
            let listing = (self.project.api).list(method, path, Some(&filter), "name");
            let listed: Vec<Document> = listing.await?;
            let zone = segment_after(&sample.path, "zones").unwrap_or_default();
            let matching = (listed.iter().map(|group| group.text("name")))
                .filter(|name| name.starts_with(prefix) && is_resource_name(name));
            groups.extend(matching.map(|name| names.group(zone, name)));
        }
        Ok(groups)
    }

    /// The address, the firewalls and the health checks.
    async fn observe_frontend(&self, seen: &mut Observed, spec: &Spec) -> Result<(), CloudError> {
        let (names, kind) = (seen.names.clone(), spec.kind);
        let mut parts = vec![
            names.address(),
            names.traffic_firewall(),
            names.check(kind, spec.local),
            names.check(kind, false),
            names.check_firewall(kind, false),
            names.check_firewall(kind, spec.local),
        ];
        // What is superseded goes only once there is a rule.
        if seen.rule(kind).is_some() {
            parts.push(names.check(kind, true));
            parts.extend((kind == BalancerKind::InternalService).then(|| names.inherited_firewall(kind)));
        }
        self.read_into(seen, parts).await?;
        // A check goes after its firewall, so only a check that exists can have left one.
        if !spec.local && seen.get(&names.check(kind, true)).is_some() {
            self.read_into(seen, vec![names.check_firewall(kind, true)])
                .await?;
        }
        for ip in plan::ips_in_question(seen, spec, &self.settings) {
            self.observe_reservations(seen, &ip.to_string()).await?;
        }
        Ok(())
    }

    /// A rule is deleted on the strength of these, so a listing only says where to look.
    async fn observe_reservations(&self, seen: &mut Observed, ip: &str) -> Result<(), CloudError> {
        let (api, own) = (&self.project.api, seen.names.address());
        let (method, filter) = (own.kind.methods().list, format!("address eq {ip}"));
        let listing = api.list(
            method,
            own.collection_path(),
            Some(&filter),
            "name,description",
        );
        let listed: Vec<Document> = listing.await?;
        for entry in listed {
            let name = entry.text("name");
            if is_resource_name(name) && !(name == own.name() && is_described_as_ours(&entry)) {
                let address = Resource {
                    shared: false,
                    ..seen.names.named(Kind::Address, name)
                };
                let found = self.reader.read(api, &address, seen.began).await?;
                seen.reservations.extend(found.map(Arc::unwrap_or_clone));
            }
        }
        Ok(())
    }

    async fn read_into(
        &self,
        seen: &mut Observed,
        mut parts: Vec<Resource>,
    ) -> Result<(), CloudError> {
        parts.retain(|part| part.kind != Kind::Firewall || self.settings.manages_firewalls);
        parts.retain(|part| seen.asked.insert(part.clone()));
        let reads: Vec<_> = (parts.iter())
            .map(|part| self.reader.read(&self.project.api, part, seen.began))
            .collect();
        let answers = join_all(reads).await;
        for (part, answer) in parts.into_iter().zip(answers) {
            seen.found.extend(answer?.map(|document| (part, document)));
        }
        Ok(())
    }

    /// The cluster's group in every zone of the region, unless someone else manages them.
    async fn managed_groups(&self, names: &Names) -> Result<Vec<Resource>, CloudError> {
        if !self.settings.manages_groups {
            return Ok(Vec::new());
        }
        let zones = self.zones.get_or_try_init(|| self.project.zones()).await?;
        let name = group_name(&names.cluster_id);
        Ok(zones.iter().map(|zone| names.group(zone, &name)).collect())
    }
}
