//! Security rules. Most of their fields have one form for one value and another for several.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    ops::{Add, RangeInclusive, Sub},
};

use kubemoor_model::{
    Difference, IpFamily,
    services::{Scheme, Source, Sources},
};
use serde_json::{Value, json};

use super::{Json, SECURITY_RULES, canonical};
use crate::balancer::names::SECURITY_RULE_PREFIX;

pub(crate) const INTERNET: &str = "Internet";
pub(crate) const VIRTUAL_NETWORK: &str = "VirtualNetwork";
/// Stands for the addresses of all Nodes, where a place is either that or one address.
pub(crate) const NODES: &str = "";
pub(crate) const RULE_LIMIT: usize = 1000;
const ADDRESS_LIMIT: usize = 4000;
const DESTINATIONS: [&str; 2] = ["destinationAddressPrefix", "destinationAddressPrefixes"];
const SOURCES: [&str; 2] = ["sourceAddressPrefix", "sourceAddressPrefixes"];
const PORTS: [&str; 2] = ["destinationPortRange", "destinationPortRanges"];

pub(crate) struct SecurityRule<'a> {
    pub(crate) document: &'a Value,
    pub(crate) name: &'a str,
    pub(crate) priority: u64,
    pub(crate) allows: bool,
    /// A controller made it, of this cluster or of another.
    pub(crate) is_managed: bool,
    pub(crate) destinations: BTreeSet<String>,
    /// The destinations that are more than one address.
    networks: Vec<Source>,
    protocol: &'static str,
    is_inbound: bool,
    /// The ports that it lists one by one.
    ports: BTreeSet<u64>,
    spans: Vec<RangeInclusive<u64>>,
}

impl<'a> SecurityRule<'a> {
    pub(crate) fn all(group: Option<&'a Value>) -> Vec<Self> {
        let rules = group.map(|group| group.property(SECURITY_RULES).items());
        rules.unwrap_or_default().iter().map(Self::new).collect()
    }

    pub(crate) fn new(document: &'a Value) -> Self {
        let priority = document.property("priority").as_u64().unwrap_or_default();
        let destinations = values(&document["properties"], DESTINATIONS);
        let networks = (destinations.iter()).filter(|it| it.parse::<IpAddr>().is_err());
        let (name, ports) = (document.name(), values(&document["properties"], PORTS));
        let span = |text: &String| match text.split_once('-') {
            Some((first, last)) => Some(first.parse().ok()?..=last.parse().ok()?),
            None => (text == "*").then_some(0..=u64::MAX),
        };
        Self {
            document,
            name,
            priority,
            allows: document.property("access").is("Allow"),
            is_managed: name.starts_with(SECURITY_RULE_PREFIX) && (500..=4096).contains(&priority),
            networks: networks.map(|it| Source::from(it.as_str())).collect(),
            destinations,
            protocol: transport(document.property("protocol").text()),
            is_inbound: document.property("direction").is("Inbound"),
            ports: ports.iter().filter_map(|it| it.parse().ok()).collect(),
            spans: ports.iter().filter_map(span).collect(),
        }
    }

    /// Its sources as they are spelled, in order.
    pub(crate) fn source_texts(&self) -> Vec<String> {
        Vec::from_iter(values(&self.document["properties"], SOURCES))
    }

    pub(crate) fn sources(&self) -> impl Iterator<Item = Source> + use<> {
        self.source_texts().into_iter().map(|text| source(&text))
    }

    /// The service tag that is its source, unless every cloud has that tag.
    pub(crate) fn service_tag(&self) -> Option<&'a str> {
        let text = self.document.property(SOURCES[0]).as_str()?;
        (matches!(source(text), Source::Tag(_)) && ![VIRTUAL_NETWORK, ""].contains(&text))
            .then_some(text)
    }

    pub(crate) fn has_all_ports(&self) -> bool {
        self.spans.iter().any(|span| span.contains(&0))
    }

    /// Whether it lists any of `ports`, in the way that a controller would.
    pub(crate) fn meets(&self, ports: &Ports) -> bool {
        ports.iter().any(|&(protocol, port)| {
            (self.protocol == protocol && self.ports.contains(&port))
                || port == 0
                || self.has_all_ports()
        })
    }

    /// Whether it decides on packets to a port. For all ports, a deny rule must cover every one.
    pub(crate) fn applies_to(&self, (protocol, port): (&str, u64)) -> bool {
        let has_port = self.ports.contains(&port) || self.spans.iter().any(|it| it.contains(&port));
        ([protocol, "*"].contains(&self.protocol) || protocol == "*")
            && (has_port || (port == 0 && self.allows))
            && self.is_inbound
    }

    pub(crate) fn applies_to_any(&self, ports: &Ports) -> bool {
        ports.iter().any(|port| self.applies_to(*port))
    }

    /// Whether it applies to the protocol and port that `forwarding` sends to.
    pub(crate) fn carries(&self, forwarding: &Forwarding) -> bool {
        self.applies_to((forwarding.protocol, forwarding.port))
    }

    pub(crate) fn reaches(&self, address: &str) -> bool {
        let covers = |network: &Source| match (network, address.parse::<IpAddr>()) {
            (Source::Range(range), Ok(ip)) => range.contains(&ip),
            (Source::Tag(tag), Ok(IpAddr::V4(ip))) => tag == VIRTUAL_NETWORK && ip.is_private(),
            (network, _) => *network == Source::Anyone,
        };
        self.destinations.contains(address) || self.networks.iter().any(covers)
    }
}

/// Security rules by their destinations, since each Service may have rules of its own.
pub(crate) struct RuleIndex<'a> {
    all: &'a [SecurityRule<'a>],
    /// The places in `all` of the rules that list each address, and of those that list a network.
    by_address: BTreeMap<&'a str, Vec<usize>>,
    wide: Vec<usize>,
}

impl<'a> RuleIndex<'a> {
    pub(crate) fn new(all: &'a [SecurityRule<'a>]) -> Self {
        let (mut by_address, mut wide) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (place, rule) in all.iter().enumerate() {
            if rule.networks.is_empty() {
                let addresses = rule.destinations.iter();
                addresses.for_each(|it| by_address.entry(it.as_str()).or_default().push(place));
            } else {
                wide.push(place);
            }
        }
        Self {
            all,
            by_address,
            wide,
        }
    }

    /// The rules that may reach `address`, in the group's order. With `None`, that is all of them.
    pub(crate) fn near(&self, address: Option<&str>) -> Vec<&'a SecurityRule<'a>> {
        let Some(address) = address else {
            return self.all.iter().collect();
        };
        let listing = self.by_address.get(address).into_iter().flatten();
        let places = BTreeSet::from_iter(listing.chain(&self.wide)).into_iter();
        places.filter_map(|place| self.all.get(*place)).collect()
    }

    /// The rules that the packets of `forwarding` may meet.
    pub(crate) fn along(&self, forwarding: &Forwarding) -> Vec<&'a SecurityRule<'a>> {
        match forwarding.place() {
            Some(place) => self.near(Some(place).filter(|it| *it != NODES)),
            None => Vec::new(),
        }
    }
}

/// Who gets through `rules`, all of which apply. A source that is denied only in part counts.
pub(crate) fn admitted(mut rules: Vec<&SecurityRule>, scheme: Scheme) -> Vec<Source> {
    rules.sort_by_key(|rule| rule.priority);
    let (mut allowed, mut denied) = (Vec::new(), Vec::new());
    let listed = (rules.iter()).flat_map(|rule| rule.sources().map(|it| (it, rule.allows)));
    // After its own rules, every group lets in the whole virtual network.
    let default = (scheme == Scheme::Internal).then(|| (source(VIRTUAL_NETWORK), true));
    for (source, allows) in listed.chain(default) {
        let alone = Sources::from_iter([source.clone()]);
        if !allows {
            denied.push(source);
        } else if (Sources::from_iter(denied.clone()).first_outside(&alone)).is_some() {
            allowed.push(source);
        }
    }
    allowed
}

pub(crate) fn source(text: &str) -> Source {
    match text.eq_ignore_ascii_case(INTERNET) {
        true => Source::Anyone,
        false => Source::from(text),
    }
}

/// A protocol as security rules spell it.
pub(crate) fn transport(protocol: &str) -> &'static str {
    let mut known = ["Tcp", "Udp", "Icmp", "Esp", "Ah"].into_iter();
    (known.find(|it| it.eq_ignore_ascii_case(protocol))).unwrap_or("*")
}

/// Ports, each with its protocol as security rules spell it. Port 0 stands for all.
pub(crate) type Ports = BTreeSet<(&'static str, u64)>;

/// Whether a packet could be both for `port` and for one of `ports`.
pub(crate) fn overlaps(ports: &Ports, (protocol, port): (&str, u64)) -> bool {
    let mut protocols = ["Tcp", "Udp", "*"]
        .into_iter()
        .filter(|it| [protocol, "*"].contains(it) || protocol == "*");
    (port == 0 && !ports.is_empty())
        || protocols.any(|it| ports.contains(&(it, port)) || ports.contains(&(it, 0)))
}

/// The family of an address.
pub(crate) fn family_at(address: &str) -> IpFamily {
    if address.contains(':') {
        IpFamily::V6
    } else {
        IpFamily::V4
    }
}

/// How much of a security group some rules take.
#[derive(Clone, Copy, Default)]
pub(crate) struct Room {
    pub(crate) rules: usize,
    pub(crate) sources: usize,
    pub(crate) destinations: usize,
}

impl Room {
    pub(crate) const LIMITS: &str =
        "a security group takes 1,000 rules, and 4,000 sources and destinations each";

    pub(crate) fn fits(self) -> bool {
        !self.outgrows(Self::default())
    }

    /// Whether it is over a limit, and further so than `before`.
    pub(crate) fn outgrows(self, before: Self) -> bool {
        self.rules > before.rules.max(RULE_LIMIT)
            || self.sources > before.sources.max(ADDRESS_LIMIT)
            || self.destinations > before.destinations.max(ADDRESS_LIMIT)
    }
}

impl Add for Room {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            rules: self.rules + other.rules,
            sources: self.sources + other.sources,
            destinations: self.destinations + other.destinations,
        }
    }
}

impl Sub for Room {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            rules: self.rules - other.rules,
            sources: self.sources - other.sources,
            destinations: self.destinations - other.destinations,
        }
    }
}

/// A load-balancing rule, as far as the security group is concerned.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Forwarding<'a> {
    pub(crate) name: &'a str,
    pub(crate) scheme: Scheme,
    pub(crate) family: IpFamily,
    /// Its frontend's address, once it has one.
    pub(crate) address: Option<String>,
    /// Packets keep the frontend's address, and are not sent to each Node's own.
    pub(crate) floats: bool,
    pub(crate) protocol: &'static str,
    pub(crate) frontend_port: u64,
    /// The port at the backends, which is the one that the security group sees.
    pub(crate) port: u64,
}

impl Forwarding<'_> {
    /// The address that the security group sees, unless that is each Node's own.
    pub(crate) fn destination(&self) -> Option<&String> {
        self.address.as_ref().filter(|_| self.floats)
    }

    /// That address, or [`NODES`]. It is `None` while a floating one is unknown.
    pub(crate) fn place(&self) -> Option<&str> {
        if self.floats {
            self.address.as_deref()
        } else {
            Some(NODES)
        }
    }
}

fn values(properties: &Value, [one, several]: [&str; 2]) -> BTreeSet<String> {
    let all = properties[several].items().iter().chain([&properties[one]]);
    let texts = all.map(Json::text).filter(|text| !text.is_empty());
    texts.map(canonical).collect()
}

pub(crate) fn set_destinations(rule: &mut Value, addresses: &BTreeSet<String>) {
    let ([one, several], properties) = (DESTINATIONS, rule.properties());
    properties.retain(|field, _| field != one && field != several);
    match addresses.first().filter(|_| addresses.len() == 1) {
        Some(only) => properties.insert(one.to_owned(), json!(only)),
        None => properties.insert(several.to_owned(), json!(addresses)),
    };
}

/// Gives a rule the sources, ports and verdict in `wanted`, and says what that changed.
pub(crate) fn conform(rule: &mut Value, wanted: &Value) -> Vec<Difference> {
    let mut differences = Vec::new();
    let singles = ["access", "direction", "protocol"].map(|field| [field; 2]);
    for forms in singles.into_iter().chain([SOURCES, PORTS]) {
        let show = |properties: &Value| Vec::from_iter(values(properties, forms)).join(",");
        let (old, new) = (show(&rule["properties"]), show(wanted));
        if !old.eq_ignore_ascii_case(&new) {
            differences.extend(Difference::of(forms[0], Some(old), Some(new)));
            for field in forms {
                match wanted.get(field) {
                    Some(value) => rule.properties().insert(field.to_owned(), value.clone()),
                    None => rule.properties().remove(field),
                };
            }
        }
    }
    differences
}
