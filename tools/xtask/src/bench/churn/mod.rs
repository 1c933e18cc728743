//! `bench churn`: one controller for three clouds, while Nodes and Services come, change and go.

mod population;

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kubemoor_lab::{Lab, Process, Program, Rights, Usage};
use kubemoor_sim::{PROVIDERS, SeveralClouds, start_cloud};
use tokio::time::{MissedTickBehavior, interval};

use self::population::Population;
use super::join;
use super::report::Section;
use super::row::{Row, Target, Unit};
use super::session::{Session, Turn};

const USER: &str = "contender";
const FLAGS: [&str; 9] = [
    "--cluster-name=kubernetes",
    "--cluster-cidr=100.64.0.0/10",
    "--allocate-node-cidrs",
    "--controllers=*,nodeipam",
    "--configure-cloud-routes",
    "--node-deletion-grace=2s",
    "--node-monitor-period=2s",
    "--leader-elect=false",
    "--secure-port=0",
];
/// The allocator's own ebb and flow must not count as growth.
const FLAT: Target = Target::Times(1.1);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How long it goes on
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..))]
    minutes: u16,
    /// How often one of the clouds gets a new Node and a new Service
    #[arg(long, value_name = "MILLISECONDS", default_value_t = 2000, value_parser = clap::value_parser!(u64).range(1..))]
    step: u64,
}

/// The controller's usage at some time after the start.
type Sample = (Duration, Usage);

pub(super) async fn run(session: &Session, options: &Options) -> Result<()> {
    let measure = async |turn| measure(session, options, turn).await;
    if let Some(section) = session.attempt("Churn", measure).await {
        session.report.add(section);
    }
    Ok(())
}

async fn measure(session: &Session, options: &Options, turn: Turn<'_>) -> Result<Section> {
    let lab = Lab::start().await?;
    let mut clouds = Vec::new();
    for provider in PROVIDERS {
        let cloud = start_cloud(provider).await?;
        cloud.lift_limits();
        clouds.push(cloud);
    }
    let rights = Rights::azure_controller().allow("", "configmaps", "get list create");
    let user = lab.user(USER, rights).await?;
    let SeveralClouds { flags, env } = SeveralClouds::set_up(&clouds, lab.folder())?;
    let program = Program::new(&session.ours).quiet().arg("controller");
    let program = program.args(flags).args(FLAGS).arg(user.flag());
    let controller = program.envs(env).spawn()?;
    join::wait_for_watch(&lab, &controller, USER).await?;
    drop(turn);

    let populate = |cloud| Population::new(&lab, Box::as_ref(cloud));
    let mut populations: Vec<_> = clouds.iter().map(populate).collect();
    let length = Duration::from_secs(60) * options.minutes.into();
    let step = Duration::from_millis(options.step);
    let samples = churn(&controller, &mut populations, length, step).await;
    let samples = samples.with_context(|| controller.log_tail())?;
    let mut rows = memory_rows(&samples, length)?;
    let passed = |measure, count: fn(&Population<'_>) -> usize| Row {
        measure,
        unit: Unit::Count,
        ours: populations.iter().map(count).sum::<usize>() as f64,
        other: None,
        target: Target::None,
    };
    rows.extend([
        passed("Nodes that were routed and are gone", |it| it.nodes.passed),
        passed("Services that had an address and are gone", |it| {
            it.services.passed
        }),
    ]);
    let mut section = Section::new(
        format!("Churn on three clouds, {} min", options.minutes),
        rows,
    );
    section
        .notes
        .extend(populations.iter().filter_map(Population::stall));
    section.notes.push(course(&samples, length));
    Ok(section)
}

async fn churn(
    controller: &Process,
    populations: &mut [Population<'_>],
    length: Duration,
    step: Duration,
) -> Result<Vec<Sample>> {
    let (start, mut samples) = (Instant::now(), Vec::new());
    let mut ticks = interval(step);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while start.elapsed() < length {
        for population in &mut *populations {
            ticks.tick().await;
            controller.ensure_running()?;
            samples.push((start.elapsed(), controller.usage()?));
            population.step().await?;
        }
    }
    Ok(samples)
}

/// The mean of a figure over one of the equal parts of the run, counted from 0.
fn mean(samples: &[Sample], part: Duration, number: u32, figure: fn(&Usage) -> u64) -> Option<f64> {
    let window = part * number..part * (number + 1);
    let within = samples.iter().filter(|(at, _)| window.contains(at));
    let figures: Vec<_> = within.map(|(_, usage)| figure(usage) as f64).collect();
    (!figures.is_empty()).then(|| figures.iter().sum::<f64>() / figures.len() as f64)
}

/// The first quarter is the warm-up.
fn memory_rows(samples: &[Sample], length: Duration) -> Result<Vec<Row>> {
    let row = |measure, figure| {
        let quarter = |number| mean(samples, length / 4, number, figure).context("too few samples");
        anyhow::Ok(Row {
            measure,
            unit: Unit::Bytes,
            ours: quarter(3)?,
            other: Some(("second quarter", quarter(1)?)),
            target: FLAT,
        })
    };
    let (_, last) = samples.last().context("no samples")?;
    Ok(vec![
        row("Memory in the last quarter, RSS", |usage| usage.rss)?,
        row("of which anonymous", |usage| usage.anonymous)?,
        Row {
            measure: "CPU",
            unit: Unit::Seconds,
            ours: last.cpu.as_secs_f64(),
            other: None,
            target: Target::None,
        },
    ])
}

fn course(samples: &[Sample], length: Duration) -> String {
    let tenths = (0..10).filter_map(|number| mean(samples, length / 10, number, |it| it.anonymous));
    let tenths: Vec<_> = tenths
        .map(|bytes| format!("{:.2}", bytes / f64::from(1 << 20)))
        .collect();
    format!(
        "Anonymous memory in each tenth of the run, in MiB: {}.",
        tenths.join(", ")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growth_counts_only_after_the_warm_up() {
        let verdict = |bytes: fn(u64) -> u64| {
            let sample = |second| {
                let usage = Usage {
                    rss: 1000,
                    anonymous: bytes(second),
                    peak_rss: 1000,
                    cpu: Duration::ZERO,
                };
                (Duration::from_secs(second), usage)
            };
            let samples: Vec<_> = (0..100).map(sample).collect();
            let rows = memory_rows(&samples, Duration::from_secs(100)).unwrap();
            let [.., verdict] = rows[1].cells();
            verdict
        };
        assert_eq!(verdict(|second| 100 + second.min(25)), "holds");
        assert_eq!(verdict(|second| 100 + second), "MISSED");
    }
}
