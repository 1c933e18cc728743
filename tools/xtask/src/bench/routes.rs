//! `bench routes`: Nodes with pod CIDRs join at once. Then each program takes over from the other.

use std::collections::HashSet;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures::future::join_all;
use futures::{AsyncBufReadExt, StreamExt};
use kube::Client;
use kubemoor_lab::{Lab, NodeFixture, Process, Program, Rights, User};
use kubemoor_sim::{CallKind, Cloud, Machine, NextHop, PROVIDERS, start_cloud};
use serde_json::Value;
use tokio::time::sleep;

use super::join;
use super::report::Section;
use super::row::{Row, TUNED, Target, UPSTREAM, Unit};
use super::session::{Session, Turn};

const USER: &str = "contender";
const WRITE_TIME: Duration = Duration::from_secs(1);
const COMMON_FLAGS: [&str; 6] = [
    "--controllers=route",
    "--cluster-name=kubernetes",
    "--configure-cloud-routes=true",
    "--cluster-cidr=100.64.0.0/10",
    "--leader-elect=false",
    "--secure-port=0",
];
const SHORT_PERIOD: &str = "--route-reconciliation-period=1s";
const FAST_API: [&str; 2] = ["--kube-api-qps=1000", "--kube-api-burst=2000"];
const AZURE_TIMERS: [&str; 2] = [
    "routeUpdateIntervalInSeconds",
    "routeUpdateWaitingInSeconds",
];
/// Time for work that trails a start.
const SETTLE: Duration = Duration::from_secs(2);
/// How long a program that takes over is watched, at a pass a second.
const TAKEOVER: Duration = Duration::from_secs(6);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The clouds
    #[arg(long, value_delimiter = ',', value_parser = PROVIDERS, default_values = PROVIDERS)]
    cloud: Vec<String>,
    /// How many Nodes join
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..=16384))]
    nodes: u16,
    /// How many join in a second run of kubemoor alone, to show how its cost grows; 0 leaves it out
    #[arg(long, value_name = "NODES", default_value_t = 1000, value_parser = clap::value_parser!(u16).range(..=16384))]
    large: u16,
    /// Give up on a run after this many seconds
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    timeout: u64,
}

#[derive(Clone, Copy)]
enum Contender<'a> {
    Kubemoor(&'a Path),
    Upstream(&'a Path),
    TunedUpstream(&'a Path),
}

/// What routing the Nodes cost.
struct Run {
    nodes: f64,
    seconds: f64,
    cloud_writes: f64,
    cloud_calls: f64,
    api_writes: f64,
    cpu_seconds: f64,
    /// The cloud writes of the program that then took over.
    successors_writes: Option<f64>,
}

pub(super) async fn run(session: &Session, options: &Options) -> Result<()> {
    let clouds = options.cloud.iter();
    join_all(clouds.map(|provider| on_cloud(session, options, provider))).await;
    Ok(())
}

async fn on_cloud(session: &Session, options: &Options, provider: &str) {
    let measure = async |size: u16, contender: Option<Contender<'_>>, successor| {
        let contender = contender.filter(|_| size > 0)?;
        let name = format!(
            "Routes for {size} Nodes on {provider}: {}",
            contender.name()
        );
        let run = async |turn| {
            let stage = Stage::new(provider, Duration::from_secs(options.timeout)).await?;
            stage.measure(size.into(), contender, successor, turn).await
        };
        session.attempt(&name, run).await
    };
    let (size, peer) = (options.nodes, session.peers.controller(provider));
    let kubemoor = Some(Contender::Kubemoor(&session.ours));
    let tuned = peer.map(Contender::TunedUpstream);
    let (default, ours, tuned, large) = futures::join!(
        measure(size, peer.map(Contender::Upstream), None),
        measure(size, kubemoor, tuned),
        measure(size, tuned, kubemoor),
        measure(options.large, kubemoor, None),
    );
    let Some(ours) = ours else { return };
    let mut rows = comparison(provider == "azure", &ours, default.as_ref(), tuned.as_ref());
    rows.extend(large.iter().flat_map(|large| growth(&ours, large)));
    let topic = format!("Routes for {size} Nodes");
    let section = Section::new(format!("{topic} on {provider}"), rows);
    session.report.add(section.charted(&topic, provider));
}

impl Contender<'_> {
    fn name(self) -> &'static str {
        match self {
            Self::Kubemoor(_) => "kubemoor",
            Self::Upstream(_) => UPSTREAM,
            Self::TunedUpstream(_) => TUNED,
        }
    }
}

fn comparison(is_azure: bool, ours: &Run, default: Option<&Run>, tuned: Option<&Run>) -> Vec<Row> {
    let default = default.map(|run| (UPSTREAM, run));
    let tuned = tuned.map(|run| (TUNED, run));
    let row =
        |measure, unit, figure: fn(&Run) -> f64, other: Option<(&'static str, &Run)>, target| Row {
            measure,
            unit,
            ours: figure(ours),
            other: other.map(|(who, run)| (who, figure(run))),
            target,
        };
    let time = |other, target| {
        row(
            "Time to all routed",
            Unit::Seconds,
            |run| run.seconds,
            other,
            target,
        )
    };
    let no_more = Target::Times(1.0);
    let (time_target, writes_target, calls_target) = match is_azure {
        true => (Target::Part(10), Target::AtMost(3.0), Target::None),
        false => (no_more, Target::None, no_more),
    };
    let mut rows = vec![
        time(default, time_target),
        time(tuned, no_more),
        row(
            "Cloud writes",
            Unit::Count,
            |run| run.cloud_writes,
            default,
            writes_target,
        ),
        row(
            "Cloud calls",
            Unit::Count,
            |run| run.cloud_calls,
            default,
            calls_target,
        ),
        row(
            "API server writes",
            Unit::Count,
            |run| run.api_writes,
            default,
            Target::None,
        ),
    ];
    let handovers = [
        (
            "Cloud writes on taking over",
            tuned.and_then(|(_, run)| run.successors_writes),
        ),
        ("Upstream's on taking back", ours.successors_writes),
    ];
    for (measure, writes) in handovers {
        rows.extend(writes.map(|ours| Row {
            measure,
            unit: Unit::Count,
            ours,
            other: None,
            target: Target::AtMost(0.0),
        }));
    }
    rows
}

fn growth(small: &Run, large: &Run) -> [Row; 2] {
    let factor = large.nodes / small.nodes;
    let row = |measure, unit, figure: fn(&Run) -> f64| {
        Row::growth(measure, unit, [small, large].map(figure), factor)
    };
    [
        row("Large run: cloud calls", Unit::Count, |run| run.cloud_calls),
        row("Large run: CPU", Unit::Seconds, |run| run.cpu_seconds),
    ]
}

/// A cluster and a cloud that only one run uses.
struct Stage {
    lab: Lab,
    cloud: Box<dyn Cloud>,
    user: User,
    timeout: Duration,
}

impl Stage {
    async fn new(provider: &str, timeout: Duration) -> Result<Self> {
        let lab = Lab::start().await?;
        let user = lab.user(USER, Rights::controller(provider)).await?;
        let cloud = start_cloud(provider).await?;
        cloud.lift_limits();
        cloud.server().set_latency(Duration::ZERO, WRITE_TIME);
        Ok(Self {
            lab,
            cloud,
            user,
            timeout,
        })
    }

    async fn measure(
        &self,
        size: usize,
        contender: Contender<'_>,
        successor: Option<Contender<'_>>,
        turn: Turn<'_>,
    ) -> Result<Run> {
        self.cloud.cap_routes(size + 100);
        let machines = self.cloud.add_machines(size);
        let controller = self.start(contender, &[]).await?;
        // With its defaults, upstream waits for its timers and its limit on calls.
        let _turn = (!matches!(contender, Contender::Upstream(_))).then_some(turn);
        let log = self.cloud.server().log();
        log.reset();
        let client = self.lab.client();
        let bodies = machines.iter().enumerate().map(registration).collect();
        let start = Instant::now();
        let routing = async {
            tokio::try_join!(
                join::register(&client, bodies, |_| {}),
                wait_routed(&client, size)
            )
        };
        tokio::select! {
            routed = routing => drop(routed?),
            exit = controller.exited() => return Err(exit),
            () = sleep(self.timeout) => bail!("not all Nodes were routed in time\n{}", controller.log_tail()),
        }
        let mut run = Run {
            nodes: size as f64,
            seconds: start.elapsed().as_secs_f64(),
            cloud_writes: log.count(CallKind::Write) as f64,
            cloud_calls: log.count_where(|call| call.kind != CallKind::SignIn) as f64,
            api_writes: self.lab.calls()?.by(USER).writes().count() as f64,
            cpu_seconds: controller.usage()?.cpu.as_secs_f64(),
            successors_writes: None,
        };
        drop(controller);
        self.verify(&machines)?;
        if let Some(successor) = successor {
            log.reset();
            let successor = self.start(successor, &[SHORT_PERIOD]).await?;
            sleep(TAKEOVER).await;
            successor.ensure_running()?;
            ensure!(
                log.count(CallKind::Read) > 0,
                "the successor has not checked the routes\n{}",
                successor.log_tail()
            );
            run.successors_writes = Some(log.count(CallKind::Write) as f64);
        }
        Ok(run)
    }

    /// Starts a controller and waits until it is idle.
    async fn start(&self, contender: Contender<'_>, flags: &[&str]) -> Result<Process> {
        let setup = self.cloud.controller_setup(self.lab.folder())?;
        let program = match contender {
            Contender::Kubemoor(binary) => Program::new(binary).arg("controller"),
            Contender::Upstream(binary) => Program::new(binary),
            Contender::TunedUpstream(binary) => {
                if setup.provider == "azure" {
                    shorten_azure_timers(&setup.config)?;
                }
                Program::new(binary).args(FAST_API).arg(SHORT_PERIOD)
            }
        };
        self.lab.reset_calls()?;
        let program = program
            .quiet()
            .args(setup.flags())
            .args(COMMON_FLAGS)
            .args(flags);
        let controller = program.arg(self.user.flag()).envs(setup.env).spawn()?;
        join::wait_for_watch(&self.lab, &controller, USER).await?;
        sleep(SETTLE).await;
        Ok(controller)
    }

    /// Fails unless the cloud leads each pod CIDR to its machine, whatever the Nodes say.
    fn verify(&self, machines: &[Machine]) -> Result<()> {
        let routes = self.cloud.routes();
        for (index, machine) in machines.iter().enumerate() {
            let (destination, hop) = (pod_cidr(index), NextHop::Machine(machine.node_name.clone()));
            let routed = routes
                .iter()
                .any(|route| route.destination == destination && route.next_hop == hop);
            ensure!(
                routed,
                "Node {} is marked as routed, but is not",
                machine.node_name
            );
        }
        Ok(())
    }
}

fn pod_cidr(index: usize) -> String {
    format!("100.{}.{}.0/24", 64 + index / 256, index % 256)
}

fn registration((index, machine): (usize, &Machine)) -> Vec<u8> {
    let node = NodeFixture::new(&machine.node_name)
        .provider_id(&machine.provider_id)
        .initialized();
    let node = node
        .address("InternalIP", &machine.primary_ip.to_string())
        .pod_cidr(&pod_cidr(index));
    node.json().to_string().into_bytes()
}

fn shorten_azure_timers(config: &Path) -> Result<()> {
    let mut settings: Value = serde_json::from_slice(&std::fs::read(config)?)?;
    for timer in AZURE_TIMERS {
        settings[timer] = 1.into();
    }
    Ok(std::fs::write(config, settings.to_string())?)
}

/// Returns once `total` Nodes say that their routes exist.
async fn wait_routed(client: &Client, total: usize) -> Result<()> {
    let mut routed = HashSet::new();
    while routed.len() < total {
        let request = http::Request::get("/api/v1/nodes?watch=1").body(Vec::new())?;
        let mut lines = std::pin::pin!(client.request_stream(request).await?.lines());
        while routed.len() < total
            && let Some(Ok(line)) = lines.next().await
        {
            if line.contains(r#""reason":"RouteCreated""#) {
                let event: Value = serde_json::from_str(&line)?;
                let name = event["object"]["metadata"]["name"]
                    .as_str()
                    .context("a Node has no name")?;
                routed.insert(name.to_owned());
            }
        }
    }
    Ok(())
}
