//! The accounts that are connected now.

use std::{collections::HashMap, sync::Arc, time::Duration};

use kubemoor_controllers::{
    Health,
    lease::{AccountReport, AccountReports},
};
use kubemoor_model::{Account, Cloud, ConfigError, ConnectError};
use kubemoor_transport::{CallMetrics, CallOutcomes};
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, timeout_at},
};

use super::{
    Connector, Setting,
    follow::{Update, follow},
};

/// How long connected accounts wait at start for the others, which spares most restarts.
const PATIENCE: Duration = Duration::from_secs(2);

pub(crate) struct Accounts {
    slots: Vec<Slot>,
    updates: mpsc::Receiver<(usize, Update)>,
}

struct Slot {
    cloud: Cloud,
    source: String,
    account: Option<Account>,
    loaded: Gauge,
    /// The account's name, for the election's task.
    name: watch::Sender<Option<String>>,
    calls: CallOutcomes,
}

impl Slot {
    fn report(&self) -> impl Fn() -> AccountReport + use<> {
        let (cloud, source, name) = (self.cloud, self.source.clone(), self.name.subscribe());
        let (loaded, calls) = (self.loaded.clone(), self.calls.clone());
        move || AccountReport {
            cloud: cloud.to_string(),
            source: source.clone(),
            name: name.borrow().clone(),
            config_loaded: loaded.get() == 1,
            last_failure: calls.last_failure(),
        }
    }
}

impl Accounts {
    /// Starts to connect all settings at once.
    pub(crate) fn follow(
        settings: Vec<Setting>,
        connector: Connector,
        health: &Health,
        registry: &mut Registry,
    ) -> Self {
        let loaded = Family::<_, Gauge>::default();
        registry.register(
            "kubemoor_cloud_config_last_load_successful",
            "1 if the newest text of a cloud config is the one in effect, else 0",
            loaded.clone(),
        );
        let requests = Family::<_, Counter>::default();
        registry.register(
            "kubemoor_cloud_requests",
            "Calls to a cloud account, by outcome",
            requests.clone(),
        );
        let connector = Arc::new(connector);
        let (tell, updates) = mpsc::channel(1);
        let mut call_metrics = HashMap::new();
        let mut slots = Vec::new();
        for (slot, setting) in settings.into_iter().enumerate() {
            let (cloud, source) = (setting.cloud, setting.source.to_string());
            let labels = [("cloud", cloud.to_string()), ("source", source.clone())];
            let outcomes = CallOutcomes::new(|outcome| {
                let [cloud, source] = labels.clone();
                requests.get_or_create_owned(&[cloud, source, ("outcome", outcome.into())])
            });
            slots.push(Slot {
                cloud,
                source,
                account: None,
                loaded: loaded.get_or_create(&labels).clone(),
                name: watch::Sender::default(),
                calls: outcomes.clone(),
            });
            let calls = call_metrics
                .entry(cloud)
                .or_insert_with(|| CallMetrics::register(registry, cloud));
            tokio::spawn(follow(
                slot,
                setting,
                Arc::clone(&connector),
                calls.for_account(outcomes),
                health.clone(),
                tell.clone(),
            ));
        }
        Self { slots, updates }
    }

    /// Waits until there is something to work with. Fails if a config is wrong, or if no account
    /// connects.
    pub(crate) async fn ready(&mut self) -> Result<(), ConnectError> {
        let mut unheard: Vec<usize> = (0..self.slots.len()).collect();
        let mut patience_ends = None;
        while !unheard.is_empty() {
            let next = match patience_ends {
                Some(end) => timeout_at(end, self.updates.recv()).await.unwrap_or(None),
                None => self.updates.recv().await,
            };
            let Some((slot, update)) = next else { break };
            unheard.retain(|other| *other != slot);
            match self.merge(slot, update) {
                Ok(()) => patience_ends = patience_ends.or(Some(Instant::now() + PATIENCE)),
                Err(error @ ConnectError::Config(_)) => return Err(error),
                Err(error) if unheard.is_empty() && patience_ends.is_none() => return Err(error),
                Err(error) => self.complain(slot, &error),
            }
        }
        for slot in unheard {
            let Slot { cloud, source, .. } = &self.slots[slot];
            tracing::warn!(%cloud, source, "starting without an account that is still connecting");
        }
        Ok(())
    }

    /// In the order of the command line.
    pub(crate) fn current(&self) -> Vec<Account> {
        self.slots
            .iter()
            .filter_map(|slot| slot.account.clone())
            .collect()
    }

    /// Whether [`Self::current`] lacks an account that the command line has.
    pub(crate) fn some_absent(&self) -> bool {
        self.slots.iter().any(|slot| slot.account.is_none())
    }

    /// What the leader says of them on its Lease.
    pub(crate) fn reports(&self) -> AccountReports {
        let reports = Vec::from_iter(self.slots.iter().map(Slot::report));
        Arc::new(move || reports.iter().map(|report| report()).collect())
    }

    /// Waits until [`Self::current`] has changed. Safe to cancel.
    pub(crate) async fn changed(&mut self) {
        while let Some((slot, update)) = self.updates.recv().await {
            match self.merge(slot, update) {
                Ok(()) => return,
                Err(error) => self.complain(slot, &error),
            }
        }
        std::future::pending().await
    }

    fn merge(&mut self, slot: usize, update: Update) -> Result<(), ConnectError> {
        let Slot { source, loaded, .. } = &self.slots[slot];
        loaded.set(0);
        let account = match update {
            Update::Failed(error) => return Err(error),
            Update::Disabled => {
                tracing::warn!(
                    source,
                    "disableCloudProvider is set, so this account is left alone"
                );
                None
            }
            Update::Connected(account) => {
                self.refuse_twin(slot, &account)?;
                tracing::info!(source, "connected to {}", account.name);
                Some(account)
            }
        };
        loaded.set(1);
        let name = account.as_ref().map(|it| it.name.clone());
        self.slots[slot].name.send_replace(name);
        self.slots[slot].account = account;
        Ok(())
    }

    /// Two sets of workers on one account would fight over its Nodes and resources.
    fn refuse_twin(&self, slot: usize, account: &Account) -> Result<(), ConfigError> {
        let is_twin = |other: &Account| other.name.eq_ignore_ascii_case(&account.name);
        for (index, other) in self.slots.iter().enumerate() {
            if index != slot && other.account.as_ref().is_some_and(is_twin) {
                let place = format!("{} and {}", other.source, self.slots[slot].source);
                let cause = format!("both name {}; give each account once", account.name);
                return Err(ConfigError::new(place, cause));
            }
        }
        Ok(())
    }

    fn complain(&self, slot: usize, error: &ConnectError) {
        let Slot {
            cloud,
            source,
            account,
            ..
        } = &self.slots[slot];
        if account.is_some() {
            tracing::error!(%cloud, source, "keeping the old cloud config: {error}");
        } else {
            tracing::error!(%cloud, source, "going on without this account for now: {error}");
        }
    }
}
