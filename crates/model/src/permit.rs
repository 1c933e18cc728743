//! The right to write.

use std::{sync::Arc, time::Instant};

use parking_lot::Mutex;
/// The right to write, to a cloud or to the cluster. It is checked where a write leaves the process.
///
/// A leader's permit lapses by the clock, not by a task noticing something, so a process that was
/// paused past its Lease writes nothing when it wakes. Clones share their fate.
#[derive(Clone, Debug)]
pub struct Permit(Arc<Mutex<Term>>);

#[derive(Clone, Copy, Debug)]
enum Term {
    Unlimited,
    /// The deadline, and the clock that it is on.
    Until(Instant, fn() -> Instant),
    /// Like `Until`, but no write may leave for now.
    Suspended(Instant, fn() -> Instant),
    Revoked,
}

impl Permit {
    /// For a process that needs no election.
    pub fn unlimited() -> Self {
        Self(Arc::new(Mutex::new(Term::Unlimited)))
    }

    /// For a command that only reads.
    pub fn none() -> Self {
        Self(Arc::new(Mutex::new(Term::Revoked)))
    }

    /// For a leader, who must [`extend`](Self::extend) it before `now` reaches `deadline`.
    pub fn until(deadline: Instant, now: fn() -> Instant) -> Self {
        Self(Arc::new(Mutex::new(Term::Until(deadline, now))))
    }

    /// Moves the deadline, and says whether that came in time. A permit that has lapsed stays so.
    pub fn extend(&self, deadline: Instant) -> bool {
        let mut term = self.0.lock();
        match &mut *term {
            Term::Until(old, now) | Term::Suspended(old, now) if now() < *old => {
                *old = deadline;
                now() < deadline
            }
            _ => false,
        }
    }

    /// Stops or restarts a leader's writes, while it offers its Lease to others.
    pub fn set_suspended(&self, suspended: bool) {
        let mut term = self.0.lock();
        if let Term::Until(deadline, now) | Term::Suspended(deadline, now) = *term {
            *term = match suspended {
                true => Term::Suspended(deadline, now),
                false => Term::Until(deadline, now),
            };
        }
    }

    /// Ends it for good.
    pub fn revoke(&self) {
        *self.0.lock() = Term::Revoked;
    }

    /// Whether a write may leave now.
    pub fn holds(&self) -> bool {
        match *self.0.lock() {
            Term::Unlimited => true,
            Term::Until(deadline, now) => now() < deadline,
            Term::Suspended(..) | Term::Revoked => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_lapsed_or_revoked_permit_never_comes_back() {
        let later = Instant::now() + Duration::from_secs(3600);
        let lapsed = Permit::until(Instant::now(), Instant::now);
        lapsed.extend(later);
        assert!(!lapsed.holds());

        let revoked = Permit::until(later, Instant::now);
        assert!(revoked.holds());
        revoked.clone().revoke();
        revoked.extend(later);
        revoked.set_suspended(false);
        assert!(!revoked.holds());
    }

    #[test]
    fn a_suspended_permit_can_be_extended_but_allows_no_write() {
        let later = Instant::now() + Duration::from_secs(3600);
        let permit = Permit::until(later, Instant::now);
        permit.set_suspended(true);
        assert!(permit.extend(later) && !permit.holds());
        permit.set_suspended(false);
        assert!(permit.holds());
    }
}
