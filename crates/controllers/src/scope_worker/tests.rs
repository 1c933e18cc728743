//! Rounds on a made-up clock, against one shared document.

mod own_scopes;

use std::collections::BTreeMap;

use async_trait::async_trait;
use kubemoor_model::{
    Action, Change, CloudError, ErrorClass, Lane, Part, Reconciler, StepCheck, Subject,
};
use parking_lot::{Mutex, MutexGuard};
use tokio::task::JoinHandle;

use super::*;
use crate::ControllerMetrics;

/// The entries that the document should have. Entry 0 must never be removed.
struct Wanted(BTreeSet<u32>);

impl Intent for Wanted {
    /// Whether the entry is there.
    type Report = bool;

    fn is_settled(is_settled: &bool) -> bool {
        *is_settled
    }

    fn await_change(is_settled: &mut bool, _: &Change) {
        *is_settled = false;
    }
}

/// Entries from this one on are written in a lane of their own, and take ten minutes.
const SLOW: u32 = 10_000;

#[derive(Default)]
struct State {
    entries: BTreeSet<u32>,
    rejected: BTreeSet<u32>,
    /// The class of a rejection, if not `Invalid`.
    rejection: Option<ErrorClass>,
    room: Option<usize>,
    /// Errors for the next writes.
    faults: Vec<ErrorClass>,
    ignores_writes: bool,
    /// Each plan has this many more copies of its quick step, as one for each port would be.
    copies: usize,
    writes: u32,
    /// How many slow writes have begun.
    slow_writes: u32,
    wanted: BTreeSet<u32>,
    settled: usize,
    last_errors: BTreeMap<Subject, String>,
}

struct World {
    state: Mutex<State>,
}

fn subject(entry: u32) -> Subject {
    Subject::Node(entry.to_string())
}

#[async_trait]
impl Reconciler for World {
    type Intent = Wanted;
    type Observed = BTreeSet<u32>;
    type Step = Vec<(u32, Action)>;

    fn scopes(&self, _: &Wanted) -> Vec<Scope> {
        vec![Scope::Shared("document".into())]
    }

    async fn observe(&self, _: &Scope, _: &Wanted) -> Result<BTreeSet<u32>, CloudError> {
        Ok(self.state().entries.clone())
    }

    fn plan(
        &self,
        wanted: &Wanted,
        seen: &BTreeSet<u32>,
        held: &BTreeSet<Subject>,
    ) -> Plan<Self::Step, bool> {
        let edits: Vec<_> = (wanted.0.symmetric_difference(seen))
            .filter(|entry| !held.contains(&subject(**entry)))
            .map(|e| {
                (
                    *e,
                    if seen.contains(e) {
                        Action::Delete
                    } else {
                        Action::Create
                    },
                )
            })
            .collect();
        let settled = wanted.0.intersection(seen);
        let (slow, quick): (Vec<_>, Vec<_>) =
            edits.into_iter().partition(|(entry, _)| *entry >= SLOW);
        Plan {
            stages: vec![Vec::from_iter(
                (vec![quick; 1 + self.state().copies]
                    .into_iter()
                    .chain([slow]))
                .filter(|step| !step.is_empty()),
            )],
            reports: settled.map(|entry| (subject(*entry), true)).collect(),
        }
    }

    fn changes(&self, step: &Self::Step) -> Vec<Change> {
        let change = |&(entry, action): &(u32, Action)| Change {
            action,
            resource: "entry".into(),
            subject: subject(entry),
            reason: String::new(),
            differences: Vec::new(),
        };
        step.iter().map(change).collect()
    }

    fn lane(&self, step: &Self::Step) -> Lane {
        Lane::of(if step[0].0 >= SLOW {
            Part::Backends
        } else {
            Part::Access
        })
    }

    fn checker(&self, _: &Wanted, _: &BTreeSet<u32>) -> StepCheck<'_, Self::Step> {
        Box::new(|step| match step.contains(&(0, Action::Delete)) {
            true => Err("0 is not ours".into()),
            false => Ok(()),
        })
    }

    async fn apply(&self, step: &Self::Step, _: &Permit) -> Result<(), CloudError> {
        if step[0].0 >= SLOW {
            self.state().slow_writes += 1;
            sleep(Duration::from_secs(600)).await;
        }
        let mut state = self.state();
        state.writes += 1;
        let mut edited = state.entries.clone();
        for (entry, action) in step {
            match action {
                Action::Delete => edited.remove(entry),
                _ => edited.insert(*entry),
            };
        }
        if let Some(class) = state.faults.pop() {
            return Err(CloudError::new(class, "fault"));
        } else if !edited.is_disjoint(&state.rejected) {
            return Err(CloudError::new(
                state.rejection.unwrap_or(ErrorClass::Invalid),
                "bad entry",
            ));
        } else if state.room.is_some_and(|room| edited.len() > room) {
            return Err(CloudError::new(ErrorClass::Invalid, "full"));
        } else if !state.ignores_writes {
            state.entries = edited;
        }
        Ok(())
    }

    fn means_full(&self, error: &CloudError) -> bool {
        error.message == "full"
    }
}

#[async_trait]
impl Source<Wanted> for World {
    fn intent(&self) -> Wanted {
        Wanted(self.state().wanted.clone())
    }

    fn version(&self, _: &Scope, _: &Subject, _: Part) -> u64 {
        0
    }

    fn report(&self, _: &Scope, _: &Wanted, report: Result<Reports<bool>, CloudError>) {
        let (report, mut state) = (report.unwrap(), self.state());
        state.settled = report.by_subject.values().filter(|it| **it).count();
        state.last_errors = report.last_errors;
    }
}

impl World {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}

/// Runs a worker for `world`, which is both the cloud and the cluster.
async fn work<I: Intent>(
    world: Arc<impl Reconciler<Intent = I> + Source<I>>,
    dirty: &Dirty,
    drift_period: Duration,
) {
    let worker = Worker {
        reconciler: world.clone(),
        source: &*world,
        dirty,
        permit: Permit::unlimited(),
        metrics: &ControllerMetrics::register(&mut Default::default()).route_queue,
        drift_period,
        concurrent_rounds: None,
    };
    worker.run().await;
}

struct Bench {
    world: Arc<World>,
    dirty: Arc<Dirty>,
    _worker: JoinHandle<()>,
}

impl Bench {
    fn new(state: State) -> Self {
        let state = Mutex::new(state);
        let (world, dirty) = (Arc::new(World { state }), Arc::<Dirty>::default());
        let shared = (world.clone(), dirty.clone());
        let period = Duration::from_secs(10);
        let _worker = tokio::spawn(async move { work(shared.0, &shared.1, period).await });
        Self {
            world,
            dirty,
            _worker,
        }
    }

    /// Tells the worker of a change, and lets it run for just under so many seconds. Returns the
    /// writes so far.
    async fn run_for(&self, seconds: u64) -> u32 {
        self.dirty.mark();
        sleep(Duration::from_secs(seconds) - Duration::from_millis(1)).await;
        self.world.state().writes
    }

    /// How many subjects are settled, and how many have an error.
    fn counts(&self) -> (usize, usize) {
        let state = self.world.state();
        (state.settled, state.last_errors.len())
    }
}

fn wanting(count: u32) -> State {
    State {
        wanted: (1..=count).collect(),
        ..State::default()
    }
}

#[tokio::test(start_paused = true)]
async fn all_subjects_share_one_write_and_drift_is_repaired() {
    let bench = Bench::new(wanting(100));
    assert_eq!(bench.run_for(60).await, 1);
    bench.world.state().entries.remove(&7);
    assert_eq!(bench.run_for(1).await, 2);
    assert_eq!(bench.counts(), (100, 0));
}

#[tokio::test(start_paused = true)]
async fn halving_finds_the_bad_subject_which_then_backs_off() {
    let bench = Bench::new(State {
        rejected: [40].into(),
        ..wanting(128)
    });
    let search = bench.run_for(1).await;
    assert_eq!(search, 15);
    assert_eq!(bench.counts(), (127, 1));
    assert_eq!(bench.world.state().last_errors[&subject(40)], "bad entry");

    assert!(bench.run_for(600).await - search <= 24);
    bench.world.state().rejected.clear();
    bench.run_for(31).await;
    assert_eq!(bench.counts(), (128, 0));
}

#[tokio::test(start_paused = true)]
async fn a_full_scope_is_filled_in_few_writes_and_freed_room_is_used() {
    let bench = Bench::new(State {
        room: Some(400),
        ..wanting(1000)
    });
    assert!(bench.run_for(1).await <= 22);
    assert_eq!(bench.counts(), (400, 600));

    bench.run_for(100).await;
    let leaver = *bench.world.state().entries.first().unwrap();
    bench.world.state().wanted.remove(&leaver);
    bench.run_for(1).await;
    assert_eq!(bench.counts(), (400, 599));
}

#[tokio::test(start_paused = true)]
async fn a_rejection_that_is_nobodys_fault_is_not_tried_on_everybody() {
    let bench = Bench::new(State {
        rejected: (1..=500).collect(),
        ..wanting(500)
    });
    assert_eq!(bench.run_for(1).await, 17);
    assert_eq!(bench.counts(), (0, 500));
}

#[tokio::test(start_paused = true)]
async fn a_conflict_is_replanned_at_once_and_a_failure_is_never_success() {
    let faults = vec![ErrorClass::OutcomeUnknown, ErrorClass::Conflict];
    let bench = Bench::new(State {
        faults,
        ..wanting(3)
    });
    assert_eq!((bench.run_for(1).await, bench.counts()), (2, (0, 3)));
    assert_eq!((bench.run_for(5).await, bench.counts()), (3, (3, 0)));
}

#[tokio::test(start_paused = true)]
async fn a_write_that_never_shows_is_reported_and_given_up() {
    let bench = Bench::new(State {
        ignores_writes: true,
        ..wanting(1)
    });
    assert_eq!((bench.run_for(29).await, bench.counts()), (3, (0, 0)));
    assert_eq!((bench.run_for(3).await, bench.counts()), (3, (0, 1)));
    assert_eq!((bench.run_for(86_400).await, bench.counts()), (4, (0, 1)));

    bench.world.state().ignores_writes = false;
    bench.world.state().wanted.insert(2);
    assert_eq!(
        (bench.run_for(1).await, bench.world.state().entries.len()),
        (5, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn any_lasting_failure_is_traced_to_its_subject_and_reported() {
    use ErrorClass::{Busy, Conflict, Denied, NotFound, OutcomeUnknown, Transient};
    for class in [Busy, Conflict, Denied, NotFound, OutcomeUnknown, Transient] {
        let bench = Bench::new(State {
            rejected: [3].into(),
            rejection: Some(class),
            ..wanting(8)
        });
        assert!(bench.run_for(32).await < 25, "{class:?}");
        assert_eq!(bench.counts(), (7, 1), "{class:?}");
        assert_eq!(bench.world.state().last_errors[&subject(3)], "bad entry");
    }
}

#[tokio::test(start_paused = true)]
async fn an_ordinary_wait_is_not_reported_until_it_is_stuck() {
    for class in [
        ErrorClass::Busy,
        ErrorClass::Conflict,
        ErrorClass::Throttled,
    ] {
        let bench = Bench::new(State {
            faults: vec![class; 100],
            ..wanting(1)
        });
        bench.run_for(29).await;
        assert_eq!(bench.counts(), (0, 0), "{class:?}");
        bench.run_for(3).await;
        assert_eq!(bench.counts(), (0, 1), "{class:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_checker_stops_a_faulty_planner_and_nobody_else() {
    let bench = Bench::new(State {
        entries: [0, 9].into(),
        ..wanting(2)
    });
    bench.run_for(1).await;
    let state = bench.world.state();
    assert_eq!(state.entries, [0, 1, 2].into());
    assert!(state.last_errors[&subject(0)].contains("0 is not ours"));
}

#[tokio::test(start_paused = true)]
async fn a_slow_step_holds_up_only_its_own_lane_and_is_sent_once() {
    let bench = Bench::new(State {
        wanted: [SLOW].into(),
        ..State::default()
    });
    bench.run_for(30).await;
    bench.world.state().wanted.extend([1, SLOW + 1]);
    bench.run_for(30).await;
    assert_eq!(bench.world.state().entries, [1].into());
    assert_eq!(bench.world.state().slow_writes, 1);

    bench.run_for(1200).await;
    assert_eq!(bench.world.state().entries, [1, SLOW, SLOW + 1].into());
    assert_eq!(bench.world.state().slow_writes, 2);
    assert_eq!(bench.counts(), (3, 0));
}

#[tokio::test(start_paused = true)]
async fn many_steps_that_fail_for_one_subject_do_not_use_up_the_search() {
    let bench = Bench::new(State {
        rejected: [5].into(),
        copies: 20,
        ..wanting(16)
    });
    bench.run_for(1).await;
    assert_eq!(bench.counts(), (15, 1));
}
