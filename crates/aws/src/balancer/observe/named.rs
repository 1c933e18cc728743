//! Reading one Service's resources by name, so that its cost does not grow with the account.
//!
//! Services that ask at the same time share the calls. If anything is missing or a call fails, the
//! caller falls back on a listing.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, future::try_join_all};
use kubemoor_model::CloudError;
use kubemoor_transport::{SharedListing, Sharing};
use tokio::time::Instant;

use super::{
    Instances, Reach,
    history::{Held, Kept},
    snapshot::{ByName, VpcSnapshot},
};
use crate::{
    api::{
        FILTER_VALUES, Filter, NAMES_PER_CALL, SecurityGroup,
        elb_shapes::{ClassicBalancer, NetworkBalancer, TargetGroup},
    },
    balancer::{AwsBalancers, spec::Pairs},
};

const SHARING: Sharing = Sharing {
    fewest: 1,
    gathering: Duration::from_millis(45),
    patience: Duration::from_secs(1),
};

/// Each caller's key is all the names that it wants.
type Batched<T> = SharedListing<Vec<String>, T>;

/// The reads that take several names to a call.
pub(crate) struct Batches {
    classic: Batched<ByName<ClassicBalancer>>,
    network: Batched<ByName<NetworkBalancer>>,
    target_groups: Batched<ByName<TargetGroup>>,
    /// The key has the balancer's name too, as only callers with different keys wait for each other.
    groups: SharedListing<(String, Vec<String>), FoundGroups>,
    pub(super) classic_tags: Batched<ByName<Pairs>>,
    /// The IDs of the instances that run.
    pub(super) running: Batched<BTreeSet<String>>,
}

impl Default for Batches {
    fn default() -> Self {
        Self {
            classic: SharedListing::new(SHARING),
            network: SharedListing::new(SHARING),
            target_groups: SharedListing::new(SHARING),
            groups: SharedListing::new(SHARING),
            classic_tags: SharedListing::new(Sharing {
                fewest: 2,
                ..SHARING
            }),
            running: SharedListing::new(SHARING),
        }
    }
}

struct FoundGroups {
    by_id: HashMap<String, Arc<SecurityGroup>>,
    ahead_of_listing: BTreeSet<String>,
}

/// The newest state of each security group that any read has shown, and when that read began.
#[derive(Default)]
pub(crate) struct LatestGroups(HashMap<String, (Instant, Arc<SecurityGroup>)>);

impl LatestGroups {
    /// Takes in a listing of all groups.
    pub(super) fn replace(&mut self, began: Instant, listed: &[Arc<SecurityGroup>]) {
        self.0.retain(|_, (read_at, _)| *read_at > began);
        self.update(began, listed);
    }

    fn update(&mut self, began: Instant, read: &[Arc<SecurityGroup>]) {
        for group in read {
            if self.0.get(&group.id).is_none_or(|it| it.0 <= began) {
                self.0.insert(group.id.clone(), (began, group.clone()));
            }
        }
    }
}

/// The names that any caller of a batch wants, each once.
pub(super) fn distinct(keys: Vec<Vec<String>>) -> Vec<String> {
    Vec::from_iter(BTreeSet::from_iter(keys.into_iter().flatten()))
}

/// Makes the calls for all `keys` of a batch.
pub(super) async fn in_chunks<T, Read>(
    keys: Vec<Vec<String>>,
    read: impl Fn(Vec<String>) -> Read,
) -> Result<ByName<T>, CloudError>
where
    Read: Future<Output = Result<ByName<T>, CloudError>>,
{
    let names = distinct(keys);
    let calls = Vec::from_iter(names.chunks(NAMES_PER_CALL).map(|it| read(it.to_vec())));
    Ok(try_join_all(calls).await?.into_iter().flatten().collect())
}

/// The `held` resources, read afresh if `is_due`. It is `None` unless all of them were found.
async fn renew<T, Read>(
    held: Held<T>,
    is_due: bool,
    batch: &Batched<ByName<T>>,
    read: impl Fn(Vec<String>) -> Read,
) -> Result<Option<ByName<T>>, CloudError>
where
    Read: Future<Output = Result<ByName<T>, CloudError>>,
{
    if held.created.is_empty() && (!is_due || held.read.is_empty()) {
        return Ok(Some(held.read));
    }
    let names = Vec::from_iter(held.read.into_keys().chain(held.created));
    let found = (batch.get(names.clone(), |keys| in_chunks(keys, read))).await?;
    let entry = |name: &String| Some((name.clone(), found.as_ref()?.get(name)?.clone()));
    Ok(names.iter().map(entry).collect())
}

impl AwsBalancers {
    /// What the Service has, as `kept` names it. The Nodes' groups and the subnets are no older than
    /// the last change of the Nodes.
    pub(super) async fn read_named(
        &self,
        balancer: &str,
        kept: Kept,
        reach: Reach,
        instances: &Instances,
        nodes_changed: Instant,
    ) -> Result<Option<VpcSnapshot>, CloudError> {
        let (batches, elb) = (&self.cache.batches, &self.elb);
        let (has_zones, has_own) = (reach.covers(Reach::ZONES), reach.covers(Reach::OWN));
        let (mut groups, mut ids) = (Vec::new(), Vec::new());
        let shared = BTreeSet::from_iter(kept.rule_holders.iter().chain(instances.groups()));
        for id in &BTreeSet::from_iter(&kept.groups) | &shared {
            let is_due = |read_at: Instant| {
                reach.covers(Reach::GROUPS) && kept.groups.contains(id)
                    || shared.contains(id)
                        && (reach.covers(Reach::RULES) || read_at <= nodes_changed)
            };
            match self.cache.latest_groups.lock().0.get(id) {
                Some((read_at, group)) if !is_due(*read_at) => groups.push(group.clone()),
                _ => ids.push(id.clone()),
            }
        }
        let has_members = reach.covers(Reach::MEMBERS);
        let (found, layout, classic, network, target_groups) = tokio::try_join!(
            self.groups_by_id(balancer, ids.clone()),
            self.layout_within(kept.edited_at.max(nodes_changed).elapsed()),
            renew(
                kept.classic,
                has_members || has_zones,
                &batches.classic,
                |names| async move { elb.classic_balancers(&names).await },
            ),
            renew(
                kept.network,
                has_zones,
                &batches.network,
                |names| async move { elb.network_balancers(&names).await },
            ),
            renew(
                kept.target_groups,
                has_own,
                &batches.target_groups,
                |names| async move { elb.target_groups(&names).await },
            ),
        )?;
        let cluster = self.cluster.get().await?.clone();
        let assemble = || {
            for id in &ids {
                groups.push(found.as_ref()?.by_id.get(id)?.clone());
            }
            Some(VpcSnapshot {
                groups: groups.into_iter().collect(),
                ahead_of_listing: (found.map(|it| it.ahead_of_listing.clone())).unwrap_or_default(),
                classic: classic?,
                network: network?,
                target_groups: target_groups?,
                cluster,
                layout,
                ..VpcSnapshot::default()
            })
        };
        Ok(assemble())
    }

    async fn groups_by_id(
        &self,
        balancer: &str,
        ids: Vec<String>,
    ) -> Result<Option<Arc<FoundGroups>>, CloudError> {
        if ids.is_empty() {
            return Ok(None);
        }
        let read = |keys: Vec<(String, Vec<String>)>| {
            let ids = distinct(keys.into_iter().map(|(_, ids)| ids).collect());
            self.read_groups(ids).boxed()
        };
        (self
            .cache
            .batches
            .groups
            .get((balancer.to_owned(), ids), read))
        .await
    }

    /// Asks by filter, where one unknown ID would fail a call by ID for all the others.
    async fn read_groups(&self, ids: Vec<String>) -> Result<FoundGroups, CloudError> {
        let (began, vpc) = (Instant::now(), &self.cluster.get().await?.vpc);
        let filters = |ids: &[String]| [Filter::new("vpc-id", [vpc]), Filter::new("group-id", ids)];
        let filters = Vec::from_iter(ids.chunks(FILTER_VALUES).map(filters));
        let calls = Vec::from_iter(filters.iter().map(|it| self.ec2.security_groups(it)));
        let mut groups = Vec::from_iter(try_join_all(calls).await?.into_iter().flatten());
        // An empty answer may be another account's, which our writes say nothing of.
        let is_covered = |id: &String| ids.binary_search(id).is_ok();
        let ahead_of_listing = match groups.is_empty() {
            true => BTreeSet::new(),
            false => (self.cache.group_writes.lock()).complete(&mut groups, is_covered),
        };
        let groups = Vec::from_iter(groups.into_iter().map(Arc::new));
        self.cache.latest_groups.lock().update(began, &groups);
        Ok(FoundGroups {
            by_id: groups.into_iter().map(|it| (it.id.clone(), it)).collect(),
            ahead_of_listing,
        })
    }
}
