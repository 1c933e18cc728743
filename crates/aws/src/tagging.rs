//! The operator's tags on instances.

use std::sync::Arc;

use async_trait::async_trait;
use futures::future::join_all;
use kubemoor_model::{CloudError, ErrorClass, Permit, ProviderId, TagEdit, Tagger, Tags};

use crate::{
    api::Ec2,
    cluster::ClusterFinder,
    machines::{Found, bare_id},
};

/// EC2 takes 1,000 resources in a call, but advises fewer.
const BATCH: usize = 50;

pub(crate) struct InstanceTags {
    pub(crate) ec2: Arc<Ec2>,
    pub(crate) cluster: Arc<ClusterFinder>,
}

impl InstanceTags {
    /// One instance can fail a whole call, so a refused batch is halved until that one is alone.
    async fn edit_batch(
        &self,
        edit: TagEdit,
        batch: &[ProviderId],
        tags: &Tags,
        permit: &Permit,
    ) -> Vec<Result<(), CloudError>> {
        let mut outcomes = Vec::new();
        let mut parts = vec![batch];
        while let Some(part) = parts.pop() {
            let ids: Option<Vec<_>> = part.iter().map(instance_id).collect();
            let outcome = match ids {
                Some(ids) => self.ec2.edit_instance_tags(edit, &ids, tags, permit).await,
                None => Err(CloudError::new(ErrorClass::Invalid, "it is no instance")),
            };
            match outcome {
                Err(error) if part.len() > 1 && may_concern_one(&error) => {
                    let (first, second) = part.split_at(part.len() / 2);
                    parts.extend([second, first]);
                }
                outcome => outcomes.extend(std::iter::repeat_n(outcome, part.len())),
            }
        }
        outcomes
    }
}

#[async_trait]
impl Tagger for InstanceTags {
    fn resource(&self, id: &ProviderId) -> Option<String> {
        instance_id(id).map(|id| format!("instance {id}"))
    }

    async fn are_the_clusters(&self, ids: &[ProviderId]) -> Result<Vec<bool>, CloudError> {
        let cluster = self.cluster.get().await?;
        let ids: Vec<_> = ids.iter().map(bare_id).collect();
        let found = Found::by_filter(&self.ec2, "instance-id", &ids).await;
        if let Some(error) = found.failed.into_values().next() {
            return Err(error);
        }
        let is_marked =
            |id: &&str| (found.instances.get(*id)).is_some_and(|it| cluster.marks(&it.tag_set));
        Ok(ids.iter().map(is_marked).collect())
    }

    async fn edit(
        &self,
        edit: TagEdit,
        ids: &[ProviderId],
        tags: &Tags,
        permit: &Permit,
    ) -> Vec<Result<(), CloudError>> {
        let calls: Vec<_> = ids
            .chunks(BATCH)
            .map(|batch| self.edit_batch(edit, batch, tags, permit))
            .collect();
        join_all(calls).await.into_iter().flatten().collect()
    }
}

/// A Fargate task has none.
fn instance_id(id: &ProviderId) -> Option<&str> {
    Some(id.as_aws()?.id).filter(|id| id.starts_with("i-"))
}

/// A policy may allow tagging on some instances only, so its denial counts too.
fn may_concern_one(error: &CloudError) -> bool {
    matches!(
        error.class,
        ErrorClass::NotFound | ErrorClass::Invalid | ErrorClass::Busy
    ) || error.code == "UnauthorizedOperation"
}
