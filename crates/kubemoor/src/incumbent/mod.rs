//! The cloud controller that runs in a cluster now, as the API server describes it.
//!
//! All of it is somebody else's input. Nothing here opens a local file, starts a program or dials
//! anything but the API server.

mod cluster;
mod command_line;
mod environment;
mod files;
mod identity;
mod workload;

use std::fmt;

use clap::FromArgMatches;
use kubemoor_controllers::inspect::{Check, Health};
use kubemoor_model::{ConfigError, ProviderId};
use serde_json::Value;

use self::{cluster::items, command_line::Launch, workload::Found};
pub(crate) use self::{
    cluster::{Reader, Store},
    environment::Variable,
    files::{Origin, below},
    workload::{Kind, Wanted, Workload},
};
use crate::cli::{
    flag_list::FlagList,
    unsupported_flags::{ControllerManager, NodeManager, UnsupportedFlags},
};

/// The flags that make sense only in the controller's own pod: how it reaches the cluster and the
/// metadata service, and how it serves. A trailing `-` stands for all that begin so.
const POD_BOUND: [&str; 15] = [
    "kubeconfig",
    "master",
    "metadata-endpoint",
    "dry-run",
    "secure-port",
    "bind-address",
    "permit-port-sharing",
    "cert-dir",
    "client-ca-file",
    "tls-cert-file",
    "tls-private-key-file",
    "tls-sni-cert-key",
    "authentication-",
    "authorization-kubeconfig",
    "requestheader-",
];

/// Why a controller can't be stood in for.
#[derive(Debug)]
pub(crate) enum Blocked {
    Config(ConfigError),
    Check(Check),
}

impl Blocked {
    pub(crate) fn new(check: &str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::Check(Check::not_ok(Health::Failed, check, detail, fix))
    }

    pub(crate) fn into_check(self) -> Check {
        match self {
            Self::Check(check) => check,
            Self::Config(error) => {
                let fix = "Correct the flag, line or key that is named";
                Check::not_ok(Health::Failed, "settings", error.to_string(), fix)
            }
        }
    }

    /// An error that gives the exit code of its kind.
    pub(crate) fn into_error(self) -> anyhow::Error {
        match self {
            Self::Config(error) => error.into(),
            Self::Check(it) => anyhow::anyhow!("{}. {}", it.detail, it.fix.unwrap_or_default()),
        }
    }
}

impl From<ConfigError> for Blocked {
    fn from(error: ConfigError) -> Self {
        Self::Config(error)
    }
}

pub(crate) struct Incumbent {
    pub(crate) workload: Workload,
    /// The Nodes that it runs on.
    pub(crate) nodes: Vec<String>,
    /// The other machines' copies of a static pod that differ from this one.
    pub(crate) unlike: Vec<String>,
    pub(crate) environment: environment::Environment,
    pub(crate) flags: FlagList,
    pub(crate) unsupported: UnsupportedFlags<ControllerManager>,
    /// The cluster that it runs in.
    pub(crate) home: Reader,
    /// That is another cluster than the one that it serves.
    pub(crate) is_hosted: bool,
}

impl Incumbent {
    pub(crate) async fn find(
        home: Reader,
        is_hosted: bool,
        wanted: &Wanted,
    ) -> Result<Self, Blocked> {
        let Found {
            workload,
            nodes,
            unlike,
        } = workload::find(&home, wanted).await?;
        let container = &workload.container;
        let environment =
            environment::Environment::read(&home, &workload.name.namespace, container).await;
        let launch = Launch::of(container, &|name| environment.get(name));
        let (flags, unsupported) =
            read_flags(&workload, launch.as_ref().unwrap_or(&workload.launch))?;
        Ok(Self {
            workload,
            nodes,
            unlike,
            environment,
            flags,
            unsupported,
            home,
            is_hosted,
        })
    }

    /// The flags that say what the controller does, wherever it runs.
    pub(crate) fn portable_flags(&self) -> FlagList {
        let is_bound = |name: &str| {
            let fits = |it: &&str| *it == name || it.ends_with('-') && name.starts_with(it);
            POD_BOUND.iter().any(fits)
        };
        self.flags.filtered(|name| !is_bound(name))
    }

    /// Those of them that kubemoor acts on. The others may hold any text, and are never shown.
    pub(crate) fn effective_flags(&self) -> FlagList {
        self.portable_flags()
            .filtered(|name| !self.unsupported.declares(name))
    }

    /// Its ServiceAccount's annotations, by which a cloud may give the pod an identity.
    pub(crate) async fn account_annotations(&self) -> Value {
        let path = format!(
            "/api/v1/namespaces/{}/serviceaccounts",
            self.workload.name.namespace
        );
        let account = self.home.get(&path, self.service_account()).await;
        account.unwrap_or_default()["metadata"]["annotations"].take()
    }

    /// The machines that it runs on, with their Nodes' names.
    pub(crate) async fn machines(&self) -> Vec<(&str, ProviderId)> {
        let mut machines = Vec::new();
        for name in self.nodes.iter().filter(|_| !self.is_hosted) {
            let node = self.home.get(NODES, name).await.unwrap_or_default();
            machines.extend(provider_id(&node).map(|id| (name.as_str(), id)));
        }
        machines
    }
}

impl fmt::Display for Incumbent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.workload.name.fmt(f)
    }
}

const NODES: &str = "/api/v1/nodes";

fn provider_id(node: &Value) -> Option<ProviderId> {
    node["spec"]["providerID"].as_str().map(ProviderId::new)
}

/// A machine of the cluster that a controller could be on: of the control plane, or else any.
pub(crate) async fn likely_machine(
    cluster: &Reader,
    fits: impl Fn(&ProviderId) -> bool,
) -> Option<ProviderId> {
    for selector in ["node-role.kubernetes.io/control-plane", ""] {
        let page = cluster.page(NODES, selector, "").await.ok()?;
        if let Some(id) = items(&page).filter_map(provider_id).find(&fits) {
            return Some(id);
        }
    }
    None
}

/// Azure's node managers, each with whether kubemoor takes its flags.
pub(crate) async fn node_managers(
    cluster: &Reader,
) -> Result<Vec<(Workload, Result<(), Blocked>)>, Blocked> {
    let judge = |workload: Workload| {
        let flags = read_flags::<UnsupportedFlags<NodeManager>>(&workload, &workload.launch);
        let refusal =
            flags.and_then(|(_, it)| it.refused().next().map_or(Ok(()), |it| Err(it.into())));
        (workload, refusal)
    };
    Ok(workload::node_managers(cluster)
        .await?
        .into_iter()
        .map(judge)
        .collect())
}

fn read_flags<T: FromArgMatches>(
    workload: &Workload,
    launch: &Launch,
) -> Result<(FlagList, T), Blocked> {
    let read = FlagList::read(&launch.words).and_then(|(flags, matches)| {
        let more = T::from_arg_matches(&matches).map_err(|error| error.kind().to_string())?;
        Ok((flags, more))
    });
    read.map_err(|cause| {
        let detail = format!(
            "the command line of {} cannot be used: {cause}",
            workload.name
        );
        Blocked::new("flags", detail, "Remove or correct it in the manifest")
    })
}
