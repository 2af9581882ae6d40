//! A real-time domain's signals, which come one to an exit, with a rest after each.
//!
//! From a signal's arrival until a rest has passed with no other, they are held back, and so send no
//! kick. Each round is therefore followed by the guest's own instructions. An interrupt waits for at
//! most one round, however its neighbours time theirs.

use super::{Vcpu, signals};
use crate::platform::{Clock, Platform, Processor};

impl<P: Platform> Vcpu<'_, P> {
    /// Follows each of the hypervisor's own interrupts.
    #[inline(always)]
    pub(super) fn round(&mut self) {
        let domain = self.domain;
        if self.core.is_resting() || domain.signals.are_idle() {
            return;
        }
        let start = P::Cpu::ticks();
        if P::Cpu::is_interrupted() {
            domain.signals.hold();
        } else if let Some(signal) = domain.signals.take_next(&mut self.last_signal) {
            signals::handle(self.core.hv, domain, self.lists, signal);
        } else if !self.lists.any_pending(P::GIC) && domain.signals.try_release() {
            // A kick may come at once, which is why no interrupt may be waiting.
            return;
        }
        self.core.rest(domain, start);
    }
}
