//! Chooses and makes the reads for one frontend.

use kubemoor_model::CloudError;

use super::{BalancerKind, GceBalancers, Intent, Kind, Observed, Spec, Wanted};
use crate::{api::is_forbidden, balancer::frontend::Frontend, network::Subnet};

impl GceBalancers {
    /// `seen` has the forwarding rule. Unless `is_ours`, another controller serves the Service.
    pub(super) async fn read_frontend(
        &self,
        intent: &Intent,
        wanted: &Wanted,
        is_ours: bool,
        seen: &mut Observed,
    ) -> Result<(), CloudError> {
        if seen.has_foreign_rule() {
            return Ok(());
        }
        let (basics, frontend) = (&wanted.parsed.basics, seen.names.frontend);
        let (spec, stays) = (seen.spec.clone(), !seen.is_leaving);
        let (spec, asked) = (spec.as_deref(), basics.kind.in_family(frontend.family));
        let is_claimed = |kind: BalancerKind| {
            let mut claimed = basics.claimed.iter();
            claimed.any(|it| it.scheme() == kind.scheme())
                && frontend.is_claimed_by(&wanted.service)
        };
        let may_exist = |kind| {
            // Upstream may have taken its own finalizers away, and left ours.
            let is_orphan = !stays && frontend != Frontend::MAIN;
            (kind == asked && is_ours) || is_claimed(kind) || is_orphan || seen.rule(kind).is_some()
        };
        let must_go = |kind| !stays || (spec.is_some() && kind != asked);
        seen.to_delete = (frontend.kinds().filter(|it| may_exist(*it) && must_go(*it))).collect();
        // Nothing is built before the finalizers are set, but what exists may yet have to be kept up.
        if spec.is_some() && !is_claimed(asked) && seen.live_kind().is_none() {
            return Ok(());
        }
        if !seen.to_delete.is_empty() {
            self.read_remains(seen).await?;
        } else if let Some(spec) = spec
            && frontend.published_by(&wanted.service).is_none()
        {
            self.skip_unbuilt(spec, seen).await?;
        }
        if stays {
            match self.read_backends(intent, seen).await {
                Err(error) if seen.live_kind().is_some() => seen.unread_backends = Some(error),
                outcome => outcome?,
            }
        }
        match (spec, seen.live_kind()) {
            (Some(spec), _) => self.read_rest(spec, seen).await,
            (None, None) if stays && !basics.claimed.is_empty() => {
                let parts = vec![seen.names.traffic_firewall(), seen.names.address()];
                self.read_into(seen, parts).await
            }
            (None, Some(kind)) if stays => self.read_into(seen, seen.names.firewalls(kind)).await,
            (None, _) => Ok(()),
        }
    }

    /// While an IP has yet to be picked, the firewall comes in a later stage, which has reads of
    /// its own.
    async fn skip_unbuilt(&self, spec: &Spec, seen: &mut Observed) -> Result<(), CloudError> {
        let is_internal = spec.kind == BalancerKind::InternalService;
        if seen.rule(spec.kind).is_some()
            || seen.sibling.is_some()
            || spec.requested_ip.is_some()
            || seen.does_without_reservation()
            || (is_internal && self.networking.subnet().await? == Subnet::Legacy)
        {
            return Ok(());
        }
        let address = seen.names.address();
        self.read_into(seen, vec![address.clone()]).await?;
        if seen.get(&address).is_none() {
            seen.asked.insert(seen.names.traffic_firewall());
        }
        Ok(())
    }

    /// Reads all that a load balancer that must go could consist of, whatever the spec says.
    async fn read_remains(&self, seen: &mut Observed) -> Result<(), CloudError> {
        let names = &seen.names;
        let mut parts = vec![names.address()];
        for &kind in &seen.to_delete {
            parts.push(names.own_target(kind));
            parts.extend(names.inherited_firewall(kind));
            parts.extend([names.check(kind, true), names.check(kind, false)]);
            parts.extend(names.firewalls(kind));
            if kind == BalancerKind::InternalService {
                parts.extend(names.shared_backends());
            }
            if kind.uses_groups() {
                parts.extend(self.managed_groups(names).await?);
            }
        }
        let regional = parts.extract_if(.., |it| it.kind == Kind::RegionHealthCheck);
        let regional = Vec::from_iter(regional);
        // A role that may not read these has made none, and must not keep the rest from going.
        match self.read_into(seen, regional).await {
            Err(error) if is_forbidden(&error) => {
                tracing::debug!(%error, "no regional health checks")
            }
            outcome => outcome?,
        }
        self.read_into(seen, parts).await
    }

    /// Reads the address, the firewalls and the health checks.
    async fn read_rest(&self, spec: &Spec, seen: &mut Observed) -> Result<(), CloudError> {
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
            parts.extend(names.inherited_firewall(kind).filter(|_| is_internal));
        }
        self.read_into(seen, parts).await?;
        seen.awaits_ips = true;
        // A check goes after its firewall, so only a check that exists can have left one.
        let left = seen
            .get(&names.check(kind, true))
            .map(|_| names.check_firewall(kind, true));
        self.read_into(seen, Vec::from_iter(left)).await
    }
}
