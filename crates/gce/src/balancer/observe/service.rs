//! What the cloud holds for one Service.

use kubemoor_model::{CloudError, Event, services::Refusal};
use tokio::time::Instant;

use super::{Document, Frontend, Observed};

/// What a read rests on, which decides what it can justify.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::balancer) enum Basis {
    /// Only the backends were read. The rest is as it was when the Service was last settled.
    Backends,
    /// Some of it is from listings.
    Listings,
    /// All that its plan deletes or overwrites was read directly.
    Direct,
}

#[derive(Clone)]
pub(crate) struct ObservedService {
    pub(in crate::balancer) basis: Basis,
    pub(in crate::balancer) began: Instant,
    /// Those that it has, may have, or is to get, in order.
    pub(in crate::balancer) frontends: Vec<Observed>,
    /// Why the Service, as it now is, is another controller's.
    pub(in crate::balancer) other_controller: Option<String>,
    /// Those of the reservations that it names which exist.
    pub(in crate::balancer) named: Vec<Document>,
    /// Why a valid spec can't have the frontends that it asks for.
    pub(in crate::balancer) refusal: Option<Refusal>,
    /// Where the frontends that it gets fall short of its spec.
    pub(in crate::balancer) warnings: Vec<Event>,
}

impl ObservedService {
    pub(in crate::balancer) fn new(began: Instant) -> Self {
        Self {
            basis: Basis::Direct,
            began,
            frontends: Vec::new(),
            other_controller: None,
            named: Vec::new(),
            refusal: None,
            warnings: Vec::new(),
        }
    }

    /// What a later read of only the backends builds on. It has no frontends unless all were in
    /// use, as other Nodes may otherwise change what is to be built.
    pub(in crate::balancer) fn without_backends(&self) -> Self {
        let is_in_use = |it: &Observed| it.live_kind().is_some() && !it.is_leaving;
        if self.refusal.is_some() || !self.frontends.iter().all(is_in_use) {
            return Self::new(self.began);
        }
        Self {
            basis: Basis::Backends,
            frontends: (self.frontends.iter().map(Observed::without_backends)).collect(),
            named: self.named.clone(),
            warnings: self.warnings.clone(),
            ..Self::new(self.began)
        }
    }

    pub(in crate::balancer) fn get(&self, frontend: Frontend) -> Option<&Observed> {
        (self.frontends.iter()).find(|it| it.names.frontend == frontend)
    }

    /// A frontend's forwarding rule, if it has one of ours.
    pub(in crate::balancer) fn rule_of(&self, frontend: Frontend) -> Option<&Document> {
        let seen = self.get(frontend)?;
        seen.rule(seen.live_kind()?)
    }

    pub(in crate::balancer) fn unread_backends(&self) -> Option<&CloudError> {
        (self.frontends.iter()).find_map(|it| it.unread_backends.as_ref())
    }
}
