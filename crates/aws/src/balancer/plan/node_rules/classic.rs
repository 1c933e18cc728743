//! The Nodes admit all traffic from one of a Classic Load Balancer's security groups.
//!
//! That rule has no description, so for a supplied group only the balancer shows that it is ours.
//! While the balancer does not, a second rule stands beside it as a mark, and the two go together.

use std::collections::BTreeSet;

use super::editable;
use crate::{
    api::{Rule, SecurityGroup},
    balancer::{
        Basics, Settings,
        names::CHANGING_RULE,
        plan::{Draft, PlanInput, Selection, Stage, access, list_change},
    },
};

const REASON: &str = "the load balancer must reach the Nodes";

fn rule_for(source: &str) -> Rule {
    Rule {
        protocol: Rule::ANY_PROTOCOL.to_owned(),
        source: source.to_owned(),
        ..Rule::default()
    }
}

/// The mark admits nothing that the rule beside it does not.
fn mark_for(source: &str) -> Rule {
    access::mtu_rule(source, CHANGING_RULE)
}

/// Whether `id` is the group that was, or is about to be, made for the Service.
fn is_own(input: PlanInput, id: &str) -> bool {
    !id.starts_with("sg-") || input.seen.is_own_group(id)
}

/// A rule with a description, or by which a group admits itself, is the user's.
fn admits(group: &SecurityGroup, id: &str) -> bool {
    group.id != id && group.rules.contains(&rule_for(id))
}

fn has_rule(input: PlanInput, id: &str) -> bool {
    input.vpc.groups.iter().any(|group| admits(group, id))
}

fn attached<'a>(input: PlanInput<'a>) -> &'a [String] {
    input.seen.classic().map_or(&[], |it| &it.security_groups)
}

/// The groups that stand in for the balancer's own.
pub(crate) fn supplied_groups<'a>(settings: &'a Settings, basics: &'a Basics) -> &'a [String] {
    match basics.groups.is_empty() {
        true => settings.common_group.as_slice(),
        false => &basics.groups,
    }
}

/// The group that the Nodes admit: the first that is tagged for the cluster, or else the first.
/// Upstream's pick between those two varies, so one that is admitted already is kept.
fn admitted<'a>(input: PlanInput, groups: &'a [String]) -> Option<&'a String> {
    let first = groups.first()?;
    let tagged = (groups.iter()).find(|id| is_own(input, id) || input.vpc.is_tagged(id));
    let chosen = tagged.filter(|id| has_rule(input, id) || !has_rule(input, first));
    chosen.or(Some(first))
}

/// The supplied groups that the Nodes may admit for the balancer as it is, whatever is asked now.
fn once_admitted(input: PlanInput) -> Vec<String> {
    let (attached, extras) = (attached(input), &input.basics.extra_groups[..]);
    if attached.iter().any(|id| is_own(input, id)) {
        return Vec::new();
    }
    let asked = [supplied_groups(input.settings, input.basics), extras].concat();
    let is_as_asked = list_change("", attached, &asked).is_none();
    match admitted(input, &asked) {
        Some(id) if attached.contains(id) && (is_as_asked || has_rule(input, id)) => {
            vec![id.clone()]
        }
        _ => {
            let former = attached.iter().filter(|id| !extras.contains(id));
            // Only one rule was made for this balancer, and nothing shows which of several.
            match former.clone().filter(|id| has_rule(input, id)).count() {
                0 | 1 => former.cloned().collect(),
                _ => Vec::new(),
            }
        }
    }
}

/// The groups whose rules may have to go: the Service's own, those `admitted`, and any marked.
fn candidates(input: PlanInput, admitted: &[String]) -> BTreeSet<String> {
    let tagged = editable(input).filter(|group| input.vpc.cluster.marks(&group.tags));
    let rules = tagged.flat_map(|group| &group.rules);
    let marks = rules.filter(|it| it.description == CHANGING_RULE && it.source.starts_with("sg-"));
    (marks.map(|rule| rule.source.clone()))
        .chain(input.seen.own_groups().map(|group| group.id.clone()))
        .chain(admitted.iter().cloned())
        .collect()
}

/// Whether another Classic balancer, present or coming, has this group.
fn has_other_user(input: PlanInput, id: &String) -> bool {
    let present = (input.vpc.classic.iter()).filter(|it| it.security_groups.contains(id));
    let mut coming = input.other_specs().map(|(it, _)| &it.parsed.basics);
    input.any_stays(present.map(|it| it.load_balancer_name.as_str()))
        || coming.any(|it| {
            let is_supplied = supplied_groups(input.settings, it).contains(id);
            !it.is_network && (is_supplied || it.extra_groups.contains(id))
        })
}

/// Whether another Service's balancer has just this group, and so will show whose its rule is.
fn has_sole_user(input: PlanInput, id: &String) -> bool {
    let only = std::slice::from_ref(id);
    input.other_specs().any(|(other, _)| {
        let balancer = input.vpc.classic_named(&other.service.balancer_name());
        supplied_groups(input.settings, &other.parsed.basics) == only
            && balancer.is_some_and(|it| *it.security_groups == *only)
    })
}

/// Lets the balancer as it is reach the Nodes' groups that admit neither it nor the `coming` group.
pub(crate) fn follow_classic(
    input: PlanInput,
    coming: Option<&String>,
    selection: &Selection,
    draft: &mut Draft,
) {
    let (attached, old) = (attached(input), once_admitted(input));
    let own = attached.iter().filter(|id| is_own(input, id));
    let mut known = own.chain(&old).chain(attached);
    let first = known.clone().next();
    let Some(source) = known.find(|id| has_rule(input, id)).or(first) else {
        return;
    };
    for group in editable(input).filter(|it| selection.groups.contains(&*it.id)) {
        let is_admitted = |id: &String| access::has_rule_like(&group.rules, &rule_for(id));
        if !attached.iter().chain(coming).any(is_admitted) {
            draft.authorize(Stage::Wire, true, group, &[rule_for(source)], REASON);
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
    let (old, is_attached) = (once_admitted(input), attached(input).contains(source));
    if !is_attached {
        follow_classic(input, Some(source), selection, draft);
    }
    let is_shown = attached(input).is_empty() || old.contains(source) || is_own(input, source);
    for group in editable(input) {
        let is_backend = selection.groups.contains(group.id.as_str());
        let mut wanted = Vec::from_iter(is_backend.then(|| rule_for(source)));
        if input.vpc.cluster.marks(&group.tags) {
            let is_new =
                is_backend && !is_shown && !access::has_rule_like(&group.rules, &rule_for(source));
            let retiring = old.iter().filter(|id| *id != source && admits(group, id));
            let marked = retiring.chain(is_new.then_some(source));
            wanted.extend(marked.map(|id| mark_for(id)));
            // The mark goes again once the balancer has the group, and a preview should say so.
            if is_new && !group.rules.contains(&mark_for(source)) && !has_other_user(input, source)
            {
                draft.revoke(Stage::Trim, group, &[mark_for(source)]);
            }
        }
        draft.authorize(Stage::Wire, is_attached, group, &wanted, REASON);
    }
    let mut sources = candidates(input, &old);
    sources.retain(|id| !groups.contains(id));
    sources.insert(source.clone());
    revoke(input, &sources, draft, |group, id| {
        id == source
            && (selection.groups.contains(group)
                || selection.spared_groups.contains(group)
                || !input.vpc.is_tagged(group))
    });
}

pub(crate) fn withdraw_classic(input: PlanInput, draft: &mut Draft) {
    let old = once_admitted(input);
    let needs_mark = |id: &&String| has_other_user(input, id) && !has_sole_user(input, id);
    let unclaimed: Vec<_> = old.iter().filter(needs_mark).collect();
    for group in editable(input).filter(|group| input.vpc.cluster.marks(&group.tags)) {
        let staying = unclaimed.iter().filter(|id| admits(group, id));
        let marks: Vec<_> = staying.map(|id| mark_for(id)).collect();
        let why = "a rule stays for other load balancers, and must go with the last";
        draft.authorize(Stage::Wire, false, group, &marks, why);
    }
    revoke(input, &candidates(input, &old), draft, |_, _| false);
}

/// Takes the rules for `sources` and their marks out of every group, but where another balancer
/// needs them. Where the rule `stays`, only the mark goes.
fn revoke(
    input: PlanInput,
    sources: &BTreeSet<String>,
    draft: &mut Draft,
    stays: impl Fn(&str, &String) -> bool,
) {
    for id in sources {
        let (mark, is_own) = (mark_for(id), is_own(input, id));
        for group in editable(input).filter(|it| is_own || input.vpc.cluster.marks(&it.tags)) {
            let rule = (admits(group, id) && !stays(&group.id, id)).then(|| rule_for(id));
            let mark = group.rules.contains(&mark).then(|| mark.clone());
            let unwanted = Vec::from_iter(rule.into_iter().chain(mark));
            if !unwanted.is_empty() && !has_other_user(input, id) {
                draft.revoke(Stage::Trim, group, &unwanted);
            }
        }
    }
}
