//! The flags of leader election.

use std::time::Duration;

use clap::Args;
use kubemoor_controllers::lease::Settings;
use kubemoor_model::ConfigError;

use super::{migration::Migration, values};

#[derive(Args)]
#[command(next_help_heading = "Leader election")]
pub(crate) struct ElectionFlags {
    /// Run the controllers only while holding the Lease
    #[arg(long, default_value_t = true)]
    leader_elect: bool,

    /// How long others wait for a silent leader
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = values::duration)]
    leader_elect_lease_duration: Duration,

    /// How long a leader goes on without a renewal
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = values::duration)]
    leader_elect_renew_deadline: Duration,

    /// The time between tries to take or renew the Lease
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = values::duration)]
    leader_elect_retry_period: Duration,

    /// The Lease's name
    #[arg(long, value_name = "NAME", default_value = "cloud-controller-manager")]
    leader_elect_resource_name: String,

    /// The Lease's namespace
    #[arg(long, value_name = "NAMESPACE", default_value = "kube-system")]
    leader_elect_resource_namespace: String,

    /// The kind of lock
    #[arg(long = "leader-elect-resource-lock", value_name = "KIND")]
    #[arg(default_value = "leases", value_parser = ["leases"])]
    _lock: String,

    /// Also take the Lease shared with a kube-controller-manager that has an in-tree provider
    #[arg(long)]
    enable_leader_migration: bool,

    /// A LeaderMigrationConfiguration, which names that Lease and the controllers that wait for it
    #[arg(long, value_name = "FILE", default_value = "")]
    leader_migration_config: String,
}

impl ElectionFlags {
    /// `None` if no second Lease is to be taken.
    pub(crate) fn migration(&self) -> Result<Option<Migration>, ConfigError> {
        if !self.enable_leader_migration {
            if !self.leader_migration_config.is_empty() {
                tracing::info!(
                    "--leader-migration-config has no effect without --enable-leader-migration"
                );
            }
            return Ok(None);
        }
        let migration = Migration::read(&self.leader_migration_config)?;
        Ok(self.leader_elect.then_some(migration))
    }

    /// `None` if there is no election. It reads no file, so it leaves out [`Self::migration`].
    pub(crate) fn settings(&self, server: String) -> Result<Option<Settings>, ConfigError> {
        if !self.leader_elect {
            if self.enable_leader_migration {
                tracing::info!("--enable-leader-migration has no effect without --leader-elect");
            }
            return Ok(None);
        }
        let settings = Settings {
            namespace: self.leader_elect_resource_namespace.clone(),
            name: self.leader_elect_resource_name.clone(),
            migration: None,
            lease_duration: self.leader_elect_lease_duration,
            renew_deadline: self.leader_elect_renew_deadline,
            retry_period: self.leader_elect_retry_period,
            host_name: gethostname::gethostname().display().to_string(),
            server,
        };
        values::object_name("--leader-elect-resource-namespace", &settings.namespace)?;
        values::object_name("--leader-elect-resource-name", &settings.name)?;
        let (flag, floor) = if settings.retry_period.is_zero() {
            ("--leader-elect-retry-period", "zero")
        } else if settings.renew_deadline <= settings.retry_period * 6 / 5 {
            (
                "--leader-elect-renew-deadline",
                "1.2 times --leader-elect-retry-period",
            )
        } else if settings.lease_duration <= settings.renew_deadline {
            (
                "--leader-elect-lease-duration",
                "--leader-elect-renew-deadline",
            )
        } else {
            return Ok(Some(settings));
        };
        Err(ConfigError::new(flag, format!("must be more than {floor}")))
    }
}
