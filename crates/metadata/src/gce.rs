//! GCE's metadata server, put as the Compute API would put it.
//!
//! Items are read one by one, since the whole tree holds every attribute, secrets included.

use std::{net::IpAddr, time::Duration};

use kubemoor_model::{Address, AddressKind, IpFamily, Machine, ProviderId};
use serde::Deserialize;

use crate::{
    Identity, Result,
    identity::Name,
    retry::sparingly,
    service::{Limits, Service},
    value::Value,
};

const WAIT_SECONDS: u64 = 60;
/// Attributes total 512 KiB at most, and JSON may spend six bytes on one.
const ATTRIBUTES_LIMIT: usize = 4 << 20;

pub(crate) fn path(item: &str) -> String {
    format!("/computeMetadata/v1/{item}")
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Interface {
    ip: String,
    ipv6s: Vec<String>,
    accessconfigs: Vec<AccessConfig>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AccessConfig {
    externalip: String,
}

/// The provider ID, the zone and the instance's name.
async fn locate(service: &Service) -> Result<(ProviderId, String, Name)> {
    let project = service.required(&path("project/project-id")).await?;
    let zone = service.required(&path("instance/zone")).await?;
    let name = service.required(&path("instance/name")).await?;
    let zone_name = last_segment(&zone, "a zone")?;
    if !zone_name.contains('-') {
        return Err(zone.is_not(zone_name, "a zone"));
    }
    let instance = name.word("an instance name")?;
    let id = ProviderId::gce(project.word("a project ID")?, zone_name, instance);
    Ok((id, zone_name.to_owned(), Name::new(&name.place, instance)))
}

/// The end of a path such as `projects/1/zones/us-central1-b`.
fn last_segment<'a>(value: &'a Value, what: &str) -> Result<&'a str> {
    let mut last = "";
    for segment in value.filled_text()?.split('/') {
        last = value.word_in(segment, what)?;
    }
    Ok(last)
}

pub(crate) async fn identity(service: &Service) -> Result<Identity> {
    let (provider_id, _, instance) = locate(service).await?;
    let item = path("instance/hostname");
    let hostname = async {
        let found = service.required(&item).await?;
        Ok(Name::new(&found.place, found.text()?))
    };
    Ok(Identity {
        provider_id,
        usual: Ok(vec![instance.clone()]),
        hostname: sparingly(hostname).await,
        instance,
        private_dns: None,
    })
}

pub(crate) async fn machine(service: &Service, families: &[IpFamily]) -> Result<Machine> {
    let (id, zone, _) = locate(service).await?;
    let mut machine = Machine::new(id);
    let machine_type = service.required(&path("instance/machine-type")).await?;
    machine.instance_type = last_segment(&machine_type, "a machine type")?.to_owned();
    machine.region = zone.rsplit_once('-').unwrap_or_default().0.to_owned();
    machine.zone = zone;
    let interfaces = path("instance/network-interfaces/?recursive=true");
    machine.addresses = addresses(&service.required(&interfaces).await?)?;
    // Upstream orders the families and drops neither.
    let first = families.first().copied().unwrap_or(IpFamily::V4);
    machine
        .addresses
        .sort_by_key(|address| address.ip().map(IpFamily::of) != Some(first));
    Ok(machine)
}

/// Addresses keep their spelling, which is the API's too.
fn addresses(document: &Value) -> Result<Vec<Address>> {
    let mut addresses = Vec::new();
    for interface in document.json::<Vec<Interface>>()? {
        let public = interface.accessconfigs.into_iter();
        let ipv4 = std::iter::once((AddressKind::InternalIp, interface.ip))
            .chain(public.map(|config| (AddressKind::ExternalIp, config.externalip)));
        for (kind, ip) in ipv4.filter(|(_, ip)| !ip.is_empty()) {
            document.ip_in(&ip, IpFamily::V4)?;
            addresses.push(Address::new(kind, ip));
        }
        for ip in interface.ipv6s.iter().filter(|ip| !ip.is_empty()) {
            if !is_direct_path(document.ip_in(ip, IpFamily::V6)?) {
                addresses.push(Address::new(AddressKind::InternalIp, ip));
                break;
            }
        }
    }
    if addresses.is_empty() {
        return Err(document.error("no network interface has an address"));
    }
    Ok(addresses)
}

/// 2001:4860:8040::/42 leads to Google's own services. The API doesn't list it as the VM's.
fn is_direct_path(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if matches!(ip.segments(), [0x2001, 0x4860, 0x8040..=0x807f, ..]))
}

/// A long poll on one instance attribute.
///
/// It waits on the folder of attributes, because a key that is not set can't be waited on.
pub struct AttributeWatch<'a> {
    service: &'a Service,
    key: &'a str,
    etag: Option<String>,
}

impl<'a> AttributeWatch<'a> {
    pub(crate) fn new(service: &'a Service, key: &'a str) -> Self {
        Self {
            service,
            key,
            etag: None,
        }
    }

    /// The attribute's value, empty if it is not set. The first call, and the first after a
    /// failure, answer at once. The others wait for any attribute to change, or for a minute.
    pub async fn next(&mut self) -> Result<String> {
        let mut item = path("instance/attributes/?recursive=true");
        let mut limits = Limits {
            bytes: ATTRIBUTES_LIMIT,
            ..Limits::USUAL
        };
        if let Some(etag) = self.etag.take() {
            let etag: String = url::form_urlencoded::byte_serialize(etag.as_bytes()).collect();
            item += &format!("&wait_for_change=true&last_etag={etag}&timeout_sec={WAIT_SECONDS}");
            limits.time += Duration::from_secs(WAIT_SECONDS);
        }
        let Some(folder) = self.service.get(&item, limits).await? else {
            // Believe the 404 only from a server that knows the instance.
            self.service.required(&path("instance/name")).await?;
            return Ok(String::new());
        };
        let serde_json::Value::Object(mut attributes) = folder.raw_json()? else {
            return Err(folder.error("the reply is not a JSON object"));
        };
        let value = match attributes.remove(self.key) {
            None => String::new(),
            Some(serde_json::Value::String(value)) => value,
            Some(_) => return Err(folder.error(format!("{} is not text", self.key))),
        };
        self.etag = folder.etag;
        Ok(value)
    }
}
