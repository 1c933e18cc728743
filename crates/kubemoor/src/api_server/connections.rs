//! A pool of connections to the API server.

use std::time::Duration;

use http::Uri;
use hyper::rt::{Read, Write};
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::{
    client::{
        legacy::{
            self,
            connect::{Connection, HttpConnector, proxy::Tunnel},
        },
        proxy::matcher::Matcher,
    },
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client,
    client::{Body, ConfigExt},
};
use tower::{BoxError, Service, ServiceBuilder, ServiceExt};
use url::Url;

use super::session::Presentation;

/// Short, so that an address that drops packets is soon named in the log.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// No longer than any call's deadline but the Lease's, so that the retry of a call that met a
/// dead connection finds none of that age in the pool.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// Keeps the state of NATs and load balancers alive.
const KEEPALIVE: Duration = Duration::from_secs(15);

/// A client that keeps up to `most_idle` connections for reuse.
///
/// Without `TCP_NODELAY` the first request on each connection waits 40 ms for the server's delayed
/// acknowledgement of the TLS handshake, which is longer than all the rest of the agent's start.
pub(super) fn open(
    shown: &Presentation,
    proxy: Option<&Url>,
    most_idle: usize,
) -> Result<Client, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_keepalive_interval(Some(KEEPALIVE));
    tcp.set_keepalive_retries(Some(3));
    let Some(proxy) = proxy else {
        return pool(tcp, shown, most_idle);
    };
    // The matcher splits the user and password from the proxy's address.
    let matcher = Matcher::builder().all(proxy.to_string()).build();
    let proxy = matcher
        .intercept(&shown.config.cluster_url)
        .ok_or("the proxy's URL cannot be used")?;
    let tls = HttpsConnectorBuilder::new().with_tls_config(shown.tls.clone());
    let to_proxy = tls.https_or_http().enable_http1().wrap_connector(tcp);
    let mut tunnel = Tunnel::new(proxy.uri().clone(), to_proxy);
    if let Some(password) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(password.clone());
    }
    pool(tunnel, shown, most_idle)
}

fn pool<C>(connector: C, shown: &Presentation, most_idle: usize) -> Result<Client, BoxError>
where
    C: Service<Uri> + Clone + Send + Sync + 'static,
    C::Response: Connection + Read + Write + Send + Unpin,
    C::Future: Send,
    C::Error: Into<BoxError>,
{
    let Presentation { config, tls } = shown;
    let mut tls = HttpsConnectorBuilder::new()
        .with_tls_config(tls.clone())
        .https_or_http();
    if let Some(name) = config.tls_server_name.clone() {
        let name = name
            .try_into()
            .map_err(|_| "tls-server-name is not a host name")?;
        tls = tls.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    let tls = tls.enable_http1().wrap_connector(connector);
    let connect = tower::service_fn(move |server: Uri| {
        let connecting = tokio::time::timeout(CONNECT_TIMEOUT, tls.clone().oneshot(server));
        Box::pin(async move { connecting.await.map_err(|_| BoxError::from("timed out"))? })
    });
    let pool = legacy::Builder::new(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_TIMEOUT)
        .pool_max_idle_per_host(most_idle)
        .build::<_, Body>(connect);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(pool);
    Ok(Client::new(service, &config.default_namespace))
}
