//! A limit on how often something may happen.

use std::time::{Duration, Instant};

/// Allows a burst, and then one in each `spacing`.
#[derive(Clone, Debug)]
pub struct RateLimiter {
    burst: u32,
    spacing: Duration,
    /// When the whole burst is available again.
    rested: Option<Instant>,
}

impl RateLimiter {
    pub const fn new(burst: u32, spacing: Duration) -> Self {
        Self {
            burst,
            spacing,
            rested: None,
        }
    }

    /// Takes one, if there is one left.
    pub fn spend(&mut self, now: Instant) -> bool {
        let rested = self.rested.map_or(now, |rested| rested.max(now)) + self.spacing;
        let allowed = rested <= now + self.spacing * self.burst;
        if allowed {
            self.rested = Some(rested);
        }
        allowed
    }

    /// Gives back `count`, up to the burst.
    pub fn refund(&mut self, count: u32) {
        self.rested = self
            .rested
            .and_then(|rested| rested.checked_sub(self.spacing * count));
    }
}
