//! Spin locks. None that a core can wait for is held across unbounded work, and EL2 takes no
//! interrupt, so every wait ends. The crate's own documentation gives the [order](crate#lock-order)
//! in which they nest.

use core::sync::atomic::{AtomicBool, Ordering};

use spin::mutex::{SpinMutex, SpinMutexGuard, TicketMutex, TicketMutexGuard};

/// A fair lock, so that a wait for it is bounded.
pub type Lock<T> = TicketMutex<T, Yield>;
/// A [`Lock`] that is held.
pub type LockGuard<'a, T> = TicketMutexGuard<'a, T, Yield>;

static EMULATED: AtomicBool = AtomicBool::new(false);

/// Says that the cores are an emulator's threads, which its host may not be running.
pub fn assume_emulator() {
    EMULATED.store(true, Ordering::Relaxed);
}

/// A lock that a domain's cores can keep contended. It is as fair as a [`Lock`], except under an
/// emulator, where a queue would crawl from one sleeping thread to the next.
pub struct BusyLock<T> {
    queue: Lock<()>,
    value: SpinMutex<T, Yield>,
}

impl<T> BusyLock<T> {
    /// An open one.
    pub const fn new(value: T) -> Self {
        Self {
            queue: Lock::new(()),
            value: SpinMutex::new(value),
        }
    }

    /// Waits for it. With nobody in the queue, it is simply taken.
    #[inline(always)]
    pub fn lock(&self) -> SpinMutexGuard<'_, T, Yield> {
        let taken = if self.queue.is_locked() {
            None
        } else {
            self.value.try_lock()
        };
        taken.unwrap_or_else(|| self.wait())
    }

    #[cold]
    fn wait(&self) -> SpinMutexGuard<'_, T, Yield> {
        let _turn = (!EMULATED.load(Ordering::Relaxed)).then(|| self.queue.lock());
        self.value.lock()
    }
}

/// Waits with `YIELD`, on which an emulator that runs cores in turn moves on to the next.
pub struct Yield;

impl spin::RelaxStrategy for Yield {
    fn relax() {
        #[cfg(target_os = "none")]
        {
            use core::sync::atomic::AtomicU32;

            use crate::arch::Cpu;
            use crate::platform::Processor;

            /// After this many turns, the holder is probably a thread that is not running.
            const LONG_WAIT: u32 = 256;
            static TURNS: AtomicU32 = AtomicU32::new(1);

            Cpu::relax();
            if EMULATED.load(Ordering::Relaxed)
                && (TURNS.fetch_add(1, Ordering::Relaxed)).is_multiple_of(LONG_WAIT)
            {
                Cpu::let_others_run();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newcomer_cannot_overtake_one_that_waits() {
        let order = BusyLock::new(Vec::new());
        std::thread::scope(|scope| {
            let held = order.lock();
            scope.spawn(|| order.lock().push("waiter"));
            while !order.queue.is_locked() {
                std::thread::yield_now();
            }
            drop(held);
            order.lock().push("newcomer");
        });
        assert_eq!(*order.lock(), ["waiter", "newcomer"]);
    }
}
