//! What a request would do to the cloud as it was read, for the checker.

mod rules;

use std::collections::BTreeSet;

use kubemoor_model::{
    IpFamily, ProviderId,
    services::{Effect, HeldAddress, Source, Target},
};

use self::rules::{admissions, lost_clients, revocation};
use super::{
    observe::Observed,
    spec::{ANYWHERE, FAMILIES, anywhere},
};
use crate::api::{Request, Rule};

pub(super) fn of(requests: &[Request], seen: &Observed) -> Vec<Effect> {
    let each = requests.iter().flat_map(|it| of_request(it, seen));
    each.chain(lost_clients(requests, seen)).collect()
}

fn of_request(request: &Request, seen: &Observed) -> Vec<Effect> {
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
            let users = seen.vpc.balancers_in(group);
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
        "ModifyListener" => Vec::from_iter(left_behind(request, seen)),
        "CreateLoadBalancer" | "SetIpAddressType" => gained_ipv6(request, seen),
        "SetSubnets" => {
            let named = Vec::from_iter(request.members(".SubnetId"));
            let present = seen.balancer().into_iter().flat_map(|it| it.subnets);
            // Clients may have its address there, so no Service's balancer may leave a subnet.
            let lost = present
                .filter(|id| !named.contains(&id.as_str()))
                .map(|id| Effect::CutOff {
                    what: format!("its address in {id}"),
                    mark: seen.name.clone(),
                });
            lost.chain(gained_ipv6(request, seen)).collect()
        }
        "RemoveListenerCertificates" => {
            let list = seen.details.certificates.get(request.value("ListenerArn"));
            let ours = Vec::from_iter(list.into_iter().flatten().flat_map(|it| &it.ours));
            let named = request.members(".CertificateArn");
            named
                .map(|arn| removal(arn, ours.iter().any(|it| *it == arn), seen))
                .collect()
        }
        "ApplySecurityGroupsToLoadBalancer" => vec![attachment(request, seen)],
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

/// The new address, and the clients that the balancer's groups let in to it. The Nodes are not
/// counted on, since they may see only the balancer's own address.
fn gained_ipv6(request: &Request, seen: &Observed) -> Vec<Effect> {
    if request.value("IpAddressType") != "dualstack" || seen.is_dual_stack() {
        return Vec::new();
    }
    let named = (1..).map(|n| request.value(&format!("SecurityGroups.member.{n}")));
    let mut groups = Vec::from_iter(named.take_while(|id| !id.is_empty()));
    groups.extend(
        seen.balancer()
            .iter()
            .flat_map(|it| it.groups)
            .map(String::as_str),
    );
    let ports = seen.front_ports();
    let rules = groups
        .iter()
        .filter_map(|id| seen.vpc.group(id))
        .flat_map(|it| &it.rules);
    let open = rules.filter(|it| {
        it.family() == IpFamily::V6
            && ports
                .iter()
                .any(|(protocol, port)| it.opens(protocol, *port))
    });
    let unfiltered = groups.is_empty().then(|| anywhere(IpFamily::V6));
    let (what, mark) = (
        format!("{} with dualstack", request.action),
        seen.name.clone(),
    );
    vec![
        Effect::GainFamily {
            what: what.clone(),
            mark: mark.clone(),
            family: IpFamily::V6,
            asked_by: FAMILIES.annotation,
        },
        Effect::Admit {
            what,
            mark,
            port: None,
            sources: open
                .map(|it| &*it.source)
                .chain(unfiltered)
                .map(Source::from)
                .collect(),
        },
    ]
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

/// The instances that a listener reaches now, and that its next target group could have but lacks.
fn left_behind(request: &Request, seen: &Observed) -> Option<Effect> {
    let mut listeners = seen.details.listeners.iter();
    let listener = listeners.find(|it| it.listener_arn == request.value("ListenerArn"))?;
    let targets = |arn: &str| {
        let members = seen.details.members.get(arn).into_iter();
        BTreeSet::from_iter(members.flat_map(|it| &it.targets).map(|it| it.id.as_str()))
    };
    let next = request.value("DefaultActions.member.1.TargetGroupArn");
    let lost = &targets(listener.forwards_to()) - &targets(next);
    let family = seen
        .target_group(next)
        .map_or(IpFamily::V4, |it| it.family());
    let is_usable = |id: &&str| {
        seen.instances
            .get(id)
            .is_some_and(|it| it.is_running && it.is_tagged && it.can_be_reached_in(family))
    };
    Some(lost_backends(
        &seen.name,
        lost.into_iter().filter(is_usable),
        seen,
    ))
}

/// The clients of the groups that a Classic balancer newly gets. Nothing behind it filters them.
fn attachment(request: &Request, seen: &Observed) -> Effect {
    let (ports, attached) = (
        seen.front_ports(),
        seen.balancer().map_or(&[][..], |it| it.groups),
    );
    let named = (1..).map(|n| request.value(&format!("SecurityGroups.member.{n}")));
    let new = named
        .take_while(|id| !id.is_empty())
        .filter(|id| attached.iter().all(|it| it != id));
    let rules = new
        .filter_map(|id| seen.vpc.group(id))
        .flat_map(|it| &it.rules);
    let open = rules.filter(|it| {
        ports
            .iter()
            .any(|(protocol, port)| it.opens(protocol, *port))
    });
    let clients =
        open.filter(|it| !it.source.contains(':'))
            .map(|it| match it.source.as_str().into() {
                Source::Tag(_) => ANYWHERE.into(),
                range => range,
            });
    Effect::Admit {
        what: "attaching security groups".into(),
        mark: seen.name.clone(),
        port: None,
        sources: clients.collect(),
    }
}
