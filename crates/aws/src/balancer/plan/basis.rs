//! What must have been read afresh for a plan's steps to be sent.

use super::{Draft, PlanInput, names};
use crate::{
    api::{Request, Rule},
    balancer::observe::Reach,
};

/// What the read lacks for `draft`, if anything.
pub(super) fn lack(input: PlanInput, draft: &Draft) -> Option<Reach> {
    let (parsed, has_steps) = (&input.wanted.parsed, !draft.steps.is_empty());
    // What stands in the Service's way may only seem to, for want of another's resources. And the
    // frame may plan a Service whose restriction would not hold a second time, as a refused one.
    let needs = match draft.blocker.is_some() && parsed.spec.is_ok()
        || parsed.unenforced.is_some() && has_steps
    {
        true => Reach::ALL,
        false => (draft.steps.iter().flat_map(|step| &step.write.requests))
            .fold(Reach::NOTHING, |all, it| all | needed_by(input, it)),
    };
    (!input.seen.supports(needs, has_steps)).then_some(needs)
}

/// What `request` changes.
pub(super) fn touched_by(input: PlanInput, request: &Request) -> Reach {
    match request.action {
        "RegisterInstancesWithLoadBalancer"
        | "DeregisterInstancesFromLoadBalancer"
        | "RegisterTargets"
        | "DeregisterTargets" => Reach::MEMBERS,
        "AttachLoadBalancerToSubnets" | "DetachLoadBalancerFromSubnets" | "SetSubnets" => {
            Reach::ZONES
        }
        "AuthorizeSecurityGroupIngress" | "RevokeSecurityGroupIngress"
            if is_anothers(input, request.value("GroupId")) =>
        {
            Reach::RULES
        }
        _ => Reach::OWN,
    }
}

fn needed_by(input: PlanInput, request: &Request) -> Reach {
    let touched = touched_by(input, request);
    let has_rule = |test: fn(&Rule) -> bool| Rule::named_in(request).iter().any(test);
    match request.action {
        // It does no harm to register a member again, and the members are read afterwards.
        "RegisterInstancesWithLoadBalancer" | "RegisterTargets" => Reach::NOTHING,
        "CreateSecurityGroup" | "DeleteSecurityGroup" => Reach::ALL,
        "CreateLoadBalancer" | "ApplySecurityGroupsToLoadBalancer" | "SetSecurityGroups"
            if !input.basics.groups.is_empty() || !input.basics.extra_groups.is_empty() =>
        {
            Reach::ALL
        }
        "AuthorizeSecurityGroupIngress"
            if touched == Reach::RULES && (has_choice(input) || has_rule(is_for_supplied)) =>
        {
            Reach::ALL
        }
        "RevokeSecurityGroupIngress" if touched == Reach::RULES => match has_rule(may_be_shared) {
            true => Reach::ALL,
            false => Reach::RULES | Reach::MEMBERS,
        },
        _ => touched,
    }
}

/// A group that is yet to be made is the Service's own, and goes by its name.
fn is_anothers(input: PlanInput, group: &str) -> bool {
    input.vpc.group(group).is_some() && !input.seen.is_own_group(group)
}

/// Whether an instance has several groups that could take the rules. The choice looks at all balancers.
fn has_choice(input: PlanInput) -> bool {
    let mut lists = input.seen.instances.group_lists.iter();
    lists.any(|ids| ids.iter().filter(|id| input.vpc.is_tagged(id)).count() > 1)
}

fn is_for_supplied(rule: &Rule) -> bool {
    rule.description.starts_with(names::SUPPLIED_RULE)
}

/// Whether only the other balancers show who else needs `rule`.
fn may_be_shared(rule: &Rule) -> bool {
    names::client_rule_owner(rule).is_none() && rule.description != names::MTU_RULE
}
