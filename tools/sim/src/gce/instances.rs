//! Instances.

use std::{
    cell::RefCell,
    net::{Ipv4Addr, Ipv6Addr},
};

use jiff::{Timestamp, tz::Offset};
use serde_json::{Map, Value, json};
use tokio::time::Instant;

use super::{LINK_BASE, Layout, REGION, ZONES, listing::Resource, mask::Mask};
use crate::Machine;

const MACHINE_TYPE: &str = "n2-standard-4";
pub(super) const SCHEMA: &str = "kind,id,creationTimestamp,name,tags(items),machineType,status,\
    zone,canIpForward,disks,metadata,scheduling,selfLink,networkInterfaces(name,network,\
    subnetwork,networkIP,accessConfigs(name,type,natIP),aliasIpRanges(ipCidrRange,\
    subnetworkRangeName),ipv6Address,ipv6AccessType,ipv6AccessConfigs(externalIpv6))";
const FIELDS: [&str; 14] = [
    "kind",
    "id",
    "creationTimestamp",
    "name",
    "tags",
    "machineType",
    "status",
    "zone",
    "canIpForward",
    "networkInterfaces",
    "disks",
    "metadata",
    "scheduling",
    "selfLink",
];

pub(super) struct Instance {
    pub(super) name: String,
    pub(super) zone: &'static str,
    pub(super) born: Instant,
    layout: Layout,
    /// Counts every instance ever made, and so gives each its ID and addresses.
    serial: u32,
    created: Timestamp,
    settings: Settings,
    /// The last answer. A benchmark asks thousands of instances the same thing again and again.
    rendered: RefCell<Option<(u64, String)>>,
}

/// What a test can change about a GCE instance.
#[derive(Clone, Debug)]
pub struct Settings {
    /// `RUNNING`, `TERMINATED`, `SUSPENDED` and so on.
    pub status: &'static str,
    /// Whether it may be a route's next hop.
    pub can_ip_forward: bool,
    /// Whether its interface has an internal IPv6 address too.
    pub dual_stack: bool,
    /// Whether its interface has an alias range for pods.
    pub alias_range: bool,
    /// Its network tags. At first it has one, which the names of numbered instances start with.
    pub tags: Vec<String>,
    /// The subnet of its interface: `nodes` at first, or `balancers`. Its address stays the same.
    pub subnet: &'static str,
}

impl Instance {
    pub(super) fn new(layout: Layout, serial: u32, name: String, zone: &'static str) -> Self {
        Self {
            name,
            zone,
            born: Instant::now(),
            layout,
            serial,
            created: Timestamp::now(),
            settings: Settings {
                status: "RUNNING",
                can_ip_forward: true,
                dual_stack: false,
                alias_range: true,
                tags: vec![format!("{}-node", layout.project)],
                subnet: "nodes",
            },
            rendered: RefCell::default(),
        }
    }

    /// The next instance of a cluster that is spread evenly over the zones.
    pub(super) fn numbered(layout: Layout, serial: u32) -> Self {
        let name = format!("{}-node-{serial:05}", layout.project);
        Self::new(layout, serial, name, ZONES[serial as usize % ZONES.len()])
    }

    pub(super) fn settings(&self) -> &Settings {
        &self.settings
    }

    pub(super) fn settings_mut(&mut self) -> &mut Settings {
        self.rendered.take();
        &mut self.settings
    }

    pub(super) fn machine(&self) -> Machine {
        Machine {
            node_name: self.name.clone(),
            provider_id: format!("gce://{}/{}/{}", self.layout.project, self.zone, self.name),
            primary_ip: self.address().into(),
            zone: self.zone.to_owned(),
            instance_type: MACHINE_TYPE.to_owned(),
        }
    }

    pub(super) fn link(&self) -> String {
        format!("{}/instances/{}", self.zone_link(), self.name)
    }

    pub(super) fn subnet_link(&self) -> String {
        let (host, name) = (self.layout.network_project, self.settings.subnet);
        format!("{LINK_BASE}projects/{host}/regions/{REGION}/subnetworks/{name}")
    }

    fn zone_link(&self) -> String {
        format!(
            "{LINK_BASE}projects/{}/zones/{}",
            self.layout.project, self.zone
        )
    }

    pub(super) fn address(&self) -> Ipv4Addr {
        Ipv4Addr::from_bits(Ipv4Addr::new(10, 132, 0, 2).to_bits() + self.serial)
    }

    fn field(&self, name: &str) -> Value {
        match name {
            "kind" => "compute#instance".into(),
            "id" => format!("9300000000{:09}", self.serial).into(),
            "creationTimestamp" => {
                let pacific = self.created.display_with_offset(Offset::constant(-8));
                format!("{pacific:.3}").into()
            }
            "name" => self.name.as_str().into(),
            "tags" => json!({"items": self.settings.tags}),
            "machineType" => format!("{}/machineTypes/{MACHINE_TYPE}", self.zone_link()).into(),
            "status" => self.settings.status.into(),
            "zone" => self.zone_link().into(),
            "canIpForward" => self.settings.can_ip_forward.into(),
            "networkInterfaces" => Value::Array(vec![self.interface()]),
            "disks" => json!([{
                "boot": true,
                "type": "PERSISTENT",
                "source": format!("{}/disks/{}", self.zone_link(), self.name),
            }]),
            "metadata" => json!({"items": [{"key": "user-data", "value": "#cloud-config\n"}]}),
            "scheduling" => json!({"automaticRestart": true, "onHostMaintenance": "MIGRATE"}),
            _ => self.link().into(),
        }
    }

    fn interface(&self) -> Value {
        let alias = Ipv4Addr::from_bits(Ipv4Addr::new(10, 64, 0, 0).to_bits() + (self.serial << 8));
        let mut nic = json!({
            "name": "nic0",
            "network": self.layout.network_link(),
            "subnetwork": self.subnet_link(),
            "networkIP": self.address().to_string(),
            "accessConfigs": [{"name": "external-nat", "type": "ONE_TO_ONE_NAT"}],
        });
        if self.settings.alias_range {
            nic["aliasIpRanges"] =
                json!([{"ipCidrRange": format!("{alias}/24"), "subnetworkRangeName": "pods"}]);
        }
        // A stopped instance gives its ephemeral address back, but keeps the access config.
        if self.settings.status == "RUNNING" {
            let public = Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 2).to_bits() + self.serial);
            nic["accessConfigs"][0]["natIP"] = public.to_string().into();
        }
        if self.settings.dual_stack {
            let address =
                Ipv6Addr::from_bits(0xfd20_0001 << 96 | u128::from(self.serial + 1) << 32);
            let groups = address.segments().map(|group| format!("{group:x}"));
            nic["ipv6AccessType"] = "INTERNAL".into();
            nic["ipv6Address"] = groups.join(":").into();
        }
        nic
    }
}

impl Resource for Instance {
    fn text(&self, field: &str) -> Option<&str> {
        match field {
            "name" => Some(&self.name),
            "status" => Some(self.settings.status),
            _ => None,
        }
    }

    fn render(&self, mask: &Mask, fingerprint: u64) -> String {
        let mut rendered = self.rendered.borrow_mut();
        rendered.take_if(|(old, _)| *old != fingerprint);
        let (_, text) = rendered.get_or_insert_with(|| {
            let chosen = FIELDS.into_iter().filter_map(|name| {
                let inner = mask.within(name)?;
                let mut value = self.field(name);
                inner.apply(&mut value);
                Some((name.to_owned(), value))
            });
            (
                fingerprint,
                Value::Object(Map::from_iter(chosen)).to_string(),
            )
        });
        text.clone()
    }
}
