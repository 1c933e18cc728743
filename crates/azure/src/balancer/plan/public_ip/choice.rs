//! Which public IP a Service gets: the one that it names, the one that it has, or a new one.

use kubemoor_model::IpFamily;
use serde_json::{Value, json};

use super::{lacks_ip_tags, set_ip_tags};
use crate::balancer::{
    names::{unused, version},
    observe::is_private,
    plan::{Planner, ServiceInput, published},
    resource::{self, CLUSTER_TAG, Json, ResourceId, SERVICES_TAG, holders},
    spec::{FamilySpec, Spec, keys},
};

impl Planner<'_> {
    /// The IP for one family, which may have to be created. It is `None` while an old IP must
    /// be deleted first, because the Service asks for other IP tags.
    pub(super) fn choose_ip(
        &self,
        input: &ServiceInput,
        spec: &Spec,
        asked: &FamilySpec,
        held: &[&Value],
    ) -> Result<Option<Value>, String> {
        let (group, cluster) = (&input.basics.ip_group, &self.intent.cluster_name);
        let collection = self.settings.collection(group, "publicIPAddresses");
        let named =
            |name: &str| (self.cloud.ips).get(&ResourceId::new(&format!("{collection}/{name}")));
        let is_here = |ip: &&Value| ip.key().group() == Some(group);
        let supplied = match (&asked.ip_name, &asked.names.prefix_id, asked.address) {
            (Some(name), ..) => Some((named(name), name.clone())),
            (None, None, Some(address)) => {
                let found = (self.ip_index.at(&address.to_string()).iter().copied()).find(is_here);
                Some((found, address.to_string()))
            }
            _ => None,
        };
        if let Some((ip, name)) = supplied {
            // Users' alerts match upstream's words for a private address.
            let ip = ip.ok_or_else(|| match is_private(&name) {
                true => format!(
                    "a public Service cannot use non-public LoadBalancer IP \"{name}\"; {} makes it an internal one",
                    keys::INTERNAL
                ),
                false => format!("resource group {group} has no public IP {name}"),
            })?;
            self.check_usable(ip)?;
            return match family_of(ip) == asked.family {
                true => Ok(Some(ip.clone())),
                false => Err(format!(
                    "the public IP {name} is not {}",
                    version(asked.family)
                )),
            };
        }
        let (name, prefix) = (asked.names.public_ip(cluster), &asked.names.prefix_id);
        let fits = |ip: &&Value| {
            let is_from = |prefix: &String| {
                ip["name"].is(&name) || ip.property("publicIPPrefix")["id"].is(prefix)
            };
            family_of(ip) == asked.family && prefix.iter().all(is_from)
        };
        // The name of its IP may be from before the Service gained or lost a family.
        let earlier = held.iter().copied().filter(is_here);
        let earlier = earlier.filter(|ip| ip.name().contains(&asked.names.base));
        let candidates = named(&name).into_iter().chain(earlier).filter(fits);
        let is_unknown =
            |ip: &&Value| published(input.service).all(|it| Some(it) != ip.address("ipAddress"));
        let holder = input.service.qualified_name();
        if let Some(own) = candidates.min_by_key(is_unknown) {
            self.check_usable(own)?;
            let is_only_its = holders(own, cluster) == [&holder];
            let must_go = is_only_its && !self.settings.mutates_ip_tags && lacks_ip_tags(own, spec);
            return Ok((!must_go).then(|| own.clone()));
        }
        let name = unused(&name, |name| named(name).is_some());
        let mut ip = self.settings.new_resource();
        ip["id"] = format!("{collection}/{name}").into();
        ip["name"] = name.into();
        ip["tags"] = json!({SERVICES_TAG[0]: holder, CLUSTER_TAG[0]: cluster});
        ip["properties"] = json!({"publicIPAllocationMethod": "Static", "publicIPAddressVersion": version(asked.family)});
        if let Some(prefix) = prefix {
            ip["properties"]["publicIPPrefix"] = json!({"id": prefix});
        }
        if !self.cloud.zones.is_empty() {
            ip["zones"] = json!(self.cloud.zones);
        }
        set_ip_tags(&mut ip, spec);
        Ok(Some(ip))
    }

    /// Refuses an IP that our load balancer could not take, so that nothing is written to it.
    fn check_usable(&self, ip: &Value) -> Result<(), String> {
        let fold = |name: &str| name.replace(' ', "").to_lowercase();
        let is_far = (ip["location"]
            .as_str()
            .zip(self.settings.location.as_deref()))
        .is_some_and(|(its, ours)| fold(its) != fold(ours));
        let is_attached = !ip.property("ipConfiguration").is_null();
        let why = if self.is_used_elsewhere(ip) {
            "is in use by something else"
        } else if !is_attached
            && (is_far || ip["sku"]["name"].is("Basic") || ip["sku"]["tier"].is("Global"))
        {
            "is not a Standard one of the cluster's region"
        } else {
            return Ok(());
        };
        Err(format!("the public IP {} {why}", ip.name()))
    }
}

fn family_of(ip: &Value) -> IpFamily {
    resource::family_of(ip, "publicIPAddressVersion", "ipAddress")
}
