//! Sends writes, in turn where they are shared.

use http::Method as Http;
use kubemoor_model::{CloudError, ErrorClass, Permit};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    GceBalancers,
    cache::SkippedWrite,
    resource::Kind,
    write::{Call, Verb, Write},
};
use crate::api::Method;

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

impl GceBalancers {
    pub(super) async fn send_all(&self, write: &Write, permit: &Permit) -> Result<(), CloudError> {
        let _remake = write.remakes_rule().then(|| self.cache.remakes.begin());
        for call in &write.calls {
            // A rule that is made again leaves its place in the quota free for a moment.
            if call.resource.kind == Kind::ForwardingRule
                && !write.remakes_rule()
                && matches!(call.verb, Verb::Insert(_))
                && (self.cache.skipped.of(&write.owner())).contains(&SkippedWrite::RuleOverQuota)
            {
                self.cache.remakes.outlast().await;
            }
            let outcome = self.send_in_turn(write, call, permit).await;
            let is_unknown = matches!(&outcome, Err(e) if e.class == ErrorClass::OutcomeUnknown);
            if is_unknown {
                self.cache.operations.forget().await;
            }
            if !call.resource.shared && (outcome.is_ok() || is_unknown) {
                self.cache.skipped.forget_uses(&write.owner());
            }
            if let Err(error) = outcome {
                return Err(self.interpret(write, call, error).await);
            }
        }
        Ok(())
    }

    /// Many Services may plan the same write to what they share. Only the first sends it.
    async fn send_in_turn(
        &self,
        write: &Write,
        call: &Call,
        permit: &Permit,
    ) -> Result<(), CloudError> {
        if !call.resource.shared {
            return self.send_noted(call, permit).await;
        }
        let shared = self.cache.shared(&call.resource);
        let mut last = shared.last_write.lock().await;
        if last.is_some_and(|(basis, ended)| ended > write.basis && basis != write.basis) {
            let message = format!(
                "{} was just written for another Service",
                call.resource.name()
            );
            return Err(CloudError::new(ErrorClass::Conflict, message));
        }
        self.send_noted(call, permit).await?;
        *last = Some((write.basis, Instant::now()));
        Ok(())
    }

    async fn send_noted(&self, call: &Call, permit: &Permit) -> Result<(), CloudError> {
        let outcome = self.send(call, permit).await;
        self.cache.recent_writes.note(call, &outcome);
        outcome
    }

    async fn send(&self, call: &Call, permit: &Permit) -> Result<(), CloudError> {
        let (api, resource) = (&self.project.api, &call.resource);
        let (methods, path) = (resource.kind.methods(), &resource.path);
        let is_pool = resource.kind == Kind::TargetPool;
        let (method, action, links) = match &call.verb {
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
}
