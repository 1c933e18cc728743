//! A cluster and a cloud that only one run uses, and what can be measured there.

use std::collections::BTreeSet;
use std::ops::Range;
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use kube::ResourceExt;
use kube::runtime::{WatchStreamExt, watcher};
use kubemoor_lab::{
    Lab, NodeFixture, Process, Program, Rights, ServiceFixture, Usage, ingress_addresses,
};
use kubemoor_sim::{CallKind, Cloud, Serving, start_cloud};
use tokio::time::{sleep, timeout};

const USER: &str = "contender";
const COMMON_FLAGS: [&str; 5] = [
    "--controllers=service",
    "--cluster-name=kubernetes",
    "--configure-cloud-routes=false",
    "--leader-elect=false",
    "--secure-port=0",
];
const NODES: usize = 3;
/// Each look reads the whole cloud, so of more Services than this only a sample is verified.
const MOST_VERIFIED: usize = 100;
const SAMPLE: usize = 10;
const CREATORS: usize = 32;
/// A controller that has not called the cloud for this long is taken to be done.
const QUIET: Duration = Duration::from_secs(4);
const LONGEST_RESTART: Duration = Duration::from_secs(150);

pub(super) struct Stage {
    pub(super) cloud: Box<dyn Cloud>,
    lab: Lab,
    program: Program,
    backends: BTreeSet<String>,
}

/// The calls that a controller made.
#[derive(Clone, Copy)]
pub(super) struct Calls {
    pub(super) cloud_reads: usize,
    pub(super) cloud_writes: usize,
    /// Without those to Leases.
    pub(super) api_writes: usize,
}

/// How far a batch of new Services came.
pub(super) struct Batch {
    pub(super) time: Duration,
    pub(super) served: usize,
    pub(super) calls: Calls,
    /// The controller's, since its start.
    pub(super) usage: Usage,
}

impl Stage {
    /// With initialised Nodes and no Service.
    pub(super) async fn new(provider: &str, program: Program) -> Result<Self> {
        let (lab, cloud) = (Lab::start().await?, start_cloud(provider).await?);
        cloud.lift_limits();
        let user = lab.user(USER, Rights::controller(provider)).await?;
        let mut backends = BTreeSet::new();
        for machine in cloud.add_machines(NODES) {
            let node = NodeFixture::new(&machine.node_name)
                .initialized()
                .provider_id(&machine.provider_id)
                .label("topology.kubernetes.io/zone", &machine.zone)
                .address("InternalIP", &machine.primary_ip.to_string());
            lab.create_node(node).await?;
            backends.insert(machine.node_name);
        }
        let setup = cloud.controller_setup(lab.folder())?;
        let program = (program.quiet().args(COMMON_FLAGS))
            .arg(user.flag())
            .args(setup.flags())
            .envs(setup.env);
        Ok(Self {
            cloud,
            lab,
            program,
            backends,
        })
    }

    /// Starts the controller, and waits until it watches Services.
    pub(super) async fn start(&self) -> Result<Process> {
        self.forget_calls()?;
        let controller = self.program.spawn()?;
        let watching = async || {
            let watches = self.lab.calls()?.by(USER).verb("watch");
            ensure!(watches.resource("services").count() > 0);
            Ok(())
        };
        controller.wait_for("a watch of Services", watching).await?;
        Ok(controller)
    }

    /// Creates the Services with these numbers, and waits up to `cap` for their addresses.
    pub(super) async fn serve(
        &self,
        controller: &Process,
        numbers: Range<usize>,
        cap: Duration,
    ) -> Result<Batch> {
        let mut pending: BTreeSet<_> = numbers.clone().map(name).collect();
        self.forget_calls()?;
        let start = Instant::now();
        let create = stream::iter(numbers.clone())
            .map(Ok)
            .try_for_each_concurrent(CREATORS, async |number| {
                let fixture = ServiceFixture::new(&name(number));
                self.lab.create_service(fixture).await.map(drop)
            });
        let work = async { tokio::try_join!(create, self.follow(&mut pending)) };
        tokio::select! {
            ended = timeout(cap, work) => drop(ended.ok().transpose()?),
            exit = controller.exited() => return Err(exit),
        }
        let time = start.elapsed();
        let served = numbers.len() - pending.len();
        ensure!(
            served > 0,
            "no Service got an address\n{}",
            controller.log_tail()
        );
        Ok(Batch {
            time,
            served,
            usage: controller.usage()?,
            calls: self.calls()?,
        })
    }

    async fn follow(&self, pending: &mut BTreeSet<String>) -> Result<()> {
        let events = watcher(self.lab.services("default"), watcher::Config::default());
        let mut services = pin!(events.default_backoff().applied_objects());
        while !pending.is_empty() {
            let event = services
                .next()
                .await
                .context("the watch of Services ended")?;
            if let Ok(service) = event
                && !ingress_addresses(&service).is_empty()
            {
                pending.remove(&service.name_any());
            }
        }
        Ok(())
    }

    /// Holds that behind each address stand the Service's port and every Node.
    pub(super) async fn verify(&self) -> Result<()> {
        let wanted = Serving {
            ports: [80].into(),
            backends: self.backends.clone(),
        };
        let api = self.lab.services("default");
        let services = api.list(&Default::default()).await?.items;
        let stride = match services.len() {
            ..=MOST_VERIFIED => 1,
            count => count / SAMPLE,
        };
        for service in services.iter().step_by(stride) {
            for address in ingress_addresses(service) {
                let serving = self.cloud.serving(&address);
                ensure!(
                    serving.as_ref() == Some(&wanted),
                    "behind {address} is {serving:?}"
                );
            }
        }
        Ok(())
    }

    /// Starts the controller over what it has built, and counts its calls until they end.
    pub(super) async fn restart(&self) -> Result<Calls> {
        let controller = self.start().await?;
        self.first_read(&controller).await?;
        let count = || self.cloud.server().log().count_where(|_| true);
        let (mut seen, mut quiet_since) = (count(), Instant::now());
        while quiet_since.elapsed() < QUIET {
            ensure!(
                controller.started().elapsed() < LONGEST_RESTART,
                "its calls after a restart don't end"
            );
            sleep(QUIET / 20).await;
            if count() != seen {
                (seen, quiet_since) = (count(), Instant::now());
            }
        }
        controller.ensure_running()?;
        self.calls()
    }

    pub(super) async fn first_read(&self, controller: &Process) -> Result<()> {
        let has_read = async || {
            ensure!(self.cloud.server().log().count(CallKind::Read) > 0);
            Ok(())
        };
        controller.wait_for("a read of the cloud", has_read).await
    }

    fn calls(&self) -> Result<Calls> {
        let (log, writes) = (
            self.cloud.server().log(),
            self.lab.calls()?.by(USER).writes(),
        );
        Ok(Calls {
            cloud_reads: log.count(CallKind::Read),
            cloud_writes: log.count(CallKind::Write),
            api_writes: writes.matching(|call| call.resource != "leases").count(),
        })
    }

    fn forget_calls(&self) -> Result<()> {
        self.cloud.server().log().reset();
        self.lab.reset_calls()
    }
}

fn name(number: usize) -> String {
    format!("web-{number}")
}
