//! What load balancers are made of. Each resource is a document under its path.

mod addresses;
mod admit;
mod collections;
mod filtering;
mod forwarding;
mod limits;
mod members;
mod neighbour;
mod shown;
mod store;

use serde_json::{Value, json};

use self::{
    collections::{COLLECTIONS, Collection},
    shown::Entry,
};
pub(super) use self::{
    filtering::Firewalls,
    forwarding::ForwardingRule,
    store::{Edit, Store},
};
use super::{
    LINK_BASE, Layout,
    errors::{Answer, error, not_found},
    listing,
    operations::Work,
    world::World,
};
use crate::{CallKind, Request, Response};

/// A call on one of the [`COLLECTIONS`].
#[derive(Clone, Copy)]
pub(super) struct Call {
    collection: &'static Collection,
    verb: &'static str,
}

impl Call {
    /// `path` is what follows the project.
    pub(super) fn of(method: &str, path: &[&str]) -> Option<Self> {
        let (scope, name, rest) = match path {
            ["global", name, rest @ ..] => ("global", name, rest),
            [scope @ ("regions" | "zones"), _, name, rest @ ..] => (*scope, name, rest),
            _ => return None,
        };
        let collection = (COLLECTIONS.iter()).find(|c| c.scope == scope && c.name == *name)?;
        let verb = match (method, rest) {
            ("GET", []) => "list",
            ("POST", []) => "insert",
            ("GET", [_]) => "get",
            ("PUT", [_]) => "update",
            ("PATCH", [_]) => "patch",
            ("DELETE", [_]) => "delete",
            ("POST", [_, action]) if action.contains("Instance") => action,
            _ => return None,
        };
        let verb = collection.verbs.split(' ').find(|known| *known == verb)?;
        Some(Self { collection, verb })
    }

    pub(super) fn describe(self) -> (CallKind, String) {
        let kind = match self.verb {
            "get" | "list" | "listInstances" => CallKind::Read,
            _ => CallKind::Write,
        };
        (kind, format!("{}.{}", self.collection.service(), self.verb))
    }

    pub(super) fn is_listing(self) -> bool {
        self.verb.starts_with("list")
    }

    pub(super) fn quota_group(self) -> &'static str {
        match (self.verb, self.collection.scope) {
            ("get", "global") => "Read requests",
            ("get", _) => "Read requests per region",
            ("list", "global") => "List requests",
            ("list" | "listInstances", _) => "List requests per region",
            (_, "global") => "Queries",
            _ => "Queries per region",
        }
    }

    /// The project that holds its collection.
    pub(super) fn holder(self, layout: Layout) -> &'static str {
        match self.collection.name {
            "firewalls" | "networks" | "subnetworks" => layout.network_project,
            _ => layout.project,
        }
    }

    pub(super) fn serve(self, world: &mut World, request: &Request) -> Answer {
        let in_project = request.path.splitn(6, '/').last().unwrap_or_default();
        let path = format!("projects/{}/{in_project}", self.holder(world.layout));
        let path = (path.strip_suffix(&format!("/{}", self.verb))).unwrap_or(&path);
        let (store, schema) = (&world.balancers, self.collection.schema());
        let found = || world.shown(path).ok_or_else(|| not_found(path));
        match self.verb {
            "get" => listing::get(request, &schema, &found()?),
            "list" => {
                let items = store.inside(path).map(|(path, stored)| Entry {
                    world,
                    path,
                    stored,
                });
                let items = Vec::from_iter(items);
                let kind = format!("{}List", shown::kind_of(self.collection.name));
                listing::list(request, &kind, &schema, items.iter())
            }
            "listInstances" => {
                found()?;
                let entry = |link: &str| json!({"instance": link, "status": "RUNNING"});
                let mut members: Vec<_> = store.members(path).map(entry).collect();
                members.sort_by_key(|member| last_segment(text(member, "instance")).to_owned());
                let kind = "compute#instanceGroupsListInstances";
                listing::list(request, kind, "instance,status", members.iter())
            }
            verb => {
                let body = match &request.body[..] {
                    [] => json!({}),
                    bytes => (serde_json::from_slice(bytes).ok().filter(Value::is_object))
                        .ok_or_else(|| error(400, "parseError", "Parse Error"))?,
                };
                let edit = Edit::new(self.collection, verb, path, body);
                let number = world.start(Work::Edit(edit), request.param("requestId"))?;
                Ok(Response::json(200, &world.operations[number].json(number)))
            }
        }
    }
}

pub(super) fn text<'a>(document: &'a Value, field: &str) -> &'a str {
    document[field].as_str().unwrap_or_default()
}

pub(super) fn items<'a>(
    document: &'a Value,
    field: &str,
) -> impl Iterator<Item = &'a Value> + use<'a> {
    document[field].as_array().into_iter().flatten()
}

fn last_segment(link: &str) -> &str {
    link.rsplit('/').next().unwrap_or(link)
}

/// The path in a link that the simulator has stored.
fn path_of(link: &str) -> &str {
    link.strip_prefix(LINK_BASE).unwrap_or(link)
}
