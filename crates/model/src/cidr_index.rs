//! Values that are filed under CIDRs, and found by overlap without a scan.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;

/// Values under CIDRs of any size and family, which may overlap or repeat.
#[derive(Clone, Debug)]
pub struct CidrIndex<T> {
    values: Vec<T>,
    /// The positions in `values`.
    by_cidr: BTreeMap<IpNet, Vec<usize>>,
    /// The prefix lengths in use, which are the only ones at which a wider CIDR can be.
    lengths: BTreeSet<u8>,
}

impl<T> CidrIndex<T> {
    /// The values whose CIDRs share an address with `cidr`, in the order in which they were given.
    pub fn overlapping(&self, cidr: IpNet) -> impl Iterator<Item = &T> {
        // CIDRs nest or are apart, and sort by address and then from wide to narrow.
        let cidr = cidr.trunc();
        let inside = (self.by_cidr.range(cidr..)).take_while(|(it, _)| cidr.contains(*it));
        let wider = self
            .lengths
            .range(..cidr.prefix_len())
            .filter_map(|length| {
                let around = IpNet::new(cidr.addr(), *length).ok()?;
                self.by_cidr.get_key_value(&around.trunc())
            });
        let mut positions = Vec::from_iter(inside.chain(wider).flat_map(|(_, all)| all));
        positions.sort_unstable();
        positions.into_iter().filter_map(|it| self.values.get(*it))
    }
}

impl<T> FromIterator<(IpNet, T)> for CidrIndex<T> {
    fn from_iter<I: IntoIterator<Item = (IpNet, T)>>(entries: I) -> Self {
        let mut index = Self {
            values: Vec::new(),
            by_cidr: BTreeMap::new(),
            lengths: BTreeSet::new(),
        };
        for (cidr, value) in entries {
            (index.by_cidr.entry(cidr.trunc()).or_default()).push(index.values.len());
            index.lengths.insert(cidr.prefix_len());
            index.values.push(value);
        }
        index
    }
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

    use proptest::prelude::*;

    use super::*;

    /// Only the first byte varies, so that many overlap. Host bits may be set.
    fn any_cidr() -> impl Strategy<Value = IpNet> {
        (any::<u8>(), 0..10_u8, any::<bool>()).prop_map(|(first, length, is_v6)| {
            let address: IpAddr = match is_v6 {
                true => Ipv6Addr::from(u128::from(first) << 120).into(),
                false => Ipv4Addr::new(first, 0, 0, 1).into(),
            };
            IpNet::new(address, length).unwrap()
        })
    }

    proptest! {
        #[test]
        fn it_finds_what_a_scan_finds(all in prop::collection::vec(any_cidr(), 0..40), one in any_cidr()) {
            let index = CidrIndex::from_iter(all.iter().copied().zip(0..));
            let overlaps = |at: &usize| all[*at].contains(&one) || one.contains(&all[*at]);
            let scanned = Vec::from_iter((0..all.len()).filter(overlaps));
            prop_assert_eq!(Vec::from_iter(index.overlapping(one).copied()), scanned);
        }
    }
}
