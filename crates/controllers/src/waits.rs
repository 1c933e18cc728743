//! Telling a wait that has stopped making progress from an ordinary one.

use std::collections::HashMap;

use kubemoor_model::{Event, EventReason, STUCK_AFTER};
use tokio::time::Instant;

/// What an object is said to wait for before any read has told.
pub(crate) const FIRST_READ: &str = "it has not been read yet";

/// What each object has been waiting for, and since when, by its UID.
#[derive(Default)]
pub(crate) struct Waits(HashMap<String, (String, Instant)>);

impl Waits {
    /// Takes in all objects that wait now, each with what it waits for. Returns an Event for each
    /// that has waited for the same thing too long.
    pub(crate) fn stalled<'a>(
        &mut self,
        waiting: impl IntoIterator<Item = (&'a str, String)>,
        now: Instant,
    ) -> HashMap<&'a str, Event> {
        let (mut before, mut events) = (std::mem::take(&mut self.0), HashMap::new());
        for (uid, what) in waiting {
            self.0.extend(before.remove_entry(uid));
            events.extend(self.note(uid, Some(what), now).map(|event| (uid, event)));
        }
        events
    }

    /// Takes in what one object waits for now, if anything. Returns an Event if it has waited for
    /// that too long.
    pub(crate) fn note(&mut self, uid: &str, what: Option<String>, now: Instant) -> Option<Event> {
        let (before, what) = (self.0.remove(uid), what?);
        let same = before.filter(|(old, _)| *old == what);
        let since = same.map_or(now, |(_, since)| since);
        let message =
            (now >= since + STUCK_AFTER).then(|| format!("Still waiting for the cloud: {what}"));
        self.0.insert(uid.into(), (what, since));
        message.map(|it| EventReason::WaitingForCloud.because(it))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_wait_without_progress_gets_an_event() {
        let (mut waits, start) = (Waits::default(), Instant::now());
        let mut stalled = |waiting: &[(&'static str, &str)], periods| {
            let waiting = waiting.iter().map(|(uid, what)| (*uid, what.to_string()));
            Vec::from_iter(
                waits
                    .stalled(waiting, start + STUCK_AFTER * periods)
                    .into_keys(),
            )
        };
        assert_eq!(
            stalled(&[("a", "an IP"), ("b", "an IP"), ("c", "an IP")], 0),
            [""; 0]
        );
        assert_eq!(stalled(&[("a", "an IP"), ("b", "a rule")], 1), ["a"]);
        assert_eq!(stalled(&[("b", "a rule"), ("c", "an IP")], 2), ["b"]);
    }
}
