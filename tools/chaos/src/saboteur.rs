//! Carries out the script's mishaps.

use std::time::Duration;

use anyhow::Result;
use kubemoor_sim::{Effect, Fault};
use tokio::{sync::Mutex, time::sleep};

use crate::{
    script::{CallFault, Mishap},
    stage::{REPLICAS, Stage},
};

/// Mishaps overlap, except that those which last wait for the same part to be whole again.
pub(crate) struct Saboteur<'a> {
    stage: &'a Stage,
    api_server: Mutex<()>,
    accounts: Vec<Mutex<()>>,
    replicas: [Mutex<()>; 2],
}

impl<'a> Saboteur<'a> {
    pub(crate) fn new(stage: &'a Stage) -> Self {
        Self {
            stage,
            api_server: Mutex::default(),
            accounts: stage.accounts.iter().map(|_| Mutex::default()).collect(),
            replicas: Default::default(),
        }
    }

    /// Returns when the mishap is over, or waits for the calls that it is to strike.
    pub(crate) async fn cause(&self, mishap: &Mishap) -> Result<()> {
        let Stage { cluster, pace, .. } = self.stage;
        let cloud = |number: usize| &self.stage.accounts[number].cloud;
        match *mishap {
            Mishap::Calls {
                cloud: number,
                fault,
                kind,
                spared,
                times,
            } => {
                let fault = self.fault(fault).on_kind(kind).after(spared).times(times);
                cloud(number).server().inject(fault);
            }
            Mishap::Trouble(number, trouble, time) => {
                let _turn = self.accounts[number].lock().await;
                cloud(number).set_trouble(trouble);
                sleep(pace.of(time)).await;
                cloud(number).heal();
            }
            Mishap::Outage(number, time) => {
                let _turn = self.accounts[number].lock().await;
                cloud(number).server().begin_outage().await?;
                sleep(pace.of(time)).await;
                cloud(number).server().end_outage()?;
            }
            Mishap::TokensExpire(number) => cloud(number).expire_tokens(),
            Mishap::ApiServerDown(time) => {
                let _turn = self.api_server.lock().await;
                cluster.stop().await;
                sleep(pace.of(time)).await;
                cluster.start().await?;
            }
            Mishap::SilentApiServer => cluster.gateway.silence_connections(),
            Mishap::SilentCloud(number) => cloud(number).server().silence_connections(),
            Mishap::Unanswered(list) => cluster.gateway.leave_unanswered(list),
            Mishap::Renewal(replica) => {
                let _turn = self.api_server.lock().await;
                cluster.renew_credentials(replica).await?;
            }
            Mishap::KillLeader => self.kill(cluster.leader().await?)?,
            Mishap::KillStandby => self.kill(1 - cluster.leader().await?)?,
            Mishap::PauseLeader(time) => self.pause(cluster.leader().await?, time).await,
        }
        Ok(())
    }

    /// Withdraws the faults that no call has met.
    pub(crate) fn stop(&self) {
        self.stage.cluster.gateway.clear_faults();
        for account in &self.stage.accounts {
            account.cloud.server().clear_faults();
        }
    }

    fn kill(&self, replica: usize) -> Result<()> {
        tracing::info!("{} is killed", REPLICAS[replica]);
        self.stage.replicas[replica].kill()
    }

    async fn pause(&self, replica: usize, time: Duration) {
        let _turn = self.replicas[replica].lock().await;
        tracing::info!("{} is paused", REPLICAS[replica]);
        self.stage.replicas[replica].set_paused(true);
        sleep(self.stage.pace.of(time)).await;
        self.stage.replicas[replica].set_paused(false);
        tracing::info!("{} wakes", REPLICAS[replica]);
    }

    fn fault(&self, fault: CallFault) -> Fault {
        let pace = self.stage.pace;
        Fault::new(match fault {
            CallFault::Status(status) => return Fault::status(status),
            CallFault::Stall => Effect::Stall,
            CallFault::Late(time) => Effect::Delay(pace.of(time)),
            CallFault::CutBody => Effect::CutBody,
            CallFault::Dropped => Effect::DropConnection,
            CallFault::ReplyLost => Effect::LoseReply,
            CallFault::Partial => Effect::Partial,
            CallFault::Stale(age) => Effect::Stale(pace.of(age)),
        })
    }
}
