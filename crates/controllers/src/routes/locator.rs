//! Keeps track of where each Node's pod CIDRs should lead, as one account sees it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::future::join_all;
use kubemoor_model::{Detail, routes::Target};
use parking_lot::{Mutex, MutexGuard};
use tokio::time::{Instant, timeout_at};

use super::condition;
use crate::{
    accounts::{AccountId, Answer, Inventory, Need, Owner},
    allowance::Allowance,
    cluster::NodeRecord,
    run::Context,
    scope_worker::{Dirty, retry_delay},
};

/// One listing serves all Nodes that join within this time, or each batch would list them all again.
const SHARED_FOR: Duration = Duration::from_secs(30);

/// How this account can find a Node's machine.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    /// By its provider ID, which fits no other account.
    Here,
    /// By its provider ID, if it is not in another account.
    MaybeHere,
    /// By its name: it was initialised without a provider ID.
    Named,
    /// Not until it has a provider ID.
    Unidentified,
    OtherAccount,
    Elsewhere,
}

/// What was found out about a Node that has a pod CIDR.
struct Entry {
    /// The Node as it was then.
    node: Arc<NodeRecord>,
    place: Place,
    answer: Option<Target>,
    failures: u32,
    retry: Option<Instant>,
    allowance: Allowance,
}

pub(super) struct Locator {
    context: Arc<Context>,
    account_id: AccountId,
    inventory: Arc<Inventory>,
    entries: Mutex<HashMap<Arc<str>, Entry>>,
}

impl Locator {
    pub(super) fn new(
        context: Arc<Context>,
        account_id: AccountId,
        inventory: Arc<Inventory>,
    ) -> Self {
        Self {
            context,
            account_id,
            inventory,
            entries: Mutex::default(),
        }
    }

    /// Where `node`'s pod CIDRs should lead. Makes no call.
    pub(super) fn target(&self, node: &NodeRecord) -> Target {
        let place = self.place(node);
        let entries = self.entries();
        let entry = entries
            .get(&node.name)
            .filter(|entry| entry.is_about(node, place));
        match (place, entry.and_then(|entry| entry.answer.clone())) {
            (Place::OtherAccount, _) => Target::OtherAccount,
            (Place::Elsewhere, _) => Target::Elsewhere,
            (Place::Unidentified, _) => unknown(node, "it has no provider ID".into()),
            (_, Some(target)) => target,
            (_, None) => unknown(node, "its machine has not been looked up yet".into()),
        }
    }

    /// Whether the last lookup of `node` came to nothing, and no other account could do better.
    pub(super) fn is_at_a_loss(&self, node_name: &str) -> bool {
        let entries = self.entries();
        entries
            .get(node_name)
            .is_some_and(|entry| entry.failures > 0 && entry.place != Place::MaybeHere)
    }

    /// Looks up every Node, before the first round.
    pub(super) async fn start(&self, max_age: Duration) {
        let (unlocated, _) =
            self.merge(self.context.nodes_in_focus().iter().map(|n| n.name.clone()));
        self.look_up(unlocated, max_age).await;
    }

    /// Follows the Nodes for ever, and marks `dirty` when their routes may have to change.
    pub(super) async fn follow(&self, dirty: &Dirty, drift_period: Duration) {
        let changes = self.context.index.subscribe();
        let mut refreshed = Instant::now();
        loop {
            // Machines cost more to read than a table does, and the more so the more there are.
            let passes = (self.entries().len() / 50).clamp(6, 30);
            let refresh_period = drift_period * passes as u32;
            let retry = self
                .entries()
                .values()
                .filter_map(|entry| entry.retry)
                .min();
            let refresh = refreshed + refresh_period;
            let wake = retry.map_or(refresh, |retry| retry.min(refresh));
            let names = timeout_at(wake, changes.next()).await.unwrap_or_default();

            let (mut unlocated, changed) = self.merge(names);
            let now = Instant::now();
            unlocated.extend(self.nodes_where(|entry| entry.retry.is_some_and(|due| due <= now)));
            if !unlocated.is_empty() {
                dirty.mark_unfinished();
                let (joining, changed) = unlocated
                    .into_iter()
                    .partition(|node| self.is_joining(node));
                tokio::join!(
                    self.look_up(joining, SHARED_FOR),
                    self.look_up(changed, Duration::ZERO)
                );
                dirty.mark();
            } else if changed {
                dirty.mark();
            }
            if refresh <= now {
                // An account can learn that a Node is or isn't its own with no change to the Node.
                let known = Vec::from_iter(self.entries().keys().cloned());
                self.merge(known);
                self.look_up(
                    self.nodes_where(|entry| entry.retry.is_none()),
                    refresh_period / 2,
                )
                .await;
                refreshed = now;
            }
        }
    }

    /// Whether nothing suggests that an earlier sighting of its machine is out of date.
    fn is_joining(&self, node: &NodeRecord) -> bool {
        let is_new = self
            .entries()
            .get(&node.name)
            .is_some_and(|entry| entry.answer.is_none());
        is_new && node.age() < SHARED_FOR && !self.context.index.is_successor(node)
    }

    /// Reads the machines of `nodes` and keeps the answers.
    pub(super) async fn look_up(&self, nodes: Vec<Arc<NodeRecord>>, max_age: Duration) {
        let need = Need {
            detail: Detail::Addresses,
            max_age,
        };
        let lookups = nodes.iter().map(|node| async move {
            match &node.provider_id {
                Some(id) => self.inventory.look_up(id, need).await,
                None => self.inventory.find_by_name(node, need).await,
            }
        });
        // Unconstrained, or the runtime's fairness budget could spread them over several batches.
        let answers = tokio::task::unconstrained(join_all(lookups.collect::<Vec<_>>())).await;
        let (mut entries, now) = (self.entries(), Instant::now());
        for (node, answer) in nodes.iter().zip(answers) {
            let entry = entries.get_mut(&node.name);
            let Some(entry) = entry.filter(|entry| entry.is_about(node, Place::Here)) else {
                continue;
            };
            let target = match answer {
                Answer::Seen(seen) => Target::Machine(Arc::new(seen.machine.clone()), seen.power),
                Answer::Failed(error) => unknown(node, format!("cannot read its machine: {error}")),
                Answer::Missing => unknown(
                    node,
                    format!("its machine is not in {}", self.inventory.account.name),
                ),
            };
            let failed = matches!(target, Target::Unknown { .. });
            entry.failures = if failed { entry.failures + 1 } else { 0 };
            entry.retry = failed.then(|| now + retry_delay(entry.failures));
            entry.answer = Some(target);
        }
    }

    /// Brings the entries of `names` up to date. Returns the Nodes to look up, and whether any
    /// change bears on routes.
    fn merge(&self, names: impl IntoIterator<Item = Arc<str>>) -> (Vec<Arc<NodeRecord>>, bool) {
        let (mut unlocated, mut changed) = (Vec::new(), false);
        for name in names {
            let Some(node) = self
                .context
                .index
                .get(&name)
                .filter(|n| !n.pod_cidrs.is_empty())
            else {
                changed |= self.entries().remove(&name).is_some();
                continue;
            };
            let place = self.place(&node);
            let mut entries = self.entries();
            let may_have_moved = match entries
                .get_mut(&name)
                .filter(|entry| entry.is_about(&node, place))
            {
                Some(entry) => {
                    let before = std::mem::replace(&mut entry.node, node.clone());
                    entry.place = place;
                    let is_cut_off =
                        condition::is_unavailable(&node) && !condition::is_unavailable(&before);
                    // A machine that was down may be back with another address.
                    let moved = before.addresses != node.addresses || (node.ready && !before.ready);
                    let is_followed = (is_cut_off || moved) && entry.may_follow_now();
                    changed |= is_followed && is_cut_off;
                    is_followed && moved
                }
                None => {
                    // A label that comes and goes makes the entry anew each time.
                    let earlier = entries.remove(&name).filter(|it| it.node.uid == node.uid);
                    let mut entry = Entry {
                        node: node.clone(),
                        place,
                        answer: None,
                        failures: 0,
                        retry: None,
                        allowance: earlier.map(|it| it.allowance).unwrap_or_default(),
                    };
                    let is_followed = entry.may_follow_now();
                    entries.insert(name, entry);
                    changed |= is_followed;
                    is_followed
                }
            };
            if may_have_moved && place.allows_lookup() {
                unlocated.push(node);
            }
        }
        (unlocated, changed)
    }

    fn nodes_where(&self, wanted: impl Fn(&Entry) -> bool) -> Vec<Arc<NodeRecord>> {
        let entries = self.entries();
        let found = entries
            .values()
            .filter(|entry| entry.place.allows_lookup() && wanted(entry));
        found.map(|entry| entry.node.clone()).collect()
    }

    fn place(&self, node: &NodeRecord) -> Place {
        let accounts = &self.context.accounts;
        match accounts.owner(node) {
            // With several accounts, a name could mean a machine in each.
            Owner::Unidentified if node.is_uninitialized() || accounts.iter().count() > 1 => {
                Place::Unidentified
            }
            Owner::Unidentified => Place::Named,
            owner if owner.candidates() == [self.account_id] => Place::Here,
            owner if owner.candidates().contains(&self.account_id) => Place::MaybeHere,
            Owner::Managed(_) => Place::OtherAccount,
            _ => Place::Elsewhere,
        }
    }

    fn entries(&self) -> MutexGuard<'_, HashMap<Arc<str>, Entry>> {
        self.entries.lock()
    }
}

impl Place {
    fn allows_lookup(self) -> bool {
        matches!(self, Self::Here | Self::MaybeHere | Self::Named)
    }
}

impl Entry {
    /// A change beyond the Node's allowance is followed by one lookup later on.
    fn may_follow_now(&mut self) -> bool {
        let Err(later) = self.allowance.spend(Instant::now()) else {
            return true;
        };
        if self.place.allows_lookup() {
            self.retry.get_or_insert(later);
        }
        false
    }

    fn is_about(&self, node: &NodeRecord, place: Place) -> bool {
        self.node.uid == node.uid
            && self.node.provider_id == node.provider_id
            && self.place.allows_lookup() == place.allows_lookup()
    }
}

fn unknown(node: &NodeRecord, cause: String) -> Target {
    Target::Unknown {
        provider_id: node.provider_id.clone(),
        cause,
    }
}
