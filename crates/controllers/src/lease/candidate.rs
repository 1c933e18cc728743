//! Taking, renewing and releasing one Lease. Every write carries the version that was read.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::{
    api::{
        coordination::v1::Lease,
        core::v1::{Event, EventSource},
    },
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{
    Api, Client, Resource,
    api::{ObjectMeta, PostParams},
};
use prometheus_client::metrics::gauge::Gauge;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{
    Deposed, Settings,
    record::{self, Observer},
    report::{LeaderReport, Reporter},
};
use crate::{cluster::Tolerant, describe};

const REPEAT_COMPLAINT_AFTER: Duration = Duration::from_secs(30);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long writes that have left are given to land before the Lease is offered.
const TIME_TO_LAND: Duration = Duration::from_secs(2);
const SHORTEST_OFFER: Duration = Duration::from_secs(5);

pub(super) struct Candidate {
    leases: Api<Tolerant<Lease>>,
    events: Api<Event>,
    settings: Settings,
    name: String,
    identity: String,
    is_leader: Gauge,
    observer: Observer,
    /// The Lease as our last write left it, which spares a renewal the read.
    written: Option<Lease>,
    /// A write whose answer never came may have landed too.
    may_hold: bool,
    /// Only the main Lease carries a report.
    pub(super) reporter: Option<Reporter>,
}

/// Which of a rival's claims stop a try.
#[derive(Clone, Copy)]
enum YieldTo {
    LiveClaim,
    AnyClaim,
    /// Also to a claim that has ended, if it came after this count of transitions.
    AnyClaimSince(Option<i32>),
}

enum Outcome {
    /// We may lead until then.
    Ours(Instant),
    Theirs {
        rival: String,
        until: Instant,
    },
    /// Somebody wrote between our read and our write.
    Raced,
    Failed(String),
}

impl Candidate {
    pub(super) fn new(
        client: &Client,
        settings: &Settings,
        name: &str,
        identity: &str,
        is_leader: Gauge,
    ) -> Self {
        Self {
            leases: Api::namespaced(client.clone(), &settings.namespace),
            events: Api::namespaced(client.clone(), &settings.namespace),
            settings: settings.clone(),
            name: name.into(),
            identity: identity.into(),
            is_leader,
            observer: Observer::default(),
            written: None,
            may_hold: false,
            reporter: None,
        }
    }

    fn title(&self) -> String {
        format!("{}/{}", self.settings.namespace, self.name)
    }

    /// Tries for as long as it takes, and returns the deadline for the first renewal.
    pub(super) async fn acquire(&mut self) -> Instant {
        let lease = self.title();
        let mut known_rival = None;
        let mut failure_logged: Option<Instant> = None;
        loop {
            let outcome = self
                .attempt(YieldTo::LiveClaim, self.settings.renew_deadline)
                .await;
            let pause = self
                .settings
                .retry_period
                .mul_f64(1.0 + fastrand::f64() / 5.0);
            let mut next = Instant::now() + pause;
            match outcome {
                Outcome::Ours(deadline) if Instant::now() < deadline => {
                    tracing::info!(lease, identity = self.identity, "became the leader");
                    self.is_leader.set(1);
                    self.announce();
                    return deadline;
                }
                Outcome::Theirs { rival, until } => {
                    if known_rival.as_ref() != Some(&rival) {
                        tracing::info!(lease, leader = rival, "standing by");
                    }
                    known_rival = Some(rival);
                    failure_logged = None;
                    next = next.min(until);
                }
                Outcome::Failed(cause) => {
                    if failure_logged.is_none_or(|at| at.elapsed() > REPEAT_COMPLAINT_AFTER) {
                        tracing::warn!(lease, "waiting to take the Lease: {cause}");
                        failure_logged = Some(Instant::now());
                    }
                }
                Outcome::Ours(_) | Outcome::Raced => {}
            }
            sleep_until(next).await;
        }
    }

    /// Renews until that fails. `renewed` gets each new deadline, and says if it came in time.
    ///
    /// It also ends, with the Lease still ours, once `should_offer` gives a cause. That is told
    /// how long every renewal has worked.
    pub(super) async fn keep(
        &mut self,
        mut deadline: Instant,
        renewed: impl Fn(Instant) -> bool,
        mut should_offer: impl FnMut(Duration) -> Option<String>,
    ) -> Result<String, Deposed> {
        let lease = self.title();
        let Settings {
            renew_deadline,
            retry_period,
            ..
        } = self.settings;
        let mut next = Instant::now() + retry_period.min(time_left(deadline) / 2);
        let mut last_failure = String::new();
        let mut steady_since = Instant::now();
        let reason = loop {
            sleep_until(next.min(deadline)).await;
            let left = time_left(deadline);
            let late = || format!("the Lease {lease} was not renewed for {renew_deadline:?}");
            if left.is_zero() {
                break late() + &last_failure;
            }
            next = Instant::now() + retry_period;
            // One dead connection must not use up all of the time.
            match self
                .attempt(YieldTo::AnyClaim, left.min(renew_deadline / 2))
                .await
            {
                Outcome::Ours(later) if renewed(later) => {
                    deadline = later;
                    last_failure.clear();
                    if let Some(cause) = should_offer(steady_since.elapsed()) {
                        return Ok(cause);
                    }
                }
                Outcome::Ours(_) => break late(),
                Outcome::Theirs { rival, .. } => break format!("{rival} holds the Lease {lease}"),
                Outcome::Raced => next = Instant::now() + retry_period / 20,
                Outcome::Failed(cause) => {
                    tracing::warn!(lease, "cannot renew the Lease: {cause}");
                    last_failure = format!(": {cause}");
                    steady_since = Instant::now();
                }
            }
        };
        self.is_leader.set(0);
        Err(Deposed(reason))
    }

    /// Frees the Lease for long enough that a standby sees it. If nobody has led meanwhile, takes
    /// it back and returns the deadline for the next renewal.
    pub(super) async fn offer(&mut self, cause: &str) -> Option<Instant> {
        let lease = self.title();
        tracing::warn!(lease, "offering the Lease to another replica: {cause}");
        let ours = self.written.take().and_then(|lease| lease.spec);
        let rule = YieldTo::AnyClaimSince(ours.and_then(|spec| spec.lease_transitions));
        sleep(TIME_TO_LAND).await;
        self.release().await;
        sleep(self.offer_time()).await;
        if let Outcome::Ours(deadline) = self.attempt(rule, self.settings.renew_deadline).await {
            tracing::warn!(
                lease,
                "no other replica took the Lease, so this one goes on"
            );
            self.is_leader.set(1);
            return Some(deadline);
        }
        tracing::info!(lease, "gave up the Lease");
        None
    }

    /// Go's elector tries every 1 to 2.2 retry periods.
    fn offer_time(&self) -> Duration {
        (self.settings.retry_period * 5 / 2).max(SHORTEST_OFFER)
    }

    /// The longest that [`Self::offer`] can take.
    pub(super) fn longest_offer(&self) -> Duration {
        TIME_TO_LAND + RELEASE_TIMEOUT + self.offer_time() + self.settings.renew_deadline
    }

    async fn attempt(&mut self, rule: YieldTo, limit: Duration) -> Outcome {
        match timeout(limit, self.claim(rule)).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(error)) if is_race(&error) => Outcome::Raced,
            Ok(Err(error)) => Outcome::Failed(describe(&error)),
            Err(_) => Outcome::Failed(format!(
                "the API server at {} did not answer in {limit:.1?}",
                self.settings.server
            )),
        }
    }

    async fn claim(&mut self, rule: YieldTo) -> kube::Result<Outcome> {
        let found = match self.written.take() {
            Some(written) => Some(written),
            None => self.read().await?,
        };
        let old = found
            .as_ref()
            .map(|lease| lease.spec.clone().unwrap_or_default());
        let duration = self.settings.lease_duration;
        self.observer.see(old.as_ref(), Instant::now());
        if let Some((rival, until)) = self.observer.rival(&self.identity, duration)
            && (!matches!(rule, YieldTo::LiveClaim) || Instant::now() < until)
        {
            let rival = rival.into();
            return Ok(Outcome::Theirs { rival, until });
        }
        if let YieldTo::AnyClaimSince(ours) = rule
            && ours != old.as_ref().and_then(|spec| spec.lease_transitions)
        {
            return Ok(Outcome::Raced);
        }

        let exists = found.is_some();
        let mut lease = found.unwrap_or_default();
        lease.metadata.name = Some(self.name.clone());
        lease.spec = Some(record::claimed(
            old.as_ref(),
            &self.identity,
            duration,
            Timestamp::now(),
        ));
        if let Some(reporter) = &self.reporter {
            reporter.annotate(&mut lease, &self.identity);
        }
        let (params, lease) = (PostParams::default(), Tolerant(lease));
        self.may_hold = true;
        let sent = Instant::now();
        let Tolerant(written) = if exists {
            self.leases.replace(&self.name, &params, &lease).await?
        } else {
            self.leases.create(&params, &lease).await?
        };
        self.observer.see(written.spec.as_ref(), Instant::now());
        self.written = Some(written);
        Ok(Outcome::Ours(sent + self.settings.renew_deadline))
    }

    async fn read(&self) -> kube::Result<Option<Lease>> {
        Ok(self.leases.get_opt(&self.name).await?.map(|lease| lease.0))
    }

    /// Frees the Lease if it names us. If that fails, it runs out by itself.
    pub(super) async fn release(&self) {
        self.is_leader.set(0);
        if !self.may_hold {
            return;
        }
        let lease = self.title();
        match timeout(RELEASE_TIMEOUT, self.clear_holder()).await {
            Ok(Ok(true)) => tracing::info!(lease, "released the Lease"),
            Ok(Ok(false)) => {}
            Ok(Err(error)) => {
                tracing::warn!(lease, "cannot release the Lease: {}", describe(&error))
            }
            Err(_) => tracing::warn!(lease, "cannot release the Lease: no answer in time"),
        }
    }

    async fn clear_holder(&self) -> kube::Result<bool> {
        while let Some(mut lease) = self.read().await? {
            let old = lease.spec.take().unwrap_or_default();
            if record::holder(&old) != Some(&self.identity) {
                break;
            }
            lease.spec = Some(record::released(&old, Timestamp::now()));
            LeaderReport::remove_from(&mut lease);
            match self
                .leases
                .replace(&self.name, &PostParams::default(), &Tolerant(lease))
                .await
            {
                // Our own last renewal, which was given up on, can land this late.
                Err(error) if is_race(&error) => {}
                written => return written.map(|_| true),
            }
        }
        Ok(false)
    }

    /// Records upstream's Event, without making the controllers wait for it.
    fn announce(&self) {
        let Some(lease) = &self.written else { return };
        let now = Timestamp::now();
        let event = Event {
            metadata: ObjectMeta {
                name: Some(format!("{}.{:x}", self.name, now.as_nanosecond())),
                ..Default::default()
            },
            involved_object: lease.object_ref(&()),
            type_: Some("Normal".into()),
            reason: Some("LeaderElection".into()),
            message: Some(format!("{} became leader", self.identity)),
            source: Some(EventSource {
                component: Some("cloud-controller-manager".into()),
                host: None,
            }),
            count: Some(1),
            first_timestamp: Some(Time(now)),
            last_timestamp: Some(Time(now)),
            ..Default::default()
        };
        let events = self.events.clone();
        tokio::spawn(async move {
            if let Err(error) = events.create(&PostParams::default(), &event).await {
                tracing::debug!("cannot record the election: {}", describe(&error));
            }
        });
    }
}

fn time_left(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now())
}

fn is_race(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == 409)
}
