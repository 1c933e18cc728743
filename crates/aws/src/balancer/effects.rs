//! What a request would do to the cloud as it was read, for the checker.
//!
//! Attaching a supplied security group counts as no admission, since its rules are the user's.

use std::collections::{BTreeMap, BTreeSet};

use kubemoor_model::{
    ProviderId,
    services::{Effect, HeldAddress, Source, Sources, Target},
};

use super::{
    names::{CHANGING_RULE, HEALTH_RULE, MTU_RULE, client_rule_owner},
    observe::Observed,
};
use crate::api::{Request, Rule, SecurityGroup};

pub(super) fn of(request: &Request, seen: &Observed) -> Vec<Effect> {
    let (name, arn) = (
        request.value("LoadBalancerName"),
        request.value("TargetGroupArn"),
    );
    let group = request.value("GroupId");
    match request.action {
        "DeleteLoadBalancer" => Vec::from_iter(lost_address(request, seen)),
        "DeleteListener" => {
            let arn = request.value("ListenerArn");
            let mut listeners = seen.details.listeners.iter();
            vec![removal(
                arn,
                listeners.any(|it| it.listener_arn == arn),
                seen,
            )]
        }
        "DeleteTargetGroup" => {
            let listeners = seen.details.listeners.iter();
            let users = listeners.filter(|it| it.forwards_to() == arn);
            let users = users.map(|it| format!("listener {}", it.port));
            deletion(arn, seen.target_group(arn).is_some(), users, seen)
        }
        "DeleteSecurityGroup" => {
            let users = seen.vpc.balancers().filter(|it| it.has_group(group));
            let users = users.map(|it| it.name.to_owned());
            deletion(group, seen.is_own_group(group), users, seen)
        }
        "DeregisterInstancesFromLoadBalancer" => {
            vec![lost_backends(name, request.members(".InstanceId"), seen)]
        }
        "DeregisterTargets" => {
            let Some(group) = seen.target_group(arn) else {
                return vec![removal(arn, false, seen)];
            };
            // A target on another port than the group's is no backend of the Service.
            let targets = request.members(".Id").zip(request.members(".Port"));
            let ids = targets.filter_map(|(id, port)| (port == group.port).then_some(id));
            vec![lost_backends(&seen.name, ids, seen)]
        }
        "AuthorizeSecurityGroupIngress" => admissions(group, Rule::named_in(request), seen),
        "RevokeSecurityGroupIngress" => {
            let (rules, group) = (Rule::named_in(request), seen.vpc.group(group));
            // EC2 ignores the description in the request, so only the listed one shows whose it is.
            let listed = group
                .iter()
                .flat_map(|it| it.rules.iter().map(move |rule| (it, rule)));
            let revoked = listed.filter(|(_, rule)| rules.iter().any(|it| it.equals(rule)));
            revoked
                .flat_map(|(group, rule)| revocation(group, rule, seen))
                .collect()
        }
        action
            if ["Delete", "Detach", "Deregister"]
                .iter()
                .any(|it| action.starts_with(it)) =>
        {
            vec![removal(
                &format!("what {action} names"),
                name == seen.name,
                seen,
            )]
        }
        _ => Vec::new(),
    }
}

/// Something goes, and the read did or did not find it among the Service's own resources.
fn removal(what: &str, is_own: bool, seen: &Observed) -> Effect {
    Effect::Remove {
        what: what.to_owned(),
        mark: if is_own { &seen.name } else { "" }.to_owned(),
    }
}

fn deletion(
    what: &str,
    is_own: bool,
    users: impl Iterator<Item = String>,
    seen: &Observed,
) -> Vec<Effect> {
    let (removal, what, users) = (removal(what, is_own, seen), what.into(), users.collect());
    vec![removal, Effect::RemoveShared { what, users }]
}

fn lost_address(request: &Request, seen: &Observed) -> Option<Effect> {
    let ids = ["LoadBalancerName", "LoadBalancerArn"].map(|name| request.value(name));
    let balancer = seen.vpc.balancers().find(|it| ids.contains(&it.id))?;
    Some(Effect::LoseAddress {
        address: HeldAddress {
            address: balancer.host.to_owned(),
            scheme: balancer.scheme,
            traits: Vec::new(),
        },
        mark: balancer.name.to_owned(),
    })
}

fn lost_backends<'a>(name: &str, ids: impl Iterator<Item = &'a str>, seen: &Observed) -> Effect {
    let target = |id: &str| Target {
        provider_id: Some(ProviderId::aws("", id)),
        ip: None,
        name: seen.instances.get(id).map(|it| it.private_name.clone()),
    };
    Effect::LoseBackends {
        what: format!("load balancer {name}"),
        mark: name.to_owned(),
        targets: ids.map(target).collect(),
    }
}

/// The clients that `rules` let in. A balancer's own traffic and the copy of a rule for a
/// further group of Nodes let in nobody new.
fn admissions(group: &str, rules: Vec<Rule>, seen: &Observed) -> Vec<Effect> {
    let listed: BTreeSet<_> = seen.vpc.groups.iter().flat_map(|it| &it.rules).collect();
    let is_subnet = |source: &str| seen.vpc.subnets.iter().any(|it| it.cidr_block == source);
    let mut by_mark = BTreeMap::<&str, Vec<Source>>::new();
    let is_client = |source: &str| {
        let mut own = listed
            .iter()
            .filter(|it| client_rule_owner(it) == Some(&seen.name));
        own.any(|it| it.source == source)
    };
    for rule in &rules {
        let mark = match client_rule_owner(rule) {
            _ if seen.is_own_group(group) => &seen.name,
            Some(_) if listed.contains(rule) => continue,
            Some(owner) => owner,
            None if rule.source.starts_with("sg-") => continue,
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
fn revocation(group: &SecurityGroup, rule: &Rule, seen: &Observed) -> Vec<Effect> {
    let (vpc, mut effects) = (&seen.vpc, Vec::new());
    let what = format!("the rule for {rule} in security group {}", group.id);
    let mut users: BTreeSet<&str> = match rule.description.as_str() {
        _ if seen.is_own_group(&group.id) => return vec![removal(&what, true, seen)],
        CHANGING_RULE => BTreeSet::new(),
        MTU_RULE => {
            let beside = group.rules.iter().filter(|it| it.source == rule.source);
            beside.filter_map(client_rule_owner).collect()
        }
        text if text.starts_with(HEALTH_RULE) => vpc.probers(rule).collect(),
        "" if rule.ports.is_none() && rule.source.starts_with("sg-") => {
            let own = seen
                .classic()
                .filter(|it| it.security_groups.contains(&rule.source));
            let members = own.iter().flat_map(|it| it.instances.iter());
            let behind = (members.map(|it| it.instance_id.as_str())).filter(|id| {
                (seen.instances.get(id)).is_none_or(|it| it.groups.contains(&group.id))
            });
            effects.push(lost_backends(&seen.name, behind, seen));
            let users = vpc
                .balancers()
                .filter(|it| !it.is_network && it.has_group(&rule.source));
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
