//! Bounded waits for what Linux sets up in the background and gives no simple event for.
//!
//! They serve boot, shutdown and rare races only. Whatever runs for long sleeps in the kernel.

use std::thread::sleep;
use std::time::{Duration, Instant};

const STEP: Duration = Duration::from_millis(10);

/// Tries `attempt` until it gives a value, or `limit` has passed.
pub fn within<T>(limit: Duration, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let started = Instant::now();
    loop {
        let outcome = attempt();
        if outcome.is_some() || started.elapsed() >= limit {
            return outcome;
        }
        sleep(STEP);
    }
}
