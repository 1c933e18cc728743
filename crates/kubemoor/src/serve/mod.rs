//! The HTTPS port: health and metrics.

mod certificate;
mod guard;
mod pages;

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use axum::Router;
use clap::Args;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Semaphore,
};
use tokio_rustls::TlsAcceptor;

pub(crate) use self::pages::{Site, new_registry};
use self::{
    certificate::{Certificate, TlsFlags},
    guard::{Guard, GuardFlags},
};
use crate::api_server::ApiServer;

const MAX_CONNECTIONS: usize = 256;
const MAX_HEADER_BYTES: usize = 64 << 10;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const IDLE_TIMEOUT: Duration = Duration::from_secs(90);

#[derive(Args)]
#[command(next_help_heading = "Health and metrics")]
pub(crate) struct ServingFlags {
    /// The HTTPS port; 0 is off [default: 10258 for the controller, 0 for the agent]
    #[arg(long, value_name = "PORT")]
    secure_port: Option<u16>,

    /// The address to listen on; 0.0.0.0 and :: both mean all, of both families
    #[arg(long, value_name = "IP", default_value = "0.0.0.0")]
    bind_address: IpAddr,

    #[command(flatten)]
    tls: TlsFlags,

    #[command(flatten)]
    guard: GuardFlags,
}

impl ServingFlags {
    /// Opens the port, unless it is off, and serves it until the process ends.
    pub(crate) async fn start(&self, site: Site, api_server: &ApiServer) -> anyhow::Result<()> {
        let port = self.secure_port.unwrap_or(site.default_port);
        if port == 0 {
            return Ok(());
        }
        let address = self.bind_address;
        let certificate = Arc::new(Certificate::new(&self.tls, site.program, address)?);
        let pages = pages::router(site, Guard::new(&self.guard, api_server)?);
        let listeners = listen(address, port)
            .await
            .with_context(|| format!("--secure-port: cannot listen on port {port} of {address}"))?;
        for listener in listeners {
            tokio::spawn(accept(listener, Arc::clone(&certificate), pages.clone()));
        }
        tracing::info!(%address, port, "serving health and metrics over HTTPS");
        Ok(())
    }
}

async fn listen(address: IpAddr, port: u16) -> io::Result<Vec<TcpListener>> {
    if !address.is_unspecified() {
        return Ok(vec![TcpListener::bind((address, port)).await?]);
    }
    // Most hosts give an IPv6 socket both families, and then refuse the second. Some have no IPv6.
    let v6 = TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)).await;
    match (v6, TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await) {
        (Err(_), Err(error)) => Err(error),
        (v6, v4) => Ok(v6.into_iter().chain(v4).collect()),
    }
}

async fn accept(listener: TcpListener, certificate: Arc<Certificate>, pages: Router) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = Arc::clone(&places).acquire_owned().await {
        match listener.accept().await {
            Ok((stream, _)) => {
                let talk = talk(stream, certificate.acceptor(), pages.clone());
                tokio::spawn(async move {
                    if let Err(error) = talk.await {
                        tracing::debug!("a connection to the secure port ended: {error}");
                    }
                    drop(place);
                });
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection on the secure port: {error}");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

async fn talk(stream: TcpStream, tls: TlsAcceptor, pages: Router) -> anyhow::Result<()> {
    stream.set_nodelay(true)?;
    let stream = tokio::time::timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await??;
    http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .max_buf_size(MAX_HEADER_BYTES)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(pages))
        .await?;
    Ok(())
}
