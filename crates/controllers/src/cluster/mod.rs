//! The Kubernetes side: watches, what we know of Nodes, and how writes leave.

mod client;
mod event_filter;
mod events;
mod index;
mod record;
mod rehearsal;
mod tolerant;
pub(crate) mod watch;
mod wire;

pub(crate) use client::{Cluster, ClusterError, NodePatch};
pub(crate) use events::{Events, Note};
pub(crate) use index::{Changes, NodeIndex};
pub(crate) use record::{NodeRecord, Version};
pub(crate) use rehearsal::{Act, Rehearsal};
pub use tolerant::Tolerant;
