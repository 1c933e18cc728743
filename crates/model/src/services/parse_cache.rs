//! What the newest Services were parsed to, kept up to date by their differences.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use super::{Service, Wanted, marks::MarkIndex};
use crate::Subject;

type Services<P> = BTreeMap<Subject, Wanted<P>>;

pub(super) struct ParseCache<P> {
    /// It is weak so that the Services' owner can edit them without a copy. An edit moves them.
    given: Weak<Services<()>>,
    pub(super) services: Arc<Services<P>>,
    pub(super) marks: Arc<MarkIndex>,
}

impl<P> Default for ParseCache<P> {
    fn default() -> Self {
        Self {
            given: Weak::new(),
            services: Arc::default(),
            marks: Arc::default(),
        }
    }
}

impl<P: Clone> ParseCache<P> {
    /// Parses only the Services whose specs are new, or that have gained or lost their address.
    pub(super) fn update(&mut self, given: &Arc<Services<()>>, parse: impl Fn(&Service) -> P) {
        if self.given.as_ptr() == Arc::as_ptr(given) {
            return;
        }
        self.given = Arc::downgrade(given);
        for subject in self.differences(given) {
            let services = Arc::make_mut(&mut self.services);
            let (known, marks) = (services.remove(&subject), Arc::make_mut(&mut self.marks));
            known.iter().for_each(|it| marks.remove(&it.service));
            let Some(wanted) = given.get(&subject) else {
                continue;
            };
            let service = &wanted.service;
            marks.insert(service);
            let known = known
                .filter(|it| it.service.ingress.is_empty() == service.ingress.is_empty())
                .filter(|it| Service::is_same_spec(&it.service, service));
            let wanted = Wanted {
                service: service.clone(),
                leaving: wanted.leaving,
                revision: wanted.revision,
                parsed: known.map_or_else(|| parse(service), |it| it.parsed),
            };
            services.insert(subject, wanted);
        }
    }

    /// Walks both maps in step. A Service that has not changed costs a comparison of pointers.
    fn differences(&self, given: &Services<()>) -> Vec<Subject> {
        let (mut known, mut differing) = (self.services.iter().peekable(), Vec::new());
        for (subject, new) in given {
            let is_same = |(_, old): &(_, &Wanted<P>)| {
                Arc::ptr_eq(&old.service, &new.service)
                    && (old.leaving, old.revision) == (new.leaving, new.revision)
            };
            while let Some((gone, _)) = known.next_if(|it| !is_same(it) && it.0 < subject) {
                differing.push(gone.clone());
            }
            if known.next_if(is_same).is_none() {
                known.next_if(|it| it.0 == subject);
                differing.push(subject.clone());
            }
        }
        differing.extend(known.map(|(gone, _)| gone.clone()));
        differing
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn only_what_changed_is_parsed(edits in prop::collection::vec((0..8_u8, any::<bool>()), 0..60)) {
            let (mut given, mut cache) = (Arc::<Services<()>>::default(), ParseCache::default());
            for (turn, batch) in edits.chunks(3).enumerate() {
                for (name, stays) in batch {
                    let service = Service {
                        name: name.to_string(),
                        uid: turn.to_string(),
                        ..Service::default()
                    };
                    let (all, subject) = (Arc::make_mut(&mut given), service.subject());
                    match stays {
                        true => all.insert(subject, Wanted::new(Arc::new(service), false, 0)),
                        false => all.remove(&subject),
                    };
                }
                let parses = Cell::new(0);
                cache.update(&given, |it| {
                    parses.set(parses.get() + 1);
                    it.uid.clone()
                });
                let fresh = given.values().filter(|it| it.service.uid == turn.to_string());
                prop_assert_eq!(parses.get(), fresh.count());
                let parsed = cache.services.iter().map(|(key, it)| (key, &it.parsed));
                prop_assert!(parsed.eq(given.iter().map(|(key, it)| (key, &it.service.uid))));
            }
        }
    }
}
