//! Reads the machines whose pools may have to change. A pool lists its members too, so a settled
//! cluster needs no read of any machine.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::{join_all, try_join_all};
use kubemoor_model::{
    AzureVm, CloudError, ErrorClass,
    services::{BackendNode, Membership},
};
use serde_json::Value;

use super::Observed;
use crate::{
    arm::{Api, FEW, Target, is_refusal, parent},
    balancer::{
        AzureBalancers, FAMILIES, Intent, membership,
        names::pool_name,
        resource::{
            Json, Member, MemberKind, POOL_ADDRESSES, POOLS, ResourceId, SecurityRule,
            listed_address, member_ids, primary,
        },
        spec::Spec,
    },
};

/// If a listing lacks more machines than this, they were most likely deleted together.
const CONFIRMED_ABSENCES: usize = 20;

/// The tag of a scale set that takes writes of several instances at once.
const COORDINATION_TAG: &str = "aks-managed-coordination";

type Ids = BTreeSet<ResourceId>;

/// Where a Node's membership is written.
#[derive(Clone)]
pub(crate) struct Machine {
    /// Its primary interface, or its instance in a uniform scale set.
    pub(crate) member: ResourceId,
    /// The member's ID as Azure spells it, for calls.
    path: String,
    pub(crate) set: Option<ResourceId>,
    /// The name of its availability set, in lower case.
    availability_set: Option<String>,
}

impl Machine {
    fn new(path: &str, set: &str) -> Self {
        Self {
            member: ResourceId::new(path),
            path: path.to_owned(),
            set: (!set.is_empty()).then(|| ResourceId::new(set)),
            availability_set: None,
        }
    }

    fn of_vm(vm: &Value) -> Option<(String, Self)> {
        let interfaces = vm.property("networkProfile")["networkInterfaces"].items();
        let interface = interfaces.get(primary(interfaces)?)?["id"].as_str()?;
        let set = vm.property("virtualMachineScaleSet").id();
        let availability_set = vm.property("availabilitySet")["id"].as_str();
        let machine = Self {
            availability_set: availability_set.map(|id| ResourceId::new(id).name().to_owned()),
            ..Self::new(interface, set)
        };
        Some((vm.name().to_lowercase(), machine))
    }
}

impl Observed {
    pub(in crate::balancer) fn machine_of(&self, node: &BackendNode) -> Option<&Machine> {
        self.machines.get(&node.provider_id.as_ref()?.key())
    }

    /// The name of the scale set or availability set of a Node's machine, in lower case.
    pub(in crate::balancer) fn set_name(&self, node: &BackendNode) -> Option<String> {
        if let AzureVm::Uniform { set, .. } = node.provider_id.as_ref()?.as_azure()?.vm {
            return Some(set.to_lowercase());
        }
        let machine = self.machine_of(node)?;
        (machine.set.as_ref().map(|id| id.name().to_owned())).or(machine.availability_set.clone())
    }

    /// Whether a failed read may be why a Node seems to be in no set.
    pub(in crate::balancer) fn is_set_unread(&self, node: &BackendNode) -> bool {
        self.unread.is_some() && self.machine_of(node).is_none() && self.set_name(node).is_none()
    }
}

impl AzureBalancers {
    /// Compute throttles apart from the network, and for long, so a failure here fails no read.
    pub(super) async fn read_members(&self, intent: &Intent, specs: &[&Spec], seen: &mut Observed) {
        let (filled, evicted) = self.pool_members(intent, specs, seen);
        let is_settled = filled.is_empty() && evicted.is_empty() && seen.unwanted.is_empty();
        // With several load balancers, a machine's set decides which it is behind.
        if !is_settled || self.settings.has_several() {
            (seen.machines, seen.unread) = self.locate(intent, &seen.departed).await;
        }
        if is_settled {
            return;
        }
        let mut doubtful = BTreeMap::from_iter(evicted.iter().map(|id| (id, &**id)));
        for node in intent.nodes.iter().chain(&seen.departed) {
            let Some(Machine { member, path, .. }) = seen.machine_of(node) else {
                continue;
            };
            let membership = Membership::of(node, || membership::of(&self.settings, node));
            let is_misplaced = |members: &Ids| match membership {
                Membership::Add => !members.contains(member),
                Membership::Remove(_) => members.contains(member),
                Membership::Keep(_) | Membership::Blocked(_) => false,
            };
            if filled.iter().any(is_misplaced) || evicted.contains(member) {
                doubtful.insert(member, path);
            }
        }
        let (mut collections, mut reused) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (id, path) in doubtful {
            match self.cache.lock().instances.reuse(id) {
                Some(document) => reused.push(Member {
                    kind: MemberKind::Instance,
                    document,
                }),
                None => collections.entry(parent(id)).or_default().push(path),
            }
        }
        let machines = join_all(collections.values().map(|it| self.read_collection(it)));
        let (machines, models) = tokio::join!(machines, self.read_models(seen));
        seen.has_old_members = !reused.is_empty();
        for read in machines.into_iter().chain([models, Ok(reused)]) {
            match read {
                Ok(members) => seen
                    .members
                    .extend(members.into_iter().map(|it| (it.document.key(), it))),
                Err(error) => _ = seen.unread.get_or_insert(error),
            }
        }
        if let Some(error) = &seen.unread {
            tracing::warn!(%error, "cannot read some machines, so their pools stay as they are");
        }
    }

    /// A departed Node is remembered for as long as a pool or a security rule may still name it.
    pub(super) fn forget_departed(&self, seen: &Observed) {
        if seen.departed.is_empty() || seen.unread.is_some() {
            return;
        }
        let pools = || seen.balancers.values().flat_map(|it| it.all(POOLS));
        let members = Ids::from_iter(pools().flat_map(member_ids));
        let entries = pools().flat_map(|pool| pool.property(POOL_ADDRESSES).items());
        let rules = SecurityRule::all(seen.security_group.as_ref()).into_iter();
        let mut addresses = BTreeSet::from_iter(entries.filter_map(listed_address));
        addresses.extend(rules.flat_map(|rule| rule.destinations));
        // A read that located no machine can't say whose the members are.
        let is_unlocated = seen.machines.is_empty() && !members.is_empty();
        self.cache.lock().forget_departed(|node| {
            is_unlocated
                || (seen.machine_of(node)).is_some_and(|it| members.contains(&it.member))
                || (node.internal_ips.iter()).any(|ip| addresses.contains(&ip.to_string()))
        });
    }

    /// The members of each pool that the Nodes should fill, and of all pools that must be emptied.
    fn pool_members(&self, intent: &Intent, specs: &[&Spec], seen: &Observed) -> (Vec<Ids>, Ids) {
        let (mut filled, mut evicted) = (Vec::new(), Ids::new());
        for (id, scheme) in self.settings.balancer_ids(&intent.cluster_name) {
            let balancer = seen.balancers.get(&ResourceId::new(&id));
            for family in FAMILIES {
                let name = pool_name(&intent.cluster_name, family);
                let pool = balancer.and_then(|balancer| balancer.get(POOLS, &name));
                let members = pool.map(member_ids).unwrap_or_default();
                if pool.is_none() {
                    let id = ResourceId::new(&format!("{id}/{POOLS}/{name}"));
                    self.cache.lock().own_pools.insert(id);
                }
                if self.settings.by_address || seen.unwanted.contains(&ResourceId::new(&id)) {
                    evicted.extend(members.iter().cloned());
                }
                let is_wanted = specs.iter().any(|spec| spec.uses_pool(scheme, family));
                let is_used = balancer.is_some_and(|it| it.users(POOLS, &name).next().is_some());
                if !self.settings.by_address && (is_wanted || is_used) {
                    filled.push(members);
                }
            }
        }
        (filled, evicted)
    }

    fn compute(&self, kind: &str) -> String {
        let (subscription, group) = (&self.settings.subscription, &self.settings.group);
        format!(
            "/subscriptions/{subscription}/resourceGroups/{group}/providers/Microsoft.Compute/{kind}"
        )
    }

    /// Finds the machines of the Nodes in the cluster's group, and says why if it may lack some.
    pub(in crate::balancer) async fn locate(
        &self,
        intent: &Intent,
        departed: &[BackendNode],
    ) -> (BTreeMap<String, Machine>, Option<CloudError>) {
        let (mut machines, mut vms, mut failure) = (BTreeMap::new(), Vec::new(), None);
        let mut is_stale = self.cache.lock().vms_revision != Some(intent.nodes_revision);
        for (index, node) in intent.nodes.iter().chain(departed).enumerate() {
            let id = node.provider_id.as_ref();
            let Some((id, machine)) = id.and_then(|id| Some((id.key(), id.as_azure()?))) else {
                continue;
            };
            let is_here = machine.subscription.to_lowercase() == self.settings.subscription
                && machine.group.to_lowercase() == self.settings.group;
            match machine.vm {
                _ if !is_here => {}
                AzureVm::Named(name) => {
                    let (name, has_left) = (name.to_lowercase(), index >= intent.nodes.len());
                    is_stale |= !has_left && !self.cache.lock().vms.contains_key(&name);
                    vms.push((id, name));
                }
                AzureVm::Uniform { set, instance } => {
                    let set = self.compute(&format!("virtualMachineScaleSets/{set}"));
                    let path = format!("{set}/virtualMachines/{instance}");
                    machines.insert(id, Machine::new(&path, &set));
                }
            }
        }
        if is_stale && !vms.is_empty() {
            let target = Target::new("vm_list", Api::Vms, self.compute("virtualMachines"));
            let listed = self.arm.list::<Value>(&target).await.map(|it| it.items);
            let listed = listed
                .map_err(|error| failure = Some(error))
                .unwrap_or_default();
            let mut cache = self.cache.lock();
            // The listing may lack a VM that still has to leave a pool.
            let known = (vms.iter()).filter_map(|(_, name)| cache.vms.remove_entry(name));
            cache.vms = (known.chain(listed.iter().filter_map(Machine::of_vm))).collect();
            cache.vms_revision = failure.is_none().then_some(intent.nodes_revision);
        }
        let cache = self.cache.lock();
        let found = |(id, name)| Some((id, cache.vms.get::<String>(&name)?.clone()));
        machines.extend(vms.into_iter().filter_map(found));
        (machines, failure)
    }

    /// Reads some interfaces of one group, or some instances of one set. Any may be gone. A few are
    /// read directly, unless an instance's own bucket is spent: a listing draws on another.
    async fn read_collection(&self, paths: &[&str]) -> Result<Vec<Member>, CloudError> {
        let collection = ResourceId::new(paths.first().map_or("", |first| parent(first)));
        if paths.len() <= FEW && !self.cache.lock().instances.is_spent(&collection) {
            match self.read_paths(paths, false).await {
                Err(error) if error.class == ErrorClass::Busy => {
                    self.cache.lock().instances.note_spent(collection)
                }
                outcome => return outcome,
            }
        }
        self.read_paths(paths, true).await
    }

    async fn read_paths(&self, paths: &[&str], lists: bool) -> Result<Vec<Member>, CloudError> {
        let collection = paths.first().map_or("", |first| parent(first));
        let (kind, list, get) =
            match ResourceId::new(collection).contains("/virtualmachinescalesets/") {
                true => (MemberKind::Instance, "vmssvm_list", "vmssvm_get"),
                false => (MemberKind::Interface, "interfaces_list", "interfaces_get"),
            };
        let target = |operation, path: &str| match kind {
            MemberKind::Interface => Target::new(operation, Api::Network, path),
            _ => Target::new(operation, Api::ScaleSets, path).with("$expand", "instanceView"),
        };
        let mut unread = BTreeMap::from_iter(paths.iter().map(|it| (ResourceId::new(it), *it)));
        let (mut documents, mut limit) = (Vec::new(), usize::MAX);
        if lists {
            match self.arm.list::<Value>(&target(list, collection)).await {
                Ok(listing) => (documents, limit) = (listing.items, CONFIRMED_ABSENCES),
                Err(error) if is_refusal(&error) => {}
                Err(error) => return Err(error),
            }
            documents.retain(|document| unread.remove(&document.key()).is_some());
        }
        let reads =
            (unread.into_values().take(limit)).map(|it| self.read_optional(target(get, it)));
        let found = try_join_all(Vec::from_iter(reads)).await?;
        if kind == MemberKind::Instance {
            let instances = &mut self.cache.lock().instances;
            found.iter().flatten().for_each(|it| instances.note(it));
        }
        documents.extend(found.into_iter().flatten());
        let member = |document| Member { kind, document };
        Ok(documents.into_iter().map(member).collect())
    }

    async fn read_models(&self, seen: &Observed) -> Result<Vec<Member>, CloudError> {
        let path = self.compute("virtualMachineScaleSets");
        let target = Target::new("vmss_list", Api::ScaleSets, path);
        let kind = MemberKind::Model;
        let documents: Vec<Value> =
            match seen.machines.values().any(|machine| machine.set.is_some()) {
                true => self.arm.list(&target).await?.items,
                false if seen.unwanted.is_empty() => Vec::new(),
                // A set with no Node may still name a pool that is about to go.
                false => self.list_if_allowed(&target).await?,
            };
        let coordinated = documents
            .iter()
            .filter(|it| !it["tags"][COORDINATION_TAG].is_null());
        self.cache.lock().coordinated_sets = coordinated.map(Json::key).collect();
        let member = |document| Member { kind, document };
        Ok(documents.into_iter().map(member).collect())
    }
}
