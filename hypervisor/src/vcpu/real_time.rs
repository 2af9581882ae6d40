//! A real-time domain's signals, which it takes one to an exit.
//!
//! Its neighbours may kick it only when its [turn](crate::domain::Domain::offer_signals) has come, and
//! the service core sees to the signals that have to wait. So no timer of the hypervisor's runs on its
//! core, and the guest's own instructions follow each signal.

use super::{Vcpu, signals};
use crate::platform::{Platform, Processor};

impl<P: Platform> Vcpu<'_, P> {
    /// Takes one of the signals that wait, unless the guest has an interrupt that does.
    #[inline(always)]
    pub(super) fn take_one_signal(&mut self) {
        let domain = self.domain;
        if !P::Cpu::is_interrupted()
            && let Some(signal) = domain.signals.take_next(&mut self.last_signal)
        {
            signals::handle(self.core.hv, domain, self.lists, signal);
        }
        domain.end_turn();
    }
}
