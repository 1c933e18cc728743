//! One read of everything that load balancers involve. Its cost does not grow with each Service.

mod backends;
mod free_addresses;
mod ips;
mod machines;
mod node_addresses;
mod private_links;
mod proof;
mod subnet_users;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use futures::future::{join_all, try_join_all};
use kubemoor_model::{
    CloudError, ErrorClass, IpFamily,
    services::{BackendNode, Scheme, Service, ServiceStatus},
};
use serde_json::Value;

pub(super) use self::{
    machines::Machine,
    node_addresses::Report,
    proof::{Verdicts, is_private},
};
use super::{
    AzureBalancers, Intent, Settings,
    cache::Turns,
    names::{is_cluster_pool, owner},
    resource::{
        Balancer, Forwarding, Json, Member, POOLS, RULES, ResourceId, SECURITY_RULES,
        listed_addresses, member_ids, referred, short_id, transport,
    },
};
use crate::arm::{Api, Target, is_refusal};

/// A read that only some Services need. The error is their status if it fails.
type Partial<T> = Result<T, ServiceStatus>;

#[derive(Clone, Default)]
pub(crate) struct Observed {
    /// The name that marks what is ours.
    pub(super) cluster: String,
    pub(super) balancers: BTreeMap<ResourceId, Balancer>,
    /// The public IPs of `ip_groups`.
    pub(super) ips: Arc<BTreeMap<ResourceId, Value>>,
    pub(super) ip_groups: BTreeMap<String, Partial<()>>,
    pub(super) security_group: Option<Value>,
    /// The subnets that Services need, without the lists of what is in them.
    pub(super) subnets: BTreeMap<ResourceId, Partial<Value>>,
    pub(super) zones: Vec<String>,
    /// The machine behind each provider ID, by that ID's key.
    pub(super) machines: BTreeMap<String, Machine>,
    /// The interfaces, instances and models whose pools may have to change.
    pub(super) members: BTreeMap<ResourceId, Member>,
    /// Some members are as an earlier read showed them.
    pub(super) has_old_members: bool,
    /// Why some machines could not be read. Only their joining and leaving waits for that.
    pub(super) unread: Option<CloudError>,
    /// The models and instances whose writes are in flight.
    pub(super) writing: BTreeSet<ResourceId>,
    /// The load balancers that no Service wants. All their members were read, unless some are `unread`.
    pub(super) unwanted: BTreeSet<ResourceId>,
    /// The pools that were once found missing, and so are not preconfigured.
    pub(super) own_pools: BTreeSet<ResourceId>,
    /// Why the last write of a member or a pool failed.
    pub(super) failing: BTreeMap<ResourceId, CloudError>,
    /// The UIDs of the Services that were leaving at this read. Only they can be shown to be removed.
    pub(super) leavers: BTreeSet<String>,
    /// Nodes as they were before they were deleted, or changed their machine or address.
    pub(super) departed: Vec<BackendNode>,
    /// Addresses in security rules that nothing in the virtual network has.
    pub(super) free_addresses: Vec<IpAddr>,
    /// The private link services on our load balancers, and any other whose name a Service asks for.
    pub(super) links: BTreeMap<ResourceId, Value>,
    /// The status of a Service that needs one of these private link services, which can't be read.
    pub(super) unread_links: BTreeMap<ResourceId, ServiceStatus>,
    /// The addresses of the Nodes, present or departed.
    node_addresses: BTreeSet<String>,
    /// The IPs whose tags are proven to mean our Services, and not another cluster's namesakes.
    pub(super) own_ips: BTreeSet<ResourceId>,
    /// The public addresses of Services that are not ours.
    pub(super) foreign_addresses: BTreeSet<String>,
    /// The names of the security rules that are proven to serve our Nodes.
    pub(super) node_rules: BTreeSet<String>,
    /// The verdicts on each Service's additional IPs, by its balancer name.
    pub(super) additional: BTreeMap<String, Verdicts>,
    /// The machines' addresses that pools or those rules list already.
    written_addresses: BTreeSet<String>,
    /// Whether each other address that a Node reports is its machine's.
    node_reports: BTreeMap<Report, bool>,
    pub(super) turns: Turns,
}

/// A 404 with any other code, or with none, says nothing of the resource.
fn is_absent(error: &CloudError) -> bool {
    let codes = ["ResourceNotFound", "NotFound", "ParentResourceNotFound"];
    error.class == ErrorClass::NotFound && codes.contains(&error.code.as_str())
}

impl AzureBalancers {
    pub(super) async fn read_all(&self, intent: &Intent) -> Result<Observed, CloudError> {
        let (leaving, staying): (Vec<_>, Vec<_>) =
            intent.services.values().partition(|it| it.leaving);
        let specs = Vec::from_iter(staying.iter().flat_map(|wanted| &wanted.parsed.spec));
        let balancers = self.read_balancers(intent);
        let (mut seen, group, zones) =
            tokio::try_join!(balancers, self.read_security_group(), self.zones())?;
        (seen.security_group, seen.zones) = (group, zones);
        seen.leavers = leaving.iter().map(|it| it.service.uid.clone()).collect();
        self.note_nodes(intent, &mut seen);
        for (id, balancer) in &seen.balancers {
            let is_needed = match self.settings.has_several() {
                true => (staying.iter()).any(|it| !balancer.frontends_of(&it.service).is_empty()),
                false => specs.iter().any(|spec| spec.scheme == balancer.scheme),
            };
            if !is_needed && seen.is_disposable(&self.settings, balancer) {
                seen.unwanted.insert(id.clone());
            }
        }
        self.read_or_recall_ips(intent, &mut seen).await?;
        let links = specs
            .iter()
            .flat_map(|spec| &spec.link)
            .map(|it| &it.subnet_id);
        let subnets = specs.iter().flat_map(|spec| &spec.subnet_id).chain(links);
        let subnets = BTreeMap::from_iter(subnets.map(|id| (ResourceId::new(id), id)));
        let documents = join_all(subnets.values().map(|id| self.read_subnet(id))).await;
        seen.subnets = subnets.into_keys().zip(documents).collect();
        self.read_links(intent, &mut seen).await;
        self.prove(intent, &mut seen);
        self.verify_node_addresses(intent, &mut seen).await?;
        self.read_members(intent, &specs, &mut seen).await;
        seen.free_addresses = self.read_free_addresses(intent, &seen).await?;
        self.note_writes(&mut seen);
        self.forget_departed(&seen);
        Ok(seen)
    }

    fn note_nodes(&self, intent: &Intent, seen: &mut Observed) {
        seen.departed = (self.cache.lock()).departed(&intent.nodes, seen.security_group.as_ref());
        let nodes = intent.nodes.iter().chain(&seen.departed);
        let addresses = nodes.flat_map(|it| &it.internal_ips);
        seen.node_addresses = addresses.map(ToString::to_string).collect();
    }

    /// Adds what our own writes have shown.
    fn note_writes(&self, seen: &mut Observed) {
        let mut cache = self.cache.lock();
        let is_pool = |id: &ResourceId| seen.balancers.contains_key(&id.owner());
        (cache.failing).retain(|id, _| is_pool(id) || seen.members.contains_key(id));
        // A stopped instance is never written, so a balancer that it keeps in use is emptied instead.
        let stopped = seen.members.values().filter(|it| it.is_stopped());
        let held = BTreeSet::from_iter(stopped.flat_map(Member::pools).map(|pool| pool.owner()));
        cache.pinned.retain(|id| held.contains(id));
        seen.unwanted.retain(|id| !cache.pinned.contains(id));
        (seen.failing, seen.own_pools) = (cache.failing.clone(), cache.own_pools.clone());
        (seen.turns, seen.writing) = (cache.turns.clone(), cache.writing.clone());
    }

    async fn read_optional(&self, target: Target) -> Result<Option<Value>, CloudError> {
        match self.arm.get(&target).await {
            Err(error) if is_absent(&error) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Lists a collection that the controller may lack the right to list, which then seems empty.
    async fn list_if_allowed(&self, target: &Target) -> Result<Vec<Value>, CloudError> {
        match self.arm.list(target).await {
            Err(error) if is_refusal(&error) => Ok(Vec::new()),
            outcome => outcome.map(|listing| listing.items),
        }
    }

    /// Reads each balancer directly: if a listing lacked one, its Services would seem to have nothing.
    pub(super) async fn read_balancers(&self, intent: &Intent) -> Result<Observed, CloudError> {
        let ids = self.settings.balancer_ids(&intent.cluster_name);
        self.read_some_balancers(intent, Vec::from_iter(ids)).await
    }

    async fn read_some_balancers(
        &self,
        intent: &Intent,
        ids: Vec<(String, Scheme)>,
    ) -> Result<Observed, CloudError> {
        let read = |id| self.read_optional(Target::new("load_balancers_get", Api::Network, id));
        let found = try_join_all(ids.iter().map(|(id, _)| read(id.clone()))).await?;
        let mut seen = Observed {
            cluster: intent.cluster_name.clone(),
            ..Observed::default()
        };
        for ((id, scheme), document) in ids.into_iter().zip(found) {
            let Some(document) = document else { continue };
            let doubt = if document["sku"]["name"].is("Basic") {
                "has the Basic SKU, which is not supported"
            } else if !Balancer::has_unique_names(&document) {
                "came back in an unknown shape"
            } else {
                let balancer = Balancer::new(&id, scheme, document);
                seen.balancers.insert(ResourceId::new(&id), balancer);
                continue;
            };
            let message = format!("{} {doubt}", short_id(&id));
            return Err(CloudError::new(ErrorClass::Invalid, message));
        }
        Ok(seen)
    }

    pub(super) async fn read_security_group(&self) -> Result<Option<Value>, CloudError> {
        let Some(id) = &self.settings.security_group else {
            return Ok(None);
        };
        let is_sound = |group: &Value| {
            let rules = group.property(SECURITY_RULES);
            group["properties"].is_object() && (rules.is_array() || rules.is_null())
        };
        let target = Target::new("security_groups_get", Api::Network, id);
        match self.read_optional(target).await? {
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
            let subscription = &self.settings.subscription;
            let path = format!("/subscriptions/{subscription}/providers/Microsoft.Compute");
            let target = Target::new("providers_get", Api::Providers, path);
            let provider: Value = self.arm.get(&target).await?;
            let fold = |name: &str| name.replace(' ', "").to_lowercase();
            let here = fold(self.settings.location.as_deref().unwrap_or_default());
            let zones = (provider["resourceTypes"].items().iter())
                .filter(|each| each["resourceType"].is("virtualMachines"))
                .flat_map(|each| each["zoneMappings"].items())
                .filter(|each| fold(each["location"].text()) == here)
                .flat_map(|each| each["zones"].items());
            let zones: BTreeSet<_> = zones.map(|zone| zone.text().to_owned()).collect();
            Ok::<_, CloudError>(Vec::from_iter(zones))
        };
        self.zones.get_or_try_init(read).await.cloned()
    }

    async fn read_subnet(&self, id: &str) -> Partial<Value> {
        let (target, name) = (Target::new("subnets_get", Api::Network, id), short_id(id));
        let absent = ServiceStatus::Refused(format!("the subnet {name} does not exist").into());
        let unread = |error| ServiceStatus::Unknown(format!("{name}: {error}"));
        let mut subnet = (self.read_optional(target).await.map_err(unread)?).ok_or(absent)?;
        subnet.properties().remove("ipConfigurations");
        Ok(subnet)
    }
}

impl Observed {
    pub(super) fn balancers_of(&self, scheme: Scheme) -> impl Iterator<Item = &Balancer> {
        self.balancers
            .values()
            .filter(move |it| it.scheme == scheme)
    }

    /// The frontends that are named for a Service or that it uses, on the balancers of one scheme.
    pub(super) fn frontends_of<'a>(
        &'a self,
        scheme: Scheme,
        service: &'a Service,
    ) -> impl Iterator<Item = &'a Value> {
        self.balancers_of(scheme)
            .flat_map(|it| it.frontends_of(service))
    }

    pub(super) fn subnet(&self, id: &str) -> Partial<&Value> {
        let unread = || ServiceStatus::Waiting(format!("{} has yet to be read", short_id(id)));
        let read = self.subnets.get(&ResourceId::new(id)).ok_or_else(unread)?;
        read.as_ref().map_err(Clone::clone)
    }

    /// Whether a pool leads to no machine but our Nodes, and to those by address.
    pub(super) fn lists_only_nodes(&self, pool: &Value) -> bool {
        member_ids(pool).is_empty()
            && listed_addresses(pool).all(|(_, ip)| self.node_addresses.contains(&ip))
    }

    /// Whether a load balancer may go with its last frontend, as nothing on it is anyone else's.
    pub(super) fn is_disposable(&self, settings: &Settings, balancer: &Balancer) -> bool {
        // Upstream leaves the pool of a deleted `Local` Service behind.
        let is_a_services = |pool: &Value| {
            let name = pool.name();
            (name.contains('-') || owner(name).is_some())
                && (balancer.users(POOLS, name).next().is_some() || self.lists_only_nodes(pool))
        };
        !settings.preconfigured.contains(&balancer.scheme)
            && balancer.serves_only_services(|pool| {
                is_cluster_pool(pool.name(), &self.cluster)
                    || (settings.has_several() && is_a_services(pool))
            })
    }

    /// The pool and the family of each of a Service's rules on `balancer`.
    pub(super) fn pools_used<'a>(
        &'a self,
        balancer: &'a Balancer,
        service: &Service,
    ) -> impl Iterator<Item = (&'a str, IpFamily)> + use<'a> {
        balancer
            .named_for(RULES, &service.balancer_name())
            .map(|rule| {
                let address = balancer
                    .frontend_of(rule)
                    .and_then(|it| self.address_of(it));
                (
                    referred(rule, "backendAddressPool"),
                    family_of_rule(rule, address.as_deref()),
                )
            })
    }

    /// The address of a frontend, if it has one yet.
    pub(super) fn address_of(&self, frontend: &Value) -> Option<String> {
        match self.ips.get(&frontend.public_ip()) {
            Some(ip) => ip.address("ipAddress"),
            None => frontend.address("privateIPAddress"),
        }
    }

    /// The load-balancing rules whose names begin with `base`, on every balancer.
    pub(super) fn forwardings<'a>(&'a self, base: &str) -> impl Iterator<Item = Forwarding<'a>> {
        (self.balancers.values()).flat_map(|balancer| self.forwardings_in(balancer, base))
    }

    pub(super) fn forwardings_in<'a>(
        &'a self,
        balancer: &'a Balancer,
        base: &str,
    ) -> impl Iterator<Item = Forwarding<'a>> {
        balancer.named_for(RULES, base).map(|rule| {
            let address = balancer
                .frontend_of(rule)
                .and_then(|it| self.address_of(it));
            Forwarding {
                name: rule.name(),
                scheme: balancer.scheme,
                family: family_of_rule(rule, address.as_deref()),
                address,
                floats: *rule.property("enableFloatingIP") == true,
                protocol: transport(rule.property("protocol").text()),
                frontend_port: rule.property("frontendPort").as_u64().unwrap_or_default(),
                port: rule.property("backendPort").as_u64().unwrap_or_default(),
            }
        })
    }
}

/// Until its frontend has an address, only its pool's name tells a rule's family.
fn family_of_rule(rule: &Value, address: Option<&str>) -> IpFamily {
    match address.and_then(|it| it.parse().ok()) {
        Some(ip) => IpFamily::of(ip),
        None if rule.property("backendAddressPool").key().ends_with("-ipv6") => IpFamily::V6,
        None => IpFamily::V4,
    }
}
