//! Pod CIDRs: cut from the cluster CIDR, or taken from the cloud.

mod deference;
mod plan;
mod pool;
pub(crate) mod run;
#[cfg(test)]
mod tests;
mod write;

use ipnet::IpNet;

/// How pod CIDRs are allocated.
#[derive(Clone, Debug)]
pub struct IpamSettings {
    /// At most one of each family. A Node's pod CIDRs come in this order.
    pub cluster_cidrs: Vec<IpNet>,
    /// No Node gets a block that overlaps these.
    pub service_cidrs: Vec<IpNet>,
    /// The prefix length of an IPv4 block.
    pub mask_v4: u8,
    /// The prefix length of an IPv6 block.
    pub mask_v6: u8,
    /// Whether a cloud has a say in the blocks of its machines.
    pub asks_cloud: bool,
    /// Whether to wait for a second allocator that may be at work, and give way to it.
    pub defers: bool,
}

impl IpamSettings {
    /// The prefix length of a block in the family of `cidr`.
    fn mask_for(&self, cidr: IpNet) -> u8 {
        match cidr {
            IpNet::V4(_) => self.mask_v4,
            IpNet::V6(_) => self.mask_v6,
        }
    }
}
