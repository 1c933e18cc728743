//! Standard load balancers. All Services share two of them and one security group, so one scope
//! plans for all, and a round writes each shared document once.

mod names;
mod observe;
mod plan;
mod resource;
mod settings;
mod spec;
#[cfg(test)]
mod tests;
mod write;

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use kubemoor_model::{
    Change, CloudError, ErrorClass, IpFamily, Permit, Plan, Reconciler, Scope, Subject,
    services::{
        BackendNode, Balancers, Leftovers, Outline, Removal, Service, ServiceIntent,
        ServiceOutcome, ServiceRules,
    },
};
use serde_json::Value;
pub(crate) use settings::Settings;
use tokio::sync::OnceCell;

use self::{
    names::Names,
    observe::{Cache, Observed},
    resource::{FRONTENDS, Json, PROBES, RULES, SECURITY_RULES, short_id},
    resource::{
        member::{Place, place},
        ownership,
    },
    settings::Side,
    spec::Spec,
    write::{Kind, Step},
};
use crate::arm::{Arm, lock, means_over_limit};

const FAMILIES: [IpFamily; 2] = [IpFamily::V4, IpFamily::V6];

pub(crate) struct AzureBalancers {
    arm: Arc<Arm>,
    settings: Settings,
    zones: OnceCell<Vec<String>>,
    cache: Mutex<Cache>,
}

impl AzureBalancers {
    pub(crate) fn assemble(arm: Arc<Arm>, settings: Settings) -> Balancers {
        let home = format!("azure/{}/{}", settings.subscription, settings.group);
        let all = Arc::new(Self {
            arm,
            settings,
            zones: OnceCell::new(),
            cache: Mutex::default(),
        });
        Balancers {
            reconciler: all.clone(),
            rules: all.clone(),
            leftovers: all,
            home: Some(home),
        }
    }
}

#[async_trait]
impl Reconciler for AzureBalancers {
    type Intent = ServiceIntent;
    type Observed = Observed;
    type Step = Step;

    fn scopes(&self, intent: &ServiceIntent) -> Vec<Scope> {
        let scope = || Scope(format!("load balancers of {}", self.settings.group));
        Vec::from_iter((!intent.services.is_empty()).then(scope))
    }

    async fn observe(&self, _: &Scope, intent: &ServiceIntent) -> Result<Observed, CloudError> {
        self.read_all(intent).await
    }

    fn plan(
        &self,
        intent: &ServiceIntent,
        observed: &Observed,
        held: &BTreeSet<Subject>,
    ) -> Plan<Step, ServiceOutcome> {
        plan::plan(&self.settings, intent, observed, held)
    }

    fn changes(&self, step: &Step) -> Vec<Change> {
        step.changes.clone()
    }

    fn removals(&self, step: &Step, observed: &Observed) -> Vec<Removal> {
        step.removals(observed)
    }

    async fn apply(&self, step: &Step, permit: &Permit) -> Result<(), CloudError> {
        if step.kind == Kind::PublicIp {
            lock(&self.cache).ips.note_write(&step.id, &step.expected);
        }
        let outcome = step.send(&self.arm, permit).await;
        if matches!(step.kind, Kind::Member(_) | Kind::Pool(_)) {
            let (failing, key) = (&mut lock(&self.cache).failing, step.id.to_lowercase());
            match &outcome {
                Err(error) if error.class != ErrorClass::Conflict => {
                    failing.insert(key, error.clone())
                }
                _ => failing.remove(&key),
            };
        }
        outcome
    }

    fn means_full(&self, error: &CloudError) -> bool {
        error.class == ErrorClass::Invalid && means_over_limit(&error.code)
    }
}

impl ServiceRules for AzureBalancers {
    fn left_to_others(&self, _: &Service) -> Option<String> {
        None
    }

    fn unsupported(&self, service: &Service) -> Vec<String> {
        spec::unsupported(service)
    }

    fn outline(&self, service: &Service, intent: &ServiceIntent) -> Result<Outline, String> {
        let (spec, cluster) = (Spec::read(service, &self.settings)?, &intent.cluster_name);
        let balancer = self.settings.balancer_id(cluster, spec.side);
        let group = self.settings.security_group.as_deref().unwrap_or_default();
        let mut resources = Vec::new();
        for family_spec in &spec.families {
            let names = Names::new(service, spec.subnet.as_deref(), family_spec.family);
            let supplied = family_spec
                .ip_name
                .clone()
                .or(family_spec.address.map(|address| address.to_string()));
            if spec.side == Side::Public {
                let name = supplied
                    .unwrap_or_else(|| names.public_ip(cluster, family_spec.prefix_id.as_deref()));
                resources.push(format!("publicIPAddresses/{name}"));
            }
            let mut ids = vec![
                format!("{balancer}/{FRONTENDS}/{}", names.frontend()),
                self.settings
                    .pool_id(cluster, spec.side, family_spec.family),
            ];
            ids.extend(
                family_spec
                    .listeners
                    .iter()
                    .map(|listener| format!("{balancer}/{RULES}/{}", listener.name)),
            );
            let probes: BTreeSet<_> = family_spec
                .listeners
                .iter()
                .flat_map(|listener| &listener.probe)
                .map(|(name, _)| name)
                .collect();
            ids.extend(
                probes
                    .iter()
                    .map(|name| format!("{balancer}/{PROBES}/{name}")),
            );
            ids.extend(
                spec.access
                    .rules(family_spec.family)
                    .iter()
                    .map(|(name, _)| format!("{group}/{SECURITY_RULES}/{name}")),
            );
            resources.extend(ids.iter().map(|id| short_id(id).to_owned()));
        }
        Ok(Outline {
            resources,
            internal: spec.side == Side::Internal,
            sources: spec.access.sources(),
        })
    }

    fn passes_over(&self, _: &Service, node: &BackendNode) -> Option<String> {
        match place(node, &self.settings) {
            Place::In => None,
            Place::AsItIs(why) | Place::Out(why) => Some(why.to_owned()),
        }
    }

    fn finalizers(&self) -> &'static [&'static str] {
        &[]
    }
}

#[async_trait]
impl Leftovers for AzureBalancers {
    async fn find(&self, intent: &ServiceIntent) -> Result<Vec<String>, CloudError> {
        let mut observed = Observed {
            balancers: self.read_balancers(intent).await?,
            ..Observed::default()
        };
        self.read_ips(intent, &mut observed).await?;
        let services = || intent.services.values().map(|wanted| &wanted.service);
        let known: BTreeSet<_> = services()
            .flat_map(|service| [service.balancer_name(), service.qualified_name()])
            .collect();
        let is_orphan = |part: &Value| {
            names::owner(part["name"].text())
                .is_some_and(|owner| !known.contains(&owner.to_lowercase()))
        };
        let mut found = Vec::new();
        for (balancer, kind) in observed
            .balancers
            .values()
            .flat_map(|balancer| [FRONTENDS, RULES, PROBES].map(|kind| (balancer, kind)))
        {
            // A shared frontend keeps the name of its first Service.
            let is_inherited =
                |name: &&str| kind == FRONTENDS && !balancer.users(kind, name).all(is_orphan);
            let orphans = balancer
                .all(kind)
                .filter(|part| is_orphan(part))
                .map(|part| part["name"].text());
            found.extend(
                orphans
                    .filter(|name| !is_inherited(name))
                    .map(|name| short_id(&balancer.part_id(kind, name)).to_owned()),
            );
        }
        for ip in observed.ips.values() {
            let holders = ownership::holders(ip, &intent.cluster_name);
            if !holders.is_empty() && !holders.iter().any(|holder| known.contains(*holder)) {
                found.push(short_id(ip["id"].text()).to_owned());
            }
        }
        Ok(found)
    }
}
