//! One listing for many who each want a different resource at the same time.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use kubemoor_model::{CloudError, ErrorClass};
use parking_lot::Mutex;
use tokio::{
    sync::OnceCell,
    time::{Instant, sleep, sleep_until, timeout},
};

use crate::urgency::{UrgentWaiters, urgent_while};

/// How long a lone caller waits to see whether others are asking at the same moment.
const GLANCE: Duration = Duration::from_millis(2);
/// How long callers read singly after the cloud has refused a listing, as it does for a narrow role.
const REST_AFTER_REFUSAL: Duration = Duration::from_secs(600);
/// The same after a listing has failed in a way that may pass.
const REST_AFTER_FAILURE: Duration = Duration::from_secs(10);

type Answer<T> = Result<Option<Arc<T>>, CloudError>;

/// When a listing is worth making.
#[derive(Clone, Copy)]
pub struct Sharing {
    /// The fewest different keys that get a listing.
    pub fewest: usize,
    /// How long callers gather, at most, once more than one is asking.
    pub gathering: Duration,
    /// How long they go on gathering while the listing before theirs is under way. This makes
    /// batches grow when a quota holds listings back. With zero, listings overlap.
    pub patience: Duration,
}

/// Gathers the callers that ask at about the same time, and makes one listing for their keys.
///
/// The listing begins after each of them has asked, and nothing is kept for later callers.
pub struct SharedListing<K, T> {
    sharing: Sharing,
    state: Mutex<State<K, T>>,
    under_way: tokio::sync::Mutex<()>,
}

struct State<K, T> {
    /// The batch that a caller would join.
    open: Option<Arc<Batch<K, T>>>,
    last_asked: Option<(Instant, K)>,
    /// Callers gather until then, since different keys were asked for in quick succession.
    crowded_until: Option<Instant>,
    resting_until: Option<Instant>,
}

struct Batch<K, T> {
    opened: Instant,
    keys: Mutex<BTreeSet<K>>,
    /// If the caller that makes the listing is dropped, another of the batch makes it.
    answer: OnceCell<Answer<T>>,
    urgent: UrgentWaiters,
}

impl<K: Ord + Clone, T> SharedListing<K, T> {
    /// A listing that nobody has asked for yet.
    pub fn new(sharing: Sharing) -> Self {
        Self {
            sharing,
            state: Mutex::new(State {
                open: None,
                last_asked: None,
                crowded_until: None,
                resting_until: None,
            }),
            under_way: tokio::sync::Mutex::default(),
        }
    }

    /// A listing that covers `key`, or `None` if the caller should read singly: too few are
    /// asking, or listings are refused or fail. Only throttling is an error, as single reads
    /// would make that worse.
    ///
    /// One caller of each batch has its `list` run, with the keys of all, sorted.
    pub async fn get<Listed>(&self, key: K, list: impl FnOnce(Vec<K>) -> Listed) -> Answer<T>
    where
        Listed: Future<Output = Result<T, CloudError>>,
    {
        let Some(batch) = self.join(key) else {
            return Ok(None);
        };
        let _place = batch.urgent.join();
        let answer = batch.answer.get_or_init(|| self.lead(&batch, list));
        answer.await.clone()
    }

    fn join(&self, key: K) -> Option<Arc<Batch<K, T>>> {
        let (mut state, now) = (self.state.lock(), Instant::now());
        if state.resting_until.is_some_and(|end| now < end) {
            return None;
        }
        let memory = self.sharing.gathering * 2;
        let last = state.last_asked.replace((now, key.clone()));
        if last.is_some_and(|(asked, other)| other != key && now < asked + memory) {
            state.crowded_until = Some(now + memory);
        }
        let batch = state.open.get_or_insert_with(|| {
            Arc::new(Batch {
                opened: now,
                keys: Mutex::default(),
                answer: OnceCell::new(),
                urgent: UrgentWaiters::default(),
            })
        });
        batch.keys.lock().insert(key);
        Some(batch.clone())
    }

    async fn lead<Listed>(
        &self,
        batch: &Arc<Batch<K, T>>,
        list: impl FnOnce(Vec<K>) -> Listed,
    ) -> Answer<T>
    where
        Listed: Future<Output = Result<T, CloudError>>,
    {
        sleep(GLANCE).await;
        let crowded_until = self.state.lock().crowded_until;
        let mut _turn = None;
        if crowded_until.is_some_and(|end| batch.opened < end) {
            self.gather(batch).await;
            _turn = (timeout(self.sharing.patience, self.under_way.lock()).await).ok();
        }
        (self.state.lock().open).take_if(|open| Arc::ptr_eq(open, batch));
        let keys = Vec::from_iter(batch.keys.lock().iter().cloned());
        if keys.len() < self.sharing.fewest {
            return Ok(None);
        }
        // The listing is as urgent as anyone who waits for it.
        let error = match urgent_while(|| batch.urgent.any(), list(keys)).await {
            Ok(listed) => return Ok(Some(Arc::new(listed))),
            Err(error) => error,
        };
        let rest = match error.class {
            ErrorClass::Throttled => return Err(error),
            ErrorClass::Denied | ErrorClass::Invalid => REST_AFTER_REFUSAL,
            _ => REST_AFTER_FAILURE,
        };
        tracing::info!(%error, "cannot list, so resources are read one by one for now");
        self.state.lock().resting_until = Some(Instant::now() + rest);
        Ok(None)
    }

    /// Returns when the time is up, or sooner once the batch is large enough and has stopped growing.
    async fn gather(&self, batch: &Batch<K, T>) {
        let (end, lull) = (
            batch.opened + self.sharing.gathering,
            self.sharing.gathering / 3,
        );
        while Instant::now() < end {
            let before = batch.keys.lock().len();
            sleep_until(end.min(Instant::now() + lull)).await;
            if before >= self.sharing.fewest && batch.keys.lock().len() == before {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::task::JoinHandle;

    use super::*;

    const LATENCY: Duration = Duration::from_millis(300);

    /// A cloud whose listing answers with its keys and the time at which it began.
    struct Lister {
        listing: SharedListing<u32, (Vec<u32>, Instant)>,
        calls: Mutex<usize>,
        failure: Mutex<Option<ErrorClass>>,
    }

    impl Lister {
        fn new() -> Arc<Self> {
            Arc::new(Self {
                listing: SharedListing::new(Sharing {
                    fewest: 3,
                    gathering: Duration::from_millis(50),
                    patience: Duration::from_secs(1),
                }),
                calls: Mutex::default(),
                failure: Mutex::default(),
            })
        }

        /// Whether `key` got a listing, which must then be fresh and cover it.
        fn ask(self: &Arc<Self>, key: u32) -> JoinHandle<Result<bool, ErrorClass>> {
            let this = self.clone();
            tokio::spawn(async move {
                let asked = Instant::now();
                let list = async |keys| {
                    *this.calls.lock() += 1;
                    let began = Instant::now();
                    sleep(LATENCY).await;
                    let failure = *this.failure.lock();
                    failure.map_or(Ok((keys, began)), |it| Err(CloudError::new(it, "no")))
                };
                let answer = this.listing.get(key, list).await.map_err(|it| it.class)?;
                if let Some((keys, began)) = answer.as_deref() {
                    assert!(keys.contains(&key) && *began >= asked);
                }
                Ok(answer.is_some())
            })
        }

        async fn all_get(self: &Arc<Self>, count: u32, wanted: Result<bool, ErrorClass>) {
            for caller in Vec::from_iter((0..count).map(|key| self.ask(key))) {
                assert_eq!(caller.await.unwrap(), wanted);
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_few_read_singly_and_a_lone_caller_does_not_wait_for_others() {
        let (lister, began) = (Lister::new(), Instant::now());
        for _ in 0..3 {
            lister.all_get(1, Ok(false)).await;
        }
        assert!(began.elapsed() < Duration::from_millis(50));
        lister.all_get(2, Ok(false)).await;
        assert_eq!(*lister.calls.lock(), 0);
    }

    #[tokio::test(start_paused = true)]
    async fn those_who_ask_during_a_listing_share_the_next() {
        let lister = Lister::new();
        let mut callers = Vec::from_iter((0..50).map(|key| lister.ask(key)));
        sleep(Duration::from_millis(60)).await;
        for key in 0..20 {
            callers.push(lister.ask(key));
            sleep(Duration::from_millis(10)).await;
        }
        for caller in callers {
            assert_eq!(caller.await.unwrap(), Ok(true));
        }
        assert_eq!(*lister.calls.lock(), 2);
    }

    #[tokio::test(start_paused = true)]
    async fn another_caller_lists_when_the_first_is_dropped() {
        let lister = Lister::new();
        let mut callers = Vec::from_iter((0..5).map(|key| lister.ask(key)));
        sleep(Duration::from_millis(100)).await;
        callers.remove(0).abort();
        for caller in callers {
            assert_eq!(caller.await.unwrap(), Ok(true));
        }
        assert_eq!(*lister.calls.lock(), 2);
    }

    #[tokio::test(start_paused = true)]
    async fn a_refused_listing_rests_and_a_throttled_one_is_an_error() {
        let lister = Lister::new();
        *lister.failure.lock() = Some(ErrorClass::Throttled);
        lister.all_get(5, Err(ErrorClass::Throttled)).await;
        *lister.failure.lock() = Some(ErrorClass::Denied);
        lister.all_get(5, Ok(false)).await;
        *lister.failure.lock() = None;
        lister.all_get(5, Ok(false)).await;
        assert_eq!(*lister.calls.lock(), 2);
        sleep(REST_AFTER_REFUSAL).await;
        lister.all_get(5, Ok(true)).await;
    }
}
