//! Classic and Network Load Balancers. Each Service is a scope of its own.
//!
//! ```text
//!  clients ─► security group ─► Classic balancer ───────────────────────► Nodes' ─► instances
//!             (own or supplied) Network balancer ─► listener ─► target ─► security
//!                                                   (per port)  group     groups
//!
//!  stage    Access                       Rest                              Backends
//!  Narrow   shut out unwelcome sources   listeners to others' node ports
//!  Group                                 own security group
//!  Create   clients into the own group   balancer, target groups
//!  Wire     rules on the Nodes *         new listeners, attributes         fill what is new
//!  Switch                                edit listeners, groups, subnets
//!  Trim     rules no longer needed       old listeners                     deregister *
//!  Release  rules of idle Node groups
//!  Last                                  unused groups of both kinds       register *
//!
//!  * For a balancer that exists, these are sent at once, whatever else is pending or refused.
//!  Narrow is waited for only by what would listen anew, and by what clears away.
//!  Nothing waits for upkeep: tags, the balancer's attributes, path MTU rules, unused groups, new
//!  zones, further certificates, and a change of families that no target group needs.
//! ```

mod apply;
mod cache;
mod effects;
mod group_writes;
mod leftovers;
mod names;
mod observe;
mod plan;
mod settings;
mod spec;
#[cfg(test)]
mod tests;
mod write;

use std::{collections::BTreeSet, sync::Arc};

use async_trait::async_trait;
use kubemoor_model::{
    CloudError, ErrorClass, Permit, Scope, Subject,
    services::{
        BackendNode, BalancerProvider, Catalog, Effect, Leftover, Membership, Parsed, ParsedIntent,
        ParsedService, Service, ServicePlan,
    },
};

pub(crate) use self::settings::Settings;
use self::{
    cache::Cache,
    observe::{Followup, Observed},
    plan::PlanInput,
    spec::{Basics, Spec},
    write::Write,
};
use crate::{
    api::{Ec2, Elb},
    cluster::ClusterFinder,
};

type Intent = ParsedIntent<AwsBalancers>;
type Wanted = ParsedService<AwsBalancers>;

pub(crate) struct AwsBalancers {
    ec2: Arc<Ec2>,
    elb: Elb,
    cluster: Arc<ClusterFinder>,
    settings: Settings,
    cache: Cache,
}

impl AwsBalancers {
    pub(crate) fn new(
        ec2: Arc<Ec2>,
        elb: Elb,
        cluster: Arc<ClusterFinder>,
        settings: Settings,
    ) -> Self {
        Self {
            ec2,
            elb,
            cluster,
            settings,
            cache: Cache::default(),
        }
    }
}

#[async_trait]
impl BalancerProvider for AwsBalancers {
    type Basics = Basics;
    type Spec = Spec;
    type Observed = Observed;
    type Followup = Followup;
    type Write = Write;

    const FINALIZERS: &'static [&'static str] = &[];

    fn catalog(&self) -> Catalog {
        spec::catalog()
    }

    fn other_controller(&self, service: &Service) -> Option<String> {
        spec::other_controller(service)
    }

    fn parse(&self, service: &Service) -> Parsed<Basics, Spec> {
        spec::parse(service, &self.settings)
    }

    fn scope(&self, service: &Service) -> Scope {
        Scope::Service(service.subject())
    }

    async fn observe(&self, intent: &Intent, wanted: &Wanted) -> Result<Observed, CloudError> {
        self.cache.forget_departed(intent);
        match self.read(intent, wanted, false).await {
            Err(denial) if denial.class == ErrorClass::Denied => {
                Observed::of_others(wanted).ok_or(denial)
            }
            read => read,
        }
    }

    /// The cache has what a Service's next read needs, without the listings that a read holds on to.
    fn trim(&self, settled: &mut Observed) {
        *settled = Observed::blank(String::new());
    }

    async fn observe_backends(
        &self,
        intent: &Intent,
        wanted: &Wanted,
        _: &Observed,
    ) -> Result<Observed, CloudError> {
        self.read(intent, wanted, true).await
    }

    fn followup(&self, intent: &Intent, wanted: &Wanted, seen: &Observed) -> Option<Followup> {
        if wanted.leaving || seen.is_followed_up {
            return None;
        }
        plan::followup(PlanInput::new(&self.settings, intent, wanted, seen))
    }

    async fn follow_up(
        &self,
        followup: Followup,
        intent: &Intent,
        wanted: &Wanted,
        seen: &mut Observed,
    ) -> Result<(), CloudError> {
        match followup {
            Followup::Expected(ids) => {
                seen.has_sought_expected = true;
                if self.is_any_running(ids, &seen.vpc.cluster.vpc).await {
                    seen.set_instances(self.instances(intent, true).await?, intent);
                }
            }
            Followup::Widen(needs) => self.widen(needs, intent, wanted, seen).await?,
            Followup::FreshInstances => {
                seen.has_fresh_instances = true;
                seen.set_instances(self.instances(intent, true).await?, intent);
            }
            Followup::Confirm { awaits_instances } => {
                seen.is_followed_up = true;
                self.cache.edit(&seen.name, |it| {
                    it.confirm(wanted.revision);
                    it.history.record_quiet();
                    it.idle = awaits_instances.then(|| (wanted.revision, seen.details.clone()));
                });
            }
            Followup::Blocked => {
                seen.is_followed_up = true;
                self.cache.edit(&seen.name, |it| it.history.record_quiet());
            }
        }
        Ok(())
    }

    fn membership(&self, wanted: &Wanted, node: &BackendNode, seen: &Observed) -> Membership {
        plan::membership(&wanted.parsed.basics, node, seen)
    }

    fn plan(
        &self,
        intent: &Intent,
        wanted: &Wanted,
        seen: &Observed,
        _: &BTreeSet<Subject>,
    ) -> ServicePlan<Write> {
        plan::plan(PlanInput::new(&self.settings, intent, wanted, seen))
    }

    fn effects(&self, write: &Write, seen: &Observed) -> Vec<Effect> {
        let requests = write.requests.iter().chain(&write.make_room);
        effects::of(&Vec::from_iter(requests.cloned()), seen)
    }

    async fn apply(&self, write: &Write, permit: &Permit) -> Result<(), CloudError> {
        self.send(write, permit).await
    }

    fn means_full(&self, _: &CloudError) -> bool {
        false
    }

    async fn leftovers(&self, intent: &Intent) -> Result<Vec<Leftover>, CloudError> {
        self.find_leftovers(intent).await
    }
}
