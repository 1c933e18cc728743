//! Observe, plan, check, apply: how a cloud is brought in line with what the cluster wants.
//!
//! A cloud implements [`Reconciler`]. One worker drives them all: it observes a scope, plans,
//! applies the plan's first stage, and starts over until the plan is empty. So a crash needs no
//! journal, and only a read ever shows a subject to be settled.

mod erased;
mod lane;
mod setbacks;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use async_trait::async_trait;

pub use self::{
    erased::{AnyReconciler, CheckedStep, Observation},
    lane::{BusyLanes, Lane, Part},
    setbacks::Setbacks,
};
use crate::{Change, CloudError, Permit, Subject};

/// What the cluster wants of one kind of cloud resource.
pub trait Intent: Send + Sync + 'static {
    /// What a plan says of each subject.
    type Report: Send + Sync + 'static;

    /// Whether `report` says that its subject has all that it wants.
    fn is_settled(report: &Self::Report) -> bool;

    /// Amends `report` for a `change` that is still in flight, and that the read may not show.
    fn await_change(report: &mut Self::Report, change: &Change);
}

/// One cloud's way to meet an [`Intent`].
#[async_trait]
pub trait Reconciler: Send + Sync + 'static {
    /// What it is asked for.
    type Intent: Intent;
    /// What a read of one scope shows.
    type Observed: Send + Sync + 'static;
    /// A write, with all that it takes to send it.
    type Step: Send + Sync + 'static;

    /// The scopes that `intent` touches, and those that may hold leftovers. Makes no call.
    fn scopes(&self, intent: &Self::Intent) -> Vec<Scope>;

    /// Reads a scope afresh. A read that is incomplete is an error.
    async fn observe(
        &self,
        scope: &Scope,
        intent: &Self::Intent,
    ) -> Result<Self::Observed, CloudError>;

    /// Drops from a read whatever [`observe_backends`](Self::observe_backends) won't use.
    fn trim(&self, _settled: &mut Self::Observed) {}

    /// Reads what a change of Nodes bears on, and takes the rest from `settled`: the last full read,
    /// whose plan had no step.
    async fn observe_backends(
        &self,
        scope: &Scope,
        intent: &Self::Intent,
        _settled: &Self::Observed,
    ) -> Result<Self::Observed, CloudError> {
        self.observe(scope, intent).await
    }

    /// Decides what to write. Pure. No step may change anything for a `held` subject.
    fn plan(
        &self,
        intent: &Self::Intent,
        observed: &Self::Observed,
        held: &BTreeSet<Subject>,
    ) -> Plan<Self::Step, <Self::Intent as Intent>::Report>;

    /// What `step` does, and for whom. A step that fails is held against these subjects.
    fn changes(&self, step: &Self::Step) -> Vec<Change>;

    /// What `step` waits for. Unless a reconciler knows better, a stage waits for the whole last one.
    fn lane(&self, _step: &Self::Step) -> Lane {
        Lane::exclusive()
    }

    /// The Nodes that `step` adds to a Service's backends. Its failure may be the fault of one.
    fn joining(&self, _step: &Self::Step) -> Vec<Arc<str>> {
        Vec::new()
    }

    /// Finishes a plan's reports. Only the `awaited` subjects have steps that are worth waiting for.
    fn conclude(
        &self,
        _intent: &Self::Intent,
        _observed: &Self::Observed,
        _reports: &mut BTreeMap<Subject, <Self::Intent as Intent>::Report>,
        _awaited: &BTreeSet<Subject>,
        _setbacks: &Setbacks,
    ) {
    }

    /// The check for all the steps of one plan. It shares no logic with the planner.
    fn checker<'a>(
        &'a self,
        intent: &'a Self::Intent,
        observed: &'a Self::Observed,
    ) -> StepCheck<'a, Self::Step>;

    /// Sends `step` and waits until the cloud has carried it out.
    ///
    /// The error's class steers the worker. After `Conflict` it replans at once. Otherwise it
    /// backs off. If the failure lasts, it halves a step of several subjects to find the one at fault.
    async fn apply(&self, step: &Self::Step, permit: &Permit) -> Result<(), CloudError>;

    /// Whether `error` says that the scope has no room, so that any other addition would fail too.
    fn means_full(&self, error: &CloudError) -> bool;
}

/// Says why a step must not be sent, if so.
pub type StepCheck<'a, Step> = Box<dyn Fn(&Step) -> Result<(), String> + 'a>;

/// What is read and written together. Scopes proceed in parallel.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Scope {
    /// One Service's own resources. Changes to other Services start no round there.
    Service(Subject),
    /// What many subjects share, such as a route table, by its name in messages.
    Shared(String),
}

impl Scope {
    /// The Service, if this is one's own scope.
    pub fn service(&self) -> Option<&Subject> {
        match self {
            Self::Service(subject) => Some(subject),
            Self::Shared(_) => None,
        }
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Service(subject) => subject.fmt(f),
            Self::Shared(name) => f.write_str(name),
        }
    }
}

/// What to write in one scope, and where each subject stands.
#[derive(Clone, Debug)]
pub struct Plan<Step, Report> {
    /// The first stage that has any steps holds all that are ready, and they run in parallel. Later
    /// stages are only shown, never sent, so they may name resources that do not exist yet.
    pub stages: Vec<Vec<Step>>,
    /// Where each subject stands before any step is applied.
    pub reports: BTreeMap<Subject, Report>,
}

impl<Step, Report> Default for Plan<Step, Report> {
    fn default() -> Self {
        Self {
            stages: Vec::new(),
            reports: BTreeMap::new(),
        }
    }
}
