//! What a machine needs before its kubelet starts: an identity, and static pods.
//!
//! Both come from instance metadata and end as files. What the files hold is decided by pure
//! functions, and only `files` writes them.

mod files;
mod kubelet;
mod pods;

use std::{io, path::PathBuf};

use kubemoor_metadata::MetadataError;

pub use kubelet::{BootStep, stored_node_name};
pub use pods::StaticPods;

/// Why the files were left as they were.
#[derive(Debug, thiserror::Error)]
pub enum BootError {
    /// Metadata did not tell.
    #[error(transparent)]
    Metadata(#[from] MetadataError),
    /// A file could not be read or written.
    #[error("cannot {action} {}: {cause}", path.display())]
    File {
        /// What was tried.
        action: &'static str,
        /// On what.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The input was read, and is wrong.
    #[error("{place}: {cause}")]
    Invalid {
        /// The file, or the item of metadata.
        place: String,
        /// What is wrong there.
        cause: String,
    },
}
