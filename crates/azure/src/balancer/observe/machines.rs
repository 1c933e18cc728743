//! Reads the machines whose pools may have to change. A pool lists its members too, so a settled
//! cluster needs no read of any machine.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;
use kubemoor_model::{
    AzureVm, CloudError,
    services::{BackendNode, Membership},
};
use serde_json::Value;

use super::Observed;
use crate::{
    arm::{Api, FEW, Target, is_refusal, parent},
    balancer::{
        AzureBalancers, FAMILIES, Intent, SCHEMES, membership,
        names::pool_name,
        resource::{Json, Member, MemberKind, POOLS, ResourceId, member_ids, primary},
        spec::Spec,
    },
};

/// If a listing lacks more machines than this, they were most likely deleted together.
const CONFIRMED_ABSENCES: usize = 20;

type Ids = BTreeSet<ResourceId>;

/// Where a Node's membership is written.
#[derive(Clone)]
pub(crate) struct Machine {
    /// Its primary interface, or its instance in a uniform scale set.
    pub(crate) member: ResourceId,
    /// The member's ID as Azure spells it, for calls.
    path: String,
    pub(crate) set: Option<ResourceId>,
}

impl Machine {
    fn new(path: &str, set: &str) -> Self {
        Self {
            member: ResourceId::new(path),
            path: path.to_owned(),
            set: (!set.is_empty()).then(|| ResourceId::new(set)),
        }
    }

    fn of_vm(vm: &Value) -> Option<(String, Self)> {
        let interfaces = vm.property("networkProfile")["networkInterfaces"].items();
        let interface = interfaces.get(primary(interfaces)?)?["id"].as_str()?;
        let set = vm.property("virtualMachineScaleSet").id();
        Some((vm.name().to_lowercase(), Self::new(interface, set)))
    }
}

impl Observed {
    pub(in crate::balancer) fn machine_of(&self, node: &BackendNode) -> Option<&Machine> {
        self.machines.get(&node.provider_id.as_ref()?.key())
    }
}

impl AzureBalancers {
    pub(super) async fn read_members(
        &self,
        intent: &Intent,
        specs: &[&Spec],
        seen: &mut Observed,
    ) -> Result<(), CloudError> {
        let (filled, evicted) = self.pool_members(intent, specs, seen);
        if filled.is_empty() && evicted.is_empty() && seen.unwanted.is_empty() {
            return Ok(());
        }
        seen.machines = self.locate(intent, &seen.departed).await?;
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
        let mut collections = BTreeMap::<_, Vec<_>>::new();
        for (id, path) in doubtful {
            collections.entry(parent(id)).or_default().push(path);
        }
        let machines = try_join_all(collections.values().map(|it| self.read_collection(it)));
        let (machines, models) = tokio::try_join!(machines, self.read_models(seen))?;
        let members = machines.into_iter().flatten().chain(models);
        seen.members = members.map(|it| (it.document.key(), it)).collect();
        Ok(())
    }

    /// The members of each pool that the Nodes should fill, and of all pools that must be emptied.
    fn pool_members(&self, intent: &Intent, specs: &[&Spec], seen: &Observed) -> (Vec<Ids>, Ids) {
        let (mut filled, mut evicted) = (Vec::new(), Ids::new());
        for scheme in SCHEMES {
            let id = self.settings.balancer_id(&intent.cluster_name, scheme);
            let balancer = seen.balancer(scheme);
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

    /// Finds the machines of the Nodes in the cluster's group.
    pub(in crate::balancer) async fn locate(
        &self,
        intent: &Intent,
        departed: &[BackendNode],
    ) -> Result<BTreeMap<String, Machine>, CloudError> {
        let (mut machines, mut vms) = (BTreeMap::new(), Vec::new());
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
            let listed = self.arm.list::<Value>(&target).await?.items;
            let mut cache = self.cache.lock();
            // The listing may lack a VM that still has to leave a pool.
            let known = (vms.iter()).filter_map(|(_, name)| cache.vms.remove_entry(name));
            cache.vms = (known.chain(listed.iter().filter_map(Machine::of_vm))).collect();
            cache.vms_revision = Some(intent.nodes_revision);
        }
        let cache = self.cache.lock();
        let found = |(id, name)| Some((id, cache.vms.get::<String>(&name)?.clone()));
        machines.extend(vms.into_iter().filter_map(found));
        Ok(machines)
    }

    /// Reads some interfaces of one group, or some instances of one set. Any may be gone.
    async fn read_collection(&self, paths: &[&str]) -> Result<Vec<Member>, CloudError> {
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
        if paths.len() > FEW {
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
        documents.extend(found.into_iter().flatten());
        let member = |document| Member { kind, document };
        Ok(documents.into_iter().map(member).collect())
    }

    async fn read_models(&self, seen: &Observed) -> Result<Vec<Member>, CloudError> {
        let path = self.compute("virtualMachineScaleSets");
        let target = Target::new("vmss_list", Api::ScaleSets, path);
        let kind = MemberKind::Model;
        let documents = match seen.machines.values().any(|machine| machine.set.is_some()) {
            true => self.arm.list(&target).await?.items,
            false if seen.unwanted.is_empty() => Vec::new(),
            // A set with no Node may still name a pool that is about to go.
            false => self.list_if_allowed(&target).await?,
        };
        let member = |document| Member { kind, document };
        Ok(documents.into_iter().map(member).collect())
    }
}
