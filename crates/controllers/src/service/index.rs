//! One watch of Services, of which only those that concern load balancers are kept.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kube::{
    Api, Client,
    runtime::watcher::{self, Event},
};
use kubemoor_model::Subject;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;

use super::{record::ServiceRecord, wire::WireService};
use crate::cluster::watch::follow;

pub(crate) type Records = BTreeMap<Subject, Arc<ServiceRecord>>;

#[derive(Default)]
pub(crate) struct ServiceIndex {
    records: Mutex<Records>,
    /// The Services that have changed, once someone has begun to ask for them.
    changed: Mutex<Option<BTreeSet<Subject>>>,
    /// True once there has been a full list. Sent again at every change.
    pub(crate) listed: watch::Sender<bool>,
}

impl ServiceIndex {
    /// An index that holds `records`, and follows nothing.
    pub(crate) fn of(records: &[Arc<ServiceRecord>]) -> Self {
        let index = Self::default();
        let entry = |record: &Arc<ServiceRecord>| (record.service.subject(), record.clone());
        *index.records.lock() = records.iter().map(entry).collect();
        index
    }

    pub(crate) async fn follow(&self, client: Client, server: &str) {
        let mut relisted = Records::new();
        let on_event = |event: Event<WireService>| match event {
            Event::Init => relisted.clear(),
            Event::InitApply(service) => {
                put(&mut relisted, service.record);
            }
            Event::InitDone => {
                let mut records = self.records();
                let before = std::mem::replace(&mut *records, std::mem::take(&mut relisted));
                self.note_changed(before.into_keys().chain(records.keys().cloned()));
                self.listed.send_replace(true);
            }
            Event::Apply(service) => self.update(&mut self.records(), service.record),
            Event::Delete(service) => {
                let subject = service.record.service.subject();
                if self.records().remove(&subject).is_some() {
                    self.note_changed([subject]);
                    self.listed.send_modify(|_| {});
                }
            }
        };
        follow(
            Api::all(client),
            watcher::Config::default(),
            server,
            on_event,
        )
        .await;
    }

    pub(crate) fn snapshot(&self) -> Records {
        self.records().clone()
    }

    /// The records of those of `subjects` that exist.
    pub(super) fn some(&self, subjects: &BTreeSet<Subject>) -> Records {
        let records = self.records();
        let found = subjects.iter().filter_map(|it| records.get_key_value(it));
        found.map(|(key, it)| (key.clone(), it.clone())).collect()
    }

    /// The Services that have come, changed or gone since this was last asked.
    pub(super) fn take_changed(&self) -> BTreeSet<Subject> {
        let changed = self.changed.lock().replace(BTreeSet::new());
        changed.unwrap_or_else(|| self.records().keys().cloned().collect())
    }

    fn note_changed(&self, subjects: impl IntoIterator<Item = Subject>) {
        if let Some(changed) = &mut *self.changed.lock() {
            changed.extend(subjects);
        }
    }

    /// Takes in the reply to one of our own writes, unless the Service has gone meanwhile.
    pub(crate) fn learn(&self, record: ServiceRecord) {
        let mut records = self.records();
        let known = records.get(&record.service.subject());
        if known.is_some_and(|known| known.service.uid == record.service.uid) {
            self.update(&mut records, record);
        }
    }

    /// Only news wakes the controller, or a write that admission undoes would be made for ever.
    fn update(&self, records: &mut Records, record: ServiceRecord) {
        let subject = record.service.subject();
        if put(records, record) {
            self.note_changed([subject]);
            self.listed.send_modify(|_| {});
        }
    }

    fn records(&self) -> MutexGuard<'_, Records> {
        self.records.lock()
    }
}

fn is_relevant(record: &ServiceRecord) -> bool {
    record.is_balancer || !record.service.finalizers.is_empty()
}

/// Returns whether `record` is news.
fn put(records: &mut Records, record: ServiceRecord) -> bool {
    let subject = record.service.subject();
    let is_news = match records.get(&subject) {
        Some(known) if known.service.uid == record.service.uid => {
            record.version.0 != known.version.0 && !record.version.is_before(&known.version)
        }
        Some(_) => true,
        None => is_relevant(&record),
    };
    if is_news {
        records.insert(subject, Arc::new(record));
    }
    is_news
}
