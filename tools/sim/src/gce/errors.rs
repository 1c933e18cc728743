//! Failures, in the API's own words.

use serde_json::json;

use crate::{Response, Trouble};

/// A reply, or the refusal that took its place.
pub(super) type Answer<T = Response> = Result<T, Response>;

pub(super) fn error(status: u16, reason: &str, message: &str) -> Response {
    let detail = json!({"domain": "global", "reason": reason, "message": message});
    let error = json!({"code": status, "message": message, "errors": [detail]});
    Response::json(status, &json!({"error": error}))
}

pub(super) fn not_found(resource: &str) -> Response {
    let message = format!("The resource '{resource}' was not found");
    error(404, "notFound", &message)
}

pub(super) fn invalid(field: &str, value: &str) -> Response {
    let message = format!("Invalid value for field '{field}': '{value}'.");
    error(400, "invalid", &message)
}

/// What Google's front end answers before any API sees the request.
pub(super) fn front_end(status: u16) -> Response {
    let page = format!("<!DOCTYPE html><title>Error {status}</title>");
    Response::new(status, "text/html; charset=UTF-8", page)
}

pub(super) fn rate_limited(group: &str) -> Response {
    let message = format!("Quota exceeded for quota metric '{group}' per minute.");
    error(403, "rateLimitExceeded", &message)
}

pub(super) fn troubled(trouble: Trouble, method: &str, project: &str) -> Response {
    match trouble {
        Trouble::WrongAccount => not_found(&format!("projects/{project}")),
        Trouble::Denied => {
            let message =
                format!("Required 'compute.{method}' permission for 'projects/{project}'");
            error(403, "forbidden", &message)
        }
        Trouble::Throttled => rate_limited("Queries"),
        Trouble::Down => error(503, "backendError", "Internal error. Please try again."),
    }
}
