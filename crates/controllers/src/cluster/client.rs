//! Where writes to the API server leave, each under the permit.

use std::{fmt::Debug, sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::NamespaceResourceScope;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions},
};
use kubemoor_model::{Permit, services::Service};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    NodeEdit, NodeIndex, NodePatch, NodeRecord, Recorder, Tolerant, Version, wire::WireNode,
};
use crate::service::wire::WireService;

const TIMEOUT: Duration = Duration::from_secs(30);
const THROTTLED_RETRIES: u32 = 5;
const CONFLICT_RETRIES: u32 = 20;
const FIELD_MANAGER: &str = "kubemoor";

/// A failed call to the API server.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ClusterError {
    /// The object changed since we read it. The write had no effect.
    #[error("{0}")]
    Conflict(String),
    /// The object is gone, or another has taken its name.
    #[error("the object is gone")]
    Gone,
    /// RBAC or admission said no.
    #[error("{0}")]
    Forbidden(String),
    /// The server's fairness queue kept turning the call away. The write had no effect.
    #[error("{0}")]
    Throttled(String),
    /// Refused for another reason, or never sent. The write had no effect.
    #[error("{0}")]
    Refused(String),
    /// No answer, or a server error: a write may have landed.
    #[error("{0}")]
    OutcomeUnknown(String),
}

impl From<kube::Error> for ClusterError {
    fn from(error: kube::Error) -> Self {
        let kube::Error::Api(status) = error else {
            return Self::OutcomeUnknown(crate::describe(&error));
        };
        let message = format!(
            "the API server answered {}: {}",
            status.code, status.message
        );
        match status.code {
            403 => Self::Forbidden(message),
            404 if status.reason == "NotFound" => Self::Gone,
            409 => Self::Conflict(message),
            429 => Self::Throttled(message),
            400..500 => Self::Refused(message),
            _ => Self::OutcomeUnknown(message),
        }
    }
}

/// Any built-in kind that lives in a namespace.
pub(crate) trait Object:
    Resource<DynamicType = (), Scope = NamespaceResourceScope>
    + Clone
    + Debug
    + Serialize
    + DeserializeOwned
{
}

impl<K> Object for K where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + Debug
        + Serialize
        + DeserializeOwned
{
}

/// The API server, under one identity.
#[derive(Clone)]
pub(crate) struct Cluster {
    client: Client,
    nodes: Api<WireNode>,
    permit: Permit,
    pub(super) index: Arc<NodeIndex>,
    /// If set, edits and Events go there instead.
    recorder: Option<Arc<Recorder>>,
}

impl Cluster {
    pub(crate) fn new(client: Client, permit: Permit, index: Arc<NodeIndex>) -> Self {
        Self {
            nodes: Api::all(client.clone()),
            client,
            permit,
            index,
            recorder: None,
        }
    }

    /// One that changes only `copy`, and tells `recorder`. It can send no write at all.
    pub(crate) fn dry(client: Client, copy: Arc<NodeIndex>, recorder: Arc<Recorder>) -> Self {
        Self {
            recorder: Some(recorder),
            ..Self::new(client, Permit::none(), copy)
        }
    }

    /// The client, for reads of kinds that only one controller knows.
    pub(crate) fn reader(&self) -> Client {
        self.client.clone()
    }

    /// Where the edits go, if this is a dry run.
    pub(crate) fn recorder(&self) -> Option<&Recorder> {
        self.recorder.as_deref()
    }

    /// Makes the writes that `plan` wants, in order, and returns the Node as they left it.
    ///
    /// If someone else wrote first, it reads the Node again and plans afresh. That is how others'
    /// taints and labels survive.
    pub(crate) async fn edit_node<E: From<ClusterError>>(
        &self,
        node: &NodeRecord,
        plan: impl Fn(&NodeRecord) -> Result<Vec<NodeEdit>, E>,
    ) -> Result<Arc<NodeRecord>, E> {
        let mut node = self.index.latest(node).ok_or(ClusterError::Gone)?;
        let mut conflicts = 0;
        'replan: loop {
            for edit in plan(&node)? {
                node = match self.patch_node(&node, edit).await {
                    Ok(written) => written,
                    Err(ClusterError::Conflict(_)) if conflicts < CONFLICT_RETRIES => {
                        let pause = fastrand::u64(..=u64::from(conflicts) * 10);
                        tokio::time::sleep(Duration::from_millis(pause)).await;
                        conflicts += 1;
                        node = self.reread_node(&node).await?;
                        continue 'replan;
                    }
                    Err(error) => return Err(error.into()),
                };
            }
            return Ok(node);
        }
    }

    /// [`Self::edit_node`] for a plan of at most one write, which can't fail.
    pub(crate) async fn amend_node(
        &self,
        node: &NodeRecord,
        plan: impl Fn(&NodeRecord) -> Option<NodeEdit>,
    ) -> Result<Arc<NodeRecord>, ClusterError> {
        self.edit_node(node, |node| Ok(plan(node).into_iter().collect()))
            .await
    }

    /// One write, which lands only if the Node is still exactly as in `node`.
    async fn patch_node(
        &self,
        node: &NodeRecord,
        edit: NodeEdit,
    ) -> Result<Arc<NodeRecord>, ClusterError> {
        if let Some(recorder) = self.recorder() {
            let after = Arc::new(recorder.edit_node(node, &edit));
            self.index.learn(after.clone());
            return Ok(after);
        }
        let mut body = json!({"metadata": {"resourceVersion": node.version.0}});
        for patch in &edit.patch {
            patch.add_to(&mut body, node, Timestamp::now());
        }
        // A JSON merge patch has the API server encode and parse the whole Node again, which costs
        // it about twice what a strategic one does.
        let (params, patch) = (patch_params(), Patch::Strategic(body));
        let written = if edit.patch.iter().any(NodePatch::is_of_status) {
            self.write(|| self.nodes.patch_status(&node.name, &params, &patch))
                .await
        } else {
            self.write(|| self.nodes.patch(&node.name, &params, &patch))
                .await
        };
        self.learn_reply(node, written)
    }

    /// Reads this very Node past the index.
    pub(crate) async fn reread_node(
        &self,
        node: &NodeRecord,
    ) -> Result<Arc<NodeRecord>, ClusterError> {
        let found = within_timeout(self.nodes.get(&node.name)).await?;
        self.learn_reply(node, found.map_err(ClusterError::from))
    }

    /// Deletes the Node only if it is still exactly as in `node`: not a successor, nor Ready again.
    pub(crate) async fn delete_node(
        &self,
        node: &NodeRecord,
        why: &str,
    ) -> Result<(), ClusterError> {
        if let Some(recorder) = self.recorder() {
            recorder.delete_node(node, why);
            self.index.forget(node);
            return Ok(());
        }
        let params = DeleteParams::default().preconditions(Preconditions {
            uid: Some(node.uid.to_string()),
            resource_version: Some(node.version.0.to_string()),
        });
        self.write(|| self.nodes.delete(&node.name, &params))
            .await
            .map(drop)
    }

    /// A strategic patch of `services/status`, which lands only on this `version` of the Service.
    pub(crate) async fn patch_service(
        &self,
        service: &Service,
        version: &Version,
        mut patch: Value,
    ) -> Result<WireService, ClusterError> {
        patch["metadata"]["resourceVersion"] = json!(version.0);
        let (api, params, patch) = (
            Api::namespaced(self.client.clone(), &service.namespace),
            patch_params(),
            Patch::Strategic(patch),
        );
        self.write(|| api.patch_status(&service.name, &params, &patch))
            .await
    }

    pub(crate) async fn get<K: Object>(
        &self,
        namespace: &str,
        name: &str,
    ) -> Result<Option<K>, ClusterError> {
        let found = within_timeout(self.api(namespace).get_opt(name)).await??;
        Ok(found.map(|found| found.0))
    }

    /// [`Self::get`] for those who may only list.
    pub(crate) async fn find<K: Object>(
        &self,
        namespace: &str,
        name: &str,
    ) -> Result<Option<K>, ClusterError> {
        let named = ListParams::default().fields(&format!("metadata.name={name}"));
        Ok(within_timeout(self.api(namespace).list(&named))
            .await??
            .items
            .pop()
            .map(|found| found.0))
    }

    /// One list, in one page.
    pub(crate) async fn list<K>(
        &self,
        api: Api<K>,
        params: &ListParams,
    ) -> Result<Vec<K>, ClusterError>
    where
        K: Clone + Debug + DeserializeOwned,
    {
        Ok(within_timeout(api.list(params)).await??.items)
    }

    /// The Nodes that a label selector picks, from the API server's cache.
    pub(crate) async fn select_nodes(
        &self,
        selector: &str,
    ) -> Result<Vec<NodeRecord>, ClusterError> {
        let params = ListParams::default().labels(selector).match_any();
        let nodes = self.list(self.nodes.clone(), &params).await?;
        Ok(nodes.into_iter().map(|node| node.record).collect())
    }

    /// Replaces the version of `object` that it carries, or creates it if it carries none.
    pub(crate) async fn put<K: Object>(&self, object: &K) -> Result<K, ClusterError> {
        let (api, name) = (
            self.api(&object.namespace().unwrap_or_default()),
            object.name_any(),
        );
        let (params, object) = (PostParams::default(), Tolerant(object.clone()));
        let written = match object.resource_version() {
            Some(_) => self.write(|| api.replace(&name, &params, &object)).await,
            None => self.write(|| api.create(&params, &object)).await,
        };
        written.map(|written| written.0)
    }

    fn api<K: Object>(&self, namespace: &str) -> Api<Tolerant<K>> {
        Api::namespaced(self.client.clone(), namespace)
    }

    fn learn_reply(
        &self,
        asked: &NodeRecord,
        reply: Result<WireNode, ClusterError>,
    ) -> Result<Arc<NodeRecord>, ClusterError> {
        let record = Arc::new(reply?.record);
        if record.uid != asked.uid {
            return Err(ClusterError::Gone);
        }
        self.index.learn(record.clone());
        Ok(record)
    }

    /// Sends a write, and again while the server's fairness queue turns it away.
    pub(crate) async fn write<T, Sent>(&self, send: impl Fn() -> Sent) -> Result<T, ClusterError>
    where
        Sent: Future<Output = kube::Result<T>>,
    {
        let mut retries = 0;
        loop {
            self.check_permit()?;
            match within_timeout(Box::pin(send())).await? {
                Err(kube::Error::Api(status))
                    if status.code == 429 && retries < THROTTLED_RETRIES =>
                {
                    let asked = status
                        .details
                        .map_or(1, |details| details.retry_after_seconds);
                    tokio::time::sleep(Duration::from_secs(asked.clamp(1, 30).into())).await;
                    retries += 1;
                }
                outcome => return Ok(outcome?),
            }
        }
    }

    /// Sends a write to which 429 is an answer, as it is to an eviction.
    pub(crate) async fn write_once<T>(
        &self,
        send: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, ClusterError> {
        self.check_permit()?;
        Ok(within_timeout(Box::pin(send)).await??)
    }

    fn check_permit(&self) -> Result<(), ClusterError> {
        match self.permit.holds() {
            true => Ok(()),
            false => Err(ClusterError::Refused("this process no longer leads".into())),
        }
    }
}

fn patch_params() -> PatchParams {
    PatchParams {
        field_manager: Some(FIELD_MANAGER.into()),
        ..PatchParams::default()
    }
}

async fn within_timeout<T>(call: impl Future<Output = T>) -> Result<T, ClusterError> {
    tokio::time::timeout(TIMEOUT, call).await.map_err(|_| {
        ClusterError::OutcomeUnknown(format!("the API server did not answer in {TIMEOUT:?}"))
    })
}
