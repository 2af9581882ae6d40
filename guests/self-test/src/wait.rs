//! Waits that end.

use core::time::Duration;

use bartizan_guest::timer::{self, Timer};

/// Long enough for an emulator on a busy host.
pub const TIMEOUT: Duration = Duration::from_secs(30);

/// A time on the counter.
#[derive(Clone, Copy)]
pub struct Deadline(u64);

impl Deadline {
    pub fn after(delay: Duration) -> Self {
        Self(Timer::Virtual.now() + timer::counts(delay))
    }

    pub fn has_passed(self) -> bool {
        Timer::Virtual.now() >= self.0
    }
}

/// Polls until `done` holds. False if that takes longer than `timeout`.
pub fn within(timeout: Duration, mut done: impl FnMut() -> bool) -> bool {
    let deadline = Deadline::after(timeout);
    loop {
        let is_late = deadline.has_passed();
        if done() {
            return true;
        }
        if is_late {
            return false;
        }
        core::hint::spin_loop();
    }
}

pub fn delay(time: Duration) {
    within(time, || false);
}
