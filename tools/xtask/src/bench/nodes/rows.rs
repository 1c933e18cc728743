//! The figures of joining Nodes beside their targets.

use super::Figures;
use super::stage::Joined;
use crate::bench::row::{Row, TUNED, Target, UPSTREAM, Unit};

type Measure = (&'static str, Unit, fn(&Joined) -> f64);

const TIME: Measure = ("Time to 99% untainted", Unit::Seconds, |run| {
    run.time.as_secs_f64()
});
const READS: Measure = ("Cloud reads", Unit::Count, |run| run.cloud_reads as f64);
const WRITES: Measure = ("API server writes", Unit::Count, |run| {
    run.api_writes as f64
});
const MEMORY: Measure = ("Peak memory", Unit::Bytes, |run| run.usage.peak_rss as f64);
const CPU: Measure = ("CPU", Unit::Seconds, |run| run.usage.cpu.as_secs_f64());

pub(super) fn comparison(provider: &str, figures: &Figures) -> Vec<Row> {
    let when_large = |target| match figures.size {
        5000.. => target,
        _ => Target::None,
    };
    let reads_target = match (provider, figures.size) {
        ("azure", 5000..) => Target::Part(20),
        ("azure", 500..) => Target::Part(10),
        _ => Target::None,
    };
    let row =
        |(measure, unit, figure): Measure, other: Option<(&'static str, &Joined)>, target| Row {
            measure,
            unit,
            ours: figure(&figures.ours),
            other: other.map(|(who, run)| (who, figure(run))),
            target,
        };
    let default = figures.default.as_ref().map(|run| (UPSTREAM, run));
    let tuned = figures.tuned.as_ref().map(|run| (TUNED, run));
    let third = when_large(Target::Part(3));
    let mut rows = vec![Row {
        other: figures.floor.map(|floor| ("floor", floor.as_secs_f64())),
        ..row(TIME, None, when_large(Target::Times(1.25)))
    }];
    let upstreams = [default, tuned].into_iter().flatten();
    rows.extend(upstreams.map(|other| row(TIME, Some(other), Target::None)));
    rows.extend([
        row(READS, tuned, reads_target),
        row(WRITES, tuned, Target::None),
        row(MEMORY, tuned, third),
        row(CPU, tuned, third),
    ]);
    if let Some(rest) = &figures.rest {
        let count = |measure, ours, target| Row {
            measure,
            unit: Unit::Count,
            ours,
            other: None,
            target,
        };
        let per_thousand = rest.cloud_calls_per_refresh * 1000.0 / figures.size as f64;
        let allowed = if provider == "azure" { 35.0 } else { 20.0 };
        rows.extend([
            count("At rest: writes", rest.writes as f64, Target::AtMost(0.0)),
            count(
                "At rest: cloud calls a refresh, per 1,000 Nodes",
                per_thousand,
                when_large(Target::AtMost(allowed)),
            ),
        ]);
    }
    rows
}

pub(super) fn notes(figures: &Figures) -> Vec<String> {
    let note = |(who, run): (&str, &Option<Joined>)| {
        let run = run.as_ref().filter(|run| run.initialized < figures.size)?;
        Some(format!(
            "The run `{who}` was stopped after {:.0?} with {} initialised: in full it takes longer, and costs more.",
            run.time, run.initialized
        ))
    };
    let runs = [(UPSTREAM, &figures.default), (TUNED, &figures.tuned)];
    runs.into_iter().filter_map(note).collect()
}

pub(super) fn growth(small: &Figures, large: &Figures) -> Vec<Row> {
    let factor = large.size as f64 / small.size as f64;
    let row = |(measure, unit, figure): Measure| {
        Row::growth(
            measure,
            unit,
            [&small.ours, &large.ours].map(figure),
            factor,
        )
    };
    let mut rows = Vec::from([TIME, CPU, MEMORY].map(row));
    // How much of the growth in time is the API server's own.
    if let (Some(small), Some(large)) = (small.floor, large.floor) {
        let times = [small, large].map(|time| time.as_secs_f64());
        rows.push(Row {
            target: Target::None,
            ..Row::growth(
                "The floor's time, without kubemoor",
                Unit::Seconds,
                times,
                factor,
            )
        });
    }
    rows
}
