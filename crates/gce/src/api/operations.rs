//! Writes. Each answers with an operation, and only the finished operation tells the outcome.

use std::time::Duration;

use kubemoor_model::{CloudError, ErrorClass, Permit};
use kubemoor_transport::Access;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, sleep_until};
use uuid::Uuid;

use super::{Compute, Method, Outgoing, errors::failure, shows_absence};
use crate::names::last_segment;

const LIST: Method = Method::new("operations.list", "operations_list");
const WAIT: Method = Method::new("operations.wait", "operations_wait");
/// The server holds a wait for up to two minutes, which looks the same as a dead connection. So a
/// wait is given up sooner, and sent again.
const WAIT_TIMEOUT: Duration = Duration::from_secs(45);
/// The server may also answer at once.
const WAIT_SPACING: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(600);
/// How often a write that got no answer is sent again.
const RESENDS: usize = 2;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Operation {
    name: String,
    pub(crate) target_link: String,
    status: String,
    error: Problems,
    http_error_status_code: Option<u16>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Problems {
    errors: Vec<Problem>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Problem {
    code: String,
    message: String,
}

impl Compute {
    /// Creates a resource in the collection at `path`, and waits until it is there.
    pub(crate) async fn insert(
        &self,
        method: Method,
        path: &str,
        resource: &Value,
        permit: &Permit,
    ) -> Result<(), CloudError> {
        self.edit(method, http::Method::POST, path, resource, permit)
            .await
    }

    /// Sends `body` to `path`, and waits until it has taken effect.
    pub(crate) async fn edit(
        &self,
        method: Method,
        verb: http::Method,
        path: &str,
        body: &Value,
        permit: &Permit,
    ) -> Result<(), CloudError> {
        let mut outgoing = Outgoing::read(method, path);
        (outgoing.verb, outgoing.body) = (verb, Some(body));
        self.write(outgoing, permit).await
    }

    /// Deletes the resource at `path` if it exists, and waits until it is gone.
    pub(crate) async fn delete(
        &self,
        method: Method,
        path: &str,
        permit: &Permit,
    ) -> Result<(), CloudError> {
        let mut outgoing = Outgoing::read(method, path);
        outgoing.verb = http::Method::DELETE;
        match self.write(outgoing, permit).await {
            Err(error) if shows_absence(&error, last_segment(path)) => Ok(()),
            outcome => outcome,
        }
    }

    /// The operations that are not done in `scope`: a project's `global`, or a region or zone.
    pub(crate) async fn unfinished(&self, scope: &str) -> Result<Vec<Operation>, CloudError> {
        let (path, fields) = (format!("{scope}/operations"), "name,targetLink");
        self.list(LIST, &path, Some("status ne DONE"), fields).await
    }

    /// Waits until one of those is over, however it ends.
    pub(crate) async fn outlast(
        &self,
        scope: &str,
        operation: &Operation,
    ) -> Result<(), CloudError> {
        let running = Operation {
            name: operation.name.clone(),
            ..Operation::default()
        };
        match self.finished(running, scope).await {
            Err(error) if !shows_absence(&error, &operation.name) => Err(error),
            _ => Ok(()),
        }
    }

    async fn write(&self, outgoing: Outgoing<'_>, permit: &Permit) -> Result<(), CloudError> {
        // The ID makes every try the same write, so any may be repeated.
        let request_id = Uuid::new_v4().to_string();
        let outgoing = Outgoing {
            query: vec![("requestId", &request_id)],
            access: Access::Write(permit),
            ..outgoing
        };
        let started = self.start(&outgoing).await?;
        let method = outgoing.method;
        let done = self.finished(started, outgoing.path).await.map_err(|why| {
            let message = format!("{} began, but how it ended is unknown: {why}", method.name);
            CloudError::new(ErrorClass::OutcomeUnknown, message)
        })?;
        let status = done.http_error_status_code.filter(|status| *status >= 300);
        match (done.error.errors.first(), status) {
            (None, None) => Ok(()),
            (None, Some(status)) => Err(failure(method, status, "", "")),
            (Some(Problem { code, message }), _) => {
                Err(failure(method, status.unwrap_or(400), code, message))
            }
        }
    }

    /// Once a later try is answered, one that is still on its way can do nothing more.
    async fn start(&self, outgoing: &Outgoing<'_>) -> Result<Operation, CloudError> {
        let mut resends = 0;
        loop {
            match self.send(outgoing).await {
                Err(e) if e.class == ErrorClass::OutcomeUnknown && resends < RESENDS => {
                    resends += 1
                }
                Err(error) if resends > 0 || error.class == ErrorClass::Transient => {
                    let class = ErrorClass::OutcomeUnknown;
                    return Err(CloudError { class, ..error });
                }
                outcome => return outcome,
            }
        }
    }

    /// Waits for an operation on the resource at `target`, through failures that may pass.
    async fn finished(
        &self,
        mut operation: Operation,
        target: &str,
    ) -> Result<Operation, CloudError> {
        let give_up = |why: &str| CloudError::new(ErrorClass::Transient, why);
        let path = wait_path(target, &operation.name);
        let deadline = Instant::now() + PATIENCE;
        let mut next_wait = Instant::now();
        while operation.status != "DONE" {
            let path = path
                .as_deref()
                .ok_or_else(|| give_up("the reply names no operation"))?;
            if Instant::now() > deadline {
                let (name, seconds) = (&operation.name, PATIENCE.as_secs());
                return Err(give_up(&format!("{name} is not done after {seconds} s")));
            }
            sleep_until(next_wait).await;
            next_wait = Instant::now() + WAIT_SPACING;
            let mut outgoing = Outgoing::read(WAIT, path);
            (outgoing.verb, outgoing.timeout) = (http::Method::POST, WAIT_TIMEOUT);
            match self.send(&outgoing).await {
                Ok(newer) => operation = newer,
                Err(e) if matches!(e.class, ErrorClass::Transient | ErrorClass::Throttled) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(operation)
    }
}

/// An operation lives in its target's scope. Its own link is not followed: that names Google's
/// public host, whichever endpoint was called.
fn wait_path(target: &str, operation: &str) -> Option<String> {
    let scope = match target.split('/').collect::<Vec<_>>()[..] {
        ["projects", project, "global", ..] => format!("{project}/global"),
        ["projects", project, kind, place, ..] => format!("{project}/{kind}/{place}"),
        _ => return None,
    };
    let fits = |c: char| c.is_ascii_alphanumeric() || c == '-';
    (!operation.is_empty() && operation.chars().all(fits))
        .then(|| format!("projects/{scope}/operations/{operation}/wait"))
}
