//! When an Event that says nothing new is recorded again. Pure.
//!
//! Upstream records `EnsuredLoadBalancer` after each edit and `SyncLoadBalancerFailed` at each retry.
//! Scripts wait for the first, and alerts look for a recent one of the second.

use std::{collections::HashMap, sync::Arc, time::Duration};

use kubemoor_model::services::Service;
use tokio::time::Instant;

/// An Event's time is in whole seconds, so only one that comes this long after an edit is seen to
/// follow it.
const TICK: Duration = Duration::from_secs(1);
/// Upstream's shortest and longest time between retries.
const FIRST_REPEAT: Duration = Duration::from_secs(5);
const LATER_REPEATS: Duration = Duration::from_secs(300);

/// What is remembered of each Service, by its UID.
#[derive(Default)]
pub(super) struct Reminders(HashMap<String, Entry>);

struct Entry {
    service: Arc<Service>,
    /// When an edit was seen that has yet to be confirmed.
    edited: Option<Instant>,
    /// When its failure is to be recorded again.
    repeat: Option<Instant>,
}

impl Reminders {
    /// Takes in a Service, and returns whether it has been edited since it was last seen.
    pub(super) fn note(&mut self, service: &Arc<Service>, now: Instant) -> bool {
        let entry = self.0.entry(service.uid.clone()).or_insert_with(|| Entry {
            service: service.clone(),
            edited: None,
            repeat: None,
        });
        let before = std::mem::replace(&mut entry.service, service.clone());
        let is_edited = is_edit(&before, service);
        if is_edited {
            (entry.edited, entry.repeat) = (Some(now), None);
        }
        is_edited
    }

    pub(super) fn forget(&mut self, uid: &str) {
        self.0.remove(uid);
    }

    /// When an edit may be confirmed, if at `now` its confirmation has had to wait.
    pub(super) fn confirmation_time(&self, uid: &str, now: Instant) -> Option<Instant> {
        Some(self.0.get(uid)?.edited? + TICK).filter(|time| now < *time)
    }

    /// For a Service that has all that it asks for: whether to say so. It is true once for each edit.
    pub(super) fn confirms(&mut self, uid: &str, now: Instant) -> bool {
        let entry = self.0.get_mut(uid);
        entry.is_some_and(|it| it.edited.take_if(|at| now >= *at + TICK).is_some())
    }

    /// Whether a Service's failure has lasted long enough to be recorded again.
    pub(super) fn repeats(&mut self, uid: &str, is_failing: bool, now: Instant) -> bool {
        let Some(entry) = self.0.get_mut(uid) else {
            return false;
        };
        let is_due = is_failing && entry.repeat.is_some_and(|at| now >= at);
        entry.repeat = match is_due {
            true => Some(now + LATER_REPEATS),
            false => is_failing.then(|| entry.repeat.unwrap_or(now + FIRST_REPEAT)),
        };
        is_due
    }
}

/// The status and the finalizers are ours to write.
fn is_edit(old: &Arc<Service>, new: &Arc<Service>) -> bool {
    let with_our_writes = || Service {
        ingress: new.ingress.clone(),
        has_ports_error: new.has_ports_error,
        finalizers: new.finalizers.clone(),
        ..Service::clone(old)
    };
    !Arc::ptr_eq(old, new) && with_our_writes() != **new
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(reminders: &mut Reminders, edit: impl FnOnce(&mut Service), now: Instant) -> usize {
        let mut service = Service::default();
        edit(&mut service);
        reminders.note(&Arc::new(service), now).into()
    }

    #[test]
    fn an_edit_is_confirmed_once_and_a_start_or_a_finalizer_never() {
        let (reminders, now) = (&mut Reminders::default(), Instant::now());
        assert_eq!(after(reminders, |_| {}, now), 0);
        assert_eq!(
            after(reminders, |it| it.finalizers.push("a".into()), now),
            0
        );
        assert!(!reminders.confirms("", now + TICK));
        assert_eq!(after(reminders, |it| it.local_traffic = true, now), 1);
        let confirmed = [0, 1, 2].map(|ticks| reminders.confirms("", now + TICK * ticks));
        assert_eq!(confirmed, [false, true, false]);
    }

    #[test]
    fn a_lasting_failure_is_repeated_soon_and_then_seldom() {
        let (reminders, start) = (&mut Reminders::default(), Instant::now());
        after(reminders, |_| {}, start);
        let at = |second| start + Duration::from_secs(second);
        let repeats = (0..700).filter(|second| reminders.repeats("", true, at(*second)));
        assert_eq!(Vec::from_iter(repeats), [5, 305, 605]);
        assert!(!reminders.repeats("", false, at(1000)) && !reminders.repeats("", true, at(1001)));
    }
}
