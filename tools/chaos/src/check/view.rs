//! The cluster as a watch shows it. Every change passes the rules on its way in.

use std::{cell::RefCell, collections::BTreeMap, fmt::Debug, pin::pin, time::Duration};

use anyhow::Result;
use futures::StreamExt;
use ipnet::IpNet;
use k8s_openapi::{
    api::core::v1::{Node, Service},
    serde::de::DeserializeOwned,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    runtime::watcher::{Config, Event, watcher},
};
use kubemoor_lab::ingress_addresses;

use super::objects::{self, number};
use crate::{
    lenient::Lenient,
    truth::{EPOCH, Request, SERIAL, Truth},
};

/// Objects by UID.
pub(super) type Objects<K> = BTreeMap<String, K>;

#[derive(Default)]
pub(crate) struct View {
    pub(super) nodes: RefCell<Objects<Node>>,
    pub(super) services: RefCell<Objects<Service>>,
}

impl View {
    /// Ends only when a rule is broken.
    pub(crate) async fn follow(&self, client: &Client, truth: &RefCell<Truth>) -> Result<()> {
        let nodes = follow(client, &self.nodes, |before, after| {
            objects::judge_nodes(before, after, &truth.borrow())
        });
        let services = follow(client, &self.services, objects::judge_services);
        tokio::try_join!(nodes, services).map(drop)
    }

    /// The addresses in the status of a Service that still wants them.
    pub(super) fn addresses(&self, serial: usize, request: &Request) -> Vec<String> {
        let services = self.services.borrow();
        let service = find_current(&services, serial, request);
        service.map(ingress_addresses).unwrap_or_default()
    }

    pub(super) fn pod_cidrs(&self, name: &str) -> Vec<IpNet> {
        let nodes = self.nodes.borrow();
        let named = nodes
            .values()
            .filter(|it| it.metadata.name.as_deref() == Some(name));
        named.flat_map(objects::pod_cidrs).collect()
    }
}

/// A Service that its owner has not deleted, once the watch shows its last change of type.
pub(super) fn find_current<'a>(
    services: &'a Objects<Service>,
    serial: usize,
    request: &Request,
) -> Option<&'a Service> {
    let service = find(services, serial).filter(|_| !request.deleted)?;
    (number(service, EPOCH) == Some(request.epoch)).then_some(service)
}

/// The object with this serial.
pub(super) fn find<K: Resource>(objects: &Objects<K>, serial: usize) -> Option<&K> {
    let mut all = objects.values();
    all.find(|object| number(*object, SERIAL) == Some(serial))
}

/// `judge` gets the old versions of what has changed or gone, and all objects as they are now.
async fn follow<K>(
    client: &Client,
    objects: &RefCell<Objects<K>>,
    judge: impl Fn(&[K], &Objects<K>) -> Result<()>,
) -> Result<()>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let uid = |object: &K| object.uid().unwrap_or_default();
    let mut events = pin!(watcher(
        Api::<Lenient<K>>::all(client.clone()),
        Config::default()
    ));
    let mut relisted = Objects::new();
    while let Some(event) = events.next().await {
        let Ok(event) = event else {
            tokio::time::sleep(Duration::from_millis(200)).await;
            continue;
        };
        let now = &mut *objects.borrow_mut();
        let before: Vec<K> = match event {
            Event::Init => {
                relisted.clear();
                continue;
            }
            Event::InitApply(Lenient(object)) => {
                relisted.insert(uid(&object), object);
                continue;
            }
            Event::InitDone => {
                let old = std::mem::replace(now, std::mem::take(&mut relisted));
                old.into_values().collect()
            }
            Event::Apply(Lenient(object)) => now.insert(uid(&object), object).into_iter().collect(),
            Event::Delete(Lenient(object)) => now.remove(&uid(&object)).into_iter().collect(),
        };
        judge(&before, now)?;
    }
    anyhow::bail!("a watch ended")
}
