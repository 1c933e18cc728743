//! Listings that answer for many Services at once.
//!
//! A listing is filtered by the names of the Services that wait for it, so it costs no more in a
//! project that holds thousands of other resources. It may justify building something. A deletion
//! or an overwrite needs direct reads, which `plan/followup.rs` asks for.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, future::join_all, stream};
use kubemoor_model::{CloudError, ErrorClass};
use kubemoor_transport::{SharedListing, Sharing, is_urgent};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::{
    GceBalancers, Intent, Wanted,
    frontend::Frontend,
    names::Names,
    resource::{Document, Kind, Resource},
};
use crate::names::is_resource_name;

const SHARING: Sharing = Sharing {
    fewest: 2,
    gathering: Duration::from_millis(100),
    patience: Duration::from_millis(250),
};
/// What may come before the balancer name or the cluster's ID in a resource's name.
const LEADS: [&str; 2] = ["k8s-fw-", "k8s-"];
/// This much of a balancer name is next to unique, and a namesake only makes the reply longer.
const STEM_LENGTH: usize = 9;
/// Keeps a request's URL under 4 kB.
const FILTER_LENGTH: usize = 2500;
/// A pool names every Node, so this keeps a reply to a few megabytes.
const MEMBERS_IN_A_REPLY: usize = 50_000;
const CALLS_AT_ONCE: usize = 4;
/// A listing holds up many Services, so a slow one is given up early.
const LONGEST_CALL: Duration = Duration::from_secs(10);

type ByName = HashMap<String, Arc<Document>>;

/// The listing of each kind. Its keys are the starts of the names that are wanted.
#[derive(Default)]
pub(super) struct Listings(Mutex<BTreeMap<Kind, Arc<SharedListing<String, ByName>>>>);

/// The listings that were made for one read of one Service.
#[derive(Clone, Default)]
pub(super) struct Listed {
    stems: Vec<String>,
    kinds: BTreeMap<Kind, Arc<ByName>>,
}

impl Listed {
    pub(super) fn is_empty(&self) -> bool {
        self.kinds.is_empty()
    }

    /// Whether `resource` exists, and as what. `None` if no listing would have shown it.
    pub(super) fn answer(&self, resource: &Resource) -> Option<Option<Arc<Document>>> {
        let (listed, name) = (self.kinds.get(&resource.kind)?, resource.name());
        let rest = LEADS.iter().find_map(|lead| name.strip_prefix(lead));
        let is_covered = |stem: &String| rest.unwrap_or(name).starts_with(stem);
        (self.stems.iter().any(is_covered)).then(|| listed.get(name).cloned())
    }
}

impl GceBalancers {
    /// Lists those of `kinds` that enough other Services are waiting for.
    pub(super) async fn list_shared(
        &self,
        intent: &Intent,
        names: &Names,
        mut kinds: Vec<Kind>,
    ) -> Listed {
        let stem = String::from_iter(names.balancer.chars().take(STEM_LENGTH));
        // Shutting sources out takes direct reads anyway, and must not wait for a listing first.
        if intent.services.len() < SHARING.fewest || is_urgent() || !is_resource_name(&stem) {
            return Listed::default();
        }
        kinds.retain(|kind| *kind != Kind::Firewall || self.settings.manages_firewalls);
        kinds.sort();
        kinds.dedup();
        let list = |kind| self.join_listing(intent, names, kind, stem.clone());
        let answers = join_all(Vec::from_iter(kinds.iter().copied().map(list))).await;
        let listed = kinds.into_iter().zip(answers);
        Listed {
            kinds: listed.filter_map(|(kind, it)| Some((kind, it?))).collect(),
            stems: vec![stem, shared_stem(names)],
        }
    }

    /// A reservation that a Service names, if a listing that is shared with others shows it.
    pub(super) async fn listed_reservation(
        &self,
        intent: &Intent,
        names: &Names,
        name: &str,
    ) -> Option<Document> {
        let stem = is_resource_name(name).then(|| name.to_owned())?;
        let listed = (self.join_listing(intent, names, Kind::Address, stem)).await?;
        listed.get(name).map(|it| Document::clone(it))
    }

    async fn join_listing(
        &self,
        intent: &Intent,
        names: &Names,
        kind: Kind,
        stem: String,
    ) -> Option<Arc<ByName>> {
        let new = || Arc::new(SharedListing::new(SHARING));
        let listing = Arc::clone(self.cache.listings.0.lock().entry(kind).or_insert_with(new));
        let list = |mut stems: Vec<String>| async move {
            stems.push(shared_stem(names));
            let most = match kind {
                Kind::TargetPool => MEMBERS_IN_A_REPLY / intent.nodes.len().max(1),
                _ => usize::MAX,
            };
            let filters = filters(&stems, most).into_iter();
            let calls = Vec::from_iter(filters.map(|it| self.list_matching(names, kind, it)));
            let replies = stream::iter(calls).buffer_unordered(CALLS_AT_ONCE);
            let all: Vec<Document> = replies.try_concat().await?;
            let entry = |it: Document| (it.text("name").into(), Arc::new(it.with_canonical_ips()));
            Ok(all.into_iter().map(entry).collect())
        };
        listing.get(stem, list).await.ok()?
    }

    async fn list_matching(
        &self,
        names: &Names,
        kind: Kind,
        filter: String,
    ) -> Result<Vec<Document>, CloudError> {
        let (method, sample) = (kind.methods().list, names.named(kind, ""));
        let call = (self.project.api).list_whole(method, sample.collection_path(), &filter);
        let failed = |message| Err(CloudError::new(ErrorClass::Transient, message));
        match timeout(LONGEST_CALL, call).await {
            // Single reads draw on another quota, so they can go on meanwhile.
            Ok(Err(error)) if error.class == ErrorClass::Throttled => failed(error.message),
            Ok(outcome) => outcome,
            Err(_) => failed(format!("the listing of {} is slow", kind.collection())),
        }
    }
}

/// What a full read of a Service that stays will probably ask for. Anything else is read singly.
pub(super) fn kinds_for(wanted: &Wanted, names: &Names) -> Vec<Kind> {
    let (service, basics) = (&wanted.service, &wanted.parsed.basics);
    let mut kinds = vec![Kind::ForwardingRule];
    // Until it has its finalizers, it only matters whether another controller has built its rule.
    if basics.claimed.is_empty() && service.ingress.is_empty() {
        return kinds;
    }
    kinds.extend([Kind::Address, Kind::Firewall]);
    for frontend in Frontend::likely_of(service) {
        let kind = basics.kind.in_family(frontend.family);
        kinds.extend([names.own_target(kind).kind, names.check(kind, false).kind]);
    }
    kinds
}

/// What follows `k8s-` in the names of the resources that the cluster's Services share.
fn shared_stem(names: &Names) -> String {
    format!("{}-", names.cluster_id)
}

/// The filters that together match every name with one of `stems`, at `most` so many in each.
fn filters(stems: &[String], most: usize) -> Vec<String> {
    let longest = stems.iter().map(String::len).max().unwrap_or_default();
    let size = (FILTER_LENGTH / (longest + 1)).min(most).max(1);
    let filter =
        |stems: &[String]| format!("name eq '({})?({}).*'", LEADS.join("|"), stems.join("|"));
    stems.chunks(size).map(filter).collect()
}
