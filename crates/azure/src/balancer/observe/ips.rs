//! Reads public IPs. A listing may lag or lack items, so where a mistake would replace or leak an
//! address, a direct read decides.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures::future::{join_all, try_join_all};
use kubemoor_model::{
    CloudError,
    services::{Scheme, ServiceStatus},
};
use serde_json::Value;

use super::{Observed, proof::serving};
use crate::{
    arm::{Api, Target, is_name, is_refusal},
    balancer::{
        AzureBalancers, Intent,
        cache::ExpectedIps,
        names::owner,
        resource::{FRONTENDS, Json, ResourceId, holders},
    },
};

const KIND: &str = "publicIPAddresses";
/// The subscription may hold far more IPs than the cluster.
const SUBSCRIPTION_PAGES: usize = 20;

type Ips = BTreeMap<ResourceId, Value>;

impl AzureBalancers {
    /// Reads the IPs, unless nothing that has happened since the last listing bears on them.
    pub(super) async fn read_or_recall_ips(
        &self,
        intent: &Intent,
        seen: &mut Observed,
    ) -> Result<(), CloudError> {
        if let Some((ips, groups)) = self.cache.lock().ip_listing.reuse(intent, seen) {
            seen.ips = ips;
            seen.ip_groups = groups.into_iter().map(|it| (it, Ok(()))).collect();
            return Ok(());
        }
        self.find_ips_in_other_groups(intent).await;
        let start = self.cache.lock().ip_listing.start();
        self.read_ips(intent, seen).await?;
        self.cache.lock().ip_listing.keep(start, intent, seen);
        Ok(())
    }

    /// Finds the IPs that an earlier process left in groups that their Services name no more, and
    /// those of other clusters.
    pub(in crate::balancer) async fn find_ips_in_other_groups(&self, intent: &Intent) {
        if self.cache.lock().ips_elsewhere.is_none() {
            let subscription = &self.settings.network_subscription;
            let path = format!("/subscriptions/{subscription}/providers/Microsoft.Network/{KIND}");
            let target = Target::new("public_ip_addresses_list_all", Api::Network, path);
            let listed: Vec<Value> = match self.arm.list_pages(&target, SUBSCRIPTION_PAGES).await {
                Ok(listing) => listing.items,
                Err(error) if is_refusal(&error) => Vec::new(),
                Err(error) => return tracing::debug!(%error, "public IPs cannot be listed yet"),
            };
            let start = format!("{}-", intent.cluster_name.to_lowercase());
            let mut elsewhere = BTreeMap::<_, Vec<_>>::new();
            for id in listed.iter().map(Json::key) {
                if let Some(base) = id.name().strip_prefix(&start).and_then(owner)
                    && id.group().is_some_and(|group| group != self.settings.group)
                {
                    elsewhere.entry(base).or_default().push(id);
                }
            }
            let is_far = |ip: &&Value| ip.key().group() != Some(&self.settings.group);
            let served = listed
                .iter()
                .filter(is_far)
                .filter_map(|ip| Some((ip.address("ipAddress")?, serving(ip)?)));
            let mut cache = self.cache.lock();
            (cache.ips_elsewhere, cache.served_elsewhere) = (Some(elsewhere), served.collect());
        }
        let mut cache = self.cache.lock();
        for wanted in intent.services.values() {
            let base = wanted.service.balancer_name();
            let found = cache.ips_elsewhere.as_mut().and_then(|it| it.remove(&base));
            for id in found.unwrap_or_default() {
                cache.expected_ips.entry(id).or_default();
            }
        }
    }

    /// Widens the next read to the IPs of Services that we don't have.
    pub(in crate::balancer) fn expect_all_ips(&self, seen: &Observed) {
        let cache = &mut *self.cache.lock();
        let frontends = seen
            .balancers_of(Scheme::Public)
            .flat_map(|it| it.all(FRONTENDS));
        let elsewhere = cache
            .ips_elsewhere
            .iter()
            .flat_map(BTreeMap::values)
            .flatten()
            .cloned();
        for id in frontends.map(Json::public_ip).chain(elsewhere) {
            cache.expected_ips.entry(id).or_default();
        }
    }

    /// Reads each group that a Service names, or in which it has or had an IP.
    pub(in crate::balancer) async fn read_ips(
        &self,
        intent: &Intent,
        seen: &mut Observed,
    ) -> Result<(), CloudError> {
        let (groups, expected) = self.expectations(intent, seen);
        let outcomes = join_all(groups.iter().map(|it| self.read_group(it, &expected, seen))).await;
        for (group, outcome) in groups.into_iter().zip(outcomes) {
            let ((ips, mut doubtful), status) = match outcome {
                Ok(found) => (found, Ok(())),
                Err(error) if group == self.settings.group => return Err(error),
                Err(error) if error.code == "ResourceGroupNotFound" => {
                    let refused = ServiceStatus::Refused(error.message.into());
                    (Default::default(), Err(refused))
                }
                Err(error) => {
                    let unknown =
                        ServiceStatus::Unknown(format!("resource group {group}: {error}"));
                    seen.ip_groups.insert(group, Err(unknown));
                    continue;
                }
            };
            for (id, ip) in &ips {
                if !holders(ip, &intent.cluster_name).is_empty() {
                    doubtful.entry(id.clone()).or_default();
                }
            }
            let remembered = &mut self.cache.lock().expected_ips;
            remembered.retain(|id, _| id.group() != Some(&group));
            remembered.extend(doubtful);
            Arc::make_mut(&mut seen.ips).extend(ips);
            seen.ip_groups.insert(group, status);
        }
        Ok(())
    }

    /// The groups to read, and the IPs that they should show.
    fn expectations(&self, intent: &Intent, seen: &Observed) -> (BTreeSet<String>, ExpectedIps) {
        let mut expected = self.cache.lock().expected_ips.clone();
        let mut groups = BTreeSet::from([self.settings.group.clone()]);
        for wanted in intent.services.values() {
            let basics = &wanted.parsed.basics;
            let frontends = seen.frontends_of(Scheme::Public, &wanted.service);
            let mut ids = Vec::from_iter(frontends.map(Json::public_ip));
            if wanted.leaving && ids.is_empty() {
                let collection = self.settings.collection(&basics.ip_group, KIND);
                for (names, named) in &basics.ip_names {
                    let own = names.public_ip(&intent.cluster_name);
                    let likely = named.iter().chain([&own]).filter(|name| is_name(name));
                    ids.extend(likely.map(|name| ResourceId::new(&format!("{collection}/{name}"))));
                }
            }
            for id in ids {
                expected.entry(id).or_default();
            }
            groups.insert(basics.ip_group.clone());
        }
        groups.extend(expected.keys().filter_map(|id| Some(id.group()?.into())));
        for frontend in seen
            .balancers_of(Scheme::Public)
            .flat_map(|public| public.all(FRONTENDS))
        {
            expected.entry(frontend.public_ip()).or_default();
        }
        // Nothing is planned for an IP until its write has ended, and then it is expected again.
        let coming = &self.cache.lock().coming_ips;
        expected.retain(|id, _| !coming.contains(id));
        (groups, expected)
    }

    /// A group's IPs, and those about which its listing was wrong.
    async fn read_group(
        &self,
        group: &str,
        expected: &ExpectedIps,
        seen: &Observed,
    ) -> Result<(Ips, ExpectedIps), CloudError> {
        let path = self.settings.collection(group, KIND);
        let target = Target::new("public_ip_addresses_list", Api::Network, path);
        let listed = self.arm.list::<Value>(&target).await?.items;
        let mut ips: Ips = listed.into_iter().map(|ip| (ip.key(), ip)).collect();
        let etag = |ip: &Value| ip["etag"].text().to_owned();
        // A Service that is moving waits until its IP no longer names the frontend that it has left.
        let names_lost_frontend = |ip: &Value| {
            let user = ip.property("ipConfiguration").key();
            self.settings.has_several()
                && self.settings.is_own_balancer(&seen.cluster, &user)
                && (seen.balancers.get(&user.owner()))
                    .is_none_or(|it| it.get(FRONTENDS, user.name()).is_none())
        };
        let doubtful = expected.iter().filter(|(id, outdated)| {
            let is_old = |ip| **outdated == Some(etag(ip)) || names_lost_frontend(ip);
            id.group() == Some(group) && ips.get(id).is_none_or(is_old)
        });
        let doubtful = Vec::from_iter(doubtful.map(|(id, _)| id.clone()));
        let target = |id: &ResourceId| Target::new("public_ip_addresses_get", Api::Network, &**id);
        let answers =
            try_join_all(doubtful.iter().map(|id| self.read_optional(target(id)))).await?;
        let mut wrong = ExpectedIps::new();
        for (id, ip) in doubtful.into_iter().zip(answers) {
            let listed = ips.remove(&id).as_ref().map(etag);
            if listed != ip.as_ref().map(etag) {
                wrong.insert(id.clone(), listed);
            }
            ips.extend(ip.map(|ip| (id, ip)));
        }
        Ok((ips, wrong))
    }
}
