//! Carries out the script's trials.

use std::{cell::RefCell, time::Duration};

use anyhow::{Result, ensure};
use tokio::time::{Instant, interval, sleep};

use crate::{
    check::{self, Onset, RESUME_LIMIT, View},
    script::{BEAT, Change, Narrowing, Trial, TrialFault},
    stage::Stage,
    truth::Truth,
    users::Users,
    violation::Rule,
};

/// Long enough for a replica that was killed or deposed to run again.
const RECOVERY: Duration = Duration::from_secs(10);

/// Plays every trial, even after one has failed, and then names all that did.
pub(crate) async fn play(
    trials: &[Trial],
    stage: &Stage,
    truth: &RefCell<Truth>,
    view: &View,
) -> Result<()> {
    let mut failures = Vec::new();
    for trial in trials {
        sleep(RECOVERY).await;
        tracing::info!("the trial {:?} begins", trial.fault);
        let outcome = play_one(trial, stage, truth, view).await;
        stage.cluster.gateway.clear_faults();
        for replica in &stage.replicas {
            replica.set_paused(false);
        }
        match outcome {
            Ok(took) => tracing::info!("{:?}: work resumed after {took:.1?}", trial.fault),
            Err(error) => {
                let failure = format!("{:?}: {error:#}", trial.fault);
                tracing::error!("{failure}");
                failures.push(failure);
                for replica in &stage.replicas {
                    replica.kill()?;
                }
                let goal = || check::shortfall(stage, &truth.borrow(), view);
                if let Err(error) = check::await_rest(stage, Rule::Converges, goal).await {
                    failures.push(format!("even after a restart, {error:#}"));
                    break;
                }
            }
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}

async fn play_one(
    trial: &Trial,
    stage: &Stage,
    truth: &RefCell<Truth>,
    view: &View,
) -> Result<Duration> {
    strike(trial, stage).await?;
    let (onset, users) = (Onset::now(stage, trial.cloud), Users::new(stage, truth));
    let work = async {
        make(&users, &trial.changes).await?;
        let took = onset.await_work(stage, truth, view).await?;
        for narrowing in &trial.narrowings {
            narrow(narrowing, stage, truth, view).await?;
        }
        if trial.fault == TrialFault::HostileTenant {
            check::tenant_is_served(view)?;
        }
        Ok(took)
    };
    tokio::select! {
        Err(error) = flap(&users, trial.flap.as_ref()) => Err(error),
        outcome = work => outcome,
    }
}

async fn make(users: &Users<'_>, changes: &[Change]) -> Result<()> {
    for change in changes {
        tracing::info!("{change:?}");
        users.make(change).await?;
    }
    Ok(())
}

async fn flap(users: &Users<'_>, change: Option<&Change>) -> Result<()> {
    let Some(change) = change else {
        return Ok(());
    };
    tracing::info!("twice a second: {change:?}");
    let mut beats = interval(BEAT);
    loop {
        beats.tick().await;
        users.make(change).await?;
    }
}

async fn narrow(it: &Narrowing, stage: &Stage, truth: &RefCell<Truth>, view: &View) -> Result<()> {
    let users = Users::new(stage, truth);
    make(&users, &[Change::Edit(it.service, it.wide.clone())]).await?;
    check::await_widening(stage, truth, view, it.service).await?;
    make(&users, &it.moves).await?;
    sleep(it.pause).await;
    make(&users, &[Change::Edit(it.service, it.narrow.clone())]).await?;
    let took = check::await_narrowing(stage, truth, view, it.service).await?;
    tracing::info!("the narrowing took {took:.1?}");
    Ok(())
}

/// Returns once the fault has struck.
async fn strike(trial: &Trial, stage: &Stage) -> Result<()> {
    let Stage {
        cluster, replicas, ..
    } = stage;
    let (gateway, leader) = (&cluster.gateway, cluster.leader().await?);
    // The other replica is paused, or it would hide that this one can no longer lead.
    let renew = async |replica: usize| {
        cluster.renew_credentials(replica).await?;
        replicas[1 - replica].set_paused(true);
        anyhow::Ok(())
    };
    match trial.fault {
        TrialFault::SilentApiServer => gateway.silence_connections(),
        TrialFault::SilentCloud => stage.accounts[trial.cloud]
            .cloud
            .server()
            .silence_connections(),
        TrialFault::Unanswered(list) => {
            replicas[leader].kill()?;
            gateway.leave_unanswered(list);
            let killed = Instant::now();
            while gateway.awaits_list() {
                if killed.elapsed() >= RESUME_LIMIT {
                    return Err(Rule::Resumes.broken("nobody asked for the list"));
                }
                sleep(Duration::from_millis(100)).await;
            }
        }
        TrialFault::BlindLeader => {
            gateway.blind(leader);
            gateway.silence_connections();
        }
        TrialFault::RenewedLeader => renew(leader).await?,
        TrialFault::RenewedStandby => renew(1 - leader).await?,
        TrialFault::OddServices | TrialFault::LyingNodes | TrialFault::HostileTenant => {}
        TrialFault::OddServicesAtStart => replicas[leader].kill()?,
    }
    Ok(())
}
