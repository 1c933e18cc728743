//! Looking without acting: `plan`, `--dry-run`, `explain` and `doctor`.
//!
//! All four start from one [`dry_run`](mod@dry_run), in which the controllers' own code runs against a copy of the
//! cluster and only reads the clouds. Only `prune --yes`, which starts there too, holds a permit.

mod advice;
mod doctor;
mod dry_run;
mod explain;
mod leftovers;
mod rights;
mod watching;

use std::{sync::Arc, time::Duration};

use kube::Client;
use kubemoor_model::{Account, Permit, Subject};
use tokio::{sync::watch, task::JoinSet};

use self::dry_run::Report;
pub use self::{
    doctor::{Allocators, Check, Health, Takeover},
    explain::{Explanation, NodeExplanation, ServiceExplanation},
    leftovers::{AccountLeftover, Pruning},
    rights::{Identity, Reviewer},
    watching::{DryRunMetrics, dry_run},
};
pub use crate::preview::{Drain, Obstacle, Planned, Preview, Unknown};
use crate::{
    Settings,
    accounts::Accounts,
    cluster::{Cluster, NodeIndex, NodeRecord, watch::list_all},
    focus::Focus,
    service::wire::WireService,
};

/// How long the cluster, or an account, has for its first answer.
const FIRST_ANSWER: Duration = Duration::from_secs(6);

/// Reads the cluster and the clouds, and tells what the controller would make of them.
pub struct Inspector {
    accounts: Accounts,
    client: Client,
    server: String,
    settings: Settings,
    /// The longest that each stage of reading may take.
    timeout: Duration,
    stage: watch::Sender<&'static str>,
    _inventories: JoinSet<()>,
}

impl Inspector {
    /// `server` is the API server's address, for messages.
    pub fn new(
        accounts: Vec<Account>,
        client: Client,
        server: String,
        settings: Settings,
        timeout: Duration,
    ) -> Self {
        let mut inventories = JoinSet::new();
        let accounts = Accounts::start(accounts, &settings.labels.tags, &mut inventories);
        let stage = watch::Sender::new("the cluster");
        Self {
            accounts,
            client,
            server,
            settings,
            timeout,
            stage,
            _inventories: inventories,
        }
    }

    /// What is being read, to show progress by.
    pub fn stage(&self) -> watch::Receiver<&'static str> {
        self.stage.subscribe()
    }

    /// Whether the flags let the controller serve Services.
    pub fn has_service_controller(&self) -> bool {
        self.settings.services.is_some()
    }

    /// Every change that the controller would make now.
    pub async fn plan(&self) -> Preview {
        match self.read_and_pass().await {
            Ok(report) => report.preview,
            Err(unknown) => Preview {
                unknown: vec![unknown],
                ..Preview::default()
            },
        }
    }

    /// Why a Node or Service is as it is. An error says why it can't be told.
    ///
    /// For a Node it reads only a few Services' load balancers, unless `all_services` is set.
    pub async fn explain(
        &self,
        subject: &Subject,
        all_services: bool,
    ) -> Result<Explanation, String> {
        let report = self
            .read_and_pass_over(|nodes| Focus::on(subject, nodes, all_services))
            .await
            .map_err(|unknown| unknown.to_string())?;
        explain::explain(self, &report, subject)
    }

    async fn read_and_pass(&self) -> Result<Report, Unknown> {
        self.read_and_pass_over(|_| Focus::Everything).await
    }

    async fn read_and_pass_over(
        &self,
        focus: impl FnOnce(&[Arc<NodeRecord>]) -> Focus,
    ) -> Result<Report, Unknown> {
        let unreadable =
            |what, cause| Unknown::cluster(format!("{what} at {}", self.server), cause);
        let services = async {
            match self.reads_services() {
                true => {
                    list_all(&self.client, FIRST_ANSWER, |service: WireService| {
                        Arc::new(service.record)
                    })
                    .await
                }
                false => Ok(Vec::new()),
            }
        };
        let (nodes, services) = tokio::join!(NodeIndex::list(&self.client, FIRST_ANSWER), services);
        let nodes = nodes.map_err(|cause| unreadable("the Nodes", cause))?;
        let services = services.map_err(|cause| unreadable("the Services", cause));
        let focus = focus(&nodes);
        Ok(dry_run::run(self, nodes, services, focus).await)
    }

    fn reads_services(&self) -> bool {
        self.settings.services.is_some() || self.settings.drain.is_some()
    }

    /// The cluster, for reads alone.
    fn cluster(&self) -> Cluster {
        Cluster::new(self.client.clone(), Permit::none(), Default::default())
    }
}
