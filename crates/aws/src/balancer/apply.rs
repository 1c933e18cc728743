//! Sending a write, and what is done when AWS rejects it halfway.

use std::time::Duration;

use kubemoor_model::{CloudError, ErrorClass, Permit};
use tokio::time::Instant;

use super::{AwsBalancers, Write};
use crate::api::Request;

/// How long a replacement that had to be undone is not tried again.
const REJECTION_LIFE: Duration = Duration::from_secs(120);

impl AwsBalancers {
    pub(super) async fn send(&self, write: &Write, permit: &Permit) -> Result<(), CloudError> {
        let rejected = self.cache.edit(&write.balancer, |it| it.rejected.clone());
        if let Some((requests, error, at)) = rejected
            && requests == write.requests
            && at.elapsed() < REJECTION_LIFE
        {
            return Err(error);
        }
        let outcome = self.send_all(write, permit).await;
        (self.cache).edit(&write.balancer, |it| it.record_outcome(write, &outcome));
        outcome
    }

    async fn send_all(&self, write: &Write, permit: &Permit) -> Result<(), CloudError> {
        use ErrorClass::{Denied, Invalid, NotFound};
        for (count, request) in (1..).zip(&write.requests) {
            if let Err(error) = self.send_one(write, request, permit).await {
                let is_rejected = matches!(error.class, Invalid | NotFound | Denied);
                if is_rejected
                    && count == 1
                    && let Some(fewer) = &write.within_room
                {
                    return self.shut_out_first(write, fewer, permit).await;
                }
                if is_rejected && count == write.requests.len() && !write.undo.is_empty() {
                    self.undo(write, &error, permit).await;
                }
                return Err(error);
            }
        }
        Ok(())
    }

    /// A group that is full, whoever filled it, must not keep a Service open.
    async fn shut_out_first(
        &self,
        write: &Write,
        fewer: &Request,
        permit: &Permit,
    ) -> Result<(), CloudError> {
        let [admit, shut_out] = &write.requests[..] else {
            return Ok(());
        };
        self.send_one(write, shut_out, permit).await?;
        let outcome = self.send_one(write, admit, permit).await;
        if outcome
            .as_ref()
            .is_err_and(|it| it.class == ErrorClass::Invalid)
            && fewer != admit
        {
            self.send_one(write, fewer, permit).await?;
        }
        outcome
    }

    async fn send_one(
        &self,
        write: &Write,
        request: &Request,
        permit: &Permit,
    ) -> Result<(), CloudError> {
        let outcome = self.elb.send(&self.ec2, request, permit).await;
        let class = outcome.as_ref().err().map(|error| error.class);
        if matches!(class, None | Some(ErrorClass::OutcomeUnknown)) {
            self.cache.edit(&write.balancer, |cached| {
                cached.record_request(write.revision, class.is_some());
            });
        }
        let Err(mut error) = outcome else {
            return Ok(());
        };
        match error.code.as_str() {
            "DuplicatePolicyName" => return Ok(()),
            _ if error.class == ErrorClass::NotFound && request.action.starts_with("Delete") => {
                return Ok(());
            }
            // A read was behind, or a deleted balancer has not let go yet.
            "DuplicateLoadBalancerName"
            | "DuplicateTargetGroupName"
            | "DuplicateListener"
            | "InvalidPermission.NotFound"
            | "DependencyViolation"
            | "ResourceInUse" => error.class = ErrorClass::Conflict,
            "InvalidTarget" | "InvalidInstance" => {
                self.cache.instances.forget().await;
                error.class = ErrorClass::Conflict;
            }
            _ => {}
        }
        Err(error)
    }

    async fn undo(&self, write: &Write, rejection: &CloudError, permit: &Permit) {
        for request in &write.undo {
            if let Err(error) = self.send_one(write, request, permit).await {
                tracing::warn!(balancer = write.balancer, %error, "cannot undo a rejected change");
                return;
            }
        }
        let rejected = (write.requests.clone(), rejection.clone(), Instant::now());
        (self.cache).edit(&write.balancer, |it| it.rejected = Some(rejected));
    }
}
