//! A real-time domain's signals, which it takes one to an exit.
//!
//! Its neighbours may kick it only when its [turn](crate::domain::Domain::offer_signals) has come, and
//! the service core sees to the signals that have to wait. So no timer of the hypervisor's runs on its
//! core, and the guest's own instructions follow each signal.

use super::{Vcpu, signals};
use crate::platform::gic::Controller;
use crate::platform::{Platform, Processor};
use crate::sched::Flow;

/// A guest that leaves an interrupt pending for so many turns has masked it, and is in no hurry for it.
const MOST_PASSED: u32 = 3;

impl<P: Platform> Vcpu<'_, P> {
    /// Handles an acknowledged [`TURN`](crate::vgic::TURN). It takes one of the signals that wait,
    /// unless the guest has an interrupt that does.
    #[inline(never)]
    pub(super) fn take_turn(&mut self, acknowledged: u32) -> Flow {
        P::GIC.drop_priority(acknowledged);
        P::GIC.deactivate(acknowledged);
        // As for a kick: one that is sent from now on is a new one.
        P::Cpu::complete_writes();
        let domain = self.domain;
        let is_wanted = P::Cpu::is_interrupted()
            || self.turns_passed < MOST_PASSED && self.lists.any_pending(P::GIC);
        self.turns_passed = if is_wanted {
            self.turns_passed.saturating_add(1)
        } else {
            0
        };
        if !is_wanted && let Some(signal) = domain.signals.take_next(&mut self.last_signal) {
            signals::handle(self.core.hv, domain, self.lists, signal);
        }
        domain.end_turn();
        Ok(())
    }
}
