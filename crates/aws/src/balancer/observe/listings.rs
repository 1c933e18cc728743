//! The listings of the VPC and of its load balancers, which all Services share.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures::FutureExt;
use kubemoor_model::CloudError;
use tokio::time::{Instant, sleep};

use super::snapshot::{Layout, VpcSnapshot};
use crate::{
    api::{Filter, NAMES_PER_CALL},
    balancer::{AwsBalancers, Intent},
};

/// How long a read waits for others to join it.
pub(super) const GATHERING: Duration = Duration::from_millis(10);
/// How long a listing serves those who need no fresh one.
pub(super) const LISTING_LIFE: Duration = Duration::from_secs(30);

/// Only the policy's own refusal counts: any other may pass, and must not hide a balancer.
fn unless_denied<T: Default>(
    read: Result<T, CloudError>,
) -> Result<(T, Option<CloudError>), CloudError> {
    match read {
        Ok(value) => Ok((value, None)),
        Err(error) if error.code.starts_with("AccessDenied") => Ok((T::default(), Some(error))),
        Err(error) => Err(error),
    }
}

/// Accepts an answer that is younger than `life` now, however long the caller waits for its turn.
fn younger_than<T>(life: Duration) -> impl Fn(Duration, &T) -> bool {
    let asked = Instant::now();
    move |age, _| age < life.min(LISTING_LIFE) + asked.elapsed()
}

impl AwsBalancers {
    /// The snapshot always comes from calls that began after this one.
    pub(crate) async fn vpc(&self) -> Result<Arc<VpcSnapshot>, CloudError> {
        self.vpc_within(Duration::ZERO).await
    }

    /// A snapshot that is younger than `life`.
    pub(super) async fn vpc_within(&self, life: Duration) -> Result<Arc<VpcSnapshot>, CloudError> {
        let (shared, now) = (&self.cache.vpc, Instant::now());
        self.cache.first_read.get_or_init(|| now);
        (shared.get(now, GATHERING, younger_than(life), self.list(&[]).boxed())).await
    }

    /// Whether this is the first read of all and no other comes with it, as when one Service among
    /// many is explained. Listing every balancer with all its instances would then be wasted.
    pub(super) async fn is_only_reader(&self, intent: &Intent) -> bool {
        let is_first = || self.cache.reads.load(Ordering::Relaxed) == 1;
        if intent.services.len() <= NAMES_PER_CALL || !is_first() {
            return false;
        }
        sleep(GATHERING).await;
        is_first()
    }

    /// With a name in `only`, it reads no other balancers. No filter finds a Service's rules or its
    /// unused target groups, so both kinds of groups are listed in any case.
    pub(super) async fn list(&self, only: &[String]) -> Result<VpcSnapshot, CloudError> {
        let (began, cluster) = (Instant::now(), self.cluster.get().await?.clone());
        let in_vpc = [Filter::new("vpc-id", [&cluster.vpc])];
        let (groups, layout, classic, network, target_groups) = tokio::join!(
            self.ec2.security_groups(&in_vpc),
            self.layout_within(Duration::ZERO),
            self.elb.classic_balancers(only),
            self.elb.network_balancers(only),
            self.elb.target_groups(&[]),
        );
        let (mut groups, layout) = (groups?, layout?);
        let (classic, classic_denied) = unless_denied(classic)?;
        let (network, network_denied) = unless_denied(network)?;
        let (mut target_groups, groups_denied) = unless_denied(target_groups)?;
        target_groups.retain(|_, group| group.vpc_id == cluster.vpc);
        // A VPC that shows nothing may be another account's, which our writes say nothing of.
        let ahead_of_listing = match groups.is_empty() && layout.subnets.is_empty() {
            true => BTreeSet::new(),
            false => (self.cache.group_writes.lock()).complete(&mut groups, |_| true),
        };
        let groups = Vec::from_iter(groups.into_iter().map(Arc::new));
        self.cache.latest_groups.lock().replace(began, &groups);
        Ok(VpcSnapshot {
            listed_at: only.is_empty().then_some(began),
            groups: groups.into_iter().collect(),
            network_denied: network_denied.or(groups_denied),
            ahead_of_listing,
            cluster,
            layout,
            classic,
            network,
            target_groups,
            classic_denied,
        })
    }

    /// A layout that is younger than `life`.
    pub(super) async fn layout_within(&self, life: Duration) -> Result<Arc<Layout>, CloudError> {
        let read = async {
            let cluster = self.cluster.get().await?;
            let in_vpc = || Filter::new("vpc-id", [&cluster.vpc]);
            let is_recent = |age, _: &_| age < LISTING_LIFE;
            let (subnets, tables, zones) = tokio::join!(
                self.ec2.subnets(in_vpc()),
                self.ec2.route_tables(in_vpc()),
                (self.cache.zones).get(Instant::now(), Duration::ZERO, is_recent, self.ec2.zones()),
            );
            let (subnets, tables, zones) = (subnets?, tables?, zones?);
            let edge =
                (zones.iter()).filter(|it| !matches!(&*it.zone_type, "" | "availability-zone"));
            Ok(Layout {
                edge_zones: edge.map(|zone| zone.zone_name.clone()).collect(),
                subnets,
                tables,
            })
        };
        let (shared, now) = (&self.cache.layout, Instant::now());
        (shared.get(now, GATHERING / 5, younger_than(life), read.boxed())).await
    }
}
