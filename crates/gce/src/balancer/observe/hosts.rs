//! The instances behind the Nodes: whether they exist, their subnets, and their network tags.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use kubemoor_model::{Claim, CloudError, ErrorClass, ProviderId, services::BackendNode};
use tokio::{sync::Mutex, time::Instant};

use crate::{balancer::resource::zone_and_name, instances::Breadth, project::Project};

const LIFETIME: Duration = Duration::from_secs(300);
/// A missing instance or tag may be put right at any moment.
const LIFETIME_OF_A_LACK: Duration = Duration::from_secs(5);

/// An instance's zone and name.
pub(in crate::balancer) type HostKey = (String, String);

/// The backends that were seen to exist.
pub(in crate::balancer) type Hosts = BTreeMap<HostKey, Host>;

#[derive(Clone)]
pub(in crate::balancer) struct Host {
    /// Its longest network tag that its name starts with.
    pub(in crate::balancer) tag: Option<String>,
    /// The link to its first interface's subnet. A legacy network has none.
    pub(in crate::balancer) subnet: String,
    pub(in crate::balancer) has_ipv6: bool,
}

/// Only additions rest on this cache: a member leaves because of its Node.
#[derive(Default)]
pub(in crate::balancer) struct HostCache(Mutex<Known>);

#[derive(Default)]
struct Known {
    hosts: Arc<Hosts>,
    /// When each instance was asked for.
    asked: BTreeMap<HostKey, Instant>,
    /// Spares every Service a look at every Node.
    answered: Option<Answered>,
}

/// The question that `hosts` answers in full, and until when.
struct Answered {
    nodes: Arc<[BackendNode]>,
    needs_tags: bool,
    until: Instant,
}

impl Known {
    /// When `host` must be asked for again, if it ever was.
    fn expiry(&self, host: &HostKey, needs_tags: bool) -> Option<Instant> {
        let lifetime = match self.hosts.get(host) {
            Some(host) if host.tag.is_some() || !needs_tags => LIFETIME,
            _ => LIFETIME_OF_A_LACK,
        };
        Some(*self.asked.get(host)? + lifetime)
    }
}

pub(in crate::balancer) fn host_key(id: &ProviderId) -> Option<HostKey> {
    let instance = id.as_gce()?;
    Some((instance.zone.to_owned(), instance.name.to_owned()))
}

pub(in crate::balancer) fn host_at(link: &str) -> HostKey {
    let (zone, name) = zone_and_name(link);
    (zone.to_owned(), name.to_owned())
}

/// The subnet that comes most often. Of several, it is the last by name.
pub(in crate::balancer) fn commonest<'a>(
    subnets: impl Iterator<Item = &'a str>,
) -> Option<&'a str> {
    let mut counts = BTreeMap::<_, usize>::new();
    subnets.for_each(|subnet| *counts.entry(subnet).or_default() += 1);
    Some(counts.into_iter().max_by_key(|(_, count)| *count)?.0)
}

impl HostCache {
    pub(in crate::balancer) async fn read(
        &self,
        project: &Project,
        nodes: &Arc<[BackendNode]>,
        needs_tags: bool,
    ) -> Result<Arc<Hosts>, CloudError> {
        let mut known = self.0.lock().await;
        let now = Instant::now();
        if known.answered.as_ref().is_some_and(|it| {
            Arc::ptr_eq(&it.nodes, nodes) && it.needs_tags == needs_tags && now < it.until
        }) {
            return Ok(known.hosts.clone());
        }
        let backends = nodes.iter().filter(|node| node.exclusion.is_none());
        let wanted: BTreeMap<_, _> = (backends.filter_map(|node| node.provider_id.as_ref()))
            .filter(|id| matches!(project.claim(id), Claim::Ours))
            .filter_map(|id| Some((host_key(id)?, id)))
            .collect();
        let is_stale = |host: &HostKey| known.expiry(host, needs_tags).is_none_or(|it| it <= now);
        let stale: Vec<_> = (wanted.iter().filter(|(host, _)| is_stale(host)))
            .map(|(_, id)| ProviderId::clone(id))
            .collect();
        if !stale.is_empty() || known.asked.len() != wanted.len() {
            let found = look_up(project, &stale).await?;
            let Known { hosts, asked, .. } = &mut *known;
            let edited = Arc::make_mut(hosts);
            for host in stale.iter().filter_map(host_key) {
                edited.remove(&host);
                asked.insert(host, Instant::now());
            }
            edited.extend(found);
            edited.retain(|host, _| wanted.contains_key(host));
            asked.retain(|host, _| wanted.contains_key(host));
        }
        let expiries = wanted.keys().filter_map(|it| known.expiry(it, needs_tags));
        let until = expiries.min().unwrap_or(now);
        known.answered = Some(Answered {
            nodes: nodes.clone(),
            needs_tags,
            until,
        });
        Ok(known.hosts.clone())
    }

    /// For when the API has refused an instance, which may be gone.
    pub(in crate::balancer) async fn forget(&self) {
        *self.0.lock().await = Known::default();
    }
}

/// Those of `ids` that exist.
pub(in crate::balancer) async fn look_up(
    project: &Project,
    ids: &[ProviderId],
) -> Result<Hosts, CloudError> {
    let mut reading = project.instances(ids, Breadth::Wanted).await;
    if reading.failed.is_empty() {
        // A listing may lag behind a new instance.
        let listed: BTreeSet<_> = reading.found.iter().map(|(id, _)| id.key()).collect();
        let missed = ids.iter().filter(|id| !listed.contains(&id.key()));
        let direct = project.get_all(&Vec::from_iter(missed.cloned())).await;
        reading.found.extend(direct.found);
        reading.failed = direct.failed;
    }
    // A Node may name a zone that doesn't exist, and must not stop every Service with that.
    let may_pass = |class| matches!(class, ErrorClass::Transient | ErrorClass::Throttled);
    if reading
        .failed
        .iter()
        .any(|(_, error)| !may_pass(error.class))
        && let Ok(zones) = project.zones().await
    {
        let has_zone = |id| host_key(id).is_some_and(|(zone, _)| zones.contains(&zone));
        let real = Vec::from_iter(ids.iter().filter(|id| has_zone(id)).cloned());
        if !zones.is_empty() && real.len() < ids.len() {
            return Box::pin(look_up(project, &real)).await;
        }
    }
    if let Some((_, error)) = reading.failed.pop() {
        return Err(error);
    }
    let hosts = reading.found.into_iter().filter_map(|(id, instance)| {
        let tags = instance.tags.items.into_iter();
        let prefixes =
            tags.filter(|tag| !tag.is_empty() && instance.name.starts_with(tag.as_str()));
        let first = instance
            .network_interfaces
            .into_iter()
            .next()
            .unwrap_or_default();
        let host = Host {
            tag: prefixes.max_by_key(String::len),
            has_ipv6: !first.ipv6().is_empty(),
            subnet: first.subnetwork,
        };
        Some((host_key(&id)?, host))
    });
    Ok(hosts.collect())
}
