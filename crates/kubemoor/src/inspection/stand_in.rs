//! `--from`: taking a running controller's flags, variables and config for one's own.

use std::{io::Write, time::Duration};

use clap::Args;
use kubemoor_controllers::inspect::{Check, Health, Identity};
use kubemoor_model::{Cloud, ConfigError, ConfigNeeds, ConnectError, Permit, ProviderId};
use tempfile::NamedTempFile;

use super::{
    Opened, Whose,
    cloud_access::{self, Approach},
};
use crate::{
    api_server::{ApiServer, ClusterFlags},
    cli::{controller::ControllerFlags, flag_list::FlagList},
    clouds::{Connector, Setting},
    incumbent::{self, Blocked, Incumbent, Origin, Reader, Wanted},
};

const MIGRATION_FLAG: &str = "leader-migration-config";

#[derive(Args)]
#[command(next_help_heading = "The running controller")]
pub(crate) struct FromFlags {
    /// Take the flags, variables and config of this controller: auto to find it, or KIND/NAME or
    /// KIND/NAMESPACE/NAME, where KIND is deployment, daemonset or pod
    #[arg(long, value_name = "WORKLOAD")]
    pub(crate) from: Option<Wanted>,

    /// How to reach the cluster that it runs in, if that is not the one that it serves
    #[arg(long, value_name = "FILE", requires = "from")]
    pub(crate) from_kubeconfig: Option<String>,

    /// Who it is to the API server, where its kubeconfig can't be read from the cluster
    #[arg(long, value_name = "USER[,GROUP...]", value_parser = identity, requires = "from")]
    controller_user: Option<Identity>,

    /// Send credentials to the cloud endpoints that its config or variables name
    #[arg(long)]
    trust_endpoints: bool,
}

fn identity(text: &str) -> Result<Identity, &'static str> {
    let mut names = text.split(',').map(str::to_owned);
    let user = names.next().filter(|it| !it.is_empty());
    Ok(Identity {
        user: user.ok_or("expected a user's name, and then any groups")?,
        groups: names.collect(),
    })
}

/// A command that has found the controller that it stands in for.
pub(crate) struct StandIn<'a> {
    pub(crate) incumbent: Incumbent,
    /// The cluster that the controller serves.
    pub(crate) served: Reader,
    api_server: ApiServer,
    from: &'a FromFlags,
    typed: &'a FlagList,
}

/// One of the controller's accounts.
pub(crate) struct Adopted {
    pub(crate) setting: Setting,
    pub(crate) needs: ConfigNeeds,
    /// Where its config was read, if the pod mounts it from the cluster.
    pub(crate) origin: Option<Origin>,
    is_own: bool,
}

/// The controller's flags and configs, all read.
pub(crate) struct Adoption {
    pub(crate) flags: ControllerFlags,
    pub(crate) accounts: Vec<Adopted>,
    /// [`ControllerFlags`] reads this by its path.
    _migration: Option<NamedTempFile>,
}

impl FromFlags {
    /// `typed` are the controller's flags that the operator gave. They win over the pod's.
    pub(crate) async fn find<'a>(&'a self, typed: &'a FlagList) -> Result<StandIn<'a>, Blocked> {
        let connect = |flags: &FlagList| {
            let cluster = flags.filtered(|it| ["kubeconfig", "master"].contains(&it));
            let cluster = cluster.parse::<ClusterFlags>().map_err(wrong_flags)?;
            ApiServer::new(&cluster, &mut Default::default())
        };
        let reader = |server: &ApiServer| server.client(&Permit::none()).map(Reader);
        let api_server = connect(typed)?;
        let home = match &self.from_kubeconfig {
            Some(file) => {
                let mut flags = FlagList::default();
                flags.set("kubeconfig", file);
                reader(&connect(&flags)?)?
            }
            None => reader(&api_server)?,
        };
        let wanted = self.from.clone().unwrap_or_default();
        Ok(StandIn {
            incumbent: Incumbent::find(home, self.from_kubeconfig.is_some(), &wanted).await?,
            served: reader(&api_server)?,
            api_server,
            from: self,
            typed,
        })
    }
}

fn wrong_flags(cause: String) -> ConfigError {
    ConfigError::new("the controller's flags", cause)
}

impl StandIn<'_> {
    /// Reads the configs that the controller's flags name.
    pub(crate) async fn adopt(&self) -> Result<Adoption, Blocked> {
        let inherited = self.incumbent.effective_flags();
        let unknown =
            |(name, value): &(&str, &str)| value.contains('$') && self.typed.get(name).is_none();
        if let Some((name, _)) = inherited.iter().find(unknown) {
            let detail = format!(
                "--{name} of {} has a variable whose value cannot be told",
                self.incumbent
            );
            return Err(Blocked::new(
                "flags",
                detail,
                "Write the value itself into the manifest",
            ));
        }
        let mut list = self.incumbent.portable_flags().overridden_by(self.typed);
        let migration = self.copy_migration_config(&mut list).await?;
        let flags: ControllerFlags = list.parse().map_err(wrong_flags)?;
        let mut accounts = Vec::new();
        for setting in flags.clouds.settings(&self.api_server)? {
            accounts.push(self.read_config(setting).await?);
        }
        Ok(Adoption {
            flags,
            accounts,
            _migration: migration,
        })
    }

    async fn read_pods_file(&self, flag: &str, path: &str) -> Result<(Origin, Vec<u8>), Blocked> {
        let Incumbent { workload, home, .. } = &self.incumbent;
        workload.read_file(home, path).await.map_err(|cause| {
            let fix =
                format!("Pass --{flag} with the path of that file, or of a copy, on this machine");
            Blocked::new(&flag.replace('-', " "), cause, fix)
        })
    }

    async fn copy_migration_config(
        &self,
        list: &mut FlagList,
    ) -> Result<Option<NamedTempFile>, Blocked> {
        let is_read = list.is_on("enable-leader-migration") == Some(true)
            && self.typed.get(MIGRATION_FLAG).is_none();
        let Some(path) = list.get(MIGRATION_FLAG).filter(|_| is_read) else {
            return Ok(None);
        };
        let (_, text) = self.read_pods_file(MIGRATION_FLAG, path).await?;
        let copy = NamedTempFile::new().and_then(|mut file| file.write_all(&text).map(|()| file));
        let copy =
            copy.map_err(|error| ConfigError::new(path, format!("cannot be copied: {error}")))?;
        list.set(MIGRATION_FLAG, &copy.path().to_string_lossy());
        Ok(Some(copy))
    }

    async fn read_config(&self, mut setting: Setting) -> Result<Adopted, Blocked> {
        let file = setting.file().map(str::to_owned);
        let is_typed = |(name, value): (&str, &str)| match name {
            "cloud-config" => Some(value) == file.as_deref(),
            "cloud" => file.is_some() && value.split_once('=').map(|it| it.1) == file.as_deref(),
            _ => false,
        };
        let is_own = self.typed.iter().any(is_typed);
        let mut origin = None;
        if let Some(path) = file.as_ref().filter(|_| !is_own) {
            let flag = match self.incumbent.flags.get("cloud-config") == Some(path) {
                true => "cloud-config",
                false => "cloud",
            };
            let (found, text) = self.read_pods_file(flag, path).await?;
            setting.supply(found.to_string(), text);
            origin = Some(found);
        }
        let needs = setting.settle().await.map_err(|error| match error {
            ConnectError::Config(error) => error.into(),
            ConnectError::Cloud(error) => {
                let fix = "Use a kubeconfig that may read it, or pass --cloud-config with a copy";
                Blocked::new("cloud config", error.to_string(), fix)
            }
        })?;
        Ok(Adopted {
            setting,
            needs,
            origin,
            is_own,
        })
    }

    /// A connector that takes the controller's machine for its own.
    pub(crate) async fn connector(&self, adoption: &Adoption) -> Connector {
        let fits = |id: &ProviderId| {
            (adoption.accounts.iter())
                .any(|it| !it.needs.from_metadata.is_empty() && is_on(it.setting.cloud, id))
        };
        let mut machine = None;
        if adoption
            .accounts
            .iter()
            .any(|it| !it.needs.from_metadata.is_empty())
        {
            let own = self.incumbent.machines().await.into_iter();
            machine = match own.map(|(_, id)| id).find(fits) {
                Some(id) => Some(id),
                None => incumbent::likely_machine(&self.served, fits).await,
            };
        }
        Connector {
            stands_in: true,
            machine,
            ..adoption.flags.clouds.connector()
        }
    }

    /// Connects the accounts, if that is safe. Each check says how one of them is reached.
    pub(crate) async fn open(
        &self,
        adoption: &Adoption,
        connector: &Connector,
        timeout: Duration,
    ) -> Result<(Opened, Vec<Check>), Blocked> {
        let accounts = &adoption.accounts;
        let clouds: Vec<_> = accounts.iter().map(|it| it.setting.cloud).collect();
        let mut endpoints = cloud_access::lend(&self.incumbent, &clouds);
        let from_cluster = accounts.iter().filter(|it| !it.is_own);
        endpoints.extend(from_cluster.flat_map(|it| it.needs.endpoints.clone()));
        endpoints.sort();
        endpoints.dedup();
        cloud_access::require_trust(&endpoints, self.from.trust_endpoints)?;
        let mut checks = Vec::new();
        for Adopted {
            setting,
            needs,
            is_own,
            ..
        } in accounts
        {
            let approach = Approach {
                cloud: setting.cloud,
                needs,
                is_own_config: *is_own,
                knows_machine: connector
                    .machine
                    .as_ref()
                    .is_some_and(|id| is_on(setting.cloud, id)),
                metadata_endpoint: connector.metadata_endpoint.as_ref(),
            };
            let (cloud, credentials) = (setting.cloud, approach.sign_in().await?);
            let detail = format!("this command signs in to {cloud} with {credentials}");
            checks.push(Check::ok("cloud access", detail));
        }
        let settings: Vec<_> = accounts.iter().map(|it| it.setting.clone()).collect();
        let opened = Opened::connect(
            &adoption.flags,
            self.api_server.clone(),
            &settings,
            connector,
            timeout,
        );
        Ok((opened.await?, checks))
    }

    /// Whose rights in the cluster the controller has.
    pub(crate) async fn whose_rights(&self) -> Whose {
        let identity = match &self.from.controller_user {
            Some(identity) => Ok(identity.clone()),
            None => self.incumbent.identity().await,
        };
        identity.map(Whose::Other).unwrap_or_else(|cause| {
            Whose::Unknown(Check::not_ok(
                Health::Unknown,
                "RBAC",
                format!("the controller's user is not known: {cause}"),
                "Pass --controller-user USER[,GROUP...], as `kubectl auth whoami` shows them with the controller's kubeconfig",
            ))
        })
    }
}

fn is_on(cloud: Cloud, machine: &ProviderId) -> bool {
    match cloud {
        Cloud::Aws => machine.as_aws().is_some_and(|it| it.zone.is_some()),
        Cloud::Gce => machine.as_gce().is_some(),
        Cloud::Azure | Cloud::OpenStack => false,
    }
}
