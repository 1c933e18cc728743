//! Faults that come one at a time, so that no other fault can excuse or cure a blind leader.

use fastrand::Rng;

use super::{Change, Oddity, UnansweredList, changes::Cast};

/// A fault, and the work that must be done in spite of it.
#[derive(Debug, PartialEq)]
pub(crate) struct Trial {
    pub(crate) fault: TrialFault,
    /// The cloud that the work is in.
    pub(crate) cloud: usize,
    /// These end with a new machine and a new Service.
    pub(crate) changes: Vec<Change>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TrialFault {
    SilentApiServer,
    SilentCloud,
    /// The leader is killed, and this list of its successor's gets no answer.
    Unanswered(UnansweredList),
    /// The leader can renew its Lease, but none of its lists and watches is answered.
    BlindLeader,
    /// The leader's credentials are renewed, and the standby is paused.
    RenewedLeader,
    /// The standby's credentials are renewed, and the leader is paused.
    RenewedStandby,
    /// Odd Services reach the leader through its watch.
    OddServices,
    /// The leader is killed, so the odd Services are in its successor's first list.
    OddServicesAtStart,
}

pub(super) fn draw(rng: &mut Rng, cast: &mut Cast, clouds: usize) -> Vec<Trial> {
    let mut faults = vec![
        TrialFault::SilentApiServer,
        TrialFault::SilentCloud,
        TrialFault::Unanswered(UnansweredList::draw(rng)),
        TrialFault::BlindLeader,
        TrialFault::RenewedLeader,
        TrialFault::RenewedStandby,
    ];
    rng.shuffle(&mut faults);
    faults.extend([TrialFault::OddServices, TrialFault::OddServicesAtStart]);
    let trial = |fault| {
        let (cloud, mut changes) = (rng.usize(..clouds), Vec::new());
        if fault == TrialFault::OddServices {
            changes.push(Change::OddServicesCome(cloud));
            let latest = (0..cast.services()).rev().zip(Oddity::ALL);
            changes.extend(latest.map(|(service, oddity)| Change::MakeOdd(service, oddity)));
        }
        changes.extend([cast.join(rng, cloud), cast.create(rng, cloud)]);
        Trial {
            fault,
            cloud,
            changes,
        }
    };
    faults.into_iter().map(trial).collect()
}
