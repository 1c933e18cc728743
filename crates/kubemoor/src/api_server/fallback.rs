//! Calls that upstream makes as a ServiceAccount to which Kubernetes gives no role.
//!
//! Some distributions grant the right to that account alone. Upstream's charts and ours grant it
//! to the process's own identity alone. Both must work.

use std::{sync::Arc, time::Duration};

use http::{Request, Response, StatusCode};
use kube::{Client, client::Body};
use parking_lot::Mutex;
use tokio::time::Instant;
use tower::BoxError;

use super::{bounded::Bounded, sender::Sender, service_account::NoToken};

/// How long an account that was refused is not tried, which keeps refusals out of the audit log.
const SKIP_FOR: Duration = Duration::from_secs(600);

struct Fallback {
    account: Sender,
    own: Sender,
    refused_at: Mutex<Option<Instant>>,
}

/// A client that calls as `account`, and as `own` where that is not allowed.
pub(super) fn client(account: Sender, own: Sender) -> Client {
    let fallback = Arc::new(Fallback {
        account,
        own,
        refused_at: Mutex::default(),
    });
    let send = move |request| Arc::clone(&fallback).send(request);
    Client::new(tower::service_fn(send), "default")
}

impl Fallback {
    async fn send(self: Arc<Self>, request: Request<Body>) -> Result<Response<Bounded>, BoxError> {
        let (head, body) = request.into_parts();
        let is_skipped = self
            .refused_at
            .lock()
            .is_some_and(|at| at.elapsed() < SKIP_FOR);
        if let Some(copy) = body.try_clone().filter(|_| !is_skipped) {
            match self
                .account
                .send(Request::from_parts(head.clone(), copy))
                .await
            {
                Ok(reply) if reply.status() == StatusCode::FORBIDDEN => {}
                Err(error) if error.is::<NoToken>() => {}
                outcome => return outcome,
            }
            *self.refused_at.lock() = Some(Instant::now());
        }
        let outcome = self.own.send(Request::from_parts(head, body)).await;
        if outcome
            .as_ref()
            .is_ok_and(|reply| reply.status() == StatusCode::FORBIDDEN)
        {
            // Neither may, so whichever is granted the right must be noticed at once.
            *self.refused_at.lock() = None;
        }
        outcome
    }
}
