//! The Nodes admit all traffic from one of a Classic Load Balancer's security groups.
//!
//! A rule for the balancer's own group is known by that group. One for a supplied group is ours
//! only if it has our mark: upstream's has no description, and so looks like an operator's.

use super::{editable, may_sweep};
use crate::{
    api::{Rule, SecurityGroup},
    balancer::{
        names::{self, CHANGING_RULE, SUPPLIED_RULE},
        plan::{Draft, PlanInput, Selection, Stage, supplied},
    },
};

const REASON: &str = "the load balancer must reach the Nodes";

/// Whether `id` is the group that was, or is about to be, made for the Service.
fn is_own(input: PlanInput, id: &str) -> bool {
    id == names::classic_group(input.service) || input.seen.is_own_group(id)
}

fn rule_for(input: PlanInput, source: &str) -> Rule {
    let mark = (!is_own(input, source)).then(|| format!("{SUPPLIED_RULE}{}", input.name));
    Rule {
        description: mark.unwrap_or_default(),
        ..Rule::all_traffic(source)
    }
}

fn has_rule(input: PlanInput, id: &str) -> bool {
    let mut groups = input.vpc.groups.admitting(id);
    groups.any(|group| group.id != id && group.admits_all_from(id))
}

/// The group that the Nodes admit: the balancer's own, the first that is tagged for the cluster, or
/// else the first. Upstream's pick among supplied groups varies, so one that is admitted is kept.
fn admitted<'a>(input: PlanInput, groups: &'a [String]) -> Option<&'a String> {
    let tagged = groups.iter().find(|id| input.vpc.is_tagged(id));
    let preferred = tagged.into_iter().chain(groups.first());
    let attached = groups.iter().filter(|id| input.attached().contains(id));
    (groups.iter().find(|id| is_own(input, id)))
        .or_else(|| {
            preferred
                .clone()
                .chain(attached)
                .find(|id| has_rule(input, id))
        })
        .or(preferred.clone().next())
}

/// Whether another Service asks for a Classic balancer with this group.
pub(crate) fn is_named_by_classic(input: PlanInput, id: &String) -> bool {
    let mut coming = input.other_specs().map(|(it, _)| &it.parsed.basics);
    coming.any(|it| {
        let is_supplied = supplied::groups(input.settings, it, false).contains(id);
        !it.is_network && (is_supplied || it.extra_groups.contains(id))
    })
}

/// Whether another Classic balancer has this group, or is about to.
fn has_other_user(input: PlanInput, id: &String) -> bool {
    let present = (input.vpc.classic.values()).filter(|it| it.security_groups.contains(id));
    input.any_stays(present.map(|it| it.load_balancer_name.as_str()))
        || !is_own(input, id) && is_named_by_classic(input, id)
}

/// Lets the balancer as it is reach the Nodes' groups that admit neither it nor the `coming` group.
pub(crate) fn follow_classic(
    input: PlanInput,
    coming: Option<&String>,
    selection: &Selection,
    draft: &mut Draft,
) {
    let attached = input.attached();
    let Some(source) = admitted(input, attached) else {
        return;
    };
    for group in editable(input).filter(|it| selection.groups.contains(&*it.id)) {
        if !attached
            .iter()
            .chain(coming)
            .any(|id| group.admits_all_from(id))
        {
            draft.authorize(Stage::Wire, true, group, &[rule_for(input, source)], REASON);
        }
    }
}

pub(crate) fn admit_classic(
    input: PlanInput,
    groups: &[String],
    selection: &Selection,
    draft: &mut Draft,
) {
    let Some(source) = admitted(input, groups) else {
        return;
    };
    let is_attached = input.attached().contains(source);
    if !is_attached {
        follow_classic(input, Some(source), selection, draft);
    }
    for group in editable(input).filter(|it| selection.groups.contains(&*it.id)) {
        draft.authorize(
            Stage::Wire,
            is_attached,
            group,
            &[rule_for(input, source)],
            REASON,
        );
    }
    revoke(input, draft, |group, id| {
        groups.contains(id)
            && (selection.groups.contains(&*group.id)
                || selection.spared_groups.contains(&*group.id)
                || is_own(input, id) && !input.vpc.cluster.marks(&group.tags))
    });
}

pub(crate) fn withdraw_classic(input: PlanInput, draft: &mut Draft) {
    revoke(input, draft, |_, _| false);
}

/// Whether the Service's balancer has this group, or the Service names it.
fn uses(input: PlanInput, id: &String) -> bool {
    let named = supplied::groups(input.settings, input.basics, false);
    input.attached().contains(id) || !input.basics.is_network && named.contains(id)
}

/// Whether `rule` was provably made for this Service, or was left for whoever finds it unused.
/// `marks` are the sources of the group's rules that are described as [`CHANGING_RULE`].
fn is_ours(input: PlanInput, group: &SecurityGroup, marks: &[&String], rule: &Rule) -> bool {
    let is_plain = || *rule == Rule::all_traffic(&rule.source) && rule.source != group.id;
    if input.seen.is_own_group(&rule.source) && is_plain() {
        return true;
    }
    input.vpc.classic_denied.is_none()
        && match rule.description.strip_prefix(SUPPLIED_RULE) {
            Some(owner) if names::service_of(input.intent, owner).is_some() => true,
            // The last user of a group takes over the rule that its first user left for it.
            Some(owner) => {
                input.vpc.classic_named(owner).is_none()
                    && (uses(input, &rule.source) || may_sweep(input, group))
            }
            None => {
                marks.contains(&&rule.source)
                    && (rule.description == CHANGING_RULE || is_plain())
                    && may_sweep(input, group)
            }
        }
}

/// Takes our rules out of every group, but where one `stays` or another balancer needs it.
fn revoke(input: PlanInput, draft: &mut Draft, stays: impl Fn(&SecurityGroup, &String) -> bool) {
    for group in editable(input) {
        let marks = group
            .rules
            .iter()
            .filter(|it| it.description == CHANGING_RULE);
        let marks = Vec::from_iter(marks.map(|it| &it.source));
        let unwanted = group.rules.iter().filter(|rule| {
            rule.is_from_group()
                && is_ours(input, group, &marks, rule)
                && !stays(group, &rule.source)
                && !has_other_user(input, &rule.source)
        });
        draft.revoke(Stage::Trim, group, &Vec::from_iter(unwanted.cloned()));
    }
}
