//! Scheduled monitors, which own no core and borrow others a time slice at a time.
//!
//! No other domain can interrupt a slice. Between slices a monitor's wake-up is armed on the core
//! that ran it last. That core's timer keeps its deadline, and its doorbell kicks that core, which
//! then has the scaler find it the next one.

use bartizan_abi::image::MAX_MONITORS;
use bartizan_abi::machine::VIRTUAL_TIMER_INTID;
use bartizan_domain_scaler::{NotScheduled, Wake};
use heapless::Vec;

use crate::access::may;
use crate::domain::Domain;
use crate::domain::cores::Cores;
use crate::ids::{CoreId, CoreSet};
use crate::platform::gic::{Controller, Priority};
use crate::platform::{Clock, NEVER, Platform};
use crate::policy::{Caller, Policy};
use crate::vgic::{Intid, MAINTENANCE};

const MONITOR_TIMER: Intid = Intid(VIRTUAL_TIMER_INTID as u8);
/// Microseconds that are added to the base's share of a core, or short slices would leave it nothing
/// but the hand-overs.
const GRACE: u64 = 100;

/// One core's part in running scheduled monitors.
pub struct ScheduledMonitors<P: Platform> {
    core: CoreId,
    /// The monitor that it is running has it to itself.
    pub masks_irqs: bool,
    /// When the monitor that is leaving wants to run again, or 0 for at once.
    pub wake_at: u64,
    wakeups: Vec<Wakeup<P>, MAX_MONITORS>,
}

struct Wakeup<P: Platform> {
    monitor: &'static Domain<P>,
    at: u64,
    /// It asked to sleep, so its doorbell wakes it. Otherwise a ring waits for its next request.
    is_asleep: bool,
}

impl<P: Platform> ScheduledMonitors<P> {
    pub fn new(core: CoreId) -> Self {
        Self {
            core,
            masks_irqs: false,
            wake_at: 0,
            wakeups: Vec::new(),
        }
    }

    /// When the first wake-up is due.
    pub fn next_due(&self) -> u64 {
        self.wakeups
            .iter()
            .fold(NEVER, |due, wakeup| due.min(wakeup.at))
    }

    pub fn has_wakeups(&self) -> bool {
        !self.wakeups.is_empty()
    }

    /// Keeps all that another domain can set off from this core: its devices' interrupts, kicks and
    /// the monitor's doorbell. They wait for the end of the slice.
    pub fn mask_guest_irqs(&mut self, monitor: &Domain<P>) {
        self.masks_irqs = true;
        monitor.signals.hold();
        P::GIC.set_priority(self.core, MONITOR_TIMER, Priority::Own);
        // That timer may need it, if the last slice ended in its handler.
        P::GIC.set_priority(self.core, MAINTENANCE, Priority::Own);
        P::GIC.set_priority_mask(Priority::Own);
    }

    /// Undoes that, and sees to the next slice of a monitor that has left this core.
    #[inline(always)]
    pub fn end_slice(&mut self, monitor: Caller<P>, locked: &mut Cores) {
        let signals = &monitor.domain.signals;
        if core::mem::take(&mut self.masks_irqs) {
            P::GIC.set_priority(self.core, MONITOR_TIMER, Priority::Guest);
            P::GIC.set_priority(self.core, MAINTENANCE, Priority::Request);
            P::GIC.set_priority_mask(Priority::Guest);
            signals.release();
        }
        let at = core::mem::take(&mut self.wake_at);
        if at == 0 {
            // This core is between work items, so it has none to be evicted from.
            self.schedule(monitor, locked, P::Cpu::ticks());
        } else {
            self.arm_wakeup(monitor.domain, at, true);
            signals.listen(P::GIC, self.core, true);
        }
    }

    pub fn arm_wakeup(&mut self, monitor: &'static Domain<P>, at: u64, is_asleep: bool) {
        // There is room for every monitor.
        let _ = self.wakeups.push(Wakeup {
            monitor,
            at,
            is_asleep,
        });
    }

    /// Finds a core for each monitor whose time has come or whose doorbell has rung. True if this
    /// core has to give up its work for one.
    #[inline(always)]
    pub fn wake_due(&mut self, policy: &Policy<P>, now: u64) -> bool {
        let is_due = |w: &Wakeup<P>| w.at <= now || w.is_asleep && w.monitor.signals.are_waiting();
        let mut must_leave = false;
        while let Some(index) = self.wakeups.iter().position(is_due) {
            let wakeup = self.wakeups.swap_remove(index);
            if wakeup.is_asleep {
                wakeup.monitor.signals.listen(P::GIC, self.core, false);
                wakeup.monitor.signals.clear();
            }
            let monitor = policy.caller(wakeup.monitor);
            must_leave |= self.schedule(monitor, &mut monitor.domain.scaler.lock(), now);
        }
        must_leave
    }

    /// Asks the scaler for a core, or arms a wake-up to ask again. True as for [`Self::wake_due`].
    fn schedule(&mut self, monitor: Caller<P>, locked: &mut Cores, now: u64) -> bool {
        let may_borrow = |base| monitor.may_do(may::Borrow, base);
        let grace = P::Cpu::ticks_in(GRACE);
        match locked.schedule(monitor.domain.id, now.saturating_sub(grace), may_borrow) {
            Ok(core) if core == self.core => return locked.must_leave(core),
            Ok(core) => monitor.domain.scaler.wake(Wake(CoreSet::only(core))),
            Err(NotScheduled::Later) => {
                self.arm_wakeup(monitor.domain, now + P::Cpu::ticks_per_millisecond(), false);
            }
            Err(NotScheduled::Needless) => {}
        }
        false
    }
}
