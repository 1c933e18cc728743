//! Resources as the JSON that Azure sent, so that a write carries every unknown field through.

pub(super) mod member;
pub(super) mod ownership;
pub(super) mod security_rule;

use std::collections::BTreeMap;

use kubemoor_model::Difference;
use serde_json::{Map, Value};

use crate::tags::Tags;

pub(super) const FRONTENDS: &str = "frontendIPConfigurations";
pub(super) const POOLS: &str = "backendAddressPools";
pub(super) const RULES: &str = "loadBalancingRules";
pub(super) const PROBES: &str = "probes";
pub(super) const NAT_RULES: &str = "inboundNatRules";
pub(super) const NAT_POOLS: &str = "inboundNatPools";
pub(super) const OUTBOUND_RULES: &str = "outboundRules";
pub(super) const SECURITY_RULES: &str = "securityRules";
pub(super) const BALANCER_PARTS: [&str; 7] = [
    FRONTENDS,
    POOLS,
    RULES,
    PROBES,
    NAT_RULES,
    NAT_POOLS,
    OUTBOUND_RULES,
];

/// Reads that take any shape, and edits that cannot panic.
pub(super) trait Json {
    fn text(&self) -> &str;
    fn items(&self) -> &[Value];
    /// Whether it is this text, in any letter case.
    fn is(&self, text: &str) -> bool;
    fn property(&self, name: &str) -> &Value;
    /// The lower-case ID that a resource or a reference holds.
    fn key(&self) -> String;
    /// Its fields. Anything but an object becomes an empty one.
    fn fields(&mut self) -> &mut Map<String, Value>;
    fn field(&mut self, name: &str) -> &mut Value;
}

impl Json for Value {
    fn text(&self) -> &str {
        self.as_str().unwrap_or_default()
    }

    fn items(&self) -> &[Value] {
        self.as_array().map_or(&[], Vec::as_slice)
    }

    fn is(&self, text: &str) -> bool {
        self.text().eq_ignore_ascii_case(text)
    }

    fn property(&self, name: &str) -> &Value {
        &self["properties"][name]
    }

    fn key(&self) -> String {
        self["id"].text().to_lowercase()
    }

    fn fields(&mut self) -> &mut Map<String, Value> {
        match self {
            Value::Object(fields) => fields,
            other => {
                *other = Value::Object(Map::new());
                other.fields()
            }
        }
    }

    fn field(&mut self, name: &str) -> &mut Value {
        self.fields().entry(name).or_insert(Value::Null)
    }
}

pub(super) fn last_segment(id: &str) -> &str {
    id.rsplit('/').next().unwrap_or_default()
}

/// An ID from the resource's type on, such as `loadBalancers/kubernetes`.
pub(super) fn short_id(id: &str) -> &str {
    id.splitn(8, '/').last().unwrap_or_default()
}

/// How far Azure is with the last write of a resource or of a part of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Progress {
    Done,
    Running,
    Failed,
}

pub(super) fn progress(resource: &Value) -> Progress {
    match resource
        .property("provisioningState")
        .text()
        .to_lowercase()
        .as_str()
    {
        "creating" | "updating" | "deleting" => Progress::Running,
        "failed" | "canceled" => Progress::Failed,
        _ => Progress::Done,
    }
}

/// The fields in which two objects differ.
pub(super) fn differences(old: &Value, new: &Value) -> Vec<Difference> {
    let show = |value: &Value| match (value, value["id"].as_str()) {
        (Value::Null, _) => None,
        (Value::String(text), _) => Some(text.clone()),
        (_, Some(id)) => Some(short_id(id).to_owned()),
        _ => Some(value.to_string()),
    };
    let fields = [old, new]
        .into_iter()
        .filter_map(Value::as_object)
        .flat_map(Map::keys);
    let fields: std::collections::BTreeSet<_> = fields
        .filter(|field| *field != "provisioningState")
        .collect();
    let differ = |field: &String| Difference::of(field, show(&old[field]), show(&new[field]));
    fields.into_iter().filter_map(differ).collect()
}

/// Gives a resource the tags that it should have, and says which changed.
pub(super) fn retag(resource: &mut Value, tags: &Tags) -> Vec<Difference> {
    let old = resource["tags"].clone();
    tags.apply(resource.fields());
    tag_differences(&old, &resource["tags"])
}

pub(super) fn tag_differences(old: &Value, new: &Value) -> Vec<Difference> {
    let qualify = |each: Difference| Difference {
        field: format!("tags.{}", each.field),
        ..each
    };
    differences(old, new).into_iter().map(qualify).collect()
}

/// A load balancer, with its parts indexed by lower-case name.
#[derive(Clone)]
pub(super) struct Balancer {
    pub(super) id: String,
    /// All but the parts.
    pub(super) shell: Value,
    /// Each part has its place in the list, so that the order survives.
    parts: BTreeMap<&'static str, BTreeMap<String, (usize, Value)>>,
    next_place: usize,
}

impl Balancer {
    pub(super) fn new(id: String, mut shell: Value) -> Self {
        let lists =
            BALANCER_PARTS.map(|kind| (kind, shell.field("properties").fields().remove(kind)));
        let mut balancer = Self {
            id,
            shell,
            parts: BTreeMap::new(),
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
    pub(super) fn has_unique_names(document: &Value) -> bool {
        let is_sound = |list: &Value| {
            let mut names = std::collections::BTreeSet::new();
            let is_new = |part: &Value| {
                part["name"]
                    .as_str()
                    .is_some_and(|name| names.insert(name.to_lowercase()))
            };
            (list.is_null() || list.is_array()) && list.items().iter().all(is_new)
        };
        document["properties"].is_object()
            && BALANCER_PARTS
                .iter()
                .all(|kind| is_sound(document.property(kind)))
    }

    pub(super) fn document(&self) -> Value {
        let mut document = self.shell.clone();
        for (kind, parts) in &self.parts {
            let mut parts: Vec<_> = parts.values().collect();
            parts.sort_by_key(|(place, _)| *place);
            *document.field("properties").field(kind) =
                parts.into_iter().map(|(_, part)| part.clone()).collect();
        }
        document
    }

    pub(super) fn part_id(&self, kind: &str, name: &str) -> String {
        format!("{}/{kind}/{name}", self.id)
    }

    pub(super) fn all(&self, kind: &str) -> impl Iterator<Item = &Value> + use<'_> {
        self.parts
            .get(kind)
            .into_iter()
            .flat_map(BTreeMap::values)
            .map(|(_, part)| part)
    }

    /// The parts whose names begin with `base`, which is in lower case.
    pub(super) fn named_for<'a>(
        &'a self,
        kind: &str,
        base: &'a str,
    ) -> impl Iterator<Item = &'a Value> + use<'a> {
        let from_base = self
            .parts
            .get(kind)
            .into_iter()
            .flat_map(move |parts| parts.range(base.to_owned()..));
        from_base
            .take_while(move |(name, _)| name.starts_with(base))
            .map(|(_, (_, part))| part)
    }

    pub(super) fn get(&self, kind: &str, name: &str) -> Option<&Value> {
        Some(&self.parts.get(kind)?.get(&name.to_lowercase())?.1)
    }

    pub(super) fn put(&mut self, kind: &'static str, part: Value) {
        self.next_place += 1;
        let entry = self
            .parts
            .entry(kind)
            .or_default()
            .entry(part["name"].text().to_lowercase());
        entry.or_insert((self.next_place, Value::Null)).1 = part;
    }

    pub(super) fn remove(&mut self, kind: &str, name: &str) -> Option<Value> {
        Some(self.parts.get_mut(kind)?.remove(&name.to_lowercase())?.1)
    }

    pub(super) fn frontend_of(&self, rule: &Value) -> Option<&Value> {
        self.get(FRONTENDS, referred(rule, "frontendIPConfiguration"))
    }

    /// The rules of every kind that refer to a frontend, a pool or a probe.
    pub(super) fn users<'a>(
        &'a self,
        kind: &str,
        name: &'a str,
    ) -> impl Iterator<Item = &'a Value> + use<'a> {
        let (one, several) = match kind {
            FRONTENDS => ("frontendIPConfiguration", FRONTENDS),
            POOLS => ("backendAddressPool", POOLS),
            _ => ("probe", PROBES),
        };
        let rules = [RULES, NAT_RULES, NAT_POOLS, OUTBOUND_RULES]
            .into_iter()
            .flat_map(|kind| self.all(kind));
        rules.filter(move |rule| {
            let mut references = rule
                .property(several)
                .items()
                .iter()
                .chain([rule.property(one)]);
            references
                .any(|reference| last_segment(reference["id"].text()).eq_ignore_ascii_case(name))
        })
    }
}

/// The name of the part that a rule's property refers to.
pub(super) fn referred<'a>(rule: &'a Value, property: &str) -> &'a str {
    last_segment(rule.property(property)["id"].text())
}
