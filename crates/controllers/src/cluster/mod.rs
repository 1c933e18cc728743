//! The Kubernetes side: watches, what we know of Nodes, and how writes leave.

mod client;
mod edit;
mod event_filter;
mod events;
mod index;
mod record;
mod recorder;
mod resource;
mod tolerant;
pub(crate) mod watch;
mod wire;

pub(crate) use client::{Cluster, ClusterError};
pub(crate) use edit::{Edit, NodeEdit, NodePatch};
pub(crate) use events::Events;
pub(crate) use index::{Changes, NodeIndex};
pub(crate) use record::{Condition, NodeRecord, Version};
pub(crate) use recorder::Recorder;
pub(crate) use resource::core_resource;
pub use tolerant::Tolerant;
