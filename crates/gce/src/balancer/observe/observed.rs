//! What the cloud holds for one Service.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kubemoor_model::{Subject, services::Wanted};
use tokio::time::Instant;

use super::{
    annotations::BalancerKind,
    apply::SkippedWrite,
    hosts::Hosts,
    names::{Names, SERVICE_KEY},
    resource::{Document, Kind, Resource},
};
use crate::{names::last_segment, network::Subnet};

pub(super) type Found = BTreeMap<Resource, Arc<Document>>;

pub(super) struct Observed {
    pub(super) subject: Subject,
    /// The Service that the reads were chosen for.
    pub(super) wanted: Wanted,
    pub(super) began: Instant,
    pub(super) names: Names,
    /// What was read and exists.
    pub(super) found: Found,
    /// Others' instance groups that may serve as backends. No write is ever planned for them.
    pub(super) external_groups: Found,
    /// What need not be read again, whether it exists or not.
    pub(super) asked: BTreeSet<Resource>,
    /// Why the Service, as it now is, is another controller's.
    pub(super) other_controller: Option<String>,
    /// The kinds of load balancer that it may have, and must not.
    pub(super) to_delete: Vec<BalancerKind>,
    pub(super) subnet: Subnet,
    pub(super) hosts: Arc<Hosts>,
    /// Others' reservations of the IPs that it has or wants. Read only if a rule is to be made.
    pub(super) reservations: Vec<Document>,
    pub(super) skipped: Vec<SkippedWrite>,
}

impl Observed {
    pub(super) fn get(&self, resource: &Resource) -> Option<&Document> {
        self.found.get(resource).map(|document| &**document)
    }

    pub(super) fn groups(&self) -> impl Iterator<Item = &Resource> {
        (self.found.keys()).filter(|resource| resource.kind == Kind::InstanceGroup)
    }

    /// The forwarding rule under the Service's name, if it is one of ours and of this kind.
    pub(super) fn rule(&self, kind: BalancerKind) -> Option<&Document> {
        (self.get(&self.names.rule())).filter(|rule| kind_of(rule) == Some(kind))
    }

    /// The reservation that we make while a rule is built.
    pub(super) fn own_address(&self) -> Option<&Document> {
        (self.get(&self.names.address())).filter(|address| is_described_as_ours(address))
    }

    pub(super) fn has_rule_to_delete(&self) -> bool {
        self.to_delete.iter().any(|kind| self.rule(*kind).is_some())
    }

    pub(super) fn has_foreign_rule(&self) -> bool {
        (self.get(&self.names.rule())).is_some_and(|rule| kind_of(rule).is_none())
    }

    /// The shared backend service that the rule leads to.
    pub(super) fn shared_backend_in_use(&self) -> Option<Resource> {
        let name = last_segment(self.rule(BalancerKind::InternalService)?.text("backendService"));
        self.names.shared_backends().find(|b| b.name() == name)
    }
}

/// `None` for a rule that another controller built.
fn kind_of(rule: &Document) -> Option<BalancerKind> {
    match rule.text_or("loadBalancingScheme", "EXTERNAL") {
        _ if !is_described_as_ours(rule) => None,
        "EXTERNAL" if rule.text("backendService").is_empty() => Some(BalancerKind::ExternalPool),
        "INTERNAL" => Some(BalancerKind::InternalService),
        _ => None,
    }
}

pub(super) fn is_described_as_ours(document: &Document) -> bool {
    let description = document.text("description");
    description.is_empty() || description.contains(SERVICE_KEY)
}
