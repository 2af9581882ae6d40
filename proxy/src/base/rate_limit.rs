//! A limit on how often something may happen: the generic cell rate algorithm, which needs no
//! timer.

use std::time::{Duration, Instant};

/// Allows a burst, and then one in each `spacing`.
#[derive(Clone, Debug)]
pub struct RateLimiter {
    burst: u32,
    spacing: Duration,
    /// When the whole burst is available again.
    full_at: Option<Instant>,
}

impl RateLimiter {
    pub const fn new(burst: u32, spacing: Duration) -> Self {
        Self {
            burst,
            spacing,
            full_at: None,
        }
    }

    /// Takes one, if there is one left.
    pub fn try_acquire(&mut self, now: Instant) -> bool {
        let full_at = self.full_at.map_or(now, |full_at| full_at.max(now)) + self.spacing;
        let allowed = full_at <= now + self.spacing * self.burst;
        if allowed {
            self.full_at = Some(full_at);
        }
        allowed
    }

    /// Gives back `count`, up to the burst.
    pub fn refund(&mut self, count: u32) {
        self.full_at = self
            .full_at
            .and_then(|full_at| full_at.checked_sub(self.spacing * count));
    }
}
