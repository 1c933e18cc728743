//! Which of an instance's security groups gets a balancer's rules.

use super::{PlanInput, names};
use crate::api::{Rule, SecurityGroup};

/// Its only group, or else the best of those with the cluster's tag.
///
/// One that has the balancer's rules keeps them. Otherwise the rules should open as few machines
/// of others as they can, and stay out of a group that some balancer has.
pub(super) fn choose<'a>(input: PlanInput<'a>, groups: &'a [String]) -> Option<&'a str> {
    let tagged = groups.iter().filter(|id| input.vpc.is_tagged(id));
    let tagged = Vec::from_iter(tagged.filter_map(|id| input.vpc.group(id)));
    match (&tagged[..], groups) {
        ([], [only]) => Some(only),
        ([only], _) => Some(&only.id),
        _ => (tagged.into_iter().min_by_key(|it| rank(input, it))).map(|it| &*it.id),
    }
}

fn rank<'a>(input: PlanInput, group: &'a SecurityGroup) -> impl Ord + use<'a> {
    let (vpc, instances) = (input.vpc, &input.seen.instances);
    let is_for_balancer = |rule: &Rule| {
        names::client_rule_owner(rule) == Some(input.name)
            || rule.protocol == Rule::ANY_PROTOCOL
                && rule.source != group.id
                && input.attached().contains(&rule.source)
    };
    let members = instances.in_group(&group.id).iter();
    let strangers = members.filter(|id| instances.get(id).is_none_or(|it| !it.is_tagged));
    (
        input.settings.common_group.as_ref() == Some(&group.id),
        !group.rules.iter().any(is_for_balancer),
        vpc.balancers_in(&group.id).next().is_some(),
        strangers.count(),
        !vpc.cluster.owns(&group.tags),
        // A group that more Nodes share needs the rules fewer times.
        std::cmp::Reverse(instances.in_group(&group.id).len()),
        &group.id,
    )
}
