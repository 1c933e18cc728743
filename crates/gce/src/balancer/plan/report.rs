//! What is said of one Service, from the read and the steps that remain.

use std::sync::Arc;

use kubemoor_model::{
    Event, EventReason,
    services::{Backends, Exposure, ServiceReport, ServiceStatus, Sources},
    some_of,
};

use super::{BalancerKind, Edit, Kind, Planner, SkippedWrite, Stage, access::NO_NODE_TAGS};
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
        let has_rule = self
            .builder()
            .is_ok_and(|it| it.reason_for_new_rule().is_none());
        let addresses = match &goal {
            ServiceStatus::Served(ingress) if has_rule => Some(ingress.clone()),
            _ => None,
        };
        let status = match (goal, next) {
            (refused @ ServiceStatus::Refused(_), _) => refused,
            (_, Some(edit)) => {
                ServiceStatus::Waiting(format!("{}: {}", edit.call.resource.path, edit.reason))
            }
            (goal, None) => goal,
        };
        ServiceReport {
            goal: addresses.filter(|_| next.is_some()),
            resources: self.resources(),
            exposure: seen.live_kind().map(|kind| self.exposure(kind)),
            backends: backends.map(Arc::new),
            spare_finalizers: Vec::from_iter(spare.filter(|_| is_built).map(|it| it.finalizer())),
            events: self.warnings().collect(),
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

    fn warnings(self) -> impl Iterator<Item = Event> {
        let parsed = &self.wanted.parsed;
        let is_ours = !self.wanted.leaving && self.seen.other_controller.is_none();
        let has_options =
            (parsed.spec.as_ref()).is_ok_and(|it| it.global_access || it.subnet.is_some());
        let options = (has_options && self.seen.subnet == Subnet::Legacy).then(|| {
            EventReason::ILBOptionsIgnored
                .because("A legacy network has neither subnets nor global access")
        });
        let needs_tags = self.settings.manages_firewalls && self.settings.node_tags.is_empty();
        let untagged = self
            .seen
            .hosts
            .iter()
            .filter(|(_, host)| needs_tags && host.tag.is_none());
        let untagged = Vec::from_iter(untagged.map(|((_, name), _)| name.as_str()));
        let tags = (!untagged.is_empty()).then(|| {
            EventReason::UpdateLoadBalancerFailed.because(format!(
                "The firewalls don't aim at {}: {NO_NODE_TAGS}, and the instance has no network tag that its name starts with",
                some_of(&untagged)
            ))
        });
        options.into_iter().chain(tags).filter(move |_| is_ours)
    }

    /// Takes out the firewall writes that a shared VPC has forbidden, and says what to run instead.
    ///
    /// While that leaves the source ranges unenforced, no new address is published. The Nodes pass
    /// on no traffic for an address that isn't.
    pub(super) fn skip_forbidden_firewalls(
        self,
        stages: &mut [Stage],
        goal: &mut ServiceStatus,
    ) -> Vec<Event> {
        let (mut events, mut is_for_clients) = (Vec::new(), false);
        let for_clients = self
            .seen
            .names
            .client_firewalls(BalancerKind::InternalService);
        let mut is_forbidden = |edit: &Edit| {
            let command = edit.call.gcloud_command();
            let message = format!("The host project's administrator must run: {command}");
            let is_skipped = self.seen.skipped.contains(&SkippedWrite::Manual(command));
            is_for_clients |= is_skipped && for_clients.contains(&edit.call.resource);
            events
                .extend(is_skipped.then(|| EventReason::LoadBalancerManualChange.because(message)));
            is_skipped
        };
        for chain in stages.iter_mut().flatten() {
            chain.retain(|edit| edit.call.resource.kind != Kind::Firewall || !is_forbidden(edit));
        }
        if is_for_clients && !self.wanted.leaving && !self.enforces_ranges() {
            let why = "The host project forbids the firewall that would enforce the source ranges. \
                       The Event LoadBalancerManualChange has the command for its administrator";
            match goal {
                ServiceStatus::Served(ingress) if *ingress != self.wanted.service.ingress => {
                    *goal = ServiceStatus::Refused(why.into());
                }
                _ => events.push(EventReason::SourceRangesIgnored.because(why)),
            }
        }
        events
    }

    fn enforces_ranges(self) -> bool {
        let (seen, names) = (self.seen, &self.seen.names);
        let ip = seen.get(&names.rule()).map(|rule| rule.text("IPAddress"));
        let firewall = seen.get(&names.traffic_firewall());
        let is_there = firewall.is_some_and(|it| it.destinations().all(|aim| Some(aim) == ip));
        self.wanted.parsed.sources.is_open() || (is_there && !self.must_narrow())
    }
}
