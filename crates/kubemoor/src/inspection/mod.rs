//! What `plan`, `explain`, `doctor` and `prune` share: the controller's flags, and a way in that can't write.

mod cloud_access;
pub(crate) mod session;
pub(crate) mod stand_in;
pub(crate) mod text;

use std::{io::IsTerminal, time::Duration};

use clap::Args;
use indicatif::ProgressBar;
use kubemoor_controllers::inspect::{Check, Health, Identity, Inspector, Reviewer, Unknown};
use kubemoor_model::{Account, ConfigError, ConnectError, Permit};

use crate::{
    api_server::{AZURE_LOCK_ACCOUNT, ApiServer},
    cli::{controller::ControllerFlags, migration::Gate, values},
    clouds::{Connector, Setting},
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
        let connector = flags.clouds.connector();
        Opened::connect(flags, api_server, &clouds, &connector, self.timeout).await
    }
}

/// Whose rights in the cluster are the controller's.
pub(crate) enum Whose {
    /// Those of this process.
    Own,
    Other(Identity),
    /// The check says why it isn't known.
    Unknown(Check),
}

impl Opened {
    async fn connect(
        flags: &ControllerFlags,
        api_server: ApiServer,
        clouds: &[Setting],
        connector: &Connector,
        timeout: Duration,
    ) -> Result<Self, ConfigError> {
        let chosen = flags.choose(clouds)?;
        let mut running = chosen.selected.clone();
        if let Some(migration) = flags.election.migration()? {
            running.retain(|controller| migration.gate(*controller) != Gate::Never);
        }
        let connected = connector.connect_once(clouds).await;
        let accounts: Vec<Account> = connected
            .iter()
            .filter_map(|(_, outcome)| outcome.clone().ok())
            .collect();
        let settings = flags.settings(&chosen, &running, accounts.len() < connected.len());
        let client = api_server.client(&Permit::none())?;
        Ok(Self {
            inspector: Inspector::new(accounts, client, api_server.address(), settings, timeout),
            api_server,
            configs: connected
                .into_iter()
                .map(|(source, outcome)| (source, outcome.map(|account| account.name)))
                .collect(),
        })
    }

    /// One check for each cloud config.
    pub(crate) fn check_configs(&self) -> impl Iterator<Item = Check> {
        self.configs.iter().map(|(source, outcome)| {
            let (error, fix) = match outcome {
                Ok(account) => return Check::ok("cloud config", format!("{source} names {account}")),
                Err(error @ ConnectError::Config(_)) => (error, "Correct the line or key that is named"),
                Err(error @ ConnectError::Cloud(_)) => (
                    error,
                    "Put the missing settings in the cloud config, or run where instance metadata can be reached",
                ),
            };
            Check::not_ok(Health::Failed, "cloud config", error.to_string(), fix)
        })
    }

    /// Prepares the check of the controller's rights in the cluster.
    pub(crate) fn check_rights(
        &self,
        flags: &ControllerFlags,
        whose: &Whose,
    ) -> Result<impl Future<Output = Check>, ConfigError> {
        let election = flags.election.settings(self.api_server.address())?;
        // An access review is a POST, though it changes nothing.
        let client = self.api_server.client(&Permit::unlimited())?;
        let uses_accounts = flags.uses_own_accounts();
        Ok(async move {
            let (about, lock_account) = match whose {
                Whose::Unknown(check) => return check.clone(),
                Whose::Own => {
                    let client = self.api_server.reviewer_as(AZURE_LOCK_ACCOUNT);
                    (
                        None,
                        Reviewer {
                            client,
                            about: None,
                        },
                    )
                }
                Whose::Other(identity) => {
                    let about = Some(Identity::of_account("kube-system", AZURE_LOCK_ACCOUNT));
                    (
                        Some(identity.clone()),
                        Reviewer {
                            client: client.clone(),
                            about,
                        },
                    )
                }
            };
            let (reviewer, lock_account) = (
                Reviewer { client, about },
                uses_accounts.then_some(&lock_account),
            );
            self.inspector
                .check_rights(&reviewer, election.as_ref(), lock_account)
                .await
        })
    }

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
