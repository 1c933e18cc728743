//! What `plan`, `explain`, `doctor` and `prune` share: the controller's flags, and a way in that can't write.

pub(crate) mod text;

use std::{io::IsTerminal, time::Duration};

use clap::Args;
use indicatif::ProgressBar;
use kubemoor_controllers::inspect::{Inspector, Unknown};
use kubemoor_model::{Account, ConfigError, ConnectError, Permit};

use crate::{
    api_server::ApiServer,
    cli::{controller::ControllerFlags, migration::Gate, values},
    output::Output,
};

/// The flags of a command that looks at what the controller would do.
#[derive(Args)]
pub(crate) struct InspectionFlags {
    #[command(flatten)]
    pub(crate) output: Output,

    /// The longest that reading machines, routes or load balancers may take, each
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = values::period)]
    timeout: Duration,

    #[command(flatten)]
    pub(crate) controller: ControllerFlags,
}

/// An inspector for the accounts that connected, and what became of each cloud config.
pub(crate) struct Opened {
    pub(crate) inspector: Inspector,
    pub(crate) api_server: ApiServer,
    /// Each config's source, with its account's name.
    pub(crate) configs: Vec<(String, Result<String, ConnectError>)>,
}

impl InspectionFlags {
    pub(crate) async fn open(&self) -> Result<Opened, ConfigError> {
        let flags = &self.controller;
        let api_server = ApiServer::new(&flags.cluster, &mut Default::default())?;
        let clouds = flags.clouds.settings(&api_server)?;
        let chosen = flags.choose(&clouds)?;
        let mut running = chosen.selected.clone();
        if let Some(migration) = flags.election.migration()? {
            running.retain(|controller| migration.gate(*controller) != Gate::Never);
        }
        let connected = flags.clouds.connector().connect_once(&clouds).await;
        let accounts: Vec<Account> = connected
            .iter()
            .filter_map(|(_, outcome)| outcome.clone().ok())
            .collect();
        let settings = flags.settings(&chosen, &running, accounts.len() < connected.len());
        let client = api_server.client(&Permit::none())?;
        Ok(Opened {
            inspector: Inspector::new(
                accounts,
                client,
                api_server.address(),
                settings,
                self.timeout,
            ),
            api_server,
            configs: connected
                .into_iter()
                .map(|(source, outcome)| (source, outcome.map(|account| account.name)))
                .collect(),
        })
    }
}

impl Opened {
    /// Fails on a config that is wrong. Returns the accounts that merely could not be reached.
    pub(crate) fn unreached(&self) -> Result<Vec<Unknown>, ConfigError> {
        let mut unreached = Vec::new();
        for (source, outcome) in &self.configs {
            match outcome {
                Ok(_) => {}
                Err(ConnectError::Config(error)) => return Err(error.clone()),
                Err(ConnectError::Cloud(error)) => {
                    unreached.push(Unknown::cloud(format!("the account of {source}"), error));
                }
            }
        }
        Ok(unreached)
    }

    /// Runs `work`, and shows on a terminal what is being read.
    pub(crate) async fn with_progress<T>(&self, work: impl Future<Output = T>) -> T {
        if !std::io::stderr().is_terminal() {
            return work.await;
        }
        let (spinner, stage) = (ProgressBar::new_spinner(), self.inspector.stage());
        let mut work = std::pin::pin!(work);
        loop {
            if let Ok(result) = tokio::time::timeout(Duration::from_millis(200), &mut work).await {
                spinner.finish_and_clear();
                return result;
            }
            spinner.set_message(format!(
                "reading {} ({}s)",
                *stage.borrow(),
                spinner.elapsed().as_secs()
            ));
            spinner.tick();
        }
    }
}
