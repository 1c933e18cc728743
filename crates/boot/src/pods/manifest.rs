//! From a manifest's text to the Pods in it.

use kubemoor_input::yaml::{self, Tally};
use kubemoor_model::decode_text;
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

pub(super) const SIZE_LIMIT: usize = 1 << 20;

/// Each Pod, and where in the text it is.
pub(super) fn pods(text: &str, tally: &mut Tally) -> Result<Vec<(String, Value)>, String> {
    let mut pods = Vec::new();
    for (index, mut document) in documents(text)?.into_iter().enumerate() {
        tally.add(&document)?;
        drop_zero_fractions(&mut document);
        let place = format!("document {}", index + 1);
        if !matches!(document["kind"].as_str(), Some("PodList" | "List")) {
            pods.push((place, document));
            continue;
        }
        let is_typed = document["kind"] == "PodList";
        let items = match document.get_mut("items").map(Value::take) {
            Some(Value::Array(items)) => items,
            Some(Value::Null) => Vec::new(),
            _ => return Err(format!("{place}: items: expected a list of Pods")),
        };
        for (index, mut item) in items.into_iter().enumerate() {
            // The items of a typed list may leave out what a file of their own needs.
            if let Some(fields) = item.as_object_mut().filter(|_| is_typed) {
                fields.entry("apiVersion").or_insert("v1".into());
                fields.entry("kind").or_insert("Pod".into());
            }
            pods.push((format!("{place}, items[{index}]"), item));
        }
    }
    Ok(pods)
}

/// Kubernetes takes `80.0` for a whole number in YAML, but not in the JSON that we write.
fn drop_zero_fractions(value: &mut Value) {
    match value {
        Value::Object(fields) => fields.values_mut().for_each(drop_zero_fractions),
        Value::Array(items) => items.iter_mut().for_each(drop_zero_fractions),
        Value::Number(number) if number.is_f64() => {
            let shortest = number.as_f64().unwrap_or_default().to_string();
            if let Ok(whole) = shortest.parse::<i64>() {
                *number = whole.into();
            }
        }
        _ => {}
    }
}

/// The documents that aren't empty, read as Kubernetes reads YAML: `0644` is octal, `yes` is true.
pub(super) fn documents(text: &str) -> Result<Vec<Value>, String> {
    if text.len() > SIZE_LIMIT {
        return Err(format!("it is over the limit of {SIZE_LIMIT} bytes"));
    }
    if text.contains('\0') {
        return Err("it holds NUL bytes, as UTF-16 does; save it as UTF-8".into());
    }
    // Files that were joined together have a byte order mark each, so any line may start with one.
    let lines = text.split_inclusive('\n').map(str::as_bytes);
    let text: Result<String, _> = lines.map(decode_text).collect();
    let text = text.map_err(|error| format!("it {error}"))?;
    let mut options = yaml::options();
    options.legacy_octal_numbers = true;
    options.duplicate_keys = DuplicateKeyPolicy::LastWins;
    let mut documents: Vec<Value> = serde_saphyr::from_multiple_with_options(&text, options)
        .map_err(|error| describe(&error) + &yaml::hint(&text))?;
    documents.retain(|document| !document.is_null());
    // The last of a repeated key counts, as for the kubelet. That must not cost a whole Pod.
    let specs = text
        .split(['\n', '\r'])
        .filter(|line| line.starts_with("spec:"));
    if specs.count() > documents.len() {
        return Err("a document has two specs; put a line of --- between Pods".into());
    }
    Ok(documents)
}

fn describe(error: &serde_saphyr::Error) -> String {
    // The parser may quote a key of any length.
    yaml::excess(error)
        .unwrap_or_else(|| format!("not valid YAML or JSON: {:.300}", error.to_string()))
}
