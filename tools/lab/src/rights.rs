//! Users with limited rights, among them those that upstream's charts grant.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::rbac::v1::PolicyRule;
use serde_json::{Value, json};

use crate::{Lab, eventually};

const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
const ACCOUNTS: &str = "/api/v1/namespaces/kube-system/serviceaccounts";

/// The rules of a ClusterRole.
#[derive(Clone, Debug, Default)]
pub struct Rights(Vec<PolicyRule>);

impl Rights {
    /// Adds a rule. Resources and verbs are separated by spaces; the core group is `""`.
    pub fn allow(mut self, group: &str, resources: &str, verbs: &str) -> Self {
        let words = |text: &str| text.split_whitespace().map(str::to_owned).collect();
        self.0.push(PolicyRule {
            api_groups: Some(vec![group.to_owned()]),
            resources: Some(words(resources)),
            verbs: words(verbs),
            ..PolicyRule::default()
        });
        self
    }

    /// Azure's cloud-node-manager, which may not write Events.
    pub fn node_manager() -> Self {
        Self::default()
            .allow("", "nodes", "get list watch update patch")
            .allow("", "nodes/status", "patch")
    }

    /// The controller in Azure's chart.
    pub fn azure_controller() -> Self {
        Self::azure_and_aws()
            .allow("coordination.k8s.io", "leases", "get create update")
            .allow("", "secrets", "get list watch")
            .allow("discovery.k8s.io", "endpointslices", "get list watch")
            .allow("", "serviceaccounts", "create get list watch update")
    }

    /// The controller in AWS's chart.
    pub fn aws_controller() -> Self {
        Self::azure_and_aws()
            .allow(
                "coordination.k8s.io",
                "leases",
                "create get list watch update",
            )
            .allow("", "serviceaccounts serviceaccounts/token", "create")
            .allow("authentication.k8s.io", "tokenreviews", "create")
            .allow("authorization.k8s.io", "subjectaccessreviews", "create")
    }

    /// The controller in GCP's manifest. It may not delete Nodes: for that it relies on
    /// `--use-service-account-credentials`.
    pub fn gcp_controller() -> Self {
        Self::default()
            .allow("*", "*", "list watch")
            .allow("", "events", "create patch update")
            .allow("events.k8s.io", "events", "create patch update")
            .allow("coordination.k8s.io", "leases", "create get update")
            .allow(
                "",
                "endpoints serviceaccounts services",
                "create get update",
            )
            .allow("", "nodes", "get update patch")
            .allow("", "namespaces", "get")
            .allow("", "nodes/status services/status", "patch update")
            .allow("", "secrets", "create delete get update")
            .allow("authentication.k8s.io", "tokenreviews", "create")
            .allow("", "serviceaccounts/token", "create")
    }

    /// What a controller with this `--cloud-provider` needs in order to do everything as one user:
    /// its chart's rights and, on GCE, deleting Nodes and storing the cluster ID.
    pub fn controller(provider: &str) -> Self {
        match provider {
            "azure" => Self::azure_controller(),
            "aws" => Self::aws_controller(),
            _ => Self::gcp_controller().allow("", "nodes", "delete").allow(
                "",
                "configmaps",
                "create",
            ),
        }
    }

    fn azure_and_aws() -> Self {
        Self::default()
            .allow("", "nodes", "*")
            .allow("", "nodes/status", "patch")
            .allow("", "services services/status", "list watch patch update")
            .allow("", "events", "create patch update")
            .allow("", "endpoints", "create get list watch update")
            .allow("", "persistentvolumes", "get list watch update")
    }

    /// One thing that these rights allow, as an access review asks for it.
    fn sample(&self) -> Option<Value> {
        let rule = self.0.first()?;
        Some(json!({
            "group": rule.api_groups.as_ref()?.first()?,
            "resource": rule.resources.as_ref()?.first()?,
            "verb": rule.verbs.first()?,
        }))
    }
}

/// A service account in `kube-system`.
#[derive(Clone)]
pub struct User {
    /// Its bearer token.
    pub token: String,
    /// A kubeconfig with that token.
    pub kubeconfig: PathBuf,
}

impl User {
    /// `--kubeconfig=FILE`.
    pub fn flag(&self) -> String {
        format!("--kubeconfig={}", self.kubeconfig.display())
    }
}

impl Lab {
    /// Makes a user with just these rights, and waits until they are in force.
    pub async fn user(&self, name: &str, rights: Rights) -> Result<User> {
        self.post(ACCOUNTS, json!({"metadata": {"name": name}}))
            .await?;
        let role = format!("lab:{name}");
        let definition = json!({"metadata": {"name": role}, "rules": rights.0});
        self.post(&format!("{RBAC}/clusterroles"), definition)
            .await?;
        self.bind_role(name, &role).await?;
        if let Some(sample) = rights.sample() {
            self.wait_until_allowed(name, sample).await?;
        }
        self.existing_user(name, None).await
    }

    /// A token for a service account that exists, bound to a Pod if one is named.
    pub async fn existing_user(&self, name: &str, pod: Option<&str>) -> Result<User> {
        let pod = pod.map(|pod| json!({"apiVersion": "v1", "kind": "Pod", "name": pod}));
        let request = json!({"spec": {"expirationSeconds": 7 * 24 * 3600, "boundObjectRef": pod}});
        let granted = self
            .post(&format!("{ACCOUNTS}/{name}/token"), request)
            .await?;
        let token = granted["status"]["token"]
            .as_str()
            .context("no token was granted")?;
        let kubeconfig = self.credentials.kubeconfig(&self.url(), token);
        Ok(User {
            token: token.to_owned(),
            kubeconfig: self
                .folder
                .write(&format!("{name}.kubeconfig"), kubeconfig)?,
        })
    }

    /// Gives a user an existing ClusterRole too, such as `system:monitoring`.
    pub async fn bind_role(&self, user: &str, role: &str) -> Result<()> {
        let binding = json!({
            "metadata": {"name": format!("{role}:{user}")},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "ServiceAccount", "namespace": "kube-system", "name": user}],
        });
        self.post(&format!("{RBAC}/clusterrolebindings"), binding)
            .await?;
        Ok(())
    }

    /// A client that calls as this user.
    pub fn client_as(&self, user: &User) -> Result<kube::Client> {
        self.credentials.client(&self.url(), &user.token)
    }

    async fn wait_until_allowed(&self, name: &str, attributes: Value) -> Result<()> {
        let user = format!("system:serviceaccount:kube-system:{name}");
        let review = json!({"spec": {"user": user, "resourceAttributes": attributes}});
        eventually("the user's rights to be in force", async || {
            let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
            let answer = self.post(path, review.clone()).await?;
            ensure!(answer["status"]["allowed"] == true, "not allowed: {answer}");
            Ok(())
        })
        .await
    }

    async fn post(&self, path: &str, body: Value) -> Result<Value> {
        let request = http::Request::post(path)
            .header("content-type", "application/json")
            .body(body.to_string().into_bytes())?;
        let answer = self.client().request(request).await;
        answer.with_context(|| format!("POST {path}"))
    }
}
