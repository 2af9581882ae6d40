//! What any core can ask of the service core, which owns the real console. No request waits for it.

use core::marker::PhantomData;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::ids::CoreId;
use crate::platform::{NEVER, Platform};
use crate::vgic::Gic;

/// The service core, as the others see it.
pub struct ServiceCore<P> {
    /// Which core it is.
    pub id: CoreId,
    /// It will look at the transmit queues again without being told.
    console_awake: AtomicBool,
    /// It has been asked to look at the real-time domains' signals.
    pacer_awake: AtomicBool,
    /// The run is over.
    ending: AtomicBool,
    /// The run ends at this time, in milliseconds, unless it is `NEVER`.
    deadline: AtomicU64,
    platform: PhantomData<fn() -> P>,
}

impl<P: Platform> ServiceCore<P> {
    /// With no request waiting.
    pub fn new(id: CoreId) -> Self {
        Self {
            id,
            console_awake: AtomicBool::new(false),
            pacer_awake: AtomicBool::new(false),
            ending: AtomicBool::new(false),
            deadline: AtomicU64::new(NEVER),
            platform: PhantomData,
        }
    }

    /// Says that a transmit queue has something in it.
    pub fn wake_console(&self) {
        if !self.console_awake.swap(true, Ordering::AcqRel) {
            P::GIC.kick(self.id);
        }
    }

    /// Whether that has been said since the console last went idle.
    pub fn is_console_awake(&self) -> bool {
        self.console_awake.load(Ordering::Acquire)
    }

    /// Has the next writer kick again. The caller then looks at the queues once more: this is a swap
    /// so that it sees the output of every writer that still found the console awake.
    pub fn let_console_sleep(&self) {
        self.console_awake.swap(false, Ordering::AcqRel);
    }

    /// Says that a real-time domain's signal waits for its turn.
    pub fn wake_pacer(&self) {
        if !self.pacer_awake.swap(true, Ordering::AcqRel) {
            P::GIC.kick(self.id);
        }
    }

    /// Whether that has been said since the last call. It swaps, so that the caller sees the signal of
    /// every core that found the request made already.
    pub fn take_pacer_request(&self) -> bool {
        self.pacer_awake.load(Ordering::Relaxed) && self.pacer_awake.swap(false, Ordering::AcqRel)
    }

    /// Has it send the last output and turn the board off.
    pub fn end_run(&self) {
        self.ending.store(true, Ordering::Release);
        P::GIC.kick(self.id);
    }

    /// Whether that has been asked.
    pub fn is_ending(&self) -> bool {
        self.ending.load(Ordering::Acquire)
    }

    /// Has the run end at that time, in milliseconds, in place of any other.
    pub fn set_deadline(&self, deadline: u64) {
        self.deadline.store(deadline, Ordering::Release);
        P::GIC.kick(self.id);
    }

    /// That time, if there is one.
    pub fn deadline(&self) -> Option<u64> {
        Some(self.deadline.load(Ordering::Acquire)).filter(|&deadline| deadline != NEVER)
    }
}
