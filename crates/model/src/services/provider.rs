//! What a cloud supplies to the frame.

use std::{collections::BTreeSet, sync::Arc};

use async_trait::async_trait;

use super::{
    BackendNode, Catalog, Effect, Leftover, Membership, Parsed, Service, ServiceIntent,
    ServiceReport, Wanted,
};
use crate::{Change, CloudError, Lane, Permit, Plan, Scope, Subject};

pub(super) type ParsedBy<P> =
    Arc<Parsed<<P as BalancerProvider>::Basics, <P as BalancerProvider>::Spec>>;
/// An account's Services, each parsed by the provider `P`.
pub type ParsedIntent<P> = ServiceIntent<ParsedBy<P>>;
/// One of those Services.
pub type ParsedService<P> = Wanted<ParsedBy<P>>;
/// The steps for one scope, and a report for each of its Services.
pub type ServicePlan<Write> = Plan<Step<Write>, ServiceReport>;

/// A write with the planner's reasons. The checker is shown only `write`.
pub struct Step<Write> {
    /// What is sent.
    pub write: Write,
    /// What it waits for.
    pub lane: Lane,
    /// What it does, for whom and why. If it fails, that is held against these subjects.
    pub changes: Vec<Change>,
    /// The Nodes that it adds as backends, where `changes` don't name them as subjects. If it
    /// fails, the worker searches among them for the one at fault.
    pub joining: Vec<Arc<str>>,
}

/// One cloud's load balancers. Only the `async` methods make calls; the others are pure.
///
/// Where a method takes `wanted`, that is the Service of the scope, or any one of a shared scope.
/// In a Service's own scope the frame sees to it that `plan` gets a read that was made for the
/// present revision, and that `held` is empty: Nodes that back off are marked in the intent.
#[async_trait]
pub trait BalancerProvider: Sized + Send + Sync + 'static {
    /// See [`Parsed::basics`].
    type Basics: Send + Sync + 'static;
    /// See [`Parsed::spec`].
    type Spec: Send + Sync + 'static;
    /// What a read of one scope shows.
    type Observed: Send + Sync + 'static;
    /// More reading that a plan needs.
    type Followup: Send;
    /// All that it takes to send a step, and nothing of why.
    type Write: Send + Sync + 'static;

    /// The cloud's own finalizers. They go with the common one, once nothing is left.
    const FINALIZERS: &'static [&'static str];

    /// The annotations that the cloud knows. The frame reports any other that seems meant for it.
    fn catalog(&self) -> Catalog;

    /// Why another controller serves `service`, if its spec says so. It is then never claimed.
    fn other_controller(&self, service: &Service) -> Option<String>;

    /// Reads a Service. The result is kept while its spec stays the same, so it must not look at
    /// `ingress`.
    fn parse(&self, service: &Service) -> Parsed<Self::Basics, Self::Spec>;

    /// The scope whose plan answers for all that `service` needs.
    fn scope(&self, service: &Service) -> Scope;

    /// Reads a scope afresh. A read that is incomplete is an error.
    async fn observe(
        &self,
        intent: &ParsedIntent<Self>,
        wanted: &ParsedService<Self>,
    ) -> Result<Self::Observed, CloudError>;

    /// Drops from a read that found its scope settled whatever [`observe_backends`](Self::observe_backends)
    /// won't use, as the frame keeps it until the next full read.
    fn trim(&self, _settled: &mut Self::Observed) {}

    /// Reads again only the backends, and the rules and zones that they need, and takes the rest
    /// from `settled`: the last full read, which found these very revisions of the scope's Services
    /// settled.
    ///
    /// The frame calls it when only the Nodes have changed since, until the scope is settled again,
    /// anything but a passing conflict fails, or a plan has a step for a Service outside the parts
    /// `Access` and `Backends`. If a plan on its result would write anything else,
    /// [`followup`](Self::followup) must ask for a full read.
    async fn observe_backends(
        &self,
        intent: &ParsedIntent<Self>,
        wanted: &ParsedService<Self>,
        _settled: &Self::Observed,
    ) -> Result<Self::Observed, CloudError> {
        self.observe(intent, wanted).await
    }

    /// What the planner needs beyond `seen`. The frame asks again after each followup, up to four
    /// times, so no observer has to call a planner.
    fn followup(
        &self,
        intent: &ParsedIntent<Self>,
        wanted: &ParsedService<Self>,
        seen: &Self::Observed,
    ) -> Option<Self::Followup>;

    /// Adds what `followup` asks for to `seen`.
    async fn follow_up(
        &self,
        followup: Self::Followup,
        intent: &ParsedIntent<Self>,
        wanted: &ParsedService<Self>,
        seen: &mut Self::Observed,
    ) -> Result<(), CloudError>;

    /// The cloud's own rule for a Node that no [`Exclusion`](super::Exclusion) removes. The planner
    /// gives it to [`Backends::decide`](super::Backends::decide), and the checker asks it too.
    fn membership(
        &self,
        wanted: &ParsedService<Self>,
        node: &BackendNode,
        seen: &Self::Observed,
    ) -> Membership;

    /// Decides what to write. No step may change anything for a `held` subject.
    fn plan(
        &self,
        intent: &ParsedIntent<Self>,
        wanted: &ParsedService<Self>,
        seen: &Self::Observed,
        held: &BTreeSet<Subject>,
    ) -> ServicePlan<Self::Write>;

    /// What `write` would do to `seen`, for the checker. It shares no logic with `plan`.
    fn effects(&self, write: &Self::Write, seen: &Self::Observed) -> Vec<Effect>;

    /// Sends `write` and waits until the cloud has carried it out. See
    /// [`Reconciler::apply`](crate::Reconciler::apply) for what each class of error leads to.
    async fn apply(&self, write: &Self::Write, permit: &Permit) -> Result<(), CloudError>;

    /// Whether `error` says that a shared scope has no room, so that any addition would fail.
    fn means_full(&self, error: &CloudError) -> bool;

    /// Each resource that may be this cluster's, and was made for none of `intent`'s Services.
    async fn leftovers(&self, intent: &ParsedIntent<Self>) -> Result<Vec<Leftover>, CloudError>;
}
