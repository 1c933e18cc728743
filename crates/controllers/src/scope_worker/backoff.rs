//! What a scope's worker remembers between plans: whom to leave out, and until when.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use kubemoor_model::{
    Action, Change, CheckedStep, CloudError, ErrorClass, Lane, Part, Setbacks, Subject,
};
use tokio::time::Instant;

use super::{
    history::{History, Want},
    in_flight::Busy,
};

/// After so many rejections in a row, the fault is taken to lie with no one subject.
const LONGEST_SEARCH: u32 = 16;
/// A failure that may well be everybody's is searched for only at one in so many tries.
const SEARCH_PERIOD: u32 = 4;

/// See [`Source::version`](super::Source::version).
pub(super) type Versions<'a> = &'a dyn Fn(&Subject, Part) -> u64;

/// What a plan wants for one subject, when none is deferred.
#[derive(Default)]
struct Wanted {
    all: Vec<Want>,
    /// The first stage in which it wants more than upkeep, and how many of `all` come up to there.
    first_stage: usize,
    ready: usize,
}

/// A step that was sent.
pub(super) struct Sent {
    pub(super) changes: Vec<Change>,
    pub(super) lane: Lane,
    /// One for each change.
    wants: Vec<Want>,
    joining: Vec<(Arc<str>, u64)>,
}

/// How a step ended.
pub(super) enum Ending {
    Applied,
    /// The scope has no room.
    Full(CloudError),
    Failed(CloudError),
}

impl Ending {
    /// Whether the cloud may differ from the last full read. A conflict is usual where Services
    /// share backends, and the next read shows its cause.
    pub(super) fn casts_doubt(&self) -> bool {
        match self {
            Self::Applied => false,
            Self::Full(error) | Self::Failed(error) => error.class != ErrorClass::Conflict,
        }
    }
}

pub(super) struct Backoff {
    longest_pause: Duration,
    wanted: BTreeMap<Subject, Wanted>,
    histories: BTreeMap<Subject, History>,
    /// What the newest plan was told to work around.
    pub(super) setbacks: Setbacks,
    /// Halves of rejected steps that await their turn, the next one last.
    set_aside: Vec<Vec<Subject>>,
    /// The lane of the step that was halved last.
    search_lane: Option<Lane>,
    rejections: u32,
}

fn node(name: &str) -> Subject {
    Subject::Node(name.to_owned())
}

fn want_of(change: &Change, step: &CheckedStep, versions: Versions) -> Want {
    let part = step.lane.part();
    Want::of(change, part, versions(&change.subject, part))
}

impl Backoff {
    /// A write that keeps failing is still tried once in `longest_pause`.
    pub(super) fn new(longest_pause: Duration) -> Self {
        Self {
            longest_pause,
            wanted: BTreeMap::new(),
            histories: BTreeMap::new(),
            setbacks: Setbacks::default(),
            set_aside: Vec::new(),
            search_lane: None,
            rejections: 0,
        }
    }

    /// Takes in all that a plan wants. Returns whether that changes the setbacks.
    pub(super) fn review(
        &mut self,
        stages: &[Vec<CheckedStep>],
        is_settled: impl Fn(&Subject) -> bool,
        versions: Versions,
        now: Instant,
    ) -> bool {
        let wanted = self.wanted_by(stages, versions);
        let is_searching = !self.set_aside.is_empty();
        for (subject, wants) in wanted.iter().filter(|_| is_searching) {
            // A new limit on sources must not wait for the search for another subject's fault.
            let before = self.wanted.get(subject).map_or(&[][..], |it| &it.all);
            let is_new = |want: &Want| before.iter().all(|old| old.digest != want.digest);
            if wants
                .all
                .iter()
                .any(|it| it.part == Part::Access && is_new(it))
            {
                self.set_aside
                    .iter_mut()
                    .for_each(|half| half.retain(|it| it != subject));
            }
        }
        self.histories.retain(|subject, history| {
            let wants = wanted.get(subject).map_or(&[][..], |it| &it.all);
            history.review(wants, is_settled(subject), now)
        });
        self.wanted = wanted;

        let mut setbacks = Setbacks::default();
        for (subject, history) in &self.histories {
            (setbacks.failures).extend(history.error(now).map(|error| (subject.clone(), error)));
        }
        for step in stages.iter().flatten() {
            let is_forgone = |change: &&Change| {
                let history = self.histories.get(&change.subject);
                history.is_some_and(|it| it.forgoes(&want_of(change, step, versions)))
            };
            (setbacks.forgone).extend(step.changes.iter().filter(is_forgone).cloned());
        }
        std::mem::replace(&mut self.setbacks, setbacks) != self.setbacks
    }

    fn wanted_by(
        &self,
        stages: &[Vec<CheckedStep>],
        versions: Versions,
    ) -> BTreeMap<Subject, Wanted> {
        // Joining Nodes grow with Services times Nodes, and matter only once a write has failed.
        let has_trouble =
            !self.set_aside.is_empty() || self.histories.values().any(History::has_failed);
        let mut wanted = BTreeMap::<_, Wanted>::new();
        for (stage, steps) in stages.iter().enumerate() {
            let mut add = |subject: Subject, want| {
                let it = wanted.entry(subject).or_insert(Wanted {
                    first_stage: stage,
                    ..Wanted::default()
                });
                if it.all.iter().all(|it| it.part == Part::Upkeep) {
                    it.first_stage = stage;
                }
                it.ready += usize::from(it.first_stage == stage);
                it.all.push(want);
            };
            for step in steps {
                for change in &step.changes {
                    add(change.subject.clone(), want_of(change, step, versions));
                }
                for node in step
                    .joining
                    .iter()
                    .filter(|_| has_trouble)
                    .map(|name| node(name))
                {
                    let want = Want::to_join(versions(&node, Part::Backends));
                    add(node, want);
                }
            }
        }
        wanted
    }

    /// Whether the newest plan has no change for any subject.
    pub(super) fn wants_nothing(&self) -> bool {
        self.wanted.is_empty()
    }

    /// Whether `step` does anything that isn't backing off or given up.
    pub(super) fn is_due(&self, step: &CheckedStep, versions: Versions, now: Instant) -> bool {
        let is_due = |change: &Change| {
            let history = self.histories.get(&change.subject);
            history.is_none_or(|it| it.is_due(&want_of(change, step, versions), now))
        };
        step.changes.is_empty() || step.changes.iter().any(is_due)
    }

    /// Notes that `step`, of the newest plan, is about to be sent.
    pub(super) fn sending(step: &CheckedStep, versions: Versions) -> Sent {
        let versioned = |name: &Arc<str>| (name.clone(), versions(&node(name), Part::Backends));
        Sent {
            changes: step.changes.clone(),
            lane: step.lane.clone(),
            wants: Vec::from_iter(step.changes.iter().map(|it| want_of(it, step, versions))),
            joining: step.joining.iter().map(versioned).collect(),
        }
    }

    /// The subjects that the next write must leave out.
    pub(super) fn deferred(&self, now: Instant) -> BTreeSet<Subject> {
        let backing_off = self.histories.iter().filter(|(subject, history)| {
            let is_due = |it: &Wanted| {
                it.all[..it.ready]
                    .iter()
                    .any(|want| history.is_due(want, now))
            };
            self.wanted.get(subject).is_some_and(|it| !is_due(it))
        });
        (backing_off.map(|(subject, _)| subject))
            .chain(self.set_aside.iter().flatten())
            .cloned()
            .collect()
    }

    /// When the scope should next be read for the sake of a subject that backs off at `now`.
    pub(super) fn next_due(&self, now: Instant) -> Option<Instant> {
        self.histories
            .values()
            .filter_map(|it| it.next_read(now))
            .min()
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
        let (mut may_resume, mut has_room) = (!steps.is_empty(), false);
        // Steps that end together are one try of a search, however many name the same subjects.
        let (mut rejections, mut halved) = (self.rejections + 1, BTreeSet::new());
        for (sent, ending) in steps {
            let failure = match &ending {
                Ending::Applied => {
                    self.note_success(&sent, now);
                    has_room |= sent.wants.iter().any(|it| it.action == Action::Delete);
                    (self.rejections, rejections) = (0, 1);
                    continue;
                }
                Ending::Failed(error) => (error, false),
                Ending::Full(error) => (error, true),
            };
            let mut blamed = sent.blamed(failure.0);
            let subjects = BTreeSet::from_iter(blamed.iter().map(|(subject, _)| subject.clone()));
            if self.calls_for_search(&blamed, failure.0) {
                self.rejections = rejections;
                if subjects.len() > 1 && rejections <= LONGEST_SEARCH {
                    if halved.is_disjoint(&subjects) {
                        halved.extend(subjects.iter().cloned());
                        self.halve(Vec::from_iter(subjects));
                    }
                    (may_resume, self.search_lane) = (false, Some(sent.lane.clone()));
                    continue;
                }
                let is_full = failure.1 && subjects.iter().all(|it| self.only_adds(it));
                if is_full || self.rejections > LONGEST_SEARCH {
                    blamed.extend(self.end_search());
                }
            }
            for (subject, want) in blamed {
                let history = self.histories.entry(subject).or_default();
                history.note_failed(&want, failure, self.longest_pause, now);
            }
        }
        if has_room {
            self.histories.values_mut().for_each(|it| it.note_room(now));
        }
        if may_resume {
            self.resume(busy);
        }
    }

    fn note_success(&mut self, sent: &Sent, now: Instant) {
        let mut done = Vec::from_iter(sent.changes.iter().zip(&sent.wants));
        let mut seen = HashSet::new();
        done.retain(|&(change, want)| seen.insert((&change.subject, want.digest)));
        for (change, want) in done {
            (self.histories.entry(change.subject.clone()).or_default()).note_applied(want, now);
        }
    }

    /// Whether `error` may be the fault of one subject. A refusal is searched for at once, and what
    /// should pass by itself only once it has lasted.
    fn calls_for_search(&self, blamed: &[(Subject, Want)], error: &CloudError) -> bool {
        let failures = |(subject, want): &(Subject, Want)| {
            self.histories
                .get(subject)
                .map_or(0, |it| it.failures(want))
        };
        let turn = blamed.iter().map(failures).min().unwrap_or_default() % SEARCH_PERIOD;
        match error.class {
            ErrorClass::Invalid => true,
            ErrorClass::Throttled => false,
            ErrorClass::Denied => turn == 0,
            _ => turn == SEARCH_PERIOD - 1,
        }
    }

    /// Spares those set aside a try of their own, where it could only end as the last one did.
    fn end_search(&mut self) -> Vec<(Subject, Want)> {
        let rest = std::mem::take(&mut self.set_aside).concat();
        let ready = |subject: &Subject| {
            let wants = self
                .wanted
                .get(subject)
                .map_or(&[][..], |it| &it.all[..it.ready]);
            Vec::from_iter(wants.iter().map(|want| (subject.clone(), want.clone())))
        };
        rest.iter().flat_map(ready).collect()
    }

    /// Sets aside the part of `subjects` that is more likely at fault.
    fn halve(&mut self, mut subjects: Vec<Subject>) {
        // Shuffled, so that a search that is cut short doesn't always miss the same subjects.
        fastrand::shuffle(&mut subjects);
        let has_failed = |it: &Subject| self.histories.get(it).is_some_and(History::has_failed);
        let suspicion = |it: &Subject| (self.only_adds(it), has_failed(it));
        subjects.sort_by_cached_key(suspicion);
        let least = subjects.first().map(suspicion);
        let boundary = subjects.iter().position(|s| Some(suspicion(s)) != least);
        let rest = subjects.split_off(boundary.unwrap_or(subjects.len() / 2));
        self.set_aside.push(rest);
    }

    fn only_adds(&self, subject: &Subject) -> bool {
        let mut wants = self.wanted.get(subject).into_iter().flat_map(|it| &it.all);
        wants.all(|want| want.action == Action::Create)
    }
}

impl Sent {
    pub(super) fn joining(&self) -> impl Iterator<Item = &str> {
        self.joining.iter().map(|(name, _)| &**name)
    }

    /// Whom `error` is held against, once for each resource. An outage is no Node's fault.
    fn blamed(&self, error: &CloudError) -> Vec<(Subject, Want)> {
        use ErrorClass::{OutcomeUnknown, Throttled, Transient};
        if !self.joining.is_empty()
            && !matches!(error.class, Throttled | Transient | OutcomeUnknown)
        {
            let joining = self.joining.iter();
            return Vec::from_iter(
                joining.map(|(name, version)| (node(name), Want::to_join(*version))),
            );
        }
        let mut seen = HashSet::new();
        let all = self.changes.iter().zip(&self.wants);
        let distinct = all.filter(|(it, want)| seen.insert((&it.subject, want.target())));
        Vec::from_iter(distinct.map(|(change, want)| (change.subject.clone(), want.clone())))
    }
}
