//! The calling core: its identity, its time and its TLBs. EL2 never moves between cores, and runs
//! with interrupts masked, so nothing here can be interrupted.

use super::features::IdRegisters;
use crate::ids::{CoreId, DomainId, PhysAddr};

/// A time that the counter does not reach.
pub const NEVER: u64 = u64::MAX;

/// The core itself.
pub trait Processor {
    /// Its number, unless that is beyond the most that there can be.
    fn id() -> Option<CoreId>;
    /// Sets every EL2 control that is the same for all guests, on a core with these ID registers.
    fn configure(real: &IdRegisters);
    /// Sleeps until an interrupt is pending. The caller then asks the GIC for it.
    fn sleep();
    /// Whether an interrupt is pending.
    fn is_interrupted() -> bool;
    /// Marks one turn of a short wait for another core.
    fn relax();
    /// Waits until table walkers, devices and other cores can see this core's writes.
    fn complete_writes();
    /// Whether any core has panicked. The console and the watchdog are then that core's.
    fn has_crashed() -> bool;
}

/// The counter, which all cores share, and this core's EL2 timer.
pub trait Clock {
    /// The counter.
    fn ticks() -> u64;
    /// The counter's ticks in a second.
    fn frequency() -> u64;
    /// Has the timer interrupt from the tick `deadline` on, which may be [`NEVER`].
    fn set_timer(deadline: u64);

    /// Milliseconds since the counter started.
    fn now() -> u64 {
        Self::ticks() / Self::ticks_per_millisecond()
    }

    /// The counter's ticks in a millisecond.
    fn ticks_per_millisecond() -> u64 {
        (Self::frequency() / 1000).max(1)
    }

    /// The counter's ticks in so many microseconds, which are few.
    fn ticks_in(microseconds: u64) -> u64 {
        Self::frequency().wrapping_mul(microseconds) / 1_000_000
    }
}

/// Stage 2, and what is cached of it. Each invalidation comes after the caller's earlier writes to
/// the tables, and is complete when it returns.
pub trait Tlb {
    /// Makes the tables at `root` the stage 2 of whatever runs on this core.
    fn use_stage2(domain: DomainId, root: PhysAddr);
    /// Drops every core's cached translations of one of `domain`'s addresses.
    fn invalidate_page(domain: DomainId, address: u64);
    /// Drops every core's cached translations for every domain.
    fn invalidate_all();
    /// Drops this core's cached translations of an address in the stage 2 that it uses. That is
    /// enough for a domain with one core, and keeps its paging from slowing the others.
    fn invalidate_page_locally(address: u64);
    /// Drops this core's cached instructions.
    fn invalidate_icache_locally();
}

/// What SHA-256 compresses at a time.
pub type Block = [u8; 64];

/// SHA-256's compression in the vector registers. It overwrites them, so it is only for the boot.
pub trait Sha256Vectors {
    /// Takes `state` through `blocks` with the crypto extension. False if it has done nothing.
    fn compress_with_extension(state: &mut [u32; 8], blocks: &[Block]) -> bool;
    /// Takes four states, laid out word by word, each through its own `blocks.len() / 4` blocks.
    fn compress_quarters(states: &mut [[u32; 4]; 8], blocks: &[Block]);
}
