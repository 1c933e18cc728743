//! The flags for pod CIDRs and routes.

use std::time::Duration;

use clap::Args;
use ipnet::IpNet;
use kubemoor_controllers::{IpamSettings, RouteSettings};
use kubemoor_model::{Cloud, ConfigError};

use super::{selection::Controller, values};

pub(super) const CLOUD_ALLOCATOR: &str = "CloudAllocator";
const RANGE_ALLOCATOR: &str = "RangeAllocator";
const DEFAULT_MASK_V4: u8 = 24;
const DEFAULT_MASK_V6: u8 = 64;
/// Upstream's allocator can't start on an IPv6 range with more than 2^16 blocks.
const MOST_IPV6_BLOCK_BITS: u8 = 16;

#[derive(Args)]
#[command(next_help_heading = "Pod CIDRs and routes")]
pub(crate) struct NetworkFlags {
    /// The range of all pod CIDRs, or one of each family with a comma between
    #[arg(long, value_name = "CIDRS", default_value = "")]
    cluster_cidr: String,

    /// Route each Node's pod CIDRs to its machine [default: true if --cluster-cidr is given]
    #[arg(long, value_name = "BOOL", value_parser = values::boolean)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    configure_cloud_routes: Option<bool>,

    /// How often routes are checked when no Node changes
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = values::duration)]
    route_reconciliation_period: Duration,

    /// Give each Node its pod CIDRs. Nothing else in the cluster may do so too. On AWS,
    /// --controllers must name nodeipam as well
    #[arg(long)]
    allocate_node_cidrs: bool,

    /// RangeAllocator cuts blocks of one size from --cluster-cidr. CloudAllocator takes their size
    /// from a machine's tags on Azure, and its alias range on GCE
    #[arg(long, value_name = "TYPE", default_value = RANGE_ALLOCATOR)]
    cidr_allocator_type: String,

    /// The prefix length of a pod CIDR; in dual stack, of the IPv4 one. On Azure, only if
    /// --controllers names nodeipam
    #[arg(
        long,
        value_name = "BITS",
        default_value_t = 0,
        hide_default_value = true
    )]
    node_cidr_mask_size: u8,

    /// The prefix length of an IPv4 pod CIDR; it wins over --node-cidr-mask-size [default: 24]
    #[arg(
        long,
        value_name = "BITS",
        default_value_t = 0,
        hide_default_value = true
    )]
    node_cidr_mask_size_ipv4: u8,

    /// The prefix length of an IPv6 pod CIDR [default: 64]
    #[arg(
        long,
        value_name = "BITS",
        default_value_t = 0,
        hide_default_value = true
    )]
    node_cidr_mask_size_ipv6: u8,

    /// The Services' ranges, which no pod CIDR may overlap
    #[arg(long, value_name = "CIDRS", default_value = "")]
    service_cluster_ip_range: String,
}

/// The settings of the two controllers. One that is `None` doesn't run.
pub(crate) struct Network {
    pub(crate) ipam: Option<IpamSettings>,
    pub(crate) routes: Option<RouteSettings>,
}

impl NetworkFlags {
    /// Checks the flags of the `selected` controllers, and unselects those that they turn off.
    ///
    /// Manifests carry flags for pod CIDRs that their cloud's own controller ignores. Those take
    /// effect only if `--controllers` `names_allocator`, which such manifests don't.
    pub(crate) fn settings(
        &self,
        selected: &mut Vec<Controller>,
        names_allocator: bool,
        predecessor: Option<Cloud>,
        cluster_name: &str,
        clouds: &[Cloud],
    ) -> Result<Network, ConfigError> {
        let mut network = Network {
            ipam: None,
            routes: None,
        };
        let only_cloud = clouds
            .first()
            .filter(|first| clouds.iter().all(|it| it == *first));
        let imitated = predecessor.or(only_cloud.copied());
        let imitated = imitated.filter(|_| !names_allocator);
        if selected.contains(&Controller::PodCidrs) && self.allocates(imitated, names_allocator) {
            network.ipam = Some(self.ipam(only_cloud.copied(), imitated)?);
        }
        if selected.contains(&Controller::Routes) {
            network.routes = self.routes(cluster_name)?;
        }
        selected.retain(|controller| match controller {
            Controller::PodCidrs => network.ipam.is_some(),
            Controller::Routes => network.routes.is_some(),
            _ => true,
        });
        Ok(network)
    }

    fn allocates(&self, imitated: Option<Cloud>, is_named: bool) -> bool {
        let is_ignored = imitated == Some(Cloud::Aws);
        if self.allocate_node_cidrs && is_ignored {
            tracing::warn!(
                "no pod CIDRs are allocated here, as upstream's AWS controller ignores \
                 --allocate-node-cidrs: kube-controller-manager must allocate them. If it doesn't, \
                 pass --controllers=*,nodeipam to kubemoor"
            );
        } else if !self.allocate_node_cidrs && is_named {
            tracing::info!("nodeipam allocates no pod CIDRs without --allocate-node-cidrs");
        }
        self.allocate_node_cidrs && !is_ignored
    }

    fn routes(&self, cluster_name: &str) -> Result<Option<RouteSettings>, ConfigError> {
        match self.configure_cloud_routes {
            Some(false) => return Ok(None),
            None if self.cluster_cidr.trim().is_empty() => {
                tracing::warn!(
                    "no routes are made, as --cluster-cidr is not given \
                     (--configure-cloud-routes=false silences this)"
                );
                return Ok(None);
            }
            _ => {}
        }
        if self.route_reconciliation_period.is_zero() {
            let flag = "--route-reconciliation-period";
            return Err(ConfigError::new(flag, "must be above zero"));
        }
        Ok(Some(RouteSettings {
            cluster_name: cluster_name.to_owned(),
            cluster_cidrs: self.cluster_cidrs("--configure-cloud-routes")?,
            drift_period: self.route_reconciliation_period,
        }))
    }

    fn asks_cloud(&self, only_cloud: Option<Cloud>) -> Result<bool, ConfigError> {
        let cause = match (self.cidr_allocator_type.as_str(), only_cloud) {
            (RANGE_ALLOCATOR, _) => return Ok(false),
            (CLOUD_ALLOCATOR, Some(Cloud::Aws)) => format!("AWS has no {CLOUD_ALLOCATOR}"),
            (CLOUD_ALLOCATOR, _) => return Ok(true),
            (other, _) => format!("{other:?} is not {RANGE_ALLOCATOR} or {CLOUD_ALLOCATOR}"),
        };
        Err(ConfigError::new("--cidr-allocator-type", cause))
    }

    /// The general, the IPv4 and the IPv6 prefix length, with zero for one that is unset.
    fn masks(&self, imitated: Option<Cloud>, asks_cloud: bool) -> [u8; 3] {
        let is_azure = imitated == Some(Cloud::Azure);
        let (v4, v6) = (self.node_cidr_mask_size_ipv4, self.node_cidr_mask_size_ipv6);
        let masks = [
            ("", self.node_cidr_mask_size, is_azure),
            ("-ipv4", v4, is_azure && asks_cloud),
            ("-ipv6", v6, is_azure && asks_cloud),
        ];
        masks.map(|(family, mask, is_ignored)| {
            if is_ignored && mask != 0 {
                tracing::warn!(
                    "--node-cidr-mask-size{family} is ignored, as by upstream's Azure controller. \
                     For it to take effect, add nodeipam to --controllers"
                );
            }
            if is_ignored { 0 } else { mask }
        })
    }

    fn ipam(
        &self,
        only_cloud: Option<Cloud>,
        imitated: Option<Cloud>,
    ) -> Result<IpamSettings, ConfigError> {
        let asks_cloud = self.asks_cloud(only_cloud)?;
        let [general, v4, v6] = self.masks(imitated, asks_cloud);
        let mut settings = IpamSettings {
            cluster_cidrs: self.cluster_cidrs("--allocate-node-cidrs")?,
            service_cidrs: cidr_list("--service-cluster-ip-range", &self.service_cluster_ip_range)?,
            mask_v4: DEFAULT_MASK_V4,
            mask_v6: DEFAULT_MASK_V6,
            asks_cloud,
            defers: imitated.is_some(),
        };
        let single_stack = settings.cluster_cidrs.len() == 1;
        for range in &settings.cluster_cidrs {
            let (mask, own_flag, own) = match range {
                IpNet::V4(_) => (&mut settings.mask_v4, "--node-cidr-mask-size-ipv4", v4),
                IpNet::V6(_) => (&mut settings.mask_v6, "--node-cidr-mask-size-ipv6", v6),
            };
            // Zero means unset, as upstream has it.
            let mut flag = own_flag;
            if own != 0 {
                *mask = own;
            } else if general != 0 && (single_stack || range.addr().is_ipv4()) {
                (*mask, flag) = (general, "--node-cidr-mask-size");
            }
            if !asks_cloud {
                check_mask(*mask, *range).map_err(|cause| ConfigError::new(flag, cause))?;
            }
        }
        Ok(settings)
    }

    fn cluster_cidrs(&self, needed_by: &str) -> Result<Vec<IpNet>, ConfigError> {
        let cidrs = cidr_list("--cluster-cidr", &self.cluster_cidr)?;
        if cidrs.is_empty() {
            return Err(ConfigError::new(
                "--cluster-cidr",
                format!("is needed with {needed_by}"),
            ));
        }
        Ok(cidrs)
    }
}

fn cidr_list(flag: &str, text: &str) -> Result<Vec<IpNet>, ConfigError> {
    let mut cidrs = Vec::<IpNet>::new();
    for item in text
        .split(',')
        .map(str::trim)
        .filter(|item| !item.is_empty())
    {
        let Ok(cidr) = item.parse::<IpNet>() else {
            return Err(ConfigError::new(
                flag,
                format!("{item:?} is not a CIDR, such as 10.244.0.0/16"),
            ));
        };
        if cidrs
            .iter()
            .any(|earlier| earlier.addr().is_ipv4() == cidr.addr().is_ipv4())
        {
            return Err(ConfigError::new(
                flag,
                "takes one CIDR, or one of each IP family",
            ));
        }
        cidrs.push(cidr.trunc());
    }
    Ok(cidrs)
}

fn check_mask(mask: u8, range: IpNet) -> Result<(), String> {
    let longest = match range {
        IpNet::V4(_) => range.max_prefix_len(),
        IpNet::V6(_) => range
            .max_prefix_len()
            .min(range.prefix_len() + MOST_IPV6_BLOCK_BITS),
    };
    if (range.prefix_len()..=longest).contains(&mask) {
        return Ok(());
    }
    Err(format!(
        "{mask} does not suit --cluster-cidr {range}: it must be from {} to {longest}",
        range.prefix_len()
    ))
}

#[cfg(test)]
mod tests;
