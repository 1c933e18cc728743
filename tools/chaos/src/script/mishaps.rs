//! What goes wrong.

use std::time::Duration;

use fastrand::Rng;
use kubemoor_sim::{CallKind, Trouble};

use super::{Change, Timeline, seconds};

/// A write that a cloud applies later than the Lease lasts could land after a successor has cleaned
/// up, which no controller can prevent. So writes are late by less than that.
const LATEST_WRITE: f64 = 8.0;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Mishap {
    /// The next `times` calls of a kind, after `spared` of them, meet the fault.
    Calls {
        cloud: usize,
        fault: CallFault,
        kind: CallKind,
        spared: usize,
        times: usize,
    },
    /// Every call is refused, in the cloud's own words.
    Trouble(usize, Trouble, Duration),
    /// Connections are refused.
    Outage(usize, Duration),
    TokensExpire(usize),
    ApiServerDown(Duration),
    /// The open connections to the API server go silent, and new ones work.
    SilentApiServer,
    /// The same happens to those to a cloud.
    SilentCloud(usize),
    Unanswered(UnansweredList),
    /// This replica's kubeconfig is rewritten, and its old credentials end.
    Renewal(usize),
    KillLeader,
    KillStandby,
    /// Always for longer than its Lease lasts.
    PauseLeader(Duration),
}

/// The resources that a leader must list in order to work.
pub(crate) const LISTED: [&str; 2] = ["nodes", "services"];

/// A list on a connection that stays open.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct UnansweredList {
    pub(crate) resource: &'static str,
    /// The reply's head comes and its body never does. Otherwise nothing comes.
    pub(crate) head_only: bool,
}

impl UnansweredList {
    pub(super) fn draw(rng: &mut Rng) -> Self {
        Self {
            resource: LISTED[rng.usize(..LISTED.len())],
            head_only: rng.bool(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CallFault {
    Status(u16),
    Stall,
    Late(Duration),
    CutBody,
    Dropped,
    ReplyLost,
    Partial,
    Stale(Duration),
}

/// Each mishap comes close to a change, when the controller has work in hand.
pub(super) fn draw(
    rng: &mut Rng,
    changes: &Timeline<Change>,
    count: usize,
    clouds: usize,
) -> Timeline<Mishap> {
    let mut mishaps: Timeline<_> = (0..count)
        .map(|number| {
            let at = near_a_change(rng, changes);
            let cloud = rng.usize(..clouds);
            // The first few are one of each kind, so that no run lacks any.
            let kind = if number < 16 { number } else { rng.usize(..24) };
            (at, mishap(rng, kind, cloud))
        })
        .collect();
    mishaps.sort_by_key(|(at, _)| *at);
    mishaps
}

/// One of each mishap that can blind a controller and leave it running.
pub(super) fn draw_blinding(
    rng: &mut Rng,
    changes: &Timeline<Change>,
    clouds: usize,
) -> Timeline<Mishap> {
    let mishaps = [
        Mishap::SilentApiServer,
        Mishap::SilentCloud(rng.usize(..clouds)),
        Mishap::Unanswered(UnansweredList::draw(rng)),
        Mishap::Renewal(rng.usize(..2)),
    ];
    mishaps
        .map(|mishap| (near_a_change(rng, changes), mishap))
        .into()
}

fn near_a_change(rng: &mut Rng, changes: &Timeline<Change>) -> Duration {
    let near = changes[rng.usize(..changes.len())].0;
    (near + seconds(rng, 0.0, 4.0)).saturating_sub(Duration::from_secs(1))
}

fn mishap(rng: &mut Rng, number: usize, cloud: usize) -> Mishap {
    use CallKind::{Poll, Read, SignIn, Write};
    let any = [Read, Read, Write, Write, Poll, SignIn][rng.usize(..6)];
    let (fault, kind, most) = match number {
        0 | 16 => return Mishap::KillLeader,
        1 | 17..20 => (CallFault::ReplyLost, Write, 4),
        2 | 20 => (CallFault::Partial, Read, 30),
        3 | 21 => (CallFault::Stale(seconds(rng, 2.0, 30.0)), Read, 30),
        4 | 22 => (CallFault::Status([429, 500, 503][rng.usize(..3)]), any, 8),
        5 => return Mishap::PauseLeader(seconds(rng, 18.0, 40.0)),
        6 => (CallFault::Stall, any, 2),
        7 => (CallFault::Late(seconds(rng, 1.0, LATEST_WRITE)), Write, 4),
        8 => (CallFault::Late(seconds(rng, 1.0, 40.0)), Read, 4),
        9 => (CallFault::CutBody, any, 6),
        10 => (CallFault::Dropped, any, 6),
        11 => return Mishap::Trouble(cloud, Trouble::Throttled, seconds(rng, 1.0, 15.0)),
        12 => {
            let trouble = [Trouble::Down, Trouble::Denied][rng.usize(..2)];
            return Mishap::Trouble(cloud, trouble, seconds(rng, 1.0, 45.0));
        }
        13 => return Mishap::TokensExpire(cloud),
        14 => return Mishap::ApiServerDown(seconds(rng, 0.5, 15.0)),
        15 => return Mishap::Outage(cloud, seconds(rng, 1.0, 15.0)),
        _ => return Mishap::KillStandby,
    };
    Mishap::Calls {
        cloud,
        fault,
        kind,
        spared: rng.usize(..4),
        times: rng.usize(1..=most),
    }
}
