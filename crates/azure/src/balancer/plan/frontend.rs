//! Frontends: which one holds a Service's address, and what a new one looks like.

use std::net::IpAddr;

use kubemoor_model::{IpFamily, services::Service};
use serde_json::{Value, json};

use super::{Blocker, FamilyState, ServiceInput, balancer::BalancerDraft, published, refused};
use crate::balancer::{
    names::version,
    resource::{self, FRONTENDS, Json, RULES, is_named_for, ranges_of, short_id},
    spec::{FamilySpec, Listener, Spec},
};

/// Where the rules of one of a Service's families go.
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
    /// The listener's rule, if it is on the chosen frontend already.
    pub(super) fn rule_at(&self, choice: &FrontendChoice, listener: &Listener) -> Option<&Value> {
        let rule = self.balancer.get(RULES, &listener.name)?;
        let frontend = self.balancer.frontend_of(rule)?;
        frontend["name"].is(choice.existing()?).then_some(rule)
    }

    pub(super) fn choose_frontend(
        &self,
        input: &ServiceInput,
        spec: &Spec,
        family: &FamilyState,
    ) -> Result<FrontendChoice, Blocker> {
        let (service, asked) = (input.service, family.asked);
        let own = self.balancer.frontends_of(service);
        // Of several frontends with one address, its own comes first.
        let at = |address: &str| {
            let frontends = self.balancer.frontends_at(address);
            frontends.min_by_key(|it| own.iter().all(|own| own.name() != it.name()))
        };
        let subnet = spec.subnet_id.as_deref().unwrap_or_default();
        let found = match (&family.ip, asked.address) {
            (Some(ip), _) => at(ip),
            (None, Some(address)) => at(&address.to_string()),
            (None, None) => own.iter().copied().find(|frontend| {
                // A change of the config's subnet moves no Service that names none.
                let names_none = spec.subnet.is_none()
                    && frontend.name().trim_end_matches("-IPv6") == asked.names.base;
                is_named_for(frontend, service)
                    && family_of(frontend) == asked.family
                    && (names_none || frontend.property("subnet")["id"].is(subnet))
            }),
        };
        if let Some(frontend) = found {
            let choice = FrontendChoice::Existing(frontend.name().to_owned());
            let mut listeners = asked.listeners.iter();
            listeners.try_for_each(|listener| self.check_port(service, &choice, listener))?;
            return Ok(choice);
        }
        let mut frontend = match &family.ip {
            Some(ip) => json!({"properties": {"publicIPAddress": {"id": ip}}}),
            None => self.private_frontend(input, subnet, asked)?,
        };
        frontend["name"] = asked.names.frontend().into();
        Ok(FrontendChoice::New(frontend))
    }

    fn private_frontend(
        &self,
        input: &ServiceInput,
        subnet: &str,
        asked: &FamilySpec,
    ) -> Result<Value, Blocker> {
        let ranges = ranges_of(self.cloud.subnet(subnet)?);
        let is_inside = |ip: &IpAddr| {
            IpFamily::of(*ip) == asked.family && ranges.iter().any(|it| it.contains(ip))
        };
        if let Some(outside) = (asked.address).filter(|ip| !ranges.is_empty() && !is_inside(ip)) {
            return Err(refused(format!("{outside} is not in {}", short_id(subnet))));
        }
        // A frontend that someone deleted comes back with the address that clients know.
        let is_free = |ip: &IpAddr| {
            !input.basics.additional_ips.contains(ip)
                && !(self
                    .cloud
                    .balancers
                    .values()
                    .filter(|it| it.id != self.balancer.id))
                .chain([&*self.balancer])
                .any(|it| it.frontends_at(&ip.to_string()).next().is_some())
        };
        let mut known = published(input.service).filter_map(|ip| ip.parse().ok());
        let known = known.find(|ip| is_inside(ip) && is_free(ip));
        let mut properties = match asked.address.or(known) {
            Some(ip) => json!({"privateIPAllocationMethod": "Static", "privateIPAddress": ip}),
            None => json!({"privateIPAllocationMethod": "Dynamic"}),
        };
        properties["subnet"] = json!({"id": subnet});
        if asked.family == IpFamily::V6 {
            properties["privateIPAddressVersion"] = version(asked.family).into();
        }
        let mut own = self.balancer.frontends_of(input.service).into_iter();
        let replaced = own.find(|frontend| family_of(frontend) == asked.family);
        let zones = replaced.map_or_else(|| json!(self.cloud.zones), |it| it["zones"].clone());
        let mut frontend = json!({"properties": properties});
        if !zones.items().is_empty() {
            frontend["zones"] = zones;
        }
        Ok(frontend)
    }

    /// Refuses a port that someone else has on the frontend.
    fn check_port(
        &self,
        service: &Service,
        choice: &FrontendChoice,
        listener: &Listener,
    ) -> Result<(), Blocker> {
        let protocol = listener.properties["protocol"].text();
        let port = &listener.properties["frontendPort"];
        let present = self.rule_at(choice, listener);
        if present.is_some_and(|rule| rule.property("frontendPort") == port) {
            return Ok(());
        }
        let clashes = |rule: &&Value| {
            let range = ["frontendPortRangeStart", "frontendPortRangeEnd"];
            let [first, last] = range.map(|name| rule.property(name).as_u64());
            let in_range = first.is_some() && (first..=last).contains(&port.as_u64());
            let (theirs, their_port) = (rule.property("protocol"), rule.property("frontendPort"));
            // Port 0 stands for all ports.
            (theirs.is(protocol) || theirs.is("All") || protocol == "All")
                && (in_range || their_port == port || *their_port == 0 || *port == 0)
                && !is_named_for(rule, service)
        };
        let frontend = choice.existing().unwrap_or_default();
        let rival = self.balancer.users(FRONTENDS, frontend).find(clashes);
        rival.map(Json::name).map_or(Ok(()), |name| {
            let why = format!("{protocol} port {port} of its address is taken by the rule {name}");
            Err(refused(why))
        })
    }
}

fn family_of(frontend: &Value) -> IpFamily {
    resource::family_of(frontend, "privateIPAddressVersion", "privateIPAddress")
}
