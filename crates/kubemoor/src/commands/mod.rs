//! The commands, a file each.

mod completions;
mod controller;
mod credential_provider;
mod doctor;
mod explain;
mod health_probe_proxy;
mod identify;
mod kubelet;
mod migrate;
mod node;
mod plan;
mod prune;
mod render;
mod static_pods;
mod status;

use clap::Subcommand;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run the controllers, in place of a cloud-controller-manager
    Controller(Box<controller::Flags>),
    /// Show the leader, its accounts, counts of Nodes and Services, and what is stuck
    Status(status::Flags),
    /// Say whether the running cloud controller can be replaced, and write the patch for it
    Migrate(Box<migrate::Migrate>),
    /// Show every change that the controller would make, and make none
    Plan(Box<plan::Plan>),
    /// Say why a Node or Service is as it is, and what to do next
    Explain(Box<explain::Explain>),
    /// Check config, credentials, permissions and the cluster
    Doctor(Box<doctor::Doctor>),
    /// Show what load balancers of deleted Services have left, and with --yes delete it
    Prune(Box<prune::Prune>),
    /// Look after this machine's Node, in place of cloud-node-manager
    Node(Box<node::Flags>),
    /// Show what this machine's Node gets, from instance metadata
    Identify(identify::Identify),
    /// Write the kubelet's provider ID and node name, before it starts
    Kubelet(kubelet::Kubelet),
    /// Keep the kubelet's manifest folder in step with instance metadata
    StaticPods(static_pods::StaticPods),
    /// Give the kubelet a credential for one of the cloud's image registries
    CredentialProvider(Box<credential_provider::CredentialProvider>),
    /// Pass Azure's shared health probes on to kube-proxy, without any PROXY protocol header
    HealthProbeProxy(health_probe_proxy::HealthProbeProxy),
    /// Print a shell's completions
    Completions(completions::Completions),
    /// Give the flags and manifests that switch a cluster to an external controller
    Render(render::Flags),
}

impl Command {
    /// Each command starts only the runtime and the clients that it needs.
    pub(crate) fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Controller(command) => command.run(),
            Self::Status(command) => command.run(),
            Self::Migrate(command) => command.run(),
            Self::Plan(command) => command.run(),
            Self::Explain(command) => command.run(),
            Self::Doctor(command) => command.run(),
            Self::Prune(command) => command.run(),
            Self::Completions(command) => command.run(),
            Self::Node(command) => command.run(),
            Self::Identify(command) => command.run(),
            Self::Kubelet(command) => command.run(),
            Self::StaticPods(command) => command.run(),
            Self::CredentialProvider(command) => command.run(),
            Self::HealthProbeProxy(command) => command.run(),
            Self::Render(command) => command.run(),
        }
    }
}
