//! What the cloud can't show about a Service, kept between its rounds. A restart loses it.

use std::{collections::BTreeMap, time::Duration};

use kubemoor_model::CloudError;
use tokio::time::Instant;

use super::spec::annotations::Pairs;
use crate::api::Write;

/// How long a write may be missing from listings.
pub(super) const LONGEST_LAG: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub(super) struct ServiceCache {
    /// Whether a target group, by ARN, was made for the Service.
    pub(super) target_groups: BTreeMap<String, bool>,
    /// The user's tags as last sent or first seen, for when they may not be read.
    pub(super) user_tags: Option<Pairs>,
    /// A replacement that was rejected and undone, which interrupts traffic each time.
    pub(super) rejected: Option<(Vec<Write>, CloudError, Instant)>,
    /// The writes that listings may not show yet, by the Service's revision.
    unconfirmed: BTreeMap<u64, Sent>,
    /// Listings have shown all that the Service wanted, at some time.
    pub(super) was_complete: bool,
}

#[derive(Clone)]
struct Sent {
    last: Instant,
    /// One had no answer, so it may take effect even after its repetition has shown.
    is_open: bool,
}

impl ServiceCache {
    pub(super) fn record_write(&mut self, revision: u64, is_open: bool) {
        let was_open = self.unconfirmed.get(&revision).is_some_and(|it| it.is_open);
        let sent = Sent {
            last: Instant::now(),
            is_open: is_open || was_open,
        };
        self.unconfirmed.insert(revision, sent);
    }

    /// Notes that listings show all that `revision` wants.
    pub(super) fn confirm(&mut self, revision: u64) {
        self.was_complete = true;
        (self.unconfirmed).retain(|other, sent| *other != revision || sent.is_open);
    }

    /// Whether listings asked for at `time` may lack a write for another revision than this. A plan
    /// repeats those for its own, but would take the others for never made.
    pub(super) fn may_lack_writes(&mut self, revision: u64, time: Instant) -> bool {
        (self.unconfirmed).retain(|_, sent| time < sent.last + LONGEST_LAG);
        self.unconfirmed.keys().any(|other| *other != revision)
    }
}
