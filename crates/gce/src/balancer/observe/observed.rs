//! What the cloud holds for one frontend of a Service.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kubemoor_model::CloudError;
use tokio::time::Instant;

use super::{
    BalancerKind, Document, Frontend, HostKey, Kind, Names, Resource, Spec, host_at, hosts::Hosts,
    neighbours::Neighbours,
};
use crate::{
    balancer::{
        cache::SkippedWrite,
        listing::Listed,
        names::{SERVICE_KEY, owner_in},
        resource::zone_and_name,
    },
    names::last_segment,
    network::Subnet,
};

pub(in crate::balancer) type Found = BTreeMap<Resource, Arc<Document>>;

#[derive(Clone)]
pub(in crate::balancer) struct Observed {
    /// What it was read for. It is `None` if the frontend is leaving, or the Service is refused.
    pub(in crate::balancer) spec: Option<Arc<Spec>>,
    pub(in crate::balancer) is_leaving: bool,
    /// The rule of the other frontend on its IP, if the Service has one.
    pub(in crate::balancer) sibling: Option<Arc<Document>>,
    /// All has been read but what others have on its IPs.
    pub(in crate::balancer) awaits_ips: bool,
    /// The listings that may answer for its resources, while it is being read.
    pub(in crate::balancer) listed: Listed,
    pub(in crate::balancer) began: Instant,
    pub(in crate::balancer) names: Names,
    /// What was read and exists.
    pub(in crate::balancer) found: Found,
    /// Others' instance groups that may serve as backends. No write is ever planned for them.
    pub(in crate::balancer) external_groups: Found,
    /// What need not be read again, whether it exists or not.
    pub(in crate::balancer) asked: BTreeSet<Resource>,
    /// The kinds of load balancer that it may have, and must not.
    pub(in crate::balancer) to_delete: Vec<BalancerKind>,
    pub(in crate::balancer) subnet: Subnet,
    pub(in crate::balancer) hosts: Arc<Hosts>,
    /// The instances that GCE has refused, as they are in another load-balanced group.
    pub(in crate::balancer) balanced_elsewhere: BTreeSet<HostKey>,
    /// Why the instances, the target or the groups could not be read. Sources are still shut out.
    pub(in crate::balancer) unread_backends: Option<CloudError>,
    /// Others' reservations of the IPs that it has or wants. Read only if a rule is to be made.
    pub(in crate::balancer) reservations: Vec<Document>,
    pub(in crate::balancer) neighbours: Neighbours,
    /// Why those two could not be read. No rule is made then.
    pub(in crate::balancer) unread_ips: Option<String>,
    pub(in crate::balancer) skipped: Vec<SkippedWrite>,
}

impl Observed {
    pub(in crate::balancer) fn new(
        skipped: Vec<SkippedWrite>,
        names: Names,
        began: Instant,
    ) -> Self {
        Self {
            spec: None,
            is_leaving: false,
            sibling: None,
            awaits_ips: false,
            listed: Listed::default(),
            began,
            names,
            found: Found::new(),
            external_groups: Found::new(),
            asked: BTreeSet::new(),
            to_delete: Vec::new(),
            subnet: Subnet::Unknown,
            hosts: Arc::default(),
            balanced_elsewhere: BTreeSet::new(),
            unread_backends: None,
            reservations: Vec::new(),
            neighbours: Neighbours::default(),
            unread_ips: None,
            skipped,
        }
    }

    /// Only what a change of Nodes has no bearing on.
    pub(in crate::balancer) fn without_backends(&self) -> Self {
        let backends = [Kind::TargetPool, Kind::BackendService, Kind::InstanceGroup];
        let mut found = self.found.clone();
        found.retain(|it, _| !backends.contains(&it.kind));
        Self {
            spec: self.spec.clone(),
            is_leaving: self.is_leaving,
            sibling: self.sibling.clone(),
            found,
            ..Self::new(Vec::new(), self.names.clone(), self.began)
        }
    }

    pub(in crate::balancer) fn get(&self, resource: &Resource) -> Option<&Document> {
        self.found.get(resource).map(|document| &**document)
    }

    pub(in crate::balancer) fn groups(&self) -> impl Iterator<Item = &Resource> {
        (self.found.keys()).filter(|resource| resource.kind == Kind::InstanceGroup)
    }

    /// The forwarding rule under the Service's name, if it is one of ours and of this kind.
    pub(in crate::balancer) fn rule(&self, kind: BalancerKind) -> Option<&Document> {
        (self.get(&self.names.rule())).filter(|rule| kind_of(rule) == Some(kind))
    }

    /// The kind of the Service's forwarding rule, if it has one of ours.
    pub(in crate::balancer) fn live_kind(&self) -> Option<BalancerKind> {
        kind_of(self.get(&self.names.rule())?)
    }

    /// The target pool or backend service that the rule leads to.
    pub(in crate::balancer) fn live_target(&self) -> Option<Resource> {
        let own = self.names.own_target(self.live_kind()?);
        Some(self.shared_backend_in_use().unwrap_or(own))
    }

    /// The instance group at `link`, whether it is ours or not.
    pub(in crate::balancer) fn group(&self, link: &str) -> Option<&Document> {
        let (zone, name) = zone_and_name(link);
        let group = self.names.group(zone, name);
        (self.get(&group)).or_else(|| Some(self.external_groups.get(&group)?))
    }

    /// The instances in these pools, groups and backend services.
    pub(in crate::balancer) fn members_of<'a>(
        &'a self,
        holders: impl IntoIterator<Item = &'a Document>,
    ) -> BTreeSet<HostKey> {
        let with_groups =
            |it: &'a Document| it.groups().filter_map(|link| self.group(link)).chain([it]);
        let all = holders.into_iter().flat_map(with_groups);
        all.flat_map(|it| it.texts("instances"))
            .map(host_at)
            .collect()
    }

    /// Whether a new rule picks its own IP, since a reservation might be held for long or not be had.
    pub(in crate::balancer) fn does_without_reservation(&self) -> bool {
        self.skipped.contains(&SkippedWrite::Reservation) && self.live_kind().is_none()
    }

    /// The reservation that we make while a rule is built.
    pub(in crate::balancer) fn own_address(&self) -> Option<&Document> {
        (self.get(&self.names.address())).filter(|address| is_described_as_ours(address))
    }

    pub(in crate::balancer) fn has_rule_to_delete(&self) -> bool {
        self.to_delete.iter().any(|kind| self.rule(*kind).is_some())
    }

    pub(in crate::balancer) fn has_foreign_rule(&self) -> bool {
        (self.get(&self.names.rule())).is_some_and(|rule| kind_of(rule).is_none())
    }

    /// The shared backend service that the rule leads to.
    pub(in crate::balancer) fn shared_backend_in_use(&self) -> Option<Resource> {
        let name = last_segment(
            self.rule(BalancerKind::InternalService)?
                .text("backendService"),
        );
        self.names.shared_backends().find(|b| b.name() == name)
    }
}

/// `None` for a rule that another controller built.
pub(in crate::balancer) fn kind_of(rule: &Document) -> Option<BalancerKind> {
    let has_pool = rule.text("backendService").is_empty();
    match rule.text_or("loadBalancingScheme", "EXTERNAL") {
        _ if !is_described_as_ours(rule) => None,
        "EXTERNAL" if frontend_of(rule).is_ipv6() => {
            (!has_pool).then_some(BalancerKind::ExternalService)
        }
        "EXTERNAL" if has_pool => Some(BalancerKind::ExternalPool),
        "INTERNAL" => Some(BalancerKind::InternalService),
        _ => None,
    }
}

/// The frontend that a resource's name is from.
pub(in crate::balancer) fn frontend_of(document: &Document) -> Frontend {
    owner_in(document.text("name")).map_or(Frontend::MAIN, |(_, frontend)| frontend)
}

/// Old versions of upstream wrote no description, and made only the main frontend.
pub(in crate::balancer) fn is_described_as_ours(document: &Document) -> bool {
    let description = document.text("description");
    description.contains(SERVICE_KEY)
        || (description.is_empty() && frontend_of(document) == Frontend::MAIN)
}
