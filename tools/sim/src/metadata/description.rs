//! The metadata of a plain machine with one network interface, from a few facts.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::Vector;
use crate::Machine;

impl Vector {
    /// The metadata of a simulated cloud's machine. It has nothing in `expect`.
    pub fn of(machine: &Machine) -> Result<Self> {
        let (scheme, path) = machine.provider_id.split_once("://").unwrap_or_default();
        let metadata = match (scheme, path.split('/').collect::<Vec<_>>().as_slice()) {
            ("aws", [.., id]) => aws(machine, id),
            ("azure", [_, _, subscription, _, group, .., name]) => {
                let mut compute = azure_compute(machine, path, name);
                compute["subscriptionId"] = json!(subscription);
                compute["resourceGroupName"] = json!(group);
                let address =
                    json!({"privateIpAddress": machine.primary_ip, "publicIpAddress": ""});
                let nic = json!({"ipv4": {"ipAddress": [address]}, "ipv6": {"ipAddress": []}});
                let instance = json!({"compute": compute, "network": {"interface": [nic]}});
                BTreeMap::from([("/metadata/instance".to_owned(), instance)])
            }
            ("gce", [project, _, name]) => gce(machine, project, name),
            _ => bail!("{} is no simulated cloud's ID", machine.provider_id),
        };
        Ok(Self {
            node: machine.node_name.clone(),
            metadata,
            ..Self::default()
        })
    }
}

fn aws(machine: &Machine, id: &str) -> BTreeMap<String, Value> {
    const MAC: &str = "02:00:00:00:00:01";
    let region = machine.zone.trim_end_matches(char::is_alphabetic);
    let ip = machine.primary_ip.to_string();
    let items = [
        ("instance-id", id),
        ("instance-type", &machine.instance_type),
        ("local-hostname", &machine.node_name),
        ("local-ipv4", &ip),
        ("mac", MAC),
        ("placement/availability-zone", &machine.zone),
        ("placement/region", region),
        (&format!("network/interfaces/macs/{MAC}/device-number"), "0"),
        (&format!("network/interfaces/macs/{MAC}/local-ipv4s"), &ip),
    ];
    let mut metadata = BTreeMap::from(
        items.map(|(item, text)| (format!("/latest/meta-data/{item}"), json!(text))),
    );
    let document = json!({"instanceId": id, "region": region, "availabilityZone": machine.zone});
    metadata.insert(
        "/latest/dynamic/instance-identity/document".into(),
        document,
    );
    metadata
}

fn azure_compute(machine: &Machine, resource: &str, last_segment: &str) -> Value {
    let set = resource.split_once("/virtualMachineScaleSets/");
    let set = set.and_then(|(_, rest)| rest.split('/').next());
    // A machine outside any zone has its fault domain for a label, which leaves the region open.
    let (location, zone, fault_domain) = match machine.zone.rsplit_once('-') {
        Some((location, zone)) => (location, zone, "0"),
        None => ("westeurope", "", machine.zone.as_str()),
    };
    json!({
        "resourceId": resource,
        "name": set.map_or(last_segment.to_owned(), |set| format!("{set}_{last_segment}")),
        "vmScaleSetName": set.unwrap_or_default(),
        "osProfile": {"computerName": machine.node_name},
        "location": location,
        "zone": zone,
        "platformFaultDomain": fault_domain,
        "vmSize": machine.instance_type,
    })
}

fn gce(machine: &Machine, project: &str, name: &str) -> BTreeMap<String, Value> {
    let nic = json!({"ip": machine.primary_ip, "network": "projects/1001/networks/default"});
    let tree = json!({
        "project": {"projectId": project, "numericProjectId": 1001, "attributes": {}},
        "instance": {
            "name": name,
            "hostname": format!("{name}.{}.c.{project}.internal", machine.zone),
            "zone": format!("projects/1001/zones/{}", machine.zone),
            "machineType": format!("projects/1001/machineTypes/{}", machine.instance_type),
            "networkInterfaces": [nic],
            "attributes": {},
            "preempted": "FALSE",
            "maintenanceEvent": "NONE",
        },
    });
    BTreeMap::from([("/computeMetadata/v1/".to_owned(), tree)])
}
