//! The clock and its alarm: the virtual timer.

use aarch64_cpu::asm::barrier;
use aarch64_cpu::registers::{
    CNTFRQ_EL0, CNTV_CTL_EL0, CNTV_CVAL_EL0, CNTVCT_EL0, Readable, Writeable,
};
use bartizan_monitor_runtime::Instant;

const NANOSECONDS: u64 = 1_000_000_000;

pub fn ticks() -> u64 {
    // Without this the core may read the counter early, ahead of the code that is being timed.
    barrier::isb(barrier::SY);
    CNTVCT_EL0.get()
}

pub fn now() -> Instant {
    let ticks = ticks();
    let rate = CNTFRQ_EL0.get();
    Instant::new(ticks / rate, (ticks % rate * NANOSECONDS / rate) as u32)
}

/// The first reading of the counter that is not before `instant`.
pub fn ticks_at(instant: Instant) -> u64 {
    let rate = CNTFRQ_EL0.get();
    let fraction = (u64::from(instant.subsec_nanos()) * rate).div_ceil(NANOSECONDS);
    instant
        .as_secs()
        .saturating_mul(rate)
        .saturating_add(fraction)
}

/// Raises the timer's interrupt from `deadline` on, or withdraws it.
pub fn set(deadline: Option<Instant>) {
    if let Some(deadline) = deadline {
        CNTV_CVAL_EL0.set(ticks_at(deadline));
    }
    CNTV_CTL_EL0.write(CNTV_CTL_EL0::ENABLE.val(deadline.is_some().into()));
    // The timer has to be in its new state before the caller waits or acknowledges.
    barrier::isb(barrier::SY);
}
