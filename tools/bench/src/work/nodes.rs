//! Nodes that join a cluster with no agent: many at once, or one alone.

use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::channel::mpsc::unbounded;
use futures::{Stream, StreamExt, TryStreamExt};
use kube::Client;
use kubemoor_lab::Process;
use kubemoor_sim::{CallKind, Machine};
use tokio::time::{sleep, timeout};

use crate::floor;
use crate::kubelets::{self, CONCURRENCY, Progress};
use crate::meter::{self, Meter, READS, SECONDS};
use crate::plan::Contender;
use crate::results::{Figures, figures, prefixed};
use crate::session::Trial;
use crate::stage::{SETTLE, Stage};

/// How long a cloud's read takes in each part of a lone Node's sample.
const READ_TIMES: [(&str, Duration); 2] = [
    ("instant reads", Duration::ZERO),
    ("50 ms reads", Duration::from_millis(50)),
];
/// Between lone Nodes, so that each finds the controller idle.
const IDLE: Duration = Duration::from_millis(1500);

/// `None` for the floor.
async fn start(stage: &Stage<'_>) -> Result<Option<Process>> {
    if stage.trial.run.contender == Contender::Floor {
        return Ok(None);
    }
    stage.set_pace(Duration::ZERO);
    let program = stage.contender()?;
    let program = program.arg("--controllers=cloud-node,cloud-node-lifecycle");
    Ok(Some(stage.start(&program, "nodes").await?))
}

pub(super) async fn crowd(trial: &Trial<'_>) -> Result<()> {
    let stage = Stage::new(trial).await?;
    let controller = start(&stage).await?;
    let machines = stage.cloud.add_machines(trial.run.size);
    let bodies = machines.iter().map(kubelets::registration).collect();
    let (client, mut progress) = (stage.lab.client(), Progress::default());
    let sample = match &controller {
        Some(controller) => {
            let meter = Meter::start(&stage, controller)?;
            let joining = join(&client, &machines, bodies, &mut progress, |_, _| {});
            stage.finishes(controller, joining).await?;
            let ended = progress.nearly_all_at.unwrap_or_else(Instant::now);
            sleep(SETTLE).await;
            meter.read(ended, machines.len() - progress.initialized)?
        }
        None => {
            let (bare, (sender, created)) = (stage.lab.client_as(&stage.user)?, unbounded());
            let tell = move |index, reply| drop(sender.unbounded_send((index, reply)));
            let write = async |(index, reply): (usize, String)| {
                floor::initialize(&bare, &machines[index], &reply).await
            };
            let began = Instant::now();
            tokio::try_join!(
                join(&client, &machines, bodies, &mut progress, tell),
                created.map(Ok).try_for_each_concurrent(CONCURRENCY, write),
            )?;
            let ended = progress.nearly_all_at.context("no Node was initialised")?;
            figures([(SECONDS, (ended - began).as_secs_f64())])
        }
    };
    drop(controller);
    ensure!(progress.initialized > 0, "no Node was initialised");
    if progress.initialized == machines.len() {
        kubelets::verify(&stage.lab, &machines).await?;
    }
    trial.save(sample)
}

/// Registers the Nodes, and keeps them alive until all are initialised.
async fn join(
    client: &Client,
    machines: &[Machine],
    bodies: Vec<Vec<u8>>,
    progress: &mut Progress,
    created: impl Fn(usize, String),
) -> Result<()> {
    let joining = async {
        tokio::try_join!(
            kubelets::register(client, bodies, created),
            progress.follow(client, machines.len())
        )
    };
    tokio::select! {
        joined = joining => joined.map(drop),
        failed = kubelets::heartbeats(client, machines) => failed,
    }
}

pub(super) async fn lone(trial: &Trial<'_>) -> Result<()> {
    let stage = Stage::new(trial).await?;
    let _controller = start(&stage).await?;
    let (client, bare) = (stage.lab.client(), stage.lab.client_as(&stage.user)?);
    let mut lone = Lone {
        initialized: pin!(kubelets::initialized(&client).await?),
        bare: (trial.run.contender == Contender::Floor).then_some(bare),
        machines: Vec::new(),
        stage: &stage,
    };
    // The first Node pays for connections and for signing in.
    lone.join(Duration::ZERO).await?;
    while trial.lacks_samples() {
        let mut sample = Figures::new();
        for (part, read_time) in READ_TIMES {
            sample.extend(prefixed(part, lone.join(read_time).await?));
        }
        // Upstream writes the addresses after it has lifted the taint.
        sleep(SETTLE / 2).await;
        kubelets::verify(&stage.lab, &lone.machines).await?;
        trial.save(sample)?;
    }
    Ok(())
}

struct Lone<'a, S> {
    stage: &'a Stage<'a>,
    initialized: S,
    /// The floor's client, if the floor is the contender.
    bare: Option<Client>,
    machines: Vec<Machine>,
}

impl<S: Stream<Item = ()> + Unpin> Lone<'_, S> {
    /// Times a new Node from the reply to its registration until a watch shows it initialised.
    async fn join(&mut self, read_time: Duration) -> Result<Figures> {
        let Stage { cloud, lab, .. } = self.stage;
        sleep(IDLE).await;
        cloud.server().set_latency(read_time, Duration::ZERO);
        let machine = cloud.add_machines(1).pop().context("no machine")?;
        self.stage.forget_calls()?;
        let created = kubelets::create(&lab.client(), kubelets::registration(&machine)).await?;
        let began = Instant::now();
        if let Some(bare) = &self.bare {
            floor::initialize(bare, &machine, &created).await?;
        }
        let seen = timeout(self.stage.trial.session.timeout, self.initialized.next()).await;
        let took = began.elapsed();
        seen.ok().flatten().context("the Node stayed tainted")?;
        self.machines.push(machine);
        let reads = meter::arrivals(cloud.server().log(), CallKind::Read);
        let reading = read_time * u32::try_from(meter::longest_chain(&reads, read_time))?;
        Ok(figures([
            ("ms", took.as_secs_f64() * 1e3),
            ("ms of cloud reads", reading.as_secs_f64() * 1e3),
            (READS, reads.len() as f64),
        ]))
    }
}
