//! Which Nodes belong in a pool, and where a machine's membership is written.

use std::collections::BTreeSet;

use kubemoor_model::{IpFamily, services::BackendNode};
use serde_json::Value;

use crate::balancer::{names::version, resource::Json, settings::Settings};

const GROUP_LABEL: &str = "kubernetes.azure.com/resource-group";
pub(crate) const POOL_LINKS: &str = "loadBalancerBackendAddressPools";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    In,
    /// It is not added, but neither is it taken out.
    AsItIs(&'static str),
    Out(&'static str),
}

pub(crate) fn place(node: &BackendNode, settings: &Settings) -> Place {
    let label = |key| node.labels.get(key);
    let is_control_plane = label("node-role.kubernetes.io/control-plane").is_some()
        || label("node-role.kubernetes.io/master").is_some()
        || label("kubernetes.io/role") == Some("master");
    let machine = node.provider_id.as_ref().and_then(|id| id.as_azure());
    let mut groups = machine
        .map(|machine| machine.group)
        .into_iter()
        .chain(label(GROUP_LABEL));
    let is_in_other_group =
        groups.any(|group| !group.is_empty() && group.to_lowercase() != settings.group);
    match settings.by_address {
        _ if node.exclusion.is_some() => {
            Place::Out("it is excluded from load balancers, or its Node is gone")
        }
        true if is_control_plane => Place::Out("it is a control-plane Node"),
        true if node.internal_ips.is_empty() => Place::AsItIs("it has no InternalIP"),
        true => Place::In,
        false if is_in_other_group => {
            Place::Out("it is in another resource group, and pools are of type nodeIPConfiguration")
        }
        false if is_control_plane && settings.excludes_control_plane => {
            Place::AsItIs("it is a control-plane Node, and excludeMasterFromStandardLB is on")
        }
        false if machine.is_none() => Place::AsItIs("it has no provider ID"),
        false => Place::In,
    }
}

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
    pub(crate) carrier: MemberKind,
    pub(crate) document: Value,
    /// Its Node's name and place. A model stands in for one of its Nodes.
    pub(crate) node: Option<(String, Place)>,
}

impl Member {
    /// The JSON pointer to the primary interface.
    fn interface(&self) -> Option<String> {
        let list = match self.carrier {
            MemberKind::Interface => return Some(String::new()),
            MemberKind::Instance => {
                "/properties/networkProfileConfiguration/networkInterfaceConfigurations"
            }
            MemberKind::Model => {
                "/properties/virtualMachineProfile/networkProfile/networkInterfaceConfigurations"
            }
        };
        Some(format!(
            "{list}/{}",
            primary(self.document.pointer(list)?.items())?
        ))
    }

    /// The IP configurations of the primary interface.
    pub(crate) fn configurations(&mut self) -> Option<&mut Vec<Value>> {
        let pointer = format!("{}/properties/ipConfigurations", self.interface()?);
        self.document.pointer_mut(&pointer)?.as_array_mut()
    }

    /// A write would fail, or start a machine that is stopped.
    pub(crate) fn is_unfit_to_join(&self) -> bool {
        let state = self.document.property("provisioningState");
        let mut statuses = self.document.property("instanceView")["statuses"]
            .items()
            .iter();
        let is_off = |status: &Value| {
            ["stopped", "stopping", "deallocated", "deallocating"]
                .iter()
                .any(|off| status["code"].is(&format!("PowerState/{off}")))
        };
        state.is("Deleting")
            || (self.carrier == MemberKind::Interface && state.is("Failed"))
            || statuses.any(is_off)
    }
}

/// The index of the one that is marked primary, or of the only one.
pub(crate) fn primary(list: &[Value]) -> Option<usize> {
    let marked = list
        .iter()
        .position(|each| *each.property("primary") == true);
    marked.or((list.len() == 1).then_some(0))
}

/// The IP configuration that takes a family's traffic.
pub(crate) fn configuration_of(
    configurations: &mut [Value],
    family: IpFamily,
) -> Option<&mut Value> {
    let is_ipv6 = |each: &Value| {
        each.property("privateIPAddressVersion")
            .is(version(IpFamily::V6))
    };
    let index = match family {
        IpFamily::V4 => primary(configurations)
            .or_else(|| configurations.iter().position(|each| !is_ipv6(each))),
        IpFamily::V6 => configurations.iter().position(is_ipv6),
    };
    configurations.get_mut(index?)
}

/// The lower-case IDs of the interfaces and uniform instances that a pool shows as its members.
pub(crate) fn member_ids(pool: &Value) -> BTreeSet<String> {
    let carrier = |link: &Value| {
        let id = link.key();
        let end = if id.contains("/virtualmachinescalesets/") {
            "/networkinterfaces/"
        } else {
            "/ipconfigurations/"
        };
        Some(id.split_once(end)?.0.to_owned())
    };
    pool.property("backendIPConfigurations")
        .items()
        .iter()
        .filter_map(carrier)
        .collect()
}
