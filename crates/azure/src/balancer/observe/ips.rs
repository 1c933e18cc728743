//! Reads public IPs. A listing may lag or lack items, so where a mistake would replace or leak an
//! address, a direct read decides.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::{join_all, try_join_all};
use kubemoor_model::{
    CloudError, Standing,
    services::{Service, ServiceIntent},
};
use serde::Deserialize;
use serde_json::Value;

use super::Observed;
use crate::{
    arm::{Api, Expected, Target, is_name, is_refusal, lock},
    balancer::{
        AzureBalancers, FAMILIES,
        names::{Names, owner},
        plan::frontends_of,
        resource::ownership::holders,
        resource::{FRONTENDS, Json, last_segment},
        settings::Side,
        spec::{Annotations, keys},
    },
};

const KIND: &str = "publicIPAddresses";
/// The subscription may hold far more IPs than the cluster.
const SUBSCRIPTION_PAGES: usize = 20;

/// By lower-case ID.
type Ips = BTreeMap<String, Value>;
/// The IPs that a listing must show, by lower-case ID, each with an ETag that it must not show.
type Expectations = BTreeMap<String, Option<String>>;

#[derive(Default)]
pub(in crate::balancer) struct IpCache {
    expected: Expectations,
    /// The IDs of IPs outside the cluster's group, by the balancer name in theirs, once sought.
    in_other_groups: Option<BTreeMap<String, Vec<String>>>,
}

impl IpCache {
    /// Whatever comes of the write, listings are in doubt until they agree with a direct read.
    pub(in crate::balancer) fn note_write(&mut self, id: &str, replaced: &Expected) {
        let outdated = self.expected.entry(id.to_lowercase()).or_default();
        if let Expected::Etag(etag) = replaced {
            outdated.get_or_insert_with(|| etag.clone());
        }
    }
}

impl AzureBalancers {
    /// Finds the IPs that an earlier process left in groups that their Services name no more.
    pub(super) async fn find_ips_in_other_groups(&self, intent: &ServiceIntent) {
        #[derive(Deserialize)]
        struct Listed {
            id: String,
        }

        if lock(&self.cache).ips.in_other_groups.is_none() {
            let path = self.settings.subscription_wide(KIND);
            let target = Target::new("public_ip_addresses_list_all", Api::Network, path);
            let listed: Vec<Listed> = match self.arm.list_pages(&target, SUBSCRIPTION_PAGES).await {
                Ok(listing) => listing.items,
                Err(error) if is_refusal(&error) => Vec::new(),
                Err(error) => return tracing::debug!(%error, "public IPs cannot be listed yet"),
            };
            let start = format!("{}-", intent.cluster_name.to_lowercase());
            let mut in_other_groups = BTreeMap::<_, Vec<_>>::new();
            for id in listed.iter().map(|ip| ip.id.to_lowercase()) {
                if let Some(base) = last_segment(&id).strip_prefix(&start).and_then(owner)
                    && group_of(&id).is_some_and(|group| group != self.settings.group)
                {
                    in_other_groups.entry(base.to_owned()).or_default().push(id);
                }
            }
            lock(&self.cache).ips.in_other_groups = Some(in_other_groups);
        }
        let IpCache {
            expected,
            in_other_groups,
        } = &mut lock(&self.cache).ips;
        for wanted in intent.services.values() {
            let base = wanted.service.balancer_name();
            let found = in_other_groups
                .as_mut()
                .and_then(|in_other_groups| in_other_groups.remove(&base));
            for id in found.unwrap_or_default() {
                expected.entry(id).or_default();
            }
        }
    }

    /// Reads each group that a Service names, or in which it has or had an IP.
    pub(in crate::balancer) async fn read_ips(
        &self,
        intent: &ServiceIntent,
        observed: &mut Observed,
    ) -> Result<(), CloudError> {
        let reads =
            self.expectations(intent, observed)
                .into_iter()
                .map(|(group, expected)| async move {
                    let outcome = self.read_group(&group, expected).await;
                    (group, outcome)
                });
        for (group, outcome) in join_all(reads).await {
            let ((ips, mut expected), standing) = match outcome {
                Ok(found) => (found, Ok(())),
                Err(error) if group == self.settings.group => return Err(error),
                Err(error) if error.code == "ResourceGroupNotFound" => (
                    Default::default(),
                    Err(Standing::Refused(error.to_string())),
                ),
                Err(error) => {
                    let why = format!("resource group {group}: {error}");
                    observed
                        .ip_groups
                        .insert(group, Err(Standing::Unknown(why)));
                    continue;
                }
            };
            for (id, ip) in &ips {
                if !holders(ip, &intent.cluster_name).is_empty() {
                    expected.entry(id.clone()).or_default();
                }
            }
            let remembered = &mut lock(&self.cache).ips.expected;
            remembered.retain(|id, _| group_of(id) != Some(&group));
            remembered.extend(expected);
            observed.ips.extend(ips);
            observed.ip_groups.insert(group, standing);
        }
        Ok(())
    }

    /// The groups to read, with what each should show.
    fn expectations(
        &self,
        intent: &ServiceIntent,
        observed: &Observed,
    ) -> BTreeMap<String, Expectations> {
        let mut expected = lock(&self.cache).ips.expected.clone();
        let mut groups = BTreeSet::from([self.settings.group.clone()]);
        let balancer = observed.balancers.get(&Side::Public);
        for wanted in intent.services.values() {
            let named = Annotations(&wanted.service).name(keys::IP_GROUP);
            let group =
                (named.ok().flatten()).map_or(self.settings.group.clone(), str::to_lowercase);
            let frontends = balancer.map(|balancer| frontends_of(balancer, &wanted.service));
            let frontends = frontends.unwrap_or_default();
            if wanted.leaving && frontends.is_empty() {
                let collection = self.settings.collection(&group, KIND);
                for name in likely_names(&wanted.service, &intent.cluster_name) {
                    let id = format!("{collection}/{name}").to_lowercase();
                    expected.entry(id).or_default();
                }
            }
            groups.extend(frontends.into_iter().filter_map(ip_group_of));
            groups.insert(group);
        }
        groups.extend(expected.keys().filter_map(|id| Some(group_of(id)?.into())));
        for frontend in balancer.iter().flat_map(|public| public.all(FRONTENDS)) {
            let id = frontend.property("publicIPAddress").key();
            expected.entry(id).or_default();
        }
        let of_group = |group: String| {
            let here = expected.extract_if(.., |id, _| group_of(id) == Some(&group));
            let here = here.collect();
            (group, here)
        };
        groups.into_iter().map(of_group).collect()
    }

    /// A group's IPs, and those about which its listing was wrong.
    async fn read_group(
        &self,
        group: &str,
        expected: Expectations,
    ) -> Result<(Ips, Expectations), CloudError> {
        let path = self.settings.collection(group, KIND);
        let target = Target::new("public_ip_addresses_list", Api::Network, path);
        let listed = self.arm.list::<Value>(&target).await?.items;
        let mut ips: Ips = listed.into_iter().map(|ip| (ip.key(), ip)).collect();
        let etag = |ip: &Value| ip["etag"].text().to_owned();
        let doubtful = expected.into_iter().filter(|(id, outdated)| {
            (ips.get(id)).is_none_or(|ip| outdated.as_deref() == Some(ip["etag"].text()))
        });
        let reads = doubtful.map(|(id, _)| async move {
            let target = Target::new("public_ip_addresses_get", Api::Network, &id);
            Ok::<_, CloudError>((id, self.read_optional(&target).await?))
        });
        let answers = try_join_all(Vec::from_iter(reads)).await?;
        let mut wrong = Expectations::new();
        for (id, ip) in answers {
            let listed = ips.remove(&id).as_ref().map(etag);
            if listed != ip.as_ref().map(etag) {
                wrong.insert(id.clone(), listed);
            }
            ips.extend(ip.map(|ip| (id, ip)));
        }
        Ok((ips, wrong))
    }
}

/// The names that an IP of the Service would have, whether or not the Service is valid.
fn likely_names(service: &Service, cluster: &str) -> Vec<String> {
    let (annotations, mut names) = (Annotations(service), Vec::new());
    for family in FAMILIES {
        let prefix = annotations.text(annotations.key_for(family, keys::PREFIX_ID));
        names.push(Names::new(service, None, family).public_ip(cluster, prefix));
        let named = annotations.text(annotations.key_for(family, keys::IP_NAME));
        names.extend(named.map(str::to_owned));
    }
    names.retain(|name| is_name(name));
    names
}

fn group_of(id: &str) -> Option<&str> {
    id.split('/').nth(4).filter(|group| is_name(group))
}

/// The lower-case resource group of a frontend's public IP.
pub(in crate::balancer) fn ip_group_of(frontend: &Value) -> Option<String> {
    group_of(&frontend.property("publicIPAddress").key()).map(str::to_owned)
}
