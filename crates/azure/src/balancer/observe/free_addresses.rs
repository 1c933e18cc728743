//! Addresses in the security rules that no machine has any more.
//!
//! A Node that went while no controller ran leaves its address in the rules of Services without
//! floating IP. Nothing shows that such an entry is ours, but Azure can say that it is nobody's.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use futures::future::try_join_all;
use kubemoor_model::CloudError;
use serde_json::Value;
use tokio::time::Instant;

use super::Observed;
use crate::{
    arm::{Api, Target, is_refusal},
    balancer::{
        AzureBalancers, Intent,
        resource::{Json, SecurityRule},
    },
};

/// Another cluster's Nodes may fill the group, and each of their addresses costs a read.
const READS_PER_PASS: usize = 20;
const READS_AT_LAST: usize = 1000;
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(3600);

impl AzureBalancers {
    pub(super) async fn read_free_addresses(
        &self,
        intent: &Intent,
        seen: &Observed,
    ) -> Result<Vec<IpAddr>, CloudError> {
        let (Some(vnet), Some(group)) = (&self.settings.vnet, &seen.security_group) else {
            return Ok(Vec::new());
        };
        let mut unknown = unknown_addresses(vnet, group, intent, seen);
        // Nothing is read once the last Service has gone, so every address is asked about now.
        let is_last_call = intent.services.values().all(|wanted| wanted.leaving);
        {
            let occupied = &mut self.cache.lock().occupied;
            occupied.retain(|ip, at| {
                unknown.contains(ip) && at.elapsed() < ASK_AGAIN_AFTER && !is_last_call
            });
            unknown.retain(|ip| !occupied.contains_key(ip));
        }
        let (ipv4, ipv6): (Vec<_>, Vec<_>) = unknown.into_iter().partition(IpAddr::is_ipv4);
        let most = if is_last_call {
            READS_AT_LAST
        } else {
            READS_PER_PASS
        };
        let asked = ipv4.into_iter().take(most);
        let free = try_join_all(asked.map(|ip| self.read_if_free(vnet, ip))).await?;
        let mut free = Vec::from_iter(free.into_iter().flatten());
        if !ipv6.is_empty() {
            let guarded = group
                .property("subnets")
                .items()
                .iter()
                .map(|it| it.id().to_lowercase());
            let default = self.settings.subnet.iter();
            let default = default.map(|name| format!("{vnet}/subnets/{name}").to_lowercase());
            let subnets = BTreeSet::from_iter(guarded.chain(default));
            let reads = subnets.iter().map(|id| self.read_free_in_subnet(id, &ipv6));
            free.extend(try_join_all(reads).await?.concat());
            let taken = ipv6.into_iter().filter(|ip| !free.contains(ip));
            (self.cache.lock().occupied).extend(taken.map(|ip| (ip, Instant::now())));
        }
        Ok(free)
    }

    async fn read_if_free(&self, vnet: &str, ip: IpAddr) -> Result<Option<IpAddr>, CloudError> {
        let path = format!("{vnet}/CheckIPAddressAvailability");
        let target = Target::new("virtual_networks_check_ip", Api::Network, path);
        let target = target.with("ipAddress", ip.to_string());
        match self.arm.get::<Value>(&target).await {
            Ok(answer) if answer["available"] == true => return Ok(Some(ip)),
            Err(error) if !is_refusal(&error) => return Err(error),
            _ => self.cache.lock().occupied.insert(ip, Instant::now()),
        };
        Ok(None)
    }
}

fn is_for_machines(ip: &IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_private(),
        IpAddr::V6(ip) => ip.is_unique_local(),
    }
}

/// The private addresses in controllers' rules that are no Node's or Service's of this cluster.
fn unknown_addresses(
    vnet: &str,
    group: &Value,
    intent: &Intent,
    seen: &Observed,
) -> BTreeSet<IpAddr> {
    // In another network that uses the same group, the same address may well be in use.
    let prefix = format!("{}/", vnet.to_lowercase());
    let mut subnets = group.property("subnets").items().iter();
    if !subnets.all(|subnet| subnet.key().starts_with(&prefix)) {
        return BTreeSet::new();
    }
    let rules = SecurityRule::all(Some(group)).into_iter();
    let listed = (rules.filter(|rule| rule.is_managed)).flat_map(|rule| rule.destinations);
    let private = listed.filter_map(|text| text.parse().ok().filter(is_for_machines));
    let mut unknown: BTreeSet<_> = private.collect();
    if !unknown.is_empty() {
        let nodes = intent.nodes.iter().chain(&seen.departed);
        let of_nodes = nodes.flat_map(|node| node.internal_ips.iter().map(ToString::to_string));
        let services = intent.services.values().map(|wanted| &wanted.service);
        let of_services = services.flat_map(|it| it.ingress.iter().map(ToString::to_string));
        for ip in of_nodes.chain(of_services).filter_map(|ip| ip.parse().ok()) {
            unknown.remove(&ip);
        }
    }
    unknown
}
