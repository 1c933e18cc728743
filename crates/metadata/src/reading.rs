//! A machine as metadata describes it, and the optional parts that could not be read.

use std::time::Duration;

use kubemoor_model::{Address, AddressKind, Machine};

use crate::{MetadataError, Result, retry, retry::half_the_time};

/// How long a first identity waits for one optional item. That outlasts a few failed calls.
const PATIENCE: Duration = Duration::from_secs(2);

/// What one read of a machine gave.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reading {
    /// The machine, without what `gaps` would have added.
    pub machine: Machine,
    /// The optional items that could not be read. They are unknown, not absent.
    pub gaps: Vec<Gap>,
}

/// An optional item that could not be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gap {
    /// The kinds of address that the item gives. Empty for a label.
    pub addresses: &'static [AddressKind],
    /// Why it could not be read.
    pub error: MetadataError,
}

impl Reading {
    /// The machine, with those of the `known` addresses whose source could not be read.
    pub fn keeping(self, known: &[Address]) -> Machine {
        let Self { mut machine, gaps } = self;
        let is_unread = |kind| gaps.iter().any(|gap| gap.addresses.contains(kind));
        let kept = known.iter().filter(|address| is_unread(&address.kind));
        machine.addresses.extend(kept.cloned());
        machine
    }
}

/// Reads optional items, and collects their failures.
pub(crate) struct OptionalReads {
    /// Whether an item is retried briefly. Otherwise it gets one call, with the usual time limit.
    is_first: bool,
    pub(crate) gaps: Vec<Gap>,
}

impl OptionalReads {
    pub(crate) fn new(is_first: bool) -> Self {
        let gaps = Vec::new();
        Self { is_first, gaps }
    }

    /// The item, or the default for one that can't be read. It gives the `addresses` kinds.
    pub(crate) async fn read<T: Default, Read: Future<Output = Result<T>>>(
        &mut self,
        addresses: &'static [AddressKind],
        read: impl Fn() -> Read,
    ) -> T {
        let outcome = match self.is_first {
            true => retry(half_the_time(PATIENCE), read).await,
            false => read().await,
        };
        outcome.unwrap_or_else(|error| {
            self.gaps.push(Gap { addresses, error });
            T::default()
        })
    }
}
