//! A TCP proxy that can go silent, as a load balancer or a NAT does when it loses its state.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use anyhow::{Context, Result};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, copy, sink},
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
};

/// Forwards every connection to one server on loopback. It takes `CONNECT` too, as an HTTP proxy
/// does, and then ignores the name that is asked for.
pub struct Proxy {
    address: SocketAddr,
    state: Arc<State>,
    _task: JoinSet<()>,
}

#[derive(Default)]
struct State {
    silence: watch::Sender<()>,
    swallows: AtomicBool,
    tunnels: AtomicUsize,
}

impl Proxy {
    /// Starts a proxy for the server at `url`, such as [`Lab::url`](crate::Lab::url).
    pub async fn start(url: &str) -> Result<Self> {
        let (_, target) = url.split_once("://").context("not a URL")?;
        let target: SocketAddr = target.parse()?;
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (address, state) = (listener.local_addr()?, Arc::<State>::default());
        let (mut task, shared) = (JoinSet::new(), state.clone());
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, target, shared.clone()));
            }
        });
        Ok(Self {
            address,
            state,
            _task: task,
        })
    }

    /// The proxy's own URL, with this scheme.
    pub fn url(&self, scheme: &str) -> String {
        format!("{scheme}://{}", self.address)
    }

    /// Stops forwarding on every open connection, but goes on acknowledging what is sent on them.
    pub fn silence_open_connections(&self) {
        self.state.silence.send_replace(());
    }

    /// Whether new connections are silent from their start.
    pub fn swallow_new_connections(&self, swallows: bool) {
        self.state.swallows.store(swallows, SeqCst);
    }

    /// How many connections began with `CONNECT`.
    pub fn tunnels(&self) -> usize {
        self.state.tunnels.load(SeqCst)
    }
}

async fn relay(client: TcpStream, target: SocketAddr, state: Arc<State>) -> Result<()> {
    let mut silence = state.silence.subscribe();
    client.set_nodelay(true)?;
    let mut client = BufReader::new(client);
    if !state.swallows.load(SeqCst) {
        if client.fill_buf().await?.starts_with(b"CONNECT ") {
            let mut head = Vec::new();
            while !head.ends_with(b"\r\n\r\n") {
                head.push(client.read_u8().await?);
            }
            state.tunnels.fetch_add(1, SeqCst);
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
        }
        let mut server = TcpStream::connect(target).await?;
        server.set_nodelay(true)?;
        tokio::select! {
            biased;
            _ = silence.changed() => {}
            _ = tokio::io::copy_bidirectional(&mut client, &mut server) => return Ok(()),
        }
    }
    copy(&mut client, &mut sink()).await?;
    Ok(())
}
