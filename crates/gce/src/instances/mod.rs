//! Reading instances, one by one or zone by zone.

mod wire;

use std::collections::BTreeMap;

use futures::{StreamExt, future::join_all, stream};
use kubemoor_model::{Claim, CloudError, ErrorClass, ProviderId};
use parking_lot::Mutex;

pub(crate) use wire::{Id, Instance};

use crate::{api::Method, names::is_resource_name, project::Project};

pub(crate) const GET: Method = Method::new("instances.get", "instances_get");
const LIST: Method = Method::new("instances.list", "instances_list");
/// A larger batch is listed: it is often the first of many, which the listing answers too.
pub(crate) const FEW: usize = 4;
const GETS_AT_ONCE: usize = 16;
/// After this many failures in a row, the rest of a batch would only fail too.
const FAILURES_IN_A_ROW: usize = 2 * GETS_AT_ONCE;
/// Keeps a filter that spells out every name under 3 kB.
const NAMES_IN_A_FILTER: usize = 40;

/// How much a listing should show.
#[derive(Clone, Copy)]
pub(crate) enum Breadth<'a> {
    /// As little as may be beside the wanted instances.
    Wanted,
    /// All whose names start with this.
    Prefix(&'a str),
}

/// What a direct read says.
pub(crate) enum Presence {
    Exists(Instance),
    /// The API's own statement that this very instance does not exist.
    Absent(String),
}

/// What the calls for a batch showed, asked for or not, and what they failed on.
#[derive(Default)]
pub(crate) struct Reading {
    pub(crate) found: Vec<(ProviderId, Instance)>,
    pub(crate) failed: Vec<(ProviderId, CloudError)>,
}

impl Project {
    /// Reads one instance directly.
    pub(crate) async fn instance(&self, id: &ProviderId) -> Result<Presence, CloudError> {
        // No claim is final until the project's ID is known.
        self.id().await?;
        let (Claim::Ours, Some(at)) = (self.claim(id), id.as_gce()) else {
            let message = format!("{id} is not in this project and region");
            return Err(CloudError::new(ErrorClass::Invalid, message));
        };
        let path = format!(
            "projects/{}/zones/{}/instances/{}",
            at.project, at.zone, at.name
        );
        match self.api.get(GET, &path, wire::FIELDS).await {
            Ok(instance) => Ok(Presence::Exists(instance)),
            Err(error) if proves_absence(&error, at.name) => Ok(Presence::Absent(error.message)),
            Err(error) => Err(error),
        }
    }

    /// Reads each instance directly. One answer for each, in order.
    pub(crate) async fn each_instance(
        &self,
        ids: &[ProviderId],
    ) -> Vec<Result<Presence, CloudError>> {
        let streak = Mutex::new(Vec::<CloudError>::new());
        let failures = || streak.lock();
        let read = |id| async move {
            let hopeless = failures().get(FAILURES_IN_A_ROW - 1).cloned();
            if let Some(error) = hopeless {
                let message = format!("not asked, as the reads before it failed: {error}");
                return Err(CloudError::new(error.class, message));
            }
            let answer = self.instance(id).await;
            match &answer {
                Err(e) if matches!(e.class, ErrorClass::Transient | ErrorClass::Throttled) => {
                    failures().push(e.clone());
                }
                _ => failures().clear(),
            }
            answer
        };
        let reads: Vec<_> = ids.iter().map(read).collect();
        stream::iter(reads).buffered(GETS_AT_ONCE).collect().await
    }

    /// Reads `wanted` with the fewest calls.
    pub(crate) async fn instances(&self, wanted: &[ProviderId], breadth: Breadth<'_>) -> Reading {
        if wanted.len() <= FEW {
            return self.get_all(wanted).await;
        }
        let mut zones = BTreeMap::<&str, Vec<ProviderId>>::new();
        for id in wanted {
            let zone = id.as_gce().map_or("", |instance| instance.zone);
            zones.entry(zone).or_default().push(id.clone());
        }
        let reads = zones
            .iter()
            .map(|(zone, ids)| self.zone(zone, ids, breadth));
        let mut all = Reading::default();
        for reading in join_all(reads).await {
            all.found.extend(reading.found);
            all.failed.extend(reading.failed);
        }
        all
    }

    /// Makes the smallest listing there is, to see that one can be made.
    pub(crate) async fn any_instance(&self) -> Result<(), CloudError> {
        let (project, zone) = (&self.handle, &self.local_zone);
        let path = format!("projects/{project}/zones/{zone}/instances");
        self.api.peek(LIST, &path).await
    }

    async fn zone(&self, zone: &str, wanted: &[ProviderId], breadth: Breadth<'_>) -> Reading {
        let mut reading = Reading::default();
        match self.list_zone(zone, name_filter(wanted, breadth)).await {
            Ok(found) => reading.found = found,
            Err(error) if matches!(error.class, ErrorClass::Transient | ErrorClass::Throttled) => {
                reading.failed = wanted
                    .iter()
                    .map(|id| (id.clone(), error.clone()))
                    .collect();
            }
            // Upstream lists only for load balancers, so a narrow role may lack the right.
            Err(error) => {
                tracing::warn!(zone, %error, "reading instances one by one, which is slower");
                return self.get_all(wanted).await;
            }
        }
        reading
    }

    async fn list_zone(
        &self,
        zone: &str,
        filter: Option<String>,
    ) -> Result<Vec<(ProviderId, Instance)>, CloudError> {
        let project = self.id().await?;
        let path = format!("projects/{project}/zones/{zone}/instances");
        let listed = self.api.list(LIST, &path, filter.as_deref(), wire::FIELDS);
        let identify = |found: Instance| (ProviderId::gce(project, zone, &found.name), found);
        Ok(listed.await?.into_iter().map(identify).collect())
    }

    /// Reads `wanted` directly, however many they are.
    pub(crate) async fn get_all(&self, wanted: &[ProviderId]) -> Reading {
        let mut reading = Reading::default();
        for (id, answer) in wanted.iter().zip(self.each_instance(wanted).await) {
            match answer {
                Ok(Presence::Exists(found)) => {
                    reading.found.push((ProviderId::new(id.key()), found))
                }
                Ok(Presence::Absent(_)) => {}
                Err(error) => reading.failed.push((id.clone(), error)),
            }
        }
        reading
    }
}

/// A missing project or zone gives the same status and reason, but its message names that instead.
fn proves_absence(error: &CloudError, name: &str) -> bool {
    let resource = format!("instances/{name}");
    let mut words = (error.message).split(|c: char| c.is_whitespace() || "'\"`".contains(c));
    error.class == ErrorClass::NotFound
        && error.code == "notFound"
        && words.any(|word| word.trim_end_matches('.').ends_with(&resource))
}

fn name_filter(wanted: &[ProviderId], breadth: Breadth) -> Option<String> {
    let prefix = match breadth {
        Breadth::Prefix(prefix) => prefix,
        Breadth::Wanted if wanted.len() > NAMES_IN_A_FILTER => common_prefix(wanted),
        Breadth::Wanted => {
            let names: Vec<_> = names(wanted).collect();
            return Some(format!("name eq {}", names.join("|")));
        }
    };
    // Only what a name can start with is sure to mean itself in a regular expression.
    is_resource_name(prefix.trim_end_matches('-')).then(|| format!("name eq {prefix}.*"))
}

fn names(ids: &[ProviderId]) -> impl Iterator<Item = &str> {
    ids.iter().filter_map(|id| Some(id.as_gce()?.name))
}

/// The longest text that the names of all these instances start with.
pub(crate) fn common_prefix(ids: &[ProviderId]) -> &str {
    let shared = names(ids).reduce(|prefix, name| {
        let pairs = prefix.bytes().zip(name.bytes());
        let length = pairs.take_while(|(a, b)| a == b).count();
        prefix.get(..length).unwrap_or_default()
    });
    shared.unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_not_found_that_names_the_instance_is_proof() {
        let proves = |code: &str, resource: &str| {
            let message = format!("The resource '{resource}' was not found");
            let error = CloudError::new(ErrorClass::NotFound, message).with_code(code);
            proves_absence(&error, "vm-1")
        };
        assert!(proves("notFound", "projects/p/zones/z/instances/vm-1"));
        assert!(!proves("notFound", "projects/p/zones/z/instances/vm-10"));
        assert!(!proves("notFound", "projects/vm-1"));
        assert!(!proves("notFound", "projects/p/zones/z"));
        assert!(!proves("", "projects/p/zones/z/instances/vm-1"));
    }
}
