//! A cluster and a cloud that only one contender uses, and what can be measured there.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use kubemoor_lab::{Lab, Process, Program, Rights, Usage, User};
use kubemoor_sim::{CallKind, Cloud, Machine, start_cloud};
use tokio::time::sleep;

use super::Options;
use crate::bench::floor;
use crate::bench::join::{self, Progress};

const USER: &str = "contender";
const COMMON_FLAGS: [&str; 5] = [
    "--controllers=cloud-node,cloud-node-lifecycle",
    "--cluster-name=kubernetes",
    "--configure-cloud-routes=false",
    "--leader-elect=false",
    "--secure-port=0",
];
/// Time for work that trails a start or the last Node, such as Events.
const SETTLE: Duration = Duration::from_secs(2);
const REFRESHES: u32 = 3;

pub(super) struct Stage<'a> {
    pub(super) cloud: Box<dyn Cloud>,
    lab: Lab,
    user: User,
    options: &'a Options,
    size: usize,
}

/// What a controller spent on one join.
pub(super) struct Joined {
    pub(super) time: Duration,
    /// Fewer than all, if time ran out.
    pub(super) initialized: usize,
    pub(super) cloud_reads: usize,
    pub(super) api_writes: usize,
    pub(super) usage: Usage,
}

/// What a controller does while nothing changes.
pub(super) struct Rest {
    pub(super) writes: usize,
    pub(super) cloud_calls_per_refresh: f64,
}

impl<'a> Stage<'a> {
    pub(super) async fn new(options: &'a Options, provider: &str, size: usize) -> Result<Self> {
        let lab = Lab::start().await?;
        Ok(Self {
            cloud: start_cloud(provider).await?,
            user: lab.user(USER, Rights::controller(provider)).await?,
            lab,
            options,
            size,
        })
    }

    pub(super) async fn floor(&self) -> Result<Duration> {
        let machines = self.cloud.add_machines(self.size);
        let client = self.lab.client_as(&self.user)?;
        let (sender, receiver) = futures::channel::mpsc::unbounded();
        let created = move |index: usize| drop(sender.unbounded_send(index));
        let registered = receiver.filter_map(async |index| machines.get(index));
        let ((time, initialized), ()) = tokio::try_join!(
            self.join(&machines, created),
            floor::initialize(&client, registered),
        )?;
        ensure!(initialized == self.size, "time ran out");
        Ok(time)
    }

    /// Starts a controller and waits until it is idle.
    pub(super) async fn start(&self, program: Program) -> Result<Process> {
        let setup = self.cloud.controller_setup(self.lab.folder())?;
        self.lab.reset_calls()?;
        let controller = program
            .quiet()
            .args(setup.flags())
            .args(COMMON_FLAGS)
            .arg(self.user.flag())
            .envs(setup.env)
            .spawn()?;
        join::wait_for_watch(&self.lab, &controller, USER).await?;
        sleep(SETTLE).await;
        Ok(controller)
    }

    pub(super) async fn measure(&self, controller: Process) -> Result<(Joined, Vec<Machine>)> {
        let machines = self.cloud.add_machines(self.size);
        let (time, initialized) = tokio::select! {
            joined = self.join(&machines, |_| {}) => joined.with_context(|| controller.log_tail())?,
            exit = controller.exited() => return Err(exit),
        };
        ensure!(
            initialized > 0,
            "no Node was initialised\n{}",
            controller.log_tail()
        );
        sleep(SETTLE).await;
        let joined = Joined {
            time,
            initialized,
            usage: controller.usage()?,
            cloud_reads: self.cloud.server().log().count(CallKind::Read),
            api_writes: self.lab.calls()?.by(USER).writes().count(),
        };
        if initialized == self.size {
            join::verify(&self.lab, &machines).await?;
        }
        Ok((joined, machines))
    }

    /// Registers the Nodes and waits for them. Returns the time until 99% were initialised, or
    /// until it ran out, and how many are.
    async fn join(
        &self,
        machines: &[Machine],
        created: impl Fn(usize),
    ) -> Result<(Duration, usize)> {
        let client = self.lab.client();
        let bodies = join::registrations(machines, self.options.with_provider_ids);
        let mut progress = Progress::default();
        let start = Instant::now();
        let joining = async {
            tokio::try_join!(
                join::register(&client, bodies, created),
                progress.follow(&client, self.size)
            )
        };
        tokio::select! {
            joined = joining => joined.map(drop)?,
            failed = join::heartbeats(&client, machines) => failed?,
            () = sleep(Duration::from_secs(self.options.timeout)) => {}
        }
        let end = progress.nearly_all_at.unwrap_or_else(Instant::now);
        Ok((end - start, progress.initialized))
    }

    /// Restarts the controller with a short refresh period, lets one pass, and counts the next few.
    pub(super) async fn rest(&self, program: Program, machines: &[Machine]) -> Result<Rest> {
        let seconds = self.options.refresh;
        let (period, log) = (Duration::from_secs(seconds), self.cloud.server().log());
        // The quotas are for refreshes minutes apart.
        self.cloud.set_quotas(false);
        let program = program.arg(format!("--node-status-update-frequency={seconds}s"));
        let controller = self.start(program).await?;
        let resting = async {
            sleep(period).await;
            log.reset();
            sleep(period * REFRESHES).await;
        };
        let client = self.lab.client();
        tokio::select! {
            () = resting => controller.ensure_running()?,
            failed = join::heartbeats(&client, machines) => failed?,
        }
        let cloud_calls = log.count_where(|call| call.kind != CallKind::SignIn);
        Ok(Rest {
            writes: self.lab.calls()?.by(USER).writes().count() + log.count(CallKind::Write),
            cloud_calls_per_refresh: cloud_calls as f64 / f64::from(REFRESHES),
        })
    }
}
