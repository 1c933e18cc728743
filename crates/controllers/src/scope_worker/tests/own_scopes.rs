//! Which reads are made, and when, where each Service has a scope of its own.

use kubemoor_model::StepCheck;

use super::*;

const DRIFT: Duration = Duration::from_secs(300);

/// The revision of each Service, and that of the Nodes.
#[derive(Clone, Default)]
struct Cluster {
    services: BTreeMap<Subject, u64>,
    nodes: u64,
}

impl Intent for Cluster {
    type Report = ();

    fn is_settled((): &()) -> bool {
        true
    }

    fn await_change((): &mut (), _: &Change) {}
}

#[derive(Default)]
struct Account {
    cluster: Cluster,
    /// The revisions that each load balancer was last written for.
    built: BTreeMap<Subject, Revision>,
    /// When each full read began.
    full_reads: Vec<Instant>,
    backend_reads: usize,
    /// How often the worker has asked for any scope's revision.
    glances: usize,
    failing_writes: usize,
}

struct Balancers(Mutex<Account>);

fn service(number: usize) -> Subject {
    format!("service/default/web-{number}").parse().unwrap()
}

#[async_trait]
impl Reconciler for Balancers {
    type Intent = Cluster;
    type Observed = (Subject, Revision);
    type Step = (Subject, Revision, Part);

    fn scopes(&self, cluster: &Cluster) -> Vec<Scope> {
        Vec::from_iter(cluster.services.keys().cloned().map(Scope::Service))
    }

    async fn observe(&self, scope: &Scope, _: &Cluster) -> Result<Self::Observed, CloudError> {
        let subject = scope.service().unwrap().clone();
        self.0.lock().full_reads.push(Instant::now());
        // Reads end one by one, as they do behind a quota.
        let place = self.0.lock().full_reads.len() % 100;
        sleep(Duration::from_millis(10) * u32::try_from(place).unwrap()).await;
        let built = self.0.lock().built.get(&subject).copied();
        Ok((subject, built.unwrap_or_default()))
    }

    async fn observe_backends(
        &self,
        _: &Scope,
        _: &Cluster,
        (subject, (own, _)): &Self::Observed,
    ) -> Result<Self::Observed, CloudError> {
        let mut account = self.0.lock();
        account.backend_reads += 1;
        let nodes = account.built.get(subject).map_or(0, |it| it.1);
        Ok((subject.clone(), (*own, nodes)))
    }

    fn plan(
        &self,
        cluster: &Cluster,
        (subject, built): &Self::Observed,
        _: &BTreeSet<Subject>,
    ) -> Plan<Self::Step, ()> {
        let wanted = (cluster.services[subject], cluster.nodes);
        let part = if wanted.0 == built.0 {
            Part::Backends
        } else {
            Part::Rest
        };
        let step = (wanted != *built).then(|| vec![(subject.clone(), wanted, part)]);
        Plan {
            stages: Vec::from_iter(step),
            reports: BTreeMap::new(),
        }
    }

    fn changes(&self, (subject, wanted, _): &Self::Step) -> Vec<Change> {
        vec![Change {
            action: Action::Update,
            resource: format!("{wanted:?}"),
            subject: subject.clone(),
            reason: String::new(),
            differences: Vec::new(),
        }]
    }

    fn lane(&self, (.., part): &Self::Step) -> Lane {
        Lane::of(*part)
    }

    fn checker(&self, _: &Cluster, _: &Self::Observed) -> StepCheck<'_, Self::Step> {
        Box::new(|_| Ok(()))
    }

    async fn apply(&self, (subject, wanted, _): &Self::Step, _: &Permit) -> Result<(), CloudError> {
        let mut account = self.0.lock();
        if account.failing_writes > 0 {
            account.failing_writes -= 1;
            return Err(CloudError::new(ErrorClass::Transient, "fault"));
        }
        account.built.insert(subject.clone(), *wanted);
        Ok(())
    }

    fn means_full(&self, _: &CloudError) -> bool {
        false
    }
}

#[async_trait]
impl Source<Cluster> for Balancers {
    fn intent(&self) -> Cluster {
        self.0.lock().cluster.clone()
    }

    fn version(&self, _: &Scope, _: &Subject, _: Part) -> u64 {
        0
    }

    fn report(&self, _: &Scope, _: &Cluster, _: Result<Reports<()>, CloudError>) {}

    fn revision(&self, scope: &Scope) -> Option<Revision> {
        let mut account = self.0.lock();
        account.glances += 1;
        Some((
            *account.cluster.services.get(scope.service()?)?,
            account.cluster.nodes,
        ))
    }

    fn revision_without_nodes(&self, scope: &Scope) -> Option<u64> {
        self.revision(scope).map(|(own, _)| own)
    }

    fn can_wait(&self, _: &Scope) -> bool {
        true
    }
}

/// A worker that has just started over so many settled Services.
fn start(count: usize) -> (Arc<Balancers>, Arc<Dirty>) {
    let mut account = Account::default();
    account.cluster.services = (0..count).map(|it| (service(it), 0)).collect();
    let shared = (Arc::new(Balancers(Mutex::new(account))), Arc::default());
    let (balancers, dirty): (_, Arc<Dirty>) = shared.clone();
    tokio::spawn(async move { work(balancers, &dirty, DRIFT).await });
    shared
}

impl Balancers {
    /// What the worker does in the next so many seconds: the number of full reads that begin at each
    /// moment, and the number of reads of backends.
    async fn reads_in(&self, seconds: u64) -> (Vec<usize>, usize) {
        sleep(Duration::from_secs(seconds)).await;
        let mut account = self.0.lock();
        let full = std::mem::take(&mut account.full_reads);
        let waves = full.chunk_by(|a, b| a == b).map(<[_]>::len).collect();
        (waves, std::mem::take(&mut account.backend_reads))
    }

    fn edit(&self, number: usize, dirty: &Dirty) {
        *self
            .0
            .lock()
            .cluster
            .services
            .entry(service(number))
            .or_default() += 1;
        dirty.mark_services(&[service(number)], false);
    }

    fn change_nodes(&self, dirty: &Dirty) {
        self.0.lock().cluster.nodes += 1;
        dirty.mark();
    }
}

#[tokio::test(start_paused = true)]
async fn a_pass_reads_a_hundred_scopes_at_one_moment_whenever_each_was_last_read() {
    let (balancers, dirty) = start(100);
    assert_eq!(balancers.reads_in(10).await, (vec![100], 0));
    for number in 0..20 {
        balancers.edit(number, &dirty);
        assert_eq!(balancers.reads_in(5).await, (vec![1, 1], 0));
    }
    for _ in 0..3 {
        assert_eq!(balancers.reads_in(DRIFT.as_secs()).await, (vec![100], 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_thousand_scopes_are_read_in_few_waves_and_one_change_wakes_one() {
    let (balancers, dirty) = start(1000);
    let (waves, _) = balancers.reads_in(60).await;
    assert!(
        waves.len() <= 12 && waves.iter().sum::<usize>() == 1000,
        "{waves:?}"
    );

    balancers.0.lock().glances = 0;
    balancers.edit(7, &dirty);
    assert_eq!(balancers.reads_in(5).await, (vec![1, 1], 0));
    assert!(balancers.0.lock().glances < 20);
}

#[tokio::test(start_paused = true)]
async fn a_change_of_nodes_reads_only_backends_and_puts_off_no_pass() {
    let (balancers, dirty) = start(50);
    balancers.reads_in(10).await;
    for _ in 0..4 {
        balancers.change_nodes(&dirty);
        assert_eq!(balancers.reads_in(70).await, (vec![], 100));
    }
    assert_eq!(balancers.reads_in(20).await, (vec![50], 0));
    assert!(balancers.0.lock().built.values().eq(&[(0, 4); 50]));
}

#[tokio::test(start_paused = true)]
async fn an_edit_or_a_failure_calls_for_a_full_read() {
    let (balancers, dirty) = start(1);
    balancers.reads_in(10).await;
    balancers.change_nodes(&dirty);
    balancers.edit(0, &dirty);
    assert_eq!(balancers.reads_in(10).await, (vec![1, 1], 0));

    balancers.0.lock().failing_writes = 1;
    balancers.change_nodes(&dirty);
    assert_eq!(balancers.reads_in(10).await, (vec![1, 1, 1], 1));
    assert_eq!(balancers.0.lock().built[&service(0)], (1, 2));
}
