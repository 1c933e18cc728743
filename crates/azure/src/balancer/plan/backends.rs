//! The members of backend pools, whether a pool lists addresses or machines name the pool.

use std::collections::{BTreeMap, BTreeSet};

use kubemoor_model::{
    Action, Change, Difference, ErrorClass, IpFamily, Subject, services::BackendNode,
};
use serde_json::{Value, json};

use super::{Planner, ServiceState, change};
use crate::balancer::{
    FAMILIES,
    names::pool_name,
    observe::{Observed, canonical},
    resource::member::{
        Member, MemberKind, POOL_LINKS, Place, configuration_of, member_ids, place,
    },
    resource::{Json, POOLS, RULES, referred, short_id},
    settings::Side,
    write::{Kind, Step},
};

const ADDRESSES: &str = "loadBalancerBackendAddresses";

pub(super) struct Placement {
    pub(super) steps: Vec<Step>,
    /// The load balancers that machines have yet to join.
    pub(super) awaited: BTreeSet<Side>,
    /// Why one of the writes fails, if time will not mend it.
    pub(super) trouble: Option<String>,
}

/// One of the cluster's pools whose members are ours to decide.
struct Pool<'a> {
    side: Side,
    family: IpFamily,
    id: String,
    document: &'a Value,
    /// The Service on whose behalf its load balancer is about to be deleted.
    deleted_for: Option<&'a Subject>,
}

impl Planner<'_> {
    pub(super) fn place_members(&self, states: &[ServiceState], deletions: &[Step]) -> Placement {
        let pools = self.pools(states, deletions);
        let has_backends = self
            .intent
            .nodes
            .iter()
            .any(|node| place(node, self.settings) == Place::In);
        let mut awaited = BTreeSet::new();
        let edits = self
            .cloud
            .members
            .values()
            .filter_map(|member| self.plan_member(member, &pools, has_backends, &mut awaited));
        // A set takes one write at a time, but a model that can't be written holds up no machine.
        let goes_first = |step: &Step| {
            step.kind == Kind::Member(MemberKind::Model)
                && !self.cloud.failing.contains_key(&step.id.to_lowercase())
        };
        let (models, machines): (Vec<_>, Vec<_>) = edits.partition(goes_first);
        let mut lists = BTreeMap::new();
        for pool in &pools {
            // The pools of a balancer share its ETag, so they take turns.
            if let Some(step) = self.list_addresses(pool) {
                if !self.cloud.failing.contains_key(&pool.id.to_lowercase())
                    || pool.document.property(ADDRESSES).items().is_empty()
                {
                    awaited.insert(pool.side);
                }
                lists.entry(pool.side).or_insert(step);
            }
        }
        // A pool can't have members of both types, so those of the old type go first.
        let lists = lists.into_values().collect();
        let order = if self.settings.by_address {
            [models, machines, lists]
        } else {
            [lists, models, machines]
        };
        let trouble = order.iter().flatten().find_map(|step: &Step| {
            let error = self.cloud.failing.get(&step.id.to_lowercase())?;
            matches!(error.class, ErrorClass::Invalid | ErrorClass::Denied).then(|| {
                let what = short_id(&step.id);
                format!("a backend pool lacks a change, as {what} cannot be written: {error}")
            })
        });
        Placement {
            trouble,
            steps: order
                .into_iter()
                .find(|steps| !steps.is_empty())
                .unwrap_or_default(),
            awaited,
        }
    }

    fn pools<'p>(&'p self, states: &[ServiceState], deletions: &'p [Step]) -> Vec<Pool<'p>> {
        let mut pools = Vec::new();
        for ((&side, balancer), family) in self
            .cloud
            .balancers
            .iter()
            .flat_map(|each| FAMILIES.map(|family| (each, family)))
        {
            let name = pool_name(&self.intent.cluster_name, family);
            let (Some(document), id) = (balancer.get(POOLS, &name), balancer.part_id(POOLS, &name))
            else {
                continue;
            };
            let deletion = deletions
                .iter()
                .find(|step| step.kind == Kind::Balancer(side));
            let deleted_for = deletion
                .and_then(|step| step.changes.last())
                .map(|change| &change.subject);
            let mut specs = states.iter().flat_map(|state| &state.input.spec);
            let mut staying = self
                .intent
                .services
                .values()
                .filter(|wanted| !wanted.leaving);
            let is_used = specs.any(|spec| {
                spec.side == side
                    && spec
                        .families
                        .iter()
                        .any(|family_spec| family_spec.family == family)
            }) || staying.any(|wanted| {
                let base = wanted.service.balancer_name();
                balancer
                    .named_for(RULES, &base)
                    .any(|rule| referred(rule, "backendAddressPool").eq_ignore_ascii_case(&name))
            });
            let is_preconfigured = self.settings.preconfigured.contains(&side)
                && !self.cloud.own_pools.contains(&id.to_lowercase());
            if (is_used || deleted_for.is_some()) && !is_preconfigured {
                pools.push(Pool {
                    side,
                    family,
                    id,
                    document,
                    deleted_for,
                });
            }
        }
        pools
    }

    /// The write that puts an interface, an instance or a model in the right pools.
    fn plan_member(
        &self,
        member: &Member,
        pools: &[Pool],
        has_backends: bool,
        awaited: &mut BTreeSet<Side>,
    ) -> Option<Step> {
        let (mut new, mut changes) = (member.clone(), Vec::new());
        let id = member.document["id"].text();
        let node = member
            .node
            .as_ref()
            .map(|(name, _)| Subject::Node(name.clone()));
        let mut note = |subject: &Subject, reason: &str, from: Option<&str>, to: Option<&str>| {
            let [from, to] = [from, to].map(|pool| pool.map(|id| short_id(id).to_owned()));
            let difference = Difference::of(POOL_LINKS, from, to);
            changes.push(change(
                subject.clone(),
                Action::Update,
                id,
                reason,
                Vec::from_iter(difference),
            ));
        };
        let configurations = new.configurations()?;
        for pool in pools {
            let eviction = match (
                pool.deleted_for,
                member.node.as_ref().map(|(_, place)| *place),
            ) {
                (Some(subject), _) => {
                    Some((subject.clone(), "its load balancer is about to be deleted"))
                }
                _ if self.settings.by_address => {
                    let subject = node.clone().unwrap_or_else(|| {
                        Subject::Node(member.document["name"].text().to_owned())
                    });
                    Some((subject, "pools now list addresses"))
                }
                (_, Some(Place::Out(why))) if has_backends => node.clone().map(|node| (node, why)),
                (_, Some(Place::In)) => None,
                _ => continue,
            };
            if let Some((subject, why)) = eviction {
                if !self.held.contains(&subject) && unlink(configurations, &pool.id) {
                    note(&subject, why, Some(&pool.id), None);
                }
            } else if let Some(node) = node
                .as_ref()
                .filter(|node| !self.held.contains(node) && !member.is_unfit_to_join())
                && link(configurations, pool)
            {
                note(node, "its Node is a backend", None, Some(&pool.id));
                if !self.cloud.failing.contains_key(&member.document.key())
                    || member_ids(pool.document).is_empty()
                {
                    awaited.insert(pool.side);
                }
            }
        }
        changes.first()?;
        Some(Step::new(
            Kind::Member(member.carrier),
            id.to_owned(),
            Some(&member.document),
            Some(new.document),
            changes,
            self.intent,
        ))
    }

    /// The write that gives a pool the Nodes' addresses, or none if machines name the pool instead.
    fn list_addresses(&self, pool: &Pool) -> Option<Step> {
        let by_address = self.settings.by_address;
        let address_of = |node: &BackendNode| {
            node.internal_ips
                .iter()
                .find(|ip| IpFamily::of(**ip) == pool.family)
                .map(ToString::to_string)
        };
        let (mut wanted, mut undecided) = (BTreeMap::new(), BTreeSet::new());
        for node in self.intent.nodes.iter().filter(|_| by_address) {
            match place(node, self.settings) {
                Place::In => wanted.extend(address_of(node).map(|address| (address, &*node.name))),
                Place::AsItIs(_) => drop(undecided.insert(&*node.name)),
                Place::Out(_) => {}
            }
        }
        if pool.deleted_for.is_some() || (by_address && wanted.is_empty()) {
            return None;
        }
        let (mut entries, mut changes) = (Vec::new(), Vec::<Change>::new());
        let mut note = |node: &str, reason: &str, from: Option<String>, to: Option<String>| {
            let subject = Subject::Node(node.to_owned());
            let is_free = !self.held.contains(&subject);
            changes.extend(is_free.then(|| {
                change(
                    subject,
                    Action::Update,
                    &pool.id,
                    reason,
                    Vec::from_iter(Difference::of("address", from, to)),
                )
            }));
            is_free
        };
        for entry in pool.document.property(ADDRESSES).items() {
            let (name, address) = (
                entry["name"].text(),
                canonical(entry.property("ipAddress").text()),
            );
            // Azure lists the machines that name a pool here too.
            let is_machine =
                address.is_empty() || !entry.property("networkInterfaceIPConfiguration").is_null();
            let stays = match is_machine {
                true => !by_address,
                false => {
                    wanted.remove(&address).is_some()
                        || undecided.contains(name)
                        || !note(
                            name,
                            "it is no backend at this address",
                            Some(address),
                            None,
                        )
                }
            };
            entries.extend(stays.then(|| entry.clone()));
        }
        for (address, node) in wanted {
            if note(node, "it is a backend", None, Some(address.clone())) {
                entries.retain(|entry| !entry["name"].is(node));
                entries.push(json!({"name": node, "properties": {"ipAddress": address}}));
            }
        }
        changes.first()?;
        let mut new = pool.document.clone();
        let properties = new.field("properties").fields();
        properties.insert(ADDRESSES.to_owned(), entries.into());
        match by_address {
            true => properties.insert(
                "virtualNetwork".to_owned(),
                json!({"id": self.settings.vnet}),
            ),
            false => properties.remove("virtualNetwork"),
        };
        Some(Step::new(
            Kind::Pool(pool.side),
            pool.id.clone(),
            Some(pool.document),
            Some(new),
            changes,
            self.intent,
        ))
    }
}

/// Says whether the interface had to join, and could.
fn link(configurations: &mut [Value], pool: &Pool) -> bool {
    let Some(configuration) = configuration_of(configurations, pool.family) else {
        return false;
    };
    // Azure lets a machine be behind one public and one internal load balancer.
    let balancer = |id: &str| {
        id.to_lowercase()
            .split('/')
            .nth(8)
            .map(|name| name.trim_end_matches("-internal").to_owned())
    };
    let mut links = configuration.property(POOL_LINKS).items().to_vec();
    if links
        .iter()
        .any(|link| link["id"].is(&pool.id) || balancer(link["id"].text()) != balancer(&pool.id))
    {
        return false;
    }
    links.push(json!({"id": pool.id}));
    *configuration.field("properties").field(POOL_LINKS) = links.into();
    true
}

/// Says whether the interface was in the pool.
fn unlink(configurations: &mut [Value], pool: &str) -> bool {
    let mut was_in = false;
    for configuration in configurations {
        if let Some(Value::Array(links)) = configuration
            .get_mut("properties")
            .and_then(|properties| properties.get_mut(POOL_LINKS))
        {
            was_in |= links.extract_if(.., |link| link["id"].is(pool)).count() > 0;
        }
    }
    was_in
}

pub(super) fn simulate(step: &Step, cloud: &mut Observed) {
    let body = step.body.clone().unwrap_or_default();
    if let Kind::Pool(side) = step.kind {
        if let Some(balancer) = cloud.balancers.get_mut(&side) {
            balancer.put(POOLS, body);
        }
    } else if let Some(member) = cloud.members.get_mut(&step.id.to_lowercase()) {
        member.document = body;
    }
}
