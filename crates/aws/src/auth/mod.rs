//! Credentials, and what else the SDK finds in the environment.

mod connector;
mod keyring;
mod metadata;
mod origin;
mod sdk;
mod shared_files;

pub(crate) use keyring::{AssumedRole, Keyring};
pub(crate) use sdk::Sdk;
