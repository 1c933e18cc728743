//! Reading all that one Service's plan needs, and finding which resources are its own.

mod listings;
mod view;

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering},
};

use futures::future::try_join_all;
use kubemoor_model::{CloudError, ErrorClass, services::Service};
use tokio::{task::yield_now, time::Instant};

pub(super) use self::{
    listings::{Instances, VpcSnapshot, instance_id},
    view::{Balancer, Listener},
};
use super::{AwsBalancers, Basics, Intent, Wanted, cache::LONGEST_LAG, names, spec::Pairs};
use crate::{
    api::elb_shapes::{NetworkListener, Target, TargetGroup},
    cluster::clusters_named,
};

/// How many names to try before other work gets a turn.
const PORTS_PER_TURN: u16 = 512;
/// The AWS Load Balancer Controller gives its security groups the same names, and this tag.
const OTHER_CONTROLLER_TAG: &str = "elbv2.k8s.aws/cluster";

pub(crate) struct Observed {
    /// The name of the balancer that was sought.
    pub(super) name: String,
    pub(super) vpc: Arc<VpcSnapshot>,
    pub(super) instances: Arc<Instances>,
    /// The listings may lack writes that were made for what the Service wanted before.
    pub(super) may_lag: bool,
    /// The Service's own security groups, for either kind of balancer.
    own_group_ids: Vec<String>,
    /// The Service's own target groups, in use or not.
    pub(super) target_groups: Vec<TargetGroup>,
    pub(super) details: Details,
    /// Why an instance, by ID, could not be registered at the last attempt.
    pub(super) unregistered: Pairs,
    pub(super) is_followed_up: bool,
}

/// What a plan asks of the observer. It never needs both.
pub(crate) enum Followup {
    /// List the instances again, since a rule must not be revoked on the word of a cached listing.
    FreshInstances,
    /// Note that the listings show all that the Service wants, and so all that was written for it.
    Confirm,
}

/// What listings leave out. None of it is read for a Service that is leaving.
#[derive(Default)]
pub(super) struct Details {
    pub(super) attributes: Pairs,
    pub(super) tags: Pairs,
    pub(super) listeners: Vec<NetworkListener>,
    /// The key is a target group's ARN.
    pub(super) members: BTreeMap<String, Members>,
}

pub(super) struct Members {
    pub(super) targets: Vec<Target>,
    /// The group's attributes, if the Service sets any.
    pub(super) attributes: Result<Pairs, CloudError>,
}

impl AwsBalancers {
    pub(super) async fn read(
        &self,
        intent: &Intent,
        wanted: &Wanted,
    ) -> Result<Observed, CloudError> {
        let (service, basics) = (&*wanted.service, &wanted.parsed.basics);
        let (name, now) = (service.balancer_name(), Instant::now());
        let is_fresh_start = now < *self.cache.first_read.get_or_init(|| now) + LONGEST_LAG;
        let instances = async {
            match wanted.leaving {
                true => Ok(Arc::default()),
                false => self.instances(intent, false).await,
            }
        };
        let (vpc, instances) = tokio::join!(self.vpc(), instances);
        let (vpc, instances) = (vpc?, instances?);
        if let Some(error) = denial(service, basics, &vpc) {
            return Err(error.clone());
        }
        let (may_lag, mut known, unregistered) = self.cache.edit(&name, |cached| {
            let may_lag = cached.may_lack_writes(wanted.revision, now)
                || wanted.leaving && is_fresh_start && !cached.was_complete;
            (
                may_lag,
                cached.target_groups.clone(),
                cached.unregistered.clone(),
            )
        });
        let target_groups = own_target_groups(service, intent, &vpc, &mut known).await;
        self.cache.edit(&name, |it| it.target_groups = known);
        let mut seen = Observed {
            own_group_ids: own_security_groups(service, intent, &vpc),
            name,
            vpc,
            instances,
            may_lag,
            target_groups,
            details: Details::default(),
            unregistered,
            is_followed_up: false,
        };
        if !wanted.leaving {
            seen.details = self.details(basics, &seen).await?;
        }
        Ok(seen)
    }

    async fn details(&self, basics: &Basics, seen: &Observed) -> Result<Details, CloudError> {
        let (name, mut details) = (&seen.name, Details::default());
        if seen.classic().is_some() {
            let tags = self.classic_tags(name, &basics.user_tags);
            (details.attributes, details.tags) =
                tokio::try_join!(self.elb.classic_attributes(name), tags)?;
        }
        if let Some(balancer) = seen.network() {
            let arn = &balancer.load_balancer_arn;
            (details.attributes, details.listeners) =
                tokio::try_join!(self.elb.network_attributes(arn), self.elb.listeners(arn))?;
        }
        let arns = seen.target_groups.iter().map(|it| &it.target_group_arn);
        let reads = Vec::from_iter(arns.clone().map(|arn| self.members(arn, basics)));
        details.members = arns.cloned().zip(try_join_all(reads).await?).collect();
        Ok(details)
    }

    async fn members(&self, arn: &str, basics: &Basics) -> Result<Members, CloudError> {
        let attributes = match basics.target_group_attributes.is_empty() {
            true => Ok(Pairs::new()),
            false => self.elb.target_group_attributes(arn).await,
        };
        match attributes {
            Err(error) if error.class != ErrorClass::Denied => Err(error),
            attributes => Ok(Members {
                targets: self.elb.targets(arn).await?,
                attributes,
            }),
        }
    }

    /// Upstream's policy does not allow reading tags. Without that right, those that a Service
    /// asks for when we first see its balancer are taken to be there.
    async fn classic_tags(&self, name: &str, asked: &Pairs) -> Result<Pairs, CloudError> {
        if !asked.is_empty() && !self.cache.tags_unreadable.load(Ordering::Relaxed) {
            match self.elb.classic_tags(name).await {
                Err(error) if matches!(error.class, ErrorClass::Denied | ErrorClass::Invalid) => {
                    self.cache.tags_unreadable.store(true, Ordering::Relaxed);
                }
                read => return read,
            }
        }
        Ok((self.cache).edit(name, |it| it.user_tags.get_or_insert(asked.clone()).clone()))
    }
}

/// The denied listing, if any, of the kind that the Service asks for or that its address shows.
fn denial<'a>(service: &Service, basics: &Basics, vpc: &'a VpcSnapshot) -> Option<&'a CloudError> {
    let hosts = service.ingress.iter().map(|it| it.as_str());
    let had = hosts.filter(|host| host.contains(".elb."));
    let mut kinds = (had.map(|host| !host.contains(".elb.amazonaws."))).chain([basics.is_network]);
    kinds.find_map(|is_network| match is_network {
        true => vpc.network_denied.as_ref(),
        false => vpc.classic_denied.as_ref(),
    })
}

/// Their names derive from the Service's UID, so they are ours unless their tags say otherwise.
fn own_security_groups(service: &Service, intent: &Intent, vpc: &VpcSnapshot) -> Vec<String> {
    let network = names::network_group(&intent.cluster_name, service);
    let names = [names::classic_group(service), network];
    let own = vpc.groups.iter().filter(|group| {
        names.contains(&group.name)
            && group.tags.iter().all(|tag| tag.key != OTHER_CONTROLLER_TAG)
            && (clusters_named(&group.tags).next().is_none() || vpc.cluster.owns(&group.tags))
    });
    own.map(|group| group.id.clone()).collect()
}

/// `known` holds the answers of earlier reads, by ARN, and gets those of this one.
async fn own_target_groups(
    service: &Service,
    intent: &Intent,
    vpc: &VpcSnapshot,
    known: &mut BTreeMap<String, bool>,
) -> Vec<TargetGroup> {
    let (stem, balancer) = (names::stem(service), service.balancer_name());
    let (cluster, mut own) = (vpc.cluster.name(), Vec::new());
    for group in &vpc.target_groups {
        let (name, arn) = (&group.target_group_name, &group.target_group_arn);
        // Old releases of upstream named them `k8s-tg-…`.
        if !name.starts_with(&stem) && !name.starts_with("k8s-tg-") {
            continue;
        }
        let fits = |service: &Service| {
            let ports = service.ports.iter().map(|it| it.port);
            names::was_made_for(cluster, service, ports, group)
        };
        // A deleted balancer may still be named as a group's user for a while.
        let mut listed = vpc.network.iter();
        let user = listed.find(|it| group.load_balancer_arns.contains(&it.load_balancer_arn));
        let is_own = match (user, known.get(arn)) {
            (Some(user), _) if user.load_balancer_name == balancer => true,
            (Some(_), _) => continue,
            (None, Some(true)) => true,
            (None, _) if fits(service) => true,
            (None, Some(false)) => continue,
            (None, None) if intent.services.values().any(|other| fits(&other.service)) => false,
            (None, None) => fits_any_port(cluster, service, group).await,
        };
        known.insert(arn.clone(), is_own);
        own.extend(is_own.then(|| group.clone()));
    }
    own
}

/// The Service may have had any port when the group was made.
async fn fits_any_port(cluster: &str, service: &Service, group: &TargetGroup) -> bool {
    for first in (1..=u16::MAX).step_by(PORTS_PER_TURN.into()) {
        let ports = first..=first.saturating_add(PORTS_PER_TURN - 1);
        if names::was_made_for(cluster, service, ports, group) {
            return true;
        }
        yield_now().await;
    }
    false
}
