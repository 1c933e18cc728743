//! Which IPv6 addresses of a subnet are free. Azure answers that question only for IPv4.
//!
//! A subnet names every IP configuration that is in it. An address is free once all of those have
//! been read and none has it, so a listing that lacks an interface proves nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use futures::future::try_join_all;
use ipnet::IpNet;
use kubemoor_model::CloudError;
use serde_json::Value;

use crate::{
    arm::{Api, Target, is_refusal, parent},
    balancer::{AzureBalancers, resource::Json},
};

/// Of the resources that no listing showed.
const DIRECT_READS: usize = 50;

impl AzureBalancers {
    /// Those of `addresses` that lie in the subnet `id`, and that nothing in it has.
    pub(super) async fn read_free_in_subnet(
        &self,
        id: &str,
        addresses: &[IpAddr],
    ) -> Result<Vec<IpAddr>, CloudError> {
        let target = Target::new("subnets_get", Api::Network, id);
        let subnet = match self.arm.get::<Value>(&target).await {
            Err(error) if is_refusal(&error) => return Ok(Vec::new()),
            outcome => outcome?,
        };
        let prefixes = subnet.property("addressPrefixes").items().iter();
        let prefixes = Vec::from_iter(prefixes.filter_map(|it| it.text().parse::<IpNet>().ok()));
        let mut free = addresses.to_vec();
        free.retain(|ip| prefixes.iter().any(|range| range.contains(ip)));
        if free.is_empty() {
            return Ok(free);
        }
        let users = subnet.property("ipConfigurations").items().iter();
        let holders = users.map(|it| parent(parent(it.id())).to_lowercase());
        let Some(holders) = self.read_holders(holders.collect()).await? else {
            return Ok(Vec::new());
        };
        let taken = BTreeSet::from_iter(holders.iter().flat_map(private_addresses));
        free.retain(|ip| !taken.contains(ip));
        Ok(free)
    }

    /// The resources with these lower-case IDs that still exist, or `None` if some can't be read.
    async fn read_holders(
        &self,
        mut ids: BTreeSet<String>,
    ) -> Result<Option<Vec<Value>>, CloudError> {
        let listings = BTreeMap::from_iter(ids.iter().filter_map(|id| listing_of(id)));
        let listed = try_join_all(listings.values().map(|it| self.list_if_allowed(it))).await?;
        let mut holders = listed.concat();
        holders.retain(|it| ids.remove(&it.id().to_lowercase()));
        if ids.len() > DIRECT_READS {
            return Ok(None);
        }
        let read = |id: &String| {
            let api = scale_set_of(id).map_or(Api::Network, |_| Api::ScaleSetNetwork);
            self.read_optional(Target::new("subnet_user_get", api, id))
        };
        match try_join_all(ids.iter().map(read)).await {
            Ok(found) => holders.extend(found.into_iter().flatten()),
            Err(error) if is_refusal(&error) => return Ok(None),
            Err(error) => return Err(error),
        }
        Ok(Some(holders))
    }
}

fn scale_set_of(id: &str) -> Option<&str> {
    Some(id.split_once("/virtualmachines/")?.0)
}

/// The listing, by its path, that shows a network interface.
fn listing_of(id: &str) -> Option<(String, Target)> {
    let (scope, _) = id.split_once("/networkinterfaces/")?;
    let (operation, api, scope) = match scale_set_of(scope) {
        Some(set) => ("interfaces_list_vmss", Api::ScaleSetNetwork, set),
        None => ("interfaces_list", Api::Network, scope),
    };
    let path = format!("{scope}/networkInterfaces");
    Some((path.clone(), Target::new(operation, api, path)))
}

/// Each kind of resource has its own names for its lists of IP configurations.
fn private_addresses(holder: &Value) -> impl Iterator<Item = IpAddr> {
    let lists = holder["properties"].as_object().into_iter().flatten();
    let configurations = lists.flat_map(|(_, list)| list.items());
    configurations.filter_map(|it| it.property("privateIPAddress").text().parse().ok())
}
