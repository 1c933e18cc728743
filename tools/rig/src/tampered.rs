//! A provider whose planner is broken on purpose, to show that the checker stops it.

use std::collections::BTreeSet;

use async_trait::async_trait;
use kubemoor_model::{
    CloudError, Permit, Scope, Subject,
    services::{
        BackendNode, BalancerProvider, Catalog, Effect, Leftover, Membership, Parsed, ParsedIntent,
        ParsedService, Service, ServicePlan,
    },
};

/// The real provider, but its planner is given an intent that `mislead` has changed.
///
/// So the real planner writes what a bug would make it write: with no Nodes it drops all backends,
/// and with a Service that seems to be leaving it drops an address. The checker sees the truth.
pub struct Tampered<P: BalancerProvider> {
    /// The real provider.
    pub provider: P,
    /// Changes what the observer and the planner see. It gets the provider, to parse with.
    pub mislead: fn(&P, &mut ParsedIntent<P>),
}

impl<P: BalancerProvider> Tampered<P> {
    fn misled(
        &self,
        intent: &ParsedIntent<P>,
        wanted: &ParsedService<P>,
    ) -> (ParsedIntent<P>, ParsedService<P>) {
        let mut intent = intent.clone();
        (self.mislead)(&self.provider, &mut intent);
        let wanted = intent
            .services
            .get(&wanted.service.subject())
            .unwrap_or(wanted);
        (intent.clone(), wanted.clone())
    }
}

#[async_trait]
impl<P: BalancerProvider> BalancerProvider for Tampered<P> {
    type Basics = P::Basics;
    type Spec = P::Spec;
    type Observed = P::Observed;
    type Followup = P::Followup;
    type Write = P::Write;

    const FINALIZERS: &'static [&'static str] = P::FINALIZERS;

    fn catalog(&self) -> Catalog {
        self.provider.catalog()
    }

    fn other_controller(&self, service: &Service) -> Option<String> {
        self.provider.other_controller(service)
    }

    fn parse(&self, service: &Service) -> Parsed<P::Basics, P::Spec> {
        self.provider.parse(service)
    }

    fn scope(&self, service: &Service) -> Scope {
        self.provider.scope(service)
    }

    async fn observe(
        &self,
        intent: &ParsedIntent<P>,
        wanted: &ParsedService<P>,
    ) -> Result<P::Observed, CloudError> {
        let (intent, wanted) = self.misled(intent, wanted);
        self.provider.observe(&intent, &wanted).await
    }

    fn trim(&self, settled: &mut P::Observed) {
        self.provider.trim(settled);
    }

    async fn observe_backends(
        &self,
        intent: &ParsedIntent<P>,
        wanted: &ParsedService<P>,
        settled: &P::Observed,
    ) -> Result<P::Observed, CloudError> {
        let (intent, wanted) = self.misled(intent, wanted);
        (self.provider.observe_backends(&intent, &wanted, settled)).await
    }

    fn followup(
        &self,
        intent: &ParsedIntent<P>,
        wanted: &ParsedService<P>,
        seen: &P::Observed,
    ) -> Option<P::Followup> {
        let (intent, wanted) = self.misled(intent, wanted);
        self.provider.followup(&intent, &wanted, seen)
    }

    async fn follow_up(
        &self,
        followup: P::Followup,
        intent: &ParsedIntent<P>,
        wanted: &ParsedService<P>,
        seen: &mut P::Observed,
    ) -> Result<(), CloudError> {
        let (intent, wanted) = self.misled(intent, wanted);
        (self.provider.follow_up(followup, &intent, &wanted, seen)).await
    }

    fn membership(
        &self,
        wanted: &ParsedService<P>,
        node: &BackendNode,
        seen: &P::Observed,
    ) -> Membership {
        self.provider.membership(wanted, node, seen)
    }

    fn plan(
        &self,
        intent: &ParsedIntent<P>,
        wanted: &ParsedService<P>,
        seen: &P::Observed,
        held: &BTreeSet<Subject>,
    ) -> ServicePlan<P::Write> {
        let (intent, wanted) = self.misled(intent, wanted);
        self.provider.plan(&intent, &wanted, seen, held)
    }

    fn effects(&self, write: &P::Write, seen: &P::Observed) -> Vec<Effect> {
        self.provider.effects(write, seen)
    }

    async fn apply(&self, write: &P::Write, permit: &Permit) -> Result<(), CloudError> {
        self.provider.apply(write, permit).await
    }

    fn means_full(&self, error: &CloudError) -> bool {
        self.provider.means_full(error)
    }

    async fn leftovers(&self, intent: &ParsedIntent<P>) -> Result<Vec<Leftover>, CloudError> {
        self.provider.leftovers(intent).await
    }
}
