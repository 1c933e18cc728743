//! The Lease with which AKS and Azure's controller keep out of each other's writes.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{ResourceExt, api::ObjectMeta};
use tokio::sync::Mutex;

use crate::cluster::{Cluster, ClusterError};

const NAMESPACE: &str = "kube-system";
pub(crate) const NAME: &str = "aks-managed-resource-locker";
/// Upstream's, so that a lock left by either program's crash is free for the other.
const HOLDER: &str = "cloud-controller-manager";
const PREVIOUS_HOLDER: &str = "aks-managed-resource-locker-previous-holder";
const DURATION_SECONDS: i32 = 900;
/// `prune` must keep the controller out too. Its term is short, as Ctrl-C leaves the Lease held.
const PRUNER: (&str, i32) = ("kubemoor-prune", 60);

/// Held while any Azure account has a write in flight.
pub(crate) struct ResourceLock {
    cluster: Cluster,
    /// Our name in the Lease, and for how many seconds we take it.
    term: (&'static str, i32),
    /// How many rounds hold it, and the Lease as we wrote it.
    held: Mutex<(usize, Option<Lease>)>,
}

impl ResourceLock {
    pub(crate) fn new(cluster: Cluster) -> Self {
        Self {
            cluster,
            term: (HOLDER, DURATION_SECONDS),
            held: Mutex::default(),
        }
    }

    pub(crate) fn of_pruner(cluster: Cluster) -> Self {
        Self {
            term: PRUNER,
            ..Self::new(cluster)
        }
    }

    /// Takes the Lease, or renews it. After a success, call [`Self::release`].
    pub(crate) async fn acquire(&self) -> Result<(), String> {
        let (holders, written) = &mut *self.held.lock().await;
        let failed =
            |error: ClusterError| format!("cannot take the Lease {NAMESPACE}/{NAME}: {error}");
        let found = self
            .cluster
            .get::<Lease>(NAMESPACE, NAME)
            .await
            .map_err(failed)?;
        let now = Timestamp::now();
        if let Some(other) = found
            .as_ref()
            .and_then(|lease| other_holder(lease.spec.as_ref()?, self.term.0, now))
        {
            return Err(format!("{other} holds the Lease {NAMESPACE}/{NAME}"));
        }
        let mut lease = found.unwrap_or_else(|| Lease {
            metadata: ObjectMeta {
                name: Some(NAME.into()),
                namespace: Some(NAMESPACE.into()),
                ..ObjectMeta::default()
            },
            spec: None,
        });
        let spec = lease.spec.get_or_insert_default();
        spec.holder_identity = Some(self.term.0.into());
        spec.lease_duration_seconds = Some(self.term.1);
        (spec.acquire_time, spec.renew_time) = (Some(MicroTime(now)), Some(MicroTime(now)));
        *written = Some(self.cluster.put(&lease).await.map_err(failed)?);
        *holders += 1;
        Ok(())
    }

    pub(crate) async fn release(&self) {
        let (holders, written) = &mut *self.held.lock().await;
        *holders = holders.saturating_sub(1);
        let Some(mut lease) = written.take_if(|_| *holders == 0) else {
            return;
        };
        lease.spec.get_or_insert_default().holder_identity = Some(String::new());
        lease
            .annotations_mut()
            .insert(PREVIOUS_HOLDER.into(), self.term.0.into());
        if let Err(error) = self.cluster.put(&lease).await {
            tracing::warn!(%error, "cannot release the Lease {NAMESPACE}/{NAME}; it lapses by itself");
        }
    }
}

/// Its holders don't renew it, so there is no change to observe and their clock must be believed.
fn other_holder<'a>(spec: &'a LeaseSpec, ours: &str, now: Timestamp) -> Option<&'a str> {
    let holder = spec
        .holder_identity
        .as_deref()
        .filter(|h| !h.is_empty() && *h != ours)?;
    let duration = SignedDuration::from_secs(
        spec.lease_duration_seconds
            .unwrap_or(DURATION_SECONDS)
            .into(),
    );
    let since = spec.renew_time.as_ref().or(spec.acquire_time.as_ref())?;
    (now.duration_since(since.0) < duration).then_some(holder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_another_holder_whose_time_has_not_run_out_blocks() {
        let now = Timestamp::now();
        let blocks = |holder: &str, age| {
            let renew_time = Some(MicroTime(now - SignedDuration::from_secs(age)));
            let spec = LeaseSpec {
                holder_identity: Some(holder.into()),
                renew_time,
                ..LeaseSpec::default()
            };
            other_holder(&spec, HOLDER, now).is_some()
        };
        assert!(blocks("aks", 10) && blocks(PRUNER.0, 10));
        assert!(!blocks("aks", 901) && !blocks("", 10) && !blocks(HOLDER, 10));
    }
}
