//! The API server's address.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

pub(crate) const KUBEADM_PORT: u16 = 6443;

/// A host and a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub(crate) host: String,
    pub(crate) port: u16,
}

impl Endpoint {
    pub(crate) fn parse(text: &str, default_port: u16) -> Result<Self, &'static str> {
        match Self::split(text, default_port)? {
            Self { port: 0, .. } => Err("expected a port from 1 to 65535"),
            endpoint => Ok(endpoint),
        }
    }

    fn split(text: &str, default_port: u16) -> Result<Self, &'static str> {
        const EXPECTED: &str = "expected HOST or HOST:PORT";
        if let Ok(address) = text.parse::<SocketAddr>() {
            let (host, port) = (address.ip().to_string(), address.port());
            return Ok(Self { host, port });
        }
        if let Ok(ip) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
            let (host, port) = (ip.to_string(), default_port);
            return Ok(Self { host, port });
        }
        let (host, port) = match text.split_once(':') {
            Some((host, port)) => (host, port.parse().map_err(|_| EXPECTED)?),
            None => (text, default_port),
        };
        let in_name = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '.');
        if host.is_empty() || !host.chars().all(in_name) {
            return Err(EXPECTED);
        }
        let host = host.to_owned();
        Ok(Self { host, port })
    }
}

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bare = text.strip_prefix("https://").unwrap_or(text);
        Self::parse(bare.trim_end_matches('/'), 443)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_names_and_addresses_of_both_families() {
        for (text, shown) in [
            ("api.example", "api.example:443"),
            ("https://10.0.0.1:6443/", "10.0.0.1:6443"),
            ("fd00::1", "[fd00::1]:443"),
            ("[fd00::1]:6443", "[fd00::1]:6443"),
        ] {
            assert_eq!(text.parse::<Endpoint>().unwrap().to_string(), shown);
        }
        for text in ["", "http://a", "a:port", "a b", "user:word@a"] {
            assert!(text.parse::<Endpoint>().is_err(), "{text}");
        }
    }
}
