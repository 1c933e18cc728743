//! A cluster and a cloud that only one run uses, and the controller between them.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kubemoor_lab::{Lab, NodeFixture, Process, Program, Rights, User};
use kubemoor_sim::{Cloud, Machine, start_cloud};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use crate::plan::ANY_CLOUD;
use crate::session::Trial;

pub(crate) const USER: &str = "contender";
/// How long a cloud's write takes, where time is measured.
pub(crate) const WRITE_TIME: Duration = Duration::from_secs(1);
/// Time for work that trails a start or the last object, such as Events.
pub(crate) const SETTLE: Duration = Duration::from_secs(1);

const COMMON_FLAGS: [&str; 4] = [
    "--cluster-name=kubernetes",
    "--configure-cloud-routes=false",
    "--leader-elect=false",
    "--secure-port=0",
];
const UPSTREAM_TUNING: [&str; 4] = [
    "--concurrent-node-syncs=50",
    "--kube-api-qps=1000",
    "--kube-api-burst=2000",
    "--route-reconciliation-period=1s",
];
const AZURE_TIMERS: [&str; 2] = [
    "routeUpdateIntervalInSeconds",
    "routeUpdateWaitingInSeconds",
];

pub(crate) struct Stage<'a> {
    pub(crate) trial: &'a Trial<'a>,
    pub(crate) cloud: Box<dyn Cloud>,
    pub(crate) lab: Lab,
    pub(crate) user: User,
}

impl<'a> Stage<'a> {
    /// The cloud has no caps on resources, and as yet no quotas or latency.
    pub(crate) async fn new(trial: &'a Trial<'a>) -> Result<Self> {
        // The floor calls no cloud, but it needs machines to describe.
        let provider = match trial.run.cloud.as_str() {
            ANY_CLOUD => "aws",
            named => named,
        };
        let (lab, cloud) = (start_lab().await?, start_cloud(provider).await?);
        cloud.lift_limits();
        Ok(Self {
            trial,
            cloud,
            user: lab.user(USER, Rights::controller(provider)).await?,
            lab,
        })
    }

    /// Turns the run's quotas on, with their buckets full, and makes each write take this long.
    pub(crate) fn set_pace(&self, write_time: Duration) {
        self.cloud.set_quotas(self.trial.run.quotas);
        self.cloud.rest();
        self.cloud.server().set_latency(Duration::ZERO, write_time);
    }

    /// One of kubemoor's commands that take the controller's flags, whoever the contender is.
    pub(crate) fn kubemoor(&self, command: &[&str]) -> Result<Program> {
        self.connect(Program::new(&self.trial.session.ours).args(command), false)
    }

    /// The contender's controller.
    pub(crate) fn contender(&self) -> Result<Program> {
        if !self.trial.is_upstream() {
            return self.kubemoor(&["controller"]);
        }
        let program = Program::new(self.trial.program).args(UPSTREAM_TUNING);
        match self.cloud.provider() {
            // Azure's program refuses more than one worker for Services.
            "azure" => self.connect(program, true),
            _ => self.connect(program.arg("--concurrent-service-syncs=50"), false),
        }
    }

    fn connect(&self, program: Program, short_timers: bool) -> Result<Program> {
        let setup = self.cloud.controller_setup(self.lab.folder())?;
        if short_timers {
            shorten_azure_timers(&setup.config)?;
        }
        let program = program.quiet().args(COMMON_FLAGS).args(setup.flags());
        Ok(program.arg(self.user.flag()).envs(setup.env))
    }

    /// Starts a controller, and waits until it has watched `resource` for a moment.
    pub(crate) async fn start(&self, program: &Program, resource: &str) -> Result<Process> {
        self.forget_calls()?;
        let controller = program.spawn()?;
        wait_for_watch(&self.lab, &controller, resource).await?;
        sleep(SETTLE).await;
        Ok(controller)
    }

    pub(crate) fn forget_calls(&self) -> Result<()> {
        self.cloud.server().log().reset();
        self.lab.reset_calls()
    }

    /// Waits for `work`, and says whether it ended in time. Only upstream may run out of time.
    pub(crate) async fn finishes(
        &self,
        controller: &Process,
        work: impl Future<Output = Result<()>>,
    ) -> Result<bool> {
        let ended = tokio::select! {
            ended = timeout(self.trial.session.timeout, work) => ended.ok().transpose()?.is_some(),
            exit = controller.exited() => return Err(exit),
        };
        ensure!(
            ended || self.trial.is_upstream(),
            "time ran out\n{}",
            controller.log_tail()
        );
        Ok(ended)
    }

    /// Returns once the cloud has had no call for `quiet`.
    pub(crate) async fn silence(&self, quiet: Duration) {
        let count = || self.cloud.server().log().count_where(|_| true);
        let (mut seen, mut since) = (count(), Instant::now());
        while since.elapsed() < quiet {
            sleep(quiet / 10).await;
            if count() != seen {
                (seen, since) = (count(), Instant::now());
            }
        }
    }
}

/// One at a time: a dozen API servers that start together outlast their own time limits.
pub(crate) async fn start_lab() -> Result<Lab> {
    static TURN: Mutex<()> = Mutex::const_new(());
    let _turn = TURN.lock().await;
    Lab::start().await
}

pub(crate) async fn wait_for_watch(lab: &Lab, controller: &Process, resource: &str) -> Result<()> {
    let watching = async || {
        let watches = lab.calls()?.by(USER).verb("watch");
        ensure!(watches.resource(resource).count() > 0);
        Ok(())
    };
    let what = format!("a watch of {resource}");
    controller.wait_for(&what, watching).await
}

/// A machine's Node as an agent would have left it.
pub(crate) fn initialized_node(machine: &Machine) -> NodeFixture {
    NodeFixture::new(&machine.node_name)
        .initialized()
        .provider_id(&machine.provider_id)
        .label("topology.kubernetes.io/zone", &machine.zone)
        .address("InternalIP", &machine.primary_ip.to_string())
}

fn shorten_azure_timers(config: &Path) -> Result<()> {
    let mut settings: Value = serde_json::from_slice(&std::fs::read(config)?)?;
    for timer in AZURE_TIMERS {
        settings[timer] = 1.into();
    }
    Ok(std::fs::write(config, settings.to_string())?)
}
