//! From the shared decision to GCE's writes.

use std::collections::{BTreeSet, HashMap, HashSet};

use kubemoor_model::{
    CidrSet, Plan, RouteStatus, Subject,
    routes::{HopStyle, NextHop, RouteEdit, RouteIntent, Target, decide},
};

use super::{Network, Table, names};
use crate::names::is_resource_name;

/// A route can't be changed, so a repair is a deletion and then a creation.
pub(crate) struct Step {
    pub(super) edit: RouteEdit,
    /// The name of the route that is created, or else of the one deleted.
    pub(super) name: String,
    pub(super) network: Network,
}

pub(super) fn plan(
    intent: &RouteIntent,
    table: &Table,
    held: &BTreeSet<Subject>,
) -> Plan<Step, RouteStatus> {
    let decision = decide(&table.routes, HopStyle::Machine, intent, held);
    let mut reports = decision.reports;
    let prefix = names::prefix(&intent.cluster_name);
    let dual_stack: HashSet<&str> = (intent.nodes.iter())
        .filter(|node| node.pod_cidrs.len() > 1)
        .map(|node| node.name.as_str())
        .collect();
    let mut taken = table.taken.clone();
    let (mut ready, mut later) = (Vec::new(), Vec::new());
    let deleted = decision.edits.iter().filter(|edit| edit.add.is_none());
    let deleted = deleted.filter_map(|edit| edit.remove.as_ref());
    let (freed_names, freed_ranges): (HashSet<_>, Vec<_>) =
        (deleted.map(|old| (old.name.clone(), old.destination))).unzip();
    let freed_ranges = CidrSet::from_iter(freed_ranges);
    for edit in decision.edits {
        let old_name = edit.remove.as_ref().map(|old| old.name.clone());
        let (stage, name) = match (&edit.add, old_name) {
            (Some(new), old_name) => {
                let is_dual = dual_stack.contains(new.node_name.as_str());
                let is_free =
                    |name: &String| !taken.contains(name) || old_name.as_ref() == Some(name);
                let name = names::candidates(&prefix, new, is_dual)
                    .into_iter()
                    .find(is_free);
                match usable(name) {
                    Ok(name) => {
                        taken.insert(name.clone());
                        // It waits only for a deletion that frees its name or its addresses.
                        let must_wait = freed_names.contains(&name)
                            || freed_ranges.overlap(new.destination).is_some();
                        (if must_wait { &mut later } else { &mut ready }, name)
                    }
                    Err(why) => {
                        reports.insert(edit.subject, RouteStatus::Refused(why));
                        continue;
                    }
                }
            }
            (None, Some(old_name)) => {
                taken.remove(&old_name);
                (&mut ready, old_name)
            }
            (None, None) => continue,
        };
        let network = table.network.clone();
        stage.push(Step {
            edit,
            name,
            network,
        });
    }
    for (subject, doubt) in doubts(intent, table) {
        if let Some(status @ RouteStatus::Routed) = reports.get_mut(&subject) {
            *status = RouteStatus::Unknown(doubt);
        }
    }
    let stages = vec![ready, later];
    Plan { stages, reports }
}

fn usable(name: Option<String>) -> Result<String, String> {
    match name {
        Some(name) if is_resource_name(&name) => Ok(name),
        Some(name) => Err(format!(
            "GCE allows no route named {name}: --cluster-name must start with a letter, and hold \
             only lower-case letters, digits and dashes"
        )),
        None => Err("other routes have taken the names that its route could have".to_owned()),
    }
}

/// The Nodes whose route exists, but to an instance that GCE says won't take its traffic.
///
/// Their pods may be reached all the same, by an alias range, so they aren't declared cut off.
fn doubts(intent: &RouteIntent, table: &Table) -> Vec<(Subject, String)> {
    let warnings: HashMap<_, _> = (table.routes.iter())
        .filter_map(|route| Some((route.destination, (route, table.warnings.get(&route.name)?))))
        .collect();
    let mut doubts = Vec::new();
    for node in &intent.nodes {
        for (route, warning) in node.pod_cidrs.iter().filter_map(|cidr| warnings.get(cidr)) {
            if let (Target::Machine(machine, _), NextHop::Machine(hop)) =
                (&node.target, &route.next_hop)
                && hop.names_same_machine(&machine.provider_id)
            {
                let doubt = format!("GCE says of route {}: {warning}", route.name);
                doubts.push((Subject::Node(node.name.clone()), doubt));
            }
        }
    }
    doubts
}
