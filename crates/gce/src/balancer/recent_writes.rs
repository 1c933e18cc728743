//! What our latest writes must have left, so that a listing which lags behind them is not believed.

use std::{collections::HashMap, time::Duration};

use kubemoor_model::{CloudError, ErrorClass};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    resource::{Document, Resource, zone_and_name},
    write::{Call, Verb},
};

/// Google documents no lag of listings, so this is a generous guess.
const LONGEST_LAG: Duration = Duration::from_secs(30);

/// The last write to each resource, by its path.
#[derive(Default)]
pub(super) struct RecentWrites(Mutex<Writes>);

#[derive(Default)]
struct Writes {
    by_path: HashMap<String, Written>,
    swept: Option<Instant>,
}

struct Written {
    at: Instant,
    trace: Trace,
    /// When it last had a write that a listing can't be seen to include.
    untraceable: Option<Instant>,
}

/// What shows that a read came after a write.
enum Trace {
    Exists,
    Absent,
    /// The link to an instance, and whether it is a member.
    Member(String, bool),
}

fn is_recent(at: Instant) -> bool {
    at.elapsed() < LONGEST_LAG
}

impl RecentWrites {
    pub(super) fn note(&self, call: &Call, outcome: &Result<(), CloudError>) {
        if matches!(outcome, Err(error) if error.class == ErrorClass::Throttled) {
            return;
        }
        let (mut writes, now) = (self.0.lock(), Instant::now());
        if !writes.swept.is_some_and(is_recent) {
            writes.by_path.retain(|_, it| is_recent(it.at));
            writes.swept = Some(now);
        }
        let path = &call.resource.path;
        let earlier = writes.by_path.remove(path).filter(|it| is_recent(it.at));
        let member = |links: &[String], is_in| Some(Trace::Member(links.last()?.clone(), is_in));
        let trace = match &call.verb {
            _ if outcome.is_err() => None,
            // A listing may still show an earlier resource of the same name.
            Verb::Insert(_) => earlier.is_none().then_some(Trace::Exists),
            Verb::Delete => Some(Trace::Absent),
            Verb::Add(links) => member(links, true),
            Verb::Remove(links) => member(links, false),
            Verb::Patch(_) | Verb::Put(_) => None,
        };
        let written = Written {
            at: now,
            untraceable: match trace {
                Some(_) => earlier.and_then(|it| it.untraceable),
                None => Some(now),
            },
            trace: trace.unwrap_or(Trace::Exists),
        };
        writes.by_path.insert(path.clone(), written);
    }

    /// Whether what a listing has of `resource` includes all our recent writes to it.
    pub(super) fn show_in(&self, resource: &Resource, listed: Option<&Document>) -> bool {
        let writes = self.0.lock();
        let written = writes.by_path.get(&resource.path);
        match written.filter(|it| is_recent(it.at)) {
            None => true,
            Some(it) if it.untraceable.is_some_and(is_recent) => false,
            Some(it) => match &it.trace {
                Trace::Exists => listed.is_some(),
                Trace::Absent => listed.is_none(),
                Trace::Member(link, is_in) => listed.is_some_and(|pool| {
                    let instance = zone_and_name(link);
                    let mut members = pool.texts("instances").map(zone_and_name);
                    members.any(|it| it == instance) == *is_in
                }),
            },
        }
    }
}
