//! What has outlived its Service: `doctor` lists it, and `prune` removes it.

use std::{collections::BTreeMap, sync::Arc};

use futures::future::join_all;
use kube::Client;
use kubemoor_model::{
    Change, CloudError, ErrorClass, Permit,
    services::{Balancers, Leftover, Service},
};
use serde::Serialize;
use tokio::time::{Instant, timeout};

use super::{FIRST_ANSWER, Inspector, Report, Unknown};
use crate::{
    accounts::{AccountId, Inventory},
    cluster::{Cluster, watch::list_all},
    service::{lock::ResourceLock, prune::Removal, record::ServiceRecord, wire::WireService},
};

/// What `prune` found and did.
#[derive(Debug, Default, Serialize)]
pub struct Pruning {
    /// All leftovers, prunable or not.
    pub leftovers: Vec<AccountLeftover>,
    /// The writes that it would make or, when it deletes, has made.
    pub changes: Vec<Change>,
    /// Why some could not be removed.
    pub failures: Vec<String>,
    /// What could not be read. While there is any, nothing is deleted.
    pub unknown: Vec<Unknown>,
}

/// A leftover, and where it is.
#[derive(Debug, Serialize)]
pub struct AccountLeftover {
    /// The account's name.
    pub account: String,
    /// The leftover.
    #[serde(flatten)]
    pub leftover: Leftover,
}

/// The search of one account.
pub(super) struct Search<'a> {
    id: AccountId,
    pub(super) inventory: &'a Inventory,
    balancers: &'a Balancers,
    pub(super) found: Result<Vec<Leftover>, CloudError>,
}

impl Search<'_> {
    /// The Services whose every leftover can be pruned, by their balancer names.
    fn departed(&self) -> BTreeMap<String, &Arc<Service>> {
        let found = || self.found.iter().flatten();
        let is_proven = |it: &&Leftover| {
            found().all(|other| other.service != it.service || other.departed.is_some())
        };
        let services = found()
            .filter(is_proven)
            .filter_map(|it| it.departed.as_ref());
        services.map(|it| (it.balancer_name(), it)).collect()
    }
}

impl Inspector {
    /// Searches each account that builds load balancers.
    pub(super) async fn search_leftovers(&self, report: &Report) -> Vec<Search<'_>> {
        self.stage.send_replace("the leftovers");
        let failure = |why: &str| Err(CloudError::new(ErrorClass::Transient, why));
        let searches = self.accounts.iter().map(|(id, inventory)| async move {
            let balancers = inventory.account.balancers.as_ref()?;
            let intent = report.balancers.with_every_service(id)?;
            // Without every Service, all that the cloud holds would look left over.
            let found = match report.balancers.start_errors.get(&id) {
                _ if !report.preview.unknown.is_empty() => {
                    failure("not sought, as other reads failed")
                }
                Some(why) => failure(why),
                None => (timeout(self.timeout, balancers.provider.leftovers(&intent)).await)
                    .unwrap_or_else(|_| failure("no answer in time")),
            };
            Some(Search {
                id,
                inventory,
                balancers,
                found,
            })
        });
        join_all(searches).await.into_iter().flatten().collect()
    }

    /// Lists the leftovers and what their removal would take. With `writer`, a client that may take
    /// the clouds' locks, it removes those that are proven.
    pub async fn prune(&self, writer: Option<Client>) -> Pruning {
        (self.try_to_prune(writer).await).unwrap_or_else(|unknown| Pruning {
            unknown,
            ..Pruning::default()
        })
    }

    async fn try_to_prune(&self, writer: Option<Client>) -> Result<Pruning, Vec<Unknown>> {
        let (_, first) = self.read_leftovers().await?;
        // The cluster is listed again after the first read of the clouds, so whatever that read showed
        // for a Service that was just being created has its Service now.
        let (report, second) = self.read_leftovers().await?;
        let (mut pruning, confirm) = (Pruning::default(), async || {
            self.confirm_services(&report).await
        });
        let cluster =
            writer.map(|client| Cluster::new(client, Permit::unlimited(), Arc::default()));
        let lock = cluster.map(ResourceLock::of_pruner);
        self.stage.send_replace("what to remove");
        for (first, search) in first.iter().zip(&second) {
            let (account, earlier) = (&search.inventory.account.name, first.departed());
            let in_account = |it: &Leftover| AccountLeftover {
                account: account.clone(),
                leftover: it.clone(),
            };
            pruning
                .leftovers
                .extend(search.found.iter().flatten().map(in_account));
            let intent = report.balancers.intents.get(&search.id);
            let departed = search
                .departed()
                .into_iter()
                .filter(|(name, _)| earlier.contains_key(name));
            for (intent, (_, service)) in departed.filter_map(|it| Some((intent?, it))) {
                let removal = Removal::new(search.balancers, intent, service);
                let (changes, deadline) = (&mut pruning.changes, Instant::now() + self.timeout);
                let outcome = match &lock {
                    None => removal.changes().await.map(|it| changes.extend(it)),
                    Some(lock) => {
                        let lock = search.inventory.policy().has_write_lock.then_some(lock);
                        removal.run(lock, &confirm, deadline, changes).await
                    }
                };
                pruning.failures.extend(
                    outcome
                        .err()
                        .map(|why| format!("{}: {why}", service.subject())),
                );
            }
        }
        Ok(pruning)
    }

    /// Fails if a load balancer's Service is not as in `report`, since it may now want a leftover.
    async fn confirm_services(&self, report: &Report) -> Result<(), String> {
        let records = list_all(&self.client, FIRST_ANSWER, |it: WireService| it.record).await?;
        let is_news = |record: &ServiceRecord| {
            let known = report.balancers.services.get(&record.service.subject());
            record.is_balancer
                && !known.is_some_and(|it| Service::is_same_spec(&it.service, &record.service))
        };
        match records.iter().find(|record| is_news(record)) {
            Some(record) => Err(format!(
                "{} changed meanwhile; run prune again",
                record.service.subject()
            )),
            None => Ok(()),
        }
    }

    async fn read_leftovers(&self) -> Result<(Report, Vec<Search<'_>>), Vec<Unknown>> {
        let report = self
            .read_and_pass()
            .await
            .map_err(|unknown| vec![unknown])?;
        if !report.preview.unknown.is_empty() {
            return Err(report.preview.unknown);
        }
        let searches = self.search_leftovers(&report).await;
        let failed = |it: &Search| {
            let error = it.found.as_ref().err()?;
            Some(Unknown::in_account(
                &it.inventory.account.name,
                "the leftovers",
                error,
            ))
        };
        let unknown = Vec::from_iter(searches.iter().filter_map(failed));
        if unknown.is_empty() {
            Ok((report, searches))
        } else {
            Err(unknown)
        }
    }
}
