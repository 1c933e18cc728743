//! Work in a cluster whose Services have their load balancers already.
//!
//! kubemoor builds those for every contender, on a cloud that answers at once. Upstream then takes
//! them over, as it would after a hand-back.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kubemoor_lab::Process;
use kubemoor_sim::CallKind;
use serde_json::json;
use tokio::time::{sleep, sleep_until};

use super::services::{Fleet, ONLY_SERVICES, PORT, QUIET};
use crate::kubelets;
use crate::meter::{self, Meter, READS, SECONDS};
use crate::results::{Figures, prefixed};
use crate::session::Trial;
use crate::stage::{SETTLE, Stage, WRITE_TIME, initialized_node};

/// Shorter than the default, but longer than the life of the listings that Services share.
const DRIFT_PERIOD: Duration = Duration::from_secs(60);
/// Keeps a check for drift out of what is counted for another piece of work.
const NO_DRIFT: &str = "--service-reconciliation-period=24h";
const NODES_FOR_EACH_SERVICE: usize = 5;
const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

async fn build(fleet: &mut Fleet<'_>) -> Result<()> {
    let stage = fleet.stage;
    let program = stage.kubemoor(&["controller"])?.arg(ONLY_SERVICES);
    let builder = stage.start(&program, "services").await?;
    let building = async {
        fleet.serve(stage.trial.run.size).await?;
        stage.silence(SETTLE * 2).await;
        Ok(())
    };
    let built = stage.finishes(&builder, building).await?;
    ensure!(built, "the set-up ran out of time");
    fleet.verify()
}

/// Builds the load balancers, and returns the contender once it has checked them all.
async fn establish(fleet: &mut Fleet<'_>) -> Result<Process> {
    build(fleet).await?;
    let mut program = fleet.stage.contender()?.arg(ONLY_SERVICES);
    if !fleet.stage.trial.is_upstream() {
        program = program.arg(NO_DRIFT);
    }
    let (controller, _) = fleet.restart(&program).await?;
    fleet.stage.trial.tell("is set up");
    Ok(controller)
}

pub(super) async fn drift(trial: &Trial<'_>) -> Result<()> {
    let stage = Stage::new(trial).await?;
    let mut fleet = Fleet::new(&stage).await?;
    build(&mut fleet).await?;
    stage.set_pace(Duration::ZERO);
    let period = trial.rest(DRIFT_PERIOD);
    let flag = format!("--service-reconciliation-period={}s", period.as_secs());
    let program = stage.contender()?.args([ONLY_SERVICES, &flag]);
    let controller = stage.start(&program, "services").await?;
    // Each sample is one period long, and has a pass near its middle.
    sleep_until((controller.started() + period * 2 / 3).into()).await;
    while trial.lacks_samples() {
        let meter = Meter::start(&stage, &controller)?;
        sleep(period).await;
        let mut sample = meter.read(Instant::now(), 0)?;
        ensure!(sample[READS] > 0.0, "a period went by with no check");
        sample.remove(SECONDS);
        trial.save(sample)?;
    }
    Ok(())
}

pub(super) async fn backends(trial: &Trial<'_>) -> Result<()> {
    let stage = Stage::new(trial).await?;
    let mut fleet = Fleet::new(&stage).await?;
    // On Azure, a machine that came later would be born into the pool, and need no write.
    let mut spares = stage.cloud.add_machines(trial.session.samples);
    let controller = establish(&mut fleet).await?;
    while trial.lacks_samples() {
        let machine = spares.pop().context("no machine is left")?;
        let name = &machine.node_name;

        fleet.backends.insert(name.clone());
        let join = async {
            stage
                .lab
                .create_node(initialized_node(&machine))
                .await
                .map(drop)
        };
        let mut sample = prefixed("join", follow_nodes(&fleet, &controller, join).await?);

        fleet.backends.remove(name);
        let nodes = stage.lab.nodes();
        let leave = async { Ok(nodes.delete(name, &Default::default()).await.map(drop)?) };
        let left = follow_nodes(&fleet, &controller, leave).await?;
        sample.extend(prefixed("leave", left));
        trial.save(sample)?;
    }
    Ok(())
}

/// Makes a change of Nodes, and waits until every Service has just the fleet's backends.
async fn follow_nodes(
    fleet: &Fleet<'_>,
    controller: &Process,
    change: impl Future<Output = Result<()>>,
) -> Result<Figures> {
    let stage = fleet.stage;
    stage.set_pace(WRITE_TIME);
    let meter = Meter::start(stage, controller)?;
    change.await?;
    let mut pending = Vec::from_iter(fleet.addresses.values());
    let mut ended = meter.began;
    let following = async {
        while !pending.is_empty() {
            sleep(WRITE_TIME / 2).await;
            // A look at every Service is slow, so the log tells when the work was done.
            let writes = meter::arrivals(stage.cloud.server().log(), CallKind::Write);
            let last = writes.last().map_or(meter.began, |at| *at + WRITE_TIME);
            ended = last.min(Instant::now());
            while pending.pop_if(|it| fleet.serves(it, PORT)).is_some() {}
        }
        stage.silence(QUIET).await;
        Ok(())
    };
    if !stage.finishes(controller, following).await? {
        pending.retain(|it| !fleet.serves(it, PORT));
    }
    if !pending.is_empty() {
        ended = Instant::now();
    }
    meter.read(ended, pending.len())
}

pub(super) async fn change(trial: &Trial<'_>) -> Result<()> {
    let stage = Stage::new(trial).await?;
    let mut fleet = Fleet::new(&stage).await?;
    let controller = establish(&mut fleet).await?;
    for (port, (name, address)) in (PORT + 1..).zip(fleet.addresses.iter().cycle()) {
        if !trial.lacks_samples() {
            break;
        }
        stage.set_pace(Duration::ZERO);
        let meter = Meter::start(&stage, &controller)?;
        let ports = json!({"spec": {"ports": [{"name": "tcp", "port": port}]}});
        stage.lab.edit_service(name, ports).await?;
        let changing = async {
            stage.silence(SETTLE * 2).await;
            while !fleet.serves(address, port) {
                stage.silence(SETTLE * 2).await;
            }
            Ok(())
        };
        let finished = stage.finishes(&controller, changing).await?;
        let mut sample = meter.read(Instant::now(), usize::from(!finished))?;
        sample.remove(SECONDS);
        trial.save(sample)?;
    }
    Ok(())
}

pub(super) async fn explain(trial: &Trial<'_>) -> Result<()> {
    let stage = Stage::new(trial).await?;
    let mut fleet = Fleet::new(&stage).await?;
    build(&mut fleet).await?;
    // The simulator could not hold millions of members, so the other Nodes are no backends.
    let others = trial.run.size * NODES_FOR_EACH_SERVICE - fleet.backends.len();
    let machines = stage.cloud.add_machines(others);
    let body = |machine| kubelets::body(&initialized_node(machine).label(EXCLUDED, "true"));
    let bodies = machines.iter().map(body).collect();
    kubelets::register(&stage.lab.client(), bodies, |_, _| {}).await?;

    let node = format!("node/{}", fleet.backends.first().context("no Node")?);
    let commands: [(&str, &[&str]); 3] = [
        ("plan", &["plan"]),
        ("explain a Node", &["explain", &node]),
        ("explain a Service", &["explain", "service/default/web-0"]),
    ];
    while trial.lacks_samples() {
        let mut sample = Figures::new();
        for (part, command) in commands {
            stage.forget_calls()?;
            let output = stage.kubemoor(command)?.output().await?;
            // `plan` exits with 3, since the Nodes lack some addresses and labels.
            ensure!(
                matches!(output.code, Some(0 | 3)),
                "{part} exited with {:?}: {}",
                output.code,
                output.stderr
            );
            sample.extend(prefixed(part, meter::calls(&stage)?));
        }
        trial.save(sample)?;
    }
    Ok(())
}
