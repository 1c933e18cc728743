//! Someone else who works in the same account.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::Result;
use ipnet::Ipv4Net;
use serde_json::Value;

/// A third party that keeps things of its own beside the cluster's, and inside shared resources.
pub trait Neighbour {
    /// Builds its lasting things, among them a second cluster of the cluster's own name, whose
    /// Service is `default/web-0`. Where it keeps others out, it lets in `friends`. Call it once,
    /// before operations are given any time.
    fn settle(&self, friends: Ipv4Net) -> Result<Estate>;

    /// Makes one edit, as its API calls would: it adds, changes or removes something of its own.
    /// The same `choice` in the same state makes the same edit. It never cuts off a Service, opens
    /// one to more sources, or routes part of 10.244.0.0/16 to a machine. Says what it did.
    fn meddle(&self, choice: u64) -> String;

    /// All that the third party owns, as the cloud holds it now, without etags and times. Only
    /// the two methods above may change it.
    fn belongings(&self) -> BTreeMap<String, Value>;

    /// What the cloud holds for Services: resources and entries of shared resources, by name.
    /// With no Service it must be empty, so it leaves out the third party's, what the account
    /// began with, and shared containers that upstream keeps too.
    fn held_for_services(&self) -> Vec<String>;

    /// Ends every token and session that has been issued. Signing in again works.
    fn expire_tokens(&self);
}

/// What a [`Neighbour`] has built to last.
#[derive(Clone, Debug)]
pub struct Estate {
    /// What it lends to the cluster's Services to share: a public IP, or on AWS a security group
    /// that admits TCP from the friends.
    pub lent: Holding,
    /// What it does not lend, though a Service could name it.
    pub kept: Vec<Holding>,
    /// A source in the machines' network that reaches them all, where a rule could deny that.
    pub insider: Option<IpAddr>,
}

/// An address or a security group.
#[derive(Clone, Debug, Default)]
pub struct Holding {
    /// The name or ID by which the cloud knows it. An IP's DNS label, if it has one, is the same.
    pub name: String,
    /// Its IP. A group has none.
    pub address: String,
    /// The TCP port on which it serves the friends alone, if it does.
    pub port: Option<u16>,
}
