//! What more must be read before a Service's plan may be carried out.

use std::collections::BTreeMap;

use kubemoor_model::{Part, services::ServicePlan};

use super::{Kind, Planner, ServicePlanner, Verb, Write};
use crate::balancer::observe::{Basis, Followup, Ips};

impl ServicePlanner<'_> {
    pub(in crate::balancer) fn followup(self) -> Option<Followup> {
        let is_direct = self.seen.basis == Basis::Direct;
        // The frame may plan again as if the Service were refused, which can take something away.
        let may_be_closed = || self.wanted.parsed.unenforced.is_some() && !self.is_sound();
        if !is_direct && (self.takes_something_away() || may_be_closed()) {
            return Some(Followup::ReadDirectly);
        }
        let must_narrow = || self.staying().any(Planner::must_narrow);
        if let Some(error) = self.seen.unread_backends() {
            return (!must_narrow()).then(|| Followup::Fail(error.clone()));
        }
        match self.unread_ips() {
            ips if ips.is_empty() && (is_direct || self.is_sound()) => None,
            ips if ips.is_empty() => self.direct_reads_for(&self.plan_on_any_basis()),
            ips => Some(Followup::ReadIps {
                ips,
                must_narrow: must_narrow(),
            }),
        }
    }

    /// The plan, if the read justifies it. The cluster may have changed since the last followup, and
    /// the steps then wait for the next read.
    pub(in crate::balancer) fn plan(self) -> ServicePlan<Write> {
        let mut plan = self.plan_on_any_basis();
        if self.seen.basis != Basis::Direct && self.direct_reads_for(&plan).is_some() {
            plan.stages.clear();
            plan.reports.values_mut().for_each(|it| it.goal = None);
        }
        plan
    }

    /// Whether the Service is to lose a resource, a source or its finalizers, or seems to have lost
    /// its rule.
    fn takes_something_away(self) -> bool {
        let loses = |it: Planner| {
            let is_published = (it.seen.names.frontend).published_by(&self.wanted.service);
            let has_had_rule = it.seen.live_kind().is_some() || is_published.is_some();
            it.seen.is_leaving
                || !it.seen.to_delete.is_empty()
                || (has_had_rule && it.needs_new_rule())
                || it.must_narrow()
        };
        self.seen.other_controller.is_some() || self.frontends().any(loses)
    }

    /// The IPs of the rules that are to be made, unless they have been read.
    fn unread_ips(self) -> BTreeMap<super::Frontend, Ips> {
        let builders = self.frontends().filter_map(Planner::builder);
        let unbuilt = builders.filter(|it| it.seen.awaits_ips && it.planner.needs_new_rule());
        BTreeMap::from_iter(unbuilt.map(|it| {
            let parse = |ip: Option<&str>| ip?.parse().ok();
            let held = it.holders().next().map(|rule| rule.text("IPAddress"));
            let ips = Ips {
                present: parse(held.or(it.published_ip())),
                requested: parse(it.spec.requested_ip.as_deref()),
            };
            (it.names.frontend, ips)
        }))
    }

    /// Tells the usual case without the cost of a plan: only backends can be amiss.
    fn is_sound(self) -> bool {
        (self.frontends()).all(|it| it.builder().is_some_and(|it| it.has_sound_frontend()))
    }

    /// Backends may change on any basis. A listing may also justify a new resource, as GCE refuses
    /// one that exists.
    fn direct_reads_for(self, plan: &ServicePlan<Write>) -> Option<Followup> {
        let stages = plan.stages.iter().filter(|it| !it.is_empty());
        let mut releasing = Vec::new();
        for (number, stage) in stages.enumerate() {
            for step in stage.iter().filter(|it| it.lane.part() != Part::Backends) {
                let frontend = step.write.frontend;
                let has_rule = self.seen.rule_of(frontend).is_some();
                for call in &step.write.calls {
                    match (&call.verb, call.resource.kind) {
                        _ if self.seen.basis == Basis::Backends => {
                            return Some(Followup::ReadDirectly);
                        }
                        (Verb::Insert(_) | Verb::Add(_), _) => {}
                        (Verb::Delete, Kind::Address) if has_rule => releasing.push(frontend),
                        // It follows the rule, and is planned again from the read that shows that.
                        (Verb::Delete, Kind::Address) if number > 0 => {}
                        _ => return Some(Followup::ReadDirectly),
                    }
                }
            }
        }
        (!releasing.is_empty()).then_some(Followup::ConfirmSpareAddresses(releasing))
    }
}
