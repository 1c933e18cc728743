//! Service load balancers. External IPv4 is on target pools, and all else on backend services.
//!
//! ```text
//!  firewall ─ admits ─► forwarding rule ─► target pool ───────────────────► instances
//!                        ▲ holds the IP    or backend service ─► groups ──► instances
//!  address ──────────────┘                    └─► health check ◄─ admits ─ its firewall
//!
//!  Access     narrow the firewall, or delete it if nobody is admitted
//!  Backends   fill the pool or the groups ─► give the backend service the groups in use
//!  Rest       reserve the IP, make the check ─► target, then rule
//!  Upkeep     release the IP, and delete what an earlier spec needed
//!  Removal    firewall ─► rule ─► target ─► check ─► whatever no other Service shares
//! ```
//!
//! That is one *frontend*, and all that upstream builds. IPv6 is another frontend, and so is the
//! second protocol of an external IP. Each is read and planned alike, under names of its own, so
//! one comes and goes without a write to the others.
//!
//! Each Service is a scope. What they share (the Nodes' health check, its firewall, the instance
//! groups) is planned by each that needs it, and written by the first.

mod apply;
mod cache;
mod effects;
mod frontend;
mod layout;
mod leftovers;
mod listing;
mod names;
mod observe;
mod plan;
mod ports;
mod recent_writes;
mod refusals;
mod resource;
mod settings;
mod spec;
#[cfg(test)]
mod tests;
mod write;

use std::{collections::BTreeSet, sync::Arc};

use async_trait::async_trait;
use kubemoor_model::{
    CloudError, Permit, Scope, Subject,
    services::{
        BackendNode, BalancerProvider, Balancers, Catalog, Effect, Leftover, Membership, Parsed,
        ParsedIntent, ParsedService, Service, ServicePlan,
    },
};

pub(crate) use self::settings::Settings;
use self::{
    cache::Cache,
    observe::{Followup, ObservedService},
    spec::{BalancerKind, Basics, ServiceSpec},
    write::Write,
};
use crate::{network::Networking, project::Project};

type Intent = ParsedIntent<GceBalancers>;
type Wanted = ParsedService<GceBalancers>;

pub(crate) struct GceBalancers {
    project: Arc<Project>,
    networking: Arc<Networking>,
    settings: Settings,
    cache: Cache,
}

impl GceBalancers {
    pub(crate) fn new(
        project: Arc<Project>,
        networking: Arc<Networking>,
        settings: Settings,
    ) -> Self {
        Self {
            project,
            networking,
            settings,
            cache: Cache::default(),
        }
    }

    pub(crate) fn into_balancers(self) -> Balancers {
        let account_key = format!("gce/{}/{}", self.project.handle, self.project.region);
        Balancers::new(self, Some(account_key))
    }
}

#[async_trait]
impl BalancerProvider for GceBalancers {
    type Basics = Basics;
    type Spec = ServiceSpec;
    type Observed = ObservedService;
    type Followup = Followup;
    type Write = Write;

    const FINALIZERS: &'static [&'static str] = &[
        BalancerKind::ExternalPool.finalizer(),
        BalancerKind::InternalService.finalizer(),
        frontend::IPV6_FINALIZER,
        frontend::MIXED_FINALIZER,
    ];

    fn catalog(&self) -> Catalog {
        spec::catalog()
    }

    fn other_controller(&self, service: &Service) -> Option<String> {
        // What we built for it under another type must go first.
        let basics = Basics::of(service);
        basics
            .other_controller
            .filter(|_| basics.claimed.is_empty())
    }

    fn parse(&self, service: &Service) -> Parsed<Basics, ServiceSpec> {
        spec::parse(service, &self.settings)
    }

    fn scope(&self, service: &Service) -> Scope {
        Scope::Service(service.subject())
    }

    async fn observe(
        &self,
        intent: &Intent,
        wanted: &Wanted,
    ) -> Result<ObservedService, CloudError> {
        self.read(intent, wanted).await
    }

    fn trim(&self, settled: &mut ObservedService) {
        *settled = settled.without_backends();
    }

    async fn observe_backends(
        &self,
        intent: &Intent,
        wanted: &Wanted,
        settled: &ObservedService,
    ) -> Result<ObservedService, CloudError> {
        self.read_beside(settled, intent, wanted).await
    }

    fn followup(
        &self,
        intent: &Intent,
        wanted: &Wanted,
        seen: &ObservedService,
    ) -> Option<Followup> {
        plan::ServicePlanner::new(&self.settings, intent, wanted, seen).followup()
    }

    async fn follow_up(
        &self,
        followup: Followup,
        intent: &Intent,
        wanted: &Wanted,
        seen: &mut ObservedService,
    ) -> Result<(), CloudError> {
        self.read_more(followup, intent, wanted, seen).await
    }

    fn membership(
        &self,
        wanted: &Wanted,
        node: &BackendNode,
        seen: &ObservedService,
    ) -> Membership {
        plan::loosest_membership(wanted, node, seen)
    }

    fn plan(
        &self,
        intent: &Intent,
        wanted: &Wanted,
        seen: &ObservedService,
        _: &BTreeSet<Subject>,
    ) -> ServicePlan<Write> {
        plan::ServicePlanner::new(&self.settings, intent, wanted, seen).plan()
    }

    fn effects(&self, write: &Write, seen: &ObservedService) -> Vec<Effect> {
        effects::of(write, seen)
    }

    async fn apply(&self, write: &Write, permit: &Permit) -> Result<(), CloudError> {
        self.send_all(write, permit).await
    }

    /// A scope holds one Service, so there is nobody else to spare a try.
    fn means_full(&self, _: &CloudError) -> bool {
        false
    }

    async fn leftovers(&self, intent: &Intent) -> Result<Vec<Leftover>, CloudError> {
        self.find_leftovers(intent).await
    }
}
