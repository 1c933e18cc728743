//! Someone else who works in the same account.

use std::collections::BTreeMap;

use serde_json::Value;

/// A third party that keeps things of its own beside the cluster's, and inside shared resources.
pub trait Neighbour {
    /// Makes one edit, as its API calls would: it adds, changes or removes something of its own.
    /// The same `choice` in the same state makes the same edit. It never cuts off a Service, opens
    /// one to more sources, or routes part of 10.244.0.0/16 to a machine. Says what it did.
    fn meddle(&self, choice: u64) -> String;

    /// All that the third party owns, as the cloud holds it now, without etags and times. Only
    /// [`Neighbour::meddle`] may change it.
    fn belongings(&self) -> BTreeMap<String, Value>;

    /// What the cloud holds for Services: resources and entries of shared resources, by name.
    /// With no Service it must be empty, so it leaves out the third party's, what the account
    /// began with, and shared containers that upstream keeps too.
    fn held_for_services(&self) -> Vec<String>;

    /// Ends every token and session that has been issued. Signing in again works.
    fn expire_tokens(&self);
}
