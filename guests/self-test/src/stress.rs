//! Running one job on every core at once, for a while.
//!
//! No job makes the cores take turns, since an emulator may have fewer threads than there are cores.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use core::time::Duration;

use bartizan_guest::{cores, machine};

use crate::board;
use crate::wait::{Deadline, TIMEOUT, within};

/// Each core makes this many rounds, however late it starts.
const LEAST_ROUNDS: u64 = 16;

/// A total that any core can add to.
pub struct Count(AtomicU64);

impl Count {
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub fn add(&self, amount: u64) {
        if amount != 0 {
            self.0.fetch_add(amount, Relaxed);
        }
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// How long each job runs, unless the command line has `stress_ms=N`. On a board the three of them
/// outlast the Pi's watchdog, which shows that it is fed.
pub fn duration() -> Duration {
    let mut words = machine().arguments.split_whitespace();
    let chosen = words.find_map(|word| word.strip_prefix("stress_ms="));
    Duration::from_millis(match chosen {
        Some(number) => number.parse().expect("`stress_ms` takes a number"),
        None if board::is_real() => 7000,
        None => 100,
    })
}

/// Runs `job` on every core. False if one does not start or does not finish.
pub fn on_every_core(job: fn()) -> bool {
    let others = || 1..cores::count();
    let started = others()
        .filter(|&core| cores::start(core, job).is_ok())
        .count();
    job();
    within(TIMEOUT * 2, || others().all(cores::is_off)) && started == others().len()
}

/// Calls `round` with 1, 2, 3 and so on until the time is up, and returns the last number.
pub fn repeat(mut round: impl FnMut(u64)) -> u64 {
    let deadline = Deadline::after(duration());
    let mut rounds = 0;
    while rounds == 0 || !deadline.has_passed() {
        for _ in 0..LEAST_ROUNDS {
            rounds += 1;
            round(rounds);
        }
    }
    rounds
}
