//! Writes, as data.

use kubemoor_model::{Action, Change, Difference, Subject};
use serde_json::Value;
use tokio::time::Instant;

use super::resource::{Document, Resource};
use crate::{api::excerpt, names::last_segment};

/// Writes that are sent one after the other, up to the first that fails.
pub(super) struct Step {
    pub(super) subject: Subject,
    /// The balancer name of the Service whose plan it is part of.
    pub(super) planner: String,
    /// When the reads that it rests on began.
    pub(super) basis: Instant,
    pub(super) writes: Vec<Edit>,
}

#[derive(Clone)]
pub(super) struct Edit {
    pub(super) resource: Resource,
    pub(super) verb: Verb,
    pub(super) reason: String,
    differences: Vec<Difference>,
}

#[derive(Clone)]
pub(super) enum Verb {
    Insert(Document),
    Patch(Document),
    Put(Document),
    Delete,
    /// These two hold links to instances.
    Add(Vec<String>),
    Remove(Vec<String>),
}

impl Edit {
    pub(super) fn insert(resource: Resource, body: Document, reason: impl Into<String>) -> Self {
        let differences = differences(&Document::default(), &body);
        let verb = Verb::Insert(body.with("name", resource.name()));
        Self {
            resource,
            verb,
            reason: reason.into(),
            differences,
        }
    }

    pub(super) fn patch(resource: Resource, old: &Document, body: Document, reason: &str) -> Self {
        let differences = differences(old, &body);
        let verb = Verb::Patch(body.with("name", resource.name()));
        Self {
            resource,
            verb,
            reason: reason.into(),
            differences,
        }
    }

    /// Sends `old` back with `edits`, so that others' fields and the fingerprint are kept.
    pub(super) fn put(resource: Resource, old: &Document, edits: &Document, reason: &str) -> Self {
        let mut body = old.clone();
        edits
            .fields()
            .for_each(|(field, value)| body.set(field, value.clone()));
        let differences = differences(old, edits);
        Self {
            resource,
            verb: Verb::Put(body),
            reason: reason.into(),
            differences,
        }
    }

    pub(super) fn delete(resource: Resource, reason: impl Into<String>) -> Self {
        Self {
            resource,
            verb: Verb::Delete,
            reason: reason.into(),
            differences: Vec::new(),
        }
    }

    pub(super) fn add(resource: Resource, links: Vec<String>) -> Self {
        Self {
            resource,
            reason: format!("it lacks {} of the Nodes", links.len()),
            differences: Vec::from_iter(Difference::of("instances", None, Some(listed(&links)))),
            verb: Verb::Add(links),
        }
    }

    pub(super) fn remove(resource: Resource, links: Vec<String>) -> Self {
        Self {
            resource,
            reason: format!("{} of its instances must get no traffic", links.len()),
            differences: Vec::from_iter(Difference::of("instances", Some(listed(&links)), None)),
            verb: Verb::Remove(links),
        }
    }

    pub(super) fn change(&self, subject: &Subject) -> Change {
        Change {
            action: match self.verb {
                Verb::Insert(_) => Action::Create,
                Verb::Delete => Action::Delete,
                _ => Action::Update,
            },
            resource: self.resource.path.clone(),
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
