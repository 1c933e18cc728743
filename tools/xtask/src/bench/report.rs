//! The results: printed as they come, and kept for the tables at the end.

use std::cell::{Ref, RefCell};
use std::time::Instant;

use anyhow::{Result, ensure};

use super::row::Row;
use crate::table;

const HEADER: [&str; 6] = [
    "Measure",
    "kubemoor",
    "Compared with",
    "Ratio",
    "Target",
    "Verdict",
];

/// One table.
pub(super) struct Section {
    title: String,
    pub(super) rows: Vec<Row>,
    pub(super) notes: Vec<String>,
    /// Its topic and cloud, if it is in the chart.
    pub(super) charted: Option<(String, String)>,
}

impl Section {
    pub(super) fn new(title: String, rows: Vec<Row>) -> Self {
        Self {
            title,
            rows,
            notes: Vec::new(),
            charted: None,
        }
    }

    pub(super) fn charted(mut self, topic: &str, cloud: &str) -> Self {
        self.charted = Some((topic.into(), cloud.into()));
        self
    }

    fn markdown(&self) -> String {
        let line = |cells: &[String]| format!("| {} |\n", cells.join(" | "));
        let mut text = format!("### {}\n\n", self.title);
        text += &line(&HEADER.map(String::from));
        text += "|---|--:|--:|--:|---|---|\n";
        text.extend(self.rows.iter().map(|row| line(&row.cells())));
        text.extend(self.notes.iter().map(|note| format!("\n{note}\n")));
        text
    }
}

pub(super) struct Report {
    began: Instant,
    sections: RefCell<Vec<Section>>,
    /// The names of the runs that failed.
    failures: RefCell<Vec<String>>,
}

impl Report {
    pub(super) fn new() -> Self {
        Self {
            began: Instant::now(),
            sections: RefCell::default(),
            failures: RefCell::default(),
        }
    }

    pub(super) fn progress(&self, text: &str) {
        let seconds = self.began.elapsed().as_secs();
        eprintln!("[{:2}:{:02}] {text}", seconds / 60, seconds % 60);
    }

    pub(super) fn add(&self, section: Section) {
        if !section.rows.is_empty() {
            println!("\n{} ({})", section.title, machine());
            table::print(HEADER, section.rows.iter().map(Row::cells));
            section.notes.iter().for_each(|note| println!("{note}"));
            self.sections.borrow_mut().push(section);
        }
    }

    pub(super) fn fail(&self, run: &str, error: &anyhow::Error) {
        self.progress(&format!("{run} FAILED: {error:#}"));
        self.failures.borrow_mut().push(run.into());
    }

    pub(super) fn sections(&self) -> Ref<'_, Vec<Section>> {
        self.sections.borrow()
    }

    pub(super) fn markdown(&self) -> String {
        let tables: Vec<_> = self.sections().iter().map(Section::markdown).collect();
        tables.join("\n")
    }

    /// Fails if any run did.
    pub(super) fn outcome(&self) -> Result<()> {
        let failures = self.failures.borrow();
        ensure!(failures.is_empty(), "left out: {}", failures.join("; "));
        Ok(())
    }
}

fn machine() -> String {
    let load = std::fs::read_to_string("/proc/loadavg").unwrap_or_default();
    let load = load.split(' ').next().unwrap_or_default();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    format!("{cores} cores, load {load}")
}
