//! Which load balancers a drained Node has left, as the Service controller's reads show.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use kubemoor_model::{
    Subject,
    services::{Exclusion, ServiceReport},
};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::marks;
use crate::keys::EXCLUSION_LABEL;

/// By the Node's name, when each Service was first read without it.
#[derive(Default)]
pub(crate) struct Departures(Mutex<HashMap<Arc<str>, HashMap<Subject, Instant>>>);

impl Departures {
    pub(crate) fn note(&self, reports: &BTreeMap<Subject, ServiceReport>) {
        // Services that share a pool share its backends, so those are searched once.
        let mut gone_from = HashMap::<_, Vec<_>>::new();
        for (service, report) in reports {
            let Some(backends) = &report.backends else {
                continue;
            };
            let gone = gone_from.entry(Arc::as_ptr(backends)).or_insert_with(|| {
                let gone = backends.iter().filter(|(node, place)| {
                    node.exclusion == Some(Exclusion::Labelled)
                        && !place.is_member
                        && marks::is_our_exclusion(node.labels.get(EXCLUSION_LABEL))
                });
                gone.map(|(node, _)| &node.name).collect()
            });
            for &node in &*gone {
                let mut all = self.0.lock();
                let left = all.entry(node.clone()).or_default();
                left.entry(service.clone()).or_insert_with(Instant::now);
            }
        }
    }

    pub(super) fn since(&self, node: &str, service: &Subject) -> Option<Instant> {
        self.0.lock().get(node)?.get(service).copied()
    }

    pub(super) fn forget(&self, node: &str) {
        self.0.lock().remove(node);
    }
}
