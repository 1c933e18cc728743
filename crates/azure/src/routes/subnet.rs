//! The ranges of the Nodes' subnet, which Azure would let a route take over.

use std::sync::OnceLock;

use ipnet::IpNet;
use kubemoor_model::ErrorClass;
use serde_json::Value;

use crate::{
    arm::{Api, Arm, Target},
    config::Settings,
};

/// The subnet that the config names, if it names one.
pub(super) struct NodeSubnet {
    id: Option<String>,
    ranges: OnceLock<Vec<IpNet>>,
}

impl NodeSubnet {
    /// Routes work without these keys, so one that can't be used is no error here.
    pub(super) fn named_in(settings: &Settings, subscription: &str, home_group: &str) -> Self {
        let name = |key| settings.name(key).ok().flatten();
        let group = name("vnetResourceGroup").unwrap_or(home_group);
        let id = name("vnetName").zip(name("subnetName")).map(|(vnet, subnet)| {
            format!(
                "/subscriptions/{subscription}/resourceGroups/{group}/providers/Microsoft.Network/virtualNetworks/{vnet}/subnets/{subnet}"
            )
        });
        Self {
            id,
            ranges: OnceLock::new(),
        }
    }

    /// Its ranges, as far as Azure will ever tell them. `None` after a failure that may pass.
    pub(super) async fn ranges(&self, arm: &Arm) -> Option<&[IpNet]> {
        let Some(id) = &self.id else {
            return Some(&[]);
        };
        if let Some(known) = self.ranges.get() {
            return Some(known);
        }
        let target = Target::new("subnets_get", Api::Network, id);
        let subnet: Value = match arm.get(&target).await {
            Ok(subnet) => subnet,
            Err(error) => {
                tracing::warn!(%error, "cannot read the Nodes' subnet, to keep pod routes out of it");
                let lasts = matches!(
                    error.class,
                    ErrorClass::Denied | ErrorClass::NotFound | ErrorClass::Invalid
                );
                lasts.then_some(Value::Null)?
            }
        };
        let properties = &subnet["properties"];
        let several = properties["addressPrefixes"]
            .as_array()
            .into_iter()
            .flatten();
        let prefixes = several.chain([&properties["addressPrefix"]]);
        let ranges = prefixes.filter_map(|prefix| prefix.as_str()?.parse().ok());
        Some(self.ranges.get_or_init(|| ranges.collect()))
    }
}
