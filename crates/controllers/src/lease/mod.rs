//! Leader election, on the same Lease as upstream and safe beside Go's elector.
//!
//! Rivals count a Lease's duration from when they see a renewal, which is after it was sent. Our
//! [`Permit`] counts the shorter renew deadline from just before it was sent. So the permit lapses
//! before anybody else can lead, whatever the clocks show and however long this process is paused.

mod candidate;
mod handover;
pub(crate) mod record;
mod report;

use std::time::Duration;

use kube::Client;
use kubemoor_model::Permit;
use parking_lot::Mutex;
use prometheus_client::{
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};
use tokio::{sync::watch, task::JoinHandle, time::Instant};
use tokio_util::sync::CancellationToken;

pub(crate) use self::report::LeaderReport;
pub use self::report::{AccountReport, AccountReports};
use self::{candidate::Candidate, handover::Handover, report::Reporter};
use crate::Health;

/// Upstream's name for the check that fails when a leader neither renews nor exits.
pub const HEALTH_CHECK: &str = "leaderElection";
const OVERDUE_AFTER: Duration = Duration::from_secs(20);

/// Which Lease to compete for, and at what pace.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The Lease's namespace.
    pub namespace: String,
    /// The Lease's name.
    pub name: String,
    /// The Lease to take too, once leading, which is shared with a kube-controller-manager.
    pub migration: Option<String>,
    /// How long rivals wait after the last renewal. Must be above `renew_deadline`.
    pub lease_duration: Duration,
    /// How long a leader goes on after its last renewal.
    pub renew_deadline: Duration,
    /// The time between tries.
    pub retry_period: Duration,
    /// This machine's name, with which our identity starts.
    pub host_name: String,
    /// The API server's address, for the log.
    pub server: String,
}

/// How far the election has come.
#[derive(Clone, Debug)]
pub enum Leadership {
    /// Somebody else leads, or nobody can tell.
    Standby,
    /// We lead, but the controllers that the migration Lease guards must wait.
    AwaitingMigration(Permit),
    /// We lead.
    Leading(Permit),
}

/// The end of our leadership, other than by [`Election::resign`].
#[derive(Debug, thiserror::Error)]
#[error("no longer the leader: {0}")]
pub struct Deposed(String);

/// A running election. It has a task of its own, so busy controllers delay no renewal.
pub struct Election {
    leadership: watch::Receiver<Leadership>,
    resign: CancellationToken,
    task: Option<JoinHandle<Option<Deposed>>>,
}

impl Election {
    /// Starts to compete.
    pub fn start(
        client: &Client,
        settings: &Settings,
        metric: &LeaderMetric,
        health: &Health,
        accounts: AccountReports,
    ) -> Self {
        let identity = format!("{}_{}", settings.host_name, uuid::Uuid::new_v4());
        let candidate = |name: &str| {
            let gauge = metric.0.get_or_create(&[("name", name.to_owned())]).clone();
            Candidate::new(client, settings, name, &identity, gauge)
        };
        let mut main = candidate(&settings.name);
        main.reporter = Some(Reporter {
            accounts,
            impairments: health.impairments.clone(),
        });
        let migration = settings
            .migration
            .as_deref()
            .filter(|name| *name != settings.name);
        let migration = migration.map(candidate);
        let (publish, leadership) = watch::channel(Leadership::Standby);
        let resign = CancellationToken::new();
        let elector = Elector {
            main,
            migration,
            publish,
            handover: Handover::new(health.impairments.clone()),
            health: health.clone(),
        };
        let task = tokio::spawn(elector.take_part(resign.clone()));
        Self {
            leadership,
            resign,
            task: Some(task),
        }
    }

    /// Waits for the next change of leadership. Safe to cancel.
    pub async fn advanced(&mut self) -> Result<Leadership, Deposed> {
        if self.leadership.changed().await.is_ok() {
            return Ok(self.leadership.borrow_and_update().clone());
        }
        let deposed = match &mut self.task {
            Some(task) => task.await.ok().flatten(),
            None => None,
        };
        self.task = None;
        Err(deposed.unwrap_or_else(|| Deposed("the election stopped".into())))
    }

    /// Revokes the permit and then frees the Lease, so that a standby need not wait it out.
    pub async fn resign(self) {
        self.resign.cancel();
        if let Some(task) = self.task {
            // Being deposed meanwhile comes to the same.
            let _ = task.await;
        }
    }
}

/// `leader_election_master_status`.
pub struct LeaderMetric(Family<[(&'static str, String); 1], Gauge>);

impl LeaderMetric {
    /// Adds it to `registry`.
    pub fn register(registry: &mut Registry) -> Self {
        let family = Family::default();
        registry.register(
            "leader_election_master_status",
            "1 while this process holds the Lease, else 0",
            family.clone(),
        );
        Self(family)
    }
}

struct Elector {
    main: Candidate,
    migration: Option<Candidate>,
    publish: watch::Sender<Leadership>,
    handover: Handover,
    health: Health,
}

impl Elector {
    async fn take_part(mut self, resign: CancellationToken) -> Option<Deposed> {
        loop {
            self.health.pass(HEALTH_CHECK);
            let ended = resign.run_until_cancelled(self.lead()).await;
            if let Leadership::Leading(permit) | Leadership::AwaitingMigration(permit) =
                &*self.publish.borrow()
            {
                permit.revoke();
            }
            if let Some(Err(deposed)) = ended {
                return Some(deposed);
            }
            self.publish.send_replace(Leadership::Standby);
            for candidate in self.migration.iter().chain([&self.main]) {
                candidate.release().await;
            }
            if resign.is_cancelled() {
                return None;
            }
        }
    }

    /// One term, from the wait for the Lease on. It ends well if the Lease was handed over.
    async fn lead(&mut self) -> Result<(), Deposed> {
        let Self {
            main,
            migration,
            publish,
            handover,
            health,
        } = self;
        let mut deadline = main.acquire().await;
        let permit = Permit::until(deadline.into_std(), || Instant::now().into_std());

        // One permit stands for both Leases, so it runs to the earlier of their deadlines.
        let deadlines = Mutex::new([Some(deadline), None]);
        let renewed = |lease: usize, deadline: Instant| {
            let mut deadlines = deadlines.lock();
            deadlines[lease] = Some(deadline);
            let earliest = deadlines.iter().flatten().fold(deadline, |a, b| a.min(*b));
            let overdue = earliest - Instant::now() + OVERDUE_AFTER;
            health.pass(HEALTH_CHECK);
            health.fail_after(HEALTH_CHECK, overdue, "the Lease has run out");
            permit.extend(earliest.into_std())
        };
        let keep_main = async {
            loop {
                let kept = main.keep(deadline, |at| renewed(0, at), |steady| handover.due(steady));
                let cause = kept.await?;
                // The controllers keep what they know, so that a lone replica loses only a pause.
                permit.set_suspended(true);
                renewed(0, Instant::now() + main.longest_offer());
                match main.offer(&cause).await {
                    Some(later) if renewed(0, later) => deadline = later,
                    _ => return Ok(()),
                }
                permit.set_suspended(false);
            }
        };
        let Some(migration) = migration else {
            publish.send_replace(Leadership::Leading(permit.clone()));
            return keep_main.await;
        };
        publish.send_replace(Leadership::AwaitingMigration(permit.clone()));
        let keep_migration = async {
            let deadline = migration.acquire().await;
            renewed(1, deadline);
            publish.send_replace(Leadership::Leading(permit.clone()));
            let kept = migration.keep(deadline, |at| renewed(1, at), |_| None);
            kept.await.map(drop)
        };
        tokio::select! {
            ended = keep_main => ended,
            ended = keep_migration => ended,
        }
    }
}
