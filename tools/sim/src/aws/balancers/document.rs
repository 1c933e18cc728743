//! Requests and resources as JSON, which is how the load balancers' state is kept.

use std::collections::BTreeMap;

use aws_lc_rs::digest;
use serde_json::{Value, json};

use crate::aws::query::{Outcome, Params, Refusal, element};
use crate::aws::world::World;

/// The parameters as a tree of texts. `shape` lists those allowed, with `N` for a position and a
/// leading `!` for one that is required. ELB's `.member` is left out of it.
pub(super) fn parse(params: Params, shape: &str, marker: Option<&str>) -> Outcome<Value> {
    let allowed: Vec<String> = (shape.split_whitespace())
        .map(|field| match marker {
            Some(marker) => format!("{field}.").replace(".N.", &format!(".{marker}.N.")),
            None => format!("{field}."),
        })
        .collect();
    let mut tree = json!({});
    for (name, value) in params.into_pairs() {
        let general: String = (name.split('.'))
            .map(|part| {
                part.parse::<u16>()
                    .map_or(format!("{part}."), |_| "N.".into())
            })
            .collect();
        let mut fields = allowed.iter().map(|field| field.trim_start_matches('!'));
        if fields.clone().any(|field| field == general) {
            insert(&mut tree, &name, value.into());
        } else if value.is_empty() && fields.any(|field| field.starts_with(&general)) {
            insert(&mut tree, &name, json!([]));
        } else {
            return Err(invalid(format!("The parameter {name} is not recognized")));
        }
    }
    for field in allowed.iter().filter_map(|field| field.strip_prefix('!')) {
        let name = field.split('.').next().unwrap_or_default();
        if tree[name].is_null() {
            return Err(invalid(format!("The parameter {name} is required")));
        }
    }
    Ok(tree)
}

fn insert(mut place: &mut Value, name: &str, value: Value) {
    for part in name.split('.').filter(|part| *part != "member") {
        place = match part.parse::<usize>() {
            Ok(position) => {
                let mut items = place.as_array_mut().map(std::mem::take).unwrap_or_default();
                items.resize(items.len().max(position).max(1), Value::Null);
                *place = Value::Array(items);
                &mut place[position.saturating_sub(1)]
            }
            Err(_) => &mut place[part],
        };
    }
    *place = value;
}

/// Fields whose names begin with `_` are not shown.
pub(super) fn xml(value: &Value, item: &str) -> String {
    let wrap = |name: &str, value: &Value| match value {
        Value::Null => String::new(),
        Value::String(text) => element(name, text),
        _ => format!("<{name}>{}</{name}>", xml(value, item)),
    };
    match value {
        Value::Object(fields) => (fields.iter())
            .filter(|(name, _)| !name.starts_with('_'))
            .map(|(name, value)| wrap(name, value))
            .collect(),
        Value::Array(items) => items.iter().map(|value| wrap(item, value)).collect(),
        other => other.to_string(),
    }
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(super) fn number<T: std::str::FromStr>(value: &Value) -> Option<T> {
    text(value).parse().ok()
}

pub(super) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(super) fn or(value: &Value, default: &str) -> Value {
    value.as_str().unwrap_or(default).into()
}

/// Adds to a list, which is kept sorted so that equal states compare equal.
pub(super) fn add(set: &mut Value, items: impl IntoIterator<Item = Value>) {
    let mut all: Vec<_> = list(set).iter().cloned().chain(items).collect();
    all.sort_by_cached_key(Value::to_string);
    all.dedup();
    *set = all.into();
}

pub(super) fn sorted(items: &Value) -> Value {
    let mut set = Value::Null;
    add(&mut set, list(items).to_vec());
    set
}

pub(super) fn remove(set: &mut Value, unwanted: impl Fn(&Value) -> bool) {
    *set = list(set)
        .iter()
        .filter(|item| !unwanted(item))
        .cloned()
        .collect();
}

/// A list of keys and values as an object.
pub(super) fn pairs(items: &Value) -> BTreeMap<String, Value> {
    let pair = |item: &Value| (text(&item["Key"]).to_owned(), or(&item["Value"], ""));
    list(items).iter().map(pair).collect()
}

pub(super) fn unpair(object: &Value, [key, value]: [&str; 2]) -> Value {
    let fields = object.as_object().into_iter().flatten();
    fields.map(|(k, v)| json!({key: k, value: v})).collect()
}

/// Digits that follow from a name, so that two controllers' work can be compared.
pub(super) fn serial(name: &str, length: usize) -> String {
    hex::encode(digest::digest(&digest::SHA256, name.as_bytes()))[..length].to_owned()
}

pub(super) fn invalid(message: impl Into<String>) -> Refusal {
    Refusal::bad("ValidationError", message)
}

pub(super) fn require(holds: bool, code: &'static str, message: &str) -> Outcome<()> {
    holds
        .then_some(())
        .ok_or_else(|| Refusal::bad(code, message))
}

/// An absent number passes.
pub(super) fn within(object: &Value, field: &str, least: u32, most: u32) -> Outcome<()> {
    let fits = |text: &str| text.parse().is_ok_and(|n| (least..=most).contains(&n));
    let message = format!("{field} must be between {least} and {most}");
    require(
        object[field].as_str().is_none_or(fits),
        "ValidationError",
        &message,
    )
}

/// Every certificate of ACM exists, unless its ARN has the word `missing` or is really a list.
pub(super) fn check_certificate(arn: &Value) -> Outcome<()> {
    let exists = text(arn).starts_with("arn:aws:acm:")
        && !["missing", ","].iter().any(|it| text(arn).contains(it));
    require(
        exists,
        "CertificateNotFound",
        &format!("Certificate {arn} not found"),
    )
}

/// ELB may write to every bucket, unless its name has the word `denied`.
pub(super) fn check_bucket(name: &Value) -> Outcome<()> {
    let message = format!("Access Denied for bucket: {}", text(name));
    require(
        !text(name).contains("denied"),
        "InvalidConfigurationRequest",
        &message,
    )
}

/// The resources that a read names in `field`, or all of the kind if it names none. One that is
/// `absent` fails the whole call.
pub(super) fn chosen(
    world: &mut World,
    request: &Value,
    (kind, absent): (&str, &'static str),
    field: &str,
) -> Outcome<Vec<Value>> {
    let names = list(&request[field]);
    if names.is_empty() {
        return Ok(world.resources.all(kind).cloned().collect());
    }
    let message = "Up to 20 resources can be described at a time";
    require(names.len() <= 20, "ValidationError", message)?;
    let find = |name| Ok(world.resources.edit(kind, text(name), absent)?.clone());
    names.iter().map(find).collect()
}

/// One page of an ELB listing. A marker is the `key` of the last item shown.
pub(super) fn page(
    request: &Value,
    name: &str,
    key: &str,
    mut items: Vec<Value>,
) -> Outcome<Value> {
    within(request, "PageSize", 1, 400)?;
    let size = text(&request["PageSize"]).parse().unwrap_or(400);
    items.retain(|item| text(&item[key]) > text(&request["Marker"]));
    items.sort_by(|a, b| text(&a[key]).cmp(text(&b[key])));
    let next = (size < items.len()).then(|| items[size - 1][key].clone());
    items.truncate(size);
    Ok(json!({name: items, "NextMarker": next}))
}
