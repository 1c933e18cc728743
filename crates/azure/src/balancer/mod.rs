//! Standard load balancers. Services share a public and an internal one, or several such pairs, and
//! one security group. So one scope plans for all, and a stage writes each shared document once.
//!
//! ```text
//!        private link service
//!                 ▼
//! public IP ◄─ frontend ◄─ rule ─► probe         security group
//!              (or subnet)  │                      └ rule: sources, ports ─► frontends' or
//!                           ▼                                                Nodes' addresses
//!                          pool ◄─ interfaces, instances and models, or the addresses it lists
//!
//! lane      one for each      to build                     to remove
//! Access    security group    narrow ───────┐ ┌─► open     close ─┐
//! Rest      IP, balancer      IP ─► frontend, rules, pool         └► rules, frontend ─► IP
//! Backends  VM, model                         └─► model ─► machine   leave ─► the balancer
//! Upkeep    resource          tags that mark nothing; nobody waits for them
//! ```
//!
//! A pool that lists addresses shares its balancer's ETag, so it is written in that lane. An internal
//! Service's deny entry is the exception to "close": it goes between its rules and its frontend.
//! A private link service is made last and removed first. A Service that moves to another balancer
//! with its address leaves the old one first, as only one can hold the address.

mod apply;
mod cache;
mod configurations;
mod effects;
mod leftovers;
mod membership;
mod names;
mod observe;
mod plan;
mod resource;
mod selector;
mod settings;
mod spec;
#[cfg(test)]
mod tests;
mod write;

use std::{collections::BTreeSet, convert::Infallible, sync::Arc};

use async_trait::async_trait;
use kubemoor_model::{
    CloudError, ErrorClass, IpFamily, Permit, Scope, Subject,
    services::{
        BackendNode, BalancerProvider, Balancers, Catalog, Effect, Leftover, Membership, Needs,
        Parsed, ParsedIntent, ParsedService, Scheme, Service, ServicePlan,
    },
};
use parking_lot::Mutex;
pub(crate) use settings::Settings;
use tokio::sync::OnceCell;

use self::{
    cache::Cache,
    observe::Observed,
    spec::{Basics, Spec},
    write::Write,
};
use crate::arm::{Arm, means_over_limit};

const FAMILIES: [IpFamily; 2] = [IpFamily::V4, IpFamily::V6];
const SCHEMES: [Scheme; 2] = [Scheme::Public, Scheme::Internal];

type Intent = ParsedIntent<AzureBalancers>;
type Wanted = ParsedService<AzureBalancers>;

pub(crate) struct AzureBalancers {
    arm: Arc<Arm>,
    settings: Settings,
    zones: OnceCell<Vec<String>>,
    cache: Mutex<Cache>,
}

impl AzureBalancers {
    pub(crate) fn assemble(arm: Arc<Arm>, settings: Settings) -> Balancers {
        let account_key = format!("azure/{}/{}", settings.subscription, settings.group);
        let all = &settings.configurations;
        let needs = Needs {
            labels: all.iter().any(|it| it.service_selector.is_some()),
            namespace_labels: all.iter().any(|it| it.namespace_selector.is_some()),
            endpoint_nodes: settings.has_several(),
        };
        Balancers::new(Self::new(arm, settings), Some(account_key)).needing(needs)
    }

    fn new(arm: Arc<Arm>, settings: Settings) -> Self {
        Self {
            arm,
            settings,
            zones: OnceCell::new(),
            cache: Mutex::default(),
        }
    }
}

#[async_trait]
impl BalancerProvider for AzureBalancers {
    type Basics = Basics;
    type Spec = Spec;
    type Observed = Observed;
    type Followup = Infallible;
    type Write = Write;

    const FINALIZERS: &'static [&'static str] = &[];

    fn catalog(&self) -> Catalog {
        spec::keys::catalog()
    }

    fn other_controller(&self, _: &Service) -> Option<String> {
        None
    }

    fn parse(&self, service: &Service) -> Parsed<Basics, Spec> {
        spec::parse(service, &self.settings)
    }

    fn scope(&self, _: &Service) -> Scope {
        Scope::Shared(format!("load balancers of {}", self.settings.group))
    }

    async fn observe(&self, intent: &Intent, _: &Wanted) -> Result<Observed, CloudError> {
        self.read_all(intent).await
    }

    fn trim(&self, settled: &mut Observed) {
        if !self.nodes_reach_only_pools(settled) {
            *settled = Observed::default();
        }
    }

    async fn observe_backends(
        &self,
        intent: &Intent,
        _: &Wanted,
        settled: &Observed,
    ) -> Result<Observed, CloudError> {
        self.read_backends(intent, settled).await
    }

    fn followup(&self, _: &Intent, _: &Wanted, _: &Observed) -> Option<Infallible> {
        None
    }

    async fn follow_up(
        &self,
        followup: Infallible,
        _: &Intent,
        _: &Wanted,
        _: &mut Observed,
    ) -> Result<(), CloudError> {
        match followup {}
    }

    fn membership(&self, wanted: &Wanted, node: &BackendNode, seen: &Observed) -> Membership {
        membership::for_service(&self.settings, &wanted.service, node, seen)
    }

    fn plan(
        &self,
        intent: &Intent,
        _: &Wanted,
        seen: &Observed,
        held: &BTreeSet<Subject>,
    ) -> ServicePlan<Write> {
        plan::plan(&self.settings, intent, seen, held)
    }

    fn effects(&self, write: &Write, seen: &Observed) -> Vec<Effect> {
        effects::of(write, seen, &self.settings)
    }

    async fn apply(&self, write: &Write, permit: &Permit) -> Result<(), CloudError> {
        self.cache.lock().before_write(write);
        let turns = self.cache.lock().turns_for(write, self.settings.batch_size);
        let outcome = apply::send(write, turns, &self.arm, permit).await;
        self.cache.lock().after_write(write, &outcome);
        outcome
    }

    fn means_full(&self, error: &CloudError) -> bool {
        error.class == ErrorClass::Invalid && means_over_limit(&error.code)
    }

    async fn leftovers(&self, intent: &Intent) -> Result<Vec<Leftover>, CloudError> {
        self.find_leftovers(intent).await
    }
}
