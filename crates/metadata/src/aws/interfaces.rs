//! An EC2 instance's network interfaces, which metadata lists in no promised order.

use std::net::IpAddr;

use kubemoor_model::IpFamily;

use super::{ipv4, path};
use crate::{MetadataError, Result, service::Service};

/// Several times what the largest instance type can attach.
const INTERFACE_LIMIT: usize = 256;

/// The fields are in the order by which interfaces sort.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Interface {
    device: u32,
    card: u32,
    folder: String,
}

pub(super) async fn in_device_order(service: &Service) -> Result<Vec<Interface>> {
    let listing = service.required(&path("network/interfaces/macs/")).await?;
    let entries: Vec<_> = listing.filled_text()?.split_whitespace().collect();
    if entries.len() > INTERFACE_LIMIT {
        return Err(listing.error(format!("lists over {INTERFACE_LIMIT} interfaces")));
    }
    let mut interfaces = Vec::new();
    for entry in &entries {
        let mac = entry.trim_end_matches('/');
        if mac.split(':').count() != 6 || !mac.chars().all(|c| c.is_ascii_hexdigit() || c == ':') {
            return Err(listing.is_not(mac, "a MAC address"));
        }
        let folder = path(&format!("network/interfaces/macs/{mac}"));
        // An interface that is being attached or detached may lack its number, and goes last.
        let device = number(service, &format!("{folder}/device-number")).await?;
        let card = match entries.len() {
            1 => None,
            _ => number(service, &format!("{folder}/network-card")).await?,
        };
        interfaces.push(Interface {
            device: device.unwrap_or(u32::MAX),
            card: card.unwrap_or(0),
            folder,
        });
    }
    interfaces.sort();
    Ok(interfaces)
}

/// Every IPv4 address of each interface, or the first IPv6 address of each.
///
/// An interface may have none: one of the type `efa-only` carries no IP traffic.
pub(super) async fn private_ips(
    service: &Service,
    interfaces: &[Interface],
    family: IpFamily,
) -> Result<Vec<IpAddr>> {
    let mut ips = listed(service, interfaces, family).await?;
    let is_plain = interfaces.len() == 1 && ips.len() == 1;
    if family == IpFamily::V4
        && !is_plain
        && let Some(primary) = ipv4(service, "local-ipv4").await?
    {
        ips.retain(|ip| *ip != primary);
        ips.insert(0, primary);
    }
    let other = match family {
        IpFamily::V4 => IpFamily::V6,
        IpFamily::V6 => IpFamily::V4,
    };
    if ips.is_empty() && listed(service, interfaces, other).await?.is_empty() {
        // Every instance has an address of some family, so the service is still filling in.
        let place = service.url(&path("network/interfaces/macs/"));
        return Err(MetadataError::new(
            place,
            "no network interface has an address",
        ));
    }
    Ok(ips)
}

async fn listed(
    service: &Service,
    interfaces: &[Interface],
    family: IpFamily,
) -> Result<Vec<IpAddr>> {
    let (item, each) = match family {
        IpFamily::V4 => ("local-ipv4s", usize::MAX),
        IpFamily::V6 => ("ipv6s", 1),
    };
    let mut ips = Vec::new();
    for Interface { folder, .. } in interfaces {
        if let Some(list) = service.optional(&format!("{folder}/{item}")).await? {
            ips.extend(list.ips(family)?.into_iter().take(each));
        }
    }
    Ok(ips)
}

async fn number(service: &Service, item: &str) -> Result<Option<u32>> {
    let Some(value) = service.filled(item).await? else {
        return Ok(None);
    };
    let text = value.text()?;
    text.parse()
        .map(Some)
        .map_err(|_| value.is_not(text, "a number"))
}
