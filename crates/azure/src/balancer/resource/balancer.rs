//! A load balancer and its parts.

use std::collections::{BTreeMap, BTreeSet};

use kubemoor_model::services::{Scheme, Service};
use serde_json::Value;

use super::{Json, Progress, last_segment, progress};
use crate::balancer::names;

pub(crate) const FRONTENDS: &str = "frontendIPConfigurations";
pub(crate) const POOLS: &str = "backendAddressPools";
pub(crate) const RULES: &str = "loadBalancingRules";
pub(crate) const PROBES: &str = "probes";
const NAT_RULES: &str = "inboundNatRules";
const NAT_POOLS: &str = "inboundNatPools";
const OUTBOUND_RULES: &str = "outboundRules";
pub(crate) const BALANCER_PARTS: [&str; 7] = [
    FRONTENDS,
    POOLS,
    RULES,
    PROBES,
    NAT_RULES,
    NAT_POOLS,
    OUTBOUND_RULES,
];

/// The kinds of parts that refer to others, in the order in which they are searched.
const REFERRERS: [&str; 5] = [RULES, NAT_RULES, NAT_POOLS, OUTBOUND_RULES, FRONTENDS];
/// Each kind of part that a rule refers to, with the property that names a single one.
const REFERRED: [(&str, &str); 3] = [
    (FRONTENDS, "frontendIPConfiguration"),
    (POOLS, "backendAddressPool"),
    (PROBES, "probe"),
];
/// Stands for a kind where a frontend refers to its public IP, or to its private address.
const ADDRESSES: &str = "addresses";

/// The kind and name of what is referred to, and the referring part's place in [`REFERRERS`] and name.
type Reference = (&'static str, String, usize, String);

fn references(kind: &str, part: &Value) -> Vec<Reference> {
    let Some(rank) = REFERRERS.iter().position(|it| *it == kind) else {
        return Vec::new();
    };
    let mut targets = Vec::new();
    if kind == FRONTENDS {
        targets.push((
            ADDRESSES,
            part.property("publicIPAddress").id().to_lowercase(),
        ));
        targets.extend(part.address("privateIPAddress").map(|it| (ADDRESSES, it)));
    } else {
        for (several, one) in REFERRED {
            let links = (part.property(several).items().iter()).chain([part.property(one)]);
            targets.extend(links.map(|it| (several, last_segment(it.id()).to_lowercase())));
        }
    }
    targets.retain(|(_, name)| !name.is_empty());
    let reference = |(to, name)| (to, name, rank, part.name().to_lowercase());
    targets.into_iter().map(reference).collect()
}

/// A load balancer, with its parts indexed by lower-case name.
#[derive(Clone)]
pub(crate) struct Balancer {
    pub(crate) id: String,
    pub(crate) scheme: Scheme,
    /// The document without the parts.
    pub(crate) shell: Value,
    /// Each part has its place in the list, so that the order survives.
    parts: BTreeMap<&'static str, BTreeMap<String, (usize, Value)>>,
    references: BTreeSet<Reference>,
    next_place: usize,
}

impl Balancer {
    pub(crate) fn new(id: &str, scheme: Scheme, mut shell: Value) -> Self {
        let lists = BALANCER_PARTS.map(|kind| (kind, shell.properties().remove(kind)));
        let mut balancer = Self {
            id: id.to_owned(),
            scheme,
            shell,
            parts: BTreeMap::new(),
            references: BTreeSet::new(),
            next_place: 0,
        };
        for (kind, list) in lists {
            if let Some(Value::Array(parts)) = list {
                parts.into_iter().for_each(|part| balancer.put(kind, part));
            }
        }
        balancer
    }

    /// Whether indexing `document` by name loses nothing.
    pub(crate) fn has_unique_names(document: &Value) -> bool {
        let is_sound = |list: &Value| {
            let names = list.items().iter().filter_map(|part| part["name"].as_str());
            let names = BTreeSet::from_iter(names.map(str::to_lowercase));
            (list.is_null() || list.is_array()) && names.len() == list.items().len()
        };
        let mut lists = BALANCER_PARTS.iter().map(|kind| document.property(kind));
        document["properties"].is_object() && lists.all(is_sound)
    }

    pub(crate) fn document(&self) -> Value {
        let mut document = self.shell.clone();
        for (kind, parts) in &self.parts {
            let mut parts: Vec<_> = parts.values().collect();
            parts.sort_by_key(|(place, _)| *place);
            *document.field("properties").field(kind) =
                parts.into_iter().map(|(_, part)| part.clone()).collect();
        }
        document
    }

    pub(crate) fn is_being_written(&self) -> bool {
        progress(&self.shell) == Progress::Running
    }

    pub(crate) fn part_id(&self, kind: &str, name: &str) -> String {
        format!("{}/{kind}/{name}", self.id)
    }

    pub(crate) fn all(&self, kind: &str) -> impl Iterator<Item = &Value> + use<'_> {
        self.named_for(kind, "")
    }

    /// The parts whose names begin with `base`, which is in lower case.
    pub(crate) fn named_for(
        &self,
        kind: &str,
        base: &str,
    ) -> impl Iterator<Item = &Value> + use<'_> {
        let names = base.to_owned()..format!("{base}{}", char::MAX);
        let parts = self.parts.get(kind).map(|parts| parts.range(names));
        parts.into_iter().flatten().map(|(_, (_, part))| part)
    }

    pub(crate) fn get(&self, kind: &str, name: &str) -> Option<&Value> {
        Some(&self.parts.get(kind)?.get(&name.to_lowercase())?.1)
    }

    pub(crate) fn put(&mut self, kind: &'static str, part: Value) {
        self.next_place += 1;
        let (name, new) = (part.name().to_lowercase(), references(kind, &part));
        let entry = self.parts.entry(kind).or_default().entry(name);
        let old = std::mem::replace(&mut entry.or_insert((self.next_place, Value::Null)).1, part);
        self.forget_references(kind, &old);
        self.references.extend(new);
    }

    pub(crate) fn remove(&mut self, kind: &str, name: &str) -> Option<Value> {
        let (_, part) = self.parts.get_mut(kind)?.remove(&name.to_lowercase())?;
        self.forget_references(kind, &part);
        Some(part)
    }

    fn forget_references(&mut self, kind: &str, part: &Value) {
        for reference in references(kind, part) {
            self.references.remove(&reference);
        }
    }

    pub(crate) fn frontend_of(&self, rule: &Value) -> Option<&Value> {
        self.get(FRONTENDS, referred(rule, "frontendIPConfiguration"))
    }

    /// The rules of every kind that refer to a frontend, a pool or a probe.
    pub(crate) fn users(
        &self,
        kind: &'static str,
        name: &str,
    ) -> impl Iterator<Item = &Value> + use<'_> {
        let bound = |rank| (kind, name.to_lowercase(), rank, String::new());
        let found = self.references.range(bound(0)..bound(REFERRERS.len()));
        found.filter_map(|(_, _, rank, name)| self.get(REFERRERS.get(*rank)?, name))
    }

    /// The frontends that have a public IP, given by its ID, or a private address.
    pub(crate) fn frontends_at(&self, address: &str) -> impl Iterator<Item = &Value> + use<'_> {
        self.users(ADDRESSES, address)
    }

    /// Whether `other` has the same frontends, rules and probes.
    pub(crate) fn forwards_like(&self, other: &Self) -> bool {
        let parts = |it| {
            [FRONTENDS, RULES, PROBES]
                .into_iter()
                .flat_map(move |kind| Self::all(it, kind))
        };
        let gist = |it| (Json::name(it), &Json::value(it)["properties"]);
        parts(self).map(gist).eq(parts(other).map(gist))
    }

    /// The frontends that are named for a Service, or that its rules use.
    pub(crate) fn frontends_of(&self, service: &Service) -> Vec<&Value> {
        let base = service.balancer_name();
        let used = (self.named_for(RULES, &base)).filter_map(|rule| self.frontend_of(rule));
        let mut frontends = Vec::from_iter(self.named_for(FRONTENDS, &base).chain(used));
        frontends.sort_by_key(|frontend| frontend.name());
        frontends.dedup_by_key(|frontend| frontend.name().to_owned());
        frontends
    }

    /// Whether it has nothing but what Services bring. A pool's name doesn't tell, so `is_usual_pool` does.
    pub(crate) fn serves_only_services(&self, is_usual_pool: impl Fn(&Value) -> bool) -> bool {
        let is_usual = |kind: &str, part: &Value| match kind {
            POOLS => is_usual_pool(part),
            _ => names::owner(part.name()).is_some() || part["name"].is(names::SHARED_PROBE),
        };
        (BALANCER_PARTS.iter()).all(|kind| self.all(kind).all(|it| is_usual(kind, it)))
    }
}

/// The name of the part that a rule's property refers to.
pub(crate) fn referred<'a>(rule: &'a Value, property: &str) -> &'a str {
    last_segment(rule.property(property).id())
}

/// Whether a frontend, rule or probe is named for `service`.
pub(crate) fn is_named_for(part: &Value, service: &Service) -> bool {
    names::owner(part.name()) == Some(service.balancer_name())
}
