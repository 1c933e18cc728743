//! From a route table and the cluster's wishes to writes. No I/O.

use std::collections::{BTreeSet, HashMap};

use ipnet::IpNet;
use kubemoor_model::{
    Change, Plan, ProviderId, RouteStatus, Subject,
    routes::{HopStyle, NewRoute, NextHop, Route, RouteEdit, RouteIntent, decide},
};

use crate::{
    api::{Instance, RouteTable, TableRoute},
    machines::bare_id,
};

/// The table, and the instances that lack a route in it.
pub(crate) struct Observed {
    table: String,
    vpc: String,
    routes: Vec<Route>,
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
}

/// The writes for one destination.
pub(crate) struct Step {
    pub(super) table: String,
    pub(super) remove: Option<Route>,
    pub(super) add: Option<(IpNet, Hop)>,
    pub(super) change: Change,
}

impl Observed {
    pub(super) fn of(table: &RouteTable) -> Self {
        Self {
            table: table.route_table_id.clone(),
            vpc: table.vpc_id.clone(),
            routes: table.route_set.iter().filter_map(neutral).collect(),
            hops: HashMap::new(),
        }
    }

    pub(super) fn instances_to_route(&self, intent: &RouteIntent) -> BTreeSet<String> {
        let edits = decide(&self.routes, HopStyle::Machine, intent, &BTreeSet::new()).edits;
        let added = edits
            .iter()
            .filter_map(|edit| instance_of(edit.add.as_ref()?));
        added.map(str::to_owned).collect()
    }

    pub(super) fn note_instances(&mut self, instances: impl Iterator<Item = Instance>) {
        for instance in instances {
            let hop = hop_to(&instance, &self.vpc);
            self.hops.insert(instance.instance_id, hop);
        }
    }

    pub(super) fn plan(
        &self,
        intent: &RouteIntent,
        held: &BTreeSet<Subject>,
    ) -> Plan<Step, RouteStatus> {
        // Nobody is held yet, so that a refusal stands whoever is backing off.
        let decision = decide(&self.routes, HopStyle::Machine, intent, &BTreeSet::new());
        let (mut steps, mut reports) = (Vec::new(), decision.reports);
        for edit in decision.edits {
            match self.step(&edit) {
                Ok(step) => steps.extend(step.filter(|_| !held.contains(&edit.subject))),
                Err(reason) => drop(reports.insert(edit.subject, RouteStatus::Refused(reason))),
            }
        }
        Plan {
            stages: vec![steps],
            reports,
        }
    }

    fn step(&self, edit: &RouteEdit) -> Result<Option<Step>, String> {
        let add = edit
            .add
            .as_ref()
            .map(|new| self.hop(new).map(|hop| (new.destination, hop)))
            .transpose()?;
        let removed = edit.remove.as_ref().map(|route| route.destination);
        let Some(destination) = add
            .as_ref()
            .map(|(destination, _)| *destination)
            .or(removed)
        else {
            return Ok(None);
        };
        let mut change = edit.change(format!("route {destination} in {}", self.table));
        if let Some((_, hop)) = add.as_ref().filter(|(_, hop)| hop.checks_source_dest) {
            change.reason += &format!(
                ", and {} needs its source/destination check off",
                hop.instance
            );
        }
        Ok(Some(Step {
            table: self.table.clone(),
            remove: edit.remove.clone(),
            add,
            change,
        }))
    }

    fn hop(&self, new: &NewRoute) -> Result<Hop, String> {
        let instance = instance_of(new)
            .ok_or("its machine is not an EC2 instance, so no route can lead to it")?;
        let plain = || {
            Ok(Hop {
                instance: instance.to_owned(),
                interface: None,
                checks_source_dest: true,
            })
        };
        self.hops.get(instance).cloned().unwrap_or_else(plain)
    }
}

fn instance_of(new: &NewRoute) -> Option<&str> {
    match &new.next_hop {
        NextHop::Machine(id) => Some(bare_id(id)).filter(|id| id.starts_with("i-")),
        _ => None,
    }
}

fn hop_to(instance: &Instance, vpc: &str) -> Result<Hop, String> {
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
        Some(gateway) => NextHop::Other(gateway.clone()),
        None if !route.instance_id.is_empty() => {
            NextHop::Machine(ProviderId::new(format!("aws:///{}", route.instance_id)))
        }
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
