//! One account's machines: requests gather into batches, and answers are shared.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::future::join_all;
use kubemoor_model::{
    Account, CloudError, Detail, ErrorClass, NameQuery, Policy, ProviderId, Sighting, Verdict,
};
use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
    time::Instant,
};

use super::cache::Cache;
use crate::{TagLabel, cluster::NodeRecord};

/// How long requests wait for company.
const GATHER: Duration = Duration::from_millis(100);
/// How long the first request after a lull waits to see whether it has any.
const GLANCE: Duration = Duration::from_millis(1);
/// After this long with no request, a lane is in a lull.
const LULL: Duration = Duration::from_secs(1);

/// What a caller must know of a machine, and how old the knowledge may be.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Need {
    pub(crate) detail: Detail,
    pub(crate) max_age: Duration,
}

impl Need {
    /// What it takes to initialise `node` or, once that is done, to refresh its addresses.
    pub(crate) fn to_update(node: &NodeRecord, max_age: Duration) -> Self {
        let detail = if node.is_uninitialized() {
            Detail::Identity
        } else {
            Detail::Addresses
        };
        Self { detail, max_age }
    }

    fn since(self) -> Option<Instant> {
        Instant::now().checked_sub(self.max_age)
    }
}

/// What a survey says of a machine.
#[derive(Clone, Debug)]
pub(crate) enum Answer {
    Seen(Arc<Sighting>),
    /// A fresh read did not show it. That is not evidence: see [`Inventory::verify`].
    Missing,
    Failed(CloudError),
}

struct Lookup {
    id: ProviderId,
    since: Option<Instant>,
    reply: oneshot::Sender<Answer>,
}

type Found = Result<Option<ProviderId>, CloudError>;
type NameLookup = (NameQuery, oneshot::Sender<Found>);

/// The only way from the controllers to an account's machines.
///
/// Each level of detail has a lane of its own, so joining Nodes and deletion checks never queue
/// behind the periodic refresh.
pub(crate) struct Inventory {
    pub(crate) account: Account,
    power: mpsc::UnboundedSender<Lookup>,
    addresses: mpsc::UnboundedSender<Lookup>,
    identities: mpsc::UnboundedSender<Lookup>,
    names: mpsc::UnboundedSender<NameLookup>,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    cache: Cache,
    tag_keys: Vec<String>,
    identity: Option<Arc<str>>,
    /// While set, it is the answer to everything, and no call is made.
    outage: Option<CloudError>,
    last_failure: Option<CloudError>,
}

impl Inventory {
    /// Of the machines' tags, it keeps only those that `tags` names.
    pub(crate) fn start(account: Account, tags: &[TagLabel], tasks: &mut JoinSet<()>) -> Arc<Self> {
        let (power, power_lane) = mpsc::unbounded_channel();
        let (addresses, addresses_lane) = mpsc::unbounded_channel();
        let (identities, identities_lane) = mpsc::unbounded_channel();
        let (names, names_lane) = mpsc::unbounded_channel();
        let known = Mutex::new(Known {
            tag_keys: tags.iter().map(|tag| tag.key.clone()).collect(),
            ..Known::default()
        });
        let inventory = Arc::new(Self {
            account,
            power,
            addresses,
            identities,
            names,
            known,
        });
        tasks.spawn(inventory.clone().serve_lookups(Detail::Power, power_lane));
        tasks.spawn(
            inventory
                .clone()
                .serve_lookups(Detail::Addresses, addresses_lane),
        );
        tasks.spawn(
            inventory
                .clone()
                .serve_lookups(Detail::Identity, identities_lane),
        );
        tasks.spawn(inventory.clone().serve_names(names_lane));
        inventory
    }

    pub(crate) fn policy(&self) -> Policy {
        self.account.cloud.policy()
    }

    /// What the account calls itself in a Node's record, where provider IDs name no account.
    pub(crate) fn identity(&self) -> Option<Arc<str>> {
        self.known().identity.clone()
    }

    pub(crate) fn outage(&self) -> Option<CloudError> {
        self.known().outage.clone()
    }

    /// For those who would rather report an account as unknown than wait for it.
    pub(crate) fn set_outage(&self, outage: Option<CloudError>) {
        self.known().outage = outage;
    }

    /// The last read that failed since this was last asked.
    pub(crate) fn take_failure(&self) -> Option<CloudError> {
        self.known().last_failure.take()
    }

    pub(crate) async fn look_up(&self, id: &ProviderId, need: Need) -> Answer {
        if let Some(outage) = self.outage() {
            return Answer::Failed(outage);
        }
        let since = need.since();
        if let Some(sighting) = self.known().cache.get(&id.key(), need.detail, since) {
            return Answer::Seen(sighting);
        }
        let lane = match need.detail {
            Detail::Power => &self.power,
            Detail::Addresses => &self.addresses,
            Detail::Identity => &self.identities,
        };
        let (reply, answer) = oneshot::channel();
        // If the lane has stopped, the reply's channel closes too.
        let _ = lane.send(Lookup {
            id: id.clone(),
            since,
            reply,
        });
        answer
            .await
            .unwrap_or_else(|_| Answer::Failed(unanswered()))
    }

    /// One answer for each of `ids`, in order.
    pub(crate) async fn look_up_all<'a>(
        &self,
        ids: impl IntoIterator<Item = &'a ProviderId>,
        need: Need,
    ) -> Vec<Answer> {
        let lookups: Vec<_> = ids.into_iter().map(|id| self.look_up(id, need)).collect();
        // Unconstrained, or the runtime's fairness budget could spread them over several batches.
        tokio::task::unconstrained(join_all(lookups)).await
    }

    /// The machine that has `node`'s name. Names are reused, so the match itself is never cached.
    pub(crate) async fn find_by_name(&self, node: &NodeRecord, need: Need) -> Answer {
        if let Some(outage) = self.outage() {
            return Answer::Failed(outage);
        }
        let (reply, found) = oneshot::channel();
        let _ = self.names.send((node.name_query(), reply));
        match found.await.unwrap_or_else(|_| Err(unanswered())) {
            Ok(Some(id)) => self.look_up(&id, need).await,
            Ok(None) => Answer::Missing,
            Err(error) => Answer::Failed(self.known().last_failure.insert(error).clone()),
        }
    }

    /// Asks directly, past the cache. One verdict for each of `ids`, in order.
    pub(crate) async fn verify(&self, ids: &[ProviderId]) -> Vec<Verdict> {
        if let Some(outage) = self.outage() {
            return vec![Verdict::Unknown(outage); ids.len()];
        }
        let verdicts = if ids.is_empty() {
            Vec::new()
        } else {
            self.account.machines.verify(ids).await
        };
        for verdict in &verdicts {
            if let Verdict::Unknown(error) = verdict {
                self.known().last_failure = Some(error.clone());
            }
        }
        if verdicts.len() == ids.len() {
            verdicts
        } else {
            vec![Verdict::Unknown(unanswered()); ids.len()]
        }
    }

    /// Checks that the account can be read at all, and learns what it calls itself.
    pub(crate) async fn probe(&self) -> Result<(), CloudError> {
        if let Some(identity) = self.account.machines.probe().await? {
            self.known().identity = Some(identity.into());
        }
        Ok(())
    }

    async fn serve_lookups(
        self: Arc<Self>,
        detail: Detail,
        mut lane: mpsc::UnboundedReceiver<Lookup>,
    ) {
        while let Some(batch) = gather(&mut lane).await {
            let mut waiting: HashMap<String, Vec<Lookup>> = HashMap::new();
            for lookup in batch {
                let key = lookup.id.key();
                // The batch before may have shown it meanwhile.
                match self.known().cache.get(&key, detail, lookup.since) {
                    Some(sighting) => drop(lookup.reply.send(Answer::Seen(sighting))),
                    None => waiting.entry(key).or_default().push(lookup),
                }
            }
            if !waiting.is_empty() {
                self.survey(detail, waiting).await;
            }
        }
    }

    async fn survey(&self, detail: Detail, waiting: HashMap<String, Vec<Lookup>>) {
        let firsts = waiting.values().filter_map(|lookups| lookups.first());
        let mut wanted: Vec<_> = firsts.map(|lookup| lookup.id.clone()).collect();
        wanted.sort_unstable();
        let began = Instant::now();
        let survey = self.account.machines.survey(&wanted, detail).await;
        let mut failures: HashMap<_, _> = survey
            .failed
            .into_iter()
            .map(|(id, error)| (id.key(), error))
            .collect();
        let mut known = self.known();
        known.merge(survey.seen, began);
        for (key, lookups) in waiting {
            let answer = match (
                known.cache.get(&key, detail, Some(began)),
                failures.remove(&key),
            ) {
                (Some(sighting), _) => Answer::Seen(sighting),
                (None, Some(error)) => Answer::Failed(known.last_failure.insert(error).clone()),
                (None, None) => {
                    known.cache.forget(&key);
                    Answer::Missing
                }
            };
            for lookup in lookups {
                let _ = lookup.reply.send(answer.clone());
            }
        }
    }

    async fn serve_names(self: Arc<Self>, mut lane: mpsc::UnboundedReceiver<NameLookup>) {
        while let Some(batch) = gather(&mut lane).await {
            let mut waiting: HashMap<NameQuery, Vec<_>> = HashMap::new();
            for (query, reply) in batch {
                waiting.entry(query).or_default().push(reply);
            }
            let (queries, replies): (Vec<_>, Vec<_>) = waiting.into_iter().unzip();
            let began = Instant::now();
            let search = self.account.machines.search(&queries).await;
            self.known().merge(search.seen, began);
            for (found, replies) in search.matches.into_iter().zip(replies) {
                for reply in replies {
                    let _ = reply.send(found.clone());
                }
            }
        }
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock()
    }
}

impl Known {
    fn merge(&mut self, seen: Vec<Sighting>, read: Instant) {
        if let Some(identity) = seen.iter().find_map(|sighting| sighting.account.as_deref()) {
            self.identity = Some(identity.into());
        }
        let is_named = |key: &str| self.tag_keys.iter().any(|it| it.eq_ignore_ascii_case(key));
        for mut sighting in seen {
            // A new map, since one that is emptied in place keeps its memory.
            let all = std::mem::take(&mut sighting.tags);
            (sighting.tags).extend(all.into_iter().filter(|(key, _)| is_named(key)));
            self.cache.store(sighting, read);
        }
    }
}

/// Waits for a request, and then for those that follow it closely. A lone request after a lull,
/// such as that of one Node which joins an idle cluster, goes ahead at once.
async fn gather<T>(lane: &mut mpsc::UnboundedReceiver<T>) -> Option<Vec<T>> {
    let idle_since = Instant::now();
    let mut batch = vec![lane.recv().await?];
    let ends_a_lull = idle_since.elapsed() >= LULL;
    tokio::time::sleep(GLANCE).await;
    if !(ends_a_lull && lane.is_empty()) {
        tokio::time::sleep(GATHER - GLANCE).await;
    }
    batch.extend(std::iter::from_fn(|| lane.try_recv().ok()));
    Some(batch)
}

fn unanswered() -> CloudError {
    CloudError::new(ErrorClass::Transient, "the lookup ended without an answer")
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_lone_request_after_a_lull_goes_without_company() {
        let (requests, mut lane) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            for (pause, request) in [(2000, 1), (10, 2), (10, 3), (2000, 4), (0, 5), (10, 6)] {
                if pause > 0 {
                    sleep(Duration::from_millis(pause)).await;
                }
                requests.send(request).unwrap();
            }
        });
        let mut batches = Vec::new();
        while let Some(batch) = gather(&mut lane).await {
            batches.push(batch);
        }
        assert_eq!(batches, [vec![1], vec![2, 3], vec![4, 5, 6]]);
    }
}
