//! Puts the plans of a Service's frontends together.

use std::collections::{BTreeMap, BTreeSet};

use kubemoor_model::services::{Refusal, Scheme, ServicePlan, ServiceReport, ServiceStatus, Step};

use super::{Chain, Draft, Intent, ObservedService, Planner, Settings, Verb, Wanted, Write};
use crate::balancer::frontend::has_finalizer;

/// All that a Service's plan is made from.
#[derive(Clone, Copy)]
pub(in crate::balancer) struct ServicePlanner<'a> {
    settings: &'a Settings,
    intent: &'a Intent,
    pub(super) wanted: &'a Wanted,
    pub(super) seen: &'a ObservedService,
    refusal: Option<&'a Refusal>,
}

impl<'a> ServicePlanner<'a> {
    pub(in crate::balancer) fn new(
        settings: &'a Settings,
        intent: &'a Intent,
        wanted: &'a Wanted,
        seen: &'a ObservedService,
    ) -> Self {
        Self {
            settings,
            intent,
            wanted,
            seen,
            refusal: wanted.parsed.spec.as_ref().err().or(seen.refusal.as_ref()),
        }
    }

    pub(super) fn frontends(self) -> impl Iterator<Item = Planner<'a>> {
        self.seen.frontends.iter().map(move |seen| Planner {
            settings: self.settings,
            intent: self.intent,
            wanted: self.wanted,
            service: self.seen,
            seen,
            refusal: self.refusal,
        })
    }

    pub(super) fn staying(self) -> impl Iterator<Item = Planner<'a>> {
        self.frontends().filter(|it| !it.seen.is_leaving)
    }

    pub(super) fn plan_on_any_basis(self) -> ServicePlan<Write> {
        let (stages, report) = match self.lacking_finalizers() {
            needed if needed.is_empty() => self.plan_claimed(),
            needed => {
                let why = format!("it needs the finalizer {}", needed.join(" and "));
                let report = ServiceReport {
                    needed_finalizers: needed,
                    ..self.report(ServiceStatus::Waiting(why), &[])
                };
                (Vec::new(), report)
            }
        };
        ServicePlan {
            stages,
            reports: [(self.wanted.service.subject(), report)].into(),
        }
    }

    /// Those that must be set before anything is built or removed.
    fn lacking_finalizers(self) -> Vec<&'static str> {
        if self.staying().next().is_none() || self.refusal.is_some() {
            return Vec::new();
        }
        let of_frontends = self
            .frontends()
            .flat_map(|it| it.seen.names.frontend.finalizers());
        let mut all =
            BTreeSet::from_iter(of_frontends.chain([self.wanted.parsed.basics.kind.finalizer()]));
        all.retain(|name| !has_finalizer(&self.wanted.service, name));
        Vec::from_iter(all)
    }

    fn plan_claimed(self) -> (Vec<Vec<Step<Write>>>, ServiceReport) {
        let mut drafts = self.drafts();
        // The status has all the addresses or none that is new, so one refusal stops every frontend.
        if let Some(refusal) = refusal_in(&drafts).filter(|_| drafts.len() > 1).cloned() {
            let refusal = Some(&refusal);
            drafts = ServicePlanner { refusal, ..self }.drafts();
        }
        let mut manual_changes = Vec::new();
        for (planner, draft) in self.frontends().zip(&mut drafts) {
            manual_changes
                .extend(planner.skip_forbidden_firewalls(&mut draft.stages, &mut draft.goal));
        }
        let mut report = self.report(self.goal(&drafts), &drafts);
        for event in std::mem::take(&mut report.events)
            .into_iter()
            .chain(manual_changes)
        {
            if !report.events.contains(&event) {
                report.events.push(event);
            }
        }
        (self.side_by_side(drafts), report)
    }

    /// One for each frontend. Of the two on an IP, the second comes after the first, and gives up its
    /// protocol before the first takes that.
    fn drafts(self) -> Vec<Draft> {
        let mut drafts = Vec::<Draft>::new();
        for planner in self.frontends() {
            let frontend = planner.seen.names.frontend;
            let sibling = self
                .frontends()
                .find(|it| it.seen.names.frontend == frontend.sibling());
            let is_remade = |it: Planner| {
                it.builder()
                    .is_some_and(|it| it.spec.scheme() == Scheme::Public)
                    && it.needs_new_rule()
            };
            let delay = match (sibling, drafts.last()) {
                (Some(first), Some(draft)) if frontend.is_second => {
                    draft.stages.len() * usize::from(!planner.seen.is_leaving && is_remade(first))
                }
                (Some(second), _) => usize::from(
                    second.seen.is_leaving
                        && second.seen.has_rule_to_delete()
                        && is_remade(planner),
                ),
                _ => 0,
            };
            drafts.push(planner.draft(delay));
        }
        drafts
    }

    fn goal(self, drafts: &[Draft]) -> ServiceStatus {
        let mut goals = drafts.iter().map(|it| &it.goal);
        if let Some(why) = &self.seen.other_controller {
            return ServiceStatus::LeftToOthers(why.clone());
        } else if self.wanted.leaving {
            return ServiceStatus::Removed;
        } else if let Some(refusal) = refusal_in(drafts) {
            return ServiceStatus::Refused(refusal.clone());
        } else if let Some(waiting) = goals.find(|it| matches!(it, ServiceStatus::Waiting(_))) {
            return waiting.clone();
        }
        let frontends = self.frontends().map(|it| it.seen.names.frontend);
        let mut firsts = Vec::from_iter(frontends.zip(drafts).filter(|(it, _)| !it.is_second));
        firsts.sort_by_key(|(it, _)| Some(&it.family) != self.wanted.service.families.first());
        let addresses = firsts.into_iter().flat_map(|(_, draft)| match &draft.goal {
            ServiceStatus::Served(ingress) => ingress.clone(),
            _ => Vec::new(),
        });
        ServiceStatus::Served(addresses.collect())
    }

    /// Frontends may plan the same write to what they share. Only the earliest is kept.
    fn side_by_side(self, drafts: Vec<Draft>) -> Vec<Vec<Step<Write>>> {
        let count = drafts.iter().map(|it| it.stages.len()).max().unwrap_or(0);
        let stages = drafts.into_iter().map(|it| it.stages.into_iter());
        let (mut plans, mut writers) = (
            Vec::from_iter(self.frontends().zip(stages)),
            BTreeMap::new(),
        );
        let mut next_stage = || {
            let mut steps = Vec::new();
            for (planner, stages) in &mut plans {
                let frontend = planner.seen.names.frontend;
                let mut is_new = |chain: &Chain| match &chain[..] {
                    [first, ..] if chain.iter().all(|it| it.call.resource.shared) => {
                        let write = (
                            first.call.resource.clone(),
                            matches!(first.call.verb, Verb::Delete),
                        );
                        *writers.entry(write).or_insert(frontend) == frontend
                    }
                    _ => true,
                };
                let chains = stages.next().into_iter().flatten().filter(|it| is_new(it));
                steps.extend(chains.filter_map(|chain| planner.step(chain)));
            }
            steps
        };
        (0..count).map(|_| next_stage()).collect()
    }
}

fn refusal_in(drafts: &[Draft]) -> Option<&Refusal> {
    drafts.iter().find_map(|draft| match &draft.goal {
        ServiceStatus::Refused(refusal) => Some(refusal),
        _ => None,
    })
}
