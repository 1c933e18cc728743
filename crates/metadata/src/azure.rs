//! Azure's instance metadata service, read as cloud-node-manager reads it.

use std::net::IpAddr;

use base64::{Engine, prelude::BASE64_STANDARD};
use kubemoor_model::{Address, AddressKind, AzureVm, IpFamily, Machine, ProviderId};
use serde::Deserialize;

use crate::{
    Identity, Result, identity::Name, reading::OptionalReads, service::Service, value::Value,
};

const INSTANCE: &str = "/metadata/instance?api-version=2021-10-01&format=json";
const LOAD_BALANCER: &str = "/metadata/loadbalancer?api-version=2020-10-01&format=json";
const USER_DATA: &str = "/metadata/instance/compute/userData?api-version=2021-10-01&format=text";

const SUB_FAULT_DOMAIN_LABEL: &str = "topology.kubernetes.azure.com/sub-fault-domain";
const INTERCONNECT_LABEL: &str = "topology.kubernetes.azure.com/interconnect-group";
const INTERCONNECT_TAG: &str = "Platform_Interconnect_Group";

#[derive(Deserialize)]
struct Instance {
    compute: Compute,
    #[serde(default)]
    network: Network,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Compute {
    resourceid: String,
    name: String,
    location: String,
    zone: String,
    platformfaultdomain: String,
    platformsubfaultdomain: String,
    vmsize: String,
    vmscalesetname: String,
    virtualmachinescaleset: Reference,
    osprofile: OsProfile,
    tagslist: Vec<Tag>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reference {
    id: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct OsProfile {
    computername: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Tag {
    name: String,
    value: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Network {
    interface: Vec<Interface>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Interface {
    ipv4: Stack,
    ipv6: Stack,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stack {
    ipaddress: Vec<IpPair>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct IpPair {
    privateipaddress: String,
    #[serde(alias = "frontendipaddress")]
    publicipaddress: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct BalancerDocument {
    loadbalancer: Balancer,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Balancer {
    publicipaddresses: Vec<IpPair>,
}

async fn instance(service: &Service) -> Result<(Value, Instance, ProviderId)> {
    let document = service.required(INSTANCE).await?;
    let instance: Instance = document.json()?;
    let resource = &instance.compute.resourceid;
    let id = ProviderId::azure(resource).filter(|_| resource.len() <= 512);
    let id = id.ok_or_else(|| document.is_not(resource, "a VM's resource ID"))?;
    Ok((document, instance, id))
}

pub(crate) async fn identity(service: &Service) -> Result<Identity> {
    let (document, Instance { compute, .. }, provider_id) = instance(service).await?;
    let vm = Name::new(&document.place, &compute.name);
    let hostname = Name::new(&document.place, &compute.osprofile.computername);
    let in_scale_set = matches!(
        provider_id.as_azure().map(|id| id.vm),
        Some(AzureVm::Uniform { .. })
    ) || !compute.vmscalesetname.is_empty()
        || !compute.virtualmachinescaleset.id.is_empty();
    // These are the names by which upstream's controller looks for a VM.
    let usual = match in_scale_set && !hostname.text.is_empty() {
        true => vec![hostname.clone()],
        false => vec![vm.clone(), hostname.clone()],
    };
    Ok(Identity {
        provider_id,
        usual: Ok(usual),
        hostname: Ok(hostname),
        instance: vm,
        private_dns: None,
    })
}

/// The name by which scheduled events refer to this VM.
pub(crate) async fn vm_name(service: &Service) -> Result<&String> {
    let read = || async {
        let (document, instance, _) = instance(service).await?;
        match instance.compute.name {
            name if name.is_empty() => Err(document.error("the VM has no name")),
            name => Ok(name),
        }
    };
    service.vm_name.get_or_try_init(read).await
}

pub(crate) async fn machine(
    service: &Service,
    node_name: &str,
    optional: &mut OptionalReads,
) -> Result<Machine> {
    let (document, Instance { compute, network }, id) = instance(service).await?;
    let mut machine = Machine::new(id);
    machine.region = document
        .word_in(&compute.location, "a location")?
        .to_lowercase();
    machine.zone = match compute.zone.as_str() {
        "" => compute.platformfaultdomain.to_lowercase(),
        zone => {
            let number: u32 = zone.parse().map_err(|_| document.is_not(zone, "a zone"))?;
            format!("{}-{number}", machine.region)
        }
    };
    machine.instance_type = compute.vmsize;
    let tag = compute
        .tagslist
        .into_iter()
        .find(|tag| tag.name == INTERCONNECT_TAG);
    let labels = [
        (SUB_FAULT_DOMAIN_LABEL, compute.platformsubfaultdomain),
        (INTERCONNECT_LABEL, tag.unwrap_or_default().value),
    ];
    for (key, value) in labels.into_iter().filter(|(_, value)| !value.is_empty()) {
        machine.extra_labels.insert(key.to_owned(), value);
    }

    machine.addresses = vec![Address::new(AddressKind::Hostname, node_name)];
    machine
        .addresses
        .extend(primary_addresses(service, &document, &network, optional).await?);
    let stacks = network
        .interface
        .iter()
        .flat_map(|nic| [&nic.ipv4, &nic.ipv6]);
    machine.spare_ips = stacks
        .flat_map(|stack| &stack.ipaddress)
        .filter_map(|pair| pair.privateipaddress.parse().ok())
        .filter(|ip| machine.internal_ip(IpFamily::of(*ip)) != Some(*ip))
        .collect();
    Ok(machine)
}

/// The first address of each family on the first NIC, each followed by its public IP.
async fn primary_addresses(
    service: &Service,
    document: &Value,
    network: &Network,
    optional: &mut OptionalReads,
) -> Result<Vec<Address>> {
    let first_nic = network.interface.first().into_iter();
    let primaries: Vec<_> = first_nic
        .flat_map(|nic| [(IpFamily::V4, &nic.ipv4), (IpFamily::V6, &nic.ipv6)])
        .filter_map(|(family, stack)| Some((family, stack.ipaddress.first()?)))
        .filter(|(_, pair)| !pair.privateipaddress.is_empty())
        .collect();
    if primaries.is_empty() {
        return Err(document.error("the first network interface has no private IP"));
    }
    let mut pairs = Vec::new();
    for (family, pair) in &primaries {
        let private = document.ip_in(&pair.privateipaddress, *family)?;
        pairs.push((
            private,
            checked_public(document, &pair.publicipaddress, private)?,
        ));
    }
    // A Standard public IP shows only in the load balancer's document.
    if pairs.iter().all(|(_, public)| public.is_none()) {
        let read = || async {
            let Some(balancer) = service.optional(LOAD_BALANCER).await? else {
                return Ok(Vec::new());
            };
            let frontends = pairs
                .iter()
                .map(|(private, _)| frontend_of(&balancer, *private));
            frontends.collect()
        };
        let frontends: Vec<_> = optional.read(&[AddressKind::ExternalIp], read).await;
        for ((_, public), frontend) in pairs.iter_mut().zip(frontends) {
            *public = frontend;
        }
    }
    let mut addresses = Vec::new();
    for ((_, pair), (_, public)) in primaries.into_iter().zip(pairs) {
        addresses.push(Address::new(
            AddressKind::InternalIp,
            &pair.privateipaddress,
        ));
        addresses.extend(public);
    }
    Ok(addresses)
}

/// The address `public`, which `source` gives for `private`, unless it is empty.
fn checked_public(source: &Value, public: &str, private: IpAddr) -> Result<Option<Address>> {
    if public.is_empty() {
        return Ok(None);
    }
    source.ip_in(public, IpFamily::of(private))?;
    Ok(Some(Address::new(AddressKind::ExternalIp, public)))
}

/// The public IP of a private one, if it has one.
fn frontend_of(balancer: &Value, private: IpAddr) -> Result<Option<Address>> {
    let document: BalancerDocument = balancer.json()?;
    let bare = |ip: &str| ip.trim_matches(['[', ']']).to_owned();
    let mut pairs = document.loadbalancer.publicipaddresses.iter();
    let found = pairs.find(|pair| bare(&pair.privateipaddress).parse() == Ok(private));
    let public = found.map(|pair| bare(&pair.publicipaddress));
    checked_public(balancer, &public.unwrap_or_default(), private)
}

pub(crate) async fn user_data(service: &Service) -> Result<Vec<u8>> {
    let Some(value) = service.optional(USER_DATA).await? else {
        return Ok(Vec::new());
    };
    let encoded: String = value.text()?.split_whitespace().collect();
    // The decoder's own error would quote a byte of what may be a secret.
    BASE64_STANDARD
        .decode(encoded)
        .map_err(|_| value.error("the user data is not base64"))
}
