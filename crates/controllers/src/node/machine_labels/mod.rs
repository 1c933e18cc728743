//! The labels that a Node doesn't write itself: its machine's capacity type, and chosen tags.
//!
//! What each Node should have is remembered, so a label that it falsifies is put right with no
//! call to the cloud.

mod settings;

use std::{collections::HashMap, sync::Arc};

use kubemoor_model::{
    Capacity, Detail, Event, EventReason, Sighting,
    labels::{Pairs, is_usable_value},
    quoted,
};
use parking_lot::Mutex;

pub use self::settings::{CapacityLabel, LabelSettings, TagLabel};
use super::plan::agent_keeps_addresses;
use crate::{
    cluster::{Edit, NodeEdit, NodePatch, NodeRecord},
    keys::{CAPACITY_LABEL, TAG_LABEL_PREFIX},
};

const WHY: &str = "these labels come from the cloud's record of its machine";

pub(crate) struct MachineLabels {
    settings: LabelSettings,
    /// By the Node's name.
    wanted: Mutex<HashMap<Arc<str>, Wanted>>,
}

/// A Node's UID, and the labels that it should have.
type Wanted = (Arc<str>, Pairs);

impl MachineLabels {
    pub(crate) fn new(settings: LabelSettings) -> Self {
        let wanted = Mutex::default();
        Self { settings, wanted }
    }

    /// Whether the periodic refresh must read the machines' tags.
    pub(super) fn follows_tags(&self) -> bool {
        !self.settings.tags.is_empty()
    }

    /// Whether `node` should have any of the labels.
    pub(super) fn covers(&self, node: &NodeRecord) -> bool {
        let by_capacity = match self.settings.capacity {
            CapacityLabel::All => true,
            CapacityLabel::None => false,
            CapacityLabel::Initialised => {
                agent_keeps_addresses(node)
                    || node.labels.get(CAPACITY_LABEL).is_some()
                    || self.wanted_by(node).is_some()
            }
        };
        by_capacity || self.follows_tags()
    }

    /// Whether `node` is covered, and its machine has yet to be read.
    pub(super) fn awaits_sighting(&self, node: &NodeRecord) -> bool {
        !node.is_uninitialized() && self.covers(node) && self.wanted_by(node).is_none()
    }

    /// Takes in a read of `node`'s machine, and says why it can't have a label that was asked for.
    pub(super) fn learn(&self, node: &NodeRecord, seen: &Sighting) -> Vec<Event> {
        let is_complete = match seen.detail {
            Detail::Power => false,
            Detail::Addresses => seen.capacity.is_some(),
            Detail::Identity => true,
        };
        let known = self.wanted_by(node);
        // A sighting may have the tags and lack the capacity type, which doesn't change.
        if !is_complete && (seen.detail == Detail::Power || known.is_none()) {
            return Vec::new();
        }
        let earlier = known.as_ref().and_then(|it| it.get(CAPACITY_LABEL));
        let capacity = match seen.capacity {
            Some(Capacity::Spot) => Some("spot"),
            Some(Capacity::OnDemand) => Some("on-demand"),
            // A failed read is no reason to remove the label. On a tainted Node it is the kubelet's.
            None if node.is_uninitialized() => earlier,
            None => earlier.or(node.labels.get(CAPACITY_LABEL)),
        };
        let (labels, doubts) = wanted(&self.settings, node, seen, capacity);
        (self.wanted.lock()).insert(node.name.clone(), (node.uid.clone(), labels));
        let is_asked = self.follows_tags() || self.settings.capacity == CapacityLabel::All;
        let doubts = doubts.into_iter().filter(|_| is_asked);
        Vec::from_iter(doubts.map(|why| EventReason::LabelsWithheld.because(why)))
    }

    pub(super) fn forget(&self, name: &str) {
        self.wanted.lock().remove(name);
    }

    /// `edit`, and in the same write whatever puts `node`'s labels right.
    pub(super) fn add_to(&self, edit: Option<NodeEdit>, node: &NodeRecord) -> Option<NodeEdit> {
        let mut edit = edit.unwrap_or(Edit::new(Vec::new(), WHY));
        if !node.is_unmanaged() {
            let wanted = self.wanted_by(node);
            (edit.patch).extend(corrections(&self.settings, node, wanted.as_ref()));
        }
        (!edit.patch.is_empty()).then_some(edit)
    }

    fn wanted_by(&self, node: &NodeRecord) -> Option<Pairs> {
        let all = self.wanted.lock();
        let (uid, labels) = all.get(&node.name)?;
        (*uid == node.uid).then(|| labels.clone())
    }
}

/// The labels that `node` should have, and why it can't have others.
fn wanted(
    settings: &LabelSettings,
    node: &NodeRecord,
    seen: &Sighting,
    capacity: Option<&str>,
) -> (Pairs, Vec<String>) {
    let id = &seen.machine.provider_id;
    if !seen.machine.bears_name(&node.name) {
        let why = format!(
            "The Node gets no label from {id}: the machine has another name, and a kubelet can give any provider ID"
        );
        return (Pairs::default(), vec![why]);
    }
    let capacity = capacity.filter(|_| settings.capacity != CapacityLabel::None);
    let mut labels = Vec::from_iter(capacity.map(|value| (CAPACITY_LABEL, value)));
    let mut doubts = Vec::new();
    for TagLabel { key, label } in &settings.tags {
        let is_it = |found: &str| match id.policy().tag_keys_ignore_case {
            true => found.eq_ignore_ascii_case(key),
            false => found == key,
        };
        match seen.tags.iter().find(|(found, _)| is_it(found)) {
            Some((_, value)) if value.is_empty() || is_usable_value(value) => {
                labels.push((label, value));
            }
            Some((_, value)) => doubts.push(format!(
                "The Node gets no label {label}: no label can hold {}, the value of its machine's tag {key}",
                quoted(value)
            )),
            None => {}
        }
    }
    (labels.into_iter().collect(), doubts)
}

/// Until the machine has been read, only the labels of tags that are no longer chosen go.
fn corrections(
    settings: &LabelSettings,
    node: &NodeRecord,
    wanted: Option<&Pairs>,
) -> Vec<NodePatch> {
    let is_chosen = |key: &str| {
        (key == CAPACITY_LABEL && settings.capacity != CapacityLabel::None)
            || settings.tags.iter().any(|tag| tag.label == key)
    };
    let is_false = |key: &&str| match is_chosen(key) {
        true => wanted.is_some_and(|wanted| wanted.get(key).is_none()),
        false => key.starts_with(TAG_LABEL_PREFIX),
    };
    let removals = node.labels.iter().map(|(key, _)| key).filter(is_false);
    let all = wanted.into_iter().flat_map(Pairs::iter);
    let lacking = all.filter(|(key, value)| node.labels.get(key) != Some(*value));
    (removals.map(|key| NodePatch::RemoveLabel(key.into())))
        .chain(NodePatch::labels(lacking))
        .collect()
}

#[cfg(test)]
mod tests {
    use kubemoor_model::{Machine, Power, ProviderId};
    use serde_json::{Value, json};

    use super::*;

    const VM: &str =
        "azure:///subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/virtualMachines/a";

    /// The labels with which a Node that had `labels` ends up, and how many Events it gets.
    fn outcome(name: &str, id: &str, labels: Value) -> (Value, usize) {
        let tags = ["team", "cost", "edge=node-role.kubernetes.io/edge"];
        let keeper = MachineLabels::new(LabelSettings {
            tags: tags.map(|tag| tag.parse().unwrap()).into(),
            ..LabelSettings::default()
        });
        let tags = json!({"Team": "docks", "cost": "a b", "edge": "", "secret": "x"});
        let seen = Sighting {
            machine: Machine::new(ProviderId::new(id)),
            detail: Detail::Identity,
            power: Power::Running,
            created: None,
            incarnation: None,
            account: None,
            capacity: Some(Capacity::Spot),
            tags: serde_json::from_value(tags).unwrap(),
        };
        let node = NodeRecord::from_json(json!({"metadata": {"name": name, "labels": labels}}));
        let events = keeper.learn(&node, &seen);
        let node = node.after(keeper.add_to(None, &node));
        assert_eq!(keeper.add_to(None, &node), None);
        let labels = node.labels.iter().map(|(key, value)| (key, json!(value)));
        (Value::from_iter(labels), events.len())
    }

    #[test]
    fn false_labels_are_put_right_and_others_stay() {
        let had = json!({CAPACITY_LABEL: "on-demand", "tag.kubemoor.io/cost": "0", "tag.kubemoor.io/old": "x", "team": "b"});
        let mut right =
            json!({CAPACITY_LABEL: "spot", "node-role.kubernetes.io/edge": "", "team": "b"});
        assert_eq!(outcome("a", "gce://p/z/a", had.clone()), (right.clone(), 1));
        right["tag.kubemoor.io/team"] = json!("docks");
        assert_eq!(outcome("a", VM, had), (right, 1));
    }

    #[test]
    fn another_machines_provider_id_earns_no_label() {
        let had = json!({CAPACITY_LABEL: "spot", "node-role.kubernetes.io/edge": ""});
        assert_eq!(outcome("b", VM, had), (json!({}), 1));
    }

    #[test]
    fn by_default_a_node_that_was_taken_over_is_left_alone() {
        let keeper = MachineLabels::new(LabelSettings::default());
        let awaits = |metadata| {
            keeper.awaits_sighting(&NodeRecord::from_json(json!({"metadata": metadata})))
        };
        assert!(!awaits(json!({})));
        assert!(awaits(json!({"labels": {CAPACITY_LABEL: "spot"}})));
        assert!(awaits(
            json!({"annotations": {"kubemoor.io/addresses-kept-by": "agent"}})
        ));
    }

    #[test]
    fn a_capacity_type_that_cannot_be_read_leaves_an_initialised_nodes_label() {
        let seen = Sighting {
            machine: Machine::new(ProviderId::new(VM)),
            detail: Detail::Identity,
            power: Power::Running,
            created: None,
            incarnation: None,
            account: None,
            capacity: None,
            tags: Default::default(),
        };
        let taint = json!({"key": crate::keys::UNINITIALIZED_TAINT, "effect": "NoSchedule"});
        for (taints, kept) in [(json!([]), Some("spot")), (json!([taint]), None)] {
            let keeper = MachineLabels::new(LabelSettings::default());
            let node = NodeRecord::from_json(json!({
                "metadata": {"name": "a", "labels": {CAPACITY_LABEL: "spot"}},
                "spec": {"taints": taints},
            }));
            keeper.learn(&node, &seen);
            let node = node.after(keeper.add_to(None, &node));
            assert_eq!(node.labels.get(CAPACITY_LABEL), kept);
        }
    }
}
