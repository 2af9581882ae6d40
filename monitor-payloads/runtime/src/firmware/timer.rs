//! The clock and its alarm: the virtual timer.

use aarch64_cpu::asm::barrier;
use aarch64_cpu::registers::{
    CNTFRQ_EL0, CNTV_CTL_EL0, CNTV_CVAL_EL0, CNTVCT_EL0, Readable, Writeable,
};
use bartizan_monitor_runtime::Instant;

const NANOSECONDS: u64 = 1_000_000_000;

pub fn now() -> Instant {
    barrier::isb(barrier::SY);
    let (ticks, rate) = (CNTVCT_EL0.get(), CNTFRQ_EL0.get());
    Instant::new(ticks / rate, (ticks % rate * NANOSECONDS / rate) as u32)
}

/// Raises the timer's interrupt from `deadline` on, or withdraws it.
pub fn set(deadline: Option<Instant>) {
    if let Some(deadline) = deadline {
        let rate = CNTFRQ_EL0.get();
        let fraction = (u64::from(deadline.subsec_nanos()) * rate).div_ceil(NANOSECONDS);
        let whole = deadline.as_secs().saturating_mul(rate);
        CNTV_CVAL_EL0.set(whole.saturating_add(fraction));
    }
    CNTV_CTL_EL0.write(CNTV_CTL_EL0::ENABLE.val(deadline.is_some().into()));
    barrier::isb(barrier::SY);
}
