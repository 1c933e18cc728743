//! Reads the machines whose pools may have to change. A pool mirrors its members, so a settled
//! cluster needs no read of any machine.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures::future::try_join_all;
use kubemoor_model::{
    AzureVm, CloudError,
    services::{BackendNode, Exclusion, ServiceIntent},
};
use serde_json::Value;

use super::Observed;
use crate::{
    arm::{Api, FEW, Target, is_refusal, lock},
    balancer::{
        AzureBalancers, FAMILIES,
        names::pool_name,
        resource::member::{Member, MemberKind, Place, member_ids, place, primary},
        resource::security_rule::destinations,
        resource::{Json, POOLS, SECURITY_RULES},
        settings::Side,
        spec::Spec,
    },
};

const DEPARTED_LIMIT: usize = 1000;
/// If a listing lacks more machines than this, they were most likely deleted together.
const CONFIRMED_ABSENCES: usize = 20;

/// What a VM outside uniform sets is attached to.
#[derive(Clone)]
pub(super) struct Attachment {
    interface: String,
    /// Its flexible scale set's lower-case ID, or empty.
    set: String,
}

/// A Node's machine.
struct Located {
    node: (String, Place),
    /// The ID of its primary interface or uniform instance.
    carrier: String,
    /// Its scale set's lower-case ID, or empty.
    set: String,
}

impl AzureBalancers {
    pub(super) async fn read_members(
        &self,
        intent: &ServiceIntent,
        specs: &[Spec],
        observed: &mut Observed,
    ) -> Result<(), CloudError> {
        observed.departed = self.departed(intent, observed.security_group.as_ref());
        // The members of each pool that needs machines, and of all that must lose theirs.
        let (mut filled, mut evicted) = (Vec::new(), BTreeSet::new());
        for (side, family) in Side::BOTH
            .into_iter()
            .flat_map(|side| FAMILIES.map(|family| (side, family)))
        {
            let (name, balancer) = (
                pool_name(&intent.cluster_name, family),
                observed.balancers.get(&side),
            );
            let pool = balancer.and_then(|balancer| balancer.get(POOLS, &name));
            let members = pool.map(member_ids).unwrap_or_default();
            if pool.is_none() {
                let id = self.settings.pool_id(&intent.cluster_name, side, family);
                lock(&self.cache).own_pools.insert(id.to_lowercase());
            }
            if self.settings.by_address || observed.draining.contains(&side) {
                evicted.extend(members.iter().cloned());
            }
            let is_wanted = specs.iter().any(|spec| {
                spec.side == side
                    && spec
                        .families
                        .iter()
                        .any(|family_spec| family_spec.family == family)
            });
            let is_used =
                balancer.is_some_and(|balancer| balancer.users(POOLS, &name).next().is_some());
            if !self.settings.by_address && (is_wanted || is_used) {
                filled.push(members);
            }
        }
        observed.own_pools = lock(&self.cache).own_pools.clone();
        if filled.is_empty() && evicted.is_empty() && observed.draining.is_empty() {
            return Ok(());
        }
        let located = self.locate(intent, &observed.departed).await?;
        let mut doubtful: BTreeMap<_, _> = evicted.into_iter().map(|id| (id.clone(), id)).collect();
        let mut nodes = BTreeMap::new();
        for Located { node, carrier, set } in &located {
            let key = carrier.to_lowercase();
            let is_misplaced = |members: &BTreeSet<String>| match node.1 {
                Place::In => !members.contains(&key),
                Place::Out(_) => members.contains(&key),
                Place::AsItIs(_) => false,
            };
            if filled.iter().any(is_misplaced) || doubtful.contains_key(&key) {
                doubtful.insert(key.clone(), carrier.clone());
            }
            if node.1 == Place::In && !set.is_empty() {
                nodes.insert(set.clone(), node);
            }
            nodes.entry(key).or_insert(node);
        }
        let has_sets = located.iter().any(|machine| !machine.set.is_empty());
        let (carriers, models) = tokio::try_join!(
            self.read_member_documents(&doubtful),
            self.read_models(has_sets, !observed.draining.is_empty())
        )?;
        for (carrier, document) in carriers
            .into_iter()
            .chain(models.into_iter().map(|model| (MemberKind::Model, model)))
        {
            let key = document.key();
            let node = nodes.get(&key).map(|node| (*node).clone());
            let member = Member {
                carrier,
                document,
                node,
            };
            observed.members.insert(key, member);
        }
        Ok(())
    }

    /// Only a Node that we saw go is taken out: a member with no Node may be about to register.
    fn departed(&self, intent: &ServiceIntent, group: Option<&Value>) -> Vec<BackendNode> {
        let mut cache = lock(&self.cache);
        if !Arc::ptr_eq(&cache.nodes, &intent.nodes) {
            let earlier = std::mem::replace(&mut cache.nodes, intent.nodes.clone());
            let nodes: BTreeMap<_, _> = intent.nodes.iter().map(|now| (&now.name, now)).collect();
            let is_over = |old: &BackendNode| {
                nodes.get(&old.name).is_none_or(|now| {
                    (old.provider_id.is_some() && old.provider_id != now.provider_id)
                        || (old.internal_ips.iter()).any(|ip| !now.internal_ips.contains(ip))
                })
            };
            cache.departed.retain(is_over);
            let gone = (earlier.iter())
                .filter(|node| is_over(node) && node.exclusion != Some(Exclusion::Elsewhere));
            cache.departed.extend(gone.map(|node| BackendNode {
                exclusion: Some(Exclusion::Leaving),
                ..node.clone()
            }));
            let excess = cache.departed.len().saturating_sub(DEPARTED_LIMIT);
            cache.departed.drain(..excess);
        }
        if let Some(group) = group.filter(|_| !cache.departed.is_empty()) {
            // Once an address has left the security group, it may come back as someone else's.
            let rules = group.property(SECURITY_RULES).items();
            let listed: BTreeSet<_> = rules.iter().flat_map(destinations).collect();
            for node in &mut cache.departed {
                (node.internal_ips).retain(|ip| listed.contains(&ip.to_string()));
            }
        }
        cache.departed.clone()
    }

    fn compute(&self, kind: &str) -> String {
        let settings = &self.settings;
        format!(
            "/subscriptions/{}/resourceGroups/{}/providers/Microsoft.Compute/{kind}",
            settings.subscription, settings.group
        )
    }

    /// Finds the machines of the Nodes in the cluster's group.
    async fn locate(
        &self,
        intent: &ServiceIntent,
        departed: &[BackendNode],
    ) -> Result<Vec<Located>, CloudError> {
        let (mut located, mut named) = (Vec::new(), Vec::new());
        let mut seen = BTreeSet::new();
        for node in intent.nodes.iter().chain(departed) {
            let id = node.provider_id.as_ref().filter(|id| seen.insert(id.key()));
            let Some(machine) = id.and_then(|id| id.as_azure()) else {
                continue;
            };
            if !machine
                .subscription
                .eq_ignore_ascii_case(&self.settings.subscription)
                || machine.group.to_lowercase() != self.settings.group
            {
                continue;
            }
            let node = (node.name.to_string(), place(node, &self.settings));
            match machine.vm {
                AzureVm::Named(name) => named.push((node, name.to_lowercase())),
                AzureVm::Uniform { set, instance } => {
                    let set = self.compute(&format!("virtualMachineScaleSets/{set}"));
                    located.push(Located {
                        node,
                        carrier: format!("{set}/virtualMachines/{instance}"),
                        set: set.to_lowercase(),
                    });
                }
            }
        }
        let is_stale = {
            let cache = lock(&self.cache);
            let has_left: BTreeSet<_> = departed.iter().map(|node| &*node.name).collect();
            let lacks = |((node, place), name): &((String, Place), String)| {
                (*place == Place::In || !has_left.contains(node.as_str()))
                    && !cache.attachments.contains_key(name)
            };
            cache.attachments_revision != Some(intent.nodes_revision) || named.iter().any(lacks)
        };
        if is_stale && !named.is_empty() {
            let target = Target::new("vm_list", Api::Vms, self.compute("virtualMachines"));
            let mut attachments: BTreeMap<_, _> = self
                .arm
                .list::<Value>(&target)
                .await?
                .items
                .iter()
                .filter_map(attachment)
                .collect();
            let mut cache = lock(&self.cache);
            // The listing may lack a VM that still has to leave a pool.
            for (_, name) in &named {
                if let Some(earlier) = cache.attachments.remove(name) {
                    attachments.entry(name.clone()).or_insert(earlier);
                }
            }
            cache.attachments = attachments;
            cache.attachments_revision = Some(intent.nodes_revision);
        }
        let cache = lock(&self.cache);
        for (node, name) in named {
            if let Some(Attachment { interface, set }) = cache.attachments.get(&name).cloned() {
                located.push(Located {
                    node,
                    carrier: interface,
                    set,
                });
            }
        }
        Ok(located)
    }

    /// Reads interfaces and instances, given as IDs by lower-case ID. Some may be gone.
    async fn read_member_documents(
        &self,
        ids: &BTreeMap<String, String>,
    ) -> Result<Vec<(MemberKind, Value)>, CloudError> {
        let mut collections = BTreeMap::<_, Vec<&str>>::new();
        for (key, id) in ids {
            collections
                .entry(crate::arm::parent(key))
                .or_default()
                .push(id);
        }
        let reads = collections
            .into_iter()
            .map(|(collection, wanted)| async move {
                let carrier = if collection.contains("/virtualmachinescalesets/") {
                    MemberKind::Instance
                } else {
                    MemberKind::Interface
                };
                let documents = self.read_collection(carrier, &wanted).await?;
                let asked = documents
                    .into_iter()
                    .filter(|document| ids.contains_key(&document.key()));
                Ok::<_, CloudError>(
                    asked
                        .map(|document| (carrier, document))
                        .collect::<Vec<_>>(),
                )
            });
        Ok(try_join_all(reads).await?.concat())
    }

    async fn read_collection(
        &self,
        carrier: MemberKind,
        ids: &[&str],
    ) -> Result<Vec<Value>, CloudError> {
        let target = |path: &str, [of_instances, of_interfaces]: [&'static str; 2]| match carrier {
            MemberKind::Instance => {
                Target::new(of_instances, Api::ScaleSets, path).with("$expand", "instanceView")
            }
            _ => Target::new(of_interfaces, Api::Network, path),
        };
        let (mut documents, mut unread) = (Vec::new(), ids.to_vec());
        if let Some(first) = ids.first().filter(|_| ids.len() > FEW) {
            let all = target(
                crate::arm::parent(first),
                ["vmssvm_list", "interfaces_list"],
            );
            match self.arm.list::<Value>(&all).await {
                Ok(listing) => {
                    documents = listing.items;
                    let listed: BTreeSet<_> = documents.iter().map(Json::key).collect();
                    unread.retain(|id| !listed.contains(&id.to_lowercase()));
                    unread.truncate(CONFIRMED_ABSENCES);
                }
                Err(error) if is_refusal(&error) => {}
                Err(error) => return Err(error),
            }
        }
        let direct = |id| target(id, ["vmssvm_get", "interfaces_get"]);
        let targets: Vec<_> = unread.into_iter().map(direct).collect();
        let found = try_join_all(targets.iter().map(|each| self.read_optional(each))).await?;
        documents.extend(found.into_iter().flatten());
        Ok(documents)
    }

    /// A set with no Node may still name a pool that is about to go.
    async fn read_models(
        &self,
        has_sets: bool,
        is_draining: bool,
    ) -> Result<Vec<Value>, CloudError> {
        if !has_sets && !is_draining {
            return Ok(Vec::new());
        }
        let target = Target::new(
            "vmss_list",
            Api::ScaleSets,
            self.compute("virtualMachineScaleSets"),
        );
        match self.arm.list(&target).await {
            Err(error) if !has_sets && is_refusal(&error) => Ok(Vec::new()),
            outcome => outcome.map(|listing| listing.items),
        }
    }
}

fn attachment(vm: &Value) -> Option<(String, Attachment)> {
    let interfaces = vm.property("networkProfile")["networkInterfaces"].items();
    let interface = interfaces.get(primary(interfaces)?)?["id"]
        .as_str()?
        .to_owned();
    Some((
        vm["name"].text().to_lowercase(),
        Attachment {
            interface,
            set: vm.property("virtualMachineScaleSet").key(),
        },
    ))
}
