//! A physical interrupt that is for the hypervisor itself: a kick, the timer, or one of the service's devices.
//! Handling any of them is short, and runs no guest's work.

use super::Core;
use super::service::Service;
use crate::platform::gic::{Controller, EL2_TIMER, SPURIOUS};
use crate::platform::{Clock, NEVER, Platform, Processor};
use crate::vgic::{Change, Gic, Intid, KICK};

/// Microseconds between two nudges of a GIC that [needs them](Controller::misses_linked_ends).
const NUDGE: u64 = 10_000;

impl<P: Platform> Core<P> {
    /// Handles an acknowledged interrupt.
    pub fn interrupt(&mut self, acknowledged: u32) {
        let number = P::Gic::number(acknowledged);
        if number >= SPURIOUS {
            return;
        }
        P::GIC.drop_priority(acknowledged);
        match Intid::new(number) {
            Some(KICK) => {
                // A kick sent from now on is a new one. The barrier keeps the flags from being read
                // before that, or a flag could be raised unseen and its kick be merged with this one.
                P::GIC.deactivate(acknowledged);
                P::Cpu::complete_writes();
                return self.kicked();
            }
            Some(EL2_TIMER) => self.timer_fired(),
            Some(intid) if self.service.as_mut().is_some_and(|s| s.interrupt(intid)) => {
                self.arm_timer()
            }
            // A domain's interrupts are disabled before it leaves. Should a GIC deliver one late, it
            // is sent round again.
            Some(intid) if intid.bank() != 0 => {
                P::GIC.change(self.id, intid.bank(), intid.bit(), Change::Pend)
            }
            _ => {}
        }
        P::GIC.deactivate(acknowledged);
    }

    /// A kick does not say why it was sent, so this looks at every reason.
    fn kicked(&mut self) {
        let hv = self.hv;
        hv.unanswered.take(self.id);
        hv.policy.stale.take(self.id);
        if hv.scaler.take_wake(self.id) && self.domain.is_some() {
            let scaler = hv.scaler.lock();
            self.evicted |= scaler.must_leave(self.id);
            if !self.evicted {
                self.update_slice(&scaler);
            }
        }
        hv.samples.take_if_wanted::<P>(self.id, self.loaded);
        let has_wakeups = self.monitors.has_wakeups();
        if has_wakeups {
            self.wake_due_monitors(P::Cpu::ticks());
        }
        if self.service.as_mut().is_some_and(Service::kicked) || has_wakeups {
            self.arm_timer();
        }
    }

    fn timer_fired(&mut self) {
        let now = P::Cpu::ticks();
        if self.deadlines.slice_end <= now {
            self.evicted = true;
            self.deadlines.slice_end = NEVER;
        }
        // All else waits for the end of a monitor's slice.
        if self.monitors.masks_irqs {
            return self.arm_timer();
        }
        if self.monitors.has_wakeups() {
            self.wake_due_monitors(now);
        }
        if let Some(domain) = self.domain.filter(|_| self.deadlines.throttle_end <= now) {
            self.end_throttle(domain);
        }
        if self.deadlines.nudge <= now {
            self.deadlines.nudge = now + P::Cpu::ticks_in(NUDGE);
        }
        if let Some(service) = self.service.as_mut().filter(|s| s.next_due() <= now) {
            service.run_due_tasks();
        }
        self.arm_timer();
    }

    #[inline(never)]
    fn wake_due_monitors(&mut self, now: u64) {
        self.evicted |= self.monitors.wake_due(&self.hv.policy, now);
    }
}
