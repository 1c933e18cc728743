//! Every run that the benchmarks make, and the flags that choose among them.

use std::fmt;

use clap::ValueEnum;
use kubemoor_sim::PROVIDERS;
use serde::{Deserialize, Serialize};

/// What is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Work {
    /// Many Nodes join at once
    Nodes,
    /// One Node joins an idle cluster that has no agent
    LoneNode,
    /// Many Nodes want a route at once
    Routes,
    /// Many Services want a load balancer at once; under quotas, a restart follows
    Services,
    /// The periodic check of load balancers that are as they should be
    Drift,
    /// A Node joins, and then leaves, under many Services
    Backends,
    /// One Service changes among many
    Change,
    /// `explain` beside `plan`, in a large cluster
    Explain,
    /// The agent, from its start until its Node is untainted
    AgentStart,
    /// The agent's memory at rest
    AgentRest,
    /// The credential provider, from its start to its answer
    Credentials,
    /// The controller's memory while Nodes and Services come and go; the size is in minutes
    Churn,
}

/// Who does the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Contender {
    Kubemoor,
    /// Upstream's program, with more workers and calls and shorter timers where it has the settings
    Upstream,
    /// A bare client that only makes kubemoor's writes
    Floor,
}

/// Whether a run needs the machine to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Load {
    /// Its time or CPU time would suffer from company
    Alone,
    /// It mostly waits for a quota or a timer, or it only counts calls
    Shared,
}

/// The cloud of a run that uses none of them, or all.
pub(crate) const ANY_CLOUD: &str = "any";

/// One set-up, of which several samples are taken.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Run {
    pub(crate) work: Work,
    pub(crate) size: usize,
    /// The cloud enforces its documented request quotas.
    pub(crate) quotas: bool,
    pub(crate) cloud: String,
    pub(crate) contender: Contender,
}

type Entry = (
    Work,
    &'static [usize],
    bool,
    &'static [&'static str],
    &'static [Contender],
    Load,
);

/// Work, sizes, quotas, clouds, contenders and load. The longest waits come first.
fn entries() -> Vec<Entry> {
    use {Contender::*, Load::*, Work::*};
    const ALL: &[&str] = &PROVIDERS;
    const BOTH: &[Contender] = &[Kubemoor, Upstream];
    vec![
        (Churn, &[60], false, &[ANY_CLOUD], &[Kubemoor], Shared),
        (Backends, &[500], true, ALL, BOTH, Shared),
        (Services, &[100], true, &["aws"], &[Kubemoor], Shared),
        (Services, &[100], true, ALL, &[Upstream], Shared),
        (Nodes, &[5000], true, ALL, &[Upstream], Shared),
        (Routes, &[1000, 100], false, ALL, &[Upstream], Shared),
        (Routes, &[100], true, ALL, BOTH, Shared),
        (Drift, &[100], true, ALL, &[Kubemoor], Shared),
        (Change, &[1000, 100], true, ALL, BOTH, Shared),
        (
            Explain,
            &[1000],
            false,
            &["aws", "gce"],
            &[Kubemoor],
            Shared,
        ),
        (Services, &[1], false, ALL, &[Kubemoor], Shared),
        (AgentRest, &[1], false, &["azure"], BOTH, Shared),
        (Nodes, &[500, 5000], true, ALL, &[Kubemoor], Alone),
        (Nodes, &[500, 5000], false, &[ANY_CLOUD], &[Floor], Alone),
        (Nodes, &[500, 5000], false, ALL, &[Upstream], Alone),
        (Nodes, &[500], true, ALL, &[Upstream], Alone),
        (LoneNode, &[1], true, ALL, BOTH, Alone),
        (LoneNode, &[1], false, &[ANY_CLOUD], &[Floor], Alone),
        (
            Services,
            &[100],
            true,
            &["azure", "gce"],
            &[Kubemoor],
            Alone,
        ),
        (Services, &[100, 1000], false, ALL, &[Kubemoor], Alone),
        // Upstream's other two controllers would take the better part of an hour for 1,000.
        (Services, &[100, 1000], false, &["aws"], &[Upstream], Alone),
        (Routes, &[100, 1000], false, ALL, &[Kubemoor], Alone),
        (AgentStart, &[1], false, &["azure"], BOTH, Alone),
        (Credentials, &[1], false, ALL, BOTH, Alone),
    ]
}

/// Which runs to make. A flag that is not given leaves out none.
#[derive(clap::Args)]
pub(crate) struct Choice {
    /// The benchmarks [default: all]
    work: Vec<Work>,
    /// Only the runs on these clouds
    #[arg(long, value_delimiter = ',', value_parser = ["azure", "aws", "gce", ANY_CLOUD])]
    cloud: Vec<String>,
    /// Only the runs of these contenders
    #[arg(long, value_delimiter = ',')]
    contender: Vec<Contender>,
    /// Only the runs of these sizes
    #[arg(long, value_delimiter = ',')]
    size: Vec<usize>,
    /// Only the runs with the cloud's quotas, or only those without
    #[arg(long, value_name = "BOOL")]
    quotas: Option<bool>,
    /// Only the runs that need the machine alone, or only the others
    #[arg(long)]
    load: Option<Load>,
    /// Use tiny sizes and short rests, to see that everything runs
    #[arg(long)]
    pub(crate) quick: bool,
}

impl Choice {
    pub(crate) fn runs(&self) -> Vec<(Run, Load)> {
        let mut runs = Vec::new();
        for (work, sizes, quotas, clouds, contenders, load) in entries() {
            for (&size, &cloud) in sizes.iter().flat_map(|size| pairs(size, clouds)) {
                runs.extend(contenders.iter().map(|&contender| {
                    let cloud = cloud.to_owned();
                    let run = Run {
                        work,
                        size,
                        quotas,
                        cloud,
                        contender,
                    };
                    (run, load)
                }));
            }
        }
        runs.retain(|(run, load)| self.admits(run, *load));
        if self.quick {
            for (run, _) in &mut runs {
                run.size = run.size.ilog10().max(1) as usize;
            }
        }
        runs
    }

    fn admits(&self, run: &Run, load: Load) -> bool {
        fn has<T: PartialEq>(chosen: &[T], value: &T) -> bool {
            chosen.is_empty() || chosen.contains(value)
        }
        has(&self.work, &run.work)
            && has(&self.cloud, &run.cloud)
            && has(&self.contender, &run.contender)
            && has(&self.size, &run.size)
            && has(self.quotas.as_slice(), &run.quotas)
            && has(self.load.as_slice(), &load)
    }
}

fn pairs<A: Copy, B>(first: A, seconds: &[B]) -> impl Iterator<Item = (A, &B)> {
    seconds.iter().map(move |second| (first, second))
}

/// The word for `value` on the command line.
pub(crate) fn word(value: &impl ValueEnum) -> String {
    let value = value.to_possible_value();
    value.map(|it| it.get_name().to_owned()).unwrap_or_default()
}

impl Run {
    /// The run without its cloud and contender.
    pub(crate) fn topic(&self) -> String {
        let quotas = if self.quotas { "on" } else { "off" };
        format!("{}, size {}, quotas {quotas}", word(&self.work), self.size)
    }
}

impl fmt::Display for Run {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (topic, contender) = (self.topic(), word(&self.contender));
        write!(out, "{topic}, {}, {contender}", self.cloud)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use clap::Parser;

    use super::*;

    fn runs(flags: &str) -> Vec<Run> {
        let words = "bench --binary=b"
            .split(' ')
            .chain(flags.split_whitespace());
        let runs = crate::Options::parse_from(words).choice.runs();
        runs.into_iter().map(|(run, _)| run).collect()
    }

    #[test]
    fn every_work_is_planned_and_no_run_twice() {
        let all = runs("");
        assert_eq!(BTreeSet::from_iter(&all).len(), all.len());
        let works = BTreeSet::from_iter(all.iter().map(|run| run.work));
        assert_eq!(works.len(), Work::value_variants().len());
    }

    #[test]
    fn flags_narrow_the_plan_together() {
        let chosen = runs("nodes --size=500 --cloud=aws --load=alone --quotas=false");
        let names = Vec::from_iter(chosen.iter().map(Run::to_string));
        assert_eq!(names, ["nodes, size 500, quotas off, aws, upstream"]);
    }
}
