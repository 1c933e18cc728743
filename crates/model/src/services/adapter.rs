//! The one adapter from a [`BalancerProvider`] to what the controllers drive.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use async_trait::async_trait;
use parking_lot::Mutex;

use super::{
    BalancerProvider, Catalog, Leftover, Needs, ParsedIntent, ParsedService, Service,
    ServiceIntent, ServicePlan, ServiceReport, ServiceStatus, Step, Wanted, check::Checker,
    marks::MarkIndex, parse_cache::ParseCache, provider::ParsedBy, report::BackendTrouble,
};
use crate::{
    AnyReconciler, Change, CloudError, Lane, Permit, Reconciler, Scope, Setbacks, StepCheck,
    Subject,
};

const FOLLOWUP_LIMIT: usize = 4;

/// An account's load balancers.
#[derive(Clone)]
pub struct Balancers {
    /// What builds them.
    pub reconciler: Arc<dyn AnyReconciler<ServiceIntent>>,
    /// What else their cloud can be asked.
    pub provider: Arc<dyn AnyProvider>,
    /// The cloud's own finalizers.
    pub finalizers: &'static [&'static str],
    /// The account as a Service's annotation names it, such as `gce/PROJECT/REGION`. It is `None`
    /// where only [`probe`](crate::Machines::probe) can tell.
    pub account_key: Option<String>,
    /// What the cloud must know of each Service beyond its spec.
    pub needs: Needs,
}

impl Balancers {
    /// Puts the frame around `provider`.
    pub fn new<P: BalancerProvider>(provider: P, account_key: Option<String>) -> Self {
        let adapter = Arc::new(Adapter {
            catalog: provider.catalog(),
            provider,
            parsed: Mutex::default(),
        });
        Self {
            reconciler: adapter.clone(),
            provider: adapter,
            finalizers: P::FINALIZERS,
            account_key,
            needs: Needs::default(),
        }
    }

    /// Has the controller fill in each Service's [`Surroundings`](super::Surroundings).
    #[must_use]
    pub fn needing(self, needs: Needs) -> Self {
        Self { needs, ..self }
    }
}

/// The parts of any [`BalancerProvider`] that are asked outside a round.
#[async_trait]
pub trait AnyProvider: Send + Sync {
    /// See [`BalancerProvider::other_controller`].
    fn other_controller(&self, service: &Service) -> Option<String>;

    /// Whether `new` shuts out a source that `old` allowed.
    fn narrows(&self, old: &Service, new: &Service) -> bool;

    /// The Node labels on which the backends of any Service of `intent` depend.
    fn watched_labels(&self, intent: &ServiceIntent) -> BTreeSet<String>;

    /// See [`BalancerProvider::leftovers`].
    async fn leftovers(&self, intent: &ServiceIntent) -> Result<Vec<Leftover>, CloudError>;
}

struct Adapter<P: BalancerProvider> {
    provider: P,
    catalog: Catalog,
    parsed: Mutex<ParseCache<ParsedBy<P>>>,
}

/// A read of one scope, and the Service that it was made for.
struct Read<P: BalancerProvider> {
    scope: Scope,
    wanted: ParsedService<P>,
    /// See [`digest`].
    digest: u64,
    /// It has taken all but the backends from an earlier read.
    is_partial: bool,
    nodes_revision: u64,
    seen: P::Observed,
}

/// What a read holds for. It says nothing of another spec, or of a namesake.
fn version<P>(wanted: &Wanted<P>) -> (u64, bool, &str) {
    (wanted.revision, wanted.leaving, &wanted.service.uid)
}

/// A number that changes with the version of any Service that `scope` answers for.
fn digest<P>(scope: &Scope, intent: &ServiceIntent<P>) -> u64 {
    let mut hasher = DefaultHasher::new();
    match scope.service() {
        Some(own) => intent.services.get(own).map(version).hash(&mut hasher),
        None => (intent.services.values()).for_each(|it| version(it).hash(&mut hasher)),
    }
    hasher.finish()
}

impl<P: BalancerProvider> Adapter<P> {
    /// With `fail_closed`, a restriction that would not hold refuses the Service.
    fn parse_one(&self, service: &Service, fail_closed: bool) -> ParsedBy<P> {
        let (mut parsed, review) = (self.provider.parse(service), self.catalog.review(service));
        if let Err(why) = service.check_lists() {
            parsed.spec = Err(why.into());
        }
        parsed.warnings.extend(review.ignored);
        if let Some(slip) = review.slip {
            parsed.warnings.extend(parsed.unenforced.replace(slip));
        }
        if fail_closed {
            parsed.refuse_if_unenforced();
        }
        Arc::new(parsed)
    }

    fn parse(&self, intent: &ServiceIntent) -> ParsedIntent<P> {
        self.parse_with_marks(intent).0
    }

    fn parse_with_marks(&self, intent: &ServiceIntent) -> (ParsedIntent<P>, Arc<MarkIndex>) {
        let mut cache = self.parsed.lock();
        cache.update(&intent.services, |it| {
            self.parse_one(it, it.ingress.is_empty())
        });
        let parsed = ServiceIntent {
            cluster_name: intent.cluster_name.clone(),
            cluster_id: intent.cluster_id.clone(),
            services: cache.services.clone(),
            nodes: intent.nodes.clone(),
            nodes_revision: intent.nodes_revision,
        };
        (parsed, cache.marks.clone())
    }

    /// Reads only the backends if `settled` was made for the Services as they still are.
    async fn read_scope(
        &self,
        scope: &Scope,
        intent: &ServiceIntent,
        settled: Option<&Read<P>>,
    ) -> Result<Option<Read<P>>, CloudError> {
        let (provider, intent) = (&self.provider, &self.parse(intent));
        let Some(wanted) = self.wanted_in(scope, intent) else {
            return Ok(None);
        };
        let digest = digest(scope, intent);
        let settled = settled.filter(|it| it.digest == digest && !wanted.leaving);
        let mut seen = match settled {
            Some(it) => provider.observe_backends(intent, wanted, &it.seen).await?,
            None => provider.observe(intent, wanted).await?,
        };
        for _ in 0..FOLLOWUP_LIMIT {
            let Some(followup) = provider.followup(intent, wanted, &seen) else {
                break;
            };
            (provider.follow_up(followup, intent, wanted, &mut seen)).await?;
        }
        Ok(Some(Read {
            scope: scope.clone(),
            wanted: wanted.clone(),
            digest,
            is_partial: settled.is_some(),
            nodes_revision: intent.nodes_revision,
            seen,
        }))
    }

    /// The provider's plan. A served Service whose restriction would not hold is refused as soon as
    /// its spec would open it wider, since that may be just the slip's doing.
    fn plan_closed(
        &self,
        intent: &ParsedIntent<P>,
        wanted: &ParsedService<P>,
        seen: &P::Observed,
        held: &BTreeSet<Subject>,
    ) -> ServicePlan<P::Write> {
        let plan = self.provider.plan(intent, wanted, seen, held);
        let would_widen = |(subject, report): (&Subject, &ServiceReport)| {
            let it = intent
                .services
                .get(subject)
                .filter(|it| it.parsed.unenforced.is_some())?;
            // A status with nothing behind it may be from a backup, or from another controller.
            let is_wider = (report.exposure.as_ref()).map_or(report.resources.is_empty(), |now| {
                it.parsed.is_wider_than(now, &report.families)
            });
            (is_wider && !it.leaving && !report.status.is_settled()).then_some(it)
        };
        let widening = Vec::from_iter(plan.reports.iter().filter_map(would_widen));
        if widening.is_empty() {
            return plan;
        }
        let mut closed = intent.clone();
        for it in widening {
            let parsed = self.parse_one(&it.service, true);
            Arc::make_mut(&mut closed.services).insert(
                it.service.subject(),
                Wanted {
                    parsed,
                    ..it.clone()
                },
            );
        }
        let wanted = closed
            .services
            .get(&wanted.service.subject())
            .unwrap_or(wanted);
        self.provider.plan(&closed, wanted, seen, held)
    }

    fn wanted_in<'a>(
        &self,
        scope: &Scope,
        intent: &'a ParsedIntent<P>,
    ) -> Option<&'a ParsedService<P>> {
        let is_in_scope =
            |wanted: &&ParsedService<P>| self.provider.scope(&wanted.service) == *scope;
        match scope.service() {
            Some(own) => intent.services.get(own),
            None => intent.services.values().find(is_in_scope),
        }
    }
}

#[async_trait]
impl<P: BalancerProvider> Reconciler for Adapter<P> {
    type Intent = ServiceIntent;
    /// `None` if the scope has no Service any more.
    type Observed = Option<Read<P>>;
    type Step = Step<P::Write>;

    fn scopes(&self, intent: &ServiceIntent) -> Vec<Scope> {
        let scope = |wanted: &Wanted| self.provider.scope(&wanted.service);
        Vec::from_iter(BTreeSet::from_iter(intent.services.values().map(scope)))
    }

    async fn observe(
        &self,
        scope: &Scope,
        intent: &ServiceIntent,
    ) -> Result<Option<Read<P>>, CloudError> {
        self.read_scope(scope, intent, None).await
    }

    fn trim(&self, settled: &mut Option<Read<P>>) {
        if let Some(read) = settled {
            self.provider.trim(&mut read.seen);
        }
    }

    async fn observe_backends(
        &self,
        scope: &Scope,
        intent: &ServiceIntent,
        settled: &Option<Read<P>>,
    ) -> Result<Option<Read<P>>, CloudError> {
        self.read_scope(scope, intent, settled.as_ref()).await
    }

    fn plan(
        &self,
        intent: &ServiceIntent,
        read: &Option<Read<P>>,
        held: &BTreeSet<Subject>,
    ) -> ServicePlan<P::Write> {
        let (intent, mut plan) = (&self.parse(intent), ServicePlan::default());
        let Some((read, wanted)) =
            (read.as_ref()).and_then(|read| Some((read, self.wanted_in(&read.scope, intent)?)))
        else {
            return plan;
        };
        match read.scope.service() {
            // A Service has changed, and nothing may be written for it from so old a read.
            None if read.is_partial && read.digest != digest(&read.scope, intent) => {}
            None => plan = self.plan_closed(intent, wanted, &read.seen, held),
            Some(own) if version(wanted) != version(&read.wanted) => {
                let why = "the Service has changed since the cloud was read".into();
                let report = ServiceStatus::Waiting(why).into();
                plan.reports.insert(own.clone(), report);
            }
            Some(_) => {
                let intent = &intent.holding_back(held);
                plan = self.plan_closed(intent, wanted, &read.seen, &BTreeSet::new());
                // Every step here is this Service's, so they all wait while it is held.
                let only_nodes = held.iter().all(|it| matches!(it, Subject::Node(_)));
                plan.stages.retain(|_| only_nodes);
            }
        }
        plan
    }

    fn conclude(
        &self,
        intent: &ServiceIntent,
        read: &Option<Read<P>>,
        reports: &mut BTreeMap<Subject, ServiceReport>,
        awaited: &BTreeSet<Subject>,
        setbacks: &Setbacks,
    ) {
        let Some(read) = read else { return };
        let (intent, mut troubles) = (self.parse(intent), HashMap::new());
        let is_filling = awaited.iter().any(|it| matches!(it, Subject::Node(_)));
        for (subject, report) in reports {
            let staying = intent.services.get(subject).filter(|it| !it.leaving);
            let must_wait = |it: &ParsedService<P>| match read.scope {
                Scope::Service(_) => !awaited.is_empty(),
                Scope::Shared(_) => {
                    awaited.contains(subject) || is_filling && it.service.ingress.is_empty()
                }
            };
            if staying.is_some_and(|it| !must_wait(it)) {
                report.reach_goal();
            }
            report.awaits_address = staying
                .is_some_and(|wanted| wanted.parsed.asks_beyond(&wanted.service.ingress, report));
            if let Some(Wanted { parsed, .. }) = staying
                && !matches!(report.status, ServiceStatus::LeftToOthers(_))
            {
                (report.events).extend(parsed.warnings.iter().chain(&parsed.unenforced).cloned());
                report.too_open = report.too_open.take().or_else(|| parsed.too_open(report));
            }
            if let Some((wanted, backends)) = staying.zip(report.backends.clone()) {
                let trouble = troubles.entry(Arc::as_ptr(&backends));
                let find = || BackendTrouble::of(&backends, &setbacks.failures);
                trouble.or_insert_with(find).add_to(
                    report,
                    &wanted.service,
                    read.nodes_revision == intent.nodes_revision,
                );
            }
        }
    }

    fn joining(&self, step: &Self::Step) -> Vec<Arc<str>> {
        step.joining.clone()
    }

    fn changes(&self, step: &Self::Step) -> Vec<Change> {
        step.changes.clone()
    }

    fn lane(&self, step: &Self::Step) -> Lane {
        step.lane.clone()
    }

    fn checker<'a>(
        &'a self,
        intent: &'a ServiceIntent,
        read: &'a Option<Read<P>>,
    ) -> StepCheck<'a, Self::Step> {
        let (intent, marks) = self.parse_with_marks(intent);
        Box::new(move |step| {
            let Read { scope, seen, .. } = read.as_ref().ok_or("nothing was read")?;
            let checker = Checker {
                intent: &intent,
                marks: &marks,
                own: scope.service(),
                cloud_rule: &|wanted, node| self.provider.membership(wanted, node, seen),
            };
            let effects = self.provider.effects(&step.write, seen);
            effects.iter().try_for_each(|effect| checker.check(effect))
        })
    }

    async fn apply(&self, step: &Self::Step, permit: &Permit) -> Result<(), CloudError> {
        self.provider.apply(&step.write, permit).await
    }

    fn means_full(&self, error: &CloudError) -> bool {
        self.provider.means_full(error)
    }
}

#[async_trait]
impl<P: BalancerProvider> AnyProvider for Adapter<P> {
    fn other_controller(&self, service: &Service) -> Option<String> {
        self.provider.other_controller(service)
    }

    fn narrows(&self, old: &Service, new: &Service) -> bool {
        let [old, new] = [old, new].map(|service| self.provider.parse(service).sources);
        new.first_outside(&old).is_some()
    }

    fn watched_labels(&self, intent: &ServiceIntent) -> BTreeSet<String> {
        let services = self.parse(intent).services;
        let labels = services.values().flat_map(|it| &it.parsed.watched_labels);
        BTreeSet::from_iter(labels).into_iter().cloned().collect()
    }

    async fn leftovers(&self, intent: &ServiceIntent) -> Result<Vec<Leftover>, CloudError> {
        self.provider.leftovers(&self.parse(intent)).await
    }
}
