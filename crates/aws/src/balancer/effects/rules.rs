//! What an edit of a security group's rules would do.

use std::collections::{BTreeMap, BTreeSet};

use kubemoor_model::{
    IpFamily,
    services::{Effect, Protocol, Source, Sources},
};

use super::{lost_backends, removal};
use crate::{
    api::{Request, Rule, SecurityGroup},
    balancer::{
        names::{CHANGING_RULE, HEALTH_RULE, MTU_RULE, SUPPLIED_RULE, client_rule_owner},
        observe::Observed,
    },
};

/// The clients that get to a listener's port or node port now, and would not after `requests`.
pub(super) fn lost_clients(requests: &[Request], seen: &Observed) -> Vec<Effect> {
    let named = |action| requests.iter().filter(move |it| it.action == action);
    let rules = |action| Vec::from_iter(named(action).flat_map(Rule::named_in));
    let (Some(revocation), Some(balancer)) =
        (named("RevokeSecurityGroupIngress").next(), seen.balancer())
    else {
        return Vec::new();
    };
    let (edited, mut gates) = (revocation.value("GroupId"), BTreeSet::new());
    let (added, revoked) = (
        rules("AuthorizeSecurityGroupIngress"),
        rules("RevokeSecurityGroupIngress"),
    );
    for listener in seen.listeners() {
        let front =
            |family: &IpFamily| (balancer.groups, listener.protocol, listener.port, *family);
        gates.extend(seen.families().iter().map(front));
        let instances = listener
            .instances
            .iter()
            .filter_map(|id| seen.instances.get(id));
        gates.extend(instances.map(|it| {
            (
                &it.groups[..],
                listener.protocol,
                listener.node_port,
                listener.family,
            )
        }));
    }
    gates.retain(|(groups, ..)| groups.iter().any(|it| it == edited));
    let shut_out = |(groups, protocol, port, family): (&[String], &str, u16, IpFamily)| {
        let groups = groups.iter().filter_map(|id| seen.vpc.group(id));
        let staying = groups.flat_map(|group| {
            let (is_edited, revoked) = (group.id == edited, &revoked);
            group
                .rules
                .iter()
                .filter(move |it| !is_edited || !revoked.iter().any(|gone| gone.equals(it)))
        });
        let source = |rule: &Rule| Source::from(rule.source.as_str());
        let after: Sources = staying
            .chain(&added)
            .filter(|it| it.opens(protocol, port))
            .map(source)
            .collect();
        // A health rule lets some clients in too, but is not there for them.
        let lost = revoked
            .iter()
            .filter(|it| it.family() == family)
            .filter(|it| it.opens(protocol, port) && !it.description.starts_with(HEALTH_RULE));
        let is_lost = |it: &Source| {
            matches!(it, Source::Range(_))
                && after
                    .first_outside(&Sources::from_iter([it.clone()]))
                    .is_some()
        };
        Effect::ShutOutOf {
            protocol: if protocol == "udp" {
                Protocol::Udp
            } else {
                Protocol::Tcp
            },
            what: format!("revoking a rule in security group {edited}"),
            mark: seen.name.clone(),
            port,
            sources: lost.map(source).filter(is_lost).collect(),
        }
    };
    gates.into_iter().map(shut_out).collect()
}

/// The clients that `rules` let in. A balancer's own traffic and the copy of a rule for a
/// further group of Nodes let in nobody new.
pub(super) fn admissions(group: &str, rules: Vec<Rule>, seen: &Observed) -> Vec<Effect> {
    let listed = || seen.vpc.groups.marked().flat_map(|it| &it.rules);
    let is_subnet = |source: &str| {
        (seen.vpc.layout.subnets.iter()).any(|it| it.ranges().any(|range| range == source))
    };
    let mut by_mark = BTreeMap::<&str, Vec<Source>>::new();
    let is_client = |source: &str| {
        let mut own = listed().filter(|it| client_rule_owner(it) == Some(&seen.name));
        own.any(|it| it.source == source)
    };
    for rule in &rules {
        let mark = match client_rule_owner(rule) {
            _ if seen.is_own_group(group) => &seen.name,
            Some(_) if listed().any(|it| it == rule) => continue,
            Some(owner) => owner,
            None if seen.is_own_group(&rule.source) => continue,
            None if rule.source.starts_with("sg-")
                && rule.description.starts_with(SUPPLIED_RULE) =>
            {
                continue;
            }
            None if rule.description == MTU_RULE && is_client(&rule.source) => continue,
            None if rule.description == MTU_RULE => &seen.name,
            None if rule.description.starts_with(HEALTH_RULE) && is_subnet(&rule.source) => {
                continue;
            }
            None => "",
        };
        by_mark
            .entry(mark)
            .or_default()
            .push(rule.source.as_str().into());
    }
    let admission = |(mark, sources): (&str, _)| Effect::Admit {
        what: format!("a rule in security group {group}"),
        mark: mark.to_owned(),
        port: None,
        sources: Sources::from_iter(sources),
    };
    by_mark.into_iter().map(admission).collect()
}

/// A rule must be the Service's own, or one of those that balancers share and no other one needs.
pub(super) fn revocation(group: &SecurityGroup, rule: &Rule, seen: &Observed) -> Vec<Effect> {
    let (vpc, mut effects) = (&seen.vpc, Vec::new());
    let what = format!("the rule for {rule} in security group {}", group.id);
    let is_marked = |it: &Rule| it.description == CHANGING_RULE && it.source == rule.source;
    let is_for_classic = match rule.description.as_str() {
        "" => {
            rule.ports.is_none()
                && (seen.is_own_group(&rule.source) || group.rules.iter().any(is_marked))
        }
        text => text.starts_with(SUPPLIED_RULE),
    };
    let mut users: BTreeSet<&str> = match rule.description.as_str() {
        _ if seen.is_own_group(&group.id) => return vec![removal(&what, true, seen)],
        CHANGING_RULE => BTreeSet::new(),
        MTU_RULE => {
            let beside = group.rules.iter().filter(|it| it.source == rule.source);
            beside.filter_map(client_rule_owner).collect()
        }
        text if text.starts_with(HEALTH_RULE) => vpc.probers(rule).collect(),
        _ if is_for_classic => {
            let own = seen
                .classic()
                .filter(|it| it.security_groups.contains(&rule.source));
            let members = own.iter().flat_map(|it| it.instances.iter());
            let behind = (members.map(|it| it.instance_id.as_str())).filter(|id| {
                (seen.instances.get(id)).is_none_or(|it| it.groups.contains(&group.id))
            });
            effects.push(lost_backends(&seen.name, behind, seen));
            let users = vpc.balancers_in(&rule.source).filter(|it| !it.is_network);
            users.map(|it| it.name).collect()
        }
        _ => [client_rule_owner(rule).unwrap_or_default()].into(),
    };
    users.remove(seen.name.as_str());
    effects.extend(users.into_iter().map(|user| Effect::CutOff {
        what: what.clone(),
        mark: user.to_owned(),
    }));
    effects
}
