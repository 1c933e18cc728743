//! What is said of one Service, from the read and the steps that remain.

use std::sync::Arc;

use kubemoor_model::{
    Event, EventReason,
    services::{Backends, Exposure, ServiceReport, ServiceStatus, Sources},
};

use super::{BalancerKind, Edit, Kind, Planner, SkippedWrite, Stage};
use crate::network::Subnet;

impl Planner<'_> {
    /// `goal` is where the Service stands once `stages` are done.
    pub(super) fn report(
        self,
        goal: ServiceStatus,
        stages: &[Stage],
        backends: Option<Backends>,
    ) -> ServiceReport {
        let (seen, basics) = (self.seen, &self.wanted.parsed.basics);
        let next = stages.iter().flatten().flatten().next();
        let spare = seen
            .to_delete
            .iter()
            .filter(|kind| basics.claimed.contains(kind));
        let is_built = next.is_none() && matches!(goal, ServiceStatus::Served(_));
        let status = match (goal, next) {
            (refused @ ServiceStatus::Refused(_), _) => refused,
            (_, Some(edit)) => {
                ServiceStatus::Waiting(format!("{}: {}", edit.call.resource.path, edit.reason))
            }
            (goal, None) => goal,
        };
        ServiceReport {
            resources: self.resources(),
            exposure: seen.live_kind().map(|kind| self.exposure(kind)),
            backends: backends.map(Arc::new),
            spare_finalizers: Vec::from_iter(spare.filter(|_| is_built).map(|it| it.finalizer())),
            events: self.ignored_settings().collect(),
            ..status.into()
        }
    }

    /// What exists under the Service's own names, and what that leads to among the shared ones.
    fn resources(self) -> Vec<String> {
        let (seen, names) = (self.seen, &self.seen.names);
        let target = seen.live_target();
        let links = (target.iter().filter_map(|it| seen.get(it)))
            .flat_map(|it| it.texts("healthChecks").chain(it.groups()));
        let mut used = Vec::from_iter(
            links
                .map(str::to_owned)
                .chain(target.iter().map(|it| it.path.clone())),
        );
        if let Some(kind) = seen.live_kind()
            && used
                .iter()
                .any(|link| link.ends_with(&names.check(kind, false).path))
        {
            used.push(names.check_firewall(kind, false).path);
        }
        let found = seen.found.keys().chain(seen.external_groups.keys());
        let ours =
            found.filter(|it| !it.shared || used.iter().any(|link| link.ends_with(&it.path)));
        let mut named =
            Vec::from_iter(ours.map(|it| format!("{}/{}", it.kind.collection(), it.name())));
        named.dedup();
        named
    }

    /// Firewalls that we may not read could admit anyone.
    fn exposure(self, kind: BalancerKind) -> Exposure {
        let names = &self.seen.names;
        let firewalls = [names.traffic_firewall(), names.inherited_firewall(kind)];
        let allowing = (firewalls.iter().filter_map(|it| self.seen.get(it)))
            .filter(|it| *it.get("disabled") != true && !it.items("allowed").is_empty());
        let admitted = Vec::from_iter(allowing.map(|it| it.admitted_sources()));
        Exposure {
            scheme: kind.scheme(),
            sources: match self.settings.manages_firewalls {
                true => admitted.iter().flat_map(Sources::iter).cloned().collect(),
                false => Sources::anyone(),
            },
        }
    }

    fn ignored_settings(self) -> impl Iterator<Item = Event> {
        let parsed = &self.wanted.parsed;
        let is_ours = !self.wanted.leaving && self.seen.other_controller.is_none();
        let has_options =
            (parsed.spec.as_ref()).is_ok_and(|it| it.global_access || it.subnet.is_some());
        let is_restricted = !parsed.sources.is_open();
        let options = (has_options && self.seen.subnet == Subnet::Legacy).then(|| {
            EventReason::ILBOptionsIgnored
                .because("A legacy network has neither subnets nor global access")
        });
        let ranges = (is_restricted && !self.settings.manages_firewalls).then(|| {
            EventReason::SourceRangesIgnored.because(
                "The cloud config has firewall-rules-management = Disabled, so the source ranges \
                 apply only if the network's own firewall rules enforce them",
            )
        });
        options.into_iter().chain(ranges).filter(move |_| is_ours)
    }

    /// Takes out the firewall writes that a shared VPC has forbidden, and says what to run instead.
    pub(super) fn skip_forbidden_firewalls(self, stages: &mut [Stage]) -> Vec<Event> {
        let mut events = Vec::new();
        let mut is_forbidden = |edit: &Edit| {
            let command = edit.call.gcloud_command();
            let message = format!("The host project's administrator must run: {command}");
            let is_skipped = self.seen.skipped.contains(&SkippedWrite::Manual(command));
            events
                .extend(is_skipped.then(|| EventReason::LoadBalancerManualChange.because(message)));
            is_skipped
        };
        for chain in stages.iter_mut().flatten() {
            chain.retain(|edit| edit.call.resource.kind != Kind::Firewall || !is_forbidden(edit));
        }
        events
    }
}
