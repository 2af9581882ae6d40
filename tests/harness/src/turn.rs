//! Shares the host's cores between the tests' machines.

use std::sync::{Condvar, Mutex};

/// The right to run one QEMU.
pub struct Turn {
    halves: usize,
}

/// Turns are given in the order in which they were asked for, so small ones starve no large one.
struct Queue {
    asked: usize,
    given: usize,
    /// How many halves of a host core are taken.
    halves: usize,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue {
    asked: 0,
    given: 0,
    halves: 0,
});
static CHANGED: Condvar = Condvar::new();

impl Turn {
    /// Waits until one of the host's cores is free, or one of `$BARTIZAN_TEST_MACHINES`. A QEMU
    /// keeps about one busy, and a starved monitor looks like a silent one.
    pub fn wait() -> Self {
        Self::take(2)
    }

    /// Waits for half of one, which is what a QEMU with [`INTERLEAVED`](crate::INTERLEAVED) needs.
    pub fn wait_interleaved() -> Self {
        Self::take(1)
    }

    fn take(halves: usize) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let limit = std::env::var("BARTIZAN_TEST_MACHINES").map_or(cores, |limit| {
            limit.parse().expect("BARTIZAN_TEST_MACHINES is a number")
        });
        let mut queue = QUEUE.lock().unwrap();
        let place = queue.asked;
        queue.asked += 1;
        let must_wait =
            |queue: &mut Queue| queue.given != place || queue.halves + halves > 2 * limit.max(1);
        let mut queue = CHANGED.wait_while(queue, must_wait).unwrap();
        queue.given += 1;
        queue.halves += halves;
        CHANGED.notify_all();
        Self { halves }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        QUEUE.lock().unwrap().halves -= self.halves;
        CHANGED.notify_all();
    }
}
