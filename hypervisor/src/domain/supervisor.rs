//! A domain's watchdog, and its record of failures, from which follows when it may restart.
//!
//! The watchdog is only a deadline, which the domain's own cores move and the service core reads. So
//! feeding it takes no lock, and watching it never interrupts the domain. Times are in milliseconds.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use bartizan_abi::image::Supervision;

use crate::ids::VcpuId;
use crate::lock::Lock;

/// One domain's. All but the watchdog changes only under the scaler's lock, or in a reset.
#[derive(Default)]
pub struct Supervisor {
    deadline: AtomicU64,
    started: AtomicU64,
    /// How many boots in a row have failed.
    streak: AtomicU32,
    /// The back-off ends then.
    not_before: AtomicU64,
    /// The virtual core whose failure has yet to be recorded, and the cause.
    pub failed: Lock<Option<(VcpuId, u8)>>,
    /// The address of its last fault.
    pub fault_address: AtomicU64,
    /// Its driver has tried to stop the watchdog, or to give it longer.
    pub wants_longer: AtomicBool,
}

impl Supervisor {
    /// Arms the watchdog for a boot.
    pub fn start(&self, settings: &Supervision, now: u64) {
        self.started.store(now, Relaxed);
        self.wants_longer.store(false, Relaxed);
        self.deadline
            .store(now + u64::from(settings.boot_ms), Relaxed);
    }

    /// Feeds the watchdog, and returns its period. `None` if there is no watchdog.
    pub fn feed(&self, settings: &Supervision, now: u64) -> Option<u64> {
        let period = u64::from(settings.watchdog_ms);
        self.deadline.store(now + period, Relaxed);
        (period != 0).then_some(period)
    }

    /// How long the watchdog has left, unless it has expired.
    pub fn time_left(&self, now: u64) -> Option<u64> {
        self.deadline.load(Relaxed).checked_sub(now)
    }

    /// Ends the row of failures, if the boot that is over has lasted.
    pub fn end_boot(&self, settings: &Supervision, now: u64) {
        if now >= self.started.load(Relaxed) + u64::from(settings.stable_ms) {
            self.forgive();
        }
    }

    /// Counts a failure, and says whether the domain has a restart left. If so, that is put off.
    pub fn fail(&self, settings: &Supervision, now: u64) -> bool {
        let earlier = self.streak();
        self.streak.store(earlier.saturating_add(1), Relaxed);
        let restarts = earlier < settings.max_restarts;
        let delay = if restarts { settings.delay(earlier) } else { 0 };
        self.not_before.store(now + delay, Relaxed);
        restarts
    }

    /// Ends the back-off and the row of failures.
    pub fn forgive(&self) {
        self.streak.store(0, Relaxed);
        self.not_before.store(0, Relaxed);
    }

    /// How many boots in a row have failed.
    pub fn streak(&self) -> u32 {
        self.streak.load(Relaxed)
    }

    /// When it may boot.
    pub fn not_before(&self) -> u64 {
        self.not_before.load(Relaxed)
    }
}
