//! Who may have which IP.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde_json::{Value, json};

use super::{
    Store,
    admit::{fill, forwards, require},
    path_of, text,
};
use crate::gce::operations::Failure;

/// Clear of the instances' own addresses.
const FIRST_HOST: u32 = 0x8000;
/// After so many writes the choice starts over, and so stays inside a /16.
const ADDRESSES_IN_TURN: u32 = 0x6000;
const PUBLIC: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 0);

/// An external IP can be named only to promote one that a forwarding rule holds.
pub(super) fn reserve(store: &Store, address: &mut Value) -> Result<(), Failure> {
    fill(
        address,
        json!({"addressType": "EXTERNAL", "networkTier": "PREMIUM"}),
    );
    let internal = address["addressType"] == "INTERNAL";
    let subnet = internal.then(|| subnet_of(store, address)).transpose()?;
    let Some(ip) = address["address"].as_str() else {
        address["address"] = unused(store, subnet).into();
        return Ok(());
    };
    match (reservation(store, ip), subnet) {
        (Some(_), Some(_)) => Err(in_use(ip)),
        (Some(_), None) => Err(Failure::invalid("address")),
        (None, Some(subnet)) => require(holds(subnet, ip), "address"),
        (None, None) => {
            let same_tier = |rule: &Value| rule["networkTier"] == address["networkTier"];
            require(store.rules_at(ip).any(same_tier), "address")
        }
    }
}

pub(super) fn assign(store: &Store, rule: &mut Value) -> Result<(), Failure> {
    let internal = rule["loadBalancingScheme"] == "INTERNAL";
    let subnet = internal.then(|| subnet_of(store, rule)).transpose()?;
    let Some(ip) = rule["IPAddress"].as_str() else {
        rule["IPAddress"] = unused(store, subnet).into();
        return Ok(());
    };
    let usable = match subnet {
        Some(subnet) => {
            let is_shared = |address: &Value| address["purpose"] == "SHARED_LOADBALANCER_VIP";
            if store.rules_at(ip).next().is_some() && !reservation(store, ip).is_some_and(is_shared)
            {
                return Err(in_use(ip));
            }
            holds(subnet, ip)
        }
        None => reservation(store, ip).is_some_and(|address| {
            address["addressType"] == "EXTERNAL" && address["networkTier"] == rule["networkTier"]
        }),
    };
    let clashes = |other: &Value| {
        other["IPProtocol"] == rule["IPProtocol"]
            && (1..=u16::MAX).any(|port| forwards(other, port) && forwards(rule, port))
    };
    require(usable && !store.rules_at(ip).any(clashes), "IPAddress")
}

fn in_use(ip: &str) -> Failure {
    let message = format!("IP '{ip}' is already being used by another resource.");
    Failure::new(409, "IP_IN_USE_BY_ANOTHER_RESOURCE", message)
}

/// The range of the subnet that `document` names, or else of its legacy network.
fn subnet_of(store: &Store, document: &Value) -> Result<Ipv4Net, Failure> {
    let range = |link, field| {
        let holder = store.documents.get(path_of(text(document, link)))?;
        text(holder, field).parse().ok()
    };
    let found = range("subnetwork", "ipCidrRange").or_else(|| range("network", "IPv4Range"));
    let message = "Invalid value for field 'resource.subnetwork': ''. Network interface must \
                   specify a subnet if the network resource is in custom subnet mode.";
    found.ok_or_else(|| Failure::new(400, "INVALID_USAGE", message))
}

fn holds(subnet: Ipv4Net, ip: &str) -> bool {
    ip.parse::<Ipv4Addr>().is_ok_and(|ip| subnet.contains(&ip))
}

fn reservation<'a>(store: &'a Store, ip: &str) -> Option<&'a Value> {
    (store.documents.values()).find(|address| address["address"] == ip)
}

fn unused(store: &Store, subnet: Option<Ipv4Net>) -> String {
    let first = subnet.map_or(PUBLIC.to_bits(), |s| s.network().to_bits() + FIRST_HOST);
    let mut all = (first + store.clock % ADDRESSES_IN_TURN + 1..)
        .map(|bits| Ipv4Addr::from_bits(bits).to_string());
    let is_free = |ip: &String| {
        reservation(store, ip)
            .or(store.rules_at(ip).next())
            .is_none()
    };
    all.find(is_free).unwrap_or_default()
}
