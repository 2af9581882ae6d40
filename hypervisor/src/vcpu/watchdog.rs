//! The generic watchdog of Arm's Base System Architecture (DEN0094, appendix C), for stock drivers.
//!
//! Its time is the system file's. A driver can neither stop it nor change that time, since many do so
//! as they start and a hang would then go unseen. It has no first stage, and so no interrupt.

use core::sync::atomic::Ordering::Relaxed;

use bartizan_abi::control::reset;

use crate::domain::Domain;
use crate::platform::{Clock, Platform};

/// In the refresh frame, which the control frame follows.
const WRR: usize = 0;
const WCS: usize = 0x1000;
const WOR: usize = 0x1008;
/// The count at which the first of the two halves ends, in two words.
const WCV: usize = 0x1010;
const WCV_HIGH: usize = WCV + 4;
const WCS_ENABLED: u32 = 1 << 0;
/// Drivers take this to mean that the watchdog caused the last reset.
const WCS_WS1: u32 = 1 << 2;

/// Reads a register, or writes it and returns zero.
#[inline(never)]
pub fn access<P: Platform>(domain: &Domain<P>, offset: usize, written: Option<u32>) -> u32 {
    let settings = &domain.config.supervision;
    // The hardware counts it down twice.
    let half = u64::from(settings.watchdog_ms) * (P::Cpu::ticks_per_millisecond() + 1) / 2;
    let has_expired = domain.last_reset.load(Relaxed) == reset::WATCHDOG;
    let wants_longer = match (offset, written) {
        (WCS, None) => return WCS_ENABLED | if has_expired { WCS_WS1 } else { 0 },
        (WOR, None) => return half.try_into().unwrap_or(u32::MAX),
        (WCV | WCV_HIGH, None) => {
            let end = domain.supervisor.time_left(0).unwrap_or(0) * P::Cpu::ticks_per_millisecond();
            return (end.saturating_sub(half) >> (8 * (offset - WCV))) as u32;
        }
        (WRR, Some(_)) => false,
        (WCS, Some(value)) => value & WCS_ENABLED == 0,
        (WOR, Some(value)) => u64::from(value) > half,
        _ => return 0,
    };
    if wants_longer {
        domain.supervisor.wants_longer.store(true, Relaxed);
    }
    domain.supervisor.feed(settings, P::Cpu::now());
    0
}
