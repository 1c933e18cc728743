//! How much of the cloud a read covers afresh.

use std::ops::BitOr;

/// A set of the things that a plan rests on. What a read leaves out comes from the last one.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Reach(u8);

impl Reach {
    pub(crate) const NOTHING: Self = Self(0);
    /// The instances in the balancer, or in its target groups.
    pub(crate) const MEMBERS: Self = Self(1);
    /// The Nodes' security groups, and others that hold rules for the balancer.
    pub(crate) const RULES: Self = Self(1 << 1);
    /// The balancer's own description, which has its subnets.
    pub(crate) const ZONES: Self = Self(1 << 2);
    /// The security groups that the Service owns, has or names.
    pub(crate) const GROUPS: Self = Self(1 << 3);
    /// All that is the Service's alone, which includes the members, the zones and the groups.
    pub(crate) const OWN: Self = Self(1 << 4 | Self::MEMBERS.0 | Self::ZONES.0 | Self::GROUPS.0);
    /// The resources of all other Services too, which takes a listing.
    pub(crate) const ALL: Self = Self(u8::MAX);

    pub(crate) fn covers(self, other: Self) -> bool {
        self | other == self
    }
}

impl BitOr for Reach {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
