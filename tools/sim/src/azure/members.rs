//! Membership of backend pools. It is written on interfaces, instances and the models of scale
//! sets, and the pools only mirror it.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::balancer::POOLS;
use super::network::{body, items, located_body, require, target, text};
use super::vm::{Placement, Vm};
use super::{State, error};
use crate::{Request, Response};

const LINKS: &str = "loadBalancerBackendAddressPools";

/// The pools of a primary interface.
#[derive(Clone, Default)]
pub(super) struct Membership {
    /// Their IDs, for the IPv4 and the IPv6 configuration.
    pools: [Vec<String>; 2],
    /// Counts the writes.
    revision: u32,
}

impl Membership {
    pub(super) fn etag(&self) -> Value {
        json!(format!("\"{}\"", self.revision))
    }

    pub(super) fn links(&self, ipv6: bool) -> Value {
        self.pools[usize::from(ipv6)]
            .iter()
            .map(|id| json!({"id": id}))
            .collect()
    }

    /// The network profile of a scale set's model, or of one of its instances.
    pub(super) fn profile(&self, has_ipv6: bool) -> Value {
        let configuration = |ipv6: bool| {
            let version = if ipv6 { "IPv6" } else { "IPv4" };
            let properties = json!({"primary": !ipv6, "privateIPAddressVersion": version, LINKS: self.links(ipv6)});
            json!({"name": format!("ipconfig{}", 1 + u8::from(ipv6)), "properties": properties})
        };
        let mut configurations = vec![configuration(false)];
        configurations.extend(has_ipv6.then(|| configuration(true)));
        let properties = json!({"primary": true, "ipConfigurations": configurations});
        json!({"networkInterfaceConfigurations": [{"name": "nic", "properties": properties}]})
    }

    pub(super) fn has(&self, pool: &str) -> [bool; 2] {
        self.pools
            .each_ref()
            .map(|ids| ids.iter().any(|id| id.eq_ignore_ascii_case(pool)))
    }

    fn set(&mut self, pools: &Value) {
        self.pools = serde_json::from_value(pools.clone()).unwrap_or_default();
        self.pools.iter_mut().for_each(|ids| ids.sort());
        self.revision += 1;
    }
}

impl State {
    /// Replaces an interface, or updates a uniform instance. Only the pools can change.
    pub(super) fn put_member(&mut self, request: &Request) -> Result<Response, Response> {
        let is = |id: String| id.eq_ignore_ascii_case(&request.path);
        let vm = self
            .vms
            .values()
            .find(|vm| is(vm.id()) || is(vm.interface_id("nic")));
        let vm = vm.ok_or_else(|| error(404, "NotFound", "No such machine or interface."))?;
        let node = vm.node_name();
        let interface = match vm.pool.placement {
            Placement::Uniform => body(request)?["properties"]["networkProfileConfiguration"]["networkInterfaceConfigurations"][0].clone(),
            _ => located_body(request)?,
        };
        self.check_preconditions(request)?;
        let pools = self.checked_pools(&interface, vm.pool.ipv6)?;
        self.set_machine_pools(&node, &pools);
        Ok(Response::json(
            200,
            &self.read_json(&request.path).unwrap_or_default(),
        ))
    }

    pub(super) fn put_model(&mut self, request: &Request) -> Result<Response, Response> {
        let set = located_body(request)?;
        self.check_preconditions(request)?;
        let is_it = |id: String| id.eq_ignore_ascii_case(&request.path);
        let pool = self
            .models
            .values()
            .map(|(pool, _)| pool)
            .find(|pool| pool.set_id(&self.subscription).is_some_and(is_it));
        let pool = pool
            .cloned()
            .ok_or_else(|| error(404, "ResourceNotFound", "No such scale set."))?;
        let profile = &set["properties"]["virtualMachineProfile"]["networkProfile"];
        let pools = self.checked_pools(&profile["networkInterfaceConfigurations"][0], pool.ipv6)?;
        self.set_model_pools(&pool.name, &pools);
        Ok(Response::json(
            200,
            &self.read_json(&request.path).unwrap_or_default(),
        ))
    }

    fn checked_pools(&self, interface: &Value, has_ipv6: bool) -> Result<Value, Response> {
        let configurations = items(&interface["properties"]["ipConfigurations"]);
        let is_complete = configurations.len() == 1 + usize::from(has_ipv6);
        require(
            is_complete,
            "IpConfigurationsCannotBeChanged",
            text(&interface["name"]),
        )?;
        let mut pools = [Vec::new(), Vec::new()];
        for (ids, configuration) in pools.iter_mut().zip(configurations) {
            for link in items(&configuration["properties"][LINKS]) {
                let id = text(&link["id"]);
                let parent = id.rsplitn(3, '/').last().unwrap_or_default();
                let balancer = self.read_json(parent).unwrap_or_default();
                let mut known = items(&balancer["properties"][POOLS]).iter();
                let pool = known.find(|pool| target(pool) == target(link));
                require(pool.is_some(), "InvalidResourceReference", id)?;
                let has_no_address = |pool: &Value| {
                    items(&pool["properties"]["loadBalancerBackendAddresses"]).is_empty()
                };
                require(
                    pool.is_some_and(has_no_address),
                    "BackendPoolCannotMixIpAndNicMembers",
                    id,
                )?;
                ids.push(id);
            }
        }
        Ok(json!(pools))
    }

    pub(super) fn set_machine_pools(&mut self, node: &str, pools: &Value) {
        if let Ok(mut vm) = self.vm(node) {
            vm.membership.set(pools);
            self.publish(vm);
        }
    }

    pub(super) fn set_model_pools(&mut self, set: &str, pools: &Value) {
        if let Some((pool, membership)) = self.models.get_mut(set) {
            membership.set(pools);
            let pool = pool.clone();
            self.publish_set(&pool);
        }
    }

    /// The pools of each machine and model that is in any.
    pub(super) fn memberships(&self) -> BTreeMap<String, Value> {
        let machines = self
            .vms
            .iter()
            .map(|(node, vm)| (format!("machine/{node}"), &vm.membership));
        let models = self
            .models
            .iter()
            .map(|(set, (_, membership))| (format!("model/{set}"), membership));
        machines
            .chain(models)
            .filter(|(_, membership)| membership.pools.iter().any(|ids| !ids.is_empty()))
            .map(|(name, membership)| (name, json!(membership.pools)))
            .collect()
    }

    pub(super) fn is_pool_in_use(&self, pool: &str) -> bool {
        let machines = self.vms.values().map(|vm| &vm.membership);
        let mut all = machines.chain(self.models.values().map(|(_, membership)| membership));
        all.any(|membership| membership.has(pool).contains(&true))
    }

    /// Brings the pools up to date with the machines, which moves their balancers' ETags.
    pub(super) fn mirror_members(&mut self) {
        if !std::mem::take(&mut self.machines_changed) {
            return;
        }
        for old in self.all("loadBalancers") {
            let mut balancer = old.clone();
            self.mirror_into(text(&old["id"]), &mut balancer);
            if balancer != old {
                self.restate(balancer);
            }
        }
    }

    pub(super) fn mirror_into(&self, id: &str, balancer: &mut Value) {
        for pool in balancer["properties"][POOLS]
            .as_array_mut()
            .into_iter()
            .flatten()
        {
            let pool_id = format!("{id}/{POOLS}/{}", text(&pool["name"]));
            let links = |vm: &Vm| {
                let joined = (1..)
                    .zip(vm.membership.has(&pool_id))
                    .filter(|(_, has)| *has);
                let link = |(number, _)| json!({"id": format!("{}/ipConfigurations/ipconfig{number}", vm.interface_id("nic"))});
                joined.map(link).collect::<Vec<_>>()
            };
            pool["properties"]["backendIPConfigurations"] =
                self.vms.values().flat_map(links).collect();
        }
    }
}
