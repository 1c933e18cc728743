//! A week of churn on the paused clock, over which the controller's heap must stay level.
//!
//! In each step, one cloud gains and loses a Node and a Service, and another Service changes. The
//! clocks then leap to the next step: what expires does so on time, but a timer that would have
//! fired many times meanwhile fires once.

use std::{any::Any, collections::VecDeque, env, num::NonZeroU32, time::Duration};

use anyhow::{Context, Result, ensure};
use kube::api::{DeleteParams, PostParams};
use kubemoor_lab::{Admin, NodeFixture, ServiceFixture, ingress_addresses};
use kubemoor_sim::{AwsCloud, Cloud};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{
    journal,
    script::{Extent, Script},
    stage::{Cluster, Lockstep, Pace, Stage, create_roots},
};

const DAY: Duration = Duration::from_secs(24 * 3600);
/// A leap would lose the Lease. The periods are the defaults, which the stage shortens.
const FLAGS: [&str; 5] = [
    "--leader-elect=false",
    "--route-reconciliation-period=5m",
    "--service-reconciliation-period=5m",
    "--node-status-update-frequency=5m",
    "--node-deletion-grace=2s",
];
/// How many Nodes each cloud has between steps, and how many Services.
const LIVING: usize = 2;
const PATIENCE: Duration = Duration::from_secs(300);
const LOOK_EVERY: Duration = Duration::from_secs(1);
const SETTLE: Duration = Duration::from_secs(2);
const IDLE: Duration = Duration::from_secs(25);
/// The bytes by which the heap may grow in three days. The capacities of tables vary by about this much.
const NOISE: isize = 8 << 10;

/// Plays `rounds` steps a day on each of the seed's clouds. Gives the least heap of each day.
pub(crate) fn play(seed: u64, rounds: NonZeroU32) -> Result<Vec<isize>> {
    journal::start();
    fastrand::seed(seed);
    let script = Script::draw(seed, Extent::default());
    let folder = env::home_dir().context("a run needs a home of its own")?;
    let (roots, lockstep) = (create_roots()?, Lockstep::default());
    let days = lockstep.run(async {
        let (cluster, pace) = (Cluster::stand_in(seed, &folder).await?, Pace::PAUSED_CLOCK);
        let replica = |name, mut args: Vec<String>| {
            args.extend(FLAGS.map(String::from));
            lockstep.replica(name, args)
        };
        let stage = Stage::build(&script, cluster, pace, &folder, &roots, replica).await?;
        // Nothing revives it, so a controller that exits fails the week and can't start afresh.
        stage.replicas[0].revive()?;
        live(&stage, &lockstep, rounds).await
    })?;
    ensure!(is_level(&days), "the heap grows, day by day: {days:?}");
    Ok(days
        .into_iter()
        .flat_map(|day| day.into_iter().min())
        .collect())
}

/// Takes the heap after each step of each day. The first two days are for caches to fill.
///
/// A connection that happens to be open adds 36 KiB to one reading, while a leak raises them all.
/// So each step counts with the lesser of two days, and the middle one of the steps decides.
fn is_level(days: &[Vec<isize>]) -> bool {
    let [_, _, third, fourth, _, sixth, seventh] = days else {
        return false;
    };
    let growth = |step: usize| sixth[step].min(seventh[step]) - third[step].min(fourth[step]);
    let mut growths = Vec::from_iter((0..third.len()).map(growth));
    growths.sort_unstable();
    growths
        .get(growths.len() / 2)
        .is_some_and(|it| *it <= NOISE)
}

async fn live(stage: &Stage, lockstep: &Lockstep, rounds: NonZeroU32) -> Result<Vec<Vec<isize>>> {
    let admin = Admin(stage.cluster.client.clone());
    let clouds = stage.accounts.iter().map(|it| Population::new(&*it.cloud));
    let mut populations = Vec::from_iter(clouds);
    let spacing = DAY / rounds.get() / u32::try_from(populations.len())?;
    let mut days = Vec::new();
    for _ in 0..7 {
        let mut heaps = Vec::new();
        for _ in 0..rounds.get() {
            for population in &mut populations {
                let next = Instant::now() + spacing;
                population.step(&admin).await?;
                // Trailing calls end, and then idle connections close and give up their buffers.
                sleep(SETTLE).await;
                lockstep.leap(IDLE).await;
                sleep(SETTLE).await;
                heaps.push(lockstep.heap());
                tracing::info!("the heap holds {} bytes", lockstep.heap());
                lockstep.leap(next - Instant::now()).await;
            }
        }
        days.push(heaps);
    }
    Ok(days)
}

/// One cloud's Nodes and Services by name, the oldest first.
struct Population<'a> {
    cloud: &'a dyn Cloud,
    living: VecDeque<(String, String)>,
    steps: usize,
}

impl<'a> Population<'a> {
    fn new(cloud: &'a dyn Cloud) -> Self {
        Self {
            cloud,
            living: VecDeque::new(),
            steps: 0,
        }
    }

    /// Returns once the controller has served what came, and removed what went.
    async fn step(&mut self, admin: &Admin) -> Result<()> {
        self.cloud.server().log().reset();
        if let Some(aws) = (self.cloud as &dyn Any).downcast_ref::<AwsCloud>() {
            aws.forget_terminated();
        }
        if let Some((_, service)) = self.living.back() {
            let ranges = json!({"spec": {"loadBalancerSourceRanges": ["192.0.2.0/24"]}});
            admin.edit_service(service, ranges).await?;
        }
        let (node, service) = self.add(admin).await?;
        let gone = self.remove_oldest(admin).await?;
        let (nodes, services) = (admin.nodes(), admin.services("default"));
        let deadline = Instant::now() + PATIENCE;
        loop {
            sleep(LOOK_EVERY).await;
            let mut is_done = json!(nodes.get(&node).await?.status)
                .to_string()
                .contains("RouteCreated")
                && !ingress_addresses(&services.get(&service).await?).is_empty();
            if let Some((node, service)) = gone.as_ref().filter(|_| is_done) {
                is_done = nodes.get_opt(node).await?.is_none()
                    && services.get_opt(service).await?.is_none();
            }
            if is_done {
                return Ok(());
            }
            ensure!(
                Instant::now() < deadline,
                "the step of {service} never ends"
            );
        }
    }

    async fn add(&mut self, admin: &Admin) -> Result<(String, String)> {
        self.steps += 1;
        let provider = self.cloud.provider();
        let machine = self.cloud.add_machines(1).pop().context("no machine")?;
        let node = NodeFixture::new(&machine.node_name).provider_id(&machine.provider_id);
        let node = serde_json::from_value(node.json().clone())?;
        admin.nodes().create(&PostParams::default(), &node).await?;
        let name = format!("{provider}-{:05}", self.steps);
        let service = ServiceFixture::new(&name).annotation("kubemoor.io/cloud", provider);
        admin.create_service(service).await?;
        let names = (machine.node_name, name);
        self.living.push_back(names.clone());
        Ok(names)
    }

    async fn remove_oldest(&mut self, admin: &Admin) -> Result<Option<(String, String)>> {
        let is_spare = self.living.len() > LIVING;
        let Some((node, service)) = self.living.pop_front_if(|_| is_spare) else {
            return Ok(None);
        };
        admin.delete_service(&service).await?;
        self.cloud.delete_machine(&node)?;
        // Every other Node is left for the controller to delete.
        match self.steps % 2 {
            0 => admin.set_ready(&node, false).await?,
            _ => drop(
                admin
                    .nodes()
                    .delete(&node, &DeleteParams::default())
                    .await?,
            ),
        }
        Ok(Some((node, service)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_leak_counts_and_the_warm_up_and_an_open_connection_do_not() {
        let week = |heaps: [isize; 7]| heaps.map(|it| vec![it * NOISE / 2; 3]);
        assert!(!is_level(&week([0, 1, 2, 3, 4, 5, 6])));
        let mut level = week([0, 5, 9, 9, 9, 9, 9]);
        level[6][0] += 5 * NOISE;
        assert!(is_level(&level));
    }
}
