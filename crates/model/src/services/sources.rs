//! Who may connect to a load balancer.

use std::{collections::BTreeSet, fmt};

use ipnet::{IpNet, Ipv4Net};

use super::{Refusal, Service};
use crate::quoted;

pub(super) const SOURCE_RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
pub(super) const SOURCE_RANGES_FIELD: &str = "spec.loadBalancerSourceRanges";

/// Where connections come from.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// Anyone who can reach the address.
    Anyone,
    /// A range of addresses.
    Range(IpNet),
    /// A set that the cloud names, such as a service tag or a security group.
    Tag(String),
}

/// The sources that a Service allows, or that a cloud admits. An empty set admits nobody.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sources(BTreeSet<Source>);

impl Sources {
    /// No restriction.
    pub fn anyone() -> Self {
        Self::from_iter([Source::Anyone])
    }

    /// The ranges of the spec, or else of the common annotation, or else anyone.
    ///
    /// One bad range is an error, since leaving it out could open the Service to everybody.
    pub fn requested_by(service: &Service) -> Result<Self, Refusal> {
        service.check_lists()?;
        let annotated = (service.annotation(SOURCE_RANGES)).filter(|list| !list.trim().is_empty());
        let (place, ranges): (_, Vec<&str>) = match (annotated, &service.source_ranges[..]) {
            (None, []) => return Ok(Self::anyone()),
            (Some(list), []) => (SOURCE_RANGES, list.split(',').collect()),
            (_, ranges) => (
                SOURCE_RANGES_FIELD,
                ranges.iter().map(String::as_str).collect(),
            ),
        };
        let parse = |range: &str| match range.trim().parse::<IpNet>() {
            Ok(net) => Ok(Source::Range(net.trunc())),
            Err(_) => Err(format!("{place}: {} is not a CIDR", quoted(range)).into()),
        };
        ranges.into_iter().map(parse).collect()
    }

    /// Each source.
    pub fn iter(&self) -> impl Iterator<Item = &Source> {
        self.0.iter()
    }

    /// The ranges among them.
    pub fn ranges(&self) -> impl Iterator<Item = IpNet> + '_ {
        self.iter().filter_map(|source| match source {
            Source::Range(range) => Some(*range),
            Source::Anyone | Source::Tag(_) => None,
        })
    }

    /// The ranges for a load balancer that has only IPv4, which no IPv6 client can reach.
    pub fn ipv4_ranges(&self) -> BTreeSet<String> {
        let anywhere = self.0.contains(&Source::Anyone).then(Ipv4Net::default);
        let ranges = self.ranges().filter(|range| range.addr().is_ipv4());
        let all = ranges.chain(anywhere.map(IpNet::V4));
        all.map(|range| range.to_string()).collect()
    }

    /// Refuses a Service whose ranges would leave a load balancer with only IPv4 unreachable.
    pub fn require_ipv4(&self) -> Result<(), Refusal> {
        match self.ipv4_ranges().is_empty() {
            true => Err("all source ranges are IPv6, but the load balancer has only IPv4".into()),
            false => Ok(()),
        }
    }

    /// Whether every IPv4 client is among them.
    pub fn is_open(&self) -> bool {
        self.0.contains(&Source::Anyone) || self.ranges().any(|net| net == IpNet::default())
    }

    /// The first of `others` that is not wholly among these.
    pub fn first_outside<'a>(&self, others: &'a Self) -> Option<&'a Source> {
        if self.0.contains(&Source::Anyone) {
            return None;
        }
        let merged = IpNet::aggregate(&self.ranges().collect());
        others.iter().find(|source| match source {
            _ if self.0.contains(source) => false,
            Source::Range(range) => !merged.iter().any(|ours| ours.contains(range)),
            Source::Anyone | Source::Tag(_) => true,
        })
    }
}

impl FromIterator<Source> for Sources {
    fn from_iter<I: IntoIterator<Item = Source>>(sources: I) -> Self {
        Self(sources.into_iter().collect())
    }
}

/// Reads a source as a cloud's rule spells it: a CIDR, one address, `*`, or else a name.
impl From<&str> for Source {
    fn from(text: &str) -> Self {
        let range = text.parse::<IpNet>().map(|net| net.trunc());
        match range.or_else(|_| text.parse::<std::net::IpAddr>().map(IpNet::from)) {
            Ok(range) => Self::Range(range),
            Err(_) if text == "*" => Self::Anyone,
            Err(_) => Self::Tag(text.to_owned()),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Anyone => f.write_str("anyone"),
            Self::Range(range) => range.fmt(f),
            Self::Tag(name) => f.write_str(name),
        }
    }
}

impl fmt::Display for Sources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.is_empty() {
            true => f.write_str("nobody"),
            false if self.is_open() => Source::Anyone.fmt(f),
            false => f.write_str(&Vec::from_iter(self.iter().map(Source::to_string)).join(", ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sources(texts: &[&str]) -> Sources {
        texts.iter().copied().map(Source::from).collect()
    }

    #[test]
    fn the_spec_beats_the_annotation_and_a_bad_range_is_never_dropped() {
        let mut service = Service::default();
        assert_eq!(Sources::requested_by(&service), Ok(Sources::anyone()));
        service.annotations = [(SOURCE_RANGES.into(), "192.0.2.0/24, office".into())].into();
        let refusal = Sources::requested_by(&service).unwrap_err();
        assert!(refusal.message.contains("office"));
        service.source_ranges = vec![" 10.1.2.3/8".into()];
        assert_eq!(
            Sources::requested_by(&service),
            Ok(sources(&["10.0.0.0/8"]))
        );
    }

    #[test]
    fn a_source_is_inside_only_if_all_of_it_is() {
        let allowed = sources(&["192.0.2.0/25", "192.0.2.128/25", "Storage"]);
        let is_inside = |text| allowed.first_outside(&sources(&[text])).is_none();
        assert!(
            ["192.0.2.0/24", "192.0.2.7", "Storage"]
                .into_iter()
                .all(is_inside)
        );
        assert!(
            !["192.0.2.0/23", "::/0", "Internet", "*"]
                .into_iter()
                .any(is_inside)
        );
    }
}
