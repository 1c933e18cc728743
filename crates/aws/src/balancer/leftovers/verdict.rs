//! Whose a departed Service's remains are.

use super::search::{Remains, Search};
use crate::balancer::names::client_rule_owner;

pub(super) enum Verdict {
    /// With the proof.
    Ours(&'static str),
    Doubtful(String),
    Anothers,
}

pub(super) fn of(remains: &Remains, search: &Search) -> Verdict {
    let is_node = |id: &&String| search.nodes.contains(id.as_str());
    let live = remains
        .members
        .iter()
        .filter(|id| search.instances.is_live(id));
    let (nodes, strangers): (Vec<_>, Vec<_>) = live.partition(is_node);
    let holders = || remains.rules.iter().map(|(group, _)| &group.id);
    let has_rule_on_nodes = holders().any(|id| search.node_groups.contains(id));
    let mut neighbours = holders().flat_map(|id| search.instances.in_group(id));
    let neighbour = neighbours
        .find(|id| !is_node(id))
        .filter(|_| nodes.is_empty());
    let stranger = strangers.first().copied().or(neighbour);
    if remains.is_anothers || stranger.is_some() && nodes.is_empty() && !has_rule_on_nodes {
        return Verdict::Anothers;
    }
    let doubt = match (stranger, remains.doubt, heir(remains, search)) {
        (Some(id), ..) => format!("it leads to {id}, which is not one of our Nodes"),
        (_, Some(doubt), _) => doubt.to_owned(),
        (.., Some(heir)) => {
            format!("{heir} has its node port now, and gets its clients by one of its rules")
        }
        _ if !nodes.is_empty() => {
            return Verdict::Ours("it leads to our Nodes and to no other machine");
        }
        _ if has_rule_on_nodes => {
            return Verdict::Ours("a security group that only our Nodes have holds its rule");
        }
        _ => "it leads to no machine, and a cluster's name is no proof".to_owned(),
    };
    Verdict::Doubtful(doubt)
}

/// A served Service that made no rule of its own, because the departed one had left the same.
fn heir(remains: &Remains, search: &Search) -> Option<String> {
    let mut served = search
        .intent
        .services
        .values()
        .filter(|it| !it.service.ingress.is_empty());
    let heir = served.find(|it| {
        let basics = &it.parsed.basics;
        let mut clients = remains
            .rules
            .iter()
            .filter(|(_, rule)| client_rule_owner(rule).is_some());
        basics.is_network
            && clients.any(|(_, rule)| {
                basics.node_ports.iter().any(|port| rule.is_for_port(*port))
                    && basics.allows(&rule.source)
            })
    });
    heir.map(|it| it.service.qualified_name())
}
