//! The cluster's routes, from the wire to the view that all clouds share.

use std::collections::{HashMap, HashSet};

use kubemoor_model::{
    ProviderId, excerpt,
    routes::{NextHop, Route, Ties},
};
use serde::Deserialize;

use super::{Network, names};
use crate::names::{is_resource_name, last_segment, segment_after};

/// What marks a route as a Node's, for upstream and for us.
pub(super) const DESCRIPTION: &str = "k8s-node-route";
pub(super) const FIELDS: &str =
    "name,description,network,destRange,nextHopInstance,nextHopNetwork,warnings(code,message)";

/// The next hop drops the traffic, and would drop that of a new route too.
const UNFIT_INSTANCE: [&str; 3] = [
    "NEXT_HOP_CANNOT_IP_FORWARD",
    "NEXT_HOP_INSTANCE_HAS_NO_IPV6_INTERFACE",
    "NEXT_HOP_INSTANCE_NOT_ON_NETWORK",
];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Listed {
    name: String,
    description: String,
    network: String,
    dest_range: String,
    next_hop_instance: String,
    /// Set on the route that GCE keeps for each range of a subnet.
    next_hop_network: String,
    warnings: Vec<Warning>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Warning {
    code: String,
    message: String,
}

/// One read of the project's routes.
pub(crate) struct Table {
    pub(super) network: Network,
    /// Those in the cluster's network.
    pub(super) routes: Vec<Route>,
    /// Names are unique in the project, whatever the network.
    pub(super) taken: HashSet<String>,
    /// What GCE holds against a route's instance, by the route's name.
    pub(super) warnings: HashMap<String, String>,
}

impl Table {
    pub(super) fn new(
        listed: Vec<Listed>,
        network: Network,
        project: &str,
        prefix: &str,
        ties: &Ties,
    ) -> Self {
        let mut table = Self {
            network,
            routes: Vec::new(),
            taken: listed.iter().map(|route| route.name.clone()).collect(),
            warnings: HashMap::new(),
        };
        for route in listed {
            let is_here = last_segment(&route.network) == last_segment(&table.network.link);
            let (true, Ok(destination)) = (is_here, route.dest_range.parse()) else {
                continue;
            };
            let mut seen = Route {
                next_hop: route.next_hop(project, &table.network.project, prefix),
                blackhole: (route.warnings.iter())
                    .any(|warning| warning.code == "NEXT_HOP_INSTANCE_NOT_FOUND"),
                name: route.name.clone(),
                destination,
                named_for: None,
                signed: names::is_a_nodes(prefix, &route.name),
            };
            let is_the_clusters = route.name.starts_with(prefix)
                && is_resource_name(&route.name)
                && route.description == DESCRIPTION;
            if !is_the_clusters {
                // GCE takes several routes to one destination, and these can lose nothing to one of
                // ours. A change of --cluster-name leaves both kinds behind.
                let is_dead = seen.blackhole && route.description == DESCRIPTION;
                let is_duplicate = ties.is_a_nodes(&seen) && ties.is_familiar(&seen);
                if !is_dead && !is_duplicate {
                    if seen.next_hop != NextHop::Local {
                        seen.next_hop = NextHop::Other(format!("the next hop of {}", seen.name));
                    }
                    table.routes.push(seen);
                }
                continue;
            }
            let mut warnings = route.warnings.iter();
            if let Some(Warning { code, message }) =
                warnings.find(|warning| UNFIT_INSTANCE.contains(&warning.code.as_str()))
            {
                let warning = excerpt(&format!("{code} {message}"));
                table.warnings.insert(route.name.clone(), warning);
            }
            table.routes.push(seen);
        }
        table
    }
}

impl Listed {
    fn next_hop(&self, ours: &str, host: &str, prefix: &str) -> NextHop {
        if !self.next_hop_network.is_empty() {
            return NextHop::Local;
        }
        let link = &self.next_hop_instance;
        let Some(zone) = segment_after(link, "zones") else {
            return NextHop::Other("something other than an instance".to_owned());
        };
        let project = segment_after(link, "projects").unwrap_or(host);
        let name = last_segment(link);
        if names::is_another_clusters(prefix, &self.name) {
            NextHop::Other(format!("{name}, for another cluster"))
        } else if project != ours && project != host {
            // In a shared VPC, other projects' clusters keep their routes beside ours.
            NextHop::Other(format!("{name}, in project {project}"))
        } else {
            NextHop::Machine(ProviderId::gce(project, zone, name))
        }
    }
}
