//! The labels, annotations and taints that we read or write on Nodes.
//!
//! Those under `kubemoor.io` are a stored format: see docs/reference/safety.md before changing one.

/// Labels that, with this value in any letter case, put a Node out of our hands.
pub(crate) const UNMANAGED_LABELS: [(&str, &str); 3] = [
    ("kubemoor.io/managed", "false"),
    ("kubernetes.azure.com/managed", "false"),
    ("components.gke.io/gke-unmanaged-node", "true"),
];
/// The resource group that an Azure node says it is in.
pub(crate) const GROUP_HINT_LABEL: &str = "kubernetes.azure.com/resource-group";
/// A checksum of the tags that the tagging controller, ours or upstream's, put on the machine.
pub(crate) const TAGGED_LABEL: &str = "k8s.io/cloud-provider-aws";
/// Whether the machine is spot or on demand.
pub(crate) const CAPACITY_LABEL: &str = "kubemoor.io/capacity-type";
/// Where a machine's tag goes, unless the operator names a label for it.
pub(crate) const TAG_LABEL_PREFIX: &str = "tag.kubemoor.io/";

/// The kubelet's `--node-ip`.
pub(crate) const PROVIDED_IP_ANNOTATION: &str = "alpha.kubernetes.io/provided-node-ip";
/// The account that has seen a Node's machine, or that builds a Service's load balancer.
pub(crate) const ACCOUNT_ANNOTATION: &str = "kubemoor.io/account";
/// Set by the agent with the addresses that it writes. The controller then leaves them to it.
pub(crate) const ADDRESS_KEEPER_ANNOTATION: &str = "kubemoor.io/addresses-kept-by";
/// The value of [`ADDRESS_KEEPER_ANNOTATION`].
pub(crate) const AGENT: &str = "agent";
/// Set on a Node that awaits its pod CIDR when the allocator starts, and removed as it gets one.
pub(crate) const CIDR_FENCE_ANNOTATION: &str = "kubemoor.io/pod-cidr-fence";

pub(crate) const UNINITIALIZED_TAINT: &str = "node.cloudprovider.kubernetes.io/uninitialized";
pub(crate) const SHUTDOWN_TAINT: &str = "node.cloudprovider.kubernetes.io/shutdown";
pub(crate) const OUT_OF_SERVICE_TAINT: &str = "node.kubernetes.io/out-of-service";

pub(crate) const NETWORK_UNAVAILABLE: &str = "NetworkUnavailable";

/// On a Node whose machine the cloud has said is going away.
pub(crate) const INTERRUPTION_TAINT: &str = "kubemoor.io/interruption";
/// On a Node for as long as the cloud announces anything for its machine.
pub(crate) const INTERRUPTION_CONDITION: &str = "InterruptionNotice";
/// Stands between the notices in that condition's message.
pub(crate) const NOTICE_SEPARATOR: &str = "; ";

// A drain's state. NodeRestriction and the agent's policy guard the labels under this domain.
/// How far a drain is.
pub(crate) const DRAIN_LABEL: &str = "kubemoor.node-restriction.kubernetes.io/drain";
/// When it began, in seconds since the epoch.
pub(crate) const DRAIN_BEGAN_LABEL: &str = "kubemoor.node-restriction.kubernetes.io/drain-began";
/// The cordon is the drain's own.
pub(crate) const CORDONED_LABEL: &str = "kubemoor.node-restriction.kubernetes.io/cordoned";
/// The machine that the drained Node's provider ID names has the Node's name.
pub(crate) const MACHINE_VERIFIED_LABEL: &str =
    "kubemoor.node-restriction.kubernetes.io/machine-verified";
/// Keeps a Node out of load balancers, also those of other controllers.
pub(crate) const EXCLUSION_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
/// The value that a drain gives that label.
pub(crate) const DRAIN_EXCLUSION: &str = "kubemoor-drain";
