//! HTTP for metadata services and cloud APIs.
//!
//! Every call to a cloud goes through its account's [`Caller`], which is the only retry layer. It
//! waits for quota, pauses the kind of call that was throttled, checks the write permit and counts.

mod caller;
mod clients;
mod metrics;
mod pages;
mod pauses;
mod proxy;
mod quota;
mod reply;
mod shared_listing;
mod shared_read;
mod tokens;
mod urgency;

pub use caller::{Access, Call, Caller};
pub use clients::{cloud_client, metadata_client, vet_roots};
pub use metrics::{CallMetrics, CallOutcomes};
pub use pages::Pages;
pub use proxy::Proxies;
pub use quota::Quota;
pub use reply::{BodyError, Reply, describe_failure};
pub use shared_listing::{SharedListing, Sharing};
pub use shared_read::SharedRead;
pub use tokens::{Token, TokenCache};
pub use urgency::{as_routine, is_urgent, urgent_while};
