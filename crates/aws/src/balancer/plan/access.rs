//! Steps that edit a security group's rules.

use std::collections::BTreeSet;

use ipnet::IpNet;
use kubemoor_model::{Action, Difference, services::Removal};

use super::{Draft, Stage};
use crate::api::{Rule, SecurityGroup};

pub(super) fn port_rule(protocol: &str, port: u16, source: &str, description: &str) -> Rule {
    Rule {
        protocol: protocol.to_owned(),
        ports: Some((port.into(), port.into())),
        source: source.to_owned(),
        description: description.to_owned(),
    }
}

/// Admits "fragmentation needed", on which path MTU discovery depends.
pub(super) fn mtu_rule(source: &str, description: &str) -> Rule {
    Rule {
        ports: Some((3, 4)),
        ..port_rule("icmp", 0, source, description)
    }
}

pub(super) fn has_rule_like(rules: &[Rule], rule: &Rule) -> bool {
    rules.iter().any(|other| other.equals(rule))
}

fn covers(outer: &str, inner: &str) -> bool {
    let ranges = outer.parse::<IpNet>().ok().zip(inner.parse::<IpNet>().ok());
    ranges.is_some_and(|(outer, inner)| outer.contains(&inner))
}

/// Whether `rule` admits anyone outside `sources`.
pub(super) fn exceeds(rule: &Rule, sources: &BTreeSet<String>) -> bool {
    !sources.iter().any(|source| covers(source, &rule.source))
}

fn resource(group: &SecurityGroup) -> String {
    format!("rules of security group {}", group.name)
}

impl Draft {
    /// Adds those of `wanted` that the group lacks.
    pub(super) fn authorize(
        &mut self,
        stage: Stage,
        group: &SecurityGroup,
        wanted: &[Rule],
        reason: &str,
    ) {
        let mut missing = Vec::new();
        for rule in wanted {
            if !has_rule_like(&group.rules, rule) && !has_rule_like(&missing, rule) {
                missing.push(rule.clone());
            }
        }
        if !missing.is_empty() {
            let shown = missing
                .iter()
                .filter_map(|rule| Difference::of("ingress", None, Some(rule.to_string())));
            self.step(stage, Action::Create, resource(group), reason)
                .showing(shown)
                .send([Rule::write(
                    "AuthorizeSecurityGroupIngress",
                    &group.id,
                    &missing,
                )]);
        }
    }

    /// Revokes first of all those of `unwanted` that exceed `sources`, and returns the others. One
    /// that has welcome clients too waits until the group has the rules `coming` for those.
    pub(super) fn narrow(
        &mut self,
        group: &SecurityGroup,
        unwanted: Vec<(Rule, Removal)>,
        sources: &BTreeSet<String>,
        coming: &[Rule],
    ) -> Vec<(Rule, Removal)> {
        let (urgent, rest) = unwanted.into_iter().partition(|(rule, _)| {
            let awaits =
                |new: &Rule| covers(&rule.source, &new.source) && !has_rule_like(&group.rules, new);
            exceeds(rule, sources) && !coming.iter().any(awaits)
        });
        self.revoke(Stage::Narrow, group, urgent);
        rest
    }

    pub(super) fn revoke(
        &mut self,
        stage: Stage,
        group: &SecurityGroup,
        unwanted: Vec<(Rule, Removal)>,
    ) {
        let (rules, removals): (Vec<_>, Vec<_>) = unwanted.into_iter().unzip();
        if !rules.is_empty() {
            let shown = rules
                .iter()
                .filter_map(|rule| Difference::of("ingress", Some(rule.to_string()), None));
            self.step(
                stage,
                Action::Delete,
                resource(group),
                "no load balancer needs them",
            )
            .showing(shown)
            .send([Rule::write("RevokeSecurityGroupIngress", &group.id, &rules)])
            .removals = removals;
        }
    }
}

/// A rule to revoke that `mark` shows to be the Service's.
pub(super) fn own(rule: &Rule, mark: &str) -> (Rule, Removal) {
    (
        rule.clone(),
        Removal::Part {
            what: format!("the rule for {rule}"),
            mark: mark.to_owned(),
        },
    )
}

/// A rule to revoke, unless it has users.
pub(super) fn shared(rule: &Rule, users: Vec<String>) -> Option<(Rule, Removal)> {
    let what = format!("the rule for {rule}");
    users
        .is_empty()
        .then(|| (rule.clone(), Removal::Shared { what, users }))
}
