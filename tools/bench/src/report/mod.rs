//! The samples as tables of medians, the targets' verdicts, and a chart.

mod chart;
mod targets;

use std::collections::BTreeSet;

use self::chart::Line;
use crate::meter::{CPU, PEAK, READS, SECONDS};
use crate::plan::{Contender, Run, Work, word};
use crate::results::{Results, Spread};

/// A figure of a set-up: work, size, quotas, and the figure's name.
type Figure = (Work, usize, bool, &'static str);

/// Each line's label, and kubemoor's figure. Upstream's is the same one, from a run without quotas
/// where there is one: that is upstream at its best.
const CHARTED: [(&str, Figure); 12] = [
    ("500 Nodes join: time", (Work::Nodes, 500, true, SECONDS)),
    ("5,000 Nodes join: time", (Work::Nodes, 5000, true, SECONDS)),
    ("5,000 Nodes join: CPU time", (Work::Nodes, 5000, true, CPU)),
    ("5,000 Nodes join: memory", (Work::Nodes, 5000, true, PEAK)),
    ("5,000 Nodes join: reads", (Work::Nodes, 5000, true, READS)),
    ("100 routes: time", (Work::Routes, 100, false, SECONDS)),
    ("100 Services: time", (Work::Services, 100, true, SECONDS)),
    ("100 Services: reads", (Work::Services, 100, true, READS)),
    (
        "Restart over 100 Services: reads",
        (Work::Services, 100, true, "restart: cloud reads"),
    ),
    (
        "A Node joins under 500 Services: time",
        (Work::Backends, 500, true, "join: seconds"),
    ),
    (
        "A Node joins under 500 Services: calls",
        (Work::Backends, 500, true, "join: cloud calls"),
    ),
    ("The agent: RSS", (Work::AgentRest, 1, false, "RSS MiB")),
];

fn median(results: &Results, figure: Figure, cloud: &str, contender: Contender) -> Option<f64> {
    let (work, size, quotas, name) = figure;
    let run = Run {
        work,
        size,
        quotas,
        cloud: cloud.to_owned(),
        contender,
    };
    Some(results.spread(&run, name)?.median)
}

pub(crate) fn chart(results: &Results) -> String {
    let line = |(label, figure): (&'static str, Figure)| {
        let (work, size, _, name) = figure;
        Line::new(label, |cloud| {
            let upstream = |figure| median(results, figure, cloud, Contender::Upstream);
            let mut theirs = upstream(figure);
            // A quota spreads Services out, and so both sides must have met it.
            if work != Work::Services {
                theirs = upstream((work, size, false, name)).or(theirs);
            }
            Some(median(results, figure, cloud, Contender::Kubemoor)? / theirs?)
        })
    };
    chart::draw(&Vec::from_iter(CHARTED.into_iter().filter_map(line)))
}

/// A table for each work, size and state of the quotas, and then one of the targets.
pub(crate) fn markdown(results: &Results) -> String {
    let (runs, mut text) = (results.runs(), String::new());
    for runs in runs.chunk_by(|a, b| a.topic() == b.topic()) {
        let heading = |run: &Run| {
            let (contender, samples) = (word(&run.contender), results.count(run));
            format!("{} {contender}, {samples} samples", run.cloud)
        };
        let names = BTreeSet::from_iter(runs.iter().flat_map(|run| results.names(run)));
        let rows = names.iter().map(|name| {
            let cell = |run| results.spread(run, name).map(cell).unwrap_or_default();
            Vec::from_iter([name.clone()].into_iter().chain(runs.iter().map(cell)))
        });
        let header = ["Median (range)".to_owned()].into_iter();
        let header = Vec::from_iter(header.chain(runs.iter().map(heading)));
        text += &table(&runs[0].topic(), &header, rows);
    }
    let header = ["Target", "Cloud", "kubemoor", "At most", "Verdict"].map(String::from);
    text + &table("Targets", &header, targets::rows(results))
}

fn table(title: &str, header: &[String], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let line = |cells: &[String]| format!("| {} |\n", cells.join(" | "));
    let rule = format!("|---|{}\n", "--:|".repeat(header.len() - 1));
    let rows: String = rows.into_iter().map(|row| line(&row)).collect();
    format!("### {title}\n\n{}{rule}{rows}\n", line(header))
}

fn cell(spread: Spread) -> String {
    let [median, least, most] = [spread.median, spread.least, spread.most].map(number);
    match least == most {
        true => median,
        false => format!("{median} ({least} to {most})"),
    }
}

/// To three significant digits, but a whole number in full.
fn number(value: f64) -> String {
    let decimals = match value.fract() == 0.0 {
        true => 0,
        false => (2.0 - value.abs().log10().floor()).max(0.0) as usize,
    };
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::figures;

    #[test]
    fn a_target_is_judged_only_when_both_of_its_figures_are_there() {
        let results = Results::default();
        let add = |contender, mebibytes| {
            let run = Run {
                work: Work::AgentRest,
                size: 1,
                quotas: false,
                cloud: "azure".into(),
                contender,
            };
            results.add(run, figures([("RSS MiB", mebibytes)])).unwrap();
            markdown(&results)
        };
        assert!(!add(Contender::Kubemoor, 10.0).contains("| azure |"));
        assert!(!chart(&results).contains("The agent"));
        assert!(add(Contender::Upstream, 60.0).contains("| azure | 10 | 9 | MISSED |"));
        assert!(chart(&results).contains("The agent"));
        let text = add(Contender::Kubemoor, 7.5);
        assert!(text.contains("| azure | 8.75 | 9 | holds |"), "{text}");
        assert!(
            text.contains("| RSS MiB | 8.75 (7.50 to 10) | 60 |"),
            "{text}"
        );
    }
}
