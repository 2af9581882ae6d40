//! The counter, and the two timers that each core has at EL1.

use core::time::Duration;

use aarch64_cpu::asm::barrier;
use aarch64_cpu::registers::{
    CNTFRQ_EL0, CNTP_CTL_EL0, CNTP_CVAL_EL0, CNTPCT_EL0, CNTV_CTL_EL0, CNTV_CVAL_EL0, CNTVCT_EL0,
    Readable, Writeable,
};

/// How many counts `duration` lasts.
pub fn counts(duration: Duration) -> u64 {
    (duration.as_nanos() * u128::from(CNTFRQ_EL0.get()) / 1_000_000_000) as u64
}

/// One of the calling core's timers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timer {
    /// Compares with the virtual counter.
    Virtual,
    /// Compares with the physical counter.
    Physical,
}

impl Timer {
    /// Its level-triggered interrupt, as the Server Base System Architecture numbers it.
    pub const fn intid(self) -> u32 {
        match self {
            Self::Virtual => 27,
            Self::Physical => 30,
        }
    }

    /// Its counter.
    pub fn now(self) -> u64 {
        // Without this the core may read the counter early, ahead of the code that is being timed.
        barrier::isb(barrier::SY);
        match self {
            Self::Virtual => CNTVCT_EL0.get(),
            Self::Physical => CNTPCT_EL0.get(),
        }
    }

    /// Holds the interrupt raised from the time when the counter reaches `due`.
    pub fn fire_at(self, due: u64) {
        match self {
            Self::Virtual => {
                CNTV_CVAL_EL0.set(due);
                CNTV_CTL_EL0.write(CNTV_CTL_EL0::ENABLE::SET);
            }
            Self::Physical => {
                CNTP_CVAL_EL0.set(due);
                CNTP_CTL_EL0.write(CNTP_CTL_EL0::ENABLE::SET);
            }
        }
        // The timer has to be running before the caller waits for it.
        barrier::isb(barrier::SY);
    }

    /// Like [`Timer::fire_at`], `delay` from now. Returns the count at which it is due.
    pub fn fire_after(self, delay: Duration) -> u64 {
        let due = self.now() + counts(delay);
        self.fire_at(due);
        due
    }

    /// Stops the timer and lowers its interrupt.
    pub fn stop(self) {
        match self {
            Self::Virtual => CNTV_CTL_EL0.set(0),
            Self::Physical => CNTP_CTL_EL0.set(0),
        }
        // The line has to fall before the caller ends the interrupt, or it would be pending again.
        barrier::isb(barrier::SY);
    }
}
