//! What the config says about load balancers.

use kubemoor_model::{ConfigError, IpFamily};
use serde_json::{Value, json};

use super::{names::pool_name, resource::POOLS};
use crate::{config, tags::Tags};

const POOL_TYPE: &str = "loadBalancerBackendPoolConfigurationType";
const PROBE_PORT: &str = "clusterServiceSharedLoadBalancerHealthProbePort";

/// The cluster's two load balancers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Side {
    Public,
    Internal,
}

impl Side {
    pub(super) const BOTH: [Self; 2] = [Self::Public, Self::Internal];
}

pub(crate) struct Settings {
    /// The machines' subscription and resource group, in lower case.
    pub(super) subscription: String,
    pub(super) group: String,
    network_subscription: String,
    balancer_group: String,
    balancer_name: Option<String>,
    pub(super) location: Option<String>,
    pub(super) edge_zone: Option<String>,
    pub(super) security_group: Option<String>,
    pub(super) vnet: Option<String>,
    pub(super) subnet: Option<String>,
    pub(super) private_link_group: String,
    /// Pools list addresses, rather than being named by interfaces.
    pub(super) by_address: bool,
    pub(super) preconfigured: &'static [Side],
    pub(super) excludes_control_plane: bool,
    pub(super) disables_snat: bool,
    pub(super) mutates_ip_tags: bool,
    /// The port and path of the probe that Services share, if they do.
    pub(super) shared_probe: Option<(u16, String)>,
    pub(super) tags: Tags,
}

impl Settings {
    pub(crate) fn read(
        keys: &config::Settings,
        subscription: &str,
        group: &str,
    ) -> Result<Self, ConfigError> {
        let name_or = |key, default: &str| {
            Ok::<_, ConfigError>(keys.name(key)?.unwrap_or(default).to_owned())
        };
        let network_subscription = name_or("networkResourceSubscriptionID", subscription)?;
        // A cluster with no load balancer has no need for these to be right.
        let usable = |key| {
            keys.name(key)
                .inspect_err(|error| tracing::warn!("{error}"))
                .ok()
                .flatten()
        };
        let id = |name_key, group_key, kind: &str| {
            let start = collection(&network_subscription, &name_or(group_key, group)?, kind);
            Ok::<_, ConfigError>(usable(name_key).map(|name| format!("{start}/{name}")))
        };
        let probe_port = match keys.whole_number(PROBE_PORT)? {
            0 => 10256,
            port => u16::try_from(port)
                .map_err(|_| keys.error(PROBE_PORT, "expected a port, up to 65535"))?,
        };
        let probe_path = keys.text("clusterServiceSharedLoadBalancerHealthProbePath")?;
        let shares_probe = keys.choice(
            "clusterServiceLoadBalancerHealthProbeMode",
            &["servicenodeport", "shared"],
        )? == Some("shared");
        let is_at_edge = keys
            .choice("extendedLocationType", &["EdgeZone"])?
            .is_some();
        keys.choice("loadBalancerSku", &["standard"])?;
        Ok(Self {
            subscription: subscription.to_owned(),
            group: group.to_owned(),
            balancer_group: name_or("loadBalancerResourceGroup", group)?,
            balancer_name: keys.name("loadBalancerName")?.map(str::to_owned),
            location: keys.text("location")?.map(str::to_owned),
            edge_zone: keys
                .text("extendedLocationName")?
                .filter(|_| is_at_edge)
                .map(str::to_owned),
            security_group: id(
                "securityGroupName",
                "securityGroupResourceGroup",
                "networkSecurityGroups",
            )?,
            vnet: id("vnetName", "vnetResourceGroup", "virtualNetworks")?,
            subnet: usable("subnetName").map(str::to_owned),
            private_link_group: name_or("privateLinkServiceResourceGroup", group)?,
            by_address: keys.choice(POOL_TYPE, &["nodeIPConfiguration", "nodeIP"])?
                == Some("nodeIP"),
            preconfigured: match keys.choice(
                "preConfiguredBackendPoolLoadBalancerTypes",
                &["external", "internal", "all"],
            )? {
                None => &[],
                Some("external") => &[Side::Public],
                Some("internal") => &[Side::Internal],
                Some(_) => &Side::BOTH,
            },
            excludes_control_plane: keys.flag_or_true("excludeMasterFromStandardLB")?,
            disables_snat: keys.flag("disableOutboundSNAT")?,
            mutates_ip_tags: keys.flag("enableIPTagMutationForExistingPublicIP")?,
            shared_probe: shares_probe
                .then(|| (probe_port, probe_path.unwrap_or("/healthz").to_owned())),
            tags: Tags::read(keys)?,
            network_subscription,
        })
    }

    /// Each key that asks for a kind of load balancer that we don't build, with the cause.
    pub(crate) fn unsupported(
        keys: &config::Settings,
    ) -> Result<Vec<(&'static str, &'static str)>, ConfigError> {
        let is = |key, word: &str| {
            Ok::<_, ConfigError>(
                keys.text(key)?
                    .is_some_and(|text| text.eq_ignore_ascii_case(word)),
            )
        };
        let (sku, several) = (
            "loadBalancerSku",
            "multipleStandardLoadBalancerConfigurations",
        );
        let (gateway, migration) = (
            "serviceGatewayEnabled",
            "enableMigrateToIPBasedBackendPoolAPI",
        );
        let checks = [
            (
                is(sku, "basic")?,
                sku,
                "the basic SKU is not supported; use standard",
            ),
            (
                is(sku, "service")?,
                sku,
                "the service SKU is not supported; use standard",
            ),
            (
                is(POOL_TYPE, "podIP")?,
                POOL_TYPE,
                "podIP pools are not supported; use nodeIPConfiguration or nodeIP",
            ),
            (
                keys.has(several),
                several,
                "several load balancers are not supported",
            ),
            (
                keys.flag(gateway)?,
                gateway,
                "the service gateway is not supported",
            ),
            (
                keys.flag(migration)?,
                migration,
                "the migration API is not supported; remove the key once the pools are migrated",
            ),
        ];
        Ok(checks
            .into_iter()
            .filter_map(|(asked, key, cause)| asked.then_some((key, cause)))
            .collect())
    }

    /// The path under which a group lists network resources of one kind.
    pub(super) fn collection(&self, group: &str, kind: &str) -> String {
        collection(&self.network_subscription, group, kind)
    }

    /// The same for the whole subscription.
    pub(super) fn subscription_wide(&self, kind: &str) -> String {
        let subscription = &self.network_subscription;
        format!("/subscriptions/{subscription}/providers/Microsoft.Network/{kind}")
    }

    pub(super) fn balancer_id(&self, cluster: &str, side: Side) -> String {
        let name = self.balancer_name.as_deref().unwrap_or(cluster);
        let suffix = if side == Side::Internal {
            "-internal"
        } else {
            ""
        };
        let balancers = self.collection(&self.balancer_group, "loadBalancers");
        format!("{balancers}/{name}{suffix}")
    }

    pub(super) fn pool_id(&self, cluster: &str, side: Side, family: IpFamily) -> String {
        format!(
            "{}/{POOLS}/{}",
            self.balancer_id(cluster, side),
            pool_name(cluster, family)
        )
    }

    /// What every new load balancer and public IP starts as.
    pub(super) fn new_resource(&self) -> Value {
        let mut resource =
            json!({"location": self.location, "sku": {"name": "Standard"}, "properties": {}});
        if let Some(name) = &self.edge_zone {
            resource["extendedLocation"] = json!({"name": name, "type": "EdgeZone"});
        }
        resource
    }
}

fn collection(subscription: &str, group: &str, kind: &str) -> String {
    format!(
        "/subscriptions/{subscription}/resourceGroups/{group}/providers/Microsoft.Network/{kind}"
    )
}
