//! Runs the controllers in this process, on paused clocks.
//!
//! Each controller has a runtime of its own, so that killing it drops every task and pausing it
//! stops every task. The runtimes take turns, a tick at a time, and talk over loopback. One shared
//! runtime would not do: its clock leaps ahead while a reply is on its way.

use std::{
    alloc::System,
    cell::{Cell, RefCell},
    ffi::OsString,
    future::pending,
    pin::{Pin, pin},
    rc::Rc,
    time::Duration,
};

use anyhow::Result;
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use tokio::{
    runtime::{Builder, Runtime},
    time::{advance, timeout},
};

use super::Replica;
use crate::journal;

/// Also the time that a call and its answer take.
const TICK: Duration = Duration::from_millis(50);

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[derive(Default)]
pub(crate) struct Lockstep {
    replicas: RefCell<Vec<Rc<Embedded>>>,
    now: Cell<Duration>,
    heap: Cell<isize>,
}

impl Lockstep {
    pub(crate) fn replica(&self, name: &'static str, args: Vec<String>) -> Rc<dyn Replica> {
        let program = ["kubemoor".to_owned()].into_iter();
        let replica = Rc::new(Embedded {
            name,
            args: program.chain(args).map(OsString::from).collect(),
            wanted: Cell::new(false),
            killed: Cell::new(false),
            paused: Cell::new(false),
            life: RefCell::default(),
        });
        self.replicas.borrow_mut().push(replica.clone());
        replica
    }

    /// The bytes that the replicas have allocated and not freed. They share nothing with the world
    /// but sockets, so that is what the process has gained during their turns.
    pub(crate) fn heap(&self) -> isize {
        self.heap.get()
    }

    /// Moves every clock on at once. The world calls this.
    pub(crate) async fn leap(&self, by: Duration) {
        for replica in self.replicas.borrow().iter() {
            if let Some(life) = &mut *replica.life.borrow_mut() {
                life.behind += by;
            }
        }
        self.now.update(|now| now + by);
        advance(by).await;
    }

    /// Runs `world`, and the replicas that it makes, until it ends.
    pub(crate) fn run<T>(&self, world: impl Future<Output = Result<T>>) -> Result<T> {
        let runtime = paused_runtime()?;
        let _context = runtime.enter();
        let mut world = pin!(world);
        loop {
            journal::set_scene(self.now.get(), "world");
            if let Ok(outcome) = runtime.block_on(timeout(TICK, &mut world)) {
                return outcome;
            }
            let before = allocated();
            for replica in self.replicas.borrow().iter() {
                journal::set_scene(self.now.get(), replica.name);
                replica.step()?;
            }
            self.heap.update(|heap| heap + allocated() - before);
            self.now.update(|now| now + TICK);
        }
    }
}

fn allocated() -> isize {
    let stats = ALLOCATOR.stats();
    (stats.bytes_allocated.wrapping_sub(stats.bytes_deallocated)).cast_signed()
}

struct Embedded {
    name: &'static str,
    args: Vec<OsString>,
    wanted: Cell<bool>,
    killed: Cell<bool>,
    paused: Cell<bool>,
    life: RefCell<Option<Life>>,
}

struct Life {
    main: Pin<Box<dyn Future<Output = Result<()>>>>,
    runtime: Runtime,
    /// How far its clock is behind the world's, after a pause or a leap.
    behind: Duration,
}

impl Drop for Life {
    fn drop(&mut self) {
        // What it spawns while it is dropped must die with it, and not run in the world's runtime.
        let _context = self.runtime.enter();
        self.main = Box::pin(pending());
    }
}

impl Embedded {
    fn step(&self) -> Result<()> {
        let mut slot = self.life.borrow_mut();
        if self.killed.take() {
            *slot = None;
        }
        if self.wanted.take() && slot.is_none() {
            *slot = Some(Life {
                main: Box::pin(kubemoor::run_controller(self.args.clone())),
                runtime: paused_runtime()?,
                behind: Duration::ZERO,
            });
        }
        let Some(life) = slot.as_mut() else {
            return Ok(());
        };
        if self.paused.get() {
            life.behind += TICK;
            return Ok(());
        }
        let (behind, main) = (std::mem::take(&mut life.behind), &mut life.main);
        let ended = life.runtime.block_on(async {
            if !behind.is_zero() {
                advance(behind).await;
            }
            timeout(TICK, main).await
        });
        if let Ok(outcome) = ended {
            tracing::info!(
                "exits: {:#}",
                outcome.err().unwrap_or(anyhow::anyhow!("done"))
            );
            *slot = None;
        }
        Ok(())
    }
}

impl Replica for Embedded {
    fn revive(&self) -> Result<()> {
        self.wanted.set(true);
        Ok(())
    }

    fn kill(&self) -> Result<()> {
        self.killed.set(true);
        self.wanted.set(false);
        Ok(())
    }

    fn set_paused(&self, paused: bool) {
        self.paused.set(paused);
    }
}

fn paused_runtime() -> Result<Runtime> {
    let mut builder = Builder::new_current_thread();
    Ok(builder.enable_all().start_paused(true).build()?)
}
