//! From the route tables and the cluster's wishes to writes. No I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use ipnet::IpNet;
use kubemoor_model::{
    Change, Plan, ProviderId, RouteStatus, Subject,
    routes::{HopStyle, NewRoute, NextHop, Route, RouteEdit, RouteIntent, Target, Ties, decide},
};

use crate::{
    api::{Instance, RouteTable, TableRoute},
    cluster::Cluster,
    machines::{Found, bare_id},
};

/// One table, and the instances that lack a route in it.
pub(crate) struct Table {
    pub(super) id: String,
    vpc: String,
    pub(super) routes: Vec<Route>,
    /// By instance ID: how to lead a route to it, or why none can.
    hops: HashMap<String, Result<Hop, String>>,
}

/// How to lead a route to an instance.
#[derive(Clone)]
pub(crate) struct Hop {
    pub(super) instance: String,
    /// Its primary interface, if it has several: EC2 then won't take the instance's ID.
    pub(super) interface: Option<String>,
    pub(super) checks_source_dest: bool,
    /// It has the cluster's tag.
    is_tagged: bool,
}

/// The writes for one destination.
pub(crate) struct Step {
    pub(super) table: String,
    pub(super) remove: Option<Route>,
    pub(super) add: Option<(IpNet, Hop)>,
    pub(super) change: Change,
}

/// A Node is routed once each table has its routes.
pub(super) fn plan(
    tables: &[Table],
    intent: &RouteIntent,
    held: &BTreeSet<Subject>,
) -> Plan<Step, RouteStatus> {
    let (mut steps, mut reports) = (Vec::new(), BTreeMap::new());
    for table in tables {
        for (subject, mut status) in table.plan(intent, held, &mut steps) {
            if let RouteStatus::Waiting(why) | RouteStatus::Refused(why) = &mut status
                && tables.len() > 1
            {
                *why = format!("in {}, {why}", table.id);
            }
            (reports.entry(subject).or_insert(RouteStatus::Routed)).merge(status);
        }
    }
    Plan {
        stages: vec![steps],
        reports,
    }
}

impl Table {
    pub(super) fn of(table: &RouteTable) -> Self {
        Self {
            id: table.route_table_id.clone(),
            vpc: table.vpc_id.clone(),
            routes: table.route_set.iter().filter_map(neutral).collect(),
            hops: HashMap::new(),
        }
    }

    /// The instances that would get a route, and those of no Node that would lose one.
    pub(super) fn instances_in_question(
        &self,
        intent: &RouteIntent,
        ties: &Ties,
    ) -> BTreeSet<String> {
        let edits = decide(&self.routes, HopStyle::Machine, intent, &BTreeSet::new()).edits;
        let added = edits
            .iter()
            .filter_map(|edit| Some(&edit.add.as_ref()?.next_hop));
        let removed = edits.iter().filter_map(|edit| edit.remove.as_ref());
        let strange = removed.filter(|route| !ties.is_familiar(route));
        let hops = added.chain(strange.map(|route| &route.next_hop));
        hops.filter_map(instance_of).map(str::to_owned).collect()
    }

    /// A route to an instance that is no Node's is ours only if the instance has the cluster's tag.
    pub(super) fn note_instances(&mut self, found: &Found, cluster: Option<&Cluster>, ties: &Ties) {
        let is_tagged = |it: &Instance| cluster.is_some_and(|cluster| cluster.marks(&it.tag_set));
        for (id, instance) in &found.instances {
            let hop = hop_to(instance, &self.vpc, is_tagged(instance));
            self.hops.insert(id.clone(), hop);
        }
        for route in self.routes.iter_mut().filter(|it| !ties.is_familiar(it)) {
            let Some(id) = instance_of(&route.next_hop) else {
                continue;
            };
            let doubt = match found.instances.get(id) {
                Some(it) if is_tagged(it) || it.instance_state.name == "terminated" => continue,
                Some(_) => "lacks the cluster's tag",
                None if found.failed.contains_key(id) => "can't be read",
                None => continue,
            };
            route.next_hop = NextHop::Other(format!("{id}, which {doubt}"));
        }
    }

    fn plan(
        &self,
        intent: &RouteIntent,
        held: &BTreeSet<Subject>,
        steps: &mut Vec<Step>,
    ) -> BTreeMap<Subject, RouteStatus> {
        // Nobody is held yet, so that a refusal stands whoever is backing off.
        let decision = decide(&self.routes, HopStyle::Machine, intent, &BTreeSet::new());
        let mut reports = decision.reports;
        let named_alike = intent.nodes.iter().filter(|node| {
            matches!(&node.target, Target::Machine(machine, _) if machine.bears_name(&node.name))
        });
        let named_alike = HashSet::from_iter(named_alike.map(|node| &*node.name));
        for edit in decision.edits {
            match self.step(&edit, &named_alike) {
                Ok(step) => steps.extend(step.filter(|_| !held.contains(&edit.subject))),
                Err(reason) => drop(reports.insert(edit.subject, RouteStatus::Refused(reason))),
            }
        }
        reports
    }

    /// `named_alike` are the Nodes whose instances bear their names.
    fn step(&self, edit: &RouteEdit, named_alike: &HashSet<&str>) -> Result<Option<Step>, String> {
        let add = match &edit.add {
            Some(new) => match self.hop(new, named_alike.contains(&*new.node_name))? {
                Some(hop) => Some((new.destination, hop)),
                None => return Ok(None),
            },
            None => None,
        };
        let removed = edit.remove.as_ref().map(|route| route.destination);
        let Some(destination) = add
            .as_ref()
            .map(|(destination, _)| *destination)
            .or(removed)
        else {
            return Ok(None);
        };
        let mut change = edit.change(format!("route {destination} in {}", self.id));
        if let Some((_, hop)) = add.as_ref().filter(|(_, hop)| hop.checks_source_dest) {
            change.reason += &format!(
                ", and {} needs its source/destination check off",
                hop.instance
            );
        }
        Ok(Some(Step {
            table: self.id.clone(),
            remove: edit.remove.clone(),
            add,
            change,
        }))
    }

    /// `None` until the instance has been read, unless it is plainly the Node's own.
    fn hop(&self, new: &NewRoute, is_its_own: bool) -> Result<Option<Hop>, String> {
        let instance = instance_of(&new.next_hop)
            .ok_or("its machine is not an EC2 instance, so no route can lead to it")?;
        match self.hops.get(instance).cloned().transpose()? {
            // A Node can name any instance, and a route turns that one's check of sources off.
            Some(hop) if !hop.is_tagged && !is_its_own => Err(format!(
                "{instance} has neither the Node's name nor the cluster's tag, so it may be someone else's"
            )),
            Some(hop) => Ok(Some(hop)),
            // It is routed as if it were plain, and EC2 refuses that if it isn't.
            None => Ok(is_its_own.then(|| Hop {
                instance: instance.to_owned(),
                interface: None,
                checks_source_dest: true,
                is_tagged: false,
            })),
        }
    }
}

pub(super) fn to_instance(id: &str) -> NextHop {
    NextHop::Machine(ProviderId::new(format!("aws:///{id}")))
}

fn instance_of(hop: &NextHop) -> Option<&str> {
    match hop {
        NextHop::Machine(id) => Some(bare_id(id)).filter(|id| id.starts_with("i-")),
        _ => None,
    }
}

fn hop_to(instance: &Instance, vpc: &str, is_tagged: bool) -> Result<Hop, String> {
    let Instance {
        instance_id,
        vpc_id,
        network_interface_set: interfaces,
        ..
    } = instance;
    if !vpc.is_empty() && !vpc_id.is_empty() && vpc_id != vpc {
        return Err(format!(
            "{instance_id} is in {vpc_id}, but the route table is in {vpc}"
        ));
    }
    let primary = interfaces
        .iter()
        .min_by_key(|interface| interface.position());
    let interface = primary
        .filter(|_| interfaces.len() > 1)
        .map(|primary| primary.network_interface_id.clone());
    let checks = [
        Some(&instance.source_dest_check),
        primary.map(|primary| &primary.source_dest_check),
    ];
    Ok(Hop {
        instance: instance_id.clone(),
        interface: interface.filter(|id| !id.is_empty()),
        checks_source_dest: !checks.into_iter().flatten().any(|check| check == "false"),
        is_tagged,
    })
}

fn neutral(route: &TableRoute) -> Option<Route> {
    let destinations = [
        &route.destination_cidr_block,
        &route.destination_ipv6_cidr_block,
    ];
    let blackhole = route.state == "blackhole";
    let gateways = [
        &route.gateway_id,
        &route.nat_gateway_id,
        &route.transit_gateway_id,
        &route.vpc_peering_connection_id,
    ];
    let next_hop = match gateways.into_iter().find(|id| !id.is_empty()) {
        Some(gateway) if gateway == "local" => NextHop::Local,
        Some(gateway) => NextHop::Other(gateway.clone()),
        None if !route.instance_id.is_empty() => to_instance(&route.instance_id),
        None if route.network_interface_id.is_empty() => NextHop::Other("a gateway".to_owned()),
        // Of a terminated instance, a route keeps only the interface's ID.
        None if blackhole => NextHop::LostMachine,
        None => NextHop::Other(route.network_interface_id.clone()),
    };
    Some(Route {
        name: String::new(),
        destination: destinations
            .into_iter()
            .find_map(|text| text.parse().ok())?,
        next_hop,
        blackhole,
        named_for: None,
        signed: false,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dead_gateway_is_not_a_lost_machine() {
        let hop = |state: &str, target: &str| {
            let xml = format!(
                "<item><destinationCidrBlock>10.244.1.0/24</destinationCidrBlock><state>{state}</state>{target}</item>"
            );
            neutral(&quick_xml::de::from_str(&xml).unwrap())
                .unwrap()
                .next_hop
        };
        let interface = "<networkInterfaceId>eni-1</networkInterfaceId>";
        assert_eq!(hop("blackhole", interface), NextHop::LostMachine);
        assert_eq!(hop("active", interface), NextHop::Other("eni-1".into()));
        for gateway in [
            "<natGatewayId>nat-1</natGatewayId>",
            "<coreNetworkArn>arn</coreNetworkArn>",
        ] {
            assert!(matches!(hop("blackhole", gateway), NextHop::Other(_)));
        }
    }
}
