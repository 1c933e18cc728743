//! Findings as text for people.

use std::io::IsTerminal;

use kubemoor_controllers::inspect::{Check, Health, Obstacle, Planned, Unknown};
use kubemoor_model::{Action, Change};

use crate::output::printable;

#[derive(Clone, Copy)]
pub(crate) enum Tone {
    Plain,
    Heading,
    Good,
    Caution,
    Danger,
}

/// Lines of text. All that goes in is made printable, so the only control sequences are our colours.
pub(crate) struct Page {
    text: String,
    colours: bool,
}

impl Page {
    pub(crate) fn new() -> Self {
        let wanted = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        Self {
            text: String::new(),
            colours: wanted && std::io::stdout().is_terminal(),
        }
    }

    pub(crate) fn line(&mut self, tone: Tone, line: impl AsRef<str>) {
        let line = printable(line.as_ref());
        let code = match tone {
            Tone::Plain => None,
            Tone::Heading => Some(1),
            Tone::Good => Some(32),
            Tone::Caution => Some(33),
            Tone::Danger => Some(31),
        };
        match code.filter(|_| self.colours) {
            Some(code) => self.text.push_str(&format!("\x1b[{code}m{line}\x1b[0m")),
            None => self.text.push_str(&line),
        }
        self.text.push('\n');
    }

    /// Begins a section.
    pub(crate) fn heading(&mut self, heading: impl AsRef<str>) {
        if !self.text.is_empty() {
            self.text.push('\n');
        }
        self.line(Tone::Heading, heading);
    }

    /// A section with a line for each item, or nothing if there is none.
    pub(crate) fn section(
        &mut self,
        heading: &str,
        tone: Tone,
        items: impl IntoIterator<Item = String>,
    ) {
        for (index, item) in items.into_iter().enumerate() {
            if index == 0 {
                self.heading(heading);
            }
            self.line(tone, format!("  {item}"));
        }
    }

    pub(crate) fn change(&mut self, change: &Change, destructive: bool) {
        let (tone, verb) = match change.action {
            Action::Create => (Tone::Good, "+ create"),
            Action::Update => (Tone::Caution, "~ update"),
            Action::Delete => (Tone::Danger, "- delete"),
        };
        match destructive {
            true => self.line(
                Tone::Danger,
                format!("  {verb} {} (destructive)", change.resource),
            ),
            false => self.line(tone, format!("  {verb} {}", change.resource)),
        }
        self.line(Tone::Plain, format!("      why: {}", change.reason));
        for difference in &change.differences {
            let values = match (&difference.from, &difference.to) {
                (None, Some(to)) => to.clone(),
                (from, to) => format!(
                    "{} -> {}",
                    from.as_deref().unwrap_or("(none)"),
                    to.as_deref().unwrap_or("(none)")
                ),
            };
            self.line(Tone::Plain, format!("      {}: {values}", difference.field));
        }
    }

    /// A section for each Node or Service that has changes.
    pub(crate) fn changes(&mut self, changes: &[Planned]) {
        for group in changes.chunk_by(|a, b| a.change.subject == b.change.subject) {
            let subject = group.first().map(|first| first.change.subject.to_string());
            self.heading(subject.unwrap_or_default());
            for planned in group {
                self.change(&planned.change, planned.destructive);
            }
        }
    }

    pub(crate) fn checks(&mut self, checks: &[Check]) {
        for check in checks {
            let (tone, word) = match check.status {
                Health::Ok => (Tone::Good, "ok"),
                Health::Warning => (Tone::Caution, "warning"),
                Health::Failed => (Tone::Danger, "FAILED"),
                Health::Unknown => (Tone::Plain, "unknown"),
            };
            self.line(tone, format!("{word:<9}{}: {}", check.check, check.detail));
            if let Some(fix) = &check.fix {
                self.line(Tone::Plain, format!("{:<9}Fix: {fix}.", ""));
            }
        }
    }

    pub(crate) fn troubles(&mut self, obstacles: &[Obstacle], unknown: &[Unknown]) {
        let said = |obstacle: &Obstacle| format!("{}: {}", obstacle.subject, obstacle.message);
        self.section("In the way", Tone::Caution, obstacles.iter().map(said));
        self.section(
            "Unknown",
            Tone::Danger,
            unknown.iter().map(Unknown::to_string),
        );
    }

    pub(crate) fn finish(self) -> String {
        self.text
    }
}
