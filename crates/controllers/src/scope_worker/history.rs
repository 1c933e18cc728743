//! What has become of one subject's writes: when each may be sent again, and when it is given up.

use std::{
    collections::{HashMap, HashSet},
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use kubemoor_model::{Action, Change, CloudError, ErrorClass, Part, STUCK_AFTER};
use tokio::time::Instant;

use super::{FIRST_RETRY, retry_delay};

/// The pauses before a write that was accepted, and doesn't show, is sent again. They outlast any
/// lag of reads, so after the last one it is given up.
const NO_SHOW_PAUSES: [Duration; 3] = [
    Duration::from_secs(4),
    Duration::from_secs(15),
    Duration::from_secs(60),
];
/// So many conflicts in a row are retried promptly.
const PROMPT_CONFLICTS: u32 = 5;
const CONFLICT_PAUSE: Duration = Duration::from_millis(100);
/// How long a write is remembered once it is no longer wanted, unless its subject has settled.
const MEMORY: Duration = Duration::from_secs(120);
/// A resource that was deleted and made again counts as right once a read this much later agrees.
const PROBATION: Duration = Duration::from_secs(15);

/// A change, as far as it tells one write from another.
#[derive(Clone)]
pub(super) struct Want {
    pub(super) action: Action,
    pub(super) part: Part,
    resource: String,
    /// A hash of what it sets or removes. What it replaces may differ at every read.
    pub(super) digest: u64,
    /// See [`Source::version`](super::Source::version).
    version: u64,
}

impl Want {
    pub(super) fn of(change: &Change, part: Part, version: u64) -> Self {
        let mut hasher = DefaultHasher::new();
        (change.action, &change.resource).hash(&mut hasher);
        (change.differences.iter())
            .for_each(|it| (&it.field, it.to.as_ref().ok_or(&it.from)).hash(&mut hasher));
        Self {
            action: change.action,
            part,
            resource: change.resource.clone(),
            digest: hasher.finish(),
            version,
        }
    }

    /// A Node's wish to be among a Service's backends.
    pub(super) fn to_join(version: u64) -> Self {
        Self {
            action: Action::Create,
            part: Part::Backends,
            resource: String::new(),
            digest: 0,
            version,
        }
    }

    pub(super) fn target(&self) -> Target {
        (self.action, self.part, self.resource.clone())
    }
}

/// What a failure is held against, since the next try may differ in its particulars.
type Target = (Action, Part, String);

/// A change that the cloud has accepted.
struct Applied {
    want: Want,
    count: usize,
    first: Instant,
    last: Instant,
    next: Instant,
    /// The newest plan wants it again.
    is_wanted: bool,
    /// Some plan since the last write has not wanted it.
    has_shown: bool,
    /// It deleted a resource that we then made again.
    was_undone: bool,
}

/// The failures in a row of the writes to one [`Target`].
struct Failed {
    version: u64,
    count: u32,
    since: Instant,
    next: Instant,
    error: CloudError,
    lacks_room: bool,
    is_wanted: bool,
}

#[derive(Default)]
pub(super) struct History {
    /// By digest.
    applied: HashMap<u64, Applied>,
    failed: HashMap<Target, Failed>,
    /// The resources whose deletion is wanted again, though we have since made them ourselves.
    circles: HashSet<String>,
}

impl History {
    /// Takes in all that the newest plan wants of the subject. Returns whether anything is left to
    /// remember.
    pub(super) fn review(&mut self, wants: &[Want], is_settled: bool, now: Instant) -> bool {
        let memory = if is_settled && wants.is_empty() {
            Duration::ZERO
        } else {
            MEMORY
        };
        let remade = self.applied.values().filter(|it| it.was_undone);
        let is_on_probation = remade.map(|it| it.last + PROBATION).any(|end| now < end);
        let by_digest: HashMap<_, _> = wants.iter().map(|want| (want.digest, want)).collect();
        self.applied.retain(|digest, it| {
            let want = by_digest.get(digest);
            it.is_wanted = want.is_some();
            it.has_shown |= want.is_none();
            want.map_or(is_on_probation || now < it.last + memory, |want| {
                want.version == it.want.version
            })
        });
        let again = self
            .applied
            .values()
            .filter(|it| it.was_undone && it.is_wanted);
        self.circles = again.map(|it| it.want.resource.clone()).collect();
        let by_target: HashMap<_, _> = wants.iter().map(|want| (want.target(), want)).collect();
        self.failed.retain(|target, it| {
            let want = by_target.get(target);
            it.is_wanted = want.is_some();
            // A new spec gets a try at once, but a subject that stays stuck is still reported.
            if let Some(want) = want.filter(|want| want.version != it.version) {
                (it.version, it.count, it.next) = (want.version, 0, now);
            }
            it.is_wanted || !memory.is_zero() && now < it.next + memory
        });
        !self.applied.is_empty() || !self.failed.is_empty()
    }

    pub(super) fn is_due(&self, want: &Want, now: Instant) -> bool {
        let applied = self.applied.get(&want.digest);
        applied.is_none_or(|it| it.next <= now && !self.has_given_up(it))
            && (self.failed.get(&want.target())).is_none_or(|it| it.next <= now)
    }

    /// Whether `want` is given up, and leaves behind a resource that works without it.
    pub(super) fn forgoes(&self, want: &Want) -> bool {
        let can_do_without =
            want.action == Action::Update || want.part == Part::Upkeep || !self.circles.is_empty();
        let applied = self.applied.get(&want.digest);
        want.part != Part::Access
            && can_do_without
            && applied.is_some_and(|it| self.has_given_up(it))
    }

    /// How often in a row `want` has failed.
    pub(super) fn failures(&self, want: &Want) -> u32 {
        self.failed.get(&want.target()).map_or(0, |it| it.count)
    }

    pub(super) fn has_failed(&self) -> bool {
        !self.failed.is_empty()
    }

    /// Why the subject doesn't get what it wants, if that is more than an ordinary wait.
    pub(super) fn error(&self, now: Instant) -> Option<String> {
        let failed = self.failed.iter().filter(|(_, it)| it.is_wanted);
        let lasting = failed.filter(|(_, it)| !it.error.is_ordinary_wait(now - it.since));
        if let Some((_, it)) = lasting.min_by_key(|((.., resource), it)| (it.since, resource)) {
            return Some(it.error.to_string());
        }
        let is_stuck = |it: &&Applied| {
            it.is_wanted && (it.count > 1 || it.was_undone) && it.first + STUCK_AFTER <= now
        };
        let stuck = self.applied.values().filter(is_stuck);
        let it = stuck.min_by_key(|it| (!it.was_undone, it.first, it.want.digest))?;
        let resource = &it.want.resource;
        Some(match (it.was_undone, self.has_given_up(it)) {
            (true, _) => format!(
                "{resource} was made anew and still reads back otherwise than it was written, so it is left as it is"
            ),
            (false, true) => format!(
                "the cloud accepts the write to {resource}, but does not show its effect, so it is not sent again"
            ),
            (false, false) => {
                format!("the cloud accepts the write to {resource}, but does not show its effect")
            }
        })
    }

    /// When the scope should next be read for the subject's sake.
    pub(super) fn next_read(&self, now: Instant) -> Option<Instant> {
        let mut times = Vec::new();
        for it in self.failed.values().filter(|it| it.is_wanted) {
            times.extend([it.next, it.since + STUCK_AFTER]);
        }
        for it in self.applied.values() {
            times.extend(it.was_undone.then(|| it.last + PROBATION));
            times.extend(it.is_wanted.then(|| it.first + STUCK_AFTER));
            if it.is_wanted && !self.has_given_up(it) {
                // A lagging read soon catches up, so it is repeated well before the write is.
                times.extend([it.next, now + FIRST_RETRY.max((now - it.last) / 2)]);
            }
        }
        times.into_iter().filter(|time| *time > now).min()
    }

    /// If a later plan wants the same again, the read lags or the write has no effect.
    pub(super) fn note_applied(&mut self, want: &Want, now: Instant) {
        self.failed.remove(&want.target());
        for it in self
            .applied
            .values_mut()
            .filter(|_| want.action == Action::Create)
        {
            let old = &it.want;
            it.was_undone |= (old.action, old.version) == (Action::Delete, want.version)
                && old.resource == want.resource
                && old.part == Part::Rest;
        }
        let earlier = self
            .applied
            .get(&want.digest)
            .filter(|it| it.want.version == want.version);
        let (count, first) = earlier.map_or((0, now), |it| (it.count, it.first));
        let applied = Applied {
            want: want.clone(),
            count: count + 1,
            first,
            last: now,
            next: now + NO_SHOW_PAUSES.get(count).copied().unwrap_or_default(),
            is_wanted: false,
            has_shown: false,
            was_undone: false,
        };
        self.applied.insert(want.digest, applied);
    }

    /// A failure that lasts is tried ever more seldom, down to once in `longest_pause`.
    pub(super) fn note_failed(
        &mut self,
        want: &Want,
        (error, lacks_room): (&CloudError, bool),
        longest_pause: Duration,
        now: Instant,
    ) {
        let earlier = self.failed.get(&want.target());
        let (count, since) = earlier.map_or((0, now), |it| (it.count, it.since));
        let pause = match error.class {
            ErrorClass::Conflict if count < PROMPT_CONFLICTS => CONFLICT_PAUSE * count,
            _ if count == 0 => FIRST_RETRY,
            _ => retry_delay(count + 1)
                .max((now - since) / 4)
                .min(longest_pause),
        };
        // What was made for this try and then released is no circle. It is made again for the next.
        for it in self.applied.values_mut().filter(|it| it.has_shown) {
            (it.count, it.first) = (0, now);
            if (it.want.action, it.want.part) == (Action::Create, Part::Rest) {
                it.next = now + pause;
            }
        }
        let failed = Failed {
            version: want.version,
            count: count + 1,
            since,
            next: now + pause,
            error: error.clone(),
            lacks_room,
            is_wanted: true,
        };
        self.failed.insert(want.target(), failed);
    }

    /// Makes whatever failed for lack of room due.
    pub(super) fn note_room(&mut self, now: Instant) {
        let waiting = self.failed.values_mut().filter(|it| it.lacks_room);
        waiting.for_each(|it| it.next = now);
    }

    /// The other writes of a circle only serve its deletion, so they end with it.
    fn has_given_up(&self, applied: &Applied) -> bool {
        let is_in_circle = !self.circles.is_empty() && applied.want.part >= Part::Rest;
        is_in_circle || applied.count > NO_SHOW_PAUSES.len()
    }
}

#[cfg(test)]
mod tests;
