//! The Nodes admit all traffic from one of a Classic Load Balancer's security groups.
//!
//! That rule has no description, so for a supplied group only the balancer shows that it is ours.
//! While the balancer does not, a second rule stands beside it as a mark, and the two go together.

use std::collections::BTreeSet;

use super::editable;
use crate::{
    api::{Rule, SecurityGroup},
    balancer::{
        Settings,
        names::CHANGING_RULE,
        plan::{Draft, PlanInput, Stage, access, backends::Backends, list_change, own_group},
        spec::annotations::Annotations,
        spec::{Kind, Spec},
    },
};

fn rule_for(source: &str) -> Rule {
    Rule {
        protocol: Rule::ANY_PROTOCOL.to_owned(),
        ports: None,
        source: source.to_owned(),
        description: String::new(),
    }
}

/// It admits nothing that the rule beside it does not.
fn mark_for(source: &str) -> Rule {
    access::mtu_rule(source, CHANGING_RULE)
}

/// Whether `id` is the group that was, or is about to be, made for the Service.
fn is_own(input: PlanInput, id: &str) -> bool {
    !id.starts_with("sg-") || own_group::existing(input).any(|own| own.id == id)
}

/// A rule with a description, or by which a group admits itself, is the user's.
fn admits(group: &SecurityGroup, id: &str) -> bool {
    group.id != id && group.rules.contains(&rule_for(id))
}

fn has_rule(input: PlanInput, id: &str) -> bool {
    input.vpc.groups.iter().any(|group| admits(group, id))
}

fn attached<'a>(input: PlanInput<'a>) -> &'a [String] {
    let balancer = input.vpc.classic_named(input.name);
    balancer.map_or(&[], |it| &it.security_groups)
}

/// The groups that stand in for the balancer's own.
pub(in crate::balancer::plan) fn supplied_groups(settings: &Settings, spec: &Spec) -> Vec<String> {
    match spec.groups.is_empty() {
        true => settings.common_group.iter().cloned().collect(),
        false => spec.groups.clone(),
    }
}

/// The group that the Nodes admit: the first that is tagged for the cluster, or else the first.
/// Upstream's pick between those two varies, so one that is admitted already is kept.
fn admitted<'a>(input: PlanInput, groups: &'a [String]) -> Option<&'a String> {
    let first = groups.first()?;
    let tagged = groups
        .iter()
        .find(|id| is_own(input, id) || input.vpc.is_tagged(id));
    tagged
        .filter(|id| has_rule(input, id) || !has_rule(input, first))
        .or(Some(first))
}

/// The supplied groups that the Nodes may admit for the balancer as it is, whatever is asked now.
fn once_admitted(input: PlanInput) -> Vec<String> {
    let (annotations, attached) = (Annotations(input.service), attached(input));
    if attached.iter().any(|id| is_own(input, id)) {
        return Vec::new();
    }
    let (mut asked, extras) = (
        annotations.list("security-groups"),
        annotations.list("extra-security-groups"),
    );
    if asked.is_empty() {
        asked.extend(input.settings.common_group.clone());
    }
    asked.extend(extras.iter().cloned());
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
    let marks =
        rules.filter(|rule| rule.description == CHANGING_RULE && rule.source.starts_with("sg-"));
    (marks.map(|rule| rule.source.clone()))
        .chain(own_group::existing(input).map(|group| group.id.clone()))
        .chain(admitted.iter().cloned())
        .collect()
}

/// The other balancers, present or coming, that have this group.
fn users(input: PlanInput, id: &String) -> Vec<String> {
    let departing = input.departing();
    let present = input
        .vpc
        .classic
        .iter()
        .filter(|it| it.security_groups.contains(id));
    let present = present.map(|it| it.load_balancer_name.clone());
    let coming = input.other_specs().into_iter().filter(|(_, spec)| {
        matches!(&spec.kind, Kind::Classic(classic)
            if classic.extra_groups.contains(id) || supplied_groups(input.settings, spec).contains(id))
    });
    present
        .chain(coming.map(|(name, _)| name))
        .filter(|name| !departing.contains(name))
        .collect()
}

/// Whether another Service's balancer has just this group, and so will show whose its rule is.
fn has_sole_user(input: PlanInput, id: &String) -> bool {
    let only = std::slice::from_ref(id);
    input.other_specs().iter().any(|(name, spec)| {
        let balancer = input.vpc.classic_named(name);
        supplied_groups(input.settings, spec) == only
            && balancer.is_some_and(|it| *it.security_groups == *only)
    })
}

pub(in crate::balancer::plan) fn admit_classic(
    input: PlanInput,
    groups: &[String],
    backends: &Backends,
    draft: &mut Draft,
) {
    let Some(source) = admitted(input, groups) else {
        return;
    };
    let old = once_admitted(input);
    let is_shown = attached(input).is_empty() || old.contains(source) || is_own(input, source);
    for group in editable(input) {
        let is_backend = backends.groups.contains(group.id.as_str());
        let mut wanted = Vec::from_iter(is_backend.then(|| rule_for(source)));
        if input.vpc.cluster.marks(&group.tags) {
            let is_new =
                is_backend && !is_shown && !access::has_rule_like(&group.rules, &rule_for(source));
            let retiring = old.iter().filter(|id| *id != source && admits(group, id));
            wanted.extend(
                retiring
                    .chain(is_new.then_some(source))
                    .map(|id| mark_for(id)),
            );
            // The mark goes again once the balancer has the group, and a preview should say so.
            if is_new && !group.rules.contains(&mark_for(source)) {
                let mark = access::shared(&mark_for(source), users(input, source));
                draft.revoke(Stage::Trim, group, Vec::from_iter(mark));
            }
        }
        draft.authorize(
            Stage::Wire,
            group,
            &wanted,
            "the load balancer must reach the Nodes",
        );
    }
    let mut sources = candidates(input, &old);
    sources.retain(|id| !groups.contains(id));
    sources.insert(source.clone());
    revoke(input, &sources, draft, |group, id| {
        id == source
            && (backends.groups.contains(group)
                || backends.spared_groups.contains(group)
                || !input.vpc.is_tagged(group))
    });
}

pub(in crate::balancer::plan) fn withdraw_classic(input: PlanInput, draft: &mut Draft) {
    let old = once_admitted(input);
    let is_left_to_none = |id: &&String| !users(input, id).is_empty() && !has_sole_user(input, id);
    let orphans: Vec<_> = old.iter().filter(is_left_to_none).collect();
    for group in editable(input).filter(|group| input.vpc.cluster.marks(&group.tags)) {
        let staying = orphans.iter().filter(|id| admits(group, id));
        let marks: Vec<_> = staying.map(|id| mark_for(id)).collect();
        let reason = "a rule stays for other load balancers, and must go with the last";
        draft.authorize(Stage::Wire, group, &marks, reason);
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
        let groups = editable(input).filter(|it| is_own || input.vpc.cluster.marks(&it.tags));
        for group in groups {
            let rule = (admits(group, id) && !stays(&group.id, id)).then(|| rule_for(id));
            let mark = group.rules.contains(&mark).then(|| mark.clone());
            let unwanted = rule.iter().chain(&mark);
            let unwanted = unwanted.filter_map(|rule| access::shared(rule, users(input, id)));
            draft.revoke(Stage::Trim, group, unwanted.collect());
        }
    }
}
