//! Which cluster and VPC are ours.

use std::{collections::BTreeMap, sync::Arc};

use kubemoor_model::{CloudError, ErrorClass};
use tokio::sync::OnceCell;

use crate::api::{Ec2, Filter, Tag};

pub(crate) const TAG_PREFIX: &str = "kubernetes.io/cluster/";
const LEGACY_TAG: &str = "KubernetesCluster";

/// The name in the cluster's tags. It is not `--cluster-name`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ClusterId {
    name: String,
    legacy: bool,
}

impl ClusterId {
    /// The ID that the present and the legacy way of tagging give.
    pub(crate) fn agreed(
        present: Option<&str>,
        legacy: Option<&str>,
    ) -> Result<Option<Self>, String> {
        if let (Some(present), Some(legacy)) = (present, legacy)
            && present != legacy
        {
            return Err(format!("has tags of two clusters, {present} and {legacy}"));
        }
        Ok(present.or(legacy).map(|name| Self {
            name: name.to_owned(),
            legacy: legacy.is_some(),
        }))
    }

    fn from_tags(tags: &[Tag]) -> Result<Option<Self>, String> {
        let mut names = tags
            .iter()
            .filter_map(|tag| tag.key.strip_prefix(TAG_PREFIX));
        let first = names.next();
        Self::agreed(first, names.next())?;
        let legacy = tags
            .iter()
            .find(|tag| tag.key == LEGACY_TAG && !tag.value.is_empty());
        Self::agreed(first, legacy.map(|tag| tag.value.as_str()))
    }

    pub(crate) fn tag_key(&self) -> String {
        format!("{TAG_PREFIX}{}", self.name)
    }

    /// Narrows a listing to about the cluster's resources. [`Cluster::marks`] has the last word.
    pub(crate) fn filter(&self) -> Filter {
        let mut keys = vec![self.tag_key()];
        keys.extend(self.legacy.then(|| LEGACY_TAG.to_owned()));
        Filter::new("tag-key", keys)
    }
}

/// The clusters that a resource's tags name.
pub(crate) fn clusters_named(tags: &[Tag]) -> impl Iterator<Item = &str> {
    tags.iter().filter_map(|tag| {
        let legacy = (tag.key == LEGACY_TAG).then_some(tag.value.as_str());
        tag.key.strip_prefix(TAG_PREFIX).or(legacy)
    })
}

/// Our cluster.
#[derive(Clone, Debug, Default)]
pub(crate) struct Cluster {
    /// Absent only with `--allow-untagged-cloud`.
    pub(crate) id: Option<ClusterId>,
    pub(crate) vpc: String,
    /// The instance that we run on, if metadata was asked.
    pub(crate) own_instance: Option<String>,
}

impl Cluster {
    /// Empty for an untagged cluster.
    pub(crate) fn name(&self) -> &str {
        self.id.as_ref().map_or("", |id| &id.name)
    }

    /// The tags of what is made for it.
    pub(crate) fn owner_tags(&self) -> BTreeMap<String, String> {
        let tags = |id: &ClusterId| {
            let legacy = id.legacy.then(|| (LEGACY_TAG.to_owned(), id.name.clone()));
            legacy
                .into_iter()
                .chain([(id.tag_key(), "owned".to_owned())])
        };
        self.id.iter().flat_map(tags).collect()
    }

    /// Whether these tags say that a resource is its alone.
    pub(crate) fn owns(&self, tags: &[Tag]) -> bool {
        tags.iter()
            .any(|tag| match tag.key.strip_prefix(TAG_PREFIX) {
                Some(name) => name == self.name() && tag.value == "owned",
                None => tag.key == LEGACY_TAG && tag.value == self.name(),
            })
    }

    /// The other cluster whose alone these tags say that a resource is.
    pub(crate) fn other_owner<'a>(&self, tags: &'a [Tag]) -> Option<&'a str> {
        let mut owning = tags.iter().filter(|tag| tag.value == "owned");
        let owner = owning.find_map(|tag| tag.key.strip_prefix(TAG_PREFIX));
        owner.filter(|_| !self.marks(tags))
    }

    /// Whether these are the tags of one of its resources. An untagged cluster has those that name
    /// no cluster.
    pub(crate) fn marks(&self, tags: &[Tag]) -> bool {
        let mut named = clusters_named(tags);
        match &self.id {
            Some(id) => named.any(|name| name == id.name),
            None => named.next().is_none(),
        }
    }
}

/// What is known about the cluster before any API call.
pub(crate) struct Clues {
    pub(crate) id: Option<ClusterId>,
    pub(crate) vpc: Option<String>,
    pub(crate) own_instance: Option<String>,
    pub(crate) allow_untagged: bool,
}

/// Finds the cluster on first use, and again after a failure.
pub(crate) struct ClusterFinder {
    ec2: Arc<Ec2>,
    clues: Clues,
    found: OnceCell<Cluster>,
}

impl ClusterFinder {
    pub(crate) fn new(ec2: Arc<Ec2>, clues: Clues) -> Self {
        Self {
            ec2,
            clues,
            found: OnceCell::new(),
        }
    }

    pub(crate) async fn get(&self) -> Result<&Cluster, CloudError> {
        self.found.get_or_try_init(|| self.find()).await
    }

    async fn find(&self) -> Result<Cluster, CloudError> {
        let Clues {
            id,
            vpc,
            own_instance,
            allow_untagged,
        } = &self.clues;
        let own_instance = own_instance.clone();
        if let (Some(_), Some(vpc)) = (id, vpc) {
            return Ok(Cluster {
                id: id.clone(),
                vpc: vpc.clone(),
                own_instance,
            });
        }
        let own_id = own_instance.as_deref().unwrap_or_default();
        let unusable = |fault: &str| {
            let remedy = "set VPC and KubernetesClusterID in the cloud config";
            let message = format!("our own instance, {own_id}, {fault}; {remedy}");
            CloudError::new(ErrorClass::Invalid, message)
        };
        let listed = self
            .ec2
            .instances(&[Filter::new("instance-id", [own_id])])
            .await?;
        let own = listed
            .into_iter()
            .find(|instance| instance.instance_id == own_id);
        let own = own.ok_or_else(|| unusable("is not visible in this account and region"))?;
        let id = match id {
            Some(id) => Some(id.clone()),
            None => ClusterId::from_tags(&own.tag_set).map_err(|fault| unusable(&fault))?,
        };
        if id.is_none() && !allow_untagged {
            return Err(unusable(
                "has no tag kubernetes.io/cluster/ID, and --allow-untagged-cloud is off",
            ));
        }
        Ok(Cluster {
            id,
            vpc: vpc.clone().unwrap_or(own.vpc_id),
            own_instance,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_must_name_one_cluster() {
        let name = |tags: &[(&str, &str)]| {
            let tag = |&(key, value): &(&str, &str)| Tag {
                key: key.into(),
                value: value.into(),
            };
            let tags: Vec<_> = tags.iter().map(tag).collect();
            ClusterId::from_tags(&tags).map(|id| id.map(|id| (id.name, id.legacy)))
        };
        let shop = ("kubernetes.io/cluster/shop", "shared");
        assert_eq!(name(&[("Name", "a")]), Ok(None));
        assert_eq!(name(&[shop]), Ok(Some(("shop".into(), false))));
        assert_eq!(
            name(&[shop, (LEGACY_TAG, "shop")]),
            Ok(Some(("shop".into(), true)))
        );
        assert!(name(&[shop, (LEGACY_TAG, "blog")]).is_err());
        assert!(name(&[shop, ("kubernetes.io/cluster/blog", "owned")]).is_err());
    }
}
