//! What one step sends.

use super::{observe::Reach, spec::Pairs};
use crate::api::Request;

/// Requests that are sent in order, for one change.
#[derive(Default)]
pub(crate) struct Write {
    /// The name of the Service's balancer.
    pub(super) balancer: String,
    /// The revision of the Service that the write was planned for.
    pub(super) revision: u64,
    pub(super) requests: Vec<Request>,
    /// What must be read again afterwards.
    pub(super) touches: Reach,
    /// Puts back what the earlier requests took away, if the last one is rejected.
    pub(super) undo: Vec<Request>,
    /// Set where the first request admits clients and the second shuts others out. It admits as
    /// many of those clients as the second makes room for.
    pub(super) within_room: Option<Request>,
    /// The user's tags that the balancer has afterwards.
    pub(super) user_tags: Option<Pairs>,
    /// Revokes old rules ahead of their turn, if the group has no room for the request's.
    pub(super) make_room: Option<Request>,
    /// It adds members, while another step of its plan removes some.
    pub(super) awaits_room: bool,
    /// It was planned with security groups that EC2 does not list as they are yet.
    pub(super) is_ahead_of_listing: bool,
    /// Traffic does not need it.
    pub(super) is_upkeep: bool,
}
