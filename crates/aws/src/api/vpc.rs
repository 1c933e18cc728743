//! EC2's subnets and security groups.

use std::fmt;

use kubemoor_model::{CloudError, IpFamily};
use serde::Deserialize;

use super::{
    Api, Ec2, Filter, Request, Tag,
    ec2::describe,
    query::Query,
    shapes::{Listing, Page, Set},
};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Subnets {
    subnet_set: Set<Subnet>,
    next_token: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Subnet {
    pub(crate) subnet_id: String,
    pub(crate) availability_zone: String,
    cidr_block: String,
    ipv6_cidr_block_association_set: Set<Ipv6Block>,
    available_ip_address_count: String,
    pub(crate) tag_set: Set<Tag>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Ipv6Block {
    ipv6_cidr_block: String,
    ipv6_cidr_block_state: BlockState,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct BlockState {
    state: String,
}

/// The states of an IPv6 range that a subnet does not have yet, or any more.
const UNUSABLE: [&str; 5] = [
    "associating",
    "disassociating",
    "disassociated",
    "failing",
    "failed",
];

impl Subnet {
    /// ELB puts no balancer into a subnet with fewer free addresses.
    pub(crate) const LEAST_FREE: u32 = 8;

    /// Its address ranges of both families.
    pub(crate) fn ranges(&self) -> impl Iterator<Item = &str> {
        let blocks = self.ipv6_cidr_block_association_set.iter();
        let blocks = blocks.filter(|it| !UNUSABLE.contains(&&*it.ipv6_cidr_block_state.state));
        let all = std::iter::once(&self.cidr_block).chain(blocks.map(|it| &it.ipv6_cidr_block));
        all.map(String::as_str).filter(|it| !it.is_empty())
    }

    pub(crate) fn has_ipv6(&self) -> bool {
        self.ranges().any(|it| family_of(it) == IpFamily::V6)
    }

    pub(crate) fn is_full(&self) -> bool {
        (self.available_ip_address_count.parse()).is_ok_and(|free: u32| free < Self::LEAST_FREE)
    }
}

/// The family of a rule's source. A group or a prefix list counts as IPv4.
pub(crate) fn family_of(source: &str) -> IpFamily {
    match source.contains(':') {
        true => IpFamily::V6,
        false => IpFamily::V4,
    }
}

impl Listing for Subnets {
    type Item = Subnet;

    fn into_page(self) -> Page<Subnet> {
        Page::new(self.subnet_set.item, self.next_token)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Groups {
    security_group_info: Set<WireGroup>,
    next_token: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireGroup {
    group_id: String,
    group_name: String,
    group_description: String,
    ip_permissions: Set<Permission>,
    tag_set: Set<Tag>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Permission {
    ip_protocol: String,
    from_port: String,
    to_port: String,
    ip_ranges: Set<Peer>,
    ipv6_ranges: Set<Peer>,
    groups: Set<Peer>,
    prefix_list_ids: Set<Peer>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Peer {
    #[serde(
        rename = "cidrIp",
        alias = "cidrIpv6",
        alias = "groupId",
        alias = "prefixListId"
    )]
    source: String,
    description: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct CreatedGroup {
    pub(super) group_id: String,
}

/// A security group, with its ingress rules one by one.
#[derive(Default)]
pub(crate) struct SecurityGroup {
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) description: String,
    pub(crate) tags: Vec<Tag>,
    pub(crate) rules: Vec<Rule>,
}

impl SecurityGroup {
    /// The group with this ID, as a `CreateSecurityGroup` request leaves it.
    pub(crate) fn created_by(request: &Request, id: &str) -> Self {
        let pairs = request.members(".Key").zip(request.members(".Value"));
        let tag = |(key, value): (&str, &str)| Tag {
            key: key.to_owned(),
            value: value.to_owned(),
        };
        Self {
            id: id.to_owned(),
            name: request.value("GroupName").to_owned(),
            description: request.value("GroupDescription").to_owned(),
            tags: pairs.map(tag).collect(),
            rules: Vec::new(),
        }
    }

    /// Whether it lets in all traffic from the members of the group `id`.
    pub(crate) fn admits_all_from(&self, id: &str) -> bool {
        (self.rules.iter()).any(|it| it.source == id && it.protocol == Rule::ANY_PROTOCOL)
    }
}

/// An ingress rule for one source.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rule {
    pub(crate) protocol: String,
    /// The first and last port, or ICMP's type and code.
    pub(crate) ports: Option<(i32, i32)>,
    /// A CIDR, or the ID of a group or prefix list.
    pub(crate) source: String,
    pub(crate) description: String,
}

impl Rule {
    pub(crate) const ANY_PROTOCOL: &str = "-1";

    pub(crate) fn all_traffic(source: &str) -> Self {
        Self {
            protocol: Self::ANY_PROTOCOL.to_owned(),
            source: source.to_owned(),
            ..Self::default()
        }
    }

    /// Whether EC2 takes the two for the same rule, which it does whatever their descriptions.
    pub(crate) fn equals(&self, other: &Self) -> bool {
        (self.ports, &self.source, &self.protocol) == (other.ports, &other.source, &other.protocol)
    }

    /// The rules that a request made by [`Self::write`] names.
    pub(crate) fn named_in(request: &Request) -> Vec<Self> {
        let mut rules: Vec<Self> = Vec::new();
        for (key, value) in &request.parameters {
            let (field, port) = (key.rsplit('.').next(), value.parse().unwrap_or_default());
            match (field.unwrap_or_default(), rules.last_mut()) {
                ("IpProtocol", _) => rules.push(Self {
                    protocol: value.clone(),
                    ..Self::default()
                }),
                (_, None) => {}
                ("FromPort", Some(rule)) => rule.ports.get_or_insert_default().0 = port,
                ("ToPort", Some(rule)) => rule.ports.get_or_insert_default().1 = port,
                ("Description", Some(rule)) => rule.description.clone_from(value),
                (_, Some(rule)) => rule.source.clone_from(value),
            }
        }
        rules
    }

    pub(crate) fn family(&self) -> IpFamily {
        family_of(&self.source)
    }

    pub(crate) fn is_from_group(&self) -> bool {
        self.source.starts_with("sg-")
    }

    /// Whether it is a rule for this port alone.
    pub(crate) fn is_for_port(&self, port: u16) -> bool {
        self.ports == Some((port.into(), port.into()))
    }

    /// Whether it lets its source reach `port` by `protocol`.
    pub(crate) fn opens(&self, protocol: &str, port: u16) -> bool {
        let in_range = |(first, last)| (first..=last).contains(&i32::from(port));
        self.protocol == Self::ANY_PROTOCOL
            || self.protocol == protocol && self.ports.is_some_and(in_range)
    }

    /// `action` for `rules` in the group with this ID.
    pub(crate) fn write(action: &'static str, group: &str, rules: &[Self]) -> Request {
        let write = Api::Ec2.write(action).with("GroupId", group);
        (1..).zip(rules).fold(write, |write, (n, rule)| {
            let (list, field) = match rule.source.as_str() {
                source if source.starts_with("sg-") => ("Groups", "GroupId"),
                source if source.starts_with("pl-") => ("PrefixListIds", "PrefixListId"),
                source if source.contains(':') => ("Ipv6Ranges", "CidrIpv6"),
                _ => ("IpRanges", "CidrIp"),
            };
            let ports = (rule.ports.into_iter()).flat_map(|(from, to)| {
                [("FromPort", from.to_string()), ("ToPort", to.to_string())]
            });
            let peer = [
                (field, rule.source.clone()),
                ("Description", rule.description.clone()),
            ];
            write
                .with(format!("IpPermissions.{n}.IpProtocol"), &rule.protocol)
                .with_fields(&format!("IpPermissions.{n}."), ports)
                .with_fields(&format!("IpPermissions.{n}.{list}.1."), peer)
        })
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            protocol, source, ..
        } = self;
        match self.ports {
            _ if protocol == Self::ANY_PROTOCOL => write!(f, "all traffic from {source}"),
            Some((from, to)) if from == to => write!(f, "{protocol} {from} from {source}"),
            Some((from, to)) => write!(f, "{protocol} {from}-{to} from {source}"),
            None => write!(f, "{protocol} from {source}"),
        }
    }
}

impl Permission {
    fn rules(&self) -> impl Iterator<Item = Rule> {
        let ports = self.from_port.parse().ok().zip(self.to_port.parse().ok());
        let peers = [
            &self.ip_ranges,
            &self.ipv6_ranges,
            &self.groups,
            &self.prefix_list_ids,
        ];
        peers
            .into_iter()
            .flat_map(|set| set.iter())
            .map(move |peer| Rule {
                protocol: match &*self.ip_protocol {
                    "58" => "icmpv6".to_owned(),
                    name => name.to_ascii_lowercase(),
                },
                ports: ports.filter(|_| self.ip_protocol != Rule::ANY_PROTOCOL),
                source: peer.source.clone(),
                description: peer.description.clone(),
            })
    }
}

impl Listing for Groups {
    type Item = SecurityGroup;

    fn into_page(self) -> Page<SecurityGroup> {
        let groups = self
            .security_group_info
            .item
            .into_iter()
            .map(|group| SecurityGroup {
                rules: group
                    .ip_permissions
                    .iter()
                    .flat_map(Permission::rules)
                    .collect(),
                id: group.group_id,
                name: group.group_name,
                description: group.group_description,
                tags: group.tag_set.item,
            });
        Page::new(groups.collect(), self.next_token)
    }
}

impl Ec2 {
    pub(crate) async fn subnets(&self, filter: Filter) -> Result<Vec<Subnet>, CloudError> {
        let query = Query::new(describe("DescribeSubnets")).with_filters(&[filter]);
        self.list::<Subnets>(query).await
    }

    pub(crate) async fn security_groups(
        &self,
        filters: &[Filter],
    ) -> Result<Vec<SecurityGroup>, CloudError> {
        let query = Query::new(describe("DescribeSecurityGroups")).with_filters(filters);
        self.list::<Groups>(query.with("MaxResults", 1000)).await
    }
}
