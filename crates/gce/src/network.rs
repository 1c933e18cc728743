//! The cluster's network, and the subnet of internal load balancers.

use std::{net::Ipv4Addr, sync::Arc};

use ipnet::Ipv4Net;
use kubemoor_model::{CloudError, ErrorClass};
use serde::Deserialize;
use tokio::sync::OnceCell;

use crate::{
    api::Method,
    config::Config,
    metadata::MetadataServer,
    names::{is_resource_name, last_segment},
    project::Project,
};

const GET: Method = Method::new("networks.get", "networks_get");
const LIST_SUBNETS: Method = Method::new("subnetworks.list", "subnetworks_list");
/// Where an auto-mode network has its subnets.
const AUTO_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 128, 0, 0), 9);

/// Finds the network on first need, as a cluster without routes or load balancers has none.
pub(crate) struct Networking {
    project: Arc<Project>,
    metadata: Arc<MetadataServer>,
    /// What links start with.
    pub(crate) link_base: String,
    /// The host project, in a shared VPC.
    pub(crate) host: Option<String>,
    /// A name or a link.
    network: OnceCell<String>,
    subnet: OnceCell<Subnet>,
}

/// The cluster's network.
#[derive(Clone)]
pub(crate) struct Network {
    pub(crate) project: Arc<str>,
    pub(crate) link: Arc<str>,
}

/// Where an internal address comes from, unless its Service says.
#[derive(Clone, PartialEq)]
pub(crate) enum Subnet {
    /// A name or a link.
    Named(String),
    /// The network has no subnets, and so no internal reservations.
    Legacy,
    Unknown,
}

/// A network or a subnet.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Described {
    pub(crate) name: String,
    /// `INTERNAL` or `EXTERNAL`, if a subnet has IPv6.
    pub(crate) ipv6_access_type: String,
    #[serde(rename = "IPv4Range")]
    legacy_range: String,
    auto_create_subnetworks: bool,
    network: String,
    ip_cidr_range: String,
}

impl Networking {
    pub(crate) fn new(
        project: Arc<Project>,
        metadata: Arc<MetadataServer>,
        link_base: String,
        config: &Config,
    ) -> Self {
        Self {
            host: (config.network_project.clone()).filter(|p| *p != project.handle),
            project,
            metadata,
            link_base,
            network: OnceCell::new_with(config.network.clone()),
            subnet: OnceCell::new_with(config.balancing.subnet.clone().map(Subnet::Named)),
        }
    }

    /// Takes `name` for the network, so that instance metadata is not asked for it.
    pub(crate) fn assume(&self, name: String) {
        // This fails only if the config names the network, which then stands.
        let _ = self.network.set(name);
    }

    pub(crate) async fn network(&self) -> Result<Network, CloudError> {
        let path = "instance/network-interfaces/0/network";
        let ask = || (self.metadata).default_for("network-name", path, is_resource_name);
        let network = self.network.get_or_try_init(ask).await?;
        let project = match &self.host {
            Some(host) => host,
            None => self.project.id().await?,
        };
        let link = match network.contains('/') {
            true => network.clone(),
            false => format!(
                "{}projects/{project}/global/networks/{network}",
                self.link_base
            ),
        };
        Ok(Network {
            project: project.into(),
            link: link.into(),
        })
    }

    /// A failure is not remembered, so a right that is granted later needs no restart.
    pub(crate) async fn subnet(&self) -> Result<Subnet, CloudError> {
        match self.subnet.get_or_try_init(|| self.discover()).await {
            Ok(subnet) => Ok(subnet.clone()),
            Err(error) if matches!(error.class, ErrorClass::Denied | ErrorClass::NotFound) => {
                tracing::warn!(%error, "cannot find the cluster's subnet; set subnetwork-name");
                Ok(Subnet::Unknown)
            }
            Err(error) => Err(error),
        }
    }

    /// The network's subnets in the region, as they are now.
    pub(crate) async fn subnets(&self) -> Result<Vec<Described>, CloudError> {
        let Network { project, link } = self.network().await?;
        let (api, region) = (&self.project.api, &self.project.region);
        let path = format!("projects/{project}/regions/{region}/subnetworks");
        let fields = "name,network,ipCidrRange,ipv6AccessType";
        let mut subnets: Vec<Described> = api.list(LIST_SUBNETS, &path, None, fields).await?;
        subnets.retain(|subnet| last_segment(&subnet.network) == last_segment(&link));
        Ok(subnets)
    }

    async fn discover(&self) -> Result<Subnet, CloudError> {
        let Network { project, link } = self.network().await?;
        let (api, name) = (&self.project.api, last_segment(&link));
        let path = format!("projects/{project}/global/networks/{name}");
        let fields = "IPv4Range,autoCreateSubnetworks";
        let network: Described = api.get(GET, &path, fields).await?;
        if !network.legacy_range.is_empty() {
            return Ok(Subnet::Legacy);
        }
        if !network.auto_create_subnetworks {
            return Ok(Subnet::Unknown);
        }
        let mut subnets = self.subnets().await?;
        subnets.retain(|subnet| {
            let range = subnet.ip_cidr_range.parse::<Ipv4Net>();
            range.is_ok_and(|range| AUTO_RANGE.contains(&range))
        });
        Ok(match &subnets[..] {
            [only] => Subnet::Named(only.name.clone()),
            _ => Subnet::Unknown,
        })
    }
}
