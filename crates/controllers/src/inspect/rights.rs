//! Whether the cluster lets this identity do what the chosen controllers do.

use futures::future::join_all;
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec, SubjectAccessReview,
    SubjectAccessReviewSpec,
};
use kube::{Api, Client, api::PostParams};
use kubemoor_model::{Policy, services::Needs};

use super::{FIRST_ANSWER, Inspector};
use crate::{certificates::SIGNER, lease, service};

/// A user of the API server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// Its name.
    pub user: String,
    /// Its groups, apart from those that follow from the name.
    pub groups: Vec<String>,
}

const ACCOUNT_PREFIX: &str = "system:serviceaccount:";

impl Identity {
    /// A ServiceAccount.
    pub fn of_account(namespace: &str, name: &str) -> Self {
        Self {
            user: format!("{ACCOUNT_PREFIX}{namespace}:{name}"),
            groups: Vec::new(),
        }
    }

    /// A review counts only the groups that it names, so this adds those that signing in would.
    fn all_groups(&self) -> Vec<String> {
        let mut groups = self.groups.clone();
        groups.push("system:authenticated".into());
        let account = self.user.strip_prefix(ACCOUNT_PREFIX);
        if let Some((namespace, _)) = account.and_then(|it| it.split_once(':')) {
            groups.push("system:serviceaccounts".into());
            groups.push(format!("system:serviceaccounts:{namespace}"));
        }
        groups
    }
}

/// Asks the API server what somebody may do.
pub struct Reviewer {
    /// It must be able to send access reviews.
    pub client: Client,
    /// Whose rights are asked about, if not the client's own.
    pub about: Option<Identity>,
}

impl Reviewer {
    /// The subject of a sentence about these rights.
    pub(super) fn who(&self) -> &str {
        self.about.as_ref().map_or("this kubeconfig", |it| &it.user)
    }
}

/// A verb on a resource, perhaps on one object of it.
pub(super) struct Right {
    verb: &'static str,
    resource: &'static str,
    namespace: Option<String>,
    name: Option<String>,
}

impl std::fmt::Display for Right {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.verb, self.resource)?;
        self.name.iter().try_for_each(|name| write!(f, " {name}"))?;
        self.namespace
            .iter()
            .try_for_each(|namespace| write!(f, " in {namespace}"))
    }
}

/// What the controller's own identity needs. With `own_accounts` it leaves its writes to them.
pub(super) fn needed(
    inspector: &Inspector,
    election: Option<&lease::Settings>,
    own_accounts: bool,
) -> Vec<Right> {
    let settings = &inspector.settings;
    let serves =
        |has: fn(Policy) -> bool| settings.services.is_some() && inspector.accounts.any(has);
    let edits_nodes = settings.nodes.is_some()
        || settings.lifecycle.is_some()
        || settings.ipam.is_some()
        || settings.tagging.is_some();
    let edits_status = settings.nodes.is_some() || settings.routes.is_some();
    let writes = !own_accounts;
    let system = Some("kube-system");
    let mut table = vec![
        (true, "list watch", "nodes", None, None),
        (
            writes && (edits_nodes || edits_status),
            "get",
            "nodes",
            None,
            None,
        ),
        (writes && edits_nodes, "patch", "nodes", None, None),
        (writes && edits_status, "patch", "nodes/status", None, None),
        (
            writes && settings.lifecycle.is_some(),
            "delete",
            "nodes",
            None,
            None,
        ),
        (writes, "create", "events", None, None),
        (
            settings.services.is_some(),
            "list watch",
            "services",
            None,
            None,
        ),
        (
            writes && settings.services.is_some(),
            "patch",
            "services/status",
            None,
            None,
        ),
        (
            writes && serves(|it| it.needs_cluster_id),
            "list",
            "configmaps",
            system,
            Some(service::cluster_id::NAME),
        ),
        (
            serves(|it| it.has_write_lock),
            "get update",
            "leases",
            system,
            Some(service::lock::NAME),
        ),
        (
            own_accounts,
            "create",
            "serviceaccounts/token",
            system,
            Some("node-controller"),
        ),
    ];
    let needs = |has: fn(Needs) -> bool| {
        let mut all =
            (inspector.accounts.iter()).filter_map(|(_, it)| it.account.balancers.as_ref());
        settings.services.is_some() && all.any(|balancers| has(balancers.needs))
    };
    // These two have no ServiceAccount of their own.
    let (approves, drains) = (settings.approver.is_some(), settings.drain.is_some());
    let everywhere = [
        (
            needs(|it| it.endpoint_nodes),
            "list watch",
            "endpointslices",
        ),
        (needs(|it| it.namespace_labels), "get", "namespaces"),
        (own_accounts && (approves || drains), "create", "events"),
        (approves, "list watch", "certificatesigningrequests"),
        (approves, "patch", "certificatesigningrequests/approval"),
        (drains && !(writes && edits_nodes), "get patch", "nodes"),
        (
            drains && settings.services.is_none(),
            "list watch",
            "services",
        ),
        (drains, "list", "pods"),
        (drains, "create", "pods/eviction"),
        (
            drains && !needs(|it| it.endpoint_nodes),
            "list",
            "endpointslices",
        ),
    ];
    table.extend(
        everywhere.map(|(is_needed, verbs, resource)| (is_needed, verbs, resource, None, None)),
    );
    table.push((approves, "approve", "signers", None, Some(SIGNER)));
    if let Some(lease) = election {
        table.push((
            true,
            "get update",
            "leases",
            Some(&lease.namespace),
            Some(&lease.name),
        ));
        table.push((true, "create", "leases", Some(&lease.namespace), None));
    }
    let rows = table.into_iter().filter(|(is_needed, ..)| *is_needed);
    rows.flat_map(|(_, verbs, resource, namespace, name)| {
        let right = move |verb| Right {
            verb,
            resource,
            namespace: namespace.map(str::to_owned),
            name: name.map(str::to_owned),
        };
        verbs.split(' ').map(right)
    })
    .collect()
}

/// The writes that `--use-service-account-credentials` leaves to ServiceAccounts in kube-system.
pub(super) fn delegated(inspector: &Inspector) -> Vec<(&'static str, Right)> {
    let settings = &inspector.settings;
    let (nodes, lifecycle) = (settings.nodes.is_some(), settings.lifecycle.is_some());
    let (routes, services) = (settings.routes.is_some(), settings.services.is_some());
    let table = [
        (nodes || lifecycle, "node-controller", "patch", "nodes"),
        (nodes, "node-controller", "patch", "nodes/status"),
        (lifecycle, "node-controller", "delete", "nodes"),
        (routes, "route-controller", "patch", "nodes/status"),
        (services, "service-controller", "patch", "services/status"),
    ];
    let rows = table.into_iter().filter(|(is_needed, ..)| *is_needed);
    rows.map(|(_, account, verb, resource)| {
        let right = Right {
            verb,
            resource,
            namespace: None,
            name: None,
        };
        (account, right)
    })
    .collect()
}

/// As [`lacking`], but Azure's lock may be granted to `lock_account` instead, which is tried first
/// when the lock is taken.
pub(super) async fn lacking_for_both(
    own: &Reviewer,
    lock_account: Option<&Reviewer>,
    rights: Vec<Right>,
) -> Result<Vec<Right>, String> {
    let not_own = lacking(own, rights).await?;
    let Some(account) = lock_account else {
        return Ok(not_own);
    };
    let (of_lock, others): (Vec<_>, Vec<_>) = not_own
        .into_iter()
        .partition(|right| right.name.as_deref() == Some(service::lock::NAME));
    match lacking(account, of_lock).await {
        Ok(of_lock) => Ok(others.into_iter().chain(of_lock).collect()),
        Err(cause) if others.is_empty() => Err(format!(
            "the Lease {} is not granted to {}, and {cause}",
            service::lock::NAME,
            own.who()
        )),
        Err(_) => Ok(others),
    }
}

/// Those of `rights` that are not granted. A review is a question: the API server stores nothing.
pub(super) async fn lacking(reviewer: &Reviewer, rights: Vec<Right>) -> Result<Vec<Right>, String> {
    let asks = join_all(rights.iter().map(|right| is_granted(reviewer, right)));
    let answers = tokio::time::timeout(FIRST_ANSWER, asks)
        .await
        .map_err(|_| "no answer in time")?;
    let granted: Vec<_> = answers
        .into_iter()
        .collect::<Result<_, _>>()
        .map_err(|error| crate::describe(&error))?;
    Ok(rights
        .into_iter()
        .zip(granted)
        .filter(|(_, granted)| !granted)
        .map(|(right, _)| right)
        .collect())
}

async fn is_granted(reviewer: &Reviewer, right: &Right) -> kube::Result<bool> {
    let (resource, subresource) = right
        .resource
        .split_once('/')
        .unwrap_or((right.resource, ""));
    let group = match resource {
        "leases" => "coordination.k8s.io",
        "endpointslices" => "discovery.k8s.io",
        "certificatesigningrequests" | "signers" => "certificates.k8s.io",
        _ => "",
    };
    let attributes = ResourceAttributes {
        group: Some(group.into()),
        verb: Some(right.verb.into()),
        resource: Some(resource.into()),
        subresource: Some(subresource.into()),
        namespace: right.namespace.clone(),
        name: right.name.clone(),
        ..ResourceAttributes::default()
    };
    let (client, params) = (reviewer.client.clone(), PostParams::default());
    let status = match &reviewer.about {
        None => {
            let review = SelfSubjectAccessReview {
                spec: SelfSubjectAccessReviewSpec {
                    resource_attributes: Some(attributes),
                    non_resource_attributes: None,
                },
                ..Default::default()
            };
            Api::all(client).create(&params, &review).await?.status
        }
        Some(identity) => {
            let review = SubjectAccessReview {
                spec: SubjectAccessReviewSpec {
                    resource_attributes: Some(attributes),
                    user: Some(identity.user.clone()),
                    groups: Some(identity.all_groups()),
                    ..Default::default()
                },
                ..Default::default()
            };
            Api::all(client).create(&params, &review).await?.status
        }
    };
    Ok(status.is_some_and(|status| status.allowed))
}
