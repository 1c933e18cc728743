//! What we keep of a Service.

use std::sync::Arc;

use jiff::Timestamp;
use kubemoor_model::{labels::Pairs, services::Service};

use crate::cluster::Version;

/// The type and the reason of the condition for mixed protocols.
pub(super) const PORTS_ERROR: &str = "LoadBalancerPortsError";
pub(super) const PORTS_ERROR_REASON: &str = "LoadBalancerMixedProtocolNotSupported";

/// The type of the condition that holds the last failed write to a cloud.
pub(super) const WRITE_FAILED: &str = "kubemoor.io/LoadBalancerWriteFailed";

/// The type of the condition that says why a Service is stuck. It is `False`, or absent.
pub(super) const READY: &str = "kubemoor.io/LoadBalancerReady";

/// Where a Service stands. In all but the last two states it is stuck, and the worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ServiceState {
    /// It is open wider than it asks.
    Exposed,
    /// Calls to the cloud fail for it.
    Failing,
    Refused,
    /// It has waited for too long.
    Pending,
    Progressing,
    Served,
}

impl ServiceState {
    pub(crate) const ALL: [Self; 6] = [
        Self::Exposed,
        Self::Failing,
        Self::Refused,
        Self::Pending,
        Self::Progressing,
        Self::Served,
    ];

    /// Its name in metrics and in `status`.
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Exposed => "exposed",
            Self::Failing => "failing",
            Self::Refused => "refused",
            Self::Pending => "pending",
            Self::Progressing => "progressing",
            Self::Served => "served",
        }
    }

    /// Its name as a condition's reason.
    pub(super) fn reason(self) -> String {
        format!("{self:?}")
    }

    /// A reason that a later release has written counts as a failure.
    pub(super) fn of_reason(reason: &str) -> Self {
        let mut stuck = [Self::Exposed, Self::Refused, Self::Pending].into_iter();
        (stuck.find(|it| it.reason() == reason)).unwrap_or(Self::Failing)
    }
}

/// The condition of a stuck Service.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct NotReady {
    pub(crate) state: ServiceState,
    pub(crate) message: String,
    /// `lastTransitionTime`, which a condition that is yet to be written lacks.
    pub(crate) since: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ServiceRecord {
    pub(crate) service: Arc<Service>,
    pub(crate) version: Version,
    /// They reach only a cloud that needs them, so that no other plans anew when they change.
    pub(crate) labels: Pairs,
    /// Its type is `LoadBalancer`.
    pub(crate) is_balancer: bool,
    /// `spec.loadBalancerClass`.
    pub(crate) class: Option<String>,
    /// It has a deletion timestamp.
    pub(crate) deleting: bool,
    /// The account that builds its load balancer.
    pub(crate) pin: Option<String>,
    /// The message of its condition for a failed write.
    pub(crate) write_failure: Option<String>,
    pub(crate) not_ready: Option<Box<NotReady>>,
}

impl ServiceRecord {
    /// Whether it asks the cluster's default controller for a load balancer.
    pub(crate) fn wants_balancer(&self) -> bool {
        self.is_balancer && self.class.is_none() && !self.deleting
    }

    pub(crate) fn is_pinned_to(&self, account_key: &str) -> bool {
        self.pin
            .as_ref()
            .is_some_and(|pin| pin.eq_ignore_ascii_case(account_key))
    }

    pub(crate) fn has_finalizer(&self, name: &str) -> bool {
        self.service
            .finalizers
            .iter()
            .any(|finalizer| finalizer == name)
    }
}

#[cfg(test)]
impl ServiceRecord {
    pub(super) fn from_json(metadata: serde_json::Value, spec: serde_json::Value) -> Self {
        let service = serde_json::json!({"metadata": metadata, "spec": spec});
        let wire: super::wire::WireService = serde_json::from_value(service).unwrap();
        wire.record
    }
}
