//! Who may connect, as rules of the security group.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::OnceLock,
};

use ipnet::IpNet;
use kubemoor_model::{
    Event, EventReason, IpFamily, quoted,
    services::{
        Annotations, SOURCE_RANGES, Scheme, Service, ServicePort, Source, SourceRanges, Sources,
    },
    some_of,
};
use serde_json::{Value, json};

use super::{AzureAnnotations, keys};
use crate::balancer::{
    names,
    resource::{INTERNET, Ports, RULE_LIMIT, Room, VIRTUAL_NETWORK, source, transport},
};

/// A security rule's name and properties, but for priority and destinations.
pub(crate) type Rule = (String, Value);

#[derive(Default)]
pub(crate) struct Access {
    /// The sources of each allow rule, for IPv4 and for IPv6.
    source_lists: [Vec<Vec<String>>; 2],
    rule_names: [OnceLock<Vec<String>>; 2],
    /// The sources of all those rules.
    pub(crate) listed: Sources,
    /// Those, and the virtual network where Azure's default rule is left to admit it.
    pub(crate) granted: Sources,
    pub(crate) is_limited: bool,
    pub(crate) denies_others: bool,
    /// An empty annotation for sources, if nothing else limits them.
    pub(crate) blank: Option<String>,
    /// The ports that the security group sees.
    pub(crate) ports: Ports,
    pub(super) warnings: Vec<Event>,
    pub(super) unenforced: Option<Event>,
}

impl Access {
    pub(super) fn parse(annotations: Annotations) -> Self {
        let SourceRanges { usable, left_out } = ranges(annotations);
        let (has_slip, mut warnings) = (!left_out.is_empty(), left_out);
        let blank_ranges = range_keys()
            .into_iter()
            .find(|key| is_blank(annotations.service, key));
        let tags_key = format!("{}{}", keys::PREFIX, keys::SERVICE_TAGS);
        warnings.extend(overruled(annotations));
        let tags = tags(annotations, &mut warnings);
        let is_restricted = usable.is_some() || tags.is_some();
        let (ranges, mut tags) = (
            IpNet::aggregate(&usable.unwrap_or_default()),
            tags.unwrap_or_default(),
        );
        let scheme = super::scheme(annotations);
        if !is_restricted && scheme == Ok(Scheme::Public) {
            tags.insert(INTERNET);
        }
        let listed = tags.iter().copied().map(source);
        let listed = Sources::from_iter(listed.chain(ranges.iter().copied().map(Source::Range)));
        let ports = match annotations.is_on(keys::NO_FLOATING_IP) {
            true => ports(annotations.service, |port| port.node_port),
            false => ports(annotations.service, |port| Some(port.port)),
        };
        if annotations.is_on(keys::NO_SECURITY_RULE) {
            let why = format!(
                "{}{} leaves no security rule to limit the sources. Remove it, or the limits",
                keys::PREFIX,
                keys::NO_SECURITY_RULE
            );
            let unenforced = (is_restricted && !listed.is_open())
                .then(|| EventReason::SourceRangesIgnored.because(why));
            return Self {
                ports,
                warnings,
                unenforced,
                ..Self::default()
            };
        }
        // Like upstream, this shuts out the virtual network too beside a range that is unusable or empty.
        let asks_to_deny = annotations.is_on(keys::DENY_OTHERS) || blank_ranges.is_some();
        let denies_others = has_slip || (asks_to_deny && !ranges.is_empty());
        let blank =
            blank_ranges.or_else(|| is_blank(annotations.service, &tags_key).then_some(tags_key));
        let default =
            (scheme == Ok(Scheme::Internal) && !denies_others).then(|| source(VIRTUAL_NETWORK));
        Self {
            source_lists: [IpFamily::V4, IpFamily::V6]
                .map(|family| source_lists(family, &tags, &ranges)),
            granted: listed.iter().cloned().chain(default).collect(),
            is_limited: is_restricted
                && (denies_others || !ranges.is_empty() || !Vec::from_iter(&tags).eq(&[&INTERNET])),
            blank: blank.filter(|_| !is_restricted),
            rule_names: Default::default(),
            listed,
            denies_others,
            ports,
            warnings,
            unenforced: None,
        }
    }

    /// Whom the Service allows.
    pub(super) fn sources(&self) -> Sources {
        if self.is_limited {
            self.granted.clone()
        } else {
            Sources::anyone()
        }
    }

    /// Whether the Service's limits shut out any of `sources`.
    pub(crate) fn forbids(&self, sources: &Sources) -> bool {
        self.is_limited && self.granted.first_outside(sources).is_some()
    }

    /// What its allow rules for so many addresses of one family take of a security group.
    pub(crate) fn room(&self, family: IpFamily, addresses: usize) -> Room {
        let lists = &self.source_lists[usize::from(family == IpFamily::V6)];
        let protocols = by_protocol(&self.ports).len() * addresses.min(1);
        Room {
            rules: lists.len() * protocols,
            sources: lists.iter().map(Vec::len).sum::<usize>() * protocols,
            destinations: lists.len() * protocols * addresses,
        }
    }

    /// The names of the allow rules for all its ports.
    pub(crate) fn rule_names(&self, family: IpFamily) -> &[String] {
        let names = || {
            self.allow_rules(family, &self.ports)
                .into_iter()
                .map(|(name, _)| name)
                .collect()
        };
        self.rule_names[usize::from(family == IpFamily::V6)].get_or_init(names)
    }

    pub(crate) fn allow_rules(&self, family: IpFamily, ports: &Ports) -> Vec<Rule> {
        let lists = self.source_lists[usize::from(family == IpFamily::V6)].iter();
        lists
            .flat_map(|sources| allow_rules(family, sources, ports))
            .collect()
    }
}

/// A rule for each protocol of `ports`. `sources` must be sorted as text.
pub(crate) fn allow_rules(family: IpFamily, sources: &[String], ports: &Ports) -> Vec<Rule> {
    let rule = |(protocol, ports): (&str, Vec<String>)| {
        let mut rule = json!({"access": "Allow", "direction": "Inbound", "protocol": protocol, "sourcePortRange": "*", "destinationPortRanges": ports});
        match sources {
            [only] => rule["sourceAddressPrefix"] = json!(only),
            several => rule["sourceAddressPrefixes"] = json!(several),
        }
        (names::allow_rule(family, protocol, sources, &ports), rule)
    };
    by_protocol(ports).into_iter().map(rule).collect()
}

/// The rules that deny all sources on `ports`, or with `None` on every port.
pub(crate) fn deny_rules(family: IpFamily, ports: Option<&Ports>) -> Vec<Rule> {
    let rule = |protocol: &str, field: &str, ports: Value| json!({"access": "Deny", "direction": "Inbound", "protocol": protocol, "sourceAddressPrefix": "*", "sourcePortRange": "*", field: ports});
    let on_ports = |(protocol, ports): (&str, Vec<String>)| {
        (
            names::port_deny_rule(family, protocol, &ports),
            rule(protocol, "destinationPortRanges", json!(ports)),
        )
    };
    match ports {
        Some(ports) => by_protocol(ports).into_iter().map(on_ports).collect(),
        None => vec![(
            names::deny_rule(family),
            rule("*", "destinationPortRange", json!("*")),
        )],
    }
}

/// The ports of each protocol, sorted as text.
fn by_protocol(ports: &Ports) -> BTreeMap<&'static str, Vec<String>> {
    let mut lists = BTreeMap::<_, Vec<_>>::new();
    for (protocol, port) in ports {
        lists.entry(*protocol).or_default().push(port.to_string());
    }
    lists.values_mut().for_each(|list| list.sort());
    lists
}

pub(super) fn ports(service: &Service, number: impl Fn(&ServicePort) -> Option<u16>) -> Ports {
    let pair = |it: &ServicePort| Some((transport(&it.protocol.to_string()), number(it)?.into()));
    service.ports.iter().filter_map(pair).collect()
}

/// Each tag has a rule of its own, and the ranges share one.
fn source_lists(family: IpFamily, tags: &BTreeSet<&str>, ranges: &[IpNet]) -> Vec<Vec<String>> {
    let fits = |range: &IpNet| IpFamily::of(range.addr()) == family;
    let tags = tags
        .iter()
        .filter(|tag| !matches!(source(tag), Source::Range(range) if !fits(&range)));
    let mut ranges = Vec::from_iter(ranges.iter().filter(|it| fits(it)).map(IpNet::to_string));
    ranges.sort();
    let tags = tags.map(|tag| vec![tag.to_string()]);
    tags.chain((!ranges.is_empty()).then_some(ranges)).collect()
}

fn read_range(text: &str) -> Result<IpNet, &'static str> {
    // The standard library refuses leading zeros, as Go's does.
    let is_plain = text
        .split_once('/')
        .is_some_and(|(ip, _)| ip.parse::<IpAddr>().is_ok());
    match text.parse::<IpNet>().ok().filter(|_| is_plain) {
        Some(range) if range == range.trunc() => Ok(range),
        Some(_) => Err("has host bits"),
        None => Err("is not a CIDR"),
    }
}

fn range_keys() -> [String; 2] {
    [
        format!("{}{}", keys::PREFIX, keys::ALLOWED_RANGES),
        SOURCE_RANGES.to_owned(),
    ]
}

/// The spec's ranges or, if it has no usable one, those of both annotations.
fn ranges(annotations: Annotations) -> SourceRanges {
    let (service, mut annotated) = (annotations.service, SourceRanges::default());
    for key in range_keys() {
        annotated.add_annotation(service, &key, read_range);
    }
    if service.source_ranges.is_empty() {
        return annotated;
    }
    let mut ranges = SourceRanges::of(service, read_range);
    ranges.usable = ranges
        .usable
        .filter(|it| !it.is_empty())
        .or(annotated.usable)
        .or(Some(Vec::new()));
    ranges.left_out.extend(annotated.left_out);
    ranges
}

fn is_blank(service: &Service, key: &str) -> bool {
    service
        .annotation(key)
        .is_some_and(|list| list.trim().is_empty())
}

/// A warning for each annotation whose ranges the spec's replace.
fn overruled(annotations: Annotations) -> impl Iterator<Item = Event> {
    let service = annotations.service;
    let spec_wins = service
        .source_ranges
        .iter()
        .any(|it| read_range(it.trim()).is_ok());
    let is_set = move |key: &String| {
        spec_wins
            && service
                .annotation(key)
                .is_some_and(|it| !it.trim().is_empty())
    };
    range_keys().into_iter().filter(is_set).map(|key| {
        EventReason::IgnoredAnnotation.because(format!(
            "{key} has no effect beside spec.loadBalancerSourceRanges"
        ))
    })
}

/// The usable service tags, if the Service names any.
fn tags<'a>(annotations: Annotations<'a>, warnings: &mut Vec<Event>) -> Option<BTreeSet<&'a str>> {
    let all = BTreeSet::from_iter(
        annotations
            .trimmed(keys::SERVICE_TAGS)?
            .split(',')
            .map(str::trim),
    );
    let is_usable = |tag: &&str| {
        let is_name = tag.starts_with(|c: char| c.is_ascii_alphabetic())
            && tag
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        let is_address = *tag == "*" || tag.parse::<IpAddr>().is_ok() || read_range(tag).is_ok();
        all.len() <= RULE_LIMIT && tag.len() <= 100 && (is_name || is_address)
    };
    let (usable, others): (BTreeSet<_>, BTreeSet<_>) = all.iter().copied().partition(is_usable);
    if !others.is_empty() {
        let others = some_of(&Vec::from_iter(
            others.into_iter().map(|tag| quoted(tag).to_string()),
        ));
        let why = format!(
            "{}{}: these tags admit nobody: {others}",
            keys::PREFIX,
            keys::SERVICE_TAGS
        );
        warnings.push(EventReason::InvalidSourceRanges.because(why));
    }
    Some(usable)
}
