//! One read of everything that load balancers involve. Its cost does not grow with each Service.

mod free_addresses;
mod ips;
mod machines;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
};

use futures::future::{join_all, try_join_all};
use ipnet::IpNet;
use kubemoor_model::{
    CloudError, ErrorClass, Standing,
    services::{BackendNode, ServiceIntent, ServiceOutcome},
};
use serde_json::Value;

pub(super) use self::ips::ip_group_of;
use self::{ips::IpCache, machines::Attachment};
use super::{
    AzureBalancers,
    resource::member::Member,
    resource::ownership::serves_only_services,
    resource::{Balancer, FRONTENDS, Json, SECURITY_RULES, short_id},
    settings::Side,
    spec::{Annotations, Spec, keys},
};
use crate::arm::{Api, Target, is_refusal, lock};

/// A read that only some Services need, or where its failure leaves them.
pub(super) type Partial<T> = Result<T, Standing<ServiceOutcome>>;

#[derive(Clone, Default)]
pub(crate) struct Observed {
    pub(super) balancers: BTreeMap<Side, Balancer>,
    /// The public IPs of `ip_groups`, by lower-case ID.
    pub(super) ips: BTreeMap<String, Value>,
    pub(super) ip_groups: BTreeMap<String, Partial<()>>,
    pub(super) security_group: Option<Value>,
    /// The ranges of each subnet, by lower-case ID.
    pub(super) subnets: BTreeMap<String, Partial<Vec<IpNet>>>,
    pub(super) zones: Vec<String>,
    /// Those whose pools may have to change, by lower-case ID.
    pub(super) members: BTreeMap<String, Member>,
    /// The load balancers that no Service wants, all of whose members were read.
    pub(super) draining: BTreeSet<Side>,
    /// The lower-case IDs of the pools that were found missing, and so are not preconfigured.
    pub(super) own_pools: BTreeSet<String>,
    /// Why the last write of a member or a pool failed, by lower-case ID.
    pub(super) failing: BTreeMap<String, CloudError>,
    /// The UIDs of the Services that were leaving, so that all they might have was sought.
    pub(super) leavers: BTreeSet<String>,
    /// Nodes as they were before they were deleted, or changed their machine or address.
    pub(super) departed: Vec<BackendNode>,
    /// Addresses in security rules that nothing in the virtual network has.
    pub(super) free_addresses: Vec<Ipv4Addr>,
    /// The private link service on a frontend, by the frontend's lower-case ID.
    pub(super) private_links: BTreeMap<String, String>,
}

/// What earlier reads and writes showed. It says where to look; it never justifies a removal.
#[derive(Default)]
pub(super) struct Cache {
    pub(super) ips: IpCache,
    own_pools: BTreeSet<String>,
    nodes: std::sync::Arc<[BackendNode]>,
    departed: Vec<BackendNode>,
    /// By lower-case VM name, as of `attachments_revision` of the Nodes.
    attachments: BTreeMap<String, Attachment>,
    attachments_revision: Option<u64>,
    /// When each unknown address in the security rules was found in use.
    occupied: BTreeMap<Ipv4Addr, tokio::time::Instant>,
    pub(super) failing: BTreeMap<String, CloudError>,
}

/// A 404 with any other code, or with none, says nothing of the resource.
fn is_absent(error: &CloudError) -> bool {
    error.class == ErrorClass::NotFound
        && matches!(
            error.code.as_str(),
            "ResourceNotFound" | "NotFound" | "ParentResourceNotFound"
        )
}

impl AzureBalancers {
    pub(super) async fn read_all(&self, intent: &ServiceIntent) -> Result<Observed, CloudError> {
        let staying = intent.services.values().filter(|wanted| !wanted.leaving);
        let specs: Vec<_> = staying
            .filter_map(|wanted| Spec::read(&wanted.service, &self.settings).ok())
            .collect();
        let (balancers, security_group, zones) = tokio::try_join!(
            self.read_balancers(intent),
            self.read_security_group(),
            self.zones()
        )?;
        let leaving = intent.services.values().filter(|wanted| wanted.leaving);
        let mut observed = Observed {
            leavers: leaving.map(|wanted| wanted.service.uid.clone()).collect(),
            balancers,
            security_group,
            zones,
            ..Observed::default()
        };
        for (side, balancer) in &observed.balancers {
            let is_needed = specs.iter().any(|spec| spec.side == *side)
                || self.settings.preconfigured.contains(side);
            if !is_needed && serves_only_services(balancer, intent) {
                observed.draining.insert(*side);
            }
        }
        self.find_ips_in_other_groups(intent).await;
        self.read_ips(intent, &mut observed).await?;
        let subnets: BTreeMap<_, _> = specs
            .iter()
            .filter_map(|spec| spec.subnet_id(&self.settings))
            .map(|id| (id.to_lowercase(), id))
            .collect();
        let reads = subnets
            .into_iter()
            .map(|(key, id)| async move { (key, self.read_subnet(&id).await) });
        observed.subnets = join_all(reads).await.into_iter().collect();
        observed.private_links = self.read_private_links(intent).await?;
        self.read_members(intent, &specs, &mut observed).await?;
        observed.free_addresses = self.read_free_addresses(intent, &observed).await?;
        let failing = &mut lock(&self.cache).failing;
        let is_pool = |id: &str| id.contains("/backendaddresspools/");
        failing.retain(|id, _| is_pool(id) || observed.members.contains_key(id));
        observed.failing = failing.clone();
        Ok(observed)
    }

    async fn read_optional(&self, target: &Target) -> Result<Option<Value>, CloudError> {
        match self.arm.get(target).await {
            Err(error) if is_absent(&error) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Reads each directly: if a listing lacked one, its Services would seem to have nothing.
    pub(super) async fn read_balancers(
        &self,
        intent: &ServiceIntent,
    ) -> Result<BTreeMap<Side, Balancer>, CloudError> {
        let id_of = |side| self.settings.balancer_id(&intent.cluster_name, side);
        let targets =
            Side::BOTH.map(|side| Target::new("load_balancers_get", Api::Network, id_of(side)));
        let found = try_join_all(targets.iter().map(|target| self.read_optional(target))).await?;
        let mut balancers = BTreeMap::new();
        for (side, document) in Side::BOTH.into_iter().zip(found) {
            let Some(document) = document else { continue };
            let doubt = if document["sku"]["name"].is("Basic") {
                "has the Basic SKU, which is not supported"
            } else if !Balancer::has_unique_names(&document) {
                "came back in an unknown shape"
            } else {
                balancers.insert(side, Balancer::new(id_of(side), document));
                continue;
            };
            return Err(CloudError::new(
                ErrorClass::Invalid,
                format!("{} {doubt}", short_id(&id_of(side))),
            ));
        }
        Ok(balancers)
    }

    async fn read_security_group(&self) -> Result<Option<Value>, CloudError> {
        let Some(id) = &self.settings.security_group else {
            return Ok(None);
        };
        let is_sound = |group: &Value| {
            let rules = group.property(SECURITY_RULES);
            group["properties"].is_object() && (rules.is_array() || rules.is_null())
        };
        let target = Target::new("security_groups_get", Api::Network, id);
        match self.read_optional(&target).await? {
            Some(group) if !is_sound(&group) => Err(CloudError::new(
                ErrorClass::Transient,
                format!("{} came back in an unknown shape", short_id(id)),
            )),
            group => Ok(group),
        }
    }

    /// The region's zones, which are read once.
    async fn zones(&self) -> Result<Vec<String>, CloudError> {
        if self.arm.is_stack() || self.settings.edge_zone.is_some() {
            return Ok(Vec::new());
        }
        let read = || async {
            let path = format!(
                "/subscriptions/{}/providers/Microsoft.Compute",
                self.settings.subscription
            );
            let provider: Value = self
                .arm
                .get(&Target::new("providers_get", Api::Providers, path))
                .await?;
            let fold = |name: &str| name.replace(' ', "").to_lowercase();
            let here = fold(self.settings.location.as_deref().unwrap_or_default());
            let types = provider["resourceTypes"].items().iter();
            let mappings = types
                .filter(|each| each["resourceType"].is("virtualMachines"))
                .flat_map(|each| each["zoneMappings"].items());
            let zones = mappings
                .filter(|each| fold(each["location"].text()) == here)
                .flat_map(|each| each["zones"].items());
            let zones: BTreeSet<_> = zones.map(|zone| zone.text().to_owned()).collect();
            Ok::<_, CloudError>(Vec::from_iter(zones))
        };
        self.zones.get_or_try_init(read).await.cloned()
    }

    async fn read_subnet(&self, id: &str) -> Partial<Vec<IpNet>> {
        let subnet = self
            .arm
            .get::<Value>(&Target::new("subnets_get", Api::Network, id))
            .await;
        let subnet = subnet.map_err(|error| match is_absent(&error) {
            true => Standing::Refused(format!("the subnet {} does not exist", short_id(id))),
            false => Standing::Unknown(format!("{}: {error}", short_id(id))),
        })?;
        let prefixes = subnet
            .property("addressPrefixes")
            .items()
            .iter()
            .chain([subnet.property("addressPrefix")]);
        Ok(prefixes
            .filter_map(|prefix| prefix.text().parse().ok())
            .collect())
    }

    /// Only a leaving Service that asks for a private link service makes these matter.
    async fn read_private_links(
        &self,
        intent: &ServiceIntent,
    ) -> Result<BTreeMap<String, String>, CloudError> {
        let mut links = BTreeMap::new();
        let mut leaving = intent.services.values().filter(|wanted| wanted.leaving);
        if !leaving.any(|wanted| Annotations(&wanted.service).flag(keys::PRIVATE_LINK)) {
            return Ok(links);
        }
        let path = self
            .settings
            .collection(&self.settings.private_link_group, "privateLinkServices");
        let services = match self
            .arm
            .list::<Value>(&Target::new(
                "private_link_services_list",
                Api::Network,
                path,
            ))
            .await
        {
            Ok(listing) => listing.items,
            Err(error) if is_refusal(&error) => Vec::new(),
            Err(error) => return Err(error),
        };
        for service in services {
            let frontends = service
                .property("loadBalancerFrontendIpConfigurations")
                .items();
            links.extend(
                frontends
                    .iter()
                    .map(|frontend| (frontend.key(), service["name"].text().to_owned())),
            );
        }
        Ok(links)
    }
}

impl Observed {
    /// The address of a frontend, if it has one yet.
    pub(super) fn address_of<'a>(&'a self, frontend: &'a Value) -> Option<String> {
        let address = match self.ips.get(&frontend.property("publicIPAddress").key()) {
            Some(ip) => ip.property("ipAddress"),
            None => frontend.property("privateIPAddress"),
        };
        address
            .as_str()
            .filter(|address| !address.is_empty())
            .map(canonical)
    }

    /// The frontend that uses each public IP, by the IP's lower-case ID.
    pub(super) fn frontends_by_ip(&self) -> BTreeMap<String, &Value> {
        let frontends = self
            .balancers
            .get(&Side::Public)
            .into_iter()
            .flat_map(|balancer| balancer.all(FRONTENDS));
        frontends
            .map(|frontend| (frontend.property("publicIPAddress").key(), frontend))
            .collect()
    }
}

/// One spelling for each address. Any other text stays as it is.
pub(super) fn canonical(address: &str) -> String {
    address
        .parse::<std::net::IpAddr>()
        .map_or_else(|_| address.to_owned(), |ip| ip.to_string())
}
