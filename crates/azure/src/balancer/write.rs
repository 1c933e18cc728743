//! One write: how it is sent, and what it would remove.

use std::collections::BTreeMap;

use kubemoor_model::{
    Action, Change, CloudError, Permit, Subject,
    services::{Removal, ServiceIntent},
};
use serde_json::{Value, json};

use super::{
    names::SHARED_PROBE,
    observe::Observed,
    resource::member::MemberKind,
    resource::ownership::{SERVICES_TAG, tag},
    resource::security_rule::{destinations, is_managed},
    resource::{
        BALANCER_PARTS, Balancer, FRONTENDS, Json, POOLS, PROBES, SECURITY_RULES, short_id,
    },
    settings::Side,
};
use crate::arm::{Api, Arm, Expected, Target};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    PublicIp,
    Balancer(Side),
    Pool(Side),
    SecurityGroup,
    Member(MemberKind),
}

pub(crate) struct Step {
    pub(super) kind: Kind,
    pub(super) id: String,
    /// The whole resource as it should be. `None` deletes it.
    pub(super) body: Option<Value>,
    pub(super) expected: Expected,
    pub(super) changes: Vec<Change>,
    /// A Service that stays gives something up, so its spec is the cause.
    pub(super) is_asked: bool,
    /// For whom a destination leaves a security rule, which itself shows no owner.
    pub(super) removers: BTreeMap<(String, String), Subject>,
}

impl Step {
    pub(super) fn new(
        kind: Kind,
        id: String,
        old: Option<&Value>,
        body: Option<Value>,
        changes: Vec<Change>,
        intent: &ServiceIntent,
    ) -> Self {
        let expected = match old.map(|old| old["etag"].as_str()) {
            None => Expected::Absent,
            Some(Some(etag)) => Expected::Etag(etag.to_owned()),
            Some(None) => Expected::Anything,
        };
        let stays = |change: &Change| {
            intent
                .services
                .get(&change.subject)
                .is_some_and(|wanted| !wanted.leaving)
        };
        let is_asked = changes
            .iter()
            .any(|change| change.action == Action::Delete && stays(change));
        Self {
            kind,
            id,
            body,
            expected,
            changes,
            is_asked,
            removers: BTreeMap::new(),
        }
    }

    pub(super) async fn send(&self, arm: &Arm, permit: &Permit) -> Result<(), CloudError> {
        let (operation, api) = match (self.kind, &self.body) {
            (Kind::PublicIp, None) => ("public_ip_addresses_delete", Api::Network),
            (Kind::PublicIp, _) => ("public_ip_addresses_create_or_update", Api::Network),
            (Kind::Balancer(_), None) => ("load_balancers_delete", Api::Network),
            (Kind::Balancer(_), _) => ("load_balancers_create_or_update", Api::Network),
            (Kind::Pool(_), _) => ("backend_address_pools_create_or_update", Api::Network),
            (Kind::SecurityGroup, _) => ("security_groups_create_or_update", Api::Network),
            (Kind::Member(MemberKind::Interface), _) => {
                ("interfaces_create_or_update", Api::Network)
            }
            (Kind::Member(MemberKind::Instance), _) => ("vmssvm_update", Api::ScaleSets),
            (Kind::Member(MemberKind::Model), _) => ("vmss_create_or_update", Api::ScaleSets),
        };
        let target = Target::new(operation, api, &self.id);
        let Some(whole) = &self.body else {
            return arm.delete(&target, &self.expected, permit).await;
        };
        // Compute keeps what a write leaves out, and a read hides secrets that it would then lose.
        let only =
            |properties: Value| json!({"location": whole["location"], "properties": properties});
        let mut body = match self.kind {
            Kind::Member(MemberKind::Instance) => only(json!({
                "hardwareProfile": whole.property("hardwareProfile"),
                "networkProfileConfiguration": whole.property("networkProfileConfiguration"),
            })),
            Kind::Member(MemberKind::Model) => only(json!({
                "virtualMachineProfile": {"networkProfile": whole.property("virtualMachineProfile")["networkProfile"]},
            })),
            _ => whole.clone(),
        };
        body.field("properties")
            .fields()
            .retain(|_, value| !value.is_null());
        arm.put(&target, body.fields(), &self.expected, permit)
            .await
    }

    /// Compares the step with what was read, rather than trust its changes.
    pub(super) fn removals(&self, observed: &Observed) -> Vec<Removal> {
        match (self.kind, &self.body) {
            (Kind::PublicIp, None) => {
                Vec::from_iter(observed.ips.get(&self.id.to_lowercase()).map(|ip| {
                    Removal::Address {
                        address: ip.property("ipAddress").text().to_owned(),
                        mark: tag(ip, SERVICES_TAG).to_owned(),
                        asked: self.is_asked,
                    }
                }))
            }
            (Kind::Balancer(side), _) => observed
                .balancers
                .get(&side)
                .map(|old| self.lost_parts(old, observed))
                .unwrap_or_default(),
            (Kind::SecurityGroup, Some(new)) => observed
                .security_group
                .as_ref()
                .map(|old| self.lost_entries(old, new))
                .unwrap_or_default(),
            _ => Vec::new(),
        }
    }

    fn lost_parts(&self, old: &Balancer, observed: &Observed) -> Vec<Removal> {
        let new = Balancer::new(self.id.clone(), self.body.clone().unwrap_or_default());
        let names = |balancer: &Balancer, kind: &str, name: &str| -> Vec<String> {
            balancer
                .users(kind, name)
                .map(|rule| rule["name"].text().to_owned())
                .collect()
        };
        let mut removals = Vec::new();
        for (kind, part) in BALANCER_PARTS
            .into_iter()
            .flat_map(|kind| old.all(kind).map(move |part| (kind, part)))
        {
            let name = part["name"].text();
            let keeps_address = |kept: &Value| {
                kind != FRONTENDS || observed.address_of(kept) == observed.address_of(part)
            };
            if new.get(kind, name).is_some_and(keeps_address) {
                continue;
            }
            let what = format!("{}/{kind}/{name}", short_id(&self.id));
            removals.push(match kind {
                FRONTENDS => Removal::Address {
                    address: observed.address_of(part).unwrap_or(what),
                    mark: format!("{name} {}", names(old, kind, name).join(" ")),
                    asked: self.is_asked,
                },
                POOLS => Removal::Shared {
                    what,
                    users: names(&new, kind, name),
                },
                PROBES if name.eq_ignore_ascii_case(SHARED_PROBE) => Removal::Shared {
                    what,
                    users: names(&new, kind, name),
                },
                _ => Removal::Part {
                    what,
                    mark: name.to_owned(),
                },
            });
        }
        removals
    }

    fn lost_entries(&self, old: &Value, new: &Value) -> Vec<Removal> {
        let kept: BTreeMap<_, _> = new
            .property(SECURITY_RULES)
            .items()
            .iter()
            .map(|rule| (rule["name"].text(), destinations(rule)))
            .collect();
        let mut removals = Vec::new();
        for rule in old.property(SECURITY_RULES).items() {
            let name = rule["name"].text();
            let is_lost =
                |address: &String| kept.get(name).is_none_or(|kept| !kept.contains(address));
            for address in destinations(rule).into_iter().filter(is_lost) {
                let what = format!("{address} in the security rule {name}");
                removals.push(
                    match self
                        .removers
                        .get(&(name.to_owned(), address))
                        .filter(|_| is_managed(rule))
                    {
                        Some(Subject::Service { namespace, name }) => Removal::Part {
                            what,
                            mark: format!("{namespace}/{name}"),
                        },
                        Some(Subject::Node(_)) => Removal::Shared {
                            what,
                            users: Vec::new(),
                        },
                        None => Removal::Part {
                            what,
                            mark: String::new(),
                        },
                    },
                );
            }
        }
        removals
    }
}
