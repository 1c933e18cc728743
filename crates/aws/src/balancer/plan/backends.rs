//! Which instances get a Service's traffic, and which of their security groups must admit it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use kubemoor_model::{
    EventReason, IpFamily, Part,
    services::{BackendNode, Backends, Exclusion, Membership, ServiceStatus},
};

use super::{
    Basics, Draft, Observed, PREFIX, PlanInput, Stage, classic, list_change, node_groups,
    target_groups,
};
use crate::{
    api::{Request, elb_shapes::TargetGroup},
    balancer::observe::instance_id,
};

const INSTANCES_PER_CALL: usize = 1000;
const TARGETS_PER_CALL: usize = 100;

/// The Nodes' memberships, and what they mean for instances and security groups.
#[derive(Default)]
pub(super) struct Selection<'a> {
    pub(super) backends: Backends,
    /// The instances that are added, unless they are members, and their Nodes' names.
    pub(super) added: BTreeMap<&'a str, &'a Arc<str>>,
    /// The instances that would be added if they were running.
    pub(super) expected: Vec<String>,
    /// The instances that stay if they are members.
    kept: BTreeSet<&'a str>,
    /// The members that are only kept, which a target group takes over from the one before it.
    carried: BTreeSet<&'a str>,
    /// All groups of the instances that get traffic.
    pub(super) instance_groups: BTreeSet<&'a str>,
    /// The groups that get rules.
    pub(super) groups: BTreeSet<&'a str>,
    /// The groups that keep the rules which a backend would need.
    pub(super) spared_groups: BTreeSet<&'a str>,
}

/// Only its labels remove a Node here. It is never dropped for what a listing lacks.
pub(crate) fn membership(basics: &Basics, node: &BackendNode, seen: &Observed) -> Membership {
    let has_label = |(key, wanted): (&String, &String)| {
        (node.labels.get(key)).is_some_and(|value| wanted.is_empty() || value == wanted)
    };
    if !basics.node_labels.iter().all(has_label) {
        let why = format!("it lacks a label that {PREFIX}target-node-labels asks for");
        return Membership::Remove(why.into());
    }
    let id = match instance_id(node) {
        Some(id) if id.starts_with("i-") => id,
        _ if node.provider_id.is_none() => return Membership::UNIDENTIFIED,
        _ => return Membership::Keep("its provider ID names no EC2 instance".into()),
    };
    if seen.expected.starting.contains(id) {
        return Membership::Keep("EC2 does not list its instance as running yet".into());
    }
    Membership::Blocked(match seen.instances.get(id) {
        None => format!(
            "EC2 lists no live instance for it in {}",
            seen.vpc.cluster.vpc
        )
        .into(),
        Some(it) if !it.is_tagged => "its instance lacks the cluster's tag".into(),
        // ELB refuses a whole call for one such instance.
        Some(it) if !it.is_running => "its instance is not running".into(),
        Some(_) => return Membership::Add,
    })
}

/// With `needs_ipv6`, some target group reaches the Nodes over IPv6.
pub(super) fn select<'a>(
    input: PlanInput<'a>,
    needs_ipv6: bool,
    draft: &mut Draft,
) -> Selection<'a> {
    let (seen, nodes) = (input.seen, &input.intent.nodes);
    let lacks_ipv6 = |node: &BackendNode| {
        let instance = instance_id(node).and_then(|id| seen.instances.get(id));
        needs_ipv6 && instance.is_some_and(|it| !it.has_primary_ipv6)
    };
    let mut backends = Backends::decide(nodes, |node| match membership(input.basics, node, seen) {
        Membership::Add if lacks_ipv6(node) => {
            Membership::Blocked("its instance has no primary IPv6 address".into())
        }
        membership => membership,
    });
    let (members, by_host) = (seen.members(), instances_by_host(input));
    let (mut selection, mut served) = (Selection::default(), BTreeMap::new());
    let mut is_any_unlisted = false;
    for (node, (_, place)) in nodes.iter().zip(backends.iter_mut()) {
        let Some(id) = instance_id(node).or_else(|| by_host.get(host(&node.name)).copied()) else {
            continue;
        };
        let is_added = place.membership == Membership::Add;
        place.is_member = members.contains(id);
        if !place.membership.stays() {
            continue;
        }
        selection.kept.insert(id);
        selection.added.extend(is_added.then_some((id, &node.name)));
        if node.exclusion.is_none() && !place.is_member && seen.expected.all.contains(id) {
            selection.expected.push(id.to_owned());
        }
        match seen.instances.get(id) {
            None => is_any_unlisted = true,
            Some(it) if is_added || place.is_member && it.is_tagged => {
                served.insert((&it.groups, is_added), id);
                let is_kept = !is_added && node.exclusion != Some(Exclusion::HeldBack);
                selection
                    .carried
                    .extend((is_kept && it.is_running).then_some(id));
            }
            Some(it) => selection.spare(&it.groups),
        }
    }
    let is_any_starting = (selection.expected.iter()).any(|id| seen.expected.starting.contains(id));
    if is_any_starting && selection.added.is_empty() && !input.is_served() {
        draft.wait("EC2 does not list any Node's instance as running yet".to_owned());
    }
    if is_any_unlisted {
        // Any group may be that of a backend which the listing lacks.
        selection.spare(&seen.rule_holders);
    }
    let mut ambiguity = None;
    for ((groups, is_added), instance) in served {
        selection
            .instance_groups
            .extend(groups.iter().map(String::as_str));
        if groups.len() > 1 {
            selection.spare(groups.iter().filter(|id| input.vpc.is_tagged(id)));
        }
        match node_groups::choose(input, groups) {
            _ if input.settings.leaves_node_groups || groups.is_empty() => {}
            Some(chosen) => drop(selection.groups.insert(chosen)),
            None if !is_added => selection.spare(groups),
            None => {
                selection.spare(groups);
                let groups = groups.join(", ");
                let why = format!(
                    "instance {instance} has no security group tagged for the cluster among {groups}; tag one"
                );
                ambiguity = Some(why);
            }
        }
    }
    // One odd Node must not keep every new Service from its address.
    match ambiguity {
        Some(why) if selection.groups.is_empty() => {
            draft.blocker = Some(ServiceStatus::Refused(why.into()))
        }
        Some(why) => draft.warn(EventReason::UpdateLoadBalancerFailed, why),
        None => {}
    }
    selection.backends = backends;
    selection
}

fn host(name: &str) -> &str {
    name.split('.').next().unwrap_or_default()
}

/// The instances' IDs by the names that their Nodes may have, if some Node names no instance.
fn instances_by_host<'a>(input: PlanInput<'a>) -> HashMap<&'a str, &'a str> {
    let is_needed = (input.intent.nodes.iter()).any(|node| instance_id(node).is_none());
    let instances = input.seen.instances.by_id.iter().filter(|_| is_needed);
    let names = instances.flat_map(|(id, it)| [(&**id, &**id), (host(&it.private_name), id)]);
    names.collect()
}

/// The members of what carries traffic now follow the Nodes, whatever becomes of the rest.
pub(super) fn follow_nodes(input: PlanInput, selection: &Selection, draft: &mut Draft) {
    if input.seen.classic().is_some() {
        selection.fill_classic(input, draft);
    }
    for group in &input.seen.target_groups {
        if input.seen.is_in_use(group) {
            selection.fill_target_group(input, group, draft);
        }
    }
}

/// A Classic balancer or a target group, as something that has members.
struct Pool<'a> {
    resource: String,
    /// What its members are called.
    noun: &'static str,
    is_in_use: bool,
    /// Each member's instance and port. A Classic balancer's members have no port.
    members: BTreeSet<(&'a str, &'a str)>,
    port: &'a str,
    family: IpFamily,
    per_call: usize,
    register: Request,
    deregister: Request,
}

impl<'a> Selection<'a> {
    fn spare(&mut self, groups: impl IntoIterator<Item = &'a String>) {
        (self.spared_groups).extend(groups.into_iter().map(String::as_str));
    }

    /// Whether the target group `from` has a Node that `to` lacks, and that may not be added now.
    pub(super) fn would_lose_held_back(&self, input: PlanInput, from: &str, to: &str) -> bool {
        let has = |arn: &str, id: &str| {
            let members = input.seen.details.members.get(arn);
            members.is_some_and(|it| it.targets.iter().any(|target| target.id == id))
        };
        let held = (self.backends.iter()).filter(|(node, place)| {
            node.exclusion == Some(Exclusion::HeldBack) && place.membership.stays()
        });
        let mut ids = held.filter_map(|(node, _)| instance_id(node));
        let is_running = |id| input.seen.instances.get(id).is_some_and(|it| it.is_running);
        ids.any(|id| is_running(id) && has(from, id) && !has(to, id))
    }

    pub(super) fn fill_classic(&self, input: PlanInput, draft: &mut Draft) {
        let pool = Pool {
            resource: input.resource(),
            noun: "instances",
            is_in_use: input.seen.classic().is_some(),
            members: input.seen.classic_instances().map(|id| (id, "")).collect(),
            port: "",
            family: IpFamily::V4,
            per_call: INSTANCES_PER_CALL,
            register: classic::request(input, "RegisterInstancesWithLoadBalancer"),
            deregister: classic::request(input, "DeregisterInstancesFromLoadBalancer"),
        };
        self.fill(input, &pool, draft);
    }

    pub(super) fn fill_target_group(
        &self,
        input: PlanInput,
        group: &TargetGroup,
        draft: &mut Draft,
    ) {
        let members = input.seen.details.members.get(&group.target_group_arn);
        let targets = members.iter().flat_map(|it| &it.targets);
        let members = targets.map(|it| match &*it.port {
            "" => (&*it.id, &*group.port),
            port => (&*it.id, port),
        });
        let pool = Pool {
            resource: target_groups::resource(group),
            noun: "targets",
            is_in_use: input.seen.is_in_use(group),
            members: members.collect(),
            port: &group.port,
            family: group.family(),
            per_call: TARGETS_PER_CALL,
            register: target_groups::request("RegisterTargets", group),
            deregister: target_groups::request("DeregisterTargets", group),
        };
        self.fill(input, &pool, draft);
    }

    fn fill(&self, input: PlanInput, pool: &Pool, draft: &mut Draft) {
        let carried = self.carried.iter().filter(|_| !pool.is_in_use);
        let can_join = |id: &&&str| {
            (input.seen.instances.get(id)).is_none_or(|it| it.can_be_reached_in(pool.family))
        };
        let wanted = self
            .added
            .keys()
            .chain(carried)
            .filter(can_join)
            .map(|id| (*id, pool.port));
        let new = Vec::from_iter(wanted.filter(|it| !pool.members.contains(it)));
        let is_unwanted = |(id, port): &(&str, &str)| *port != pool.port || !self.kept.contains(id);
        let old = Vec::from_iter(pool.members.iter().copied().filter(is_unwanted));
        // A new pool is filled before it is used, and members leave before their groups' rules go.
        let stage = |late| if pool.is_in_use { late } else { Stage::Wire };
        if let Some(change) = list_change(pool.noun, &[], &shown(&new)) {
            let step = draft.update(stage(Stage::Last), pool.resource.clone(), "it lacks Nodes");
            step.showing([change])
                .send(pool.requests(&pool.register, &new));
            let names = new.iter().filter_map(|(id, _)| self.added.get(id).copied());
            (step.joining, step.write.awaits_room) = (names.cloned().collect(), !old.is_empty());
            (step.part, step.is_ready) = (Part::Backends, pool.is_in_use);
        }
        if let Some(change) = list_change(pool.noun, &shown(&old), &[]) {
            let why = format!("it has {} that are no backends", pool.noun);
            let step = draft.update(stage(Stage::Trim), pool.resource.clone(), &why);
            step.showing([change])
                .send(pool.requests(&pool.deregister, &old));
            (step.part, step.is_ready) = (Part::Backends, pool.is_in_use);
        }
    }
}

impl Pool<'_> {
    fn requests(&self, blank: &Request, members: &[(&str, &str)]) -> Vec<Request> {
        let request = |chunk: &[(&str, &str)]| {
            let (ids, ports): (Vec<&str>, Vec<&str>) = chunk.iter().copied().unzip();
            match self.port {
                "" => blank.clone().with_members("Instances", ".InstanceId", ids),
                _ => (blank.clone().with_members("Targets", ".Id", ids))
                    .with_members("Targets", ".Port", ports),
            }
        };
        members.chunks(self.per_call).map(request).collect()
    }
}

fn shown(members: &[(&str, &str)]) -> Vec<String> {
    let text = |(id, port): &(&str, &str)| format!("{id}:{port}").trim_end_matches(':').to_owned();
    members.iter().map(text).collect()
}
