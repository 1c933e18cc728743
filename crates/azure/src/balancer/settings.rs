//! What the config says about load balancers.

use kubemoor_model::{
    ConfigError,
    services::{BackendNode, Membership, Scheme},
};
use serde_json::{Value, json};

use super::SCHEMES;
use crate::{config, tags::Tags};

/// The labels that [`Settings::membership`] reads.
pub(super) const NODE_LABELS: [&str; 4] = [
    "node-role.kubernetes.io/control-plane",
    "node-role.kubernetes.io/master",
    "kubernetes.io/role",
    "kubernetes.azure.com/resource-group",
];
const POOL_TYPE: &str = "loadBalancerBackendPoolConfigurationType";
const PROBE_PORT: &str = "clusterServiceSharedLoadBalancerHealthProbePort";

pub(crate) struct Settings {
    /// The machines' subscription and resource group, in lower case.
    pub(super) subscription: String,
    pub(super) group: String,
    pub(super) network_subscription: String,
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
    pub(super) preconfigured: &'static [Scheme],
    excludes_control_plane: bool,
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
        let warn = |error: &ConfigError| tracing::warn!("{error}");
        let usable = |key| keys.name(key).inspect_err(warn).ok().flatten();
        let id = |name_key, group_key, kind: &str| {
            let start = collection(&network_subscription, &name_or(group_key, group)?, kind);
            Ok::<_, ConfigError>(usable(name_key).map(|name| format!("{start}/{name}")))
        };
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
                Some("external") => &[Scheme::Public],
                Some("internal") => &[Scheme::Internal],
                Some(_) => &SCHEMES,
            },
            excludes_control_plane: keys.flag_or_true("excludeMasterFromStandardLB")?,
            disables_snat: keys.flag("disableOutboundSNAT")?,
            mutates_ip_tags: keys.flag("enableIPTagMutationForExistingPublicIP")?,
            shared_probe: shared_probe(keys)?,
            tags: Tags::read(keys)?,
            network_subscription,
        })
    }

    /// Each key that asks for a kind of load balancer that we don't build, with the cause.
    pub(crate) fn unsupported(
        keys: &config::Settings,
    ) -> Result<Vec<(&'static str, &'static str)>, ConfigError> {
        let is = |key, word| {
            keys.text(key)
                .map(|it| it.is_some_and(|it| it.eq_ignore_ascii_case(word)))
        };
        let mut found = Vec::new();
        let mut refuse =
            |key, is_asked: bool, cause| found.extend(is_asked.then_some((key, cause)));
        let key = "loadBalancerSku";
        let cause = "the basic SKU is not supported; use standard";
        refuse(key, is(key, "basic")?, cause);
        let cause = "the service SKU is not supported; use standard";
        refuse(key, is(key, "service")?, cause);
        let cause = "podIP pools are not supported; use nodeIPConfiguration or nodeIP";
        refuse(POOL_TYPE, is(POOL_TYPE, "podIP")?, cause);
        let key = "multipleStandardLoadBalancerConfigurations";
        let cause = "several load balancers are not supported";
        refuse(key, keys.has(key), cause);
        let key = "serviceGatewayEnabled";
        refuse(key, keys.flag(key)?, "the service gateway is not supported");
        let key = "enableMigrateToIPBasedBackendPoolAPI";
        let cause =
            "the migration API is not supported; remove the key once the pools are migrated";
        refuse(key, keys.flag(key)?, cause);
        Ok(found)
    }

    /// Azure's own rule for a Node, which is the same for every Service.
    pub(super) fn membership(&self, node: &BackendNode) -> Membership {
        let [control_plane, master, role, group] = NODE_LABELS.map(|key| node.labels.get(key));
        let is_control_plane = control_plane.or(master).is_some() || role == Some("master");
        let machine = node.provider_id.as_ref().and_then(|id| id.as_azure());
        let mut groups = machine.iter().map(|it| it.group).chain(group);
        let is_elsewhere = groups.any(|it| !it.is_empty() && it.to_lowercase() != self.group);
        match (self.by_address, machine) {
            (true, _) if is_control_plane => {
                Membership::Remove("it is a control-plane Node".into())
            }
            (true, _) if node.internal_ips.is_empty() => {
                Membership::Keep("it has no InternalIP".into())
            }
            (true, _) => Membership::Add,
            _ if is_elsewhere => Membership::Remove(
                "it is in another resource group, and pools are of type nodeIPConfiguration".into(),
            ),
            _ if is_control_plane && self.excludes_control_plane => Membership::Keep(
                "it is a control-plane Node, and excludeMasterFromStandardLB is on".into(),
            ),
            (_, None) => Membership::UNIDENTIFIED,
            (_, Some(machine)) if machine.subscription.to_lowercase() != self.subscription => {
                Membership::Blocked("its machine is in another subscription".into())
            }
            _ => Membership::Add,
        }
    }

    /// The path under which a group lists network resources of one kind.
    pub(super) fn collection(&self, group: &str, kind: &str) -> String {
        collection(&self.network_subscription, group, kind)
    }

    pub(super) fn balancer_id(&self, cluster: &str, scheme: Scheme) -> String {
        let name = self.balancer_name.as_deref().unwrap_or(cluster);
        let balancers = self.collection(&self.balancer_group, "loadBalancers");
        match scheme {
            Scheme::Public => format!("{balancers}/{name}"),
            Scheme::Internal => format!("{balancers}/{name}-internal"),
        }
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

fn shared_probe(keys: &config::Settings) -> Result<Option<(u16, String)>, ConfigError> {
    let too_high = |_| keys.error(PROBE_PORT, "expected a port, up to 65535");
    let port = match keys.whole_number(PROBE_PORT)? {
        0 => 10256,
        port => u16::try_from(port).map_err(too_high)?,
    };
    let path = keys.text("clusterServiceSharedLoadBalancerHealthProbePath")?;
    let modes = ["servicenodeport", "shared"];
    let mode = keys.choice("clusterServiceLoadBalancerHealthProbeMode", &modes)?;
    Ok((mode == Some("shared")).then(|| (port, path.unwrap_or("/healthz").to_owned())))
}

fn collection(subscription: &str, group: &str, kind: &str) -> String {
    format!(
        "/subscriptions/{subscription}/resourceGroups/{group}/providers/Microsoft.Network/{kind}"
    )
}
