//! What one piece of work cost a controller.

use std::time::{Duration, Instant};

use anyhow::Result;
use kubemoor_lab::Process;
use kubemoor_sim::{CallKind, CallLog};

use crate::results::{Figures, figures};
use crate::stage::{Stage, USER};

pub(crate) const SECONDS: &str = "seconds";
pub(crate) const CPU: &str = "CPU seconds";
pub(crate) const PEAK: &str = "peak MiB";
pub(crate) const READS: &str = "cloud reads";
pub(crate) const WRITES: &str = "cloud writes";
/// Reads, writes and polls of operations.
pub(crate) const CALLS: &str = "cloud calls";
/// How many objects were left when time ran out. The other figures are then lower bounds.
pub(crate) const UNFINISHED: &str = "unfinished";

pub(crate) struct Meter<'a> {
    stage: &'a Stage<'a>,
    controller: &'a Process,
    cpu: Duration,
    pub(crate) began: Instant,
}

impl<'a> Meter<'a> {
    pub(crate) fn start(stage: &'a Stage<'a>, controller: &'a Process) -> Result<Self> {
        stage.forget_calls()?;
        Ok(Self {
            stage,
            controller,
            cpu: controller.usage()?.cpu,
            began: Instant::now(),
        })
    }

    /// The costs so far, of work that was done at `ended`.
    pub(crate) fn read(&self, ended: Instant, unfinished: usize) -> Result<Figures> {
        let usage = self.controller.usage()?;
        let mut costs = calls(self.stage)?;
        costs.extend(figures([
            (SECONDS, (ended - self.began).as_secs_f64()),
            (CPU, usage.cpu.saturating_sub(self.cpu).as_secs_f64()),
            (PEAK, mebibytes(usage.peak_rss)),
        ]));
        costs.extend((unfinished > 0).then(|| (UNFINISHED.to_owned(), unfinished as f64)));
        Ok(costs)
    }
}

/// The calls since the stage last forgot them, in sum and by the cloud's operation.
pub(crate) fn calls(stage: &Stage<'_>) -> Result<Figures> {
    let log = stage.cloud.server().log();
    let api_writes = stage.lab.calls()?.by(USER).writes().count();
    let all = log.count_where(|call| call.kind != CallKind::SignIn);
    let mut counts = figures([
        (READS, log.count(CallKind::Read) as f64),
        (WRITES, log.count(CallKind::Write) as f64),
        (CALLS, all as f64),
        ("API server writes", api_writes as f64),
    ]);
    let operations = log.summary().into_iter();
    counts.extend(operations.map(|(name, count)| (format!("calls of {name}"), count as f64)));
    Ok(counts)
}

/// When each call of this kind arrived, in order.
pub(crate) fn arrivals(log: &CallLog, kind: CallKind) -> Vec<Instant> {
    let calls = log.calls().into_iter().filter(|call| call.kind == kind);
    calls.map(|call| call.at).collect()
}

/// The length of the longest series of calls in which each arrived after the one before had ended.
pub(crate) fn longest_chain(arrivals: &[Instant], each_takes: Duration) -> usize {
    let mut chain = arrivals.to_vec();
    chain.dedup_by(|next, kept| *next < *kept + each_takes);
    chain.len()
}

pub(crate) fn mebibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_that_overlap_are_one_link_of_a_chain() {
        let start = Instant::now();
        let arrivals = [0, 10, 900, 1000, 1950, 5000].map(|it| start + Duration::from_millis(it));
        assert_eq!(longest_chain(&arrivals, Duration::from_secs(1)), 3);
        assert_eq!(longest_chain(&[], Duration::from_secs(1)), 0);
    }
}
