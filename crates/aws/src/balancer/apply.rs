//! Sending a write, and what is done when AWS rejects it halfway.

use std::time::Duration;

use kubemoor_model::{CloudError, ErrorClass, Permit};
use tokio::time::Instant;

use super::{AwsBalancers, Write, cache::Rejection};
use crate::api::Request;

/// The pauses before a replacement that had to be undone is tried again. After the last, it is not.
const REJECTION_PAUSES: [Duration; 3] = [
    Duration::from_secs(120),
    Duration::from_secs(600),
    Duration::from_secs(3600),
];

impl AwsBalancers {
    pub(super) async fn send(&self, write: &Write, permit: &Permit) -> Result<(), CloudError> {
        if let Some(rejection) = self
            .cache
            .edit(&write.balancer, |it| it.rejection_of(write))
        {
            let pause = REJECTION_PAUSES.get(rejection.retries);
            let is_due = pause.is_some_and(|pause| rejection.at.elapsed() >= *pause);
            let Some(last) = write.requests.last().filter(|_| is_due) else {
                return Err(rejection.error);
            };
            // Sent alone, it costs no traffic, and may show that the cause is still there.
            match self.send_one(write, last, permit).await {
                Err(error) if error.code != rejection.error.code => {}
                outcome => return outcome,
            }
        }
        let outcome = self.send_all(write, permit).await;
        (self.cache).edit(&write.balancer, |it| it.record_outcome(write, &outcome));
        outcome
    }

    async fn send_all(&self, write: &Write, permit: &Permit) -> Result<(), CloudError> {
        use ErrorClass::{Denied, Invalid, NotFound};
        for (count, request) in (1..).zip(&write.requests) {
            if let Err(error) = self.send_one(write, request, permit).await {
                if error.code == "RulesPerSecurityGroupLimitExceeded"
                    && let Some(revocation) = &write.make_room
                {
                    self.send_one(write, revocation, permit).await?;
                    let group = revocation.value("GroupId");
                    tracing::info!(
                        balancer = write.balancer,
                        group,
                        "the group was full, so the old rules went first"
                    );
                    return self.send_one(write, request, permit).await;
                }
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
        self.cache.edit(&write.balancer, |cached| {
            (cached.history).record_write(request, write.touches, &outcome);
            if matches!(class, None | Some(ErrorClass::OutcomeUnknown)) {
                cached.record_request(write.revision, class.is_some());
            }
        });
        let mut error = match outcome {
            Ok(created) => {
                (self.cache.group_writes.lock()).record(&write.balancer, request, created);
                return Ok(());
            }
            Err(error) => error,
        };
        match error.code.as_str() {
            "DuplicatePolicyName" => return Ok(()),
            _ if error.class == ErrorClass::NotFound && request.action.starts_with("Delete") => {
                (self.cache.group_writes.lock()).record(&write.balancer, request, None);
                return Ok(());
            }
            "InvalidTarget" | "InvalidInstance" => self.cache.instances.forget().await,
            "InvalidGroup.NotFound" | "InvalidSecurityGroup" if write.is_ahead_of_listing => {
                error.class = ErrorClass::Busy;
            }
            "TooManyTargets" if write.awaits_room => error.class = ErrorClass::Busy,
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
        self.cache.edit(&write.balancer, |cached| {
            cached.rejected = Some(Rejection {
                revision: write.revision,
                requests: write.requests.clone(),
                error: rejection.clone(),
                at: Instant::now(),
                retries: cached.rejection_of(write).map_or(0, |it| it.retries + 1),
            });
        });
    }
}
