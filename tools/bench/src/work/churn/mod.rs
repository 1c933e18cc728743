//! One controller for three clouds, while Nodes and Services come, change and go.

mod population;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use kubemoor_lab::{Process, Program, Rights, Usage};
use kubemoor_sim::{PROVIDERS, SeveralClouds, start_cloud};
use tokio::time::{MissedTickBehavior, interval};

use self::population::Population;
use crate::meter::{CPU, mebibytes};
use crate::results::{Figures, figures, prefixed};
use crate::session::Trial;
use crate::stage::{USER, start_lab, wait_for_watch};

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
/// How often one of the clouds gets a new Node and a new Service.
const STEP: Duration = Duration::from_secs(2);
/// Memory is given as a mean for each of this many equal parts of the run.
const PARTS: u32 = 6;

pub(super) async fn measure(trial: &Trial<'_>) -> Result<()> {
    let lab = start_lab().await?;
    let mut clouds = Vec::new();
    for provider in PROVIDERS {
        let cloud = start_cloud(provider).await?;
        cloud.lift_limits();
        clouds.push(cloud);
    }
    let rights = Rights::azure_controller().allow("", "configmaps", "get list create");
    let user = lab.user(USER, rights).await?;
    let SeveralClouds { flags, env } = SeveralClouds::set_up(&clouds, lab.folder())?;
    let program = Program::new(trial.program).quiet().arg("controller");
    let program = program.args(flags).args(FLAGS).arg(user.flag());
    let controller = program.envs(env).spawn()?;
    wait_for_watch(&lab, &controller, "nodes").await?;

    let populate = |cloud| Population::new(&lab, Box::as_ref(cloud));
    let mut populations: Vec<_> = clouds.iter().map(populate).collect();
    let length = Duration::from_secs(60) * u32::try_from(trial.run.size)?;
    let (start, mut sample) = (Instant::now(), Figures::new());
    for part in 1..=PARTS {
        let memory = churn(&controller, &mut populations, start + length * part / PARTS).await;
        let memory = memory.with_context(|| controller.log_tail())?;
        trial.tell(&format!("part {part} of {PARTS}: {memory:.2?}"));
        sample.extend(prefixed(&format!("part {part}"), memory));
    }
    if let Some(stall) = populations.iter().find_map(Population::stall) {
        bail!("{stall}\n{}", controller.log_tail());
    }
    let passed =
        |count: fn(&Population<'_>) -> usize| populations.iter().map(count).sum::<usize>() as f64;
    sample.extend(figures([
        ("Nodes that came and went", passed(|it| it.nodes.passed)),
        (
            "Services that came and went",
            passed(|it| it.services.passed),
        ),
        (CPU, controller.usage()?.cpu.as_secs_f64()),
    ]));
    trial.save(sample)
}

/// Steps the populations in turn until `end`, and gives the controller's mean memory meanwhile.
async fn churn(
    controller: &Process,
    populations: &mut [Population<'_>],
    end: Instant,
) -> Result<Figures> {
    let (mut ticks, mut readings) = (interval(STEP), Vec::new());
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while readings.is_empty() || Instant::now() < end {
        for population in &mut *populations {
            ticks.tick().await;
            readings.push(controller.usage()?);
            population.step().await?;
        }
    }
    let mean = |figure: fn(&Usage) -> u64| {
        mebibytes(readings.iter().map(figure).sum()) / readings.len() as f64
    };
    Ok(figures([
        ("RSS MiB", mean(|it| it.rss)),
        ("anonymous MiB", mean(|it| it.anonymous)),
    ]))
}
