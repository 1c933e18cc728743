//! Which Events are news, and how fast one object may get them. Pure.

use std::{
    collections::{HashMap, HashSet},
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use kubemoor_model::EventReason;
use tokio::time::Instant;

/// The API server keeps an Event for an hour, so a lasting state is recorded again just before.
const REPEAT_AFTER: Duration = Duration::from_secs(55 * 60);
/// An object gets this many Events of one reason at once, as with client-go, and then one in each
/// `PACE`. A cause that quotes a request ID is worded anew at every try.
const BURST: u32 = 25;
const PACE: Duration = Duration::from_secs(30);
/// A table this small is not worth a look at every object.
const SPARE_OBJECTS: usize = 64;
/// However few the departed objects are, they are forgotten this often.
const PRUNE_EVERY: Duration = Duration::from_secs(600);

/// What has been recorded, by the object's UID and then by reason.
#[derive(Default)]
pub(super) struct EventFilter {
    objects: HashMap<Arc<str>, HashMap<EventReason, History>>,
    size_after_pruning: usize,
    pruned: Option<Instant>,
}

struct History {
    /// The hashes of the messages that hold at present, and when each was recorded.
    present: Vec<(u64, Instant)>,
    /// When the allowance will be whole again.
    refilled: Instant,
}

impl EventFilter {
    /// Takes in all `messages` that hold at present for one reason, and returns those that are news.
    pub(super) fn news<'a>(
        &mut self,
        uid: &str,
        reason: EventReason,
        messages: &[&'a str],
        now: Instant,
    ) -> Vec<&'a str> {
        let history = self.history(uid, reason, now);
        let before = std::mem::take(&mut history.present);
        let mut news = Vec::new();
        for message in messages {
            let mut hasher = DefaultHasher::new();
            message.hash(&mut hasher);
            let hash = hasher.finish();
            let known = (before.iter().chain(&history.present))
                .find(|(known, at)| *known == hash && now.duration_since(*at) < REPEAT_AFTER);
            let entry = known.copied().unwrap_or_else(|| {
                news.push(*message);
                (hash, now)
            });
            history.present.push(entry);
        }
        news
    }

    /// Books a write for this object and reason, and returns when it may leave.
    pub(super) fn book(&mut self, uid: &str, reason: EventReason, now: Instant) -> Instant {
        let history = self.history(uid, reason, now);
        history.refilled = history.refilled.max(now) + PACE;
        now + (history.refilled - now).saturating_sub(PACE * BURST)
    }

    /// Makes the reasons that `has_ended` picks news again, should they come back.
    pub(super) fn end(&mut self, uid: &str, has_ended: impl Fn(EventReason) -> bool) {
        let histories = self.objects.get_mut(uid).into_iter().flatten();
        for (_, history) in histories.filter(|(reason, _)| has_ended(**reason)) {
            history.present.clear();
        }
    }

    /// Forgets the objects that `present` lacks. It waits until the table has doubled or some
    /// minutes have passed, which keeps its cost in step with what is recorded.
    pub(super) fn prune(&mut self, present: impl FnOnce() -> HashSet<Arc<str>>) {
        let is_due = self.pruned.get_or_insert_with(Instant::now).elapsed() >= PRUNE_EVERY;
        if is_due || self.objects.len() > 2 * self.size_after_pruning + SPARE_OBJECTS {
            self.pruned = None;
            let present = present();
            self.objects.retain(|uid, _| present.contains(uid));
            self.size_after_pruning = self.objects.len();
        }
    }

    fn history(&mut self, uid: &str, reason: EventReason, now: Instant) -> &mut History {
        let reasons = self.objects.entry(uid.into()).or_default();
        reasons.entry(reason).or_insert(History {
            present: Vec::new(),
            refilled: now,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WHY: EventReason = EventReason::SyncLoadBalancerFailed;

    #[test]
    fn the_present_cause_is_always_news_and_a_lasting_one_once_an_hour() {
        let (mut filter, start) = (EventFilter::default(), Instant::now());
        let mut news = |messages: &[&'static str], at| filter.news("uid", WHY, messages, at);
        for cause in ["a", "b", "c", "d", "a"] {
            assert_eq!(news(&[cause], start), [cause]);
            assert_eq!(news(&[cause], start), [""; 0]);
        }
        assert_eq!(news(&["a", "b", "b"], start), ["b"]);
        assert_eq!(news(&["a", "b"], start + REPEAT_AFTER / 2), [""; 0]);
        assert_eq!(news(&["a", "b"], start + REPEAT_AFTER), ["a", "b"]);
    }

    #[test]
    fn a_cause_that_ended_is_news_when_it_comes_back() {
        let (mut filter, now) = (EventFilter::default(), Instant::now());
        filter.news("uid", WHY, &["a"], now);
        filter.end("uid", |reason| reason == WHY);
        assert_eq!(filter.news("uid", WHY, &["a"], now), ["a"]);
    }

    #[test]
    fn writes_past_the_burst_are_put_off_and_not_dropped() {
        let (mut filter, now) = (EventFilter::default(), Instant::now());
        assert!((0..BURST).all(|_| filter.book("uid", WHY, now) == now));
        assert_eq!(filter.book("uid", WHY, now), now + PACE);
        assert_eq!(filter.book("other", WHY, now), now);
    }

    #[test]
    fn only_objects_that_remain_are_remembered() {
        let (mut filter, now) = (EventFilter::default(), Instant::now());
        filter.news("stays", WHY, &["a"], now);
        for number in 0..10_000 {
            filter.news(&number.to_string(), WHY, &["a"], now);
            filter.prune(|| HashSet::from(["stays".into()]));
        }
        assert!(filter.objects.len() <= 2 + SPARE_OBJECTS);
        assert_eq!(filter.news("stays", WHY, &["a"], now), [""; 0]);
    }
}
