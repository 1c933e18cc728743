//! Sends writes, and remembers those that will not succeed and need not.

use std::{
    sync::{Mutex, PoisonError},
    time::Duration,
};

use http::Method as Http;
use kubemoor_model::{CloudError, ErrorClass, Permit};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    GceBalancers, gcloud,
    resource::{Kind, Resource},
    step::{Step, Verb, Write},
};
use crate::api::{Method, is_code, is_forbidden};

const ADD_TO_POOL: Method = Method::new("targetPools.addInstance", "targetpool_add_instances");
const REMOVE_FROM_POOL: Method =
    Method::new("targetPools.removeInstance", "targetpool_remove_instances");
const ADD_TO_GROUP: Method =
    Method::new("instanceGroups.addInstances", "instancegroup_add_instances");
const REMOVE_FROM_GROUP: Method = Method::new(
    "instanceGroups.removeInstances",
    "instancegroup_remove_instances",
);
const MEMBERS_IN_A_CALL: usize = 1000;
/// After this long the write is tried again.
const SKIP_LIFETIME: Duration = Duration::from_secs(3600);

/// Why a Service goes on without a write.
#[derive(Clone, PartialEq)]
pub(super) enum SkippedWrite {
    /// Something else uses this shared resource, so it can't be deleted.
    InUse(Resource),
    /// Only the host project's administrator may do what this command does.
    Manual(String),
    /// GCE would not give it this IP.
    Taken(String),
}

/// By balancer name. After a restart each is learnt again from the refusal.
#[derive(Default)]
pub(super) struct SkippedWrites(Mutex<Vec<(String, Instant, SkippedWrite)>>);

impl SkippedWrites {
    pub(super) fn of(&self, balancer: &str) -> Vec<SkippedWrite> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|(_, since, _)| since.elapsed() < SKIP_LIFETIME);
        let own = all.iter().filter(|(name, ..)| name == balancer);
        own.map(|(.., skip)| skip.clone()).collect()
    }

    fn add(&self, balancer: &str, skip: SkippedWrite) {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|(name, _, known)| name != balancer || *known != skip);
        all.push((balancer.to_owned(), Instant::now(), skip));
    }

    /// The Service itself may have been the user, and this write may have ended that.
    fn forget_uses(&self, balancer: &str) {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|(name, _, skip)| name != balancer || !matches!(skip, SkippedWrite::InUse(_)));
    }
}

/// The last write to a shared resource.
pub(super) struct LastWrite {
    ended: Instant,
    basis: Instant,
}

impl GceBalancers {
    pub(super) async fn apply_step(&self, step: &Step, permit: &Permit) -> Result<(), CloudError> {
        self.frontends.note_write(&step.planner);
        for write in &step.writes {
            let outcome = self.send_in_turn(step, write, permit).await;
            let is_unknown = matches!(&outcome, Err(e) if e.class == ErrorClass::OutcomeUnknown);
            if is_unknown {
                self.operations.forget().await;
            }
            if !write.resource.shared && (outcome.is_ok() || is_unknown) {
                self.skipped.forget_uses(&step.planner);
            }
            if let Err(error) = outcome {
                return Err(self.interpret(step, write, error).await);
            }
        }
        Ok(())
    }

    /// Many Services may plan the same write to what they share. Only the first sends it.
    async fn send_in_turn(
        &self,
        step: &Step,
        write: &Write,
        permit: &Permit,
    ) -> Result<(), CloudError> {
        if !write.resource.shared {
            return self.send(write, permit).await;
        }
        let mut last = self.writers.lock(&write.resource).await;
        let outdates = |last: &LastWrite| last.ended > step.basis && last.basis != step.basis;
        if last.as_ref().is_some_and(outdates) {
            let message = format!(
                "{} was just written for another Service",
                write.resource.name()
            );
            return Err(CloudError::new(ErrorClass::Conflict, message));
        }
        self.send(write, permit).await?;
        *last = Some(LastWrite {
            ended: Instant::now(),
            basis: step.basis,
        });
        Ok(())
    }

    async fn send(&self, write: &Write, permit: &Permit) -> Result<(), CloudError> {
        let (api, resource) = (&self.project.api, &write.resource);
        let (methods, path) = (resource.kind.methods(), &resource.path);
        let is_pool = resource.kind == Kind::TargetPool;
        let (method, action, links) = match &write.verb {
            Verb::Insert(body) => {
                let path = resource.collection_path();
                return api
                    .insert(methods.insert, path, &body.to_json(), permit)
                    .await;
            }
            Verb::Patch(body) => {
                return api
                    .edit(methods.patch, Http::PATCH, path, &body.to_json(), permit)
                    .await;
            }
            Verb::Put(body) => {
                return api
                    .edit(methods.update, Http::PUT, path, &body.to_json(), permit)
                    .await;
            }
            Verb::Delete => return api.delete(methods.delete, path, permit).await,
            Verb::Add(links) if is_pool => (ADD_TO_POOL, "addInstance", links),
            Verb::Add(links) => (ADD_TO_GROUP, "addInstances", links),
            Verb::Remove(links) if is_pool => (REMOVE_FROM_POOL, "removeInstance", links),
            Verb::Remove(links) => (REMOVE_FROM_GROUP, "removeInstances", links),
        };
        let path = format!("{path}/{action}");
        for batch in links.chunks(MEMBERS_IN_A_CALL) {
            let instances: Value = batch.iter().map(|link| json!({"instance": link})).collect();
            let body = json!({"instances": instances});
            api.edit(method, Http::POST, &path, &body, permit).await?;
        }
        Ok(())
    }

    /// Learns from a refusal. One that is no failure becomes a conflict, which has the Service
    /// planned again at once.
    async fn interpret(&self, step: &Step, write: &Write, mut error: CloudError) -> CloudError {
        let resource = &write.resource;
        let is_in_use = is_code(&error.code, "resourceInUseByAnotherResource")
            || (error.class == ErrorClass::Invalid && error.message.contains("being used by"));
        let skip = match (&write.verb, resource.kind) {
            (Verb::Delete, _) if resource.shared && is_in_use => SkippedWrite::InUse(resource.clone()),
            (_, Kind::Firewall) if is_forbidden(&error) && self.networking.host.is_some() => {
                let command = gcloud::command(write);
                tracing::warn!(
                    command,
                    "the host project's administrator must change a firewall"
                );
                SkippedWrite::Manual(command)
            }
            (Verb::Add(_), _) | (Verb::Insert(_), Kind::TargetPool)
                if matches!(error.class, ErrorClass::NotFound | ErrorClass::Invalid) =>
            {
                self.hosts.forget().await;
                return error;
            }
            (Verb::Insert(body), Kind::Address | Kind::ForwardingRule)
                if matches!(error.class, ErrorClass::Conflict | ErrorClass::Invalid)
                    && !is_code(&error.code, "quotaExceeded")
                    && (resource.kind == Kind::Address || error.message.contains("IPAddress")) =>
            {
                let ip = body.text_or("address", body.text("IPAddress"));
                self.skipped
                    .add(&step.planner, SkippedWrite::Taken(ip.to_owned()));
                return error;
            }
            _ => return error,
        };
        self.skipped.add(&step.planner, skip);
        error.class = ErrorClass::Conflict;
        error
    }
}
