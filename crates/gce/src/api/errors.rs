//! What the Compute API's failures mean.

use kubemoor_model::{CloudError, ErrorClass, decode_text, excerpt};
use kubemoor_transport::Reply;
use serde::Deserialize;

use super::Method;

/// The code of an error whose token was rejected, whatever reason the body gives.
pub(super) const UNAUTHENTICATED: &str = "unauthenticated";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Envelope {
    error: Failure,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Failure {
    message: String,
    errors: Vec<Reason>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reason {
    reason: String,
}

pub(super) fn judge(method: Method, reply: &Reply) -> Result<(), CloudError> {
    if reply.status.is_success() {
        return Ok(());
    }
    let text = decode_text(&reply.body).unwrap_or_default();
    let Envelope { error } = serde_json::from_str(&text).unwrap_or_default();
    let reason = error.errors.first().map_or("", |first| &first.reason);
    Err(failure(
        method,
        reply.status.as_u16(),
        reason,
        &error.message,
    ))
}

/// An error from a reply, whose `code` is spelled `notFound`, or an operation (`NOT_FOUND`).
pub(super) fn failure(method: Method, status: u16, code: &str, message: &str) -> CloudError {
    let is = |wanted| is_code(code, wanted);
    let class = match status {
        429 => ErrorClass::Throttled,
        _ if is("rateLimitExceeded") || is("userRateLimitExceeded") => ErrorClass::Throttled,
        _ if is("resourceOperationRateExceeded") || is("resourceNotReady") => ErrorClass::Busy,
        400 if message.contains("operation in progress on the local or peer") => ErrorClass::Busy,
        _ if is("quotaExceeded") => ErrorClass::Invalid,
        _ if is("memberAlreadyExists") || is("memberNotFound") => ErrorClass::Conflict,
        // An organisation policy has the status and the code of a stale fingerprint.
        412 if message.contains("constraints/") => ErrorClass::Invalid,
        401 | 403 => ErrorClass::Denied,
        404 => ErrorClass::NotFound,
        409 | 412 => ErrorClass::Conflict,
        408 | 500.. => ErrorClass::Transient,
        _ => ErrorClass::Invalid,
    };
    let answer = excerpt(format!("{status} {code}").trim_end());
    let text = match message {
        "" => format!("{} answered {answer}", method.name),
        _ => format!("{} answered {answer}: {}", method.name, excerpt(message)),
    };
    let code = if status == 401 { UNAUTHENTICATED } else { code };
    CloudError {
        status: Some(status),
        ..CloudError::new(class, text).with_code(code)
    }
}

/// Compares error codes across the spellings of replies and operations.
pub(crate) fn is_code(code: &str, wanted: &str) -> bool {
    code.replace('_', "").eq_ignore_ascii_case(wanted)
}

/// Whether the API itself refused a right, and not the token or our own permit.
pub(crate) fn is_forbidden(error: &CloudError) -> bool {
    error.class == ErrorClass::Denied && error.status == Some(403)
}

/// A proxy's 404, or one for the project, would have us forget resources that exist.
pub(crate) fn shows_absence(error: &CloudError, name: &str) -> bool {
    let names_another = error.message.contains("projects/") && !error.message.contains(name);
    error.class == ErrorClass::NotFound && !error.code.is_empty() && !names_another
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_403_has_three_meanings() {
        let method = Method::new("routes.insert", "routes_create");
        let class = |code| failure(method, 403, code, "").class;
        assert_eq!(class("rateLimitExceeded"), ErrorClass::Throttled);
        assert_eq!(class("RATE_LIMIT_EXCEEDED"), ErrorClass::Throttled);
        assert_eq!(class("QUOTA_EXCEEDED"), ErrorClass::Invalid);
        assert_eq!(class("forbidden"), ErrorClass::Denied);
    }

    #[test]
    fn what_passes_is_told_from_what_lasts() {
        let method = Method::new("routes.insert", "routes_create");
        let peering = "There is a peering operation in progress on the local or peer network.";
        let policy = "Constraint constraints/compute.restrictLoadBalancerCreationForTypes violated";
        for (status, code, message, class) in [
            (400, "badRequest", peering, ErrorClass::Busy),
            (400, "badRequest", "", ErrorClass::Invalid),
            (400, "RESOURCE_NOT_READY", "", ErrorClass::Busy),
            (
                403,
                "RESOURCE_OPERATION_RATE_EXCEEDED",
                "",
                ErrorClass::Busy,
            ),
            (400, "memberAlreadyExists", "", ErrorClass::Conflict),
            (400, "memberNotFound", "", ErrorClass::Conflict),
            (
                412,
                "conditionNotMet",
                "Invalid fingerprint.",
                ErrorClass::Conflict,
            ),
            (412, "conditionNotMet", policy, ErrorClass::Invalid),
            (503, "INTERNAL_ERROR", "", ErrorClass::Transient),
        ] {
            let error = failure(method, status, code, message);
            assert_eq!(error.class, class, "{error}");
            assert!(error.message.contains(code));
        }
    }
}
