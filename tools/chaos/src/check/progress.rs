//! The rules that work resumes after a fault that came alone, and that no tenant holds it up.

use std::{cell::RefCell, time::Duration};

use anyhow::{Context, Result, ensure};
use kube::ResourceExt;
use kubemoor_lab::{UNINITIALIZED_TAINT, has_taint};
use kubemoor_sim::CallKind;
use tokio::time::{Instant, sleep};

use super::{View, access::is_as_open_as_asked, shortfall, view::find};
use crate::{script::TENANT, stage::Stage, truth::Truth, violation::Rule};

/// How soon work must resume. It is not paced, since the controller's deadlines are not.
pub(crate) const RESUME_LIMIT: Duration = Duration::from_secs(60);
/// How soon that work must be complete.
const COMPLETION_LIMIT: Duration = Duration::from_secs(120);
const INTERVAL: Duration = Duration::from_millis(500);
/// A narrowing's own round of writes, and the two by which others may delay it.
const NARROWING_ROUNDS: u32 = 3;

/// The moment at which a fault struck.
pub(crate) struct Onset {
    at: Instant,
    cloud: usize,
    writes: usize,
}

impl Onset {
    /// `cloud` is where work is about to be asked for.
    pub(crate) fn now(stage: &Stage, cloud: usize) -> Self {
        Self {
            at: Instant::now(),
            cloud,
            writes: answered_writes(stage, cloud),
        }
    }

    /// Waits for the work on the newest machine and Service, and says when it resumed.
    pub(crate) async fn await_work(
        &self,
        stage: &Stage,
        truth: &RefCell<Truth>,
        view: &View,
    ) -> Result<Duration> {
        let begun = || self.has_begun(stage, &truth.borrow(), view);
        let resumed = within(self.at, RESUME_LIMIT, Rule::Resumes, begun).await?;
        let ended = || shortfall(stage, &truth.borrow(), view);
        within(self.at, COMPLETION_LIMIT, Rule::Converges, ended).await?;
        Ok(resumed)
    }

    /// These three signs show that a leader sees Nodes, sees Services and reaches the cloud.
    fn has_begun(&self, stage: &Stage, truth: &Truth, view: &View) -> Result<()> {
        let (nodes, services) = (view.nodes.borrow(), view.services.borrow());
        let node = find(&nodes, truth.serials).context("the new Node is missing")?;
        let is_waiting = has_taint(node, UNINITIALIZED_TAINT);
        ensure!(!is_waiting, "Node {} is uninitialised", node.name_any());
        let service = find(&services, truth.services.len() - 1);
        let service = service.context("the new Service is missing")?;
        let is_claimed = !service.finalizers().is_empty();
        ensure!(
            is_claimed,
            "Service {} has no finalizer",
            service.name_any()
        );
        let has_written = answered_writes(stage, self.cloud) > self.writes;
        ensure!(has_written, "the cloud has had no write");
        Ok(())
    }
}

/// Waits until a Service that has just been opened to more sources is exactly as open as it asks.
pub(crate) async fn await_widening(
    stage: &Stage,
    truth: &RefCell<Truth>,
    view: &View,
    serial: usize,
) -> Result<Duration> {
    let is_open = || is_as_open_as_asked(stage, &truth.borrow(), view, serial, true);
    within(Instant::now(), RESUME_LIMIT, Rule::Converges, is_open).await
}

/// Waits until a Service that has just been narrowed shuts out whom it no longer allows.
pub(crate) async fn await_narrowing(
    stage: &Stage,
    truth: &RefCell<Truth>,
    view: &View,
    serial: usize,
) -> Result<Duration> {
    let round = stage.accounts[truth.borrow().services[serial].wish.cloud].round;
    let is_shut = || is_as_open_as_asked(stage, &truth.borrow(), view, serial, false);
    within(
        Instant::now(),
        round * NARROWING_ROUNDS,
        Rule::NarrowsInTime,
        is_shut,
    )
    .await
}

/// A tenant that the controller overlooked would prove nothing.
pub(crate) fn tenant_is_served(view: &View) -> Result<()> {
    let services = view.services.borrow();
    let mut tenants = (services.values()).filter(|it| it.namespace().as_deref() == Some(TENANT));
    let is_served = tenants.any(|it| !it.finalizers().is_empty());
    ensure!(is_served, "no Service of the tenant's has a finalizer");
    Ok(())
}

async fn within(
    start: Instant,
    limit: Duration,
    rule: Rule,
    goal: impl Fn() -> Result<()>,
) -> Result<Duration> {
    loop {
        let elapsed = start.elapsed();
        match goal() {
            Ok(()) => return Ok(elapsed),
            Err(lack) if elapsed >= limit => {
                return Err(rule.broken(format!("after {limit:?}, {lack:#}")));
            }
            Err(_) => sleep(INTERVAL.min(limit - elapsed)).await,
        }
    }
}

fn answered_writes(stage: &Stage, cloud: usize) -> usize {
    let log = stage.accounts[cloud].cloud.server().log();
    log.count_where(|call| call.kind == CallKind::Write && call.status.is_some())
}
