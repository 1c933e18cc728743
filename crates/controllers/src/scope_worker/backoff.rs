//! What a scope's worker remembers between plans: whom to leave out, and until when.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use kubemoor_model::{Action, Change, CheckedStep, CloudError, ErrorClass, Lane, Subject};
use tokio::time::Instant;

use super::{in_flight::Busy, retry_delay};

/// So many conflicts in a row are retried promptly and without an error.
const QUIET_CONFLICTS: u32 = 5;
const CONFLICT_PAUSE: Duration = Duration::from_millis(100);
/// A write may fail to show this often before that is put down to more than stale reads.
const QUIET_NO_SHOWS: u32 = 2;
/// After so many rejections in a row, the fault is taken to lie with no one subject.
const LONGEST_SEARCH: u32 = 16;

/// What a plan wants for each subject, when none is deferred.
type Wanted = Arc<BTreeMap<Subject, Vec<Change>>>;

/// A step that was sent, and the plan that it came from.
pub(super) struct Sent {
    pub(super) changes: Vec<Change>,
    pub(super) lane: Lane,
    wanted: Wanted,
}

/// How a step ended.
pub(super) enum Ending {
    Applied,
    /// The scope has no room.
    Full(CloudError),
    Failed(CloudError),
}

/// The last try at what a subject still wants.
struct Attempt {
    wanted: Vec<Change>,
    count: u32,
    next: Instant,
    error_text: Option<String>,
    lacks_room: bool,
}

#[derive(Default)]
pub(super) struct Backoff {
    wanted: Wanted,
    attempts: BTreeMap<Subject, Attempt>,
    /// Halves of rejected steps that await their turn, the next one last.
    set_aside: Vec<Vec<Subject>>,
    /// The lane of the step that was halved last.
    search_lane: Option<Lane>,
    rejections: u32,
}

impl Backoff {
    /// Takes in all that a plan wants. A subject that now wants something else starts afresh.
    pub(super) fn review<'a>(&mut self, changes: impl Iterator<Item = &'a Change>) {
        let mut wanted = BTreeMap::<_, Vec<_>>::new();
        for change in changes {
            wanted
                .entry(change.subject.clone())
                .or_default()
                .push(change.clone());
        }
        self.wanted = Arc::new(wanted);
        self.attempts
            .retain(|subject, attempt| self.wanted.get(subject) == Some(&attempt.wanted));
    }

    /// Notes that `step`, of the newest plan, is about to be sent.
    pub(super) fn sending(&self, step: &CheckedStep) -> Sent {
        Sent {
            changes: step.changes.clone(),
            lane: step.lane.clone(),
            wanted: self.wanted.clone(),
        }
    }

    /// The subjects that the next write must leave out.
    pub(super) fn deferred(&self, now: Instant) -> BTreeSet<Subject> {
        let backing_off = self
            .attempts
            .iter()
            .filter(|(_, attempt)| now < attempt.next);
        (backing_off.map(|(subject, _)| subject))
            .chain(self.set_aside.iter().flatten())
            .cloned()
            .collect()
    }

    /// When the first subject that backs off at `now` is due.
    pub(super) fn next_due(&self, now: Instant) -> Option<Instant> {
        let times = self.attempts.values().map(|attempt| attempt.next);
        times.filter(|next| now < *next).min()
    }

    /// Why each failing subject fails.
    pub(super) fn last_errors(&self) -> BTreeMap<Subject, String> {
        (self.attempts.iter())
            .filter_map(|(subject, attempt)| Some((subject.clone(), attempt.error_text.clone()?)))
            .collect()
    }

    /// Lets the half that was set aside last take its turn, once the other half's step has ended.
    /// Says whether there was one.
    pub(super) fn resume(&mut self, busy: &Busy) -> bool {
        if (self.search_lane.as_ref()).is_some_and(|lane| busy.holds_up(lane)) {
            return false;
        }
        let resumed = self.set_aside.pop().is_some();
        if !resumed {
            self.rejections = 0;
        }
        resumed
    }

    /// Takes in how steps ended.
    pub(super) fn record(&mut self, steps: Vec<(Arc<Sent>, Ending)>, busy: &Busy, now: Instant) {
        let mut may_resume = !steps.is_empty();
        for (sent, ending) in steps {
            // The newest plan may have been made while the step was in flight.
            self.wanted = sent.wanted.clone();
            let changes = &sent.changes;
            let subjects: BTreeSet<_> = changes.iter().map(|c| c.subject.clone()).collect();
            let subjects = Vec::from_iter(subjects);
            match &ending {
                Ending::Applied => self.note_success(changes),
                Ending::Failed(error) if error.class != ErrorClass::Invalid => {}
                _ if subjects.len() > 1 && self.rejections < LONGEST_SEARCH => {
                    self.rejections += 1;
                    self.halve(subjects);
                    (may_resume, self.search_lane) = (false, Some(sent.lane.clone()));
                    continue;
                }
                _ => self.end_search(&subjects, &ending, now),
            }
            self.back_off(subjects, &ending, now);
        }
        if may_resume {
            self.resume(busy);
        }
    }

    fn note_success(&mut self, changes: &[Change]) {
        self.rejections = 0;
        if changes.iter().any(|change| change.action == Action::Delete) {
            self.attempts.retain(|_, attempt| !attempt.lacks_room);
        }
    }

    /// Spares those set aside a try of their own, where it could only end as that of `rejected`.
    fn end_search(&mut self, rejected: &[Subject], ending: &Ending, now: Instant) {
        self.rejections += 1;
        let full = matches!(ending, Ending::Full(_)) && rejected.iter().all(|s| self.only_adds(s));
        if full || self.rejections > LONGEST_SEARCH {
            let rest = std::mem::take(&mut self.set_aside).concat();
            self.back_off(rest, ending, now);
        }
    }

    /// Sets aside the part of `subjects` that is more likely at fault.
    fn halve(&mut self, mut subjects: Vec<Subject>) {
        // Shuffled, so that a search that is cut short doesn't always miss the same subjects.
        fastrand::shuffle(&mut subjects);
        let suspicion = |s: &Subject| (self.only_adds(s), self.attempts.contains_key(s));
        subjects.sort_by_cached_key(suspicion);
        let least = subjects.first().map(suspicion);
        let boundary = subjects.iter().position(|s| Some(suspicion(s)) != least);
        let rest = subjects.split_off(boundary.unwrap_or(subjects.len() / 2));
        self.set_aside.push(rest);
    }

    fn only_adds(&self, subject: &Subject) -> bool {
        let mut changes = self.wanted.get(subject).into_iter().flatten();
        changes.all(|change| change.action == Action::Create)
    }

    /// Success is recorded too: if the next plan wants the same again, the read was stale or the
    /// write has no effect, and either way it must not be repeated at once.
    fn back_off(&mut self, subjects: Vec<Subject>, ending: &Ending, now: Instant) {
        for subject in subjects {
            let count = self.attempts.get(&subject).map_or(0, |last| last.count) + 1;
            let (pause, error_text) = match ending {
                Ending::Applied => {
                    let error_text = "the cloud accepts the write, but does not show its effect";
                    let error_text = (count > QUIET_NO_SHOWS).then(|| error_text.to_owned());
                    (retry_delay(count), error_text)
                }
                Ending::Failed(e)
                    if e.class == ErrorClass::Conflict && count <= QUIET_CONFLICTS =>
                {
                    (CONFLICT_PAUSE * (count - 1), None)
                }
                Ending::Failed(error) | Ending::Full(error) => {
                    (retry_delay(count), Some(error.to_string()))
                }
            };
            let attempt = Attempt {
                wanted: self.wanted.get(&subject).cloned().unwrap_or_default(),
                count,
                next: now + pause,
                error_text,
                lacks_room: matches!(ending, Ending::Full(_)),
            };
            self.attempts.insert(subject, attempt);
        }
    }
}
