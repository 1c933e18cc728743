//! Noticing a task that panics, or that never gives its thread back.

use std::{
    panic, process,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use anyhow::{Context, bail};
use kubemoor_controllers::Health;
use tokio::runtime::{Handle, RuntimeMetrics};

const HEALTH_CHECK: &str = "watchdog";
/// Stalls are counted in looks and not by the clock, so that a paused process has none.
const LOOK_PERIOD: Duration = Duration::from_secs(10);
const LOOKS_UNTIL_UNHEALTHY: u32 = 6;
const LOOKS_UNTIL_EXIT: u32 = 12;

/// Runs `work` until it ends, any task panics, or `health` is told to abort.
pub(crate) async fn supervise(
    health: &Health,
    work: impl Future<Output = anyhow::Result<()>>,
) -> anyhow::Result<()> {
    let (report, on_panic) = (panic::take_hook(), health.clone());
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        on_panic.abort("a task panicked".into());
    }));

    let beats = Arc::new(AtomicU64::new(0));
    let watched = (Handle::current().metrics(), beats.clone(), health.clone());
    health.pass(HEALTH_CHECK);
    let watchdog = thread::Builder::new().name("watchdog".into());
    let started = watchdog.spawn(move || watch(&watched.0, &watched.1, &watched.2));
    started.context("cannot start the watchdog")?;
    let beat = async {
        loop {
            beats.fetch_add(1, Relaxed);
            tokio::time::sleep(LOOK_PERIOD).await;
        }
    };
    tokio::select! {
        result = work => result,
        cause = health.aborted() => bail!(cause),
        never = beat => never,
    }
}

fn watch(runtime: &RuntimeMetrics, beats: &AtomicU64, health: &Health) {
    let mut main = Stall::default();
    let mut workers = vec![Stall::default(); runtime.num_workers()];
    loop {
        thread::sleep(LOOK_PERIOD);
        let mut looks = main.look(Some(beats.load(Relaxed).into()));
        for (worker, stall) in workers.iter_mut().enumerate() {
            looks = looks.max(stall.look(progress(runtime, worker)));
        }
        let cause = "a task has held its thread for a minute";
        match looks {
            ..LOOKS_UNTIL_UNHEALTHY => health.pass(HEALTH_CHECK),
            LOOKS_UNTIL_UNHEALTHY => {
                health.fail_after(HEALTH_CHECK, Duration::ZERO, cause);
                // The log may be what is stuck.
                thread::spawn(move || tracing::error!("{cause}; the process exits in another"));
            }
            LOOKS_UNTIL_EXIT.. => process::exit(1),
            _ => {}
        }
    }
}

/// A number that grows while a worker thread gets through tasks, or `None` while it is idle.
fn progress(runtime: &RuntimeMetrics, worker: usize) -> Option<u128> {
    // The count is odd while the thread is parked.
    let parks = runtime.worker_park_unpark_count(worker);
    let busy = runtime.worker_total_busy_duration(worker);
    parks
        .is_multiple_of(2)
        .then_some(busy.as_nanos() + u128::from(parks))
}

#[derive(Clone, Default)]
struct Stall {
    last: Option<u128>,
    looks: u32,
}

impl Stall {
    /// Returns how many looks in a row have seen no progress.
    fn look(&mut self, progress: Option<u128>) -> u32 {
        let is_stuck = progress.is_some() && progress == self.last;
        self.looks = if is_stuck { self.looks + 1 } else { 0 };
        self.last = progress;
        self.looks
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn only_a_thread_that_a_task_holds_stalls() {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).build().unwrap();
        let ((entered, has_entered), (free, is_freed)) = (mpsc::channel(), mpsc::channel::<()>());
        runtime.spawn(async move { (entered.send(()), is_freed.recv()) });
        has_entered.recv().unwrap();
        let mut stall = Stall::default();
        let mut look = || stall.look(progress(&runtime.metrics(), 0));
        assert_eq!([look(), look(), look()], [0, 1, 2]);
        drop(free);
        while progress(&runtime.metrics(), 0).is_some() {
            thread::yield_now();
        }
        assert_eq!([look(), look()], [0, 0]);
    }
}
