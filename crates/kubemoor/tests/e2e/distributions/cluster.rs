//! API servers that the cases use in turn, each with exactly its own distribution's rights.

use std::{collections::BTreeMap, sync::Mutex};

use anyhow::{Context, Result, ensure};
use http::Method;
use kubemoor_lab::{Lab, eventually};
use serde::Deserialize;
use serde_json::{Value, json};

const RBAC_GROUP: &str = "rbac.authorization.k8s.io";
const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
const NAMESPACES: [&str; 2] = ["kube-system", "openshift-cloud-controller-manager"];
/// Each role also allows a made-up resource of this group, which shows whether it is in force.
const MARKERS: &str = "markers.kubemoor.test";

/// A cluster comes back here only after a case has passed and been cleaned up after.
static IDLE: Mutex<Vec<Lab>> = Mutex::new(Vec::new());

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Grant {
    to: String,
    #[serde(rename = "in")]
    namespace: Option<String>,
    rules: Vec<String>,
}

pub(super) struct Cluster {
    pub(super) lab: Lab,
    grants: Vec<(String, Grant)>,
}

/// The namespace and name of an account as the fixtures write it.
pub(super) fn split_account(account: &str) -> (&str, &str) {
    account.split_once('/').unwrap_or((NAMESPACES[0], account))
}

fn policy_rule(text: &str) -> Value {
    let lists = text.split(' ').map(|list| {
        let items = list.split(',');
        items
            .map(|item| if item == "core" { "" } else { item })
            .collect::<Value>()
    });
    let fields = ["apiGroups", "resources", "verbs", "resourceNames"];
    fields.into_iter().zip(lists).collect()
}

impl Grant {
    /// The collection that holds its binding.
    fn bindings(&self) -> String {
        match &self.namespace {
            Some(namespace) => format!("{RBAC}/namespaces/{namespace}/rolebindings"),
            None => format!("{RBAC}/clusterrolebindings"),
        }
    }
}

impl Cluster {
    /// An empty cluster with these sets of rights.yaml in force.
    pub(super) async fn with_rights(sets: &[String]) -> Result<Self> {
        let known: BTreeMap<String, Vec<Grant>> =
            serde_saphyr::from_str(include_str!("fixtures/rights.yaml"))?;
        let mut grants = Vec::new();
        for set in sets {
            let named = known.get(set).with_context(|| format!("no set {set}"))?;
            let named = named.iter().cloned().enumerate();
            grants.extend(named.map(|(index, grant)| (format!("{set}-{index}"), grant)));
        }
        let idle = IDLE.lock().unwrap().pop();
        let is_new = idle.is_none();
        let lab = match idle {
            Some(lab) => lab,
            None => Lab::start().await?,
        };
        let cluster = Self { lab, grants };
        if is_new {
            let namespace = json!({"metadata": {"name": NAMESPACES[1]}});
            cluster.post("/api/v1/namespaces", namespace).await?;
        }
        for (name, grant) in &cluster.grants {
            cluster.install(name, grant).await?;
        }
        cluster.wait_for_grants(true).await?;
        cluster.lab.reset_calls()?;
        Ok(cluster)
    }

    /// Makes a ServiceAccount, and returns a token for it.
    pub(super) async fn token(&self, account: &str) -> Result<String> {
        let (namespace, name) = split_account(account);
        let accounts = format!("/api/v1/namespaces/{namespace}/serviceaccounts");
        self.post(&accounts, json!({"metadata": {"name": name}}))
            .await?;
        let path = format!("{accounts}/{name}/token");
        let granted = self.post(&path, json!({"spec": {}})).await?;
        let token = granted["status"]["token"].as_str();
        Ok(token.context("no token")?.to_owned())
    }

    pub(super) async fn post(&self, path: &str, body: Value) -> Result<Value> {
        self.call(Method::POST, path, body).await
    }

    /// Removes all that a case and its controller made, and offers the cluster to the next case.
    pub(super) async fn release(self) -> Result<()> {
        let mut paths = vec![
            "/api/v1/nodes".to_owned(),
            "/api/v1/namespaces/kube-system/configmaps?fieldSelector=metadata.name=ingress-uid"
                .to_owned(),
        ];
        for namespace in NAMESPACES {
            paths.extend([
                format!("/api/v1/namespaces/{namespace}/serviceaccounts"),
                format!("/api/v1/namespaces/{namespace}/secrets"),
                format!("/api/v1/namespaces/{namespace}/pods"),
                format!("/api/v1/namespaces/{namespace}/configmaps?labelSelector=case"),
                format!("/apis/apps/v1/namespaces/{namespace}/deployments"),
                format!("/apis/apps/v1/namespaces/{namespace}/daemonsets"),
                format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"),
            ]);
        }
        for (name, grant) in &self.grants {
            paths.push(format!("{}/{name}", grant.bindings()));
            paths.push(format!("{RBAC}/clusterroles/{name}"));
        }
        for path in paths {
            let at_once = json!({"gracePeriodSeconds": 0});
            self.call(Method::DELETE, &path, at_once).await?;
        }
        self.wait_for_grants(false).await?;
        IDLE.lock().unwrap().push(self.lab);
        Ok(())
    }

    async fn install(&self, name: &str, grant: &Grant) -> Result<()> {
        let marker = format!("{MARKERS} {name} get");
        let rules = grant.rules.iter().chain([&marker]);
        let rules: Vec<_> = rules.map(|rule| policy_rule(rule)).collect();
        let role = json!({"metadata": {"name": name}, "rules": rules});
        self.post(&format!("{RBAC}/clusterroles"), role).await?;
        let (namespace, account) = split_account(&grant.to);
        let binding = json!({
            "metadata": {"name": name},
            "roleRef": {"apiGroup": RBAC_GROUP, "kind": "ClusterRole", "name": name},
            "subjects": [{"kind": "ServiceAccount", "namespace": namespace, "name": account}],
        });
        self.post(&grant.bindings(), binding).await.map(drop)
    }

    async fn wait_for_grants(&self, in_force: bool) -> Result<()> {
        for (name, grant) in &self.grants {
            let (namespace, account) = split_account(&grant.to);
            let review = json!({"spec": {
                "user": format!("system:serviceaccount:{namespace}:{account}"),
                "resourceAttributes":
                    {"namespace": grant.namespace, "group": MARKERS, "resource": name, "verb": "get"},
            }});
            eventually("the rights to change", async || {
                let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
                let answer = self.post(path, review.clone()).await?;
                ensure!(answer["status"]["allowed"] == in_force, "{answer}");
                Ok(())
            })
            .await?;
        }
        Ok(())
    }

    pub(super) async fn call(&self, method: Method, path: &str, body: Value) -> Result<Value> {
        let request = http::Request::builder().method(&method).uri(path);
        let request = request.header("content-type", "application/json");
        let request = request.body(body.to_string().into_bytes())?;
        let answer = self.lab.client().request(request).await;
        answer.with_context(|| format!("{method} {path}"))
    }
}
