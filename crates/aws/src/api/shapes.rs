//! The few fields that we read of EC2's replies. An absent text is empty.

use std::{net::IpAddr, ops::Deref};

use serde::Deserialize;

/// A list: one `item` element for each member.
#[derive(Deserialize)]
pub(crate) struct Set<T> {
    #[serde(default = "Vec::new")]
    pub(super) item: Vec<T>,
}

impl<T> Default for Set<T> {
    fn default() -> Self {
        Self { item: Vec::new() }
    }
}

impl<T> Deref for Set<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.item
    }
}

/// A reply that is one page of a listing.
pub(super) trait Listing {
    type Item;

    fn into_page(self) -> Page<Self::Item>;
}

/// Some items, and where the rest begin. It may be empty without being the last.
pub(crate) struct Page<T> {
    pub(crate) items: Vec<T>,
    pub(crate) next: Option<String>,
}

impl<T> Page<T> {
    pub(super) fn new(items: Vec<T>, token: String) -> Self {
        Self {
            items,
            next: Some(token).filter(|token| !token.trim().is_empty()),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Reservations {
    reservation_set: Set<Reservation>,
    next_token: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Reservation {
    owner_id: String,
    instances_set: Set<Instance>,
}

impl Listing for Reservations {
    type Item = Instance;

    fn into_page(self) -> Page<Instance> {
        let owned = self
            .reservation_set
            .item
            .into_iter()
            .flat_map(|reservation| {
                let instances = reservation.instances_set.item.into_iter();
                instances.map(move |instance| Instance {
                    owner_id: reservation.owner_id.clone(),
                    ..instance
                })
            });
        Page::new(owned.collect(), self.next_token)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Instance {
    pub(crate) instance_id: String,
    /// Copied from its reservation.
    #[serde(skip)]
    pub(crate) owner_id: String,
    pub(crate) instance_state: State,
    pub(crate) instance_type: String,
    /// Such as `spot`. An On-Demand Instance has none.
    pub(crate) instance_lifecycle: String,
    pub(crate) placement: Placement,
    pub(crate) source_dest_check: String,
    pub(crate) vpc_id: String,
    pub(crate) subnet_id: String,
    pub(crate) group_set: Set<GroupLink>,
    pub(crate) private_dns_name: String,
    pub(crate) private_ip_address: String,
    #[serde(rename = "dnsName")]
    pub(crate) public_dns_name: String,
    #[serde(rename = "ipAddress")]
    pub(crate) public_ip_address: String,
    pub(crate) network_interface_set: Set<Interface>,
    pub(crate) metadata_options: MetadataOptions,
    pub(crate) tag_set: Set<Tag>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct MetadataOptions {
    pub(crate) http_endpoint: String,
    pub(crate) http_put_response_hop_limit: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct GroupLink {
    pub(crate) group_id: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct State {
    pub(crate) name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Placement {
    pub(crate) availability_zone: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Tag {
    pub(crate) key: String,
    pub(crate) value: String,
}

/// A network interface, within an instance or listed by itself.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Interface {
    pub(crate) network_interface_id: String,
    pub(crate) source_dest_check: String,
    pub(crate) owner_id: String,
    pub(crate) status: String,
    pub(crate) vpc_id: String,
    pub(crate) availability_zone: String,
    pub(crate) private_dns_name: String,
    private_ip_address: String,
    attachment: Attachment,
    private_ip_addresses_set: Set<Ipv4Entry>,
    ipv6_addresses_set: Set<Ipv6Entry>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Attachment {
    device_index: String,
    network_card_index: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Ipv4Entry {
    private_ip_address: String,
    primary: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Ipv6Entry {
    ipv6_address: String,
    is_primary_ipv6: String,
}

impl Interface {
    /// Its device number and network card. One that has no attachment sorts last.
    pub(crate) fn position(&self) -> (u32, u32) {
        let Attachment {
            device_index,
            network_card_index,
        } = &self.attachment;
        (
            device_index.parse().unwrap_or(u32::MAX),
            network_card_index.parse().unwrap_or(0),
        )
    }

    /// Its private IPv4 addresses: the primary one, then the others in EC2's order.
    pub(crate) fn ipv4s(&self) -> Vec<IpAddr> {
        let own = &self.private_ip_address;
        if self.private_ip_addresses_set.is_empty() {
            return own.parse().into_iter().collect();
        }
        primary_first(self.private_ip_addresses_set.iter().map(|entry| {
            let ip = &entry.private_ip_address;
            (ip, entry.primary == "true" || ip == own)
        }))
    }

    pub(crate) fn has_primary_ipv6(&self) -> bool {
        (self.ipv6_addresses_set.iter()).any(|entry| entry.is_primary_ipv6 == "true")
    }

    /// Its IPv6 addresses: the primary one, if it has one, then the others in EC2's order.
    pub(crate) fn ipv6s(&self) -> Vec<IpAddr> {
        let entries = self.ipv6_addresses_set.iter();
        primary_first(entries.map(|entry| (&entry.ipv6_address, entry.is_primary_ipv6 == "true")))
    }
}

fn primary_first<'a>(entries: impl Iterator<Item = (&'a String, bool)>) -> Vec<IpAddr> {
    let mut entries: Vec<_> = entries.collect();
    entries.sort_by_key(|(_, primary)| !primary);
    entries
        .into_iter()
        .filter_map(|(ip, _)| ip.parse().ok())
        .collect()
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Interfaces {
    network_interface_set: Set<Interface>,
    next_token: String,
}

impl Listing for Interfaces {
    type Item = Interface;

    fn into_page(self) -> Page<Interface> {
        Page::new(self.network_interface_set.item, self.next_token)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Zones {
    availability_zone_info: Set<Zone>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Zone {
    pub(crate) zone_name: String,
    pub(crate) zone_id: String,
    pub(crate) zone_type: String,
}

impl Listing for Zones {
    type Item = Zone;

    fn into_page(self) -> Page<Zone> {
        Page::new(self.availability_zone_info.item, String::new())
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Topologies {
    instance_set: Set<InstanceTopology>,
    next_token: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct InstanceTopology {
    pub(crate) instance_id: String,
    pub(crate) network_node_set: Set<String>,
}

impl Listing for Topologies {
    type Item = InstanceTopology;

    fn into_page(self) -> Page<InstanceTopology> {
        Page::new(self.instance_set.item, self.next_token)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct RouteTables {
    route_table_set: Set<RouteTable>,
    next_token: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct RouteTable {
    pub(crate) route_table_id: String,
    pub(crate) vpc_id: String,
    pub(crate) route_set: Set<TableRoute>,
    pub(crate) association_set: Set<Association>,
    pub(crate) tag_set: Set<Tag>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Association {
    pub(crate) subnet_id: String,
    pub(crate) main: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct TableRoute {
    pub(crate) destination_cidr_block: String,
    pub(crate) destination_ipv6_cidr_block: String,
    pub(crate) state: String,
    pub(crate) instance_id: String,
    pub(crate) network_interface_id: String,
    pub(crate) gateway_id: String,
    pub(crate) nat_gateway_id: String,
    pub(crate) transit_gateway_id: String,
    pub(crate) vpc_peering_connection_id: String,
}

impl Listing for RouteTables {
    type Item = RouteTable;

    fn into_page(self) -> Page<RouteTable> {
        Page::new(self.route_table_set.item, self.next_token)
    }
}
