//! Deletions. They go by what exists, never by what the spec would build.

use kubemoor_model::services::ServiceIntent;

use super::{Builder, Chain, SkippedWrite, Observed, Resource, BalancerKind, Stage, Edit, users};
use crate::names::last_segment;

const UNUSED: &str = "no Service uses it any more";

/// Removes the doomed kinds. Unless `whole`, the other kind takes over the address's name.
pub(super) fn stages(seen: &Observed, intent: &ServiceIntent, whole: bool) -> Vec<Stage> {
    let names = &seen.names;
    let why = match whole {
        true => "the Service no longer needs it",
        false => "the Service has changed between internal and external",
    };
    let (mut own, mut backends, mut shared) = (Vec::new(), Stage::new(), Stage::new());
    // The firewall goes first, or it would open the IP for whoever gets it next.
    if seen.has_rule_to_delete() {
        own.extend([names.traffic_firewall(), names.rule()]);
    } else if whole && !seen.to_delete.is_empty() {
        own.push(names.traffic_firewall());
    }
    if whole && seen.own_address().is_some() {
        own.push(names.address());
    }
    for &kind in &seen.to_delete {
        let (check, firewall) = (
            names.check(kind, true),
            names.check_firewall(kind, true),
        );
        own.extend([
            names.inherited_firewall(kind),
            names.own_target(kind),
            firewall,
            check,
        ]);
        shared.push(shared_check(seen, intent, kind));
        if kind == BalancerKind::InternalService {
            // Named ports show that ingress-gce has a use for a group.
            let is_bare = |group: &&Resource| {
                seen.get(group)
                    .is_some_and(|g| g.items("namedPorts").is_empty())
            };
            let unused = |resource: Resource| if_unused(seen, intent, resource);
            backends.extend(names.shared_backends().map(unused));
            shared.extend(seen.groups().filter(is_bare).cloned().map(unused));
        }
    }
    vec![vec![existing(seen, own, why)], backends, shared]
}

/// What the Service had to itself under its last spec, or under an old version of upstream.
pub(super) fn superseded_own(builder: Builder<'_>) -> Stage {
    let Builder {
        seen, spec, names, ..
    } = builder;
    let (kind, mut parts) = (spec.kind, Vec::new());
    if spec.shares_backend {
        parts.push(names.own_target(kind));
    }
    if !spec.local {
        parts.extend([
            names.check_firewall(kind, true),
            names.check(kind, true),
        ]);
    }
    if kind == BalancerKind::InternalService && seen.get(&names.traffic_firewall()).is_some() {
        parts.push(names.inherited_firewall(kind));
    }
    vec![existing(seen, parts, "the Service no longer needs it")]
}

/// What it shared under its last spec. Only what is about to be replaced shows that, so these
/// follow the replacement in one step.
pub(super) fn superseded_shared(builder: Builder<'_>, intent: &ServiceIntent) -> Chain {
    let Builder {
        seen, spec, names, ..
    } = builder;
    let shared = seen.shared_backend_in_use();
    let target = shared
        .clone()
        .unwrap_or_else(|| names.own_target(spec.kind));
    let mut links = seen
        .get(&target)
        .into_iter()
        .flat_map(|t| t.texts("healthChecks"));
    let check = names.check(spec.kind, false);
    let mut chain = shared.map_or_else(Chain::new, |old| if_unused(seen, intent, old));
    if spec.local && links.any(|link| last_segment(link) == check.name()) {
        chain.extend(shared_check(seen, intent, spec.kind));
    }
    chain
}

/// The firewall goes only once the check has gone, which proves that nothing used it.
fn shared_check(seen: &Observed, intent: &ServiceIntent, kind: BalancerKind) -> Chain {
    let check = seen.names.check(kind, false);
    let mut chain = if_unused(seen, intent, check.clone());
    if !chain.is_empty() || seen.get(&check).is_none() {
        chain.extend(if_unused(
            seen,
            intent,
            seen.names.check_firewall(kind, false),
        ));
    }
    chain
}

/// GCE refuses the deletion if something that we don't know of uses the resource.
fn if_unused(seen: &Observed, intent: &ServiceIntent, resource: Resource) -> Chain {
    let is_used = seen.skipped.contains(&SkippedWrite::InUse(resource.clone()))
        || users(seen, intent, &resource).next().is_some();
    if is_used {
        Chain::new()
    } else {
        existing(seen, vec![resource], UNUSED)
    }
}

fn existing(seen: &Observed, parts: Vec<Resource>, why: &str) -> Chain {
    let present = parts.into_iter().filter(|part| seen.get(part).is_some());
    present.map(|part| Edit::delete(part, why)).collect()
}
