//! Chooses and makes the reads for one Service.

mod backends;
mod hosts;
mod neighbours;
mod observed;
mod operations;
mod reader;

use std::net::Ipv4Addr;

use kubemoor_model::{CloudError, ErrorClass, services::Service};

pub(super) use self::{
    hosts::{HostCache, HostKey, host_at, host_key, look_up},
    observed::{Found, Observed, Progress, is_described_as_ours, kind_of},
    operations::PendingOperations,
};
use super::{
    GceBalancers, Intent, Wanted,
    names::{Names, group_name},
    resource::{Document, Kind, Resource},
    spec::{BalancerKind, Basics, Spec},
};
use crate::{names::is_resource_name, network::Subnet};

/// What the planner makes of a read.
pub(crate) enum Followup {
    /// The cached frontend needs a write, which only a fresh read can justify.
    ReadAfresh,
    /// A rule is to be made, so it matters who has reserved these IPs, and who else is on them.
    ReadIps {
        present: Option<Ipv4Addr>,
        requested: Option<Ipv4Addr>,
        /// Sources wait to be shut out, which a failure of these reads must not hold up.
        must_narrow: bool,
    },
    /// The frontend is sound, and need not be read again for a change of Nodes.
    CacheFrontend,
    /// Nothing can be done without the part of the read that failed.
    Fail(CloudError),
}

impl GceBalancers {
    pub(super) async fn read(
        &self,
        intent: &Intent,
        wanted: &Wanted,
    ) -> Result<Observed, CloudError> {
        let names = self
            .names(&intent.cluster_id, Some(&wanted.service))
            .await?;
        self.await_operations(wanted, &names).await?;
        let mut seen = Observed::new(self.cache.skipped.of(&names.balancer), names);
        seen.balanced_elsewhere
            .extend(self.cache.balanced_elsewhere.all());
        match (
            self.cache.frontends.recall(intent, wanted),
            &wanted.parsed.spec,
        ) {
            (Some(frontend), Ok(spec)) if !wanted.leaving => {
                (seen.found, seen.progress) = (frontend, Progress::Cached);
                self.read_backends(intent, Some(spec), &mut seen).await?;
            }
            _ => self.read_afresh(intent, wanted, &mut seen).await?,
        }
        Ok(seen)
    }

    pub(super) async fn read_more(
        &self,
        followup: Followup,
        intent: &Intent,
        wanted: &Wanted,
        seen: &mut Observed,
    ) -> Result<(), CloudError> {
        seen.progress = Progress::Complete;
        match followup {
            Followup::ReadAfresh => {
                (seen.found, seen.asked) = Default::default();
                self.read_afresh(intent, wanted, seen).await?;
            }
            Followup::ReadIps {
                present,
                requested,
                must_narrow,
            } => match self.read_ips(present, requested, seen).await {
                Err(error) if must_narrow => seen.unread_ips = Some(error.message),
                outcome => outcome?,
            },
            Followup::CacheFrontend => self.cache.frontends.remember(intent, wanted, seen),
            Followup::Fail(error) => return Err(error),
        }
        Ok(())
    }

    /// Without a Service, only the shared names are of use.
    pub(super) async fn names(
        &self,
        cluster_id: &str,
        service: Option<&Service>,
    ) -> Result<Names, CloudError> {
        if !is_resource_name(&group_name(cluster_id)) {
            let message = "the cluster ID in the ConfigMap ingress-uid can't be part of a name";
            return Err(CloudError::new(ErrorClass::Invalid, message));
        }
        Ok(Names {
            project: self.project.id().await?.to_owned(),
            region: self.project.region.clone(),
            network: self.networking.network().await?,
            link_base: self.networking.link_base.clone(),
            cluster_id: cluster_id.to_owned(),
            balancer: service.map(Service::balancer_name).unwrap_or_default(),
            service: service.map(Service::qualified_name).unwrap_or_default(),
        })
    }

    async fn await_operations(&self, wanted: &Wanted, names: &Names) -> Result<(), CloudError> {
        let (basics, internal) = (&wanted.parsed.basics, BalancerKind::InternalService);
        let mut samples = vec![names.rule(), names.check(internal, false)];
        samples.extend((self.settings.manages_firewalls).then(|| names.traffic_firewall()));
        // While a Service stays, its later reads put right whatever happens to a group.
        if (wanted.leaving || basics.kind != internal) && basics.claimed.contains(&internal) {
            samples.extend(self.managed_groups(names).await?);
        }
        for sample in &samples {
            (self
                .cache
                .operations
                .outlast(&self.project.api, names, sample))
            .await?;
        }
        Ok(())
    }

    async fn read_afresh(
        &self,
        intent: &Intent,
        wanted: &Wanted,
        seen: &mut Observed,
    ) -> Result<(), CloudError> {
        self.cache.frontends.forget(&seen.names.balancer);
        let basics = &wanted.parsed.basics;
        self.read_into(seen, vec![seen.names.rule()]).await?;
        seen.other_controller = self.other_owner(basics, seen);
        if seen.has_foreign_rule() {
            return Ok(());
        }
        let stays = !wanted.leaving && seen.other_controller.is_none();
        let spec = wanted.parsed.spec.as_ref().ok().filter(|_| stays);
        let may_exist = |kind| {
            let is_asked_for = kind == basics.kind && seen.other_controller.is_none();
            is_asked_for || basics.claimed.contains(&kind) || seen.rule(kind).is_some()
        };
        let must_go = |kind| !stays || (spec.is_some() && kind != basics.kind);
        let kinds = BalancerKind::BOTH.into_iter();
        seen.to_delete = kinds.filter(|k| may_exist(*k) && must_go(*k)).collect();
        // Nothing is built before the finalizer is set, but what exists may yet have to be kept up.
        if spec.is_some() && !basics.claimed.contains(&basics.kind) && seen.live_kind().is_none() {
            return Ok(());
        }
        if !seen.to_delete.is_empty() {
            self.read_remains(seen).await?;
        } else if let Some(spec) = spec.filter(|_| wanted.service.ingress.is_empty()) {
            self.skip_unbuilt(spec, seen).await?;
        }
        if stays {
            match self.read_backends(intent, spec, seen).await {
                Err(error) if seen.live_kind().is_some() => seen.unread_backends = Some(error),
                outcome => outcome?,
            }
        }
        match (spec, seen.live_kind()) {
            (Some(spec), _) => self.read_frontend(spec, seen).await,
            (None, None) if stays && !basics.claimed.is_empty() => {
                let parts = vec![seen.names.traffic_firewall(), seen.names.address()];
                self.read_into(seen, parts).await
            }
            (None, Some(kind)) if stays => self.read_into(seen, seen.names.firewalls(kind)).await,
            (None, _) => Ok(()),
        }
    }

    fn other_owner(&self, basics: &Basics, seen: &Observed) -> Option<String> {
        let internal = BalancerKind::InternalService;
        let is_new = !basics.claimed.contains(&internal) && seen.rule(internal).is_none();
        if seen.has_foreign_rule() {
            let name = &seen.names.balancer;
            Some(format!(
                "another controller built the forwarding rule {name}"
            ))
        } else if basics.kind == internal && self.settings.leaves_new_internal && is_new {
            Some("alpha-features has ILBSubsets, which leaves it to ingress-gce".into())
        } else {
            basics.other_controller.clone()
        }
    }

    /// While an IP has yet to be picked, the target and the firewall come in a later stage, which
    /// has reads of its own.
    async fn skip_unbuilt(&self, spec: &Spec, seen: &mut Observed) -> Result<(), CloudError> {
        let is_internal = spec.kind == BalancerKind::InternalService;
        if seen.rule(spec.kind).is_some()
            || spec.requested_ip.is_some()
            || seen.does_without_reservation()
            || (is_internal && self.networking.subnet().await? == Subnet::Legacy)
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

    /// Reads all that a load balancer that must go could consist of, whatever the spec says.
    async fn read_remains(&self, seen: &mut Observed) -> Result<(), CloudError> {
        let names = &seen.names;
        let mut parts = vec![names.address()];
        for &kind in &seen.to_delete {
            parts.extend([names.own_target(kind), names.inherited_firewall(kind)]);
            parts.extend([names.check(kind, true), names.check(kind, false)]);
            parts.extend(names.firewalls(kind));
            if kind == BalancerKind::InternalService {
                parts.extend(names.shared_backends());
                parts.extend(self.managed_groups(names).await?);
            }
        }
        self.read_into(seen, parts).await
    }

    /// Reads the address, the firewalls and the health checks.
    async fn read_frontend(&self, spec: &Spec, seen: &mut Observed) -> Result<(), CloudError> {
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
            let is_internal = kind == BalancerKind::InternalService;
            parts.extend(is_internal.then(|| names.inherited_firewall(kind)));
        }
        self.read_into(seen, parts).await?;
        seen.progress = Progress::Frontend;
        // A check goes after its firewall, so only a check that exists can have left one.
        let left = seen
            .get(&names.check(kind, true))
            .map(|_| names.check_firewall(kind, true));
        self.read_into(seen, Vec::from_iter(left)).await
    }
}
