//! Adds our own latest writes to a listing of security groups, so that no plan waits to see them.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use crate::{
    api::{Request, Rule, SecurityGroup},
    unlisted::{LONGEST_LAG, Unlisted},
};

/// The longest that AWS tells its clients to wait. A group that is forgotten too early would leak.
const LONGEST_GROUP_LAG: Duration = Duration::from_secs(300);

/// What a write for a balancer has made, or `None` if it removed the thing.
#[derive(PartialEq)]
struct Outcome<T> {
    balancer: String,
    made: Option<T>,
}

pub(super) struct GroupWrites {
    /// The request that created a group, by its ID.
    groups: Unlisted<String, Outcome<Request>>,
    /// By the group's ID and the rule without its description.
    rules: Unlisted<(String, Rule), Outcome<Rule>>,
}

impl Default for GroupWrites {
    fn default() -> Self {
        Self {
            groups: Unlisted::new(LONGEST_GROUP_LAG),
            rules: Unlisted::new(LONGEST_LAG),
        }
    }
}

impl GroupWrites {
    /// Takes in a request that was accepted, and the ID of the group that it created, if any.
    pub(super) fn record(&mut self, balancer: &str, request: &Request, created: Option<String>) {
        let (balancer, group) = (balancer.to_owned(), request.value("GroupId").to_owned());
        let is_added = match (request.action, created) {
            (_, Some(id)) => {
                let made = Some(request.clone());
                return self.groups.record(id, Outcome { balancer, made });
            }
            ("DeleteSecurityGroup", _) => {
                return self.groups.record(
                    group,
                    Outcome {
                        balancer,
                        made: None,
                    },
                );
            }
            ("AuthorizeSecurityGroupIngress", _) => true,
            ("RevokeSecurityGroupIngress", _) => false,
            _ => return,
        };
        for rule in Rule::named_in(request) {
            let bare = Rule {
                description: String::new(),
                ..rule.clone()
            };
            let (balancer, made) = (balancer.clone(), is_added.then_some(rule));
            self.rules
                .record((group.clone(), bare), Outcome { balancer, made });
        }
    }

    /// Brings `listed` up to date, and returns the balancers whose writes it lacked. The read that
    /// gave it asked for the groups whose IDs it `covers`.
    pub(super) fn complete(
        &mut self,
        listed: &mut Vec<SecurityGroup>,
        covers: impl Fn(&String) -> bool,
    ) -> BTreeSet<String> {
        let by_id = std::mem::take(listed).into_iter();
        let mut by_id: HashMap<_, _> = by_id.map(|it| (it.id.clone(), it)).collect();
        let groups = (self.groups)
            .beyond(|id, it| covers(id) && by_id.contains_key(id) == it.made.is_some());
        let rules = self.rules.beyond(|(id, rule), it| {
            let mut rules = by_id.get(id).into_iter().flat_map(|group| &group.rules);
            covers(id) && rules.any(|other| other.equals(rule)) == it.made.is_some()
        });
        let mut balancers = BTreeSet::new();
        for (id, Outcome { balancer, made }) in groups.into_iter().filter(|(id, _)| covers(id)) {
            match made {
                Some(_) if by_id.contains_key(id) => {}
                Some(it) => drop(by_id.insert(id.clone(), SecurityGroup::created_by(it, id))),
                None => drop(by_id.remove(id)),
            }
            balancers.insert(balancer.clone());
        }
        for ((id, rule), Outcome { balancer, made }) in rules {
            if let Some(group) = by_id.get_mut(id) {
                group.rules.retain(|other| !other.equals(rule));
                group.rules.extend(made.clone());
                balancers.insert(balancer.clone());
            }
        }
        listed.extend(by_id.into_values());
        listed.sort_by(|a, b| a.id.cmp(&b.id));
        balancers
    }
}
