//! The Services and Nodes that one account's load balancers are planned from.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{BackendNode, Exclusion, Service, ServiceReport, ServiceStatus};
use crate::{Change, Intent, Subject};

/// The Services and Nodes of one account. A provider gets each Service with what it parsed, `P`.
#[derive(Clone, Debug, Default)]
pub struct ServiceIntent<P = ()> {
    /// `--cluster-name`.
    pub cluster_name: String,
    /// The ID from the ConfigMap `kube-system/ingress-uid`, where the cloud's names need one.
    pub cluster_id: String,
    /// The Services that want a load balancer and those that are giving theirs up.
    /// Whatever else the cloud holds is someone else's.
    pub services: Arc<BTreeMap<Subject, Wanted<P>>>,
    /// All Nodes of the cluster, the excluded ones too.
    pub nodes: Arc<[BackendNode]>,
    /// Changes whenever `nodes` does, but for labels that no Service watches.
    pub nodes_revision: u64,
}

/// What one Service wants.
#[derive(Clone, Debug)]
pub struct Wanted<P = ()> {
    /// The Service as it is now. Its spec may say nothing of what was once built for it.
    pub service: Arc<Service>,
    /// All that it has in the cloud must go.
    pub leaving: bool,
    /// Changes whenever anything here does, but for the Service's `ingress`.
    pub revision: u64,
    /// What the provider made of its spec.
    pub parsed: P,
}

impl Wanted {
    /// A Service that has yet to be parsed.
    pub fn new(service: Arc<Service>, leaving: bool, revision: u64) -> Self {
        Self {
            service,
            leaving,
            revision,
            parsed: (),
        }
    }
}

impl<P: Clone> ServiceIntent<P> {
    /// The same intent, in which the Nodes among `held` join nothing.
    pub(super) fn holding_back(&self, held: &BTreeSet<Subject>) -> Self {
        let mut intent = self.clone();
        if !held.is_empty() {
            let nodes = Arc::make_mut(&mut intent.nodes).iter_mut();
            for node in nodes.filter(|it| held.contains(&Subject::Node(it.name.to_string()))) {
                node.exclusion.get_or_insert(Exclusion::HeldBack);
            }
        }
        intent
    }
}

impl Intent for ServiceIntent {
    type Report = ServiceReport;

    fn is_settled(report: &ServiceReport) -> bool {
        report.status.is_settled()
    }

    fn await_change(report: &mut ServiceReport, change: &Change) {
        report.spare_finalizers.clear();
        if !matches!(report.status, ServiceStatus::Refused(_)) {
            report.status = ServiceStatus::Waiting(format!("{} is being written", change.resource));
        }
    }
}
