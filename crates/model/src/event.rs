//! What kubemoor tells the operator about a Node or a Service.

use std::fmt;

use serde::Serialize;

/// Something to say about an object. It becomes a log line and a Kubernetes Event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// What it is about.
    pub reason: EventReason,
    /// The particulars.
    pub message: String,
}

/// An Event's reason, spelled as users see it. The manual says when each is recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[allow(missing_docs, reason = "the manual describes each")]
pub enum EventReason {
    // Initialisation and addresses.
    DuplicateProviderID,
    LabelsWithheld,
    MachineNotFound,
    MachineReplaced,
    MachineUnreadable,
    NodeIPMismatch,
    NodeUpdateFailed,
    ProviderIDMismatch,
    ResourceGroupMismatch,
    TaggingFailed,
    // Lifecycle.
    DeletingNode,
    DeletingNodeFailed,
    DeletionBlocked,
    MachineInOtherAccount,
    MachineNeverSeen,
    MachineStopped,
    NodeUnmatched,
    // Notices.
    MaintenanceAnnounced,
    MaintenanceApproved,
    NoticeWithdrawn,
    PreemptionAnnounced,
    RebalanceRecommended,
    TerminationAnnounced,
    // Drains.
    DrainBlocked,
    DrainCompleted,
    DrainFailed,
    DrainOverdue,
    DrainScheduled,
    DrainStarted,
    DrainUndone,
    // Serving certificates.
    ServingCertificateApproved,
    ServingCertificateDelayed,
    ServingCertificateRefused,
    // Pod CIDRs and routes.
    CIDRAssignmentFailed,
    CIDRNotAvailable,
    CIDROverlap,
    FailedToCreateRoute,
    // Services.
    DeleteLoadBalancerFailed,
    DeletedLoadBalancer,
    DeletingLoadBalancer,
    DoubtfulAnnotation,
    EnsuredLoadBalancer,
    EnsuringLoadBalancer,
    FailedToFindLoadBalancerForNode,
    ILBOptionsIgnored,
    IPFamilyNotServed,
    IgnoredAnnotation,
    ImmutableSetting,
    InvalidSourceRanges,
    LoadBalancerBackendPoolUpdateFailed,
    LoadBalancerManualChange,
    SourceRangesIgnored,
    SyncLoadBalancerFailed,
    UnAvailableLoadBalancer,
    UpdateLoadBalancerFailed,
    // Routes and Services.
    WaitingForCloud,
    /// Only `plan` and its kin use this, for a step that the checker stops.
    SafetyCheck,
}

impl EventReason {
    /// An Event with this reason.
    pub fn because(self, message: impl Into<String>) -> Event {
        Event {
            reason: self,
            message: message.into(),
        }
    }

    /// Whether its Events are of the type `Warning`, and not `Normal`.
    pub fn is_warning(self) -> bool {
        !matches!(
            self,
            Self::CIDRNotAvailable
                | Self::DeletedLoadBalancer
                | Self::DeletingLoadBalancer
                | Self::DeletingNode
                | Self::DrainCompleted
                | Self::DrainScheduled
                | Self::DrainStarted
                | Self::DrainUndone
                | Self::EnsuredLoadBalancer
                | Self::EnsuringLoadBalancer
                | Self::LoadBalancerManualChange
                | Self::MachineStopped
                | Self::MaintenanceApproved
                | Self::NoticeWithdrawn
                | Self::ServingCertificateApproved
                | Self::WaitingForCloud
        )
    }

    /// Whether it says that an object won't get what it needs. Upstream gives an exhausted range
    /// the type `Normal`, so this is not quite [`Self::is_warning`].
    pub fn is_obstacle(self) -> bool {
        self.is_warning() || self == Self::CIDRNotAvailable
    }

    /// Whether it says why a Node could not be initialised.
    pub fn is_init_failure(self) -> bool {
        matches!(
            self,
            Self::MachineNotFound
                | Self::MachineUnreadable
                | Self::NodeIPMismatch
                | Self::NodeUpdateFailed
                | Self::ProviderIDMismatch
        )
    }

    /// What the operator should do about it.
    pub fn advice(self) -> &'static str {
        match self {
            Self::MachineNotFound | Self::NodeUnmatched => {
                "If it is a cloud machine, give its kubelet a provider ID with `kubemoor kubelet` and register it again. If it is not, label it kubemoor.io/managed=false. If it is gone, delete the Node"
            }
            Self::MachineUnreadable => {
                "Restore the controller's access to the cloud; it retries by itself"
            }
            Self::NodeIPMismatch => {
                "Set the kubelet's --node-ip to one of the machine's addresses, or turn on that IP family"
            }
            Self::MachineReplaced | Self::ProviderIDMismatch => {
                "Delete the Node and restart its kubelet"
            }
            Self::DuplicateProviderID => "Delete the Nodes that no kubelet runs",
            Self::ResourceGroupMismatch => {
                "Correct or remove the label kubernetes.azure.com/resource-group"
            }
            Self::DeletionBlocked => {
                "Check that the cloud config and the credentials are for the account that holds the machines"
            }
            Self::MachineNeverSeen | Self::MachineInOtherAccount => {
                "Add the machine's account with --cloud, or delete the Node if the machine is gone"
            }
            Self::LabelsWithheld => {
                "Name the Node after its machine, or give the tag a value that a label can hold"
            }
            Self::DrainBlocked | Self::DrainOverdue => {
                "Make room on other Nodes for the pods that are named, or loosen their PodDisruptionBudget"
            }
            Self::DrainFailed => {
                "Grant the controller the right that the message names; it retries by itself"
            }
            Self::ServingCertificateRefused => {
                "Correct the kubelet's name, provider ID or addresses. If you didn't set them, treat the Node as compromised"
            }
            Self::ServingCertificateDelayed => {
                "Restore the controller's access to the cloud, or its right to approve; it retries by itself"
            }
            Self::CIDRNotAvailable => {
                "Widen --cluster-cidr, or delete Nodes that are no longer used"
            }
            Self::CIDROverlap => {
                "Leave --allocate-node-cidrs on in one program only, then drain and delete one of the Nodes"
            }
            Self::FailedToCreateRoute => {
                "Remove the cause that the message names, such as a full route table; the controller retries by itself"
            }
            Self::SyncLoadBalancerFailed | Self::DeleteLoadBalancerFailed => {
                "Correct the field, annotation or cloud setting that the message names; the controller retries by itself"
            }
            Self::DoubtfulAnnotation | Self::IgnoredAnnotation | Self::InvalidSourceRanges => {
                "Correct or remove the annotation or range that the message names"
            }
            Self::IPFamilyNotServed => {
                "Do as the message says, or take that family out of spec.ipFamilies"
            }
            Self::SafetyCheck => "Report this as a bug: kubemoor's planner and checker disagree",
            _ => "Remove the cause that the message names; the controller retries by itself",
        }
    }
}

impl fmt::Display for EventReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
