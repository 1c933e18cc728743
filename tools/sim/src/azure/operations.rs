//! Writes of whole resources: preconditions, ETags and long-running operations.

use serde_json::{Value, json};
use tokio::time::Instant;

use super::store::Document;
use super::{LOCATION, State, error};
use crate::{Request, Response};

/// A write that was accepted.
pub(super) struct LongOperation {
    id: String,
    children: &'static [&'static str],
    /// `None` once it has ended.
    due: Option<Instant>,
    /// The code with which it fails, if it does.
    failure: Option<String>,
}

impl State {
    pub(super) fn read_json(&self, id: &str) -> Option<Value> {
        serde_json::from_str(&self.store.get(id)?.text).ok()
    }

    /// Stores a resource under a new ETag. Its children, in the properties `children`, share the ETag;
    /// those that are not in force yet share the state too.
    pub(super) fn store_json(
        &mut self,
        id: &str,
        mut resource: Value,
        children: &[&str],
        state: &str,
    ) -> Value {
        self.writes += 1;
        let etag = json!(format!("W/\"{}\"", self.writes));
        resource["id"] = json!(id);
        resource["name"] = json!(id.rsplit('/').next());
        resource["etag"] = etag.clone();
        resource["properties"]["provisioningState"] = json!(state);
        for kind in children {
            for child in resource["properties"][kind]
                .as_array_mut()
                .into_iter()
                .flatten()
            {
                child["id"] = json!(format!(
                    "{id}/{kind}/{}",
                    child["name"].as_str().unwrap_or_default()
                ));
                child["etag"] = etag.clone();
                if child["properties"]["provisioningState"] != "Succeeded" {
                    child["properties"]["provisioningState"] = json!(state);
                }
            }
        }
        self.store.put(Document::new(id, resource.to_string()));
        resource
    }

    pub(super) fn check_preconditions(&self, request: &Request) -> Result<(), Response> {
        let present = self.read_json(&request.path);
        let etag = present
            .as_ref()
            .and_then(|resource| resource["etag"].as_str());
        let mismatch = request
            .header("if-match")
            .is_some_and(|expected| etag.is_none_or(|etag| expected != "*" && expected != etag));
        if mismatch || (request.header("if-none-match") == Some("*") && present.is_some()) {
            return Err(error(
                412,
                "PreconditionFailed",
                "The ETag does not match that of the resource.",
            ));
        }
        if self
            .operations
            .iter()
            .any(|each| each.due.is_some() && each.id.eq_ignore_ascii_case(&request.path))
        {
            let message = "Another operation on this resource is in progress.";
            let cause = json!({"code": "RetryableErrorDueToAnotherOperation", "message": message});
            let error = json!({"code": "RetryableError", "message": message, "details": [cause]});
            return Err(Response::json(429, &json!({"error": error})));
        }
        Ok(())
    }

    /// Accepts a checked write, which takes effect when its operation ends.
    pub(super) fn accept(
        &mut self,
        request: &Request,
        resource: Value,
        children: &'static [&'static str],
    ) -> Response {
        let present = self.store.get(&request.path);
        let (status, id) =
            present.map_or((201, request.path.clone()), |old| (200, old.id.to_string()));
        let stored = self.store_json(&id, resource, children, "Updating");
        let monitor = self.begin(request, id, children);
        Response::json(status, &stored).with_header("azure-asyncoperation", monitor)
    }

    /// Accepts a checked deletion, which takes effect at once.
    pub(super) fn accept_deletion(&mut self, request: &Request) -> Result<Response, Response> {
        if self.store.get(&request.path).is_none() {
            return Ok(Response::empty(204));
        }
        self.check_preconditions(request)?;
        self.store.remove(&request.path);
        let monitor = self.begin(request, request.path.clone(), &[]);
        Ok(Response::empty(202).with_header("azure-asyncoperation", monitor))
    }

    /// Starts an operation, and returns the URL at which it is polled.
    fn begin(
        &mut self,
        request: &Request,
        id: String,
        children: &'static [&'static str],
    ) -> String {
        let monitor = format!(
            "{}/subscriptions/{}/providers/Microsoft.Network/locations/{LOCATION}/operations/{}?{}",
            request.origin,
            self.subscription,
            self.operations.len(),
            request.query
        );
        let due = Some(Instant::now() + self.operation_time);
        self.operations.push(LongOperation {
            id,
            children,
            due,
            failure: self.next_failure.take(),
        });
        monitor
    }

    pub(super) fn finish_operations(&mut self) {
        let mut ended = Vec::new();
        for operation in &mut self.operations {
            if operation
                .due
                .take_if(|due| *due <= Instant::now())
                .is_some()
            {
                let state = if operation.failure.is_some() {
                    "Failed"
                } else {
                    "Succeeded"
                };
                ended.push((operation.id.clone(), operation.children, state));
            }
        }
        for (id, children, state) in ended {
            if let Some(resource) = self.read_json(&id) {
                self.store_json(&id, resource, children, state);
            }
        }
    }

    pub(super) fn poll(&self, name: &str) -> Response {
        let Some(operation) = name
            .parse()
            .ok()
            .and_then(|number: usize| self.operations.get(number))
        else {
            return error(404, "NotFound", "No such operation.");
        };
        let body = match (operation.due, &operation.failure) {
            (Some(_), _) => json!({"status": "InProgress"}),
            (None, None) => json!({"status": "Succeeded"}),
            (None, Some(code)) => {
                json!({"status": "Failed", "error": {"code": code, "message": "The operation failed."}})
            }
        };
        Response::json(200, &body)
    }
}
