//! The subnets of the Nodes' network, which Azure would let a route take over.

use std::time::Duration;

use ipnet::IpNet;
use kubemoor_model::ErrorClass;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;

use crate::{
    arm::{Api, Arm, Target},
    config::Settings,
};

const READ_EVERY: Duration = Duration::from_secs(600);

/// The subnets of the network that the config names, if it names one.
pub(super) struct Subnets {
    path: Option<String>,
    last_read: Mutex<Option<(Instant, Vec<IpNet>)>>,
}

impl Subnets {
    /// Routes work without these keys, so one that can't be used is no error here.
    pub(super) fn named_in(settings: &Settings, subscription: &str, home_group: &str) -> Self {
        let name = |key| settings.name(key).ok().flatten();
        let group = name("vnetResourceGroup").unwrap_or(home_group);
        let path = name("vnetName").map(|vnet| {
            format!(
                "/subscriptions/{subscription}/resourceGroups/{group}/providers/Microsoft.Network/virtualNetworks/{vnet}/subnets"
            )
        });
        Self {
            path,
            last_read: Mutex::default(),
        }
    }

    /// Their ranges, as far as Azure will tell them. `None` after a failure that may pass.
    pub(super) async fn ranges(&self, arm: &Arm) -> Option<Vec<IpNet>> {
        let Some(path) = &self.path else {
            return Some(Vec::new());
        };
        let known = self.last_read.lock().clone();
        if let Some((_, ranges)) = known.filter(|(at, _)| at.elapsed() < READ_EVERY) {
            return Some(ranges);
        }
        let target = Target::new("subnets_list", Api::Network, path);
        let subnets: Vec<Value> = match arm.list(&target).await {
            Ok(listing) => listing.items,
            Err(error) => {
                tracing::warn!(%error, "cannot read the subnets, to keep pod routes out of them");
                let lasts = matches!(
                    error.class,
                    ErrorClass::Denied | ErrorClass::NotFound | ErrorClass::Invalid
                );
                lasts.then(Vec::new)?
            }
        };
        let prefixes = subnets.iter().flat_map(|subnet| {
            let properties = &subnet["properties"];
            let several = properties["addressPrefixes"]
                .as_array()
                .into_iter()
                .flatten();
            several.chain([&properties["addressPrefix"]])
        });
        let ranges = Vec::from_iter(prefixes.filter_map(|prefix| prefix.as_str()?.parse().ok()));
        *self.last_read.lock() = Some((Instant::now(), ranges.clone()));
        Some(ranges)
    }
}
