//! Gathers what is named for a balancer that no Service has, by that balancer's name.

use std::collections::{BTreeMap, BTreeSet};

use kubemoor_model::services::Leftover;

use crate::{
    api::{
        Rule, SecurityGroup,
        elb_shapes::{Target, TargetGroup},
    },
    balancer::{
        Intent,
        names::{self, CHANGING_RULE, HEALTH_RULE, MTU_RULE, SUPPLIED_RULE, client_rule_owner},
        observe::{Instances, VpcSnapshot, is_made_for_network, own_security_groups},
    },
};

const RULE: &str = "security group rule";

/// All that one departed Service has.
#[derive(Default)]
pub(super) struct Remains<'a> {
    /// Each resource's kind and name.
    pub(super) things: Vec<(&'static str, String)>,
    /// `NAMESPACE/NAME`, if its security group says.
    pub(super) qualified_name: Option<&'a str>,
    /// The instances and addresses that it leads to.
    pub(super) members: BTreeSet<String>,
    /// Its rules, with the groups that hold them.
    pub(super) rules: Vec<(&'a SecurityGroup, &'a Rule)>,
    pub(super) network_groups: Vec<String>,
    pub(super) target_groups: Vec<String>,
    /// Its security group is tagged for another cluster.
    pub(super) is_anothers: bool,
    /// Why it can't be proven ours, wherever it leads.
    pub(super) doubt: Option<&'static str>,
}

pub(super) struct Search<'a> {
    pub(super) intent: &'a Intent,
    vpc: &'a VpcSnapshot,
    pub(super) instances: &'a Instances,
    /// The instances of our Nodes.
    pub(super) nodes: BTreeSet<&'a str>,
    pub(super) node_groups: BTreeSet<String>,
    present: BTreeSet<String>,
    pub(super) found: BTreeMap<String, Remains<'a>>,
}

fn rule_name(group: &SecurityGroup, rule: &Rule) -> String {
    format!("{rule} in {}", group.id)
}

impl<'a> Search<'a> {
    /// Finds all but the target groups, whose members take a call each.
    pub(super) fn new(intent: &'a Intent, vpc: &'a VpcSnapshot, instances: &'a Instances) -> Self {
        let mut search = Self {
            intent,
            vpc,
            instances,
            nodes: instances.of_our_nodes(intent).map(|(id, _)| id).collect(),
            node_groups: instances.node_groups(intent),
            present: names::balancers(intent),
            found: BTreeMap::new(),
        };
        search.add_balancers();
        let own = intent
            .services
            .values()
            .flat_map(|it| own_security_groups(&it.service, intent, vpc));
        let own = BTreeSet::from_iter(own);
        for group in vpc.groups.all() {
            if !own.contains(&group.id) {
                search.add_security_group(group);
            }
            group
                .rules
                .iter()
                .for_each(|rule| search.add_rule(group, rule));
        }
        search
    }

    pub(super) fn is_departed(&self, name: &str) -> bool {
        names::is_balancer_name(name) && !self.present.contains(name)
    }

    fn add(&mut self, owner: &str, kind: &'static str, name: String) -> &mut Remains<'a> {
        let remains = self.found.entry(owner.to_owned()).or_default();
        remains.things.push((kind, name));
        remains
    }

    fn add_balancers(&mut self) {
        let vpc = self.vpc;
        for it in vpc
            .balancers()
            .filter(|it| it.subnets.iter().any(|id| vpc.subnet(id).is_some()))
        {
            if self.is_departed(it.name) {
                let kind = if it.is_network {
                    "Network Load Balancer"
                } else {
                    "Classic Load Balancer"
                };
                let members = vpc
                    .classic_named(it.name)
                    .into_iter()
                    .flat_map(|it| it.instances.iter());
                (self.add(it.name, kind, it.name.to_owned()).members)
                    .extend(members.map(|it| it.instance_id.clone()));
            }
        }
    }

    fn add_security_group(&mut self, group: &'a SecurityGroup) {
        let (vpc, name) = (self.vpc, format!("{} ({})", group.name, group.id));
        let mut users = vpc.balancers_in(&group.id).map(|it| it.name);
        if let Some(owner) = group.name.strip_prefix(names::CLASSIC_GROUP_PREFIX) {
            if self.is_departed(owner) && users.all(|user| user == owner) {
                let remains = self.add(owner, "security group", name);
                let service = group
                    .description
                    .strip_suffix(')')
                    .and_then(|it| it.rsplit_once('('));
                remains.qualified_name = service.map(|(_, it)| it).filter(|it| it.contains('/'));
                remains.is_anothers = vpc.cluster.other_owner(&group.tags).is_some();
                remains.doubt = remains.doubt.or(vpc
                    .classic_denied
                    .as_ref()
                    .map(|_| "Classic Load Balancers may not be listed"));
            }
        } else if is_made_for_network(group, vpc) {
            let owner = match (users.next(), users.next()) {
                (None, _) => names::stand_in(&group.id),
                (Some(user), None) if self.is_departed(user) => user.to_owned(),
                _ => return,
            };
            self.add(&owner, "security group", name)
                .network_groups
                .push(group.id.clone());
        }
    }

    fn add_rule(&mut self, group: &'a SecurityGroup, rule: &'a Rule) {
        let Some(owner) = self
            .sole_user(group, rule)
            .filter(|it| self.is_departed(it))
        else {
            return;
        };
        let is_blind = self.vpc.network_denied.is_some() && !rule.source.starts_with("sg-");
        let remains = self.add(&owner, RULE, rule_name(group, rule));
        remains.rules.push((group, rule));
        remains.doubt = remains
            .doubt
            .or(is_blind.then_some("Network Load Balancers may not be listed"));
    }

    /// The balancer that `rule` was made for, unless another has a use for it.
    fn sole_user(&self, group: &SecurityGroup, rule: &Rule) -> Option<String> {
        let (vpc, text) = (self.vpc, rule.description.as_str());
        if let Some(owner) = client_rule_owner(rule) {
            return Some(owner.to_owned());
        }
        if let Some(owner) = text.strip_prefix(HEALTH_RULE) {
            return vpc
                .probers(rule)
                .all(|it| it == owner)
                .then(|| owner.to_owned());
        }
        let beside = || group.rules.iter().filter(|it| it.source == rule.source);
        let is_shared = match text {
            MTU_RULE => beside().all(|it| client_rule_owner(it).is_none()),
            _ => text == CHANGING_RULE,
        };
        let owner = match text.strip_prefix(SUPPLIED_RULE) {
            Some(owner) => owner.to_owned(),
            None if is_shared && self.node_groups.contains(&group.id) => names::stand_in(&group.id),
            None if *rule == Rule::all_traffic(&rule.source) => vpc
                .group(&rule.source)?
                .name
                .strip_prefix(names::CLASSIC_GROUP_PREFIX)?
                .to_owned(),
            None => return None,
        };
        let mut users = vpc.balancers_in(&rule.source).filter(|it| !it.is_network);
        users.all(|it| it.name == owner).then_some(owner)
    }

    pub(super) fn add_target_group(&mut self, group: &TargetGroup, targets: Vec<Target>) {
        let (name, port) = (
            &group.target_group_name,
            group.port.parse().unwrap_or_default(),
        );
        let is_for_clients =
            |(_, rule): &(_, &Rule)| rule.is_for_port(port) && client_rule_owner(rule).is_some();
        let by_rule = self
            .found
            .iter()
            .find(|(_, it)| it.rules.iter().any(is_for_clients));
        // A rule ties an unused group to a balancer only if both are on our Nodes.
        let has_node = targets.iter().any(|it| self.nodes.contains(&*it.id));
        let by_rule = by_rule
            .filter(|_| has_node)
            .map(|(owner, _)| owner.as_str());
        let traced = self.vpc.user_of(group).or(by_rule).map(str::to_owned);
        let owner = traced
            .clone()
            .unwrap_or_else(|| names::stand_in(&group.target_group_arn));
        let remains = self.found.entry(owner).or_default();
        remains.members.extend(targets.into_iter().map(|it| it.id));
        if name.starts_with("k8s-") {
            remains.things.push(("target group", name.clone()));
            remains.target_groups.push(group.target_group_arn.clone());
        }
        if traced.is_none() && !name.starts_with(names::OLD_TARGET_GROUP_PREFIX) {
            remains.doubt = Some(
                "no load balancer uses it, but the AWS Load Balancer Controller gives such names too",
            );
        }
    }

    /// The rules that upstream may have made for a supplied group which nothing seems to have now.
    pub(super) fn unmarked_rules(&self) -> Vec<Leftover> {
        let (vpc, mut leftovers) = (self.vpc, Vec::new());
        for group in self.node_groups.iter().filter_map(|id| vpc.group(id)) {
            let is_plain = |it: &&Rule| **it == Rule::all_traffic(&it.source);
            for rule in group.rules.iter().filter(is_plain) {
                let is_idle = vpc.group(&rule.source).is_some_and(|source| {
                    !source.name.starts_with(names::CLASSIC_GROUP_PREFIX)
                        && self.instances.in_group(&source.id).is_empty()
                        && vpc.balancers_in(&source.id).next().is_none()
                });
                let is_marked = group
                    .rules
                    .iter()
                    .any(|it| it.description == CHANGING_RULE && it.source == rule.source);
                leftovers.extend((is_idle && !is_marked && vpc.classic_denied.is_none()).then(|| Leftover {
                    kind: RULE,
                    name: rule_name(group, rule),
                    service: format!("a Service that named {}", rule.source),
                    evidence: "no load balancer or instance has that group, but the rule has no description and may be an operator's".into(),
                    departed: None,
                }));
            }
        }
        leftovers
    }
}
