//! Membership of pools: a machine names the pools that it is in, or a pool lists addresses.

use std::collections::BTreeSet;

use kubemoor_model::{IpFamily, services::Membership};
use serde_json::{Value, json};

use super::{Json, ResourceId, short_id};

pub(crate) const POOL_LINKS: &str = "loadBalancerBackendAddressPools";
pub(crate) const POOL_ADDRESSES: &str = "loadBalancerBackendAddresses";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MemberKind {
    Interface,
    /// An instance of a uniform scale set.
    Instance,
    /// The model of a scale set, from which new machines start.
    Model,
}

/// A resource that names the pools that it is in.
#[derive(Clone)]
pub(crate) struct Member {
    pub(crate) kind: MemberKind,
    pub(crate) document: Value,
}

impl Member {
    /// The JSON pointer to the IP configurations of the primary interface.
    fn pointer(&self) -> Option<String> {
        let profile = match self.kind {
            MemberKind::Interface => return Some("/properties/ipConfigurations".to_owned()),
            MemberKind::Instance => "networkProfileConfiguration",
            MemberKind::Model => "virtualMachineProfile/networkProfile",
        };
        let list = format!("/properties/{profile}/networkInterfaceConfigurations");
        let index = primary(self.document.pointer(&list)?.items())?;
        Some(format!("{list}/{index}/properties/ipConfigurations"))
    }

    fn configurations(&self) -> &[Value] {
        let list = self.pointer().and_then(|it| self.document.pointer(&it));
        list.map_or(&[], Json::items)
    }

    fn configuration_mut(&mut self, index: usize) -> Option<&mut Value> {
        self.document.pointer_mut(&self.pointer()?)?.get_mut(index)
    }

    pub(crate) fn pools(&self) -> BTreeSet<ResourceId> {
        let links = self.configurations().iter().flat_map(links);
        links.map(Json::key).collect()
    }

    /// The index of the IP configuration that can join `pool`, or else why there is none.
    pub(crate) fn joinable(&self, pool: &str, family: IpFamily) -> Result<usize, Membership> {
        let blocked = |why: String| Membership::Blocked(why.into());
        let state = self.document.property("provisioningState");
        if !self.is_writable() {
            let why = "its machine is stopped or being deleted";
            return Err(Membership::Keep(why.into()));
        }
        if self.kind == MemberKind::Interface && state.is("Failed") {
            let why = "its network interface is in the state Failed";
            return Err(blocked(why.into()));
        }
        let all = self.configurations();
        let is_ipv6 = |each: &Value| each.property("privateIPAddressVersion").is("IPv6");
        let index = match family {
            IpFamily::V4 => primary(all).or_else(|| all.iter().position(|each| !is_ipv6(each))),
            IpFamily::V6 => all.iter().position(is_ipv6),
        };
        let lacking =
            || blocked("its primary interface has no address of the pool's family".into());
        let index = index.ok_or_else(lacking)?;
        let stem = |id: ResourceId| id.owner().name().trim_end_matches("-internal").to_owned();
        let is_foreign = |link: &&Value| stem(link.key()) != stem(ResourceId::new(pool));
        match links(&all[index]).iter().find(is_foreign) {
            None => Ok(index),
            Some(link) => Err(blocked(format!(
                "its machine is in {}, and Azure allows a machine only one public and one internal load balancer",
                short_id(link.id())
            ))),
        }
    }

    /// Whether it may be written. One that is being deleted refuses, and a stopped one may start.
    pub(crate) fn is_writable(&self) -> bool {
        !(self.document.property("provisioningState").is("Deleting") || self.is_stopped())
    }

    pub(crate) fn is_stopped(&self) -> bool {
        let statuses = self.document.property("instanceView")["statuses"].items();
        let is_in =
            |state| (statuses.iter()).any(|it| it["code"].is(&format!("PowerState/{state}")));
        (["stopped", "stopping", "deallocated", "deallocating"].iter()).any(is_in)
    }

    /// Joins `pool`. It is `None` if the member is in it already, or can't be.
    pub(crate) fn link(&mut self, pool: &str, family: IpFamily) -> Option<()> {
        let configuration = self.configuration_mut(self.joinable(pool, family).ok()?)?;
        let mut links = links(configuration).to_vec();
        links.iter().all(|link| !link["id"].is(pool)).then(|| {
            links.push(json!({"id": pool}));
            *configuration.field("properties").field(POOL_LINKS) = links.into();
        })
    }

    /// Leaves `pool`, and says whether the member was in it.
    pub(crate) fn unlink(&mut self, pool: &str) -> bool {
        let was_in = self.pools().contains(&ResourceId::new(pool));
        for index in 0..self.configurations().len() {
            let configuration = self.configuration_mut(index);
            let links = configuration.and_then(|it| it.properties().get_mut(POOL_LINKS));
            if let Some(Value::Array(links)) = links {
                links.retain(|link| !link["id"].is(pool));
            }
        }
        was_in
    }
}

fn links(configuration: &Value) -> &[Value] {
    configuration.property(POOL_LINKS).items()
}

/// The index of the item that is marked primary, or of the only one.
pub(crate) fn primary(list: &[Value]) -> Option<usize> {
    let marked = list.iter().position(|it| *it.property("primary") == true);
    marked.or((list.len() == 1).then_some(0))
}

/// The interfaces and uniform instances that a pool shows as its members.
pub(crate) fn member_ids(pool: &Value) -> BTreeSet<ResourceId> {
    let member = |link: &Value| {
        let id = link.key();
        let end = match id.contains("/virtualmachinescalesets/") {
            true => "/networkinterfaces/",
            false => "/ipconfigurations/",
        };
        Some(ResourceId::new(id.split_once(end)?.0))
    };
    let links = pool.property("backendIPConfigurations").items();
    links.iter().filter_map(member).collect()
}

/// The address of an entry of a pool. Azure also has entries for the machines that name the pool.
pub(crate) fn listed_address(entry: &Value) -> Option<String> {
    let is_machine = !entry.property("networkInterfaceIPConfiguration").is_null();
    entry.address("ipAddress").filter(|_| !is_machine)
}

/// The name and address of each entry that a pool lists for itself.
pub(crate) fn listed_addresses(pool: &Value) -> impl Iterator<Item = (&str, String)> {
    let entries = pool.property(POOL_ADDRESSES).items().iter();
    entries.filter_map(|entry| Some((entry.name(), listed_address(entry)?)))
}
