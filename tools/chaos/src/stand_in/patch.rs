//! Strategic merge patches, for the lists that Nodes and Services have.

use serde_json::{Map, Value};

const DELETE_FROM: &str = "$deleteFromPrimitiveList/";

pub(super) fn strategic(target: &mut Value, patch: &Value) {
    let Value::Object(patch) = patch else {
        *target = patch.clone();
        return;
    };
    let mut fields = match target.take() {
        Value::Object(fields) => fields,
        _ => Map::new(),
    };
    for (key, value) in patch {
        match (key.strip_prefix(DELETE_FROM), key.as_str(), value) {
            (Some(list), _, Value::Array(unwanted)) => {
                if let Some(Value::Array(items)) = fields.get_mut(list) {
                    items.retain(|item| !unwanted.contains(item));
                }
            }
            (_, _, Value::Null) => drop(fields.remove(key)),
            (_, "finalizers" | "conditions" | "addresses", Value::Array(entries)) => {
                let old = fields.get(key).and_then(Value::as_array);
                let merged = merge_list(old.cloned().unwrap_or_default(), entries);
                fields.insert(key.clone(), merged.into());
            }
            _ => strategic(fields.entry(key).or_insert(Value::Null), value),
        }
    }
    *target = fields.into();
}

/// Objects are matched by `type`, and strings by their value.
fn merge_list(mut items: Vec<Value>, entries: &[Value]) -> Vec<Value> {
    if entries.iter().any(|entry| entry["$patch"] == "replace") {
        let kept = entries.iter().filter(|entry| entry["$patch"].is_null());
        return kept.cloned().collect();
    }
    for entry in entries {
        let same = |item: &Value| match entry.is_object() {
            true => item["type"] == entry["type"],
            false => item == entry,
        };
        match items.iter_mut().find(|item| same(item)) {
            _ if entry["$patch"] == "delete" => items.retain(|item| !same(item)),
            Some(item) => strategic(item, entry),
            None => items.push(entry.clone()),
        }
    }
    items
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn lists_are_merged_unless_a_directive_says_otherwise() {
        let mut object = json!({
            "finalizers": ["a", "b"],
            "conditions": [{"type": "A", "status": "True"}, {"type": "B"}],
            "addresses": [{"type": "InternalIP"}],
            "ingress": [1],
        });
        let patch = json!({
            "$deleteFromPrimitiveList/finalizers": ["a"],
            "finalizers": ["b", "c"],
            "conditions": [{"type": "A", "reason": "R"}, {"type": "B", "$patch": "delete"}],
            "addresses": [{"type": "Hostname"}, {"$patch": "replace"}],
            "ingress": null,
        });
        strategic(&mut object, &patch);
        let wanted = json!({
            "finalizers": ["b", "c"],
            "conditions": [{"type": "A", "status": "True", "reason": "R"}],
            "addresses": [{"type": "Hostname"}],
        });
        assert_eq!(object, wanted);
    }
}
