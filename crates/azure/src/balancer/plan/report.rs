//! Where each Service stands, and what the read shows of it.

use std::collections::{BTreeMap, BTreeSet};

use kubemoor_model::{
    Event, EventReason, IpFamily, Subject,
    services::{
        Backends, Exposure, Fact, Ingress, Protocol, Service, ServiceReport, ServiceStatus,
    },
    some_of,
};

use super::{Planner, ServiceInput, ServiceState, pools::Pool, published};
use crate::balancer::{
    resource::{
        FRONTENDS, Forwarding, Json, POOLS, PROBES, RULES, SecurityRule, admitted, last_segment,
        referred, short_id,
    },
    spec::keys,
};

impl Planner<'_> {
    /// The status of a Service that needs no write of its own.
    pub(super) fn conclude(&self, state: &ServiceState, pools: &[Pool]) -> ServiceStatus {
        let (input, service) = (state.input, state.input.service);
        let waiting = |why: &str| ServiceStatus::Waiting(why.to_owned());
        if (input.leaving || service.ingress.is_empty()) && self.is_security_group_busy() {
            return waiting("the security group is being written");
        }
        if input.spec.is_none() {
            let mut balancers = self.cloud.balancers.values();
            let is_busy = balancers.any(|it| input.is_leaving(it.scheme) && it.is_being_written());
            return match self.cloud.leavers.contains(&service.uid) && !is_busy {
                true => ServiceStatus::Removed,
                false => waiting("Azure has yet to show that nothing is left"),
            };
        }
        let addresses = state.families.iter().map(|family| family.address.clone());
        let Some(addresses) = addresses.collect::<Option<Vec<_>>>() else {
            return waiting("Azure has not given it an address yet");
        };
        let is_filling = |pool: &Pool| pool.is_filling && pool.wanted_by.contains(input.subject);
        if service.ingress.is_empty() && pools.iter().any(is_filling) {
            return waiting("Nodes are joining its backend pool");
        }
        let additional = self.cloud.additional_ips(service, input.basics);
        let ingress = Vec::from_iter(addresses.into_iter().chain(additional).map(Ingress::Ip));
        // Upstream's order depends on the Service's history, and is not worth a write.
        let is_same = ingress.len() == service.ingress.len()
            && ingress.iter().all(|each| service.ingress.contains(each));
        ServiceStatus::Served(if is_same {
            service.ingress.clone()
        } else {
            ingress
        })
    }

    pub(super) fn reports(&self, pools: &[Pool]) -> BTreeMap<Subject, ServiceReport> {
        let report = |input: &ServiceInput| {
            let mut report = ServiceReport::from(self.statuses.get(input.subject)?.clone());
            report.awaits_status = matches!(report.status, ServiceStatus::Served(_))
                && !self.unpublished(input).is_empty();
            report.awaits_cloud = self.cloud.unread.is_some() || self.cloud.has_old_members;
            self.describe(input, pools, &mut report);
            Some((input.subject.clone(), report))
        };
        self.inputs.iter().filter_map(report).collect()
    }

    fn describe(&self, input: &ServiceInput, pools: &[Pool], report: &mut ServiceReport) {
        let (service, base) = (input.service, input.service.balancer_name());
        let (mut ids, mut fronts) = (BTreeSet::new(), Vec::new());
        for balancer in self.cloud.balancers.values() {
            for frontend in balancer.frontends_of(service) {
                ids.insert(balancer.part_id(FRONTENDS, frontend.name()));
                ids.extend((self.cloud.ips.get(&frontend.public_ip())).map(|ip| ip.id().into()));
                let address = self.cloud.address_of(frontend);
                let is_unpublished = address.map(|it| published(service).all(|ip| ip != it));
                fronts.extend(is_unpublished.zip(Some(balancer.scheme)));
            }
            for rule in balancer.named_for(RULES, &base) {
                let used = [(POOLS, "backendAddressPool"), (PROBES, "probe")];
                let used = used.map(|(kind, property)| (kind, referred(rule, property)));
                let parts = used.into_iter().chain([(RULES, rule.name())]);
                let parts = parts.filter(|(_, name)| !name.is_empty());
                ids.extend(parts.map(|(kind, name)| balancer.part_id(kind, name)));
            }
        }
        // During a move between balancers, the address that clients know is the one described.
        let scheme = fronts.into_iter().min().map(|(_, scheme)| scheme);
        let mut forwardings = Vec::from_iter(self.cloud.forwardings(&base));
        forwardings.retain(|forwarding| Some(forwarding.scheme) == scheme);
        let is_used = |pool: &&Pool| match &forwardings[..] {
            [] if self.settings.has_several() => pool.wanted_by.contains(input.subject),
            [] => (input.spec).is_some_and(|spec| spec.uses_pool(pool.scheme, pool.family)),
            _ => Some(pool.scheme) == scheme && pool.users.contains(input.subject),
        };
        let pool = pools.iter().find(is_used);
        let backends = pool.map_or(self.backends, |pool| &pool.backends);
        let mut sources = Vec::new();
        for forwarding in &forwardings {
            for rules in self.rules_on(forwarding, backends) {
                ids.extend(rules.iter().map(|rule| rule.document.id().to_owned()));
                sources.extend(admitted(rules, forwarding.scheme));
            }
        }
        report.resources = ids.iter().map(|id| short_id(id).to_owned()).collect();
        let sources = sources.into_iter().collect();
        report.exposure = scheme.map(|scheme| Exposure { scheme, sources });
        if !input.leaving {
            report.backends = Some(backends.clone());
            let failure = pool.and_then(|pool| pool.failure.as_ref());
            let reason = match pool.is_none_or(|it| it.is_shared) {
                true => EventReason::UpdateLoadBalancerFailed,
                false => EventReason::LoadBalancerBackendPoolUpdateFailed,
            };
            let failure = failure.map(|why| reason.because(why));
            report.events = Vec::from_iter(failure.into_iter().chain(self.warnings(input)));
            self.describe_placement(input, pool, report);
        }
        report.ports = forwardings
            .iter()
            .flat_map(|it| forwarded_ports(it, service))
            .collect();
        let addressed = forwardings.iter().filter(|it| it.address.is_some());
        report.families = Vec::from_iter(BTreeSet::from_iter(addressed.map(|it| it.family)));
        self.describe_links(input, report);
    }

    /// Says which of several load balancers a Service is on, and which Nodes it can't count on.
    fn describe_placement(
        &self,
        input: &ServiceInput,
        pool: Option<&Pool>,
        report: &mut ServiceReport,
    ) {
        let Some(pool) = pool.filter(|_| self.settings.has_several()) else {
            return;
        };
        let (service, name) = (input.service, last_segment(&pool.balancer));
        report.details.push(match pool.is_shared {
            true => format!("it is on the load balancer {name}, with that one's Nodes"),
            false => {
                format!("it is on the load balancer {name}, with a pool of its endpoints' Nodes")
            }
        });
        if let Some(target) = self.moves.get(input.subject) {
            report.details.push(format!(
                "it is moving to {}, as {name} is no longer eligible",
                last_segment(target)
            ));
        }
        if let Fact::Unknown(cause) = &service.surroundings.namespace_labels {
            report.details.push(format!(
                "it stays there while its Namespace can't be read: {cause}"
            ));
        }
        if let (Fact::Unknown(cause), false) =
            (&service.surroundings.endpoint_nodes, pool.is_shared)
        {
            let why = format!("Its pool has every Node, as its endpoints can't be read: {cause}");
            report
                .events
                .push(EventReason::LoadBalancerBackendPoolUpdateFailed.because(why));
        }
        if pool.is_shared && !self.assignment.homeless.is_empty() {
            let names = some_of(&self.assignment.homeless);
            let why = format!(
                "No existing load balancer has the set of {names}, or a nodeSelector that admits it"
            );
            report
                .events
                .push(EventReason::FailedToFindLoadBalancerForNode.because(why));
        }
    }

    /// What a Service asks for and doesn't get, for a reason that only the read shows.
    fn warnings(&self, input: &ServiceInput) -> Vec<Event> {
        let verdicts = self.cloud.additional.get(&input.service.balancer_name());
        let named = input.basics.additional_ips.iter().map(ToString::to_string);
        let unusable = Vec::from_iter(
            named.filter(|ip| verdicts.is_some_and(|it| it.get(ip) == Some(&false))),
        );
        let mut warnings = Vec::new();
        if !unusable.is_empty() {
            let (key, all) = (
                format!("{}{}", keys::PREFIX, keys::ADDITIONAL_IPS),
                some_of(&unusable),
            );
            let why = format!(
                "{key}: these are left out, as they are private, a Node's, or served by someone else's rules: {all}"
            );
            warnings.push(EventReason::IgnoredAnnotation.because(why));
        }
        if input
            .spec
            .iter()
            .flat_map(|spec| &spec.families)
            .any(|it| self.is_unguarded(input, it))
        {
            let why = "The virtual network still reaches its IPv6 address, as its deny rule doesn't cover the Nodes. Any change of its ports or sources mends that";
            warnings.push(EventReason::SourceRangesIgnored.because(why));
        }
        warnings
    }

    /// The security rules that a load-balancing rule's packets meet. Without floating IP, there is
    /// a list for each different way that they reach a member.
    fn rules_on(
        &self,
        forwarding: &Forwarding,
        backends: &Backends,
    ) -> Vec<Vec<&SecurityRule<'_>>> {
        let mut rules = self.rule_index.along(forwarding);
        rules.retain(|it| it.carries(forwarding));
        let at = |address: &String| {
            Vec::from_iter(rules.iter().copied().filter(|it| it.reaches(address)))
        };
        if forwarding.floats {
            return Vec::from_iter(forwarding.address.as_ref().map(at));
        }
        let ips = backends.members().flat_map(|node| &node.internal_ips);
        let ips = ips.filter(|ip| IpFamily::of(**ip) == forwarding.family);
        let mut lists = Vec::from_iter(ips.map(|ip| at(&ip.to_string())));
        lists.dedup_by_key(|list| Vec::from_iter(list.iter().map(|rule| rule.priority)));
        lists
    }
}

/// A rule for all ports forwards the Service's. One for a port in all protocols is how SCTP is carried.
fn forwarded_ports(rule: &Forwarding, service: &Service) -> Vec<(u16, Protocol)> {
    match (u16::try_from(rule.frontend_port), rule.protocol) {
        (Ok(0), _) => (service.ports.iter().map(|it| (it.port, it.protocol))).collect(),
        (Ok(port), "Tcp") => vec![(port, Protocol::Tcp)],
        (Ok(port), "Udp") => vec![(port, Protocol::Udp)],
        (port, _) => Vec::from_iter(port.map(|port| (port, Protocol::Sctp))),
    }
}
