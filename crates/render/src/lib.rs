//! From a cluster's definition to the flags and manifests that switch it over.
//!
//! ```text
//! apimodel ─┐                  ┌─> switch: kubelet, API server, controller manager
//!           ├─> sets of flags ─┤
//! kubeadm ──┘                  └─> controller: our own flags ─> manifests
//! ```
//!
//! This crate does no I/O, so a refusal can have written nothing.

mod apimodel;
mod controller;
mod credential_provider;
mod endpoint;
mod flags;
mod kubeadm;
mod limits;
mod manifests;
mod network;
mod node_life;
mod removed;
mod report;
mod secrets;
mod switch;
#[cfg(test)]
mod testing;
mod text;
mod version;
mod yaml;

use std::collections::BTreeMap;

pub use apimodel::from_apimodel;
pub use credential_provider::DEFAULT_PLUGIN_DIR;
pub use endpoint::Endpoint;
pub use flags::{Component, Flags};
pub use kubeadm::from_kubeadm;
pub use limits::{check_host_path, check_image};
pub use node_life::NodeLife;
pub use report::{Note, NoteKind};
pub use version::Version;
pub use yaml::stream as to_yaml;

/// The image of this version. `cargo xtask package` builds the program with the name that it gives.
pub const DEFAULT_IMAGE: &str = match option_env!("KUBEMOOR_IMAGE") {
    Some(name) => name,
    None => concat!("kubemoor:", env!("CARGO_PKG_VERSION")),
};

/// What the command line adds to the input.
pub struct Options {
    /// For an input that gives no version.
    pub kubernetes_version: Option<Version>,
    /// For an input that gives no name.
    pub cluster_name: Option<String>,
    /// The cloud config's path on the control-plane machines, for an input that gives none.
    pub cloud_config: Option<String>,
    /// Where the agent finds the API server, for an input that doesn't say.
    pub api_server: Option<Endpoint>,
    /// The boot step's name for this machine, if it has yet to join a cluster.
    pub node_name: Option<String>,
    /// kubemoor's image.
    pub image: String,
    /// The folder of the kubelet's credential provider plug-in, if it is to have one.
    pub plugin_dir: Option<String>,
    /// The optional controllers.
    pub node_life: NodeLife,
    /// Why kubemoor's controller would not start with this flag and value, if it would not.
    pub controller_objection: fn(&str, &str) -> Option<String>,
}

/// All that a cluster needs.
#[derive(Debug)]
pub struct Rendering {
    /// Whether the cluster has an external cloud controller.
    pub external: bool,
    /// The version that the flags are for.
    pub version: Version,
    /// Each component's flags.
    pub flags: BTreeMap<Component, Flags>,
    /// All the kubelet's flags, for each pool that has some of its own.
    pub pools: BTreeMap<String, Flags>,
    /// The files to write.
    pub files: Vec<File>,
    /// What the operator should know.
    pub notes: Vec<Note>,
}

/// A file to write.
#[derive(Debug, PartialEq, Eq)]
pub struct File {
    /// Its name, with no folder.
    pub name: &'static str,
    /// What to do with it.
    pub purpose: &'static str,
    /// Its content.
    pub text: String,
    /// Whether it may hold the input's secrets.
    pub private: bool,
}
