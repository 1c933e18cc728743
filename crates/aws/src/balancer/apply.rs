//! A step of a plan, and sending it.

use std::time::Duration;

use kubemoor_model::{Change, CloudError, Difference, ErrorClass, Permit, services::Removal};
use tokio::time::Instant;

use super::{AwsBalancers, spec::annotations::Pairs};
use crate::api::Write;

/// How long a replacement that had to be undone is not tried again.
const REJECTION_LIFE: Duration = Duration::from_secs(120);

/// Writes that are sent in order, for one change.
pub(crate) struct Step {
    pub(super) change: Change,
    /// The name of the Service's balancer.
    pub(super) balancer: String,
    /// That of the Service, as planned for.
    pub(super) revision: u64,
    pub(super) writes: Vec<Write>,
    /// Puts back what the step took away, if its last write is rejected.
    pub(super) undo: Vec<Write>,
    pub(super) removals: Vec<Removal>,
    pub(super) sets_user_tags: Option<Pairs>,
}

impl Step {
    pub(super) fn send(&mut self, writes: impl IntoIterator<Item = Write>) -> &mut Self {
        self.writes.extend(writes);
        self
    }

    pub(super) fn showing(
        &mut self,
        differences: impl IntoIterator<Item = Difference>,
    ) -> &mut Self {
        self.change.differences.extend(differences);
        self
    }

    /// Notes that it takes `what` out of the Service's own balancer.
    pub(super) fn removing(&mut self, what: String) -> &mut Self {
        self.removals.push(Removal::Part {
            what,
            mark: self.balancer.clone(),
        });
        self
    }
}

impl AwsBalancers {
    pub(super) async fn send(&self, step: &Step, permit: &Permit) -> Result<(), CloudError> {
        let rejected = self.with_cached(&step.balancer, |cached| cached.rejected.clone());
        if let Some((writes, error, at)) = rejected
            && writes == step.writes
            && at.elapsed() < REJECTION_LIFE
        {
            return Err(error);
        }
        for (position, write) in step.writes.iter().enumerate() {
            if let Err(error) = self.send_one(step, write, permit).await {
                self.recover(step, position, &error, permit).await;
                return Err(error);
            }
        }
        if let Some(tags) = &step.sets_user_tags {
            self.with_cached(&step.balancer, |cached| {
                cached.user_tags = Some(tags.clone())
            });
        }
        Ok(())
    }

    async fn send_one(
        &self,
        step: &Step,
        write: &Write,
        permit: &Permit,
    ) -> Result<(), CloudError> {
        let outcome = self.elb.send(&self.ec2, write, permit).await;
        let class = outcome.as_ref().err().map(|error| error.class);
        if matches!(class, None | Some(ErrorClass::OutcomeUnknown)) {
            self.with_cached(&step.balancer, |cached| {
                cached.record_write(step.revision, class.is_some());
            });
        }
        let Err(mut error) = outcome else {
            return Ok(());
        };
        match error.code.as_str() {
            "DuplicatePolicyName" => return Ok(()),
            _ if error.class == ErrorClass::NotFound && write.action.starts_with("Delete") => {
                return Ok(());
            }
            // A read was behind, or a deleted balancer has not let go yet.
            "DuplicateLoadBalancerName"
            | "DuplicateTargetGroupName"
            | "DuplicateListener"
            | "InvalidPermission.NotFound"
            | "DependencyViolation"
            | "ResourceInUse" => {
                error.class = ErrorClass::Conflict;
            }
            "InvalidTarget" | "InvalidInstance" => {
                self.instance_reads.forget().await;
                error.class = ErrorClass::Conflict;
            }
            _ => {}
        }
        Err(error)
    }

    async fn recover(&self, step: &Step, position: usize, error: &CloudError, permit: &Permit) {
        use ErrorClass::{Denied, Invalid, NotFound};
        let is_last = position + 1 == step.writes.len();
        if step.undo.is_empty() || !is_last || !matches!(error.class, Invalid | NotFound | Denied) {
            return;
        }
        for write in &step.undo {
            if let Err(error) = self.send_one(step, write, permit).await {
                tracing::warn!(balancer = step.balancer, %error, "cannot undo a rejected change");
                return;
            }
        }
        let rejected = (step.writes.clone(), error.clone(), Instant::now());
        self.with_cached(&step.balancer, |cached| cached.rejected = Some(rejected));
    }
}
