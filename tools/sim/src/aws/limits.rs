//! How many of each thing an account may have.

use super::AwsCloud;

pub(super) struct Limits {
    /// Ingress rules in a security group.
    pub(super) rules: usize,
    pub(super) classic_balancers: usize,
    pub(super) network_balancers: usize,
    /// Targets in a target group.
    pub(super) targets: usize,
}

impl Limits {
    /// What AWS documents for a new account.
    pub(super) const USUAL: Self = Self {
        rules: 60,
        classic_balancers: 20,
        network_balancers: 50,
        targets: 1000,
    };
}

impl AwsCloud {
    /// Sets how many ingress rules a security group takes. That is 60 at first.
    pub fn set_rule_limit(&self, limit: usize) {
        self.world().limits.rules = limit;
    }

    /// Sets how many Classic Load Balancers the account may have. That is 20 at first.
    pub fn set_classic_limit(&self, limit: usize) {
        self.world().limits.classic_balancers = limit;
    }

    /// Sets how many targets a target group takes. That is 1,000 at first.
    pub fn set_target_limit(&self, limit: usize) {
        self.world().limits.targets = limit;
    }

    /// Allows any number of rules, balancers and targets.
    pub(super) fn end_caps(&self) {
        self.world().limits = Limits {
            rules: usize::MAX,
            classic_balancers: usize::MAX,
            network_balancers: usize::MAX,
            targets: usize::MAX,
        };
    }
}
