//! Addresses in the security rules that no machine has any more.
//!
//! A Node that went while no controller ran leaves its address in the rules of Services without
//! floating IP. Nothing shows that such an entry is ours, but Azure can say that it is nobody's.

use std::{collections::BTreeSet, net::Ipv4Addr, time::Duration};

use futures::future::try_join_all;
use kubemoor_model::{CloudError, services::ServiceIntent};
use serde_json::Value;
use tokio::time::Instant;

use super::Observed;
use crate::{
    arm::{Api, Target, is_refusal, lock},
    balancer::{
        AzureBalancers,
        resource::security_rule::{destinations, is_managed},
        resource::{Json, SECURITY_RULES},
    },
};

/// Another cluster's Nodes may fill the group, and each of their addresses costs a read.
const READS_PER_PASS: usize = 20;
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(3600);

impl AzureBalancers {
    pub(super) async fn read_free_addresses(
        &self,
        intent: &ServiceIntent,
        observed: &Observed,
    ) -> Result<Vec<Ipv4Addr>, CloudError> {
        let (Some(vnet), Some(group)) = (&self.settings.vnet, &observed.security_group) else {
            return Ok(Vec::new());
        };
        let mut unknown_addresses = unknown_addresses(vnet, group, intent, observed);
        {
            let occupied = &mut lock(&self.cache).occupied;
            // A Service that leaves may be the last, after which nothing is read any more.
            let is_last_call = intent.services.values().all(|wanted| wanted.leaving);
            occupied.retain(|ip, at| {
                unknown_addresses.contains(ip) && at.elapsed() < ASK_AGAIN_AFTER && !is_last_call
            });
            unknown_addresses.retain(|ip| !occupied.contains_key(ip));
        }
        let asked = unknown_addresses.into_iter().take(READS_PER_PASS);
        let free_addresses = try_join_all(asked.map(|ip| self.read_if_free(vnet, ip))).await?;
        Ok(free_addresses.into_iter().flatten().collect())
    }

    async fn read_if_free(&self, vnet: &str, ip: Ipv4Addr) -> Result<Option<Ipv4Addr>, CloudError> {
        let path = format!("{vnet}/CheckIPAddressAvailability");
        let target = Target::new("virtual_networks_check_ip", Api::Network, path);
        let target = target.with("ipAddress", ip.to_string());
        match self.arm.get::<Value>(&target).await {
            Ok(answer) if answer["available"] == true => return Ok(Some(ip)),
            Err(error) if !is_refusal(&error) => return Err(error),
            _ => lock(&self.cache).occupied.insert(ip, Instant::now()),
        };
        Ok(None)
    }
}

/// The private addresses in controllers' rules that are no Node's or Service's of this cluster.
fn unknown_addresses(
    vnet: &str,
    group: &Value,
    intent: &ServiceIntent,
    observed: &Observed,
) -> BTreeSet<Ipv4Addr> {
    // In another network that the group guards, the same address may well be in use.
    let prefix = format!("{}/", vnet.to_lowercase());
    let mut subnets = group.property("subnets").items().iter();
    if !subnets.all(|subnet| subnet.key().starts_with(&prefix)) {
        return BTreeSet::new();
    }
    let rules = group.property(SECURITY_RULES).items().iter();
    let listed = rules.filter(|rule| is_managed(rule)).flat_map(destinations);
    let private = listed.filter_map(|text| text.parse().ok().filter(Ipv4Addr::is_private));
    let mut unknown_addresses: BTreeSet<_> = private.collect();
    if !unknown_addresses.is_empty() {
        let nodes = intent.nodes.iter().chain(&observed.departed);
        let of_nodes = nodes.flat_map(|node| node.internal_ips.iter().map(ToString::to_string));
        let services = intent.services.values().map(|wanted| &wanted.service);
        let of_services = services.flat_map(|it| it.ingress.iter().map(ToString::to_string));
        for ip in of_nodes.chain(of_services).filter_map(|ip| ip.parse().ok()) {
            unknown_addresses.remove(&ip);
        }
    }
    unknown_addresses
}
