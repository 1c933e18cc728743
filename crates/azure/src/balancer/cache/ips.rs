//! The last listing of public IPs, which serves the edits of ports and source ranges.
//!
//! A listing has a page for each hundred IPs. It is kept only while every Service is served and every
//! IP of theirs is on a frontend. Azure then can't delete one or change its address, and no plan
//! releases one.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use kubemoor_model::{Subject, services::Scheme};
use serde_json::Value;
use tokio::time::Instant;

use crate::balancer::{
    Intent, Wanted,
    observe::Observed,
    resource::{FRONTENDS, Json, Progress, ResourceId, holders, progress},
    write::{Kind, Write},
};

/// Edits that keep coming put off the check for drift, which would list the IPs again.
const LIFE: Duration = Duration::from_secs(600);

/// The public IPs of some resource groups, and those groups.
type Listing = (Arc<BTreeMap<ResourceId, Value>>, Vec<String>);

#[derive(Default)]
pub(in crate::balancer) struct IpListing {
    kept: Option<Kept>,
    /// How many writes have put listings in doubt.
    doubts: u64,
}

struct Kept {
    listing: Listing,
    listed: Instant,
    /// The Services at the last read.
    services: Arc<BTreeMap<Subject, Wanted>>,
    /// The IPs that were on frontends.
    attached: BTreeSet<ResourceId>,
    /// Something other than an IP has been written since the last read.
    has_written: bool,
}

/// When a listing began.
pub(in crate::balancer) struct Start(Instant, u64);

impl IpListing {
    /// The kept listing, if it serves a read that has found the balancers in `seen`. A read that follows
    /// neither an edit nor a write is a check for drift, and gets none.
    pub(in crate::balancer) fn reuse(
        &mut self,
        intent: &Intent,
        seen: &Observed,
    ) -> Option<Listing> {
        let mut kept = self.kept.take().filter(|it| it.listed.elapsed() < LIFE)?;
        let pairs = || kept.services.values().zip(intent.services.values());
        let has_cause = kept.has_written || pairs().any(|(old, new)| old.revision != new.revision);
        let is_unmoved = kept.services.len() == intent.services.len()
            && pairs().all(|(old, new)| wants_the_same_ips(old, new))
            && kept.attached == attached(seen);
        (kept.services, kept.has_written) = (intent.services.clone(), false);
        (has_cause && is_unmoved).then(|| self.kept.insert(kept).listing.clone())
    }

    pub(in crate::balancer) fn start(&self) -> Start {
        Start(Instant::now(), self.doubts)
    }

    /// Takes in a read that has listed the IPs.
    pub(in crate::balancer) fn keep(
        &mut self,
        Start(listed, doubts): Start,
        intent: &Intent,
        seen: &Observed,
    ) {
        let attached = attached(seen);
        let is_at_rest = |(id, ip): (&ResourceId, &Value)| match attached.contains(id) {
            true => progress(ip) == Progress::Done,
            false => holders(ip, &intent.cluster_name).is_empty(),
        };
        let is_sound = doubts == self.doubts
            && seen.ip_groups.values().all(Result::is_ok)
            && seen.ips.iter().all(is_at_rest)
            && intent.services.values().all(is_served);
        self.kept = is_sound.then(|| Kept {
            listing: (seen.ips.clone(), seen.ip_groups.keys().cloned().collect()),
            listed,
            services: intent.services.clone(),
            attached,
            has_written: false,
        });
    }

    /// Takes in a write, both when it is sent and when it has ended.
    pub(super) fn note(&mut self, write: &Write, has_failed: bool) {
        if has_failed || write.kind == Kind::PublicIp {
            (self.kept, self.doubts) = (None, self.doubts + 1);
        } else if let Some(kept) = &mut self.kept {
            kept.has_written = true;
        }
    }
}

fn attached(seen: &Observed) -> BTreeSet<ResourceId> {
    let balancers = seen.balancers_of(Scheme::Public);
    let frontends = balancers.flat_map(|it| it.all(FRONTENDS));
    frontends.map(Json::public_ip).collect()
}

fn is_served(wanted: &Wanted) -> bool {
    !wanted.leaving && !wanted.service.ingress.is_empty()
}

/// Any annotation counts, as many of them bear on IPs.
fn wants_the_same_ips(old: &Wanted, new: &Wanted) -> bool {
    let (before, now) = (&old.service, &new.service);
    is_served(new)
        && old.parsed.spec.is_ok() == new.parsed.spec.is_ok()
        && before.uid == now.uid
        && before.annotations == now.annotations
        && before.families == now.families
        && before.load_balancer_ip == now.load_balancer_ip
        && before.ingress == now.ingress
}
