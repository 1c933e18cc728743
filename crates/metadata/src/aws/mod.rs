//! EC2's metadata, put as the EC2 API would put it.

mod interfaces;

use kubemoor_model::{Address, AddressKind, IpFamily, Machine, ProviderId, aws_names, quoted};

use crate::{
    Identity, MetadataError, Result, error::Outlook, identity::Name, is_dns_subdomain,
    reading::OptionalReads, retry::sparingly, service::Service, value::Value,
};

const ZONE_ID_LABEL: &str = "topology.k8s.aws/zone-id";

fn path(item: &str) -> String {
    format!("/latest/meta-data/{item}")
}

struct Placement {
    instance: Name,
    zone: String,
    region: String,
}

impl Placement {
    async fn read(service: &Service) -> Result<Self> {
        let instance = service.required(&path("instance-id")).await?;
        let id = instance.word("an instance ID")?;
        let digits = id.strip_prefix("i-").unwrap_or_default();
        if digits.is_empty() || !digits.chars().all(|c| c.is_ascii_alphanumeric()) {
            return Err(instance.is_not(id, "an instance ID"));
        }
        let zone = service
            .required(&path("placement/availability-zone"))
            .await?;
        let name = zone.word("a zone")?;
        let region = region_of(name).ok_or_else(|| zone.is_not(name, "a zone"))?;
        Ok(Self {
            instance: Name::new(&instance.place, id),
            zone: name.to_owned(),
            region: region.to_owned(),
        })
    }

    fn provider_id(&self) -> ProviderId {
        ProviderId::aws(&self.zone, &self.instance.text)
    }

    /// The API's `PrivateDnsName`, which metadata hides behind the DHCP domain.
    fn private_dns(&self, hostname: &Name) -> Name {
        let domain = aws_names::private_domain(&self.region);
        let label = hostname.first_label();
        Name::new(&hostname.place, &format!("{label}.{domain}"))
    }
}

/// A region's bare name is no zone.
fn region_of(zone: &str) -> Option<&str> {
    aws_names::region_of_zone(zone).filter(|region| *region != zone)
}

/// With several DHCP domains, the others follow the host name after spaces.
async fn hostname(service: &Service) -> Result<Name> {
    let item = path("local-hostname");
    let found = service.optional(&item).await?;
    let text = found.as_ref().map(Value::text).transpose()?;
    let first = text.and_then(|text| text.split(' ').next());
    Ok(Name::new(&service.url(&item), first.unwrap_or_default()))
}

pub(crate) async fn identity(service: &Service) -> Result<Identity> {
    let placement = Placement::read(service).await?;
    let hostname = sparingly(hostname(service)).await;
    // A DHCP domain may be too long for a Node, or hold an underscore. Upstream's controller finds
    // an instance by its private DNS name, so that comes next.
    let usual = |name: Name| vec![name.clone(), placement.private_dns(&name), name.shortened()];
    Ok(Identity {
        provider_id: placement.provider_id(),
        private_dns: Some(hostname.clone().map(|name| placement.private_dns(&name))),
        usual: hostname.clone().map(usual),
        hostname,
        instance: placement.instance,
    })
}

pub(crate) async fn machine(
    service: &Service,
    families: &[IpFamily],
    optional: &mut OptionalReads,
) -> Result<Machine> {
    let placement = Placement::read(service).await?;
    let mut machine = Machine::new(placement.provider_id());
    let instance_type = service.required(&path("instance-type")).await?;
    machine.instance_type = instance_type.word("an instance type")?.to_owned();
    let families = if families.is_empty() {
        &[IpFamily::V4]
    } else {
        families
    };
    let interfaces = interfaces::in_device_order(service).await?;
    for family in families {
        let ips = interfaces::private_ips(service, &interfaces, *family).await?;
        let internal =
            |ip: &std::net::IpAddr| Address::new(AddressKind::InternalIp, ip.to_string());
        machine.addresses.extend(ips.iter().map(internal));
        if *family == IpFamily::V4 {
            let rest = public_ip_and_names(service, &placement, optional).await;
            machine.addresses.extend(rest);
        }
    }
    let zone_id = || word(service, "placement/availability-zone-id", "a zone ID");
    if let Some(id) = optional.read(&[], zone_id).await {
        machine.extra_labels.insert(ZONE_ID_LABEL.to_owned(), id);
    }
    machine.zone = placement.zone;
    machine.region = placement.region;
    Ok(machine)
}

/// An item of one word. A VPC without DNS host names, for one, gives an empty public name.
async fn word(service: &Service, item: &str, what: &str) -> Result<Option<String>> {
    let found = service.filled(&path(item)).await?;
    found
        .map(|found| Ok(found.word(what)?.to_owned()))
        .transpose()
}

async fn ipv4(service: &Service, item: &str) -> Result<Option<std::net::IpAddr>> {
    let found = service.filled(&path(item)).await?;
    found
        .map(|found| found.ip_in(found.text()?, IpFamily::V4))
        .transpose()
}

async fn private_name(service: &Service, placement: &Placement) -> Result<Option<String>> {
    let hostname = hostname(service).await?;
    let private = placement.private_dns(&hostname);
    if is_dns_subdomain(&private.text) {
        return Ok(Some(private.text));
    }
    let cause = format!("{} is not a host name", quoted(&hostname.text));
    Err(MetadataError::new(hostname.place, cause).with_outlook(Outlook::Lasting))
}

async fn public_ip_and_names(
    service: &Service,
    placement: &Placement,
    optional: &mut OptionalReads,
) -> Vec<Address> {
    use AddressKind::{ExternalDns, ExternalIp, Hostname, InternalDns};

    let ip = optional
        .read(&[ExternalIp], || ipv4(service, "public-ipv4"))
        .await;
    let read = || private_name(service, placement);
    let private = optional.read(&[InternalDns, Hostname], read).await;
    let read = || word(service, "public-hostname", "a host name");
    let public = optional.read(&[ExternalDns], read).await;
    let entries = [
        (ExternalIp, ip.map(|ip| ip.to_string())),
        (InternalDns, private.clone()),
        (Hostname, private),
        (ExternalDns, public),
    ];
    let address = |(kind, text): (_, Option<String>)| Some(Address::new(kind, text?));
    entries.into_iter().filter_map(address).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_zone_gives_its_region() {
        for (zone, region) in [
            ("eu-west-1a", Some("eu-west-1")),
            ("us-gov-west-1a", Some("us-gov-west-1")),
            ("us-west-2-lax-1a", Some("us-west-2")),
            ("us-east-1-wl1-bos-wlz-1", Some("us-east-1")),
            ("eu-west-1", None),
            ("OK", None),
        ] {
            assert_eq!(region_of(zone), region, "{zone}");
        }
    }
}
