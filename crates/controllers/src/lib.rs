//! The node agent and the cloud-neutral controllers.

mod accounts;
mod allowance;
mod api_error;
mod cluster;
mod health;
mod impairments;
pub mod inspect;
mod ipam;
mod keys;
pub mod lease;
mod lifecycle;
mod metrics;
mod node;
mod preview;
mod routes;
mod run;
mod scope_worker;
mod service;
mod tagging;
mod waits;

pub use api_error::describe;
pub use cluster::Tolerant;
pub use health::Health;
pub use impairments::Impairments;
pub use ipam::IpamSettings;
pub use lifecycle::LifecycleSettings;
pub use metrics::ControllerMetrics;
pub use node::agent::{AgentSettings, MachineSource, run_agent};
pub use routes::RouteSettings;
pub use run::{Clients, NodeSettings, Settings, run};
pub use service::ServiceSettings;
pub use tagging::TaggingSettings;
