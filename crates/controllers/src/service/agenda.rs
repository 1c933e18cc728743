//! When each Service must be looked at again, though nothing of it has changed.

use std::collections::{BTreeSet, HashMap};

use kubemoor_model::Subject;
use tokio::time::Instant;

#[derive(Default)]
pub(super) struct Agenda {
    times: HashMap<Subject, Instant>,
    in_order: BTreeSet<(Instant, Subject)>,
}

impl Agenda {
    /// A Service has one entry, the earliest that was asked for.
    pub(super) fn note(&mut self, subject: Subject, due: Instant) {
        let time = self.times.entry(subject.clone()).or_insert(due);
        let mut entry = (*time, subject);
        self.in_order.remove(&entry);
        *time = due.min(*time);
        entry.0 = *time;
        self.in_order.insert(entry);
    }

    pub(super) fn next(&self) -> Option<Instant> {
        self.in_order.first().map(|(time, _)| *time)
    }

    pub(super) fn take_due(&mut self, now: Instant) -> Vec<Subject> {
        let mut due = Vec::new();
        while self.next().is_some_and(|time| time <= now)
            && let Some((_, subject)) = self.in_order.pop_first()
        {
            self.times.remove(&subject);
            due.push(subject);
        }
        due
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_service_is_due_once_at_its_earliest_time() {
        let (mut agenda, start) = (Agenda::default(), Instant::now());
        let at = |second| start + Duration::from_secs(second);
        let web: Subject = "service/shop/web".parse().unwrap();
        for second in [5, 1, 9] {
            agenda.note(web.clone(), at(second));
        }
        assert_eq!(agenda.take_due(at(0)), []);
        assert_eq!(agenda.take_due(at(1)), [web]);
        assert_eq!((agenda.next(), agenda.times.len()), (None, 0));
    }
}
