//! Chooses and makes the reads for one Service: first those that tell which frontends it has and
//! gets, and then those of each.

mod backends;
mod frontend;
mod hosts;
mod ipv6;
mod neighbours;
mod observed;
mod operations;
mod reader;
mod service;

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Duration};

use futures::future::try_join_all;
use kubemoor_model::{CloudError, ErrorClass, services::Service};
use tokio::time::{Instant, timeout};

pub(crate) use self::service::ObservedService;
pub(super) use self::{
    hosts::{HostCache, HostKey, commonest, host_at, host_key, look_up},
    observed::{Found, Observed, frontend_of, is_described_as_ours, kind_of},
    operations::PendingOperations,
    service::Basis,
};
use super::{
    GceBalancers, Intent, Wanted,
    frontend::Frontend,
    layout::Layout,
    listing::{Listed, kinds_for},
    names::{Names, group_name},
    resource::{Document, Kind, Resource},
    spec::{BalancerKind, Basics, ServiceSpec, Spec},
};
use crate::names::{is_resource_name, last_segment};

/// How long a new Service waits for another to make the health check that they share.
const PATIENCE_WITH_CHECK: Duration = Duration::from_secs(3);

/// What the planner makes of a read.
pub(crate) enum Followup {
    /// The plan has a write that only direct reads can justify.
    ReadDirectly,
    /// All that the plan deletes are the reservations of these frontends, whose rules are built.
    ConfirmSpareAddresses(Vec<Frontend>),
    /// Rules are to be made, so it matters who has reserved their IPs, and who else is on them.
    ReadIps {
        ips: BTreeMap<Frontend, Ips>,
        /// Sources wait to be shut out, which a failure of these reads must not hold up.
        must_narrow: bool,
    },
    /// Nothing can be done without the part of the read that failed.
    Fail(CloudError),
}

/// The IP that a frontend has, and the one that the Service names for it.
#[derive(Clone, Copy)]
pub(crate) struct Ips {
    pub(super) present: Option<IpAddr>,
    pub(super) requested: Option<IpAddr>,
}

impl GceBalancers {
    pub(super) async fn read(
        &self,
        intent: &Intent,
        wanted: &Wanted,
    ) -> Result<ObservedService, CloudError> {
        let names = (self.names(&intent.cluster_id, Some(&wanted.service))).await?;
        self.await_operations(wanted, &names).await?;
        self.await_shared_check(wanted, &names).await;
        let began = Instant::now();
        let listed = match wanted.leaving {
            true => Listed::default(),
            false => (self.list_shared(intent, &names, kinds_for(wanted, &names))).await,
        };
        self.read_all(intent, wanted, &names, began, listed).await
    }

    /// Reads the backends, and takes the rest from a read that found the Service `settled`.
    pub(super) async fn read_beside(
        &self,
        settled: &ObservedService,
        intent: &Intent,
        wanted: &Wanted,
    ) -> Result<ObservedService, CloudError> {
        let mut seen = settled.without_backends();
        if seen.frontends.is_empty() {
            return self.read(intent, wanted).await;
        }
        let names = (self.names(&intent.cluster_id, Some(&wanted.service))).await?;
        self.await_operations(wanted, &names).await?;
        seen.began = Instant::now();
        let targets = seen.frontends.iter().filter_map(Observed::live_target);
        let kinds = Vec::from_iter(targets.map(|it| it.kind));
        let listed = self.list_shared(intent, &names, kinds).await;
        for part in &mut seen.frontends {
            (part.began, part.listed) = (seen.began, listed.clone());
            self.recall_refusals(part);
            self.read_backends(intent, part).await?;
            part.listed = Listed::default();
        }
        Ok(seen)
    }

    pub(super) async fn read_more(
        &self,
        followup: Followup,
        intent: &Intent,
        wanted: &Wanted,
        seen: &mut ObservedService,
    ) -> Result<(), CloudError> {
        for part in &mut seen.frontends {
            part.awaits_ips = false;
        }
        match followup {
            Followup::ConfirmSpareAddresses(frontends)
                if self.are_spare(&frontends, seen).await? =>
            {
                seen.basis = Basis::Direct;
            }
            Followup::ConfirmSpareAddresses(_) | Followup::ReadDirectly => {
                let names = (self.names(&intent.cluster_id, Some(&wanted.service))).await?;
                let direct = self.read_all(intent, wanted, &names, seen.began, Listed::default());
                *seen = direct.await?;
            }
            Followup::ReadIps { ips, must_narrow } => {
                for part in &mut seen.frontends {
                    let Some(ips) = ips.get(&part.names.frontend) else {
                        continue;
                    };
                    match self.read_ips(*ips, part).await {
                        Err(error) if must_narrow => part.unread_ips = Some(error.message),
                        outcome => outcome?,
                    }
                }
            }
            Followup::Fail(error) => return Err(error),
        }
        Ok(())
    }

    /// Whether a direct read shows each reservation to be ours, and in use by its own rule alone.
    async fn are_spare(
        &self,
        frontends: &[Frontend],
        seen: &ObservedService,
    ) -> Result<bool, CloudError> {
        for part in frontends.iter().filter_map(|it| seen.get(*it)) {
            let listed_ip = part.own_address().map(|it| it.text("address"));
            let address = self.read_one(&part.names.address(), seen.began).await?;
            let is_spare = address.is_some_and(|it| {
                is_described_as_ours(&it)
                    && listed_ip == Some(it.text("address"))
                    && it.texts("users").map(last_segment).eq([&*part.names.own()])
            });
            if !is_spare {
                return Ok(false);
            }
        }
        Ok(true)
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
            frontend: Frontend::MAIN,
            service: service.map(Service::qualified_name).unwrap_or_default(),
        })
    }

    async fn await_operations(&self, wanted: &Wanted, names: &Names) -> Result<(), CloudError> {
        let (basics, internal) = (&wanted.parsed.basics, BalancerKind::InternalService);
        let mut samples = vec![names.rule(), names.check(internal, false)];
        samples.extend((self.settings.manages_firewalls).then(|| names.traffic_firewall()));
        // While a Service stays, its later reads put right whatever happens to a group.
        let has_groups = basics.claimed.contains(&internal);
        if (wanted.leaving && (has_groups || Frontend::IPV6.is_claimed_by(&wanted.service)))
            || (has_groups && basics.kind != internal)
        {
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

    /// A read that shows the check lets a new Service make its target beside its reservation, which
    /// is one write sooner than planning the same check and finding it made.
    async fn await_shared_check(&self, wanted: &Wanted, names: &Names) {
        let spec = wanted.parsed.spec.as_ref().ok().map(|it| &it.common);
        let is_new = wanted.service.ingress.is_empty() && !wanted.leaving;
        let is_claimed = !wanted.parsed.basics.claimed.is_empty();
        if let Some(spec) = spec.filter(|it| is_new && is_claimed && !it.local) {
            let check = self.cache.shared(&names.check(spec.kind, false));
            drop(timeout(PATIENCE_WITH_CHECK, check.last_write.lock()).await);
        }
    }

    fn recall_refusals(&self, seen: &mut Observed) {
        seen.skipped = self.cache.skipped.of(&seen.names.own());
        (seen.balanced_elsewhere).extend(self.cache.balanced_elsewhere.all());
    }

    /// Reads whatever `listed` has no answer for.
    async fn read_all(
        &self,
        intent: &Intent,
        wanted: &Wanted,
        names: &Names,
        began: Instant,
        listed: Listed,
    ) -> Result<ObservedService, CloudError> {
        let mut seen = ObservedService::new(began);
        if !listed.is_empty() {
            seen.basis = Basis::Listings;
        }
        for frontend in Frontend::ALL {
            let mut part = Observed::new(Vec::new(), names.of(frontend), began);
            part.listed = listed.clone();
            self.recall_refusals(&mut part);
            seen.frontends.push(part);
        }
        self.read_rules(wanted, &mut seen).await?;
        let main = seen.get(Frontend::MAIN);
        seen.other_controller = main.and_then(|it| self.other_owner(&wanted.parsed.basics, it));
        let is_ours = seen.other_controller.is_none();
        let (stays, mut specs) = (is_ours && !wanted.leaving, None);
        if let Some(spec) = wanted.parsed.spec.as_ref().ok().filter(|_| stays) {
            seen.named = self.read_named(intent, spec, names, &seen).await?;
            let no_ipv6 = (self.obstacle_to_ipv6(intent, wanted, spec, names, &seen)).await?;
            match Layout::of(wanted, spec, &seen, no_ipv6.as_ref()) {
                Ok(layout) => (specs, seen.warnings) = (Some(layout.specs), layout.warnings),
                Err(refusal) => seen.refusal = Some(refusal),
            }
        }
        assign(&mut seen, &wanted.service, stays, specs);
        let reads = seen.frontends.iter_mut().map(|part| async {
            self.read_into(part, vec![part.names.rule()]).await?;
            self.read_frontend(intent, wanted, is_ours, part).await
        });
        try_join_all(Vec::from_iter(reads)).await?;
        for part in &mut seen.frontends {
            part.listed = Listed::default();
        }
        Ok(seen)
    }

    /// Reads the forwarding rules that the Service may have.
    async fn read_rules(
        &self,
        wanted: &Wanted,
        seen: &mut ObservedService,
    ) -> Result<(), CloudError> {
        let service = &wanted.service;
        for pair in seen.frontends.chunks_mut(2) {
            let [first, second] = pair else { continue };
            let is_published = first.names.frontend.published_by(service).is_some();
            if first.names.frontend.is_claimed_by(service) || is_published {
                self.read_into(first, vec![first.names.rule()]).await?;
            }
            // Replacing a Service removes its finalizers. Two rules on one IP have a reservation.
            let mut may_have_second = second.names.frontend.is_claimed_by(service);
            if is_published && wanted.parsed.basics.claimed.is_empty() {
                self.read_into(first, vec![first.names.address()]).await?;
                may_have_second |= first.own_address().is_some() || names_an_ip(wanted);
            }
            if may_have_second {
                self.read_into(second, vec![second.names.rule()]).await?;
            }
        }
        Ok(())
    }

    async fn read_named(
        &self,
        intent: &Intent,
        spec: &ServiceSpec,
        names: &Names,
        seen: &ObservedService,
    ) -> Result<Vec<Document>, CloudError> {
        let named = spec
            .reservations
            .iter()
            .take(ServiceSpec::MOST_RESERVATIONS);
        let reads = Vec::from_iter(named.map(|name| async move {
            if seen.basis == Basis::Listings
                && let Some(listed) = self.listed_reservation(intent, names, name).await
            {
                return Ok(Some(listed));
            }
            (self.read_others(Kind::Address, name, names, seen.began)).await
        }));
        Ok(try_join_all(reads).await?.into_iter().flatten().collect())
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
}

fn names_an_ip(wanted: &Wanted) -> bool {
    let spec = wanted.parsed.spec.as_ref();
    spec.is_ok_and(|it| it.common.requested_ip.is_some() || !it.reservations.is_empty())
}

/// Tells each frontend what it is to be, and drops those of which nothing is wanted or can be left.
/// A Service that stays and has no `specs` is refused, and keeps all that it has.
fn assign(
    seen: &mut ObservedService,
    service: &Service,
    stays: bool,
    mut specs: Option<BTreeMap<Frontend, Spec>>,
) {
    let rule = |it: &Observed| it.live_kind().and(it.found.get(&it.names.rule()).cloned());
    let rules = seen
        .frontends
        .iter()
        .filter_map(|it| Some((it.names.frontend, rule(it)?)));
    let rules = BTreeMap::from_iter(rules);
    // A Service is published with IPv6 alone only once all of IPv4 has gone.
    let is_past_ipv4 = specs.is_some()
        && Frontend::MAIN.published_by(service).is_none()
        && Frontend::IPV6.published_by(service).is_some();
    seen.frontends.retain_mut(|part| {
        let frontend = part.names.frontend;
        part.spec = specs
            .as_mut()
            .and_then(|it| it.remove(&frontend))
            .map(Arc::new);
        part.is_leaving = !stays || (specs.is_some() && part.spec.is_none());
        part.sibling = rules.get(&frontend.sibling()).cloned();
        let may_be_left = frontend.is_claimed_by(service) && (frontend.is_ipv6() || !is_past_ipv4);
        part.spec.is_some() || rules.contains_key(&frontend) || may_be_left
    });
}
