//! Reads. Services that want a shared resource at the same time share one call.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

use kubemoor_model::CloudError;
use serde_json::json;
use tokio::time::Instant;

use super::resource::{Document, Kind, Resource};
use crate::api::{Compute, Method, shows_absence};

const LIST_MEMBERS: Method = Method::new(
    "instanceGroups.listInstances",
    "instancegroup_list_instances",
);

type Answer = Result<Option<Arc<Document>>, CloudError>;

/// A lock for each shared resource. There are only a few of those.
pub(super) struct Locks<T>(Mutex<HashMap<String, Arc<tokio::sync::Mutex<Option<T>>>>>);

impl<T> Default for Locks<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Locks<T> {
    pub(super) async fn lock(
        &self,
        resource: &Resource,
    ) -> tokio::sync::OwnedMutexGuard<Option<T>> {
        let slot = {
            let mut slots = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            slots.entry(resource.path.clone()).or_default().clone()
        };
        slot.lock_owned().await
    }
}

/// The last read of each shared resource, and when it began.
#[derive(Default)]
pub(super) struct Reader(Locks<(Instant, Answer)>);

impl Reader {
    /// The answer of a read that began after `since`. A group comes with its `instances`.
    pub(super) async fn read(&self, api: &Compute, resource: &Resource, since: Instant) -> Answer {
        if !resource.shared {
            return fetch(api, resource).await;
        }
        let mut last = self.0.lock(resource).await;
        if let Some((_, answer)) = last.as_ref().filter(|(began, _)| *began > since) {
            return answer.clone();
        }
        let began = Instant::now();
        let answer = fetch(api, resource).await;
        *last = Some((began, answer.clone()));
        answer
    }
}

async fn fetch(api: &Compute, resource: &Resource) -> Answer {
    match fetch_existing(api, resource).await {
        Ok(document) => Ok(Some(Arc::new(document))),
        Err(error) if shows_absence(&error, resource.name()) => Ok(None),
        Err(error) => Err(error),
    }
}

/// A group takes two calls, and may be deleted between them.
async fn fetch_existing(api: &Compute, resource: &Resource) -> Result<Document, CloudError> {
    let (method, path) = (resource.kind.methods().get, &resource.path);
    let mut document: Document = api.get_whole(method, path).await?;
    if resource.kind == Kind::InstanceGroup {
        let (path, all) = (
            format!("{path}/listInstances"),
            json!({"instanceState": "ALL"}),
        );
        let members: Vec<Document> = api.search(LIST_MEMBERS, &path, &all).await?;
        let links = members.iter().map(|member| member.text("instance"));
        document.set("instances", Vec::from_iter(links));
    }
    Ok(document)
}
