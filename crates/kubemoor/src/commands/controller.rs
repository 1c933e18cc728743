//! `kubemoor controller`, in place of each cloud's cloud-controller-manager.

use std::{future::pending, time::Duration};

use clap::Args;
use kubemoor_controllers::{
    Clients, ControllerMetrics,
    inspect::{self, DryRunMetrics, Inspector},
    lease::{self, Deposed, Election, LeaderMetric, Leadership},
};
use kubemoor_model::{Account, Cloud, ConfigError, Permit};
use prometheus_client::{
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};
use serde_json::json;

use crate::{
    api_server::{AZURE_LOCK_ACCOUNT, ApiServer, rights},
    cli::{
        controller::{Chosen, ControllerFlags},
        migration::{Gate, Migration},
        selection::Controller,
    },
    clouds::{Accounts, Setting},
    runtime,
    serve::{self, Pages, STARTUP_CHECK},
    watchdog,
};

const PROGRAM: &str = "cloud-controller-manager";
const DEFAULT_PORT: u16 = 10258;

/// The longest that each stage of a dry run's pass may take.
const DRY_RUN_TIMEOUT: Duration = Duration::from_secs(600);

const EXAMPLES: &str = "\
Examples:
  kubemoor controller --cloud-provider azure --cloud-config /etc/kubernetes/azure.json
  kubemoor controller --cloud aws=aws.conf --cloud gce=gce.conf
  kubemoor controller --cloud-provider gce --dry-run --secure-port 10259";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Flags {
    /// Log what would be done, but take no Lease and write nothing anywhere
    #[arg(long)]
    dry_run: bool,

    #[command(flatten)]
    controller: ControllerFlags,
}

impl Flags {
    /// Why one of these flags would be refused by name, if one would.
    pub(super) fn refusal(&self) -> Option<ConfigError> {
        self.controller.unsupported_flags.check().err()
    }

    /// The checks at start that need no file and no call, as they are on AWS.
    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        let flags = &self.controller;
        flags.unsupported_flags.check()?;
        flags.election.settings(String::new())?;
        flags
            .choose(&[Setting::from_file("", Cloud::Aws, "")?])
            .map(drop)
    }

    pub(crate) fn run(self) -> anyhow::Result<()> {
        self.controller.unsupported_flags.check()?;
        runtime::multi_threaded(async {
            let mut registry = serve::new_registry();
            let api_server = ApiServer::new(&self.controller.cluster, &mut registry)?;
            let mut election = None;
            let work = self.start(&api_server, registry, &mut election);
            let result =
                runtime::until_stopped(watchdog::supervise(&api_server.health, work)).await;
            // The controllers are stopped by now.
            if let Some(election) = election {
                api_server.unanswered.settle().await;
                election.resign().await;
            }
            result
        })
    }

    /// Runs on the caller's runtime until it fails or is dropped, and so never frees the Lease.
    pub(crate) async fn run_embedded(&self) -> anyhow::Result<()> {
        self.controller.unsupported_flags.check()?;
        let mut registry = serve::new_registry();
        let api_server = ApiServer::new(&self.controller.cluster, &mut registry)?;
        let mut election = None;
        tokio::select! {
            biased;
            result = self.start(&api_server, registry, &mut election) => result,
            cause = api_server.health.aborted() => anyhow::bail!(cause),
        }
    }

    /// Whatever can be wrong with a setting shows before the Lease is taken from anybody.
    async fn start(
        &self,
        api_server: &ApiServer,
        mut registry: Registry,
        election: &mut Option<Election>,
    ) -> anyhow::Result<()> {
        let flags = &self.controller;
        let health = &api_server.health;
        let mut lease = flags.election.settings(api_server.address())?;
        let migration = flags.election.migration()?;
        if let Some(lease) = &mut lease {
            lease.migration = migration.as_ref().map(|it| it.lease.clone());
            health.pass(lease::HEALTH_CHECK);
        }
        // A dry run may not create the account.
        let secret_reader =
            (flags.uses_own_accounts() && !self.dry_run).then_some("cloud-provider-azure");
        let clouds = flags
            .clouds
            .settings(&api_server.preferring(secret_reader))?;
        let chosen = flags.choose(&clouds)?;
        let settings = json!({"kubemoor": {
            "clouds": clouds.iter().map(|setting| setting.cloud).collect::<Vec<_>>(),
            "clusterName": flags.clouds.cluster_name,
            "controllers": chosen.selected.iter().map(|c| c.metric_name()).collect::<Vec<_>>(),
            "dryRun": self.dry_run,
        }});

        let mut accounts =
            Accounts::follow(clouds, flags.clouds.connector(), health, &mut registry);
        let leader_metric = LeaderMetric::register(&mut registry);
        let dry_run = self.dry_run.then(|| DryRunMetrics::register(&mut registry));
        let manager = Manager::new(flags, chosen, migration, api_server, &mut registry);
        let pages = Pages {
            program: PROGRAM,
            default_port: DEFAULT_PORT,
            metrics: registry,
            health: health.clone(),
            settings,
        };
        let cause = "it waits for an account to connect, or for its rights";
        health.fail_after(STARTUP_CHECK, Duration::ZERO, cause);
        flags.serving.start(pages, api_server).await?;

        accounts.ready().await?;
        if flags.waits_for_rights() && !self.dry_run {
            rights::wait(api_server.client(&Permit::unlimited())?).await;
        }
        health.remove(STARTUP_CHECK);
        if let Some(metrics) = dry_run {
            return manager.rehearse(accounts, metrics).await;
        }
        let mut leadership = Leadership::Leading(Permit::unlimited());
        if let Some(lease) = &lease {
            *election = Some(Election::start(
                &api_server.lease_client(),
                lease,
                &leader_metric,
                health,
                accounts.reports(),
            ));
            leadership = Leadership::Standby;
        }
        // Either change drops the controllers, and they start again with what is new.
        loop {
            let (now, current) = (leadership.clone(), accounts.current());
            let some_absent = accounts.some_absent();
            tokio::select! {
                biased;
                advanced = advanced(election) => leadership = advanced?,
                () = accounts.changed() => {}
                ended = manager.run(now, current, some_absent) => return ended,
            }
        }
    }
}

async fn advanced(election: &mut Option<Election>) -> Result<Leadership, Deposed> {
    match election {
        Some(election) => election.advanced().await,
        None => pending().await,
    }
}

/// What outlasts a restart of the controllers.
struct Manager<'a> {
    flags: &'a ControllerFlags,
    chosen: Chosen,
    migration: Option<Migration>,
    api_server: &'a ApiServer,
    metrics: ControllerMetrics,
    running: Family<[(&'static str, &'static str); 2], Gauge>,
}

impl<'a> Manager<'a> {
    fn new(
        flags: &'a ControllerFlags,
        chosen: Chosen,
        migration: Option<Migration>,
        api_server: &'a ApiServer,
        registry: &mut Registry,
    ) -> Self {
        let running = Family::default();
        let help = "1 for each controller that runs in this process";
        registry.register("running_managed_controllers", help, running.clone());
        let manager = Self {
            flags,
            chosen,
            migration,
            api_server,
            metrics: ControllerMetrics::register(registry),
            running,
        };
        for controller in manager.behind(&[Gate::Never]) {
            let name = controller.metric_name();
            tracing::info!("--leader-migration-config leaves {name} to another component");
        }
        manager
    }

    /// The chosen controllers that are behind one of `gates`.
    fn behind(&self, gates: &[Gate]) -> Vec<Controller> {
        let gate = |it| {
            self.migration
                .as_ref()
                .map_or(Gate::MainLease, |m| m.gate(it))
        };
        let chosen = self.chosen.selected.iter().copied();
        chosen.filter(|it| gates.contains(&gate(*it))).collect()
    }

    /// Runs the controllers that `leadership` allows, until it is dropped.
    async fn run(
        &self,
        leadership: Leadership,
        accounts: Vec<Account>,
        some_absent: bool,
    ) -> anyhow::Result<()> {
        self.running.clear();
        let health = &self.api_server.health;
        health.impairments.clear_all();
        for controller in &self.chosen.selected {
            health.remove(controller.names()[0]);
        }
        let (permit, allowed) = match leadership {
            Leadership::Standby => return pending().await,
            _ if accounts.is_empty() => return pending().await,
            Leadership::Leading(permit) => {
                (permit, self.behind(&[Gate::MainLease, Gate::BothLeases]))
            }
            Leadership::AwaitingMigration(permit) => (permit, self.behind(&[Gate::MainLease])),
        };
        self.api_server.unanswered.settle().await;
        for controller in &allowed {
            let labels = [("manager", PROGRAM), ("name", controller.metric_name())];
            self.running.get_or_create(&labels).set(1);
            health.pass(controller.names()[0]);
        }
        let (clients, settings) = (
            self.clients(&permit)?,
            self.flags.settings(&self.chosen, &allowed, some_absent),
        );
        let running =
            kubemoor_controllers::run(accounts, clients, permit, self.metrics.clone(), settings);
        anyhow::bail!("a task of {} stopped by itself", running.await)
    }

    /// Runs the dry run, and again whenever a cloud config changes. No Lease, and so no permit.
    async fn rehearse(&self, mut accounts: Accounts, metrics: DryRunMetrics) -> anyhow::Result<()> {
        loop {
            let allowed = self.behind(&[Gate::MainLease, Gate::BothLeases]);
            let settings = self
                .flags
                .settings(&self.chosen, &allowed, accounts.some_absent());
            let (client, server) = (
                self.api_server.client(&Permit::none())?,
                self.api_server.address(),
            );
            let inspector = Inspector::new(
                accounts.current(),
                client,
                server,
                settings,
                DRY_RUN_TIMEOUT,
            );
            tokio::select! {
                () = accounts.changed() => {}
                () = inspect::dry_run(inspector, metrics.clone()) => anyhow::bail!("the dry run stopped by itself"),
            }
        }
    }

    fn clients(&self, permit: &Permit) -> Result<Clients, ConfigError> {
        let main = self.api_server.client(permit)?;
        let uses_accounts = self.flags.uses_own_accounts();
        let client_of = |account| match uses_accounts {
            true => self.api_server.client_as(account, permit),
            false => main.clone(),
        };
        let azure_account = uses_accounts.then_some(AZURE_LOCK_ACCOUNT);
        Ok(Clients {
            server: self.api_server.address(),
            node: client_of("node-controller"),
            route: client_of("route-controller"),
            service: client_of("service-controller"),
            tagging: client_of("tagging-controller"),
            provider: client_of("cloud-provider"),
            locker: self.api_server.preferring(azure_account).client(permit)?,
            impairments: self.api_server.health.impairments.clone(),
            main,
        })
    }
}
