//! The GCE provider: `gce.conf`, credentials, a thin Compute client, and on top of it machines,
//! routes, load balancers and alias ranges.

mod api;
mod auth;
mod balancer;
mod config;
mod connect;
mod instances;
mod machines;
mod metadata;
mod names;
mod network;
mod pod_ranges;
mod project;
pub mod registry;
mod routes;
pub mod stand_in;

pub use connect::{ConfigFile, Options, connect, connect_as};
