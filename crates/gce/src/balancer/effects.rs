//! What a step takes away, judged from the reads and not from the planner's reasons. Pure.

use kubemoor_model::services::Removal;

use super::{
    annotations::{BalancerKind, Spec},
    observed::Observed,
    resource::{Document, Kind, Resource},
    step::{Step, Verb},
};
use crate::{names::last_segment, network::Subnet};

pub(super) fn of(step: &Step, seen: &Observed) -> Vec<Removal> {
    let deleted = (step.writes.iter()).filter(|write| matches!(write.verb, Verb::Delete));
    let describe = |resource: &Resource| {
        let (what, mark) = (resource.path.clone(), resource.name().to_owned());
        if resource.shared {
            let users = users(resource, step, seen);
            return Removal::Shared { what, users };
        }
        match lost_ip(resource, step, seen) {
            Some((ip, holder)) => Removal::Address {
                address: ip.to_owned(),
                mark,
                asked: is_not_its_own(ip, resource, seen) || is_asked(ip, holder, seen),
            },
            None => Removal::Part { what, mark },
        }
    };
    deleted.map(|write| describe(&write.resource)).collect()
}

/// The IP that nothing would hold once `resource` is gone.
fn lost_ip<'a>(
    resource: &Resource,
    step: &Step,
    seen: &'a Observed,
) -> Option<(&'a str, &'a Document)> {
    let holder = seen.get(resource)?;
    let writes = || step.writes.iter();
    let gets_rule = |ip: &str| {
        writes().any(|w| matches!(&w.verb, Verb::Insert(rule) if rule.text("IPAddress") == ip))
    };
    let (ip, is_kept) = match resource.kind {
        Kind::ForwardingRule => {
            let ip = holder.text("IPAddress");
            let mut reserved = seen.reservations.iter().chain(seen.own_address());
            let is_reserved = reserved.any(|address| address.text("address") == ip);
            // A legacy network has no reservations. Asking for the IP again is all there is.
            (
                ip,
                is_reserved || (seen.subnet == Subnet::Legacy && gets_rule(ip)),
            )
        }
        Kind::Address => {
            let (ip, rule) = (holder.text("address"), seen.names.rule());
            let stays = writes().all(|write| write.resource != rule);
            let has_rule = seen.get(&rule).is_some_and(|r| r.text("IPAddress") == ip);
            (ip, (stays && has_rule) || gets_rule(ip))
        }
        _ => return None,
    };
    (!is_kept).then_some((ip, holder))
}

/// Another Service may have the same IP, by a rule of its own that this step leaves alone.
fn is_not_its_own(ip: &str, resource: &Resource, seen: &Observed) -> bool {
    let mut published = seen.wanted.service.ingress.iter();
    seen.wanted.leaving
        || (resource.kind == Kind::Address && published.all(|own| own.to_string() != ip))
}

/// Whether the Service asks for something that `ip`, as `holder` has it, can't be.
fn is_asked(ip: &str, holder: &Document, seen: &Observed) -> bool {
    let service = &seen.wanted.service;
    let kind = holder.text_or("loadBalancingScheme", holder.text("addressType"));
    if (kind == "INTERNAL") != (BalancerKind::of(service) == BalancerKind::InternalService) {
        return true;
    }
    let Ok(spec) = Spec::parse(service) else {
        return false;
    };
    let subnet = match (&spec.subnet, &seen.subnet) {
        (Some(subnet), _) | (None, Subnet::Named(subnet)) => Some(last_segment(subnet)),
        _ => None,
    };
    spec.requested_ip
        .as_ref()
        .is_some_and(|wanted| wanted != ip)
        || (spec.tier).is_some_and(|tier| tier != holder.text_or("networkTier", "PREMIUM"))
        || subnet.is_some_and(|subnet| subnet != last_segment(holder.text("subnetwork")))
}

/// GCE itself refuses to delete a check, group or backend service that is in use. It knows of no
/// link from a check to its firewall.
fn users(resource: &Resource, step: &Step, seen: &Observed) -> Vec<String> {
    let names = &seen.names;
    let guarded = BalancerKind::BOTH
        .into_iter()
        .filter(|s| names.check_firewall(*s, false) == *resource);
    let checks = guarded.map(|kind| names.check(kind, false));
    let goes_first = |check: &Resource| step.writes.iter().any(|write| write.resource == *check);
    let remaining = checks.filter(|check| seen.get(check).is_some() && !goes_first(check));
    remaining.map(|check| check.path).collect()
}
