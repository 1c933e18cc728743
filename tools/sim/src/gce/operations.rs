//! Operations. A write has no effect until its operation is done, and may fail only then.

use serde_json::{Value, json};
use tokio::time::Instant;

use super::{LINK_BASE, TIMESTAMP, balancers::Edit, errors::error, id_of};
use crate::Response;

pub(super) const SCHEMA: &str =
    "kind,id,name,operationType,targetLink,targetId,status,progress,insertTime,selfLink";

pub(super) enum Work {
    InsertRoute(Value),
    DeleteRoute(String),
    Edit(Edit),
}

impl Work {
    /// Its name in the API's reference.
    pub(super) fn method(&self) -> String {
        match self {
            Self::InsertRoute(_) => "routes.insert".to_owned(),
            Self::DeleteRoute(_) => "routes.delete".to_owned(),
            Self::Edit(edit) => edit.method(),
        }
    }
}

#[derive(Clone)]
pub(super) struct Failure {
    pub(super) status: u16,
    pub(super) code: &'static str,
    pub(super) message: String,
}

impl Failure {
    pub(super) fn new(status: u16, code: &'static str, message: impl Into<String>) -> Self {
        Self {
            status,
            code,
            message: message.into(),
        }
    }

    pub(super) fn missing(path: &str) -> Self {
        Self::new(
            404,
            "RESOURCE_NOT_FOUND",
            format!("The resource '{path}' was not found"),
        )
    }

    pub(super) fn not_ready(path: &str) -> Self {
        let message = format!("The resource '{path}' is not ready");
        Self::new(400, "RESOURCE_NOT_READY", message)
    }

    pub(super) fn exists(path: &str) -> Self {
        Self::new(
            409,
            "RESOURCE_ALREADY_EXISTS",
            format!("The resource '{path}' already exists"),
        )
    }

    pub(super) fn invalid(field: &str) -> Self {
        Self::new(
            400,
            "INVALID_USAGE",
            format!("Invalid value for field 'resource.{field}'."),
        )
    }

    /// The same failure, found before any operation began.
    pub(super) fn refusal(self) -> Response {
        let reason = match self.code {
            "RESOURCE_NOT_FOUND" => "notFound",
            "RESOURCE_ALREADY_EXISTS" => "alreadyExists",
            "RESOURCE_IN_USE_BY_ANOTHER_RESOURCE" => "resourceInUseByAnotherResource",
            "CONDITION_NOT_MET" => "conditionNotMet",
            "MEMBER_ALREADY_EXISTS" => "memberAlreadyExists",
            "FORBIDDEN" => "forbidden",
            "MEMBER_NOT_FOUND" => "memberNotFound",
            "RESOURCE_NOT_READY" => "resourceNotReady",
            "QUOTA_EXCEEDED" => "quotaExceeded",
            "WRONG_SUBNETWORK" => "wrongSubnetwork",
            "INSTANCE_IN_MULTIPLE_LOAD_BALANCED_IGS" => "instanceInMultipleLoadBalancedIgs",
            _ => "invalid",
        };
        error(self.status, reason, &self.message)
    }
}

pub(super) enum Progress {
    Running,
    Done(Result<(), Failure>),
}

pub(super) struct Operation {
    pub(super) kind: &'static str,
    /// From `projects/` on.
    pub(super) target: String,
    pub(super) due: Instant,
    pub(super) progress: Progress,
}

/// The inverse of the name in [`Operation::json`].
pub(super) fn number(name: &str) -> Option<usize> {
    name.strip_prefix("operation-")?.parse().ok()
}

impl Operation {
    /// The project, with the region or zone if the target has one.
    pub(super) fn scope(&self) -> &str {
        self.target.rsplitn(3, '/').last().unwrap_or_default()
    }

    pub(super) fn json(&self, number: usize) -> Value {
        let (scope, name) = (self.scope(), format!("operation-{number}"));
        let mut json = json!({
            "kind": "compute#operation",
            "id": id_of(&name),
            "name": name,
            "operationType": self.kind,
            "targetLink": format!("{LINK_BASE}{}", self.target),
            "targetId": id_of(&self.target),
            "status": "RUNNING",
            "progress": 0,
            "insertTime": TIMESTAMP,
            "selfLink": format!("{LINK_BASE}{scope}/operations/{name}"),
        });
        if let Progress::Done(outcome) = &self.progress {
            json["status"] = "DONE".into();
            json["progress"] = 100.into();
            if let Err(failure) = outcome {
                json["httpErrorStatusCode"] = failure.status.into();
                json["error"] =
                    json!({"errors": [{"code": failure.code, "message": failure.message}]});
            }
        }
        json
    }
}
