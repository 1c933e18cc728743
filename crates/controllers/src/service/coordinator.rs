//! Between the cluster and the desks: who serves each Service, and what the Service is told.

use std::{
    collections::{BTreeMap, HashMap},
    future::{pending, ready},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, StreamExt, stream};
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    Shared, backends,
    desk::Desk,
    index::{Records, ServiceIndex},
    plan::{self, Duty, Response, Sites},
    record::ServiceRecord,
};
use crate::{
    cluster::{Cluster, ClusterError, Events, Note},
    run::DEFAULT_WRITERS,
};

/// Each pass looks at every Service, so a burst of news shares one.
const PAUSE: Duration = Duration::from_millis(20);
/// Passes keep this far apart for each Service, so a second of news costs the same at any size.
const SPACING_PER_SERVICE: Duration = Duration::from_micros(250);
const SPACING_PER_NODE: Duration = Duration::from_micros(25);
const WIDEST_SPACING: Duration = Duration::from_millis(500);
/// How long a Service is left alone after a write to it failed, and the longest time between passes.
const RETRY_PERIOD: Duration = Duration::from_secs(5);

pub(super) struct Coordinator {
    shared: Arc<Shared>,
    cluster: Cluster,
    events: Events,
    index: Arc<ServiceIndex>,
    desks: Vec<Arc<Desk>>,
}

/// One Service in one pass.
struct Case<'a> {
    record: &'a ServiceRecord,
    duty: Duty,
    /// The number of the account that has been working for it.
    keeper: Option<usize>,
}

fn spacing(services: usize, nodes: usize) -> Duration {
    let spacing =
        SPACING_PER_SERVICE.mul_f64(services as f64) + SPACING_PER_NODE.mul_f64(nodes as f64);
    spacing.min(WIDEST_SPACING)
}

impl Coordinator {
    pub(super) fn new(
        shared: Arc<Shared>,
        cluster: Cluster,
        index: Arc<ServiceIndex>,
        desks: Vec<Arc<Desk>>,
    ) -> Self {
        let events = Events::new(cluster.clone(), "service-controller");
        Self {
            shared,
            cluster,
            events,
            index,
            desks,
        }
    }

    pub(super) async fn run(self) {
        let mut services = self.index.listed.subscribe();
        let _ = services.wait_for(|listed| *listed).await;
        let (mut nodes, mut nodes_are_stale, mut homes_known) = (None, true, 0);
        let mut failed_writes = HashMap::<String, Instant>::new();
        let mut node_count = 0;
        loop {
            let began = Instant::now();
            services.mark_unchanged();
            let records = self.index.snapshot();
            let sites = Sites {
                sites: self.desks.iter().map(|desk| desk.site()).collect(),
                incomplete: self.shared.context.some_account_absent,
            };
            let cases: Vec<_> = records
                .values()
                .map(|record| self.case(record, &sites))
                .collect();
            // A cluster with no load balancer pays nothing for its Nodes' changes.
            if nodes.is_none() && cases.iter().any(|case| !matches!(case.duty, Duty::None(_))) {
                self.shared.needed.send_replace(true);
                nodes = Some(self.shared.context.index.subscribe());
            }
            if let Some(nodes) = &nodes {
                // Whose a Node is may become clear when an account learns its own name.
                let homes = sites
                    .sites
                    .iter()
                    .filter(|site| site.home.is_some())
                    .count();
                nodes_are_stale |= std::mem::replace(&mut homes_known, homes) != homes;
                nodes_are_stale |= nodes.next().now_or_never().is_some();
                if std::mem::take(&mut nodes_are_stale) {
                    node_count = self.hand_out_nodes();
                }
            }
            self.hand_out_services(&records, &cases);
            self.respond_to_all(&cases, &mut failed_writes).await;
            let uid = |case: &Case<'_>| case.record.service.uid.as_str().into();
            self.events
                .forget_departed(|| cases.iter().map(uid).collect());

            let node_change = async {
                match &nodes {
                    Some(nodes) => nodes.next().await,
                    None => pending().await,
                }
            };
            tokio::select! {
                _ = services.changed() => {}
                _ = node_change => nodes_are_stale = true,
                () = self.shared.wake.notified() => {}
                () = sleep(RETRY_PERIOD) => {}
            }
            let earliest = began + spacing(cases.len(), node_count);
            sleep_until(earliest.max(Instant::now() + PAUSE)).await;
        }
    }

    /// What we remember counts for more than a pin or finalizer, which anyone can remove.
    fn case<'a>(&self, record: &'a ServiceRecord, sites: &Sites) -> Case<'a> {
        let mut desks = self.desks.iter().zip(&sites.sites);
        let keeper = desks.find(|(desk, _)| desk.answers_for(&record.service));
        Case {
            record,
            duty: match keeper {
                Some((_, site)) => plan::duty_at(record, site),
                None => plan::duty(record, sites),
            },
            keeper: keeper.map(|(desk, _)| desk.number),
        }
    }

    /// Returns how many there are.
    fn hand_out_nodes(&self) -> usize {
        let mut count = 0;
        for desk in &self.desks {
            let nodes = backends::of_account(&self.shared.context, desk.number);
            count = nodes.len();
            if desk.set_nodes(nodes) {
                desk.dirty.mark();
            }
        }
        count
    }

    fn hand_out_services(&self, records: &Records, cases: &[Case<'_>]) {
        let more_coming = cases
            .iter()
            .any(|case| matches!(case.duty, Duty::Claim { .. }));
        for desk in &self.desks {
            let mut services = BTreeMap::new();
            for Case {
                record,
                duty,
                keeper,
            } in cases
            {
                let leaving = match duty {
                    Duty::Serve(number) if *number == desk.number => false,
                    Duty::Claim { .. } if *keeper == Some(desk.number) => false,
                    Duty::CleanUp(number) if *number == desk.number => true,
                    _ => continue,
                };
                services.insert(record.service.subject(), (record.service.clone(), leaving));
            }
            // One that lost its finalizer to someone else and vanished is cleaned up from memory,
            // before any namesake is served.
            for (subject, wanted) in desk.services().iter() {
                let now = records.get(subject);
                if now.is_none_or(|now| now.service.uid != wanted.service.uid)
                    && desk.answers_for(&wanted.service)
                {
                    services.insert(subject.clone(), (wanted.service.clone(), true));
                }
            }
            match (
                desk.set_services(services.into_values().collect()),
                more_coming,
            ) {
                (true, true) => desk.dirty.mark_unfinished(),
                (true, false) => desk.dirty.mark(),
                (false, _) => {}
            }
        }
    }

    /// `failed_writes` holds when a write last failed, by the Service's UID.
    async fn respond_to_all(
        &self,
        cases: &[Case<'_>],
        failed_writes: &mut HashMap<String, Instant>,
    ) {
        failed_writes.retain(|_, at| at.elapsed() < RETRY_PERIOD);
        let responses: Vec<_> = (cases.iter())
            .filter(|case| !failed_writes.contains_key(&case.record.service.uid))
            .filter_map(|case| Some((case.record, self.response(case.record, &case.duty)?)))
            .filter(|(_, response)| *response != Response::default())
            .map(|(record, response)| async move { (record, self.send(record, response).await) })
            .collect();
        stream::iter(responses)
            .buffer_unordered(DEFAULT_WRITERS)
            .for_each(|(record, outcome)| {
                if outcome.is_err() {
                    failed_writes.insert(record.service.uid.clone(), Instant::now());
                }
                ready(())
            })
            .await;
    }

    async fn send(&self, record: &ServiceRecord, response: Response) -> Result<(), ClusterError> {
        let service = &*record.service;
        if let Some(patch) = response.patch {
            match self
                .cluster
                .patch_service(service, &record.version, patch)
                .await
            {
                Ok(written) => self.index.learn(written.record),
                // The watch brings what changed.
                Err(ClusterError::Conflict(_) | ClusterError::Gone) => return Ok(()),
                Err(error) => {
                    let note = plan::failure(record, &error.to_string());
                    self.events.tell(service, note).await;
                    return Err(error);
                }
            }
        }
        match response.is_served {
            true => self.events.record_state(service, &response.notes),
            false => self.events.record_all(service.into(), &response.notes),
        }
        Ok(())
    }

    fn response(&self, record: &ServiceRecord, duty: &Duty) -> Option<Response> {
        match duty {
            Duty::None(_) => None,
            Duty::Claim { home } => {
                // Taking over a Service that upstream has settled is no news.
                let is_new = record.service.ingress.is_empty();
                let note = Note::normal(
                    "EnsuringLoadBalancer",
                    format!("Ensuring load balancer in {home}"),
                );
                Some(Response {
                    patch: Some(plan::claim(home)),
                    notes: is_new.then_some(note).into_iter().collect(),
                    is_served: false,
                })
            }
            Duty::Stranded(why) => {
                let mut why = why.clone();
                for desk in self.desks.iter().filter(|desk| desk.site().home.is_none()) {
                    // An account that is only being asked for the first time may yet take it.
                    why = format!("{why} ({})", desk.obstacle()?);
                }
                Some(Response {
                    patch: None,
                    notes: vec![plan::failure(record, &why)],
                    is_served: false,
                })
            }
            Duty::Serve(number) | Duty::CleanUp(number) => {
                let desk = self.desks.iter().find(|desk| desk.number == *number)?;
                let subject = record.service.subject();
                let is_in_intent = desk.services().get(&subject)?.service.uid == record.service.uid;
                let finding = desk.finding(&subject).filter(|_| is_in_intent)?;
                let mut response = plan::respond(record, &finding, &*desk.balancers.rules);
                if desk.answers_for(&record.service)
                    && record.wants_balancer()
                    && !desk.has_backends()
                {
                    let message = "No Node can be a backend of the load balancer";
                    response
                        .notes
                        .push(Note::warning("UnAvailableLoadBalancer", message));
                }
                Some(response)
            }
        }
    }
}
