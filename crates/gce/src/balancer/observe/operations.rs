//! Writes that GCE is still carrying out, and whose end nobody has seen.
//!
//! A read may not show such a write yet. A Service could then be let go just before one of its
//! resources appears, or lose its rule just as the reservation of its IP is released.

use std::{collections::HashMap, sync::Arc};

use kubemoor_model::CloudError;
use serde::de::IgnoredAny;
use tokio::sync::{Mutex, OnceCell};

use super::{Names, Resource};
use crate::{
    api::{Compute, Operation, is_forbidden, shows_absence},
    names::last_segment,
};

/// An operation, and whether it has been seen to end.
type PendingOperation = (Operation, OnceCell<()>);

/// By scope, what was under way when it was first needed: the writes of whoever led before.
#[derive(Default)]
pub(in crate::balancer) struct PendingOperations(Mutex<HashMap<String, Arc<[PendingOperation]>>>);

impl PendingOperations {
    /// Waits out those that concern the Service, in the scope of `sample`.
    pub(super) async fn outlast(
        &self,
        api: &Compute,
        names: &Names,
        sample: &Resource,
    ) -> Result<(), CloudError> {
        let scope = sample.scope();
        let mut known = self.0.lock().await;
        let operations = match known.get(scope) {
            Some(operations) => operations.clone(),
            None => {
                let listed = list(api, sample).await?.into_iter();
                let operations = listed.map(|operation| (operation, OnceCell::new()));
                let entry = known.entry(scope.to_owned());
                entry.or_insert(operations.collect()).clone()
            }
        };
        drop(known);
        for (operation, end) in operations.iter() {
            if names.covers(last_segment(&operation.target_link)) {
                end.get_or_try_init(|| api.outlast(scope, operation))
                    .await?;
            }
        }
        Ok(())
    }

    /// For when we have lost track of a write of our own.
    pub(in crate::balancer) async fn forget(&self) {
        self.0.lock().await.clear();
    }
}

/// Upstream never lists operations, so a role may lack that right and must do without.
async fn list(api: &Compute, sample: &Resource) -> Result<Vec<Operation>, CloudError> {
    let scope = sample.scope();
    match api.unfinished(scope).await {
        Err(error) if is_forbidden(&error) => {}
        outcome => return outcome,
    }
    // A refusal of everything may pass, and says nothing about the role.
    let method = sample.kind.methods().get;
    match api.get::<IgnoredAny>(method, &sample.path, "name").await {
        Err(error) if !shows_absence(&error, sample.name()) => return Err(error),
        _ => {}
    }
    match api.unfinished(scope).await {
        Err(error) if is_forbidden(&error) => {
            tracing::warn!(scope, %error, "cannot wait for writes that are still under way");
            Ok(Vec::new())
        }
        outcome => outcome,
    }
}
