//! What a reply from Resource Manager means.

use kubemoor_model::{CloudError, ErrorClass, decode_text, excerpt};
use kubemoor_transport::{Access, Call, Reply};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};

use super::write::POLL;

/// The code for a pool, or its load balancer, that can't go while a scale set names it.
pub(crate) const POOL_IN_USE: &str = "LoadBalancerInUseByVirtualMachineScaleSet";

/// The `error` of a failed call or operation.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Failure {
    #[serde(deserialize_with = "or_default")]
    pub(super) code: String,
    #[serde(deserialize_with = "or_default")]
    message: String,
    #[serde(deserialize_with = "or_default")]
    target: String,
    #[serde(deserialize_with = "or_default")]
    details: Vec<Failure>,
}

impl Failure {
    fn any(&self, test: &impl Fn(&Self) -> bool) -> bool {
        test(self) || self.details.iter().any(|it| it.any(test))
    }

    /// Whether a 429 is about one resource. The network provider sends one for a resource that is
    /// busy, and for its own limits. Compute names the bucket that is spent.
    fn is_about_one_resource(&self) -> bool {
        let is_limit = |it: &Self| it.code.contains("TooManyCalls") || it.code.contains("TooHigh");
        (self.code.starts_with("RetryableError") && !self.any(&is_limit))
            || self.any(&|it| it.code == "TooManyRequests" && it.target.ends_with("Resource"))
    }

    /// The class of a write's failure, where the status would mislead or an operation has none.
    pub(super) fn class(&self) -> Option<ErrorClass> {
        Some(match self.code.as_str() {
            "ScopeLocked" | "ReadOnlyDisabledSubscription" | "MissingSubscriptionRegistration" => {
                ErrorClass::Denied
            }
            "AnotherOperationInProgress"
            | "ConflictingConcurrentWriteNotAllowed"
            | "ConcurrentRequestConflict"
            | "Conflict"
            | "ReferencedResourceNotProvisioned"
            | "PublicIPAddressCannotBeDeleted"
            | POOL_IN_USE => ErrorClass::Busy,
            "PreconditionFailed" | "OperationPreempted" => ErrorClass::Conflict,
            // The instance's deletion began after it was read, so the next plan leaves it alone.
            "InvalidParameter" if self.message.contains("not an active") => ErrorClass::Conflict,
            "OperationNotAllowed" if self.message.contains("marked for deletion") => {
                ErrorClass::Conflict
            }
            "OperationNotAllowed"
            | "InvalidExtendedLocation"
            | "InvalidResourceLocation"
            | "PropertyChangeNotAllowed" => ErrorClass::Invalid,
            _ => return None,
        })
    }

    pub(super) fn into_error(self, class: ErrorClass, what: &str) -> CloudError {
        let mut said = format!("{}: {}", self.code, self.message);
        for detail in &self.details {
            said.push_str(&format!(" ({}: {})", detail.code, detail.message));
        }
        let said = excerpt(said.trim_matches([':', ' ']));
        CloudError::new(class, format!("{what} {said}").trim_end()).with_code(self.code)
    }
}

/// Turns a failed call into an error.
pub(super) fn judge(call: Call<'_>, reply: &Reply) -> Result<(), CloudError> {
    #[derive(Deserialize)]
    struct Envelope {
        error: Failure,
    }

    if reply.status.is_success() {
        return Ok(());
    }
    let text = decode_text(&reply.body).unwrap_or_default();
    let failure = serde_json::from_str(&text).map(|body: Envelope| body.error);
    let failure = failure.unwrap_or_default();
    let status = reply.status.as_u16();
    let class = match (status, call.access) {
        (403 | 409, _) if means_over_limit(&failure.code) => ErrorClass::Invalid,
        (401 | 403, _) => ErrorClass::Denied,
        (404, _) => ErrorClass::NotFound,
        (400, _) => failure.class().unwrap_or(ErrorClass::Invalid),
        (409 | 412, _) => failure.class().unwrap_or(ErrorClass::Conflict),
        // A busy resource can soon be read, so the transport asks again.
        (429, Access::Read)
            if failure.is_about_one_resource() && failure.code.starts_with("Retryable") =>
        {
            ErrorClass::Transient
        }
        (429, _) if failure.is_about_one_resource() => ErrorClass::Busy,
        (429, _) => ErrorClass::Throttled,
        (501, _) => ErrorClass::Invalid,
        (408 | 500.., Access::Read) => ErrorClass::Transient,
        (408 | 500.., Access::Write(_)) => ErrorClass::OutcomeUnknown,
        _ => ErrorClass::Invalid,
    };
    let what = format!("{} answered {status}", call.operation);
    Err(CloudError {
        status: Some(status),
        ..failure.into_error(class, &what)
    })
}

/// Until a resource group has reached the region that answers, a read may succeed and hold nothing.
/// Only a poll rightly does.
pub(super) fn check_content(call: Call<'_>, reply: &Reply) -> Result<(), CloudError> {
    let needs_content = matches!(call.access, Access::Read) && !call.operation.ends_with(POLL);
    match reply.body.trim_ascii() {
        b"" | b"{}" if needs_content => Err(CloudError::new(
            ErrorClass::Transient,
            format!("the reply to {} is empty", call.operation),
        )),
        _ => Ok(()),
    }
}

/// Whether an error code says that there is no room. Azure has many such codes and no list of them.
pub(crate) fn means_over_limit(code: &str) -> bool {
    ["Limit", "Quota", "TooMany"]
        .iter()
        .any(|word| code.contains(word))
}

pub(crate) fn parse<T: DeserializeOwned>(operation: &str, reply: &Reply) -> Result<T, CloudError> {
    let text = decode_text(&reply.body).map_err(|_| {
        let message = format!("the reply to {operation} is not text");
        CloudError::new(ErrorClass::Transient, message)
    })?;
    // Not serde's own message, which may quote a token.
    serde_json::from_str(&text).map_err(|error| {
        let (line, column) = (error.line(), error.column());
        let message = format!(
            "the reply to {operation} is not the expected JSON, at line {line}, column {column}"
        );
        CloudError::new(ErrorClass::Transient, message)
    })
}

/// Reads `null` as if the field were absent.
pub(crate) fn or_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}
