//! What to do about a failed read.

use kubemoor_model::ErrorClass;

use super::Unknown;

/// The fix for a failed read.
pub(super) fn for_unknown(unknown: &Unknown) -> &'static str {
    match unknown.class {
        None => {
            "Check the kubeconfig and its rights, and that the API server can be reached; --master names another address"
        }
        Some(ErrorClass::Denied) => {
            "Check the credentials, and grant them the permission for the call that is named"
        }
        Some(ErrorClass::NotFound | ErrorClass::Invalid) => {
            "Check the subscription, project, region and resource names in the cloud config"
        }
        Some(ErrorClass::Throttled | ErrorClass::Busy) => {
            "The account's request quota is spent: wait, and look for another client that uses it up"
        }
        Some(ErrorClass::Transient | ErrorClass::Conflict | ErrorClass::OutcomeUnknown) => {
            "Check that the cloud's API can be reached from here: endpoint, proxy, TLS roots, and the cloud's own status"
        }
    }
}
