//! What a Service asks for, checked. Any fault refuses the whole Service, which keeps what it has.

mod access;
pub(super) mod keys;
mod listeners;

use std::{collections::BTreeMap, net::IpAddr, ops::RangeInclusive};

pub(super) use access::{Access, transport};
use kubemoor_model::{
    IpFamily,
    services::{Remark, Service},
};
pub(super) use listeners::Listener;

use super::{
    names::Names,
    settings::{Settings, Side},
};
use crate::arm::is_name;

pub(super) struct Spec {
    pub(super) side: Side,
    /// The subnet that an annotation names.
    pub(super) subnet: Option<String>,
    /// The resource group of its public IPs, in lower case.
    pub(super) ip_group: String,
    /// IPv4 first.
    pub(super) families: Vec<FamilySpec>,
    /// An empty label asks for none.
    pub(super) dns_label: Option<String>,
    pub(super) tags: BTreeMap<String, String>,
    pub(super) ip_tags: Option<BTreeMap<String, String>>,
    pub(super) additional_ips: Vec<IpAddr>,
    pub(super) floating_ip: bool,
    pub(super) access: Access,
}

/// What it asks for in one family.
pub(super) struct FamilySpec {
    pub(super) family: IpFamily,
    pub(super) address: Option<IpAddr>,
    pub(super) ip_name: Option<String>,
    pub(super) prefix_id: Option<String>,
    pub(super) listeners: Vec<Listener>,
}

impl Spec {
    pub(super) fn read(service: &Service, settings: &Settings) -> Result<Self, String> {
        if let names @ [_, ..] = &unsupported(service)[..] {
            return Err(format!("not supported: {}", names.join(", ")));
        }
        service.check_lists()?;
        let annotations = Annotations(service);
        let side = side(service)?;
        let subnet = annotations
            .name(keys::SUBNET)
            .or_else(|fault| match side {
                Side::Internal => Err(fault),
                Side::Public => Ok(None),
            })?
            .filter(|_| side == Side::Internal);
        let needs_vnet = side == Side::Internal || settings.by_address;
        for (is_missing, key) in [
            (settings.location.is_none(), "location"),
            (settings.security_group.is_none(), "securityGroupName"),
            (needs_vnet && settings.vnet.is_none(), "vnetName"),
            (
                side == Side::Internal && subnet.is_none() && settings.subnet.is_none(),
                "subnetName",
            ),
        ] {
            if is_missing {
                return Err(format!("the cloud config has no usable {key}"));
            }
        }
        let mut families = service.families.clone();
        families.sort();
        if families.is_empty() {
            families.push(IpFamily::V4);
        }
        let family_spec = |family| {
            let names = Names::new(service, subnet, family);
            Ok::<_, String>(FamilySpec {
                family,
                address: annotations.address(family)?,
                ip_name: annotations
                    .name(annotations.key_for(family, keys::IP_NAME))?
                    .map(str::to_owned),
                prefix_id: annotations
                    .text(annotations.key_for(family, keys::PREFIX_ID))
                    .map(str::to_owned),
                listeners: listeners::read(annotations, settings, side, family, &names)?,
            })
        };
        Ok(Self {
            side,
            subnet: subnet.map(str::to_owned),
            ip_group: annotations
                .name(keys::IP_GROUP)?
                .unwrap_or(&settings.group)
                .to_lowercase(),
            families: families
                .into_iter()
                .map(family_spec)
                .collect::<Result<_, _>>()?,
            dns_label: annotations
                .raw(keys::DNS_LABEL)
                .map(|label| label.trim().to_owned()),
            tags: annotations.pairs(keys::TAGS).unwrap_or_default(),
            ip_tags: annotations.pairs(keys::IP_TAGS),
            additional_ips: annotations.additional_ips().collect::<Result<_, _>>()?,
            floating_ip: !annotations.flag(keys::NO_FLOATING_IP),
            access: Access::read(annotations, side)?,
        })
    }

    /// The ID of the subnet of an internal Service.
    pub(super) fn subnet_id(&self, settings: &Settings) -> Option<String> {
        let name = self.subnet.as_ref().or(settings.subnet.as_ref())?;
        let vnet = settings
            .vnet
            .as_ref()
            .filter(|_| self.side == Side::Internal)?;
        Some(format!("{vnet}/subnets/{name}"))
    }
}

pub(super) fn side(service: &Service) -> Result<Side, String> {
    match Annotations(service).raw(keys::INTERNAL) {
        Some("true") => Ok(Side::Internal),
        None => Ok(Side::Public),
        Some(value) if value.eq_ignore_ascii_case("false") => Ok(Side::Public),
        Some(value) => Err(fault(
            keys::INTERNAL,
            value,
            "\"true\" or \"false\", in lower case",
        )),
    }
}

pub(super) fn unsupported(service: &Service) -> Vec<String> {
    let annotations = Annotations(service);
    let asked = [
        (keys::PRIVATE_LINK, annotations.flag(keys::PRIVATE_LINK)),
        (
            keys::CONFIGURATIONS,
            annotations.text(keys::CONFIGURATIONS).is_some(),
        ),
    ];
    asked
        .into_iter()
        .filter(|(_, asked)| *asked)
        .map(|(key, _)| format!("{}{key}", keys::PREFIX))
        .collect()
}

/// What the owner of a served Service should know.
pub(super) fn remarks(service: &Service) -> Vec<Remark> {
    let remark = |_| Remark {
        warning: true,
        reason: "IgnoredAnnotation",
        message: format!(
            "{}{} has no effect on a Standard load balancer",
            keys::PREFIX,
            keys::MODE
        ),
    };
    Annotations(service)
        .text(keys::MODE)
        .map(remark)
        .into_iter()
        .collect()
}

fn fault(key: &str, value: &str, expected: &str) -> String {
    let value: String = value.chars().take(100).collect();
    format!("{}{key} has {value:?}; expected {expected}", keys::PREFIX)
}

/// A Service's annotations, by their names after [`keys::PREFIX`].
#[derive(Clone, Copy)]
pub(super) struct Annotations<'a>(pub(super) &'a Service);

impl<'a> Annotations<'a> {
    fn raw(self, key: &str) -> Option<&'a str> {
        self.0.annotation(&format!("{}{key}", keys::PREFIX))
    }

    pub(super) fn text(self, key: &str) -> Option<&'a str> {
        self.raw(key).map(str::trim).filter(|text| !text.is_empty())
    }

    pub(super) fn flag(self, key: &str) -> bool {
        self.text(key)
            .is_some_and(|text| text.eq_ignore_ascii_case("true"))
    }

    /// Text that goes into the path of a URL.
    pub(super) fn name(self, key: &str) -> Result<Option<&'a str>, String> {
        match self.text(key) {
            Some(text) if !is_name(text) => {
                Err(fault(key, text, "a plain name, not a resource ID"))
            }
            name => Ok(name),
        }
    }

    fn number(self, key: &str, range: RangeInclusive<u16>) -> Result<Option<u16>, String> {
        let parse = |text: &str| {
            let expected = || format!("a whole number from {} to {}", range.start(), range.end());
            let number = text
                .trim()
                .parse()
                .ok()
                .filter(|number| range.contains(number));
            number.ok_or_else(|| fault(key, text, &expected()))
        };
        self.raw(key).map(parse).transpose()
    }

    /// Like upstream, this skips an item that is not `NAME=VALUE`.
    fn pairs(self, key: &str) -> Option<BTreeMap<String, String>> {
        let pair = |item: &str| match item.split('=').map(str::trim).collect::<Vec<_>>()[..] {
            [name, value] if !name.is_empty() => Some((name.to_owned(), value.to_owned())),
            _ => None,
        };
        Some(self.raw(key)?.split(',').filter_map(pair).collect())
    }

    /// Which of an annotation's twins counts. A Service with only IPv6 may use either.
    pub(super) fn key_for(self, family: IpFamily, [ipv4, ipv6]: [&'static str; 2]) -> &'static str {
        match family {
            IpFamily::V6 if self.0.families.len() > 1 || self.text(ipv6).is_some() => ipv6,
            _ => ipv4,
        }
    }

    fn address(self, family: IpFamily) -> Result<Option<IpAddr>, String> {
        let [ipv4, ipv6] = keys::ADDRESS;
        let key = if family == IpFamily::V4 { ipv4 } else { ipv6 };
        let fits = |ip: &IpAddr| IpFamily::of(*ip) == family;
        if let Some(text) = self.text(key) {
            let address = text.parse().ok().filter(fits);
            return address
                .map(Some)
                .ok_or_else(|| fault(key, text, "an address of that family"));
        }
        let Some(text) = self
            .0
            .load_balancer_ip
            .as_deref()
            .filter(|text| !text.is_empty())
        else {
            return Ok(None);
        };
        let address = text
            .trim()
            .parse()
            .map_err(|_| format!("spec.loadBalancerIP: {text:?} is not an IP address"))?;
        Ok(Some(address).filter(fits))
    }

    pub(super) fn additional_ips(self) -> impl Iterator<Item = Result<IpAddr, String>> + use<'a> {
        let items = self
            .text(keys::ADDITIONAL_IPS)
            .into_iter()
            .flat_map(|list| list.split(','));
        items.map(|item| {
            item.trim()
                .parse()
                .map_err(|_| fault(keys::ADDITIONAL_IPS, item, "IP addresses"))
        })
    }
}
