//! How slow, full and strict the project is, and how a test changes that.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{Gce, operations::Failure};

/// Real operations take seconds. This is enough for two writes to one resource to meet.
const OPERATION_TIME: Duration = Duration::from_millis(20);
/// Google sets these for each project. The figures leave room for a few hundred Services.
const QUOTAS: [(&str, usize); 5] = [
    ("FIREWALLS", 500),
    ("FORWARDING_RULES", 375),
    ("INTERNAL_ADDRESSES", 200),
    ("STATIC_ADDRESSES", 175),
    ("TARGET_POOLS", 500),
];

pub(super) struct Temper {
    operation_time: Duration,
    /// By method, where it differs.
    times: BTreeMap<String, Duration>,
    /// By method.
    failures: BTreeMap<String, Failure>,
    quotas: BTreeMap<&'static str, usize>,
    /// The names of the instances that the role may not use.
    denied: BTreeSet<String>,
    pub(super) release_lag: Duration,
    pub(super) forbids_external_rules: bool,
}

impl Temper {
    pub(super) fn new() -> Self {
        Self {
            operation_time: OPERATION_TIME,
            times: BTreeMap::new(),
            failures: BTreeMap::new(),
            quotas: QUOTAS.into(),
            denied: BTreeSet::new(),
            release_lag: Duration::ZERO,
            forbids_external_rules: false,
        }
    }

    pub(super) fn time_of(&self, method: &str) -> Duration {
        *self.times.get(method).unwrap_or(&self.operation_time)
    }

    pub(super) fn failure_of(&self, method: &str) -> Result<(), Failure> {
        self.failures.get(method).cloned().map_or(Ok(()), Err)
    }

    /// Refuses to make a backend of an instance that the role may not use.
    pub(super) fn require_use(&self, path: &str) -> Result<(), Failure> {
        match path
            .rsplit('/')
            .next()
            .is_some_and(|it| self.denied.contains(it))
        {
            false => Ok(()),
            true => {
                let message = format!("Required 'compute.instances.use' permission for '{path}'");
                Err(Failure::new(403, "FORBIDDEN", message))
            }
        }
    }

    /// Refuses one more resource where `used` of them exist.
    pub(super) fn require_room(&self, quota: &str, used: usize) -> Result<(), Failure> {
        match self.quotas.get(quota).filter(|limit| used >= **limit) {
            None => Ok(()),
            Some(limit) => {
                let message = format!("Quota '{quota}' exceeded.  Limit: {limit}.0");
                Err(Failure::new(403, "QUOTA_EXCEEDED", message))
            }
        }
    }
}

impl Gce {
    /// Makes each operation take this long. Even at zero, a write answers `RUNNING`.
    pub fn set_operation_time(&self, time: Duration) {
        self.api.world().temper.operation_time = time;
    }

    /// Makes the operations of one method, such as `forwardingRules.insert`, take this long.
    pub fn set_operation_time_of(&self, method: &str, time: Duration) {
        (self.api.world().temper.times).insert(method.to_owned(), time);
    }

    /// Has `method` accepted, and its operations end with this error and no effect.
    pub fn fail_operations(&self, method: &str, status: u16, code: &'static str, message: &str) {
        let failure = Failure::new(status, code, message);
        (self.api.world().temper.failures).insert(method.to_owned(), failure);
    }

    /// Ends what [`fail_operations`](Self::fail_operations) began.
    pub fn mend_operations(&self) {
        self.api.world().temper.failures.clear();
    }

    /// Sets a quota on resources, such as `STATIC_ADDRESSES` or `FORWARDING_RULES`.
    pub fn set_resource_quota(&self, quota: &'static str, limit: usize) {
        self.api.world().temper.quotas.insert(quota, limit);
    }

    /// Removes all quotas on load balancers' resources.
    pub(super) fn end_caps(&self) {
        self.api.world().temper.quotas.clear();
    }

    /// Keeps what a deleted resource used in use for this long.
    pub fn set_release_lag(&self, lag: Duration) {
        self.api.world().temper.release_lag = lag;
    }

    /// Takes from the role the right to use one instance, as a condition in IAM can.
    pub fn deny_use_of(&self, instance: &str) {
        self.api.world().temper.denied.insert(instance.to_owned());
    }

    /// Switches an organisation policy that allows only internal load balancers.
    pub fn forbid_external_balancers(&self, forbidden: bool) {
        self.api.world().temper.forbids_external_rules = forbidden;
    }
}
