//! Which writes of a scope may be in flight together.

use std::collections::{BTreeMap, BTreeSet};

/// The parts of a load balancer that go on apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Part {
    /// Who may connect.
    Access,
    /// Which Nodes get the traffic.
    Backends,
    /// The address, the listeners, the probes and all else that carries traffic.
    Rest,
    /// What traffic doesn't need, such as tags. It holds up no later stage and no address.
    Upkeep,
}

impl Part {
    /// Every part.
    pub const ALL: [Self; 4] = [Self::Access, Self::Backends, Self::Rest, Self::Upkeep];
}

/// What a step waits for, among the steps of *earlier* plans that are still in flight.
///
/// The steps of one stage always start together. While some are slow, the worker reads and plans
/// again, and starts those of the new first stage whose lanes are free. A lane is busy until all
/// its steps have ended and a read has begun after that.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane {
    part: Part,
    resource: String,
    after: Vec<Part>,
    blocks: Vec<Part>,
}

impl Lane {
    /// The lane of a part, which waits only for itself.
    pub fn of(part: Part) -> Self {
        Self {
            part,
            resource: String::new(),
            after: Vec::new(),
            blocks: Vec::new(),
        }
    }

    /// A lane that shares the scope with no other.
    pub fn exclusive() -> Self {
        Self {
            after: Part::ALL.into(),
            blocks: Part::ALL.into(),
            ..Self::of(Part::Rest)
        }
    }

    /// Narrows the lane to one resource, so that the part's other resources go on meanwhile.
    #[must_use]
    pub fn on(mut self, resource: impl Into<String>) -> Self {
        self.resource = resource.into();
        self
    }

    /// Also waits for every step of `part` that is in flight.
    #[must_use]
    pub fn after(mut self, part: Part) -> Self {
        self.after.push(part);
        self
    }

    /// Also holds up every step of `part` while it is in flight.
    #[must_use]
    pub fn blocking(mut self, part: Part) -> Self {
        self.blocks.push(part);
        self
    }

    /// The part that its steps belong to.
    pub fn part(&self) -> Part {
        self.part
    }

    /// Whether a step of this lane must not start while one of `running` is in flight.
    pub fn waits_for(&self, running: &Self) -> bool {
        BusyLanes::from_iter([running]).hold_up(self)
    }

    /// Whether nothing at all may start beside it.
    pub fn is_exclusive(&self) -> bool {
        Part::ALL.iter().all(|part| self.blocks.contains(part))
    }
}

/// The lanes of the steps that are in flight.
#[derive(Default)]
pub struct BusyLanes {
    resources: BTreeMap<Part, BTreeSet<String>>,
    blocked: BTreeSet<Part>,
}

impl BusyLanes {
    /// Whether a step of `lane` must not start yet.
    pub fn hold_up(&self, lane: &Lane) -> bool {
        (self.resources.get(&lane.part)).is_some_and(|it| it.contains(&lane.resource))
            || (lane.after.iter()).any(|part| self.resources.contains_key(part))
            || self.blocked.contains(&lane.part)
    }
}

impl<'a> FromIterator<&'a Lane> for BusyLanes {
    fn from_iter<T: IntoIterator<Item = &'a Lane>>(lanes: T) -> Self {
        let mut busy = Self::default();
        for lane in lanes {
            (busy.resources.entry(lane.part).or_default()).insert(lane.resource.clone());
            busy.blocked.extend(&lane.blocks);
        }
        busy
    }
}
