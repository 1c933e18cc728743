//! The AWS provider: one account's resources in one region.
//!
//! [`connect`] reads the config and finds the region. Every call after that is made by our own
//! Query client in `api`, signed with credentials that `auth` gets from the SDK's chain.

mod api;
mod auth;
mod balancer;
mod cluster;
mod config;
mod connect;
mod machines;
mod overrides;
mod region;
pub mod registry;
mod routes;
pub mod stand_in;
mod tagging;
#[cfg(test)]
mod tests;
mod unlisted;

pub use connect::{ConfigFile, Options, connect, connect_as};
