//! How often one Node's own changes may cause a call to a cloud.
//!
//! A kubelet can change its Node many times a second, and an account's quota is shared by all.

use std::time::Duration;

use tokio::time::Instant;

/// So many changes in a row are followed at once...
const BURST: u32 = 5;
/// ...and after that, one in this time.
const PERIOD: Duration = Duration::from_secs(30);

/// One Node's share.
#[derive(Default)]
pub(crate) struct Allowance {
    /// When it is whole again.
    whole_at: Option<Instant>,
}

impl Allowance {
    /// Spends one call, or says when there is one to spend.
    pub(crate) fn spend(&mut self, now: Instant) -> Result<(), Instant> {
        let whole_at = self.whole_at.map_or(now, |at| at.max(now));
        let wait = (whole_at - now).saturating_sub(PERIOD * (BURST - 1));
        if !wait.is_zero() {
            return Err(now + wait);
        }
        self.whole_at = Some(whole_at + PERIOD);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_followed_by_one_call_in_each_period() {
        let (mut allowance, start) = (Allowance::default(), Instant::now());
        let tenths = (0..=600).map(|tenth| start + Duration::from_millis(100) * tenth);
        assert_eq!(
            tenths.filter(|now| allowance.spend(*now).is_ok()).count(),
            7
        );
        assert_eq!(allowance.spend(start + PERIOD * 2), Err(start + PERIOD * 3));
    }
}
