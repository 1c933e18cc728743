//! What a Lease's record means, and what we write into it. No I/O.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::{api::coordination::v1::LeaseSpec, apimachinery::pkg::apis::meta::v1::MicroTime};
use tokio::time::Instant;

/// Tells how long a rival's claim still runs, by our own clock alone.
///
/// The record's times come from the holder's clock, so all that counts is whether they change.
#[derive(Default)]
pub(super) struct Observer {
    last_change: Option<(LeaseSpec, Instant)>,
}

impl Observer {
    /// Takes in the record as read at `now`. A deleted Lease is `None`, and doesn't end the claim
    /// that was last seen, since its holder may not know yet.
    pub(super) fn see(&mut self, record: Option<&LeaseSpec>, now: Instant) {
        if let Some(record) = record
            && self
                .last_change
                .as_ref()
                .is_none_or(|(old, _)| old != record)
        {
            self.last_change = Some((record.clone(), now));
        }
    }

    /// Who other than `us` holds the Lease, and when that claim ends, which may be past.
    pub(super) fn rival(&self, us: &str, default_duration: Duration) -> Option<(&str, Instant)> {
        let (record, since) = self.last_change.as_ref()?;
        let rival = holder(record).filter(|holder| *holder != us)?;
        let seconds = record
            .lease_duration_seconds
            .and_then(|s| u64::try_from(s).ok());
        Some((
            rival,
            *since + seconds.map_or(default_duration, Duration::from_secs),
        ))
    }
}

pub(crate) fn holder(record: &LeaseSpec) -> Option<&str> {
    record
        .holder_identity
        .as_deref()
        .filter(|holder| !holder.is_empty())
}

/// For an onlooker: how many seconds ago the record was renewed, if that is suspiciously long. It
/// allows for a clock that differs by one lease duration.
pub(crate) fn overdue(record: &LeaseSpec, now: Timestamp) -> Option<i64> {
    let age = now.duration_since(record.renew_time.as_ref()?.0).as_secs();
    (age > i64::from(record.lease_duration_seconds.unwrap_or(15)) * 2).then_some(age)
}

/// The record that takes or renews the Lease. `old` is `None` if there is no Lease.
pub(super) fn claimed(
    old: Option<&LeaseSpec>,
    us: &str,
    duration: Duration,
    now: Timestamp,
) -> LeaseSpec {
    let mut record = old.cloned().unwrap_or_default();
    if holder(&record) != Some(us) {
        let transitions = old.map(|old| old.lease_transitions.unwrap_or(0).saturating_add(1));
        record.lease_transitions = Some(transitions.unwrap_or(0));
        record.holder_identity = Some(us.into());
        record.acquire_time = Some(MicroTime(now));
    }
    // Rounded up, because rivals must never wait for less than we count on.
    let seconds = duration.as_nanos().div_ceil(1_000_000_000);
    record.lease_duration_seconds = Some(i32::try_from(seconds).unwrap_or(i32::MAX));
    record.renew_time = Some(MicroTime(now));
    record
}

/// The record that frees the Lease, in the form that Go's elector uses.
pub(super) fn released(old: &LeaseSpec, now: Timestamp) -> LeaseSpec {
    LeaseSpec {
        holder_identity: Some(String::new()),
        lease_duration_seconds: Some(1),
        acquire_time: Some(MicroTime(now)),
        renew_time: Some(MicroTime(now)),
        ..old.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn a_claim_runs_for_its_own_duration_from_when_we_saw_it_change() {
        let start = Instant::now();
        let mut observer = Observer::default();
        let ends = |observer: &Observer| Some(observer.rival("us", 15 * SECOND)?.1 - start);

        let ancient = claimed(None, "them", 6 * SECOND, at(0));
        observer.see(Some(&ancient), start);
        observer.see(Some(&ancient), start + 4 * SECOND);
        assert_eq!(ends(&observer), Some(6 * SECOND));

        let renewed = claimed(Some(&ancient), "them", 6 * SECOND, at(1));
        observer.see(Some(&renewed), start + 5 * SECOND);
        assert_eq!(ends(&observer), Some(11 * SECOND));

        observer.see(None, start + 6 * SECOND);
        assert_eq!(ends(&observer), Some(11 * SECOND), "deleting frees nothing");

        observer.see(Some(&released(&renewed, at(2))), start + 7 * SECOND);
        assert_eq!(ends(&observer), None);
    }

    #[test]
    fn only_a_new_holder_counts_as_a_transition() {
        let first = claimed(None, "them", SECOND, at(1));
        assert_eq!(first.lease_transitions, Some(0));

        let taken = claimed(Some(&first), "us", SECOND * 3 / 2, at(2));
        let renewed = claimed(Some(&taken), "us", SECOND * 3 / 2, at(3));
        assert_eq!(renewed.lease_transitions, Some(1));
        assert_eq!(renewed.lease_duration_seconds, Some(2));
        assert_eq!(renewed.acquire_time, Some(MicroTime(at(2))));
        assert_eq!(renewed.renew_time, Some(MicroTime(at(3))));
    }
}
