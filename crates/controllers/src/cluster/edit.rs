//! Writes to the cluster as data: the client sends them, and a dry run lists them.

use std::collections::BTreeMap;

use ipnet::IpNet;
use jiff::Timestamp;
use k8s_openapi::{api::core::v1::Taint, apimachinery::pkg::apis::meta::v1::Time};
use kubemoor_model::{Address, Difference, ProviderId, labels::Pairs};
use serde_json::{Value, json};

use super::{Condition, NodeRecord};

/// A write, and why it is wanted.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Edit<P> {
    pub(crate) patch: P,
    pub(crate) reason: &'static str,
    /// It evicts pods.
    pub(crate) destructive: bool,
}

impl<P> Edit<P> {
    pub(crate) fn new(patch: P, reason: &'static str) -> Self {
        Self {
            patch,
            reason,
            destructive: false,
        }
    }
}

/// One write to a Node. A write to the status can set metadata too, but not the spec.
pub(crate) type NodeEdit = Edit<Vec<NodePatch>>;

/// One thing that a write does to a Node.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum NodePatch {
    /// Sets these labels, and leaves the others.
    Labels(BTreeMap<String, String>),
    RemoveLabel(String),
    /// Cordons or uncordons.
    Unschedulable(bool),
    /// Sets or removes an annotation.
    Annotation(&'static str, Option<String>),
    ProviderId(ProviderId),
    PodCidrs(Vec<IpNet>),
    /// Replaces all taints.
    Taints(Vec<Taint>),
    /// Replaces all addresses.
    Addresses(Vec<Address>),
    Condition(Condition),
    RemoveCondition(&'static str),
}

impl NodePatch {
    pub(crate) fn labels<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Option<Self> {
        let owned = |(key, value): (&str, &str)| (key.to_owned(), value.to_owned());
        let labels = BTreeMap::from_iter(pairs.into_iter().map(owned));
        (!labels.is_empty()).then_some(Self::Labels(labels))
    }

    /// A write of this alone.
    pub(crate) fn because(self, reason: &'static str) -> NodeEdit {
        Edit::new(vec![self], reason)
    }

    pub(super) fn is_of_status(&self) -> bool {
        matches!(
            self,
            Self::Addresses(_) | Self::Condition(_) | Self::RemoveCondition(_)
        )
    }

    /// Adds it to a strategic merge patch of `node`. Taints have no merge key, so they are replaced.
    pub(super) fn add_to(&self, body: &mut Value, node: &NodeRecord, now: Timestamp) {
        match self {
            Self::Labels(labels) => {
                for (key, value) in labels {
                    body["metadata"]["labels"][key] = json!(value);
                }
            }
            Self::RemoveLabel(key) => body["metadata"]["labels"][key] = Value::Null,
            Self::Unschedulable(is) => body["spec"]["unschedulable"] = json!(is.then_some(true)),
            Self::Annotation(key, value) => body["metadata"]["annotations"][*key] = json!(value),
            Self::ProviderId(id) => body["spec"]["providerID"] = json!(id),
            Self::PodCidrs(cidrs) => {
                body["spec"]["podCIDR"] = json!(cidrs.first());
                body["spec"]["podCIDRs"] = json!(cidrs);
            }
            Self::Taints(taints) => body["spec"]["taints"] = json!(taints),
            Self::Addresses(addresses) => {
                // Without the directive the server merges by type, which corrupts two of one type.
                let entries = addresses.iter().map(|address| json!(address));
                body["status"]["addresses"] =
                    entries.chain([json!({"$patch": "replace"})]).collect();
            }
            Self::Condition(Condition {
                kind,
                status,
                reason,
                message,
            }) => {
                let mut entry =
                    json!({"type": kind, "status": status, "reason": reason, "message": message});
                entry["lastHeartbeatTime"] = json!(Time(now));
                if node
                    .condition(kind)
                    .is_none_or(|known| known.status != *status)
                {
                    entry["lastTransitionTime"] = json!(Time(now));
                }
                body["status"]["conditions"] = json!([entry]);
            }
            Self::RemoveCondition(kind) => {
                body["status"]["conditions"] = json!([{"type": kind, "$patch": "delete"}]);
            }
        }
    }

    /// Does to `node` what the API server would, and returns what differs.
    pub(super) fn apply(&self, node: &mut NodeRecord) -> Vec<Difference> {
        let of_condition = |it: &Condition| format!("{}={} ({})", it.kind, it.status, it.reason);
        let mut conditions = node.conditions.clone();
        match self {
            Self::Labels(labels) => (labels.iter())
                .filter_map(|(key, value)| set(&mut node.labels, "labels", key, Some(value)))
                .collect(),
            Self::RemoveLabel(key) => Vec::from_iter(set(&mut node.labels, "labels", key, None)),
            Self::Unschedulable(is) => {
                let was = std::mem::replace(&mut node.unschedulable, *is);
                let [from, to] = [was, *is].map(|it| Some(it.to_string()));
                Vec::from_iter(Difference::of("spec.unschedulable", from, to))
            }
            Self::Annotation(key, value) => Vec::from_iter(set(
                &mut node.annotations,
                "annotations",
                key,
                value.as_ref(),
            )),
            Self::ProviderId(id) => {
                let before = node
                    .provider_id
                    .replace(id.clone())
                    .map(|it| it.to_string());
                Vec::from_iter(Difference::of(
                    "spec.providerID",
                    before,
                    Some(id.to_string()),
                ))
            }
            Self::PodCidrs(cidrs) => replace(
                &mut node.pod_cidrs,
                cidrs,
                "spec.podCIDRs",
                IpNet::to_string,
            ),
            Self::Taints(taints) => replace(&mut node.taints, taints, "spec.taints", |it| {
                format!("{}:{}", it.key, it.effect)
            }),
            Self::Addresses(addresses) => {
                replace(&mut node.addresses, addresses, "status.addresses", |it| {
                    format!("{} {}", it.kind, it.address)
                })
            }
            Self::Condition(condition) => {
                conditions.retain(|known| known.kind != condition.kind);
                conditions.push(condition.clone());
                replace(
                    &mut node.conditions,
                    &conditions,
                    "status.conditions",
                    of_condition,
                )
            }
            Self::RemoveCondition(kind) => {
                conditions.retain(|known| known.kind != *kind);
                replace(
                    &mut node.conditions,
                    &conditions,
                    "status.conditions",
                    of_condition,
                )
            }
        }
    }
}

fn set(pairs: &mut Pairs, map: &str, key: &str, value: Option<&String>) -> Option<Difference> {
    let before = pairs.get(key).map(str::to_owned);
    let others = pairs.iter().filter(|(other, _)| *other != key);
    *pairs = others.chain(value.map(|value| (key, &**value))).collect();
    Difference::of(format!("metadata.{map}[{key}]"), before, value.cloned())
}

fn replace<T: Clone>(
    list: &mut Vec<T>,
    new: &[T],
    field: &str,
    show: impl Fn(&T) -> String,
) -> Vec<Difference> {
    let joined =
        |all: &[T]| (!all.is_empty()).then(|| Vec::from_iter(all.iter().map(&show)).join(", "));
    let before = std::mem::replace(list, new.to_vec());
    Vec::from_iter(Difference::of(field, joined(&before), joined(new)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_condition_keeps_its_transition_time_until_its_status_changes() {
        let node = NodeRecord::from_json(
            json!({"status": {"conditions": [{"type": "A", "status": "True"}]}}),
        );
        let has_new_time = |status| {
            let mut body = json!({});
            NodePatch::Condition(Condition::new("A", status, "Why", "")).add_to(
                &mut body,
                &node,
                Timestamp::UNIX_EPOCH,
            );
            body["status"]["conditions"][0]["lastTransitionTime"].is_string()
        };
        assert_eq!(["True", "False"].map(has_new_time), [false, true]);
    }
}
