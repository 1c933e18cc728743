//! What the cloud holds for one Service.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kubemoor_model::CloudError;
use tokio::time::Instant;

use super::{
    BalancerKind, Document, HostKey, Kind, Names, Resource, host_at, hosts::Hosts,
    neighbours::Neighbours,
};
use crate::{
    balancer::{cache::SkippedWrite, names::SERVICE_KEY, resource::zone_and_name},
    names::last_segment,
    network::Subnet,
};

pub(in crate::balancer) type Found = BTreeMap<Resource, Arc<Document>>;

/// How far the reading has come.
#[derive(Clone, Copy)]
pub(in crate::balancer) enum Progress {
    /// The backends were read, and the rest is from the cache.
    Cached,
    /// All was read but what others have on its IPs.
    Frontend,
    /// Nothing more is needed.
    Complete,
}

pub(crate) struct Observed {
    pub(in crate::balancer) progress: Progress,
    pub(in crate::balancer) began: Instant,
    pub(in crate::balancer) names: Names,
    /// What was read and exists.
    pub(in crate::balancer) found: Found,
    /// Others' instance groups that may serve as backends. No write is ever planned for them.
    pub(in crate::balancer) external_groups: Found,
    /// What need not be read again, whether it exists or not.
    pub(in crate::balancer) asked: BTreeSet<Resource>,
    /// Why the Service, as it now is, is another controller's.
    pub(in crate::balancer) other_controller: Option<String>,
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
    pub(in crate::balancer) fn new(skipped: Vec<SkippedWrite>, names: Names) -> Self {
        Self {
            progress: Progress::Complete,
            began: Instant::now(),
            names,
            found: Found::new(),
            external_groups: Found::new(),
            asked: BTreeSet::new(),
            other_controller: None,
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
    match rule.text_or("loadBalancingScheme", "EXTERNAL") {
        _ if !is_described_as_ours(rule) => None,
        "EXTERNAL" if rule.text("backendService").is_empty() => Some(BalancerKind::ExternalPool),
        "INTERNAL" => Some(BalancerKind::InternalService),
        _ => None,
    }
}

pub(in crate::balancer) fn is_described_as_ours(document: &Document) -> bool {
    let description = document.text("description");
    description.is_empty() || description.contains(SERVICE_KEY)
}
