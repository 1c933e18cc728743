//! OpenStack's metadata, from a mounted config drive or else from the service.

use std::{io::ErrorKind, path::PathBuf};

use kubemoor_input::file;
use kubemoor_model::{Address, AddressKind, IpFamily, Machine, ProviderId};
use serde::Deserialize;

use crate::{
    Identity, MetadataError, Result, identity::Name, reading::OptionalReads, service::Service,
    value::Value,
};

const DOCUMENT: &str = "openstack/latest/meta_data.json";

#[derive(Default)]
pub(crate) struct Settings {
    pub(crate) config_drive: Option<PathBuf>,
    pub(crate) region: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Server {
    uuid: String,
    name: String,
    hostname: String,
    availability_zone: String,
}

#[derive(Deserialize)]
struct Ec2Document {
    #[serde(default, rename = "local-ipv4")]
    local_ipv4: String,
}

impl Settings {
    fn file(&self, name: &str) -> Result<Option<Value>> {
        let Some(path) = self.config_drive.as_ref().map(|drive| drive.join(name)) else {
            return Ok(None);
        };
        let place = path.display().to_string();
        match file::read(path, file::SMALL) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(MetadataError::new(place, error.to_string())),
            Ok(body) => Ok(Some(Value::file(place, body))),
        }
    }

    fn parse(&self, document: &Value) -> Result<(ProviderId, Server)> {
        let server: Server = document.json()?;
        let groups = server.uuid.split('-').map(str::len);
        let is_hex = server
            .uuid
            .chars()
            .all(|c| c.is_ascii_hexdigit() || c == '-');
        if !is_hex || !groups.eq([8, 4, 4, 4, 12]) {
            return Err(document.is_not(&server.uuid, "a server's UUID"));
        }
        Ok((ProviderId::openstack(&self.region, &server.uuid), server))
    }
}

pub(crate) async fn identity(service: &Service, settings: &Settings) -> Result<Identity> {
    let document = match settings.file(DOCUMENT)? {
        Some(file) => file,
        None => service.required(&format!("/{DOCUMENT}")).await?,
    };
    let (provider_id, server) = settings.parse(&document)?;
    let name = Name::new(&document.place, &server.name);
    // A server's name may be any text, of which Nova makes a valid host name.
    let hostname = Name::new(&document.place, &server.hostname);
    Ok(Identity {
        provider_id,
        usual: Ok(vec![name.clone(), hostname.shortened()]),
        hostname: Ok(hostname),
        instance: name,
        private_dns: None,
    })
}

/// Only the zone and the primary IPv4 address: the rest is known to Nova and Neutron alone.
pub(crate) async fn machine(
    service: &Service,
    settings: &Settings,
    optional: &mut OptionalReads,
) -> Result<Machine> {
    let (document, is_on_drive) = match settings.file(DOCUMENT)? {
        Some(file) => (file, true),
        None => (service.required(&format!("/{DOCUMENT}")).await?, false),
    };
    let read_ip = || async {
        let ip = if is_on_drive {
            let ec2 = settings.file("ec2/latest/meta-data.json")?;
            ec2.map(|ec2| internal_ip(&ec2, &ec2.json::<Ec2Document>()?.local_ipv4))
        } else {
            let item = service.optional("/latest/meta-data/local-ipv4").await?;
            item.map(|item| internal_ip(&item, item.text()?))
        };
        Ok(ip.transpose()?.flatten())
    };
    let (id, server) = settings.parse(&document)?;
    let mut machine = Machine::new(id);
    machine.region = settings.region.clone();
    machine.zone = server.availability_zone;
    let ip = optional.read(&[AddressKind::InternalIp], read_ip).await;
    machine.addresses.extend(ip);
    Ok(machine)
}

fn internal_ip(source: &Value, text: &str) -> Result<Option<Address>> {
    if text.is_empty() {
        return Ok(None);
    }
    source.ip_in(text, IpFamily::V4)?;
    Ok(Some(Address::new(AddressKind::InternalIp, text)))
}
