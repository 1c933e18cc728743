//! The entries of the security group's next document, kept within Azure's limits.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::Desired;
use crate::balancer::resource::{Room, SecurityRule};

/// A rule's name, and one of its destinations.
pub(super) type Entry<'e> = (&'e str, &'e str);

struct DraftRule {
    sources: usize,
    destinations: BTreeSet<String>,
    denies: bool,
    is_new: bool,
    /// Its source is a service tag that no rule has yet, which Azure may not know.
    tries_a_tag: bool,
}

pub(super) struct Draft {
    rules: BTreeMap<String, DraftRule>,
    used: Room,
}

impl Draft {
    /// Starts from the rules that were read. The other desired ones have no entry yet.
    pub(super) fn new(present: &[SecurityRule], desired: &Desired) -> Self {
        let known_tags = BTreeSet::from_iter(present.iter().filter_map(SecurityRule::service_tag));
        let drafted = |rule: &SecurityRule, is_new: bool| DraftRule {
            sources: rule.sources().count(),
            destinations: if is_new {
                BTreeSet::new()
            } else {
                rule.destinations.clone()
            },
            denies: !rule.allows,
            is_new,
            tries_a_tag: rule
                .service_tag()
                .is_some_and(|tag| !known_tags.contains(tag)),
        };
        let mut rules = BTreeMap::from_iter(
            present
                .iter()
                .map(|it| (it.name.to_owned(), drafted(it, false))),
        );
        let used = rules
            .values()
            .map(DraftRule::room)
            .fold(Room::default(), |all, each| all + each);
        for (name, rule) in &desired.rules {
            let new = || {
                drafted(
                    &SecurityRule::new(&json!({"properties": rule.properties})),
                    true,
                )
            };
            rules.entry(name.clone()).or_insert_with(new);
        }
        Self { rules, used }
    }

    pub(super) fn denies(&self, rule: &str) -> bool {
        self.rules.get(rule).is_some_and(|it| it.denies)
    }

    pub(super) fn is_new(&self, rule: &str) -> bool {
        self.rules.get(rule).is_some_and(|it| it.is_new)
    }

    pub(super) fn tries_a_tag(&self, rule: &str) -> bool {
        self.rules.get(rule).is_some_and(|it| it.tries_a_tag)
    }

    pub(super) fn has(&self, (rule, address): Entry) -> bool {
        self.rules
            .get(rule)
            .is_some_and(|it| it.destinations.contains(address))
    }

    pub(super) fn destinations(&self, rule: &str) -> BTreeSet<String> {
        self.rules
            .get(rule)
            .map(|it| it.destinations.clone())
            .unwrap_or_default()
    }

    /// Makes all these edits or, if the group would then be over a limit, none.
    pub(super) fn try_edit(&mut self, removed: &[Entry], added: &[Entry]) -> bool {
        let edits =
            (removed.iter().map(|it| (*it, false))).chain(added.iter().map(|it| (*it, true)));
        let before = self.used;
        let made = Vec::from_iter(edits.filter(|(entry, is_in)| self.set(*entry, *is_in)));
        let fits = !self.used.outgrows(before);
        for (entry, is_in) in made.into_iter().filter(|_| !fits) {
            self.set(entry, !is_in);
        }
        fits
    }

    /// Says whether that changed anything.
    fn set(&mut self, (rule, address): Entry, is_in: bool) -> bool {
        let Some(rule) = self.rules.get_mut(rule) else {
            return false;
        };
        let before = rule.room();
        let is_changed = match is_in {
            true => rule.destinations.insert(address.to_owned()),
            false => rule.destinations.remove(address),
        };
        self.used = self.used + rule.room() - before;
        is_changed
    }
}

impl DraftRule {
    fn room(&self) -> Room {
        let rules = self.destinations.len().min(1);
        Room {
            rules,
            sources: self.sources * rules,
            destinations: self.destinations.len(),
        }
    }
}
