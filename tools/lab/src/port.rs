//! Loopback ports that parallel tests cannot take from each other.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result};
use tokio::net::TcpSocket;

/// A port on 127.0.0.1 that refuses connections until a child listens on it.
///
/// Linux never hands out a port that is bound, yet lets a server bind over a socket that does not
/// listen if both set `SO_REUSEADDR`, as servers do. Other systems don't, so there the port is
/// only known to have been free.
#[derive(Debug)]
pub struct Port {
    address: SocketAddr,
    _held: Option<TcpSocket>,
}

impl Port {
    /// Reserves a free port until this is dropped.
    pub fn reserve() -> Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket
            .bind((Ipv4Addr::LOCALHOST, 0).into())
            .context("cannot bind a port on 127.0.0.1")?;
        socket.set_reuseaddr(true)?;
        Ok(Self {
            address: socket.local_addr()?,
            _held: cfg!(target_os = "linux").then_some(socket),
        })
    }

    /// The port's number.
    pub fn number(&self) -> u16 {
        self.address.port()
    }

    /// The port as a URL with this scheme.
    pub fn url(&self, scheme: &str) -> String {
        format!("{scheme}://{}", self.address)
    }
}
