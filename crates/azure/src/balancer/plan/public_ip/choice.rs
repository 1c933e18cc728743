//! Which public IP a Service gets: the one that it names, the one that it has, or a new one.

use kubemoor_model::IpFamily;
use serde_json::{Value, json};

use super::{lacks_ip_tags, set_ip_tags};
use crate::balancer::{
    names::{Names, unused, version},
    observe::canonical,
    plan::{Planner, ServiceInput},
    resource::Json,
    resource::ownership::{CLUSTER_TAG, SERVICES_TAG, holders},
    spec::{FamilySpec, Spec},
};

impl Planner<'_> {
    /// The IP for one family, which may have to be created. `None` while its namesake must go first.
    pub(super) fn choose(
        &self,
        input: &ServiceInput,
        spec: &Spec,
        family_spec: &FamilySpec,
        held: &[&Value],
    ) -> Result<Option<Value>, String> {
        let (group, cluster) = (&spec.ip_group, &self.intent.cluster_name);
        let collection = self.settings.collection(group, "publicIPAddresses");
        let start = format!("{}/", collection.to_lowercase());
        let named = |name: &str| {
            self.cloud
                .ips
                .get(&format!("{start}{}", name.to_lowercase()))
        };
        let is_here = |ip: &&Value| ip.key().starts_with(&start);
        let supplied = match (
            &family_spec.ip_name,
            &family_spec.prefix_id,
            family_spec.address,
        ) {
            (Some(name), ..) => Some((named(name), name.clone())),
            (None, None, Some(address)) => {
                let address = address.to_string();
                let mut having = self
                    .cloud
                    .ips
                    .values()
                    .filter(|ip| canonical(ip.property("ipAddress").text()) == address);
                Some((having.find(is_here), address))
            }
            _ => None,
        };
        if let Some((ip, name)) = supplied {
            let ip = ip.ok_or_else(|| format!("resource group {group} has no public IP {name}"))?;
            return match family_of(ip) == family_spec.family {
                true => Ok(Some(ip.clone())),
                false => Err(format!(
                    "the public IP {name} is not {}",
                    version(family_spec.family)
                )),
            };
        }
        let name = Names::new(input.service, None, family_spec.family)
            .public_ip(cluster, family_spec.prefix_id.as_deref());
        // Its name may be from before the Service gained or lost a family.
        let base = input.service.balancer_name();
        let is_from_prefix = |ip: &Value| {
            family_spec.prefix_id.as_ref().is_none_or(|prefix| {
                ip["name"].is(&name) || ip.property("publicIPPrefix")["id"].is(prefix)
            })
        };
        let earlier = held
            .iter()
            .copied()
            .filter(is_here)
            .filter(|ip| ip["name"].text().contains(&base));
        let mut candidates = named(&name).into_iter().chain(earlier);
        if let Some(own) =
            candidates.find(|ip| family_of(ip) == family_spec.family && is_from_prefix(ip))
        {
            let is_only_its = holders(own, cluster) == [input.service.qualified_name()];
            let must_go = is_only_its && !self.settings.mutates_ip_tags && lacks_ip_tags(own, spec);
            return Ok((!must_go).then(|| own.clone()));
        }
        let name = unused(&name, |name| named(name).is_some());
        let mut ip = self.settings.new_resource();
        ip["id"] = format!("{collection}/{name}").into();
        ip["name"] = name.into();
        ip["tags"] =
            json!({SERVICES_TAG[0]: input.service.qualified_name(), CLUSTER_TAG[0]: cluster});
        ip["properties"] = json!({"publicIPAllocationMethod": "Static", "publicIPAddressVersion": version(family_spec.family)});
        if let Some(prefix) = &family_spec.prefix_id {
            ip["properties"]["publicIPPrefix"] = json!({"id": prefix});
        }
        if !self.cloud.zones.is_empty() {
            ip["zones"] = json!(self.cloud.zones);
        }
        set_ip_tags(&mut ip, spec);
        Ok(Some(ip))
    }
}

fn family_of(ip: &Value) -> IpFamily {
    match ip.property("publicIPAddressVersion").is("IPv6")
        || ip.property("ipAddress").text().contains(':')
    {
        true => IpFamily::V6,
        false => IpFamily::V4,
    }
}
