//! Clients of the Kubernetes API server.

mod bounded;
mod config;
mod connections;
mod credentials;
mod fallback;
mod kubeconfig;
mod metrics;
mod plugin;
mod rate_limit;
pub(crate) mod rights;
mod sender;
mod service_account;
mod session;
mod unanswered;

use std::sync::Arc;

use clap::Args;
use kube::Client;
use kubemoor_controllers::{Health, Impairments};
use kubemoor_model::{ConfigError, Permit};
use prometheus_client::registry::Registry;

use self::{
    config::Origin, credentials::Credentials, metrics::RequestMetrics, rate_limit::RateLimit,
    sender::Sender, service_account::ServiceAccount, unanswered::Unanswered,
};

/// The ServiceAccount as which upstream takes the Lease that guards Azure's resources.
pub(crate) const AZURE_LOCK_ACCOUNT: &str = "azure-cloud-provider";

#[derive(Args)]
#[command(next_help_heading = "Cluster")]
pub(crate) struct ClusterFlags {
    /// How to reach the cluster [default: KUBECONFIG, else the pod's service account, else ~/.kube/config]
    #[arg(long, value_name = "FILE", default_value = "")]
    kubeconfig: String,

    /// The API server's address, in place of the kubeconfig's
    #[arg(long, value_name = "URL", default_value = "")]
    master: String,

    /// The most calls a second to the API server [default: no limit]
    #[arg(long, value_name = "N")]
    kube_api_qps: Option<f64>,

    /// The most calls at once above that rate [default: no limit]
    #[arg(long, value_name = "N")]
    kube_api_burst: Option<u32>,
}

/// Makes the process's clients, which share their credentials, one rate limit and one set of metrics.
#[derive(Clone)]
pub(crate) struct ApiServer {
    credentials: Arc<Credentials>,
    rate_limit: Option<Arc<RateLimit>>,
    metrics: RequestMetrics,
    /// The ServiceAccount that [`Self::client`] tries first.
    preferred_account: Option<&'static str>,
    pub(crate) unanswered: Unanswered,
    pub(crate) health: Health,
}

impl ApiServer {
    /// Reads the settings. It makes no call, so it works while the API server is down.
    pub(crate) fn new(flags: &ClusterFlags, registry: &mut Registry) -> Result<Self, ConfigError> {
        let (origin, health) = (
            Origin::find(&flags.kubeconfig, &flags.master)?,
            Health::default(),
        );
        health.pass(sender::HEALTH_CHECK);
        Ok(Self {
            credentials: Credentials::load(origin, &health)?,
            rate_limit: RateLimit::new(flags.kube_api_qps, flags.kube_api_burst)?.map(Arc::new),
            metrics: RequestMetrics::register(registry),
            preferred_account: None,
            unanswered: Unanswered::default(),
            health,
        })
    }

    pub(crate) fn address(&self) -> String {
        config::address(&self.credentials.session().access.server)
    }

    /// The same, but its [`Self::client`] acts as the ServiceAccount `name` where RBAC lets it.
    pub(crate) fn preferring(&self, name: Option<&'static str>) -> Self {
        Self {
            preferred_account: name,
            ..self.clone()
        }
    }

    /// A client of the process's own identity, which writes only while `permit` holds.
    pub(crate) fn client(&self, permit: &Permit) -> Result<Client, ConfigError> {
        let own = self.limited(permit);
        Ok(match self.preferred_account {
            // Nothing depends on that account, so its failures impair nothing.
            Some(name) => {
                fallback::client(self.acting_as(name, permit, Impairments::default()), own)
            }
            None => own.into_client(),
        })
    }

    /// A client that acts as the ServiceAccount `name` in `kube-system`.
    pub(crate) fn client_as(&self, name: &'static str, permit: &Permit) -> Client {
        let impairments = self.health.impairments.clone();
        self.acting_as(name, permit, impairments).into_client()
    }

    /// A client that asks what the ServiceAccount `name` may do. It never creates the account.
    pub(crate) fn reviewer_as(&self, name: &'static str) -> Client {
        let mut sender = self.acting_as(name, &Permit::unlimited(), Impairments::default());
        if let Some(account) = &mut sender.account {
            account.creates = false;
        }
        sender.into_client()
    }

    /// A client with its own connections and no ceiling, so that nothing holds up a renewal.
    pub(crate) fn lease_client(&self) -> Client {
        let mut sender = self.own();
        // A renewal has time for one dead connection, and not for two.
        sender.most_idle = 1;
        sender.into_client()
    }

    /// A client for checking who calls our own port: from the file that `flag` names, else the
    /// pod's service account, else none.
    pub(crate) fn review_client(
        &self,
        flag: &str,
        file: &str,
    ) -> Result<Option<Client>, ConfigError> {
        let origin = match file {
            "" => Origin::in_cluster().ok(),
            file => Some(Origin::from_flag(flag, file)),
        };
        let credentials = origin.map(|origin| Credentials::load(origin, &self.health));
        let client = |credentials| Sender::new(&credentials, &self.metrics).into_client();
        Ok(credentials.transpose()?.map(client))
    }

    fn own(&self) -> Sender {
        let mut sender = Sender::new(&self.credentials, &self.metrics);
        sender.health = Some(self.health.clone());
        sender
    }

    fn limited(&self, permit: &Permit) -> Sender {
        let mut sender = self.own();
        sender.rate_limit = self.rate_limit.clone();
        sender.permit = permit.clone();
        sender.unanswered = self.unanswered.clone();
        sender
    }

    fn acting_as(&self, name: &'static str, permit: &Permit, impairments: Impairments) -> Sender {
        let (mut sender, own) = (self.limited(permit), self.limited(permit).into_client());
        sender.account = Some(ServiceAccount::new(name, own, impairments));
        sender.health = None;
        sender
    }
}
