//! What the read shows of a Service: its status, its resources and who gets through to it.

use std::collections::BTreeSet;

use kubemoor_model::{
    IpFamily,
    services::{Exposure, Ingress, Protocol, ServiceReport, ServiceStatus, Source, Sources},
    some_of,
};

use super::{Draft, PlanInput, access::covers, zones};
use crate::{
    api::{Rule, family_of},
    balancer::{
        observe::{Balancer, Listener, Observed, instance_id},
        spec::anywhere,
    },
};

pub(super) fn of(input: PlanInput, draft: &Draft) -> ServiceReport {
    let (seen, balancer) = (input.seen, input.seen.balancer());
    let host = balancer.as_ref().map_or("", |it| it.host);
    let status = match (&draft.blocker, draft.next_step()) {
        (Some(status @ ServiceStatus::Refused(_)), _) | (Some(status), None) => status.clone(),
        (_, Some(step)) => ServiceStatus::Waiting(format!("{}: {}", step.resource, step.reason)),
        _ if input.wanted.leaving => ServiceStatus::Removed,
        _ if host.is_empty() => ServiceStatus::Waiting("it has no DNS name yet".into()),
        _ => ServiceStatus::Served(vec![Ingress::Hostname(host.to_owned())]),
    };
    // The listeners and instances of a leaving Service are not read.
    let staying = balancer.as_ref().filter(|_| !input.wanted.leaving);
    let has_goal = staying.is_some() && draft.blocker.is_none() && !host.is_empty();
    ServiceReport {
        goal: has_goal.then(|| vec![Ingress::Hostname(host.to_owned())]),
        awaits_cloud: !draft.expected.is_empty() || seen.is_ahead_of_listing(),
        resources: resources(seen, balancer.as_ref()),
        exposure: staying.map(|it| exposure(seen, it)),
        families: staying.map_or(Vec::new(), |_| seen.families().to_vec()),
        ports: seen.front_ports().into_iter().map(port).collect(),
        details: staying.map_or(Vec::new(), |_| details(input)),
        backends: draft.backends.clone(),
        events: draft.events.clone(),
        ..status.into()
    }
}

fn port((protocol, port): (&str, u16)) -> (u16, Protocol) {
    (
        port,
        if protocol == "udp" {
            Protocol::Udp
        } else {
            Protocol::Tcp
        },
    )
}

fn details(input: PlanInput) -> Vec<String> {
    let (seen, zones) = (input.seen, zones::of_balancer(input));
    let mut details = vec![format!(
        "in the zones {}",
        Vec::from_iter(zones.iter().copied()).join(", ")
    )];
    let members = seen.members();
    let is_outside = |id: &str| {
        members.contains(id)
            && seen
                .instances
                .get(id)
                .is_some_and(|it| !zones.contains(&*it.zone))
    };
    let outside = (input.intent.nodes.iter()).filter(|it| instance_id(it).is_some_and(is_outside));
    let outside = Vec::from_iter(outside.map(|it| &*it.name));
    if !outside.is_empty() {
        details.push(format!(
            "no traffic goes to {}, in other zones",
            some_of(&outside)
        ));
    }
    for it in &seen.details.listeners {
        if seen
            .target_group(it.forwards_to())
            .is_some_and(|it| it.family() == IpFamily::V6)
        {
            details.push(format!("port {} reaches the Nodes over IPv6", it.port));
        }
        if let Some(list) = seen.details.certificates.get(&it.listener_arn) {
            let mut text = format!(
                "port {} has the default certificate {}",
                it.port,
                it.certificate()
            );
            let more = list.iter().flat_map(|it| &it.listed);
            text.extend(
                more.filter(|arn| *arn != it.certificate())
                    .map(|arn| format!(", and {arn}")),
            );
            details.push(text);
        }
    }
    details
}

fn resources(seen: &Observed, balancer: Option<&Balancer>) -> Vec<String> {
    let name = &seen.name;
    let classic = (seen.classic()).map(|_| format!("Classic Load Balancer {name}"));
    let network = (seen.network()).map(|_| format!("Network Load Balancer {name}"));
    let targets = seen.target_groups.iter().map(|it| &it.target_group_name);
    let attached = balancer.into_iter().flat_map(|it| it.groups);
    let ids = BTreeSet::from_iter(seen.own_groups().map(|it| &it.id).chain(attached));
    let groups = ids.into_iter().filter_map(|id| seen.vpc.group(id));
    (classic.into_iter().chain(network))
        .chain(targets.map(|name| format!("target group {name}")))
        .chain(groups.map(|it| format!("security group {} ({})", it.name, it.id)))
        .collect()
}

/// A client must pass the balancer's security groups, if it has any, and then those of a Node.
fn exposure(seen: &Observed, balancer: &Balancer) -> Exposure {
    let mut admitted = BTreeSet::new();
    for listener in seen.listeners() {
        for &family in seen.families() {
            let mut front = match balancer.groups {
                [] => [anywhere(family)].into(),
                groups => admitted_by(seen, groups, listener.protocol, listener.port),
            };
            front.retain(|it| family_of(it) == family);
            for back in passed_by_nodes(seen, balancer, &listener, family) {
                admitted.extend(front.iter().copied().filter(|it| covers(back, it)));
                admitted.extend(front.iter().any(|it| covers(it, back)).then_some(back));
            }
        }
    }
    Exposure {
        scheme: balancer.scheme,
        sources: match (seen.families().iter()).all(|it| admitted.contains(anywhere(*it))) {
            true => Sources::anyone(),
            false => admitted.into_iter().map(Source::from).collect(),
        },
    }
}

/// The clients of `family` whose traffic from `listener` some running instance accepts.
fn passed_by_nodes<'a>(
    seen: &'a Observed,
    balancer: &Balancer,
    listener: &Listener,
    family: IpFamily,
) -> BTreeSet<&'a str> {
    let instances = listener
        .instances
        .iter()
        .filter_map(|id| seen.instances.get(id));
    let running = instances.filter(|it| it.is_running);
    let groups: BTreeSet<_> = running.flat_map(|it| &it.groups).collect();
    // Their groups have a rule for every Classic balancer, so its own is sought before all are gathered.
    let is_way_in = |rule: &Rule| {
        balancer.has_group(&rule.source) && rule.opens(listener.protocol, listener.node_port)
    };
    let mut admitting = groups.iter().filter_map(|id| seen.vpc.group(id));
    if admitting.any(|group| group.rules.iter().any(is_way_in)) {
        return [anywhere(family)].into();
    }
    let mut sources = admitted_by(seen, groups, listener.protocol, listener.node_port);
    let subnets = seen.vpc.ranges_of(&balancer.subnets, listener.family);
    let shows_clients = listener.shows_clients && listener.family == family;
    let overlaps_balancer = |it| subnets.iter().any(|own| covers(it, own) || covers(own, it));
    if !shows_clients && sources.iter().copied().any(overlaps_balancer) {
        return [anywhere(family)].into();
    }
    // The Nodes can't tell which security group a client of the balancer is in.
    sources.retain(|it| shows_clients && family_of(it) == family && !it.starts_with("sg-"));
    sources
}

/// The sources that `groups` let in to a port, in the families that the balancer has.
pub(super) fn admitted_by<'a, 'b>(
    seen: &'a Observed,
    groups: impl IntoIterator<Item = &'b String>,
    protocol: &str,
    port: u16,
) -> BTreeSet<&'a str> {
    let groups = groups.into_iter().filter_map(|id| seen.vpc.group(id));
    let rules = groups.flat_map(|group| &group.rules);
    let open =
        rules.filter(|rule| rule.opens(protocol, port) && seen.families().contains(&rule.family()));
    open.map(|rule| rule.source.as_str()).collect()
}
