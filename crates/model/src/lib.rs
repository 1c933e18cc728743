//! The vocabulary that clouds and controllers share.
//!
//! This crate has no runtime, HTTP or Kubernetes client, so whatever is decided here is decided
//! without I/O.

mod account;
mod address;
pub mod aws_names;
mod change;
mod cidr_index;
mod cidr_set;
mod cloud;
mod config_needs;
mod error;
mod event;
pub mod gcfg;
pub mod labels;
mod machine;
mod machines;
mod permit;
mod pod_ranges;
mod policy;
mod provider_id;
mod reconcile;
pub mod registry;
pub mod routes;
pub mod services;
mod suggest;
mod tagging;
mod text;
mod verdict;

pub use account::Account;
pub use address::{Address, AddressKind, IpFamily, parse_cidr};
pub use change::{Action, Change, Difference, Subject};
pub use cidr_index::CidrIndex;
pub use cidr_set::CidrSet;
pub use cloud::Cloud;
pub use config_needs::{ConfigNeeds, CredentialSource};
pub use error::{
    CloudError, ConfigError, ConnectError, ErrorClass, STUCK_AFTER, excerpt, quoted, some_of,
    with_causes,
};
pub use event::{Event, EventReason};
pub use machine::Machine;
pub use machines::{Capacity, Claim, Detail, Machines, NameQuery, Power, Search, Sighting, Survey};
pub use permit::Permit;
pub use pod_ranges::{PodRange, PodRanges};
pub use policy::Policy;
pub use provider_id::{AzureMachine, AzureVm, Ec2Instance, GceInstance, ProviderId};
pub use reconcile::{
    AnyReconciler, BusyLanes, CheckedStep, Intent, Lane, Observation, Part, Plan, Reconciler,
    Scope, Setbacks, StepCheck,
};
pub use routes::RouteStatus;
pub use suggest::nearest;
pub use tagging::{TagEdit, Tagger, Tags};
pub use text::{NotText, decode_text, go_bool};
pub use verdict::{Evidence, Verdict};
