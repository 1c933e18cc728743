//! The members of backend pools, whether a pool lists addresses or machines name the pool.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kubemoor_model::{
    Action, ErrorClass, IpFamily, Subject,
    services::{BackendNode, Backends, Membership, Scheme},
};
use serde_json::{Value, json};

use super::{Planner, ServiceState, Step, change, published, stage::step, with_field};
use crate::balancer::{
    FAMILIES,
    names::pool_name,
    resource::{
        Balancer, Json, Member, MemberKind, POOL_ADDRESSES, POOL_LINKS, POOLS, ResourceId,
        last_segment, listed_address, listed_addresses, member_ids, short_id,
    },
    write::{Kind, Write},
};

/// The Node that each interface, instance or model is written for, and what is done about it.
type Places<'a> = BTreeMap<&'a ResourceId, (&'a BackendNode, &'a Membership)>;

/// One of the cluster's pools that is in use, or about to go.
pub(super) struct Pool {
    pub(super) scheme: Scheme,
    pub(super) family: IpFamily,
    id: String,
    /// What is written for each Node.
    decided: Backends,
    /// The same for reports, where a Node whose write Azure refuses counts as blocked.
    pub(super) backends: Arc<Backends>,
    /// Nodes have yet to join it.
    pub(super) is_filling: bool,
    /// A write that Azure refuses, if no blocked Node tells of it.
    pub(super) failure: Option<String>,
    /// Whether its members may be written in this stage.
    pub(super) is_writable: bool,
    /// The Service on whose behalf its load balancer is about to be deleted.
    deleted_for: Option<Subject>,
}

impl Planner<'_> {
    pub(super) fn pools(&self, states: &[ServiceState], balancer_steps: &[Step]) -> Vec<Pool> {
        let (mut used, mut live) = (BTreeSet::new(), BTreeSet::new());
        for wanted in self.intent.services.values().filter(|it| !it.leaving) {
            for rule in self.cloud.forwardings(&wanted.service.balancer_name()) {
                used.insert((rule.scheme, rule.family));
                if published(&wanted.service).any(|address| Some(address) == rule.address) {
                    live.insert((rule.scheme, rule.family));
                }
            }
        }
        for spec in states.iter().filter_map(|state| state.input.spec) {
            used.extend(spec.families.iter().map(|it| (spec.scheme, it.family)));
        }
        // A change of members moves a balancer's ETag, and a machine can join all new pools in one
        // write. So a pool that carries no traffic yet waits for the balancers' writes.
        let is_quiet = balancer_steps.iter().all(|step| step.write.body.is_none())
            && !self
                .cloud
                .balancers
                .values()
                .any(Balancer::is_being_written);
        let mut pools = Vec::new();
        for balancer in self.cloud.balancers.values() {
            let is_deletion = |it: &&Step| it.write.id == balancer.id && it.write.body.is_none();
            let deletion =
                (balancer_steps.iter().find(is_deletion)).and_then(|it| it.changes.last());
            for family in FAMILIES {
                let key = (balancer.scheme, family);
                if (used.contains(&key) || deletion.is_some())
                    && let Some(mut pool) = self.pool(balancer, family)
                {
                    pool.is_writable &= is_quiet || live.contains(&key);
                    pool.deleted_for = deletion.map(|change| change.subject.clone());
                    pools.push(pool);
                }
            }
        }
        pools
    }

    /// Notes who is a member of a pool, and who can't become one.
    fn pool(&self, balancer: &Balancer, family: IpFamily) -> Option<Pool> {
        let name = pool_name(&self.intent.cluster_name, family);
        let (document, id) = (balancer.get(POOLS, &name)?, balancer.part_id(POOLS, &name));
        let (key, ids) = (ResourceId::new(&id), member_ids(document));
        let listed = BTreeSet::from_iter(listed_addresses(document).map(|(_, ip)| ip));
        let is_writable = !self.settings.preconfigured.contains(&balancer.scheme)
            || self.cloud.own_pools.contains(&key);
        let mut decided = Backends::clone(self.backends);
        for (node, place) in decided.iter_mut() {
            let machine = self.cloud.machine_of(node).map(|it| &it.member);
            let member = machine.and_then(|id| self.cloud.members.get(id));
            place.is_member = match member {
                Some(member) => member.pools().contains(&key),
                None => machine.is_some_and(|id| ids.contains(id)),
            } || (node.internal_ips.iter())
                .any(|ip| listed.contains(&ip.to_string()));
            let obstacle = match member {
                _ if !is_writable => Some(Membership::Keep("the pool is preconfigured".into())),
                _ if place.is_member || place.membership != Membership::Add => None,
                _ if self.settings.by_address => (address_of(node, family).is_none()).then(|| {
                    Membership::Blocked("it has no InternalIP of the pool's family".into())
                }),
                Some(member) => member.joinable(&id, family).err(),
                None => Some(Membership::Keep("its machine was not found".into())),
            };
            if let Some(obstacle) = obstacle {
                place.membership = obstacle;
            }
        }
        let (backends, is_filling, failure) = self.with_failures(&decided, &key);
        Some(Pool {
            scheme: balancer.scheme,
            family,
            id,
            decided,
            backends: Arc::new(backends),
            is_filling,
            failure,
            is_writable,
            deleted_for: None,
        })
    }

    /// Gives a pool's `backends`, `is_filling` and `failure`, from how the last writes ended.
    fn with_failures(
        &self,
        decided: &Backends,
        pool: &ResourceId,
    ) -> (Backends, bool, Option<String>) {
        let (mut backends, mut is_filling) = (decided.clone(), false);
        let has_members = decided.members().next().is_some();
        let refusals = (self.cloud.failing.iter())
            .filter(|(_, error)| matches!(error.class, ErrorClass::Invalid | ErrorClass::Denied))
            .map(|(id, error)| {
                let spelled = (self.cloud.members.get(id)).map_or(&**id, |it| it.document.id());
                let name = short_id(spelled);
                (id, format!("{name} cannot be written: {error}"))
            });
        let mut refusals = BTreeMap::from_iter(refusals);
        let mut is_blocked = false;
        for (node, place) in backends.iter_mut() {
            if place.membership == Membership::Add && !place.is_member {
                let machine = self
                    .cloud
                    .machine_of(node)
                    .filter(|_| !self.settings.by_address);
                let id = machine.map_or(pool, |machine| &machine.member);
                match refusals.get(id) {
                    Some(why) => {
                        (place.membership, is_blocked) =
                            (Membership::Blocked(why.clone().into()), true)
                    }
                    None => is_filling |= !(has_members && self.cloud.failing.contains_key(id)),
                }
            }
        }
        refusals
            .retain(|id, _| !is_blocked && (*id == pool || self.cloud.members.contains_key(id)));
        let failure = (refusals.values().next())
            .map(|why| format!("A backend pool lacks a change, as {why}"));
        (backends, is_filling, failure)
    }

    pub(super) fn plan_backends(&self, pools: &[Pool]) -> Vec<Step> {
        let writable = pools.iter().filter(|pool| pool.is_writable);
        let pools = Vec::from_iter(writable.map(|pool| (pool, self.places(pool))));
        let members = self.cloud.members.values();
        let mut machines = Vec::from_iter(members.filter_map(|it| self.plan_member(it, &pools)));
        // A set takes one write at a time, but a model that can't be written holds up no instance.
        let is_model = |it: &&Step| it.write.kind == Kind::Member(MemberKind::Model);
        let sets = machines.iter().filter(is_model).map(|it| it.write.key());
        let sets = BTreeSet::from_iter(sets.filter(|id| !self.cloud.failing.contains_key(id)));
        machines.retain(|step| is_model(&step) || !sets.contains(&step.write.key().owner()));
        // The pools of a balancer share its ETag, so they take turns.
        let mut lists = Vec::from_iter(pools.iter().filter_map(|(it, _)| self.list_addresses(it)));
        lists.dedup_by_key(|step| step.write.key().owner());
        // A pool can't have members of both types, so those of the old type go first.
        let (old_type, new_type) = match self.settings.by_address {
            true => (machines, lists),
            false => (lists, machines),
        };
        if old_type.is_empty() {
            new_type
        } else {
            old_type
        }
    }

    fn places<'p>(&'p self, pool: &'p Pool) -> Places<'p> {
        const GONE: &Membership = &Membership::Remove(Cow::Borrowed("its Node is gone"));
        let present = (pool.decided.iter()).map(|(node, place)| (node, &place.membership));
        let has_backends = (pool.decided.iter()).any(|(_, it)| it.membership == Membership::Add);
        let mut places = Places::new();
        for (node, membership) in present.chain(self.cloud.departed.iter().map(|it| (it, GONE))) {
            // Excluding every Node must not empty a pool.
            let machine =
                (self.cloud.machine_of(node)).filter(|_| has_backends || membership.stays());
            let Some(machine) = machine else { continue };
            places.entry(&machine.member).or_insert((node, membership));
            if let (Membership::Add, Some(set)) = (membership, &machine.set) {
                places.insert(set, (node, membership));
            }
        }
        places
    }

    /// The write that puts an interface, an instance or a model in the right pools.
    fn plan_member(&self, member: &Member, pools: &[(&Pool, Places)]) -> Option<Step> {
        let (mut new, mut changes, old) = (member.clone(), Vec::new(), &member.document);
        for (pool, places) in pools {
            let place = places.get(&old.key());
            let node = Subject::Node(place.map_or(old.name(), |(node, _)| &node.name).into());
            let (subject, joins, why) = match (&pool.deleted_for, place.map(|(_, it)| *it)) {
                (Some(service), _) => (service, false, "its load balancer is about to be deleted"),
                _ if self.settings.by_address => (&node, false, "pools now list addresses"),
                (_, Some(Membership::Remove(why))) => (&node, false, &**why),
                (_, Some(Membership::Add)) => (&node, true, "its Node is a backend"),
                _ => continue,
            };
            let (from, to) = match joins {
                _ if self.held.contains(subject) => continue,
                true if new.link(&pool.id, pool.family).is_some() => {
                    (None, Some(short_id(&pool.id)))
                }
                false if new.unlink(&pool.id) => (Some(short_id(&pool.id)), None),
                _ => continue,
            };
            let change = change(subject, Action::Update, old.id(), why);
            changes.push(with_field(change, POOL_LINKS, from, to));
        }
        let kind = Kind::Member(member.kind);
        step(
            Write::new(kind, old.id(), Some(old), Some(new.document)),
            changes,
        )
    }

    /// The write that gives a pool the Nodes' addresses, or none if machines name the pool instead.
    fn list_addresses(&self, pool: &Pool) -> Option<Step> {
        let by_address = self.settings.by_address;
        let old = (self.cloud.balancer(pool.scheme)?).get(POOLS, last_segment(&pool.id))?;
        let (mut wanted, mut kept) = (BTreeMap::new(), BTreeSet::new());
        for (node, place) in pool.decided.iter().filter(|_| by_address) {
            if place.membership == Membership::Add {
                wanted.extend(address_of(node, pool.family).map(|address| (address, &*node.name)));
            } else if place.membership.stays() {
                kept.insert(node.name.to_string());
                kept.extend(node.internal_ips.iter().map(ToString::to_string));
            }
        }
        if pool.deleted_for.is_some() || (by_address && wanted.is_empty()) {
            return None;
        }
        let mut changes = Vec::new();
        let mut may_change = |node: &str, reason, from: Option<&str>, to: Option<&str>| {
            let change = change(
                &Subject::Node(node.into()),
                Action::Update,
                &pool.id,
                reason,
            );
            let is_free = !self.held.contains(&change.subject);
            changes.extend(is_free.then(|| with_field(change, "address", from, to)));
            is_free
        };
        let mut entries = old.property(POOL_ADDRESSES).items().to_vec();
        entries.retain(|entry| {
            listed_address(entry).map_or(!by_address, |address| {
                let why = "it is no backend at this address";
                wanted.remove(&address).is_some()
                    || kept.contains(entry.name())
                    || kept.contains(&address)
                    || !may_change(entry.name(), why, Some(&address), None)
            })
        });
        for (address, node) in wanted {
            if may_change(node, "it is a backend", None, Some(&address)) {
                entries.retain(|entry| !entry["name"].is(node));
                entries.push(json!({"name": node, "properties": {"ipAddress": address}}));
            }
        }
        let mut new = old.clone();
        let network = by_address.then(|| json!({"id": self.settings.vnet}));
        *new.field("properties").field(POOL_ADDRESSES) = entries.into();
        *new.field("properties").field("virtualNetwork") = Value::from(network);
        step(
            Write::new(Kind::Pool, &pool.id, Some(old), Some(new)),
            changes,
        )
    }
}

fn address_of(node: &BackendNode, family: IpFamily) -> Option<String> {
    let mut addresses = node.internal_ips.iter();
    (addresses.find(|ip| IpFamily::of(**ip) == family)).map(ToString::to_string)
}
