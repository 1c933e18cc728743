//! Between the cluster and the accounts' workers: who serves each Service, and what it is told.
//!
//! A sync looks only at the Services that have changed, have a new result, or are on the agenda.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    future::{pending, ready},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, StreamExt, stream};
use kubemoor_model::{
    EventReason, Subject,
    services::{Needs, ServiceStatus, Wanted},
};
use tokio::time::{Instant, sleep_until};

use super::{
    Shared,
    account::AccountWorker,
    agenda::Agenda,
    assign::{self, Assignment, BalancerAccounts},
    backends, edit,
    index::{Records, ServiceIndex},
    record::ServiceRecord,
    reminders::Reminders,
    standing::Standings,
    status::{self, Response},
    surroundings::SurroundingsReader,
};
use crate::{
    accounts::AccountId,
    cluster::{Changes, Cluster, ClusterError, Events},
    run::DEFAULT_WRITERS,
    waits::{FIRST_READ, Waits},
};

/// A burst of news shares one sync.
const PAUSE: Duration = Duration::from_millis(20);
/// Syncs keep this far apart for each Service and Node. A change copies the intent while a read
/// holds it, and a second of news should cost the same at any size.
const SPACING_PER_SERVICE: Duration = Duration::from_micros(150);
/// The same, where an account needs surroundings and so each sync looks at every Service.
const SPACING_PER_SURROUNDED_SERVICE: Duration = Duration::from_micros(250);
const SPACING_PER_NODE: Duration = Duration::from_micros(25);
const WIDEST_SPACING: Duration = Duration::from_millis(500);
/// How long a Service is left alone after a write to it failed, and the longest time between syncs.
const RETRY_PERIOD: Duration = Duration::from_secs(5);

pub(super) struct ServiceController {
    shared: Arc<Shared>,
    cluster: Cluster,
    events: Events,
    pub(super) index: Arc<ServiceIndex>,
    pub(super) workers: Vec<Arc<AccountWorker>>,
    /// A cluster with no load balancer pays nothing for its Nodes' changes, so this starts empty.
    node_changes: Option<Arc<Changes>>,
    nodes_are_stale: bool,
    node_count: usize,
    /// How many accounts knew their own key when the Nodes were last handed out.
    keys_known: usize,
    /// Each account's key and start error, on which any Service's assignment may depend.
    account_states: Vec<(Option<Arc<str>>, Option<String>)>,
    /// The UID of each Service, as the last sync of it found it.
    uids: HashMap<Subject, String>,
    agenda: Agenda,
    /// When a write last failed, by the Service's UID.
    failed_writes: HashMap<String, Instant>,
    standings: Standings,
    waits: Waits,
    reminders: Reminders,
    surroundings: SurroundingsReader,
    /// The UIDs of the Services that we first saw with neither a finalizer nor an address.
    newcomers: HashSet<String>,
}

/// One Service in one sync.
pub(super) struct Assigned<'a> {
    pub(super) record: &'a ServiceRecord,
    pub(super) assignment: Assignment,
    /// The account that has been working for it.
    former: Option<AccountId>,
}

impl Assigned<'_> {
    /// Whether it is leaving, if it is this account's to plan for.
    fn leaves(&self, account: AccountId) -> Option<bool> {
        match self.assignment {
            Assignment::Serve(id) if id == account => Some(false),
            Assignment::Claim { .. } if self.former == Some(account) => Some(false),
            Assignment::CleanUp(id) if id == account => Some(true),
            _ => None,
        }
    }
}

impl ServiceController {
    pub(super) fn new(
        shared: Arc<Shared>,
        cluster: Cluster,
        index: ServiceIndex,
        surroundings: SurroundingsReader,
    ) -> Self {
        let accounts = shared.context.accounts.iter();
        let workers = accounts.filter_map(|(id, it)| AccountWorker::new(id, it, &shared));
        Self {
            workers: workers.map(Arc::new).collect(),
            events: Events::new(cluster.clone(), "service-controller"),
            standings: Standings::new(shared.context.metrics.objects.tally_services()),
            shared,
            cluster,
            index: Arc::new(index),
            node_changes: None,
            nodes_are_stale: true,
            node_count: 0,
            keys_known: 0,
            account_states: Vec::new(),
            uids: HashMap::new(),
            agenda: Agenda::default(),
            failed_writes: HashMap::new(),
            waits: Waits::default(),
            reminders: Reminders::default(),
            surroundings,
            newcomers: HashSet::new(),
        }
    }

    pub(super) async fn run(mut self) {
        let mut services = self.index.listed.subscribe();
        let _ = services.wait_for(|listed| *listed).await;
        loop {
            let began = Instant::now();
            services.mark_unchanged();
            self.sync().await;
            let latest = Instant::now() + RETRY_PERIOD;
            let next_sync = self.agenda.next().map_or(latest, |due| due.min(latest));
            let node_change = async {
                match &self.node_changes {
                    Some(nodes) => nodes.next().await,
                    None => pending().await,
                }
            };
            tokio::select! {
                _ = services.changed() => {}
                _ = node_change => self.nodes_are_stale = true,
                () = self.shared.wake.notified() => {}
                () = sleep_until(next_sync) => {}
            }
            let per_service = match self.needs_surroundings() {
                true => SPACING_PER_SURROUNDED_SERVICE,
                false => SPACING_PER_SERVICE,
            };
            let spacing = per_service.mul_f64(self.uids.len() as f64)
                + SPACING_PER_NODE.mul_f64(self.node_count as f64);
            sleep_until((began + spacing.min(WIDEST_SPACING)).max(Instant::now() + PAUSE)).await;
        }
    }

    /// Hands the Nodes and Services to the workers, and writes back to each Service what its worker
    /// has found.
    pub(super) async fn sync(&mut self) {
        let subjects = self.take_news();
        let records = self.index.some(&subjects);
        self.note_departures(&subjects, &records);
        let all = self.assign(&records);
        let is_ours = |it: &Assigned| !matches!(it.assignment, Assignment::Ignore(_));
        if self.node_changes.is_none() && all.iter().any(is_ours) {
            self.shared.needed.send_replace(true);
            self.follow_nodes();
        }
        self.note_newcomers(&all);
        self.read_surroundings(&all).await;
        self.hand_out_nodes();
        self.hand_out_services(&subjects, &all);
        self.respond_to_all(&all).await;
        (self.events).forget_departed(|| self.uids.values().map(|it| it.as_str().into()).collect());
    }

    fn needs_surroundings(&self) -> bool {
        (self.workers.iter()).any(|it| it.balancers.needs != Needs::default())
    }

    /// The Services that this sync must look at.
    fn take_news(&mut self) -> BTreeSet<Subject> {
        let mut subjects = self.index.take_changed();
        subjects.extend(self.agenda.take_due(Instant::now()));
        subjects.extend(self.workers.iter().flat_map(|it| it.take_reported()));
        let states = self.workers.iter();
        let states = Vec::from_iter(states.map(|it| (it.account().key, it.start_error())));
        let is_dry = self.cluster.recorder().is_some();
        if states != self.account_states || self.needs_surroundings() || is_dry {
            subjects.extend(self.uids.keys().cloned());
        }
        self.account_states = states;
        subjects
    }

    /// Forgets those of `subjects` that have gone, or have given way to a namesake.
    fn note_departures(&mut self, subjects: &BTreeSet<Subject>, records: &Records) {
        for subject in subjects {
            let now = records.get(subject).map(|it| &it.service.uid);
            if self.uids.get(subject) == now {
                continue;
            }
            if let Some(uid) = self.uids.remove(subject) {
                self.newcomers.remove(&uid);
                self.reminders.forget(&uid);
                self.standings.forget(&uid);
                self.waits.note(&uid, None, Instant::now());
            }
            self.uids
                .extend(now.map(|it| (subject.clone(), it.clone())));
        }
    }

    pub(super) fn follow_nodes(&mut self) {
        self.node_changes = Some(self.shared.context.index.subscribe());
    }

    pub(super) fn assign<'a>(&self, records: &'a Records) -> Vec<Assigned<'a>> {
        let accounts = BalancerAccounts {
            all: self.workers.iter().map(|worker| worker.account()).collect(),
            incomplete: self.shared.context.some_account_absent,
        };
        // What a worker remembers counts for more than a pin or finalizer, which anyone can remove.
        let assign = |record: &'a Arc<ServiceRecord>| {
            let mut workers = self.workers.iter().zip(&accounts.all);
            let former = workers.find(|(worker, _)| worker.may_own_resources(&record.service));
            Assigned {
                record,
                assignment: match former {
                    Some((_, account)) => assign::within(record, account),
                    None => assign::among(record, &accounts),
                },
                former: former.map(|(worker, _)| worker.id),
            }
        };
        records.values().map(assign).collect()
    }

    fn note_newcomers(&mut self, all: &[Assigned<'_>]) {
        for it in all {
            let service = &it.record.service;
            let is_bare = !it.record.has_finalizer(assign::FINALIZER) && service.ingress.is_empty();
            let is_new = match it.assignment {
                Assignment::Claim { .. } => is_bare && it.former.is_none(),
                _ => service.ingress.is_empty() && self.newcomers.contains(&service.uid),
            };
            match is_new {
                true => self.newcomers.insert(service.uid.clone()),
                false => self.newcomers.remove(&service.uid),
            };
        }
    }

    async fn read_surroundings(&mut self, all: &[Assigned<'_>]) {
        let mut needy = Vec::new();
        for worker in self
            .workers
            .iter()
            .filter(|it| it.balancers.needs != Needs::default())
        {
            let own = all.iter().filter(|it| it.leaves(worker.id).is_some());
            needy.extend(own.map(|it| (it.record, worker.balancers.needs)));
        }
        Box::pin(self.surroundings.refresh(&needy)).await;
    }

    fn hand_out_nodes(&mut self) {
        let Some(changes) = &self.node_changes else {
            return;
        };
        // Whose a Node is may become clear when an account learns its own key.
        let keys = self
            .workers
            .iter()
            .filter_map(|it| it.account().key)
            .count();
        let is_stale = std::mem::take(&mut self.nodes_are_stale)
            | (std::mem::replace(&mut self.keys_known, keys) != keys)
            | changes.next().now_or_never().is_some();
        for worker in self.workers.iter().filter(|_| is_stale) {
            let nodes = backends::of_account(&self.shared.context, worker.id);
            self.node_count = nodes.len();
            if worker.set_nodes(nodes) {
                worker.dirty.mark();
            }
        }
    }

    /// `all` holds those of `subjects` that exist.
    fn hand_out_services(&self, subjects: &BTreeSet<Subject>, all: &[Assigned<'_>]) {
        let more_coming = (all.iter()).any(|it| matches!(it.assignment, Assignment::Claim { .. }));
        let all =
            HashMap::<_, _>::from_iter(all.iter().map(|it| (it.record.service.subject(), it)));
        for worker in &self.workers {
            let hand_out = |subject: &&Subject| {
                let now = all.get(*subject);
                // A Service that lost its finalizer to someone else and vanished is cleaned up from
                // memory, before any namesake is served.
                let has_vanished = |old: &Wanted| {
                    now.is_none_or(|now| now.record.service.uid != old.service.uid)
                        && worker.may_own_resources(&old.service)
                };
                let present =
                    |it: &&Assigned| Some((self.surroundings.of(it.record), it.leaves(worker.id)?));
                let vanished = worker.wanted(subject).filter(has_vanished);
                let service = vanished.map(|old| (old.service, true));
                worker.set_service(subject, service.or_else(|| now.and_then(present)))
            };
            let changed = Vec::from_iter(subjects.iter().filter(hand_out).cloned());
            if !changed.is_empty() {
                worker.dirty.mark_services(&changed, more_coming);
            }
        }
    }

    async fn respond_to_all(&mut self, all: &[Assigned<'_>]) {
        (self.failed_writes).retain(|_, at| at.elapsed() < RETRY_PERIOD);
        let (now, mut responses, mut restless) = (Instant::now(), Vec::new(), Vec::new());
        for it in all {
            let (service, mut response) = (&it.record.service, self.response(it));
            let awaited = self.awaited(it);
            let is_waiting = awaited.is_some();
            if let Some(event) = self.waits.note(&service.uid, awaited, now) {
                response.get_or_insert_default().events.push(event);
            }
            let is_ours = !matches!(it.assignment, Assignment::Ignore(_));
            let may_worsen = (self.standings).review(it.record, is_ours, &mut response, now);
            let is_due = !self.failed_writes.contains_key(&service.uid);
            // An edit may not take, and an Event may have to be recorded again.
            let says_more = |it: &Response| !it.edits.is_empty() || !it.events.is_empty();
            if is_waiting || may_worsen || !is_due || response.as_ref().is_some_and(says_more) {
                restless.push(service.subject());
            }
            responses.extend(
                response
                    .filter(|_| is_due)
                    .map(|response| (it.record, response)),
            );
        }
        if self.cluster.recorder().is_none() {
            self.remind(all, &mut responses);
        }
        let this = &*self;
        let writes: Vec<_> = (responses.into_iter())
            .map(|(record, response)| async move {
                let failed = this.send(record, response).await.is_err();
                failed.then(|| (record.service.uid.clone(), Instant::now()))
            })
            .collect();
        let failures = stream::iter(writes).buffer_unordered(DEFAULT_WRITERS);
        let failures: Vec<_> = failures.filter_map(ready).collect().await;
        self.failed_writes.extend(failures);
        let again = Instant::now() + RETRY_PERIOD;
        (restless.into_iter()).for_each(|subject| self.agenda.note(subject, again));
    }

    /// Adds the Events that only those who wait for upstream's would miss, and makes them news.
    fn remind(&mut self, all: &[Assigned<'_>], responses: &mut [(&ServiceRecord, Response)]) {
        let now = Instant::now();
        for service in all.iter().map(|it| &it.record.service) {
            if self.reminders.note(service, now) {
                self.events.record_state(&**service, &[]);
            }
            if let Some(time) = self.reminders.confirmation_time(&service.uid, now) {
                self.agenda.note(service.subject(), time);
            }
        }
        for (
            record,
            Response {
                events,
                is_complete,
                ..
            },
        ) in responses
        {
            let service = &*record.service;
            events.extend(Vec::from_iter(
                events.iter().filter_map(status::as_sync_failure),
            ));
            let mut others = events.clone();
            others.retain(|it| it.reason != EventReason::SyncLoadBalancerFailed);
            let is_failing = others.len() < events.len();
            let confirms = *is_complete && self.reminders.confirms(&service.uid, now);
            if self.reminders.repeats(&service.uid, is_failing, now) || confirms {
                self.events.record_state(service, &others);
            }
            events.extend(confirms.then(|| status::ensured(&service.ingress)));
        }
    }

    async fn send(&self, record: &ServiceRecord, response: Response) -> Result<(), ClusterError> {
        let service = &*record.service;
        if !response.edits.is_empty() {
            match Box::pin(edit::write(&self.cluster, record, &response.edits)).await {
                Ok(written) => self.index.learn(written),
                // The watch brings what changed.
                Err(ClusterError::Conflict(_) | ClusterError::Gone) => return Ok(()),
                Err(error) => {
                    let mut events = Response::failure(record, &error.to_string()).events;
                    events.extend(
                        response
                            .events
                            .into_iter()
                            .filter(|it| it.reason.is_warning()),
                    );
                    self.events.record_all(service, &events);
                    return Err(error);
                }
            }
        }
        match response.is_served {
            true => self.events.record_state(service, &response.events),
            false => self.events.record_all(service, &response.events),
        }
        Ok(())
    }

    /// What a Service waits for, if its worker has it in hand and no write of it is failing.
    fn awaited(&self, it: &Assigned) -> Option<String> {
        let (Assignment::Serve(id) | Assignment::CleanUp(id)) = it.assignment else {
            return None;
        };
        let (worker, service) = (
            self.workers.iter().find(|it| it.id == id)?,
            &it.record.service,
        );
        match worker.result(service) {
            Some(result) => result.awaited().map(str::to_owned),
            // After a start, the Services that are served take their turns slowly on purpose.
            None if !worker.has_reported(service) && !service.ingress.is_empty() => None,
            None => Some(FIRST_READ.into()),
        }
    }

    fn response(
        &self,
        Assigned {
            record, assignment, ..
        }: &Assigned,
    ) -> Option<Response> {
        match assignment {
            Assignment::Ignore(_) => None,
            Assignment::Claim { account_key } => Some(Response::claim(record, account_key)),
            Assignment::Unassignable(why) => {
                let mut why = why.clone();
                for worker in self.workers.iter().filter(|it| it.account().key.is_none()) {
                    // An account that is only being asked for the first time may yet take it.
                    why = format!("{why} ({})", worker.start_error()?);
                }
                Some(Response::failure(record, &why))
            }
            Assignment::Serve(id) | Assignment::CleanUp(id) => {
                let worker = self.workers.iter().find(|worker| worker.id == *id)?;
                let mut result = worker.result(&record.service)?;
                // Nothing can have been built for it, so a cloud that can't be read need not say so.
                if matches!(result.report.status, ServiceStatus::Unknown(_))
                    && !record.wants_balancer()
                    && self.newcomers.contains(&record.service.uid)
                    && !worker.has_planned(&record.service)
                {
                    result = Arc::new(ServiceStatus::Removed.into());
                }
                Some(Response::to(record, &result, worker.balancers.finalizers))
            }
        }
    }
}
