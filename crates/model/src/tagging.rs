//! Putting the operator's tags on machines.

use std::collections::BTreeMap;

use async_trait::async_trait;

use crate::{CloudError, Permit, ProviderId};

/// Tags, by key.
pub type Tags = BTreeMap<String, String>;

/// What to do with some tags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TagEdit {
    /// Set them, over any value that their keys have.
    Add,
    /// Remove each that still has the given value.
    Remove,
}

/// The tags of one account's machines.
#[async_trait]
pub trait Tagger: Send + Sync {
    /// The resource that carries the tags of the machine `id`, if it has one. Makes no call.
    fn resource(&self, id: &ProviderId) -> Option<String>;

    /// Whether the cloud marks each machine as this cluster's, in order.
    async fn are_the_clusters(&self, ids: &[ProviderId]) -> Result<Vec<bool>, CloudError>;

    /// Edits many machines with few calls. One outcome for each, in order: a machine that is
    /// refused fails no other.
    async fn edit(
        &self,
        edit: TagEdit,
        ids: &[ProviderId],
        tags: &Tags,
        permit: &Permit,
    ) -> Vec<Result<(), CloudError>>;
}
