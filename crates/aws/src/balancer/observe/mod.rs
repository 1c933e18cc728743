//! Reading all that one Service's plan needs.
//!
//! | Occasion | Read |
//! |---|---|
//! | A Service is new or leaves, or a write has failed | Fresh listings |
//! | A restart or a check for drift | Listings that other Services may have used |
//! | An edit, or a write that was accepted | The Service's own resources, by name |
//! | A change of the Nodes | The Nodes' rules and the subnets, once for all Services |
//!
//! A plan that needs more than was read has no steps, and its followup widens the read.

mod absences;
mod certificates;
mod details;
mod history;
mod instances;
mod listings;
mod named;
mod ownership;
mod reach;
mod snapshot;
mod view;

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures::FutureExt;
use kubemoor_model::{CloudError, services::Service};
use tokio::time::Instant;

use self::history::Method;
pub(super) use self::{
    absences::{Absences, Expected},
    certificates::CertificateList,
    details::Details,
    history::History,
    instances::{Instances, instance_id},
    named::{Batches, LatestGroups},
    ownership::{is_made_for_network, own_security_groups},
    reach::Reach,
    snapshot::{Layout, VpcSnapshot},
    view::{Balancer, Listener},
};
use super::{AwsBalancers, Basics, Intent, Wanted, spec};
use crate::{api::elb_shapes::TargetGroup, unlisted::LONGEST_LAG};

pub(crate) struct Observed {
    /// The name of the balancer that was sought.
    pub(super) name: String,
    began: Instant,
    /// How many of the Service's requests had ended by then.
    writes: u64,
    /// What was read afresh. With `None`, the listing is older than the read.
    reach: Option<Reach>,
    pub(super) vpc: Arc<VpcSnapshot>,
    pub(super) instances: Arc<Instances>,
    pub(super) expected: Expected,
    /// The name has a balancer of each kind, and the leaked one is or is not the Network one.
    twin_is_network: Option<bool>,
    /// Nothing may be read, and another controller serves the Service for this reason.
    pub(super) left_to_others: Option<String>,
    /// The security groups of our Nodes.
    pub(super) node_groups: BTreeSet<String>,
    /// The security groups that hold rules for the balancer, or may have to.
    pub(super) rule_holders: BTreeSet<String>,
    /// The listings may lack writes that were made for what the Service wanted before.
    pub(super) may_lag: bool,
    /// A write for the Service has failed, and it has not been complete since.
    pub(super) has_failed: bool,
    /// The Service's own security groups, for either kind of balancer.
    own_group_ids: Vec<String>,
    /// The Service's own target groups, in use or not.
    pub(super) target_groups: Vec<TargetGroup>,
    pub(super) details: Details,
    pub(super) has_sought_expected: bool,
    pub(super) has_fresh_instances: bool,
    is_widened: bool,
    pub(super) is_followed_up: bool,
}

impl Observed {
    /// A read that shows nothing of the balancer `name`.
    pub(super) fn blank(name: String) -> Self {
        Self {
            name,
            began: Instant::now(),
            writes: 0,
            reach: Some(Reach::ALL),
            vpc: Arc::default(),
            instances: Arc::default(),
            expected: Expected::default(),
            twin_is_network: None,
            left_to_others: None,
            node_groups: BTreeSet::new(),
            rule_holders: BTreeSet::new(),
            may_lag: false,
            has_failed: false,
            own_group_ids: Vec::new(),
            target_groups: Vec::new(),
            details: Details::default(),
            has_sought_expected: false,
            has_fresh_instances: false,
            is_widened: false,
            is_followed_up: false,
        }
    }

    /// Whether a plan that `needs` so much may rest on this read. An older listing can show only
    /// that there is nothing to write.
    pub(super) fn supports(&self, needs: Reach, has_steps: bool) -> bool {
        let is_read = |id: &String| self.vpc.group(id).is_some();
        // Someone else may have attached a group, and a Node may have brought one.
        let attached = self.balancer().into_iter().flat_map(|it| it.groups);
        let mut groups = attached.chain(self.instances.groups());
        match self.reach {
            None => !has_steps,
            Some(Reach::ALL) => true,
            Some(reach) => reach.covers(needs) && groups.all(is_read),
        }
    }

    /// Whether it holds writes for this balancer that EC2 does not list yet.
    pub(super) fn is_ahead_of_listing(&self) -> bool {
        self.vpc.ahead_of_listing.contains(&self.name)
    }

    /// What stands in for a read that is denied, if the leaving Service shows no sign that it ever
    /// had a balancer of ours. Upstream gives its finalizer to other controllers' Services too.
    pub(super) fn of_others(wanted: &Wanted) -> Option<Self> {
        let (service, name) = (&*wanted.service, wanted.service.balancer_name());
        let was_served = service.ingress.iter().any(|it| it.as_str().contains(&name));
        let why = spec::other_controller(service).filter(|_| wanted.leaving && !was_served)?;
        Some(Self {
            left_to_others: Some(why),
            ..Self::blank(name)
        })
    }

    pub(super) fn set_instances(&mut self, instances: Arc<Instances>, intent: &Intent) {
        (self.node_groups, self.expected) =
            (instances.node_groups(intent), Expected::among(&instances));
        let (groups, attached) = (&self.vpc.groups, self.balancer().map(|it| it.groups));
        let sources = attached.into_iter().flatten().chain(&self.own_group_ids);
        let holders = (sources.flat_map(|id| groups.admitting(id))).chain(groups.marked());
        let holders = holders.map(|it| &it.id).chain(instances.groups());
        let holders = BTreeSet::from_iter(holders.cloned());
        (self.rule_holders, self.instances) = (holders, instances);
    }
}

/// What a plan asks of the observer.
pub(crate) enum Followup {
    /// Ask whether any of these instances runs by now.
    Expected(Vec<String>),
    /// Read again, and this much more.
    Widen(Reach),
    /// List the instances again, since a rule must not be revoked on the word of a cached listing.
    FreshInstances,
    /// Note that the listings show all that the Service wants, and so all that was written for it.
    Confirm { awaits_instances: bool },
    /// Note that the Service is not complete, and that no write would help.
    Blocked,
}

impl AwsBalancers {
    /// With `is_for_nodes`, only the Nodes have changed since the Service was complete.
    pub(super) async fn read(
        &self,
        intent: &Intent,
        wanted: &Wanted,
        is_for_nodes: bool,
    ) -> Result<Observed, CloudError> {
        self.cache.reads.fetch_add(1, Ordering::Relaxed);
        let name = wanted.service.balancer_name();
        let (method, details) = self.cache.edit(&name, |it| {
            if wanted.leaving || it.has_loose_writes(wanted.revision) {
                return (Method::Listing(Duration::ZERO), Details::default());
            }
            let idle = it.idle_details(wanted.revision);
            match (it.history).next_read(wanted, is_for_nodes, it.was_complete) {
                (method @ Method::Listing(_), _) => (method, idle.unwrap_or_default()),
                by_name => by_name,
            }
        });
        self.read_by(method, details, intent, wanted).boxed().await
    }

    /// Reads again with what a plan `needs`. The second time it lists, so that there is no third.
    pub(super) async fn widen(
        &self,
        needs: Reach,
        intent: &Intent,
        wanted: &Wanted,
        seen: &mut Observed,
    ) -> Result<(), CloudError> {
        let (fresh, mut details) = (seen.reach.unwrap_or(Reach::ALL), seen.details.clone());
        let (kept, writes) =
            (self.cache).edit(&seen.name, |it| (it.history.kept(), it.history.writes));
        // What was read before a request ended must not pass for newer than that request.
        let is_overtaken = writes != seen.writes;
        if is_overtaken {
            details = Details::default();
        }
        let kept = kept.filter(|_| !seen.is_widened && !is_overtaken);
        let (method, reach) = match (kept, fresh | needs) {
            (None, _) | (_, Reach::ALL) => (Method::Listing(Duration::ZERO), Reach::ALL),
            (Some(kept), reach) => (Method::Names(kept, reach), reach),
        };
        details.forget(fresh, reach);
        *seen = Observed {
            has_sought_expected: seen.has_sought_expected,
            has_fresh_instances: seen.has_fresh_instances,
            is_widened: true,
            ..self
                .read_by(method, details, intent, wanted)
                .boxed()
                .await?
        };
        Ok(())
    }

    async fn read_by(
        &self,
        method: Method,
        mut details: Details,
        intent: &Intent,
        wanted: &Wanted,
    ) -> Result<Observed, CloudError> {
        let (service, basics) = (&*wanted.service, &wanted.parsed.basics);
        let mut seen = Observed::blank(service.balancer_name());
        let now = seen.began;
        let is_fresh_start = now < *self.cache.first_read.get_or_init(|| now) + LONGEST_LAG;
        seen.writes = self.cache.edit(&seen.name, |it| it.history.writes);
        let (vpc, instances) = tokio::join!(
            self.snapshot(method, &mut details, intent, &seen).boxed(),
            self.instances(intent, false)
        );
        ((seen.vpc, seen.reach), seen.instances) = (vpc?, instances?);
        let (vpc, instances) = (seen.vpc.clone(), seen.instances.clone());
        if let Some(error) = denial(service, basics, &vpc) {
            return Err(error.clone());
        }
        seen.target_groups = self
            .own_target_groups(service, intent, &vpc, &instances)
            .await?;
        seen.own_group_ids = own_security_groups(service, intent, &vpc);
        (seen.may_lag, seen.has_failed) = self.cache.edit(&seen.name, |cached| {
            (seen.own_group_ids).extend(cached.traced_groups.iter().cloned());
            let may_lag = cached.may_lack_writes(wanted.revision, now)
                || wanted.leaving && is_fresh_start && !cached.was_complete;
            (may_lag, cached.has_failed)
        });
        seen.twin_is_network = twin_is_network(wanted, &seen.name, &vpc);
        seen.set_instances(instances, intent);
        if !wanted.leaving {
            seen.details = self.details(details, basics, &seen).boxed().await?;
        }
        self.cache.edit(&seen.name, |it| {
            let is_in_doubt = seen.may_lag || it.has_loose_writes(wanted.revision);
            let is_sure = !is_in_doubt && !wanted.leaving && seen.twin_is_network.is_none();
            (it.history).record_read(wanted, &seen, &self.settings, is_sure);
        });
        Ok(seen)
    }

    /// The resources, and how much of them was read afresh.
    async fn snapshot(
        &self,
        method: Method,
        details: &mut Details,
        intent: &Intent,
        seen: &Observed,
    ) -> Result<(Arc<VpcSnapshot>, Option<Reach>), CloudError> {
        let nodes_changed = self.cache.nodes_changed(intent);
        let life = match method {
            Method::Listing(life) if life == Duration::MAX && self.is_only_reader(intent).await => {
                let vpc = self.list(std::slice::from_ref(&seen.name)).boxed().await?;
                return Ok((Arc::new(vpc), Some(Reach::OWN | Reach::RULES)));
            }
            Method::Listing(life) => life,
            Method::Names(kept, reach) => {
                let instances = self.instances(intent, false).await?;
                let read = self.read_named(&seen.name, *kept, reach, &instances, nodes_changed);
                match read.boxed().await? {
                    Some(vpc) => return Ok((Arc::new(vpc), Some(reach))),
                    None => *details = Details::default(),
                }
                Duration::ZERO
            }
        };
        let vpc = self.vpc_within(life).await?;
        let is_fresh = life.is_zero() || vpc.listed_at > Some(seen.began);
        Ok((vpc, is_fresh.then_some(Reach::ALL)))
    }
}

/// Old releases of upstream built a second balancer when the type changed, and left the first. The
/// Service's is the published one, or else the kind that it asks for. Both go when it leaves.
fn twin_is_network(wanted: &Wanted, name: &str, vpc: &VpcSnapshot) -> Option<bool> {
    let (classic, network) = vpc.classic_named(name).zip(vpc.network_named(name))?;
    let is_published = |host: &str| wanted.service.ingress.iter().any(|it| it.as_str() == host);
    let is_network = match (
        is_published(&classic.dns_name),
        is_published(&network.dns_name),
    ) {
        (true, false) => false,
        (false, true) => true,
        _ => wanted.parsed.basics.is_network,
    };
    (!wanted.leaving).then_some(!is_network)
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
