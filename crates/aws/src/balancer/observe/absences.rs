//! The Nodes' instances that are not listed as running. Nothing in the cluster tells when they are.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use kubemoor_model::STUCK_AFTER;
use tokio::time::Instant;

use super::{Instances, named::distinct};
use crate::{balancer::AwsBalancers, machines::Found};

/// The longest that AWS tells its clients to wait for a new instance to be listed.
const LONGEST_ABSENCE: Duration = Duration::from_secs(300);

/// Since when each has been missed, by its ID. It is `None` before the first listing.
#[derive(Clone, Default)]
pub(crate) struct Absences(Option<HashMap<String, Absence>>);

#[derive(Clone, Copy)]
struct Absence {
    since: Instant,
    /// It was not missed in the first listing, so `since` is when its absence began.
    is_recent: bool,
}

impl Absences {
    /// Takes in the instances that a new listing does not show as running.
    pub(super) fn update<'a>(&mut self, ids: impl Iterator<Item = &'a String>) {
        let new = Absence {
            since: Instant::now(),
            is_recent: self.0.is_some(),
        };
        let known = self.0.take().unwrap_or_default();
        let absence = |id: &String| (id.clone(), known.get(id).copied().unwrap_or(new));
        self.0 = Some(ids.map(absence).collect());
    }
}

/// The instances that may be running at the next look.
#[derive(Default)]
pub(crate) struct Expected {
    pub(crate) all: BTreeSet<String>,
    /// Those that are just starting, which is an ordinary wait.
    pub(crate) starting: BTreeSet<String>,
}

impl Expected {
    pub(super) fn among(instances: &Instances) -> Self {
        let mut expected = Self::default();
        for (id, absence) in instances.absences.0.iter().flatten() {
            let (listed, age) = (instances.get(id), absence.since.elapsed());
            if listed.is_some() || age < LONGEST_ABSENCE {
                expected.all.insert(id.clone());
            }
            if absence.is_recent && age < STUCK_AFTER && listed.is_none_or(|it| it.is_pending) {
                expected.starting.insert(id.clone());
            }
        }
        expected
    }
}

impl AwsBalancers {
    /// Asks for these instances alone, which costs far less than listing the VPC's.
    pub(crate) async fn is_any_running(&self, ids: Vec<String>, vpc: &str) -> bool {
        let read = |keys| async move {
            let ids = distinct(keys);
            let ids = Vec::from_iter(ids.iter().map(String::as_str));
            let mut found = Found::by_filter(&self.ec2, "instance-id", &ids).await;
            (found.instances)
                .retain(|_, it| it.instance_state.name == "running" && it.vpc_id == vpc);
            Ok(BTreeSet::from_iter(found.instances.into_keys()))
        };
        let running = self.cache.batches.running.get(ids.clone(), read).await;
        (running.ok().flatten()).is_some_and(|running| ids.iter().any(|id| running.contains(id)))
    }
}
