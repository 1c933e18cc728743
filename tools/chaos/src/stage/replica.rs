//! A controller that can be killed and paused.

use std::cell::RefCell;

use anyhow::Result;
use kubemoor_lab::{Process, Program, Signal};

use crate::violation::Rule;

pub(crate) trait Replica {
    /// Starts it unless it runs, as a kubelet would.
    fn revive(&self) -> Result<()>;

    /// Ends it with no chance to tidy up.
    fn kill(&self) -> Result<()>;

    fn set_paused(&self, paused: bool);
}

/// The real binary.
pub(crate) struct Spawned {
    name: &'static str,
    program: Program,
    process: RefCell<Option<Process>>,
}

impl Spawned {
    pub(crate) fn new(name: &'static str, program: Program) -> Self {
        Self {
            name,
            program: program.quiet(),
            process: RefCell::default(),
        }
    }
}

impl Replica for Spawned {
    fn revive(&self) -> Result<()> {
        let runs = |process: &Process| process.ensure_running().is_ok();
        if !self.process.borrow().as_ref().is_some_and(runs) {
            self.kill()?;
            self.process.replace(Some(self.program.spawn()?));
        }
        Ok(())
    }

    fn kill(&self) -> Result<()> {
        let log = self.process.take().map(|process| process.log());
        for line in log.iter().flat_map(|log| log.lines()) {
            eprintln!("{line} [{}]", self.name);
            if line.contains("panicked at") {
                return Err(Rule::NoPanic.broken(line));
            }
        }
        Ok(())
    }

    fn set_paused(&self, paused: bool) {
        if let Some(process) = &*self.process.borrow() {
            // One that has just exited needs neither.
            let _ = process.signal(if paused { Signal::STOP } else { Signal::CONT });
        }
    }
}
