//! One cloud's figures beside their targets.

use super::stage::{Batch, Calls};
use super::{Figures, Options, Run};
use crate::bench::report::Section;
use crate::bench::row::{Row, TUNED, Target, UPSTREAM, Unit};

/// A round writes public addresses, the load balancer and the security group.
const WRITES_IN_TWO_ROUNDS: f64 = 6.0;
const ALL_SERVED: &str = "Time until all have an address";

pub(super) struct Results<'a> {
    pub(super) options: &'a Options,
    pub(super) provider: &'a str,
    pub(super) figures: Vec<(Run, &'a Figures)>,
}

impl Results<'_> {
    pub(super) fn section(&self) -> Section {
        let rows = [
            self.time_rows(),
            self.count_rows(),
            self.newcomer_rows(),
            self.growth_rows().unwrap_or_default(),
        ];
        let topic = format!("{} Services", self.options.services);
        let (provider, write_time) = (self.provider, self.options.write_time);
        let title = format!("{topic} on {provider}, {write_time} ms a write");
        let mut section = Section::new(title, rows.into_iter().flatten().collect());
        for (run, Figures { batch, .. }) in &self.figures {
            if self.was_cut_short(*run, batch.served) {
                section.notes.push(format!(
                    "The run `{}` was stopped after {:.0?} with {} served: in full it takes longer, and makes more calls.",
                    format!("{run:?}").to_lowercase(),
                    batch.time,
                    batch.served,
                ));
            }
        }
        section.charted(&topic, provider)
    }

    fn of(&self, run: Run) -> Option<&Figures> {
        let found = self.figures.iter().find(|(name, _)| *name == run);
        found.map(|(_, figures)| *figures)
    }

    fn was_cut_short(&self, run: Run, served: usize) -> bool {
        served < self.options.size_of(run)
    }

    /// A run that was cut short counts against kubemoor, whoever's it was.
    fn seconds(&self, run: Run) -> Option<f64> {
        let batch = &self.of(run)?.batch;
        Some(
            match self.was_cut_short(run, batch.served) && !run.is_upstream() {
                true => f64::INFINITY,
                false => batch.time.as_secs_f64(),
            },
        )
    }

    fn time_rows(&self) -> Vec<Row> {
        let row = |measure, run, other: Option<f64>, who, target| {
            Some(Row {
                measure,
                unit: Unit::Seconds,
                ours: self.seconds(run)?,
                other: other.map(|seconds| (who, seconds)),
                target,
            })
        };
        let against =
            |run, who, target| row(ALL_SERVED, Run::Kubemoor, self.seconds(run), who, target);
        if self.provider == "azure" {
            return Vec::from_iter(against(Run::Upstream, UPSTREAM, Target::Part(15)));
        }
        let floor = self.options.quota_floor(self.provider).as_secs_f64();
        let (who, allowed) = match self.seconds(Run::Kubemoor) {
            Some(free) if free > floor => ("no quotas", free),
            _ => ("the quotas allow", floor),
        };
        let rows = [
            against(Run::Upstream, UPSTREAM, Target::Part(5)),
            against(Run::Tuned, TUNED, Target::Times(1.0)),
            row(
                "Time under quotas",
                Run::Quotas,
                Some(allowed),
                who,
                Target::Times(1.25),
            ),
        ];
        rows.into_iter().flatten().collect()
    }

    fn count_rows(&self) -> Vec<Row> {
        let (peer, who) = match self.provider {
            "azure" => (Run::Upstream, UPSTREAM),
            _ => (Run::Tuned, TUNED),
        };
        let row =
            |measure, phase: fn(&Figures) -> Option<Calls>, count: fn(Calls) -> usize, target| {
                let figure = |run| Some(count(phase(self.of(run)?)?) as f64);
                Some(Row {
                    measure,
                    unit: Unit::Count,
                    ours: figure(Run::Kubemoor)?,
                    other: figure(peer).map(|figure| (who, figure)),
                    target,
                })
            };
        let on_azure = |limit| match (self.provider, self.options.services) {
            ("azure", 100) => Target::AtMost(limit),
            _ => Target::None,
        };
        let build: fn(&Figures) -> _ = |figures| Some(figures.batch.calls);
        let restart: fn(&Figures) -> _ = |figures| figures.restart;
        let none = Target::AtMost(0.0);
        let rows = [
            row(
                "Cloud writes",
                build,
                |calls| calls.cloud_writes,
                on_azure(125.0),
            ),
            row(
                "Cloud reads",
                build,
                |calls| calls.cloud_reads,
                Target::None,
            ),
            row(
                "Restart: cloud reads",
                restart,
                |calls| calls.cloud_reads,
                on_azure(20.0),
            ),
            row(
                "Restart: cloud writes",
                restart,
                |calls| calls.cloud_writes,
                none,
            ),
            row(
                "Restart: API server writes",
                restart,
                |calls| calls.api_writes,
                none,
            ),
        ];
        rows.into_iter().flatten().collect()
    }

    fn growth_rows(&self) -> Option<Vec<Row>> {
        let runs = [Run::Kubemoor, Run::Large];
        let batches = [&self.of(Run::Kubemoor)?.batch, &self.of(Run::Large)?.batch];
        let [small, large] = runs.map(|run| self.options.size_of(run) as f64);
        let row = |measure, unit, figures| Row::growth(measure, unit, figures, large / small);
        let each = |figure: fn(&Batch) -> f64| batches.map(figure);
        let times = [self.seconds(Run::Kubemoor)?, self.seconds(Run::Large)?];
        let mut rows = vec![row("Large run: time", Unit::Seconds, times)];
        if times.iter().any(|time| time.is_infinite()) {
            return Some(rows);
        }
        // kubemoor keeps to Azure's 200 writes at once and then 10 a second, even unasked.
        let paced = (batches[1].calls.cloud_writes as f64 - 200.0) / 10.0;
        if self.provider == "azure" && paced > times[0] {
            rows.push(Row {
                other: Some(("the quota allows", paced)),
                target: Target::None,
                ..row("Large run: time", Unit::Seconds, times)
            });
        }
        rows.extend([
            row(
                "Large run: CPU",
                Unit::Seconds,
                each(|it| it.usage.cpu.as_secs_f64()),
            ),
            row(
                "Large run: peak memory",
                Unit::Bytes,
                each(|it| it.usage.peak_rss as f64),
            ),
            row(
                "Large run: cloud calls",
                Unit::Count,
                each(|it| (it.calls.cloud_reads + it.calls.cloud_writes) as f64),
            ),
        ]);
        Some(rows)
    }

    fn newcomer_rows(&self) -> Vec<Row> {
        let Some(Figures { batch, .. }) = self.of(Run::Newcomer) else {
            return Vec::new();
        };
        let row = |measure, unit, ours, limit| Row {
            measure,
            unit,
            ours,
            other: None,
            target: Target::AtMost(limit),
        };
        let write_time = self.options.write_time as f64 / 1000.0;
        vec![
            row(
                "Newcomer: time to its address",
                Unit::Seconds,
                batch.time.as_secs_f64(),
                WRITES_IN_TWO_ROUNDS * write_time,
            ),
            row(
                "Newcomer: cloud writes",
                Unit::Count,
                batch.calls.cloud_writes as f64,
                WRITES_IN_TWO_ROUNDS,
            ),
        ]
    }
}
