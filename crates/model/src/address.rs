//! Node addresses.

use std::{fmt, net::IpAddr, str::FromStr};

use serde::{Deserialize, Serialize};

/// One entry of a Node's `status.addresses`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    /// What sort of address it is.
    #[serde(rename = "type")]
    pub kind: AddressKind,
    /// An IP or a name, spelled as upstream would spell it.
    pub address: String,
}

/// The `type` of an [`Address`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AddressKind {
    /// The machine's host name.
    Hostname,
    /// An IP that the cluster can reach.
    #[serde(rename = "InternalIP")]
    InternalIp,
    /// A public IP.
    #[serde(rename = "ExternalIP")]
    ExternalIp,
    /// A name that resolves to an internal IP.
    #[serde(rename = "InternalDNS")]
    InternalDns,
    /// A name that resolves to a public IP.
    #[serde(rename = "ExternalDNS")]
    ExternalDns,
    /// Someone else's type: the API server accepts any.
    #[serde(untagged)]
    Other(String),
}

impl fmt::Display for AddressKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Address {
    /// An address of the given kind.
    pub fn new(kind: AddressKind, address: impl Into<String>) -> Self {
        Self {
            kind,
            address: address.into(),
        }
    }

    /// The address as an IP, if it is one.
    pub fn ip(&self) -> Option<IpAddr> {
        self.address.parse().ok()
    }

    /// Whether both mean the same, however an IPv6 address is spelled.
    pub fn means(&self, other: &Self) -> bool {
        self.kind == other.kind
            && (self.address == other.address || self.ip().is_some_and(|ip| other.ip() == Some(ip)))
    }
}

/// Whether it is in one of the ranges that clusters use for pods, as the Internet doesn't.
pub(crate) fn is_private(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => {
            let spare = matches!(
                ip.octets(),
                [100, 64..128, ..] | [198, 18..20, ..] | [240..=255, ..]
            );
            ip.is_private() || ip.is_documentation() || spare
        }
        IpAddr::V6(ip) => ip.is_unique_local(),
    }
}

/// An IP version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum IpFamily {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

impl IpFamily {
    /// The family of `ip`.
    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

impl fmt::Display for IpFamily {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::V4 => "ipv4",
            Self::V6 => "ipv6",
        })
    }
}

impl FromStr for IpFamily {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.trim().to_ascii_lowercase().as_str() {
            "ipv4" => Ok(Self::V4),
            "ipv6" => Ok(Self::V6),
            _ => Err(format!("{name:?} is neither ipv4 nor ipv6")),
        }
    }
}

/// Reads a CIDR as the API server does, which takes numbers with leading zeros for decimal.
pub fn parse_cidr(text: &str) -> Option<ipnet::IpNet> {
    let plain = |part: &str| part.parse::<u8>().map_or(part.into(), |n| n.to_string());
    let (address, length) = text.split_once('/')?;
    let parts: Vec<_> = address.split('.').map(plain).collect();
    format!("{}/{}", parts.join("."), plain(length))
        .parse()
        .ok()
}
