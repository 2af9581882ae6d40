//! When a real-time domain may next be kicked for a signal. That is how its neighbours get no more than
//! their share of its core, and it costs that core nothing to hold them back.

use core::sync::atomic::Ordering::Relaxed;

use super::Domain;
use crate::platform::{Clock, Platform};
use crate::vgic::{Gic, TURN};

/// The microseconds that one signal is taken to cost, with its exit. It takes under 500 instructions.
const COST: u64 = 8;

/// The ticks from one turn to the next, for a domain whose signals get one part in `share`.
pub(super) fn gap<P: Platform>(share: u32) -> u64 {
    P::Cpu::ticks_in(COST * u64::from(share))
}

impl<P: Platform> Domain<P> {
    /// Gets a turn for signals that have none coming.
    #[inline(always)]
    pub(super) fn ask_for_turn(&self) {
        if self.offer_signals().is_some() {
            self.service.wake_pacer();
        }
    }

    /// Kicks it if its turn has come, or else returns the tick at which that comes.
    #[inline(never)]
    pub fn offer_signals(&self) -> Option<u64> {
        // A core that comes to run it asks again.
        let core = self.signals.listener()?;
        let now = P::Cpu::ticks();
        let turn = self.next_turn.load(Relaxed);
        let later = now.wrapping_add(self.turn_gap);
        if now < turn
            || self
                .next_turn
                .compare_exchange(turn, later, Relaxed, Relaxed)
                .is_err()
        {
            return Some(self.next_turn.load(Relaxed));
        }
        P::GIC.send_sgi(core, TURN);
        None
    }

    /// Follows a turn, on the domain's own core.
    #[inline(always)]
    pub fn end_turn(&self) {
        self.next_turn
            .store(P::Cpu::ticks().wrapping_add(self.turn_gap), Relaxed);
        if self.signals.are_waiting() {
            self.service.wake_pacer();
        }
    }
}
