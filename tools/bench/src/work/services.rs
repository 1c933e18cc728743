//! Services that want a load balancer at once, and a restart over what was built for them.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use kube::ResourceExt;
use kube::runtime::{WatchStreamExt, watcher};
use kubemoor_lab::{Process, Program, ServiceFixture, ingress_addresses};
use kubemoor_sim::{CallKind, Serving};
use tokio::time::sleep;

use crate::kubelets::CONCURRENCY;
use crate::meter::{self, Meter};
use crate::results::{Figures, prefixed};
use crate::session::Trial;
use crate::stage::{SETTLE, Stage, WRITE_TIME, initialized_node};

pub(super) const ONLY_SERVICES: &str = "--controllers=service";
/// A controller that has not called the cloud for this long is taken to be done.
pub(super) const QUIET: Duration = Duration::from_secs(4);
pub(super) const PORT: u16 = 80;
const NODES: usize = 3;
/// Each look reads the whole cloud, so of many Services only about this many are verified.
const MOST_VERIFIED: usize = 100;

/// The Services of a stage, and the Nodes that should stand behind them.
pub(super) struct Fleet<'a> {
    pub(super) stage: &'a Stage<'a>,
    pub(super) backends: BTreeSet<String>,
    /// By Service, for those that have one.
    pub(super) addresses: BTreeMap<String, String>,
    /// When each Service was first seen with a finalizer, before which nothing may be built for it.
    claimed: BTreeMap<String, Instant>,
}

pub(super) async fn measure(trial: &Trial<'_>) -> Result<()> {
    let (stage, size) = (Stage::new(trial).await?, trial.run.size);
    let mut fleet = Fleet::new(&stage).await?;
    let program = stage.contender()?.arg(ONLY_SERVICES);
    let controller = stage.start(&program, "services").await?;
    stage.set_pace(WRITE_TIME);

    let meter = Meter::start(&stage, &controller)?;
    let finished = stage.finishes(&controller, fleet.serve(size)).await?;
    let ended = Instant::now();
    let mut writes = meter::arrivals(stage.cloud.server().log(), CallKind::Write);
    // No address has waited for a write that is still under way.
    writes.retain(|at| *at + WRITE_TIME <= ended);
    // Some writes and reads follow the address, and they are part of the cost.
    let trailing = stage.silence(WRITE_TIME + SETTLE);
    let _ = tokio::time::timeout(QUIET * 2, trailing).await;
    let mut sample = meter.read(ended, size - fleet.addresses.len())?;
    let chain = meter::longest_chain(&writes, WRITE_TIME);
    sample.insert("longest chain of writes".into(), chain as f64);
    let claiming = (fleet.claimed.values().max()).map(|last| (*last - meter.began).as_secs_f64());
    sample.extend(claiming.map(|it| ("seconds to the last finalizer".to_owned(), it)));
    drop(controller);
    fleet.verify()?;

    if finished && trial.run.quotas {
        stage.set_pace(Duration::ZERO);
        let (_, calls) = fleet.restart(&program).await?;
        sample.extend(prefixed("restart", calls));
    }
    trial.save(sample)
}

impl<'a> Fleet<'a> {
    /// With initialised Nodes and no Service.
    pub(super) async fn new(stage: &'a Stage<'a>) -> Result<Self> {
        let mut backends = BTreeSet::new();
        for machine in stage.cloud.add_machines(NODES) {
            stage.lab.create_node(initialized_node(&machine)).await?;
            backends.insert(machine.node_name);
        }
        Ok(Self {
            stage,
            backends,
            addresses: BTreeMap::new(),
            claimed: BTreeMap::new(),
        })
    }

    /// Creates the Services, and waits for their addresses.
    pub(super) async fn serve(&mut self, count: usize) -> Result<()> {
        let lab = &self.stage.lab;
        let create = async |number| {
            let fixture = ServiceFixture::new(&format!("web-{number}")).port("TCP", PORT);
            lab.create_service(fixture).await.map(drop)
        };
        let numbers = stream::iter(0..count).map(Ok);
        let creating = numbers.try_for_each_concurrent(CONCURRENCY, create);
        tokio::try_join!(creating, self.follow(count)).map(drop)
    }

    async fn follow(&mut self, count: usize) -> Result<()> {
        let api = self.stage.lab.services("default");
        let events = watcher(api, watcher::Config::default());
        let mut services = pin!(events.default_backoff().applied_objects());
        while self.addresses.len() < count {
            let event = services.next().await;
            let Ok(service) = event.context("the watch of Services ended")? else {
                continue;
            };
            if !service.finalizers().is_empty() {
                (self.claimed.entry(service.name_any())).or_insert_with(Instant::now);
            }
            if let Some(address) = ingress_addresses(&service).pop() {
                self.addresses.insert(service.name_any(), address);
            }
        }
        Ok(())
    }

    /// Whether exactly this port and the fleet's Nodes stand behind an address.
    pub(super) fn serves(&self, address: &str, port: u16) -> bool {
        let wanted = Serving {
            ports: [port].into(),
            backends: self.backends.clone(),
        };
        self.stage.cloud.serving(address) == Some(wanted)
    }

    pub(super) fn verify(&self) -> Result<()> {
        ensure!(!self.addresses.is_empty(), "no Service got an address");
        let stride = self.addresses.len().div_ceil(MOST_VERIFIED);
        for address in self.addresses.values().step_by(stride) {
            ensure!(
                self.serves(address, PORT),
                "behind {address} is {:?}",
                self.stage.cloud.serving(address)
            );
        }
        Ok(())
    }

    /// Starts a controller over what is built, and counts its calls until they end.
    pub(super) async fn restart(&self, program: &Program) -> Result<(Process, Figures)> {
        let stage = self.stage;
        let controller = stage.start(program, "services").await?;
        let checking = async {
            while stage.cloud.server().log().count(CallKind::Read) == 0 {
                sleep(SETTLE).await;
            }
            stage.silence(QUIET).await;
            Ok(())
        };
        let ended = stage.finishes(&controller, checking).await?;
        ensure!(ended, "its calls after a start don't end");
        Ok((controller, meter::calls(stage)?))
    }
}
