//! The documents, and what a write does to them.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::{collections::Collection, items, last_segment, path_of, text};
use crate::{
    Serving,
    gce::{LINK_BASE, Layout, NETWORK, REGION, operations::Failure, world::World},
};

/// Where a group keeps its members. Only `listInstances` shows them.
const MEMBERS: &str = "instances";
const MEMBERS_IN_A_CALL: usize = 1000;

pub(in crate::gce) struct Store {
    /// By path, from `projects/` on, and without the fields that differ from run to run.
    pub(in crate::gce) documents: BTreeMap<String, Value>,
    /// Counts the writes. It picks new addresses, so that a lost one never comes back by luck.
    pub(super) clock: u32,
    written_at: BTreeMap<String, u32>,
}

/// A write.
pub(in crate::gce) struct Edit {
    pub(super) collection: &'static Collection,
    pub(in crate::gce) verb: &'static str,
    pub(in crate::gce) path: String,
    pub(super) body: Value,
}

impl Edit {
    pub(super) fn new(
        collection: &'static Collection,
        verb: &'static str,
        path: &str,
        body: Value,
    ) -> Self {
        let path = match verb {
            "insert" => format!("{path}/{}", text(&body, "name")),
            _ => path.to_owned(),
        };
        Self {
            collection,
            verb,
            path,
            body,
        }
    }

    /// The document as this write would leave it.
    pub(in crate::gce) fn outcome(&self, world: &World) -> Result<Option<Value>, Failure> {
        let (store, path) = (&world.balancers, &self.path);
        let old = match (store.documents.get(path), self.verb) {
            (None, "insert") => return self.admit(world, self.body.clone()).map(Some),
            (Some(_), "insert") => return Err(Failure::exists(path)),
            (None, _) => return Err(Failure::missing(path)),
            (Some(old), _) => old,
        };
        match self.verb {
            "delete" => match store.user_of(path) {
                None => Ok(None),
                Some(user) => Err(Failure::new(
                    400,
                    "RESOURCE_IN_USE_BY_ANOTHER_RESOURCE",
                    format!("The resource '{path}' is already being used by '{user}'"),
                )),
            },
            "update" if self.is_stale(store) => Err(Failure::new(
                412,
                "CONDITION_NOT_MET",
                "Invalid fingerprint.",
            )),
            "update" => self.admit(world, self.body.clone()).map(Some),
            "patch" => {
                let mut merged = old.clone();
                for (field, value) in self.body.as_object().into_iter().flatten() {
                    merged[field] = value.clone();
                }
                self.admit(world, merged).map(Some)
            }
            _ => self.change_members(world, old.clone()).map(Some),
        }
    }

    fn is_stale(&self, store: &Store) -> bool {
        self.collection.takes("fingerprint")
            && text(&self.body, "fingerprint") != store.fingerprint(&self.path)
    }

    fn change_members(&self, world: &World, mut holder: Value) -> Result<Value, Failure> {
        let named: Vec<_> = items(&self.body, "instances").collect();
        if named.is_empty() || named.len() > MEMBERS_IN_A_CALL {
            return Err(Failure::invalid("instances"));
        }
        let members = world.balancers.members(&self.path);
        let mut members: BTreeSet<_> = members.map(str::to_owned).collect();
        let zone = self.path.split_once("/instanceGroups/").map(|(z, _)| z);
        for entry in named {
            let link = self.expand(text(entry, "instance"));
            if self.verb.starts_with("remove") {
                members.remove(&link);
            } else if zone.is_some_and(|zone| !path_of(&link).starts_with(zone)) {
                return Err(Failure::invalid("instances"));
            } else if !world.has_instance(&link) {
                return Err(Failure::missing(path_of(&link)));
            } else if !members.insert(link) && zone.is_some() {
                let message = "The instance is already a member of the group.";
                return Err(Failure::new(400, "MEMBER_ALREADY_EXISTS", message));
            }
        }
        holder[MEMBERS] = json!(members);
        Ok(super::admit::without_empty_fields(holder))
    }
}

impl Store {
    /// With a custom-mode network, and its subnets `nodes` and `balancers`.
    pub(in crate::gce) fn new(layout: Layout) -> Self {
        let (host, network) = (layout.network_project, layout.network_link());
        let subnet = |name, range| {
            let path = format!("projects/{host}/regions/{REGION}/subnetworks/{name}");
            (
                path,
                json!({"name": name, "network": network, "ipCidrRange": range}),
            )
        };
        let custom = json!({"name": NETWORK, "autoCreateSubnetworks": false});
        Self {
            documents: BTreeMap::from([
                (path_of(&network).to_owned(), custom),
                subnet("nodes", "10.132.0.0/16"),
                subnet("balancers", "10.10.0.0/16"),
            ]),
            clock: 0,
            written_at: BTreeMap::new(),
        }
    }

    pub(in crate::gce) fn set(&mut self, path: &str, document: Option<Value>) {
        self.clock += 1;
        self.written_at.insert(path.to_owned(), self.clock);
        match document {
            Some(document) => self.documents.insert(path.to_owned(), document),
            None => self.documents.remove(path),
        };
    }

    /// A document as a read shows it.
    pub(super) fn shown(&self, path: &str) -> Option<Value> {
        let mut shown = self.documents.get(path)?.clone();
        shown["selfLink"] = format!("{LINK_BASE}{path}").into();
        shown["creationTimestamp"] = "2026-01-01T00:00:00.000-08:00".into();
        if path.contains("/backendServices/") {
            shown["fingerprint"] = self.fingerprint(path).into();
        } else if path.contains("/instanceGroups/") {
            shown["size"] = self.members(path).count().into();
            shown.as_object_mut()?.remove(MEMBERS);
        } else if path.contains("/addresses/") {
            let rules = (self.documents.iter()).filter(|(_, it)| {
                it["IPAddress"].is_string() && it["IPAddress"] == shown["address"]
            });
            let rules = rules.map(|(path, _)| format!("{LINK_BASE}{path}").into());
            let users = Vec::from_iter(items(&shown, "users").cloned().chain(rules));
            let in_use = !users.is_empty();
            if in_use {
                shown["users"] = users.into();
            }
            shown["status"] = if in_use { "IN_USE" } else { "RESERVED" }.into();
        }
        Some(shown)
    }

    pub(super) fn list(&self, collection: &str) -> Vec<Value> {
        let paths = self.inside(collection).map(|(path, _)| path);
        paths.filter_map(|path| self.shown(path)).collect()
    }

    pub(super) fn inside(&self, collection: &str) -> impl Iterator<Item = (&String, &Value)> {
        let prefix = format!("{collection}/");
        let from_here = self.documents.range(prefix.clone()..);
        from_here.take_while(move |(path, _)| path.starts_with(&prefix))
    }

    /// The links to the instances that a forwarding rule leads to.
    pub(super) fn members_behind<'a>(&'a self, rule: &'a Value) -> impl Iterator<Item = &'a str> {
        let target = (rule["target"].as_str()).unwrap_or(text(rule, "backendService"));
        let service = self.documents.get(path_of(target)).into_iter();
        let groups = service.flat_map(|service| items(service, "backends"));
        let holders = groups.map(|backend| text(backend, "group")).chain([target]);
        holders.flat_map(|holder| self.members(path_of(holder)))
    }

    pub(super) fn members(&self, path: &str) -> impl Iterator<Item = &str> + use<'_> {
        let holder = self.documents.get(path).into_iter();
        (holder.flat_map(|holder| items(holder, MEMBERS))).filter_map(Value::as_str)
    }

    /// A deleted instance leaves its groups. Target pools go on naming it.
    pub(in crate::gce) fn forget_instance(&mut self, link: &str) {
        for (path, group) in &mut self.documents {
            if let Some(Value::Array(members)) = group.get_mut(MEMBERS)
                && path.contains("/instanceGroups/")
            {
                members.retain(|member| member != link);
            }
        }
    }

    pub(super) fn rules_at<'a>(&'a self, address: &'a str) -> impl Iterator<Item = &'a Value> {
        let all = self.documents.values();
        all.filter(move |rule| rule["IPAddress"] == address)
    }

    /// The ports are those that both a rule and a firewall for its address let through.
    pub(in crate::gce) fn serving(&self, address: &str) -> Option<Serving> {
        let rules = Some(Vec::from_iter(self.rules_at(address))).filter(|it| !it.is_empty())?;
        let members = rules.iter().flat_map(|rule| self.members_behind(rule));
        let firewalls = self.documents.values().filter(|firewall| {
            text(firewall, "name").starts_with("k8s-fw-")
                && items(firewall, "destinationRanges").any(|range| range == address)
        });
        let allowed = firewalls.flat_map(|firewall| items(firewall, "allowed"));
        let runs = allowed.flat_map(|entry| items(entry, "ports"));
        let open = runs.filter_map(|run| super::admit::port_range(run.as_str()?));
        let is_forwarded = |port: &u16| rules.iter().any(|it| super::admit::forwards(it, *port));
        Some(Serving {
            ports: open.flatten().filter(is_forwarded).collect(),
            backends: members.map(|link| last_segment(link).to_owned()).collect(),
        })
    }

    fn fingerprint(&self, path: &str) -> String {
        format!("{:012}", self.written_at.get(path).unwrap_or(&0))
    }

    pub(super) fn user_of(&self, path: &str) -> Option<&str> {
        let link = format!("{LINK_BASE}{path}");
        let uses = |user: &Value| {
            let groups = items(user, "backends").map(|backend| &backend["group"]);
            let mut links = (items(user, "healthChecks").chain(groups))
                .chain([&user["target"], &user["backendService"]]);
            links.any(|used| *used == link)
        };
        let (user, _) = self.documents.iter().find(|(_, user)| uses(user))?;
        Some(user)
    }
}
