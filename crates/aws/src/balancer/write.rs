//! What one step sends.

use super::spec::Pairs;
use crate::api::Request;

/// Requests that are sent in order, for one change.
#[derive(Default)]
pub(crate) struct Write {
    /// The name of the Service's balancer.
    pub(super) balancer: String,
    /// The revision of the Service that the write was planned for.
    pub(super) revision: u64,
    pub(super) requests: Vec<Request>,
    /// Puts back what the earlier requests took away, if the last one is rejected.
    pub(super) undo: Vec<Request>,
    /// Set where the first request admits clients and the second shuts others out. It admits as
    /// many of those clients as the second makes room for.
    pub(super) within_room: Option<Request>,
    /// The user's tags that the balancer has afterwards.
    pub(super) user_tags: Option<Pairs>,
    /// The instances that it registers.
    pub(super) registers: Vec<String>,
}
