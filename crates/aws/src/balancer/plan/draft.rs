//! A plan in the making, and the order of its steps.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kubemoor_model::{
    Action, Change, Difference, Event, EventReason, Lane, Part, Subject,
    services::{Backends, Refusal, ServiceStatus, Step},
};

use super::{Pairs, PlanInput, Spec, Write, basis, scheme_name};
use crate::{api::Request, balancer::observe::Reach};

/// When a step is due. What is new is complete before what it replaces goes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    /// Shuts out sources. Nothing new listens before that, and no other failure delays it.
    Narrow,
    Group,
    Create,
    Wire,
    Switch,
    Trim,
    Release,
    Last,
}

#[derive(Default)]
pub(super) struct Draft {
    pub(super) steps: Vec<DraftStep>,
    pub(super) events: Vec<Event>,
    /// The Service's status, if something is amiss that no step mends.
    pub(super) blocker: Option<ServiceStatus>,
    pub(super) backends: Option<Arc<Backends>>,
    /// The instances that would be added if they were running.
    pub(super) expected: Vec<String>,
}

pub(super) struct DraftStep {
    pub(super) stage: Stage,
    /// It leads clients to a port that they could not reach before.
    pub(super) listens: bool,
    /// It waits for no earlier stage, though the later ones still wait for it.
    pub(super) is_ready: bool,
    pub(super) part: Part,
    pub(super) action: Action,
    pub(super) resource: String,
    pub(super) reason: String,
    differences: Vec<Difference>,
    /// The resources within `resource` that it deletes and creates, which describe it if it has any.
    pub(super) pieces: Vec<(Action, String, Difference)>,
    /// The Nodes that it registers.
    pub(super) joining: Vec<Arc<str>>,
    pub(super) write: Write,
}

impl DraftStep {
    pub(super) fn send(&mut self, requests: impl IntoIterator<Item = Request>) -> &mut Self {
        self.write.requests.extend(requests);
        self
    }

    pub(super) fn showing(&mut self, shown: impl IntoIterator<Item = Difference>) -> &mut Self {
        self.differences.extend(shown);
        self
    }

    /// What is cleared away may be in use until a narrowing has replaced it.
    fn waits_for_narrowing(&self) -> bool {
        self.listens
            || self.stage > Stage::Trim
            || self.stage == Stage::Trim && self.part != Part::Rest
    }

    fn changes(&self, subject: &Subject) -> Vec<Change> {
        let change = |action, resource: &String, differences| Change {
            action,
            resource: resource.clone(),
            subject: subject.clone(),
            reason: self.reason.clone(),
            differences,
        };
        let piece = |(action, resource, it): &(_, _, Difference)| {
            change(*action, resource, vec![it.clone()])
        };
        match &self.pieces[..] {
            [] => vec![change(
                self.action,
                &self.resource,
                self.differences.clone(),
            )],
            pieces => pieces.iter().map(piece).collect(),
        }
    }

    fn lane(&self) -> Lane {
        let lane = Lane::of(self.part);
        match self.part {
            // A rule that is still in flight may be wider than what a new listener should get.
            Part::Rest => lane.after(Part::Access),
            // What is being deleted must not be taken into use again meanwhile.
            Part::Upkeep if self.action == Action::Delete => lane
                .after(Part::Access)
                .after(Part::Rest)
                .blocking(Part::Rest),
            // A path MTU rule that is still in flight would outlast the revocation of its clients'.
            Part::Upkeep if self.action == Action::Create => lane
                .on(&self.resource)
                .after(Part::Access)
                .blocking(Part::Access),
            Part::Upkeep => lane,
            // A replacement that is still in flight may be undone, and then needs the old rules.
            Part::Access if self.stage >= Stage::Trim => lane.on(&self.resource).after(Part::Rest),
            Part::Access | Part::Backends => lane.on(&self.resource),
        }
    }
}

impl Draft {
    pub(super) fn refused(refusal: Refusal) -> Self {
        Self {
            blocker: Some(ServiceStatus::Refused(refusal)),
            ..Self::default()
        }
    }

    fn step(
        &mut self,
        stage: Stage,
        action: Action,
        resource: String,
        reason: &str,
    ) -> &mut DraftStep {
        self.steps.push_mut(DraftStep {
            stage,
            listens: false,
            is_ready: false,
            part: Part::Rest,
            action,
            resource,
            reason: reason.to_owned(),
            differences: Vec::new(),
            pieces: Vec::new(),
            joining: Vec::new(),
            write: Write::default(),
        })
    }

    pub(super) fn create(&mut self, stage: Stage, resource: String, why: &str) -> &mut DraftStep {
        self.step(stage, Action::Create, resource, why)
    }

    pub(super) fn update(&mut self, stage: Stage, resource: String, why: &str) -> &mut DraftStep {
        self.step(stage, Action::Update, resource, why)
    }

    pub(super) fn delete(&mut self, stage: Stage, resource: String, why: &str) -> &mut DraftStep {
        self.step(stage, Action::Delete, resource, why)
    }

    /// Only a Service that leaves waits for what nothing uses any more.
    pub(super) fn delete_unused(
        &mut self,
        input: PlanInput,
        resource: String,
        why: &str,
    ) -> &mut DraftStep {
        let step = self.delete(Stage::Last, resource, why);
        if !input.wanted.leaving {
            step.part = Part::Upkeep;
        }
        step
    }

    /// Plans an update by one request, if there are any `differences`.
    pub(super) fn mend(
        &mut self,
        stage: Stage,
        resource: String,
        why: &str,
        differences: impl IntoIterator<Item = Difference>,
        request: Request,
    ) -> Option<&mut DraftStep> {
        let differences = Vec::from_iter(differences);
        (!differences.is_empty()).then(|| {
            let step = self.update(stage, resource, why);
            step.showing(differences).send([request])
        })
    }

    pub(super) fn create_balancer(
        &mut self,
        input: PlanInput,
        spec: &Spec,
        subnets: &[String],
        request: Request,
    ) -> &mut DraftStep {
        let scheme = scheme_name(spec.scheme);
        let step = self.create(Stage::Create, input.resource(), "the Service has none");
        step.showing(Difference::of("scheme", None, Some(scheme.to_owned())))
            .showing(list_change("subnets", &[], subnets))
            .send([request.with("Scheme", scheme)]);
        step.write.user_tags = Some(input.basics.user_tags.clone());
        step
    }

    pub(super) fn delete_balancer(&mut self, input: PlanInput, stage: Stage, request: Request) {
        let step = self.delete(stage, input.resource(), "the Service no longer wants one");
        step.send([request]);
    }

    pub(super) fn warn(&mut self, reason: EventReason, message: String) {
        self.events.push(reason.because(message));
    }

    pub(super) fn wait(&mut self, why: String) {
        self.blocker.get_or_insert(ServiceStatus::Waiting(why));
    }

    /// The first of the steps whose stage is due, upkeep last.
    pub(super) fn next_step(&self) -> Option<&DraftStep> {
        self.steps
            .iter()
            .min_by_key(|step| (step.part == Part::Upkeep, step.stage))
    }

    pub(super) fn into_stages(self, input: PlanInput) -> Vec<Vec<Step<Write>>> {
        let first = self.steps.iter().map(|step| step.stage).min();
        let awaited = self
            .steps
            .iter()
            .filter(|it| it.part != Part::Upkeep && it.stage != Stage::Narrow);
        let due = awaited.map(|step| step.stage).min().unwrap_or(Stage::Last);
        let mut stages = BTreeMap::<_, Vec<_>>::new();
        for step in self.steps {
            let is_ready = step.is_ready || step.stage <= due && !step.waits_for_narrowing();
            let stage = first.filter(|_| is_ready).unwrap_or(step.stage);
            let touches = (step.write.requests.iter())
                .fold(Reach::NOTHING, |all, it| all | basis::touched_by(input, it));
            stages.entry(stage).or_default().push(Step {
                lane: step.lane(),
                changes: step.changes(&input.service.subject()),
                joining: step.joining,
                write: Write {
                    balancer: input.name.to_owned(),
                    revision: input.wanted.revision,
                    touches,
                    is_ahead_of_listing: input.seen.is_ahead_of_listing(),
                    is_upkeep: step.part == Part::Upkeep,
                    ..step.write
                },
            });
        }
        stages.into_values().collect()
    }
}

/// The fields that `wanted` gives another value. One that it leaves empty is not compared.
pub(super) fn field_changes<'a>(
    actual: impl IntoIterator<Item = (&'a str, String)>,
    wanted: impl IntoIterator<Item = (&'a str, String)>,
) -> Vec<Difference> {
    let is_set = |(_, value): &(&str, String)| !value.is_empty();
    let mut actual: BTreeMap<_, _> = actual.into_iter().filter(is_set).collect();
    (wanted.into_iter().filter(is_set))
        .filter_map(|(name, value)| Difference::of(name, actual.remove(name), Some(value)))
        .collect()
}

pub(super) fn fields(pairs: &Pairs) -> impl Iterator<Item = (&str, String)> {
    (pairs.iter()).map(|(key, value)| (key.as_str(), value.clone()))
}

/// `None` if both have the same items, in any order.
pub(super) fn list_change(field: &str, from: &[String], to: &[String]) -> Option<Difference> {
    let joined = |items: &[String]| {
        let sorted: BTreeSet<_> = items.iter().map(String::as_str).collect();
        (!items.is_empty()).then(|| Vec::from_iter(sorted).join(", "))
    };
    Difference::of(field, joined(from), joined(to))
}
