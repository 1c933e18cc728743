//! Reading all that one Service's plan needs.

pub(super) mod listings;

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering},
};

use futures::future::try_join_all;
use kubemoor_model::{
    CloudError, ErrorClass,
    services::{Service, ServiceIntent, Wanted},
};
use tokio::{task::yield_now, time::Instant};

use super::{
    AwsBalancers,
    cache::{LONGEST_LAG, ServiceCache},
    names,
    observe::listings::{Instances, VpcSnapshot},
    plan,
    spec::annotations::{Annotations, Pairs},
};
use crate::api::elb_shapes::{NetworkListener, Target, TargetGroup};

/// How many names to try before other work gets a turn.
const PORTS_PER_TURN: u16 = 512;

pub(crate) struct Observed {
    pub(super) wanted: Wanted,
    pub(super) vpc: Arc<VpcSnapshot>,
    pub(super) instances: Arc<Instances>,
    /// The listings may lack writes that were made for what the Service wanted before.
    pub(super) may_lag: bool,
    /// The Service's own target groups, in use or not.
    pub(super) target_groups: Vec<TargetGroup>,
    pub(super) details: Details,
}

/// What listings leave out. None of it is read for a Service that is leaving.
#[derive(Default)]
pub(super) struct Details {
    pub(super) attributes: Pairs,
    pub(super) tags: Pairs,
    pub(super) listeners: Vec<NetworkListener>,
    /// By the group's ARN.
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
        wanted: &Wanted,
        intent: &ServiceIntent,
    ) -> Result<Observed, CloudError> {
        let service = &wanted.service;
        let (name, now) = (service.balancer_name(), Instant::now());
        let is_fresh_start = now < *self.first_read.get_or_init(|| now) + LONGEST_LAG;
        let instances = async {
            match wanted.leaving {
                true => Ok(Arc::default()),
                false => self.instances(intent, false).await,
            }
        };
        let (vpc, instances) = tokio::join!(self.vpc(), instances);
        let (vpc, instances) = (vpc?, instances?);
        if let Some(error) = denial(service, &vpc) {
            return Err(error.clone());
        }
        let mut cached = self.with_cached(&name, |cached| cached.clone());
        let may_lag = cached.may_lack_writes(wanted.revision, now)
            || wanted.leaving && is_fresh_start && !cached.was_complete;
        let target_groups = own_target_groups(service, intent, &vpc, &mut cached).await;
        let details = match wanted.leaving {
            true => Details::default(),
            false => {
                self.details(service, &vpc, &target_groups, &mut cached)
                    .await?
            }
        };
        let mut observed = Observed {
            wanted: wanted.clone(),
            vpc,
            instances,
            may_lag,
            target_groups,
            details,
        };
        let draft = plan::draft(&self.settings, intent, &observed);
        if draft.removes_anything() && !wanted.leaving {
            // Which Nodes' groups need a rule must not come from the cache then.
            observed.instances = self.instances(intent, true).await?;
        }
        if !wanted.leaving && draft.is_complete() {
            cached.confirm(wanted.revision);
        }
        self.with_cached(&name, |old| *old = cached);
        Ok(observed)
    }

    async fn details(
        &self,
        service: &Service,
        vpc: &VpcSnapshot,
        groups: &[TargetGroup],
        cached: &mut ServiceCache,
    ) -> Result<Details, CloudError> {
        let (name, annotations) = (service.balancer_name(), Annotations(service));
        let mut details = Details::default();
        if vpc.classic_named(&name).is_some() {
            let tags =
                self.classic_tags(&name, annotations.pairs("additional-resource-tags"), cached);
            (details.attributes, details.tags) =
                tokio::try_join!(self.elb.classic_attributes(&name), tags)?;
        } else if let Some(balancer) = vpc.network_named(&name) {
            let arn = &balancer.load_balancer_arn;
            (details.attributes, details.listeners) =
                tokio::try_join!(self.elb.network_attributes(arn), self.elb.listeners(arn))?;
        }
        let with_attributes = !annotations.pairs("target-group-attributes").is_empty();
        let reads: Vec<_> = groups
            .iter()
            .map(|group| self.members(group, with_attributes))
            .collect();
        details.members = try_join_all(reads).await?.into_iter().collect();
        Ok(details)
    }

    async fn members(
        &self,
        group: &TargetGroup,
        with_attributes: bool,
    ) -> Result<(String, Members), CloudError> {
        let arn = &group.target_group_arn;
        let attributes = match with_attributes {
            true => self.elb.target_group_attributes(arn).await,
            false => Ok(Pairs::new()),
        };
        if let Err(error) = &attributes
            && error.class != ErrorClass::Denied
        {
            return Err(error.clone());
        }
        let targets = self.elb.targets(arn).await?;
        Ok((
            arn.clone(),
            Members {
                targets,
                attributes,
            },
        ))
    }

    /// Upstream's policy does not allow reading tags. Without that right, those that a Service
    /// asks for when we first see its balancer are taken to be there.
    async fn classic_tags(
        &self,
        name: &str,
        asked: Pairs,
        cached: &mut ServiceCache,
    ) -> Result<Pairs, CloudError> {
        if !asked.is_empty() && !self.tags_unreadable.load(Ordering::Relaxed) {
            match self.elb.classic_tags(name).await {
                Err(error) if matches!(error.class, ErrorClass::Denied | ErrorClass::Invalid) => {
                    self.tags_unreadable.store(true, Ordering::Relaxed);
                }
                read => return read,
            }
        }
        Ok(cached.user_tags.get_or_insert(asked).clone())
    }
}

/// The denied listing, if any, of the kind that the Service asks for or that its address shows.
fn denial<'a>(service: &Service, vpc: &'a VpcSnapshot) -> Option<&'a CloudError> {
    let hosts = service.ingress.iter().map(ToString::to_string);
    let had = hosts.filter(|host| host.contains(".elb."));
    let mut kinds = (had.map(|host| !host.contains(".elb.amazonaws.")))
        .chain([Annotations(service).asks_for_network()]);
    kinds.find_map(|is_network| match is_network {
        true => vpc.network_denied.as_ref(),
        false => vpc.classic_denied.as_ref(),
    })
}

async fn own_target_groups(
    service: &Service,
    intent: &ServiceIntent,
    vpc: &VpcSnapshot,
    cached: &mut ServiceCache,
) -> Vec<TargetGroup> {
    let balancer = vpc
        .network_named(&service.balancer_name())
        .map(|it| &it.load_balancer_arn);
    let (stem, cluster) = (names::stem(service), vpc.cluster.name());
    let mut own = Vec::new();
    for group in &vpc.target_groups {
        let (name, arn) = (&group.target_group_name, &group.target_group_arn);
        // Old releases of upstream named them `k8s-tg-…`.
        if !name.starts_with(&stem) && !name.starts_with("k8s-tg-") {
            continue;
        }
        let fits = |service: &Service| {
            names::was_made_for(
                cluster,
                service,
                service.ports.iter().map(|it| it.port),
                group,
            )
        };
        // A deleted balancer may still be named as a group's user for a while.
        let user = (vpc.network.iter().map(|it| &it.load_balancer_arn))
            .find(|arn| group.load_balancer_arns.contains(arn));
        let is_own = match (user, cached.target_groups.get(arn)) {
            (Some(_), _) if user == balancer => true,
            (Some(_), _) => continue,
            (None, Some(true)) => true,
            (None, _) if fits(service) => true,
            (None, Some(false)) => continue,
            (None, None) if intent.services.values().any(|other| fits(&other.service)) => false,
            (None, None) => fits_any_port(cluster, service, group).await,
        };
        cached.target_groups.insert(arn.clone(), is_own);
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
