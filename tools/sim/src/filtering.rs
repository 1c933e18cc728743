//! Which packets a simulated cloud lets through, in words that fit all of them.

use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;

use ipnet::IpNet;

/// What the firewalls of one account let through.
pub trait Filtering {
    /// For each probe, whether it arrives. Asking many at once reads the rules only once.
    fn arrivals(&self, probes: &[Probe<'_>]) -> Vec<bool>;

    /// Whether TCP from `source` to `port` of a Service's `address` arrives at some backend.
    fn admits(&self, source: Ipv4Addr, address: &str, port: u16) -> bool {
        let packet = Packet::tcp(source, port);
        self.arrivals(&[(packet, Destination::Balancer(address))]) == [true]
    }
}

/// A packet, and where it is sent.
pub type Probe<'a> = (Packet, Destination<'a>);

/// The first packet of a connection or flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Packet {
    /// Its sender. It arrives only at an address of the same family.
    pub source: IpAddr,
    /// Its protocol.
    pub protocol: Protocol,
    /// The port that it is sent to.
    pub port: u16,
}

impl Packet {
    /// One that opens a TCP connection.
    pub fn tcp(source: impl Into<IpAddr>, port: u16) -> Self {
        Self {
            source: source.into(),
            protocol: Protocol::Tcp,
            port,
        }
    }
}

/// A transport protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protocol {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
}

impl Protocol {
    /// Its name in capitals.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
        }
    }

    /// Those that a cloud means by `name`, in any of the clouds' spellings.
    pub(crate) fn meant_by(name: &str) -> &'static [Self] {
        match name.to_lowercase().as_str() {
            "tcp" | "6" | "tls" => &[Self::Tcp],
            "udp" | "17" => &[Self::Udp],
            "*" | "all" | "-1" | "tcp_udp" => &[Self::Tcp, Self::Udp],
            _ => &[],
        }
    }
}

/// Where a packet is sent. Every source is taken to have a way there, so only filters stop it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination<'a> {
    /// An IP or host name of a Service's status. The packet must be forwarded to some backend.
    Balancer(&'a str),
    /// The machines' own addresses, of which it must reach one.
    SomeMachine,
    /// The machines' own addresses, of which it must reach all.
    EveryMachine,
}

impl Destination<'_> {
    /// Sums up what the filters say for each machine.
    pub(crate) fn is_reached(self, mut machines: impl Iterator<Item = bool>) -> bool {
        match self {
            Self::EveryMachine => machines.all(|is_let_in| is_let_in),
            _ => machines.any(|is_let_in| is_let_in),
        }
    }
}

/// The protocols and ports that a rule is for.
pub(crate) struct Ports {
    pub(crate) protocols: &'static [Protocol],
    pub(crate) runs: Vec<RangeInclusive<u16>>,
}

impl Ports {
    pub(crate) const ALL: RangeInclusive<u16> = 0..=u16::MAX;

    pub(crate) fn cover(&self, packet: Packet) -> bool {
        self.runs.iter().any(|run| run.contains(&packet.port))
            && self.protocols.contains(&packet.protocol)
    }
}

/// A CIDR, or an address that stands for itself.
pub(crate) fn range(text: &str) -> Option<IpNet> {
    let single = || text.parse::<IpAddr>().map(IpNet::from);
    text.parse().or_else(|_| single()).ok()
}
