//! One call, with the planner's reason for it.

use kubemoor_model::{Action, Change, Difference, Part, Subject, excerpt};
use serde_json::Value;

use super::{Document, Resource, Verb};
use crate::{
    balancer::{
        observe::{HostKey, host_at},
        write::Call,
    },
    names::last_segment,
};

pub(super) struct Edit {
    pub(super) call: Call,
    pub(super) part: Part,
    pub(super) reason: String,
    /// The instances that it makes backends.
    pub(super) joining: Vec<HostKey>,
    differences: Vec<Difference>,
}

impl Edit {
    fn new(resource: Resource, verb: Verb, reason: &str, differences: Vec<Difference>) -> Self {
        Self {
            call: Call { resource, verb },
            part: Part::Rest,
            reason: reason.into(),
            joining: Vec::new(),
            differences,
        }
    }

    pub(super) fn insert(resource: Resource, body: Document, reason: &str) -> Self {
        let differences = differences(&Document::default(), &body);
        let verb = Verb::Insert(body.with("name", resource.name()));
        Self::new(resource, verb, reason, differences)
    }

    /// Only firewalls are patched, so a patch is about who may connect.
    pub(super) fn patch(resource: Resource, old: &Document, body: Document, reason: &str) -> Self {
        let differences = differences(old, &body);
        let verb = Verb::Patch(body.with("name", resource.name()));
        Self {
            part: Part::Access,
            ..Self::new(resource, verb, reason, differences)
        }
    }

    /// Sends `old` back with `edits`, so that others' fields and the fingerprint are kept.
    pub(super) fn put(resource: Resource, old: &Document, edits: &Document, reason: &str) -> Self {
        let body = (edits.fields()).fold(old.clone(), |body, (field, value)| {
            body.with(field, value.clone())
        });
        Self::new(resource, Verb::Put(body), reason, differences(old, edits))
    }

    pub(super) fn delete(resource: Resource, reason: &str) -> Self {
        Self::new(resource, Verb::Delete, reason, Vec::new())
    }

    /// Deletes a firewall, which is the only way to have it admit nobody that upstream would undo.
    pub(super) fn close(resource: Resource) -> Self {
        Self {
            part: Part::Access,
            ..Self::delete(resource, "nobody is left whom it may admit")
        }
    }

    pub(super) fn add(resource: Resource, links: Vec<String>) -> Self {
        let reason = format!("it lacks {} of the Nodes", links.len());
        let differences = Vec::from_iter(Difference::of("instances", None, Some(listed(&links))));
        let hosts = links.iter().map(|link| host_at(link)).collect();
        let edit = Self::new(resource, Verb::Add(links), &reason, differences);
        edit.for_backends().admitting(hosts)
    }

    pub(super) fn remove(resource: Resource, links: Vec<String>) -> Self {
        let reason = format!("{} of its instances must get no traffic", links.len());
        let differences = Vec::from_iter(Difference::of("instances", Some(listed(&links)), None));
        Self::new(resource, Verb::Remove(links), &reason, differences).for_backends()
    }

    pub(super) fn for_backends(mut self) -> Self {
        self.part = Part::Backends;
        self
    }

    pub(super) fn for_upkeep(mut self) -> Self {
        self.part = Part::Upkeep;
        self
    }

    pub(super) fn admitting(mut self, joining: Vec<HostKey>) -> Self {
        self.joining = joining;
        self
    }

    pub(super) fn change(&self, subject: &Subject) -> Change {
        Change {
            action: match self.call.verb {
                Verb::Insert(_) => Action::Create,
                Verb::Delete => Action::Delete,
                _ => Action::Update,
            },
            resource: self.call.resource.path.clone(),
            subject: subject.clone(),
            reason: self.reason.clone(),
            differences: self.differences.clone(),
        }
    }
}

fn listed(links: &[String]) -> String {
    excerpt(&Vec::from_iter(links.iter().map(|link| last_segment(link))).join(", "))
}

fn differences(old: &Document, new: &Document) -> Vec<Difference> {
    let compare =
        |(field, value): (&String, _)| Difference::of(field, shown(old.get(field)), shown(value));
    new.fields().filter_map(compare).collect()
}

fn shown(value: &Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) if text.starts_with("http") => Some(
            text.split_once("/v1/")
                .map_or(&**text, |(_, path)| path)
                .to_owned(),
        ),
        Value::String(text) => Some(excerpt(text)),
        Value::Array(items) => {
            let short = |item: &Value| match item.as_str().or(item["group"].as_str()) {
                Some(link) if link.contains("/instances/") => Some(last_segment(link).to_owned()),
                Some(text) => shown(&text.into()),
                None => shown(item),
            };
            Some(excerpt(
                &Vec::from_iter(items.iter().filter_map(short)).join(", "),
            ))
        }
        other => Some(excerpt(&other.to_string())),
    }
}
