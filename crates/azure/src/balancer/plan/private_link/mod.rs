//! Private link services. One belongs to its frontend: it is made when a Service there asks for it,
//! and goes only with the frontend. Services that share the frontend share it.

mod body;
mod removal;

use kubemoor_model::{
    Action, Change, Event, EventReason, IpFamily, Lane, Part,
    services::{Refusal, ServiceReport},
};
use serde_json::Value;

use super::{
    Blocker, Planner, ServiceInput, ServiceState, Step, being_written, refused, stage::step,
    with_field,
};
use crate::balancer::{
    Wanted,
    names::owner,
    resource::{
        Balancer, FRONTENDS, Json, OWNER_TAG, Progress, ResourceId, differences, is_managed_link,
        is_tagged_for, live_connections, progress, short_id, tag_differences,
    },
    settings::POOL_TYPE,
    spec::{LinkPlace, LinkSpec, keys},
    write::{Kind, Write},
};

/// Azure makes a private link service only in a subnet where this is `Disabled`.
const SUBNET_POLICIES: &str = "privateLinkServiceNetworkPolicies";

/// A frontend that a Service uses, and the private link service on it.
struct Site<'a> {
    balancer: &'a Balancer,
    frontend: &'a Value,
    link: Option<&'a Value>,
}

/// Adds `step`, unless another Service has that write already.
pub(super) fn add_once(steps: &mut Vec<Step>, step: Step) {
    if steps.iter().all(|it| it.write.key() != step.write.key()) {
        steps.push(step);
    }
}

impl Site<'_> {
    /// A write of a private link service locks its load balancer, so it is in that one's lane.
    fn step(&self, write: Write, change: Change) -> Option<Step> {
        let mut step = step(write, vec![change])?;
        if step.lane.part() == Part::Rest {
            step.lane = Lane::of(Part::Rest).on(&*ResourceId::new(&self.balancer.id));
        }
        Some(step)
    }

    fn rules(&self) -> impl Iterator<Item = &Value> {
        self.balancer.users(FRONTENDS, self.frontend.name())
    }
}

impl<'a> Planner<'a> {
    fn sites(&self, input: &ServiceInput) -> Vec<Site<'a>> {
        let cloud = self.cloud;
        let sites = |balancer: &'a Balancer| {
            let frontends = balancer.frontends_of(input.service).into_iter();
            frontends.map(move |frontend| Site {
                balancer,
                frontend,
                link: cloud.link_on(balancer, frontend.name()),
            })
        };
        cloud.balancers.values().flat_map(sites).collect()
    }

    pub(super) fn has_link(&self, input: &ServiceInput) -> bool {
        !self.cloud.links.is_empty() && self.sites(input).iter().any(|it| it.link.is_some())
    }

    /// The Service, of ours, that a frontend or a rule is named for.
    pub(super) fn named_service(&self, part: &Value) -> Option<&'a Wanted> {
        self.bases.get(&owner(part.name())?).copied()
    }

    /// Refuses, before any write, a private link service that Azure would not make.
    pub(super) fn check_link_allowed(&self, input: &ServiceInput) -> Result<(), Blocker> {
        if input.basics.link.is_none() || !self.settings.by_address || self.has_link(input) {
            return Ok(());
        }
        Err(Blocker::Refused(Refusal::of_combination(
            &keys::full(keys::PRIVATE_LINK),
            &format!("{POOL_TYPE}: nodeIP"),
            "Azure has no private link service for pools that list addresses",
        )))
    }

    /// The writes that these Services' private link services need. Only those that need none stay.
    pub(super) fn plan_links(&mut self, states: &mut Vec<&ServiceState<'a>>) -> Vec<Step> {
        let (mut steps, mut frontends) = (Vec::new(), Vec::new());
        states.retain(|state| {
            let asked = state.input.spec.and_then(|spec| spec.link.as_ref());
            let Some((spec, place)) = asked.zip(state.input.basics.link.as_ref()) else {
                return true;
            };
            let mut addresses = state
                .families
                .iter()
                .filter(|it| it.asked.family == IpFamily::V4);
            let Some(address) = addresses.find_map(|it| it.address.as_ref()) else {
                return true;
            };
            let mut sites = self.sites(state.input).into_iter();
            let is_at = |it: &Site| self.cloud.address_of(it.frontend).as_ref() == Some(address);
            let Some(site) = sites.find(is_at) else {
                return true;
            };
            match self.plan_link(state.input, spec, place, &site) {
                Ok(None) => return true,
                Ok(Some(_)) if frontends.contains(&address) => {}
                Ok(Some(step)) => {
                    frontends.push(address);
                    add_once(&mut steps, step);
                }
                Err(blocker) => self.set_status(state.input, blocker),
            }
            false
        });
        steps
    }

    fn plan_link(
        &self,
        input: &ServiceInput,
        spec: &LinkSpec,
        place: &LinkPlace,
        site: &Site,
    ) -> Result<Option<Step>, Blocker> {
        let asked = place.id(site.frontend.name());
        let id = site.link.map_or(asked.as_str(), Json::id);
        let unread = self.cloud.unread_links.get(&ResourceId::new(id));
        unread.cloned().map_or(Ok(()), Err)?;
        match site.link {
            Some(link) if progress(link) == Progress::Running => return Err(being_written(id)),
            Some(link) if !self.owns_link(input, spec, link)? => return Ok(None),
            Some(link) => check_place(link, place, &asked)?,
            None => self.check_creation(input, site, id)?,
        }
        let subnet = self.cloud.subnet(&spec.subnet_id)?;
        let old = site.link.unwrap_or(&Value::Null);
        let new = self.link_body(input, spec, site, id, subnet)?;
        let mut change = match site.link.map(progress) {
            None => input.change(
                Action::Create,
                id,
                "the Service asks for a private link service",
            ),
            Some(Progress::Failed) => input.rewrite(id),
            Some(_) if new == *old => return Ok(None),
            Some(_) => input.change(
                Action::Update,
                id,
                "it differs from what the Service asks for",
            ),
        };
        change.differences = differences(&old["properties"], &new["properties"]);
        (change.differences).extend(tag_differences(&old["tags"], &new["tags"]));
        if progress(subnet) == Progress::Running {
            return Err(being_written(subnet.id()));
        }
        if site.balancer.is_being_written() && site.link.is_none() {
            return Err(being_written(&site.balancer.id));
        }
        Ok(match subnet.property(SUBNET_POLICIES).is("Disabled") {
            true => site.step(Write::new(Kind::Link, id, site.link, Some(new)), change),
            false => disable_policies(input, subnet),
        })
    }

    /// Whether a Service sets up the link on its frontend. Another may only share it as it is.
    fn owns_link(
        &self,
        input: &ServiceInput,
        spec: &LinkSpec,
        link: &Value,
    ) -> Result<bool, Blocker> {
        let (name, owner) = (link.name(), &link["tags"][OWNER_TAG]);
        if !is_tagged_for(link, &self.intent.cluster_name) {
            return Err(refused(format!(
                "its frontend has the private link service {name}, which this cluster did not make"
            )));
        }
        match (owner.is(&input.service.qualified_name()), spec.own_setting) {
            (false, Some(key)) => Err(refused(format!(
                "{}: its frontend has the private link service {name}, which only its owner by the tag {OWNER_TAG} may set up: the Service {}",
                keys::full(key),
                owner.text()
            ))),
            (is_owner, _) => Ok(is_owner),
        }
    }

    /// A private link service leads to every port of its frontend, so it needs the consent of all there.
    fn check_creation(&self, input: &ServiceInput, site: &Site, id: &str) -> Result<(), Blocker> {
        if self.cloud.links.contains_key(&ResourceId::new(id)) {
            return Err(refused(format!(
                "{} is on another frontend already; choose a name with {}",
                short_id(id),
                keys::LINK_NAME
            )));
        }
        let asks = |it: &Wanted| !it.leaving && it.parsed.basics.link.is_some();
        let consents = |it: &Wanted| asks(it) || it.service.namespace == input.service.namespace;
        if let Some(rule) = (site.rules()).find(|it| !self.named_service(it).is_some_and(consents))
        {
            return Err(refused(format!(
                "{}: a private link service would also lead to the rule {}, which is not of this namespace",
                keys::full(keys::PRIVATE_LINK),
                rule.name()
            )));
        }
        // The Service that brought the frontend is the owner, if it wants to be.
        let is_there = |it: &Wanted| {
            site.rules()
                .any(|rule| owner(rule.name()) == Some(it.service.balancer_name()))
        };
        match self.named_service(site.frontend) {
            Some(host) if host.service.uid != input.service.uid && asks(host) && is_there(host) => {
                let host = host.service.subject();
                Err(Blocker::Waiting(format!(
                    "{host} has yet to get the private link service"
                )))
            }
            _ => Ok(()),
        }
    }

    /// Adds a Service's private link services to its report.
    pub(super) fn describe_links(&self, input: &ServiceInput, report: &mut ServiceReport) {
        if self.cloud.links.is_empty() {
            return;
        }
        for site in self.sites(input) {
            let Some(link) = site.link else { continue };
            let (name, count) = (link.name(), live_connections(link));
            let alias = link.property("alias").as_str();
            let alias = alias.map(|it| format!(" and the alias {it}"));
            report.resources.push(short_id(link.id()).to_owned());
            report.details.push(format!(
                "the private link service {name} has {count} live connections{}",
                alias.unwrap_or_default()
            ));
            report.events.extend(self.unasked(input, &site, link));
        }
    }

    /// The warning for a private link service that has outlived its annotation, as upstream's do.
    fn unasked(&self, input: &ServiceInput, site: &Site, link: &Value) -> Option<Event> {
        let asks = |it: &Wanted| it.parsed.basics.link.is_some();
        let is_unasked = !input.leaving
            && input.basics.link.is_none()
            && is_managed_link(link, &self.intent.cluster_name)
            && link["tags"][OWNER_TAG].is(&input.service.qualified_name())
            && !site
                .rules()
                .any(|it| self.named_service(it).is_some_and(asks));
        is_unasked.then(|| {
            EventReason::ImmutableSetting.because(format!(
                "The private link service {} still leads to this Service, although {} is off. It goes with the frontend, or when you delete it in Azure",
                link.name(),
                keys::PRIVATE_LINK
            ))
        })
    }
}

/// A private link service keeps its name and resource group, as its consumers know it by them.
fn check_place(link: &Value, place: &LinkPlace, asked: &str) -> Result<(), Blocker> {
    let (present, asked) = (link.key(), ResourceId::new(asked));
    let key = if place.name.is_some() && present.name() != asked.name() {
        keys::LINK_NAME
    } else if present.group() != asked.group() {
        keys::LINK_GROUP
    } else {
        return Ok(());
    };
    Err(refused(format!(
        "{}: its private link service is {} in the resource group {}, and can't be renamed or moved",
        keys::full(key),
        link.name(),
        present.group().unwrap_or_default()
    )))
}

fn disable_policies(input: &ServiceInput, subnet: &Value) -> Option<Step> {
    let (mut new, id) = (subnet.clone(), subnet.id());
    *new.field("properties").field(SUBNET_POLICIES) = "Disabled".into();
    let change = input.change(
        Action::Update,
        id,
        "a private link service needs that of its subnet",
    );
    let from = subnet.property(SUBNET_POLICIES).as_str();
    let change = with_field(change, SUBNET_POLICIES, from, Some("Disabled"));
    step(
        Write::new(Kind::Subnet, id, Some(subnet), Some(new)),
        vec![change],
    )
}
