//! Whether a Service is stuck, and why. Its condition and its metrics both come from this.
//!
//! A Service that is served in good time never gets the condition, and so costs no write.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use kubemoor_model::{EventReason, STUCK_AFTER};
use tokio::time::Instant;

use super::{
    edit::ServicePatch,
    message::{differ, for_condition},
    record::{NotReady, ServiceRecord, ServiceState},
    status::Response,
};
use crate::{cluster::Edit, metrics::ServiceTally, waits::FIRST_READ};

/// A Service that has waited this long is pending. A healthy cloud is quicker.
pub(crate) const PENDING_AFTER: Duration = Duration::from_secs(120);
/// A cloud may word one failure in ever new ways, so its condition is renewed only so often.
const RENEWAL: Duration = Duration::from_secs(30);
/// The longest pause before a condition that someone else removes is added again.
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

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
    /// It is open wider than it asks, and writes that should end that are under way.
    Narrowing(String),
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
    /// Its present trouble, which may yet pass by itself, and since when.
    troubled: Option<(ServiceState, Instant)>,
    /// When its condition was last added in this trouble, and the pause before it may be again.
    added: Option<(Instant, Duration)>,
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
        if !is_ours {
            self.forget(&service.uid);
            let stale = [
                (record.not_ready.as_ref()).map(|_| ServicePatch::NotReady(None)),
                (record.write_failure.as_ref()).map(|_| ServicePatch::WriteFailed(None)),
            ];
            for patch in stale.into_iter().flatten() {
                let edit = Edit::new(patch, "it is not kubemoor's to serve any more");
                response.get_or_insert_default().edits.push(edit);
            }
            return false;
        }
        let entry = match self.entries.get_mut(&service.uid) {
            Some(entry) => entry,
            None => self.entries.entry(service.uid.clone()).or_default(),
        };
        let finding = response.as_ref().map_or(&Finding::Unread, |it| &it.finding);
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
        let is_due = match (&wanted, record.not_ready.as_deref()) {
            (Some(_), None) => entry.may_add(now),
            (wanted, written) => wanted.as_ref() != written,
        };
        if is_due {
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

    /// Forgets a Service that has gone, or is not ours.
    pub(super) fn forget(&mut self, uid: &str) {
        if let Some(entry) = self.entries.remove(uid) {
            self.tally.remove(uid, entry.state);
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

    /// Whether an absent condition may be added now. The pauses grow, so that nobody who keeps
    /// removing it starts a fight.
    fn may_add(&mut self, now: Instant) -> bool {
        let pause = match self.added {
            None => Duration::from_secs(1),
            Some((at, pause)) if now < at + pause => return false,
            Some((_, pause)) => (pause * 2).min(LONGEST_PAUSE),
        };
        self.added = Some((now, pause));
        true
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
        let grace = if is_in_use {
            STUCK_AFTER
        } else {
            Duration::ZERO
        };
        let may_be_pending = !is_in_use || is_stalled;
        let (calm, trouble) = match finding {
            Finding::Served | Finding::Released => {
                (self.troubled, self.added) = (None, None);
                return ((*finding == Finding::Served).then_some(Served), None);
            }
            Finding::Unread if !may_be_pending => (Served, None),
            Finding::Waiting(_) if !may_be_pending => (Progressing, None),
            Finding::Unread => (Progressing, Some((Pending, FIRST_READ, PENDING_AFTER))),
            Finding::Waiting(what) => (Progressing, Some((Pending, &**what, PENDING_AFTER))),
            Finding::Narrowing(how) => (Progressing, Some((Exposed, &**how, PENDING_AFTER))),
            Finding::Unassigned(why) => (Served, Some((Refused, &**why, grace))),
            Finding::Unreadable(why) => (Served, Some((Failing, &**why, grace))),
            Finding::Refused(why) => (Served, Some((Refused, &**why, Duration::ZERO))),
            Finding::WriteFailed(why) => (Served, Some((Failing, &**why, Duration::ZERO))),
            Finding::Exposed(why) => (Served, Some((Exposed, &**why, Duration::ZERO))),
        };
        let known = |state| self.troubled.filter(|(before, _)| *before == state);
        self.troubled = trouble.map(|(state, ..)| known(state).unwrap_or((state, now)));
        let has_lasted = |patience| self.troubled.is_some_and(|(_, at)| now >= at + patience);
        let written = record.not_ready.as_deref();
        let keep = || (Some(written.map_or(calm, |it| it.state)), written.cloned());
        let Some((state, why, _)) = trouble.filter(|(.., patience)| has_lasted(*patience)) else {
            return keep();
        };
        let message = for_condition(why, &record.service.namespace);
        // A refusal follows an edit, whose author is waiting to see its effect.
        let is_urgent = matches!(finding, Finding::Refused(_) | Finding::Exposed(_));
        let is_news = written.is_none_or(|written| match (written.state, state) {
            // A cloud that can't be read may still be open.
            (Exposed, _) if !is_urgent && !matches!(finding, Finding::WriteFailed(_)) => false,
            // The wait between two tries says less than their failure.
            (Failing, Pending) => may_renew && is_stalled,
            (Pending, Pending) => may_renew && is_stalled && differ(&written.message, &message),
            (before, _) if before != state || differ(&written.message, &message) => {
                is_urgent || may_renew
            }
            // Only numbers differ, which in a cloud's error are no news.
            _ => may_renew && is_urgent && record.write_failure.is_none(),
        });
        let condition = || NotReady {
            state,
            message,
            since: written.and_then(|it| it.since),
        };
        match is_news {
            true => (Some(state), Some(condition())),
            false => keep(),
        }
    }
}

#[cfg(test)]
mod tests;
