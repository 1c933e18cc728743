//! The last stop of every call to the API server.

use std::{sync::Arc, time::Duration};

use http::{Method, Request, Response, StatusCode, header::AUTHORIZATION};
use kube::{Client, client::Body};
use kubemoor_controllers::{Health, describe};
use kubemoor_model::Permit;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};
use tower::BoxError;

use super::{
    bounded::{self, Bounded},
    config, connections,
    credentials::{Credentials, Reason},
    metrics::RequestMetrics,
    rate_limit::RateLimit,
    service_account::ServiceAccount,
    session::Session,
    unanswered::Unanswered,
};

/// The most that a call may take, its body included. Most callers allow less, and a watch's body
/// has its own deadline.
const TIMEOUT: Duration = Duration::from_secs(55);

pub(super) const HEALTH_CHECK: &str = "credentials";
/// Leaves time for a renewal that comes a little late.
const UNAUTHORIZED_FOR: Duration = Duration::from_secs(30);

pub(super) struct Sender {
    credentials: Arc<Credentials>,
    address: String,
    /// The connections, and the session that they were made with.
    pool: Mutex<Option<(Arc<Session>, Client)>>,
    metrics: RequestMetrics,
    pub(super) most_idle: usize,
    /// Set if the sender has the process's own identity.
    pub(super) health: Option<Health>,
    pub(super) rate_limit: Option<Arc<RateLimit>>,
    pub(super) account: Option<ServiceAccount>,
    pub(super) permit: Permit,
    pub(super) unanswered: Unanswered,
}

impl Sender {
    pub(super) fn new(credentials: &Arc<Credentials>, metrics: &RequestMetrics) -> Self {
        Self {
            credentials: credentials.clone(),
            address: config::address(&credentials.session().access.server),
            pool: Mutex::default(),
            metrics: metrics.clone(),
            most_idle: usize::MAX,
            health: None,
            rate_limit: None,
            account: None,
            permit: Permit::unlimited(),
            unanswered: Unanswered::default(),
        }
    }

    pub(super) fn into_client(self) -> Client {
        let sender = Arc::new(self);
        let send = move |request| {
            let sender = Arc::clone(&sender);
            async move { sender.send(request).await }
        };
        Client::new(tower::service_fn(send), "default")
    }

    pub(super) async fn send(
        &self,
        mut request: Request<Body>,
    ) -> Result<Response<Bounded>, BoxError> {
        if let Some(rate_limit) = &self.rate_limit {
            rate_limit.wait().await;
        }
        if let Some(account) = &self.account {
            let bearer = account.bearer().await?;
            request.headers_mut().insert(AUTHORIZATION, bearer);
        }
        let connections = self.connections()?;
        // The caller checked too, but the waits above may have outlasted the Lease.
        let method = request.method().clone();
        let is_write = method != Method::GET;
        if is_write && !self.permit.holds() {
            return Err("not sent, because this process no longer leads".into());
        }

        let is_watch = bounded::is_watch(request.uri());
        let started = Instant::now();
        let reply = async {
            let reply = timeout_at(started + TIMEOUT, connections.send(request)).await;
            let reply = reply.map_err(|_| format!("no answer in {TIMEOUT:?}"))?;
            reply.map_err(|error| describe(&error))
        };
        let reply = if is_write {
            self.unanswered.track(reply).await
        } else {
            reply.await
        };
        let status = reply.as_ref().ok().map(Response::status);
        self.metrics
            .record(&self.address, &method, status, started.elapsed());
        self.take_note(status).await;
        let reply = reply
            .map_err(|cause| format!("cannot reach the API server at {}: {cause}", self.address))?;
        Ok(reply.map(|body| Bounded::new(body, is_watch, started + TIMEOUT)))
    }

    /// Draws the conclusions about our credentials from a reply's status, or from its absence.
    async fn take_note(&self, status: Option<StatusCode>) {
        let is_refused = status == Some(StatusCode::UNAUTHORIZED);
        match (&self.account, status) {
            (_, None) => self.credentials.refresh(Reason::Unreachable),
            (Some(account), _) if is_refused => account.refused().await,
            (Some(account), _) => account.accepted(),
            (None, _) if is_refused => self.credentials.refresh(Reason::Unauthorized),
            (None, _) => {}
        }
        match &self.health {
            Some(health) if is_refused => {
                let cause = "the API server refuses this process's credentials";
                health.fail_after(HEALTH_CHECK, UNAUTHORIZED_FOR, cause);
            }
            Some(health) => health.pass(HEALTH_CHECK),
            None => {}
        }
    }

    /// A connection keeps the certificate that it began with, so new credentials get a new pool.
    fn connections(&self) -> Result<Client, BoxError> {
        self.credentials.refresh(Reason::Routine);
        let (session, mut pool) = (self.credentials.session(), self.pool.lock());
        if let Some((_, client)) = pool.as_ref().filter(|(of, _)| Arc::ptr_eq(of, &session)) {
            return Ok(client.clone());
        }
        let shown = match self.account {
            Some(_) => &session.anonymous,
            None => &session.own,
        };
        let client = connections::open(shown, session.proxy.as_ref(), self.most_idle)?;
        *pool = Some((session, client.clone()));
        Ok(client)
    }
}

#[cfg(test)]
mod tests {
    use prometheus_client::registry::Registry;

    use super::{super::config::Origin, *};

    fn sender(url: &str) -> Sender {
        let folder = kubemoor_lab::Scratch::new().unwrap();
        let text = "{current-context: c, contexts: [{name: c, context: {cluster: k}}], clusters: [{name: k, cluster: {}}]}";
        let file = folder.write("config", text).unwrap();
        let origin = Origin::find(file.to_str().unwrap(), url).unwrap();
        let credentials = Credentials::load(origin, &Health::default()).unwrap();
        Sender::new(
            &credentials,
            &RequestMetrics::register(&mut Registry::default()),
        )
    }

    async fn failure(sender: &Sender, method: &str) -> String {
        let request = Request::builder().method(method).body(Vec::new().into());
        sender
            .send(request.unwrap())
            .await
            .err()
            .unwrap()
            .to_string()
    }

    #[tokio::test]
    async fn without_the_permit_only_reads_leave() {
        let closed = kubemoor_lab::Port::reserve().unwrap();
        let sender = sender(&closed.url("http"));
        sender.permit.revoke();
        for (method, said) in [("GET", "cannot reach"), ("PATCH", "not sent")] {
            let error = failure(&sender, method).await;
            assert!(error.starts_with(said), "{error}");
        }
    }

    #[tokio::test]
    async fn a_call_that_is_never_answered_ends() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let sender = sender(&format!("http://{}", listener.local_addr().unwrap()));
        let hear = async {
            let (connection, _) = listener.accept().await.unwrap();
            connection.peek(&mut [0]).await.unwrap();
            tokio::time::pause();
            connection
        };
        let (error, _connection) = tokio::join!(failure(&sender, "GET"), hear);
        assert!(error.ends_with("no answer in 55s"), "{error}");
    }
}
