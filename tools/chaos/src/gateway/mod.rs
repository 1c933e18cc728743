//! The proxy through which the controllers reach the API server, real or stand-in.
//!
//! It ends TLS, so that it can tell a list from other calls. It passes a client certificate on as
//! the token that it was issued for, so a certificate ends when that token does.

mod authority;

use std::{collections::HashMap, future::pending, pin::pin, sync::Arc};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::{BodyExt, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    Method, Request, Response,
    body::{Bytes, Incoming},
    header::{AUTHORIZATION, HOST, HeaderValue},
    http::request::Parts,
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use kube::Client;
use kubemoor_lab::Port;
use parking_lot::Mutex;
use rcgen::ExtendedKeyUsagePurpose;
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
};
use tokio_rustls::TlsAcceptor;

use self::authority::Authority;
use crate::script::{LISTED, UnansweredList};

/// What a controller shows in order to be let in.
#[derive(Clone, Copy)]
pub(crate) enum Credential {
    Token,
    Certificate,
}

pub(crate) struct Gateway {
    port: Port,
    authority: Authority,
    shared: Arc<Shared>,
    accepting: Mutex<JoinSet<Result<()>>>,
}

struct Shared {
    api_server: Client,
    tls: TlsAcceptor,
    silence: watch::Sender<()>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The `Authorization` header that each client certificate stands for.
    certificates: HashMap<Vec<u8>, HeaderValue>,
    /// The replica to which each `Authorization` header belongs.
    replicas: HashMap<HeaderValue, usize>,
    unanswered: Vec<UnansweredList>,
    blinded: Option<usize>,
}

impl Gateway {
    /// `api_server` must add no credentials of its own. Connections are refused until the start.
    pub(crate) fn new(api_server: Client) -> Result<Self> {
        let authority = Authority::new()?;
        Ok(Self {
            port: Port::reserve()?,
            shared: Arc::new(Shared {
                api_server,
                tls: authority.acceptor()?,
                silence: watch::Sender::new(()),
                state: Mutex::default(),
            }),
            authority,
            accepting: Mutex::default(),
        })
    }

    pub(crate) async fn start(&self) -> Result<()> {
        let listener = TcpListener::bind(("127.0.0.1", self.port.number())).await?;
        let accepting = accept(listener, self.shared.clone());
        self.accepting.lock().spawn(accepting);
        Ok(())
    }

    pub(crate) async fn stop(&self) {
        let mut accepting = std::mem::take(&mut *self.accepting.lock());
        accepting.shutdown().await;
    }

    /// A kubeconfig with which `replica` calls the API server as the holder of `token`.
    pub(crate) fn kubeconfig(
        &self,
        replica: usize,
        token: &str,
        form: Credential,
    ) -> Result<Value> {
        let header = HeaderValue::try_from(format!("Bearer {token}"))?;
        let mut state = self.shared.state.lock();
        state.replicas.insert(header.clone(), replica);
        let user = match form {
            Credential::Token => json!({"token": token}),
            Credential::Certificate => {
                let (certificate, key) =
                    self.authority.issue(ExtendedKeyUsagePurpose::ClientAuth)?;
                state
                    .certificates
                    .insert(certificate.der().to_vec(), header);
                json!({
                    "client-certificate-data": BASE64_STANDARD.encode(certificate.pem()),
                    "client-key-data": BASE64_STANDARD.encode(key.serialize_pem()),
                })
            }
        };
        let cluster = json!({
            "server": self.port.url("https"),
            "certificate-authority-data": BASE64_STANDARD.encode(self.authority.pem()),
        });
        Ok(json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "chaos",
            "contexts": [{"name": "chaos", "context": {"cluster": "chaos", "user": "chaos"}}],
            "clusters": [{"name": "chaos", "cluster": cluster}],
            "users": [{"name": "chaos", "user": user}],
        }))
    }

    /// Whether the API server answers this token with 401.
    pub(crate) async fn is_refused(&self, token: &str) -> Result<bool> {
        let request = Request::get("/api").header(AUTHORIZATION, format!("Bearer {token}"));
        let reply = self
            .shared
            .api_server
            .send(request.body(Vec::new().into())?);
        Ok(reply.await?.status() == 401)
    }

    /// The connections that are open now stay open, and carry nothing more. New ones work.
    pub(crate) fn silence_connections(&self) {
        self.shared.silence.send_replace(());
    }

    /// Leaves the next such list unanswered, whoever asks for it.
    pub(crate) fn leave_unanswered(&self, list: UnansweredList) {
        self.shared.state.lock().unanswered.push(list);
    }

    /// Whether a list that is to go unanswered has yet to be asked for.
    pub(crate) fn awaits_list(&self) -> bool {
        !self.shared.state.lock().unanswered.is_empty()
    }

    /// Answers none of this replica's new lists and watches, until the faults are cleared.
    pub(crate) fn blind(&self, replica: usize) {
        self.shared.state.lock().blinded = Some(replica);
    }

    /// Calls that are already unanswered stay so.
    pub(crate) fn clear_faults(&self) {
        let mut state = self.shared.state.lock();
        state.unanswered.clear();
        state.blinded = None;
    }
}

impl State {
    /// The way in which this call goes unanswered, if it does.
    fn strike(&mut self, call: &Parts) -> Option<UnansweredList> {
        let last = call.uri.path().rsplit('/').next();
        let resource = LISTED.into_iter().find(|name| Some(*name) == last);
        let resource = resource.filter(|_| call.method == Method::GET)?;
        let caller = self.replicas.get(call.headers.get(AUTHORIZATION)?)?;
        if self.blinded == Some(*caller) {
            let head_only = false;
            return Some(UnansweredList {
                resource,
                head_only,
            });
        }
        let mut query = form_urlencoded::parse(call.uri.query().unwrap_or_default().as_bytes());
        if query.any(|(key, _)| key == "watch") {
            return None;
        }
        let at = self
            .unanswered
            .iter()
            .position(|list| list.resource == resource)?;
        Some(self.unanswered.remove(at))
    }
}

async fn accept(listener: TcpListener, shared: Arc<Shared>) -> Result<()> {
    let mut connections = JoinSet::new();
    loop {
        let (stream, _) = listener.accept().await?;
        let (mut silence, shared) = (shared.silence.subscribe(), shared.clone());
        connections.spawn(async move {
            // The conversation owns the socket, so it is kept, and only no longer polled.
            let mut conversation = pin!(converse(stream, shared));
            tokio::select! {
                biased;
                _ = silence.changed() => pending().await,
                ended = &mut conversation => ended,
            }
        });
        while connections.try_join_next().is_some() {}
    }
}

async fn converse(stream: TcpStream, shared: Arc<Shared>) -> Result<()> {
    stream.set_nodelay(true)?;
    let stream = shared.tls.accept(stream).await?;
    let certificate = stream
        .get_ref()
        .1
        .peer_certificates()
        .and_then(<[_]>::first);
    let token = certificate.and_then(|der| shared.state.lock().certificates.get(&**der).cloned());
    let service = service_fn(|request| forward(request, token.clone(), shared.clone()));
    let connection = http1::Builder::new().serve_connection(TokioIo::new(stream), service);
    Ok(connection.await?)
}

/// Passes a call on. An error makes hyper close the connection.
async fn forward(
    request: Request<Incoming>,
    token: Option<HeaderValue>,
    shared: Arc<Shared>,
) -> Result<Response<UnsyncBoxBody<Bytes, kube::Error>>> {
    let (mut head, body) = request.into_parts();
    head.headers.remove(HOST);
    head.headers
        .extend(token.map(|token| (AUTHORIZATION, token)));
    let fault = shared.state.lock().strike(&head);
    if let Some(fault) = fault {
        tracing::info!("{} goes unanswered", head.uri);
        if !fault.head_only {
            pending::<()>().await;
        }
        let nothing = StreamBody::new(futures::stream::pending());
        return Ok(Response::new(nothing.boxed_unsync()));
    }
    let request = Request::from_parts(head, body.collect().await?.to_bytes().into());
    let reply = shared.api_server.send(request).await?;
    Ok(reply.map(BodyExt::boxed_unsync))
}
