//! The targets, each as a figure of kubemoor's and the most that it may be.

use kubemoor_sim::PROVIDERS;

use super::{Figure, median, number};
use crate::meter::{CALLS, CPU, READS, SECONDS, WRITES};
use crate::plan::{ANY_CLOUD, Contender, Work};
use crate::results::Results;
use crate::stage::WRITE_TIME;

/// One cloud's targets. Those that lack a figure are left out.
struct Targets<'a> {
    results: &'a Results,
    cloud: &'a str,
    rows: Vec<Vec<String>>,
}

pub(super) fn rows(results: &Results) -> Vec<Vec<String>> {
    let of_cloud = |cloud| {
        let mut targets = Targets {
            results,
            cloud,
            rows: Vec::new(),
        };
        targets.nodes();
        targets.services();
        targets.established();
        targets.growth();
        targets.footprint();
        targets.rows
    };
    let clouds = PROVIDERS.into_iter().chain([ANY_CLOUD]);
    let mut rows = Vec::from_iter(clouds.flat_map(of_cloud));
    rows.sort_by(|a, b| a[0].cmp(&b[0]));
    rows
}

impl Targets<'_> {
    fn ours(&self, figure: Figure) -> Option<f64> {
        median(self.results, figure, self.cloud, Contender::Kubemoor)
    }

    fn upstream(&self, figure: Figure) -> Option<f64> {
        median(self.results, figure, self.cloud, Contender::Upstream)
    }

    /// Quotas can only slow upstream down, and add retries to its calls.
    fn upstream_at_best(&self, (work, size, _, name): Figure) -> Option<f64> {
        let with_quotas = |quotas| self.upstream((work, size, quotas, name));
        with_quotas(false).or(with_quotas(true))
    }

    fn floor(&self, (work, size, _, name): Figure) -> Option<f64> {
        let figure = (work, size, false, name);
        median(self.results, figure, ANY_CLOUD, Contender::Floor)
    }

    /// kubemoor's `figure` may be `factor` times `base`.
    fn hold(&mut self, target: &str, figure: Figure, factor: f64, base: Option<f64>) {
        if let Some((ours, limit)) = self.ours(figure).zip(base.map(|it| it * factor)) {
            let verdict = if ours <= limit { "holds" } else { "MISSED" };
            let row = [target, self.cloud, &number(ours), &number(limit), verdict];
            self.rows.push(row.map(String::from).into());
        }
    }

    fn nodes(&mut self) {
        for size in [500, 5000] {
            let time = (Work::Nodes, size, true, SECONDS);
            let target = format!("{size} Nodes: no slower than upstream");
            self.hold(&target, time, 1.0, self.upstream_at_best(time));
            let target = format!("{size} Nodes: 1.1 times the floor");
            self.hold(&target, time, 1.1, self.floor(time));
        }
        let time = (Work::LoneNode, 1, true, "50 ms reads: ms");
        let reading = self.ours((Work::LoneNode, 1, true, "50 ms reads: ms of cloud reads"));
        let least = reading.zip(self.floor(time)).map(|(a, b)| a + b);
        self.hold("One Node: twice its reads and writes", time, 2.0, least);
    }

    fn services(&mut self) {
        let figure = |name| (Work::Services, 100, true, name);
        let chain = self.ours((Work::Services, 1, false, "longest chain of writes"));
        let chain = chain.map(|writes| writes * WRITE_TIME.as_secs_f64());
        let quota = match self.cloud {
            "aws" => bucket_time(100.0, 10.0, 0.2),
            "azure" => bucket_time(self.ours(figure(WRITES)).unwrap_or(0.0), 200.0, 10.0),
            _ => 0.0,
        };
        let target = "100 Services: 1.25 times the chain of writes or the quota";
        self.hold(target, figure(SECONDS), 1.25, chain.map(|it| it.max(quota)));
        let target = "100 Services, no quotas: 1.25 times the chain of writes";
        self.hold(target, (Work::Services, 100, false, SECONDS), 1.25, chain);
        for (quotas, label) in [(true, ""), (false, ", no quotas")] {
            let reads = (Work::Services, 100, quotas, READS);
            let target = format!("100 Services{label}: a fifth of upstream's reads");
            self.hold(&target, reads, 0.2, self.upstream(reads));
        }

        // AWS has no listing of its balancers' attributes.
        let reads = Some(if self.cloud == "aws" { 130.0 } else { 30.0 });
        self.hold("Restart: reads", figure("restart: cloud reads"), 1.0, reads);
        self.hold("Drift: reads", (Work::Drift, 100, true, READS), 1.0, reads);
    }

    fn established(&mut self) {
        for name in ["join: seconds", "leave: seconds"] {
            let time = (Work::Backends, 500, true, name);
            let fifth = self.upstream(time).map(|it| it / 5.0);
            let quota = (self.cloud == "aws").then(|| 1.25 * bucket_time(500.0, 20.0, 4.0));
            let limit = fifth.into_iter().chain(quota).reduce(f64::max);
            let target = format!("500 Services, {name}: a fifth of upstream's, or the quota");
            self.hold(&target, time, 1.0, limit);
        }
        for name in [CPU, CALLS] {
            let among = |size| (Work::Change, size, true, name);
            let target = format!("One change among 1000: 1.5 times the {name} among 100");
            self.hold(&target, among(1000), 1.5, self.ours(among(100)));
        }
        let reads = |name| (Work::Explain, 1000, false, name);
        for name in [
            "explain a Node: cloud reads",
            "explain a Service: cloud reads",
        ] {
            let plan = self.ours(reads("plan: cloud reads"));
            self.hold(
                &format!("{name}: a tenth of plan's"),
                reads(name),
                0.1,
                plan,
            );
        }
    }

    fn growth(&mut self) {
        for (work, small, quotas) in [
            (Work::Nodes, 500, true),
            (Work::Routes, 100, false),
            (Work::Services, 100, false),
        ] {
            let cpu = |size| (work, size, quotas, CPU);
            let target = format!("Ten times the {work:?}: 11 times the CPU");
            self.hold(&target, cpu(small * 10), 11.0, self.ours(cpu(small)));
        }
    }

    fn footprint(&mut self) {
        let rss = (Work::AgentRest, 1, false, "RSS MiB");
        self.hold(
            "Agent: 0.15 of upstream's RSS",
            rss,
            0.15,
            self.upstream(rss),
        );
        let time = (Work::Credentials, 1, false, "ms");
        let target = "Credentials: a third of upstream's time";
        self.hold(target, time, 1.0 / 3.0, self.upstream(time));
        // The first half hour is for caches to fill.
        let memory = |name| (Work::Churn, 60, false, name);
        let (fourth, last) = (
            memory("part 4: anonymous MiB"),
            memory("part 6: anonymous MiB"),
        );
        let target = "Churn: 2% of growth from the fourth part to the sixth";
        self.hold(target, last, 1.02, self.ours(fourth));
    }
}

/// The seconds in which a token bucket lets `calls` through.
fn bucket_time(calls: f64, burst: f64, per_second: f64) -> f64 {
    (calls - burst).max(0.0) / per_second
}
