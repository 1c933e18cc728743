//! The cluster that the cases share, and the table of their results.

use std::time::Duration;

use anyhow::{Result, ensure};
use kubemoor_lab::{Lab, Rights};
use kubemoor_sim::Cloud;

use super::Stage;

/// The program that plays a case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Contender {
    Kubemoor,
    Upstream,
}

/// Something that should hold, with how long it took or why it did not.
pub(super) type Point = (String, Result<Duration>);

pub(super) struct Contest {
    lab: Lab,
    /// The flag that gives a controller its kubeconfig.
    access: String,
    rows: Vec<String>,
    failures: Vec<String>,
}

impl Contest {
    pub(super) async fn new() -> Result<Self> {
        let lab = Lab::start().await?;
        let user = lab
            .user("controller", Rights::default().allow("*", "*", "*"))
            .await?;
        Ok(Self {
            access: user.flag(),
            lab,
            rows: Vec::new(),
            failures: Vec::new(),
        })
    }

    pub(super) fn entrants(&self, case: &str, contenders: &[Contender]) -> Vec<Contender> {
        let chosen = std::env::var("KUBEMOOR_SCENARIO").unwrap_or_default();
        Vec::from_iter(
            contenders
                .iter()
                .copied()
                .filter(|_| case.contains(&chosen)),
        )
    }

    pub(super) fn stage<C: Cloud>(&self, cloud: C, contender: Contender) -> Result<Stage<'_, C>> {
        Stage::new(&self.lab, &self.access, cloud, contender)
    }

    pub(super) fn record(
        &mut self,
        case: &str,
        contender: Contender,
        points: Vec<Point>,
        outcome: Result<()>,
    ) {
        if let Err(error) = outcome {
            self.failures
                .push(format!("{contender:?} broke off {case}: {error:#}"));
        } else if points.is_empty() {
            self.failures.push(format!("{case} has no point"));
        }
        for (point, result) in points {
            let cell = match &result {
                Ok(took) => format!("holds after {:.1} s", took.as_secs_f64()),
                Err(error) => format!("MISSED: {error:#}"),
            };
            let row = format!("| {case} | {point} | {contender:?} | {cell} |");
            if result.is_err() && contender == Contender::Kubemoor {
                self.failures.push(row.clone());
            }
            self.rows.push(row);
        }
    }

    pub(super) fn verdict(self) -> Result<()> {
        println!("{}", self.rows.join("\n"));
        ensure!(self.failures.is_empty(), "{}", self.failures.join("\n"));
        ensure!(!self.rows.is_empty(), "no case was played");
        Ok(())
    }
}
