//! The backend service of an internal load balancer.

use serde_json::{Value, json};

use super::{Builder, Document, Resource, Edit, same_set};
use crate::names::{last_segment, segment_after};

impl Builder<'_> {
    pub(super) fn backend_service(self, groups: &[Resource]) -> Option<Edit> {
        let Self { spec, names, .. } = self;
        let resource = names.target(spec);
        let old = self.seen.get(&resource);
        let description = if resource.shared {
            String::new()
        } else {
            names.description()
        };
        let check = names.check(spec.kind, spec.local);
        // An entry that stays keeps whatever was set on it.
        let backend = |group: &Resource| {
            let mut entries = old.into_iter().flat_map(|old| old.items("backends"));
            let is_same = |entry: &&Value| {
                entry["group"].as_str().map(identity) == Some(identity(&group.path))
            };
            (entries.find(is_same).cloned()).unwrap_or_else(|| json!({"group": names.link(group)}))
        };
        let wanted = Document::default()
            .with("protocol", spec.protocol.to_string())
            .with("sessionAffinity", spec.affinity())
            .with("loadBalancingScheme", "INTERNAL")
            .with("healthChecks", vec![names.link(&check)])
            .with("backends", Vec::from_iter(groups.iter().map(backend)));
        let Some(old) = old else {
            let body = wanted.with_text("description", &description);
            return Some(Edit::insert(resource, body, "the Service has none"));
        };
        let same_settings = old.text("protocol") == wanted.text("protocol")
            && old.text("description") == description
            && old.text_or("sessionAffinity", "NONE") == spec.affinity()
            && same_set(old.texts("healthChecks").map(last_segment), [check.name()]);
        let reason = if !same_settings {
            "its settings are not the Service's"
        } else if !same_set(old.groups().map(identity), wanted.groups().map(identity)) {
            "the zones with Nodes have changed"
        } else {
            return None;
        };
        Some(Edit::put(
            resource,
            old,
            &wanted.with("description", description),
            reason,
        ))
    }
}

/// A group's zone and name, however its link is spelled.
fn identity(link: &str) -> (Option<&str>, &str) {
    (segment_after(link, "zones"), last_segment(link))
}
