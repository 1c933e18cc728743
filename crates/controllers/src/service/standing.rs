//! Whether a Service is stuck, and why. Its condition and its metrics both come from this.
//!
//! A Service that is served in good time never gets the condition, and so costs no write.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use kubemoor_model::{EventReason, STUCK_AFTER};
use tokio::time::Instant;

use super::{
    edit::ServicePatch,
    record::{NotReady, ServiceRecord, ServiceState},
    status::Response,
};
use crate::{cluster::Edit, metrics::ServiceTally, waits::FIRST_READ};

/// A Service that has waited this long is pending. A healthy cloud is quicker.
pub(crate) const PENDING_AFTER: Duration = Duration::from_secs(120);
/// A cloud may word one failure in ever new ways, so its condition is renewed only so often.
const RENEWAL: Duration = Duration::from_secs(30);
const LONGEST_MESSAGE: usize = 1024;

/// What the newest result says of a Service, whatever the time.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Finding {
    /// There is no result for its present spec.
    #[default]
    Unread,
    Served,
    /// Nothing of it is ours any more.
    Released,
    Waiting(String),
    Refused(String),
    /// No account takes it.
    Unassigned(String),
    /// The cloud can't be read.
    Unreadable(String),
    WriteFailed(String),
    Exposed(String),
}

/// Where each Service stands, by its UID.
pub(super) struct Standings {
    entries: HashMap<String, Entry>,
    tally: Arc<ServiceTally>,
}

#[derive(Default)]
struct Entry {
    /// The state under which it is counted.
    state: Option<ServiceState>,
    /// Since when it has been in a trouble that may yet pass by itself.
    troubled: Option<Instant>,
    /// Its two conditions' messages, and when they were first seen.
    messages: Option<([Option<String>; 2], Instant)>,
}

impl Standings {
    pub(super) fn new(tally: Arc<ServiceTally>) -> Self {
        Self {
            entries: HashMap::new(),
            tally,
        }
    }

    /// Counts a Service, and has `response` keep its conditions true with the fewest writes.
    /// Returns whether time alone may change the outcome.
    pub(super) fn review(
        &mut self,
        record: &ServiceRecord,
        is_ours: bool,
        response: &mut Option<Response>,
        now: Instant,
    ) -> bool {
        let service = &record.service;
        let entry = match self.entries.get_mut(&service.uid) {
            Some(entry) => entry,
            None => self.entries.entry(service.uid.clone()).or_default(),
        };
        let finding = match &*response {
            _ if !is_ours => &Finding::Released,
            Some(response) => &response.finding,
            None => &Finding::Unread,
        };
        let mut events = response.iter().flat_map(|it| &it.events);
        let is_stalled = events.any(|it| it.reason == EventReason::WaitingForCloud);
        let may_renew = entry.may_renew(record, now);
        let (state, wanted) = entry.judge(record, finding, is_stalled, may_renew, now);

        let before = std::mem::replace(&mut entry.state, state);
        let since = (wanted.as_ref()).map(|it| it.since.unwrap_or_else(Timestamp::now));
        if before != state || since.is_some() {
            (self.tally).update(service, before, state, since);
        }
        if let Some((response, written)) = response.as_mut().zip(record.write_failure.as_ref()) {
            response.edits.retain(|edit| match &edit.patch {
                ServicePatch::WriteFailed(Some(it)) => may_renew && differ(written, &it.message),
                _ => true,
            });
        }
        if wanted.as_ref() != record.not_ready.as_deref() {
            let why = match wanted {
                Some(_) => "records why it is stuck",
                None => "it is not stuck any more",
            };
            let response = response.get_or_insert_default();
            (response.edits).push(Edit::new(ServicePatch::NotReady(wanted), why));
            response.is_complete = false;
        }
        entry.troubled.is_some() || !may_renew
    }

    /// Forgets the Services that have gone.
    pub(super) fn retain(&mut self, is_present: impl Fn(&str) -> bool) {
        for (uid, entry) in self.entries.extract_if(|uid, _| !is_present(uid)) {
            self.tally.remove(&uid, entry.state);
        }
    }
}

impl Entry {
    /// Whether the conditions have stood long enough to be worded anew.
    fn may_renew(&mut self, record: &ServiceRecord, now: Instant) -> bool {
        let not_ready = record.not_ready.as_ref().map(|it| it.message.clone());
        let messages = [not_ready, record.write_failure.clone()];
        if self.messages.as_ref().is_none_or(|it| it.0 != messages) {
            self.messages = (messages != [None, None]).then_some((messages, now));
        }
        (self.messages.as_ref()).is_none_or(|(_, seen)| now >= *seen + RENEWAL)
    }

    /// The Service's state, and the condition that it should have.
    fn judge(
        &mut self,
        record: &ServiceRecord,
        finding: &Finding,
        is_stalled: bool,
        may_renew: bool,
        now: Instant,
    ) -> (Option<ServiceState>, Option<NotReady>) {
        use ServiceState::{Exposed, Failing, Pending, Progressing, Refused, Served};

        let is_in_use = record.wants_balancer() && !record.service.ingress.is_empty();
        // A blip in the cloud must not cost two writes for each Service that is in use.
        let grace = if is_in_use { STUCK_AFTER } else { Duration::ZERO };
        let may_be_pending = !is_in_use || is_stalled;
        let (calm, trouble) = match finding {
            Finding::Served | Finding::Released => {
                self.troubled = None;
                return ((*finding == Finding::Served).then_some(Served), None);
            }
            Finding::Unread if !may_be_pending => (Served, None),
            Finding::Waiting(_) if !may_be_pending => (Progressing, None),
            Finding::Unread => (Progressing, Some((Pending, FIRST_READ, PENDING_AFTER))),
            Finding::Waiting(what) => (Progressing, Some((Pending, &**what, PENDING_AFTER))),
            Finding::Unassigned(why) => (Served, Some((Refused, &**why, grace))),
            Finding::Unreadable(why) => (Served, Some((Failing, &**why, grace))),
            Finding::Refused(why) => (Served, Some((Refused, &**why, Duration::ZERO))),
            Finding::WriteFailed(why) => (Served, Some((Failing, &**why, Duration::ZERO))),
            Finding::Exposed(why) => (Served, Some((Exposed, &**why, Duration::ZERO))),
        };
        self.troubled = trouble.and(self.troubled.or(Some(now)));
        let has_lasted = |patience| self.troubled.is_some_and(|since| now >= since + patience);
        let written = record.not_ready.as_deref();
        let keep = || (Some(written.map_or(calm, |it| it.state)), written.cloned());
        let Some((state, why, _)) = trouble.filter(|(.., patience)| has_lasted(*patience)) else {
            return keep();
        };
        let message = &why[..why.floor_char_boundary(LONGEST_MESSAGE)];
        let is_our_own_text = matches!(finding, Finding::Refused(_) | Finding::Exposed(_));
        let is_news = written.is_none_or(|written| match (written.state, state) {
            // A cloud that can't be read may still be open.
            (Exposed, _) if matches!(finding, Finding::Unreadable(_) | Finding::Unread) => false,
            // The wait between two tries says less than their failure.
            (Failing, Pending) => may_renew && is_stalled,
            (Pending, Pending) => may_renew && is_stalled && differ(&written.message, message),
            (before, _) => {
                before != state
                    || is_our_own_text
                    || may_renew && differ(&written.message, message)
            }
        });
        let condition = || NotReady {
            state,
            message: message.into(),
            since: written.and_then(|it| it.since),
        };
        match is_news {
            true => (Some(state), Some(condition())),
            false => keep(),
        }
    }
}

/// Whether two messages differ in more than their request IDs, times and counts.
fn differ(one: &str, other: &str) -> bool {
    !gist(one).eq(gist(other))
}

/// The words of `message` that have no digit, and its HTTP statuses.
pub(crate) fn gist(message: &str) -> impl Iterator<Item = &str> {
    let is_status = |word: &str| matches!(word.parse::<u16>(), Ok(400..600));
    let words = message.split(|c: char| !c.is_alphanumeric() && !"-_".contains(c));
    words.filter(move |word| is_status(word) || !word.contains(|c: char| c.is_ascii_digit()))
}

#[cfg(test)]
mod tests;
