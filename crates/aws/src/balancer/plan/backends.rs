//! Which instances get a Service's traffic, and which of their security groups must admit it.

use std::collections::{BTreeMap, BTreeSet};

use kubemoor_model::Standing;

use super::{Draft, PlanInput};
use crate::balancer::{
    observe::listings::{ClusterInstance, instance_id},
    spec::Spec,
    spec::annotations::selects,
};

#[derive(Default)]
pub(super) struct Backends<'a> {
    /// Those that may be added, by ID.
    pub(super) instances: BTreeMap<&'a str, &'a ClusterInstance>,
    /// Those that stay if they are there: a Node is never dropped for what a listing lacks.
    pub(super) kept: BTreeSet<&'a str>,
    /// The groups that get rules.
    pub(super) groups: BTreeSet<&'a str>,
    /// The groups that keep the rules which a backend would need.
    pub(super) spared_groups: BTreeSet<&'a str>,
}

pub(super) fn choose<'a>(input: PlanInput<'a>, spec: &Spec, draft: &mut Draft) -> Backends<'a> {
    let instances = &input.observed.instances.by_id;
    let mut backends = Backends::default();
    let (mut nameless, mut some_unlisted) = (BTreeSet::new(), false);
    let nodes = input.intent.nodes.iter();
    for node in nodes.filter(|node| node.exclusion.is_none() && selects(&spec.node_labels, node)) {
        match instance_id(node) {
            Some(id) => {
                backends.kept.insert(id);
                some_unlisted |= !instances.contains_key(id);
                backends
                    .instances
                    .extend(instances.get(id).map(|member| (id, member)));
            }
            None => nameless.extend(node.name.split('.').next()),
        }
    }
    for (id, member) in instances.iter().filter(|_| !nameless.is_empty()) {
        let host = member.private_name.split('.').next().unwrap_or_default();
        if nameless.contains(id.as_str()) || nameless.contains(host) {
            backends.kept.insert(id);
            backends
                .spared_groups
                .extend(member.groups.iter().map(String::as_str));
        }
    }
    if input.settings.leaves_node_groups {
        return backends;
    }
    // Any group may be that of a backend which the listing lacks.
    if some_unlisted || backends.instances.is_empty() && !backends.kept.is_empty() {
        backends
            .spared_groups
            .extend(input.vpc.groups.iter().map(|group| group.id.as_str()));
    }
    let kinds: BTreeMap<_, _> = backends
        .instances
        .iter()
        .map(|(id, it)| (&it.groups, *id))
        .collect();
    for (groups, instance) in kinds {
        let tagged: Vec<_> = groups.iter().filter(|id| input.vpc.is_tagged(id)).collect();
        match (&tagged[..], &groups[..]) {
            (&[only], _) | ([], [only]) => drop(backends.groups.insert(only)),
            (_, []) => {}
            _ => {
                backends
                    .spared_groups
                    .extend(groups.iter().map(String::as_str));
                draft.blocker = Some(Standing::Refused(format!(
                    "instance {instance} has {} security groups tagged for the cluster among {}; tag exactly one",
                    tagged.len(),
                    groups.join(", ")
                )));
            }
        }
    }
    backends
}
