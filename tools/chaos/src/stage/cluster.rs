//! The API server of a run, real or stand-in, and the controllers' credentials for it.

use std::{
    cell::{Cell, RefCell},
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Secret, ServiceAccount};
use kube::{
    Api, Client, Config,
    api::{DeleteParams, PostParams},
    config::Kubeconfig,
};
use kubemoor_lab::{ApiCall, Lab, Rights};
use serde_json::{Value, json};
use tokio::{sync::Mutex, time::sleep};

use super::REPLICAS;
use crate::{
    gateway::{Credential, Gateway},
    stand_in::StandIn,
};

const LEASE: &str = "cloud-controller-manager";
const NAMESPACE: &str = "kube-system";

/// What each replica's kubeconfig holds.
const CREDENTIALS: [Credential; 2] = [Credential::Token, Credential::Certificate];

enum Server {
    Real(Box<Lab>),
    StandIn(StandIn),
}

pub(crate) struct Cluster {
    server: Mutex<Server>,
    /// The administrator's client, which does not pass the gateway.
    pub(crate) client: Client,
    pub(crate) gateway: Gateway,
    folder: PathBuf,
    /// The tokens that each replica has had. Only the last is good.
    tokens: RefCell<[Vec<String>; 2]>,
    leader: Cell<usize>,
    last_write: Cell<Option<String>>,
}

impl Cluster {
    /// The kubeconfigs go into `folder`.
    pub(crate) async fn real(folder: &Path) -> Result<Self> {
        let lab = Lab::start().await?;
        for user in REPLICAS {
            let rights = Rights::azure_controller().allow("", "configmaps", "list create");
            lab.user(user, rights).await?;
        }
        let admin = Config::try_from(Kubeconfig::read_from(lab.kubeconfig())?)?;
        Self::new(admin, Server::Real(Box::new(lab)), folder).await
    }

    /// The kubeconfigs go into `folder`.
    pub(crate) async fn stand_in(seed: u64, folder: &Path) -> Result<Self> {
        let mut server = StandIn::new(seed)?;
        server.start().await?;
        let mut admin = Config::new(server.url().parse()?);
        admin.auth_info.token = Some(server.issue_token("admin").into());
        Self::new(admin, Server::StandIn(server), folder).await
    }

    async fn new(mut admin: Config, server: Server, folder: &Path) -> Result<Self> {
        // The campaign's environment names a closed port as the proxy.
        admin.proxy_url = None;
        let mut anonymous = admin.clone();
        anonymous.auth_info = Default::default();
        anonymous.default_retry = false;
        let cluster = Self {
            server: Mutex::new(server),
            client: admin.try_into()?,
            gateway: Gateway::new(anonymous.try_into()?)?,
            folder: folder.to_owned(),
            tokens: RefCell::default(),
            leader: Cell::new(0),
            last_write: Cell::new(None),
        };
        cluster.gateway.start().await?;
        for replica in 0..REPLICAS.len() {
            cluster.renew_credentials(replica).await?;
        }
        Ok(cluster)
    }

    pub(super) fn kubeconfig(&self, replica: usize) -> PathBuf {
        self.folder
            .join(format!("{}.kubeconfig", REPLICAS[replica]))
    }

    /// Rewrites the replica's kubeconfig in place, and returns once the old credentials are refused.
    pub(crate) async fn renew_credentials(&self, replica: usize) -> Result<()> {
        let (user, old) = (REPLICAS[replica], self.tokens.borrow()[replica].clone());
        let secret = |generation: usize| format!("{user}-{generation}");
        let token = match &*self.server.lock().await {
            Server::Real(_) => self.bound_token(user, &secret(old.len())).await?,
            Server::StandIn(server) => server.issue_token(user),
        };
        let kubeconfig = self
            .gateway
            .kubeconfig(replica, &token, CREDENTIALS[replica])?;
        fs::write(self.kubeconfig(replica), kubeconfig.to_string())?;
        self.tokens.borrow_mut()[replica].push(token);

        let Some(ended) = old.last() else {
            return Ok(());
        };
        match &*self.server.lock().await {
            Server::Real(_) => {
                let name = secret(old.len() - 1);
                self.secrets()
                    .delete(&name, &DeleteParams::default())
                    .await?;
            }
            Server::StandIn(server) => server.revoke_token(ended),
        }
        // The real API server remembers a good token for some seconds.
        while !self.gateway.is_refused(ended).await? {
            sleep(Duration::from_millis(500)).await;
        }
        tracing::info!("the old credentials of {user} have ended");
        Ok(())
    }

    fn secrets(&self) -> Api<Secret> {
        Api::namespaced(self.client.clone(), NAMESPACE)
    }

    /// A token of the real API server's that is good while a new Secret of this name exists.
    async fn bound_token(&self, user: &str, secret: &str) -> Result<String> {
        let params = PostParams::default();
        let object = serde_json::from_value(json!({"metadata": {"name": secret}}))?;
        self.secrets().create(&params, &object).await?;
        let bound = json!({"apiVersion": "v1", "kind": "Secret", "name": secret});
        let request = json!({"spec": {"boundObjectRef": bound}});
        let accounts = Api::<ServiceAccount>::namespaced(self.client.clone(), NAMESPACE);
        let granted: Value = accounts
            .create_subresource("token", user, &params, &request)
            .await?;
        let token = granted["status"]["token"].as_str();
        Ok(token.context("no token was granted")?.to_owned())
    }

    pub(crate) async fn stop(&self) {
        self.gateway.stop().await;
        match &mut *self.server.lock().await {
            Server::Real(lab) => lab.stop_api_server(),
            Server::StandIn(server) => server.stop().await,
        }
    }

    pub(crate) async fn start(&self) -> Result<()> {
        self.gateway.start().await?;
        match &mut *self.server.lock().await {
            Server::Real(lab) => lab.start_api_server().await,
            Server::StandIn(server) => server.start().await,
        }
    }

    /// The number of the replica that last wrote the Lease.
    pub(crate) async fn leader(&self) -> Result<usize> {
        self.catch_up().await?;
        Ok(self.leader.get())
    }

    /// A controller's last write, other than of the Lease, if there was one since the last call.
    pub(crate) async fn new_write(&self) -> Result<Option<String>> {
        self.catch_up().await?;
        Ok(self.last_write.take())
    }

    async fn catch_up(&self) -> Result<()> {
        let writes: Vec<ApiCall> = match &*self.server.lock().await {
            Server::Real(lab) => {
                let calls = lab.calls()?;
                lab.reset_calls()?;
                calls.writes().0
            }
            Server::StandIn(server) => server.take_writes(),
        };
        for call in writes {
            let Some(replica) = REPLICAS.iter().position(|name| *name == call.user) else {
                continue;
            };
            if call.name != LEASE {
                let write = format!("{} {}", call.verb, call.uri);
                self.last_write.set(Some(write));
            } else if call.status == Some(200) {
                self.leader.set(replica);
            }
        }
        Ok(())
    }
}
