//! Decides what to write for one Service. Pure.

mod address;
mod backend_service;
mod checks;
mod external_groups;
mod firewalls;
mod members;
mod pool;
mod rule;
mod teardown;

use std::{collections::BTreeSet, net::Ipv4Addr};

use kubemoor_model::{
    Standing, Subject,
    services::{Ingress, Remark, ServiceIntent, ServiceOutcome},
};

pub(super) use self::backends::foreign_subnet;
use super::{
    annotations::{BalancerKind, Spec},
    apply::SkippedWrite,
    gcloud,
    names::Names,
    observed::Observed,
    resource::{Document, Kind, Resource},
    step::{Step, Edit},
};
use crate::{config::Settings, network::Subnet};

/// Writes that follow each other.
type Chain = Vec<Edit>;
/// Chains that run side by side.
type Stage = Vec<Chain>;

/// A valid Service, and what was seen of it.
#[derive(Clone, Copy)]
struct Builder<'a> {
    seen: &'a Observed,
    names: &'a Names,
    spec: &'a Spec,
    settings: &'a Settings,
}

pub(super) fn plan(
    seen: &Observed,
    intent: &ServiceIntent,
    settings: &Settings,
) -> (Vec<Vec<Step>>, Standing<ServiceOutcome>) {
    let newest = intent.services.get(&seen.subject);
    if newest.is_none_or(|wanted| wanted.revision != seen.wanted.revision) {
        return (Vec::new(), Standing::Waiting("it has just changed".into()));
    }
    let (mut stages, outcome) = decide(seen, intent, settings);
    let mut remarks = skip_forbidden_firewalls(seen, &mut stages);
    let stages = into_steps(seen, intent, stages);
    let next = stages.iter().flatten().flat_map(|step| &step.writes).next();
    let service = &seen.wanted.service;
    let spare = seen.to_delete.iter().find(|kind| kind.has_claimed(service));
    let standing = match (outcome, next, spare) {
        (Err(why), ..) => Standing::Refused(why),
        // Nothing has been read yet of what the other finalizer stands for.
        (Ok(needs @ ServiceOutcome::NeedsFinalizer(_)), ..) => Standing::Settled(needs),
        (_, Some(write), _) => {
            Standing::Waiting(format!("{}: {}", write.resource.path, write.reason))
        }
        (_, _, Some(kind)) if !seen.wanted.leaving => {
            Standing::Settled(ServiceOutcome::SpareFinalizer(kind.finalizer()))
        }
        (
            Ok(ServiceOutcome::Served {
                ingress,
                remarks: own,
            }),
            ..,
        ) => {
            remarks.extend(own);
            Standing::Settled(ServiceOutcome::Served { ingress, remarks })
        }
        (Ok(ServiceOutcome::Removed), ..) if !remarks.is_empty() => {
            Standing::Settled(ServiceOutcome::RemovedExcept(remarks))
        }
        (Ok(outcome), ..) => Standing::Settled(outcome),
    };
    (stages, standing)
}

/// The stages, and how things stand once they are done.
fn decide(
    seen: &Observed,
    intent: &ServiceIntent,
    settings: &Settings,
) -> (Vec<Stage>, Result<ServiceOutcome, String>) {
    let (service, names) = (&seen.wanted.service, &seen.names);
    if seen.wanted.leaving || seen.other_controller.is_some() {
        let outcome =
            (seen.other_controller.clone()).map_or(ServiceOutcome::Removed, ServiceOutcome::LeftToOthers);
        return (teardown::stages(seen, intent, true), Ok(outcome));
    }
    let built = Spec::parse(service).and_then(|spec| {
        if !spec.kind.has_claimed(service) {
            return Ok((
                Vec::new(),
                ServiceOutcome::NeedsFinalizer(spec.kind.finalizer()),
            ));
        }
        Builder {
            seen,
            names,
            spec: &spec,
            settings,
        }
        .build(intent)
    });
    match built {
        Ok((stages, outcome)) => (stages, Ok(outcome)),
        // What it has must go on reaching the Nodes.
        Err(why) => (vec![backends::only(seen, intent, settings)], Err(why)),
    }
}

impl Builder<'_> {
    fn build(self, intent: &ServiceIntent) -> Result<(Vec<Stage>, ServiceOutcome), String> {
        let Self { seen, spec, .. } = self;
        if seen.hosts.is_empty() && self.rule().is_none() {
            return Err("no Node can be a backend".into());
        }
        let rebuild = self.reason_for_new_rule();
        let address = self.address(rebuild.is_some())?;
        let firewalls = self.firewalls(address.ip, rebuild.is_some())?;
        let mut first = vec![address.before, self.check()];
        first.extend(firewalls.first);
        let mut chain = firewalls.before_rule;
        if let (Some(why), Some(_)) = (&rebuild, self.rule()) {
            chain.push(Edit::delete(self.names.rule(), why));
        }
        match spec.kind {
            BalancerKind::ExternalPool => chain.extend(self.pool(intent)),
            BalancerKind::InternalService => {
                let groups = backends::groups(seen, intent, self.settings);
                chain.extend(self.backend_service(&groups.serving));
                first.extend(groups.chains);
            }
        }
        chain.extend(
            rebuild
                .as_ref()
                .map(|why| self.new_rule(address.ip, address.tier, why)),
        );
        chain.extend(address.after);
        chain.extend(teardown::superseded_shared(self, intent));
        let (mut second, mut last) = (firewalls.beside_rule, firewalls.last);
        second.push(chain);
        last.extend(teardown::superseded_own(self));
        let mut stages = teardown::stages(seen, intent, false);
        stages.extend([first, second, last]);
        let ingress = Vec::from_iter(address.ip.map(|ip| Ingress::Ip(ip.to_owned())));
        let remarks = [self.ignored_options(), self.unenforced_sources()];
        let remarks = remarks.into_iter().flatten().collect();
        Ok((stages, ServiceOutcome::Served { ingress, remarks }))
    }

    fn unenforced_sources(self) -> Option<Remark> {
        (!self.settings.manages_firewalls && !self.spec.is_open()).then(|| Remark {
            warning: true,
            reason: "SourceRangesIgnored",
            message: "The cloud config has firewall-rules-management = Disabled, so the source \
                      ranges apply only if the network's own firewall rules enforce them"
                .into(),
        })
    }

    fn ignored_options(self) -> Option<Remark> {
        let has_options = self.spec.global_access || self.spec.subnet.is_some();
        (has_options && self.seen.subnet == Subnet::Legacy).then(|| Remark {
            warning: true,
            reason: "ILBOptionsIgnored",
            message: "A legacy network has neither subnets nor global access".into(),
        })
    }
}

impl<'a> Builder<'a> {
    fn rule(self) -> Option<&'a Document> {
        self.seen.rule(self.spec.kind)
    }
}

/// Whether a plan would write to nothing but the pool, the backend service and the groups.
pub(super) fn has_sound_frontend(
    seen: &Observed,
    spec: &Spec,
    intent: &ServiceIntent,
    settings: &Settings,
) -> bool {
    let builder = Builder {
        seen,
        names: &seen.names,
        spec,
        settings,
    };
    let (true, None, Ok(address)) = (
        seen.to_delete.is_empty(),
        builder.reason_for_new_rule(),
        builder.address(false),
    ) else {
        return false;
    };
    let Ok(firewalls) = builder.firewalls(address.ip, false) else {
        return false;
    };
    let others = [
        address.after,
        builder.check(),
        teardown::superseded_shared(builder, intent),
    ];
    let mut chains =
        (firewalls.first.into_iter().chain(others)).chain(teardown::superseded_own(builder));
    chains.all(|chain| chain.is_empty())
}

/// The IPs whose reservations the plan depends on.
pub(super) fn ips_in_question(
    seen: &Observed,
    spec: &Spec,
    settings: &Settings,
) -> BTreeSet<Ipv4Addr> {
    let builder = Builder {
        seen,
        names: &seen.names,
        spec,
        settings,
    };
    if builder.reason_for_new_rule().is_none() {
        return BTreeSet::new();
    }
    let held = builder.rule().map(|rule| rule.text("IPAddress"));
    let ips = [spec.requested_ip.as_deref(), held.or(builder.published_ip())];
    ips.into_iter()
        .flatten()
        .filter_map(|ip| ip.parse().ok())
        .collect()
}

/// Takes out the firewall writes that a shared VPC has forbidden, and says what to run instead.
fn skip_forbidden_firewalls(seen: &Observed, stages: &mut [Stage]) -> Vec<Remark> {
    let mut remarks = Vec::new();
    for chain in stages.iter_mut().flatten() {
        chain.retain(|write| {
            if write.resource.kind != Kind::Firewall {
                return true;
            }
            let command = gcloud::command(write);
            let message = format!("The host project's administrator must run: {command}");
            let is_skipped = seen.skipped.contains(&SkippedWrite::Manual(command));
            remarks.extend(is_skipped.then_some(Remark {
                warning: false,
                reason: "LoadBalancerManualChange",
                message,
            }));
            !is_skipped
        });
    }
    remarks
}

fn into_steps(seen: &Observed, intent: &ServiceIntent, stages: Vec<Stage>) -> Vec<Vec<Step>> {
    let step = |writes: Chain| {
        let common = writes
            .first()
            .filter(|_| writes.iter().all(|w| w.resource.shared));
        // Whichever Service sends a shared write, it is put down to the same one.
        let first_user = common.and_then(|write| users(seen, intent, &write.resource).next());
        Step {
            subject: first_user.unwrap_or(&seen.subject).clone(),
            planner: seen.names.balancer.clone(),
            basis: seen.began,
            writes,
        }
    };
    let steps = |stage: Stage| {
        stage
            .into_iter()
            .filter(|c| !c.is_empty())
            .map(step)
            .collect()
    };
    stages.into_iter().map(steps).collect()
}

/// The Services that stay and, by their specs, need the shared `resource`.
fn users<'a>(
    seen: &'a Observed,
    intent: &'a ServiceIntent,
    resource: &'a Resource,
) -> impl Iterator<Item = &'a Subject> {
    let names = &seen.names;
    let needs = move |spec: &Spec| match resource.kind {
        Kind::InstanceGroup => spec.kind == BalancerKind::InternalService,
        Kind::BackendService => spec.shares_backend && names.target(spec) == *resource,
        Kind::Firewall => !spec.local && names.check_firewall(spec.kind, false) == *resource,
        _ => !spec.local && names.check(spec.kind, false) == *resource,
    };
    let services = intent.services.iter().filter(move |(_, wanted)| {
        let is_user = |spec: Spec| spec.kind.has_claimed(&wanted.service) && needs(&spec);
        !wanted.leaving && Spec::parse(&wanted.service).is_ok_and(is_user)
    });
    services.map(|(subject, _)| subject)
}

/// Whether two lists hold the same, in any order.
fn same_set<T: Ord>(a: impl IntoIterator<Item = T>, b: impl IntoIterator<Item = T>) -> bool {
    BTreeSet::from_iter(a) == BTreeSet::from_iter(b)
}
