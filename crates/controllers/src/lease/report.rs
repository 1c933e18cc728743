//! What the leader says of itself in an annotation of its Lease, for `kubemoor status`.
//!
//! The annotation travels with each renewal, so it costs no call and needs no further right.

use std::sync::Arc;

use k8s_openapi::api::coordination::v1::Lease;
use serde::{Deserialize, Serialize};

use super::record;
use crate::Impairments;

const ANNOTATION: &str = "kubemoor.io/leader";

/// The leader's own account of itself.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct LeaderReport {
    /// Go's elector keeps a Lease's annotations, so a report may outlast its writer's term.
    holder: String,
    pub(crate) version: String,
    pub(crate) accounts: Vec<AccountReport>,
    /// What keeps it from its work in the cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) impairment: Option<String>,
}

/// One configured account, as the leader sees it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AccountReport {
    /// The cloud's name.
    pub cloud: String,
    /// Where its cloud config comes from.
    pub source: String,
    /// Its name, if it is connected.
    pub name: Option<String>,
    /// Whether the newest text of its cloud config is in effect.
    pub config_loaded: bool,
    /// The error of its newest call, if that was throttled or failed.
    pub last_failure: Option<String>,
}

/// Tells how the accounts stand now.
pub type AccountReports = Arc<dyn Fn() -> Vec<AccountReport> + Send + Sync>;

/// Where the facts of a report come from.
pub(super) struct Reporter {
    pub(super) accounts: AccountReports,
    pub(super) impairments: Impairments,
}

impl Reporter {
    /// Puts a fresh report on `lease`, which `holder` is about to write.
    pub(super) fn annotate(&self, lease: &mut Lease, holder: &str) {
        let report = LeaderReport {
            holder: holder.into(),
            version: env!("CARGO_PKG_VERSION").into(),
            accounts: (self.accounts)(),
            impairment: self.impairments.longest().map(|(_, cause)| cause),
        };
        let annotations = lease.metadata.annotations.get_or_insert_default();
        annotations.extend(serde_json::to_string(&report).map(|text| (ANNOTATION.into(), text)));
    }
}

impl LeaderReport {
    /// The report of the present holder of `lease`, if that has written one.
    pub(crate) fn of(lease: &Lease) -> Option<Self> {
        let text = lease.metadata.annotations.as_ref()?.get(ANNOTATION)?;
        let holder = record::holder(lease.spec.as_ref()?)?;
        (serde_json::from_str::<Self>(text).ok()).filter(|it| it.holder == holder)
    }

    pub(super) fn remove_from(lease: &mut Lease) {
        if let Some(annotations) = &mut lease.metadata.annotations {
            annotations.remove(ANNOTATION);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use jiff::Timestamp;

    use super::*;

    #[test]
    fn only_the_present_holders_report_counts() {
        let held_by = |holder| {
            Some(record::claimed(
                None,
                holder,
                Duration::ZERO,
                Timestamp::MIN,
            ))
        };
        let reporter = Reporter {
            accounts: Arc::new(|| vec![AccountReport::default()]),
            impairments: Impairments::default(),
        };
        let mut lease = Lease {
            spec: held_by("us"),
            ..Lease::default()
        };
        reporter.annotate(&mut lease, "us");
        assert_eq!(LeaderReport::of(&lease).unwrap().accounts.len(), 1);
        lease.spec = held_by("upstream");
        assert_eq!(LeaderReport::of(&lease), None);
    }
}
