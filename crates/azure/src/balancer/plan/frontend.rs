//! Frontends: which one holds a Service's address, and what a new one looks like.

use std::net::IpAddr;

use kubemoor_model::{IpFamily, Standing, services::Service};
use serde_json::{Value, json};

use super::{Blocker, FamilyIp, ServiceInput, balancer::BalancerDraft};
use crate::balancer::{
    names::{Names, version},
    observe::canonical,
    resource::ownership::is_named_for,
    resource::{Balancer, FRONTENDS, Json, RULES, short_id},
    spec::{Listener, Spec},
};

/// The frontends that are named for a Service, or that its rules use.
pub(crate) fn frontends_of<'a>(balancer: &'a Balancer, service: &Service) -> Vec<&'a Value> {
    let base = service.balancer_name();
    let used = balancer
        .named_for(RULES, &base)
        .filter_map(|rule| balancer.frontend_of(rule));
    let mut names: Vec<_> = balancer
        .named_for(FRONTENDS, &base)
        .chain(used)
        .map(|frontend| frontend["name"].text())
        .collect();
    names.sort_unstable();
    names.dedup();
    names
        .into_iter()
        .filter_map(|name| balancer.get(FRONTENDS, name))
        .collect()
}

/// Where a claim's rules go.
pub(super) enum FrontendChoice {
    /// On the frontend of this name.
    Existing(String),
    New(Value),
}

impl FrontendChoice {
    pub(super) fn existing(&self) -> Option<&str> {
        match self {
            Self::Existing(name) => Some(name),
            Self::New(_) => None,
        }
    }
}

impl BalancerDraft<'_> {
    /// The listener's rule, if it is at `site` already.
    pub(super) fn rule_at(&self, choice: &FrontendChoice, listener: &Listener) -> Option<&Value> {
        let rule = self.balancer.get(RULES, &listener.name)?;
        let frontend = self.balancer.frontend_of(rule)?;
        frontend["name"].is(choice.existing()?).then_some(rule)
    }

    pub(super) fn choose_frontend(
        &self,
        input: &ServiceInput,
        spec: &Spec,
        family_ip: &FamilyIp,
    ) -> Result<FrontendChoice, Blocker> {
        let (service, family) = (input.service, family_ip.family_spec.family);
        let name = Names::new(service, spec.subnet.as_deref(), family).frontend();
        let own = frontends_of(&self.balancer, service);
        let mut all = own.iter().copied().chain(self.balancer.all(FRONTENDS));
        let found = match (
            &family_ip.ip,
            family_ip.family_spec.address,
            spec.subnet_id(self.settings),
        ) {
            (Some(ip), ..) => {
                all.find(|frontend| frontend.property("publicIPAddress")["id"].is(ip))
            }
            (None, Some(address), _) => all.find(|frontend| holds(frontend, address)),
            (None, None, subnet) => {
                // A change of the config's subnet moves no Service that names none.
                let is_unplaced = |frontend: &Value| {
                    spec.subnet.is_none()
                        && frontend["name"].text().trim_end_matches("-IPv6")
                            == service.balancer_name()
                };
                let is_placed = |frontend: &Value| {
                    frontend.property("subnet")["id"].is(subnet.as_deref().unwrap_or_default())
                };
                let mut named = own
                    .iter()
                    .copied()
                    .filter(|frontend| is_named_for(frontend, service));
                named.find(|frontend| {
                    family_of(frontend) == family && (is_unplaced(frontend) || is_placed(frontend))
                })
            }
        };
        if let Some(frontend) = found {
            let name = frontend["name"].text();
            let mut listeners = family_ip.family_spec.listeners.iter();
            listeners.try_for_each(|listener| self.check_port(service, name, listener))?;
            return Ok(FrontendChoice::Existing(name.to_owned()));
        }
        Ok(FrontendChoice::New(match &family_ip.ip {
            Some(ip) => json!({"name": name, "properties": {"publicIPAddress": {"id": ip}}}),
            None => self.private_frontend(service, spec, family_ip, name)?,
        }))
    }

    fn private_frontend(
        &self,
        service: &Service,
        spec: &Spec,
        family_ip: &FamilyIp,
        name: String,
    ) -> Result<Value, Blocker> {
        let (subnet, family) = (
            spec.subnet_id(self.settings).unwrap_or_default(),
            family_ip.family_spec.family,
        );
        let unread = || Standing::Waiting(format!("{} has yet to be read", short_id(&subnet)));
        let ranges = self
            .cloud
            .subnets
            .get(&subnet.to_lowercase())
            .ok_or_else(unread)?
            .clone()?;
        let is_inside = |ip: &IpAddr| {
            IpFamily::of(*ip) == family && ranges.iter().any(|range| range.contains(ip))
        };
        if let Some(outside) = family_ip
            .family_spec
            .address
            .filter(|ip| !ranges.is_empty() && !is_inside(ip))
        {
            return Err(Standing::Refused(format!(
                "{outside} is not in {}",
                short_id(&subnet)
            )));
        }
        // A frontend that someone deleted comes back with the address that clients know.
        let is_free = |ip: &IpAddr| {
            !spec.additional_ips.contains(ip)
                && !self
                    .balancer
                    .all(FRONTENDS)
                    .any(|frontend| holds(frontend, *ip))
        };
        let mut published = service
            .ingress
            .iter()
            .filter_map(|ingress| ingress.to_string().parse().ok());
        let address = family_ip
            .family_spec
            .address
            .or_else(|| published.find(|ip| is_inside(ip) && is_free(ip)));
        let mut properties = match address {
            Some(address) => {
                json!({"privateIPAllocationMethod": "Static", "privateIPAddress": address})
            }
            None => json!({"privateIPAllocationMethod": "Dynamic"}),
        };
        properties["subnet"] = json!({"id": subnet});
        if family == IpFamily::V6 {
            properties["privateIPAddressVersion"] = version(family).into();
        }
        let own = frontends_of(&self.balancer, service);
        let replaced = own
            .into_iter()
            .find(|frontend| family_of(frontend) == family);
        let zones = replaced.map_or_else(
            || json!(self.cloud.zones),
            |frontend| frontend["zones"].clone(),
        );
        let mut frontend = json!({"name": name, "properties": properties});
        if !zones.items().is_empty() {
            frontend["zones"] = zones;
        }
        Ok(frontend)
    }

    /// Refuses a port that someone else has on the frontend.
    fn check_port(
        &self,
        service: &Service,
        frontend: &str,
        listener: &Listener,
    ) -> Result<(), Blocker> {
        let present = self.balancer.get(RULES, &listener.name);
        let is_in_place = |rule: &Value| {
            rule.property("frontendPort") == &listener.properties["frontendPort"]
                && self
                    .balancer
                    .frontend_of(rule)
                    .is_some_and(|its| its["name"].is(frontend))
        };
        if present.is_some_and(is_in_place) {
            return Ok(());
        }
        let protocol = listener.properties["protocol"].text();
        let port = listener.properties["frontendPort"]
            .as_u64()
            .unwrap_or_default();
        let clashes = |rule: &&Value| {
            let number = |name| rule.property(name).as_u64();
            let in_range = number("frontendPortRangeStart")
                .zip(number("frontendPortRangeEnd"))
                .is_some_and(|(first, last)| (first..=last).contains(&port));
            rule.property("protocol").is(protocol)
                && (in_range || number("frontendPort") == Some(port))
                && !is_named_for(rule, service)
        };
        match self.balancer.users(FRONTENDS, frontend).find(clashes) {
            Some(rule) => Err(Standing::Refused(format!(
                "{protocol} port {port} of its address is taken by the rule {}",
                rule["name"].text()
            ))),
            None => Ok(()),
        }
    }
}

fn holds(frontend: &Value, address: IpAddr) -> bool {
    canonical(frontend.property("privateIPAddress").text()) == address.to_string()
}

/// The family of a private frontend.
fn family_of(frontend: &Value) -> IpFamily {
    match frontend.property("privateIPAddressVersion").is("IPv6")
        || frontend.property("privateIPAddress").text().contains(':')
    {
        true => IpFamily::V6,
        false => IpFamily::V4,
    }
}
