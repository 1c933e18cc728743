//! Finding the machines of Nodes that have only a name.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use futures::future::{join, join_all};
use kubemoor_model::{CloudError, ErrorClass, NameQuery, ProviderId};
use tokio::time::Instant;

use super::{
    AzureMachines,
    verify::{Absent, absence},
};
use crate::{
    arm::is_name,
    compute::{Container, Vm, VmSet},
};

/// How long a match is reused, so that a wave of Nodes shares one listing. On Azure a name leads to
/// the same ID even when its VM is replaced. A miss is never reused.
const MATCH_LIFE: Duration = Duration::from_secs(60);

type Match = Result<Option<ProviderId>, CloudError>;

/// The names that recent listings showed, by container.
#[derive(Default)]
pub(super) struct Directory(HashMap<Container, Names>);

struct Names {
    group: String,
    read: Instant,
    machines: HashMap<String, Vec<(Rank, ProviderId)>>,
}

/// How well a name fits a VM.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    /// It is the Node name that upstream expects.
    Expected,
    /// It is the VM's other name: of the resource, or of the computer.
    Other,
}

impl Directory {
    fn record(&mut self, group: &str, container: &Container, vms: &[Vm]) {
        let mut machines = HashMap::<_, Vec<_>>::new();
        for vm in vms.iter().filter(|vm| !vm.is_being_deleted()) {
            let Some(id) = ProviderId::azure(&vm.id) else {
                continue;
            };
            let expected = vm.node_name(container);
            let others = [Some(vm.name()), vm.computer_name()]
                .into_iter()
                .flatten()
                .map(str::to_lowercase);
            for other in others.filter(|other| *other != expected && container.set.is_none()) {
                machines
                    .entry(other)
                    .or_default()
                    .push((Rank::Other, id.clone()));
            }
            machines
                .entry(expected)
                .or_default()
                .push((Rank::Expected, id));
        }
        self.0.insert(
            container.clone(),
            Names {
                group: group.to_owned(),
                read: Instant::now(),
                machines,
            },
        );
    }

    /// The machines of `group` that fit `name` best, and how well.
    fn best(&self, group: &str, name: &str) -> Option<(Rank, Vec<&ProviderId>)> {
        let listings = self.0.values().filter(|names| names.group == group);
        let all: Vec<_> = listings
            .filter_map(|names| names.machines.get(name))
            .flatten()
            .collect();
        let best = all.iter().map(|(rank, _)| *rank).min()?;
        Some((
            best,
            all.into_iter()
                .filter(|(rank, _)| *rank == best)
                .map(|(_, id)| id)
                .collect(),
        ))
    }
}

impl AzureMachines {
    /// Looks in the group that a Node's label hints at, and then in the configured one.
    pub(super) async fn search_all(&self, queries: &[NameQuery]) -> Vec<Match> {
        self.directory
            .lock()
            .0
            .retain(|_, names| names.read.elapsed() < MATCH_LIFE);
        let hint_of = |query: &NameQuery| {
            let hint = query.group_hint.as_ref()?.to_lowercase();
            (is_name(&hint) && hint != self.group).then_some(hint)
        };
        let mut hinted = BTreeMap::<String, BTreeSet<String>>::new();
        for query in queries {
            if let Some(hint) = hint_of(query) {
                hinted
                    .entry(hint)
                    .or_default()
                    .insert(query.node_name.to_lowercase());
            }
        }
        let answers = join_all(
            hinted
                .iter()
                .map(|(group, names)| self.search_group(group, names)),
        )
        .await;
        let by_hint: HashMap<_, _> = hinted.keys().zip(answers).collect();
        let at_hint = |query: &NameQuery| {
            by_hint
                .get(&hint_of(query)?)?
                .get(&query.node_name.to_lowercase())
                .cloned()
        };

        let unmatched = queries
            .iter()
            .filter(|query| !matches!(at_hint(query), Some(Ok(Some(_)))));
        let names = unmatched
            .map(|query| query.node_name.to_lowercase())
            .collect();
        let at_home = self.search_group(&self.group, &names).await;
        let settle = |query: &NameQuery| {
            let home = at_home.get(&query.node_name.to_lowercase()).cloned();
            match (at_hint(query), home.unwrap_or(Ok(None))) {
                (Some(Ok(Some(id))), _) => Ok(Some(id)),
                // A hint that cannot be read may be right, so the VM at home may be a namesake.
                (Some(Err(error)), _)
                    if error.class == ErrorClass::Transient
                        || error.class == ErrorClass::Throttled =>
                {
                    Err(error)
                }
                (Some(Err(error)), Ok(None)) => Err(error),
                (_, home) => home,
            }
        };
        queries.iter().map(settle).collect()
    }

    async fn search_group(&self, group: &str, names: &BTreeSet<String>) -> HashMap<String, Match> {
        let unknown: Vec<&str> = {
            let directory = self.directory.lock();
            let is_known = |name: &&str| matches!(directory.best(group, name), Some((_, ids)) if ids.len() == 1);
            names
                .iter()
                .map(String::as_str)
                .filter(|name| !is_known(name))
                .collect()
        };
        let failure = match unknown.is_empty() {
            true => None,
            false => self.list_names(group, &unknown).await.err(),
        };
        // A hint at a group that does not exist is simply wrong.
        let failure = failure
            .filter(|error| group == self.group || absence(error) != Some(Absent::Container));
        let directory = self.directory.lock();
        let answer = |name: &str| match (directory.best(group, name), &failure) {
            (None | Some((Rank::Other, _)), Some(error)) => Err(error.clone()),
            (None, None) => Ok(None),
            (Some((_, ids)), _) => match ids[..] {
                [id] => Ok(Some(id.clone())),
                _ => {
                    let message = format!(
                        "{} VMs in resource group {group} go by the name {name}",
                        ids.len()
                    );
                    Err(CloudError::new(ErrorClass::Invalid, message))
                }
            },
        };
        names
            .iter()
            .map(|name| (name.clone(), answer(name)))
            .collect()
    }

    /// Lists whatever in `group` may hold one of `names`, and records all that can be listed.
    async fn list_names(&self, group: &str, names: &[&str]) -> Result<(), CloudError> {
        let home = Container::group(&self.subscription, group);
        let named_vms = async {
            match self.searched.named_vms {
                true => self.list_container(group, home.clone()).await,
                false => Ok(()),
            }
        };
        let uniform_sets = async {
            if !self.searched.uniform_sets {
                return Ok(());
            }
            let sets = self.arm.list::<VmSet>(&home.scale_sets()).await?.items;
            let likely: Vec<_> = sets
                .iter()
                .filter(|set| may_hold(set, names))
                .map(|set| home.with_set(set.name()))
                .collect();
            let listings = join_all(
                likely
                    .into_iter()
                    .map(|set| self.list_container(group, set)),
            )
            .await;
            // A set may be deleted between the two calls.
            listings
                .into_iter()
                .filter_map(Result::err)
                .find(|error| absence(error).is_none())
                .map_or(Ok(()), Err)
        };
        let (named_vms, uniform_sets) = join(named_vms, uniform_sets).await;
        named_vms.and(uniform_sets)
    }

    async fn list_container(&self, group: &str, container: Container) -> Result<(), CloudError> {
        let vms = self.arm.list(&container.vms()).await?.items;
        self.directory.lock().record(group, &container, &vms);
        Ok(())
    }
}

/// An instance's computer name is its set's prefix and six digits of base 36.
fn may_hold(set: &VmSet, names: &[&str]) -> bool {
    let fits = |prefix: String| {
        names.iter().any(|name| {
            name.strip_prefix(&prefix)
                .is_some_and(|rest| rest.len() == 6)
        })
    };
    set.is_uniform() && set.name_prefix().map(str::to_lowercase).is_none_or(fits)
}
