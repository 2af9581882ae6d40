//! Scheduled monitors, which own no core and visit others a slice at a time.
//!
//! Between visits a monitor is minded by the core that ran it last. That core's timer keeps its
//! deadline, and its doorbell kicks that core, which then has the scaler find it the next one.

use bartizan_abi::image::MAX_MONITORS;
use bartizan_abi::machine::VIRTUAL_TIMER_INTID;
use bartizan_domain_scaler::{NoVisit, Wake};
use heapless::Vec;

use super::Board;
use super::core_loop::Core;
use super::domain::Domain;
use super::runner::{Flow, Leave, Runner};
use crate::access::may;
use crate::arch::cpu;
use crate::cores::Cores;
use crate::drivers::{Controller, Rank};
use crate::ids::CoreSet;
use crate::vgic::Intid;

const MONITOR_TIMER: Intid = Intid(VIRTUAL_TIMER_INTID as u8);
/// Microseconds that are added to the base's share of a core, or short visits would leave it nothing
/// but the hand-overs.
const GRACE: u64 = 100;

/// One core's part in visits.
#[derive(Default)]
pub struct Visits {
    /// The monitor that it is running has it to itself.
    pub is_shielded: bool,
    /// When the monitor that is leaving wants to run again.
    wake_at: u64,
    minded: Vec<Minded, MAX_MONITORS>,
}

struct Minded {
    monitor: &'static Domain,
    until: u64,
    /// It asked to sleep, so its doorbell wakes it. Otherwise a ring waits for its next request.
    is_asleep: bool,
}

impl Visits {
    /// When a minded monitor next wants a core.
    pub fn next_due(&self) -> u64 {
        (self.minded.iter()).fold(cpu::NEVER, |due, minded| due.min(minded.until))
    }

    pub fn minds_any(&self) -> bool {
        !self.minded.is_empty()
    }
}

impl<B: Board> Core<B> {
    /// Keeps all that another domain can set off from this core: its devices' interrupts, kicks and
    /// the monitor's doorbell. They wait for the end of the slice.
    pub fn shield(&mut self, monitor: &Domain) {
        self.visits.is_shielded = true;
        monitor.signals.hold();
        B::GIC.set_rank(self.id, MONITOR_TIMER, Rank::Own);
        B::GIC.admit(Rank::Own);
    }

    /// Ends a visit, and minds the monitor from now on.
    pub fn see_off(&mut self, monitor: &'static Domain, scaler: &mut Cores) {
        if core::mem::take(&mut self.visits.is_shielded) {
            B::GIC.set_rank(self.id, MONITOR_TIMER, Rank::Guest);
            B::GIC.admit(Rank::Guest);
            monitor.signals.release();
        }
        let until = core::mem::take(&mut self.visits.wake_at);
        if until == 0 {
            self.summon(monitor, scaler, cpu::ticks());
        } else {
            self.mind(monitor, until, true);
            monitor.signals.listen(B::GIC, self.id, true);
        }
    }

    pub fn mind(&mut self, monitor: &'static Domain, until: u64, is_asleep: bool) {
        // There is room for every monitor.
        let _ = self.visits.minded.push(Minded {
            monitor,
            until,
            is_asleep,
        });
    }

    /// Finds a core for each minded monitor whose time has come or whose doorbell has rung.
    #[inline(never)]
    pub fn rouse(&mut self, now: u64) {
        let is_due = |m: &Minded| m.until <= now || m.is_asleep && m.monitor.signals.are_waiting();
        while let Some(index) = self.visits.minded.iter().position(is_due) {
            let Minded {
                monitor, is_asleep, ..
            } = self.visits.minded.swap_remove(index);
            if is_asleep {
                monitor.signals.listen(B::GIC, self.id, false);
                monitor.signals.clear();
            }
            self.summon(monitor, &mut self.kernel.scaler.lock(), now);
        }
    }

    fn summon(&mut self, monitor: &'static Domain, scaler: &mut Cores, now: u64) {
        let kernel = self.kernel;
        let may_borrow = |base| kernel.check(B::GIC, monitor, may::Borrow, base);
        let grace = cpu::ticks_in(GRACE);
        match scaler.summon(monitor.id, now.saturating_sub(grace), may_borrow) {
            Ok(core) if core == self.id => self.evicted |= scaler.must_leave(core),
            Ok(core) => kernel.wake(B::GIC, Wake(CoreSet::only(core))),
            Err(NoVisit::Later) => self.mind(monitor, now + cpu::ticks_per_millisecond(), false),
            Err(NoVisit::Needless) => {}
        }
    }
}

impl<B: Board> Runner<'_, B> {
    /// [`SLEEP`](bartizan_abi::call::SLEEP).
    pub fn sleep(&mut self, until: u64) -> Flow {
        if self.domain.signals.clear() {
            return Ok(());
        }
        self.core.visits.wake_at = until;
        Err(Leave::Evicted)
    }
}
