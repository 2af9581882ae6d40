//! Bounding how much of a core other domains can take by ringing it. After a short burst, signals get
//! one part in `share` of its time, and none waits longer than 2 ms. A real-time domain has turns instead.

/// What one round of them is taken to cost at least, for the exit, in microseconds.
const LEAST_COST: u64 = 4;
/// How far they may run ahead of their share, so that a short burst is not delayed.
const BURST: u64 = 1000;
/// A round that took very long, as under a busy emulator, earns no longer a rest than this.
const LONGEST_REST: u64 = 2000;

/// One core's account. Times are in ticks.
pub struct RateLimiter {
    microsecond: u64,
    /// When the time that signals have had will have been their share.
    repaid: u64,
}

impl RateLimiter {
    /// For a counter with so many ticks in a second.
    pub fn new(frequency: u64) -> Self {
        Self {
            microsecond: frequency.div_ceil(1_000_000),
            repaid: 0,
        }
    }

    /// Accounts for a round of signals. Returns when the next may start, unless that is at once.
    pub fn charge(&mut self, share: u32, start: u64, end: u64) -> Option<u64> {
        let [least, burst, longest] =
            [LEAST_COST, BURST, LONGEST_REST].map(|us| us * self.microsecond);
        let cost = end.saturating_sub(start) + least;
        self.repaid = (self.repaid.max(start) + u64::from(share) * cost).min(end + longest);
        (self.repaid > end + burst).then_some(self.repaid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gets_its_share_and_no_more() {
        for cost in [1, 20, 200] {
            let mut limiter = RateLimiter::new(1_000_000);
            let mut now = 0;
            let mut spent = 0;
            while now < 1_000_000 {
                now = limiter.charge(8, now, now + cost).unwrap_or(now + cost);
                spent += cost + LEAST_COST;
            }
            assert!((120_000..130_000).contains(&spent), "{spent}");
        }
    }

    #[test]
    fn a_burst_is_not_delayed_and_no_rest_is_long() {
        let mut limiter = RateLimiter::new(1_000_000);
        assert!((0..20).all(|now| limiter.charge(8, now, now + 1).is_none()));
        assert_eq!(limiter.charge(8, 20, 50_000), Some(50_000 + LONGEST_REST));
    }
}
