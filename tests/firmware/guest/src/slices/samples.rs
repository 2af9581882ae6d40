//! What a monitor sees of the base's control registers.

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use aarch64_cpu::registers::*;
use bartizan_abi::call::{ControlRegisters, Error, WATCH_REGISTERS};
use bartizan_guest::cores;

use super::{beside, find_monitor, is_over, now, take_turn};
use crate::check::{Outcome, same};
use crate::psci;
use crate::scaling::poll_until;

/// What [`sample`] returns for a core that is off.
const OFF: u64 = 0;

/// The round that the cores are to mark themselves with.
static ROUND: AtomicU64 = AtomicU64::new(0);
/// The [`digest`] that each core has found for itself, or 0 if it has yet to.
static DIGESTS: [AtomicU64; cores::MAX] = [const { AtomicU64::new(0) }; _];

/// Depends on every register, and on which is which.
fn digest(registers: ControlRegisters) -> u64 {
    let words: [u64; 6] = zerocopy::transmute!(registers);
    let mix = |sum: u64, word: u64| (sum ^ word).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    words.into_iter().fold(1, mix)
}

/// Makes this core's registers unlike any other core's, and unlike its own in any other round.
fn mark() {
    let core = cores::current();
    TTBR1_EL1.set(ROUND.load(SeqCst) << 20 | (core as u64) << 12);
    let registers = ControlRegisters {
        sctlr: SCTLR_EL1.get(),
        tcr: TCR_EL1.get(),
        ttbr0: TTBR0_EL1.get(),
        ttbr1: TTBR1_EL1.get(),
        mair: MAIR_EL1.get(),
        vbar: VBAR_EL1.get(),
    };
    DIGESTS[core].store(digest(registers), SeqCst);
}

/// A job that returns the digest of one of the base's cores.
fn sample(core: u64) -> Outcome<u64> {
    let mut registers = ControlRegisters::default();
    let since = now();
    loop {
        match psci::call(WATCH_REGISTERS, [core, &raw mut registers as u64, since]) {
            0 => return Ok(OFF),
            1 => return Ok(digest(registers)),
            error => same(error, Error::Again as i32)?,
        }
        take_turn();
    }
}

/// The core that the monitor has borrowed is saved, and any other that is on is running.
pub fn each_cores_registers_are_sampled_afresh() -> Outcome {
    let mut monitor = find_monitor()?;
    let count = cores::count();
    let keep_marking = || {
        while !is_over() {
            if DIGESTS[cores::current()].load(SeqCst) == 0 {
                mark();
            }
            take_turn();
        }
    };
    beside(1..count, keep_marking, || {
        for round in 1..=4 {
            ROUND.store(round, SeqCst);
            DIGESTS.iter().for_each(|digest| digest.store(0, SeqCst));
            mark();
            for (core, digest) in DIGESTS[..count].iter().enumerate() {
                poll_until("a mark", || digest.load(SeqCst) != 0)?;
                let found = monitor.run(sample, core as u64)?;
                same((round, core, found), (round, core, digest.load(SeqCst)))?;
            }
        }
        Ok(())
    })?;
    (1..count as u64).try_for_each(|core| same(monitor.run(sample, core)?, OFF))
}
