//! The Kubernetes side of a worker: what is wanted, and when that changes.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use async_trait::async_trait;
use kubemoor_model::{CloudError, Intent, Part, Scope, Subject};
use parking_lot::Mutex;
use tokio::{sync::watch, time::timeout};

/// A round starts once changes have paused for this long...
const QUIET: Duration = Duration::from_millis(100);
/// ...or have gone on for this long.
const LONGEST_GATHERING: Duration = Duration::from_secs(1);

/// The revisions of a scope's Service and of the Nodes.
pub(crate) type Revision = (u64, u64);

/// What a controller supplies to its worker.
#[async_trait]
pub(crate) trait Source<I: Intent>: Send + Sync {
    /// What the cluster wants at this moment.
    fn intent(&self) -> I;

    /// The part of the intent that may have gained a scope since this was last asked.
    fn take_additions(&self) -> I {
        self.intent()
    }

    /// Renews whatever the intent has from a cache about `subjects`, before what they have in the
    /// cloud is overwritten. Returns whether it has any such thing, and so must be planned from again.
    async fn renew(&self, _subjects: BTreeSet<Subject>) -> bool {
        false
    }

    /// A number that changes with what `subject` asks of `part` in `scope`. Writes that were given up or back
    /// off get a new try when it does.
    fn version(&self, scope: &Scope, subject: &Subject, part: Part) -> u64;

    /// Takes in what a read of `scope` showed about `intent`.
    fn report(&self, scope: &Scope, intent: &I, read: Result<Reports<I::Report>, CloudError>);

    /// The revision of what matters to `scope`. A mark that leaves it equal starts no round.
    /// With `None`, every mark does. A scope that is no longer wanted has none.
    fn revision(&self, _scope: &Scope) -> Option<Revision> {
        None
    }

    /// The revision of all that matters to `scope` but the Nodes. While it stays the same, only the
    /// backends are read after a change. With `None`, every read is a full one.
    fn revision_without_nodes(&self, _scope: &Scope) -> Option<u64> {
        None
    }

    /// Whether `scope` was probably settled before we started, so that others may go first.
    fn can_wait(&self, _scope: &Scope) -> bool {
        false
    }

    /// Whether `scope` has sources to shut out, so that it must not queue behind other work.
    fn is_urgent(&self, _scope: &Scope) -> bool {
        false
    }

    /// Whether `scope` waits for the cloud, and should be read again well before the drift pass.
    fn expects_progress(&self, _scope: &Scope) -> bool {
        false
    }

    /// Takes any lock that writes need. If it succeeds, [`Self::after_writes`] follows.
    async fn before_writes(&self) -> Result<(), CloudError> {
        Ok(())
    }

    /// Gives that lock back.
    async fn after_writes(&self) {}
}

/// Where the subjects of a scope stand.
pub(crate) struct Reports<Report> {
    pub(crate) by_subject: BTreeMap<Subject, Report>,
    /// Why the writes for a subject fail or don't take, unless that is an ordinary wait.
    pub(crate) last_errors: BTreeMap<Subject, String>,
    /// The subjects for which the plan has any step, even one that traffic doesn't wait for.
    pub(crate) with_steps: BTreeSet<Subject>,
}

/// Tells the workers that the intent changes.
#[derive(Default)]
pub(crate) struct Dirty {
    /// Whether more is known to be coming.
    more_coming: watch::Sender<bool>,
    /// Each Service's own scope listens here, so that one Service's change wakes no other.
    own: Mutex<BTreeMap<Subject, watch::Sender<bool>>>,
}

impl Dirty {
    /// Asks for a round.
    pub(crate) fn mark(&self) {
        self.mark_all(false);
    }

    /// Asks for a round, which should wait for the next [`mark`](Self::mark) if that comes soon.
    pub(crate) fn mark_unfinished(&self) {
        self.mark_all(true);
    }

    fn mark_all(&self, more_coming: bool) {
        self.more_coming.send_replace(more_coming);
        (self.own.lock().values()).for_each(|it| it.send_modify(|_| {}));
    }

    /// Asks for a round in the shared scopes, and in the own scopes of `services`.
    pub(crate) fn mark_services(&self, services: &[Subject], more_coming: bool) {
        self.more_coming.send_replace(more_coming);
        let own = self.own.lock();
        (services.iter().filter_map(|it| own.get(it))).for_each(|it| it.send_modify(|_| {}));
    }

    /// The marks for a Service's own scope, or else all marks.
    pub(super) fn subscribe(&self, service: Option<&Subject>) -> Marks {
        let own = |it: &Subject| self.own.lock().entry(it.clone()).or_default().subscribe();
        Marks {
            receiver: service.map_or_else(|| self.more_coming.subscribe(), own),
            all: self.more_coming.subscribe(),
            revision: None,
        }
    }

    pub(super) fn unsubscribe(&self, service: Option<&Subject>) {
        service.and_then(|it| self.own.lock().remove(it));
    }
}

/// The marks that one scope has yet to act on.
pub(super) struct Marks {
    receiver: watch::Receiver<bool>,
    /// Scopes wait for a pause in everyone's marks, so that those of one burst are read together.
    all: watch::Receiver<bool>,
    /// The scope's revision when it last caught up.
    revision: Option<Revision>,
}

impl Marks {
    /// Counts all marks so far as seen, with the scope at `revision`.
    pub(super) fn catch_up(&mut self, revision: Option<Revision>) {
        self.receiver.mark_unchanged();
        self.revision = revision;
    }

    /// Returns at the first mark after which `current` gives another revision, or none.
    pub(super) async fn changed(&mut self, current: impl Fn() -> Option<Revision>) {
        while self.receiver.changed().await.is_ok()
            && self.revision.is_some()
            && current() == self.revision
        {}
    }

    /// Returns once the marks have paused.
    pub(super) async fn gather(&mut self) {
        let marks = &mut self.all;
        let pause = async {
            while marks.wait_for(|more_coming| !more_coming).await.is_ok() {
                if timeout(QUIET, marks.changed()).await.is_err() {
                    break;
                }
            }
        };
        let _ = timeout(LONGEST_GATHERING, pause).await;
    }
}
