//! Who may connect, as rules of the security group.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use kubemoor_model::{IpFamily, services::Protocol};
use serde_json::{Value, json};

use super::{Annotations, fault, keys};
use crate::balancer::{names, settings::Side};

const INTERNET: &str = "Internet";
const RANGE: &str = "a CIDR without host bits";

#[derive(Default)]
pub(crate) struct Access {
    tags: Vec<String>,
    /// Merged where they nest or adjoin.
    ranges: Vec<IpNet>,
    denies_others: bool,
    /// The ports at the rules' destination, by protocol, sorted as text.
    ports: BTreeMap<Protocol, BTreeSet<String>>,
}

/// A protocol as security rules spell it.
pub(crate) fn transport(protocol: Protocol) -> &'static str {
    match protocol {
        Protocol::Tcp => "Tcp",
        Protocol::Udp => "Udp",
        Protocol::Sctp => "*",
    }
}

impl Access {
    pub(super) fn read(annotations: Annotations, side: Side) -> Result<Self, String> {
        let ranges = ranges(annotations)?;
        if annotations.flag(keys::NO_SECURITY_RULE) {
            return Ok(Self::default());
        }
        let mut tags = Vec::new();
        if let Some(list) = annotations.raw(keys::SERVICE_TAGS) {
            tags.extend(list.split(',').map(|tag| tag.trim().to_owned()));
            if tags.iter().any(String::is_empty) {
                return Err(fault(
                    keys::SERVICE_TAGS,
                    list,
                    "service tags, none of them empty",
                ));
            }
        }
        if tags.is_empty() && ranges.is_empty() && side == Side::Public {
            tags.push(INTERNET.to_owned());
        }
        let mut ports = BTreeMap::<_, BTreeSet<_>>::new();
        for port in &annotations.0.ports {
            let number = match annotations.flag(keys::NO_FLOATING_IP) {
                true => port.node_port,
                false => Some(port.port),
            };
            if let Some(number) = number {
                ports
                    .entry(port.protocol)
                    .or_default()
                    .insert(number.to_string());
            }
        }
        Ok(Self {
            tags,
            denies_others: annotations.flag(keys::DENY_OTHERS) && !ranges.is_empty(),
            ranges: IpNet::aggregate(&ranges),
            ports,
        })
    }

    /// The tags and ranges that may connect. Empty means anyone.
    pub(crate) fn sources(&self) -> Vec<String> {
        let tags = self
            .tags
            .iter()
            .filter(|_| self.tags != [INTERNET] || !self.ranges.is_empty());
        tags.cloned()
            .chain(self.ranges.iter().map(IpNet::to_string))
            .collect()
    }

    /// The name and properties, but for priority and destinations, of each rule in one family.
    pub(crate) fn rules(&self, family: IpFamily) -> Vec<(String, Value)> {
        let ranges = self
            .ranges
            .iter()
            .filter(|range| IpFamily::of(range.addr()) == family);
        let mut ranges: Vec<_> = ranges.map(IpNet::to_string).collect();
        ranges.sort();
        let mut source_lists: Vec<_> = self.tags.iter().map(|tag| vec![tag.clone()]).collect();
        source_lists.extend((!ranges.is_empty()).then_some(ranges));
        let mut rules = Vec::new();
        for (protocol, ports) in &self.ports {
            let (protocol, ports) = (transport(*protocol), Vec::from_iter(ports.iter().cloned()));
            for sources in &source_lists {
                let mut rule = json!({"access": "Allow", "direction": "Inbound", "protocol": protocol, "sourcePortRange": "*", "destinationPortRanges": ports});
                match &sources[..] {
                    [only] => rule["sourceAddressPrefix"] = json!(only),
                    several => rule["sourceAddressPrefixes"] = json!(several),
                }
                rules.push((names::allow_rule(family, protocol, sources, &ports), rule));
            }
        }
        if self.denies_others {
            let rule = json!({"access": "Deny", "direction": "Inbound", "protocol": "*", "sourceAddressPrefix": "*", "sourcePortRange": "*", "destinationPortRange": "*"});
            rules.push((names::deny_rule(family), rule));
        }
        rules
    }
}

/// One bad range is an error: leaving it out could open the Service to everybody.
fn ranges(annotations: Annotations) -> Result<Vec<IpNet>, String> {
    let parse = |text: &str| {
        text.trim()
            .parse()
            .ok()
            .filter(|range: &IpNet| *range == range.trunc())
    };
    let in_spec = &annotations.0.source_ranges;
    let mut ranges = Vec::new();
    for text in in_spec {
        ranges.push(parse(text).ok_or_else(|| {
            format!("spec.loadBalancerSourceRanges has {text:?}; expected {RANGE}")
        })?);
    }
    for key in keys::RANGES {
        for text in annotations
            .raw(key)
            .into_iter()
            .flat_map(|list| list.split(','))
        {
            if !in_spec.is_empty() {
                return Err(format!(
                    "{}{key} and spec.loadBalancerSourceRanges are both set; use one",
                    keys::PREFIX
                ));
            }
            ranges.push(parse(text).ok_or_else(|| fault(key, text, RANGE))?);
        }
    }
    Ok(ranges)
}
