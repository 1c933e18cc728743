//! The reads of single resources. Services that want a shared one at the same time share one call.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use kubemoor_model::CloudError;
use serde_json::json;
use tokio::time::Instant;

use super::{Document, GceBalancers, Kind, Names, Observed, Resource};
use crate::api::{Compute, Method, shows_absence};

const LIST_MEMBERS: Method = Method::new(
    "instanceGroups.listInstances",
    "instancegroup_list_instances",
);

type Answer = Result<Option<Arc<Document>>, CloudError>;

impl GceBalancers {
    /// Reads those of `parts` that `seen` has not asked for yet.
    pub(super) async fn read_into(
        &self,
        seen: &mut Observed,
        mut parts: Vec<Resource>,
    ) -> Result<(), CloudError> {
        parts.retain(|part| part.kind != Kind::Firewall || self.settings.manages_firewalls);
        parts.retain(|part| seen.asked.insert(part.clone()));
        let reads = Vec::from_iter(parts.iter().map(|part| self.read_unless_listed(part, seen)));
        let answers = join_all(reads).await;
        for (part, answer) in parts.into_iter().zip(answers) {
            seen.found.extend(answer?.map(|document| (part, document)));
        }
        Ok(())
    }

    async fn read_unless_listed(&self, resource: &Resource, seen: &Observed) -> Answer {
        match seen.listed.answer(resource) {
            Some(it) if self.cache.recent_writes.show_in(resource, it.as_deref()) => Ok(it),
            _ => self.read_one(resource, seen.began).await,
        }
    }

    /// The regional or global resources of one kind.
    pub(in crate::balancer) async fn list(
        &self,
        names: &Names,
        kind: Kind,
        filter: Option<&str>,
        fields: &str,
    ) -> Result<Vec<Document>, CloudError> {
        let (method, sample) = (kind.methods().list, names.named(kind, ""));
        let listing = (self.project.api).list(method, sample.collection_path(), filter, fields);
        let listed: Vec<Document> = listing.await?;
        Ok(listed
            .into_iter()
            .map(Document::with_canonical_ips)
            .collect())
    }

    /// The answer of a read that began after `since`. A group comes with its `instances`.
    pub(in crate::balancer) async fn read_one(
        &self,
        resource: &Resource,
        since: Instant,
    ) -> Answer {
        let read = async {
            match fetch(&self.project.api, resource).await {
                Ok(document) => Ok(Some(Arc::new(document))),
                Err(error) if shows_absence(&error, resource.name()) => Ok(None),
                Err(error) => Err(error),
            }
        };
        if !resource.shared {
            return read.await;
        }
        let shared = self.cache.shared(resource);
        let answer = shared.read.get(since, Duration::ZERO, |_, _| false, read);
        Ok(Option::clone(&*answer.await?))
    }
}

/// A group takes two calls, and may be deleted between them.
async fn fetch(api: &Compute, resource: &Resource) -> Result<Document, CloudError> {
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
    Ok(document.with_canonical_ips())
}
