//! Which Nodes have each Service's endpoints. Nothing is listed until a Service needs that.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    time::Duration,
};

use k8s_openapi::NamespaceResourceScope;
use kube::{
    Api, Client,
    api::ObjectMeta,
    runtime::watcher::{self, Event},
};
use kubemoor_model::services::Service;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::{Notify, watch};

use crate::cluster::{
    core_resource,
    watch::{follow, list_all},
};

/// A Service's namespace and name.
type Owner = (String, String);
/// The Nodes in each slice, by the slice's Service and then its name.
type Slices = BTreeMap<Owner, BTreeMap<String, BTreeSet<String>>>;

#[derive(Default)]
pub(super) struct EndpointIndex {
    slices: Mutex<Slices>,
    /// The Services whose changes wake the controller.
    wanted: Mutex<HashSet<Owner>>,
    listed: watch::Sender<bool>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Slice")]
struct WireSlice {
    meta: ObjectMeta,
    owner: Owner,
    name: String,
    nodes: BTreeSet<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Slice {
    metadata: Metadata,
    endpoints: Option<Vec<Endpoint>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    namespace: String,
    name: String,
    resource_version: String,
    labels: Labels,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Labels {
    #[serde(rename = "kubernetes.io/service-name")]
    service: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Endpoint {
    node_name: Option<String>,
}

impl From<Slice> for WireSlice {
    fn from(
        Slice {
            metadata,
            endpoints,
        }: Slice,
    ) -> Self {
        let endpoints = endpoints.into_iter().flatten();
        Self {
            meta: ObjectMeta {
                resource_version: Some(metadata.resource_version),
                ..ObjectMeta::default()
            },
            owner: (metadata.namespace, metadata.labels.service),
            name: metadata.name,
            nodes: endpoints.filter_map(|it| it.node_name).collect(),
        }
    }
}

core_resource!(WireSlice: "EndpointSlice", "endpointslices", NamespaceResourceScope, "discovery.k8s.io");

impl EndpointIndex {
    pub(super) fn is_listed(&self) -> bool {
        *self.listed.borrow()
    }

    /// The first list. Unlike the watch's, it tells its caller why it fails.
    pub(super) async fn list(&self, client: &Client, patience: Duration) -> Result<(), String> {
        let all = list_all(client, patience, |slice: WireSlice| slice).await?;
        let mut slices = self.slices.lock();
        all.into_iter().for_each(|it| insert(&mut slices, it));
        self.listed.send_replace(true);
        Ok(())
    }

    pub(super) async fn follow(&self, client: Client, server: &str, wake: &Notify) {
        let _ = self.listed.subscribe().wait_for(|listed| *listed).await;
        let mut relisted = Slices::new();
        let on_event = |event| {
            if self.take_in(event, &mut relisted) {
                wake.notify_one();
            }
        };
        let config = watcher::Config::default();
        follow(Api::all(client), config, server, on_event).await;
    }

    pub(super) fn set_wanted<'a>(&self, services: impl Iterator<Item = &'a Service>) {
        *self.wanted.lock() = services.map(owner).collect();
    }

    /// `None` if the Service has no slice.
    pub(super) fn nodes_of(&self, service: &Service) -> Option<BTreeSet<String>> {
        let slices = self.slices.lock();
        let own = slices.get(&owner(service))?.values();
        Some(own.flatten().cloned().collect())
    }

    /// Returns whether `event` may matter to a wanted Service.
    fn take_in(&self, event: Event<WireSlice>, relisted: &mut Slices) -> bool {
        let slices = &mut *self.slices.lock();
        let (slice, is_gone) = match event {
            Event::Init => {
                relisted.clear();
                return false;
            }
            Event::InitApply(slice) => {
                insert(relisted, slice);
                return false;
            }
            Event::InitDone => {
                *slices = std::mem::take(relisted);
                return true;
            }
            Event::Apply(slice) => (slice, false),
            Event::Delete(slice) => (slice, true),
        };
        let is_known = (slices.get(&slice.owner)).is_some_and(|it| it.contains_key(&slice.name));
        let wanted = self.wanted.lock();
        let mut matters = wanted.contains(&slice.owner);
        // A slice that is new under this Service may have been another's.
        if is_gone || !is_known {
            let (namespace, mut emptied) = (&slice.owner.0, Vec::new());
            let first = match is_known {
                true => slice.owner.clone(),
                false => (namespace.clone(), String::new()),
            };
            let neighbours = slices.range_mut(first..);
            for (owner, own) in neighbours.take_while(|(owner, _)| owner.0 == *namespace) {
                if own.remove(&slice.name).is_some() {
                    matters |= wanted.contains(owner);
                    emptied.extend(own.is_empty().then(|| owner.clone()));
                    break;
                }
            }
            emptied.iter().for_each(|owner| _ = slices.remove(owner));
        }
        if !is_gone {
            insert(slices, slice);
        }
        matters
    }
}

fn owner(service: &Service) -> Owner {
    (service.namespace.clone(), service.name.clone())
}

fn insert(slices: &mut Slices, slice: WireSlice) {
    (slices.entry(slice.owner).or_default()).insert(slice.name, slice.nodes);
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_service_has_the_nodes_of_all_its_slices_and_of_no_others() {
        let slice = |namespace: &str, name: &str, service: &str, endpoints: Value| {
            let labels = json!({"kubernetes.io/service-name": service});
            let metadata = json!({"namespace": namespace, "name": name, "labels": labels});
            WireSlice::deserialize(json!({"metadata": metadata, "endpoints": endpoints})).unwrap()
        };
        let on = |node: &str| json!([{"nodeName": node}, {}]);
        let web = Service {
            namespace: "shop".into(),
            name: "web".into(),
            ..Service::default()
        };
        let index = EndpointIndex::default();
        index.set_wanted([&web].into_iter());
        let after = |event| {
            let matters = index.take_in(event, &mut Slices::new());
            (
                matters,
                index.nodes_of(&web).map(|it| Vec::from_iter(it).join(",")),
            )
        };
        let has = |nodes: &str| (true, Some(nodes.to_owned()));
        assert_eq!(
            after(Event::Apply(slice("other", "1", "web", on("x")))),
            (false, None)
        );
        assert_eq!(
            after(Event::Apply(slice("shop", "1", "web", Value::Null))),
            has("")
        );
        assert_eq!(
            after(Event::Apply(slice("shop", "1", "web", on("a")))),
            has("a")
        );
        assert_eq!(
            after(Event::Apply(slice("shop", "2", "web", on("b")))),
            has("a,b")
        );
        assert_eq!(
            after(Event::Apply(slice("shop", "1", "db", on("a")))),
            has("b")
        );
        assert_eq!(
            after(Event::Delete(slice("shop", "2", "web", on("b")))),
            (true, None)
        );
    }
}
