//! What takes a call for each balancer, listener or target group, as AWS has no listing of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::Ordering,
};

use futures::future::try_join_all;
use kubemoor_model::{CloudError, ErrorClass, IpFamily};
use tokio::time::Instant;

use super::{CertificateList, Observed, Reach, named::in_chunks};
use crate::{
    api::elb_shapes::{NetworkBalancer, NetworkListener, Target},
    balancer::{AwsBalancers, Basics, names, spec::Pairs},
};

/// What listings leave out. None of it is read for a Service that is leaving.
#[derive(Clone, Default)]
pub(crate) struct Details {
    pub(crate) read_at: Option<Instant>,
    pub(crate) attributes: Pairs,
    pub(crate) tags: Pairs,
    /// Whether we made the balancer dual-stack, if that matters and may be read.
    pub(crate) has_dual_stack_tag: Option<bool>,
    pub(crate) listeners: Vec<NetworkListener>,
    /// The key is a TLS listener's ARN. An error is a denial.
    pub(crate) certificates: BTreeMap<String, Result<CertificateList, CloudError>>,
    /// The key is a target group's ARN.
    pub(crate) members: BTreeMap<String, Members>,
    /// `attributes` and `tags` are known.
    pub(super) has_attributes: bool,
    /// `listeners`, `certificates` and `has_dual_stack_tag` are known.
    has_listeners: bool,
    /// The names of the target groups that have just been created, and so have no members.
    pub(super) new_groups: BTreeSet<String>,
}

#[derive(Clone)]
pub(crate) struct Members {
    pub(crate) targets: Vec<Target>,
    /// The group's attributes, if the Service sets any or limits its sources.
    pub(crate) attributes: Result<Pairs, CloudError>,
}

impl Details {
    /// Those of a balancer that has just been created. No attributes stand for AWS's defaults.
    pub(super) fn of_new_balancer(basics: &Basics) -> Self {
        Self {
            read_at: Some(Instant::now()),
            tags: basics.user_tags.clone(),
            has_attributes: true,
            has_listeners: true,
            ..Self::default()
        }
    }

    /// Drops what a read of `reach` must show afresh, but for what is `fresh` already.
    pub(super) fn forget(&mut self, fresh: Reach, reach: Reach) {
        let is_due = |part| reach.covers(part) && !fresh.covers(part);
        if is_due(Reach::MEMBERS) {
            self.members.clear();
        }
        self.has_listeners &= !is_due(Reach::OWN);
    }
}

impl AwsBalancers {
    /// Reads what `details` lacks of the balancer and the target groups in `seen`.
    pub(super) async fn details(
        &self,
        mut details: Details,
        basics: &Basics,
        seen: &Observed,
    ) -> Result<Details, CloudError> {
        let mut members = std::mem::take(&mut details.members);
        members.retain(|arn, _| seen.target_group(arn).is_some());
        for group in &seen.target_groups {
            // Only a read tells whether the attributes that a Service sets may be read at all.
            if details.new_groups.remove(&group.target_group_name)
                && basics.target_group_attributes.is_empty()
            {
                let blank = Members {
                    targets: Vec::new(),
                    attributes: Ok(Pairs::new()),
                };
                members.insert(group.target_group_arn.clone(), blank);
            }
        }
        let arns = seen.target_groups.iter().map(|it| &it.target_group_arn);
        let arns = Vec::from_iter(arns.filter(|arn| !members.contains_key(*arn)));
        let reads = Vec::from_iter(arns.iter().map(|arn| self.members(arn, basics)));
        let (mut details, read) =
            tokio::try_join!(self.of_balancer(details, basics, seen), try_join_all(reads))?;
        members.extend(arns.into_iter().cloned().zip(read));
        details.members = members;
        Ok(details)
    }

    async fn of_balancer(
        &self,
        mut details: Details,
        basics: &Basics,
        seen: &Observed,
    ) -> Result<Details, CloudError> {
        if !details.has_attributes {
            details.read_at = Some(Instant::now());
        }
        match (seen.network(), seen.classic()) {
            (Some(balancer), _) => {
                if !details.has_attributes {
                    let arn = &balancer.load_balancer_arn;
                    details.attributes = self.elb.network_attributes(arn).await?;
                }
                if !details.has_listeners {
                    self.read_listeners(&mut details, basics, balancer).await?;
                }
            }
            (None, Some(_)) if details.has_attributes => {}
            (None, Some(_)) => {
                let tags = self.classic_tags(&seen.name, &basics.user_tags);
                (details.attributes, details.tags) =
                    tokio::try_join!(self.elb.classic_attributes(&seen.name), tags)?;
            }
            (None, None) => {
                return Ok(Details {
                    read_at: details.read_at,
                    ..Details::default()
                });
            }
        }
        (details.has_attributes, details.has_listeners) = (true, true);
        Ok(details)
    }

    async fn read_listeners(
        &self,
        details: &mut Details,
        basics: &Basics,
        balancer: &NetworkBalancer,
    ) -> Result<(), CloudError> {
        let arn = &balancer.load_balancer_arn;
        (details.listeners, details.has_dual_stack_tag) = (self.elb.listeners(arn).await?, None);
        // Only then does it matter who made it dual-stack.
        if balancer.is_dual_stack()
            && balancer.security_groups.is_empty()
            && basics.limits(IpFamily::V6)
        {
            details.has_dual_stack_tag = match self.elb.network_tags(arn).await {
                Err(error) if error.class == ErrorClass::Denied => None,
                tags => Some(tags?.contains_key(names::DUAL_STACK_TAG)),
            };
        }
        details.certificates.clear();
        for it in details.listeners.iter().filter(|it| it.protocol == "TLS") {
            let list = match self.certificate_list(&it.listener_arn, basics).await {
                Err(error) if error.class != ErrorClass::Denied => return Err(error),
                list => list,
            };
            details.certificates.insert(it.listener_arn.clone(), list);
        }
        Ok(())
    }

    async fn members(&self, arn: &str, basics: &Basics) -> Result<Members, CloudError> {
        let attributes = match basics.target_group_attributes.is_empty() {
            true if basics.limits_sources() => self.former_attributes(arn).await,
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

    /// An annotation that has gone may have left the clients' addresses hidden from the Nodes.
    /// Whoever may not read that could not have set it either.
    async fn former_attributes(&self, arn: &str) -> Result<Pairs, CloudError> {
        let unreadable = &self.cache.group_attributes_unreadable;
        if !unreadable.load(Ordering::Relaxed) {
            match self.elb.target_group_attributes(arn).await {
                Err(error) if error.class == ErrorClass::Denied => {
                    unreadable.store(true, Ordering::Relaxed)
                }
                read => return read,
            }
        }
        Ok(Pairs::new())
    }

    /// Upstream's policy does not allow reading tags. Without that right, those that a Service
    /// asks for when we first see its balancer are taken to be there.
    async fn classic_tags(&self, name: &str, asked: &Pairs) -> Result<Pairs, CloudError> {
        if !asked.is_empty() && !self.cache.tags_unreadable.load(Ordering::Relaxed) {
            match self.read_classic_tags(name).await {
                Err(error) if matches!(error.class, ErrorClass::Denied | ErrorClass::Invalid) => {
                    self.cache.tags_unreadable.store(true, Ordering::Relaxed);
                }
                read => return read,
            }
        }
        Ok((self.cache).edit(name, |it| it.user_tags.get_or_insert(asked.clone()).clone()))
    }

    async fn read_classic_tags(&self, name: &str) -> Result<Pairs, CloudError> {
        let (batch, own) = (&self.cache.batches.classic_tags, vec![name.to_owned()]);
        let read = |names: Vec<String>| async move { self.elb.classic_tags(&names).await };
        let shared = batch.get(own.clone(), |keys| in_chunks(keys, read)).await?;
        let tags = match shared.and_then(|it| it.get(name).cloned()) {
            Some(tags) => Some(tags),
            None => self.elb.classic_tags(&own).await?.remove(name),
        };
        Ok(tags.as_deref().cloned().unwrap_or_default())
    }
}
